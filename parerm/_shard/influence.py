"""How each coefficient's information is spread over the rows, or over the clusters.

A row's partial leverage for a coefficient is its weight, times its curvature, times the square
of that entry of ``H^-1 x``. If k rows have equal ones and the others none, the square of their
sum over the sum of their squares is k.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from parerm._random import stream
from parerm._shard.leverage import Picks
from parerm._shard.meats import membership
from parerm._shard.model import Model
from parerm._shard.rows import Shard
from parerm._shard.sample import Draw, pick_rows
from parerm._shard.sums import Sums
from parerm._typing import Array

_BLOCK_CELLS = 100_000
# A product with factors copies its directions, which many rows must repay. So take few at once.
_FEWEST_DIRECTIONS = 32


@dataclass(frozen=True)
class Influence:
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
            weights = rows.shares(model.total_weight) * self._curvatures(rows)
            parts = [rows.design.matvec(directions) for directions in self.directions]
            for part, weight in zip(parts, weights, strict=True):
                part *= part
                part *= weight[:, None]
            yield rows, parts[0] if n_contrasts == 1 else np.hstack(parts)

    def summed(self, shard: Shard, sums: Callable[[Shard, Influence], Array]) -> Array:
        """``sums``, which gives a column for each contrast and term, on a few terms at a time."""
        n_contrasts, _, n_chosen = self.directions.shape
        step, parts = max(_FEWEST_DIRECTIONS, int(shard.design.row_cost)), []
        for start in range(0, n_chosen, step):
            few = np.ascontiguousarray(self.directions[..., start : start + step])
            part = sums(shard, replace(self, directions=few))
            parts.append(part.reshape(len(part), n_contrasts, -1))
        return np.concatenate(parts, axis=2).reshape(-1, n_contrasts * n_chosen)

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
    at: Influence
    seed: int

    def pick(self, shard: Shard) -> Picks:
        shares = np.concatenate([part.max(axis=1) for _, part in self.at.leverages(shard)])
        chances = np.minimum(self.size * shares, 1.0)
        random = stream(self.seed, "partial leverage", shard.position)
        rows = np.flatnonzero(random.random(len(shard)) < chances)
        return Picks(rows, chances[rows])


def sampled(shard: Shard, draw: Draw | DrawByLeverage | None) -> Shard:
    """A reweighted sample, also of rows that are one already. None takes them all."""
    if draw is None or not len(shard):
        return shard
    picks = pick_rows(shard, draw) if isinstance(draw, Draw) else draw.pick(shard)
    rows = shard.take(picks.rows).drawn_with(picks.chances)
    if shard.chances is None:
        return rows
    return replace(rows, chances=picks.chances * shard.chances[picks.rows])


def row_leverages(shard: Shard, draw: Draw | DrawByLeverage | None, at: Influence) -> LeverageSums:
    total, squares, variance = at.summed(sampled(shard, draw), _by_row)
    return LeverageSums(total, squares, variance, None)


def _by_row(shard: Shard, at: Influence) -> Array:
    total, squares, variance = sums = np.zeros((3, at.directions[:, 0].size))
    for rows, leverages in at.leverages(shard):
        total += np.dot(np.ones(len(rows)), leverages)
        once = np.ones(len(rows)) if rows.repeats is None else 1.0 / rows.repeats
        squares += np.dot(once, np.square(leverages, out=leverages))
        if rows.chances is not None:
            variance += np.dot(1.0 - rows.chances, leverages)
    return sums


def cluster_leverages(parts: list[Shard], at: Influence) -> LeverageSums:
    """``parts`` together have all that was drawn of their clusters."""
    shard = Shard.stack([part for part in parts if len(part)] or parts[:1])
    assert shard.clusters is not None
    shard = shard.take(np.argsort(shard.clusters, kind="stable"))
    total, squares, variance = at.summed(shard, _by_cluster)
    return LeverageSums(total, squares, variance, _clusters_by_term(shard))


def _by_cluster(shard: Shard, at: Influence) -> Array:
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
