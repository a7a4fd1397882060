"""Which columns are absorbed, their levels as keys, and rows as codes among their own levels.

A key has 64 bits and follows from a level's name alone, so every shard agrees on it. 3, 3.0 and "3"
are one level, since types drift between files. So are a date and its midnight. A whole number is
its own key. Other names are hashed, as the labels of clusters are.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from parerm._columns import Labels, level_name
from parerm._data.clusters import crossed_columns
from parerm._data.source import ABSORBED_ROLE
from parerm._text import quoted, unknown_column
from parerm._typing import Array, Rows

# The columns whose combinations are a factor's levels.
Spec: TypeAlias = tuple[str, ...]
_LARGEST, _LEAST = str(2**63 - 1), str(-(2**63))
_MIDNIGHT = " 00:00:00"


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
    def of(cls, columns: Sequence[Array]) -> Levels:
        keys = keys_of(columns[0])
        for column in columns[1:]:
            keys = _paired(keys, keys_of(column))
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


def as_labels(values: Sequence[Any]) -> Array:
    """An array of int64 if all values are whole numbers, and otherwise of objects."""
    labels = np.fromiter(values, dtype=object, count=len(values))
    kind = pd.api.types.infer_dtype(labels)
    is_whole = kind == "integer" or (kind == "floating" and not (labels % 1).any())
    if kind == "empty" or (is_whole and -(2**63) <= labels.min() <= labels.max() < 2**63):
        return labels.astype(np.int64)
    return labels


def keys_of(labels: Array) -> Array:
    if labels.dtype == np.int64:
        return labels
    if pd.api.types.infer_dtype(labels) != "string":
        labels = np.array([level_name(label) for label in labels], dtype=object)
    text = pa.array(labels, pa.large_string())
    if pc.any(pc.ends_with(text, _MIDNIGHT)).as_py():
        text = pc.replace_substring_regex(text, rf"^(\d{{4}}-\d\d-\d\d){_MIDNIGHT}$", r"\1")
        labels = text.to_numpy(zero_copy_only=False)
    keys = np.asarray(pd.util.hash_array(labels, categorize=False)).view(np.int64)
    digits = pc.utf8_ltrim(text, "-")
    fits = pc.or_(pc.less(pc.binary_length(digits), len(_LARGEST)), pc.less_equal(digits, _LARGEST))
    fits = pc.or_(fits, pc.equal(text, _LEAST))
    is_whole = pc.and_(pc.match_substring_regex(text, r"^(0|-?[1-9][0-9]{0,18})$"), fits)
    keys[np.asarray(is_whole)] = text.filter(is_whole).cast(pa.int64()).to_numpy()
    return keys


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


def coded(columns: Sequence[Array | Labels], *, allow_gaps: bool = False) -> tuple[Array, Levels]:
    """The rows' codes and levels for an interaction of columns. Neither depends on their order."""
    codes, levels = _coded_column(columns[0], allow_gaps)
    for column in columns[1:]:
        own, inner = _coded_column(column, allow_gaps)
        codes, pairs = compact(codes.astype(np.int64) * len(inner) + own)
        left, right = (
            levels.take(pairs // max(len(inner), 1)),
            inner.take(pairs % max(len(inner), 1)),
        )
        levels = Levels(_paired(left.keys, right.keys), left.columns + right.columns)
    return codes, levels


def _coded_column(column: Array | Labels, allow_gaps: bool) -> tuple[Array, Levels]:
    if not isinstance(column, Labels):
        if _are_whole(column):
            codes, keys = compact(column.astype(np.int64, copy=False), allow_gaps=allow_gaps)
            return codes, Levels(keys)
        column = Labels.of(column)
    codes, present = compact(column.codes)
    levels = Levels.of([as_labels([column.values[k] for k in present.tolist()])])
    _, first, ranks = np.unique(levels.keys, return_index=True, return_inverse=True)
    return ranks.astype(np.int32).take(codes), levels.take(first)


def _are_whole(values: Array) -> bool:
    if values.dtype.kind == "f":
        return bool(((values == np.rint(values)) & (np.abs(values) < np.float64(2**63))).all())
    return values.dtype.kind == "i" or (values.dtype.kind == "u" and values.max(initial=0) < 2**63)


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
