"""Sweeps over all panels, whose sums by level are added up on the driver in a fixed order."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from parerm._absorb.cell_graph import CellGraph
from parerm._absorb.level_loops import sum_levels
from parerm._absorb.panel_sums import PanelSums, Sweep, Totals, sweep_panel
from parerm._engine.exchange import Buckets
from parerm._engine.meter import Meter
from parerm._engine.runners import InlineRunner
from parerm._engine.shards import Engine
from parerm._shard.cluster_sums import ClusterSums
from parerm._shard.moments import Moments
from parerm._typing import Array

# Shards go in waves, so that the driver never holds the sums by level of all of them.
_WAVE_BYTES = 300e6
_FEWEST_IN_A_WAVE = 4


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
        engine, waves = self.with_table(table), self._waves(width)
        for k, sums in enumerate(engine.in_waves("sweep", waves, sweep_panel, sweep, kept=kept)):
            self._add(k, sums, swept)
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

    def _waves(self, width: int) -> Iterator[range]:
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
