"""How many rows, or clusters, each coefficient's sandwich error rests on."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from parerm._sandwich import unit_rows
from parerm._shard.cluster_sums import ClusterRows, in_one_way
from parerm._shard.influence import (
    DrawByLeverage,
    Influence,
    LeverageSums,
    cluster_leverages,
    row_leverages,
    sampled,
)
from parerm._shard.rows import Shard
from parerm._shard.sample import Draw
from parerm._solvers.problem import Problem, Solution
from parerm._typing import Array

# A third of a sample goes by the rows' norms, so every row of a level with 20 is drawn.
_ROWS_PER_TERM = 60
_FEWEST_ROWS = 6000
# Up to this many cells, all rows take no longer than drawing some would.
_FEW_CELLS = 500_000
# On fewer rows or clusters than this, a 5% test rejects a true hypothesis 15% of the time or more.
FEWEST_EFFECTIVE = 6


def effective_counts(
    problem: Problem, solution: Solution, cluster_counts: tuple[int, ...]
) -> Array:
    """A count for each coefficient: of rows, or of the clustering in which it has fewest."""
    if len(cluster_counts) < 2:
        return _in_one_way(problem, solution, min(cluster_counts, default=None))
    sample = problem.sample if solution.sample is None else solution.sample
    counts = []
    for way, n_clusters in enumerate(cluster_counts):
        view = partial(in_one_way, way=way)
        own = replace(problem, engine=problem.engine.through(view))
        own_sample = None if sample is None else view(sample)
        counts.append(_in_one_way(own, replace(solution, sample=own_sample), n_clusters))
    return np.asarray(np.min(counts, axis=0))


def _in_one_way(problem: Problem, solution: Solution, n_clusters: int | None) -> Array:
    """Of clusters if their number is given. Infinite for a coefficient without an error.

    It is estimated from a sample. A term that the sample fails to account for is counted again,
    in a sweep.
    """
    objective, q = problem.objective, problem.objective.model.n_outputs
    at, expected = _influence(problem, solution)
    has_error = (objective.free & ~solution.aliased & ~solution.separated).reshape(-1, q)
    has_error = has_error[:, q > 1 :].T
    sample = problem.sample if solution.sample is None else solution.sample
    draw, by_cluster = _draw(problem, sample), n_clusters is not None
    sums = _sums(problem, sample, draw, at, by_cluster)
    counts = _counts(sums).reshape(has_error.shape)
    if sums.n_clusters is not None:
        # A slope that is shared with other clusters can hide that the fit absorbs this one.
        counts = np.where(sums.n_clusters == 1, np.minimum(counts, 2.0), counts)
    if expected is not None and sums.variance.any():
        # A term that the penalty alone determines has nothing for a sample to miss.
        again = np.flatnonzero(has_error[0] & (expected > 1e-8) & _is_doubtful(sums, expected))
        if len(again):
            at = replace(at, directions=at.directions[..., again] / np.sqrt(expected[again]))
            counts[0, again] = _counted_again(problem, sample, at, by_cluster)
    most = n_clusters or objective.moments.targets.n_observations
    if objective.penalty.spared.all():
        # Residuals that are all but fitted away say no more than their degrees of freedom.
        n_fitted = solution.n_fitted(objective) / max(q - 1, 1)
        most = min(most, objective.moments.targets.n_observations - n_fitted)
    by_term = np.full((len(objective.model.centre), q), np.inf)
    by_term[:, q > 1 :] = np.where(has_error, np.minimum(counts, max(most, 0.0)), np.inf).T
    return by_term.ravel()


def _is_doubtful(sums: LeverageSums, expected: Array | float) -> Array:
    """Whether a sample has missed a term's rows, or has too few of them to tell their count."""
    is_thin_if_exact = np.square(expected) < FEWEST_EFFECTIVE * sums.squares
    is_off = (sums.total < 0.3 * expected) | ((sums.total > 2.0 * expected) & is_thin_if_exact)
    # Under ten rows cannot show how they are spread over clusters.
    is_noisy = (sums.n_clusters is not None) & (sums.variance > 0.1 * np.square(sums.total))
    return np.asarray(is_off | is_noisy)


