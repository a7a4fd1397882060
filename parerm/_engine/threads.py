"""One BLAS thread for each task: faster beside other tasks, and the same bits anywhere."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import threadpoolctl


class _Limit:
    """A limit on some libraries, which lasts until its last holder leaves."""

    def __init__(self) -> None:
        self.n_holders = 0
        self._limiter: Any = None

    def acquire(self, libraries: Any) -> None:
        if not self.n_holders:
            with _in_control():
                self._limiter = libraries.limit(limits=1)
        self.n_holders += 1

    def release(self) -> None:
        self.n_holders -= 1
        if not self.n_holders:
            with _in_control():
                self._limiter.restore_original_limits()


class _ThreadLimit(threading.local, _Limit):
    """For libraries whose limit binds only the thread that sets it."""


_lock = threading.Lock()
_process_limit, _thread_limit = _Limit(), _ThreadLimit()


@cache
def _libraries() -> tuple[Any, Any]:
    """The BLAS libraries that have one limit for the process, and those with one a thread."""
    # SciPy brings its own BLAS, which must be loaded to be found.
    import scipy.linalg  # noqa: F401

    blas = threadpoolctl.ThreadpoolController().select(user_api="blas")
    paths: dict[bool, list[str]] = {False: [], True: []}
    for library in blas.info():
        paths[_is_per_thread(library)].append(library["filepath"])
    return blas.select(filepath=paths[False]), blas.select(filepath=paths[True])


def _is_per_thread(library: dict[str, Any]) -> bool:
    if tuple(map(int, threadpoolctl.__version__.split(".")[:2])) < (3, 7):
        return False
    if library["internal_api"] == "openblas":
        return library["threading_layer"] == "openmp" and sys.platform != "win32"
    return bool(library["internal_api"] == "mkl")


@contextmanager
def _in_control() -> Iterator[None]:
    """From 3.8, threadpoolctl lets only the first thread that limits OpenBLAS do so again."""
    clear = getattr(threadpoolctl.OpenBLASController, "clear_controlling_thread", lambda force: 0)
    clear(force=True)
    try:
        yield
    finally:
        clear(force=True)


@contextmanager
def single_blas_thread() -> Iterator[None]:
    """Limit BLAS until the last holder leaves.

    Most limits are process-wide, and plain contexts that overlap would leave them stuck.
    """
    with _lock:
        process_wide, per_thread = _libraries()
        _process_limit.acquire(process_wide)
        _thread_limit.acquire(per_thread)
    try:
        yield
    finally:
        with _lock:
            _thread_limit.release()
            _process_limit.release()


def run_limited(*arguments: Any) -> Any:
    """Call the last argument on the others."""
    with single_blas_thread():
        return arguments[-1](*arguments[:-1])


def _after_fork() -> None:
    """Only the forking thread lives on, so the others will never release what they held."""
    global _lock
    _lock = threading.Lock()
    while _process_limit.n_holders > _thread_limit.n_holders:
        _process_limit.release()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_after_fork)
