"""Consensus ADMM, stopped by the same distance as the other methods."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from parerm._solvers.admm_metric import begin
from parerm._solvers.curvature import ESTIMATE_MARGIN, Curvature
from parerm._solvers.exact import ExactCurvature
from parerm._solvers.metrics import Metric
from parerm._solvers.newton import SHORTER
from parerm._solvers.problem import Goal, Point, Problem, Solution
from parerm._solvers.route import Route
from parerm._solvers.start import Start, find_start
from parerm.losses._family import family_of

# The metric is taken afresh after this many iterations, and then at doubling intervals.
_FIRST_CHECK = 4
_FIRST_CHECK_AFTER_PILOT = 24


def admm(problem: Problem, route: Route, goal: Goal, rho: float | None) -> Solution:
    start = find_start(problem, route)
    problem, here = start.problem, start.curvature(goal)
    if start.pilot is None:
        here = here.confirmed()
    theta = here.point.theta if rho is None else problem.objective.start
    state = begin(here, _metric(start, here), theta, rho)
    residuals: list[tuple[float, float]] = []
    check_at, checked = _FIRST_CHECK if start.pilot is None else _FIRST_CHECK_AFTER_PILOT, np.inf
    while True:
        point, n_iter = state.solve_shards(), len(residuals)
        is_finite = np.isfinite(point.loss) and np.isfinite(point.gradient).all()
        with np.errstate(over="ignore", invalid="ignore"):
            distance = here.distance_of(point) if is_finite else np.inf
        problem.engine.meter.reached(point.theta, distance)
        is_last = n_iter >= goal.max_iter
        is_due = n_iter >= check_at or not is_finite
        if n_iter and (distance <= ESTIMATE_MARGIN * goal.tol or is_due or is_last):
            if not is_finite or (rho is None and distance > goal.tol):
                point = _no_higher(here, point)
            here = here.refreshed(point)
            diagnosis = None
            if isinstance(here, ExactCurvature) and here.may_be_separated:
                # Under separation, the distance stays above 1 until the rows go flat.
                has_flat_rows = here.means.n_flat > 0 and checked < np.inf
                if is_last or has_flat_rows or not goal.tol < here.distance <= 0.5 * checked:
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
    stages = (f"{start.name if rho is None else 'null model'} start", "ADMM", *solution.stages)
    return replace(
        start.with_aliased(solution),
        n_iter=n_iter,
        sample=start.sample,
        residuals=history,
        stages=stages,
    )


def _metric(start: Start, here: Curvature) -> Metric:
    """The Hessian's, or the Gram matrix's for a loss like Huber's, whose Hessian may vanish."""
    objective, means = start.problem.objective, here.means
    if start.rank is None or family_of(objective.model.loss).is_likelihood:
        return here.metric
    # A parabola with the loss's value and slope has this curvature.
    parabola = means.slope_square / (2.0 * means.size) if means.size else 0.0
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
    goal = replace(here.goal, max_iter=100, is_quiet=True)
    newton = replace(here, goal=goal).solved()
    return newton if newton.separated.any() else None
