"""Bring together, on the workers, the rows that share a key.

The plan follows the number of shards and the sizes of their results, and never the workers, so
neither do the bits of a sum. No task holds much more than ``PART_BYTES``, and what waits between
two stages can be spilled to disk.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self, TypeVar, cast

import numpy as np

from parerm._engine.meter import Meter
from parerm._engine.spilling import Spilling
from parerm._engine.tasks import (
    FAN_IN,
    CacheFullError,
    Runner,
    Task,
    partial_sums,
    sum_of,
    tree_level,
)
from parerm._memory import as_reused, count_bytes, reused_array
from parerm._typing import Array

T = TypeVar("T")

PART_BYTES = 32e6
# More buckets than this are reached in stages, so that the tasks do not grow as their square.
_MOST_BUCKETS_A_STAGE = 32
_MOST_PARTS_A_TASK = 64

# From a share of the shards, about the largest size that their rows can have once they are merged.
MostBytes = Callable[[float], float]


class Keyed(Protocol):
    """Rows, each with a 64-bit hash as its key."""

    @property
    def keys(self) -> Array: ...

    def take(self, rows: Array) -> Self: ...

    def merged(self, *others: Self) -> Self: ...


@dataclass(frozen=True)
class WithKeyed:
    """Sums for the driver, and keyed rows of the same read that are to stay on the workers."""

    sums: Any
    keyed: Keyed

    def __add__(self, other: WithKeyed) -> WithKeyed:
        return WithKeyed(self.sums + other.sums, self.keyed.merged(other.keyed))

    def __sizeof__(self) -> int:
        return count_bytes(self)


@dataclass(frozen=True)
class Buckets:
    """References to keyed rows, such that all those of one key are in the same."""

    references: Sequence[Any]
    runner: Runner
    meter: Meter

    def total(self, function: Callable[..., T], *arguments: Any) -> T:
        """The sum over the buckets of ``function(bucket, *arguments)``."""
        task = Task(function, *arguments)
        terms = [self.runner.defer(task, bucket) for bucket in self.references]
        total = sum_of(*self.runner.compute(partial_sums(terms, self.runner)))
        self.meter.bytes_sent += len(terms) * count_bytes((arguments, total))
        return cast(T, total)


@dataclass(frozen=True)
class _Group:
    """Held parts that have all the rows of their keys, which are alike modulo ``stride``."""

    parts: list[Any]
    sizes: list[int]
    stride: int = 1

    def runs(self) -> list[list[Any]]:
        """Consecutive parts that one task can merge."""
        runs: list[list[Any]] = [[]]
        # Two at least once they are small, or one huge key would be dealt for ever.
        fewest, size = 1 if self.stride == 1 else 2, 0
        for part, own in zip(self.parts, self.sizes, strict=True):
            is_full = size + own > PART_BYTES or len(runs[-1]) == _MOST_PARTS_A_TASK
            if is_full and len(runs[-1]) >= fewest:
                runs.append([])
                size = 0
            runs[-1].append(part)
            size += own
        return runs

    @property
    def n_buckets(self) -> int:
        # A power of two, so that keys are dealt by their lowest bits. With the margin, chance
        # leaves few buckets over the size.
        wanted = max(1.1 * sum(self.sizes) / PART_BYTES, 1.0)
        return min(1 << math.ceil(math.log2(wanted)), _MOST_BUCKETS_A_STAGE)


def exchange(leaves: Sequence[Any], most_bytes: MostBytes, runner: Runner, meter: Meter) -> Buckets:
    """``leaves`` are references to keyed rows."""
    level = list(leaves)
    while len(level) > 1 and _can_merge(FAN_IN / len(level), most_bytes):
        level = tree_level(Task(_merged), level, runner)
    measures = [runner.defer(Task(count_bytes), part) for part in level]
    groups = [_Group(*_kept(level, measures, runner, meter, leaves))]
    buckets: list[Any] = []
    while groups:
        small = [group for group in groups if len(group.runs()) == 1]
        buckets += [runner.defer(Task(_merged), *group.parts) for group in small]
        groups = _dealt([group for group in groups if len(group.runs()) > 1], runner, meter)
    return Buckets(buckets, runner, meter)


def _can_merge(share: float, most_bytes: MostBytes) -> bool:
    """Whether one task may hold the keyed rows of this share of the shards."""
    return most_bytes(min(share, 1.0)) <= PART_BYTES


def most_merged(n_leaves: int, most_bytes: MostBytes, most_leaves: int) -> int:
    """The leaves of the highest branch, among those that ``add_and_keep`` would merge itself."""
    size = 1
    while FAN_IN * size <= most_leaves and _can_merge(FAN_IN * size / n_leaves, most_bytes):
        size *= FAN_IN
    return size


def add_and_keep(
    level: Sequence[Any], most_bytes: MostBytes, runner: Runner, meter: Meter
) -> tuple[Any, list[Any]]:
    """From references to ``WithKeyed``: the total, and the keyed rows, held for an exchange."""
    leaves = level
    while len(level) > FAN_IN and _can_merge(FAN_IN / len(level), most_bytes):
        level = tree_level(Task(sum_of), level, runner)
    sums, parts = (
        [runner.defer(Task(getattr, name), both) for both in level] for name in ("sums", "keyed")
    )
    held, sums = _kept(parts, partial_sums(sums, runner), runner, meter, leaves)
    return sum_of(*sums), held


def _dealt(groups: list[_Group], runner: Runner, meter: Meter) -> list[_Group]:
    """Each group as several smaller ones, by the next digit of the keys."""
    if not groups:
        return []
    picks, measures = [], []
    for group in groups:
        deal = Task(_deal, group.stride, group.n_buckets)
        for run in group.runs():
            hands = runner.defer(deal, *run)
            picks += [
                runner.defer(Task(operator.getitem, k), hands) for k in range(group.n_buckets)
            ]
            measures.append(runner.defer(Task(_sizes), hands))
    parts, sizes_by_run = _kept(picks, measures, runner, meter)
    sizes = [size for own in sizes_by_run for size in own]
    smaller, start = [], 0
    for group in groups:
        count = group.n_buckets
        stop = start + count * len(group.runs())
        rows = (slice(start + k, stop, count) for k in range(count))
        smaller += [_Group(parts[own], sizes[own], group.stride * count) for own in rows]
        start = stop
    return smaller


def _kept(
    parts: list[Any], measures: list[Any], runner: Runner, meter: Meter, watched: Sequence[Any] = ()
) -> tuple[list[Any], list[Any]]:
    """The parts, held, and the values of the measures, which are taken before any is spilled."""
    try:
        held = runner.keep([*parts, *measures], watched, if_it_fits=not runner.can_spill)
    except CacheFullError:
        held = Spilling(runner, meter).keep([*parts, *measures], watched)
    return held[: len(parts)], runner.compute(held[len(parts) :])


def _merged(first: Keyed, *others: Any) -> Keyed:
    return first.merged(*others) if others else first


def _deal(*arguments: Any) -> list[Keyed]:
    *parts, stride, n_buckets = arguments
    rows = _merged(*parts)
    keys = rows.keys if stride == 1 else rows.keys >> np.uint64(min(stride.bit_length() - 1, 63))
    buckets, is_own = as_reused(keys, np.uint8), reused_array(keys.shape, bool)
    buckets &= n_buckets - 1
    return [rows.take(np.flatnonzero(np.equal(buckets, k, out=is_own))) for k in range(n_buckets)]


def _sizes(hands: list[Keyed]) -> list[int]:
    return [count_bytes(hand) for hand in hands]
