"""Tasks on a ``distributed`` cluster, through the loss of its workers."""

import logging
import pkgutil
import time
import uuid
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TypeVar

import dask
import distributed
from dask.highlevelgraph import HighLevelGraph

from parerm import _version
from parerm._engine.capacity import fits_on_workers, projected
from parerm._engine.graph import build_graph
from parerm._engine.meter import Meter
from parerm._engine.sealing import VERSION_NAME, Sealer, mismatch
from parerm._engine.tasks import CacheFullError, Deferred, Held, Task, ancestry
from parerm._engine.threads import run_limited

T = TypeVar("T")
_MOST_ATTEMPTS = 6
_POLL_SECONDS = 0.1
_PATIENCE_SECONDS = 10.0
_MOST_AWAITED = 64
MEMORY_ADVICE = (
    "The usual cause is too little memory: give each thread more, use more shards, or pass "
    "cache=False (--cache never). Unpack a large compressed file, unless it is gzip."
)
_LIFETIME_ADVICE = (
    "Workers reach their --lifetime before one round ends, with no other to take their results. "
    "Lengthen it, or give several workers a --lifetime-stagger."
)
_FEWEST_RESTARTS = 3
# So that one faulty host among many stops nothing.
_RESTARTS_A_WORKER = 1.5
_MOST_PAUSED_SECONDS = 30.0
_LOOK_SECONDS = 1.0
# A look costs the scheduler some time for each worker.
_WORKERS_A_SECOND = 100
Worker = Mapping[str, Any]  # as in Client.scheduler_info
_MOST_AT_ONCE = 16


class _Placed(Held):
    """A value that was sent to a worker. Dask cannot recompute it, so the driver sends it again."""

    def __init__(self, value: Any) -> None:
        super().__init__(None)
        self.value = value


class _Cached(Held):
    """A result on a worker. Dask recomputes it if it is lost, unless its inputs were placed."""

    def __init__(self, origin: Any) -> None:
        super().__init__(None)
        self.origin = origin


