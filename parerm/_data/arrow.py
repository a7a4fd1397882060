"""Arrow and Polars tables and columns, as pandas."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import pandas as pd
import pyarrow as pa

from parerm._columns import Kind, Ranked

_NULLABLE = {
    pa.bool_(): pd.BooleanDtype(),
    # As floats, large codes would merge.
    pa.int64(): pd.Int64Dtype(),
    pa.uint64(): pd.UInt64Dtype(),
}


def is_polars(item: Any, *names: str) -> bool:
    polars = sys.modules.get("polars")
    return polars is not None and isinstance(item, tuple(getattr(polars, name) for name in names))


def is_arrow_column(item: Any) -> bool:
    return isinstance(item, pa.Array | pa.ChunkedArray) or is_polars(item, "Series")


def is_arrow_table(item: Any) -> bool:
    """Whatever offers its rows as Arrow record batches, pandas aside."""
    if isinstance(item, pd.DataFrame | pd.Series) or is_arrow_column(item):
        return False
    return is_polars(item, "LazyFrame") or hasattr(type(item), "__arrow_c_stream__")


def arrow_kind(type_: pa.DataType) -> Kind:
    types = pa.types
    if types.is_dictionary(type_) or _is_text(type_):
        return "text"
    if types.is_boolean(type_):
        return "boolean"
    tests = (types.is_integer, types.is_floating, types.is_decimal, types.is_null)
    if any(test(type_) for test in tests):
        return "number"
    return "date" if types.is_temporal(type_) else "other"


def _is_text(type_: pa.DataType) -> bool:
    strings = (pa.string(), pa.large_string(), pa.string_view())
    return type_ in (*strings, pa.binary(), pa.large_binary(), pa.binary_view())


def declares_order(column: Any) -> bool:
    if is_polars(column, "Series"):
        return is_polars(column.dtype, "Enum")
    return bool(pa.types.is_dictionary(column.type) and column.type.ordered)


def declared_order(column: Any) -> Sequence[Any] | None:
    """The values of a dictionary column, in its own order."""
    chunks = column.unify_dictionaries().chunks if isinstance(column, pa.ChunkedArray) else [column]
    if not chunks:
        return None
    values: list[Any] = chunks[0].dictionary.to_pylist()
    return Ranked(values) if column.type.ordered else values


def as_series(column: Any) -> pd.Series[Any]:
    """Numbers keep their width, and text becomes codes rather than Python strings."""
    if is_polars(column, "Series"):
        if column.dtype.is_object():
            return pd.Series(column.to_list(), dtype=object)
        column = column.to_arrow()
    type_ = column.type
    if pa.types.is_dictionary(type_):
        chunks = column.chunks if isinstance(column, pa.ChunkedArray) else [column]
        if not all(_suits_pandas(chunk.dictionary) for chunk in chunks):
            return as_series(column.cast(type_.value_type))
        column = column.cast(pa.dictionary(pa.int32(), type_.value_type, type_.ordered))
    elif _is_text(type_):
        column = column.dictionary_encode()
    elif pa.types.is_decimal(type_):
        try:
            column = column.cast(pa.int64())  # as floats, large codes would merge
        except pa.ArrowInvalid:
            # Arrow's direct cast can be off in the last digit. Longer codes stay decimals.
            column = column.cast(pa.string()).cast(pa.float64()) if type_.scale else column
    elif type_ in (pa.null(), pa.float16()):
        column = column.cast(pa.float32())
    series: pd.Series[Any] = column.to_pandas(
        types_mapper=_NULLABLE.get if column.null_count else None
    )
    return series


def _suits_pandas(dictionary: Any) -> bool:
    """pandas allows no missing or repeated category."""
    if dictionary.null_count or pa.types.is_floating(dictionary.type):
        return False
    return len(dictionary.unique()) == len(dictionary)


def as_table(item: Any) -> pa.Table:
    # pa.table would export a table and import it again, which on string views crashes pyarrow 21.
    return item if isinstance(item, pa.Table) else pa.table(item)


def as_frame(table: Any) -> pd.DataFrame:
    if is_polars(table, "LazyFrame"):
        table = table.collect()
    if is_polars(table, "DataFrame"):
        named, n_rows = zip(table.columns, table.get_columns(), strict=True), table.height
    else:
        table = as_table(table)
        named, n_rows = zip(table.column_names, table.columns, strict=True), table.num_rows
    columns = {name: as_series(column) for name, column in named}
    return pd.DataFrame(columns, index=pd.RangeIndex(n_rows), copy=False)
