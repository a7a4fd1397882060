"""The counts, levels and classes of all rows."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from parerm._columns import Labels
from parerm._data.batch import Batch
from parerm._data.extent import Extent
from parerm._data.tallies import Presence, Tally
from parerm._data.witnesses import joined, sightings, witnesses_of
from parerm._packed import union
from parerm._typing import Array

# A target with more distinct values is refused, so no more than this are collected.
MOST_CLASSES = 1000
_RUN_ROWS = 50_000


@dataclass(frozen=True)
class Census:
    """Of consecutive batches. ``lengths`` has the number of rows in each.

    A hash's levels are known beforehand, so its list only shows whether there are any rows.
    """

    n_rows: int
    lengths: tuple[int, ...] = ()
    n_dropped: int = 0
    missing_by_column: Mapping[str, int] = field(default_factory=dict)
    levels: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    classes: list[Any] = field(default_factory=list)
    extents: Mapping[str, Extent] = field(default_factory=dict)
    binary: frozenset[str] = frozenset()
    single: frozenset[str] = frozenset()
    witnesses: bytes = b""
    sightings: Any = 0.0
    tallies: Mapping[tuple[str, ...], Tally] = field(default_factory=dict)
    presence: Presence | None = None

    def __add__(self, other: Census) -> Census:
        return Census(
            self.n_rows + other.n_rows,
            self.lengths + other.lengths,
            self.n_dropped + other.n_dropped,
            dict(Counter(self.missing_by_column) + Counter(other.missing_by_column)),
            {name: union(own, other.levels[name]) for name, own in self.levels.items()},
            _union(self.classes, other.classes),
            {name: own + other.extents[name] for name, own in self.extents.items()},
            self.binary & other.binary,
            self.single | other.single,
            joined(self.witnesses, other.witnesses),
            self.sightings + other.sightings,
            {names: own + other.tallies[names] for names, own in self.tallies.items()},
            self.presence + other.presence if self.presence and other.presence else None,
        )


def count_batch(batch: Batch, target_is_labels: bool, sought: bytes | None = None) -> Census:
    """With ``sought``, also the batch's witnesses, and its sightings of those."""
    classes: Sequence[Any] = []
    if target_is_labels and len(batch):
        target = batch.vectors["y"]
        classes = target.present() if isinstance(target, Labels) else _distinct(target)
    # Rows of weight 0 are no part of the fit, so their levels are none of the model's.
    weighted, wanted = batch.weighted_rows, batch.tallying
    factors = {name: labels.take(weighted) for name, labels in batch.factors.items()}
    weights = batch.vectors.get("sample_weight")
    repeats = weights[weighted] if wanted.by_weight and weights is not None else None
    return Census(
        len(batch),
        (len(batch),),
        batch.n_dropped,
        batch.missing_by_column,
        {name: _levels(labels) for name, labels in factors.items()},
        list(classes[: MOST_CLASSES + 1]),
        batch.extents,
        batch.binary,
        batch.single,
        b"" if sought is None else witnesses_of(batch),
        sightings(batch.take(weighted), sought) if sought else 0.0,
        {names: Tally.of([factors[n] for n in names], repeats) for names in wanted.factors},
        Presence.of(batch.numbers, weights) if wanted.means else None,
    )


def _levels(labels: Labels) -> Sequence[Any]:
    return [0][: len(labels.codes)] if isinstance(labels.values, range) else labels.present()


def _distinct(values: Array) -> list[Any]:
    # Far quicker than hashing, and two classes are the usual case.
    first = values[:1000]
    if (low := first.min().item()) < (high := first.max().item()) and has_only(values, low, high):
        return [low, high]
    low, high = values.min().item(), values.max().item()
    if has_only(values, low, high):
        return _union([low], [high])
    return _union([low, high], pd.unique(values)[: MOST_CLASSES + 1].tolist())


def has_only(values: Array, first: Any, second: Any) -> bool:
    """In runs that stay in the cache, so that the values are read once."""
    runs = (values[start : start + _RUN_ROWS] for start in range(0, len(values), _RUN_ROWS))
    if values.dtype.kind in "iub" and (first, second) == (0, 1):
        # Seen as unsigned, no other value is below 2.
        return bool(values.view(f"u{values.itemsize}").max(initial=0) <= 1)
    return all(((run == first) | (run == second)).all() for run in runs)


def _union(first: list[Any], second: list[Any]) -> list[Any]:
    return list(dict.fromkeys(first + second))
