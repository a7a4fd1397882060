"""What every format says of a file, and the segments and pieces in which its rows are read."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self, TypeVar

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from parerm._columns import Kind, Labels, level_name, used_codes
from parerm._expression import Expression
from parerm._files.file_source import FileSource
from parerm._packed import MANY_LABELS
from parerm._text import quoted

T = TypeVar("T")

EXACT_INTEGERS = 2**53  # float64 tells integers apart up to here
LEVELS = pa.dictionary(pa.int32(), pa.string())


@dataclass(frozen=True)
class Column:
    """One file's view of a column."""

    kind: Kind | None  # None: no value was seen
    problem: str | None = None  # why it cannot be read; raised only if it is used
    levels: tuple[str, ...] | None = None
    is_guess: bool = True  # rather than a stored type that holds values
    unsuitable: str | None = None  # why it looks like a date, an identifier or a code
    doubt: str | None = None  # a guess that could change a result, unless it is read as text
    is_ordered: bool = False  # whether its levels are declared to have an order
    zone: str | None = None  # of dates and times, if they have one
    local_date: str | None = None  # an example, if they are text that is not in ISO form


@dataclass(frozen=True)
class Segment(ABC):
    """Consecutive rows of one file."""

    source: FileSource
    fill: float  # the rows' size, as a fraction of a full piece

    is_text: ClassVar[bool] = False  # whether cells are stored as text, whatever their kind

    def read(self, kinds: Mapping[str, Kind]) -> list[pa.Table]:
        """A table of these columns for each part. With no columns, it still has the rows."""
        partition = self.source.partition
        names = {self.source.spellings.get(n, n): n for n in kinds if n not in partition}
        stored = {own: kinds[name] for own, name in names.items()}
        with self.source.unchanged():
            tables = [part._read(stored) for part in self.divided()]
        if self.source.spellings and stored:
            tables = [table.rename_columns(names) for table in tables]
        for name in kinds.keys() & partition.keys():
            tables = [
                table.append_column(name, _repeated(partition[name], kinds[name], len(table)))
                for table in tables
            ]
        return tables

    def divided(self) -> Iterator[Self]:
        """The same rows in parts of bounded size, to be taken in order on this machine."""
        yield self

    @abstractmethod
    def _read(self, kinds: Mapping[str, Kind]) -> pa.Table:
        """Columns that are stored in the file, for a part that `divided` gave."""

    @abstractmethod
    def locate(self, position: int) -> str: ...


@dataclass(frozen=True, kw_only=True)
class FileLayout(ABC):
    """A file's columns, and how it divides into segments."""

    source: FileSource
    columns: Mapping[str, Column]
    n_bytes: int
    description: str  # the format, and whatever was detected about it
    remarks: Mapping[str, str] = field(default_factory=dict)  # by column, what was ambiguous
    doubts: tuple[str, ...] = ()  # guesses about the whole file that could change a result

    @abstractmethod
    def segments(self) -> Sequence[Segment]: ...

    @property
    def has_rows(self) -> bool:
        return bool(self.segments())

    def bytes_to_read(self, names: Iterable[str]) -> float:
        """From storage, for one read of these columns."""
        return self.source.size

    def with_ids(self, names: frozenset[str]) -> Self:
        """Where these text columns may be read as plain text, if they have many labels."""
        return self

    def with_bare_rows(self) -> Self:
        """Where a row of bare delimiters is one of missing values, and no blank line."""
        return self

    def unsuitable(self, names: Sequence[str]) -> dict[str, str]:
        """Of these columns, those that look like dates, identifiers or codes, and why."""
        return {name: reason for name in names if (reason := self.columns[name].unsuitable)}


def grouped(items: Iterable[T], fill: Callable[[T], float]) -> list[tuple[T, ...]]:
    """Runs of consecutive items that fill at most one piece each."""
    runs: list[list[T]] = []
    free = 0.0
    for item in items:
        if (own := fill(item)) > free or not runs:
            runs.append([])
            free = 1.0
        runs[-1].append(item)
        free -= own
    return [tuple(run) for run in runs]


