"""What every format tells the table about a file."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, Protocol

import pyarrow as pa

from parerm._data.files.source import Source

Kind = Literal["number", "boolean", "text", "date", "other"]


@dataclass(frozen=True)
class Column:
    """One file's view of a column."""

    kind: Kind | None  # None: no value was seen
    unsuitable: str | None = None  # why it makes a poor feature
    problem: str | None = None  # why it cannot be read; raised only if it is used
    levels: tuple[str, ...] | None = None


class Segment(Protocol):
    """Consecutive rows of one file."""

    @property
    def source(self) -> Source: ...

    @property
    def fill(self) -> float:
        """The share of a piece that the rows take up."""

    def read(self, kinds: Mapping[str, Kind]) -> pa.Table:
        """These columns as these kinds. With no columns, the table still has its rows."""

    def locate(self, position: int) -> str: ...


class Layout(Protocol):
    """A file's columns, and how it divides into segments."""

    @property
    def source(self) -> Source: ...

    @property
    def columns(self) -> Mapping[str, Column]: ...

    @property
    def n_bytes(self) -> int: ...

    def segments(self) -> list[Segment]: ...


def option(name: str, value: str = "") -> str:
    """An argument of `read` as both Python and the command line spell it."""
    flag = "--" + name.replace("_", "-")
    return f"{flag} {value} ({name}={value} in Python)" if value else f"{flag} ({name}= in Python)"


def rows_only(n_rows: int) -> pa.Table:
    return pa.table({"": pa.nulls(n_rows)}).select([])
