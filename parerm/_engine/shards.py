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
    """The shards of one fit, wherever they are."""

    def __init__(
        self,
        shards: Sequence[Any],
        runner: Runner,
        meter: Meter,
        view: Callable[[Shard], Shard] | None = None,
    ) -> None:
        self._shards, self._runner, self.meter, self._view = list(shards), runner, meter, view

    def through(self, view: Callable[[Shard], Shard]) -> Engine:
        """The same shards, each seen through a cheap function."""
        return Engine(self._shards, self._runner, self.meter, view)

    def regrouped(self, regroup: Callable[[list[Any], Runner], list[Any]]) -> Engine:
        """Other shards in the same place, made from references to these."""
        return Engine(regroup(self._shards, self._runner), self._runner, self.meter, self._view)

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

    def total(self, label: str, function: Callable[..., T], *arguments: Any) -> T:
        """The sum of ``function(shard, *arguments)`` over the shards."""
        task = self._task(function, *arguments)
        level = leaves = [self._runner.defer(task, shard) for shard in self._shards]
        while len(level) > _FAN_IN:
            groups = (level[k : k + _FAN_IN] for k in range(0, len(level), _FAN_IN))
            level = [self._runner.defer(Task(_add), *group) for group in groups]
        self.meter.start_round(label, self.n_shards)
        total: T = _add(*self._runner.compute(level, leaves))
        self.meter.bytes_sent += self.n_shards * count_bytes((arguments, total))
        return total

    def gather(
        self,
        label: str,
        function: Callable[..., T],
        *arguments: Any,
        each: Sequence[Any] | None = None,
    ) -> list[T]:
        """``function(shard, *arguments)`` for each shard, its own item of ``each`` first."""
        own = [()] * self.n_shards if each is None else [(item,) for item in each]
        leaves = [
            self._runner.defer(self._task(function, *first, *arguments), shard)
            for shard, first in zip(self._shards, own, strict=True)
        ]
        self.meter.start_round(label, self.n_shards)
        results: list[T] = self._runner.compute(leaves, leaves)
        self.meter.bytes_sent += self.n_shards * count_bytes(arguments)
        self.meter.bytes_sent += count_bytes((own, results))
        return results


def _viewing(shard: Shard, task: Task, view: Callable[[Shard], Shard]) -> Any:
    return task(view(shard))


def _add(*terms: Any) -> Any:
    return reduce(operator.add, terms)
