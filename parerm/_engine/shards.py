"""Rounds of work over all shards."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

from parerm._engine.exchange import Buckets, Keyed, MostBytes, exchange
from parerm._engine.meter import Meter
from parerm._engine.runners import InlineRunner, ThreadRunner
from parerm._engine.tasks import Runner, Task
from parerm._engine.trees import add_up
from parerm._memory import count_bytes
from parerm._shard.rows import Shard

T = TypeVar("T")

_LOCAL_PIECES = 2
# A scheduler copies the arguments into each task's message, and holds all of those at once.
_MOST_COPIED_BYTES = 64 * 2**20


class Engine:
    """The shards of one fit, wherever they are. Unless they are cached, each round is a read."""

    def __init__(
        self, shards: Sequence[Any], runner: Runner, meter: Meter, *, is_cached: bool = True
    ) -> None:
        self._shards, self._runner, self.meter = list(shards), runner, meter
        self.is_cached = is_cached
        self._views: tuple[Callable[[Shard], Shard], ...] = ()
        self._constants: tuple[Any, ...] = ()

    def through(self, view: Callable[[Shard], Shard]) -> Engine:
        """The same shards, each seen through a cheap function."""
        engine = copy.copy(self)
        engine._views = (*self._views, view)
        return engine

    def with_constant(self, constant: Any) -> Engine:
        """The same shards, with a value that is sent once and passed after each shard."""
        engine = copy.copy(self)
        engine._constants = (*self._constants, *self._runner.place([constant]))
        self.meter.bytes_sent += self.n_shards * count_bytes(constant)
        return engine

    def regrouped(self, regroup: Callable[[list[Any], Runner], list[Any]]) -> Engine:
        """Other shards, made from references to these, and cached if these are."""
        engine, shards = copy.copy(self), regroup(self._shards, self._runner)
        engine._shards = self._runner.keep(shards) if self.is_cached else shards
        return engine

    def _task(self, task: Task) -> Task:
        return Task(_viewing, task, self._views) if self._views else task

    @classmethod
    def local(cls, shard: Shard) -> Engine:
        """An engine over rows at hand, whose work is no round of the fit."""
        return cls([shard], InlineRunner(), Meter())

    @classmethod
    def threaded(cls, rows: Shard) -> Engine:
        """As ``local``, but spread over this process's threads."""
        meter, size = Meter(), -(-len(rows) // _LOCAL_PIECES)
        runner = ThreadRunner(meter)
        pieces = [rows.take(slice(start, start + size)) for start in range(0, len(rows), size)]
        return cls(runner.place(pieces), runner, meter)

    @property
    def n_shards(self) -> int:
        return len(self._shards)

    def total(
        self,
        label: str,
        function: Callable[..., T],
        *arguments: Any,
        each: Sequence[Any] | None = None,
    ) -> T:
        """The sum over the shards of what ``gather`` would list."""
        total = add_up(self._start(label, function, arguments, each), self._runner)
        self.meter.bytes_sent += self.n_shards * count_bytes(total)
        return cast(T, total)

    def gather(
        self,
        label: str,
        function: Callable[..., T],
        *arguments: Any,
        each: Sequence[Any] | None = None,
    ) -> list[T]:
        """``function(shard, *arguments)`` for each shard, its own item of ``each`` first."""
        leaves = self._start(label, function, arguments, each)
        results: list[T] = self._runner.compute(leaves, leaves)
        self.meter.bytes_sent += count_bytes(results)
        return results

    def exchange(
        self, label: str, most_bytes: MostBytes, function: Callable[..., Keyed], *arguments: Any
    ) -> Buckets:
        """The shards' results, regrouped by key without passing through the driver."""
        leaves = self._start(label, function, arguments, None)
        return exchange(leaves, most_bytes, self._runner, self.meter)

    def _start(
        self,
        label: str,
        function: Callable[..., Any],
        arguments: tuple[Any, ...],
        each: Sequence[Any] | None,
    ) -> list[Any]:
        self.meter.start_round(label, self.n_shards)
        n_bytes, constants = self.n_shards * count_bytes(arguments), self._constants
        self.meter.bytes_sent += n_bytes
        # Uncached shards are folded into few tasks, which a value on some worker would prevent.
        if self.is_cached and n_bytes > _MOST_COPIED_BYTES:
            constants = (*constants, *self._runner.place([Task(function, *arguments)]))
            function, arguments = _with_placed, (len(self._constants),)
        if each is None:
            tasks = [self._task(Task(function, *arguments))] * self.n_shards
        else:
            tasks = [self._task(Task(function, item, *arguments)) for item in each]
            self.meter.bytes_sent += count_bytes(list(each))
        return [
            self._runner.defer(*pair, *constants) for pair in zip(tasks, self._shards, strict=True)
        ]


def _with_placed(shard: Shard, *arguments: Any) -> Any:
    *rest, n_constants = arguments
    task = rest.pop(n_constants)
    return task(shard, *rest)


def _viewing(shard: Shard, *arguments: Any) -> Any:
    *constants, task, views = arguments
    for view in views:
        shard = view(shard)
    return task(shard, *constants)
