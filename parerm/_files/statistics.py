"""What a Parquet footer or a table's log says of a column's values, before they are read."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

LAST_CHARACTER = "\U0010ffff"
MICROSECOND = timedelta(microseconds=1)
_EPOCH = datetime(1970, 1, 1)


class Bounds(NamedTuple):
    """No value of some rows lies outside these, though none need reach them.

    Attributes
    ----------
    low, high : text, or else a float, which for a time counts microseconds. None if not known.
    bucket : a function of a value, and what it gives for every one of these
    """

    low: Any = None
    high: Any = None
    may_be_missing: bool = True
    may_have_values: bool = True
    bucket: tuple[Callable[[Any], Any], Any] | None = None


def microseconds(time: date) -> int:
    """Rounded down. A time without a zone counts as UTC."""
    if not isinstance(time, datetime):
        return (time - _EPOCH.date()) // MICROSECOND
    # As a plain datetime, since pandas' own overflow in a subtraction.
    plain = datetime.combine(time.date(), time.time())
    return (plain - _EPOCH - (time.utcoffset() or timedelta())) // MICROSECOND


def bounds_of(
    type_: pa.DataType, low: Any, high: Any, n_nulls: int | None, n_rows: int | None
) -> Bounds:
    """From Python's values for the ends of a column of this type, any of which may be None."""
    types = pa.types
    type_ = type_.value_type if types.is_dictionary(type_) else type_
    ends: tuple[Any, Any] = None, None
    if isinstance(low, str) and isinstance(high, str):
        ends = low, high
    elif types.is_timestamp(type_) or types.is_date(type_):
        if isinstance(low, date) and isinstance(high, date):
            is_between = bool(getattr(high, "nanosecond", 0))
            ends = float(microseconds(low)), float(microseconds(high) + is_between)
    else:
        # Some versions of pyarrow give a decimal as its unscaled integer, or as bytes.
        wanted = Decimal if types.is_decimal(type_) else int | float
        if all(isinstance(end, wanted) and not math.isnan(end) for end in (low, high)):
            ends = float(low), float(high)
    # NaN is missing to us, but it is neither counted as null nor taken into the range.
    may_be_missing = n_nulls != 0 or types.is_floating(type_)
    return Bounds(*ends, may_be_missing, n_nulls is None or n_nulls != n_rows)


@dataclass(frozen=True)
class Footer:
    """By the file's own names: each column's Iceberg field id, and some columns' statistics."""

    field_ids: Mapping[str, int]
    bounds: Mapping[str, list[Bounds]]  # of each row group

    @classmethod
    def of(cls, file: pq.ParquetFile, names: Collection[str], ids: Collection[int]) -> Footer:
        """With the statistics of the columns that have these names, in any case, or these ids."""
        schema, metadata = file.schema_arrow, file.metadata
        marks = ((field.name, (field.metadata or {}).get(b"PARQUET:field_id")) for field in schema)
        field_ids = {name: int(mark) for name, mark in marks if mark}
        lower, bounds = {name.lower() for name in names}, {}
        for position in range(metadata.num_columns if names else 0):
            leaf = file.schema.column(position)
            is_wanted = leaf.name.lower() in lower or field_ids.get(leaf.name) in ids
            if is_wanted and leaf.name == leaf.path and schema.names.count(leaf.name) == 1:
                type_ = schema.field(leaf.name).type
                groups = map(metadata.row_group, range(metadata.num_row_groups))
                bounds[leaf.name] = [_of_row_group(group, position, type_) for group in groups]
        return cls(field_ids, bounds)


def _of_row_group(group: pq.RowGroupMetaData, position: int, type_: pa.DataType) -> Bounds:
    if (found := group.column(position).statistics) is None:
        return Bounds()
    low = high = None
    if found.has_min_max:
        # A time may lie beyond Python's years, and text be cut inside a character.
        with suppress(ValueError, OverflowError, pa.ArrowException):
            low, high = found.min, found.max
    n_nulls = found.null_count if found.has_null_count else None
    return bounds_of(type_, low, high, n_nulls, group.num_rows)


def as_time(count: float) -> datetime:
    """The inverse of ``microseconds``."""
    return _EPOCH.replace(tzinfo=UTC) + count * MICROSECOND
