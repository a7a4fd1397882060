"""A refit in which only the rows that it moves are swept. All others are their quadratic.

Removing a mild penalty moves the rows of a few rare levels far, and the rest hardly at all.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from parerm._engine.meter import Meter
from parerm._engine.runners import InlineRunner
from parerm._engine.shards import Engine
from parerm._shard.expansion import ROUNDING, Meat, Request
from parerm._shard.grams import expand
from parerm._shard.model import Model
from parerm._shard.rows import Shard
from parerm._shard.sums import RowMeans
from parerm._solvers.objective import Objective
from parerm._solvers.problem import Problem, Solution
from parerm._solvers.sufficient import SufficientStatistics, with_statistics
from parerm._typing import Array

# With more, the driver's sweeps would be no faster than the workers'.
_MOST_SHARE, _MOST_CELLS = 0.2, 4e6
# If the other rows have less of a direction's curvature than this, that is rounding error.
_LEAST_SHARE = 5.0 * ROUNDING


def refit_moved_rows(
    problem: Problem,
    objective: Objective,
    start: Solution,
    step: Array,
    most_move: float,
    solve: Callable[[Problem], Solution],
) -> Solution | None:
    """The rows that ``step`` moves by over ``most_move`` are kept as rows.

    None if those are too many, or if the whole refit moves other rows too. ``start`` is the fit
    of the same rows under ``objective``. Uncached rows are not read, so its sample
    must have all that move.
    """
    pool = replace(problem, run_sweep=None)
    if not problem.engine.is_cached:
        if start.sample is None:
            return None
        pool = replace(pool, engine=Engine.local(start.sample), view=None)
    count = pool.total("moved rows", _count_moved, step, most_move)
    most = min(_MOST_SHARE * problem.n_rows, _MOST_CELLS / (objective.moments.row_cost + 1.0))
    if count > most or (rest := SufficientStatistics.of_solution(objective, start)) is None:
        return None
    engine = Engine([], InlineRunner(), Meter())
    if count:
        rows = Shard.stack(pool.total("moved rows", _moved, step, most_move))
        if rows.chances is not None and (rows.chances < 1).any():
            return None
        engine, rest = Engine.local(rows), _without(rest, rows, objective, start)
    own = replace(problem, engine=engine, view=None, sample=None, reading=None, null_reading=None)
    solution = solve(with_statistics(own, [rest]))
    whole_step = solution.theta - start.theta
    if count and pool.total("moved rows", _count_moved, whole_step, 2.0 * most_move, step):
        return None
    return replace(solution, sample=start.sample)


def _moves(shard: Shard, model: Model, step: Array) -> Array:
    coef = model.sweep_coef(step)
    blocks = model.backend.gram_blocks(shard, model.sweep_centre)
    moves = np.concatenate([block.design.matvec(coef) for block in blocks] or [np.empty(0)])
    return np.asarray(np.abs(moves) if moves.ndim == 1 else np.ptp(moves, axis=1))


def _count_moved(
    shard: Shard, model: Model, step: Array, most_move: float, first_step: Array | None = None
) -> int:
    """Rows that ``first_step`` moves by half as much do not count."""
    moved = np.flatnonzero(_moves(shard, model, step) > most_move)
    if first_step is None:
        return len(moved)
    return int(np.count_nonzero(_moves(shard.take(moved), model, first_step) < 0.499 * most_move))


def _moved(shard: Shard, model: Model, step: Array, most_move: float) -> list[Shard]:
    moved = np.flatnonzero(_moves(shard, model, step) > most_move)
    return [shard.take(moved)] if len(moved) else []


def _without(
    whole: SufficientStatistics, rows: Shard, objective: Objective, start: Solution
) -> SufficientStatistics:
    """The other rows' sums, with no coordinate along which only these rows have curvature."""
    assert start.sandwich is not None
    bread = start.sandwich.bread
    own = expand(rows, objective.model, start.theta, Request(basis=bread.basis))
    assert own.hessian is not None
    assert own.meat is not None
    of_data, vectors = np.linalg.eigh(whole.times_hessian(np.eye(len(whole.axes))))
    # These axes whiten the rows' Hessian, without the penalty's.
    axes = vectors[:, of_data > 5e-8] / np.sqrt(of_data[of_data > 5e-8])
    in_basis = bread.root @ axes
    taken, vectors = np.linalg.eigh(in_basis.T @ bread.basis.restrict(own.hessian) @ in_basis)
    is_left = 1.0 - taken > _LEAST_SHARE
    axes = axes @ vectors[:, is_left]
    in_basis, coordinates = bread.root @ axes, whole.times_hessian(axes).T
    outer = axes.T @ whole.meat.outer @ axes
    outer -= in_basis.T @ bread.basis.restrict(own.meat.outer) @ in_basis
    first = (whole.meat.first - bread.whiten(own.meat.first)) @ axes
    means = np.subtract(list(vars(whole.means).values()), list(vars(own.means).values()))
    whole = whole.centred_at(objective.model.centre)
    of_terms = coordinates @ whole.axes
    # A level that only these rows have may be separated, and rounding must not hold it back.
    of_terms[:, np.abs(of_terms).max(axis=0) < 1e-4 * np.abs(whole.axes).max(axis=0)] = 0.0
    return replace(
        whole,
        axes=of_terms,
        origin=of_terms @ start.theta,
        loss=whole.loss - own.loss,
        gradient=(whole.gradient - bread.whiten(own.gradient)) @ axes,
        hessian=np.diag(1.0 - taken[is_left]),
        meat=Meat(outer, first, whole.meat.weight - own.meat.weight),
        means=RowMeans(*means[:-1].tolist()),
    )
