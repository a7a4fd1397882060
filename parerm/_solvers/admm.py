"""Consensus ADMM (Boyd et al., 2011, section 7.1), stopped by the same distance as other methods.

It runs in coordinates u with ``theta = origin + W u``, where the quadratic term is ``|u|**2 / 2``.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace

import numpy as np

from parerm._penalty import Penalty
from parerm._sandwich import Bread
from parerm._shard.model import Model
from parerm._shard.rows import Shard
from parerm._shard.sums import GradientSums, gradient_sums
from parerm._solvers.exact import ExactCurvature
from parerm._solvers.lbfgs import Search
from parerm._solvers.metrics import BlockMetric, DiagonalMetric, MatrixMetric, Metric
from parerm._solvers.newton import ESTIMATE_MARGIN, SHORTER, Curvature
from parerm._solvers.newton_cg import WideCurvature
from parerm._solvers.problem import Goal, Point, Problem, Solution
from parerm._solvers.proximal import ProximalCurvature
from parerm._solvers.quadratic import minimise_quadratic
from parerm._solvers.refine import Start, find_start
from parerm._solvers.route import Route
from parerm._typing import Array
from parerm.losses._family import family_of

# The metric is taken afresh after this many iterations, and then at doubling intervals.
_FIRST_CHECK = 4
_FIRST_CHECK_AFTER_PILOT = 24
_RELAXATION = 1.6
# Each local solve starts from the last, so cutting its gradient by this much is exact enough.
_LOCAL_GAIN = 0.02
_MOST_LOCAL_STEPS = 50


def admm(problem: Problem, route: Route, goal: Goal, rho: float | None) -> Solution:
    meter = problem.engine.meter
    # Textbook ADMM needs a curvature only to tell its distance.
    with nullcontext() if rho is None else meter.checking():
        start = find_start(problem, route)
        problem, here = start.problem, start.curvature(goal)
        if start.pilot is None:
            here = here.confirmed()
    is_resumed = goal.slot is not None and goal.slot.point(len(start.theta)) is not None
    is_textbook = rho is not None and not is_resumed
    theta = problem.objective.start if is_textbook else here.point.theta
    state = begin(here, _metric(start, here), theta, rho, warm_duals=not is_textbook)
    residuals: list[tuple[float, float]] = []
    check_at, checked = _FIRST_CHECK if start.pilot is None else _FIRST_CHECK_AFTER_PILOT, np.inf
    while True:
        point, n_iter = state.solve_shards(), len(residuals)
        is_finite = np.isfinite(point.loss) and np.isfinite(point.gradient).all()
        with np.errstate(over="ignore", invalid="ignore"):
            distance = here.distance_of(point) if is_finite else np.inf
        meter.reached(point.theta, distance)
        if goal.slot is not None and n_iter:
            goal.slot.keep(problem.objective.model.uncentred(point.theta))
        is_last = n_iter >= goal.max_iter
        is_due = n_iter >= check_at or not is_finite
        if n_iter and (distance <= ESTIMATE_MARGIN * goal.tol or is_due or is_last):
            if not is_finite or (rho is None and distance > goal.tol):
                point = _no_higher(here, point)
            with nullcontext() if is_due and rho is None else meter.checking():
                here = here.refreshed(point)
            diagnosis = None
            if isinstance(here, ExactCurvature) and here.may_be_separated:
                # Under separation, the distance stays above 1 until the rows go flat.
                has_flat_rows = here.means.n_flat > 0 and checked < np.inf
                if is_last or has_flat_rows or not goal.tol < here.distance <= 0.5 * checked:
                    with meter.checking():
                        diagnosis, here = _diagnosed(here), replace(here, is_finite=True)
            if diagnosis or here.is_within_tol or is_last:
                break
            checked = here.distance
            if is_due:
                check_at = max(check_at, 2 * n_iter + _FIRST_CHECK) if is_finite else check_at
                if rho is None:
                    state = begin(here, _metric(start, here), point.theta, rho)
                    state.solve_shards()
        residuals.append(state.agree())
    # With a number for rho, the residuals are in the user's units, as the textbook has them.
    history = np.multiply(residuals, 1.0 if rho is None else [rho**-0.5, rho**0.5])
    solution = diagnosis or here.solution(n_iter)
    stages = (f"{'null model' if is_textbook else start.name} start", "ADMM", *solution.stages)
    solution = start.with_aliased(solution)
    return replace(solution, n_iter=n_iter, sample=start.sample, residuals=history, stages=stages)


def _metric(start: Start, here: Curvature) -> Metric:
    """The Hessian's, or the Gram matrix's for a loss like Huber's, on whose rows it vanishes."""
    objective, means = start.problem.objective, here.means
    if start.rank is None or family_of(objective.model.loss).is_likelihood:
        return here.metric
    # A parabola with the loss's value and gradient has this curvature.
    parabola = means.slope_square / (2.0 * means.size) if means.size else 0.0
    if not means.n_flat and means.curvature >= 0.5 * parabola:
        return here.metric
    return start.rank.bread(objective, max(means.curvature, parabola) or 1.0)


