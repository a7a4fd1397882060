"""An Iceberg table's files, from its metadata, through ``pyiceberg``.

Importing this module imports that library. It reads through our file system, so that
``storage_options`` apply, and no setting in the table's own metadata chooses code or a server.
"""

import io
import posixpath
import re
import struct
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import date, datetime, timedelta
from functools import cache
from typing import Any

import pyarrow as pa
from pyiceberg import transforms, types
from pyiceberg.conversions import from_bytes
from pyiceberg.io import FileIO, InputFile
from pyiceberg.io.pyarrow import schema_to_pyarrow
from pyiceberg.manifest import DataFileContent, FileFormat
from pyiceberg.serializers import FromInputFile

from parerm._files.snapshot import ICEBERG, Request, Snapshot, located, unsupported
from parerm._files.statistics import LAST_CHARACTER, Bounds, as_time, bounds_of
from parerm._files.store import StoreError
from parerm._text import listed, printable, quoted

_VERSION = re.compile(r"v?(\d+)(?:-[^/]*|\.gz)?\.metadata\.json")
_TIMES = types.TimestampType | types.TimestamptzType
_WHOLE = types.IntegerType | types.LongType
_PLAIN = (
    *(types.IntegerType, types.LongType, types.FloatType, types.DoubleType, types.DecimalType),
    *(types.BooleanType, types.StringType),
)
_NAME_THE_FILE = "Give the path of the metadata file that its catalog names, or a pyiceberg Table."


class _File(InputFile):
    def __init__(self, filesystem: Any, path: str) -> None:
        super().__init__(path)
        self._filesystem = filesystem

    def __len__(self) -> int:
        return int(self._filesystem.size(self.location))

    def exists(self) -> bool:
        return bool(self._filesystem.exists(self.location))

    def open(self, seekable: bool = True) -> Any:
        return io.BytesIO(self._filesystem.cat_file(self.location))


class _Files(FileIO):
    def __init__(self, filesystem: Any, locate: Callable[[str], str]) -> None:
        super().__init__()
        self._filesystem, self._locate = filesystem, locate

    def new_input(self, location: str) -> InputFile:
        return _File(self._filesystem, self._locate(location))

    def new_output(self, location: str) -> Any:
        raise PermissionError("the table is only read")

    def delete(self, location: Any) -> None:
        raise PermissionError("the table is only read")


class _Refusal(ValueError):
    """Unlike the library's errors, it needs no explanation."""


def read_snapshot(filesystem: Any, root: str, request: Request, file: str | None) -> Snapshot:
    """From this metadata file, or else from the folder's latest."""
    try:
        return _read(filesystem, root, request, file or _latest(filesystem, root))
    except (_Refusal, StoreError, MemoryError):
        raise
    except Exception as error:  # pydantic's, the Avro decoder's and the library's own
        raise ValueError(
            f"Cannot read the metadata of the {ICEBERG} table {quoted(root)} "
            f"({printable(' '.join(str(error).split())[:300])}). Restore its metadata folder, or "
            "export the table to plain Parquet."
        ) from error


def _latest(filesystem: Any, root: str) -> str:
    """Only a catalog knows for sure, so files that tell of two histories are refused."""
    paths = filesystem.ls(f"{root}/metadata", detail=False)
    matches = ((path, _VERSION.fullmatch(posixpath.basename(path))) for path in paths)
    numbers = {path: int(found[1]) for path, found in matches if found}
    counts = Counter(numbers.values())
    if counts and counts[max(counts)] == 1:
        last = max(numbers, key=numbers.__getitem__)
        # A table that is dropped and made anew in the same folder counts from the start again.
        rivals = [path for path, number in numbers.items() if counts[number] > 1]
        if not rivals or len({_metadata(filesystem, p).table_uuid for p in [last, *rivals]}) == 1:
            return str(last)
    raise _Refusal(
        f"The folder of the {ICEBERG} table {quoted(root)} does not show which of its metadata "
        f"files is current. {_NAME_THE_FILE}"
    )


def _metadata(filesystem: Any, path: str) -> Any:
    return FromInputFile.table_metadata(_File(filesystem, path))


