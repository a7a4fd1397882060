"""The layout of a Parquet file, and reading some of its rows."""

import base64
import contextlib
import io
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from parerm._columns import Kind
from parerm._files.cells import why_unsuitable
from parerm._files.file_source import FEWEST_TELLING_ROWS, FileSource, digest
from parerm._files.layout import (
    Column,
    FileLayout,
    Segment,
    as_levels,
    grouped,
    option,
    repeated_name,
    rows_only,
)
from parerm._files.statistics import Footer
from parerm._memory import reused_array
from parerm._text import quoted

PIECE_BYTES = 64 << 20
# pyarrow cannot seek inside a row group, so each part of one decodes the rows before it again.
# Splitting therefore only bounds memory, and is only for groups that need it.
LARGEST_PART_BYTES = 256 << 20
_BATCH_BYTES = 8 << 20
_SAMPLE_ROWS = 5_000
# With fewer, a call for each column costs more than the copy that it saves.
_FEWEST_ROWS_BY_COLUMN = 30_000
# Text that takes more for each row has too many labels for a dictionary to be of use.
_MOST_BYTES_A_CODE = 3
_TOO_FEW_ROWS = "it holds fewer rows than its footer says"
_LOST_CATEGORY = "pandas saved it as a category, but Parquet holds it as plain numbers"
_WAS_INDEX = "it was the index of a pandas frame"
_LOST_ORDER = (
    "its levels were declared to have an order, which cannot be read from the file. They are "
    "sorted, so choose the baseline with reference= (--reference)."
)
_UNREAD_SCHEMA = b"ARROW:unread"


@contextlib.contextmanager
def _opened(source: FileSource, **settings: Any) -> Iterator[pq.ParquetFile]:
    with source.open() as file:
        seekable = io.BytesIO(file.read()) if source.compression else file
        # Spark's INT96 times reach the year 9999, and as nanoseconds would wrap round after 2262.
        settings |= {"page_checksum_verification": True, "coerce_int96_timestamp_unit": "us"}
        try:
            opened = pq.ParquetFile(seekable, **settings)
        except pa.ArrowNotImplementedError:
            opened = pq.ParquetFile(seekable, metadata=_without_arrow_schema(seekable), **settings)
        yield opened


def _without_arrow_schema(file: Any) -> pq.FileMetaData:
    """pyarrow opens no file whose Arrow schema has a type that it lacks, such as Polars' Int128.

    Parquet's own types still describe every column, so the key of that schema is renamed.
    """
    file.seek(-8, io.SEEK_END)
    file.seek(-8 - int.from_bytes(file.read(4), "little"), io.SEEK_END)
    footer = file.read().replace(b"ARROW:schema", _UNREAD_SCHEMA)
    return pq.read_metadata(pa.BufferReader(b"PAR1" + footer))


