"""Hive partitions: columns whose values are in folder names, as in year=2024/part-0.parquet."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from urllib.parse import unquote

import pyarrow as pa

from parerm._columns import Kind
from parerm._files.file_source import FileSource
from parerm._files.layout import Column, FileLayout, Segment, as_levels, rows_only
from parerm._text import quoted

_NULL = "__HIVE_DEFAULT_PARTITION__"
_KIND_PATTERNS: dict[Kind, str] = {
    "number": r"-?(?:[0-9]{1,18}|[0-9]+\.[0-9]+)(?:[eE][-+]?[0-9]+)?",
    "boolean": "(?i)true|false",
    "date": r"[0-9]{4}-[0-9]{2}-[0-9]{2}(?:[T ][0-9:.]+Z?)?",
    "text": "(?s).*",
}


@dataclass(frozen=True)
class _PartitionRows:
    rows: Segment
    values: Mapping[str, str | None]

    @property
    def source(self) -> FileSource:
        return self.rows.source

    @property
    def fill(self) -> float:
        return self.rows.fill

    @property
    def is_text(self) -> bool:
        return self.rows.is_text

    def divided(self) -> Iterator[Segment]:
        return (_PartitionRows(rows, self.values) for rows in self.rows.divided())

    def read(self, kinds: Mapping[str, Kind]) -> pa.Table:
        table = self.rows.read({n: kind for n, kind in kinds.items() if n not in self.values})
        columns = {
            name: _repeated(self.values[name], kind, table.num_rows)
            if name in self.values
            else table[name]
            for name, kind in kinds.items()
        }
        return pa.table(columns) if columns else rows_only(table.num_rows)

    def locate(self, position: int) -> str:
        return self.rows.locate(position)


def _repeated(value: str | None, kind: Kind, n_rows: int) -> pa.ChunkedArray:
    column = pa.chunked_array([pa.repeat(pa.scalar(value, pa.string()), n_rows)])
    if kind == "number":
        return column.cast(pa.int64() if (value or "").lstrip("-").isdigit() else pa.float64())
    return column.cast(pa.bool_()) if kind == "boolean" else as_levels(column)


@dataclass(frozen=True)
class _Partition:
    file: FileLayout
    values: Mapping[str, str | None]
    columns: Mapping[str, Column]

    @property
    def source(self) -> FileSource:
        return self.file.source

    @property
    def n_bytes(self) -> int:
        return self.file.n_bytes

    @property
    def description(self) -> str:
        return f"{self.file.description}, partitioned by {', '.join(map(quoted, self.values))}"

    @property
    def remarks(self) -> Mapping[str, str]:
        return self.file.remarks

    def segments(self) -> list[Segment]:
        return [_PartitionRows(rows, self.values) for rows in self.file.segments()]

    def unsuitable(self, names: Sequence[str]) -> dict[str, str]:
        return self.file.unsuitable([name for name in names if name not in self.values])


def with_partitions(files: Sequence[FileLayout]) -> list[FileLayout]:
    """The files with a column for each key=value folder directly above them."""
    values = [_folder_values(file) for file in files]
    columns = {}
    for key in {key for found in values for key in found}:
        seen = {value for found in values if (value := found.get(key)) is not None}
        fitting = (k for k, p in _KIND_PATTERNS.items() if all(re.fullmatch(p, v) for v in seen))
        columns[key] = Column(next(fitting))
    return [
        _Partition(file, found, {**file.columns, **{key: columns[key] for key in found}})
        if found
        else file
        for file, found in zip(files, values, strict=True)
    ]


def _folder_values(file: FileLayout) -> dict[str, str | None]:
    upwards = reversed(file.source.path.split("/")[:-1])
    folders = list(itertools.takewhile(lambda folder: folder.find("=") > 0, upwards))
    pairs = (map(unquote, folder.split("=", 1)) for folder in reversed(folders))
    return {key: None if v in (_NULL, "") else v for key, v in pairs if key not in file.columns}