def _counted_again(
    problem: Problem, sample: Shard | None, at: Influence, by_cluster: bool
) -> Array:
    """For terms whose partial leverages sum to 1: from the whole sample, or else in a sweep."""
    draw = DrawByLeverage(20.0 * _ROWS_PER_TERM, at, problem.objective.seed)
    if sample is not None:
        sums = _sums(problem, sample, draw, at, by_cluster)
        if not _is_doubtful(sums, 1.0).any():
            return _counts(sums)
    return _counts(_sums(problem, None, draw, at, by_cluster))


def _influence(problem: Problem, solution: Solution) -> tuple[Influence, Array | None]:
    """With one output, also each term's sum of partial leverages: 1 without a penalty."""
    assert solution.sandwich is not None
    model, whitener = problem.objective.model, solution.sandwich.bread.whitener
    by_output = [
        matrix.reshape(len(model.centre), model.n_outputs, whitener.shape[1]).swapaxes(0, 1)
        for matrix in (whitener, model.uncentred(whitener))
    ]
    if model.n_outputs > 1:
        by_output = [matrix[1:] - matrix[0] for matrix in by_output]
    pairs = zip(*by_output, strict=True)
    directions = np.array([np.dot(centred, unit_rows(plain)[0].T) for centred, plain in pairs])
    at = Influence(model, solution.theta, directions)
    if model.n_outputs > 1:
        return at, None
    return at, 1.0 - np.square(np.sqrt(problem.objective.penalty.ridge) * directions[0].T).sum(1)


def _draw(problem: Problem, sample: Shard | None) -> Draw | None:
    objective, n_rows = problem.objective, problem.n_rows if sample is None else len(sample)
    size = max(_ROWS_PER_TERM * len(objective.model.centre), _FEWEST_ROWS)
    if n_rows <= max(2 * size, _FEW_CELLS / len(objective.free)):
        return None
    # The dense columns' norms would cost a sweep, which only a rare dummy among them needs.
    dense_norms = (
        sample is not None or not problem.engine.is_cached or objective.model.n_outputs > 1
    )
    # Another seed than the pilot's, whose random numbers have chosen these very rows.
    return Draw(size, objective.moments, dense_norms, objective.seed + 1, objective.model.backend)


def _sums(
    problem: Problem,
    sample: Shard | None,
    draw: Draw | DrawByLeverage | None,
    at: Influence,
    by_cluster: bool,
) -> LeverageSums:
    engine = problem.engine
    if sample is not None and by_cluster:
        return cluster_leverages([sampled(sample, draw)], at)
    if sample is not None:
        return row_leverages(sample, draw, at)
    if by_cluster:
        n_bytes = 8.0 * _most_drawn(problem, draw) * (len(at.theta) + 6)
        buckets = engine.exchange("leverages", lambda share: share * n_bytes, _drawn, draw)
        return buckets.total(_of_bucket, at)
    return engine.total("leverages", row_leverages, draw, at)


def _most_drawn(problem: Problem, draw: Draw | DrawByLeverage | None) -> float:
    if draw is None:
        return problem.n_rows
    n_draws = 1 if isinstance(draw, Draw) else draw.at.directions.shape[2]
    return min(draw.size * n_draws, problem.n_rows)


def _drawn(shard: Shard, draw: Draw | DrawByLeverage | None) -> ClusterRows:
    return ClusterRows(sampled(shard, draw))


def _of_bucket(bucket: ClusterRows, at: Influence) -> LeverageSums:
    return cluster_leverages([bucket.rows], at)


def _counts(sums: LeverageSums) -> Array:
    counts = np.zeros_like(sums.total)
    return np.divide(np.square(sums.total), sums.squares, out=counts, where=sums.squares > 0)
