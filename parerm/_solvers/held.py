"""After a fit within bounds: the smooth model that holds some coefficients at theirs.

That model gives the errors, and the diagnosis of aliased and separated terms. Its fit may leave the
bounds, as when it drops an aliased term. The coefficient that first meets its bound on the way is
then held too, as in an active set method. F never rises, so the fit stays a minimiser.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from parerm._penalty import Bounded
from parerm._solvers.problem import Goal, Problem, Solution
from parerm._solvers.proximal import ProximalCurvature
from parerm._typing import Array
from parerm.losses._family import family_of


def marked(problem: Problem, bounded: Solution, box: Bounded) -> Solution:
    """The same solution, with an objective that holds the coefficients at their bounds."""
    theta, objective = box.feasible(bounded.theta), bounded.objective or problem.objective
    objective = objective.holding(box.at_bound(theta), theta)
    penalty = box if box.lasso.any() else box.smooth
    return replace(bounded, theta=theta, objective=replace(objective, penalty=penalty))


def refit_held(
    problem: Problem,
    bounded: Solution,
    box: Bounded,
    solve: Callable[[Problem], Solution],
    tol: float,
) -> tuple[Solution, Array]:
    """The smooth model's solution, and a mask of the aliased terms that it could not drop."""
    theta, aliased = box.feasible(bounded.theta), np.zeros(len(box.lower), dtype=bool)
    # One that merely touches its bound is let go, since it may be aliased.
    is_pressed = np.abs(_scores(problem, bounded)) > tol
    held = (box.at_bound(theta) & is_pressed) | (box.lower == box.upper)
    smooth = problem.with_penalty(box.smooth).starting_from(bounded)
    if bounded.sample is not None:
        smooth = replace(smooth, sample=bounded.sample)
    while True:
        objective = replace(smooth.objective.holding(held, theta), warm=theta)
        fit = solve(replace(smooth, objective=objective))
        fit, aliased = replace(fit, objective=fit.objective or objective), aliased | fit.aliased
        is_out = (box.at_bound(fit.theta) & ~fit.aliased) | (box.feasible(fit.theta) != fit.theta)
        if (is_out := is_out & ~held).any():
            theta, blocked = _to_first_bound(box, theta, fit.theta - theta, is_out)
        elif (further := _along_separation(problem, fit, box)) is not None:
            theta, blocked = further
        else:
            break
        held = held | blocked
    if not bounded.converged:
        # Then it has not shown that the right coefficients are held.
        distance = max(fit.distance, _distance_within(problem, fit, box, tol))
        fit = replace(fit, converged=fit.converged and distance <= tol, distance=distance)
    stages = tuple(dict.fromkeys((*bounded.stages, *fit.stages[1:])))
    n_iter = max(bounded.n_iter, fit.n_iter)
    solution = replace(fit, n_iter=n_iter, stages=stages, residuals=bounded.residuals)
    return solution, aliased & ~fit.aliased


def _distance_within(problem: Problem, fit: Solution, box: Bounded, tol: float) -> float:
    free = problem.objective.free & ~fit.separated
    objective = replace(fit.objective or problem.objective, penalty=box, free=free)
    problem, goal = replace(problem, objective=objective), Goal(tol=tol, max_iter=0)
    return ProximalCurvature.at(problem, goal, problem.evaluate(fit.theta), problem).distance


def _scores(problem: Problem, solution: Solution) -> Array:
    """The smooth gradient, with each entry roughly in its standard errors."""
    objective, theta = solution.objective or problem.objective, solution.theta
    gradient = replace(problem, objective=objective).evaluate(theta).gradient
    variances = objective.typical_diagonal / objective.typical_curvature / problem.n_effective
    errors = np.sqrt(variances) * math.sqrt(max(solution.means.slope_square, 1e-200))
    return np.asarray((gradient + objective.penalty.gradient(theta)) / errors)


def _to_first_bound(box: Bounded, theta: Array, step: Array, among: Array) -> tuple[Array, Array]:
    """The point along a step where some of these coefficients first meet a bound, and which do."""
    ends = np.where(step == 0, theta, np.where(step > 0, box.upper, box.lower))
    lengths = np.where(among, (ends - theta) / np.where(step == 0, 1.0, step), np.inf)
    blocked = lengths == lengths.min()
    return np.where(blocked, ends, box.feasible(theta + lengths.min() * step)), blocked


def _along_separation(problem: Problem, fit: Solution, box: Bounded) -> tuple[Array, Array] | None:
    """A separated term's estimate is its bound, even if the loss has gone flat well before it."""
    objective = fit.objective or problem.objective
    if not (fit.separated.any() and family_of(objective.model.loss).is_likelihood):
        return None
    sizes = np.sqrt(objective.typical_diagonal)
    for direction in fit.null_directions[0].T:
        effects = np.abs(direction) * sizes
        step = np.where(effects > 1e-7 * effects.max(), direction, 0.0)
        step *= np.sign(np.dot(step * sizes, fit.theta * sizes))
        has_end = (step != 0) & np.isfinite(np.where(step > 0, box.upper, box.lower))
        if has_end.any():
            theta, blocked = _to_first_bound(box, fit.theta, step, has_end)
            loss = replace(problem, objective=objective).evaluate(theta).loss
            if loss <= fit.loss + 1e-12 * fit.means.size:
                return theta, blocked
    return None
