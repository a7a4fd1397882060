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
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate
from typing import Any
from urllib.parse import quote, unquote, urlsplit

import pyarrow as pa
from fsspec.core import strip_protocol
from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import glob_translate

from parerm._files.store import unsigned
from parerm._text import listed, printable, quoted

NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_LOG = "_delta_log"
_HUDI_PART = ".hoodie_partition_metadata"  # in each partition, even if it was copied alone
# With these, the Parquet files still hold the table's rows under the table's names.
_READABLE_FEATURES = {
    *("timestampNtz", "v2Checkpoint", "vacuumProtocolCheck", "typeWidening", "variantType"),
    *("columnMapping", "deletionVectors"),  # unless they are in use
}

_DELTA = "Delta Lake"
_BOOKKEEPING = {
    _DELTA: re.compile(rf"(.*?)/{_LOG}/"),
    "Hudi": re.compile(rf"(.*?)/(\.hoodie/|\{_HUDI_PART})"),
    "Iceberg": re.compile(r"(.*)/metadata/[^/]*\.metadata\.json(\.gz)?$"),
}


@dataclass(frozen=True)
class Snapshot:
    """``files`` has each current file's partition values by its path, oldest file first."""

    version: int
    schema: pa.Schema
    files: Mapping[str, Mapping[str, str | None]]

    def selected(self, root: str, pattern: str, is_glob: bool) -> list[str]:
        """The files that a folder or a glob stands for.

        A file may lie anywhere, so it also counts as lying in its partition's folder. A path that
        names a partition goes by that alone.
        """
        regex = re.compile(glob_translate(pattern) if is_glob else f"{re.escape(pattern)}$")
        own = "/".join(pattern.split("/")[root.count("/") + 1 :])
        keys = next(iter(self.files.values()))
        by_partition = any(f"{key}=" in own for key in keys)

        def matches(path: str) -> bool:
            return any(map(regex.match, accumulate(path.split("/"), "{}/{}".format)))

        # Writers escape values variously, so a partition's own files show its folder best.
        folders = {
            tuple(values.items()): posixpath.dirname(path)
            for path, values in self.files.items()
            if keys and path.startswith(f"{root}/") and self._is_in_place(path)
        }

        def usual(path: str, values: Mapping[str, str | None]) -> str:
            parts = (f"{k}={NULL_PARTITION if v is None else quote(v)}" for k, v in values.items())
            folder = folders.get(tuple(values.items())) or "/".join([root, *parts])
            return f"{folder}/{posixpath.basename(path)}"

        return [
            path
            for path, values in self.files.items()
            if matches(usual(path, values))
            or (matches(path) and (not by_partition or self._is_in_place(path)))
        ]

    def _is_in_place(self, path: str) -> bool:
        """Whether its folders name the values that the log has."""
        pairs = (part.split("=", 1) for part in path.split("/") if "=" in part)
        written = {unquote(key): unquote(value) for key, value in pairs}
        return all(
            key in written and not _differs(written[key], value, self.schema.field(key).type)
            for key, value in self.files[path].items()
        )


@cache
def _differs(written: str, value: str | None, type_: pa.DataType) -> bool:
    if value is None or written in (NULL_PARTITION, ""):
        return value is not None or written not in (NULL_PARTITION, "")
    if pa.types.is_timestamp(type_):
        written, value, type_ = written.rstrip("Z"), value.rstrip("Z"), pa.timestamp("us")
    try:
        return bool(pa.scalar(written).cast(type_) != pa.scalar(value).cast(type_))
    except pa.ArrowException:
        return written != value


def read_snapshot(filesystem: Any, root: str) -> Snapshot:
    snapshot = _read_anywhere(filesystem, root)
    files = {_located(filesystem, root, path): values for path, values in snapshot.files.items()}
    return replace(snapshot, files=files)


def _located(filesystem: Any, root: str, uri: str) -> str:
    """The log has each file's address, which may be absolute, as in a shallow clone."""
    scheme = urlsplit(uri).scheme if re.match(r"\w+:/", uri) else ""
    protocols = filesystem.protocol
    if scheme and scheme not in ([protocols] if isinstance(protocols, str) else protocols):
        raise ValueError(
            f"The Delta Lake table {quoted(root)} lists the file {quoted(unsigned(uri))}, which is "
            "in another kind of store. If this is a shallow clone, make a deep one."
        )
    path = unquote(uri)
    return strip_protocol(path) if scheme else posixpath.normpath(posixpath.join(root, path))


def _read_anywhere(filesystem: Any, root: str) -> Snapshot:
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
        path: {key: column[i] for key, column in values.items()}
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
        for format, pattern in _BOOKKEEPING.items()
        if (found := pattern.match(path))
    }


def tables_around(filesystem: Any, folders: Iterable[str]) -> dict[str, str]:
    """As `tables_among`, for the nearest table that each of these folders is, or is inside."""

    @cache
    def around(folder: str) -> dict[str, str]:
        parent, name = posixpath.split(folder)
        if not name:
            return {}
        # Partitions may be thousands, and each look is a request.
        is_partition = "=" in name and not isinstance(filesystem, LocalFileSystem)
        return (not is_partition and _table_at(filesystem, folder)) or around(parent)

    tables: dict[str, str] = {}
    for folder in sorted(folders):
        tables |= around(folder)
        if set(tables.values()) - {_DELTA}:
            break
    return tables


def _table_at(filesystem: Any, folder: str) -> dict[str, str]:
    # Permission to read some files need not reach to the folders around them.
    with suppress(OSError):
        for format, name in ((_DELTA, _LOG), ("Hudi", ".hoodie")):
            if filesystem.isdir(f"{folder}/{name}"):
                return {folder: format}
        if filesystem.exists(f"{folder}/{_HUDI_PART}"):
            return {folder: "Hudi"}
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
