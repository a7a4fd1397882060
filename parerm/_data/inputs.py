"""Each kind of X behind one interface: its columns, and its rows in pieces."""

from __future__ import annotations

import os
import sys
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import lru_cache
from itertools import accumulate, chain
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from dask.sizeof import sizeof
from scipy import sparse

from parerm._columns import Kind, Locate, Ranked, empty_frame, is_numeral, kind_of
from parerm._data import arrow, queries
from parerm._data.row_order import Reordering, Steps, reorderings
from parerm._engine.runners import compute_collection
from parerm._engine.tasks import Deferred, Each, Task
from parerm._files import FileTable, Piece
from parerm._files.delimited import refuse_unmatched
from parerm._files.libsvm import LABEL, Numbering, SparsePiece
from parerm._files.parquet import ParquetFile
from parerm._files.table import SparseTable
from parerm._text import listed, quoted

# A query that gives more is fitted from a temporary file.
_MOST_COLLECTED_BYTES = 128 << 20


@dataclass(frozen=True)
class Stream:
    """Rows in order: one piece in memory, or lazy pieces whose lengths may be unknown."""

    pieces: Sequence[Any]
    lengths: list[int] | None
    is_lazy: bool
    has_index: bool = False  # whether the pieces are pandas objects
    load: Task | None = None  # if the pieces are in this process: from one of them to its rows

    @classmethod
    def in_memory(cls, rows: Any) -> Stream:
        has_index = isinstance(rows, pd.DataFrame | pd.Series)
        return cls([rows], [rows.shape[0]], is_lazy=False, has_index=has_index)


@dataclass(frozen=True)
class Located:
    """A piece of a file, which can say where in the file a row came from."""

    rows: Any
    locate: Locate

    def __sizeof__(self) -> int:
        return int(sizeof(self.rows))


class Input(ABC):
    columns: tuple[str, ...]
    is_table = True
    is_lazy = False
    is_query = False  # whether only running it shows if it is lazy. Its results never are.
    has_names = True
    notices_changes = False  # whether a read fails by itself once the data has changed
    is_quick_to_read = False  # whether a read takes less time than a fit's sums
    where: str | None = None  # the condition that its rows were chosen by
    own_target: str | None = None  # the column that the format sets aside for it
    numbering: Numbering | None = None
    na_values: tuple[str, ...] = ()
    read_options: Mapping[str, Any] = {}

    def kind(self, name: str) -> Kind:
        return "number"

    def level_order(self, name: str) -> Sequence[Any] | None:
        """The order of a column's levels, if it is categorical: ``Ranked``, if it is ordered."""
        return None

    def unsuitable(self, names: Sequence[str]) -> dict[str, str]:
        """Columns that should not become features unless asked for, with the reason."""
        return {}

    def estimate_bytes(self, names: Sequence[str]) -> float | None:
        """The size of these columns in memory, if that can be told without reading them."""
        return None

    def bytes_to_read(self, names: Sequence[str]) -> float | None:
        """From storage, for one read of these columns, if they are in files."""
        return None

    @property
    def candidates(self) -> Sequence[str]:
        """The columns from which features are picked by default."""
        return self.columns

    def merged_spellings(self, names: Sequence[str]) -> dict[str, list[str]]:
        """By column, labels that were written differently but are read as one: 1.1 and 1.10."""
        return {}

    def reorderings(self) -> Steps:
        """The steps that move rows on their way here, if they are computed lazily."""
        return frozenset()

    def refuse_unmatched(self, texts: Sequence[str]) -> None:
        """Of texts that the user gave, any that a wrong guess of the encoding would hide."""
        return

    def with_ids(self, levels: Collection[str], clusters: Collection[str]) -> Input:
        """Where these columns only tell labels apart. Many clusters need not even be coded."""
        return self

    def with_every_row(self) -> Input:
        """With the rows that a fit takes for blank lines, so that results line up with X."""
        return self

    def fetch(self, names: Sequence[str]) -> None:
        """Say which columns are in use, before asking whether they are lazy."""
        return

    @abstractmethod
    def stream(self, names: Sequence[str], *, is_paired: bool) -> Stream:
        """The rows of these columns. ``is_paired`` says that other lazy inputs share them."""


@lru_cache(maxsize=1)
def numbered(count: int) -> tuple[str, ...]:
    """An array's columns. To name them anew would be most of the time of a wide prediction."""
    return tuple([f"x{j}" for j in range(count)])


