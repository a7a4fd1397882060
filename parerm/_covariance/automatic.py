"""The default errors: a sandwich that allows for leverage, with each term's degrees of freedom.

A unit is a cluster, or without clusters a row. Where every term rests on many units, one factor on
the plain meat is as good as adjusting each, and costs nothing. Elsewhere the units are adjusted as
by HC2 or CR2: on all rows if those are few, and else on a sample that has those of high leverage.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import linalg

from parerm._cached import cached_property
from parerm._covariance.estimate import Covariance, checked_counts, warn_of_few_curved_rows
from parerm._covariance.influence import DenseInfluence, Influence, LeverageSample
from parerm._covariance.meats import MeatSums, eigenpairs, inflation
from parerm._random import stream
from parerm._sandwich import covariance_root, unit_rows
from parerm._shard.cluster_sums import DENSE_CELLS, membership
from parerm._solvers.sufficient import indicators
from parerm._typing import Array
from parerm.losses._family import family_of

# With this many units for each term, adjusting them would change its error by under 0.3%.
AMPLE = 500
AMPLE_A_COORDINATE = 100
# If the residuals cannot show more of an estimate's variance than this, it gets no error.
MOST_UNSEEN = 0.1
_MOST_UNSEEN_COLUMNS = 8
# Multiplications for exact degrees of freedom. Terms beyond that keep a lower bound.
MOST_PRODUCTS = 2e8
# The share of a variance's own variance from which a bound on it will not do.
LOOSE_BOUND = 0.03
_MOST_ORTHOGONALISED = 1000


@dataclass(frozen=True, kw_only=True)
class Found:
    """A whitened meat. All else is of the contrasts that have an error.

    Attributes
    ----------
    unseen : orthonormal directions that single units determine
    loadings, covariations : as in ``Estimates``
    scales : what is still to multiply each contrast's error
    """

    cov_type: str
    meat: Array
    df: Array
    unseen: Array
    loadings: Array | None = None
    covariations: Array | None = None
    scales: Array | float = 1.0


@dataclass(frozen=True, kw_only=True)
class AdjustedInfluence(DenseInfluence):
    """Of a fit whose rows were adjusted beside those of other fits, and are no longer at hand."""

    found: Found


def default_covariance(influence: Influence, *, use_t: bool) -> Covariance:
    if isinstance(influence, AdjustedInfluence):
        return _assembled(influence, influence.found, (), use_t)
    warn_of_few_curved_rows(influence)
    plain = influence.cluster_meat if influence.n_ways else influence.row_meat
    cluster_counts = checked_counts(plain) if influence.n_ways else ()
    n_units = min(cluster_counts, default=influence.objective.moments.targets.n_observations)
    has_error = influence.listed_with_error
    contrasts = unit_rows(influence.listed_whitener)[0].T[:, has_error]

    counts = None
    if _may_be_ample(influence, n_units):
        counts = influence.effective_counts(cluster_counts)
    is_ample = counts is not None and (counts[has_error] >= AMPLE).all()
    needs_sample = influence.n_ways < 2 and has_error.any() and not is_ample
    sample = influence.leverage_sample if needs_sample else None
    if sample is not None:
        found = _by_leverage(influence, sample, plain, contrasts)
    else:
        counts = influence.effective_counts(cluster_counts) if counts is None else counts
        assert counts is not None
        most = n_units if influence.n_ways else n_units / _common_factor(influence) + 1.0
        own = np.minimum(counts[has_error], most)
        found = _by_counts(influence, plain, contrasts, own, None if not is_ample else n_units)
    return _assembled(influence, found, cluster_counts, use_t)


def _assembled(
    influence: Influence, found: Found, cluster_counts: tuple[int, ...], use_t: bool
) -> Covariance:
    has_error, lengths = influence.listed_with_error, unit_rows(influence.listed_whitener)[1]
    meat, extra_errors = influence.marginal(found.meat)
    df, scales = (
        np.full(len(has_error), max(found.df.max(initial=1.0), 1.0)),
        np.ones(len(has_error)),
    )
    df[has_error], scales[has_error] = np.maximum(found.df, 1.0), found.scales
    loadings = None
    if found.loadings is not None and use_t:
        loadings = np.zeros((len(df), found.loadings.shape[1]))
        loadings[has_error] = found.loadings * lengths[has_error, None]
    return Covariance(
        cov_type=found.cov_type,
        root=scales[:, None] * covariance_root(meat, influence.whitener),
        gap=influence.gap(influence.cluster_meat if influence.n_ways else None),
        cluster_counts=cluster_counts,
        counts=np.where(has_error, df + 1.0, np.inf),
        df=df if use_t else None,
        loadings=loadings,
        covariations=None if loadings is None else found.covariations,
        unseen=_unseen_root(influence, meat, found.unseen),
        has_error=influence.has_error,
        extra_errors=extra_errors,
    )


def _may_be_ample(influence: Influence, n_units: float) -> bool:
    """False saves counting every term's units."""
    moments = influence.objective.moments
    shares = moments.terms.mean[indicators(moments)]
    has_rare_level = (shares * moments.targets.n_observations < 0.9 * AMPLE).any()
    fewest = max(AMPLE, AMPLE_A_COORDINATE * influence.directions.shape[1])
    return bool(n_units >= fewest and not has_rare_level)


