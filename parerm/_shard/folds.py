"""Folds, the loss and gradient of many fits that each leave one out, and their predictions."""

from __future__ import annotations

import zlib
from dataclasses import dataclass, replace

import numpy as np

from parerm._design import Codes, is_run
from parerm._memory import reused_array
from parerm._random import stream
from parerm._shard.model import Model
from parerm._shard.rows import Shard, Weighting, by_row
from parerm._shard.sums import Sums, gradient_sums
from parerm._typing import Array

_FEW_CLUSTERS = 1000
_CELLS_AT_ONCE = 131_072
# The coefficients of several fits would not stay in the cache, so each fit takes its own sweep.
_MANY_LEVELS = 4096
_PREDICTED_CELLS = 500_000


@dataclass(frozen=True)
class Folds:
    """Each row is in a part, and by default fold k holds out part k and trains on all others.

    Attributes
    ----------
    clusters : all of them, sorted, if they are so few that chance would deal them badly
    uses : else how often each fold trains on a part's rows, and tests on them, by part and fold
    starts : of each part but the first, if the shards have times in place of parts
    """

    count: int
    seed: int
    clusters: Array | None = None
    uses: tuple[Array, Array] | None = None
    starts: Array | None = None

    def assigned(self, shard: Shard) -> Shard:
        """With each row's part. A cluster stays in one, whichever shards its rows are in."""
        if shard.folds is None:
            return replace(shard, folds=self._of(shard))
        if shard.folds.dtype.kind == "i":
            return shard
        if self.starts is None:
            return replace(shard, folds=shard.folds.astype(np.intp))
        return replace(shard, folds=np.searchsorted(self.starts, shard.folds, "right"))

    def used(self, parts: Array | None, folds: Array, *, are_tested: bool = False) -> Array:
        """How often each of these folds trains on each row, or tests on it."""
        assert parts is not None
        if self.uses is None:
            return np.asarray((parts[:, None] == folds) == are_tested)
        return self.uses[are_tested][:, folds].take(parts, axis=0)

    def rows(self, shard: Shard, fold: int, *, are_tested: bool = False) -> Shard:
        counts = self.used(shard.folds, np.array([fold]), are_tested=are_tested)[:, 0]
        if counts.max(initial=0) > 1:
            return shard.take(np.repeat(np.arange(len(shard)), counts))
        # Rows that lie in the order of their times need no copy.
        rows = np.flatnonzero(counts)
        return shard.take(slice(rows[0], rows[-1] + 1) if is_run(rows) else rows)

    def weights(self, shard: Shard) -> Array:
        """The shard's whole weight, and then for each fold that of its training and test rows."""
        parts = self.assigned(shard).folds
        assert parts is not None
        size = self.count if self.uses is None else len(self.uses[0])
        totals = np.bincount(parts, shard.weights, size).astype(np.float64)
        if self.uses is None:
            return np.concatenate([[totals.sum()], totals.sum() - totals, totals])
        return np.concatenate([[totals.sum()], *(totals @ counts for counts in self.uses)])

    def trained_classes(self, shard: Shard, n_classes: int) -> Array:
        """How many rows of each class each fold trains on."""
        trained = self.used(self.assigned(shard).folds, np.arange(self.count))
        return np.array(
            [np.bincount(shard.target.astype(np.intp), own, n_classes) for own in trained.T]
        )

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
    """For each fit, sums over its rows, divided by the total weight."""

    value: Array
    gradient: Array


