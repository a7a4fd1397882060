"""The first read of input that is not cached, made before its levels and classes are known."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import compress
from typing import Any, NamedTuple, TypeAlias, cast

import numpy as np
import pandas as pd

from parerm._columns import Labels, level_name
from parerm._data.batch import Batch, clean
from parerm._data.census import Census, count_batch
from parerm._data.chunks import pair
from parerm._data.class_balance import are_uneven, target_alone, totals_by_piece
from parerm._data.schema import Schema
from parerm._data.source import Source
from parerm._data.split import Layout, read_apart, split_lazily, stack_batches
from parerm._engine.exchange import MostBytes, WithKeyed, add_and_keep, most_merged
from parerm._engine.graph import fewest_tasks
from parerm._engine.meter import Meter
from parerm._engine.runners import count_threads
from parerm._engine.shards import Engine, Rereader, check_unchanged
from parerm._engine.tasks import (
    CacheFullError,
    Later,
    Runner,
    Task,
    add_up,
    branches,
    on_each,
)
from parerm._memory import count_bytes
from parerm._random import stream
from parerm._shard.cluster_scores import ClusterScores
from parerm._typing import Array

_PILOT_FRACTION = 0.04
_FEWEST_PILOT_PIECES = 2
# The pilot's pieces are held until the read, so that they are not decoded twice.
_MOST_PILOT_BYTES = 256e6
_MOST_PILOT_PIECES = 128
_MOST_PILOT_PIECES_OF_UNKNOWN_SIZE = 8

# The driver codes each part of the sample apart, so many are joined on the workers.
_MOST_SAMPLE_PARTS = 64
# To keep quick files in fresh memory takes about as long as to read them again.
_MOST_READS_UNCACHED = 2


class Examined(NamedTuple):
    """Of a batch: the rows to keep, their chances, any sums that add, and any sums by cluster."""

    rows: Array
    chances: Array
    sums: Any = None
    scores: ClusterScores | None = None


Examine: TypeAlias = Callable[[Batch, int], Examined]


class WorthCachingError(Exception):
    """The pilot shows that one read is unlikely to do."""


@dataclass(frozen=True)
class Findings:
    """What a read of some pieces found.

    Attributes
    ----------
    sample : rows of each piece with their chances, not yet coded
    sums : the total of the pieces' sums, or None if any piece had none
    scores : references to the sums by cluster, if those were kept
    """

    census: Census
    checksums: tuple[int, ...]
    sample: tuple[tuple[Batch, Array], ...]
    sums: Any
    scores: Sequence[Any] = ()

    def __add__(self, other: Findings) -> Findings:
        with np.errstate(over="ignore", invalid="ignore"):
            sums = None if self.sums is None or other.sums is None else self.sums + other.sums
        checksums, sample = self.checksums + other.checksums, self.sample + other.sample
        if len(sample) > _MOST_SAMPLE_PARTS:
            batches, chances = zip(*sample, strict=True)
            sample = ((stack_batches(*batches), np.concatenate(chances)),)
        return Findings(self.census + other.census, checksums, sample, sums)

    def __sizeof__(self) -> int:
        return count_bytes(self)


@dataclass(frozen=True)
class EvenDraw:
    """Every row has the same chance, and no sums are formed."""

    chance: float
    seed: int

    def __call__(self, batch: Batch, position: int) -> Examined:
        rows = np.flatnonzero(stream(self.seed, "even", position).random(len(batch)) < self.chance)
        return Examined(rows, np.full(len(rows), min(self.chance, 1.0)))


class Survey:
    """``batches`` has a reference for each piece of the source.

    With ``may_cache``, a third read keeps the rows if they fit.
    """

    def __init__(
        self,
        source: Source,
        layout: Layout,
        batches: Sequence[Any],
        runner: Runner,
        meter: Meter,
        *,
        may_cache: bool = False,
    ) -> None:
        self._source, self._layout, self._batches = source, layout, batches
        self._runner, self._meter, self._may_cache = runner, meter, may_cache
        self._held: dict[int, Any] = {}
        self._class_totals: Array | None = None
        self._checksums: tuple[int, ...] | None = None

    @property
    def n_pieces(self) -> int:
        return len(self._batches)

    def hold_pilot(self) -> Census:
        """Read a few pieces spread over the input, and keep them until the read."""
        positions, runner = self._pilot_positions(), self._runner
        self._meter.start_round("pilot", len(positions))
        held = runner.keep([self._batches[k] for k in positions])
        self._held = dict(zip(positions, held, strict=True))
        count = Task(count_batch, self._source.roles.target_is_labels)
        census: Census = add_up([runner.defer(count, batch) for batch in held], runner)
        return census

    def give_way_to_caching(self) -> None:
        """Unless the rows are not to be cached, or would not fit."""
        if self._may_cache and self._fits:
            self._meter.partial_reads += self.pilot_fraction
            raise WorthCachingError

    @property
    def _fits(self) -> bool:
        return self._runner.can_cache(self._source.bytes_to_cache or 0)

    @property
    def pilot_fraction(self) -> float:
        return len(self._held) / self.n_pieces

    def examine_pilot(self, examine: Examine, share: float = 0.0) -> Findings:
        """Of the held pieces, and others to make up this share. Chances are among those rows."""
        positions = self._examined(share)
        self._meter.partial_reads += (len(positions) - len(self._held)) / self.n_pieces
        level = self._branches(self._task(examine), self._batches, positions, self._held)
        found: Findings = add_up(level, self._runner)
        self._meter.bytes_sent += count_bytes(found.sample)
        return found

    def _examined(self, share: float) -> list[int]:
        n_rest, held = self.n_pieces - len(self._held), np.array(sorted(self._held))
        count = max(round(share * self.n_pieces) - len(held), 0)
        places = ((np.arange(count) + 0.5) * n_rest / max(count, 1)).astype(int)
        more = places + np.searchsorted(held - np.arange(len(held)), places, "right")
        return sorted([*self._held, *more.tolist()])

    def count_classes_if_uneven(self, schema: Schema, pilot: Findings) -> None:
        """In every piece, if a sample of the pilot shows that its pieces differ in them."""
        if self._class_totals is not None or len(schema.classes or ()) != 2 or not pilot.sample:
            return
        classes = np.concatenate([schema.target(batch.vectors["y"]) for batch, _ in pilot.sample])
        source, runner = target_alone(self._source), self._runner
        if source is None or not are_uneven(classes, len(self._held)):
            return
        batches = on_each(Task(clean, source.roles), pair(source, runner)[0], runner)
        level = self._branches(Task(totals_by_piece, schema), batches, range(len(batches)), {})
        self._meter.start_round("counting classes", len(level))
        own, whole = (s.table.bytes_to_read(s.column_names) for s in (source, self._source))
        self._meter.partial_reads += (own or 0.0) / (whole or 1.0)
        self._class_totals = np.array(add_up(level, runner))

    def class_factors(self, share: float = 0.0) -> Array | None:
        """If they were counted, weights that give the examined pieces the classes' true shares."""
        if self._class_totals is None:
            return None
        own, totals = self._class_totals[self._examined(share)].sum(0), self._class_totals.sum(0)
        return totals / totals.sum() * own.sum() / own if own.all() else None

    def sample_pilot(self, chance: float) -> Findings:
        """Some of the pilot's rows, with their chances among all rows."""
        found, share = self.examine_pilot(EvenDraw(chance, self._layout.seed)), self.pilot_fraction
        return replace(found, sample=tuple((rows, p * share) for rows, p in found.sample))

    def _pilot_positions(self) -> list[int]:
        n_bytes = self._source.table.estimate_bytes(self._source.column_names)
        most = _MOST_PILOT_PIECES_OF_UNKNOWN_SIZE
        if n_bytes is not None:
            most = min(int(self.n_pieces * _MOST_PILOT_BYTES / max(n_bytes, 1)), _MOST_PILOT_PIECES)
        count = max(min(math.ceil(_PILOT_FRACTION * self.n_pieces), most), _FEWEST_PILOT_PIECES)
        count = min(count, self.n_pieces)
        # Evenly spaced from a random start, so that sorted input shows its whole range.
        first = stream(self._layout.seed, "pilot pieces").random()
        return [int((first + k) * self.n_pieces / count) for k in range(count)]

    def read(self, examine: Examine, most_bytes: MostBytes | None = None) -> Findings:
        """With ``most_bytes``, which bounds them, the sums by cluster are kept on the workers."""
        runner, n_pieces, keeps = self._runner, self.n_pieces, most_bytes is not None
        task = self._task(examine, with_checksums=self._needs_checksums, keeps_scores=keeps)
        level = self._branches(task, self._batches, range(n_pieces), self._held, most_bytes)
        self._meter.start_round("reading", len(level))
        found, scores = (
            (add_up(level, runner), ())
            if most_bytes is None
            else add_and_keep(level, most_bytes, runner, self._meter)
        )
        self._held = {}
        self._meter.data_reads += 1
        self._meter.bytes_sent += count_bytes((examine, found.sums), self.n_pieces)
        self._meter.bytes_sent += count_bytes(found.sample)
        check_unchanged(found.checksums, self._checksums or found.checksums)
        self._checksums = found.checksums
        return replace(cast(Findings, found), scores=scores)

    @property
    def _needs_checksums(self) -> bool:
        return not self._source.table.notices_changes

    def _branches(
        self,
        task: Task,
        batches: Sequence[Any],
        positions: Sequence[int],
        held: Mapping[int, Any],
        most_bytes: MostBytes | None = None,
    ) -> list[Any]:
        n_threads = count_threads() if len(positions) > fewest_tasks(1) else 1
        most = max(len(positions) // fewest_tasks(n_threads), 1)
        size = 1 << (most.bit_length() - 1)
        if most_bytes is not None:
            size = most_merged(len(positions), most_bytes, most)
        return branches(task, batches, positions, held, size, self._runner)

    def _task(
        self, examine: Examine, *, with_checksums: bool = False, keeps_scores: bool = False
    ) -> Task:
        roles = self._source.roles
        arguments = (roles.target_is_labels, roles.sought, with_checksums, keeps_scores)
        return Task(_findings, examine, *arguments)

    def engine(self, schema: Schema, census: Census) -> Engine:
        """For any further rounds, each of which reads the input again."""
        runner, meter, layout, batches = self._runner, self._meter, self._layout, self._batches
        lengths, n_read = census.lengths, self.n_pieces - census.lengths.count(0)

        @cache
        def uncached() -> list[Any]:
            pieces = on_each(Task(schema.shard), batches, runner)
            return split_lazily(pieces, lengths, layout, runner)

        @cache
        def cached_if_they_fit() -> list[Any]:
            if self._fits:
                meter.rounds += 1
                with suppress(CacheFullError):
                    return rereader.keep(uncached(), if_it_fits=True)
            return uncached()

        def for_next_round() -> list[Any]:
            is_due = self._may_cache and meter.data_reads >= _MOST_READS_UNCACHED
            return cached_if_they_fit() if is_due else uncached()

        shards: Sequence[Any] = uncached() if layout.recuts else Later(n_read, for_next_round)
        read = compress(batches, lengths) if self._needs_checksums else ()
        checksums = [runner.defer(Task(checksum), batch) for batch in read]
        expected = tuple(compress(self._checksums or (), lengths))
        is_large = layout.recuts and not (self._needs_checksums or self._fits)
        surplus = read_apart(shards, n_read, layout) if is_large else 0.0
        rereader = Rereader(runner, meter, batches, checksums, expected, surplus)
        return Engine(shards, rereader, meter, is_cached=False)


def _findings(
    batch: Batch,
    position: int,
    examine: Examine,
    has_labels: bool,
    sought: bytes | None,
    with_checksum: bool,
    keeps_scores: bool,
) -> Findings | WithKeyed:
    rows, chances, sums, scores = examine(batch, position)
    sample = ((batch.sample(rows), chances),) if len(rows) else ()
    checksums = (checksum(batch),) if with_checksum else ()
    found = Findings(count_batch(batch, has_labels, sought), checksums, sample, sums)
    return WithKeyed(found, scores or ClusterScores()) if keeps_scores else found


def checksum(batch: Batch) -> int:
    """The same for the rows in any order, since Dask's shuffles and joins keep none."""
    rows = np.ones(len(batch), dtype=np.uint64)
    for values in (batch.numbers, *batch.factors.values(), *batch.vectors.values()):
        rows += _by_row(values)
        # Mixing the bits makes the sum change if two rows swap a value.
        rows ^= rows >> np.uint64(31)
        rows *= np.uint64(0x9E3779B97F4A7C15)
    return int((rows ^ (rows >> np.uint64(31))).sum())


def _by_row(values: Any) -> Array:
    if isinstance(values, Labels) and isinstance(values.values, range):
        return values.codes.astype(np.uint64)
    if isinstance(values, Labels):
        # Each read may number the levels in its own way.
        names = np.array([level_name(value) for value in values.values], dtype=object)
        return np.asarray(pd.util.hash_array(names).take(values.codes))
    if not isinstance(values, np.ndarray):
        values = values @ np.arange(1.0, values.shape[1] + 1)
    bits = values.view(f"u{values.itemsize}") if values.itemsize <= 8 else values.astype(np.uint64)
    if bits.ndim == 1:
        return np.asarray(bits.astype(np.uint64))
    odd = 2 * np.arange(bits.shape[1], dtype=np.uint64) + 1
    return np.asarray(np.einsum("ij,j->i", bits, odd))
