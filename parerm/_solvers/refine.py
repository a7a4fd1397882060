"""A cheap start, then global steps until the pooled fit is within ``tol``."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from parerm._design import Basis
from parerm._solvers.newton import descend
from parerm._solvers.pilot import Pilot, take_pilot
from parerm._solvers.point import examine, visit
from parerm._solvers.problem import Goal, Problem, Solution
from parerm._solvers.proximal import ESTIMATE_MARGIN, proximal, uses_diagonals
from parerm._solvers.quasi_newton import approach, run_lbfgs
from parerm._solvers.rank import Rank, find_rank
from parerm._typing import Array
from parerm.losses._family import family_of

# A good pilot needs under ten; past this many, exact Hessians are the cheaper way.
_MOST_LBFGS_STEPS = 25


def refine(problem: Problem, goal: Goal) -> Solution:
    objective = problem.objective
    is_free = problem.is_small and problem.engine.is_cached
    goal = replace(goal, polish=is_free and goal.may_polish, exact=goal.exact or is_free)
    if objective.penalty.lasso is not None or objective.is_wide:
        return proximal(problem, goal)
    is_thin = 20 * objective.moments.row_cost < len(objective.free)
    if uses_diagonals(problem) and is_thin and not objective.has_unpenalised_slopes:
        return _from_diagonals(problem, goal)
    # One Gram matrix solves least squares, so it needs no pilot.
    pilot = None if family_of(objective.model.loss).is_quadratic else take_pilot(problem)
    if pilot is not None and pilot.sandwich is not None:
        return follow_pilot(problem, pilot, goal)
    return descend_warily(problem, None if pilot is None else pilot.theta, goal)


def _from_diagonals(problem: Problem, goal: Goal) -> Solution:
    """Where sweeps are far cheaper than factorising a matrix, factorise only at the end."""
    near = proximal(problem, replace(goal, max_iter=max(3 * goal.max_iter // 4, 1)))
    if near.converged and not goal.exact:
        return near
    point = visit(problem, near.theta, Basis.identity(problem.objective.free), meat=True)
    return descend(problem, point, goal, near.n_iter)


def descend_warily(problem: Problem, guess: Array | None, goal: Goal) -> Solution:
    """Newton's method where nothing has ruled out aliased or separated terms."""
    objective = problem.objective
    loss = objective.model.loss
    # Far from its minimiser, a loss like Huber's has no curvature for Newton's method to use.
    needs_approach = guess is None and not family_of(loss).is_likelihood
    if not (objective.has_unpenalised_slopes or family_of(loss).is_quadratic or needs_approach):
        start = objective.start if guess is None else guess
        point = visit(problem, start, Basis.identity(objective.free), meat=False)
        return descend(problem, point, goal)
    rank = find_rank(problem, objective.start)
    problem, n_iter = problem.with_free(rank.basis.free), 0
    if family_of(loss).is_quadratic:
        point = examine(problem, objective.start, rank.basis, rank.sums)
    else:
        start = objective.start if guess is None else _without_aliased(guess, rank)
        if needs_approach:
            start, n_iter = approach(problem, rank, 1.0, goal.max_iter // 2)
        point = visit(problem, start, rank.basis, meat=False)
    return replace(descend(problem, point, goal, n_iter), aliased=rank.aliased)


def follow_pilot(problem: Problem, pilot: Pilot, goal: Goal) -> Solution:
    """L-BFGS-B from a sound pilot, and exact sums only where they are needed."""
    assert pilot.sandwich is not None
    bread, tol = pilot.sandwich.bread, ESTIMATE_MARGIN * goal.tol
    limit = min(goal.max_iter, _MOST_LBFGS_STEPS)
    reached, n_iter = run_lbfgs(problem, pilot.theta, pilot.sandwich, tol, limit)
    if goal.exact or reached.distance > tol:
        point = visit(problem, reached.theta, bread.basis, meat=True)
        return descend(problem, point, goal, max(n_iter, 1), is_finite=True)
    loss = reached.value - problem.objective.penalty.value(reached.theta)
    return replace(
        Solution.without_sandwich(
            reached.theta, loss, max(n_iter, 1), True, reached.distance, True
        ),
        sandwich=pilot.sandwich,
        remainder=-bread.to_coefficients(bread.to_whitened(reached.gradient)),
    )


def _without_aliased(theta: Array, rank: Rank) -> Array:
    """The same predictor, with the aliased coefficients at 0."""
    if not rank.aliased.any():
        return theta
    amounts = np.linalg.solve(rank.null_directions[rank.aliased], theta[rank.aliased])
    return np.where(rank.basis.free, theta - rank.null_directions @ amounts, 0.0)
