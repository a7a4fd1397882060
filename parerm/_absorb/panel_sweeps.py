"""The sums for a Newton step and the sandwich: of one panel, and of all in a fixed order.

Each row has a column for its linear predictor, and then one for each partialled-out slope: some
combination of its terms, plus a number for each of its levels.
"""

from __future__ import annotations

import gc
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from parerm._absorb.cell_graph import CellGraph, add_levels, sum_levels
from parerm._absorb.panel import Panel
from parerm._engine.exchange import Buckets
from parerm._engine.meter import Meter
from parerm._engine.runners import InlineRunner
from parerm._engine.shards import Engine
from parerm._shard.cluster_sums import ClusterSums
from parerm._shard.cluster_sums import by_cluster as by_key
from parerm._shard.model import choose_backend
from parerm._shard.moments import Moments, measure
from parerm._shard.rows import Shard, Spillable
from parerm._shard.sums import Sums
from parerm._typing import Array
from parerm.losses import Loss
from parerm.losses._family import family_of

_CELLS_A_BLOCK = 100_000
# This floor is too small to change a fit, and keeps every level's equation solvable.
_LEAST_CURVATURE = 1e-100
_PROBED_ROWS = 4096
# Shards go in waves, so that the driver never holds the sums by level of all of them.
_WAVE_BYTES = 100e6
_FEWEST_IN_A_WAVE = 2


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
    gradient_size : if given, about the greatest weighted gradient. The sums by level then have
        two parts, of which the coarser is exact, so that heavy rows cancel without a trace.
    """

    loss: Loss
    coef: Array
    measures: bool
    wants_cells: bool
    start_mean: float | None = None
    damping: float = 0.0
    influences: Array | None = None
    cluster_factor: int | None = None
    gradient_size: float = 0.0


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
    gradient_squares: float
    products: Array
    meat: Array
    leverages: Array
    pearson: float
    n_flat: int


@dataclass(frozen=True)
class PanelSums(Spillable):
    """A shard's result. The arrays by level follow its own levels.

    Attributes
    ----------
    by_level : the gradient, the weighted columns and the curvature
    fine_gradient : what ``by_level`` lacks of the gradient, if that is summed in two parts
    by_cell : the curvature
    by_cluster : for the levels of the factor that is the clustering: scores, then leverages
    nests : by factor and clustering, each level's cluster (a key, or a code of the factor that is
        the clustering), unless some level has two
    """

    totals: Totals
    moments: Moments | None
    by_level: Array
    fine_gradient: Array
    by_cell: Array | None
    by_cluster: Array | None
    nests: dict[tuple[int, int], Array]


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
    loss = size = gradient_squares = pearson = 0.0
    products, meat = np.zeros((width, width - 1)), np.zeros((width, width))
    leverages, n_flat = np.zeros((2, width - 1)), 0
    fine_gradient = np.zeros((len(table) if sweep.gradient_size else 0, 1))
    for start, rows, columns in columns_by_block(panel, table, sweep.coef):
        eta, partialled, own = columns[0], columns[1:], slice(start, start + len(rows))
        weighted = np.empty((width + 1, len(rows)))
        values, gradients, curvatures = _derivatives(rows.target, eta, sweep)
        if not family.is_likelihood:
            n_flat += int(np.count_nonzero(curvatures == 0))
            curvatures = np.maximum(
                curvatures, sweep.damping * _secants(sweep.loss, rows, eta, gradients)
            )
        elif sweep.damping:
            curvatures = np.maximum(curvatures, sweep.damping * np.abs(gradients))
        if not family.is_quadratic:
            curvatures = np.maximum(curvatures, _LEAST_CURVATURE)
        if rows.weights is not None:
            values, gradients, curvatures = (
                rows.weights * v for v in (values, gradients, curvatures)
            )
        weighted[0], weighted[-1] = gradients, curvatures
        np.multiply(partialled, curvatures, out=weighted[1:-1])
        products += _inner(weighted[:-1], partialled)
        if sweep.gradient_size:
            grid = np.exp2(np.ceil(np.log2(sweep.gradient_size)) - 30)
            weighted[0] = np.round(gradients / grid) * grid
            sum_levels(gradients - weighted[:1], fine_gradient, panel.codes, start)
        sum_levels(weighted, by_level, panel.codes, start)
        loss += values.sum()
        size += 0.0 if family.is_quadratic else np.abs(values).sum()
        gradient_squares += np.dot(
            gradients, gradients if rows.repeats is None else gradients / rows.repeats
        )
        if sweep.wants_cells:
            by_row[own] = curvatures
        if sweep.influences is None:
            continue
        scores = np.empty((2 * width - 1, len(rows)))
        np.multiply(partialled, gradients, out=scores[: width - 1])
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
    totals = Totals(loss, size, gradient_squares, products, meat, leverages, pearson, n_flat)
    if by_cluster is not None and factor is not None:
        by_cluster = by_cluster[panel.bounds[factor] : panel.bounds[factor + 1]].copy()
    by_cell = None
    if sweep.wants_cells:
        by_cell = by_row if panel.cells is None else np.bincount(panel.cells, by_row)
    nests = _nests(panel, factor) if sweep.measures else {}
    sums = PanelSums(totals, moments, by_level, fine_gradient, by_cell, by_cluster, nests)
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
        values, gradients, curvatures = choose_backend(1).derivatives(loss, y, eta, order=2)
        return values, gradients, curvatures
    mean = 0.5 * (y + sweep.start_mean)
    near = family_of(loss).link.function(mean)
    curvatures = loss.hessian(mean, near)
    return np.zeros(1), loss.gradient(y, near) + curvatures * (eta - near), curvatures


def _secants(loss: Loss, rows: Shard, eta: Array, gradients: Array) -> Array:
    """The weights of IRLS for a loss like Huber's, whose curvature can be 0 far from the fit."""
    ratios = np.abs(gradients / (loss.mean(eta) - rows.target))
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


