"""Columns that are carried along to an output, and must come out as they went in."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from parerm._columns import Kind
from parerm._files.layout import Segment
from parerm._files.libsvm import SparsePiece
from parerm._files.piece import Piece

# Spellings that a number would lose: a leading zero or plus, or more digits than a float has.
_NO_PLAIN_NUMBER = r"^(\+|-?0[0-9xX]|-?[0-9]{16,}$)"


def passthrough_columns(
    piece: Piece, rows: Any, kinds: Mapping[str, Kind], is_typed: bool
) -> dict[str, pa.ChunkedArray]:
    """These columns, on the ``rows`` that the piece loaded."""
    if not kinds:
        return {}
    if isinstance(piece, SparsePiece):
        frame = replace(piece, columns=tuple(kinds), has_all_features=False).load()
        return {name: pa.chunked_array([frame[name].to_numpy()]) for name in kinds}
    tables = [_read(segment, kinds, is_typed) for segment in piece.segments]
    kept = {name: _joined([table[name] for table in tables]) for name in kinds}
    if piece.where is None:
        return kept
    return {name: column.take(rows.index.to_numpy()) for name, column in kept.items()}


def _read(segment: Segment, kinds: Mapping[str, Kind], is_typed: bool) -> dict[str, Any]:
    with segment.source.unchanged():
        table = segment.read(dict.fromkeys(kinds, "text") if segment.is_text else kinds)
    columns = {}
    for name, kind in kinds.items():
        column = table[name]
        if column.null_count == len(column) and is_typed:
            column = pa.chunked_array([pa.nulls(len(column))])
        elif pa.types.is_dictionary(column.type):
            column = column.cast(pa.string())
            column = _typed(column, kind) if is_typed else column
        columns[name] = column
    return columns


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
