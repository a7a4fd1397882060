"""A table as a population: its independent units, drawn with replacement."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from parerm._shard.rows import Shard
from parerm._typing import Array


@dataclass(frozen=True)
class TableRows:
    """Draws keep the table's order. ``n_rows`` counts a row as often as a frequency weight says.

    Attributes
    ----------
    members, sizes : with clusters, the rows cluster by cluster, and how many each cluster has
    """

    table: Shard
    is_frequency: bool
    members: Array | None = None
    sizes: Array | None = None

    @classmethod
    def of(cls, table: Shard, is_frequency: bool) -> TableRows:
        if table.clusters is None:
            return cls(table, is_frequency)
        _, sizes = np.unique(table.clusters, return_counts=True)
        return cls(table, is_frequency, np.argsort(table.clusters, kind="stable"), sizes)

    @property
    def n_rows(self) -> float:
        return self.table.weight if self.is_frequency else len(self.table)

    def share(self, n_rows: int) -> float:
        """The units of a draw over those of the table. Whole clusters give about ``n_rows``."""
        if self.sizes is None:
            return n_rows / self.n_rows
        return max(round(len(self.sizes) * n_rows / self.n_rows), 2) / len(self.sizes)

    def draw(self, rng: np.random.Generator, n_rows: int) -> Shard:
        table = self.table
        if self.members is not None and self.sizes is not None:
            return self._draw_clusters(rng, self.members, self.sizes, self.share(n_rows))
        if self.is_frequency:
            counts = rng.multinomial(n_rows, table.shares(table.weight))
            return replace(table, weights=counts.astype(np.float64)).with_weight()
        return table.take(np.sort(rng.integers(len(table), size=n_rows)))

    def _draw_clusters(
        self, rng: np.random.Generator, members: Array, sizes: Array, share: float
    ) -> Shard:
        drawn = rng.integers(len(sizes), size=round(share * len(sizes)))
        # Each draw is a cluster of its own, or a cluster drawn twice would count as one.
        label = np.repeat(np.arange(len(drawn)), sizes[drawn])
        before_end = np.cumsum(sizes[drawn])[label] - np.arange(len(label))
        rows = members[np.cumsum(sizes)[drawn][label] - before_end]
        order = np.argsort(rows, kind="stable")
        return replace(self.table.take(rows[order]), clusters=label[order].astype(np.uint64))
