"""A recipe for some consecutive rows of a table."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from parerm._data.files.layout import Kind, Segment, option
from parerm._text import quoted

EXACT_INTEGERS = 2**53


@dataclass(frozen=True)
class Piece:
    """Small and picklable: nothing is read before `load`."""

    segments: tuple[Segment, ...]
    columns: tuple[str, ...]
    kinds: Mapping[str, Kind] = field(repr=False)  # of the columns and of those that `where` uses
    where: Any = None

    def load(self) -> pd.DataFrame:
        """The rows that `where` keeps, indexed by their position in the piece."""
        tables = [_read(segment, self.kinds) for segment in self.segments]
        index = pd.RangeIndex(sum(table.num_rows for table in tables))
        values = {
            name: self._joined(name, [table[name] for table in tables]) for name in self.kinds
        }
        frame = pd.DataFrame(values, index=index, copy=False)
        return frame[list(self.columns)]

    def locate(self, position: int) -> str:
        """The file and row of a position, such as 'flights-07.csv, row 18,204'."""
        for segment in self.segments[:-1]:
            n_rows = _read(segment, {}).num_rows
            if position < n_rows:
                return segment.locate(position)
            position -= n_rows
        return self.segments[-1].locate(position)

    def _joined(self, name: str, parts: list[pa.ChunkedArray]) -> Any:
        kind = self.kinds[name]
        if kind == "number":
            return self._numbers(name, parts)
        if len({part.type for part in parts}) > 1:
            parts = [part.cast(pa.dictionary(pa.int32(), pa.string())) for part in parts]
        column = pa.chunked_array([c for part in parts for c in part.chunks], parts[0].type)
        if kind == "boolean" and column.null_count:
            return column.to_pandas(types_mapper={pa.bool_(): pd.BooleanDtype()}.get).array
        if pa.types.is_dictionary(column.type):
            return _without_unused_levels(column.to_pandas().array)
        return column.to_pandas().array

    def _numbers(self, name: str, parts: list[pa.ChunkedArray]) -> Any:
        arrays = [part.to_numpy() for part in parts]
        values = np.concatenate(arrays) if len(arrays) > 1 else arrays[0]
        if values.dtype.kind == "f":
            for segment, part in zip(self.segments, parts, strict=True):
                if part.type == pa.int64() and _exceeds_floats(part):
                    raise segment.source.error(
                        f"column {quoted(name)} has integers above 2**53 beside missing values or "
                        "fractions, and different ones would be rounded to the same number. If "
                        f"they are identifiers, pass {option('text', quoted(name))}."
                    )
        return values


def _exceeds_floats(integers: pa.ChunkedArray) -> bool:
    return any(abs(end or 0) > EXACT_INTEGERS for end in pc.min_max(integers).as_py().values())


def _without_unused_levels(values: pd.Categorical) -> pd.Categorical:
    """As `remove_unused_categories`, which sorts the codes and is ten times slower."""
    used = np.zeros(len(values.categories) + 1, dtype=bool)
    used[values.codes] = True
    return values if used[:-1].all() else values.set_categories(values.categories[used[:-1]])


def _read(segment: Segment, kinds: Mapping[str, Kind]) -> pa.Table:
    with segment.source.unchanged():
        return segment.read(kinds)


def grouped(segments: Iterable[Segment]) -> list[tuple[Segment, ...]]:
    """Runs of consecutive segments that fill at most one piece each."""
    groups: list[list[Segment]] = []
    room = 0.0
    for segment in segments:
        if not groups or segment.fill > room:
            groups.append([])
            room = 1.0
        groups[-1].append(segment)
        room -= segment.fill
    return [tuple(group) for group in groups]
