"""The rows' scores, and the meats that are sums of their products.

All is in whitened coordinates, where the Hessian is the identity. There the Hessian h of a row or
of a cluster is its leverage. HC2 and CR2 multiply its score by ``(I - h) ** -0.5``, and HC3 and
CR3 by ``(I - h) ** -1``. That equals the usual adjustment of residuals, and needs no matrix with a
row for each of a cluster's rows.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from parerm._shard.cluster_sums import DENSE_CELLS, ClusterSums, by_cluster
from parerm._shard.model import Model
from parerm._shard.rows import Shard, by_row
from parerm._shard.sums import Sums
from parerm._typing import Array
from parerm.losses._family import family_of

MOST_SHARD_BYTES = 200e6
# A run's scores stay in the cache.
_RUN_CELLS = 100_000
# A leverage this close to 1 is 1: the row or cluster is fitted exactly, whatever its targets.
_LEAST_LEFT = 1e-9
# Satterthwaite's degrees of freedom take a number for every three terms.
MOST_SATTERTHWAITE_TERMS = 250


@dataclass(frozen=True)
class Scores:
    """A run of rows. Derivatives of the loss are multiplied by the rows' shares of the weight.

    Attributes
    ----------
    columns : the design, of shape (n_rows, n_outputs, n_coordinates)
    gradients, curvatures : in the linear predictor, with one and two axes for its outputs
    extra : the scores of parameters that are no coefficients, such as a dispersion
    other_leverage : what the columns do not show of each row's leverage, over its curvature
    common : a part of these rows' Hessian that counts towards no row's leverage
    """

    rows: Shard
    shares: Array
    columns: Array
    gradients: Array
    curvatures: Array
    extra: Array | None = None
    other_leverage: Array | float = 0.0
    common: Array | float = 0.0

    @classmethod
    def of(cls, rows: Shard, model: Model, eta: Array, columns: Array, **more: Any) -> Scores:
        n, q, shares = len(rows), model.n_predictors, rows.shares(model.total_weight)
        _, gradients, curvatures = model.derivatives(rows.target, eta, order=2)
        if model.n_thresholds == 1:  # two classes have one predictor, as in a binomial model
            q, columns = 1, columns[:, : columns.shape[1] // 2]
            gradients, curvatures = gradients.sum(axis=1), curvatures.sum(axis=(1, 2))
        elif model.n_thresholds:
            # A class's own rows alone curve the loss in its width, though all rows had a chance of
            # it. As leverage, that would blow up the score of the only row of a class.
            gaps = by_row(
                np.sqrt(-shares * curvatures[:, 0, 1]), np.subtract(*np.hsplit(columns, 2))
            )
            more["common"] = np.dot(gaps.T, gaps)
            curvatures = curvatures.sum(axis=2)[:, :, None] * np.eye(2)
        return cls(
            rows,
            shares,
            columns.reshape(n, q, columns.shape[1] // q),
            by_row(shares, gradients.reshape(n, q)),
            by_row(shares, curvatures.reshape(n, q, q)),
            **more,
        )

    def values(self) -> Array:
        """Each row's score, with those of the extra parameters last."""
        own = np.einsum("io,iok->ik", self.gradients, self.columns)
        return np.asarray(own if self.extra is None else np.hstack([own, self.extra]))

    def curved(self, columns: Array) -> Array:
        """Some columns, each row's multiplied by its curvature."""
        is_single = columns.shape[1] == 1
        return np.asarray(self.curvatures * columns if is_single else self.curvatures @ columns)

    def partial_leverages(self, contrasts: Array) -> Array:
        along = self.columns @ contrasts
        return np.asarray(np.einsum("iok,iok->ik", along, self.curved(along)))


class Scorer(Protocol):
    """Turns a shard of some kind into runs of scores. It is sent to the workers."""

    def __call__(self, shard: Any) -> Iterator[Scores]: ...

    def clusters(self, shard: Any) -> Array | None:
        """The key of each row's cluster."""


