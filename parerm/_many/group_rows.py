"""Rows as the user gave them, each with the number of its group."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, cast

import numpy as np
import pandas as pd
from pandas.api.types import union_categoricals
from scipy import sparse

from parerm._columns import Locate, kind_of
from parerm._data.batch import clean, plain_columns
from parerm._data.chunks import Chunk
from parerm._data.source import GROUP_ROLE, Roles
from parerm._engine.tasks import Task
from parerm._files.layout import EXACT_INTEGERS
from parerm._files.libsvm import SparseColumns
from parerm._postfit.grouped import Grouped, groups_of
from parerm._shard.rows import Spillable
from parerm._typing import Array, Rows

# Each group's number, by the names of its labels.
Numbers = Mapping[tuple[str, ...], int]


@dataclass(frozen=True)
class Grouping:
    """Of a chunk. ``codes`` has each row's position among ``groups``, or -1 if it has none."""

    codes: Array
    groups: dict[tuple[str, ...], tuple[Any, ...]]

    @classmethod
    def of(cls, chunk: Chunk, roles: Roles) -> Grouping:
        """``roles`` names the columns of ``by``, unless they are vectors."""
        vectors = {role: v for role, v in chunk.vectors.items() if role.startswith(GROUP_ROLE)}
        columns = plain_columns(chunk.features, list(roles.named.values()))
        batch = clean(Chunk(columns, vectors, chunk.locate), roles)
        codes, groups = groups_of(batch)
        if batch.complete is None:
            return cls(codes, groups)
        padded = np.full(len(batch.complete), -1)
        padded[batch.complete] = codes
        return cls(padded, groups)

    @property
    def counts(self) -> Grouped:
        counts = np.bincount(self.codes + 1, minlength=len(self.groups) + 1)
        return Grouped(self.groups, counts[1:, None], int(counts[0]))

    def numbered(self, numbers: Numbers) -> Array:
        """Each row's group by its number, or -1 if it has none."""
        known = [numbers.get(name, -1) for name in self.groups]
        return np.array([*known, -1], dtype=np.int32).take(self.codes)


def count_groups(chunk: Chunk, roles: Roles) -> Grouped:
    return Grouping.of(chunk, roles).counts


@dataclass(frozen=True)
class GroupRows(Spillable):
    """``features`` is a matrix, or a frame's arrays by name. ``places`` are those in the chunk."""

    groups: Array
    features: Any
    vectors: dict[str, Any]
    places: Array | None = None

    @classmethod
    def of(cls, chunk: Chunk, groups: Array, columns: Sequence[str]) -> GroupRows:
        """The rows that have a group, in the groups' order."""
        features = chunk.features
        if isinstance(features, pd.DataFrame):
            positions = {str(label): k for k, label in enumerate(features.columns)}
            features = {name: _coded(features.iloc[:, positions[name]]) for name in columns}
        elif sparse.issparse(features):
            features = sparse.csr_array(cast(Any, features))
        vectors = {r: _values(v) for r, v in chunk.vectors.items() if not r.startswith(GROUP_ROLE)}
        order = _stable_order(groups)[np.count_nonzero(groups < 0) :]
        return replace(cls(groups, features, vectors).take(order), places=order)

    @property
    def keys(self) -> Array:
        return self.groups.astype(np.uint64)

    def __len__(self) -> int:
        return len(self.groups)

    def take(self, rows: Rows) -> GroupRows:
        return GroupRows(*(_taken(part, rows) for part in vars(self).values()))

    def merged(self, *others: GroupRows) -> GroupRows:
        parts = [part for part in (self, *others) if len(part)] or [self]
        columns = zip(*(vars(part).values() for part in parts), strict=True)
        return GroupRows(*map(_stacked, columns))

    def in_order(self) -> GroupRows:
        is_sorted = (self.groups[1:] >= self.groups[:-1]).all()
        return self if is_sorted else self.take(_stable_order(self.groups))

    @property
    def bounds(self) -> Array:
        """Of rows in order: where each group starts, and then the end."""
        return np.flatnonzero(np.diff(self.groups, prepend=-1, append=-1))

    def each(self, is_wanted: Array | None = None) -> Iterator[tuple[int, GroupRows]]:
        """Of rows in order, and with a mask of the groups' numbers only some."""
        for start, stop in pairwise(self.bounds.tolist()):
            group = int(self.groups[start])
            if is_wanted is None or is_wanted[group]:
                yield group, self.take(slice(start, stop))

    def chunk(self, locate: Locate | None) -> Chunk:
        """``locate`` is that of the chunk in which the rows have their places."""
        features = self.features
        if isinstance(features, dict):
            columns = {name: _column(values) for name, values in features.items()}
            features = pd.DataFrame(columns, index=pd.RangeIndex(len(self)), copy=False)
        vectors = {
            role: v if isinstance(v, np.ndarray) else pd.Series(_column(v), copy=False)
            for role, v in self.vectors.items()
        }
        return Chunk(features, vectors, Task(_locate, self.places, locate))


