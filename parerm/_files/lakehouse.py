"""Folders of Delta Lake, Iceberg and Hudi tables, which keep files that no longer count."""

import posixpath
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from parerm._files import delta
from parerm._text import quoted

DELTA = "Delta Lake"
_MARKS = {
    DELTA: re.compile(rf"(.*?)/{delta.LOG}/"),
    "Hudi": re.compile(r"(.*?)/\.hoodie/"),
    "Iceberg": re.compile(r"(.*)/metadata/[^/]*\.metadata\.json(\.gz)?$"),
}


def tables_among(paths: Iterable[str]) -> dict[str, str]:
    """The format of each table whose bookkeeping is among these paths, by its folder."""
    return {
        found[1]: format
        for path in paths
        for format, mark in _MARKS.items()
        if (found := mark.match(path))
    }


def table_around(filesystem: Any, folder: str) -> dict[str, str]:
    """As `tables_among`, for a table that this folder is, or is a partition of."""
    while "=" in posixpath.basename(folder):
        folder = posixpath.dirname(folder)
    # Permission to read some files need not reach to the folders around them.
    with suppress(OSError):
        for format, name in ((DELTA, delta.LOG), ("Hudi", ".hoodie")):
            if filesystem.isdir(f"{folder}/{name}"):
                return {folder: format}
        parent, name = posixpath.split(folder)
        if name == "data" and filesystem.isdir(f"{parent}/metadata"):
            return tables_among(filesystem.ls(f"{parent}/metadata", detail=False))
    return {}


def snapshots(filesystem: Any, tables: Mapping[str, str]) -> dict[str, delta.Snapshot]:
    for root, format in tables.items():
        if format != DELTA:
            raise ValueError(
                f"{quoted(root)} is an Apache {format} table. Its folder also keeps files that no "
                f"longer count, and parerm does not read {format}'s metadata. Export the table to "
                f"plain Parquet, or read it with a library for {format} and pass the table."
            )
    return {root: delta.read_snapshot(filesystem, root) for root in tables}


def doubt_of_named_files(filesystem: Any, root: str, format: str, paths: list[str]) -> str | None:
    """Files that are named one by one are read as they are, whether or not they still count."""
    if format == DELTA:
        with suppress(ImportError, ValueError):
            if delta.read_snapshot(filesystem, root).files.keys() >= set(paths):
                return None
    remedy = "Give the table's folder instead" if format == DELTA else "Export the table instead"
    return (
        f"The files belong to the {format} table {quoted(root)}, and may hold rows that it has "
        f"since replaced or deleted. {remedy}."
    )
