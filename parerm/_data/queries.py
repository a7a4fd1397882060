"""Rows that come as a stream of Arrow batches: from a query, a dataset or a reader.

A fit may need them several times, and in parallel, so many rows are first copied to a temporary
file. Its name is removed at once: no other user can open it, and it goes even if we are killed.
Workers need not see this disk, since a piece is pickled as its rows.
"""

from __future__ import annotations

import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import dask
import pyarrow as pa

from parerm._data.arrow import is_polars
from parerm._text import printable

PIECE_BYTES = 16 << 20
_BATCH_ROWS = 1 << 16
_begun_readers: weakref.WeakSet[Any] = weakref.WeakSet()


@dataclass(frozen=True)
class Query:
    """``run`` gives batches of the columns at some positions. Those of Polars are its frames."""

    schema: pa.Schema
    run: Callable[[Sequence[int]], Iterable[Any]]
    is_repeatable: bool


def _is_instance(item: Any, module: str, name: str) -> bool:
    return module in sys.modules and isinstance(item, getattr(sys.modules[module], name))


def is_relation(item: Any) -> bool:
    return _is_instance(item, "duckdb", "DuckDBPyRelation")


def is_query(item: Any) -> bool:
    """Whether it gives Arrow batches, and is not known to have them all in memory."""
    if is_polars(item, "LazyFrame"):
        return True
    if any(_is_instance(item, "pyarrow.dataset", name) for name in ("Dataset", "Scanner")):
        return True
    is_at_hand = isinstance(item, pa.Table | pa.RecordBatch | pa.ChunkedArray)
    is_at_hand |= is_polars(item, "DataFrame", "Series") or hasattr(type(item), "iloc")
    return not is_at_hand and hasattr(type(item), "__arrow_c_stream__")


def open_query(item: Any) -> Query:
    """Nothing is run yet. Columns go by position, as a name may pass for a pattern or a path."""
    if is_polars(item, "LazyFrame"):
        schema = item.clear().collect().to_arrow().schema
        return Query(schema, lambda own: _polars_frames(item, own), is_repeatable=True)
    if is_relation(item):
        return Query(pa.table(item.limit(0)).schema, lambda own: _duckdb_batches(item, own), True)
    if _is_instance(item, "pyarrow.dataset", "Dataset"):
        return Query(item.schema, lambda own: _dataset_batches(item, own), is_repeatable=True)
    if _is_instance(item, "pyarrow.dataset", "Scanner"):
        return Query(item.projected_schema, lambda _: item.to_batches(), is_repeatable=False)
    is_reader = isinstance(item, pa.RecordBatchReader)
    reader = item if is_reader else pa.RecordBatchReader.from_stream(item)
    return Query(reader.schema, lambda _: _only_once(reader), is_repeatable=False)


def _only_once(reader: Any) -> Any:
    """After a call that ended or failed midway, it would give none of its rows, or only some."""
    if reader in _begun_readers:
        raise ValueError(
            "An earlier call has read from this Arrow reader, which gives its rows only once. "
            "Make a new reader, or keep the rows with read_all() before the first call."
        )
    _begun_readers.add(reader)
    return reader


def _polars_frames(query: Any, positions: Sequence[int]) -> Iterator[Any]:
    query = query.select(sys.modules["polars"].nth(list(positions)))
    # Older versions can only collect the whole.
    can_stream = hasattr(type(query), "collect_batches")
    yield from query.collect_batches(chunk_size=_BATCH_ROWS) if can_stream else [query.collect()]


def _duckdb_batches(relation: Any, positions: Sequence[int]) -> Any:
    chosen = relation.project(", ".join(f"#{position + 1}" for position in positions))
    return pa.RecordBatchReader.from_stream(chosen.arrow(_BATCH_ROWS))


