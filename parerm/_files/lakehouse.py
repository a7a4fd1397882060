"""Delta Lake, Iceberg and Hudi tables, whose folders keep files that no longer count.

A Delta table's current files come from its log, through ``deltalake``. The others are refused.
"""

import json
import pathlib
import pickle
import posixpath
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
from fsspec.implementations.local import LocalFileSystem

from parerm._text import listed, printable, quoted

_LOG = "_delta_log"
# With these, the Parquet files still hold the table's rows under the table's names.
_READABLE_FEATURES = {
    *("timestampNtz", "v2Checkpoint", "vacuumProtocolCheck", "typeWidening", "variantType"),
    *("columnMapping", "deletionVectors"),  # unless they are in use
}

_DELTA = "Delta Lake"
_MARKS = {
    _DELTA: re.compile(rf"(.*?)/{_LOG}/"),
    "Hudi": re.compile(r"(.*?)/\.hoodie/"),
    "Iceberg": re.compile(r"(.*)/metadata/[^/]*\.metadata\.json(\.gz)?$"),
}


@dataclass(frozen=True)
class Snapshot:
    """``files`` has each current file's partition values by its path, oldest file first."""

    version: int
    schema: pa.Schema
    files: Mapping[str, Mapping[str, str | None]]


def read_snapshot(filesystem: Any, root: str) -> Snapshot:
    with _local_log(filesystem, root) as folder:
        try:
            return _read_log(folder, root)
        except BaseException as error:  # a panic in Rust is no Exception
            if "Forked process" not in str(error):
                raise
        # deltalake panics in a forked child of a process that has used it. Such a child is
        # often a pool's worker, which multiprocessing forbids to have children of its own.
        command = [sys.executable, "-c", f"import {__name__} as m; m.serve()", folder, root]
        outcome = pickle.loads(subprocess.check_output(command))
    if isinstance(outcome, Snapshot):
        return outcome
    raise outcome


def serve() -> None:
    """Read a log for the parent process."""
    outcome: Snapshot | ValueError
    try:
        outcome = _read_log(*sys.argv[1:])
    except ValueError as error:
        outcome = error
    pickle.dump(outcome, sys.stdout.buffer)


def _read_log(folder: str, root: str) -> Snapshot:
    try:
        import deltalake
    except ImportError:
        raise ImportError(
            "it holds a Delta Lake table, and only its log says which files are current. Install "
            "the extra parerm[delta], or run: pip install deltalake"
        ) from None
    try:
        table = deltalake.DeltaTable(folder)
        if feature := _unsupported_feature(table):
            raise ValueError(
                f"The Delta Lake table {quoted(root)} uses {feature}, so its Parquet files are "
                "not its rows. Export it to plain Parquet, or read it with a library that "
                "supports that, and pass the table."
            )
        actions = pa.table(table.get_add_actions(flatten=True))
        schema, keys = pa.schema(table.schema().to_arrow()), table.metadata().partition_columns
    except (deltalake.exceptions.DeltaError, OSError) as error:
        raise ValueError(
            f"Cannot read the log of the Delta Lake table {quoted(root)} "
            f"({printable(' '.join(str(error).split())[:300])}). Restore its {_LOG} folder, or "
            "export the table to plain Parquet."
        ) from error
    if not actions.num_rows:
        raise ValueError(f"The Delta Lake table {quoted(root)} holds no rows.")
    actions = actions.sort_by([("modification_time", "ascending"), ("path", "ascending")])
    values = {key: actions[f"partition.{key}"].cast(pa.string()).to_pylist() for key in keys}
    files = {
        f"{root}/{unquote(path)}": {key: column[i] for key, column in values.items()}
        for i, path in enumerate(actions["path"].to_pylist())
    }
    return Snapshot(table.version(), schema, files)


def _unsupported_feature(table: Any) -> str | None:
    features = set(table.protocol().reader_features or ())
    if unknown := features - _READABLE_FEATURES:
        return f"the features {listed(sorted(unknown))}"
    if table.metadata().configuration.get("delta.columnMapping.mode", "none") != "none":
        return "column mapping"
    return (
        "deletion vectors" if "deletionVectors" in features and _has_deleted_rows(table) else None
    )


def _has_deleted_rows(table: Any) -> bool:
    from deltalake.exceptions import DeltaError

    try:
        return bool(pa.table(table.deletion_vectors()).num_rows)
    except (DeltaError, OSError):  # a vector's own file is not beside a copied log
        return True


@contextmanager
def _local_log(filesystem: Any, root: str) -> Iterator[str]:
    """A folder with the log. A remote one is copied, as deltalake takes other storage options."""
    if isinstance(filesystem, LocalFileSystem):
        yield pathlib.Path(root).as_uri()
        return
    log, checkpoint = f"{root}/{_LOG}", 0
    with suppress(FileNotFoundError, ValueError, KeyError):
        checkpoint = json.loads(filesystem.cat_file(f"{log}/_last_checkpoint"))["version"]
    with tempfile.TemporaryDirectory() as folder:
        for path in filesystem.find(log):
            name = path[len(log) + 1 :]
            is_superseded = name[:20].isdecimal() and int(name[:20]) < checkpoint
            if not is_superseded and ".." not in name.split("/"):
                copy = pathlib.Path(folder, _LOG, name)
                copy.parent.mkdir(parents=True, exist_ok=True)
                filesystem.get_file(path, str(copy))
        yield pathlib.Path(folder).as_uri()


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
        for format, name in ((_DELTA, _LOG), ("Hudi", ".hoodie")):
            if filesystem.isdir(f"{folder}/{name}"):
                return {folder: format}
        parent, name = posixpath.split(folder)
        if name == "data" and filesystem.isdir(f"{parent}/metadata"):
            return tables_among(filesystem.ls(f"{parent}/metadata", detail=False))
    return {}


def snapshots(filesystem: Any, tables: Mapping[str, str]) -> dict[str, Snapshot]:
    for root, format in tables.items():
        if format != _DELTA:
            raise ValueError(
                f"{quoted(root)} is an Apache {format} table. Its folder also keeps files that no "
                f"longer count, and parerm does not read {format}'s metadata. Export the table to "
                f"plain Parquet, or read it with a library for {format} and pass the table."
            )
    return {root: read_snapshot(filesystem, root) for root in tables}


def doubt_of_named_files(filesystem: Any, root: str, format: str, paths: list[str]) -> str | None:
    """Files that are named one by one are read as they are, whether or not they still count."""
    if format == _DELTA:
        with suppress(ImportError, ValueError):
            if read_snapshot(filesystem, root).files.keys() >= set(paths):
                return None
    remedy = "Give the table's folder instead" if format == _DELTA else "Export the table instead"
    return (
        f"The files belong to the {format} table {quoted(root)}, and may hold rows that it has "
        f"since replaced or deleted. {remedy}."
    )
