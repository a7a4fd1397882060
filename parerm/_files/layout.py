"""What every format tells the table about a file."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Self, TypeVar

import pyarrow as pa

from parerm._columns import Kind
from parerm._files.file_source import FileSource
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


@dataclass(frozen=True)
class Segment(ABC):
    """Consecutive rows of one file."""

    source: FileSource
    fill: float  # the share of a piece that the rows take up

    is_text: ClassVar[bool] = False  # whether cells are stored as text, whatever their kind

    def read(self, kinds: Mapping[str, Kind]) -> list[pa.Table]:
        """These columns as these kinds, in a table for each part. Even with none, it has rows."""
        partition = self.source.partition
        stored = {name: kind for name, kind in kinds.items() if name not in partition}
        with self.source.unchanged():
            tables = [part._read(stored) for part in self.divided()]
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
    is_encoding_open: bool = False  # whether text beyond the sample must still show it
    doubts: tuple[str, ...] = ()  # guesses about the whole file that could change a result

    @abstractmethod
    def segments(self) -> Sequence[Segment]: ...

    def bytes_to_read(self, names: Iterable[str]) -> float:
        """From storage, for one read of these columns."""
        return self.source.size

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
        if not runs or fill(item) > free:
            runs.append([])
            free = 1.0
        runs[-1].append(item)
        free -= fill(item)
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
    if pa.types.is_dictionary(column.type):
        return column.cast(LEVELS)
    return column.cast(pa.string()).dictionary_encode()


def _repeated(value: str | None, kind: Kind, n_rows: int) -> pa.ChunkedArray:
    column = pa.chunked_array([pa.repeat(pa.scalar(value, pa.string()), n_rows)])
    if kind == "number":
        return column.cast(pa.int64() if (value or "").lstrip("-").isdigit() else pa.float64())
    return column.cast(pa.bool_()) if kind == "boolean" else as_levels(column)
