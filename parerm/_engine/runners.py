"""Where tasks run: on one of Dask's schedulers, or one by one in the calling thread."""

import contextvars
import threading
from collections.abc import Sequence
from typing import Any

from dask.sizeof import sizeof

from parerm._engine.capacity import fits_on_machine, projected
from parerm._engine.graph import build_graph
from parerm._engine.meter import Meter
from parerm._engine.schedulers import Get, current_client, local_scheduler, own_threads
from parerm._engine.tasks import CacheFullError, Deferred, Held, Runner, Task
from parerm._engine.threads import run_limited


class InlineRunner:
    """For one shard in memory, or work that already runs inside a task."""

    can_spill = False

    def __init__(self, meter: Meter | None = None) -> None:
        self._meter = meter or Meter()

    def defer(self, task: Task, *inputs: Any) -> Any:
        return task(*inputs)

    def place(self, items: Sequence[Any]) -> list[Any]:
        return list(items)

    def keep(
        self, references: Sequence[Any], watched: Sequence[Any] = (), *, if_it_fits: bool = False
    ) -> list[Any]:
        return list(references)

    def compute(self, references: Sequence[Any], watched: Sequence[Any] = ()) -> list[Any]:
        for _ in self._meter.to_watch(watched):
            self._meter.task_done()
        return list(references)

    def can_cache(self, n_bytes: float) -> bool:
        return fits_on_machine(n_bytes)


class ThreadRunner:
    """One of Dask's schedulers for a single machine: by default, threads in this process."""

    can_spill = False

    def __init__(self, meter: Meter, get: Get | None = None, *, in_process: bool = True) -> None:
        self._meter, self._get, self._in_process = meter, get, in_process

    def defer(self, task: Task, *inputs: Any) -> Any:
        return Deferred(Task(run_limited, task), *inputs)

    def place(self, items: Sequence[Any]) -> list[Any]:
        return [Held(item) for item in items]

    def keep(
        self, references: Sequence[Any], watched: Sequence[Any] = (), *, if_it_fits: bool = False
    ) -> list[Any]:
        return self.place(self._run(references, watched, if_it_fits))

    def compute(self, references: Sequence[Any], watched: Sequence[Any] = ()) -> list[Any]:
        return self._run(references, watched, if_it_fits=False)

    def can_cache(self, n_bytes: float) -> bool:
        return fits_on_machine(n_bytes)

    def _run(
        self, references: Sequence[Any], watched: Sequence[Any], if_it_fits: bool
    ) -> list[Any]:
        count, gate = len(references), _Gate()
        wanted = [*references, *self._meter.to_watch(watched)]
        graph, keys = build_graph(wanted, lambda t: (gate.run, t) if self._in_process else (t,))
        shown, weighed = set(keys[count:]), set(keys[:count] if if_it_fits else ())
        sizes: list[int] = []

        def after_task(key: Any, result: Any, *_: Any) -> None:
            if key in shown:
                self._meter.task_done()
            if key in weighed:
                sizes.append(sizeof(result))
                if not self.can_cache(projected(sizes, count)):
                    raise CacheFullError

        # Without callbacks of ours, any that the user has registered with Dask are called.
        callbacks = [(None, None, None, after_task, None)] if shown or weighed else None
        try:
            return list((self._get or own_threads())(graph, keys[:count], callbacks=callbacks))
        except Exception:
            gate.close()
            raise


class _Gate:
    """Dask leaves tasks running when one fails, and they would hold memory and the BLAS limit."""

    def __init__(self) -> None:
        self._change = threading.Condition()
        self._n_running, self._is_open = 0, True
        self._context = contextvars.copy_context()  # which holds NumPy's error state, for one

    def run(self, task: Task, *inputs: Any) -> Any:
        with self._change:
            if not self._is_open:
                return None
            self._n_running += 1
        try:
            return self._context.copy().run(task, *inputs)
        finally:
            with self._change:
                self._n_running -= 1
                self._change.notify_all()

    def close(self) -> None:
        """Start no more tasks, and wait for those that run."""
        with self._change:
            self._is_open = False
            self._change.wait_for(lambda: not self._n_running)


def choose_runner(meter: Meter, *, single_task: bool = False) -> Runner:
    """What Dask's ``scheduler`` setting names, unless a round is one task and needs none."""
    client = current_client()
    if client is None and single_task:
        return InlineRunner(meter)
    if client is None:
        get, in_process = local_scheduler(meter.at_close)
        return ThreadRunner(meter, get, in_process=in_process)
    from parerm._engine.cluster import ClusterRunner

    return ClusterRunner(client, meter)
