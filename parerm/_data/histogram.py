"""Quantiles from one read, which are the same however the rows are ordered or sharded.

Values are counted in bins by their leading bits, with as many bits as leave few enough bins. Some
rows never need coarser bins than all rows do, so the total is always the same histogram. While all
bits are kept, a bin is one value and the quantiles are exact.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from parerm._typing import Array

MOST_BINS = 16_384


@dataclass(frozen=True, eq=False)
class Histogram:
    """The bins that hold a value, in order. ``shift`` is the number of bits left out."""

    lowest: Array
    highest: Array
    counts: Array
    shift: int

    @classmethod
    def of(cls, values: Array, repeats: Array | None) -> Histogram:
        values = np.add(values, 0.0, dtype=np.float64)  # which turns -0.0 into 0.0
        if repeats is None:
            values, counts = np.sort(values), np.ones(len(values))
        else:
            order = np.argsort(values)
            values, counts = values[order], repeats[order].astype(np.float64)
        return cls(values, values, counts, 0)._merged()

    def __add__(self, other: Histogram) -> Histogram:
        lowest = np.append(self.lowest, other.lowest)
        order = np.argsort(lowest, kind="stable")
        highest, counts = (
            np.append(self.highest, other.highest),
            np.append(self.counts, other.counts),
        )
        shift = max(self.shift, other.shift)
        return Histogram(lowest[order], highest[order], counts[order], shift)._merged()

    def _merged(self) -> Histogram:
        bits = self.lowest.view(np.uint64)
        # Neighbours share a bin if they differ only in the bits that are left out.
        changes, shift = bits[1:] ^ bits[:-1], self.shift
        if len(changes) >= MOST_BINS:
            shift = max(shift, int(np.partition(changes, -MOST_BINS)[-MOST_BINS]).bit_length())
        starts = np.append(0, 1 + np.flatnonzero(changes >> np.uint64(shift)))
        highest = np.maximum.reduceat(self.highest, starts)
        return Histogram(self.lowest[starts], highest, np.add.reduceat(self.counts, starts), shift)

    def quantiles(self, count: int, lower: float, upper: float, *, of_distinct: bool) -> Array:
        """That many, evenly spaced, of the values within the bounds: R's default type.

        ``of_distinct`` counts each value once, as long as the bins can tell them apart.
        """
        inside = (self.highest >= lower) & (self.lowest <= upper)
        if not inside.any():
            return np.full(count, lower)
        counts = np.ones(inside.sum()) if of_distinct and not self.shift else self.counts[inside]
        # A bin's rows are taken to be evenly spread between its ends.
        ends = counts.cumsum()
        ranks = np.column_stack([ends - counts, ends - np.minimum(counts, 1.0)]).ravel()
        values = np.column_stack([self.lowest[inside], self.highest[inside]]).ravel()
        wanted = ranks[-1] * np.arange(1, count + 1) / (count + 1)
        return np.asarray(np.interp(wanted, ranks, values.clip(lower, upper)))
