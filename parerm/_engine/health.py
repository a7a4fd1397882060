"""Notice a cluster that is too short of memory to finish, where Dask would go on for ever."""

import time
from collections import Counter
from collections.abc import Mapping
from typing import Any

MEMORY_ADVICE = (
    "The usual cause is too little memory: give each thread more, use more shards, or pass "
    "cache=False (--cache never). Unpack a large compressed file, unless it is gzip."
)

_MOST_RESTARTS = 3
_MOST_PAUSED_SECONDS = 30.0
_LOOK_SECONDS = 1.0
# A look costs the scheduler some time for each worker.
_WORKERS_A_SECOND = 100


class Health:
    """Dask gives up on a task that kills its workers, but not when it is another task each time."""

    def __init__(self) -> None:
        self._by_nanny: dict[str, str] = {}
        self._interval = _LOOK_SECONDS
        self.note_progress()

    def note_progress(self) -> None:
        self._restarts: Counter[str] = Counter()
        self._looked = self._worked = time.monotonic()

    @property
    def is_due(self) -> bool:
        return time.monotonic() > self._looked + self._interval

    def check(self, workers: Mapping[str, Mapping[str, Any]]) -> None:
        """``workers`` are as in ``Client.scheduler_info``."""
        self._looked = time.monotonic()
        self._interval = max(_LOOK_SECONDS, len(workers) / _WORKERS_A_SECOND)
        # A lost host takes its nanny with it, so that is no restart, however often it happens.
        for address, worker in workers.items():
            nanny = worker.get("nanny") or address
            self._restarts[nanny] += self._by_nanny.get(nanny, address) != address
            self._by_nanny[nanny] = address
            if self._restarts[nanny] >= _MOST_RESTARTS:
                raise OSError(
                    f"The worker of {nanny} died {_MOST_RESTARTS} times in one round, with a limit "
                    f"of {(worker['memory_limit'] or 0) / 1e6:,.0f} MB. {MEMORY_ADVICE}"
                )
        if not (workers and all(map(_is_stuck, workers.values()))):
            self._worked = self._looked
        elif self._looked > self._worked + _MOST_PAUSED_SECONDS:
            raise OSError(
                f"Every worker has been paused for {_MOST_PAUSED_SECONDS:.0f} s with its memory "
                f"full, and runs nothing that could free any. {MEMORY_ADVICE}"
            )


def _is_stuck(worker: Mapping[str, Any]) -> bool:
    counts = worker["metrics"].get("task_counts", {})
    return worker["status"] == "paused" and not (
        counts.get("executing") or counts.get("long-running")
    )
