"""A runner for one machine that keeps values on its disk, as a cluster's workers can."""

from __future__ import annotations

import itertools
import pickle
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import dask

from parerm._engine.meter import Meter
from parerm._engine.tasks import Runner, Task
from parerm._memory import count_bytes

# Smaller values are not worth a file.
_LEAST_BYTES = 10_000


class Spilling:
    """The files are in a folder that only this user can open, and go when the meter is closed."""

    can_spill = True

    def __init__(self, runner: Runner, meter: Meter) -> None:
        self._runner, self._numbers = runner, itertools.count()
        within = dask.config.get("temporary-directory", None)
        folder = tempfile.TemporaryDirectory(prefix="parerm-", dir=within)
        self._folder = Path(meter.at_close.enter_context(folder))

    def defer(self, task: Task, *inputs: Any) -> Any:
        return self._runner.defer(task, *inputs)

    def place(self, items: Sequence[Any]) -> list[Any]:
        return self._runner.place(items)

    def keep(
        self, references: Sequence[Any], watched: Sequence[Any] = (), *, if_it_fits: bool = False
    ) -> list[Any]:
        paths = [self._folder / str(next(self._numbers)) for _ in references]
        pairs = zip(paths, references, strict=True)
        stored = self.compute([self.defer(Task(_stored, path), r) for path, r in pairs], watched)
        return [self.defer(Task(_restored, item)) for item in stored]

    def compute(self, references: Sequence[Any], watched: Sequence[Any] = ()) -> list[Any]:
        return self._runner.compute(references, watched)

    def can_cache(self, n_bytes: float) -> bool:
        return True


def _stored(value: Any, path: Path) -> Any:
    if count_bytes(value) < _LEAST_BYTES:
        return value
    try:
        with path.open("wb") as file:
            pickle.dump(value, file, protocol=5)
    except OSError as error:
        raise OSError(
            f"The rows could not be sorted in the temporary folder {path.parent.parent}: "
            f"{error.strerror}. Set TMPDIR to one with room for them."
        ) from None
    return path


def _restored(stored: Any) -> Any:
    if not isinstance(stored, Path):
        return stored
    with stored.open("rb") as file:
        return pickle.load(file)
