"""The iteration of consensus ADMM (Boyd et al., 2011, section 7.1).

It runs in coordinates u with ``theta = origin + W u``, where the quadratic term is ``|u|**2 / 2``.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from parerm._penalty import Penalty
from parerm._shard.model import Model
from parerm._shard.rows import Shard
from parerm._shard.sums import GradientSums, gradient_sums
from parerm._solvers.lbfgs import minimise
from parerm._solvers.metrics import Metric
from parerm._solvers.problem import Point, Problem
from parerm._typing import Array

# Each local solve starts from the last, so cutting its gradient by this much is exact enough.
_LOCAL_GAIN = 0.02
_MOST_LOCAL_STEPS = 50


@dataclass(frozen=True)
class LocalProblem:
    """What a shard needs for its local problem. Each shard carries the ridge itself.

    Attributes
    ----------
    metric : W
    preconditioner : whitens the local problem's Hessian, in the coordinates u
    """

    model: Model
    ridge: Penalty
    origin: Array
    metric: Metric
    preconditioner: Metric

    def theta(self, position: Array) -> Array:
        return np.add(self.origin, self.metric.to_coefficients(position))


@dataclass(frozen=True)
class Reply:
    position: Array
    at_consensus: GradientSums


def solve_locally(
    shard: Shard, local: LocalProblem, own: tuple[Array, Array], theta: Array
) -> Reply:
    """Minimise the shard's objective plus half the squared gap to an anchor, from a warm start."""
    start, anchor = own
    at_consensus = gradient_sums(shard, local.model, theta)
    if not len(shard):
        return Reply(anchor, at_consensus)
    model = replace(local.model, total_weight=shard.weight)

    def evaluate(position: Array) -> tuple[float, Array]:
        point, gap = local.theta(position), position - anchor
        sums = gradient_sums(shard, model, point)
        value = sums.value + local.ridge.value(point) + 0.5 * float(np.dot(gap, gap))
        return value, local.metric.to_whitened(sums.gradient + local.ridge.gradient(point)) + gap

    first: list[float] = []

    def share_left(gradient: Array) -> float:
        size = float(np.linalg.norm(local.preconditioner.to_whitened(gradient)))
        first.append(size)
        return size / first[0] if first[0] else 0.0

    best, _ = minimise(
        evaluate, start, local.preconditioner, share_left, _LOCAL_GAIN, _MOST_LOCAL_STEPS
    )
    return Reply(best.theta, at_consensus)


class Consensus:
    """The state of the iteration. It stays on the driver, so a lost worker loses nothing.

    ``shrink`` is the prox of the L1 penalty: it maps a position to the consensus position and
    to its coefficients, with exact zeros.
    """

    def __init__(
        self,
        problem: Problem,
        local: LocalProblem,
        shrink: Callable[[Array], tuple[Array, Array]],
        relaxation: float,
        *,
        warm_duals: bool,
    ) -> None:
        self._engine, self._shrink = problem.engine.with_constant(local), shrink
        self._relaxation, self.theta = relaxation, local.origin
        self._consensus = local.metric.to_whitened(np.zeros(len(self.theta)))
        self._positions = np.zeros((problem.engine.n_shards, len(self._consensus)))
        self._duals = np.zeros_like(self._positions)
        self._replies: list[Reply] = []
        if warm_duals:
            # At the solution, a shard's dual cancels how its gradient differs from the others'.
            parts = problem.engine.gather("gradient", gradient_sums, local.model, self.theta)
            pooled = sum(parts[1:], start=parts[0]).gradient
            for k, part in enumerate(parts):
                if part.weight:
                    self._duals[k] = local.metric.to_whitened(pooled - part.gradient / part.weight)

    def solve_shards(self) -> Point:
        """One round: the local solves, and with them the gradient at the present consensus."""
        own = list(zip(self._positions, self._consensus - self._duals, strict=True))
        self._replies = self._engine.gather("local solves", solve_locally, self.theta, each=own)
        sums = [reply.at_consensus for reply in self._replies]
        with np.errstate(over="ignore", invalid="ignore"):
            total = sum(sums[1:], start=sums[0])
        return Point(self.theta, total.value, total.gradient)

    def agree(self) -> tuple[float, float]:
        """Update the consensus and the duals. Returns the primal and dual residuals."""
        shares = np.array([reply.at_consensus.weight for reply in self._replies])
        self._positions = np.array([reply.position for reply in self._replies])
        previous = self._consensus
        relaxed = self._relaxation * self._positions + (1.0 - self._relaxation) * previous
        self._consensus, self.theta = self._shrink(shares @ (relaxed + self._duals))
        self._duals += relaxed - self._consensus
        primal = np.sqrt(shares @ np.square(self._positions - self._consensus).sum(axis=1))
        return float(primal), float(np.linalg.norm(self._consensus - previous))
