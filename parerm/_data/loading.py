"""From a source to shards that are ready for rounds: cached if they fit, or else re-read."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, Generic, TypeVar

from parerm._data.batch import clean
from parerm._data.census import Census, count_batch
from parerm._data.chunks import UnevenPiecesError, pair
from parerm._data.coding import Coding, decide_schema
from parerm._data.scan import scan
from parerm._data.schema import Schema
from parerm._data.source import Source
from parerm._data.split import Layout, split_in_memory, split_lazily
from parerm._engine.meter import Meter
from parerm._engine.rereading import Rereader
from parerm._engine.runners import InlineRunner, choose_runner
from parerm._engine.shards import Engine, add_up, partial_sums, sum_of
from parerm._engine.tasks import CacheFullError, Runner, Task
from parerm._warnings import silence

T = TypeVar("T")


@dataclass(frozen=True)
class Dataset:
    engine: Engine
    schema: Schema
    census: Census


def reader_for(source: Source, meter: Meter) -> Runner:
    """Lazy input is read by Dask; input in memory is read where it is."""
    return choose_runner(meter) if source.is_lazy else InlineRunner(meter)


def load(
    source: Source,
    coding: Coding,
    layout: Layout,
    meter: Meter,
    first_round: Callable[[Engine, Schema], T],
) -> tuple[Dataset, T]:
    """The shards, and the result of a first round over them.

    Uncached, the census shares that round's read, and the round is repeated in the rare case
    that the census changes the schema.
    """
    loader = _Loader(source, coding, layout, meter, reader_for(source, meter), first_round)
    if not source.is_lazy:
        return loader.in_memory()
    # A shuffle needs all rows at once, so reading them again would save no memory.
    if layout.cache is True or (layout.cache == "auto" and layout.shuffle):
        return loader.cached(if_it_fits=False)
    size = source.table.estimate_bytes(source.column_names)
    if layout.cache == "auto" and (size is None or loader.runner.can_cache(size)):
        with suppress(CacheFullError):
            return loader.cached(if_it_fits=True)
    with suppress(UnevenPiecesError):
        return loader.uncached(trust_pieces=True)
    return loader.uncached(trust_pieces=False)


@dataclass(frozen=True)
class _Loader(Generic[T]):
    source: Source
    coding: Coding
    layout: Layout
    meter: Meter
    runner: Runner
    first_round: Callable[[Engine, Schema], T]

    def in_memory(self) -> tuple[Dataset, T]:
        (batch,) = self._batches(pair(self.source, self.runner)[0])
        census = count_batch(batch, self.source.roles.target_is_labels)
        schema = decide_schema(self.source, census, self.coding)
        shards = split_in_memory(schema.shard(batch), self.layout)
        is_cached = self.layout.cache is not False
        runner = choose_runner(self.meter, single_task=len(shards) == 1 and is_cached)
        placed = runner.place(shards)
        if is_cached:
            self.meter.data_reads += 1
        else:
            runner = Rereader(runner, self.meter, placed, compare=False)
        return self._start(Engine(placed, runner, self.meter, is_cached=is_cached), schema, census)

    def cached(self, *, if_it_fits: bool) -> tuple[Dataset, T]:
        runner = self.runner
        chunks, _ = pair(
            self.source, runner, lambda pieces: runner.keep(pieces, if_it_fits=if_it_fits)
        )
        self.meter.start_round("reading", len(chunks))
        batches = self._batches(chunks)
        del chunks
        batches = runner.keep(batches, watched=batches, if_it_fits=if_it_fits)
        self.meter.data_reads += 1
        census: Census = sum_of(*runner.compute(partial_sums(self._censuses(batches), runner)))
        schema = decide_schema(self.source, census, self.coding)
        shards = runner.keep(self._shards(batches, schema, census.lengths))
        del batches
        return self._start(Engine(shards, runner, self.meter), schema, census)

    def uncached(self, *, trust_pieces: bool) -> tuple[Dataset, T]:
        chunks, lengths = pair(self.source, self.runner, self._count_read, trust=trust_pieces)
        batches = self._batches(chunks)
        guess = self._guess(len(chunks), lengths)
        if guess is None:
            self.meter.start_round("counting", len(batches))
            census: Census = add_up(self._count_read(self._censuses(batches)), self.runner)
            return self._reread(batches, decide_schema(self.source, census, self.coding), census)
        shards = self._shards(batches, *guess)
        rereader = self._rereader(shards)
        rereader.extra_references = partial_sums(self._censuses(batches), self.runner)
        result = self.first_round(Engine(shards, rereader, self.meter, is_cached=False), guess[0])
        census = sum_of(*rereader.extra_values)
        schema = decide_schema(self.source, census, self.coding)
        if schema != guess[0] or (self.layout.recuts and census.lengths != guess[1]):
            return self._reread(batches, schema, census)
        if not self.layout.recuts:
            shards = list(compress(shards, census.lengths))
        engine = Engine(shards, rereader, self.meter, is_cached=False)
        return Dataset(engine, schema, census), result

    def _guess(
        self, n_pieces: int, lengths: Sequence[int] | None
    ) -> tuple[Schema, tuple[int, ...]] | None:
        """The schema and the pieces' lengths, as far as a scan of a few columns tells them."""
        needs_lengths = self.layout.recuts and lengths is None
        try:
            census = scan(self.source, self.runner, self.meter, needs_lengths=needs_lengths)
            if census is None or (needs_lengths and len(census.lengths) != n_pieces):
                return None
            with silence():
                schema = decide_schema(self.source, census, self.coding)
        except ValueError:
            # The fault may lie in rows that will be dropped. If not, a full read finds it again.
            return None
        if not self.layout.recuts:
            return schema, (1,) * n_pieces
        lengths = census.lengths if len(census.lengths) == n_pieces else lengths
        return (schema, tuple(lengths)) if lengths and any(lengths) else None

    def _reread(self, batches: list[Any], schema: Schema, census: Census) -> tuple[Dataset, T]:
        shards = self._shards(batches, schema, census.lengths)
        engine = Engine(shards, self._rereader(shards), self.meter, is_cached=False)
        return self._start(engine, schema, census)

    def _rereader(self, shards: list[Any]) -> Rereader:
        return Rereader(self.runner, self.meter, shards, not self.source.table.notices_changes)

    def _count_read(self, references: Sequence[Any]) -> list[Any]:
        self.meter.data_reads += 1
        return list(references)

    def _batches(self, chunks: list[Any]) -> list[Any]:
        task = Task(clean, self.source.roles)
        return [self.runner.defer(task, chunk) for chunk in chunks]

    def _censuses(self, batches: list[Any]) -> list[Any]:
        task = Task(count_batch, self.source.roles.target_is_labels)
        return [self.runner.defer(task, batch) for batch in batches]

    def _shards(self, batches: list[Any], schema: Schema, lengths: Sequence[int]) -> list[Any]:
        task = Task(schema.shard)
        pieces = [self.runner.defer(task, batch) for batch in batches]
        return split_lazily(pieces, lengths, self.layout, self.runner)

    def _start(self, engine: Engine, schema: Schema, census: Census) -> tuple[Dataset, T]:
        return Dataset(engine, schema, census), self.first_round(engine, schema)


def check_features(source: Source) -> None:
    """Read the source again, and raise the error for a value that is not finite, if any is."""
    with Meter() as meter:
        runner = reader_for(source, meter)
        check = Task(clean, replace(source.roles, check_features=True))
        chunks, _ = pair(source, runner)
        runner.compute([runner.defer(Task(len), runner.defer(check, chunk)) for chunk in chunks])
