"""Gathers and sums by level, compiled or in NumPy. ``codes`` has an int32 row for each factor."""

from typing import Any

import numpy as np

from parerm._kernels import allows_compiled, levels
from parerm._typing import Array

NONE = np.empty(0)  # what the compiled loops take for an array that is left out


def compiled() -> Any:
    """The compiled loops, or None."""
    return levels if allows_compiled() else None


def add_levels(rows: Array, table: Array, codes: Array, start: int = 0) -> Array:
    """The transpose of ``rows``, each plus the table's rows for its levels."""
    rows, (n_rows, width) = np.ascontiguousarray(rows, np.float64), rows.shape
    assert table.shape[1] == width
    assert start + n_rows <= codes.shape[1]
    if (loops := compiled()) is None:
        for own in codes[:, start : start + n_rows]:
            rows = rows + table.take(own, axis=0)
        return np.ascontiguousarray(rows.T)
    out = np.empty((width, n_rows))
    loops.add_levels(codes, table, rows, out, len(codes), start, width)
    return out


def sum_levels(columns: Array, out: Array, codes: Array, start: int = 0) -> None:
    """Add each column's entries to that column of ``out``, at each of their rows' levels."""
    width, n_rows = columns.shape
    assert out.shape[1] == width
    assert start + n_rows <= codes.shape[1]
    if not columns.size:
        return
    if (loops := compiled()) is None:
        for own in codes[:, start : start + n_rows]:
            for column, total in zip(columns, out.T, strict=True):
                np.add.at(total, own, column)
        return
    by_row = not columns.flags.c_contiguous
    values = np.ascontiguousarray(columns.T if by_row else columns, np.float64)
    loops.sum_levels(codes, values, out, len(codes), start, width, by_row)
