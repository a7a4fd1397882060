"""Shards that are read anew in every round."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from parerm._design import Sparse
from parerm._engine.meter import Meter
from parerm._engine.tasks import Runner, Task, ancestry
from parerm._shard.rows import Shard
from parerm._typing import Array


class Rereader:
    """A runner that counts the reads of some shards, and refuses them if they have changed.

    Attributes
    ----------
    extra_references : references to compute within the next read, which ``extra_values`` then holds
    """

    def __init__(self, runner: Runner, meter: Meter, shards: Sequence[Any], compare: bool) -> None:
        self._runner, self._meter = runner, meter
        self._shards = list(shards)
        self._identities = set(map(id, shards))
        self._stamps = [runner.defer(Task(stamp), shard) for shard in shards] if compare else []
        self._expected: list[int] | None = None
        self.extra_references: Sequence[Any] = ()
        self.extra_values: list[Any] = []

    def defer(self, task: Task, *inputs: Any) -> Any:
        return self._runner.defer(task, *inputs)

    def place(self, items: Sequence[Any]) -> list[Any]:
        return self._runner.place(items)

    def can_cache(self, n_bytes: float) -> bool:
        return self._runner.can_cache(n_bytes)

    def keep(
        self, references: Sequence[Any], watched: Sequence[Any] = (), *, if_it_fits: bool = False
    ) -> list[Any]:
        if not self._reads(references):
            return self._runner.keep(references, watched, if_it_fits=if_it_fits)
        cached = self._runner.keep([*references, *self._extras()], watched, if_it_fits=if_it_fits)
        self._note(self._runner.compute(cached[len(references) :]))
        return cached[: len(references)]

    def compute(self, references: Sequence[Any], watched: Sequence[Any] = ()) -> list[Any]:
        if not self._reads(references):
            return self._runner.compute(references, watched)
        values = self._runner.compute([*references, *self._extras()], watched)
        self._note(values[len(references) :])
        return values[: len(references)]

    def _reads(self, references: Sequence[Any]) -> bool:
        return any(id(item) in self._identities for item in ancestry(references))

    def _extras(self) -> list[Any]:
        return [*self._stamps, *self.extra_references]

    def _note(self, extras: list[Any]) -> None:
        self._meter.data_reads += 1
        stamps = extras[: len(self._stamps)]
        if self.extra_references:
            self.extra_references, self.extra_values = (), extras[len(stamps) :]
        if self._expected is None:
            self._expected = stamps
        for position, (found, expected) in enumerate(zip(stamps, self._expected, strict=True)):
            if found != expected:
                raise ValueError(
                    f"The input changed between two reads: shard {position:,} holds other rows "
                    "than before. Run again once nothing writes to its files, seed any random "
                    "step, or pass cache=True to read it only once."
                )


def stamp(shard: Shard) -> int:
    """A checksum of the rows in any order, since Dask's shuffles and joins keep none."""
    rows = np.ones(len(shard), dtype=np.uint64)
    given = (shard.target, shard.weights, shard.offset, shard.clusters)
    vectors = [vector for vector in given if vector is not None]
    for part in shard.design.parts:
        is_sparse = isinstance(part, Sparse)
        vectors.append(
            part.matvec(np.arange(1.0, len(part.terms) + 1)) if is_sparse else part.values
        )
    for values in vectors:
        rows += _bit_sums(values)
        # Mixed, so that values cannot trade rows unnoticed.
        rows ^= rows >> np.uint64(31)
        rows *= np.uint64(0x9E3779B97F4A7C15)
    return int((rows ^ (rows >> np.uint64(31))).sum())


def _bit_sums(values: Array) -> Array:
    bits = values.view(f"u{values.itemsize}") if values.itemsize <= 8 else values.astype(np.uint64)
    if bits.ndim == 1:
        return bits.astype(np.uint64)
    odd = 2 * np.arange(bits.shape[1], dtype=np.uint64) + 1
    return np.asarray(np.einsum("ij,j->i", bits, odd))
