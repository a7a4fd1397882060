"""Columns that are copied unchanged to an output, for `predict --keep`."""

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from parerm._columns import Kind
from parerm._files.piece import Piece

# Spellings that a number would lose: a leading zero or plus, or more digits than a float has.
_NO_PLAIN_NUMBER = r"^(\+|-?0[0-9xX]|-?[0-9]{16,}$)"


def passthrough_columns(
    piece: Piece, rows: Any, kinds: Mapping[str, Kind], is_typed: bool
) -> dict[str, pa.ChunkedArray]:
    """These columns, on the ``rows`` that the piece loaded."""
    if not kinds:
        return {}
    tables = [
        table
        for segment in piece.segments
        for table in segment.read(dict.fromkeys(kinds, "text") if segment.is_text else kinds)
    ]
    columns = {
        name: _joined([_decoded(table[name], kind, is_typed) for table in tables])
        for name, kind in kinds.items()
    }
    if piece.where is None:
        return columns
    return {name: column.take(np.asarray(rows.index)) for name, column in columns.items()}


def _decoded(column: pa.ChunkedArray, kind: Kind, is_typed: bool) -> pa.ChunkedArray:
    if column.null_count == len(column) and is_typed:
        return pa.chunked_array([pa.nulls(len(column))])
    if not pa.types.is_dictionary(column.type):
        return column
    text = column.cast(pa.string())
    return _typed(text, kind) if is_typed else text


def _typed(text: pa.ChunkedArray, kind: Kind) -> pa.ChunkedArray:
    with contextlib.suppress(pa.ArrowInvalid):
        if kind == "boolean":
            return text.cast(pa.bool_())
        if kind == "number":
            with contextlib.suppress(pa.ArrowInvalid):
                whole = text.cast(pa.int64())
                if whole.cast(pa.string()).equals(text):
                    return whole
            if not pc.any(pc.match_substring_regex(text, _NO_PLAIN_NUMBER)).as_py():
                return text.cast(pa.float64())
    return text


def _joined(parts: list[pa.ChunkedArray]) -> pa.ChunkedArray:
    try:
        tables = [pa.table({"": part}) for part in parts]
        return pa.concat_tables(tables, promote_options="permissive")[0]
    except pa.ArrowException:
        return pa.chunked_array([c for part in parts for c in part.cast(pa.string()).chunks])
