"""Long lists of labels, held by Arrow.

A Python object for each of a million ids takes longer to make, hash and pickle than a fit takes.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, repeat
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from parerm._typing import Array

# With fewer, a call to Arrow costs more than it saves.
MANY_LABELS = 1000
_LISTED_AT_ONCE = 8192
# A union is put off until its parts are this many times as long as the longest.
_MOST_OVERLAP = 8


class Packed(Sequence[Any]):
    """The labels of some arrays, all of ``large_string`` or all of ``int64``. None is missing.

    Where there are several arrays, each label counts once.
    """

    def __init__(self, *parts: pa.Array) -> None:
        self._parts = parts

    @property
    def array(self) -> pa.Array:
        if len(self._parts) > 1:
            self._parts = (pa.chunked_array(self._parts).unique(),)
        return self._parts[0]

    @property
    def type(self) -> pa.DataType:
        return self._parts[0].type

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self._parts)

    def __or__(self, other: Packed) -> Packed:
        lengths = [len(part) for part in (*self._parts, *other._parts)]
        both = Packed(*self._parts, *other._parts)
        return both if sum(lengths) <= _MOST_OVERLAP * max(lengths) else Packed(both.array)

    def __len__(self) -> int:
        return len(self.array)

    def __bool__(self) -> bool:
        return any(map(len, self._parts))

    def __getitem__(self, index: Any) -> Any:
        found = self.array[index]
        return found.to_pylist() if isinstance(index, slice) else found.as_py()

    def __iter__(self) -> Iterator[Any]:
        starts = range(0, len(self), _LISTED_AT_ONCE)
        runs = (self.array.slice(start, _LISTED_AT_ONCE) for start in starts)
        return chain.from_iterable(run.to_numpy(zero_copy_only=False).tolist() for run in runs)

    def __contains__(self, value: object) -> bool:
        if (own := as_arrow([value])) is not None and own.type == self.type:
            return bool(pc.index(self.array, own[0]).as_py() >= 0)
        return not isinstance(value, str | None) and value in iter(self)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Packed):
            return bool(self.array.equals(other.array))
        return isinstance(other, list | tuple) and list(self) == list(other)

    def __hash__(self) -> int:
        return len(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Packed, (self.array,)


def as_arrow(values: Any) -> pa.Array | None:
    """Of a list, an array or an index: None unless all are text, or all are whole numbers."""
    if isinstance(values, Packed):
        return values.array
    with contextlib.suppress(UnicodeError, OverflowError, pa.ArrowInvalid):
        if getattr(values, "dtype", object) == object:  # noqa: E721
            wanted = {frozenset([str]): pa.large_string(), frozenset([int]): pa.int64()}
            type_ = wanted.get(frozenset(map(type, values)))
            return None if type_ is None else pa.array(values, type_)
        if values.dtype.kind in "iu":
            return one_array(values).cast(pa.int64())
        if pd.api.types.infer_dtype(values) == "string":
            return one_array(values).cast(pa.large_string())
    return None


def one_array(values: Any) -> pa.Array:
    array = pa.array(getattr(values, "array", values))
    if not isinstance(array, pa.ChunkedArray):
        return array
    return array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()


def packed(values: Any) -> Sequence[Any]:
    """``Packed`` if they are many and can be, and otherwise as Python's own."""
    if isinstance(values, pa.Array):
        return Packed(values) if len(values) >= MANY_LABELS else values.to_pylist()
    if len(values) >= MANY_LABELS and (array := as_arrow(values)) is not None:
        return Packed(array)
    return values if isinstance(values, Sequence) else values.tolist()


def taken(values: Sequence[Any], positions: Array) -> Sequence[Any]:
    if isinstance(values, Packed):
        return packed(values.array.take(positions))
    return [values[k] for k in positions.tolist()]


def followed_by(values: Sequence[Any], texts: Sequence[str]) -> Sequence[Any]:
    if not isinstance(values, Packed) or values.type != pa.large_string():
        return [*values, *texts]
    return Packed(pa.concat_arrays([values.array, pa.array(texts, values.type)]))


def union(first: Sequence[Any], second: Sequence[Any]) -> Sequence[Any]:
    """In the order of their appearance."""
    if not (isinstance(first, Packed) or isinstance(second, Packed)):
        return packed(list(dict.fromkeys([*first, *second])))
    if not (first and second):
        return first or second
    ours, theirs = (own if isinstance(own, Packed) else _forced(own) for own in (first, second))
    if ours is None or theirs is None or ours.type != theirs.type:
        return list(dict.fromkeys([*first, *second]))
    return ours | theirs


def _forced(values: Sequence[Any]) -> Packed | None:
    return None if (array := as_arrow(values)) is None else Packed(array)


def positions_in(among: Any, wanted: Any) -> Array:
    """Of each wanted value, or -1. Both are Arrow's arrays, and ``among`` has no repeats."""
    if len(among) <= len(wanted):
        return np.array(pc.index_in(wanted, value_set=among).fill_null(-1), np.intp)
    # A table of the shorter is quicker to build, and stays in the cache.
    places = np.asarray(pc.index_in(among, value_set=wanted).fill_null(-1))
    found, hits = np.full(len(wanted), -1), np.flatnonzero(places >= 0)
    found[places[hits]] = hits
    if len(hits) == len(wanted):
        return found
    # Only the first of equal values was found.
    return found.take(np.asarray(pc.index_in(wanted, value_set=wanted)))


def joined(*parts: str | Sequence[str]) -> Sequence[str]:
    """Texts end to end, for each place of the lists among them."""
    lists = [part for part in parts if not isinstance(part, str)]
    if len(lists[0]) >= MANY_LABELS:
        with contextlib.suppress(UnicodeError):
            *texts, nothing = (
                pa.scalar(part, pa.large_string()) if isinstance(part, str) else text_array(part)
                for part in (*parts, "")
            )
            return Packed(pc.binary_join_element_wise(*texts, nothing))
    columns = (repeat(part) if isinstance(part, str) else part for part in parts)
    return list(map("".join, zip(*columns, strict=False)))


def text_array(texts: Sequence[str]) -> pa.Array:
    return texts.array if isinstance(texts, Packed) else pa.array(texts, pa.large_string())


def as_bytes(runs: Iterable[Sequence[str]]) -> pa.Array:
    """All their texts in UTF-8, even with the stray surrogates that Python's may have."""
    return pa.concat_arrays(
        [
            run.array.cast(pa.large_binary())
            if isinstance(run, Packed)
            else pa.array([text.encode(errors="surrogatepass") for text in run], pa.large_binary())
            for run in runs
        ]
    )
