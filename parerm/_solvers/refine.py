"""A cheap start, then global steps until the pooled fit is within ``tol``."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from parerm._design import Basis
from parerm._solvers.newton import descend
from parerm._solvers.pilot import Pilot, draw_sample, fit_pilot
from parerm._solvers.point import examine, visit
from parerm._solvers.problem import Goal, Problem, Solution
from parerm._solvers.quasi_newton import run_lbfgs
from parerm._solvers.rank import Rank, find_rank
from parerm._typing import Array

# A good pilot needs under ten; past this many, exact Hessians are the cheaper way.
_MOST_LBFGS_STEPS = 25
# A pilot's estimate of the distance may be short by this factor.
ESTIMATE_MARGIN = 0.7


def refine(problem: Problem, goal: Goal) -> Solution:
    objective = problem.objective
    is_free = problem.is_small and problem.engine.is_cached
    goal = replace(goal, polish=is_free, exact=goal.exact or is_free)
    # One Gram matrix solves least squares, so it needs no pilot.
    sample = None if objective.model.loss._is_quadratic else draw_sample(problem)
    pilot = None if sample is None else fit_pilot(sample)
    if pilot is not None and pilot.sandwich is not None:
        return follow_pilot(problem, pilot, goal)
    return descend_warily(problem, None if pilot is None else pilot.theta, goal)


def descend_warily(problem: Problem, guess: Array | None, goal: Goal) -> Solution:
    """Newton's method where nothing has ruled out aliased or separated terms."""
    objective = problem.objective
    if not (objective.has_unpenalised_slopes or objective.model.loss._is_quadratic):
        start = objective.start if guess is None else guess
        return descend(
            problem, visit(problem, start, Basis.identity(objective.free), meat=False), goal
        )
    rank = find_rank(problem, objective.start)
    problem = problem.with_free(rank.basis.free)
    if objective.model.loss._is_quadratic:
        point = examine(problem, objective.start, rank.basis, rank.sums)
    else:
        start = objective.start if guess is None else _without_aliased(guess, rank)
        point = visit(problem, start, rank.basis, meat=False)
    return replace(descend(problem, point, goal), aliased=rank.aliased)


def follow_pilot(problem: Problem, pilot: Pilot, goal: Goal) -> Solution:
    """L-BFGS-B from a sound pilot, and exact sums only where they are needed."""
    assert pilot.sandwich is not None
    bread, tol = pilot.sandwich.bread, ESTIMATE_MARGIN * goal.tol
    limit = min(goal.max_iter, _MOST_LBFGS_STEPS)
    reached, n_iter = run_lbfgs(problem, pilot.theta, pilot.sandwich, tol, limit)
    if goal.exact or reached.distance > tol:
        point = visit(problem, reached.theta, bread.basis, meat=True)
        return descend(problem, point, goal, max(n_iter, 1), is_finite=True)
    none = np.zeros(len(pilot.theta), dtype=bool)
    return Solution(
        reached.theta,
        max(n_iter, 1),
        converged=True,
        distance=reached.distance,
        distance_is_estimate=True,
        sandwich=pilot.sandwich,
        remainder=-bread.to_coefficients(bread.to_whitened(reached.gradient)),
        aliased=none,
        separated=none,
    )


def _without_aliased(theta: Array, rank: Rank) -> Array:
    """The same predictor, with the aliased coefficients at 0."""
    if not rank.aliased.any():
        return theta
    amounts = np.linalg.solve(rank.null_directions[rank.aliased], theta[rank.aliased])
    return np.where(rank.basis.free, theta - rank.null_directions @ amounts, 0.0)