class _Array(Input):
    is_table = has_names = False

    def __init__(self, array: Any) -> None:
        if array.ndim != 2:
            raise ValueError(
                f"X must have rows and columns, but it has the shape {array.shape}. Reshape your "
                "data: X.reshape(-1, 1) for one column, or X.reshape(1, -1) for one row."
            )
        if np.isnan(array.shape[1]):
            raise ValueError("X's number of columns is unknown. Call X.compute_chunk_sizes().")
        if not array.shape[1]:
            raise ValueError(
                f"X has 0 feature(s) (shape={array.shape}) while a minimum of 1 is required."
            )
        if array.dtype.kind == "c":
            raise ValueError("Complex data not supported: X must hold real numbers.")
        if array.dtype.kind in "mMV":
            raise TypeError(f"X must hold numbers, not {array.dtype}. Convert it first.")
        self._array, self.is_lazy = array, is_dask(array, "array", "Array")
        self.columns = numbered(array.shape[1])

    def estimate_bytes(self, names: Sequence[str]) -> float | None:
        return None if np.isnan(self._array.shape[0]) else float(self._array.nbytes)

    def reorderings(self) -> Steps:
        return reorderings(self._array)

    def stream(self, names: Sequence[str], *, is_paired: bool) -> Stream:
        return array_stream(self._array, is_paired=is_paired)


class _Frame(Input):
    def __init__(self, frame: Any) -> None:
        self._frame, self.is_lazy = frame, not isinstance(frame, pd.DataFrame)
        self.columns = tuple(str(label) for label in frame.columns)
        self._labels = dict(zip(self.columns, frame.columns, strict=True))
        self.has_names = all(isinstance(label, str) for label in frame.columns)
        _refuse_repeated(self.columns)
        self._dtypes = dict(zip(self.columns, frame.dtypes, strict=True))
        self._orders: dict[str, Sequence[Any] | None] = {}

    def kind(self, name: str) -> Kind:
        if self.is_lazy:
            return kind_of(pd.Series([], dtype=self._dtypes[name]), has_rows=False)
        return kind_of(self._frame[self._labels[name]])

    def level_order(self, name: str) -> Sequence[Any] | None:
        is_ordered = getattr(getattr(self._dtypes[name], "pyarrow_dtype", None), "ordered", False)
        if is_ordered and not self.is_lazy:
            return arrow.declared_order(pa.array(self._frame[self._labels[name]]))
        if not isinstance(self._dtypes[name], pd.CategoricalDtype):
            return None
        if self.is_lazy and not self._frame[self._labels[name]].cat.known:
            if name not in self._orders:
                self._orders[name] = _order_in_partitions(self._frame[self._labels[name]])
            return self._orders[name]
        return (
            Ranked(self._dtypes[name].categories)
            if self._dtypes[name].ordered
            else list(self._dtypes[name].categories)
        )

    def reorderings(self) -> Steps:
        return reorderings(self._frame)

    def stream(self, names: Sequence[str], *, is_paired: bool) -> Stream:
        if not self.is_lazy:
            return Stream.in_memory(self._frame)
        return frame_stream(self._frame[[self._labels[n] for n in names]], is_paired=is_paired)


def order_of_vector(vector: Any) -> Sequence[Any] | None:
    """As ``Input.level_order``, for values that are given beside X."""
    return _Frame(vector.to_frame("y")).level_order("y") if hasattr(vector, "to_frame") else None


def _order_in_partitions(column: Any) -> Sequence[Any] | None:
    """The categories that Dask does not know, if the first and last partitions agree on them."""
    ends = column.partitions[sorted({0, column.npartitions - 1})]
    found = compute_collection(ends.map_partitions(_categories, meta=(None, object)))
    first, last = found.iloc[0], found.iloc[-1]
    if first == last and column.dtype.ordered:
        return Ranked(first)
    # Sorted ones may be only those that these partitions happen to hold.
    return list(first) if first == last and not pd.Index(first).is_monotonic_increasing else None


def _categories(column: Any) -> Any:
    is_coded = isinstance(column.dtype, pd.CategoricalDtype)
    return pd.Series([tuple(column.cat.categories) if is_coded else ()], dtype=object)


