"""Memory for large temporaries, and how many bytes of numbers an object holds."""

import math
from collections.abc import Sequence
from dataclasses import fields, is_dataclass
from functools import lru_cache
from itertools import repeat
from types import SimpleNamespace
from typing import Any

import numpy as np
import pyarrow as pa
from scipy import sparse

from parerm._typing import Array

# On a worker, the C library maps a longer vector afresh each time.
MOST_CHEAP_CELLS = 16_000
_FEWEST_POOLED = 50_000
_FEW_ITEMS = 100
_NUMBERS = (int, float, np.generic)
# The metadata of a dataclass's field that is left out when it is pickled, and so is not counted.
NOT_SENT = {"is_sent": False}
# That of a field whose parts are joined end to end where the others add.
JOINED = {"is_joined": True}


def reused_array(shape: tuple[int, ...], dtype: Any = np.float64) -> Array:
    """An empty array from Arrow's pool. NumPy's cost a worker more in page faults than in work."""
    count = math.prod(shape)
    memory = pa.allocate_buffer(max(count, 1) * np.dtype(dtype).itemsize)
    return np.frombuffer(memory, dtype, count).reshape(shape)


def room_like(values: Array) -> Array | None:
    """For a ufunc's ``out``, from the pool. None where NumPy's own memory is as quick."""
    is_worthwhile = values.size > MOST_CHEAP_CELLS and values.flags.c_contiguous
    return reused_array(values.shape) if is_worthwhile and values.dtype == np.float64 else None


def filled_array(shape: tuple[int, ...], value: float = 0.0) -> Array:
    if math.prod(shape) <= MOST_CHEAP_CELLS:
        return np.full(shape, value)
    array = reused_array(shape)
    array.fill(value)
    return array


def side_by_side(columns: Sequence[Array]) -> Array | None:
    """The columns as one matrix without a copy, if they lie evenly spaced in one allocation."""
    first, starts = columns[0], [column.ctypes.data for column in columns]
    gaps = set(np.diff(starts).tolist()) or {first.nbytes}
    if len(gaps) > 1 or not first.size or min(gaps) < first.nbytes:
        return None
    if any((c.dtype, c.strides) != (first.dtype, (first.itemsize,)) for c in columns):
        return None
    # If a copy of the matrix were allocated between its columns, NumPy would take the two to
    # overlap, and copy it again until the stack overflowed.
    if min(gaps) > first.nbytes and _owner(first) is not _owner(columns[-1]):
        return None
    layout = {"shape": (len(first), len(columns)), "strides": (first.itemsize, gaps.pop())}
    interface = first.__array_interface__ | layout
    # The matrix keeps this owner alive, and with it every column.
    return np.asarray(SimpleNamespace(__array_interface__=interface, columns=columns))


def _owner(array: Array) -> Array:
    return _owner(array.base) if isinstance(array.base, np.ndarray) else array


def count_bytes(item: Any, n_parts: int = 1) -> int:
    """The bytes in the arrays, numbers and text of an object, at any depth.

    With ``n_parts``, those of the parts that added up to it. Each was as large as their sum, but
    for the fields that are joined.
    """
    if isinstance(item, np.ndarray):
        return n_parts * item.nbytes
    if isinstance(item, _NUMBERS):
        return n_parts * 8
    if isinstance(item, str):
        return n_parts * len(item)
    if isinstance(item, list | tuple):
        if len(item) > _FEW_ITEMS and set(map(type, item)) == {str}:
            return n_parts * sum(map(len, item))
        return sum(map(count_bytes, item, repeat(n_parts)))
    if isinstance(item, dict):
        return count_bytes(list(item.values()), n_parts)
    if sent := _sent_fields(item.__class__):
        return sum(
            [count_bytes(getattr(item, name), 1 if joined else n_parts) for name, joined in sent]
        )
    if isinstance(item, sparse.csr_array):
        return count_bytes((item.data, item.indices, item.indptr), n_parts)
    return n_parts * int(getattr(item, "nbytes", 0))


@lru_cache(maxsize=256)
def _sent_fields(kind: type) -> tuple[tuple[str, bool], ...]:
    """Each one's name, and whether it is joined."""
    own = fields(kind) if is_dataclass(kind) else ()
    return tuple((f.name, f.metadata == JOINED) for f in own if f.metadata != NOT_SENT)


def as_reused(values: Array, dtype: Any) -> Array:
    """A copy of another type, from the pool."""
    copy = reused_array(values.shape, dtype)
    np.copyto(copy, values, casting="unsafe")
    return copy


def looked_up(table: Array, codes: Array) -> Array:
    """``table[codes]``, not to be written to. NumPy would first copy narrow codes as int64."""
    if len(codes) < _FEWEST_POOLED:
        return table.take(codes)
    return np.asarray(pa.array(table).take(pa.array(codes)))
