"""A reweighted sample of the rows, which gives a start and a sandwich for little work."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from parerm._design import Basis
from parerm._engine.shards import Engine
from parerm._memory import count_bytes
from parerm._shard.backends import Backend
from parerm._shard.expansion import Expansion
from parerm._shard.folds import Folds
from parerm._shard.grams import Request, expand
from parerm._shard.model import Model
from parerm._shard.moments import Moments, measure
from parerm._shard.rows import Shard
from parerm._shard.sample import Draw, draw_rows, represents
from parerm._shard.sums import Several
from parerm._solvers.objective import Objective
from parerm._solvers.problem import Problem
from parerm._solvers.route import first_read_sample_size, is_small
from parerm._typing import Array
from parerm.losses import Loss

_N_PARTS = 3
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
        rows = Shard.stack(engine.gather("sampling", draw_rows, draw, each=range(engine.n_shards)))
        if not len(rows) or dense_norms or represents(rows, objective.moments):
            break
    return rows if len(rows) else None


def sample_problem(objective: Objective, rows: Shard, *, use_threads: bool) -> Problem:
    problem = Problem.local(objective, rows)
    if use_threads and not is_small(problem):
        return replace(problem, engine=Engine.threaded(rows))
    return problem


@dataclass(frozen=True)
class FirstRead:
    """The moments of uncached rows, with a sample from each shard."""

    moments: Moments
    samples: tuple[Shard, ...] = ()

    def __add__(self, other: FirstRead) -> FirstRead:
        return FirstRead(self.moments + other.moments, self.samples + other.samples)

    def __sizeof__(self) -> int:
        return count_bytes(self)

    @property
    def sample(self) -> Shard | None:
        return Shard.stack(self.samples) if sum(map(len, self.samples)) else None


def measure_and_sample(
    shard: Shard, position: int, n_shards: int, loss: Loss, n_outputs: int, seed: int
) -> FirstRead:
    """The shard's own moments set the chances, since those of all rows are not known yet."""
    moments = measure(shard, loss, n_outputs, n_shards)
    n_coefficients = shard.design.n_terms * n_outputs
    size = first_read_sample_size(n_shards * len(shard), n_coefficients, moments.row_cost)
    if not size or not len(shard):
        return FirstRead(moments)
    size = np.inf if size >= n_shards * len(shard) else size / n_shards
    # Values that are too large to fit are refused as soon as the driver sees their moments.
    with np.errstate(all="ignore"):
        rows = draw_rows(shard, position, Draw(size, moments, True, seed, Backend()))
    return FirstRead(moments, (rows,))


def expand_sample(sample: Problem, theta: Array, basis: Basis) -> tuple[Expansion, list[Array]]:
    """The sample's expansion, and independent estimates of M from parts of it.

    A drawn row stands for many. If its gradient is extreme, the sample overstates M, and so
    understates the distance. The parts that lack this row do not.
    """
    request = Request(basis=basis, flat_below=sample.objective.flat_level)
    certain, *parts = sample.total("curvature", _expand_parts, theta, request).items
    whole = sum(parts, start=certain)
    if not any(part.n_rows for part in parts):
        return whole, [whole.meat.about(whole.gradient)]
    base, *others = (part.meat.about(whole.gradient) for part in (certain, *parts))
    return whole, [base + _N_PARTS * other for other in others]


def _expand_parts(shard: Shard, model: Model, theta: Array, request: Request) -> Several:
    parts = np.zeros(len(shard), dtype=np.intp)
    if shard.chances is not None:
        drawn = np.flatnonzero(shard.chances < _CERTAIN)
        parts[drawn] = 1 + np.arange(len(drawn)) % _N_PARTS
    if not parts.any():
        pieces = [shard, *[shard.take(slice(0))] * _N_PARTS]
        return Several([expand(piece, model, theta, request) for piece in pieces])
    picks = (np.flatnonzero(parts == k) for k in range(_N_PARTS + 1))
    return Several([expand(shard.take(rows), model, theta, request) for rows in picks])
