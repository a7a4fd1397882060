"""Shards that are read anew in every round."""

from collections.abc import Sequence
from typing import Any

from parerm._engine.meter import Meter
from parerm._engine.tasks import Runner, Task, ancestry


class Rereader:
    """A runner that counts the reads of some pieces, and refuses them if they have changed.

    ``checksums`` are references, computed in each read, whose values must be the ``expected``.
    ``surplus`` is the share of the pieces that each read takes twice.
    """

    def __init__(
        self,
        runner: Runner,
        meter: Meter,
        pieces: Sequence[Any],
        checksums: Sequence[Any] = (),
        expected: Sequence[int] = (),
        surplus: float = 0.0,
    ) -> None:
        self._runner, self._meter = runner, meter
        self.can_spill = runner.can_spill
        self._pieces = {id(piece): piece for piece in pieces}
        self._checksums, self._expected, self._surplus = checksums, expected, surplus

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
        cached = self._runner.keep([*references, *self._checksums], watched, if_it_fits=if_it_fits)
        self._note(self._runner.compute(cached[len(references) :]))
        return cached[: len(references)]

    def compute(self, references: Sequence[Any], watched: Sequence[Any] = ()) -> list[Any]:
        if not self._reads(references):
            return self._runner.compute(references, watched)
        values = self._runner.compute([*references, *self._checksums], watched)
        self._note(values[len(references) :])
        return values[: len(references)]

    def _reads(self, references: Sequence[Any]) -> bool:
        return any(id(item) in self._pieces for item in ancestry(references))

    def _note(self, checksums: list[int]) -> None:
        self._meter.data_reads += 1
        self._meter.partial_reads += self._surplus
        check_unchanged(checksums, self._expected)


def check_unchanged(checksums: Sequence[int], expected: Sequence[int]) -> None:
    for position, (found, first) in enumerate(zip(checksums, expected, strict=True)):
        if found != first:
            raise ValueError(
                f"The input changed between two reads: shard {position:,} holds other rows "
                "than before. Run again once nothing writes to its files, seed any random "
                "step, or pass cache=True to read it only once."
            )