@dataclass(frozen=True)
class ParquetRows(Segment):
    """Rows `start` to `stop` of some row groups."""

    groups: tuple[int, ...]
    first_row: int  # of those groups, in the file
    start: int
    stop: int
    batch_rows: int | None  # None: the groups are read whole
    strings: frozenset[str]  # the text columns that pyarrow can read as codes
    gaps: tuple[tuple[int, int], ...] = ()  # among the rows, where others are skipped, and how many
    ids: frozenset[str] = frozenset()  # the text columns that are not to be coded

    def _read(self, kinds: Mapping[str, Kind]) -> pa.Table:
        if not kinds:
            return rows_only(self.stop - self.start)
        coded = [name for name in kinds if name in self.strings - self.ids]
        buffer_size = 0 if self.batch_rows is None else 1 << 18
        # Reading ahead saves requests to a server, but is slower for a local file.
        ahead = not (buffer_size or self.source.is_local)
        with _opened(
            self.source, read_dictionary=coded, buffer_size=buffer_size, pre_buffer=ahead
        ) as file:
            table = self._rows(file, list(kinds))
            if table.num_rows != self.stop - self.start:
                raise OSError(_TOO_FEW_ROWS)
            return pa.table(
                {
                    name: table[name].cast(pa.large_string())
                    if name in self.ids
                    else converted(self.source, name, kind, table[name])
                    for name, kind in kinds.items()
                }
            )

    def locate(self, position: int) -> str:
        row = self.start + position
        row += sum(n_skipped for at, n_skipped in self.gaps if at <= row)
        return f"{self.source.name}, row {self.first_row + row + 1:,}"

    def _rows(self, file: pq.ParquetFile, names: list[str]) -> pa.Table:
        if self.batch_rows is None:
            if self.source.is_local and self.stop >= _FEWEST_ROWS_BY_COLUMN:
                return self._by_column(file, names)
            return file.read_row_groups(self.groups, names, use_threads=False)
        batches, seen = [], 0
        for batch in file.iter_batches(self.batch_rows, self.groups, names, use_threads=False):
            if seen + len(batch) > self.start:
                batches.append(batch[max(self.start - seen, 0) : self.stop - seen])
            if (seen := seen + len(batch)) >= self.stop:
                break
        return pa.Table.from_batches(batches)

    def _by_column(self, file: pq.ParquetFile, names: list[str]) -> pa.Table:
        """Float columns are read into one matrix, which a fit can then use without a copy."""
        types = dict(zip(file.schema_arrow.names, file.schema_arrow.types, strict=True))
        matrix_rows: dict[str, Any] = {}
        for type_ in (pa.float64(), pa.float32()):
            floats = [name for name in names if types.get(name) == type_]
            matrix = reused_array((len(floats), self.stop), type_.to_pandas_dtype())
            matrix_rows |= dict(zip(floats, matrix, strict=True))
        columns = {}
        for name in names:
            column = file.read_row_groups(self.groups, [name], use_threads=False)[name]
            if len(column) != self.stop:
                raise OSError(_TOO_FEW_ROWS)
            if name in matrix_rows and not column.null_count:
                np.concatenate([chunk.to_numpy() for chunk in column.chunks], out=matrix_rows[name])
                column = pa.array(matrix_rows[name])
            columns[name] = column
        return pa.table(columns)


def converted(
    source: FileSource, name: str, kind: Kind, column: pa.ChunkedArray
) -> pa.ChunkedArray:
    if column.null_count == len(column) and (kind == "date" or column.type != pa.float32()):
        column = pa.chunked_array([pa.nulls(len(column))])
    type_ = column.type
    if kind == "text":
        if pa.types.is_floating(type_):
            # pandas stores whole numbers as floats beside a gap: 1.0 must stay the level "1".
            with contextlib.suppress(pa.ArrowInvalid):
                column = pa.chunked_array([pa.array(column.to_numpy(), from_pandas=True)])
                column = column.cast(pa.int64())
        return as_levels(column)
    if kind == "boolean":
        return column.cast(pa.bool_())
    if kind != "number" or type_ in (pa.float64(), pa.float32()):
        return column
    if pa.types.is_decimal(type_) and type_.scale:
        with contextlib.suppress(pa.ArrowInvalid):
            return column.cast(pa.int64())  # as floats, large codes would merge
        # Arrow's direct cast can be off in the last digit.
        return column.cast(pa.string()).cast(pa.float64())
    if type_ == pa.float16():
        return column.cast(pa.float32())
    try:
        return column.cast(pa.int64())
    except pa.ArrowInvalid:
        raise source.error(
            f"column {quoted(name)} has integers above 2**63. If they are identifiers, pass "
            f"{option('text', quoted(name))}."
        ) from None


