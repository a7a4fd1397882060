"""The meats of CR2 and CR3, and Satterthwaite's degrees of freedom.

Where the whole Hessian is the identity, a cluster's own Hessian h is its leverage. CR2 multiplies
its gradient by ``(I - h) ** -0.5``, and CR3 by ``(I - h) ** -1``. That equals the usual adjustment
of its residuals, and needs no matrix with a row for each of its rows.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from parerm._shard.cluster_sums import ClusterSums
from parerm._shard.meats import DENSE_CELLS, Whitening
from parerm._shard.rows import Shard
from parerm._shard.sums import Sums
from parerm._typing import Array

MOST_SHARD_BYTES = 200e6
# Along a direction that only this cluster determines, I - h is 0 but for rounding.
_LEAST_LEFT = 1e-9


def cluster_expansions(shard: Shard, at: Whitening) -> ClusterSums:
    """The shard's part of each cluster's whitened gradient, and beside it of its Hessian."""
    assert shard.clusters is not None
    model, size = at.model, at.whitener.shape[1]
    keys = np.unique(shard.clusters)
    if 8.0 * len(keys) * size * (size + 1) > MOST_SHARD_BYTES:
        raise ValueError(
            f"CR2 and CR3 hold a {size:,} x {size:,} matrix for each cluster, and one shard has "
            f'{len(keys):,} clusters, which is too many. Use cov_type="cluster" (--cov-type): '
            "with many clusters it is about the same."
        )
    totals, sums = np.zeros(len(keys)), np.zeros((len(keys), size + 1, size))
    for rows in shard.runs(max(DENSE_CELLS // (size + 1), 1), model.centre):
        assert rows.clusters is not None
        eta, shares = rows.predictor(at.theta), rows.shares(model.total_weight)
        codes = np.searchsorted(keys, rows.clusters)
        totals += np.bincount(codes, shares, len(keys))
        order = np.argsort(codes, kind="stable")
        whitened = rows.design.matvec(at.whitener)[order]
        slopes = (shares * model.loss.gradient(rows.target, eta))[order]
        curvatures = (shares * model.loss.hessian(rows.target, eta))[order]
        weighted = np.column_stack([slopes, whitened * curvatures[:, None]])
        present, starts = np.unique(codes[order], return_index=True)
        for code, start, stop in zip(present, starts, [*starts[1:], len(rows)], strict=True):
            sums[code] += np.dot(weighted[start:stop].T, whitened[start:stop])
    crossings = np.ones(len(keys), np.uint8)
    return ClusterSums(keys, crossings, totals, sums.reshape(len(keys), (size + 1) * size))


def summed_expansions(bucket: ClusterSums) -> Array:
    """The gradient and then the Hessian's rows, flat."""
    return np.asarray(bucket.values.sum(axis=0))


@dataclass(frozen=True)
class Adjustment:
    """What ``adjusted_meat`` needs. All but ``root`` are in the coordinates that it leads to.

    Attributes
    ----------
    root : T, such that T' H T is the identity for the Hessian that these very sums add up to
    step : Newton's step that is left, which the adjustment would magnify
    mean_gradient : that of the loss after the step
    contrasts : a column for each coefficient that needs degrees of freedom, or None
    """

    power: float
    root: Array
    step: Array
    mean_gradient: Array
    contrasts: Array | None


@dataclass(frozen=True)
class VarianceMoments(Sums):
    """Of each contrast's estimated variance, were the rows independent and as the loss has them.

    That variance is a quadratic form in normal variables, with an entry for each pair of clusters.

    Attributes
    ----------
    trace, diagonal_squares : the sums of its diagonal and of the squares of that
    overlaps : the sum of b b', where b' b of two clusters is minus their entry
    own_squares : the sum of (b' b) ** 2, the part of the overlaps' squares that is no such entry
    """

    trace: Array
    diagonal_squares: Array
    overlaps: Array
    own_squares: Array

    def degrees_of_freedom(self) -> Array:
        across = np.einsum("jab,jab->j", self.overlaps, self.overlaps) - self.own_squares
        squares = self.diagonal_squares + np.maximum(across, 0.0)
        df = np.divide(self.trace**2, squares, out=np.ones(len(squares)), where=squares > 0)
        return np.asarray(np.maximum(df, 1.0))


@dataclass(frozen=True)
class AdjustedMeat(Sums):
    """The meat, the trace that it would have without the adjustment, and the clusters."""

    outer: Array
    plain_trace: float
    count: int
    moments: VarianceMoments | None


def adjusted_meat(bucket: ClusterSums, adjustment: Adjustment) -> AdjustedMeat:
    """Of whole clusters."""
    step = max(DENSE_CELLS // (8 * max(bucket.values.shape[1], 1)), 1)
    total = _adjusted(bucket.values[:step], bucket.shares[:step], adjustment)
    for start in range(step, len(bucket.keys), step):
        rows = slice(start, start + step)
        total += _adjusted(bucket.values[rows], bucket.shares[rows], adjustment)
    return total


def _adjusted(values: Array, shares: Array, adjustment: Adjustment) -> AdjustedMeat:
    root, size = adjustment.root, len(adjustment.root)
    sums = values.reshape(len(values), size + 1, size) @ root
    hessians = root.T @ sums[:, 1:]
    gradients = sums[:, 0] + hessians @ adjustment.step
    gradients -= np.outer(shares, adjustment.mean_gradient)
    leverages, vectors = np.linalg.eigh(hessians)
    left = 1.0 - leverages
    factors = np.where(left < _LEAST_LEFT, np.inf, left) ** -adjustment.power
    scores = np.einsum("gab,gb->ga", vectors, factors * np.einsum("gab,ga->gb", vectors, gradients))
    moments = None
    if adjustment.contrasts is not None:
        adjusted = factors[..., None] * (vectors.swapaxes(1, 2) @ adjustment.contrasts)
        diagonal = np.einsum("ga,gaj->gj", leverages * left, np.square(adjusted))
        shared = np.ascontiguousarray((vectors @ (leverages[..., None] * adjusted)).T)
        moments = VarianceMoments(
            trace=diagonal.sum(axis=0),
            diagonal_squares=np.square(diagonal).sum(axis=0),
            overlaps=shared @ shared.swapaxes(1, 2),
            own_squares=np.square(np.square(shared).sum(axis=1)).sum(axis=1),
        )
    return AdjustedMeat(scores.T @ scores, float(np.square(gradients).sum()), len(values), moments)
