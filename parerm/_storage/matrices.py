"""Matrices as the bytes of their numbers, so that they come back to the last bit."""

from typing import Any

import numpy as np

from parerm._storage import records
from parerm._storage.records import require
from parerm._typing import Array


def write_matrix(matrix: Array) -> records.Matrix:
    # The order is kept, since it decides how sums are rounded.
    order: Any = "F" if abs(matrix.strides[0]) < abs(matrix.strides[1]) else "C"
    return records.Matrix(matrix.shape[1], order, matrix.astype("<f8", copy=False).tobytes(order))


def read_matrix(record: records.Matrix, n_rows: int, place: str) -> Array:
    is_whole = len(record.float64) == 8 * n_rows * record.columns
    require(is_whole, f"{place}.float64", f"{n_rows:,} x {record.columns:,} numbers in base64")
    values = np.frombuffer(record.float64, "<f8")
    return values.reshape((n_rows, record.columns), order=record.order).astype(np.float64)
