"""What every format tells the table about a file."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import pyarrow as pa

from parerm._columns import Kind
from parerm._files.file_source import FileSource
from parerm._text import quoted

EXACT_INTEGERS = 2**53  # float64 tells integers apart up to here
LEVELS = pa.dictionary(pa.int32(), pa.string())


@dataclass(frozen=True)
class Column:
    """One file's view of a column."""

    kind: Kind | None  # None: no value was seen
    problem: str | None = None  # why it cannot be read; raised only if it is used
    levels: tuple[str, ...] | None = None
    is_guess: bool = True  # rather than a stored type that holds values


class Segment(Protocol):
    """Consecutive rows of one file."""

    @property
    def source(self) -> FileSource: ...

    @property
    def fill(self) -> float:
        """The share of a piece that the rows take up."""

    @property
    def is_text(self) -> bool:
        """Whether cells are stored as text, whatever their kind."""

    def divided(self) -> Iterator[Segment]:
        """The same rows in runs of bounded size, to be taken in order on this machine."""

    def read(self, kinds: Mapping[str, Kind]) -> pa.Table:
        """These columns as these kinds. With no columns, the table still has its rows."""

    def locate(self, position: int) -> str: ...


class FileLayout(Protocol):
    """A file's columns, and how it divides into segments."""

    @property
    def source(self) -> FileSource: ...

    @property
    def columns(self) -> Mapping[str, Column]: ...

    @property
    def n_bytes(self) -> int: ...

    @property
    def description(self) -> str:
        """The format and whatever was detected about it."""

    @property
    def remarks(self) -> Mapping[str, str]:
        """By column, what was ambiguous."""

    def segments(self) -> list[Segment]: ...

    def unsuitable(self, names: Sequence[str]) -> dict[str, str]:
        """Of these columns, those whose values make them poor features, and why."""


def option(name: str, value: str = "") -> str:
    """An argument of `read` as both Python and the command line spell it."""
    flag = "--" + name.replace("_", "-")
    return f"{flag} {value} ({name}={value} in Python)" if value else f"{flag} ({name}= in Python)"


def inexact_integers(name: str) -> str:
    return (
        f"column {quoted(name)} has integers above 2**53 beside missing values or fractions, so "
        "different ones would be rounded to the same number. If they are identifiers, pass "
        f"{option('text', quoted(name))}."
    )


def rows_only(n_rows: int) -> pa.Table:
    return pa.table({"": pa.nulls(n_rows)}).select([])


def as_levels(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if pa.types.is_dictionary(column.type):
        return column.cast(LEVELS)
    return column.cast(pa.string()).dictionary_encode()