def _chosen(metadata: Any, root: str, version: int | str | None) -> tuple[Any, Any]:
    """The snapshot, and the schema to read it with."""
    if version is None:
        snapshot = metadata.current_snapshot()
    elif str(version) in metadata.refs or not str(version).isdecimal():
        snapshot = metadata.snapshot_by_name(version := str(version))
    else:
        snapshot = metadata.snapshot_by_id(int(version))
    if snapshot is None and version is not None:
        known = [*metadata.refs, *(own.snapshot_id for own in reversed(metadata.snapshots))]
        raise _Refusal(
            f"The {ICEBERG} table {quoted(root)} has no version {quoted(version)}. Give a tag, a "
            f"branch or a snapshot's id: {listed(known)}."
        )
    # A branch goes on, and so has the table's columns of today.
    is_current = version is None or getattr(
        metadata.refs.get(version), "snapshot_ref_type", ""
    ) == ("branch")
    then = None if is_current else metadata.schema_by_id(snapshot.schema_id)
    return snapshot, then or metadata.schema()


def _read(filesystem: Any, root: str, request: Request, file: str) -> Snapshot:
    metadata = _metadata(filesystem, file)
    snapshot, schema = _chosen(metadata, root, request.version)
    home = metadata.location.rstrip("/")
    # Addresses are absolute, so those of a table that was copied or moved lead to its old place.
    is_in_folder = bool(snapshot) and snapshot.manifest_list.startswith(f"{home}/metadata/")
    is_in_folder &= posixpath.dirname(file) == f"{root}/metadata"

    def locate(uri: str) -> str:
        if is_in_folder and uri.startswith(f"{home}/"):
            return posixpath.normpath(root + uri[len(home) :])
        return located(filesystem.protocol, ICEBERG, root, uri, uri)

    store = _Files(filesystem, locate)
    manifests = snapshot.manifests(store) if snapshot else []
    entries = [entry for own in manifests for entry in own.fetch_manifest_entry(store)]
    data = [entry for entry in entries if entry.data_file.content == DataFileContent.DATA]
    if not data:
        raise _Refusal(f"The {ICEBERG} table {quoted(root)} holds no rows.")
    data.sort(key=lambda entry: (entry.sequence_number or 0, entry.data_file.file_path))
    by_path = {locate(entry.data_file.file_path): entry.data_file for entry in data}
    if len(by_path) < len(data):
        raise _Refusal(unsupported(ICEBERG, root, "a data file more than once"))
    specs, fields = metadata.specs(), {field.field_id: field for field in schema.fields}
    arrow = schema_to_pyarrow(schema, include_field_ids=False)

    def keys(file: Any) -> Iterator[tuple[Any, Any, Any]]:
        """Of each part of its partition: the column, the transform and the value."""
        for position, key in enumerate(specs[file.spec_id].fields):
            if key.source_id in fields:
                yield fields[key.source_id], key.transform, file.partition[position]

    bounds = {
        field.name: {
            path: _bounds(field, arrow.field(field.name).type, file, keys(file))
            for path, file in by_path.items()
        }
        for field in schema.fields
        if field.name in request.bounded
    }
    mapped = metadata.name_mapping() or ()
    return Snapshot(
        ICEBERG,
        f"snapshot {snapshot.snapshot_id}",
        arrow,
        {path: _constants(keys(file)) for path, file in by_path.items()},
        bounds,
        field_ids={field.name: field.field_id for field in schema.fields},
        ids_by_name={name: own.field_id for own in mapped for name in own.names}
        or {field.name: field.field_id for field in schema.fields},
        defaults={
            field.name: _as_text(field.field_type, field.initial_default)
            for field in schema.fields
            if field.initial_default is not None
        },
        refusals={locate(uri): unsupported(ICEBERG, root, why) for uri, why in _flaws(entries)},
    )


def _flaws(entries: list[Any]) -> Iterator[tuple[str, str]]:
    """The data files that do not hold the table's rows as they are, and what is in the way."""
    deletes: dict[Any, list[tuple[int, str]]] = defaultdict(list)
    for entry in entries:
        if (file := entry.data_file).content != DataFileContent.DATA:
            # A delete reaches the files of its partition that are older, or by position as old.
            by_value = file.content == DataFileContent.EQUALITY_DELETES
            how = "equality deletes" if by_value else "position deletes or deletion vectors"
            deletes[_place(file)].append((entry.sequence_number - by_value, f"row deletes ({how})"))
    latest = {place: max(own) for place, own in deletes.items()}
    for entry in entries:
        if (file := entry.data_file).content != DataFileContent.DATA:
            continue
        reach, how = max(latest.get(place, (-1, "")) for place in (None, _place(file)))
        if reach >= (entry.sequence_number or 0):
            yield file.file_path, how
        elif file.file_format != FileFormat.PARQUET:
            yield file.file_path, f"{file.file_format.name} data files"
        elif file.key_metadata:
            yield file.file_path, "encryption"


