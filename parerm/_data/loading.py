"""From a source to shards that are ready for rounds: cached if they fit, or else re-read."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from parerm._data.batch import clean
from parerm._data.census import Census, count_batch
from parerm._data.chunks import UnevenPiecesError, pair
from parerm._data.coding import Coding, decide_schema
from parerm._data.schema import Schema
from parerm._data.source import Source
from parerm._data.split import Layout, split_in_memory, split_lazily
from parerm._data.survey import Survey
from parerm._engine.meter import Meter
from parerm._engine.rereading import Rereader
from parerm._engine.runners import InlineRunner, choose_runner
from parerm._engine.shards import Engine
from parerm._engine.tasks import CacheFullError, Runner, Task
from parerm._engine.trees import partial_sums, sum_of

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
    survey_pieces: Callable[[Survey], tuple[Dataset, T]],
) -> tuple[Dataset, T | None]:
    """The shards. Lazy input that is not cached is left to ``survey_pieces``, with its result."""
    loader = _Loader(source, coding, layout, meter, reader_for(source, meter))
    if not source.is_lazy:
        return loader.in_memory(), None
    # A shuffle needs all rows at once, so reading them again would save no memory.
    if layout.cache is True or (layout.cache == "auto" and layout.shuffle):
        return loader.cached(if_it_fits=False), None
    size = source.table.estimate_bytes(source.column_names)
    if layout.cache == "auto" and (size is None or loader.runner.can_cache(size)):
        with suppress(CacheFullError):
            return loader.cached(if_it_fits=True), None
    with suppress(UnevenPiecesError):
        return survey_pieces(loader.survey(trust_pieces=True))
    return survey_pieces(loader.survey(trust_pieces=False))


@dataclass(frozen=True)
class _Loader:
    source: Source
    coding: Coding
    layout: Layout
    meter: Meter
    runner: Runner

    def in_memory(self) -> Dataset:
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
            runner = Rereader(runner, self.meter, placed)
        return Dataset(Engine(placed, runner, self.meter, is_cached=is_cached), schema, census)

    def cached(self, *, if_it_fits: bool) -> Dataset:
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
        return Dataset(Engine(shards, runner, self.meter), schema, census)

    def survey(self, *, trust_pieces: bool) -> Survey:
        chunks, _ = pair(self.source, self.runner, self._count_read, trust=trust_pieces)
        return Survey(self.source, self.layout, self._batches(chunks), self.runner, self.meter)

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


def check_features(source: Source) -> None:
    """Read the source again, and raise the error for a value that is not finite, if any is."""
    with Meter() as meter:
        runner = reader_for(source, meter)
        check = Task(clean, replace(source.roles, check_features=True))
        chunks, _ = pair(source, runner)
        runner.compute([runner.defer(Task(len), runner.defer(check, chunk)) for chunk in chunks])
