"""Sums by the value of a number, in bounded memory, whatever the shards.

A cell holds the values whose leading bits agree. The result keeps as many bits as fit in
``MOST_CELLS`` cells, which depends on the set of values alone. So it has exact quantiles up to
that many different values, and close ones beyond.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from parerm._typing import Array

MOST_CELLS = 2**14


@dataclass(frozen=True)
class ValueCells:
    """Cells in rising order, each with its least and greatest value, and a row of sums."""

    keys: Array
    n_dropped_bits: int
    lowest: Array
    highest: Array
    sums: Array

    @classmethod
    def of(cls, values: Array, sums: Array, noisy_bits: int = 0) -> ValueCells:
        """``noisy_bits`` are rounded away, so that rounding errors do not break ties."""
        return cls(_keys(values, noisy_bits), noisy_bits, values, values, sums)._merged()

    @classmethod
    def of_probabilities(cls, values: Array, sums: Array, noisy_bits: int) -> ValueCells:
        """Keyed by the odds, since floats are far coarser near 1 than near 0."""
        rounded = (_keys(values, noisy_bits) << noisy_bits).view(np.float64)
        with np.errstate(divide="ignore"):
            odds = rounded / (1.0 - rounded)
        return cls(_keys(odds, 0), 0, values, values, sums)._merged()

    def __add__(self, other: ValueCells) -> ValueCells:
        both, n_bits = (self, other), max(self.n_dropped_bits, other.n_dropped_bits)
        return ValueCells(
            np.concatenate([h.keys >> (n_bits - h.n_dropped_bits) for h in both]),
            n_bits,
            np.concatenate([h.lowest for h in both]),
            np.concatenate([h.highest for h in both]),
            np.concatenate([h.sums for h in both]),
        )._merged()

    def __sizeof__(self) -> int:
        return self.sums.nbytes + 3 * self.keys.nbytes

    def _merged(self) -> ValueCells:
        if not len(self.keys):
            return self
        order = np.argsort(self.keys)
        keys, n_bits = self.keys[order], 0
        # Neighbours share a cell once their highest differing bit is dropped.
        differences = (keys[1:] ^ keys[:-1]).view(np.uint64)
        if len(differences) >= MOST_CELLS:
            n_bits = int(np.partition(differences, -MOST_CELLS)[-MOST_CELLS]).bit_length()
        ordered = ValueCells(
            keys >> n_bits,
            self.n_dropped_bits + n_bits,
            self.lowest[order],
            self.highest[order],
            self.sums[order],
        )
        return ordered._runs(ordered.keys)

    def _runs(self, labels: Array) -> ValueCells:
        """With each run of equal labels as one cell."""
        starts = np.flatnonzero(np.r_[True, labels[1:] != labels[:-1]])
        return ValueCells(
            labels[starts],
            self.n_dropped_bits,
            np.minimum.reduceat(self.lowest, starts),
            np.maximum.reduceat(self.highest, starts),
            np.add.reduceat(self.sums, starts),
        )

    def quantile_bins(self, weights: Array, n_bins: int) -> ValueCells:
        """Bins of nearly equal weight. A cell goes whole to the bin that its middle is in."""
        middles = (np.cumsum(weights) - weights / 2) / weights.sum()
        # The margin keeps a middle that lies on an edge from depending on the order of sums.
        return self._runs(np.minimum(np.floor(n_bins * middles + 1e-9), n_bins - 1))


def _keys(values: Array, n_bits: int) -> Array:
    """Integers in the order of the values, with their last bits rounded away."""
    bits = np.abs(values).view(np.int64)
    return np.asarray((np.where(values < 0, -bits, bits) + (1 << n_bits) // 2) >> n_bits)
