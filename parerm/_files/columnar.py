"""Feather, Arrow stream and ORC files, which are read a batch or a stripe at a time."""

from __future__ import annotations

import io
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from parerm._columns import Kind
from parerm._files.cells import why_unsuitable
from parerm._files.file_source import FEWEST_TELLING_ROWS, FileSource, digest
from parerm._files.layout import (
    Column,
    FileLayout,
    Segment,
    as_levels,
    grouped,
    repeated_name,
    rows_only,
)
from parerm._files.parquet import PIECE_BYTES, converted, stored_kind

SAMPLE_ROWS = 5_000
_ORC, _STREAM, _FEATHER = "ORC", "Arrow stream", "Feather"


@dataclass(frozen=True, kw_only=True)
class PlannedFile(FileLayout):
    """One whose segments were settled when it was inspected."""

    planned: tuple[Segment, ...]

    def segments(self) -> list[Segment]:
        return [replace(segment, source=self.source) for segment in self.planned]


@contextmanager
def seekable(source: FileSource) -> Iterator[Any]:
    with source.open() as file:
        yield io.BytesIO(file.read()) if source.compression else file


@dataclass(frozen=True)
class Batches(Segment):
    """Some consecutive batches or stripes. Those of a stream begin at ``offset``."""

    format: str
    start: int
    stop: int
    offset: int = 0

    def _batches(self, names: Sequence[str] | None) -> Iterator[Any]:
        """With at least these columns. None stands for all."""
        if self.format == _STREAM:
            with self.source.open() as file:
                stream = pa.ipc.open_stream(file)
                if self.offset:
                    file.seek(self.offset)
                yield from (stream.read_next_batch() for _ in range(self.start, self.stop))
            return
        with seekable(self.source) as file:
            if self.format == _ORC:
                stripes = _open_orc(file)
                wanted = None if names is None else list(names) or stripes.schema.names[:1]
                yield from (stripes.read_stripe(k, wanted) for k in range(self.start, self.stop))
            else:
                own = pa.ipc.open_file(file).schema.names
                fields = None if names is None else sorted(map(own.index, names)) or [0]
                options = pa.ipc.IpcReadOptions(included_fields=fields, use_threads=False)
                batches = pa.ipc.open_file(file, options=options)
                yield from map(batches.get_batch, range(self.start, self.stop))

    def _read(self, kinds: Mapping[str, Kind]) -> pa.Table:
        if not kinds:
            return rows_only(sum(map(len, self._batches([]))))
        names = list(kinds)
        table = pa.concat_tables(pa.table(batch.select(names)) for batch in self._batches(names))
        table.validate(full=True)  # pyarrow trusts the offsets and codes in these formats
        return pa.table(
            {n: converted(self.source, n, k, _decoded(table[n])) for n, k in kinds.items()}
        )

    def locate(self, position: int) -> str:
        earlier = (
            replace(self, start=0, stop=self.start, offset=0)._batches([]) if self.start else ()
        )
        return f"{self.source.name}, row {sum(map(len, earlier)) + position + 1:,}"


def _open_orc(file: Any) -> Any:
    from pyarrow import orc

    return orc.ORCFile(file)


def _decoded(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Only text stays as codes."""
    is_coded = pa.types.is_dictionary(column.type) and stored_kind(column.type) != "text"
    return column.cast(column.type.value_type) if is_coded else column


def inspect_columnar(source: FileSource, start: bytes) -> PlannedFile:
    magics = {b"ORC": _ORC, b"\xff\xff\xff\xff": _STREAM}
    format = next((name for magic, name in magics.items() if start.startswith(magic)), _FEATHER)
    schema, n_batches, offsets = _outline(source, format)
    first = [*Batches(source, 0.0, format, 0, min(n_batches, 1))._batches(None)]
    sample = pa.table(first[0]) if first else schema.empty_table()
    # Only the first batch has been seen, and it may be an odd one.
    size = max(sample.get_total_buffer_size(), source.n_bytes / max(n_batches, 1))
    can_split = not source.compression and (format != _STREAM or offsets)
    runs = grouped(range(n_batches), lambda _: size / PIECE_BYTES if can_split else 0.0)
    planned = (
        Batches(
            source,
            len(run) * size / PIECE_BYTES,
            format,
            run[0],
            run[-1] + 1,
            offsets[run[0]] if offsets else 0,
        )
        for run in runs
    )
    return PlannedFile(
        source=with_content(source, sample),
        columns=columns_of(sample, is_all=n_batches < 2),
        n_bytes=int(size * n_batches),
        description=format,
        planned=tuple(planned),
    )


def _outline(source: FileSource, format: str) -> tuple[Any, int, list[int]]:
    """The schema, the number of batches and, for a stream that can be split, their offsets."""
    if format == _STREAM:
        with source.open() as file:
            stream = pa.ipc.open_stream(file)
            # A batch's codes may depend on any dictionary before it.
            if source.compression or any(map(_has_codes, stream.schema.types)):
                return stream.schema, sum(1 for _ in stream), []
            offsets = [file.tell(), *(file.tell() for _ in stream)]
            return stream.schema, len(offsets) - 1, offsets
    with seekable(source) as file:
        if format == _ORC:
            stripes = _open_orc(file)
            return stripes.schema, stripes.nstripes, []
        batches = pa.ipc.open_file(file)
        return batches.schema, batches.num_record_batches, []


def _has_codes(type_: pa.DataType) -> bool:
    inner: Iterable[Any] = (type_.field(k).type for k in range(type_.num_fields))
    return bool(pa.types.is_dictionary(type_) or any(map(_has_codes, inner)))


def with_content(source: FileSource, sample: pa.Table) -> FileSource:
    """The ends of two files may well be the same, if they are one column or a long header."""
    if len(sample) < FEWEST_TELLING_ROWS:
        return replace(source, content="")
    rows = (batch.serialize().to_pybytes() for batch in sample[:SAMPLE_ROWS].to_batches())
    return replace(source, content=digest(source.content, *rows))


def columns_of(sample: pa.Table, is_all: bool) -> dict[str, Column]:
    """From a file's first rows, which may be all that it has."""
    repeats, described = Counter(sample.column_names), sample.schema.pandas_metadata or {}
    columns = {}
    for field, values in zip(sample.schema, sample.columns, strict=True):
        kind, is_coded = stored_kind(field.type), pa.types.is_dictionary(field.type)
        levels, unsuitable = None, None
        is_ordered = is_coded and kind == "text" and field.type.ordered
        if is_coded and kind == "text" and (is_ordered or described) and values.num_chunks:
            levels = tuple(values.chunk(0).dictionary.to_pylist()) or None
        elif field.name in described.get("index_columns", ()):
            unsuitable = "it was the index of a pandas frame"
        elif is_coded and kind == "number":
            unsuitable = "it was saved as a category, but holds numbers"
        elif kind == "text" or pa.types.is_integer(field.type):
            texts = as_levels(values[:SAMPLE_ROWS]).cast(pa.string()).drop_null().combine_chunks()
            unsuitable = why_unsuitable(field.name, texts, kind)
        columns[field.name] = Column(
            kind,
            problem=repeated_name(field.name, repeats[field.name]),
            levels=levels,
            is_guess=kind is None or (is_all and values.null_count == len(values)),
            unsuitable=unsuitable,
            is_ordered=is_ordered,
            zone=getattr(field.type, "tz", None),
        )
    return columns
