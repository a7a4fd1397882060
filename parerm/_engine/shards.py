"""Rounds of work over all shards."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar, cast

from parerm._cached import cached_property
from parerm._engine.exchange import Buckets, Keyed, MostBytes, exchange
from parerm._engine.meter import Meter
from parerm._engine.runners import InlineRunner, ThreadRunner
from parerm._engine.tasks import MOST_BYTES_IN_A_GRAPH, Runner, Task, add_up, ancestry
from parerm._memory import count_bytes
from parerm._shard.rows import Shard

T = TypeVar("T")
_LOCAL_PIECES = 2
# A scheduler copies the arguments into each task's message, and holds all of those at once.
_MOST_COPIED_BYTES = 64 * 2**20
# A larger item is sent to a cluster as data, since its scheduler is slow with large graphs.
_MOST_ITEM_BYTES = 100e3


class Engine:
    """The shards of one fit, wherever they are. Unless they are cached, each round is a read."""

    def __init__(
        self, shards: Sequence[Any], runner: Runner, meter: Meter, *, is_cached: bool = True
    ) -> None:
        self.n_shards, self._runner, self.meter = len(shards), runner, meter
        self._shard_at: Callable[[int], Any] = shards.__getitem__
        self.is_cached = is_cached
        self._views: tuple[Callable[[Any], Any], ...] = ()
        self._constants: tuple[Any, ...] = ()

    def through(self, view: Callable[[Any], Any]) -> Engine:
        """The same shards, each seen through a cheap function."""
        engine = copy.copy(self)
        engine._views = (*self._views, view)
        return engine

    def unviewed(self) -> Engine:
        engine = copy.copy(self)
        engine._views = ()
        return engine

    def can_cache(self, n_bytes: float) -> bool:
        return self._runner.can_cache(n_bytes)

    def paired(self, item_at: Callable[[int], Any]) -> Engine:
        """Each shard as a pair with the item for its position, which each round sends anew."""

        def shard_at(position: int) -> Any:
            item, task = item_at(position), self._task(Task(_pair))
            self.meter.bytes_sent += (n_bytes := count_bytes(item))
            if n_bytes <= _MOST_ITEM_BYTES:
                return self._runner.defer(self._task(Task(_pair, item)), self._shard_at(position))
            return self._runner.defer(task, self._shard_at(position), *self._runner.place([item]))

        engine = copy.copy(self)
        engine._shard_at, engine._views = shard_at, ()
        return engine

    def with_constant(self, constant: Any) -> Engine:
        """The same shards, with a value that is sent once and passed after each shard."""
        engine = copy.copy(self)
        engine._constants = (*self._constants, *self._runner.place([constant]))
        self.meter.bytes_sent += self.n_shards * count_bytes(constant)
        return engine

    def regrouped(self, regroup: Callable[[list[Any], Runner], list[Any]]) -> Engine:
        """Other shards, made from references to these, and cached if these are."""
        engine = copy.copy(self)
        shards = regroup([self._shard_at(k) for k in range(self.n_shards)], self._runner)
        shards = self._runner.keep(shards) if self.is_cached else shards
        engine.n_shards, engine._shard_at = len(shards), shards.__getitem__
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

    def total(
        self,
        label: str,
        function: Callable[..., T],
        *arguments: Any,
        each: Sequence[Any] | None = None,
    ) -> T:
        """The sum over the shards of what ``gather`` would list."""
        total = add_up(self._start(label, function, arguments, each), self._runner)
        self.meter.bytes_sent += count_bytes(total, self.n_shards)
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

    def joined(self, label: str, function: Callable[..., list[T]], *arguments: Any) -> list[T]:
        """The shards' lists, end to end. They meet on the workers, so the driver gets few parts."""
        items: list[T] = add_up(self._start(label, function, arguments, None), self._runner)
        self.meter.bytes_sent += count_bytes(items)
        return items

    def exchange(
        self, label: str, most_bytes: MostBytes, function: Callable[..., Keyed], *arguments: Any
    ) -> Buckets:
        """The shards' results, regrouped by key without passing through the driver."""
        return self.regroup_by_key(self._start(label, function, arguments, None), most_bytes)

    def regroup_by_key(
        self, references: Sequence[Any], most_bytes: MostBytes, *at_hand: Keyed
    ) -> Buckets:
        self.meter.bytes_sent += count_bytes(at_hand)
        placed = self._runner.place(at_hand) if at_hand else []
        return exchange([*references, *placed], most_bytes, self._runner, self.meter)

    def in_waves(
        self,
        label: str,
        waves: Iterable[range],
        function: Callable[..., tuple[T, Any]],
        *arguments: Any,
        kept: list[Any] | None = None,
    ) -> Iterator[T]:
        """One round, a few shards at a time, for results that the driver cannot hold all at once.

        The function returns a pair. The firsts come in order. If ``kept`` is given, the seconds
        stay where they are, and it gets references to them.
        """
        runner, result_at = self._runner, self._begin(label, function, arguments, None)
        for wave in waves:
            watched = pairs = [result_at(position) for position in wave]
            wanted = [runner.defer(Task(operator.getitem, 0), pair) for pair in pairs]
            if kept is not None:
                seconds = [runner.defer(Task(operator.getitem, 1), pair) for pair in pairs]
                held, watched = runner.keep([*wanted, *seconds], pairs), []
                wanted = held[: len(wave)]
                kept += held[len(wave) :]
            for result in runner.compute(wanted, watched):
                self.meter.bytes_sent += count_bytes(result)
                yield result

    def _start(self, *round_: Any) -> list[Any]:
        return list(map(self._begin(*round_), range(self.n_shards)))

    def _begin(
        self,
        label: str,
        function: Callable[..., Any],
        arguments: tuple[Any, ...],
        each: Sequence[Any] | None,
    ) -> Callable[[int], Any]:
        """Count a round. The result gives the reference to each shard's part of it."""
        self.meter.start_round(label, self.n_shards)
        n_bytes, constants = self.n_shards * count_bytes(arguments), self._constants
        self.meter.bytes_sent += n_bytes
        is_large = n_bytes > self.n_shards * MOST_BYTES_IN_A_GRAPH
        # Uncached shards are folded into few tasks, which a value on some worker would prevent.
        if is_large or (self.is_cached and n_bytes > _MOST_COPIED_BYTES):
            constants = (*constants, *self._runner.place([Task(function, *arguments)]))
            function, arguments = _with_placed, (len(self._constants),)
        if each is None:
            tasks = [self._task(Task(function, *arguments))] * self.n_shards
        else:
            self.meter.bytes_sent += (n_bytes := count_bytes(list(each)))
            if self.is_cached and n_bytes > _MOST_ITEM_BYTES * max(self.n_shards, 50):
                task, items = self._task(Task(function, *arguments)), self._runner.place(each)
                return lambda k: self._runner.defer(task, self._shard_at(k), *constants, items[k])
            tasks = [self._task(Task(function, item, *arguments)) for item in each]
        return lambda k: self._runner.defer(tasks[k], self._shard_at(k), *constants)