def fold_sums(
    shard: Shard, model: Model, thetas: Array, folds: Folds | None, left_out: Array, tests: bool
) -> FoldSums:
    """Over the rows that each fit trains on, or else ``tests`` on.

    ``left_out`` has a fold for each row of ``thetas``, if there are folds.
    """
    if any(isinstance(p, Codes) and len(p.terms) > _MANY_LEVELS for p in shard.design.parts):
        own = (shard if folds is None else folds.rows(shard, k, are_tested=tests) for k in left_out)
        each = [gradient_sums(rows, model, theta) for rows, theta in zip(own, thetas, strict=True)]
        gradients = np.stack([sums.gradient for sums in each], out=reused_array(thetas.shape))
        return FoldSums(np.array([sums.value for sums in each]), gradients)
    n_fits, n_terms, q = len(thetas), shard.design.n_terms, model.n_predictors
    coef = np.stack([model.sweep_coef(theta) for theta in thetas], axis=1).reshape(n_terms, -1)
    value, gradient = np.zeros(n_fits), np.zeros_like(coef)
    step = max(_CELLS_AT_ONCE // (n_fits * q), int(n_terms / (shard.design.row_cost + 1.0)), 64)
    with np.errstate(over="ignore", invalid="ignore"):
        for rows in map(model.paired, shard.runs(step, model.sweep_centre)):
            eta = rows.design.matvec(coef)
            if model.n_thresholds:  # a paired design has the fits side by side, not the predictors
                eta = eta.reshape(len(rows), q, n_fits).mT
            if rows.offset is not None:
                eta += rows.offset[:, None]
            values, gradients = model.derivatives(
                np.repeat(rows.target, n_fits),
                eta.ravel() if q == 1 else eta.reshape(-1, q),
                order=1,
            )
            values, shares = values.reshape(len(rows), n_fits), rows.shares(model.total_weight)
            gradients = gradients.reshape(len(rows), n_fits, q)
            if folds is not None:
                counts = folds.used(rows.folds, left_out, are_tested=tests)
                # A row that a fit leaves out may have an infinite loss.
                values = np.where(counts, values, 0.0) * counts
                gradients = np.where(counts[..., None], gradients, 0.0) * counts[..., None]
            value += np.dot(shares, values)
            gradients = by_row(shares, gradients.mT if model.n_thresholds else gradients)
            gradient += rows.design.rmatvec(gradients.reshape(len(rows), -1)).reshape(coef.shape)
        by_fit = gradient.reshape(n_terms, n_fits, -1).swapaxes(0, 1)
        return FoldSums(value, np.array([model.from_sweep(g) for g in by_fit]))


@dataclass(frozen=True)
class Predictions:
    """Rows of one fold. ``eta`` is of shape (n_rows, n_candidates, n_outputs)."""

    fold: int
    eta: Array
    target: Array
    weights: Array


@dataclass(frozen=True)
class HeldOut(Sums):
    """Weighted sums by fold and candidate, with the predictions of any rows that were drawn."""

    weight: Array
    loss: Array
    correct: Array
    drawn: tuple[Predictions, ...]


def held_out(
    shard: Shard, model: Model, thetas: Array, folds: Folds, by_class: Array | None, chance: float
) -> HeldOut:
    """``thetas`` is by fold and candidate. The class weights ``by_class`` do not count here."""
    shard, (n_folds, n_fits, _), q = folds.assigned(shard), thetas.shape, model.n_outputs
    if by_class is not None:
        shard = Weighting(False, 1.0 / np.where(by_class > 0, by_class, 1.0))(shard)
    weight, (loss, correct), drawn = np.zeros(n_folds), np.zeros((2, n_folds, n_fits)), []
    rng = stream(folds.seed, "held out", shard.position)
    for fold, own in enumerate(thetas):
        coef = np.stack([model.sweep_coef(theta) for theta in own], axis=1)
        coef = coef.reshape(shard.design.n_terms, -1)
        rows = replace(folds.rows(shard, fold, are_tested=True), folds=None)
        for run in rows.runs(max(_PREDICTED_CELLS // (n_fits * q), 64), model.sweep_centre):
            eta, weights = run.design.matvec(coef).reshape(len(run), n_fits, q), run.shares(1.0)
            if run.offset is not None:
                eta += run.offset[:, None, None]
            flat = eta.ravel() if q == 1 else eta.reshape(-1, q)
            values = model.loss.value(np.repeat(run.target, n_fits), flat)
            labels = eta[..., 0] > 0 if q == 1 else eta.argmax(axis=2)
            weight[fold] += weights.sum()
            loss[fold] += weights @ values.reshape(len(run), n_fits)
            correct[fold] += weights @ (labels == run.target[:, None])
            if (kept := rng.random(len(run)) < chance).any():
                drawn.append(Predictions(fold, eta[kept], run.target[kept], weights[kept]))
    return HeldOut(weight, loss, correct, tuple(drawn))
