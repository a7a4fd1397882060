"""The weighted mean of the shards' minimisers, and how far it is from the pooled fit."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from parerm._design import Basis
from parerm._shard.sums import gradient_sums
from parerm._solvers.local import Flaw, LocalFit, fit_shard
from parerm._solvers.pilot import draw_sample
from parerm._solvers.point import sharpened, visit
from parerm._solvers.problem import Goal, Problem, Solution
from parerm._solvers.rank import find_rank
from parerm._typing import Array

_MOST_ATTEMPTS = 3


@dataclass
class NoLocalMinimiserError(Exception):
    """Some shards, by position, have no unique minimiser."""

    flaws: dict[int, Flaw]


def average(problem: Problem, goal: Goal) -> Solution:
    aliased = np.zeros(len(problem.objective.free), dtype=bool)
    try:
        return _average(problem, goal)
    except NoLocalMinimiserError as error:
        # If every shard has full rank, so have all rows. Only now must those be judged.
        if all(flaw.aliased is not None for flaw in error.flaws.values()):
            aliased = find_rank(problem, problem.objective.start).aliased
        if not aliased.any():
            raise
    solution = _average(problem.with_free(problem.objective.free & ~aliased), goal)
    return replace(solution, aliased=aliased)


def _average(problem: Problem, goal: Goal) -> Solution:
    tol = 0.7 * goal.tol
    for _ in range(_MOST_ATTEMPTS):
        fits = _fit_shards(problem, tol)
        shares = np.array([fit.weight for fit in fits]) / sum(fit.weight for fit in fits)
        solution = _locate(problem, shares @ np.array([fit.theta for fit in fits]), goal)
        # A shard can only guess at the pooled standard errors, so check it against them.
        assert solution.sandwich is not None
        worst = max(solution.sandwich.step_length(fit.remainder) for fit in fits)
        is_solved = all(fit.converged for fit in fits)
        if worst <= goal.tol or not is_solved:
            break
        tol *= 0.1 * goal.tol / worst
    problem.engine.meter.reached(solution.theta, solution.distance)
    return replace(solution, converged=is_solved and worst <= goal.tol)


def _fit_shards(problem: Problem, tol: float) -> list[LocalFit]:
    results = problem.engine.gather("local fits", fit_shard, problem.objective, tol)
    flaws = {k: result for k, result in enumerate(results) if isinstance(result, Flaw)}
    if flaws:
        raise NoLocalMinimiserError(flaws)
    return [result for result in results if isinstance(result, LocalFit)]


def _locate(problem: Problem, theta: Array, goal: Goal) -> Solution:
    """The distance of ``theta``, from exact sums or from an exact gradient and a sample."""
    basis = Basis.identity(problem.objective.free)
    sample = None if goal.exact else draw_sample(problem)
    if sample is not None:
        guess = sharpened(sample, visit(sample, theta, basis, meat=True), meat=True)
        if guess.is_sharp and guess.sandwich.is_firm():
            loss, gradient = problem.loss_and_gradient(theta)
            gradient += problem.objective.penalty.gradient(theta)
            distance = guess.sandwich.gradient_distance(gradient)
            estimate = Solution.without_sandwich(theta, loss, 1, True, distance, True)
            return replace(estimate, sandwich=guess.sandwich)
    return sharpened(problem, visit(problem, theta, basis, meat=True), meat=True).solution(1, True)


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
