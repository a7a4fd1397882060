"""A cluster for the command line. Dask is imported only once one is asked for."""

import logging
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

_WORKER_ENVIRONMENT = "distributed.nanny.pre-spawn-environ"
# With Dask's setting, glibc hands every array of over 128 KB back to the system, and page faults
# take a third of a study's time.
_REUSED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": 32 * 2**20, "MALLOC_TRIM_THRESHOLD_": 64 * 2**20}


def count_cores() -> int:
    """Those that this process may use, within any container's limit."""
    from dask.system import CPU_COUNT

    return int(CPU_COUNT)


@contextmanager
def _interrupts_held() -> Iterator[None]:
    """Ctrl-C reaches every process of the terminal. Those started here never hear it."""
    if sys.platform == "win32":
        yield
        return
    from multiprocessing import resource_tracker

    resource_tracker.ensure_running()  # starting it later would lift the mask
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _worker_environment() -> dict[str, Any]:
    """The two thresholds work together, so a user who has set either gets neither of ours."""
    import dask

    settings = dict(dask.config.get(_WORKER_ENVIRONMENT))
    defaults = dask.config.get(_WORKER_ENVIRONMENT, config=dask.config.merge(*dask.config.defaults))
    own = {*os.environ, *dask.config.get("distributed.nanny.environ")}
    is_chosen = any(n in own or settings.get(n) != defaults.get(n) for n in _REUSED_MEMORY)
    return settings if is_chosen else settings | _REUSED_MEMORY


def _client_of(address: Any, timeout: Any) -> Any:
    from distributed import Client

    class ClosedOnFailure(Client):  # type: ignore[misc]
        """Left to the garbage collector, a failed client can deadlock the next one's start."""

        def start(self, **options: Any) -> None:
            try:
                super().start(**options)
            except Exception:
                self.close()
                raise

    return ClosedOnFailure(address, timeout=timeout, set_as_default=False)


@contextmanager
def connected(workers: int | None, scheduler: str | None) -> Iterator[None]:
    """Make a client current: of this many new processes, or else of that scheduler."""
    import dask
    from distributed import LocalCluster

    with ExitStack() as stack:
        # The client logs a traceback for a lost scheduler, which the fit's own error names.
        logger = logging.getLogger("distributed.client")
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.CRITICAL)
        address: Any = scheduler
        if workers:
            environment = _worker_environment()
            # Dask leaves them in this process, where a later cluster would take them as the user's.
            for name in environment.keys() - os.environ.keys():
                stack.callback(os.environ.pop, name, None)
            with _interrupts_held(), dask.config.set({_WORKER_ENVIRONMENT: environment}):
                cluster = LocalCluster(
                    n_workers=workers,
                    threads_per_worker=1,
                    host="127.0.0.1",
                    dashboard_address="127.0.0.1:0",
                    silence_logs=logging.CRITICAL,
                )
                address = stack.enter_context(cluster)
        # Dask's default is long to wait for a mistyped address; a user's own setting stands.
        timeout = dask.config.get("distributed.comm.timeouts.connect")
        timeout = 5 if scheduler and timeout == "30s" else timeout
        try:
            client = _client_of(address, timeout)
        except (OSError, RuntimeError) as error:
            raise OSError(
                f"No Dask scheduler answered at {scheduler} ({error.__cause__ or error}). Check "
                "the address, that `dask scheduler` runs there, and any TLS settings."
            ) from None
        stack.callback(client.close)
        stack.enter_context(client.as_current())
        yield
