"""Several fits of the same pieces, whose rounds are merged so that each piece is read once.

Each fit runs as a greenlet until it asks its runner for values. The steps of all fits on one piece
then become one task, and so do their branches of the trees of sums. Each sum keeps its own order.
"""

from __future__ import annotations

import contextvars
import threading
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

from greenlet import getcurrent, greenlet

from parerm._engine.meter import Meter
from parerm._engine.runners import count_own_threads, running_on
from parerm._engine.tasks import CacheFullError, Deferred, Held, Runner, Task, ancestry
from parerm._sharing import arrays_in, run_steps


@dataclass(frozen=True)
class _Fault:
    """In place of a value, so that one fit's bad rows do not stop the others."""

    error: Exception


@dataclass(frozen=True)
class _Request:
    references: Sequence[Any]
    keeps: bool = False
    if_it_fits: bool = False


class _Member:
    """The runner of each fit. ``n_copies`` fits may each want to cache the same rows."""

    def __init__(self, runner: Runner, n_copies: int) -> None:
        self._runner, self._n_copies, self._lock = runner, n_copies, threading.Lock()
        self.can_spill = runner.can_spill

    def defer(self, task: Task, *inputs: Any) -> Any:
        return self._runner.defer(Task(_guarded, task), *inputs)

    def place(self, items: Sequence[Any]) -> list[Any]:
        with self._lock:
            return self._runner.place(items)

    def keep(
        self, references: Sequence[Any], watched: Sequence[Any] = (), *, if_it_fits: bool = False
    ) -> list[Any]:
        return _ask.get()(_Request(references, True, if_it_fits))

    def compute(self, references: Sequence[Any], watched: Sequence[Any] = ()) -> list[Any]:
        return _ask.get()(_Request(references))

    def can_cache(self, n_bytes: float) -> bool:
        with self._lock:
            return self._runner.can_cache(n_bytes * self._n_copies)


_ask: contextvars.ContextVar[Callable[[_Request], list[Any]]] = contextvars.ContextVar("ask")


class _Host:
    """Runs some of the fits, on a thread of its own if ``is_apart``. A greenlet cannot move."""

    def __init__(self, member: _Member, *, is_apart: bool) -> None:
        self._member, self._context = member, contextvars.copy_context()
        self._thread = ThreadPoolExecutor(1, "parerm-fits") if is_apart else None
        self._runs: list[Any] = []
        # A fit may have greenlets of its own, and a reply must go to the one that asked.
        self._asking: dict[int, Any] = {}
        self._is_closing = False

    def advance(self, replies: dict[int, Any]) -> Callable[[], dict[int, Any]]:
        """Start these fits, or answer them. The result waits for their next requests or ends."""
        if self._thread is None:
            return partial(self._advance, replies)
        return self._thread.submit(self._advance, replies).result

    def _advance(self, replies: dict[int, Any]) -> dict[int, Any]:
        states = {}
        for k, reply in replies.items():
            if k not in self._asking:
                self._runs.append(run := greenlet(partial(self._run, k, getcurrent())))
                run.gr_context, self._asking[k] = self._context.copy(), run
            if not self._is_closing:
                states[k] = self._asking[k].switch(reply)
        return states

    def _run(self, k: int, home: Any, fit: Callable[[], Any]) -> Any:
        def ask(request: _Request) -> list[Any]:
            self._asking[k] = getcurrent()
            values: list[Any] = home.switch(request)
            for value in values:
                if isinstance(value, _Fault):
                    raise value.error
            return values

        _ask.set(ask)
        with running_on(self._member):
            return fit()

    def close(self) -> None:
        """A suspended greenlet is never collected, and would hold on to the rows."""
        self._is_closing = True
        if self._thread is None:
            self._end_runs()
        else:
            self._thread.submit(self._end_runs)
            self._thread.shutdown()

    def _end_runs(self) -> None:
        for run in self._runs:
            run.throw()


def _guarded(*arguments: Any) -> Any:
    *inputs, task = arguments
    for value in inputs:
        if isinstance(value, _Fault):
            return value
    try:
        return task(*inputs)
    except ValueError as error:
        return _Fault(error.with_traceback(None))


