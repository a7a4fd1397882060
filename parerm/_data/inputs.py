"""Each kind of X behind one interface: its columns, and its rows in pieces."""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from dask.sizeof import sizeof
from scipy import sparse

from parerm._data.columns import Kind, Locate, kind_of
from parerm._data.files import FileTable, Piece
from parerm._data.tasks import Deferred, Task
from parerm._text import listed


@dataclass(frozen=True)
class Stream:
    """Rows in order: one piece in memory, or lazy pieces whose lengths may be unknown."""

    pieces: list[Any]
    lengths: list[int] | None
    is_lazy: bool

    @classmethod
    def in_memory(cls, rows: Any) -> Stream:
        return cls([rows], [rows.shape[0]], is_lazy=False)


@dataclass(frozen=True)
class Located:
    """A piece of a file, which can say where in the file a row came from."""

    rows: Any
    locate: Locate
    label: Any = field(default=None)  # the target, where the format keeps it beside the rows

    def __sizeof__(self) -> int:
        return int(sizeof(self.rows))


class Input(ABC):
    columns: tuple[str, ...]
    is_table = True
    is_lazy = False
    has_names = True
    notices_changes = False  # whether a read fails by itself once the data has changed

    def kind(self, name: str) -> Kind:
        return "number"

    def level_order(self, name: str) -> Sequence[Any] | None:
        """The order of a column's levels, if it is declared as categorical."""
        return None

    def unsuitable(self, names: Sequence[str]) -> dict[str, str]:
        """Columns that should not become features unless asked for, with the reason."""
        return {}

    def estimate_bytes(self, names: Sequence[str]) -> float | None:
        """The size of these columns in memory, if that can be told without reading them."""
        return None

    @abstractmethod
    def stream(self, names: Sequence[str], *, is_paired: bool) -> Stream:
        """The rows of these columns. ``is_paired`` says that other lazy inputs share them."""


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
        self.columns = tuple([f"x{j}" for j in range(array.shape[1])])

    def estimate_bytes(self, names: Sequence[str]) -> float | None:
        return None if np.isnan(self._array.shape[0]) else float(self._array.nbytes)

    def stream(self, names: Sequence[str], *, is_paired: bool) -> Stream:
        return array_stream(self._array, is_paired=is_paired)


class _Frame(Input):
    def __init__(self, frame: Any) -> None:
        self._frame, self.is_lazy = frame, not isinstance(frame, pd.DataFrame)
        self.columns = tuple(str(label) for label in frame.columns)
        self._labels = dict(zip(self.columns, frame.columns, strict=True))
        self.has_names = all(isinstance(label, str) for label in frame.columns)
        repeated = [name for name, count in Counter(self.columns).items() if count > 1]
        if repeated:
            raise ValueError(f"X has several columns named {listed(repeated)}. Rename them.")
        self._dtypes = dict(zip(self.columns, frame.dtypes, strict=True))

    def kind(self, name: str) -> Kind:
        if self.is_lazy:
            return kind_of(pd.Series([], dtype=self._dtypes[name]), has_rows=False)
        return kind_of(self._frame[self._labels[name]])

    def level_order(self, name: str) -> Sequence[Any] | None:
        if not isinstance(self._dtypes[name], pd.CategoricalDtype):
            return None
        if self.is_lazy and not self._frame[self._labels[name]].cat.known:
            return None
        return list(self._dtypes[name].categories)

    def stream(self, names: Sequence[str], *, is_paired: bool) -> Stream:
        if not self.is_lazy:
            return Stream.in_memory(self._frame)
        return frame_stream(self._frame[[self._labels[n] for n in names]], is_paired=is_paired)


class _Files(Input):
    is_lazy = notices_changes = True

    def __init__(self, table: FileTable) -> None:
        self._table, self.columns = table, table.columns

    def kind(self, name: str) -> Kind:
        return self._table.kinds[name]

    def level_order(self, name: str) -> Sequence[Any] | None:
        return self._table.levels.get(name)

    def unsuitable(self, names: Sequence[str]) -> dict[str, str]:
        return self._table.unsuitable(names)

    def estimate_bytes(self, names: Sequence[str]) -> float | None:
        return self._table.n_bytes * len(names) / len(self.columns)

    def stream(self, names: Sequence[str], *, is_paired: bool) -> Stream:
        pieces = [Deferred(Task(_read_piece, piece)) for piece in self._table.pieces(names)]
        return Stream(pieces, None, is_lazy=True)


def _read_piece(piece: Piece) -> Located:
    frame = piece.load()
    return Located(frame, Task(_locate_in_file, piece, frame.index))


def _locate_in_file(row: int, piece: Piece, positions: Any) -> str:
    return piece.locate(int(positions[row]))


def open_input(X: Any) -> Input:
    if isinstance(X, FileTable):
        return _Files(X)
    if isinstance(X, pd.DataFrame) or is_dask(X, "dataframe", "DataFrame"):
        return _Frame(X)
    if sparse.issparse(X):
        return _Array(X)
    if isinstance(X, str | dict) or X is None or is_dask(X, "dataframe", "Series"):
        raise TypeError(f"X must be an array or a data frame, not {type(X).__name__}.")
    return _Array(X if is_dask(X, "array", "Array") else as_array(X))


def as_array(values: Any) -> Any:
    if np.ma.is_masked(values):
        return values.astype(np.float64).filled(np.nan)
    array = np.asarray(values)
    if array.dtype.kind == "U" and isinstance(values, list | tuple):
        # NumPy would spell a NaN among words as "nan".
        return np.asarray(values, dtype=object)
    return array


def is_dask(item: Any, module: str, name: str) -> bool:
    # Asked of sys.modules, since importing these costs more than a small fit.
    loaded = sys.modules.get(f"dask.{module}")
    return loaded is not None and isinstance(item, getattr(loaded, name))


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
    return Stream(list(frame.to_delayed(optimize_graph=not is_paired)), None, is_lazy=True)