def _common_factor(influence: Influence) -> float:
    """What the parameters take from the residuals of all rows alike."""
    objective, n = influence.objective, influence.objective.moments.targets.n_observations
    n_spent = influence.n_spent(by_cluster=influence.n_ways > 0)
    if 2 * n_spent > n:
        # A penalised term spends less than a degree of freedom, and next to none among so many.
        n_spent = max(n_spent - int((objective.free & ~objective.penalty.unpenalised).sum()), 0)
    return float(
        (n - (influence.n_ways > 0)) / max(n - n_spent / max(objective.model.n_outputs - 1, 1), 0.5)
    )


def _by_counts(
    influence: Influence, plain: MeatSums, contrasts: Array, counts: Array, n_ample: float | None
) -> Found:
    """Without the units' Hessians. A term that k units decide has lost one part in k."""
    is_clustered = influence.n_ways > 0
    common, meat = _common_factor(influence), _largest_way(plain)
    found = Found(
        cov_type="cluster" if is_clustered else "HC1",
        meat=meat,
        df=counts - 1.0,
        unseen=linalg.orth(contrasts[:, counts <= (2.0 + 1e-6 if is_clustered else 1.5)]),
    )
    if n_ample is not None:
        return replace(found, meat=meat * common * (1.0 + is_clustered / (n_ample - 1)))
    own = 1.0 + 1.0 / np.maximum(counts - 1.0, 1.0)
    scales = np.sqrt(own if is_clustered else np.maximum(own / common, 1.0))
    if len(contrasts) > _MOST_ORTHOGONALISED:
        return replace(found, meat=meat * common, scales=scales)
    # Scaling the terms one by one would spoil the differences of correlated ones.
    axes, stretch = _nearest_orthonormal(contrasts), np.eye(len(meat))
    stretch[: len(axes), : len(axes)] += (axes * (scales - 1.0)) @ axes.T
    return replace(found, meat=stretch @ meat @ stretch * common)


def _largest_way(plain: MeatSums) -> Array:
    """In no direction is the result below the meat of one clustering alone.

    The sum by inclusion and exclusion is noisy with few clusters, and can be negative. Whitened
    coordinates make the result independent of the columns' units.
    """
    meat = plain.outer
    for alone in () if plain.by_way is None else sorted(plain.by_way, key=np.trace, reverse=True):
        values, vectors = np.linalg.eigh(alone - meat)
        meat = meat + (vectors * values.clip(min=0)) @ vectors.T
    return meat


def _nearest_orthonormal(columns: Array) -> Array:
    left, _, right = np.linalg.svd(columns, full_matrices=False)
    return np.asarray(left @ right)


@dataclass(frozen=True)
class _Units:
    """Units of about one size, each with the eigenpairs of its own Hessian.

    Attributes
    ----------
    counts : the units that each stands for, in a sample or under frequency weights
    variances : of each unit's noise, beside what its curvature implies
    design_effects : what a shock to a whole cluster multiplies that by, along each eigenvector
    """

    leverages: Array
    vectors: Array
    scores: Array
    counts: Array
    variances: Array
    design_effects: Array | float = 1.0

    def along(self, columns: Array) -> Array:
        """Of shape (n_units, n_eigenpairs, n_columns)."""
        flat = self.vectors.reshape(-1, len(columns)) @ columns
        return np.asarray(flat.reshape(*self.leverages.shape, columns.shape[1]))

    @cached_property
    def seen(self) -> Array:
        """The variance that the adjusted residuals show along each eigenvector."""
        is_seen = inflation(self.leverages, 1.0) > 0
        return np.asarray(self.variances[:, None] * self.leverages.clip(min=0) * is_seen)


