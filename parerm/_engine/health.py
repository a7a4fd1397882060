"""Notice a cluster that is too short of memory to finish, where Dask would go on for ever."""

import time
from collections.abc import Mapping
from typing import Any

MEMORY_ADVICE = (
    "The usual cause is too little memory: give each thread more, use more shards, or pass "
    "cache=False (--cache never). Unpack a large compressed file, unless it is gzip."
)

_FEWEST_RESTARTS = 3
# So that one faulty host among many stops nothing.
_RESTARTS_A_WORKER = 1.5
_MOST_PAUSED_SECONDS = 30.0
_LOOK_SECONDS = 1.0
# A look costs the scheduler some time for each worker.
_WORKERS_A_SECOND = 100

Worker = Mapping[str, Any]  # as in Client.scheduler_info


class Health:
    """Dask gives up on a task that kills its workers, but not when it is another task each time."""

    def __init__(self) -> None:
        self._by_nanny: dict[str, str] = {}
        self._n_restarts, self._interval = 0, _LOOK_SECONDS
        self._looked = self._worked = time.monotonic()

    def note_progress(self) -> None:
        self._worked = time.monotonic()

    @property
    def is_due(self) -> bool:
        return time.monotonic() > self._looked + self._interval

    def check(self, workers: Mapping[str, Worker]) -> None:
        self._looked = time.monotonic()
        self._interval = max(_LOOK_SECONDS, len(workers) / _WORKERS_A_SECOND)
        # A lost host takes its nanny with it, so that is no restart, however often it happens.
        for address, worker in workers.items():
            nanny = worker.get("nanny") or address
            self._n_restarts += self._by_nanny.get(nanny, address) != address
            self._by_nanny[nanny] = address
        if self._n_restarts >= max(_FEWEST_RESTARTS, _RESTARTS_A_WORKER * len(self._by_nanny)):
            raise OSError(
                f"Workers have died and restarted {self._n_restarts:,} times. {MEMORY_ADVICE}"
            )
        if not _are_stuck(list(workers.values())):
            self._worked = self._looked
        elif self._looked > self._worked + _MOST_PAUSED_SECONDS:
            raise OSError(
                "Workers have paused with their memory full, and nothing has run for "
                f"{_MOST_PAUSED_SECONDS:.0f} s. {MEMORY_ADVICE}"
            )


def _are_stuck(workers: list[Worker]) -> bool:
    """Whether work waits for paused workers, and nothing runs that could free their memory."""
    paused = [worker for worker in workers if worker["status"] == "paused"]
    is_waiting = len(paused) == len(workers) > 0 or any(_has(w, "ready") for w in paused)
    return is_waiting and not any(_has(w, "executing") for w in workers)


def _has(worker: Worker, state: str) -> bool:
    return bool(worker["metrics"].get("task_counts", {}).get(state))
