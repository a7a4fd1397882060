"""A recipe for some consecutive rows of a table."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, TypeVar

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from scipy import sparse

from parerm._columns import Kind
from parerm._expression import Expression
from parerm._files.layout import EXACT_INTEGERS, LEVELS, Segment, as_levels, inexact_integers


class _Fills(Protocol):
    @property
    def fill(self) -> float: ...


_Rows = TypeVar("_Rows", bound=_Fills)


@dataclass(frozen=True)
class Piece:
    """Small and picklable: nothing is read before `load`."""

    segments: tuple[Segment, ...]
    columns: tuple[str, ...]
    kinds: Mapping[str, Kind] = field(repr=False)  # of the columns and of those that `where` uses
    where: Expression | None = None

    def load(self) -> pd.DataFrame:
        """The rows that `where` keeps, indexed by their position in the piece."""
        tables = [_read(segment, self.kinds) for segment in self.segments]
        index = pd.RangeIndex(sum(table.num_rows for table in tables))
        values = {
            name: self._joined(name, [table[name] for table in tables]) for name in self.kinds
        }
        frame = pd.DataFrame(values, index=index, copy=False)
        if self.where is None:
            return frame
        kept = frame.loc[self.where.holds(frame, self.locate), list(self.columns)]
        for name in self.columns:
            if isinstance(levels := kept[name].array, pd.Categorical):
                kept.isetitem(self.columns.index(name), _without_unused_levels(levels))
        return kept

    def divided(self) -> Iterator[Piece]:
        """The same rows in pieces of bounded size, even from a file that cannot be split."""
        if len(self.segments) != 1:
            return iter([self])
        return (replace(self, segments=(part,)) for part in self.segments[0].divided())

    def load_sparse(self) -> tuple[sparse.csr_array, NDArray[np.float64]]:
        """The features and the labels. Only for LIBSVM files."""
        raise TypeError("Only LIBSVM files are sparse: use load().")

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
        parts = _of_one_type(parts, kind)
        column = pa.chunked_array([c for part in parts for c in part.chunks], parts[0].type)
        if kind == "boolean" and column.null_count:
            return column.to_pandas(types_mapper={pa.bool_(): pd.BooleanDtype()}.get).array
        if pa.types.is_dictionary(column.type):
            return _without_unused_levels(column.to_pandas().array)
        return column.to_pandas(date_as_object=False).array

    def _numbers(self, name: str, parts: list[pa.ChunkedArray]) -> Any:
        arrays = [part.to_numpy() for part in parts]
        values = np.concatenate(arrays) if len(arrays) > 1 else arrays[0]
        if values.dtype.kind == "f":
            for segment, part in zip(self.segments, parts, strict=True):
                if part.type == pa.int64() and _exceeds_floats(part):
                    raise segment.source.error(inexact_integers(name))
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


def _read(segment: Segment, kinds: Mapping[str, Kind]) -> pa.Table:
    with segment.source.unchanged():
        return segment.read(kinds)


def grouped(segments: Iterable[_Rows]) -> list[tuple[_Rows, ...]]:
    """Runs of consecutive segments that fill at most one piece each."""
    groups: list[list[_Rows]] = []
    room = 0.0
    for segment in segments:
        if not groups or segment.fill > room:
            groups.append([])
            room = 1.0
        groups[-1].append(segment)
        room -= segment.fill
    return [tuple(group) for group in groups]
