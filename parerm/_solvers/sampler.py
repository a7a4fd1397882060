"""A reweighted sample of the rows, which gives a start and a sandwich for little work."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from parerm._design import Basis
from parerm._engine.shards import Engine
from parerm._shard.expansion import Request
from parerm._shard.folds import Folds
from parerm._shard.grams import expand
from parerm._shard.model import Model
from parerm._shard.rows import Shard
from parerm._shard.sample import Draw, draw_rows, represents
from parerm._shard.sums import Several
from parerm._solvers.objective import Objective
from parerm._solvers.problem import Problem
from parerm._solvers.route import is_small
from parerm._typing import Array

_PARTS_USED = 3
_ROWS_PER_COEFFICIENT = 25
_FEWEST_PART_ROWS = 2000
_MOST_CHANGE = 8.0
# A row this likely to be drawn stands for little more than itself.
_CERTAIN = 0.5


def draw_sample(problem: Problem, size: float, folds: Folds | None = None) -> Shard | None:
    """About ``size`` rows, or None for none."""
    objective, engine = problem.objective, problem.engine
    if not size or problem.sample is not None:
        return problem.sample if size else None
    # On one shard the chances are still those of all rows, so they must be raised.
    size *= objective.moments.weight / objective.model.total_weight
    for dense_norms in (False, True):
        draw = Draw(
            size, objective.moments, dense_norms, objective.seed, objective.model.backend, folds
        )
        rows = Shard.stack(engine.gather("sampling", draw_rows, draw))
        if not len(rows) or dense_norms or represents(rows, objective.moments):
            break
    return rows if len(rows) else None


def sample_problem(objective: Objective, rows: Shard, *, use_threads: bool) -> Problem:
    is_sample = rows.chances is not None and bool((rows.chances < 1).any())
    problem = replace(Problem.local(objective, rows), is_sample=is_sample)
    if use_threads and not is_small(problem):
        return replace(problem, engine=Engine.threaded(rows))
    return problem


def meats_of_parts(sample: Problem, theta: Array, basis: Basis, gradient: Array) -> list[Array]:
    """Independent estimates of M about this gradient, from parts of the sample.

    A drawn row stands for many. If its gradient is extreme, the sample overstates M, and so
    understates the distance. The parts that lack this row do not.
    """
    rows_wanted = max(_ROWS_PER_COEFFICIENT * len(theta), _FEWEST_PART_ROWS)
    n_parts = max(sample.n_rows // rows_wanted, _PARTS_USED)
    request = Request(basis=basis, hessian=None)
    totals = sample.total("meat", _meats, theta, request, n_parts).items
    certain, *parts = (meat.about(gradient) for meat in totals)
    return [certain + n_parts * part for part in parts]


def _meats(shard: Shard, model: Model, theta: Array, request: Request, n_parts: int) -> Several:
    assert shard.chances is not None
    drawn = np.flatnonzero(shard.chances < _CERTAIN)
    picks = [np.flatnonzero(shard.chances >= _CERTAIN)]
    picks += [drawn[k::n_parts] for k in range(_PARTS_USED)]
    return Several([expand(shard.take(rows), model, theta, request).meat for rows in picks])


def keeps_its_hessian(sample: Problem, step: Array) -> bool:
    """Whether the step leaves the curvature of each extreme row within a few powers of ten."""
    return sample.total("leverage", _largest_change, step) <= _MOST_CHANGE


def _largest_change(shard: Shard, model: Model, step: Array) -> float:
    """Its sum over shards is a bound, which is all that is needed."""
    assert shard.chances is not None
    certain = shard.design.take(np.flatnonzero(shard.chances >= _CERTAIN))
    return float(np.abs(certain.matvec(model.shaped(model.uncentred(step)))).max(initial=0.0))
