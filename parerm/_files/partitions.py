"""Hive partitions: columns whose values are in folder names, as in year=2024/part-0.parquet."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from decimal import Decimal
from urllib.parse import unquote

from parerm._columns import Kind
from parerm._files.lakehouse import NULL_PARTITION
from parerm._files.layout import Column, FileLayout, option
from parerm._files.listing import Listing, rooted
from parerm._files.parquet import ParquetFile, stored_kind
from parerm._files.snapshot import Snapshot
from parerm._text import listed, quoted

_KIND_PATTERNS: dict[Kind, str] = {
    "number": r"-?(?:[0-9]{1,18}|[0-9]+\.[0-9]+)(?:[eE][-+]?[0-9]+)?",
    "boolean": "(?i)true|false",
    "date": r"[0-9]{4}-[0-9]{2}-[0-9]{2}(?:[T ][0-9:.]+Z?)?",
    "text": "(?s).*",
}


def with_partitions(
    files: Sequence[FileLayout], listing: Listing
) -> tuple[list[FileLayout], frozenset[str]]:
    """The files with a column for each key=value folder, and the keys above the given paths."""
    plain = [file for file in files if file.source.path not in listing.snapshots]
    values = {id(file): folder_values(file.source.path, file.columns) for file in plain}
    # The folders of skipped files count too, so that a filter changes no column's kind.
    skipped = [source.path for source in listing.skipped if source.path not in listing.snapshots]
    every = [*values.values(), *(folder_values(path, ()) for path in skipped)]
    columns = key_columns(every)
    outer = frozenset(
        key
        for key, value in folder_values(f"{listing.root}/file", ()).items()
        if all(key in found and found[key] == value for found in every)
        and len(every) == len(files) + len(listing.skipped)
    )
    return [
        _with_folders(file, values[id(file)], columns, outer)
        if id(file) in values
        else _in_table(file, listing.snapshots[file.source.path])
        for file in files
    ], outer


def key_columns(folders: Iterable[Mapping[str, str | None]]) -> dict[str, Column]:
    values: dict[str, set[str]] = defaultdict(set)
    for found in folders:
        for key, value in found.items():
            values[key].update(() if value is None else (value,))
    return {key: _column(own) for key, own in values.items()}


def folder_values(path: str, stored: Collection[str]) -> dict[str, str | None]:
    folders = (folder for folder in rooted(path).split("/")[:-1] if folder.find("=") > 0)
    pairs = (map(unquote, folder.split("=", 1)) for folder in folders)
    return {key: None if v in (NULL_PARTITION, "") else v for key, v in pairs if key not in stored}


def _column(values: set[str]) -> Column:
    kind = next(k for k, p in _KIND_PATTERNS.items() if all(re.fullmatch(p, v) for v in values))
    by_number = defaultdict(list)
    for value in sorted(values) if kind == "number" else ():
        by_number[Decimal(value)].append(value)
    if merged := [value for same in by_number.values() if len(same) > 1 for value in same]:
        doubt = (
            f"the folders' values {listed(merged)} are read as numbers, which makes some the "
            f"same. To keep them apart, name the column in {option('text')}."
        )
        return Column(kind, doubt=doubt)
    return Column(kind)


def _with_folders(
    file: FileLayout,
    values: Mapping[str, str | None],
    columns: Mapping[str, Column],
    outer: Collection[str],
) -> FileLayout:
    if not values:
        return file
    keys = ", ".join(quoted(key) for key in values if key not in outer)
    return replace(
        file,
        source=replace(file.source, partition=values),
        columns={**file.columns, **{key: columns[key] for key in values}},
        description=f"{file.description}, partitioned by {keys}" if keys else file.description,
    )


def _in_table(file: FileLayout, snapshot: Snapshot) -> FileLayout:
    """The log gives the columns and their types. One that was added later is null in old files."""
    constants = dict(snapshot.files[file.source.path])
    columns, spellings = {}, {}
    for field, own in zip(snapshot.schema, _own_names(file, snapshot), strict=True):
        if own is not None and field.name not in constants:
            columns[field.name] = file.columns[own]
            if own != field.name:
                spellings[field.name] = own
        else:
            columns[field.name] = Column(stored_kind(field.type), is_guess=False)
            constants.setdefault(field.name, snapshot.defaults.get(field.name))
    return replace(
        file,
        source=replace(file.source, partition=constants, spellings=spellings),
        columns=columns,
        description=f"{snapshot.format}, {snapshot.version}",
    )


def _own_names(file: FileLayout, snapshot: Snapshot) -> list[str | None]:
    """What the file calls each of the table's columns, if it has it."""
    names = snapshot.schema.names
    if snapshot.field_ids is None:
        by_case = {name.lower(): name for name in file.columns}  # Delta Lake ignores case
        return [name if name in file.columns else by_case.get(name.lower()) for name in names]
    ids = file.footer.field_ids if isinstance(file, ParquetFile) and file.footer else {}
    ids = ids or {name: id_ for name, id_ in snapshot.ids_by_name.items() if name in file.columns}
    by_id = {id_: name for name, id_ in ids.items()}
    return [by_id.get(snapshot.field_ids[name]) for name in names]