def _locate(row: int, places: Array | None, locate: Locate | None) -> str:
    if places is None or locate is None:
        return f"Row {row:,} of the group"
    return locate(int(places[row]))


def _stable_order(groups: Array) -> Array:
    # NumPy sorts 16 bits by radix, which is several times faster.
    is_narrow = groups.max(initial=0) < 2**15
    return np.argsort(groups.astype(np.int16) if is_narrow else groups, kind="stable")


def _values(column: Any) -> Any:
    if not isinstance(column, pd.Series):
        return column
    is_plain = isinstance(column.dtype, np.dtype)
    return column.to_numpy() if is_plain else column.array


def _coded(column: pd.Series[Any]) -> Any:
    """Codes are far quicker to move than text."""
    if column.dtype == object or kind_of(column) != "text" or column.dtype == "category":
        return _values(column)
    codes, levels = pd.factorize(column)
    return pd.Categorical.from_codes(codes, pd.Index(levels.tolist()), validate=False)


def _column(values: Any) -> Any:
    """Each use of a column lists its categories, of which one group may hold very few."""
    if isinstance(values, pd.Categorical) and len(values.categories) > max(len(values), 100):
        return values.remove_unused_categories()
    if isinstance(values, np.ndarray) and values.dtype == object:
        return pd.Series(values, dtype=object, copy=False)
    return values


def _taken(values: Any, rows: Rows) -> Any:
    if isinstance(values, dict):
        return {name: _taken(own, rows) for name, own in values.items()}
    if isinstance(values, SparseColumns):
        return replace(values, matrix=values.matrix[rows], labels=values.labels[rows], index=None)
    if isinstance(values, np.ndarray) and values.ndim == 1 and not isinstance(rows, slice):
        return values.take(rows)
    return None if values is None else values[rows]


def _stacked(parts: Sequence[Any]) -> Any:
    first = parts[0]
    if len(parts) == 1 or first is None:
        return first
    if isinstance(first, dict):
        return {name: _stacked([part[name] for part in parts]) for name in first}
    if isinstance(first, SparseColumns):
        matrix, labels = (_stacked([getattr(p, n) for p in parts]) for n in ("matrix", "labels"))
        return replace(first, matrix=matrix, labels=labels)
    if sparse.issparse(first):
        return sparse.vstack(parts, format="csr")
    if all(isinstance(part, np.ndarray) and part.dtype == first.dtype for part in parts):
        return np.concatenate(parts)
    if all(isinstance(part, pd.Categorical) for part in parts):
        if len({part.categories.dtype for part in parts}) == 1:
            return union_categoricals(list(parts), ignore_order=True)
    elif len({part.dtype for part in parts}) > 1 and any(map(_exceeds_floats, parts)):
        parts = [part.astype(object) for part in parts]
    if first.ndim == 2:
        return np.concatenate(parts)
    return _values(pd.concat([pd.Series(_column(part)) for part in parts], ignore_index=True))


def _exceeds_floats(values: Any) -> bool:
    """Large whole numbers would merge if they were made floats, to go with another piece's."""
    return values.dtype.kind in "iu" and bool((abs(values) > EXACT_INTEGERS).any())