def _pair(shard: Any, item: Any) -> tuple[Any, Any]:
    return shard, item


def _with_placed(shard: Shard, *arguments: Any) -> Any:
    *rest, n_constants = arguments
    task = rest.pop(n_constants)
    return task(shard, *rest)


def _viewing(shard: Shard, *arguments: Any) -> Any:
    *constants, task, views = arguments
    for view in views:
        shard = view(shard)
    return task(shard, *constants)


class Rereader:
    """A runner that counts the reads of some pieces, and refuses them if they have changed.

    ``checksums`` are references, computed in each read, whose values must be the ``expected``.
    ``surplus`` is the share of the pieces that each read takes twice.
    """

    def __init__(
        self,
        runner: Runner,
        meter: Meter,
        pieces: Sequence[Any],
        checksums: Sequence[Any] = (),
        expected: Sequence[int] = (),
        surplus: float = 0.0,
    ) -> None:
        self._runner, self._meter = runner, meter
        self.can_spill = runner.can_spill
        self._pieces = pieces
        self._checksums, self._expected, self._surplus = checksums, expected, surplus

    def defer(self, task: Task, *inputs: Any) -> Any:
        return self._runner.defer(task, *inputs)

    def place(self, items: Sequence[Any]) -> list[Any]:
        return self._runner.place(items)

    def can_cache(self, n_bytes: float) -> bool:
        return self._runner.can_cache(n_bytes)

    def keep(
        self, references: Sequence[Any], watched: Sequence[Any] = (), *, if_it_fits: bool = False
    ) -> list[Any]:
        if not self._reads(references):
            return self._runner.keep(references, watched, if_it_fits=if_it_fits)
        cached = self._runner.keep([*references, *self._checksums], watched, if_it_fits=if_it_fits)
        self._note(self._runner.compute(cached[len(references) :]))
        return cached[: len(references)]

    def compute(self, references: Sequence[Any], watched: Sequence[Any] = ()) -> list[Any]:
        if not self._reads(references):
            return self._runner.compute(references, watched)
        values = self._runner.compute([*references, *self._checksums], watched)
        self._note(values[len(references) :])
        return values[: len(references)]

    def _reads(self, references: Sequence[Any]) -> bool:
        return any(id(item) in self._ids for item in ancestry(references))

    @cached_property
    def _ids(self) -> set[int]:
        return set(map(id, self._pieces))

    def _note(self, checksums: list[int]) -> None:
        self._meter.data_reads += 1
        self._meter.partial_reads += self._surplus
        check_unchanged(checksums, self._expected)


def check_unchanged(checksums: Sequence[int], expected: Sequence[int]) -> None:
    for position, (found, first) in enumerate(zip(checksums, expected, strict=True)):
        if found != first:
            raise ValueError(
                f"The input changed between two reads: shard {position:,} holds other rows "
                "than before. Run again once nothing writes to its files, seed any random "
                "step, or pass cache=True to read it only once."
            )
