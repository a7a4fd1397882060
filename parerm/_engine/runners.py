"""Where tasks run: in the calling thread, or on what Dask's ``scheduler`` setting names."""

import contextvars
import multiprocessing.pool
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import dask
import dask.multiprocessing
from dask import threaded
from dask.base import get_scheduler
from dask.sizeof import sizeof
from dask.system import CPU_COUNT

from parerm._engine.capacity import fits_on_machine, projected
from parerm._engine.graph import build_graph
from parerm._engine.meter import Meter
from parerm._engine.tasks import CacheFullError, Deferred, Held, Runner, Task
from parerm._engine.threads import run_limited

# As dask.get: of a graph, keys and options, the values.
Get = Callable[..., Any]
_CLIENT_NAMES = ("distributed", "dask.distributed")
_THREAD_POOLS = (ThreadPoolExecutor, multiprocessing.pool.ThreadPool)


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


_given: contextvars.ContextVar[Runner | None] = contextvars.ContextVar("runner", default=None)


@contextmanager
def running_on(runner: Runner) -> Iterator[None]:
    """For a fit that is one of many, and so does not choose its runner."""
    token = _given.set(runner)
    try:
        yield
    finally:
        _given.reset(token)


def choose_runner(meter: Meter, *, single_task: bool = False) -> Runner:
    """What Dask's ``scheduler`` setting names, unless a round is one task and needs none."""
    if (given := _given.get()) is not None:
        return given
    client = current_client()
    if client is None and single_task:
        return InlineRunner(meter)
    if client is None:
        get, in_process = local_scheduler(meter.at_close)
        return ThreadRunner(meter, get, in_process=in_process)
    from parerm._engine.cluster import ClusterRunner

    return ClusterRunner(client, meter)


class _Pools(threading.local):
    """Each thread has its own, so that a fit inside a task never waits for that task's thread."""

    def __init__(self) -> None:
        self.by_size: dict[int, Executor] = {}


_pools = _Pools()

_inherited_clients: weakref.WeakSet[Any] = weakref.WeakSet()


def _configured_client() -> Any:
    # There can be no client unless someone has imported distributed, which is slow to import.
    distributed = sys.modules.get("distributed")
    if distributed is None:
        return None
    setting = dask.config.get("scheduler", None)
    if not setting or (isinstance(setting, str) and setting.lower() in _CLIENT_NAMES):
        with suppress(ValueError):
            return distributed.get_client()
    owner = getattr(setting, "__self__", setting)  # client.get stands for its client
    return owner if isinstance(owner, distributed.Client) else None


def current_client() -> Any:
    """The client that the setting asks for, or else by default the current one, if any."""
    client = _configured_client()
    if client is None or client in _inherited_clients:
        return None
    if client.asynchronous:
        raise ValueError(
            "The current Dask Client is asynchronous, and waiting for it would block its event "
            "loop for ever. Use a Client without asynchronous=True, or run on this machine within "
            'dask.config.set(scheduler="threads").'
        )
    return client


def _local_setting() -> Any:
    """An executor, or a function like ``dask.get``. A client leaves this machine its threads."""
    setting = dask.config.get("scheduler", None)
    is_client_name = isinstance(setting, str) and setting.lower() in _CLIENT_NAMES
    if is_client_name or _configured_client() is not None:
        return threaded.get
    if isinstance(setting, Executor):
        return setting
    get = get_scheduler(scheduler=setting) if setting else threaded.get
    pool = dask.config.get("pool", None)
    return pool if pool is not None and get in (threaded.get, dask.multiprocessing.get) else get


def count_own_threads() -> int:
    return 1 if _local_setting() is dask.get else dask.config.get("num_workers", None) or CPU_COUNT


def own_threads() -> Get:
    """For work that stays in this process, whatever the setting. It may be synchronous."""
    if _local_setting() is dask.get:
        return dask.get  # type: ignore[no-any-return]
    # Not Dask's default pool, which a forked child inherits without its threads.
    size = count_own_threads()
    if size not in _pools.by_size:
        _pools.by_size[size] = ThreadPoolExecutor(size, "parerm")
    return partial(threaded.get, pool=_pools.by_size[size])


def local_scheduler(cleanup: ExitStack) -> tuple[Get, bool]:
    """What computes graphs without a client, and whether its tasks run in this process."""
    setting = _local_setting()
    if setting in (threaded.get, dask.get):
        return own_threads(), True
    if isinstance(setting, _THREAD_POOLS):
        return partial(threaded.get, pool=setting), True
    if setting is dask.multiprocessing.get:
        # Dask would start new processes for every round. These start with the first task.
        size = dask.config.get("num_workers", None) or CPU_COUNT
        setting = ProcessPoolExecutor(size, dask.multiprocessing.get_context())
        cleanup.callback(setting.shutdown, cancel_futures=True)
    if callable(setting):
        return setting, False
    # Without fusing, which would rename the tasks that progress is counted by.
    return partial(dask.multiprocessing.get, pool=setting, optimize_graph=False), False


def compute_collection(collection: Any) -> Any:
    """As its ``compute``, but on the scheduler that a fit would use."""
    with ExitStack() as cleanup:
        return collection.compute(scheduler=current_client() or local_scheduler(cleanup)[0])


def _after_fork() -> None:
    """The threads behind the parent's pools and client do not exist in the child."""
    global _pools
    _pools = _Pools()
    if (distributed := sys.modules.get("distributed")) is not None:
        with suppress(ValueError, AttributeError):  # no client, or an import under way
            _inherited_clients.add(distributed.Client.current())
        setting = dask.config.get("scheduler", None)
        if setting and not isinstance(setting, str) and (client := _configured_client()):
            _inherited_clients.add(client)


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_after_fork)


def count_threads() -> int:
    """How many tasks may run at once."""
    client = current_client()
    return max(sum(client.nthreads().values()), 1) if client else int(CPU_COUNT)
