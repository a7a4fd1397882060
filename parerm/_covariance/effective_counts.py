"""How many rows, or clusters, each coefficient's sandwich error rests on.

A row's partial leverage for a coefficient is its weight, times its curvature, times the square
of that entry of ``H^-1 x``. If k rows have equal ones and the others none, the square of their
sum over the sum of their squares is k.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy import sparse

from parerm._random import stream
from parerm._sandwich import unit_rows
from parerm._shard.cluster_sums import ClusterRows, in_one_way, membership
from parerm._shard.model import Model
from parerm._shard.rows import Shard, by_row
from parerm._shard.sample import Draw, Picks, pick_rows
from parerm._shard.sums import Sums
from parerm._solvers.problem import Problem, Solution
from parerm._typing import Array

_BLOCK_CELLS = 100_000
# A product with factors copies its directions, which many rows must repay. So take few at once.
_FEWEST_DIRECTIONS = 32
# A third of a sample goes by the rows' norms, so every row of a level with 20 is drawn.
_ROWS_PER_TERM = 60
FEWEST_ROWS = 6000
# Up to this many cells, all rows take no longer than drawing some would.
FEW_CELLS = 500_000
# On fewer rows or clusters than this, a 5% test rejects a true hypothesis 15% of the time or more.
FEWEST_EFFECTIVE = 6


@dataclass(frozen=True)
class PartialLeverages:
    """What gives the rows' partial leverages.

    Attributes
    ----------
    directions : columns of H^-1, of shape (n_contrasts, n_terms, n_chosen). One output has one
        contrast. Several have one for each class after the first, against the first.
    """

    model: Model
    theta: Array
    directions: Array

    def leverages(self, shard: Shard) -> Iterator[tuple[Shard, Array]]:
        """Runs of rows, each with a matrix that has a column for each contrast and chosen term."""
        model, (n_contrasts, _, n_chosen) = self.model, self.directions.shape
        for rows in shard.runs(max(_BLOCK_CELLS // (n_contrasts * n_chosen), 256), model.centre):
            if model.n_thresholds:
                yield rows, self._of_pairs(model.paired(rows))
                continue
            weights = rows.shares(model.total_weight) * self._curvatures(rows)
            parts = [rows.design.matvec(directions) for directions in self.directions]
            for part, weight in zip(parts, weights, strict=True):
                part *= part
                part *= weight[:, None]
            yield rows, parts[0] if n_contrasts == 1 else np.hstack(parts)

    def summed(self, shard: Shard, sums: Callable[[Shard, PartialLeverages], Array]) -> Array:
        """``sums``, which gives a column for each contrast and term, on a few terms at a time."""
        n_contrasts, _, n_chosen = self.directions.shape
        step, parts = max(_FEWEST_DIRECTIONS, int(shard.design.row_cost)), []
        for start in range(0, n_chosen, step):
            few = np.ascontiguousarray(self.directions[..., start : start + step])
            part = sums(shard, replace(self, directions=few))
            parts.append(part.reshape(len(part), n_contrasts, -1))
        return np.concatenate(parts, axis=2).reshape(-1, n_contrasts * n_chosen)

    def _of_pairs(self, rows: Shard) -> Array:
        curvatures = self.model.loss.hessian(rows.target, rows.predictor(self.theta))
        along = rows.design.matvec(self.directions[0]).reshape(len(rows), 2, -1)
        forms = np.einsum("iak,iak->ik", along, curvatures @ along)
        return by_row(rows.shares(self.model.total_weight), forms)

    def _curvatures(self, rows: Shard) -> Array:
        eta = rows.predictor(self.model.shaped(self.theta))
        if eta.ndim == 1:
            return self.model.loss.hessian(rows.target, eta)[None]
        # Those of a binomial model of each class against the first, which is far cheaper.
        first, *later = self.model.loss.mean(eta).T
        return np.asarray(first * later / np.maximum(first + later, 1e-300))


@dataclass(frozen=True)
class LeverageSums(Sums):
    """Of the partial leverages of rows or clusters. From a sample, both sums are unbiased.

    Attributes
    ----------
    variance : that of ``total`` over the samples that might have been drawn
    n_clusters : for each term, the clusters in which its column is not all 0
    """

    total: Array
    squares: Array
    variance: Array
    n_clusters: Array | None


@dataclass(frozen=True)
class DrawByLeverage:
    """A sample in which each chosen term has about ``size`` rows, and its weightiest for sure."""

    size: float
    at: PartialLeverages
    seed: int
    least_chance: float = 0.0

    def pick(self, shard: Shard) -> Picks:
        shares = np.concatenate([part.max(axis=1) for _, part in self.at.leverages(shard)])
        chances = np.minimum(self.size * shares + self.least_chance, 1.0)
        random = stream(self.seed, "partial leverage", shard.position)
        rows = np.flatnonzero(random.random(len(shard)) < chances)
        return Picks(rows, chances[rows])


def sampled(shard: Shard, draw: Draw | DrawByLeverage | None) -> Shard:
    """A reweighted sample, also of rows that are one already. None takes them all."""
    if draw is None or not len(shard):
        return shard
    picks = pick_rows(shard, draw) if isinstance(draw, Draw) else draw.pick(shard)
    return shard.subsample(picks.rows, picks.chances)


def row_leverages(
    shard: Shard, draw: Draw | DrawByLeverage | None, at: PartialLeverages
) -> LeverageSums:
    total, squares, variance = at.summed(sampled(shard, draw), _by_row)
    return LeverageSums(total, squares, variance, None)


def _by_row(shard: Shard, at: PartialLeverages) -> Array:
    total, squares, variance = sums = np.zeros((3, at.directions[:, 0].size))
    for rows, leverages in at.leverages(shard):
        total += np.dot(np.ones(len(rows)), leverages)
        once = np.ones(len(rows)) if rows.repeats is None else 1.0 / rows.repeats
        squares += np.dot(once, np.square(leverages, out=leverages))
        if rows.chances is not None:
            variance += np.dot(1.0 - rows.chances, leverages)
    return sums


def cluster_leverages(parts: list[Shard], at: PartialLeverages) -> LeverageSums:
    """``parts`` together have all that was drawn of their clusters."""
    shard = Shard.stack([part for part in parts if len(part)] or parts[:1])
    assert shard.clusters is not None
    shard = shard.take(np.argsort(shard.clusters, kind="stable"))
    total, squares, variance = at.summed(shard, _by_cluster)
    return LeverageSums(total, squares, variance, _clusters_by_term(shard))


def _by_cluster(shard: Shard, at: PartialLeverages) -> Array:
    """Of rows that are sorted by cluster."""
    total, squares, variance, unfinished = np.zeros((4, at.directions[:, 0].size))
    last = None
    for rows, leverages in at.leverages(shard):
        assert rows.clusters is not None
        starts = np.flatnonzero(np.r_[True, rows.clusters[1:] != rows.clusters[:-1]])
        sums = np.add.reduceat(leverages, starts)
        total += sums.sum(axis=0)
        if rows.clusters[0] == last:
            sums[0] += unfinished
        else:
            squares += np.square(unfinished)
        squares += np.square(sums[:-1]).sum(axis=0)
        unfinished, last = sums[-1], rows.clusters[-1]
        if rows.chances is not None:
            variance += np.dot(1.0 - rows.chances, np.square(leverages, out=leverages))
    # Squaring a sample's sum adds the variance of the draw.
    squares += np.square(unfinished) - variance
    return np.array([total, squares, variance])


def _clusters_by_term(shard: Shard) -> Array:
    assert shard.clusters is not None
    members = membership(shard.clusters)[1].tocsc()
    sums = sparse.csr_array((members.shape[0], shard.design.n_terms))
    start, scratch = 0, shard.design.scratch()
    for block in shard.blocks():
        own = sparse.csr_array(members[:, start : start + len(block)])
        sums, start = sums + block.design.squared(scratch).premultiplied(own), start + len(block)
    return np.bincount(sums.indices[sums.data > 0], minlength=shard.design.n_terms)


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


def rows_of_high_leverage(problem: Problem, solution: Solution, most_cells: int) -> Shard | None:
    """A reweighted sample in which every term's rows are represented, unless it would be too large.

    A fit's own sample is used if it has one. A term that a sample fails to account for is drawn
    for again: from that, and only then from all rows.
    """
    whole = problem.sample if solution.sample is None else solution.sample
    draw = _draw(problem, whole)
    n_rows = _most_drawn(problem, draw) if whole is None or draw else len(whole)
    if n_rows * len(solution.theta) > most_cells:
        return None

    def drawn(source: Shard | None, how: Draw | DrawByLeverage | None) -> Shard:
        if source is not None:
            return sampled(source, how)
        parts = problem.engine.joined("leverages", _sample_in_list, how)
        return Shard.stack([part for part in parts if len(part)] or parts[:1])

    rows = drawn(whole, draw)
    if rows.chances is None or (rows.chances == 1).all():
        return rows
    at, expected = _partial_leverages(problem, solution)
    if expected is None:
        return rows
    has_error = problem.objective.free & ~solution.aliased & ~solution.separated & (expected > 1e-8)
    sums = row_leverages(rows, None, at)
    for source in [None] if whole is None else [whole, None]:
        # A few rows that it lacks can hold a good part of a term's leverage.
        is_short = sums.total + 5.0 * np.sqrt(sums.variance) < 0.9 * expected
        is_doubtful = _is_doubtful(sums, expected)
        if source is not None or problem.engine.is_cached:
            is_doubtful |= is_short
        if not (has_error & is_doubtful).any():
            break
        chosen = has_error & (is_doubtful | (_counts(sums) < _ROWS_PER_TERM))
        own = replace(at, directions=at.directions[..., chosen] / np.sqrt(expected[chosen]))
        size = min(20.0 * _ROWS_PER_TERM, most_cells / (len(expected) * chosen.sum()))
        least = n_rows / (problem.n_rows if source is None else len(source))
        rows = drawn(source, DrawByLeverage(size, own, problem.objective.seed, least))
        sums = row_leverages(rows, None, at)
    return rows


def _sample_in_list(shard: Shard, how: Draw | DrawByLeverage | None) -> list[Shard]:
    return [sampled(shard, how)]


def _in_one_way(problem: Problem, solution: Solution, n_clusters: int | None) -> Array:
    """Of clusters if their number is given. Infinite for a coefficient without an error.

    It is estimated from a sample. A term that the sample fails to account for is counted again,
    in a sweep.
    """
    objective, q = problem.objective, problem.objective.model.n_outputs
    at, expected = _partial_leverages(problem, solution)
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
    if objective.penalty.unpenalised.all():
        # No count can exceed the residual degrees of freedom.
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
    problem: Problem, sample: Shard | None, at: PartialLeverages, by_cluster: bool
) -> Array:
    """For terms whose partial leverages sum to 1: from the whole sample, or else in a sweep."""
    draw = DrawByLeverage(20.0 * _ROWS_PER_TERM, at, problem.objective.seed)
    if sample is not None:
        sums = _sums(problem, sample, draw, at, by_cluster)
        if not _is_doubtful(sums, 1.0).any():
            return _counts(sums)
    return _counts(_sums(problem, None, draw, at, by_cluster))


def _partial_leverages(
    problem: Problem, solution: Solution
) -> tuple[PartialLeverages, Array | None]:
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
    at = PartialLeverages(model, solution.theta, directions)
    if model.n_outputs > 1:
        return at, None
    return at, 1.0 - np.square(np.sqrt(problem.objective.penalty.ridge) * directions[0].T).sum(1)


def _draw(problem: Problem, sample: Shard | None) -> Draw | None:
    objective, n_rows = problem.objective, problem.n_rows if sample is None else len(sample)
    size = max(_ROWS_PER_TERM * len(objective.model.centre), FEWEST_ROWS)
    if n_rows <= max(2 * size, FEW_CELLS / len(objective.free)):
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
    at: PartialLeverages,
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


def _of_bucket(bucket: ClusterRows, at: PartialLeverages) -> LeverageSums:
    return cluster_leverages([bucket.rows], at)


def _counts(sums: LeverageSums) -> Array:
    counts = np.zeros_like(sums.total)
    return np.divide(np.square(sums.total), sums.squares, out=counts, where=sums.squares > 0)
