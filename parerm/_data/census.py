"""The counts, levels and classes of all rows."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from parerm._columns import Labels
from parerm._data.batch import Batch
from parerm._data.extent import Extent
from parerm._typing import Array

# Past this many, a target is no set of classes, and its other values are of no interest.
MOST_CLASSES = 1000


@dataclass(frozen=True)
class Census:
    n_rows: int
    n_dropped: int
    missing_by_column: Mapping[str, int]
    levels: Mapping[str, list[Any]]
    classes: list[Any]
    extents: Mapping[str, Extent] = field(default_factory=dict)

    @classmethod
    def merge(cls, parts: Sequence[Census]) -> Census:
        missing: Counter[str] = Counter()
        for part in parts:
            missing.update(part.missing_by_column)
        return cls(
            sum(part.n_rows for part in parts),
            sum(part.n_dropped for part in parts),
            dict(missing),
            {name: _union([part.levels[name] for part in parts]) for name in parts[0].levels},
            _union([part.classes for part in parts]),
            {name: sum((p.extents[name] for p in parts), Extent()) for name in parts[0].extents},
        )


@dataclass(frozen=True)
class BatchCensus:
    """The census of consecutive batches, and the number of rows in each."""

    census: Census
    lengths: tuple[int, ...]

    def __add__(self, other: BatchCensus) -> BatchCensus:
        return BatchCensus(Census.merge([self.census, other.census]), self.lengths + other.lengths)


def count_batch(batch: Batch, target_is_labels: bool) -> BatchCensus:
    return BatchCensus(take_census(batch, target_is_labels), (len(batch),))


def take_census(batch: Batch, target_is_labels: bool) -> Census:
    classes: list[Any] = []
    if target_is_labels and len(batch):
        target = batch.vectors["y"]
        classes = target.present() if isinstance(target, Labels) else _distinct(target)
    return Census(
        len(batch),
        batch.n_dropped,
        batch.missing_by_column,
        {name: labels.present() for name, labels in batch.factors.items()},
        classes[: MOST_CLASSES + 1],
        batch.extents,
    )


def _distinct(values: Array) -> list[Any]:
    low, high = values.min(), values.max()
    if low == high:
        return [low.item()]
    # Far quicker than hashing, and two classes are the usual case.
    if np.count_nonzero(values == low) + np.count_nonzero(values == high) == len(values):
        return [low.item(), high.item()]
    others = pd.unique(values)[: MOST_CLASSES + 1].tolist()
    return _union([[low.item(), high.item()], others])


def _union(lists: Sequence[list[Any]]) -> list[Any]:
    return list(dict.fromkeys(value for values in lists for value in values))