class _Arrow(Input):
    """An Arrow or Polars table. Only the columns in use are converted."""

    def __init__(self, table: Any) -> None:
        if arrow.is_polars(table, "DataFrame"):
            self._table, self._schema = table, table.clear().to_arrow().schema
        else:
            self._table = arrow.as_table(table)
            self._schema = self._table.schema
        self.columns = tuple(self._schema.names)
        _refuse_repeated(self.columns)

    def kind(self, name: str) -> Kind:
        return arrow.arrow_kind(self._schema.field(name).type)

    def level_order(self, name: str) -> Sequence[Any] | None:
        if not isinstance(self._table, pa.Table):
            dtype = self._table.collect_schema()[name]
            return Ranked(dtype.categories.to_list()) if arrow.is_polars(dtype, "Enum") else None
        return arrow.declared_order(self._table[name]) if self._declares_order(name) else None

    def _declares_order(self, name: str) -> bool:
        type_ = self._schema.field(name).type
        from_pandas = b"pandas" in (self._schema.metadata or {})
        return bool(pa.types.is_dictionary(type_) and (type_.ordered or from_pandas))

    def unsuitable(self, names: Sequence[str]) -> dict[str, str]:
        index = (self._schema.pandas_metadata or {}).get("index_columns", [])
        return {name: "it was the index of a pandas frame" for name in names if name in index}

    def stream(self, names: Sequence[str], *, is_paired: bool) -> Stream:
        positions = {name: position for position, name in enumerate(self.columns)}
        # By position, since Polars takes a name like ^a$ for a pattern. One column keeps the rows.
        chosen = [positions[name] for name in names] or list(positions.values())[:1]
        if not isinstance(self._table, pa.Table):
            chosen = sys.modules["polars"].nth(chosen)
        return Stream.in_memory(arrow.as_frame(self._table.select(chosen)))


class _Query(_Arrow):
    """A query, a dataset or a stream. It is run once, and its rows are collected or spooled."""

    is_query = notices_changes = True

    def __init__(self, item: Any) -> None:
        self._query, self._reorderings = queries.open_query(item), reorderings(item)
        self._schema, self.columns = self._query.schema, tuple(self._query.schema.names)
        self._table = item.clear().collect() if arrow.is_polars(item, "LazyFrame") else None
        self._fetched: list[str] = []
        self._rows: _Arrow | queries.Spool | None = None
        self._orders: dict[str, dict[Any, None]] = {}
        _refuse_repeated(self.columns)

    @property
    def is_lazy(self) -> bool:  # type: ignore[override]
        self.fetch(self._fetched or self.columns)
        return isinstance(self._rows, queries.Spool)

    def fetch(self, names: Sequence[str]) -> None:
        wanted = {*names, *self._fetched} if self._query.is_repeatable else set(self.columns)
        if self._rows is not None and len(wanted) == len(self._fetched):
            return
        # One column keeps the rows.
        positions = [k for k, name in enumerate(self.columns) if name in wanted] or [0]
        self._rows, self._fetched = None, [self.columns[k] for k in positions]
        batches, first, n_bytes = iter(self._query.run(positions)), [], 0
        for batch in batches:
            first.append(batch)
            if (n_bytes := n_bytes + queries.size_of(batch)) > _MOST_COLLECTED_BYTES:
                # In a way that lets go of each batch once it is written.
                self._rows = self._spooled(
                    chain((first.pop(0) for _ in range(len(first))), batches)
                )
                return
        if self._table is not None:
            polars = sys.modules["polars"]
            empty = self._table.select(polars.nth(positions))
            self._rows = _Arrow(polars.concat(first or [empty], rechunk=False))
        else:
            fields = [self._schema.field(k) for k in positions]
            schema = first[0].schema if first else pa.schema(fields)
            table = pa.Table.from_batches(first, schema).rename_columns(self._fetched)
            self._rows = _Arrow(table.replace_schema_metadata(self._schema.metadata))

    def _spooled(self, batches: Iterable[Any]) -> queries.Spool:
        spool = queries.Spool()
        self._orders = {name: {} for name in self._fetched if self._declares_order(name)}
        try:
            for given in batches:
                for batch in given.to_arrow().to_batches() if self._is_polars(given) else [given]:
                    batch = batch.rename_columns(self._fetched)
                    for name, order in self._orders.items():
                        order.update(dict.fromkeys(batch[name].dictionary.to_pylist()))
                    spool.add(batch)
            spool.flush()
        except BaseException:
            spool.close()  # which the traceback would put off
            raise
        return spool

    def _is_polars(self, batch: Any) -> bool:
        for name, dtype in batch.schema.items() if self._table is not None else ():
            if dtype.is_object():
                raise ValueError(
                    f"Column {quoted(name)} holds Python objects, which a large query cannot keep "
                    "on disk. Turn them into numbers or text, or collect the query."
                )
        return self._table is not None

    def level_order(self, name: str) -> Sequence[Any] | None:
        if self._table is not None:
            return super().level_order(name)
        if not self._declares_order(name):
            return None
        self.fetch([name])
        rows = self._rows
        if isinstance(rows, _Arrow):
            return rows.level_order(name)
        is_ordered = self._schema.field(name).type.ordered
        return Ranked(self._orders[name]) if is_ordered else list(self._orders[name])

    def reorderings(self) -> Steps:
        return self._reorderings

    def estimate_bytes(self, names: Sequence[str]) -> float | None:
        if not isinstance(self._rows, queries.Spool):
            return None
        return self._rows.n_bytes * len(names) / len(self._fetched)

    def stream(self, names: Sequence[str], *, is_paired: bool) -> Stream:
        self.fetch(names)
        if isinstance(spool := self._rows, _Arrow):
            return spool.stream(names, is_paired=is_paired)
        assert spool is not None
        lengths = [n_rows for _, _, n_rows in spool.extents]
        starts = enumerate(accumulate(lengths[:-1], initial=0))
        pieces = [queries.SpooledPiece(spool, position, start) for position, start in starts]
        return Stream(pieces, lengths, is_lazy=True, load=Task(_read_spooled, tuple(names)))