def _place(file: Any) -> Any:
    """None for a file of no partition, which as a delete reaches them all."""
    values = tuple(file.partition[k] for k in range(len(file.partition)))
    return (file.spec_id, ascii(values)) if any(value is not None for value in values) else None


def _in_python(type_: Any, value: Any) -> Any:
    """Days and microseconds, as which Iceberg counts them, become dates and times."""
    if isinstance(value, int) and isinstance(type_, types.DateType):
        return date(1970, 1, 1) + timedelta(days=value)
    if isinstance(value, int) and isinstance(type_, _TIMES):
        return as_time(value)
    return value if isinstance(type_, _PLAIN) or _is_coarse(type_) else None


def _as_text(type_: Any, value: Any) -> str | None:
    if value is None:
        return None
    own = _in_python(type_, value)
    if isinstance(own, datetime) and isinstance(type_, types.TimestampType):
        own = own.replace(tzinfo=None)
    return str(value if own is None else own)


def _constants(keys: Iterator[tuple[Any, Any, Any]]) -> dict[str, str | None]:
    """A file need not store a column that it is partitioned by."""
    return {
        field.name: _as_text(field.field_type, value)
        for field, transform, value in keys
        if isinstance(transform, transforms.IdentityTransform)
        and (value is None or _in_python(field.field_type, value) is not None)
    }


def _bounds(
    field: Any, type_: pa.DataType, file: Any, keys: Iterator[tuple[Any, Any, Any]]
) -> Bounds:
    """From the file's statistics or, if the table keeps none, from its hidden partitioning."""
    low = high = bucket = None
    n_nulls = (file.null_value_counts or {}).get(field.field_id)
    ends: list[Any] = [
        (own or {}).get(field.field_id) for own in (file.lower_bounds, file.upper_bounds)
    ]
    if None not in ends:
        # A time may lie beyond Python's years, and an end have the type that its column once had.
        with suppress(struct.error, OverflowError, ValueError, TypeError):
            low, high = (
                _in_python(field.field_type, from_bytes(field.field_type, e)) for e in ends
            )
    for own, transform, value in keys:
        if own is not field or value is None:
            continue
        if not isinstance(transform, transforms.BucketTransform):
            with suppress(OverflowError, ValueError):
                low, high = (low, high) if low is not None else _covered(field, transform, value)
        elif isinstance(field.field_type, _WHOLE | types.StringType):
            bucket = _bucket_of(transform.num_buckets, field.field_type), value
    return bounds_of(type_, low, high, n_nulls, file.record_count)._replace(bucket=bucket)


@cache
def _bucket_of(n_buckets: int, type_: Any) -> Any:
    return transforms.BucketTransform(n_buckets).transform(type_)


def _covered(field: Any, transform: Any, value: Any) -> tuple[Any, Any]:
    """The least and greatest values that a transform takes to this one, or a little more."""
    match transform:
        case transforms.TruncateTransform() if isinstance(field.field_type, types.StringType):
            return value, value + LAST_CHARACTER
        case transforms.TruncateTransform() if isinstance(field.field_type, _WHOLE):
            return value, value + transform.width - 1
        # Old writers put the times before 1970 one partition too late.
        case transforms.TimeTransform() if not isinstance(value, int) or value <= 0:
            return None, None
        case transforms.YearTransform():
            start, stop = (datetime(1970 + own, 1, 1) for own in (value, value + 1))
        case transforms.MonthTransform():
            start, stop = (datetime(1970 + k // 12, k % 12 + 1, 1) for k in (value, value + 1))
        case transforms.DayTransform() | transforms.HourTransform():
            step = timedelta(hours=24 if isinstance(transform, transforms.DayTransform) else 1)
            start, stop = (datetime(1970, 1, 1) + own * step for own in (value, value + 1))
        case _:
            return None, None
    return (
        (start, stop - timedelta(microseconds=1)) if _is_coarse(field.field_type) else (start, stop)
    )


def _is_coarse(type_: Any) -> bool:
    """Whether it is of dates, or of times that have no nanoseconds."""
    return isinstance(type_, _TIMES | types.DateType)