class Lockstep:
    """``pieces`` are the references that the fits share. Their reads are counted on the meter."""

    def __init__(self, pieces: Sequence[Any], runner: Runner, meter: Meter) -> None:
        self._pieces = {id(piece): piece for piece in pieces}
        self._runner, self._meter = runner, meter
        self._held: weakref.WeakSet[Held] = weakref.WeakSet()

    def run(self, fits: Sequence[Callable[[], Any]], n_copies: int = 1) -> list[Any]:
        """The fits' results. Their work between rounds is spread over this process's threads."""
        member = _Member(self._runner, n_copies)
        n_hosts, states = min(count_own_threads(), len(fits)), dict[int, Any]()
        hosts = [_Host(member, is_apart=n_hosts > 1) for _ in range(n_hosts)]

        def advance(replies: dict[int, Any]) -> None:
            shares = [
                {k: r for k, r in replies.items() if k % n_hosts == h} for h in range(n_hosts)
            ]
            for outcome in [host.advance(own) for host, own in zip(hosts, shares, strict=True)]:
                states.update(outcome())

        try:
            advance(dict(enumerate(fits)))
            while waiting := {k: s for k, s in sorted(states.items()) if isinstance(s, _Request)}:
                advance(self._served(waiting))
            return [states[k] for k in range(len(fits))]
        finally:
            for host in hosts:
                host.close()

    def _served(self, waiting: dict[int, _Request]) -> dict[int, list[Any]]:
        """Those that read least go first, so that all fits meet again for a whole read."""

        def rank(request: _Request) -> tuple[bool, bool, bool, bool]:
            share = self._share_read(request.references)
            return share > 0, share > 0.5, not request.keeps, request.if_it_fits

        ranks = {k: rank(request) for k, request in waiting.items()}
        first = min(ranks.values())
        served = {k: waiting[k] for k in waiting if ranks[k] == first}
        try:
            values = iter(self._values(list(served.values())))
        except CacheFullError as error:
            return {k: [_Fault(error)] for k in served}
        return {k: [next(values) for _ in request.references] for k, request in served.items()}

    def _share_read(self, references: Sequence[Any]) -> float:
        return sum(id(item) in self._pieces for item in ancestry(references)) / len(self._pieces)

    def _values(self, requests: list[_Request]) -> list[Any]:
        references = [reference for request in requests for reference in request.references]
        self._meter.partial_reads += self._share_read(references)
        fusion = _Fusion(references, self._is_shared)
        runner, first = self._runner, requests[0]
        watched = fusion.on_pieces
        self._meter.start_round("fitting", len(watched))
        if not first.keeps:
            return runner.compute([fusion.reference(item) for item in references], watched)
        # What all fits keep of one piece is kept as one value, so that it stays shared.
        places = [fusion.place(item) for item in references]
        if not all(
            place and len(place[0].task.arguments[0].outputs) <= len(requests) for place in places
        ):
            places = [None] * len(references)
        wholes = [
            p[0] if p else fusion.reference(r) for p, r in zip(places, references, strict=True)
        ]
        distinct = {id(whole): whole for whole in wholes}
        kept = runner.keep(list(distinct.values()), watched, if_it_fits=first.if_it_fits)
        by_id = dict(zip(distinct, kept, strict=True))
        self._held.update(by_id[id(place[0])] for place in places if place)
        return [
            by_id[id(whole)]
            if place is None
            else Deferred(Task(_picked, place[1]), by_id[id(whole)])
            for place, whole in zip(places, wholes, strict=True)
        ]

    def _is_shared(self, reference: Any) -> bool:
        return id(reference) in self._pieces or (
            isinstance(reference, Held) and reference in self._held
        )


@dataclass(frozen=True)
class _Wiring:
    """Values are numbered: the task's inputs first, and then the results of its steps."""

    inputs: tuple[tuple[int, ...], ...]  # of each step
    outputs: tuple[int, ...]


class _Results:
    def __init__(self, values: list[Any]) -> None:
        self.values = values

    def __sizeof__(self) -> int:
        """What the fits share is counted once."""
        arrays = {(a.ctypes.data, a.nbytes): a.nbytes for a in arrays_in(self.values)}
        return sum(arrays.values())


def _picked(results: _Results, position: int) -> Any:
    return results.values[position]


def _run_steps(*arguments: Any) -> _Results:
    """Of the inputs, a wiring, and the steps' tasks."""
    split = next(k for k, item in enumerate(arguments) if isinstance(item, _Wiring))
    wiring, tasks = arguments[split], arguments[split + 1 :]
    values = dict(enumerate(arguments[:split]))
    n_uses = Counter(chain(wiring.outputs, *wiring.inputs))

    def run(step: int) -> None:
        values[split + step] = tasks[step](*(values[k] for k in wiring.inputs[step]))
        for k in wiring.inputs[step]:
            n_uses[k] -= 1
            if not n_uses[k]:
                del values[k]

    steps = [partial(run, step) for step in range(len(tasks))]
    held = (value.values for value in values.values() if isinstance(value, _Results))
    run_steps(steps, lambda step: all(k in values for k in wiring.inputs[step]), *held)
    return _Results([values[k] for k in wiring.outputs])


