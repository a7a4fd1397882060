"""Dask's ``scheduler`` setting, as a client or as a function that computes graphs here."""

import multiprocessing.pool
import os
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import dask
import dask.multiprocessing
from dask import threaded
from dask.base import get_scheduler
from dask.system import CPU_COUNT

# As dask.get: of a graph, keys and options, the values.
Get = Callable[..., Any]

_CLIENT_NAMES = ("distributed", "dask.distributed")
_THREAD_POOLS = (ThreadPoolExecutor, multiprocessing.pool.ThreadPool)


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


def own_threads() -> Get:
    """For work that stays in this process, whatever the setting. It may be synchronous."""
    if _local_setting() is dask.get:
        return dask.get  # type: ignore[no-any-return]
    # Not Dask's default pool, which a forked child inherits without its threads.
    size = dask.config.get("num_workers", None) or CPU_COUNT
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
