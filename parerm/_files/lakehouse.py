"""Delta Lake, Iceberg and Hudi tables, whose folders keep files that no longer count.

A Delta table's current files come from its log, through ``deltalake``, and an Iceberg table's
from ``iceberg.py``. Hudi tables are refused.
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
from dataclasses import replace
from datetime import datetime
from functools import cache
from itertools import accumulate
from typing import Any
from urllib.parse import quote, unquote

import pyarrow as pa
from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import glob_translate

from parerm._files.layout import option
from parerm._files.snapshot import DELTA, ICEBERG, Request, Snapshot, located, unsupported
from parerm._files.statistics import LAST_CHARACTER, Bounds, bounds_of
from parerm._text import listed, printable, quoted

NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_LOG = "_delta_log"
_HUDI_PART = ".hoodie_partition_metadata"  # in each partition, even if it was copied alone
# With these, the Parquet files still hold the table's rows under the table's names.
_READABLE_FEATURES = {
    *("timestampNtz", "v2Checkpoint", "vacuumProtocolCheck", "typeWidening", "variantType"),
    *("columnMapping", "deletionVectors"),  # unless they are in use
}

_HUDI = "Apache Hudi"
_BOOKKEEPING = {
    DELTA: re.compile(rf"(.*?)/{_LOG}/"),
    _HUDI: re.compile(rf"(.*?)/(\.hoodie/|\{_HUDI_PART})"),
    ICEBERG: re.compile(r"(.*)/metadata/[^/]*\.metadata\.json(\.gz)?$"),
}


def selected(snapshot: Snapshot, root: str, pattern: str, is_glob: bool) -> list[str]:
    """The files that a folder or a glob stands for.

    A file may lie anywhere, so it also counts as lying in its partition's folder. A path that
    names a partition goes by that alone.
    """
    regex = re.compile(glob_translate(pattern) if is_glob else f"{re.escape(pattern)}$")
    own = "/".join(pattern.split("/")[root.count("/") + 1 :])
    keys = next(iter(snapshot.files.values()))
    by_partition = any(f"{key}=" in own for key in keys)

    def matches(path: str) -> bool:
        return any(map(regex.match, accumulate(path.split("/"), "{}/{}".format)))

    if snapshot.format == ICEBERG:
        if not matches(root):
            raise ValueError(
                f"The path is part of the {ICEBERG} table {quoted(root)}, whose folders also keep "
                "files that no longer count. Give the table's folder, and choose its rows with "
                f"{option('where')}."
            )
        return list(snapshot.files)

    # Writers escape values variously, so a partition's own files show its folder best.
    folders = {
        tuple(values.items()): posixpath.dirname(path)
        for path, values in snapshot.files.items()
        if keys and path.startswith(f"{root}/") and _is_in_place(snapshot, path)
    }

    def usual(path: str, values: Mapping[str, str | None]) -> str:
        parts = (f"{k}={NULL_PARTITION if v is None else quote(v)}" for k, v in values.items())
        folder = folders.get(tuple(values.items())) or "/".join([root, *parts])
        return f"{folder}/{posixpath.basename(path)}"

    return [
        path
        for path, values in snapshot.files.items()
        if matches(usual(path, values))
        or (matches(path) and (not by_partition or _is_in_place(snapshot, path)))
    ]


def _is_in_place(snapshot: Snapshot, path: str) -> bool:
    """Whether its folders name the values that the log has."""
    pairs = (part.split("=", 1) for part in path.split("/") if "=" in part)
    written = {unquote(key): unquote(value) for key, value in pairs}
    return all(
        key in written and not _differs(written[key], value, snapshot.schema.field(key).type)
        for key, value in snapshot.files[path].items()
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


def read_snapshot(
    filesystem: Any, root: str, format: str, request: Request, file: str | None = None
) -> Snapshot:
    """``file`` is the metadata of an Iceberg table, if that was given."""
    if format == ICEBERG:
        try:
            from parerm._files import iceberg
        except ImportError:
            raise ImportError(
                f"it is an {ICEBERG} table, and only its metadata says which files are current. "
                "Install the extra parerm[iceberg], or run: pip install pyiceberg"
            ) from None
        return iceberg.read_snapshot(filesystem, root, request, file)
    if format != DELTA:
        raise ValueError(
            f"{quoted(root)} is an {format} table. Its folder also keeps files that no longer "
            "count, and parerm does not read its metadata. Export the table to plain Parquet, or "
            "read it with a library for its format and pass the table."
        )
    if isinstance(version := request.version, str):
        if not version.isdecimal():
            raise ValueError(f"The versions of a {DELTA} table are numbers, not {version!r}.")
        request = request._replace(version=int(version))
    snapshot = _read_anywhere(filesystem, root, request)
    paths = {u: located(filesystem.protocol, DELTA, root, u, unquote(u)) for u in snapshot.files}
    return replace(
        snapshot,
        files={paths[uri]: values for uri, values in snapshot.files.items()},
        bounds={n: {paths[u]: b for u, b in own.items()} for n, own in snapshot.bounds.items()},
    )


def _read_anywhere(filesystem: Any, root: str, request: Request) -> Snapshot:
    with _local_log(filesystem, root, request.version is None) as folder:
        try:
            return _read_log(folder, root, request)
        except BaseException as error:  # a panic in Rust is no Exception
            if "Forked process" not in str(error):
                raise
        # deltalake panics in a forked child of a process that has used it. Such a child is
        # often a pool's worker, which multiprocessing forbids to have children of its own.
        command = [sys.executable, "-c", f"import {__name__} as m; m.serve()"]
        arguments = pickle.dumps((folder, root, request))
        outcome = pickle.loads(subprocess.check_output(command, input=arguments))
    if isinstance(outcome, Snapshot):
        return outcome
    raise outcome


def serve() -> None:
    """Read a log for the parent process."""
    outcome: Snapshot | ValueError
    try:
        outcome = _read_log(*pickle.load(sys.stdin.buffer))
    except ValueError as error:
        outcome = error
    pickle.dump(outcome, sys.stdout.buffer)


def _read_log(folder: str, root: str, request: Request) -> Snapshot:
    try:
        import deltalake
    except ImportError:
        raise ImportError(
            "it holds a Delta Lake table, and only its log says which files are current. Install "
            "the extra parerm[delta], or run: pip install deltalake"
        ) from None
    try:
        table = deltalake.DeltaTable(folder)
        if isinstance(request.version, int):
            if request.version > table.version():
                raise ValueError(
                    f"The Delta Lake table {quoted(root)} has no version {request.version}. Its "
                    f"latest is {table.version()}."
                )
            table = deltalake.DeltaTable(folder, version=request.version)
        if feature := _unsupported_feature(table):
            raise ValueError(unsupported(DELTA, root, feature))
        actions = pa.table(table.get_add_actions(flatten=True))
        schema, keys = pa.schema(table.schema().to_arrow()), table.metadata().partition_columns
    except (deltalake.exceptions.DeltaError, OSError) as error:
        old = "" if request.version is None else "Choose a later version, if it was cleaned up. "
        raise ValueError(
            f"Cannot read the log of the Delta Lake table {quoted(root)} "
            f"({printable(' '.join(str(error).split())[:300])}). {old}Restore its {_LOG} folder, "
            "or export the table to plain Parquet."
        ) from error
    if not actions.num_rows:
        raise ValueError(f"The Delta Lake table {quoted(root)} holds no rows.")
    actions = actions.sort_by([("modification_time", "ascending"), ("path", "ascending")])
    values = {key: actions[f"partition.{key}"].cast(pa.string()).to_pylist() for key in keys}
    files = {
        path: {key: column[i] for key, column in values.items()}
        for i, path in enumerate(actions["path"].to_pylist())
    }
    bounds = {
        field.name: dict(zip(files, _logged_bounds(actions, field), strict=True))
        for field in schema
        if field.name in request.bounded and field.name not in keys
    }
    return Snapshot(DELTA, f"version {table.version()}", schema, files, bounds)


def _logged_bounds(actions: pa.Table, field: pa.Field) -> Iterator[Bounds]:
    def column(name: str) -> list[Any]:
        # A time may lie beyond Python's years.
        with suppress(KeyError, OverflowError, ValueError):
            return list(actions[name].to_pylist())
        return [None] * actions.num_rows

    names = [*(f"{part}.{field.name}" for part in ("min", "max", "null_count")), "num_records"]
    for low, high, n_nulls, n_rows in zip(*map(column, names), strict=True):
        if pa.types.is_decimal(field.type):  # the log has them as floats, with digits lost
            low = high = None
        # The log cuts text short, and times to the millisecond.
        found = bounds_of(field.type, low, high, n_nulls, n_rows)
        if isinstance(found.high, str):
            found = found._replace(high=found.high + LAST_CHARACTER)
        elif isinstance(high, datetime) and found.high is not None:
            found = found._replace(low=found.low - 1000 * (found.low <= 0), high=found.high + 1000)
        yield found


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
def _local_log(filesystem: Any, root: str, is_latest: bool) -> Iterator[str]:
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
            is_superseded = is_latest and name[:20].isdecimal() and int(name[:20]) < checkpoint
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
        if _HUDI in tables.values():
            break
    return tables


def _table_at(filesystem: Any, folder: str) -> dict[str, str]:
    # Permission to read some files need not reach to the folders around them.
    with suppress(OSError):
        for format, name in ((DELTA, _LOG), (_HUDI, ".hoodie")):
            if filesystem.isdir(f"{folder}/{name}"):
                return {folder: format}
        if filesystem.exists(f"{folder}/{_HUDI_PART}"):
            return {folder: _HUDI}
        parent, name = posixpath.split(folder)
        if name == "data" and filesystem.isdir(f"{parent}/metadata"):
            return tables_among(filesystem.ls(f"{parent}/metadata", detail=False))
    return {}


def snapshots(filesystem: Any, tables: Mapping[str, str], request: Request) -> dict[str, Snapshot]:
    return {root: read_snapshot(filesystem, root, kind, request) for root, kind in tables.items()}


def doubt_of_named_files(filesystem: Any, root: str, format: str, paths: list[str]) -> str | None:
    """Files that are named one by one are read as they are, whether or not they still count."""
    with suppress(ImportError, ValueError):
        snapshot = read_snapshot(filesystem, root, format, Request())
        if snapshot.files.keys() - snapshot.refusals.keys() >= set(paths):
            return None
    remedy = "Export the table instead" if format == _HUDI else "Give the table's folder instead"
    return (
        f"The files belong to the {format.removeprefix('Apache ')} table {quoted(root)}, and may "
        f"hold rows that it has since replaced or deleted. {remedy}."
    )
