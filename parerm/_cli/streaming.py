"""``parerm predict`` on files of any size: a few pieces at a time, written as CSV or Parquet."""

import contextlib
import shutil
import sys
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import PurePath
from typing import IO, Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from parerm._atomic import replacing
from parerm._cli.output import NEEDS_QUOTES, escape_cell
from parerm._columns import Kind, level_name
from parerm._data.chunks import Chunk
from parerm._data.inputs import FileInput, read_piece
from parerm._engine.meter import Meter
from parerm._engine.runners import choose_runner, current_client
from parerm._engine.tasks import Task
from parerm._engine.threads import single_blas_thread
from parerm._files import FileTable, Piece
from parerm._files.listing import SUFFIX_FORMATS
from parerm._postfit.prediction import Predictor, predict_chunk, with_intervals
from parerm._text import listed, printable, quoted, unknown_column
from parerm._typing import Array
from parerm.losses._family import family_of

T = TypeVar("T")
R = TypeVar("R")

# One thread writes the output, so more threads than this would only wait for it.
_MOST_THREADS = 4

# Spellings that a number would lose: a leading zero or plus, or more digits than a float has.
_NO_PLAIN_NUMBER = r"^(\+|-?0[0-9xX]|-?[0-9]{16,}$)"

_LINES_AT_ONCE = 65_536
# A quick first test: whatever `escape_cell` would change matches this.
_MAY_NEED_ESCAPING = r"^ *[-=+@]|[^ -~]"


def predicted_tables(
    predictor: Predictor,
    files: FileTable,
    offset: str | None,
    keep: Sequence[str],
    is_typed: bool,
    level: float | None = None,
) -> Iterator[pa.Table]:
    """The kept columns and the predictions, in row order. There is always a first table.

    Cells of delimited text are kept as they were written, or with ``is_typed`` as numbers where
    that loses nothing. With a ``level``, each prediction has its interval.
    """
    names, loss = _output_names(predictor), predictor.fitted.loss
    finish: Callable[[Array], Array] = np.asarray if family_of(loss).gives_margin else loss.mean
    if level is not None:
        predictor, finish = with_intervals(predictor, level, "--intervals")
        names += ["ci_lower", "ci_upper"]
    source = predictor.open(files, {"offset": offset})
    assert isinstance(source.table, FileInput)
    table = source.table.files
    for name in keep:
        if name not in table.columns:
            raise unknown_column(name, table.columns, "--keep")
        if table.kinds[name] == "other":
            raise ValueError(f"Cannot keep {quoted(name)}: it holds no numbers, text or dates.")
    if clashes := [name for name in keep if name in names]:
        raise ValueError(f"Cannot keep {listed(clashes)}: the predictions go by that name.")
    table._pieces(keep)  # refuses a column that some file lacks
    kinds = {name: table.kinds[name] for name in keep}

    def predict(piece: Piece) -> pa.Table:
        rows = read_piece(piece)
        chunk = Chunk(rows.rows, {}, rows.locate)
        means = predict_chunk(chunk, source.roles, predictor, finish)
        means = means[:, None] if means.ndim == 1 else means[:, -len(names) :]
        columns = [pa.array(column, from_pandas=True) for column in means.T]
        kept = passthrough_columns(piece, rows.rows, kinds, is_typed)
        return pa.table({**kept, **dict(zip(names, columns, strict=True))})

    pieces = table._pieces(source.column_names)
    if not pieces:
        types = {**dict.fromkeys(keep, pa.string()), **dict.fromkeys(names, pa.float64())}
        yield pa.schema(types).empty_table()
    mapped = _in_order if current_client() is None else _on_workers
    with single_blas_thread():
        yield from mapped(predict, (part for piece in pieces for part in piece.divided()))


def _output_names(predictor: Predictor) -> list[str]:
    classes = predictor.fitted.schema.classes
    if classes is None:
        return ["prediction"]
    name = "margin" if family_of(predictor.fitted.loss).gives_margin else "probability"
    return [name] if len(classes) == 2 else [f"{name}[{level_name(label)}]" for label in classes]


