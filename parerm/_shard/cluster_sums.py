"""Sums by cluster, in one or several ways."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy import sparse

from parerm._memory import count_bytes
from parerm._shard.rows import Shard
from parerm._typing import Array

DENSE_CELLS = 2_000_000
_ODD = np.uint64(0x9E3779B97F4A7C15)


def membership(clusters: Array) -> tuple[Array, sparse.csr_array]:
    """The distinct clusters, and a row for each with a 1 at each of its members."""
    codes, distinct = pd.factorize(clusters, sort=True)
    return distinct, summing(codes, len(distinct), np.ones(len(codes))).tocsr()


@dataclass(frozen=True)
class ClusterSums:
    """A row for each of some clusters, with no key twice.

    Attributes
    ----------
    crossings : the clusterings whose intersection each cluster belongs to, as a mask of bits
    shares : of the total weight
    """

    keys: Array
    crossings: Array
    shares: Array
    values: Array

    def __sizeof__(self) -> int:
        # Without this, Dask never spills them.
        return count_bytes(self)

    @classmethod
    def empty(cls, width: int) -> ClusterSums:
        return cls(np.empty(0, np.uint64), np.empty(0, np.uint8), np.empty(0), np.empty((0, width)))

    def take(self, rows: Array | slice) -> ClusterSums:
        return ClusterSums(*(column[rows] for column in vars(self).values()))

    def merged(self, *others: ClusterSums) -> ClusterSums:
        parts = [part for part in (self, *others) if len(part.keys)]
        if len(parts) < 2:
            return parts[0] if parts else self
        keys, codes = np.unique(np.concatenate([part.keys for part in parts]), return_inverse=True)
        crossings = np.empty(len(keys), np.uint8)
        crossings[codes] = np.concatenate([part.crossings for part in parts])
        shares = np.bincount(codes, np.concatenate([part.shares for part in parts]))
        values, start = np.zeros((len(keys), self.values.shape[1])), 0
        for part in parts:
            values[codes[start : start + len(part.keys)]] += part.values
            start += len(part.keys)
        return ClusterSums(keys, crossings, shares, values)


@dataclass(frozen=True)
class ClusterRows:
    """Rows on their way to the others of their clusters."""

    rows: Shard

    def __sizeof__(self) -> int:
        return count_bytes(self)

    @property
    def keys(self) -> Array:
        assert self.rows.clusters is not None
        return self.rows.clusters

    def take(self, rows: Array) -> ClusterRows:
        return ClusterRows(self.rows.take(rows))

    def merged(self, *others: ClusterRows) -> ClusterRows:
        shards = [part.rows for part in (self, *others) if len(part.rows)]
        return ClusterRows(Shard.stack(shards)) if shards else self


def in_one_way(shard: Shard, way: int) -> Shard:
    """With only one of its clusterings. Several are the columns of ``shard.clusters``."""
    assert shard.clusters is not None
    return shard if shard.clusters.ndim == 1 else replace(shard, clusters=shard.clusters[:, way])


def crossings_of(clusters: Array) -> Iterator[tuple[int, Array]]:
    """For each set of clusterings, its mask of bits and the keys of their intersection."""
    if clusters.ndim == 1:
        yield 1, clusters
        return
    n_ways = clusters.shape[1]
    for crossing in range(1, 2**n_ways):
        # Starting from the mask keeps firm 3 apart from year 3. The labels are hashed already, so
        # a plain sum of hashes would merge firm 2 under mask 1 with year 1 under mask 2.
        keys = np.full(len(clusters), crossing, np.uint64)
        for way in range(n_ways):
            if crossing >> way & 1:
                keys = pd.util.hash_array(keys * _ODD + clusters[:, way])
        yield crossing, keys


def effective_clusters(sample: Shard) -> float:
    """One over the chance that two rows share a cluster, in the clustering where that is most."""
    assert sample.clusters is not None
    assert sample.chances is not None
    counts, most = 1.0 / sample.chances, 0.0
    for keys in sample.clusters.reshape(len(sample), -1).T:
        sizes = np.bincount(pd.factorize(keys)[0], counts)
        most = max(most, (sizes @ sizes - counts @ counts) / counts.sum() ** 2)
    return 1.0 / max(most, 1e-12)


def most_cluster_bytes(
    sample: Shard | None, n_rows: float, n_ways: int, width: int, covered: float = 1.0
) -> Callable[[float], float]:
    """For a share of the shards, about the most that their sums by cluster can take.

    Any shard may have all the clusters that a sample shows, and its share of the others. By Good
    and Turing, the rows of those are about as many as the sample's lone rows stand for. If it has
    ``covered`` only some shards, the rest have as many clusters of their own as those do.
    """
    bounds = [(0.0, float(n_rows))] * (2**n_ways - 1)
    if sample is not None and len(sample) and (chances := sample.chances) is not None:
        assert sample.clusters is not None
        for crossing, keys in crossings_of(sample.clusters):
            codes, distinct = pd.factorize(keys)
            is_lone = np.bincount(codes)[codes] == 1
            unseen = (1.0 / chances[is_lone]).sum() + 3.0 / chances.min()
            first, second = np.array_split(codes, 2)
            n_local = len(distinct) - len(np.intersect1d(first, second))
            bounds[crossing - 1] = len(distinct), unseen + n_local * (1.0 / covered - 1.0)

    def most_bytes(share: float) -> float:
        n_clusters = (min(seen + share * unseen, share * n_rows) for seen, unseen in bounds)
        return 8.0 * (width + 2) * sum(n_clusters)

    return most_bytes


def by_cluster(clusters: Array, values: Array, shares: Array | None = None) -> ClusterSums:
    """The sums of ``values``, which has a row for each row, and of the rows' shares if given."""
    parts = []
    for crossing, keys, codes in _coded(clusters):
        totals = np.zeros(len(keys)) if shares is None else np.bincount(codes, shares, len(keys))
        sums = summing(codes, len(keys), np.ones(len(codes))) @ values
        parts.append((keys, crossing, totals, sums))
    return _end_to_end(parts)


def _coded(clusters: Array) -> Iterator[tuple[Array, Array, Array]]:
    """For each crossing: its mask and its key for each cluster, and each row's cluster."""
    for crossing, own in crossings_of(clusters):
        codes, keys = pd.factorize(own)
        yield np.full(len(keys), crossing, np.uint8), keys, codes


def summing(codes: Array, n_clusters: int, weights: Array) -> sparse.csc_array:
    entries = (weights, codes, np.arange(len(codes) + 1))
    return sparse.csc_array(entries, shape=(n_clusters, len(codes)))


def _end_to_end(parts: list[tuple[Array, Array, Array, Array]]) -> ClusterSums:
    # The keys of different crossings differ, so there is nothing to merge.
    return ClusterSums(*map(np.concatenate, zip(*parts, strict=True)))
