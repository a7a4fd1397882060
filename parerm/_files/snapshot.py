"""One version of a Delta Lake or Iceberg table: its columns, and the files that hold its rows."""

import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple
from urllib.parse import urlsplit

import pyarrow as pa
from fsspec.core import strip_protocol

from parerm._files.statistics import Bounds
from parerm._files.store import unsigned
from parerm._text import quoted

DELTA, ICEBERG = "Delta Lake", "Apache Iceberg"


class Request(NamedTuple):
    """What `read` was asked for, as far as it bears on what is learned of the files."""

    version: int | str | None = None  # None for the latest
    bounded: tuple[str, ...] = ()  # the columns whose statistics are wanted
    chosen: tuple[str, ...] = ()


@dataclass(frozen=True)
class Snapshot:
    """
    Attributes
    ----------
    files : each file's partition values by its path, oldest file first
    bounds : by column, and then by path
    field_ids : by column, if a file's columns go by those and not by their names
    ids_by_name : the ids of the columns of files that have none
    defaults : by column, the value in files that are older than it
    refusals : by path, why a file cannot be read. That matters only if its rows are wanted.
    """

    format: str
    version: str
    schema: pa.Schema
    files: Mapping[str, Mapping[str, str | None]]
    bounds: Mapping[str, Mapping[str, Bounds]] = field(default_factory=dict)
    field_ids: Mapping[str, int] | None = None
    ids_by_name: Mapping[str, int] = field(default_factory=dict)
    defaults: Mapping[str, str | None] = field(default_factory=dict)
    refusals: Mapping[str, str] = field(default_factory=dict)


def located(protocols: str | tuple[str, ...], table: str, root: str, uri: str, path: str) -> str:
    """A log has each file's address, which may be absolute. ``path`` is that without escapes."""
    scheme = urlsplit(uri).scheme if re.match(r"\w+:/", uri) else ""
    if scheme and scheme not in ([protocols] if isinstance(protocols, str) else protocols):
        raise ValueError(
            f"The {table} table {quoted(root)} lists the file {quoted(unsigned(uri))}, which is "
            "in another kind of store. If this is a shallow clone, make a deep one."
        )
    return strip_protocol(path) if scheme else posixpath.normpath(posixpath.join(root, path))


def unsupported(table: str, root: str, feature: str) -> str:
    return (
        f"The {table} table {quoted(root)} uses {feature}, so its Parquet files are not its rows. "
        "Export it to plain Parquet, or read it with a library that supports that, and pass the "
        "table."
    )