def _dataset_batches(dataset: Any, positions: Sequence[int]) -> Any:
    names = [dataset.schema.names[position] for position in positions]
    columns = {name: sys.modules["pyarrow.dataset"].field(name) for name in names}
    return dataset.to_batches(columns=columns, batch_readahead=2, fragment_readahead=1)


def size_of(batch: Any) -> int:
    """A value counts as at least a float, which a fit makes of it."""
    try:
        own = batch.estimated_size() if is_polars(batch, "DataFrame") else batch.nbytes
    except pa.ArrowTypeError:  # older versions cannot measure a slice of string views
        own = batch.get_total_buffer_size()
    return max(int(own), 8 * batch.shape[0] * batch.shape[1])


def _plain_type(type_: pa.DataType) -> pa.DataType | None:
    if pa.types.is_string_view(type_):
        return pa.large_string()
    return pa.large_binary() if pa.types.is_binary_view(type_) else None


class Spool:
    """Batches on disk, in pieces. Arrow's own format keeps every type as it came."""

    def __init__(self) -> None:
        self._folder = dask.config.get("temporary-directory", None) or tempfile.gettempdir()
        with self._explained():
            self._file = tempfile.TemporaryFile(prefix="parerm-", dir=self._folder)  # noqa: SIM115
        self.close = weakref.finalize(self, self._file.close)
        self._lock = threading.Lock()
        self._waiting: list[pa.RecordBatch] = []
        self._n_waiting = 0.0
        self.extents: list[tuple[int, int, int]] = []  # each piece's offset, bytes and rows
        self.n_bytes = 0.0  # as ``size_of`` counts them

    def add(self, batch: pa.RecordBatch) -> None:
        # A slice of views would be written with all the text of its table.
        columns = [c.cast(plain) if (plain := _plain_type(c.type)) else c for c in batch.columns]
        batch = pa.record_batch(columns, names=batch.schema.names)
        row_bytes = size_of(batch) / max(len(batch), 1)
        while len(batch):
            n_rows = min(int((PIECE_BYTES - self._n_waiting) / row_bytes) + 1, len(batch))
            self._waiting.append(batch[:n_rows])
            self._n_waiting += n_rows * row_bytes
            batch = batch[n_rows:]
            if self._n_waiting >= PIECE_BYTES:
                self.flush()

    def flush(self) -> None:
        if not self._waiting:
            return
        with self._explained():
            start = self._file.tell()
            with pa.ipc.new_stream(self._file, self._waiting[0].schema) as writer:
                for batch in self._waiting:
                    writer.write_batch(batch)
            self._file.flush()
        self.extents.append((start, self._file.tell() - start, sum(map(len, self._waiting))))
        self.n_bytes += self._n_waiting
        self._waiting, self._n_waiting = [], 0.0

    def read(self, position: int) -> pa.Buffer:
        start, size, _ = self.extents[position]
        buffer = pa.allocate_buffer(size)
        with self._lock:
            self._file.seek(start)
            self._file.readinto(memoryview(buffer))
        return buffer

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OSError(
                f"Cannot keep the rows of X in {printable(self._folder)} "
                f"({error.strerror or error}). Name a folder with room for them in TMPDIR, or "
                "save them as Parquet and pass parerm.read(path)."
            ) from error


class SpooledPiece:
    """Small where the spool is. Sent to another process, it takes its bytes along."""

    def __init__(self, rows: Spool | pa.Buffer, position: int, first_row: int) -> None:
        self._rows, self._position, self.first_row = rows, position, first_row

    def _buffer(self) -> pa.Buffer:
        return self._rows.read(self._position) if isinstance(self._rows, Spool) else self._rows

    def table(self) -> pa.Table:
        return pa.ipc.open_stream(self._buffer()).read_all()

    def __reduce__(self) -> tuple[Any, ...]:
        return SpooledPiece, (self._buffer(), self._position, self.first_row)

    def __sizeof__(self) -> int:
        """By which a worker knows when to move it to its own disk."""
        return 0 if isinstance(self._rows, Spool) else int(self._rows.size)