class _Fusion:
    """The same recipes, with the steps that need the same shared pieces as one task.

    Steps on several pieces are fused only if they are branches of a tree of sums. Others, such as
    those of an exchange, are apart so that no task needs much memory.
    """

    def __init__(self, references: Sequence[Any], is_shared: Callable[[Any], bool]) -> None:
        self._is_shared = is_shared
        self._needs: dict[int, tuple[frozenset[int], int]] = {}
        self._keys: dict[int, Any] = {}
        self._steps: dict[Any, list[Deferred]] = defaultdict(list)
        self._wanted = set(map(id, references))
        self._fused: dict[Any, tuple[Deferred, dict[int, int]]] = {}
        self._rewritten: dict[int, Any] = {}
        for reference in references:
            self._visit(reference)

    def _visit(self, item: Any) -> tuple[frozenset[int], int]:
        """The shared pieces that it needs, and its height above the steps on single ones."""
        if id(item) in self._needs:
            return self._needs[id(item)]
        pieces, height = frozenset([id(item)] * self._is_shared(item)), 0
        if not pieces and isinstance(item, Deferred):
            below = [self._visit(own) for own in item.inputs]
            pieces = pieces.union(*(own for own, _ in below))
            height = (len(pieces) > 1) + max((own for _, own in below), default=0)
            if len(pieces) == 1 or (pieces and item.n_peers):
                self._keys[id(item)] = pieces, height
                self._steps[pieces, height].append(item)
            key = self._keys.get(id(item))
            self._wanted.update(id(own) for own in item.inputs if self._keys.get(id(own)) != key)
        self._needs[id(item)] = pieces, height
        return pieces, height

    @property
    def on_pieces(self) -> list[Deferred]:
        return [self._task(key)[0] for key in self._steps if len(key[0]) == 1]

    def place(self, item: Any) -> tuple[Deferred, int] | None:
        """The task of a step on one piece, and its position among that task's results."""
        if (key := self._keys.get(id(item))) is None or len(key[0]) > 1:
            return None
        task, positions = self._task(key)
        return task, positions[id(item)]

    def reference(self, item: Any) -> Any:
        if not isinstance(item, Deferred) or self._is_shared(item) or not self._needs[id(item)][0]:
            return item
        if id(item) not in self._rewritten:
            if (key := self._keys.get(id(item))) is None:
                new = Deferred(item.task, *map(self.reference, item.inputs))
            else:
                task, positions = self._task(key)
                new = Deferred(Task(_picked, positions[id(item)]), task)
            self._rewritten[id(item)] = new
        return self._rewritten[id(item)]

    def _task(self, key: Any) -> tuple[Deferred, dict[int, int]]:
        if key in self._fused:
            return self._fused[key]
        steps = self._steps[key]
        outer = _distinct(i for step in steps for i in step.inputs if self._keys.get(id(i)) != key)
        # A result of another fused task is picked here, which saves a task for each.
        below = {id(i): self._task(self._keys[id(i)]) for i in outer if id(i) in self._keys}
        plain = [item for item in outer if id(item) not in below]
        wholes = _distinct(task for task, _ in below.values())
        order = [*map(id, plain), *map(id, wholes), *below, *map(id, steps)]
        slots = {name: slot for slot, name in enumerate(order)}
        picks = [
            (Task(_picked, at[name]), (slots[id(task)],)) for name, (task, at) in below.items()
        ]
        own = [(step.task, tuple(slots[id(item)] for item in step.inputs)) for step in steps]
        tasks, inputs = zip(*picks, *own, strict=True)
        outputs = [id(step) for step in steps if id(step) in self._wanted]
        wiring = _Wiring(inputs, tuple(slots[name] for name in outputs))
        fused = Deferred(Task(_run_steps, wiring, *tasks), *map(self.reference, plain), *wholes)
        fused.n_peers = min(step.n_peers for step in steps) if len(key[0]) > 1 else 0
        self._fused[key] = fused, {name: position for position, name in enumerate(outputs)}
        return self._fused[key]


def _distinct(items: Iterable[Any]) -> list[Any]:
    return list({id(item): item for item in items}.values())