class ClusterRunner:
    """Whatever it leaves on the workers is released when the meter is closed."""

    can_spill = True

    def __init__(self, client: Any, meter: Meter) -> None:
        self._client, self._meter = client, meter
        if client.scheduler is None:
            raise ConnectionError(
                "The current Dask Client is closed, or has lost its scheduler. Connect a new one, "
                "or leave its `with` block to run on this machine's threads."
            )
        self._address = client.scheduler.address
        self._futures: weakref.WeakSet[Any] = weakref.WeakSet()
        self._limits: list[int | None] = []
        self._health = Health(client)
        # Dask batches messages, so releasing these before the next round would delay it by 10 ms.
        self._spent: list[Any] = []
        # Not by a bound method, which would make a cycle with the meter.
        meter.at_close.callback(_release, self._futures)

    def defer(self, task: Task, *inputs: Any) -> Any:
        return Deferred(Task(run_limited, task), *inputs)

    def place(self, items: Sequence[Any]) -> list[Any]:
        placed = [_Placed(item) for item in items]
        self._persevere(lambda: self._restore(placed))
        return placed

    def keep(
        self, references: Sequence[Any], watched: Sequence[Any] = (), *, if_it_fits: bool = False
    ) -> list[Any]:
        futures = self._persevere(lambda: self._run(references, watched, if_it_fits))
        cached = [_Cached(origin) for origin in _from_scratch(references)]
        for item, future in zip(cached, futures, strict=True):
            item.handle = future
        return cached

    def compute(self, references: Sequence[Any], watched: Sequence[Any] = ()) -> list[Any]:
        def attempt() -> list[Any]:
            self._spent = self._run(references, watched)
            return list(self._client.gather(self._spent))

        return self._persevere(attempt)

    def can_cache(self, n_bytes: float) -> bool:
        self._persevere(lambda: None)
        return fits_on_workers(n_bytes, self._limits)

    def _persevere(self, attempt: Callable[[], T]) -> T:
        """Try again for as long as the only trouble is data that died with a worker."""
        with _giving_way():
            for _ in range(_MOST_ATTEMPTS):
                try:
                    self._check_scheduler()
                    while not self._limits:
                        self._meet_workers()
                    result = attempt()
                    self._health.note_progress()
                    return result
                except CancelledError:
                    self._check_scheduler()
                    time.sleep(_POLL_SECONDS)  # the news of what else was lost is on its way
                except CacheFullError:
                    raise
                except distributed.KilledWorker as error:
                    if not self._health.has_retired(error.last_worker.address):
                        raise OSError(
                            f"{error.allowed_failures + 1} workers in a row died on the same "
                            f"shard, the last at {error.last_worker.address}. {MEMORY_ADVICE}"
                        ) from error
                except Exception as error:
                    self._explain(error)
                    raise
        advice = f"If workers keep dying, see their logs. {MEMORY_ADVICE}"
        raise OSError(
            f"The cluster lost or cancelled the same work {_MOST_ATTEMPTS} times. "
            f"{_LIFETIME_ADVICE if self._health.n_renewals else advice} Data that was given to "
            "client.scatter dies with its worker: pass the array or the files themselves."
        )

    def _wait_briefly(self, futures: Sequence[Any], seconds: float) -> None:
        with ExitStack() as stack:
            try:
                distributed.default_client()
            except ValueError:  # wait needs one, and this client came from the scheduler setting
                stack.enter_context(self._client.as_current())
            distributed.wait(futures, timeout=seconds)

    def _meet_workers(self) -> None:
        """Wait for a first worker, and check all that there are."""
        while not (workers := self._client.scheduler_info(n_workers=-1).get("workers")):
            self._await_worker()
        self._check_workers()
        self._health.check(workers)
        self._limits = [worker["memory_limit"] for worker in workers.values()]

    def _await_worker(self) -> None:
        # By a task, since an adaptive cluster starts workers only for tasks that wait.
        self._wait(self._own([self._client.submit(int, key=f"parerm-wake-{uuid.uuid4().hex}")]))

    def _check_workers(self) -> None:
        found = self._client.run(pkgutil.resolve_name, VERSION_NAME, on_error="return")
        # A worker that has just died answers with an OSError, and is no reason to stop.
        wrong = {
            f"the worker {address}": version
            for address, version in found.items()
            if version != _version.__version__ and not isinstance(version, OSError)
        }
        if wrong:
            raise mismatch(wrong, _version.__version__) from None

    def _check_scheduler(self) -> None:
        if self._client.status != "running":
            raise ConnectionError(
                f"The connection to the Dask scheduler at {self._address} was lost, and the work "
                "in progress with it. Connect a new Client to a running scheduler, and fit again."
            ) from None

    def _explain(self, error: Exception) -> None:
        """Raise an error that names the cause, if it lies in the cluster."""
        self._check_scheduler()
        # What a worker cannot unpickle comes back as a plain Exception.
        if isinstance(error, ImportError | AttributeError) or type(error) is Exception:
            self._check_workers()

    def _run(
        self, references: Sequence[Any], watched: Sequence[Any] = (), if_it_fits: bool = False
    ) -> list[Any]:
        """Finished futures for the references."""
        self._restore(references)
        count = len(references)
        futures = self._submit([*references, *self._meter.to_watch(watched)])
        futures, shown, self._spent = futures[:count], futures[count:], []
        try:
            self._wait(futures, shown, if_it_fits)
        except BaseException:
            _release([*futures, *shown])
            raise
        return futures

    def _submit(self, references: Sequence[Any]) -> list[Any]:
        graph, keys = build_graph(references, Sealer(), len(self._limits))
        # Dask would hash a plain graph's arguments as text, at 30 MB a second for each task.
        if not isinstance(graph, HighLevelGraph):
            graph = HighLevelGraph.from_collections(f"parerm-{uuid.uuid4().hex}", graph)
        distinct = list(dict.fromkeys(keys))
        with self._in_span():
            futures = self._own(self._client.get(graph, distinct, sync=False))
        by_key = dict(zip(distinct, futures, strict=True))
        return [by_key[key] for key in keys]

    def _in_span(self) -> Any:
        """Only around a submission, since a Dask frame that is made within a span warns."""
        if self._meter.name is not None and not self._meter.span:
            with distributed.span(f"parerm {self._meter.name}"):
                self._meter.span = {"span": dask.get_annotations()["span"]}
        return dask.annotate(**self._meter.span)

    def _own(self, futures: Sequence[Any]) -> list[Any]:
        self._futures.update(futures)
        return list(futures)

    def _restore(self, references: Sequence[Any]) -> None:
        """Bring back what these references need, and the workers no longer have."""
        held = [item for item in ancestry(references) if isinstance(item, Held)]
        cached = [item for item in held if isinstance(item, _Cached) and _is_gone(item.handle)]
        placed = [item for item in held if isinstance(item, _Placed) and _is_gone(item.handle)]
        if placed:
            for item, future in zip(placed, self._scatter([p.value for p in placed]), strict=True):
                item.handle = future
        if cached:
            for result, future in zip(cached, self._run([k.origin for k in cached]), strict=True):
                result.handle = future

    def _scatter(self, values: list[Any]) -> list[Any]:
        try:
            return self._own(scatter(self._client, values))
        except (OSError, KeyError) as error:
            # The worker that was to take them has died, or all have left or paused.
            self._limits = []
            if isinstance(error, TimeoutError):
                self._await_worker()
            raise CancelledError from error

    def _wait(
        self, futures: list[Any], shown: Sequence[Any] = (), if_it_fits: bool = False
    ) -> None:
        """Until all are finished. Dask's own wait notices neither one error nor a lost client."""
        pending, sizes = futures, list[int]()
        deadline = (started := time.monotonic()) + _PATIENCE_SECONDS
        while pending:
            # A long round is looked at less often, since each look takes the driver's time.
            seconds = min(max((time.monotonic() - started) / 20, _POLL_SECONDS), _LOOK_SECONDS)
            try:
                self._wait_briefly(pending[:_MOST_AWAITED], seconds)
            except TimeoutError as error:
                # Dask leaves it in a cycle, which would keep our callers' rows and files alive.
                error.__traceback__ = None
            self._check_scheduler()
            done, pending = _sorted_out(pending)
            for future in done:
                if future.status == "cancelled":
                    raise CancelledError
                if future.status == "error":
                    future.result()
            shown = self._show(shown, futures)
            if if_it_fits and done:
                with suppress(KeyError):  # one was lost just now, as the next step will find
                    sizes += self._client.nbytes([f.key for f in done], summary=False).values()
                if not fits_on_workers(projected(sizes, len(futures)), self._limits):
                    raise CacheFullError
            if pending and self._health.is_due:
                self._health.check(self._client.scheduler_info(n_workers=-1).get("workers", {}))
            if time.monotonic() > deadline:
                deadline = time.monotonic() + 3 * _PATIENCE_SECONDS
                if not self._client.nthreads():
                    logging.getLogger("parerm").warning(
                        "Waiting for a worker: the scheduler at %s has none.", self._address
                    )

    def _show(self, shown: Sequence[Any], needed: Sequence[Any]) -> list[Any]:
        """Move the progress bar, and let go of results that were held only for its sake."""
        done, pending = _sorted_out(shown)
        for _ in done:
            self._meter.task_done()
        if done:
            _release(set(done).difference(needed))
        return pending