def _read_spooled(piece: queries.SpooledPiece, names: Sequence[str]) -> Located:
    rows = arrow.as_frame(piece.table().select([*names] if names else [0]))
    return Located(rows, Task(_locate_in_query, piece.first_row))


def _locate_in_query(row: int, first_row: int) -> str:
    return f"Row {first_row + row:,}"


def _refuse_repeated(columns: Sequence[str]) -> None:
    repeated = [name for name, count in Counter(columns).items() if count > 1]
    if repeated:
        raise ValueError(f"X has several columns named {listed(repeated)}. Rename them.")


class FileInput(Input):
    is_lazy = notices_changes = True

    def __init__(self, table: FileTable) -> None:
        self.files = table
        self.na_values = table._options.na_values if table._options else ()
        self.read_options = table._read_options
        self.where = table._where.text if table._where else None
        self.is_quick_to_read = bool(table._files) and all(
            isinstance(file, ParquetFile) and file.source.is_local and not file.source.compression
            for file in table._files
            if file.source.keeps != "none"
        )
        if isinstance(table, SparseTable):
            self.has_names, self.numbering = False, Numbering(table._width, table.zero_based)
            self.own_target = LABEL if LABEL in (table._chosen or [LABEL]) else None

    @property
    def columns(self) -> tuple[str, ...]:  # type: ignore[override]
        """Only on demand, since LIBSVM files may have millions."""
        return self.files.columns

    def kind(self, name: str) -> Kind:
        return self.files.kinds[name]

    def level_order(self, name: str) -> Sequence[Any] | None:
        return self.files.levels.get(name)

    def unsuitable(self, names: Sequence[str]) -> dict[str, str]:
        return {} if self.files._chosen is not None else self.files._unsuitable(names)

    @property
    def candidates(self) -> Sequence[str]:
        return self.files._candidates

    def reorderings(self) -> Steps:
        # Other readers take such a table's files in another order.
        format = self.files._table_format if len(self.files._paths) > 1 else None
        return frozenset([Reordering(format, None, True)] if format else [])

    def refuse_unmatched(self, texts: Sequence[str]) -> None:
        refuse_unmatched(self.files._files, texts, search=False)

    def with_ids(self, levels: Collection[str], clusters: Collection[str]) -> Input:
        has_any = (levels or clusters) and self.files._files
        return FileInput(self.files._with_ids(levels, clusters)) if has_any else self

    def with_every_row(self) -> Input:
        return FileInput(self.files._with_bare_rows())

    def first_cells(self, names: Sequence[str]) -> dict[str, Sequence[str]]:
        """For the columns of numbers in delimited text, how the first rows spell their values."""
        numbers = [name for name in names if self.files.kinds.get(name) == "number"]
        if not numbers or self.files._options is None:  # no file is delimited text
            return {}
        pieces = replace(self.files, _where=None)._with_text(numbers)._pieces(numbers)
        columns = next(iter(pieces[0].divided())).load().items() if pieces else ()
        return {str(name): column.dropna().unique().tolist() for name, column in columns}

    def merged_spellings(self, names: Sequence[str]) -> dict[str, list[str]]:
        """Only the first rows are examined."""
        found = {}
        for name, cells in self.first_cells(names).items():
            by_number = defaultdict(set)
            for text in filter(is_numeral, cells):
                by_number[Decimal(text)].add(text.removesuffix(".0"))
            if merged := sorted(t for same in by_number.values() if len(same) > 1 for t in same):
                found[name] = merged
        return found

    def estimate_bytes(self, names: Sequence[str]) -> float | None:
        return self.files.n_bytes * len(names) / len(self.columns)

    def bytes_to_read(self, names: Sequence[str]) -> float | None:
        needed = {*names, *(self.files._where.columns if self.files._where else ())}
        return sum(
            file.bytes_to_read(names if file.source.keeps == "all" else needed)
            for file in self.files._files
            if file.source.keeps != "none"
        )

    def stream(self, names: Sequence[str], *, is_paired: bool) -> Stream:
        pieces = Each(self.files._pieces(names), (Task(read_piece),))
        kinds = {} if pieces else {name: self.kind(name) for name in names}
        return Stream(pieces or [Deferred(Task(empty_frame, kinds))], None, is_lazy=True)


