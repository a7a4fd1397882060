"""What center, scale and a spline's knots need to know of all rows: mean, range and quantiles."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from parerm._typing import Array

MOST_BINS = 16_384


@dataclass(frozen=True, eq=False)
class Histogram:
    """Quantiles from one read, which are the same however the rows are ordered or sharded.

    Values are binned by their leading bits, dropping the fewest bits (``shift``) that leave at most
    MOST_BINS bins. A part of the rows never needs coarser bins than all rows do, so the total is
    always the same. While no bits are dropped, a bin is one value and the quantiles are exact.
    """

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
        highest = np.append(self.highest, other.highest)
        counts = np.append(self.counts, other.counts)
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


@dataclass(frozen=True)
class Extent:
    """Of one column. ``squares`` is the sum of the squared distances from the mean."""

    count: float = 0.0
    mean: float = 0.0
    squares: float = 0.0
    lowest: float = np.inf
    highest: float = -np.inf
    histogram: Histogram | None = None

    @classmethod
    def of(cls, values: Array, repeats: Array | None, *, with_quantiles: bool = False) -> Extent:
        if (is_missing := np.isnan(values)).any():
            values, repeats = values[~is_missing], None if repeats is None else repeats[~is_missing]
        if repeats is not None:
            values, repeats = values[repeats > 0], repeats[repeats > 0]
        if not len(values):
            return cls()
        # Measured from one of the values, so that a constant's variance is exactly 0.
        deviations = np.subtract(values, values[0], dtype=np.float64)
        with np.errstate(over="ignore", invalid="ignore"):
            shift = np.average(deviations, weights=repeats)
            variance = np.average(np.square(deviations - shift), weights=repeats)
        count = float(len(values) if repeats is None else repeats.sum())
        mean = float(values[0]) + float(shift)
        histogram = Histogram.of(values, repeats) if with_quantiles else None
        lowest, highest = float(values.min()), float(values.max())
        return cls(count, mean, count * float(variance), lowest, highest, histogram)

    def __add__(self, other: Extent) -> Extent:
        if not (self.count and other.count):
            return self if self.count else other
        count, difference = self.count + other.count, other.mean - self.mean
        return Extent(
            count,
            self.mean + difference * (other.count / count),
            self.squares
            + other.squares
            + difference * difference * (self.count * other.count / count),
            min(self.lowest, other.lowest),
            max(self.highest, other.highest),
            self.histogram + other.histogram if self.histogram and other.histogram else None,
        )
