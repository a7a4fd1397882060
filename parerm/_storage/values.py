"""Labels, parameters and matrices as JSON.

A type that JSON lacks is an object whose one key names it. A matrix is the bytes of its numbers,
so that it comes back to the last bit.
"""

import datetime
import decimal
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

import msgspec
import numpy as np
import pandas as pd

from parerm._storage import records
from parerm._storage.records import DamageError, require
from parerm._typing import Array

T = TypeVar("T")


# Each type's tag, the way to text, and the way back. A subclass comes before its base.
_TAGGED: dict[str, tuple[type, Callable[[Any], str], Callable[[str], Any]]] = {
    "float": (float, str, float),
    "bytes": (bytes, bytes.hex, bytes.fromhex),
    "decimal": (decimal.Decimal, str, decimal.Decimal),
    "datetime": (datetime.datetime, lambda time: time.isoformat(), pd.Timestamp),
    "date": (datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
}


def write_value(value: Any, what: str) -> Any:
    value = value.tolist() if isinstance(value, np.generic | np.ndarray) else value
    if value is None or type(value) in (str, int, bool):
        return value
    if isinstance(value, float) and math.isfinite(value):
        return value
    for tag, (type_, as_text, _) in _TAGGED.items():
        if isinstance(value, type_):
            return {tag: as_text(value)}
    if isinstance(value, Mapping):
        return {"pairs": [write_value(pair, what) for pair in value.items()]}
    if isinstance(value, Collection) and not isinstance(value, str):
        return [write_value(item, what) for item in value]
    raise TypeError(
        f"Cannot save {what}: a model file holds no {type(value).__name__}. Use numbers, text, "
        "truth values or dates."
    )


def read_value(value: Any, place: str) -> Any:
    if isinstance(value, list):
        return [read_value(item, place) for item in value]
    if not isinstance(value, dict):
        return value
    tags = ("pairs", *_TAGGED)
    require(len(value) == 1 and set(value) <= set(tags), place, f"tagged as {' or '.join(tags)}")
    ((tag, content),) = value.items()
    try:
        if tag == "pairs":
            return dict(read_value(content, place))
        return _TAGGED[tag][2](msgspec.convert(content, str))
    except (ValueError, TypeError, ArithmeticError, msgspec.ValidationError):
        raise DamageError(f"{place} must be a valid {tag} value") from None


def write_matrix(matrix: Array) -> records.Matrix:
    # The order is kept, since it decides how sums are rounded.
    order: Any = "F" if abs(matrix.strides[0]) < abs(matrix.strides[1]) else "C"
    return records.Matrix(matrix.shape[1], order, matrix.astype("<f8", copy=False).tobytes(order))


def read_matrix(record: records.Matrix, n_rows: int, place: str) -> Array:
    is_whole = len(record.float64) == 8 * n_rows * record.columns
    require(is_whole, f"{place}.float64", f"{n_rows:,} x {record.columns:,} numbers in base64")
    values = np.frombuffer(record.float64, "<f8")
    return values.reshape((n_rows, record.columns), order=record.order).astype(np.float64)


def optional(convert: Callable[..., T], value: Any, *arguments: Any) -> T | None:
    """``convert(value, *arguments)``, or None for None."""
    return None if value is None else convert(value, *arguments)


def finite_or_none(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None
