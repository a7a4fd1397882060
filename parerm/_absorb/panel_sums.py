"""One shard's sums for a Newton step, and for the sandwich.

Each row has a column for its linear predictor, and then one for each partialled-out slope: some
combination of its terms, plus a number for each of its levels.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from parerm._absorb.level_loops import add_levels, sum_levels
from parerm._absorb.panel import Panel
from parerm._memory import count_bytes
from parerm._shard.backends import choose_backend
from parerm._shard.cluster_sums import ClusterSums
from parerm._shard.cluster_sums import by_cluster as by_key
from parerm._shard.moments import Moments, measure
from parerm._shard.rows import Shard
from parerm._shard.sums import Sums
from parerm._typing import Array
from parerm.losses import Loss
from parerm.losses._family import family_of

_CELLS_A_BLOCK = 100_000
# Far below what matters, it keeps every level's equation solvable.
_LEAST_CURVATURE = 1e-100
_PROBED_ROWS = 4096


@dataclass(frozen=True, kw_only=True)
class Sweep:
    """What a sweep is to sum.

    Attributes
    ----------
    coef : a row for each term, and a column for each of a row's columns
    measures : whether to find the rows' moments, and the factors that nest in the clusters
    start_mean : if given, the loss is expanded halfway from each target to this, as IRLS starts
    damping : a row's least curvature, as a share of its gradient, or without a likelihood of its
        secant
    influences : for the last sweep, a row for each slope: its estimate's response to the columns
    cluster_factor : as in a recipe
    """

    loss: Loss
    coef: Array
    measures: bool
    wants_cells: bool
    start_mean: float | None = None
    damping: float = 0.0
    influences: Array | None = None
    cluster_factor: int | None = None


@dataclass(frozen=True)
class Totals(Sums):
    """Sums over the rows. A score is a row's gradient, and then its weight.

    Attributes
    ----------
    size : of the losses, for telling a rise from rounding
    products : the gradient, and below it the Hessian, of the slopes' columns
    leverages : of each slope's partial leverages, the sum and the sum of squares
    n_flat : the rows without curvature
    """

    loss: float
    size: float
    slope_squares: float
    products: Array
    meat: Array
    leverages: Array
    pearson: float
    n_flat: int


@dataclass(frozen=True)
class PanelSums:
    """A shard's result. The arrays by level follow its own levels.

    Attributes
    ----------
    by_level : the gradient, the weighted columns and the curvature
    by_cell : the curvature
    by_cluster : for the levels of the factor that is the clustering: scores, then leverages
    nests : by factor and clustering, each level's cluster (a key, or a code of the factor that is
        the clustering), unless some level has two
    """

    totals: Totals
    moments: Moments | None
    by_level: Array
    by_cell: Array | None
    by_cluster: Array | None
    nests: dict[tuple[int, int], Array]

    def __sizeof__(self) -> int:
        return count_bytes(self)


def columns_by_block(panel: Panel, table: Array, coef: Array) -> Iterator[tuple[int, Shard, Array]]:
    """Each block's first row, its rows, and their columns, the offset included in the first."""
    start, table = 0, np.ascontiguousarray(table)
    for rows in panel.rows.runs(max(_CELLS_A_BLOCK // coef.shape[1], 1024)):
        # The constant is in the table, and adding one along such short rows would be slow.
        products = (part.matvec(coef[part.terms]) for part in rows.design.parts)
        of_terms = next(products, None)
        of_terms = (
            np.zeros((len(rows), coef.shape[1])) if of_terms is None else sum(products, of_terms)
        )
        columns = add_levels(of_terms, table, panel.codes, start)
        if rows.offset is not None:
            columns[0] += rows.offset
        yield start, rows, columns
        start += len(rows)


def sweep_panel(
    with_table: tuple[Panel, Array], sweep: Sweep
) -> tuple[PanelSums, ClusterSums | None]:
    """The second result has the sums of clusters that are no factor's levels."""
    # A trial step may overflow the loss, and is then rejected.
    with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
        return _sweep(*with_table, sweep)


def _sweep(panel: Panel, table: Array, sweep: Sweep) -> tuple[PanelSums, ClusterSums | None]:
    n_rows, width, family = len(panel.rows), sweep.coef.shape[1], family_of(sweep.loss)
    is_last, factor = sweep.influences is not None, sweep.cluster_factor
    by_level, by_row = np.zeros((len(table), width + 1)), np.empty(n_rows * sweep.wants_cells)
    is_keyed = is_last and panel.rows.clusters is not None
    by_cluster = np.zeros((len(table), 2 * width - 1)) if is_last and factor is not None else None
    for_keys = np.empty((n_rows * is_keyed, 2 * width - 1))
    loss = size = slope_squares = pearson = 0.0
    products, meat = np.zeros((width, width - 1)), np.zeros((width, width))
    leverages, n_flat = np.zeros((2, width - 1)), 0
    for start, rows, columns in columns_by_block(panel, table, sweep.coef):
        eta, partialled, own = columns[0], columns[1:], slice(start, start + len(rows))
        weighted = np.empty((width + 1, len(rows)))
        values, slopes, curvatures = _derivatives(rows.target, eta, sweep)
        if not family.is_likelihood:
            n_flat += int(np.count_nonzero(curvatures == 0))
            curvatures = np.maximum(
                curvatures, sweep.damping * _secants(sweep.loss, rows, eta, slopes)
            )
        elif sweep.damping:
            curvatures = np.maximum(curvatures, sweep.damping * np.abs(slopes))
        if not family.is_quadratic:
            curvatures = np.maximum(curvatures, _LEAST_CURVATURE)
        if rows.weights is not None:
            values, slopes, curvatures = (rows.weights * v for v in (values, slopes, curvatures))
        weighted[0], weighted[-1] = slopes, curvatures
        np.multiply(partialled, curvatures, out=weighted[1:-1])
        sum_levels(weighted, by_level, panel.codes, start)
        products += _inner(weighted[:-1], partialled)
        loss += values.sum()
        size += 0.0 if family.is_quadratic else np.abs(values).sum()
        slope_squares += np.dot(slopes, slopes if rows.repeats is None else slopes / rows.repeats)
        if sweep.wants_cells:
            by_row[own] = curvatures
        if sweep.influences is None:
            continue
        scores = np.empty((2 * width - 1, len(rows)))
        np.multiply(partialled, slopes, out=scores[: width - 1])
        scores[width - 1] = 1.0 if rows.weights is None else rows.weights
        partial = np.square(np.dot(sweep.influences, partialled), out=scores[width:])
        partial *= curvatures
        once = scores if rows.repeats is None else scores / rows.repeats
        meat += _inner(once[:width], scores[:width])
        leverages += partial.sum(axis=1), np.einsum("ij,ij->i", once[width:], partial)
        if family.needs_pearson:
            squares = family.pearson(rows.target, eta)
            pearson += np.nan if squares is None else np.dot(scores[width - 1], squares)
        if by_cluster is not None and factor is not None:
            sum_levels(scores, by_cluster, panel.codes[factor : factor + 1], start)
        elif is_keyed:
            for_keys[own] = scores.T
    moments = measure(panel.rows, sweep.loss) if sweep.measures and n_rows else None
    totals = Totals(loss, size, slope_squares, products, meat, leverages, pearson, n_flat)
    if by_cluster is not None and factor is not None:
        by_cluster = by_cluster[panel.bounds[factor] : panel.bounds[factor + 1]].copy()
    by_cell = None
    if sweep.wants_cells:
        by_cell = by_row if panel.cells is None else np.bincount(panel.cells, by_row)
    nests = _nests(panel, factor) if sweep.measures else {}
    sums = PanelSums(totals, moments, by_level, by_cell, by_cluster, nests)
    keys = panel.rows.clusters
    return sums, by_key(keys, for_keys) if is_keyed and keys is not None else None


def _inner(first: Array, second: Array) -> Array:
    """``first second'``. With very few rows, BLAS is faster on one of them at a time."""
    if len(first) * len(second) > 16:
        return np.asarray(np.dot(first, second.T))
    return np.array([np.dot(second, row) for row in first])


def _derivatives(y: Array, eta: Array, sweep: Sweep) -> tuple[Array, Array, Array]:
    loss = sweep.loss
    if sweep.start_mean is None:
        values, slopes, curvatures = choose_backend(1).derivatives(loss, y, eta, order=2)
        return values, slopes, curvatures
    mean = 0.5 * (y + sweep.start_mean)
    near = family_of(loss).link.function(mean)
    curvatures = loss.hessian(mean, near)
    return np.zeros(1), loss.gradient(y, near) + curvatures * (eta - near), curvatures


def _secants(loss: Loss, rows: Shard, eta: Array, slopes: Array) -> Array:
    """The weights of IRLS for a loss like Huber's, whose curvature can be 0 far from the fit."""
    ratios = np.abs(slopes / (loss.mean(eta) - rows.target))
    is_usable = np.isfinite(ratios) & (ratios > 0)
    return np.where(is_usable, ratios, ratios[is_usable].mean() if is_usable.any() else 1.0)


def _nests(panel: Panel, cluster_factor: int | None) -> dict[tuple[int, int], Array]:
    def clusters(way: int, rows: slice) -> Array:
        if cluster_factor is not None:
            return np.asarray(panel.codes[cluster_factor, rows])
        assert panel.rows.clusters is not None
        return np.asarray(np.atleast_2d(panel.rows.clusters[rows].T)[way]).view(np.int64)

    given, nests = panel.rows.clusters, {}
    n_ways = int(cluster_factor is not None) if given is None else len(np.atleast_2d(given.T))
    for factor, codes in enumerate(panel.codes):
        for way in range(n_ways * (factor != cluster_factor)):
            table = np.zeros(panel.bounds[-1], np.int64)
            for rows in (slice(_PROBED_ROWS), slice(16 * _PROBED_ROWS), slice(None)):
                table[codes[rows]] = keys = clusters(way, rows)
                if (table.take(codes[rows]) != keys).any():
                    break
            else:
                nests[factor, way] = table[panel.bounds[factor] : panel.bounds[factor + 1]].copy()
    return nests
