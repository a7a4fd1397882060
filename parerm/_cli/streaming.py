"""Predictions for files of any size, with only a few pieces in memory."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

import pyarrow as pa

from parerm._columns import level_name
from parerm._data.chunks import Chunk
from parerm._data.inputs import FileInput, read_piece
from parerm._engine.meter import Meter
from parerm._engine.runners import choose_runner
from parerm._engine.schedulers import current_client
from parerm._engine.tasks import Task
from parerm._engine.threads import single_blas_thread
from parerm._files import FileTable, Piece
from parerm._files.passthrough import passthrough_columns
from parerm._postfit.prediction import Predictor, predict_chunk, with_intervals
from parerm._text import listed, quoted, unknown_column
from parerm._typing import Array

T = TypeVar("T")
R = TypeVar("R")

# More would only wait for the one thread that writes.
_MOST_THREADS = 4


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
    names = _output_names(predictor)
    finish: Callable[[Array], Array] = predictor.fitted.loss.mean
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
    if len(classes) == 2:
        return ["probability"]
    return [f"probability[{level_name(label)}]" for label in classes]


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
