"""Sums by cluster of a few scores, for the errors of some of a model's many parameters.

Each row brings its scores, then its weight, and then as many partial leverages as it has scores.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import sparse

from parerm._shard.cluster_sums import ClusterSums, crossings_of
from parerm._shard.sums import Sums
from parerm._typing import Array


@dataclass(frozen=True)
class ScoreTotals(Sums):
    """Of rows or of whole clusters.

    Attributes
    ----------
    meat : of the scores and the weight
    counts : the clusters of each clustering
    leverages : for each clustering, the partial leverages' sums and their sums of squares
    """

    meat: Array
    counts: Array
    leverages: Array

    @classmethod
    def of(cls, values: Array, repeats: Array | None = None) -> ScoreTotals:
        """``values`` has a row for each row, or for each cluster of one clustering."""
        width = (values.shape[1] + 1) // 2
        products = np.dot(values.T if repeats is None else values.T / repeats, values)
        leverages = [(np.ones(len(values)) @ values)[width:], products.diagonal()[width:]]
        return cls(products[:width, :width], np.array([len(values)]), np.array([leverages]))


def effective_counts_of(leverages: Array, most: float) -> Array:
    """What each error rests on, in the clustering where that is least. Infinite for no error."""
    totals, squares = leverages.swapaxes(0, 1)
    counts = np.divide(totals**2, squares, np.full(totals.shape, np.inf), where=squares > 0)
    least = counts.min(axis=0)
    return np.where(np.isfinite(least), np.minimum(least, max(most, 0.0)), np.inf)


def by_cluster(clusters: Array, values: Array) -> ClusterSums:
    """``values`` has a row for each row."""
    parts, ones = [], np.ones(len(values))
    for crossing, own in crossings_of(clusters):
        codes, keys = pd.factorize(own)
        entries = (ones, codes, np.arange(len(codes) + 1))
        sums = sparse.csc_array(entries, shape=(len(keys), len(codes))) @ values
        parts.append((keys, np.full(len(keys), crossing, np.uint8), np.zeros(len(keys)), sums))
    # The keys of different crossings differ, so there is nothing to merge.
    return ClusterSums(*map(np.concatenate, zip(*parts, strict=True)))


def bucket_totals(bucket: ClusterSums, n_ways: int) -> ScoreTotals:
    """By inclusion and exclusion, the meat of an even number of ways is subtracted."""
    parts = {c: ScoreTotals.of(bucket.values[bucket.crossings == c]) for c in range(1, 2**n_ways)}
    ways = [parts[2**way] for way in range(n_ways)]
    return ScoreTotals(
        np.sum([part.meat * (-1) ** (c.bit_count() + 1) for c, part in parts.items()], axis=0),
        np.concatenate([way.counts for way in ways]),
        np.concatenate([way.leverages for way in ways]),
    )