@dataclass(frozen=True)
class ShardScorer:
    """For ordinary shards. ``directions`` has a column for each whitened coordinate."""

    model: Model
    theta: Array
    directions: Array
    has_extra: bool = False

    def __call__(self, shard: Shard) -> Iterator[Scores]:
        model = self.model
        coef = self.directions.reshape(len(model.centre), -1)
        n_rows = max(_RUN_CELLS // (coef.shape[1] + 1), 256, coef.shape[1])
        for rows in model.cut(shard.runs(n_rows, model.centre)):
            eta, extra = rows.predictor(model.shaped(self.theta)), None
            if self.has_extra and (own := family_of(model.loss).extra) is not None:
                extra = by_row(
                    rows.shares(model.total_weight), own.derivatives(rows.target, eta)[0]
                )
            yield Scores.of(rows, model, eta, rows.design.matvec(coef), extra=extra)

    def clusters(self, shard: Shard) -> Array | None:
        return shard.clusters


@dataclass(frozen=True)
class MeatSums(Sums):
    """A meat, without any small-sample factor.

    Attributes
    ----------
    n_clusters : of each clustering
    leverages : for the rows or for each clustering, the sums of each contrast's partial leverages
        and of their squares
    by_way : of several clusterings, the meat of each alone
    n_pinned : the rows with a leverage of 1
    plain_trace : the trace without the adjustment for leverage, if there was one by cluster
    moments : for Satterthwaite's degrees of freedom
    """

    outer: Array
    n_clusters: Array | None = None
    leverages: Array | None = None
    by_way: Array | None = None
    n_pinned: int = 0
    plain_trace: float | None = None
    moments: VarianceMoments | None = None


def inflation(leverages: Array, power: float) -> Array:
    """``(1 - leverage) ** -power``, but 0 at a leverage of 1, where the residual is 0 too."""
    left = 1.0 - leverages
    return np.asarray(np.where(left < _LEAST_LEFT, np.inf, left) ** -power)


def row_meat(
    shard: Any, scorer: Scorer, mean_score: Array, contrasts: Array | None, power: float
) -> MeatSums:
    """``contrasts`` has a column for each coefficient whose partial leverages are wanted."""
    outer, n_pinned = np.zeros((len(mean_score),) * 2), 0
    leverages = None if contrasts is None else np.zeros((1, 2, contrasts.shape[1]))
    for run in scorer(shard):
        once = np.ones(len(run.rows)) if run.rows.repeats is None else 1.0 / run.rows.repeats
        scores = run.values()
        scores -= np.outer(run.shares, mean_score)
        if power:
            n_pinned += _adjust_rows(scores[:, : run.columns.shape[2]], run, once, power)
        scores *= np.sqrt(once)[:, None]
        outer += np.dot(scores.T, scores)
        if leverages is not None and contrasts is not None:
            partial = run.partial_leverages(contrasts)
            leverages[0] += partial.sum(axis=0), np.dot(once, np.square(partial))
    return MeatSums(outer, leverages=leverages, n_pinned=n_pinned)


def _adjust_rows(scores: Array, run: Scores, once: Array, power: float) -> int:
    """Adjust the scores in place, and count the rows with a leverage of 1."""
    if run.columns.shape[1] == 1:
        lengths = np.einsum("iok,iok->i", run.columns, run.columns) + run.other_leverage
        factors = inflation(once * run.curvatures[:, 0, 0] * lengths, power)
        scores *= factors[:, None]
        return int(np.count_nonzero(factors == 0))
    # With several outputs, a row's leverage is a matrix on the span of its columns.
    span, triangle = np.linalg.qr(run.columns.swapaxes(1, 2))
    own = triangle @ by_row(once, run.curvatures) @ triangle.swapaxes(1, 2)
    leverages, vectors = np.linalg.eigh(own)
    factors, vectors = inflation(leverages, power), span @ vectors
    along = np.einsum("ika,ik->ia", vectors, scores)
    scores += np.einsum("ika,ia->ik", vectors, (factors - 1.0) * along)
    return int(np.count_nonzero((factors == 0).any(axis=1)))


def cluster_scores(shard: Any, scorer: Scorer, contrasts: Array | None, width: int) -> ClusterSums:
    """The shard's part of each cluster's score, and beside it of its partial leverages."""
    parts = []
    for run in scorer(shard):
        assert run.rows.clusters is not None
        partial = [] if contrasts is None else [run.partial_leverages(contrasts)]
        parts.append(by_cluster(run.rows.clusters, np.hstack([run.values(), *partial]), run.shares))
    return ClusterSums.empty(width).merged(*parts)


def cluster_meat(bucket: ClusterSums, whitener: Array, mean_score: Array, n_ways: int) -> MeatSums:
    """Of whole clusters. The whitener takes their first columns; any others are partial leverages.

    By inclusion and exclusion, the meat of an even number of ways is subtracted.
    """
    width, size = whitener.shape
    outer, step = np.zeros((size, size)), max(DENSE_CELLS // (4 * width + 1), 256)
    leverages = np.zeros((2**n_ways, 2, bucket.values.shape[1] - width))
    by_way = np.zeros((n_ways, size, size)) if n_ways > 1 else None
    for crossing in range(1, 2**n_ways):
        own = np.flatnonzero(bucket.crossings == crossing)
        for start in range(0, len(own), step):
            run = slice(start, start + step)
            few = bucket.take(run if n_ways == 1 else own[run])
            values = few.values
            if leverages.size:
                values, partial = values[:, :width], values[:, width:]
                leverages[crossing] += np.ones(len(partial)) @ partial, _squares(partial)
            scores = values @ whitener
            scores -= np.outer(few.shares, mean_score)
            products = np.dot(scores.T, scores)
            outer += products * (1 if crossing.bit_count() % 2 else -1)
            if by_way is not None and crossing.bit_count() == 1:
                by_way[crossing.bit_length() - 1] += products
    ways = 2 ** np.arange(n_ways)
    counts = np.bincount(bucket.crossings, minlength=2**n_ways)
    return MeatSums(outer, counts[ways], leverages[ways], by_way)


def _squares(columns: Array) -> Array:
    return np.asarray(np.einsum("ij,ij->j", columns, columns))


def cluster_hessians(shard: Any, scorer: Scorer, size: int, n_extra: int) -> ClusterSums:
    """The shard's part of each cluster's score, its Hessian's rows, and its extra scores, flat."""
    clusters, width = scorer.clusters(shard), (size + 1) * size
    assert clusters is not None
    keys = np.unique(clusters)
    if 8.0 * len(keys) * width > MOST_SHARD_BYTES:
        raise ValueError(
            f"CR2 and CR3 hold a {size:,} x {size:,} matrix for each cluster, and one shard has "
            f'{len(keys):,} clusters, which is too many. Use cov_type="cluster" (--cov-type): '
            "with many clusters it is about the same."
        )
    shares, sums = np.zeros(len(keys)), np.zeros((len(keys), width + n_extra))
    for run in scorer(shard):
        assert run.rows.clusters is not None
        codes, (n, q, _) = np.searchsorted(keys, run.rows.clusters), run.columns.shape
        shares += np.bincount(codes, run.shares, len(keys))
        order = np.argsort(codes, kind="stable")
        columns = run.columns[order].reshape(n * q, size)
        weighted = np.dstack([run.gradients, run.curved(run.columns)])[order].reshape(n * q, -1)
        present, starts = np.unique(codes[order], return_index=True)
        for code, start, stop in zip(present, q * starts, [*q * starts[1:], q * n], strict=True):
            sums[code, :width] += np.dot(weighted[start:stop].T, columns[start:stop]).ravel()
        if run.extra is not None:
            np.add.at(sums[:, width:], codes, run.extra)
    return ClusterSums(keys, np.ones(len(keys), np.uint8), shares, sums)


@dataclass(frozen=True)
class Adjustment:
    """What CR2 and CR3 need. All but ``root`` are in the coordinates that it leads to.

    Attributes
    ----------
    root : T, such that T' H T is the identity for the Hessian that the clusters' sums add up to.
        The fit's own Hessian may be a little off, and a leverage of 1 must come out as 1.
    step : Newton's step that is left, which the adjustment would magnify
    mean_score : that of the loss after the step
    """

    power: float
    root: Array
    step: Array
    mean_score: Array

    @classmethod
    def of(
        cls, power: float, score: Array, hessian: Array, ridge: Array, penalty_gradient: Array
    ) -> Adjustment:
        """From the loss's sums over all clusters, and the penalty's."""
        values, vectors = np.linalg.eigh(hessian + ridge)
        # Where no row has curvature, the fit's floor under it stands.
        root = (vectors / np.sqrt(np.where(values > 1e-6, values, 1.0))) @ vectors.T
        step = -root @ (score + penalty_gradient)
        return cls(power, root, step, root @ (score + hessian @ root @ step))


@dataclass(frozen=True)
class VarianceMoments(Sums):
    """Of each contrast's estimated variance, were the rows independent and as the loss has them.

    That variance is a quadratic form in normal variables, with an entry for each pair of clusters.

    Attributes
    ----------
    trace, diagonal_squares : the sums of its diagonal and of the squares of that
    overlaps : the sum of b b', where b' b of two clusters is minus their entry. Only the sum of
        its squares matters in the end.
    own_squares : the sum of (b' b) ** 2, the part of the overlaps' squares that is no such entry
    """

    trace: Array
    diagonal_squares: Array
    overlaps: Array
    own_squares: Array

    @classmethod
    def of(cls, leverages: Array, adjusted: Array, overlaps: Array) -> VarianceMoments:
        """``adjusted`` has the adjusted contrasts along each cluster's eigenvectors."""
        squares = np.square(adjusted)
        diagonal = np.einsum("ga,gaj->gj", leverages * (1.0 - leverages), squares)
        own = np.einsum("ga,gaj->gj", np.square(leverages), squares)
        return cls(diagonal.sum(axis=0), _squares(diagonal), overlaps, _squares(own))

    def degrees_of_freedom(self) -> Array:
        """Satterthwaite's."""
        across = np.einsum("jab,jab->j", self.overlaps, self.overlaps) - self.own_squares
        squares = self.diagonal_squares + np.maximum(across, 0.0)
        df = np.divide(self.trace**2, squares, out=np.ones(len(squares)), where=squares > 0)
        return np.asarray(np.maximum(df, 1.0))


def adjusted_meat(bucket: ClusterSums, adjustment: Adjustment, contrasts: Array | None) -> MeatSums:
    """Of whole clusters' Hessians. ``contrasts`` has a column for each that needs its df."""
    step = max(DENSE_CELLS // (8 * max(bucket.values.shape[1], 1)), 1)
    total = _adjusted(bucket.take(slice(step)), adjustment, contrasts)
    for start in range(step, len(bucket.keys), step):
        total += _adjusted(bucket.take(slice(start, start + step)), adjustment, contrasts)
    return total


def _adjusted(clusters: ClusterSums, adjustment: Adjustment, contrasts: Array | None) -> MeatSums:
    root, size, count = adjustment.root, len(adjustment.root), len(clusters.keys)
    sums, extra = np.split(clusters.values, [(size + 1) * size], axis=1)
    sums = sums.reshape(count, size + 1, size) @ root
    hessians = root.T @ sums[:, 1:]
    plain = sums[:, 0] + hessians @ adjustment.step
    plain -= np.outer(clusters.shares, adjustment.mean_score)
    leverages, vectors = np.linalg.eigh(hessians)
    factors = inflation(leverages, adjustment.power)
    scores = np.einsum("gab,gb->ga", vectors, factors * np.einsum("gab,ga->gb", vectors, plain))
    moments = None
    if contrasts is not None:
        adjusted = inflation(leverages, 0.5)[..., None] * (vectors.swapaxes(1, 2) @ contrasts)
        shared = np.ascontiguousarray((vectors @ (leverages[..., None] * adjusted)).T)
        moments = VarianceMoments.of(leverages, adjusted, shared @ shared.swapaxes(1, 2))
    scores = np.hstack([scores @ root, extra])
    trace = float(np.square(plain).sum())
    return MeatSums(scores.T @ scores, np.array([count]), plain_trace=trace, moments=moments)


def eigenpairs(design: Array) -> tuple[Array, Array]:
    """Of each A'A, by the smaller side of A. Pairs with an eigenvalue of 0 may be left out."""
    transposed = design.swapaxes(1, 2)
    if design.shape[1] == 1:
        values = np.einsum("gik,gik->gi", design, design)
        return values, transposed / np.sqrt(np.where(values > 0, values, 1.0))[:, None]
    if design.shape[1] >= design.shape[2]:
        values, vectors = np.linalg.eigh(transposed @ design)
        return values, vectors
    values, vectors = np.linalg.eigh(design @ transposed)
    return values, transposed @ (
        vectors / np.sqrt(np.where(values > 1e-12, values, np.inf))[:, None]
    )
