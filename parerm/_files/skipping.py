"""The files and row groups that `where` rules out, by their folders, a log or their footers."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from itertools import islice

from parerm._columns import Kind
from parerm._expression import Expression
from parerm._files.file_source import FileSource, Keeps
from parerm._files.layout import FileLayout
from parerm._files.listing import Listing
from parerm._files.parquet import ParquetFile, stored_kind
from parerm._files.partitions import folder_values, key_columns
from parerm._files.proof import Constant, Known, verdicts
from parerm._files.statistics import Bounds, microseconds
from parerm._files.table import UTC_NAMES, TableSchema, merged_schema
from parerm._text import counted

_UNKNOWN = Bounds()


def by_folders(paths: Sequence[str], condition: Expression, text: Collection[str]) -> set[str]:
    """Those that their folders rule out, of paths that need not all be the table's."""
    values = [folder_values(path, ()) for path in paths]
    kinds = {key: "text" if key in text else own.kind for key, own in key_columns(values).items()}
    known = {
        name: Known(kinds.get(name), [Constant(v[name]) if name in v else _UNKNOWN for v in values])
        for name in condition.columns
    }
    found = zip(paths, verdicts(condition, known, len(paths)), strict=True)
    return {path for path, keeps in found if keeps == "none"}


def before_opening(
    listing: Listing, condition: Expression, text: Collection[str], doubted: Collection[str]
) -> Listing:
    """With a verdict on each file. What is said of the ``doubted`` columns is not believed.

    If no file is left, the last is opened all the same, to learn the table's columns.
    """
    sources, snapshots = listing.sources, listing.snapshots
    values = [
        snapshots[s.path].files[s.path] if s.path in snapshots else folder_values(s.path, ())
        for s in sources
    ]
    keys = key_columns(v for s, v in zip(sources, values, strict=True) if s.path not in snapshots)
    schemas = {id(snapshot): snapshot.schema for snapshot in snapshots.values()}.values()
    known = {}
    for name in condition.columns:
        types = [schema.field(name).type for schema in schemas if name in schema.names]
        kinds = {*map(stored_kind, types), *([keys[name].kind] if name in keys else [])}
        zones = {getattr(type_, "tz", None) for type_ in types}
        if name in doubted or len(kinds) != 1 or len(zones) > 1:
            known[name] = Known(None, [_UNKNOWN] * len(sources))
            continue
        kind = "text" if name in text else next(iter(kinds))
        logged = snapshots if kind in kinds else {}
        parts = [
            Constant(own[name])
            if name in own
            else logged[source.path].bounds.get(name, {}).get(source.path, _UNKNOWN)
            if source.path in logged
            else _UNKNOWN
            for source, own in zip(sources, values, strict=True)
        ]
        known[name] = Known(kind, parts, next(iter(zones), None))
    found = zip(sources, verdicts(condition, known, len(sources)), strict=True)
    judged = [
        source if keeps == "some" else replace(source, keeps=keeps) for source, keeps in found
    ]
    opened = [source for source in judged if source.keeps != "none"] or judged[-1:]
    paths = {source.path for source in opened}
    return replace(listing, sources=opened, skipped=[s for s in judged if s.path not in paths])


def contradicted(
    files: Sequence[FileLayout], listing: Listing, condition: Expression, text: Collection[str]
) -> set[str]:
    """The condition's columns that the opened files show to be other than they were taken for.

    A file's own column counts before a folder of that name. Polars writes both, and they agree,
    but a folder day=2024-01-31 may also hold a column of times that is named day.
    """
    plain = [s for s in (*listing.sources, *listing.skipped) if s.path not in listing.snapshots]
    keys: Mapping[str, Kind | None] | None = None
    found = set()
    for file in files:
        stored = [name for name in condition.columns if name in file.columns]
        if file.source.path in listing.snapshots:
            found |= {n for n in stored if file.columns[n].zone not in (None, *UTC_NAMES)}
            continue
        for name, value in folder_values(file.source.path, ()).items() if stored else ():
            if name in stored:
                if keys is None:
                    columns = key_columns(folder_values(source.path, ()) for source in plain)
                    keys = {k: "text" if k in text else c.kind for k, c in columns.items()}
                if not _holds_only(file, name, value, keys[name]):
                    found.add(name)
    return found