def _no_higher(last: Curvature, point: Point) -> Point:
    """The consensus, or if F is higher there than at the last check, the best point between."""
    if last.accepts(point):
        return point
    theta = last.point.theta
    step = np.nan_to_num(point.theta - theta, posinf=0.0, neginf=0.0)
    return last.problem.evaluate(theta + last.best_of(step, SHORTER) * step)


def _diagnosed(here: ExactCurvature) -> Solution | None:
    """Newton's fit if it finds separation, where ADMM's cannot converge."""
    goal = replace(here.goal, max_iter=100, is_quiet=True, slot=None)
    newton = replace(here, goal=goal).solved()
    return newton if newton.separated.any() else None


def begin(
    here: Curvature, natural: Metric, theta: Array, rho: float | None, *, warm_duals: bool = True
) -> Consensus:
    """ADMM from ``theta``: in the natural metric, or with a number for rho in the user's units."""
    objective, penalty = here.problem.objective, here.problem.objective.penalty
    model, free, q = objective.model, objective.free, objective.model.n_outputs
    if isinstance(natural, Bread):
        natural = MatrixMetric(natural.whitener)
    elif isinstance(here, WideCurvature) and (not penalty.is_smooth or rho is not None):
        natural = here.scales.eliminating(1, free)  # the prox needs each penalised term by itself
    metric: Metric = natural
    preconditioner: Metric = DiagonalMetric(np.sqrt(0.5))
    if rho is not None:
        scale = (free / np.sqrt(rho)).reshape(-1, q)
        roots, regressions = (
            scale[0].reshape(q, 1, 1).copy(),
            np.tile(-model.centre[:, None], (q, 1, 1)),
        )
        scale[0] = 0.0
        metric = BlockMetric(np.zeros(1, dtype=np.intp), roots, regressions, scale)
        preconditioner = _preconditioner(metric, natural, free)
    local = LocalProblem(model, penalty.smooth, theta, metric, preconditioner)

    def shrink(position: Array) -> tuple[Array, Array]:
        target = local.theta(position)
        if penalty.is_smooth:
            return position, target
        if isinstance(metric, BlockMetric):
            scale = metric.scale.ravel()
            shrunk = penalty.prox(target, scale**2)
            position = position - (target - shrunk) / np.where(scale > 0, scale, 1.0)
            return position, np.where(penalty.at_kink(shrunk), shrunk, local.theta(position))
        assert isinstance(here, ProximalCurvature)
        hessian = here.damped_hessian
        shrunk = minimise_quadratic(hessian, hessian @ (theta - target), theta, penalty, free)
        return here.metric.from_coefficients(shrunk - theta), shrunk

    relaxation = _RELAXATION if rho is None else 1.0
    return Consensus(here.problem, local, shrink, relaxation, warm_duals=warm_duals)


def _preconditioner(plain: BlockMetric, natural: Metric, free: Array) -> Metric:
    """Whitens H + rho I, so that the local solves are quick whatever rho is."""
    if isinstance(natural, BlockMetric):
        ours, theirs = (np.append(m.roots, m.scale[1:]) for m in (plain, natural))
        return DiagonalMetric(1.0 / np.sqrt(1.0 + (ours / np.where(free, theirs, 1.0)) ** 2))
    assert isinstance(natural, MatrixMetric)
    columns = np.column_stack([plain.to_coefficients(unit) for unit in np.eye(len(free))])
    root = np.linalg.solve(natural.whitener[free], columns[free])
    upper = np.linalg.qr(np.vstack([root, np.eye(len(free))]), mode="r")
    return MatrixMetric(np.linalg.inv(upper))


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

    search = Search(evaluate, local.preconditioner, share_left, _LOCAL_GAIN, _MOST_LOCAL_STEPS)
    return Reply(search.minimise(start).theta, at_consensus)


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
