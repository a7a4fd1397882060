"""One BLAS thread for each task: faster beside other tasks, and the same bits anywhere."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

from threadpoolctl import ThreadpoolController

_lock = threading.Lock()
_limits = ExitStack()
_n_holders = 0


@cache
def _controller() -> Any:
    # SciPy brings its own BLAS, which must be loaded to be found.
    import scipy.linalg  # noqa: F401

    return ThreadpoolController()


@contextmanager
def single_blas_thread() -> Iterator[None]:
    """Limit BLAS until the last holder leaves.

    The limit is process-wide, and plain contexts that overlap would leave it stuck.
    """
    global _n_holders
    with _lock:
        if not _n_holders:
            _limits.enter_context(_controller().limit(limits=1, user_api="blas"))
        _n_holders += 1
    try:
        yield
    finally:
        with _lock:
            _n_holders -= 1
            if not _n_holders:
                _limits.close()


def run_limited(*arguments: Any) -> Any:
    """Call the last argument on the others."""
    with single_blas_thread():
        return arguments[-1](*arguments[:-1])
