"""`read`: from paths to a lazy table."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from parerm._data.files.layout import Kind
from parerm._data.files.listing import list_files, suffix_of, unpack
from parerm._data.files.source import Source
from parerm._data.files.table import FileTable


def _kind(type_: Any) -> Kind:
    if pa.types.is_integer(type_) or pa.types.is_floating(type_):
        return "number"
    if pa.types.is_boolean(type_):
        return "boolean"
    return "date" if pa.types.is_temporal(type_) else "text"


@dataclass(frozen=True)
class _WholeFile:
    source: Source
    fill: float = 1.0

    def table(self) -> pa.Table:
        with self.source.open() as file:
            if suffix_of(self.source.path) in (".parquet", ".pq"):
                return pq.ParquetFile(file).read()
            options = pyarrow.csv.ConvertOptions(strings_can_be_null=True)
            return pyarrow.csv.read_csv(file, convert_options=options)

    def segments(self) -> list[Any]:
        return [self]

    def read(self, kinds: Any) -> pa.Table:
        table = self.table()
        return pa.table(
            {n: table[n].dictionary_encode() if k == "text" else table[n] for n, k in kinds.items()}
        )

    def locate(self, position: int) -> str:
        return f"{self.source.name}, row {position + 1:,}"


def read(
    paths: Any, columns: Any = None, where: Any = None, *, storage_options: Any = None
) -> FileTable:
    if where is not None:
        raise NotImplementedError("where")
    paths = [paths] if isinstance(paths, str | os.PathLike) else paths
    sources, _ = list_files([os.fspath(path) for path in paths], storage_options)
    files: Any = tuple(_WholeFile(member) for source in sources for member in unpack(source)[0])
    kinds = {f.name: _kind(f.type) for f in files[0].table().schema}
    size = sum(source.size for source in sources)
    return FileTable(tuple(columns or kinds), kinds, {}, (), False, size, files, None)
