"""Counts of levels and of their combinations, and sums of the numbers that are not missing."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from parerm._columns import Labels, names_in_arrow
from parerm._typing import Array


@dataclass(frozen=True)
class Tallying:
    """What a fit needs to know of its rows, besides which levels occur.

    Attributes
    ----------
    factors : each factor, or combination of factors, whose rows are counted
    by_weight : whether a row counts as often as its weight says
    means : whether the numbers' means are needed, to fill in those that are missing
    """

    factors: tuple[tuple[str, ...], ...] = ()
    by_weight: bool = False
    means: bool = False


@dataclass(frozen=True)
class Tally:
    """A table with the names of the levels in a column for each factor, and then their count.

    Only its first ``n_distinct`` rows are known to differ.
    """

    table: pa.Table
    n_distinct: int

    @classmethod
    def of(cls, columns: Sequence[Labels], weights: Array | None) -> Tally:
        counts = np.ones(len(columns[0].codes)) if weights is None else weights
        *codes, totals = _summed([*(column.codes for column in columns), counts]).columns
        names = [_names(column, own) for column, own in zip(columns, codes, strict=True)]
        return cls(_table([*names, totals]), len(totals))

    def __add__(self, other: Tally) -> Tally:
        table = pa.concat_tables([self.table, other.table])
        # Grouping after every piece would take time in the square of their number.
        if len(table) <= 2 * self.n_distinct:
            return Tally(table, self.n_distinct)
        table = _summed(table.columns)
        return Tally(table, len(table))

    def split(self, least: float) -> tuple[list[pa.ChunkedArray], bool]:
        """The names of those with at least so many rows, and whether there are others."""
        table = _summed(self.table.columns)
        is_kept = table.columns[-1].to_numpy() >= least
        return table.filter(is_kept).columns[:-1], not is_kept.all()

    def __sizeof__(self) -> int:
        return int(self.table.nbytes)


def _names(labels: Labels, codes: pa.ChunkedArray) -> pa.Array:
    if isinstance(labels.values, range):
        return codes.cast(pa.large_string())
    return names_in_arrow(labels.values).take(codes)


def _table(columns: Sequence[Any]) -> pa.Table:
    return pa.table({str(k): column for k, column in enumerate(columns)})


def _summed(columns: Sequence[Any]) -> pa.Table:
    """The last column's totals, for each combination of the others."""
    table = _table(columns)
    *keys, last = table.column_names
    sums = table.group_by(keys, use_threads=False).aggregate([(last, "sum")])
    return _table([sums[name] for name in (*keys, f"{last}_sum")])


@dataclass(frozen=True)
class Presence:
    """For each column of numbers: the weight and weighted sum of its values, and if any lack."""

    weights: Array
    sums: Array
    has_gaps: Array

    @classmethod
    def of(cls, numbers: Any, weights: Array | None) -> Presence:
        weights = np.ones(numbers.shape[0]) if weights is None else weights
        is_missing, values = where_missing(numbers), filled(numbers, np.zeros(numbers.shape[1]))
        absent = np.zeros(numbers.shape[1]) if is_missing is None else weights @ is_missing
        return cls(weights.sum() - absent, weights @ values, absent > 0)

    def __add__(self, other: Presence) -> Presence:
        weights, sums = self.weights + other.weights, self.sums + other.sums
        return Presence(weights, sums, self.has_gaps | other.has_gaps)

    @property
    def means(self) -> Array:
        return np.divide(self.sums, self.weights, np.zeros(len(self.sums)), where=self.weights > 0)


def where_missing(numbers: Any) -> Any:
    """A mask that is dense or sparse as the numbers are, or None if none is missing."""
    is_dense = isinstance(numbers, np.ndarray)
    mask = np.isnan(numbers if is_dense else numbers.data)
    if not mask.any():
        return None
    return (
        mask if is_dense else type(numbers)((mask, numbers.indices, numbers.indptr), numbers.shape)
    )


def filled(numbers: Any, values: Array) -> Any:
    """With each column's value wherever it is missing."""
    if (mask := where_missing(numbers)) is None:
        return numbers
    if isinstance(numbers, np.ndarray):
        return np.where(mask, values.astype(numbers.dtype), numbers)
    numbers = numbers.copy()
    numbers.data[mask.data] = values[numbers.indices[mask.data]]
    return numbers