def _holds_only(file: FileLayout, name: str, value: str | None, kind: Kind | None) -> bool:
    column = file.columns[name]
    if not isinstance(file, ParquetFile) or file.footer is None or name not in file.footer.bounds:
        return False
    groups = [b for b, (n, _) in zip(file.footer.bounds[name], file.groups, strict=True) if n]
    if value is None:
        return not any(group.may_have_values for group in groups)
    end: str | float = value
    if column.kind != kind and (column.kind, kind) != ("text", "date"):
        return False
    if column.kind == "number":
        end = float(value)
    elif column.kind == "boolean":
        end = float(value.lower() == "true")
    elif column.kind == "date":
        try:
            end = float(microseconds(datetime.fromisoformat(value)))
        except ValueError:
            return False
    is_constant = all(g.low == end == g.high and not g.may_be_missing for g in groups)
    return is_constant and column.zone in (None, *UTC_NAMES)


def by_footers(
    files: Sequence[FileLayout], condition: Expression, schema: TableSchema
) -> list[FileLayout]:
    """With a verdict on each Parquet file, and without the row groups that have no row to give."""
    judged = [file for file in files if isinstance(file, ParquetFile)]
    known = {}
    for name in condition.columns:
        kind, columns = schema.kinds.get(name), (f.columns.get(name) for f in files)
        zone = next((column.zone for column in columns if column and column.zone), None)
        parts = [part for file in judged for part in _of_row_groups(file, name, kind)]
        known[name] = Known(kind, parts, "UTC" if name in schema.in_utc else zone)
    found = iter(verdicts(condition, known, sum(len(file.groups) for file in judged)))
    return [
        _with_verdicts(file, list(islice(found, len(file.groups))))
        if isinstance(file, ParquetFile)
        else file
        for file in files
    ]


def _of_row_groups(file: ParquetFile, name: str, kind: Kind | None) -> Sequence[Constant | Bounds]:
    source, column, n_groups = file.source, file.columns.get(name), len(file.groups)
    if name in source.partition:
        return [Constant(source.partition[name])] * n_groups
    # Numbers that are read as text, say, have neither its order nor its spelling.
    if column is None or column.kind != kind or column.problem or file.footer is None:
        return [_UNKNOWN] * n_groups
    return file.footer.bounds.get(source.spellings.get(name, name), [_UNKNOWN] * n_groups)


def _with_verdicts(file: ParquetFile, found: Sequence[Keeps]) -> ParquetFile:
    skipped = frozenset(k for k, keeps in enumerate(found) if keeps == "none")
    keeps: Keeps = "some" if "some" in found else "all" if "all" in found else "none"
    keeps = "none" if file.source.keeps == "none" else keeps
    if not found:  # as an empty file does without a filter, it still has its say in the columns
        keeps = "all"
    n_bytes = sum(size for k, (_, size) in enumerate(file.groups) if k not in skipped)
    source = replace(file.source, keeps=keeps)
    return replace(file, source=source, skipped=skipped, n_bytes=n_bytes, footer=None)


def without_conflicts(
    files: list[FileLayout], schema: TableSchema
) -> tuple[list[FileLayout], TableSchema]:
    """Files with no row to give keep their say in kinds, levels and zones, unless they conflict."""
    live = [file for file in files if file.source.keeps != "none"] or files[-1:]
    if not schema.problems or len(live) == len(files):
        return files, schema
    text = schema.forced_text.intersection(name for file in live for name in file.columns)
    own = merged_schema(live, text)
    return (live, own) if own.in_utc == schema.in_utc & own.kinds.keys() else (files, schema)


def describe(files: Sequence[FileLayout], skipped: Sequence[FileSource]) -> list[str]:
    """A note of what was skipped, if anything was."""
    live = [file for file in files if file.source.keeps != "none"]
    n_files = len(skipped) + len(files) - len(live)
    n_groups = sum(len(file.skipped) for file in live if isinstance(file, ParquetFile))
    parts = [f"{n_files:,} of {counted(len(skipped) + len(files), 'file')}"] if n_files else []
    parts += [counted(n_groups, "row group")] if n_groups else []
    return [f"The filter rules out {' and '.join(parts)}."] if parts else []
