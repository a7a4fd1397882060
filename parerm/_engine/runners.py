"""Where tasks run: on Dask (a cluster or threads), or one by one in the calling thread."""

from __future__ import annotations

import sys
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import dask

from parerm._data.tasks import Runner, Task, defer
from parerm._engine.meter import Meter
from parerm._engine.threads import single_blas_thread


class InlineRunner:
    """For one shard in memory, or work that already runs inside a task."""

    def __init__(self, meter: Meter | None = None) -> None:
        self._meter = meter or Meter()

    def defer(self, task: Task, *inputs: Any) -> Any:
        return task(*inputs)

    def place(self, items: Sequence[Any]) -> list[Any]:
        return list(items)

    def keep(self, references: Sequence[Any], watched: Sequence[Any] = ()) -> list[Any]:
        return list(references)

    def compute(self, references: Sequence[Any], watched: Sequence[Any] = ()) -> list[Any]:
        for _ in watched:
            self._meter.task_done()
        return list(references)


class DaskRunner:
    """The current ``distributed.Client`` if there is one, and otherwise Dask's threads."""

    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self.client = current_client()

    def defer(self, task: Task, *inputs: Any) -> Any:
        return defer(Task(_run_limited, task), *inputs)

    def place(self, items: Sequence[Any]) -> list[Any]:
        if self.client is None:
            return [
                dask.delayed(item, name=f"parerm-rows-{uuid.uuid4().hex}", traverse=False)
                for item in items
            ]
        return list(self.client.scatter(list(items), hash=False))

    def keep(self, references: Sequence[Any], watched: Sequence[Any] = ()) -> list[Any]:
        self._follow(watched)
        return list(dask.persist(*references, **self._options(watched)))

    def compute(self, references: Sequence[Any], watched: Sequence[Any] = ()) -> list[Any]:
        self._follow(watched)
        return list(dask.compute(*references, **self._options(watched)))

    def _follow(self, watched: Sequence[Any]) -> None:
        if self.client is not None and self._meter.is_shown and watched:
            for future in self.client.compute(list(watched), optimize_graph=False):
                future.add_done_callback(lambda _: self._meter.task_done())

    def _options(self, watched: Sequence[Any]) -> dict[str, Any]:
        options: dict[str, Any] = {"optimize_graph": False, "scheduler": self.client or "threads"}
        if self.client is None and self._meter.is_shown:
            keys = {getattr(reference, "key", None) for reference in watched}

            def after_task(key: Any, *_: Any) -> None:
                if key in keys:
                    self._meter.task_done()

            options["callbacks"] = [(None, None, None, after_task, None)]
        return options


def _run_limited(*arguments: Any) -> Any:
    task: Callable[..., Any] = arguments[-1]
    with single_blas_thread():
        return task(*arguments[:-1])


def current_client() -> Any:
    # There can be no client unless someone has imported distributed, which is slow to import.
    distributed = sys.modules.get("distributed")
    if distributed is None:
        return None
    try:
        return distributed.get_client()
    except ValueError:
        return None


def choose_runner(meter: Meter, *, single_task: bool) -> Runner:
    """Dask, unless a round is one task that would run in this process anyway."""
    runner = DaskRunner(meter)
    return InlineRunner(meter) if single_task and runner.client is None else runner
