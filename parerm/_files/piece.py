"""A recipe for some consecutive rows of a table."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from parerm._columns import Kind
from parerm._expression import Expression
from parerm._files.layout import EXACT_INTEGERS, LEVELS, Segment, as_levels, option
from parerm._text import quoted


@dataclass(frozen=True)
class Piece:
    """Small and picklable: nothing is read before `load`."""

    segments: tuple[Segment, ...]
    columns: tuple[str, ...]
    kinds: Mapping[str, Kind] = field(repr=False)  # of the columns and of those that `where` uses
    where: Expression | None = None

    def load(self) -> pd.DataFrame:
        """The rows that `where` keeps, indexed by their position in the piece."""
        read = [(s, table) for s in self.segments for table in s.read(self.kinds)]
        index = pd.RangeIndex(sum(table.num_rows for _, table in read))
        values = {
            name: _numbers(name, read)
            if kind == "number"
            else _joined([t[name] for _, t in read], kind)
            for name, kind in self.kinds.items()
        }
        frame = pd.DataFrame(values, index=index, copy=False)
        if self.where is None:
            return frame
        frame = frame.loc[self.where.holds(frame, self.locate), list(self.columns)]
        for position, name in enumerate(self.columns):
            if isinstance(levels := frame[name].array, pd.Categorical):
                frame.isetitem(position, _without_unused_levels(levels))
        return frame

    def divided(self) -> Iterator[Piece]:
        """The same rows in pieces of bounded size, even from a file that cannot be split."""
        if len(self.segments) != 1:
            return iter([self])
        return (replace(self, segments=(part,)) for part in self.segments[0].divided())

    def locate(self, position: int) -> str:
        """The file and row of a position, such as 'flights-07.csv, row 18,204'."""
        for segment in self.segments[:-1]:
            n_rows = sum(map(len, segment.read({})))
            if position < n_rows:
                return segment.locate(position)
            position -= n_rows
        return self.segments[-1].locate(position)


def _joined(parts: list[pa.ChunkedArray], kind: Kind) -> Any:
    parts = _of_one_type(parts, kind)
    column = pa.chunked_array([chunk for part in parts for chunk in part.chunks], parts[0].type)
    if kind == "boolean" and column.null_count:
        return column.to_pandas(types_mapper={pa.bool_(): pd.BooleanDtype()}.get).array
    if pa.types.is_dictionary(column.type):
        return _without_unused_levels(column.to_pandas().array)
    return column.to_pandas(date_as_object=False).array


def _numbers(name: str, read: list[tuple[Segment, pa.Table]]) -> Any:
    arrays = [table[name].to_numpy() for _, table in read]
    values = np.concatenate(arrays) if len(arrays) > 1 else arrays[0]
    if values.dtype.kind == "f":
        for segment, table in read:
            if table[name].type == pa.int64() and _exceeds_floats(table[name]):
                raise segment.source.error(
                    f"column {quoted(name)} has integers above 2**53 beside missing values or "
                    "fractions, so different ones would be rounded to the same number. If they "
                    f"are identifiers, pass {option('text', quoted(name))}."
                )
    return values


def _of_one_type(parts: list[pa.ChunkedArray], kind: Kind) -> list[pa.ChunkedArray]:
    """Files may differ in the unit of their times, or hold no value and so have no type."""
    types = {part.type for part in parts} - {pa.null()}
    if len(types) == 1:
        common = types.pop()
    elif kind == "date" and all(pa.types.is_timestamp(t) or pa.types.is_date(t) for t in types):
        zones = {getattr(type_, "tz", None) for type_ in types}
        common = pa.timestamp("us", zones.pop() if len(zones) == 1 else "UTC" if zones else None)
    else:
        return [part if part.type == LEVELS else as_levels(part) for part in parts]
    return [part if part.type == common else part.cast(common, safe=False) for part in parts]


def _exceeds_floats(integers: pa.ChunkedArray) -> bool:
    return any(abs(end or 0) > EXACT_INTEGERS for end in pc.min_max(integers).as_py().values())


def _without_unused_levels(values: pd.Categorical) -> pd.Categorical:
    """As `remove_unused_categories`, which sorts the codes and is ten times slower."""
    used = np.zeros(len(values.categories) + 1, dtype=bool)
    used[values.codes] = True
    return values if used[:-1].all() else values.set_categories(values.categories[used[:-1]])
