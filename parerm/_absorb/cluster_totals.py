"""The clustered meat and leverages, from each cluster's sums."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from parerm._absorb.panel_rounds import Panels, Swept
from parerm._shard.cluster_sums import ClusterSums
from parerm._shard.sums import Sums
from parerm._typing import Array


@dataclass(frozen=True)
class ClusterTotals(Sums):
    """The meat of the scores; and for each clustering its clusters and leverages, as for rows."""

    meat: Array
    counts: Array
    leverages: Array

    @classmethod
    def of(cls, values: Array) -> ClusterTotals:
        """``values`` has a row for each cluster of one clustering: scores, then leverages."""
        width = (values.shape[1] + 1) // 2
        products = np.dot(values.T, values)
        leverages = [(np.ones(len(values)) @ values)[width:], products.diagonal()[width:]]
        return cls(products[:width, :width], np.array([len(values)]), np.array([leverages]))


def cluster_totals(panels: Panels, swept: Swept, n_ways: int) -> ClusterTotals:
    if panels.cluster_factor is not None:
        assert swept.by_cluster is not None
        return ClusterTotals.of(swept.by_cluster[panels.levels(panels.cluster_factor)])
    most_bytes = 16.0 * swept.by_level.shape[1] * sum(panels.lengths) * (2**n_ways - 1)
    return panels.buckets(swept, most_bytes).total(_of_bucket, n_ways)


def _of_bucket(bucket: ClusterSums, n_ways: int) -> ClusterTotals:
    """By inclusion and exclusion, the meat of an even number of ways is subtracted."""
    parts = {c: ClusterTotals.of(bucket.values[bucket.crossings == c]) for c in range(1, 2**n_ways)}
    ways = [parts[2**way] for way in range(n_ways)]
    return ClusterTotals(
        np.sum([part.meat * (-1) ** (c.bit_count() + 1) for c, part in parts.items()], axis=0),
        np.concatenate([way.counts for way in ways]),
        np.concatenate([way.leverages for way in ways]),
    )
