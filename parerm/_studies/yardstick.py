"""The pooled fit, and how far other points are from it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from parerm._design import Basis
from parerm._estimators.fitting import Prepared, conclude, solve
from parerm._estimators.settings import Settings
from parerm._inference import diagnoses
from parerm._inference.fitted import Fitted
from parerm._shard.model import Model
from parerm._shard.rows import Shard
from parerm._shard.sums import Sums, gradient_sums
from parerm._solvers.point import EPS, sweep
from parerm._solvers.problem import Solution
from parerm._solvers.proximal import curvature_at
from parerm._solvers.secant import Curvature
from parerm._typing import Array
from parerm._warnings import CollinearityWarning, SeparationWarning, warn

# Rounding may stop the pooled fit short of its own goal. This near, no study can tell.
_NEAR_ENOUGH = 1e-4


@dataclass(frozen=True)
class Yardstick:
    prepared: Prepared
    solution: Solution
    fitted: Fitted

    @classmethod
    def fit(cls, settings: Settings, prepared: Prepared) -> Yardstick:
        solution = solve(settings, prepared)
        if not (solution.converged or solution.distance <= _NEAR_ENOUGH):
            raise ValueError(
                f"The pooled fit stopped {solution.distance:.3g} standard errors short of its "
                "minimiser, so there is nothing to measure against. Look for extreme values, or "
                "add a penalty."
            )
        return cls(prepared, solution, conclude(settings, prepared, solution))

    def warn_of_flaws(self) -> None:
        if message := diagnoses.collinearity(self.fitted):
            warn(message, CollinearityWarning)
        if message := diagnoses.separation(self.fitted):
            warn(message, SeparationWarning)

    def is_perfect(self) -> bool:
        """Whether the residuals are rounding error, so that no standard error means anything."""
        problem, theta = self.prepared.problem, self.solution.theta
        sums = sweep(problem, theta, Basis.identity(problem.objective.free), meat=False)
        predictor = np.dot(np.abs(theta), problem.objective.term_sizes)
        return bool(np.sqrt(sums.slope_square) <= 1e3 * EPS * predictor * sums.curvature)

    def measure(self, points: Sequence[Array], model: Model) -> list[tuple[float, float]]:
        """The objective gap and the distance of points in another fit's coordinates.

        One sweep serves them all, since each may be a read of the data.
        """
        problem = self.prepared.problem
        own, penalty = problem.objective.model, problem.objective.penalty
        shift = replace(model, centre=model.centre - own.centre)
        thetas = [self.solution.theta, *map(shift.uncentred, points)]
        sums = problem.engine.total("measuring", _sums_at, own, thetas)
        lowest, *values = sums.values + [penalty.value(theta) for theta in thetas]
        return [
            (max(value - lowest, 0.0), self._distance(theta, gradient + penalty.gradient(theta)))
            for theta, value, gradient in zip(thetas[1:], values, sums.gradients[1:], strict=True)
        ]

    def _distance(self, theta: Array, gradient: Array) -> float:
        if not np.isfinite(gradient).all():
            return np.inf
        if self.solution.sandwich is not None:
            return self.solution.sandwich.gradient_distance(gradient)
        objective = self.prepared.problem.objective
        pull = np.where(objective.free, objective.penalty.subgradient(theta, gradient), 0.0)
        return self._curvature.distance(theta, pull)

    @cached_property
    def _curvature(self) -> Curvature:
        """What stands in for the sandwich under an L1 penalty, and on wide data."""
        return curvature_at(self.prepared.problem, self.solution.theta)


@dataclass(frozen=True)
class _PathSums(Sums):
    values: Array
    gradients: Array


def _sums_at(shard: Shard, model: Model, thetas: Sequence[Array]) -> _PathSums:
    sums = [gradient_sums(shard, model, theta) for theta in thetas]
    return _PathSums(np.array([s.value for s in sums]), np.array([s.gradient for s in sums]))