@dataclass(kw_only=True)
class Swept:
    """The sums of all panels, as in ``PanelSums``, by the graph's levels and cells.

    Attributes
    ----------
    keyed : references to each shard's sums of clusters that are no factor's levels
    nests : by factor and clustering, each level's cluster and whether that is known yet
    """

    by_level: Array
    by_cell: Array | None
    by_cluster: Array | None
    totals: Totals | None = None
    moments: Moments | None = None
    keyed: list[Any] = field(default_factory=list)
    nests: dict[tuple[int, int], tuple[Array, Array]] | None = None


@dataclass(frozen=True, kw_only=True)
class Panels:
    """The panels, and how their levels are numbered in the graph.

    Attributes
    ----------
    order : the user's position of each of the graph's factors
    numbers : for each panel, the graph's number for each of its levels
    local_bounds : for each panel, where each factor's levels start among its own
    lengths : the rows of each, at most
    has_keyed_clusters : whether there are clusters that are no factor's levels
    """

    shards: Engine
    graph: CellGraph
    order: Array
    numbers: list[Array]
    local_bounds: list[Array]
    lengths: list[int]
    cluster_factor: int | None
    has_keyed_clusters: bool

    def levels(self, factor: int) -> slice:
        """The graph's numbers for the factor at this position of the user's."""
        return self.graph.levels(self.order.tolist().index(factor))

    def with_table(self, table: Array) -> Engine:
        """Each panel, paired with its own rows of a table by the graph's levels."""
        return self.shards.paired(lambda k: table.take(self.numbers[k], axis=0))

    def sweep(self, table: Array, sweep: Sweep) -> Swept:
        width, is_last = table.shape[1], sweep.influences is not None
        by_cluster = None
        if is_last and self.cluster_factor is not None:
            by_cluster = np.zeros((len(table), 2 * width - 1))
        swept = Swept(
            by_level=np.zeros((len(table), width + 1)),
            by_cell=np.empty(len(self.graph.others)) if sweep.wants_cells else None,
            by_cluster=by_cluster,
        )
        kept = swept.keyed if is_last and self.has_keyed_clusters else None
        engine, waves = self.with_table(table), list(self.waves(width))
        ends = {wave[-1] for wave in waves if len(waves) > 1}
        fine_gradient = np.zeros((len(table) if sweep.gradient_size else 0, 1))
        for k, sums in enumerate(engine.in_waves("sweep", waves, sweep_panel, sweep, kept=kept)):
            if k in ends:
                gc.collect()  # Dask leaves what it has sent in reference cycles
            self._add(k, sums, swept)
            if sweep.gradient_size:
                sum_levels(sums.fine_gradient.T, fine_gradient, self.numbers[k][None])
        swept.by_level[: len(fine_gradient), :1] += fine_gradient
        return swept

    def cluster_buckets(self, swept: Swept, n_ways: int) -> Buckets:
        """Of a last sweep. Unless they are a factor's levels, clusters meet on the workers."""
        if self.cluster_factor is None:
            n_bytes = 16.0 * swept.by_level.shape[1] * sum(self.lengths) * (2**n_ways - 1)
            return self.shards.regroup_by_key(swept.keyed, lambda share: share * n_bytes)
        assert swept.by_cluster is not None
        values = swept.by_cluster[self.levels(self.cluster_factor)]
        keys, crossings = np.arange(len(values), dtype=np.uint64), np.ones(len(values), np.uint8)
        sums = ClusterSums(keys, crossings, np.zeros(len(values)), values)
        return Buckets([sums], InlineRunner(), Meter())

    def waves(self, width: int) -> Iterator[range]:
        start, size = 0, 0.0
        for k, (numbers, length) in enumerate(zip(self.numbers, self.lengths, strict=True)):
            size += 32.0 * width * len(numbers) + 8.0 * length * bool(self.graph.places)
            # An even count leaves no thread idle at the end of a wave.
            is_full = size > _WAVE_BYTES and not (k + 1 - start) % _FEWEST_IN_A_WAVE
            if is_full or k + 1 == len(self.numbers):
                yield range(start, k + 1)
                start, size = k + 1, 0.0

    def _add(self, k: int, sums: PanelSums, swept: Swept) -> None:
        numbers, bounds = self.numbers[k], self.local_bounds[k]
        with np.errstate(over="ignore", invalid="ignore"):
            swept.totals = sums.totals if swept.totals is None else swept.totals + sums.totals
            sum_levels(sums.by_level.T, swept.by_level, numbers[None])
            if swept.by_cluster is not None and sums.by_cluster is not None:
                assert self.cluster_factor is not None
                start = int(bounds[self.cluster_factor])
                sum_levels(sums.by_cluster.T, swept.by_cluster, numbers[None], start)
        if swept.by_cell is not None:
            swept.by_cell[self.graph.places[k]] = sums.by_cell
        if sums.moments is not None:
            swept.moments = sums.moments if swept.moments is None else swept.moments + sums.moments
            self._add_nests(k, sums, swept)

    def _add_nests(self, k: int, sums: PanelSums, swept: Swept) -> None:
        if swept.nests is None:
            n_levels = len(swept.by_level)
            swept.nests = {
                p: (np.zeros(n_levels, int), np.zeros(n_levels, bool)) for p in sums.nests
            }
        for pair, (clusters, is_known) in list(swept.nests.items()):
            if pair not in sums.nests:
                del swept.nests[pair]
                continue
            own = slice(*self.local_bounds[k][pair[0] : pair[0] + 2])
            has_rows = sums.by_level[own, -1] > 0
            levels, found = self.numbers[k][own][has_rows], sums.nests[pair][has_rows]
            found = found if self.cluster_factor is None else self.numbers[k][found]
            if (is_known[levels] & (clusters[levels] != found)).any():
                del swept.nests[pair]
            clusters[levels], is_known[levels] = found, True