@dataclass(frozen=True, kw_only=True)
class ParquetFile(FileLayout):
    groups: tuple[tuple[int, int], ...]  # the rows and the decoded bytes of each row group
    strings: frozenset[str]
    integers: frozenset[str]
    delta_encoded: frozenset[str]  # text that pyarrow cannot read as codes
    stored: Mapping[str, int]  # each column's bytes in the first row group
    footer: Footer | None = None
    skipped: frozenset[int] = frozenset()  # the row groups that the filter rules out
    ids: frozenset[str] = frozenset()

    def with_ids(self, names: frozenset[str]) -> Self:
        least = _MOST_BYTES_A_CODE * sum(n_rows for n_rows, _ in self.groups[:1])
        ids = frozenset(name for name in names & self.strings if self.stored.get(name, 0) > least)
        return replace(self, ids=ids) if ids else self

    def bytes_to_read(self, names: Iterable[str]) -> float:
        fraction = sum(self.stored.get(name, 0) for name in names) / (
            sum(self.stored.values()) or 1
        )
        if self.source.compression:
            return self.source.size * len(self.segments())
        # A part of a huge row group is reached by reading the group from its start.
        n_decoded = sum(
            n_rows * (math.ceil(n_bytes / LARGEST_PART_BYTES) + 1) / 2
            for n_rows, n_bytes in self._kept_groups
        )
        return self.source.size * fraction * n_decoded / (sum(n for n, _ in self.groups) or 1)

    @property
    def _kept_groups(self) -> Sequence[tuple[int, int]]:
        if not self.skipped:
            return self.groups
        return [group for i, group in enumerate(self.groups) if i not in self.skipped]

    @property
    def has_rows(self) -> bool:
        return any(n_rows for n_rows, _ in self._kept_groups)

    def segments(self) -> list[ParquetRows]:
        segments: list[ParquetRows] = []
        # The same set where possible, so that pickled segments share it.
        strings = self.strings - self.delta_encoded if self.delta_encoded else self.strings
        kept = (i for i in range(len(self.groups)) if i not in self.skipped)
        starts = [0, *itertools.accumulate(n_rows for n_rows, _ in self.groups)]
        fills = [n_bytes / PIECE_BYTES for _, n_bytes in self.groups]
        for run in grouped(kept, fills.__getitem__):
            n_rows, n_bytes = self.groups[run[0]]
            gaps: tuple[tuple[int, int], ...] = ()
            if len(run) > 1:
                n_rows, n_bytes = map(sum, zip(*(self.groups[i] for i in run), strict=True))
                gaps = _gaps(run, starts) if self.skipped else ()
            n_parts = min(math.ceil(n_bytes / LARGEST_PART_BYTES), n_rows)
            batch_rows = max(n_rows * _BATCH_BYTES // n_bytes, 1) if n_parts > 1 else None
            for part in range(n_parts):
                rows = (starts[run[0]], n_rows * part // n_parts, n_rows * (part + 1) // n_parts)
                fill = n_bytes / n_parts / PIECE_BYTES
                segments.append(
                    ParquetRows(self.source, fill, run, *rows, batch_rows, strings, gaps, self.ids)
                )
        return segments

    def unsuitable(self, names: Sequence[str]) -> dict[str, str]:
        judged = [name for name in names if name in self.strings or name in self.integers]
        judged = [name for name in judged if self.columns[name].levels is None]
        if not judged:
            return super().unsuitable(names)
        with (
            self.source.unchanged(),
            _opened(self.source, buffer_size=1 << 16, pre_buffer=False) as file,
        ):
            reasons = {
                name: why_unsuitable(
                    name,
                    sample[name].drop_null().cast(pa.string()),
                    "text" if name in self.strings else "number",
                )
                for sample in itertools.islice(file.iter_batches(_SAMPLE_ROWS, columns=judged), 1)
                for name in judged
            }
        found = {name: reason for name, reason in reasons.items() if reason}
        return found | super().unsuitable(names)


def _gaps(run: Sequence[int], starts: Sequence[int]) -> tuple[tuple[int, int], ...]:
    ends = itertools.accumulate(starts[i + 1] - starts[i] for i in run)
    pairs = zip(ends, itertools.pairwise(run), strict=False)
    return tuple((end, starts[b] - starts[a + 1]) for end, (a, b) in pairs if b > a + 1)


def inspect_parquet(
    source: FileSource, examine: Callable[[pq.ParquetFile], Footer] | None = None
) -> ParquetFile:
    with _opened(source, buffer_size=1 << 16, pre_buffer=False) as file:
        schema, metadata = file.schema_arrow, file.metadata
        groups = [metadata.row_group(i) for i in range(metadata.num_row_groups)]
        sizes = [(g.num_rows, max(g.total_byte_size, 8 * g.num_rows * len(schema))) for g in groups]
        levels = _category_orders(file, groups)
        empty = _empty_columns(groups)
        examined = examine(file) if examine else None
    repeats = Counter(schema.names)
    fields = [field for field in schema if repeats[field.name] == 1]
    strings = frozenset(field.name for field in fields if stored_kind(field.type) == "text")
    described = (schema.pandas_metadata or {}).get("columns", [])
    categories = {c.get("field_name") for c in described if c.get("pandas_type") == "categorical"}
    categories -= strings
    index = (schema.pandas_metadata or {}).get("index_columns", [])
    unsuitable = dict.fromkeys(categories, _LOST_CATEGORY)
    unsuitable |= {name: _WAS_INDEX for name in index if isinstance(name, str)}
    ordered = {f.name for f in fields if f.name in strings and getattr(f.type, "ordered", False)}
    lost = ordered - levels.keys() - empty if metadata.num_rows else set()
    unread = base64.b64decode((metadata.metadata or {}).get(_UNREAD_SCHEMA, b""))
    columns = {
        field.name: Column(
            stored_kind(field.type),
            problem=repeated_name(field.name, repeats[field.name]),
            levels=levels.get(field.name),
            is_guess=not metadata.num_rows or field.name in empty or field.type == pa.null(),
            unsuitable=unsuitable.get(field.name),
            doubt=_LOST_ORDER if field.name in lost else None,
            is_ordered=field.name in ordered,
            zone=getattr(field.type, "tz", None),
        )
        for field in schema
    }
    # Files may well start with the same column. The footer has every column's size and range.
    metadata.write_metadata_file(footer := io.BytesIO())
    is_telling = metadata.num_rows >= FEWEST_TELLING_ROWS
    return ParquetFile(
        source=replace(
            source, content=digest(source.content, footer.getvalue()) if is_telling else ""
        ),
        columns=columns,
        n_bytes=sum(n_bytes for _, n_bytes in sizes),
        description="Parquet",
        groups=tuple(sizes),
        strings=strings,
        stored={
            c.path_in_schema: c.total_compressed_size
            for g in groups[:1]
            for c in map(g.column, range(g.num_columns))
        },
        integers=frozenset(field.name for field in fields if pa.types.is_integer(field.type)),
        footer=examined,
        delta_encoded=_delta_encoded(groups, strings),
        doubts=(f"it has a Polars Enum, and {_LOST_ORDER}",) if b"_PL_ENUM" in unread else (),
    )


def _delta_encoded(groups: list[pq.RowGroupMetaData], names: frozenset[str]) -> frozenset[str]:
    if not groups or not names:
        return frozenset()
    paths = ((j, groups[0].column(j).path_in_schema) for j in range(groups[0].num_columns))
    return frozenset(
        name
        for j, name in paths
        if name in names and any("DELTA" in "".join(g.column(j).encodings) for g in groups)
    )


def stored_kind(type_: pa.DataType) -> Kind | None:
    types = pa.types
    if types.is_null(type_):
        return None
    if types.is_dictionary(type_):
        return stored_kind(type_.value_type)
    if types.is_integer(type_) or types.is_floating(type_) or types.is_decimal(type_):
        return "number"
    if types.is_boolean(type_):
        return "boolean"
    if types.is_string(type_) or types.is_large_string(type_) or types.is_string_view(type_):
        return "text"
    return "date" if types.is_timestamp(type_) or types.is_date(type_) else "other"


def _empty_columns(groups: list[pq.RowGroupMetaData]) -> set[str]:
    """Their type means little: pandas stores a text column with no values as floats."""
    positions: Sequence[int] = range(groups[0].num_columns if groups else 0)
    for group in groups:
        statistics = ((j, group.column(j).statistics) for j in positions)
        positions = [j for j, found in statistics if found and found.null_count == group.num_rows]
    return {groups[0].column(j).path_in_schema for j in positions}


def _category_orders(
    file: pq.ParquetFile, groups: list[pq.RowGroupMetaData]
) -> dict[str, tuple[str, ...]]:
    """The levels of pandas categories and ordered dictionaries, from their first pages."""
    schema = file.schema_arrow
    from_pandas = b"pandas" in (schema.metadata or {})
    orders = {}
    for field in schema:
        is_coded = pa.types.is_dictionary(field.type) and stored_kind(field.type) == "text"
        if is_coded and (from_pandas or field.type.ordered) and _has_dictionary(groups, field.name):
            # Damage here matters only if the column is used, and is reported then.
            with contextlib.suppress(OSError, pa.ArrowException):
                for batch in itertools.islice(file.iter_batches(1, columns=[field.name]), 1):
                    orders[field.name] = tuple(batch[0].dictionary.to_pylist())
    return orders


def _has_dictionary(groups: list[pq.RowGroupMetaData], name: str) -> bool:
    """Without one in the file, pyarrow makes its own, in the order of the rows."""
    chunks = (g.column(j) for g in groups[:1] for j in range(g.num_columns))
    return any(c.path_in_schema == name and "DICTIONARY" in "".join(c.encodings) for c in chunks)
