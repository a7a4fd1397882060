"""The loss and gradient of many fits at once, each of which may leave out one fold."""

from __future__ import annotations

import zlib
from dataclasses import dataclass, replace

import numpy as np

from parerm._random import stream
from parerm._shard.model import Model
from parerm._shard.rows import Shard, by_row
from parerm._shard.sums import Sums
from parerm._typing import Array

_FEW_CLUSTERS = 1000
_CELLS_AT_ONCE = 131_072


@dataclass(frozen=True)
class Folds:
    """``clusters`` lists them all, sorted, if they are so few that chance would deal them badly."""

    count: int
    seed: int
    clusters: Array | None = None

    def assigned(self, shard: Shard) -> Shard:
        """With each row's fold. A cluster stays in one, whichever shards its rows are in."""
        return shard if shard.folds is not None else replace(shard, folds=self._of(shard))

    def weights(self, shard: Shard) -> Array:
        folds = np.asarray(self.assigned(shard).folds, np.intp)
        return np.bincount(folds, shard.weights, self.count).astype(np.float64)

    def _of(self, shard: Shard) -> Array:
        if shard.clusters is None:
            order = stream(self.seed, "folds", shard.position).permutation(len(shard))
            return (order + shard.position) % self.count
        if self.clusters is not None:
            order = stream(self.seed, "folds").permutation(len(self.clusters))
            return order[np.searchsorted(self.clusters, shard.clusters)] % self.count
        salted = shard.clusters + np.uint64(zlib.crc32(str(self.seed).encode()))
        salted ^= salted >> np.uint64(29)
        mixed = salted * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(32)
        return np.asarray(mixed.astype(np.intp) % self.count)


@dataclass(frozen=True)
class FewClusters:
    """The distinct clusters, cut off just above the number that counts as few."""

    keys: Array

    @classmethod
    def of(cls, shard: Shard) -> FewClusters:
        assert shard.clusters is not None
        return cls(np.unique(shard.clusters)[: _FEW_CLUSTERS + 1])

    def __add__(self, other: FewClusters) -> FewClusters:
        return FewClusters(np.union1d(self.keys, other.keys)[: _FEW_CLUSTERS + 1])

    @property
    def all(self) -> Array | None:
        return self.keys if len(self.keys) <= _FEW_CLUSTERS else None


@dataclass(frozen=True)
class FoldSums(Sums):
    """For each fit, sums over its own rows and over those left out, divided by the total weight."""

    value: Array
    gradient: Array
    held_out_value: Array


def without_fold(shard: Shard, fold: int) -> Shard:
    return shard.take(np.flatnonzero(shard.folds != fold))


def fold_sums(shard: Shard, model: Model, thetas: Array, left_out: Array | None) -> FoldSums:
    """``left_out`` has a fold for each row of ``thetas``, if the shard has folds."""
    n_fits, n_terms, q = len(thetas), shard.design.n_terms, model.n_outputs
    coef = np.stack([model.sweep_coef(theta) for theta in thetas], axis=1).reshape(n_terms, -1)
    (value, held_out), gradient = np.zeros((2, n_fits)), np.zeros_like(coef)
    step = max(_CELLS_AT_ONCE // (n_fits * q), int(n_terms / (shard.design.row_cost + 1.0)), 64)
    with np.errstate(over="ignore", invalid="ignore"):
        for rows in shard.runs(step, model.sweep_centre):
            eta = rows.design.matvec(coef)
            if rows.offset is not None:
                eta += rows.offset[:, None]
            values, slopes = model.derivatives(
                np.repeat(rows.target, n_fits),
                eta.ravel() if q == 1 else eta.reshape(-1, q),
                order=1,
            )
            values, shares = values.reshape(len(rows), n_fits), rows.shares(model.total_weight)
            slopes = slopes.reshape(len(rows), n_fits, q)
            if rows.folds is not None:
                is_own = rows.folds[:, None] != left_out
                held_out += np.dot(shares, np.where(is_own, 0.0, values))
                values, slopes = np.where(is_own, values, 0), np.where(is_own[..., None], slopes, 0)
            value += np.dot(shares, values)
            gradient += rows.design.rmatvec(by_row(shares, slopes).reshape(len(rows), -1))
        by_fit = gradient.reshape(n_terms, n_fits, q).swapaxes(0, 1)
        return FoldSums(value, np.array([model.from_sweep(g) for g in by_fit]), held_out)
