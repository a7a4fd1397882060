"""The weighted mean of the shards' minimisers, and how far it is from the pooled fit."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

import numpy as np
from scipy import special

from parerm._design import Basis
from parerm._shard.sums import gradient_sums
from parerm._solvers.exact import ExactCurvature
from parerm._solvers.local import NoLocalMinimiserError, Round, fit_shard, sound_fits
from parerm._solvers.problem import Goal, Problem, Solution
from parerm._solvers.rank import find_rank
from parerm._solvers.route import Route
from parerm._solvers.sampled import SampledCurvature
from parerm._solvers.sampler import draw_sample, sample_problem
from parerm._typing import Array

_MOST_ATTEMPTS = 3
# Unequal variances alone can put the two measures of distance a few times apart.
_MOST_UNDERSTATED = 3.0


OneRound: TypeAlias = Callable[[Problem, float], Round]


def plain_round(problem: Problem, tol: float) -> Round:
    results = problem.engine.gather("local fits", fit_shard, problem.objective, tol)
    return Round.of(sound_fits(results))


def average(problem: Problem, route: Route, goal: Goal, one_round: OneRound) -> Solution:
    try:
        return _average(problem, route, goal, one_round)
    except NoLocalMinimiserError as error:
        # If every shard has full rank, so have all rows. Only now must those be judged.
        if any(flaw.aliased is None for flaw in error.flaws.values()):
            raise
        rank = find_rank(problem, problem.objective.start)
        if not rank.aliased.any():
            raise
    problem = problem.with_free(problem.objective.free & ~rank.aliased)
    solution = _average(problem, route, goal, one_round)
    return solution.with_aliased(rank.aliased, rank.unit_directions)


def _average(problem: Problem, route: Route, goal: Goal, one_round: OneRound) -> Solution:
    tol = 0.7 * goal.tol
    for _ in range(_MOST_ATTEMPTS):
        mean = one_round(problem, tol)
        fits, solution = mean.fits, _locate(problem, route, goal, mean.theta)
        # A shard can only guess at the pooled standard errors, so check it against them.
        assert solution.sandwich is not None
        worst = max(solution.sandwich.step_length(fit.remainder) for fit in fits)
        is_solved = all(fit.converged for fit in fits)
        if worst <= goal.tol or not is_solved:
            break
        tol *= 0.1 * goal.tol / worst
    problem.engine.meter.reached(solution.theta, solution.distance)
    return replace(
        solution,
        converged=is_solved and worst <= goal.tol,
        stages=("local fits by L-BFGS-B", mean.stage),
        correction=mean.correction,
        local_gap=worst / goal.tol,
    )


def _locate(problem: Problem, route: Route, goal: Goal, theta: Array) -> Solution:
    """The distance of ``theta``, from exact sums or from an exact gradient and a sample."""
    basis = Basis.identity(problem.objective.free)
    rows = None if goal.needs_sandwich else draw_sample(problem, route.sample_size)
    if rows is not None:
        point = problem.evaluate(theta)
        if np.isfinite(point.loss):
            sample = sample_problem(problem.objective, rows, use_threads=True)
            pilot = ExactCurvature.at(sample, goal, theta, basis, meat=True)
            here = SampledCurvature.of(problem, goal, point, pilot)
            if pilot.sandwich.is_firm() and here.with_own_meat().is_consistent:
                return here.solution(1)
    exact = ExactCurvature.at(problem, replace(goal, needs_sandwich=True), theta, basis, meat=True)
    if not np.isfinite([exact.point.loss, exact.means.slope_square]).all():
        raise ValueError(
            "The loss of some rows overflows at the average of the shards' fits, because the other "
            'shards have no rows like them. Look for extreme values, or use method="refine".'
        )
    return exact.confirmed().solution(1)


def checked_against_null(problem: Problem, solution: Solution) -> Solution:
    """An average that fits worse than the null model is far off, whatever its own sandwich says.

    A few rows with huge losses inflate that sandwich, which then flatters the local fits as much.
    """
    moments = problem.objective.moments
    lowest = moments.targets.lowest / moments.weight
    if solution.null_loss is None or not solution.loss > solution.null_loss > lowest:
        return solution
    # The root of a likelihood-ratio statistic, which against the pooled fit would be larger still.
    ratio = (solution.loss - lowest) / (solution.null_loss - lowest)
    least = float(np.sqrt(problem.n_effective * np.log(ratio)))
    if least <= max(_MOST_UNDERSTATED * solution.distance, 1.0):
        return solution
    converged = solution.converged and bool(solution.local_gap * least <= solution.distance)
    return replace(solution, distance=least, distance_is_estimate=True, converged=converged)


def shards_differ(problem: Problem, solution: Solution) -> bool:
    """Whether the shards' gradients at the average differ by more than a random split explains."""
    theta, sandwich = solution.theta, solution.sandwich
    assert sandwich is not None
    parts = problem.engine.gather("comparing shards", gradient_sums, problem.objective.model, theta)
    parts = [part for part in parts if part.weight]
    pooled = np.sum([part.gradient for part in parts], axis=0)
    statistic = sum(
        part.weight * sandwich.gradient_distance(part.gradient / part.weight - pooled) ** 2
        for part in parts
    )
    freedom = (len(parts) - 1) * np.count_nonzero(sandwich.bread.basis.free)
    return bool(freedom and special.chdtrc(freedom, statistic) < 1e-4)