def _sorted_out(futures: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """Those that have ended, well or badly, and those that have not."""
    ended, pending = list[Any](), list[Any]()
    for future in futures:
        is_over = future.status in ("finished", "error", "cancelled")
        (ended if is_over else pending).append(future)
    return ended, pending


def _is_gone(future: Any) -> bool:
    return future is None or future.status in ("cancelled", "error")


def _release(futures: Any) -> None:
    for future in list(futures):
        future.release()


def _from_scratch(references: Sequence[Any]) -> list[Any]:
    """The same recipes without the results kept on the way, so that those can be freed."""
    rewritten: dict[int, Any] = {}
    return [_rewrite(reference, rewritten) for reference in references]


def _rewrite(reference: Any, rewritten: dict[int, Any]) -> Any:
    if isinstance(reference, _Cached):
        return reference.origin
    if isinstance(reference, Deferred) and id(reference) not in rewritten:
        inputs = [_rewrite(item, rewritten) for item in reference.inputs]
        rewritten[id(reference)] = Deferred(reference.task, *inputs)
    return rewritten.get(id(reference), reference)


@contextmanager
def _giving_way() -> Iterator[None]:
    """A fit that is itself a task, as under GridSearchCV, lends its thread to its own tasks."""
    try:
        distributed.get_worker()
        distributed.secede()
    except (ValueError, KeyError, AttributeError):  # it is no task, or has left the pool already
        yield
        return
    try:
        yield
    finally:
        distributed.rejoin()


class Health:
    """Dask gives up on a task that kills its workers, but not when it is another task each time."""

    def __init__(self, client: Any) -> None:
        self._client = client
        self._by_nanny: dict[str, str] = {}
        self._present: set[str] = set()
        self.n_renewals = 0  # since the last result, the times that all workers retired at once
        self._n_restarts, self._interval = 0, _LOOK_SECONDS
        self._looked = self._worked = time.monotonic()

    def note_progress(self) -> None:
        self._worked, self.n_renewals = time.monotonic(), 0

    def has_retired(self, address: str) -> bool:
        """As at the end of its lifetime, which is no sign of trouble."""
        events = (event for _, event in self._client.get_events(address))
        return any(isinstance(e, dict) and e.get("status") == "closing_gracefully" for e in events)

    @property
    def is_due(self) -> bool:
        return time.monotonic() > self._looked + self._interval

    def check(self, workers: Mapping[str, Worker]) -> None:
        self._looked = time.monotonic()
        self._interval = max(_LOOK_SECONDS, len(workers) / _WORKERS_A_SECOND)
        # A lost host takes its nanny with it, so that is no restart, however often it happens.
        for address, worker in workers.items():
            nanny = worker.get("nanny") or address
            earlier, self._by_nanny[nanny] = self._by_nanny.get(nanny, address), address
            self._n_restarts += earlier != address and not self.has_retired(earlier)
        if workers and self._present and self._present.isdisjoint(workers):
            self.n_renewals += all(map(self.has_retired, self._present))
        self._present = set(workers) or self._present
        if self.n_renewals >= _MOST_ATTEMPTS:
            raise OSError(_LIFETIME_ADVICE)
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


def scatter(client: Any, values: Sequence[Any]) -> list[Any]:
    """Dask's futures of the values.

    Dask forgets what a call has already sent when it fails or is interrupted. So each value
    has a call of its own, in a thread that Ctrl-C does not reach.
    """
    pool, calls = ThreadPoolExecutor(_MOST_AT_ONCE, "parerm-scatter"), []
    try:
        for value in values:
            calls.append(pool.submit(client.scatter, [value], hash=False, timeout=1))
        return [call.result()[0] for call in calls]
    except BaseException:
        for call in calls:
            if not call.cancel():
                call.add_done_callback(_release_sent)
        raise
    finally:
        pool.shutdown(wait=False)


def _release_sent(call: Future[Any]) -> None:
    if call.exception() is None:
        call.result()[0].release()