def option(name: str, value: str = "") -> str:
    """An argument of `read` as both Python and the command line spell it."""
    flag = "--" + name.replace("_", "-")
    return f"{flag} {value} ({name}={value} in Python)" if value else f"{flag} ({name}= in Python)"


def repeated_name(name: str, count: int) -> str | None:
    return f"{count} columns are named {quoted(name)}. Rename all but one." if count > 1 else None


def rows_only(n_rows: int) -> pa.Table:
    return pa.table({"": pa.nulls(n_rows)}).select([])


def as_levels(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if pa.types.is_dictionary(type_ := column.type):
        return column.cast(LEVELS)
    if (
        pa.types.is_time(type_)
        or pa.types.is_duration(type_)
        or isinstance(type_, pa.BaseExtensionType)
    ):
        # Arrow's text for these depends on their unit, or is that of the stored number or bytes.
        labels = Labels.of(
            pd.Series(column.to_pylist()) if type_ == pa.uuid() else column.to_pandas()
        )
        names = pa.array(map(level_name, labels.values), pa.string())
        column = pa.chunked_array([names.take(pa.array(labels.codes, mask=labels.codes < 0))])
    return column.cast(pa.string()).dictionary_encode()


def _repeated(value: str | None, kind: Kind, n_rows: int) -> pa.ChunkedArray:
    column = pa.chunked_array([pa.repeat(pa.scalar(value, pa.string()), n_rows)])
    if kind == "number":
        return column.cast(pa.int64() if (value or "").lstrip("-").isdigit() else pa.float64())
    return column.cast(pa.bool_()) if kind == "boolean" else as_levels(column)


@dataclass(frozen=True)
class Remainder:
    """The rows that a filter keeps, and that no earlier filter of the same file kept."""

    where: Expression | None
    earlier: tuple[Expression, ...]

    @property
    def columns(self) -> tuple[str, ...]:
        conditions = filter(None, (self.where, *self.earlier))
        return tuple(dict.fromkeys(name for own in conditions for name in own.columns))

    def holds(self, frame: pd.DataFrame, locate: Callable[[Any], str]) -> Any:
        is_new = ~np.any([condition.holds(frame, locate) for condition in self.earlier], axis=0)
        return is_new if self.where is None else is_new & self.where.holds(frame, locate)


@dataclass(frozen=True)
class Piece:
    """Small and picklable: nothing is read before `load`."""

    segments: tuple[Segment, ...]
    columns: tuple[str, ...]
    kinds: Mapping[str, Kind] = field(repr=False)  # of the columns and of those that `where` uses
    where: Expression | Remainder | None = None
    in_utc: frozenset[str] = frozenset()  # the columns whose time zones differ between files
    ids: frozenset[str] = frozenset()  # those that only tell labels apart

    def load(self) -> pd.DataFrame:
        """The rows that `where` keeps, indexed by their position in the piece."""
        read = [(s, table) for s in self.segments for table in s.read(self.kinds)]
        index = pd.RangeIndex(sum(table.num_rows for _, table in read))
        values = {
            name: _numbers(name, read)
            if kind == "number"
            else _joined([t[name] for _, t in read], kind, is_id=name in self.ids)
            for name, kind in self.kinds.items()
        }
        for name in self.in_utc & values.keys():
            if isinstance(times := values[name], pd.arrays.DatetimeArray):
                values[name] = times.tz_convert("UTC") if times.tz else times.tz_localize("UTC")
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


def _joined(parts: list[pa.ChunkedArray], kind: Kind, *, is_id: bool) -> Any:
    parts = _of_one_type(parts, kind)
    column = pa.chunked_array([chunk for part in parts for chunk in part.chunks], parts[0].type)
    if kind == "boolean" and column.null_count:
        return column.to_pandas(types_mapper={pa.bool_(): pd.BooleanDtype()}.get).array
    # To make categories, pandas hashes each as a Python object, which takes as long as the read.
    has_many = column.type == LEVELS and any(
        len(c.dictionary) >= MANY_LABELS for c in column.chunks
    )
    if kind == "text" and (column.type == pa.large_string() or (is_id and has_many)):
        return pd.arrays.ArrowExtensionArray(column)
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
    used = used_codes(values.codes, len(values.categories))
    return values if used.all() else values.set_categories(values.categories[used])
