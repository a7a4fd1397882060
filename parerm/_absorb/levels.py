"""Which columns are absorbed, their levels as keys, and rows as codes among their own levels.

A key has 64 bits and follows from a level's name alone, so every shard agrees on it.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import pandas as pd

from parerm._columns import (
    Labels,
    are_whole,
    as_labels,
    keys_of_names,
    level_name,
    level_names,
    spelling,
)
from parerm._data.clusters import crossed_columns
from parerm._data.source import ABSORBED_ROLE
from parerm._packed import taken
from parerm._text import quoted, unknown_column
from parerm._typing import Array, Rows

# The columns whose combinations are a factor's levels.
Spec: TypeAlias = tuple[str, ...]
Naming: TypeAlias = Callable[[Array], Array]


def name_of(spec: Spec) -> str:
    return ":".join(spec)


def role_of(column: str) -> str:
    return f"{ABSORBED_ROLE}{quoted(column)}"


def roles_of(specs: Iterable[Spec]) -> dict[str, str]:
    return {role_of(column): column for spec in specs for column in spec}


def resolve(given: Sequence[str | Spec], columns: Collection[str]) -> tuple[Spec, ...]:
    specs: list[Spec] = []
    for item in given:
        if isinstance(item, str):
            item = crossed_columns(item, columns)
        for column in item:
            if column not in columns:
                raise unknown_column(column, columns, "an absorbed factor")
        if len(set(item)) < len(item) or any(set(item) == set(other) for other in specs):
            raise ValueError(f"The absorbed factor {quoted(name_of(item))} is a repeat. Drop it.")
        specs.append(item)
    return tuple(specs)


@dataclass(frozen=True)
class Levels:
    """Distinct keys, and an array of labels for each column. Whole numbers need no labels."""

    keys: Array
    labels: tuple[Array, ...] = ()

    @classmethod
    def of(cls, columns: Sequence[Array], naming: Naming = level_names) -> Levels:
        keys = _keys_of(columns[0], naming)
        for column in columns[1:]:
            keys = _paired(keys, _keys_of(column, naming))
        return cls(keys, () if len(columns) == 1 and columns[0].dtype == np.int64 else (*columns,))

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def columns(self) -> tuple[Array, ...]:
        return self.labels or (self.keys,)

    def take(self, rows: Rows) -> Levels:
        return Levels(self.keys[rows], tuple(column[rows] for column in self.labels))

    def narrowed(self) -> Levels:
        """For ``united`` alone: whole numbers in half the memory, if they fit."""
        keys = self.keys.astype(np.int32)
        return self if self.labels or (keys != self.keys).any() else Levels(keys)

    def names(self) -> list[str]:
        return [":".join(map(level_name, parts)) for parts in zip(*self.columns, strict=True)]


def spellings(labels: Array) -> Array:
    """The names in a model of format 2, which may have an effect for each spelling of a label."""
    return np.array([spelling(label).removesuffix(" 00:00:00") for label in labels], dtype=object)


def _keys_of(labels: Array, naming: Naming) -> Array:
    return labels if labels.dtype == np.int64 else keys_of_names(naming(labels))


def _paired(first: Array, second: Array) -> Array:
    return np.asarray(pd.util.hash_array(first)).view(np.int64) + second


def compact(values: Array, *, allow_gaps: bool = False) -> tuple[Array, Array]:
    """Each integer's position among the distinct ones, and those in rising order.

    With ``allow_gaps`` a narrow range is listed whole, which saves looking for what is present.
    """
    if not len(values):
        return np.empty(0, np.int32), np.empty(0, np.int64)
    low, high = int(values.min()), int(values.max())
    if high - low > 16 * len(values):
        codes, distinct = pd.factorize(values)
        order = np.argsort(distinct)
        ranks = np.empty(len(order), np.int32)
        ranks[order] = np.arange(len(order), dtype=np.int32)
        return ranks.take(codes), distinct[order].astype(np.int64)
    if allow_gaps and high - low < len(values) // 4:
        codes = np.empty(len(values), np.int32)
        np.subtract(values, low, out=codes, dtype=np.int64, casting="unsafe")
        return codes, low + np.arange(high - low + 1)
    shifted, is_seen = np.subtract(values, low, dtype=np.int64), np.zeros(high - low + 1, bool)
    is_seen[shifted] = True
    present, ranks = np.flatnonzero(is_seen), np.empty(len(is_seen), np.int32)
    ranks[present] = np.arange(len(present), dtype=np.int32)
    return ranks.take(shifted), present + low


def coded(
    columns: Sequence[Array | Labels], naming: Naming = level_names, *, allow_gaps: bool = False
) -> tuple[Array, Levels]:
    """The rows' codes and levels for an interaction of columns. Neither depends on their order."""
    codes, levels = _coded_column(columns[0], naming, allow_gaps)
    for column in columns[1:]:
        own, inner = _coded_column(column, naming, allow_gaps)
        codes, pairs = compact(codes.astype(np.int64) * len(inner) + own)
        left, right = (
            levels.take(pairs // max(len(inner), 1)),
            inner.take(pairs % max(len(inner), 1)),
        )
        levels = Levels(_paired(left.keys, right.keys), left.columns + right.columns)
    return codes, levels


def _coded_column(column: Array | Labels, naming: Naming, allow_gaps: bool) -> tuple[Array, Levels]:
    if not isinstance(column, Labels):
        if are_whole(column):
            codes, keys = compact(column.astype(np.int64, copy=False), allow_gaps=allow_gaps)
            return codes, Levels(keys)
        column = Labels.of(column)
    codes, present = compact(column.codes)
    levels = Levels.of([as_labels(taken(column.values, present))], naming)
    _, first, ranks = np.unique(levels.keys, return_index=True, return_inverse=True)
    return ranks.astype(np.int32).take(codes), levels.take(first)


def united(parts: Sequence[Levels]) -> tuple[Levels, list[Array]]:
    """All levels in the order of their keys, and the positions there of each part's."""
    filled = [part for part in parts if len(part)]
    low = min(int(part.keys.min()) for part in filled)
    high = max(int(part.keys.max()) for part in filled)
    if high - low <= 2 * sum(map(len, parts)):
        is_seen = np.zeros(high - low + 1, bool)
        for part in filled:
            is_seen[part.keys - np.int64(low)] = True
        keys, ranks = np.flatnonzero(is_seen) + low, np.cumsum(is_seen, dtype=np.int32) - 1
        positions = [ranks.take(part.keys - np.int64(low)) for part in parts]
    else:
        keys = np.concatenate([part.keys for part in filled])
        keys.sort()
        keys = keys[np.append(True, keys[1:] != keys[:-1])].astype(np.int64)
        positions = [np.searchsorted(keys, part.keys).astype(np.int32) for part in parts]
    if not any(part.labels for part in filled):
        return Levels(keys), positions
    labels = []
    for same in zip(*(part.columns for part in parts), strict=True):
        column = np.empty(len(keys), np.result_type(np.int64, *same))
        for own, where in zip(same, positions, strict=True):
            column[where] = own
        labels.append(column)
    return Levels(keys, tuple(labels)), positions
