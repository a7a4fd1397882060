"""The first read of input that is not cached, made before its levels and classes are known."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from parerm._columns import Labels, level_name
from parerm._data.batch import Batch
from parerm._data.census import Census, count_batch
from parerm._data.schema import Schema
from parerm._data.source import Source
from parerm._data.split import Layout, read_apart, split_lazily
from parerm._engine.meter import Meter
from parerm._engine.shards import Engine, Rereader, check_unchanged
from parerm._engine.tasks import Runner, Task, add_up
from parerm._memory import count_bytes
from parerm._random import stream
from parerm._typing import Array

_PILOT_FRACTION = 0.04
_FEWEST_PILOT_PIECES = 2
# The pilot's pieces are held until the read, so that they are not decoded twice.
_MOST_PILOT_BYTES = 256e6
_MOST_PILOT_PIECES = 128
_MOST_PILOT_PIECES_OF_UNKNOWN_SIZE = 8

# From a batch and its position: the rows to keep, their chances, and any sums that add.
Examine: TypeAlias = Callable[[Batch, int], tuple[Array, Array, Any]]


@dataclass(frozen=True)
class Findings:
    """What a read of some pieces found.

    Attributes
    ----------
    sample : rows of each piece with their chances, not yet coded
    sums : the total of the pieces' sums, or None if any piece had none
    """

    census: Census
    checksums: tuple[int, ...]
    sample: tuple[tuple[Batch, Array], ...]
    sums: Any

    def __add__(self, other: Findings) -> Findings:
        with np.errstate(over="ignore", invalid="ignore"):
            sums = None if self.sums is None or other.sums is None else self.sums + other.sums
        checksums, sample = self.checksums + other.checksums, self.sample + other.sample
        return Findings(self.census + other.census, checksums, sample, sums)

    def __sizeof__(self) -> int:
        return count_bytes(self)


@dataclass(frozen=True)
class EvenDraw:
    """Every row has the same chance, and no sums are formed."""

    chance: float
    seed: int

    def __call__(self, batch: Batch, position: int) -> tuple[Array, Array, None]:
        rows = np.flatnonzero(stream(self.seed, "even", position).random(len(batch)) < self.chance)
        return rows, np.full(len(rows), min(self.chance, 1.0)), None


class Survey:
    """``batches`` has a reference for each piece of the source."""

    def __init__(
        self, source: Source, layout: Layout, batches: list[Any], runner: Runner, meter: Meter
    ) -> None:
        self._source, self._layout, self._batches = source, layout, batches
        self._runner, self._meter = runner, meter
        self._held: dict[int, Any] = {}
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

    @property
    def pilot_fraction(self) -> float:
        return len(self._held) / self.n_pieces

    def examine_pilot(self, examine: Examine, share: float = 0.0) -> Findings:
        """Of the held pieces, and others to make up this share. Chances are among those rows."""
        rest = [k for k in range(self.n_pieces) if k not in self._held]
        count = max(round(share * self.n_pieces) - len(self._held), 0)
        more = [rest[int((k + 0.5) * len(rest) / count)] for k in range(count)]
        self._meter.partial_reads += count / self.n_pieces
        return self._examine(sorted([*self._held, *more]), examine, with_checksums=False)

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

    def read(self, examine: Examine) -> Findings:
        self._meter.start_round("reading", self.n_pieces)
        found = self._examine(range(self.n_pieces), examine, with_checksums=self._needs_checksums)
        self._held = {}
        self._meter.data_reads += 1
        self._meter.bytes_sent += self.n_pieces * count_bytes((examine, found.sums))
        check_unchanged(found.checksums, self._checksums or found.checksums)
        self._checksums = found.checksums
        return found

    @property
    def _needs_checksums(self) -> bool:
        return not self._source.table.notices_changes

    def _examine(
        self, positions: Sequence[int], examine: Examine, *, with_checksums: bool
    ) -> Findings:
        runner, roles = self._runner, self._source.roles
        task = Task(_findings, examine, roles.target_is_labels, roles.sought, with_checksums)
        numbered = (
            runner.defer(Task(_numbered, k), self._held.get(k, self._batches[k])) for k in positions
        )
        found: Findings = add_up([runner.defer(task, item) for item in numbered], runner)
        self._meter.bytes_sent += count_bytes(found.sample)
        return found

    def engine(self, schema: Schema, census: Census) -> Engine:
        """For any further rounds, each of which reads the input again."""
        runner, code = self._runner, Task(schema.shard)
        pieces = [runner.defer(code, batch) for batch in self._batches]
        shards = split_lazily(pieces, census.lengths, self._layout, runner)
        read = list(compress(self._batches, census.lengths))
        checksums = [runner.defer(Task(checksum), batch) for batch in read if self._needs_checksums]
        expected = tuple(compress(self._checksums or (), census.lengths))
        n_bytes = self._source.table.estimate_bytes(self._source.column_names)
        is_large = not self._needs_checksums and not runner.can_cache(n_bytes or 0)
        surplus = read_apart(shards, len(read), self._layout) if is_large else 0.0
        rereader = Rereader(runner, self._meter, read, checksums, expected, surplus)
        return Engine(shards, rereader, self._meter, is_cached=False)


def _numbered(batch: Batch, position: int) -> tuple[Batch, int]:
    return batch, position


def _findings(
    numbered: tuple[Batch, int],
    examine: Examine,
    has_labels: bool,
    sought: bytes | None,
    with_checksum: bool,
) -> Findings:
    batch, position = numbered
    rows, chances, sums = examine(batch, position)
    # The census already has the extents, whose histograms may be larger than the sample.
    sample = ((replace(batch.take(rows), extents={}), chances),) if len(rows) else ()
    checksums = (checksum(batch),) if with_checksum else ()
    return Findings(count_batch(batch, has_labels, sought), checksums, sample, sums)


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