def read_piece(piece: Piece) -> Located:
    rows = piece.load_sparse() if isinstance(piece, SparsePiece) else piece.load()
    return Located(rows, Task(_locate_in_file, piece, rows.index))


def _locate_in_file(row: int, piece: Piece, positions: Any) -> str:
    return piece.locate(int(positions[row]))


def reusable(X: Any) -> Any:
    """What can be opened several times: a stream gives its rows once, and a query costs time."""
    return _Query(X) if queries.is_query(X) else X


def open_input(X: Any) -> Input:
    if isinstance(X := reusable(X), Input):
        return X
    if isinstance(X, FileTable):
        return FileInput(X)
    if is_frame(X):
        return _Frame(X)
    if arrow.is_arrow_table(X):
        return _Arrow(X)
    if sparse.issparse(X):
        return _Array(X)
    if is_dask(X, "array", "Array"):
        return _Array(X)
    is_array = isinstance(X, Sequence) or hasattr(X, "__array__")
    if not is_array or isinstance(X, str | bytes) or is_dask(X, "dataframe", "Series"):
        raise TypeError(
            f"X must be an array or a data frame, not {type(X).__name__}. {_remedy(X)}".strip()
        )
    if isinstance(X, list | tuple) and X and (isinstance(X[0], dict) or hasattr(X[0], "columns")):
        remedy = "pandas.DataFrame(X)" if isinstance(X[0], dict) else "them joined into one table"
        raise TypeError(f"X is a list of {type(X[0]).__name__} objects. Pass {remedy}.")
    return _Array(as_array(X))


def _remedy(X: Any) -> str:
    """For an object that gives rows, but is no table."""
    kind = type(X)
    if isinstance(X, str | os.PathLike) or hasattr(kind, "read"):
        return "For files, pass parerm.read(path)."
    if any(hasattr(kind, method) for method in ("fetchall", "cursor", "connect")):
        return (
            "For a database's cursor or connection, pass pandas.read_sql(query, connection), or "
            "for many rows a DuckDB relation or an Arrow reader."
        )
    for method in ("to_frame", "to_pandas", "toPandas"):
        if hasattr(kind, method):
            return f"Pass X.{method}()."
    return "Collect its rows first, as with pandas.DataFrame(X)." if isinstance(X, Iterable) else ""


def as_array(values: Any) -> Any:
    if np.ma.is_masked(values):
        return values.astype(np.float64).filled(np.nan)
    array = np.asarray(values)
    if array.dtype.kind == "U" and isinstance(values, list | tuple):
        # NumPy would spell a NaN among words as "nan".
        return np.asarray(values, dtype=object)
    return array


def is_dask(item: Any, module: str, name: str) -> bool:
    # Looked up in sys.modules, since importing Dask's collections costs more than a small fit.
    loaded = sys.modules.get(f"dask.{module}")
    return loaded is not None and isinstance(item, getattr(loaded, name))


def is_frame(item: Any) -> bool:
    return isinstance(item, pd.DataFrame) or is_dask(item, "dataframe", "DataFrame")


def is_dask_vector(item: Any) -> bool:
    return is_dask(item, "array", "Array") or is_dask(item, "dataframe", "Series")


def array_stream(array: Any, *, is_paired: bool) -> Stream:
    if not is_dask(array, "array", "Array"):
        return Stream.in_memory(array)
    if array.ndim == 2 and array.numblocks[1] > 1:
        array = array.rechunk({1: -1})
    known = not np.isnan(array.shape[0])
    pieces = list(array.to_delayed(optimize_graph=not is_paired).ravel())
    return Stream(pieces, list(array.chunks[0]) if known else None, is_lazy=True)


def frame_stream(frame: Any, *, is_paired: bool) -> Stream:
    # Optimised apart, two selections from one frame may be partitioned and ordered differently.
    pieces = list(frame.to_delayed(optimize_graph=not is_paired))
    return Stream(pieces, None, is_lazy=True, has_index=True)
