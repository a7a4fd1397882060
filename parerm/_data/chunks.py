"""Pair the rows of X with those of the other arguments, by position."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import pandas as pd

from parerm._columns import Locate
from parerm._data.inputs import Input, Located, Stream
from parerm._data.source import Source
from parerm._engine.tasks import Each, Runner, Task, on_each
from parerm._warnings import warn

_MODULUS = 2**64


@dataclass(frozen=True)
class _IndexChecksum:
    """A checksum of a pandas index that adds over pieces, to find rows that are out of order.

    ``in_any_order`` sums the labels' hashes, and ``in_order`` weights each by its position.
    """

    n_rows: int = 0
    in_any_order: int = 0
    in_order: int = 0

    @classmethod
    def of(cls, rows: Any) -> _IndexChecksum:
        hashes = pd.util.hash_pandas_object(rows.index).to_numpy()
        positions = np.arange(len(hashes), dtype=np.uint64)
        return cls(len(hashes), int(hashes.sum()), int(hashes @ positions))

    def __add__(self, later: _IndexChecksum) -> _IndexChecksum:
        return _IndexChecksum(
            self.n_rows + later.n_rows,
            (self.in_any_order + later.in_any_order) % _MODULUS,
            (self.in_order + later.in_order + self.n_rows * later.in_any_order) % _MODULUS,
        )

    def is_permutation_of(self, other: _IndexChecksum) -> bool:
        """Whether the labels are the same, in another order."""
        return self.in_any_order == other.in_any_order and self.in_order != other.in_order


@dataclass(frozen=True)
class Chunk:
    """Consecutive rows of every argument, as the user gave them."""

    features: Any
    vectors: Mapping[str, Any]
    locate: Locate


class Paired(Input):
    """Rows that lie beside their vectors already. ``chunks`` has a reference for each piece."""

    chunks: Sequence[Any]


class UnevenPiecesError(ValueError):
    """A piece of X and the piece of a vector beside it differ in length, or in their labels."""


Hold = Callable[[Sequence[Any]], list[Any]]


def pair(
    source: Source, runner: Runner, hold: Hold = list, *, trust: bool = False
) -> tuple[Sequence[Any], list[int] | None]:
    """References to a chunk for each piece of X, and their lengths if those are known.

    Pieces of unknown length are read to measure them, after ``hold`` has had the chance to cache
    them. ``trust`` skips that read if every argument has as many pieces as X. A piece that does
    not match then raises ``UnevenPiecesError``.
    """
    if isinstance(source.table, Paired):
        return list(source.table.chunks), None
    features, vectors = source.streams()
    if isinstance(features.pieces, Each) and not vectors:
        return on_each(Task(_join, (), None, False), features.pieces, runner), None
    if (load := features.load) is not None:
        placed = runner.place(features.pieces)
        features = replace(features, pieces=[runner.defer(load, piece) for piece in placed])
    streams = [features, *vectors.values()]
    is_unknown = any(stream.lengths is None for stream in streams)
    is_alike = all(s.is_lazy and len(s.pieces) == len(features.pieces) for s in streams)
    is_trusted = trust and is_unknown and is_alike
    if not vectors or is_trusted:
        own_rows = [stream.pieces for stream in vectors.values()]
    else:
        if is_unknown:
            streams = _with_lengths(streams, tuple(vectors), runner, hold)
        features, *measured = streams
        own_rows = [_recut(*own, features, runner) for own in zip(vectors, measured, strict=True)]
    chunks = []
    for position, piece in enumerate(features.pieces):
        task = Task(_join, tuple(vectors), position if features.is_lazy else None, is_trusted)
        inputs = [piece, *(rows[position] for rows in own_rows)]
        chunks.append(runner.defer(task, *inputs))
    return chunks, features.lengths


def overlaps(lengths: Sequence[int], wanted: Sequence[int]) -> Iterator[list[tuple[int, slice]]]:
    """For each wanted run of rows, the pieces that hold it and the rows to take from each."""
    starts = np.array([0, *accumulate(lengths)])
    for stop, length in zip(accumulate(wanted), wanted, strict=True):
        start = stop - length
        first = min(int(np.searchsorted(starts, start, side="right")) - 1, len(lengths) - 1)
        last = max(int(np.searchsorted(starts, stop)), first + 1)
        yield [
            (k, slice(max(start - int(starts[k]), 0), stop - int(starts[k])))
            for k in range(first, last)
            if lengths[k] or k == first
        ]


def _with_lengths(
    streams: list[Stream], roles: Sequence[str], runner: Runner, hold: Hold
) -> list[Stream]:
    """X's stream and then the vectors', measured. Their index labels are compared on the way."""
    compares = streams[0].has_index and any(stream.has_index for stream in streams[1:])
    # Computed in one graph, so that what the inputs share is computed once, in one row order.
    held = hold([piece for s in streams if s.is_lazy for piece in s.pieces])
    found = runner.compute([runner.defer(Task(_measure, compares), piece) for piece in held])
    stops = accumulate(len(stream.pieces) * stream.is_lazy for stream in streams)
    measured, labels = [], []
    for stream, (start, stop) in zip(streams, pairwise([0, *stops]), strict=True):
        own = found[start:stop] or [_measure(stream.pieces[0], compares)]
        pieces = held[start:stop] or stream.pieces
        measured.append(replace(stream, pieces=pieces, lengths=[part.n_rows for part in own]))
        labels.append(sum(own, _IndexChecksum()))
    for role, stream, of_vector in zip(roles, streams[1:], labels[1:], strict=True):
        if of_vector.is_permutation_of(labels[0]):
            problem = f"X and {role} have the same index labels in different orders"
            if stream.is_lazy:
                raise ValueError(f"{problem}. {_name_the_column(role)}")
            warn(f"{problem}, and are paired by position. {_name_the_column(role)}")
    return measured


def _measure(piece: Any, with_labels: bool) -> _IndexChecksum:
    rows = piece.rows if isinstance(piece, Located) else piece
    if with_labels and isinstance(rows, pd.DataFrame | pd.Series):
        return _IndexChecksum.of(rows)
    return _IndexChecksum(int(rows.shape[0]))


def _name_the_column(role: str) -> str:
    return f"Put {role} in the same Dask dataframe as X, and pass the name of its column."


def _recut(role: str, vector: Stream, features: Stream, runner: Runner) -> list[Any]:
    """The vector, cut where X is cut."""
    assert vector.lengths is not None
    assert features.lengths is not None
    if sum(vector.lengths) != sum(features.lengths):
        raise ValueError(
            f"X and {role} have inconsistent numbers of samples: X has "
            f"{sum(features.lengths):,} rows, and {role} has {sum(vector.lengths):,}."
        )
    runs = overlaps(vector.lengths, features.lengths)
    if not vector.is_lazy:
        whole = vector.pieces[0]
        if features.is_lazy and isinstance(whole, pd.Series):
            whole = whole.reset_index(drop=True)
        return runner.place([_cut(whole, [rows for _, rows in run]) for run in runs])
    return [
        runner.defer(Task(_cut, [rows for _, rows in run]), *(vector.pieces[k] for k, _ in run))
        for run in runs
    ]


def _cut(*arguments: Any) -> Any:
    *pieces, slices = arguments
    if isinstance(pieces[0], pd.Series):
        return pd.concat([piece.iloc[rows] for piece, rows in zip(pieces, slices, strict=True)])
    parts = [piece[rows] for piece, rows in zip(pieces, slices, strict=True)]
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _join(*arguments: Any) -> Chunk:
    piece, *values, roles, position, is_trusted = arguments
    vectors = dict(zip(roles, values, strict=True))
    if isinstance(piece, Located):
        return Chunk(piece.rows, vectors, piece.locate)
    for role, vector in vectors.items():
        if vector.shape[0] != piece.shape[0]:
            raise UnevenPiecesError(
                f"Partition {position} has {piece.shape[0]:,} rows of X but {len(vector):,} of "
                f"{role}: the chunk sizes that the Dask arrays declare are wrong."
            )
        is_labelled = not isinstance(getattr(vector, "index", None), pd.RangeIndex)
        if position is not None and is_labelled and _is_reordered(piece, vector):
            raise ValueError(
                f"X and {role} hold the rows of partition {position} in different orders. "
                + _name_the_column(role)
            )
        if is_trusted and _has_other_labels(piece, vector):
            raise UnevenPiecesError(f"X and {role} label partition {position} differently.")
        if position is None and _is_reordered(piece, vector):
            warn(
                f"X and {role} have the same index labels in different orders, and are paired by "
                f"position. To pair them by label, pass {role}.loc[X.index]."
            )
    return Chunk(piece, vectors, Task(_locate, position))


def _has_other_labels(piece: Any, vector: Any) -> bool:
    """If so, all pieces must be compared to tell whether rows have moved between them."""
    if not (isinstance(piece, pd.DataFrame) and isinstance(vector, pd.Series)):
        return False
    are_counted = all(isinstance(rows.index, pd.RangeIndex) for rows in (piece, vector))
    return not are_counted and not piece.index.equals(vector.index)


def _is_reordered(piece: Any, vector: Any) -> bool:
    if not (isinstance(piece, pd.DataFrame) and isinstance(vector, pd.Series)):
        return False
    if piece.index.equals(vector.index):
        return False
    return bool(piece.index.isin(vector.index).all() and vector.index.isin(piece.index).all())


def _locate(row: int, position: int | None) -> str:
    return f"Row {row:,}" if position is None else f"Partition {position:,}, row {row:,}"
