"""A checksum of some rows in any order, since Dask's shuffles and joins keep none."""

from typing import Any

import numpy as np
import pandas as pd

from parerm._columns import Labels, level_name
from parerm._data.batch import Batch
from parerm._typing import Array


def checksum(batch: Batch) -> int:
    rows = np.ones(len(batch), dtype=np.uint64)
    for values in (batch.numbers, *batch.factors.values(), *batch.vectors.values()):
        rows += _by_row(values)
        # Mixed, so that values cannot trade rows unnoticed.
        rows ^= rows >> np.uint64(31)
        rows *= np.uint64(0x9E3779B97F4A7C15)
    return int((rows ^ (rows >> np.uint64(31))).sum())


def _by_row(values: Any) -> Array:
    if isinstance(values, Labels):
        # Each read may number the levels in its own way.
        names = np.array([level_name(value) for value in values.values], dtype=object)
        return np.asarray(pd.util.hash_array(names).take(values.codes))
    if not isinstance(values, np.ndarray):
        values = values @ np.arange(1.0, values.shape[1] + 1)
    bits = values.view(f"u{values.itemsize}") if values.itemsize <= 8 else values.astype(np.uint64)
    if bits.ndim == 1:
        return np.asarray(bits.astype(np.uint64))
    odd = 2 * np.arange(bits.shape[1], dtype=np.uint64) + 1
    return np.asarray(np.einsum("ij,j->i", bits, odd))
