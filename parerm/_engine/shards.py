"""Rounds of work over all shards."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, TypeVar

from parerm._data.tasks import Runner, Task
from parerm._engine.meter import Meter
from parerm._engine.runners import InlineRunner
from parerm._memory import count_bytes
from parerm._shard.rows import Shard

T = TypeVar("T")

# The tree's shape depends on K alone, and so do the bits of a total.
_FAN_IN = 8


class Engine:
    """The shards of one fit, wherever they are. Unless they are cached, each round is a read."""

    def __init__(
        self, shards: Sequence[Any], runner: Runner, meter: Meter, *, is_cached: bool = True
    ) -> None:
        self._shards, self._runner, self.meter = list(shards), runner, meter
        self.is_cached = is_cached
        self._view: Callable[[Shard], Shard] | None = None

    def through(self, view: Callable[[Shard], Shard]) -> Engine:
        """The same shards, each seen through a cheap function."""
        engine = Engine(self._shards, self._runner, self.meter, is_cached=self.is_cached)
        engine._view = view
        return engine

    def regrouped(self, regroup: Callable[[list[Any], Runner], list[Any]]) -> Engine:
        """Other shards, made from references to these, and cached if these are."""
        shards = regroup(self._shards, self._runner)
        shards = self._runner.keep(shards) if self.is_cached else shards
        return Engine(shards, self._runner, self.meter, is_cached=self.is_cached)

    def _task(self, function: Callable[..., Any], *arguments: Any) -> Task:
        task = Task(function, *arguments)
        return task if self._view is None else Task(_viewing, task, self._view)

    @classmethod
    def local(cls, shard: Shard) -> Engine:
        """An engine over rows at hand, whose work is no round of the fit."""
        return cls([shard], InlineRunner(), Meter())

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
        total: T = add_up(self._start(label, function, arguments, each), self._runner)
        self.meter.bytes_sent += self.n_shards * count_bytes(total)
        return total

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

    def _start(
        self,
        label: str,
        function: Callable[..., Any],
        arguments: tuple[Any, ...],
        each: Sequence[Any] | None,
    ) -> list[Any]:
        self.meter.start_round(label, self.n_shards)
        self.meter.bytes_sent += self.n_shards * count_bytes(arguments)
        if each is None:
            tasks = [self._task(function, *arguments)] * self.n_shards
        else:
            tasks = [self._task(function, item, *arguments) for item in each]
            self.meter.bytes_sent += count_bytes(list(each))
        return [self._runner.defer(*pair) for pair in zip(tasks, self._shards, strict=True)]


def partial_sums(terms: Sequence[Any], runner: Runner) -> list[Any]:
    """References to the few sums at the top of the tree, which the driver is to add."""
    level = list(terms)
    while len(level) > _FAN_IN:
        groups = (level[k : k + _FAN_IN] for k in range(0, len(level), _FAN_IN))
        level = [runner.defer(Task(sum_of), *group) for group in groups]
    return level


def add_up(terms: Sequence[Any], runner: Runner) -> Any:
    """The sum of the referenced values."""
    return sum_of(*runner.compute(partial_sums(terms, runner), terms))


def sum_of(*terms: Any) -> Any:
    return reduce(operator.add, terms)


def _viewing(shard: Shard, task: Task, view: Callable[[Shard], Shard]) -> Any:
    return task(view(shard))
