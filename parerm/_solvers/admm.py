"""Consensus ADMM, stopped by the same distance as the other methods."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from parerm._design import Basis
from parerm._sandwich import Bread, Sandwich
from parerm._shard.sums import GradientSums
from parerm._solvers.frames import begin
from parerm._solvers.newton import descend
from parerm._solvers.pilot import draw_sample, take_pilot
from parerm._solvers.point import Point, sharpened, visit
from parerm._solvers.problem import Goal, Problem, Solution
from parerm._solvers.proximal import ESTIMATE_MARGIN, curvature_at, fit_sample, uses_diagonals
from parerm._solvers.quasi_newton import gram_bread
from parerm._solvers.rank import Rank, find_rank
from parerm._solvers.secant import Curvature
from parerm._typing import Array
from parerm.losses._family import family_of

# The metric is taken afresh after this many iterations, and then at doubling intervals.
_FIRST_CHECK = 4
_FIRST_CHECK_AFTER_PILOT = 24


@dataclass(frozen=True)
class _Guide:
    """The Hessian and the meat near some point, for the metric and the distance.

    Attributes
    ----------
    is_sampled : whether they come from a pilot that proves the minimiser finite
    rank : the Gram matrix, if it is to stand in for a Hessian that may vanish, as Huber's does
    """

    problem: Problem
    theta: Array
    source: Sandwich | Curvature
    is_sampled: bool = False
    point: Point | None = None
    rank: Rank | None = None

    @property
    def metric(self) -> Bread | Curvature:
        if self.rank is not None and self.point is not None:
            return gram_bread(self.problem, self.rank, _mean_bend(self.point))
        return self.source.bread if isinstance(self.source, Sandwich) else self.source

    def distance(self, theta: Array, sums: GradientSums) -> float:
        objective = self.problem.objective
        gradient = sums.gradient + objective.penalty.gradient(theta)
        if isinstance(self.source, Sandwich):
            return self.source.gradient_distance(gradient)
        pull = objective.penalty.subgradient(theta, gradient)
        return self.source.distance(theta, np.where(objective.free, pull, 0.0))

    def moved_to(self, theta: Array) -> _Guide:
        """The guide from all rows at ``theta``."""
        if not isinstance(self.source, Sandwich):
            return _Guide(self.problem, theta, curvature_at(self.problem, theta))
        return replace(_exact_guide(self.problem, theta, self.source.bread.basis), rank=self.rank)


def _mean_bend(point: Point) -> float:
    """The mean curvature, or that of a parabola with the loss's value and slope if it is more."""
    sums = point.sums
    return max(sums.curvature, sums.slope_square / (2.0 * sums.size) if sums.size else 0.0) or 1.0


def admm(problem: Problem, goal: Goal, rho: float | None) -> Solution:
    guide, aliased = _first_guide(problem)
    problem, tol = guide.problem, ESTIMATE_MARGIN * goal.tol
    is_finite = guide.is_sampled or not problem.objective.may_separate or guide.point is None
    state = begin(
        problem, guide.theta if rho is None else problem.objective.start, guide.metric, rho
    )
    residuals: list[tuple[float, float]] = []
    check_at, checked = _FIRST_CHECK_AFTER_PILOT if guide.is_sampled else _FIRST_CHECK, np.inf
    while True:
        sums = state.solve_shards()
        theta, n_iter = state.theta, len(residuals)
        distance = guide.distance(theta, sums)
        problem.engine.meter.reached(theta, distance)
        is_last = n_iter >= goal.max_iter
        if n_iter and (distance <= tol or n_iter >= check_at or is_last):
            if distance > tol or goal.exact or not guide.is_sampled:
                guide = guide.moved_to(theta)
            solution = _solution(guide, theta, sums, goal, is_finite)
            if not (is_finite or solution.converged) and (
                is_last or _looks_separated(solution, checked, goal)
            ):
                is_finite = True
                solution = _diagnosed(guide, goal) or _solution(guide, theta, sums, goal, is_finite)
            if solution.converged or is_last:
                history = np.array(residuals) if rho is None else _plain(residuals, rho)
                return replace(solution, n_iter=n_iter, aliased=aliased, residuals=history)
            checked = solution.distance
            if n_iter >= check_at:
                check_at = 2 * n_iter + _FIRST_CHECK
                if rho is None:
                    state = begin(problem, theta, guide.metric, rho)
                    state.solve_shards()
        residuals.append(state.agree())


def _plain(residuals: list[tuple[float, float]], rho: float) -> Array:
    """Residuals in the user's units, as the textbook has them."""
    return np.multiply(residuals, [rho**-0.5, rho**0.5])


def _first_guide(problem: Problem) -> tuple[_Guide, Array]:
    """A pilot's guide if there is a sound one, and the aliased coefficients."""
    objective, none = problem.objective, np.zeros(len(problem.objective.free), dtype=bool)
    if objective.penalty.lasso is not None or objective.is_wide:
        sample = None if uses_diagonals(problem) else draw_sample(problem)
        theta = objective.start if sample is None else fit_sample(sample, objective.start)
        curvature = curvature_at(sample or problem, theta)
        return _Guide(problem, theta, curvature, is_sampled=sample is not None), none
    pilot = take_pilot(problem)
    if pilot is not None and pilot.sandwich is not None:
        return _Guide(problem, pilot.theta, pilot.sandwich, is_sampled=True), none
    is_curved = family_of(objective.model.loss).is_likelihood
    if is_curved and not objective.has_unpenalised_slopes:
        return _exact_guide(problem, objective.start, Basis.identity(objective.free)), none
    rank = find_rank(problem, objective.start)
    problem = problem.with_free(rank.basis.free)
    guide = _exact_guide(problem, objective.start, rank.basis)
    return guide if is_curved else replace(guide, rank=rank), rank.aliased


def _exact_guide(problem: Problem, theta: Array, basis: Basis) -> _Guide:
    point = sharpened(problem, visit(problem, theta, basis, meat=True), meat=True)
    return _Guide(problem, theta, point.sandwich, point=point)


def _solution(
    guide: _Guide, theta: Array, sums: GradientSums, goal: Goal, is_finite: bool
) -> Solution:
    point = guide.point
    if point is not None:
        is_sound = is_finite or point.rules_out_separation()
        return point.solution(0, is_sound and (point.distance <= goal.tol or point.at_rounding))
    distance = guide.distance(theta, sums)
    is_estimate = guide.is_sampled or uses_diagonals(guide.problem)
    converged = distance <= goal.tol * (ESTIMATE_MARGIN if is_estimate else 1.0)
    return Solution.without_sandwich(theta, sums.value, 0, converged, distance, is_estimate)


def _looks_separated(solution: Solution, checked: float, goal: Goal) -> bool:
    """Under separation, the distance stays above 1 until the rows go flat."""
    has_flat_rows = solution.n_flat > 0 and checked < np.inf
    return has_flat_rows or not goal.tol < solution.distance <= 0.5 * checked


def _diagnosed(guide: _Guide, goal: Goal) -> Solution | None:
    """Newton's fit if it finds separation, where ADMM's cannot converge."""
    assert guide.point is not None
    newton = descend(guide.problem, guide.point, replace(goal, max_iter=100, is_quiet=True))
    return newton if newton.separated.any() else None
