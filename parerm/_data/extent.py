"""What center, scale and a spline's knots need to know of all rows."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from parerm._data.histogram import Histogram
from parerm._typing import Array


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
        if repeats is not None:
            values, repeats = values[repeats > 0], repeats[repeats > 0]
        if not len(values):
            return cls()
        # Measured from one of the values, so that a constant has no spread at all.
        gaps = np.subtract(values, values[0], dtype=np.float64)
        with np.errstate(over="ignore", invalid="ignore"):
            shift = np.average(gaps, weights=repeats)
            variance = np.average(np.square(gaps - shift), weights=repeats)
        count = float(len(values) if repeats is None else repeats.sum())
        mean = float(values[0]) + float(shift)
        histogram = Histogram.of(values, repeats) if with_quantiles else None
        lowest, highest = float(values.min()), float(values.max())
        return cls(count, mean, count * float(variance), lowest, highest, histogram)

    def __add__(self, other: Extent) -> Extent:
        if not (self.count and other.count):
            return self if self.count else other
        count, gap = self.count + other.count, other.mean - self.mean
        return Extent(
            count,
            self.mean + gap * (other.count / count),
            self.squares + other.squares + gap * gap * (self.count * other.count / count),
            min(self.lowest, other.lowest),
            max(self.highest, other.highest),
            self.histogram + other.histogram if self.histogram and other.histogram else None,
        )
