"""A fit of a random sample, which gives a start and a Hessian for little work."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from parerm._design import Basis
from parerm._engine.shards import Engine
from parerm._penalty import Penalty
from parerm._sandwich import Sandwich
from parerm._shard.rows import Shard
from parerm._shard.sample import Draw, draw_rows, represents
from parerm._solvers.newton import descend
from parerm._solvers.point import visit
from parerm._solvers.problem import Goal, Problem
from parerm._solvers.quasi_newton import approach
from parerm._solvers.rank import find_rank
from parerm._typing import Array

_ROWS_PER_TERM = 200
_FEWEST_ROWS_PER_TERM = 20
_FEWEST_ROWS = 10_000
_CHEAP_CELLS = 2e6
# In the standard errors of all rows: near enough to rule out separation.
_GOAL = Goal(tol=0.4, max_iter=50, exact=True)


@dataclass(frozen=True)
class Pilot:
    """The sample's fit.

    Attributes
    ----------
    sandwich : the sample's estimate of the sandwich of all rows. None unless the sample has
        one finite minimiser, which proves that all rows have one too.
    """

    theta: Array
    sandwich: Sandwich | None


def draw_sample(problem: Problem) -> Problem | None:
    """The problem on a reweighted sample, or None where a sample would save too little."""
    objective = problem.objective
    n_terms = len(objective.model.centre)
    # With many rows to a term, a larger sample costs less than the sweeps that it saves.
    affordable = min(problem.n_rows / 64, _CHEAP_CELLS / (objective.moments.row_cost + 1.0))
    size = min(max(_ROWS_PER_TERM * n_terms, _FEWEST_ROWS, affordable), problem.n_rows / 5)
    if problem.is_small or size < max(_FEWEST_ROWS_PER_TERM * n_terms, 0.2 * _FEWEST_ROWS):
        return None
    # On one shard the chances are still those of all rows, so they must be raised.
    size *= objective.moments.weight / objective.model.total_weight
    positions = range(problem.engine.n_shards)
    for dense_norms in (False, True):
        draw = Draw(
            size, objective.moments, dense_norms, objective.seed, objective.model.is_compiled
        )
        sample = Shard.stack(problem.engine.gather("sampling", draw_rows, draw, each=positions))
        if not len(sample):
            return None
        if dense_norms or represents(sample, objective.moments):
            break
    sampled = Problem.local(objective, sample)
    # One shard's pilot runs in a task, beside those of the others.
    has_threads = problem.engine.n_shards > 1 and not sampled.is_small
    return replace(sampled, engine=Engine.threaded(sample)) if has_threads else sampled


def take_pilot(problem: Problem) -> Pilot | None:
    """The fit of a fresh sample, or None where a sample would save too little."""
    sample = draw_sample(problem)
    return None if sample is None else fit_pilot(sample)


def fit_pilot(sample: Problem) -> Pilot:
    objective, start = sample.objective, sample.objective.start
    rank = find_rank(sample, start)
    if not rank.aliased.any():
        theta, _ = approach(sample, rank, 0.5 * _GOAL.tol, max_iter=25)
        point = visit(sample, theta, rank.basis, meat=True)
        solution = descend(sample, point, replace(_GOAL, max_iter=6), n_iter=1)
        if solution.converged and not solution.separated.any():
            return Pilot(solution.theta, solution.sandwich)
    # A vanishing ridge on the standardised columns keeps the start finite.
    extra = objective.typical_diagonal / sample.n_rows
    extra[: objective.model.n_outputs] = 0.0
    ridged = sample.with_penalty(Penalty(objective.penalty.ridge + extra))
    point = visit(ridged, start, Basis.identity(objective.free), meat=False)
    tol = float(np.sqrt(sample.n_effective / sample.n_rows))
    return Pilot(descend(ridged, point, Goal(tol, _GOAL.max_iter, exact=False)).theta, None)