def _in_order(function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """As ``Executor.map``, which would run ahead of the consumer without limit."""
    n_threads = min(pa.cpu_count(), _MOST_THREADS)
    running: deque[Future[R]] = deque()
    with ThreadPoolExecutor(n_threads) as pool:
        for item in items:
            running.append(pool.submit(function, item))
            if len(running) > n_threads:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


def _on_workers(function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """The same on the current cluster, two items for each of its threads at a time."""
    items = iter(items)
    with Meter() as meter:
        runner = choose_runner(meter)
        while batch := list(islice(items, 2 * max(sum(current_client().nthreads().values()), 1))):
            yield from runner.compute([runner.defer(Task(function, item)) for item in batch])


def passthrough_columns(
    piece: Piece, rows: Any, kinds: Mapping[str, Kind], is_typed: bool
) -> dict[str, pa.ChunkedArray]:
    """These columns, on the ``rows`` that the piece loaded."""
    if not kinds:
        return {}
    tables = [
        table
        for segment in piece.segments
        for table in segment.read(dict.fromkeys(kinds, "text") if segment.is_text else kinds)
    ]
    columns = {
        name: _joined([_decoded(table[name], kind, is_typed) for table in tables])
        for name, kind in kinds.items()
    }
    if piece.where is None:
        return columns
    return {name: column.take(np.asarray(rows.index)) for name, column in columns.items()}


def _decoded(column: pa.ChunkedArray, kind: Kind, is_typed: bool) -> pa.ChunkedArray:
    if column.null_count == len(column) and is_typed:
        return pa.chunked_array([pa.nulls(len(column))])
    if not pa.types.is_dictionary(column.type):
        return column
    text = column.cast(pa.string())
    return _typed(text, kind) if is_typed else text


def _typed(text: pa.ChunkedArray, kind: Kind) -> pa.ChunkedArray:
    with contextlib.suppress(pa.ArrowInvalid):
        if kind == "boolean":
            return text.cast(pa.bool_())
        if kind == "number":
            with contextlib.suppress(pa.ArrowInvalid):
                whole = text.cast(pa.int64())
                if whole.cast(pa.string()).equals(text):
                    return whole
            if not pc.any(pc.match_substring_regex(text, _NO_PLAIN_NUMBER)).as_py():
                return text.cast(pa.float64())
    return text


def _joined(parts: list[pa.ChunkedArray]) -> pa.ChunkedArray:
    try:
        tables = [pa.table({"": part}) for part in parts]
        return pa.concat_tables(tables, promote_options="permissive")[0]
    except pa.ArrowException:
        return pa.chunked_array([c for part in parts for c in part.cast(pa.string()).chunks])


class CsvSink:
    """Not pyarrow's writer, which makes a lone null a blank line that readers skip."""

    is_typed = False

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._has_header = file, False

    def write(self, table: pa.Table) -> None:
        if not self._has_header:
            self._write_lines([pa.array([name]) for name in table.column_names])
            self._has_header = True
        for batch in table.to_batches(_LINES_AT_ONCE):
            self._write_lines(batch.columns)

    def _write_lines(self, columns: list[pa.Array]) -> None:
        cells = [_cells(column).fill_null('""' * (len(columns) == 1)) for column in columns]
        lines = pc.binary_join_element_wise(*cells, ",")
        if len(lines):
            text = pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), "\n")
            self._file.write(text[0].as_buffer())
            self._file.write(b"\n")

    def close(self) -> None:
        self._file.flush()


def _cells(column: pa.Array) -> pa.Array:
    text = column.cast(pa.string())
    if column.type != pa.string():
        return text
    is_suspect = pc.match_substring_regex(text, _MAY_NEED_ESCAPING).fill_null(False)
    if is_suspect.true_count:
        escaped = pa.array([escape_cell(cell) for cell in text.filter(is_suspect).to_pylist()])
        text = pc.replace_with_mask(text, is_suspect, escaped)
    needs_quotes = pc.match_substring_regex(text, NEEDS_QUOTES)
    quoted = pc.binary_join_element_wise('"', pc.replace_substring(text, '"', '""'), '"', "")
    return pc.if_else(needs_quotes, quoted, text)


class ParquetSink:
    is_typed = True

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._writer: Any = None

    def write(self, table: pa.Table) -> None:
        if self._writer is None:
            self._writer = pq.ParquetWriter(self._file, table.schema)
        schema = pa.schema(
            field.with_type(_common_type(field.type, type_))
            for field, type_ in zip(self._writer.schema, table.schema.types, strict=True)
        )
        if schema != self._writer.schema:
            self._widen(schema)
        if table.num_rows:
            self._writer.write_table(table.cast(schema))

    def _widen(self, schema: pa.Schema) -> None:
        """Write the earlier rows again: a kept column's first fraction or word came late."""
        self._writer.close()
        with tempfile.TemporaryFile() as earlier:
            self._file.seek(0)
            shutil.copyfileobj(self._file, earlier)
            self._file.seek(0)
            self._file.truncate()
            self._writer = pq.ParquetWriter(self._file, schema)
            reader = pq.ParquetFile(earlier)
            for group in range(reader.num_row_groups):
                self._writer.write_table(reader.read_row_group(group).cast(schema))

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()


def _common_type(first: pa.DataType, second: pa.DataType) -> pa.DataType:
    schemas = [pa.schema([("", type_)]) for type_ in (first, second)]
    try:
        return pa.unify_schemas(schemas, promote_options="permissive").types[0]
    except pa.ArrowException:
        return pa.string()


@contextmanager
def open_sink(path: str | None) -> Iterator[CsvSink | ParquetSink]:
    if path in (None, "-"):
        with closing(CsvSink(sys.stdout.buffer)) as stream:
            yield stream
        return
    assert path is not None
    suffix = PurePath(path).suffix.lower()
    if suffix not in ("", ".csv") and SUFFIX_FORMATS.get(suffix) != "parquet":
        raise ValueError(f"--output {printable(path)}: the name must end in .csv or .parquet.")
    with replacing(path) as file:
        sink = CsvSink(file) if suffix in ("", ".csv") else ParquetSink(file)
        with closing(sink):
            yield sink