def _by_leverage(
    influence: Influence, sample: LeverageSample, plain: MeatSums, contrasts: Array
) -> Found:
    size, is_clustered = len(contrasts), influence.n_ways > 0
    root, batches = (
        _cluster_units(influence, sample) if is_clustered else (None, _row_units(influence, sample))
    )
    inverse = None if root is None else np.linalg.inv(root)
    contrasts = contrasts if root is None else root.T @ contrasts
    # What the sample has not drawn gets the common factor.
    common = _common_factor(influence) * (not sample.is_whole)
    meat, pinned = common * plain.outer, [np.empty((0, size))]
    for units in batches:
        factors, scores = inflation(units.leverages, 0.5), units.scores.copy()
        along = np.einsum("gak,gk->ga", units.vectors, _times(scores[:, :size], root))
        added = np.einsum("gak,ga->gk", units.vectors, (factors - 1.0) * along)
        scores[:, :size] += _times(added, inverse)
        meat = meat + _gram(scores, units.counts)
        if common:
            meat -= _gram(units.scores, common * units.counts)
        pinned.append(_times(units.vectors[factors == 0], inverse))
    loadings, covariations = _covariations(batches, contrasts)
    found = Found(
        cov_type="CR2" if is_clustered else "HC2",
        meat=meat,
        df=_satterthwaite(batches, contrasts),
        unseen=np.vstack(pinned).T,
        loadings=loadings,
        covariations=covariations,
    )
    return found if sample.has_all_leverage else _with_dummies(influence, found, contrasts)


def _times(rows: Array, matrix: Array | None) -> Array:
    return rows if matrix is None else np.asarray(rows @ matrix)


def _gram(rows: Array, weights: Array) -> Array:
    # With the same array on both sides, BLAS forms one triangle only.
    scaled = rows * np.sqrt(weights)[:, None]
    return np.asarray(np.dot(scaled.T, scaled))


def _with_dummies(influence: Influence, found: Found, contrasts: Array) -> Found:
    """The meat and the degrees of freedom anew, with the leverage of absorbed factors."""
    if not influence.n_ways:
        most = influence.objective.moments.targets.n_observations - influence.n_fitted
        meat = influence.adjusted_row_meat(0.5).outer
        return replace(found, meat=meat, df=np.minimum(found.df, most))
    sums, has_error = (
        influence.adjusted_cluster_meat(0.5, with_df=True),
        influence.listed_with_error,
    )
    assert sums.moments is not None
    expected = 1.0 - np.einsum("kj,kj->j", contrasts, influence.ridge @ contrasts)
    is_unseen = sums.moments.trace[has_error] < (1.0 - MOST_UNSEEN) * expected
    df = sums.moments.degrees_of_freedom()[has_error]
    return replace(found, meat=sums.outer, df=df, unseen=linalg.orth(contrasts[:, is_unseen]))


def _pieces(influence: Influence, sample: LeverageSample) -> Iterator[tuple[Array, ...]]:
    """For runs of rows: each one's A with its Hessian A'A, centred score, repeats and variance."""
    # A sampling weight multiplies a row's noise as well as its curvature. Trials do not.
    is_sampling = not family_of(influence.objective.model.loss).takes_labels or not any(
        (run.rows.target % 1).any() for run in sample.runs
    )
    repeats = [
        np.ones(len(run.rows)) if run.rows.repeats is None else run.rows.repeats
        for run in sample.runs
    ]
    variances = [run.shares / own for run, own in zip(sample.runs, repeats, strict=True)]
    most = max(own.max() for own in variances)
    for run, counts, variance in zip(sample.runs, repeats, variances, strict=True):
        if run.columns.shape[1] == 1:
            design = np.sqrt(run.curvatures.clip(min=0)) * run.columns
        else:
            values, vectors = np.linalg.eigh(run.curvatures)
            design = (np.sqrt(values.clip(min=0))[:, None] * vectors).mT @ run.columns
        scores = run.values()
        scores -= np.outer(run.shares, influence.mean_score)
        yield design, scores, counts, variance / most if is_sampling else np.ones(len(counts))


def _row_units(influence: Influence, sample: LeverageSample) -> list[_Units]:
    batches = []
    for design, scores, counts, variances in _pieces(influence, sample):
        scores /= counts[:, None]
        step = len(design) if design.shape[1] == 1 else max(DENSE_CELLS // design.shape[2] ** 2, 1)
        for rows in (slice(start, start + step) for start in range(0, len(design), step)):
            leverages, vectors = eigenpairs(design[rows])
            leverages /= counts[rows, None]
            batches.append(
                _Units(leverages, vectors.mT, scores[rows], counts[rows], variances[rows])
            )
    return batches


def _cluster_units(influence: Influence, sample: LeverageSample) -> tuple[Array, list[_Units]]:
    """In the coordinates of a root that whitens the sample's own Hessian, so that 1 stays 1."""
    pieces = zip(*_pieces(influence, sample), strict=True)
    design, scores, counts, variances = map(np.concatenate, pieces)
    keys, members = membership(np.concatenate([run.rows.clusters for run in sample.runs]))
    size = design.shape[2]
    flat = design.reshape(-1, size)
    common = sum(run.common for run in sample.runs)
    values, vectors = np.linalg.eigh(flat.T @ flat + influence.ridge + common)
    root = (vectors / np.sqrt(np.where(values > 1e-6, values, 1.0))) @ vectors.T
    design = np.concatenate([(flat @ root).reshape(design.shape), np.zeros_like(design[:1])])
    leverages = np.square(design[:-1]).sum(axis=(1, 2))
    variances = members @ (variances * leverages) / np.maximum(members @ leverages, 1e-300)
    scores = members @ scores if sample.is_whole else influence.scores_of_clusters(keys)
    # A shock to a whole cluster gives large ones more noise than their rows alone would. Imbens
    # and Kolesár (2016) allow for it in the degrees of freedom.
    correlation = _intraclass_correlation(influence, sample, members, counts)
    moved = design[:-1, 0]
    if influence.objective.model.n_thresholds > 1:  # a shock moves both predictors alike
        parts = np.concatenate([np.linalg.eigvalsh(run.curvatures) for run in sample.runs]).clip(0)
        parts /= np.maximum(parts.sum(axis=1, keepdims=True), 1e-300)
        moved = np.einsum("io,iok->ik", np.sqrt(parts), design[:-1])
    shocks = members @ (np.sqrt(counts)[:, None] * moved)
    batches = []
    for clusters, rows in _padded(members, size):
        own, vectors = eigenpairs(design[rows].reshape(len(rows), -1, size))
        loadings = np.square(np.einsum("gka,gk->ga", vectors, shocks[clusters]))
        effects = 1.0 + correlation * (loadings / np.maximum(own, 1e-12) - 1.0)
        ones = np.ones(len(rows))
        batches.append(
            _Units(own, vectors.mT, scores[clusters], ones, variances[clusters], effects)
        )
    return root, batches


def _intraclass_correlation(
    influence: Influence, sample: LeverageSample, members: Any, counts: Array
) -> float:
    """Of the residuals, between 0 and 1/2. With several outputs it is taken to be 0."""
    objective = influence.objective
    if objective.model.n_outputs > 1:
        return 0.0
    gradients = np.concatenate([run.gradients.sum(axis=1) for run in sample.runs])
    curvatures = np.concatenate([run.curvatures.sum(axis=(1, 2)) for run in sample.runs]).clip(0)
    columns = np.column_stack([gradients, np.sqrt(curvatures * counts)])
    pairs = np.square(members @ columns).sum(axis=0) - np.square(columns).sum(axis=0)
    squares = (1.0 / counts) @ np.square(columns)
    constant = np.arange(len(objective.free)) < objective.model.n_constants
    constant &= objective.free
    has_repeats = objective.moments.targets.n_observations != objective.moments.n_rows
    if not sample.is_whole and constant.any() and not has_repeats:
        # A sample is far too noisy for large clusters. The meats have the intercept's sums.
        ones = np.linalg.lstsq(influence.directions, 1.0 * constant)[0]
        across = influence.cluster_meat.outer - influence.row_meat.outer
        pairs[0] = ones @ across[: len(ones), : len(ones)] @ ones
    if not (pairs > 0).all():
        return 0.0
    return float(min(pairs[0] / pairs[1] * squares[1] / squares[0], 0.5))


def _padded(members: Any, size: int) -> Iterator[tuple[Array, Array]]:
    """Clusters of about one size, and a row of each one's members, filled up with -1."""
    counts = np.diff(members.indptr)
    widths = 2 ** np.ceil(np.log2(counts)).astype(int)
    for width in np.unique(widths):
        alike, step = (
            np.flatnonzero(widths == width),
            max(DENSE_CELLS // (size * (size + width)), 1),
        )
        for clusters in np.split(alike, range(step, len(alike), step)):
            places = np.arange(counts[clusters].max())
            rows = members.indices.take(members.indptr[clusters, None] + places, mode="clip")
            yield clusters, np.where(places < counts[clusters, None], rows, -1)


def _satterthwaite(batches: list[_Units], contrasts: Array) -> Array:
    """As ``VarianceMoments`` gives them, but with a bound in place of the sum over pairs of units.

    The bound is exact for a dummy. Terms for which it matters get the sum itself.
    """
    trace, squares, bound = np.zeros((3, contrasts.shape[1]))
    for units in batches:
        shown = np.square(units.along(contrasts))
        shown *= (units.seen * units.design_effects)[..., None]
        own = _by_unit(shown)
        trace += units.counts @ own
        squares += units.counts @ np.square(own)
        bound += _across_bound(units, shown)
    size, n_pairs = len(contrasts), sum(units.leverages.size for units in batches)
    ratios = np.divide(bound, squares, np.zeros(len(bound)), where=squares > 0)
    for j in np.argsort(-ratios)[: int(MOST_PRODUCTS / (n_pairs * size**2))]:
        if ratios[j] > LOOSE_BOUND:
            bound[j] = min(bound[j], _across_units(batches, contrasts[:, [j]]))
    return np.asarray(np.divide(trace**2, squares + bound, np.ones(len(trace)), where=squares > 0))


def _by_unit(values: Array) -> Array:
    return values[:, 0] if values.shape[1] == 1 else np.asarray(values.sum(axis=1))


def _across_bound(units: _Units, shown: Array) -> Array:
    weights = (inflation(units.leverages, 1.0), units.leverages)
    if shown.shape[1] == 1:
        return np.asarray(units.counts * np.multiply(*weights)[:, 0] @ np.square(shown[:, 0]))
    first, second = (np.einsum("ga,gaj->gj", own, shown) for own in weights)
    return np.asarray(units.counts @ (first * second))


def _across_units(batches: list[_Units], contrast: Array) -> float:
    gram, own = np.zeros((len(contrast),) * 2), 0.0
    for units in batches:
        ratios = units.leverages.clip(min=0) * inflation(units.leverages, 1.0)
        scales = np.sqrt(units.seen * units.design_effects * ratios)
        shared = np.einsum("gak,ga->gk", units.vectors, scales * units.along(contrast)[..., 0])
        gram += _gram(shared, units.counts)
        own += units.counts @ np.square(np.einsum("gk,gk->g", shared, shared))
    return max(float(np.square(gram).sum()) - own, 0.0)


def _covariations(batches: list[_Units], contrasts: Array) -> tuple[Array, Array]:
    """The contrasts' loadings on orthonormal axes, and the variance of each entry of their meat.

    The axes are taken from the last term back, so that a column's origin does not change them.
    Pairs of units add to the diagonal alone, but for terms that cancel.
    """
    axes, triangle = np.linalg.qr(contrasts[:, ::-1])
    (trace, across), total = np.zeros((2, axes.shape[1])), np.zeros((axes.shape[1],) * 2)
    for units in batches:
        columns = np.sqrt(units.seen)[..., None] * units.along(axes)
        squares = np.square(columns)
        own = _by_unit(squares)
        trace += units.counts @ own
        across += _across_bound(units, squares)
        products = _gram(own, units.counts)
        if columns.shape[1] == 1 or len(own) * total.size > MOST_PRODUCTS:  # then a bound
            total += 2.0 * products
        else:
            total += products + np.tensordot(units.counts, np.square(columns.mT @ columns), 1)
    total += np.diag(2.0 * across)
    scale = np.divide(1.0, trace, np.zeros(len(trace)), where=trace > 1e-12 * trace.max(initial=0))
    return triangle.T[::-1] * np.sqrt(trace), total * np.outer(scale, scale)


def _unseen_root(influence: Influence, meat: Array, unseen: Array) -> Array | None:
    """The variance along those directions, if it is like that along the others."""
    size, count = unseen.shape
    if not count:
        return None
    variance = meat.trace() / max(size - count, 1) if count < size else 0.0
    if count > _MOST_UNSEEN_COLUMNS:
        mixing = stream(0, "probes").normal(size=(count, _MOST_UNSEEN_COLUMNS))
        unseen = unseen @ mixing / np.sqrt(_MOST_UNSEEN_COLUMNS)
    scale = np.sqrt(variance if variance > 0 else max(meat.trace(), 1.0))
    return np.asarray(influence.whitener @ unseen * scale)
