"""From a source to shards that are ready for rounds: cached if they fit, or else re-read."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, TypeVar, cast

from parerm._data.batch import clean
from parerm._data.census import Census, count_batch
from parerm._data.chunks import UnevenPiecesError, pair
from parerm._data.coding import Coding, decide_schema
from parerm._data.schema import Schema
from parerm._data.source import Source
from parerm._data.split import Layout, split_in_memory, split_lazily
from parerm._data.survey import Survey, WorthCachingError
from parerm._engine.meter import Meter
from parerm._engine.runners import InlineRunner, choose_runner
from parerm._engine.shards import Engine, Rereader
from parerm._engine.tasks import CacheFullError, Runner, Task, on_each, partial_sums, sum_of

T = TypeVar("T")
# With fewer, the pilot would be over a quarter of them.
_FEWEST_PIECES_READ_ONCE = 8


@dataclass(frozen=True)
class Dataset:
    engine: Engine
    schema: Schema
    census: Census


def reader_for(source: Source, meter: Meter) -> Runner:
    """Lazy input is read by Dask; input in memory is read where it is."""
    return choose_runner(meter) if source.is_lazy else InlineRunner(meter)


@dataclass(frozen=True)
class Reader:
    """One attempt at reading a source.

    Attributes
    ----------
    if_it_fits : whether caching is to stop with ``CacheFullError`` once the rows prove too large
    trusts_pieces : whether X's pieces are taken to match the vectors', until ``UnevenPiecesError``
    """

    source: Source
    meter: Meter
    runner: Runner
    is_cached: bool
    if_it_fits: bool = False
    trusts_pieces: bool = False

    def hold(self, references: Sequence[Any], watched: Sequence[Any] = ()) -> list[Any]:
        """For values that are about to be computed, and needed again: cached, or else a read."""
        if self.is_cached:
            return self.runner.keep(references, watched, if_it_fits=self.if_it_fits)
        self.meter.data_reads += 1
        return list(references)

    def batches(self) -> Sequence[Any]:
        """A reference to each piece's checked rows. Rows in memory are one batch, at hand."""
        chunks, _ = pair(self.source, self.runner, self.hold, trust=self.trusts_pieces)
        return on_each(Task(clean, self.source.roles), chunks, self.runner)

    def census(self, batches: Sequence[Any], *, shows_progress: bool = False) -> Census:
        task = Task(count_batch, self.source.roles.target_is_labels, self.source.roles.sought)
        counts = [self.runner.defer(task, batch) for batch in batches]
        sums = partial_sums(counts, self.runner)
        return cast(Census, sum_of(*self.runner.compute(sums, counts if shows_progress else ())))

    def placed(self, shards: Sequence[Any]) -> tuple[Reader, list[Any]]:
        """References to shards in memory, and the reader of wherever rounds are to run."""
        runner = choose_runner(self.meter, single_task=len(shards) == 1 and self.is_cached)
        return replace(self, runner=runner), runner.place(shards)

    def engine(self, shards: Sequence[Any]) -> Engine:
        # A round may come in waves, so a read is counted only with the first shard.
        runner = self.runner if self.is_cached else Rereader(self.runner, self.meter, shards[:1])
        return Engine(shards, runner, self.meter, is_cached=self.is_cached)


def read_source(source: Source, layout: Layout, meter: Meter, read: Callable[[Reader], T]) -> T:
    """The cache policy: the result of ``read`` with the first reader that suits the source."""
    reader = Reader(source, meter, reader_for(source, meter), layout.cache is not False)
    # A shuffle needs all rows at once, so reading them again would save no memory.
    if not source.is_lazy or layout.cache is True or (layout.cache == "auto" and layout.shuffle):
        return read(reader)
    size = source.bytes_to_cache
    if layout.cache == "auto" and (size is None or reader.runner.can_cache(size)):
        with suppress(CacheFullError):
            return read(replace(reader, if_it_fits=True))
    with suppress(UnevenPiecesError):
        return read(replace(reader, is_cached=False, trusts_pieces=True))
    return read(replace(reader, is_cached=False))


def load(
    source: Source,
    coding: Coding,
    layout: Layout,
    meter: Meter,
    survey_pieces: Callable[[Survey], tuple[Dataset, T]],
) -> tuple[Dataset, T | None]:
    """The shards. Lazy input that is not cached is left to ``survey_pieces``, with its result.

    So are files that are quick to read, where one read may do: to keep their rows would cost more
    than it is likely to save.
    """
    is_plain = layout.cache == "auto" and not (layout.recuts or source.vectors)
    if layout.may_read_once and is_plain and source.table.is_quick_to_read:
        runner = reader_for(source, meter)
        batches = Reader(source, meter, runner, is_cached=False).batches()
        if len(batches) >= _FEWEST_PIECES_READ_ONCE:
            with suppress(WorthCachingError):
                return survey_pieces(Survey(source, layout, batches, runner, meter, may_cache=True))

    def read(reader: Reader) -> tuple[Dataset, T | None]:
        batches, runner = reader.batches(), reader.runner
        if source.is_lazy and not reader.is_cached:
            return survey_pieces(Survey(source, layout, batches, runner, meter))
        if source.is_lazy:
            meter.start_round("reading", len(batches))
            batches = reader.hold(batches, batches)
        meter.data_reads += reader.is_cached
        census = reader.census(batches)
        schema = decide_schema(source, census, coding)
        pieces = on_each(Task(schema.shard), batches, runner)
        if source.is_lazy:
            shards = runner.keep(split_lazily(pieces, census.lengths, layout, runner))
        else:
            reader, shards = reader.placed(split_in_memory(pieces[0], layout))
        return Dataset(reader.engine(shards), schema, census), None

    return read_source(source, layout, meter, read)


def check_features(source: Source) -> None:
    """Read the source again, and raise the error for a value that is not finite, if any is."""
    with Meter() as meter:
        runner = reader_for(source, meter)
        check = Task(clean, replace(source.roles, check_features=True))
        chunks, _ = pair(source, runner)
        runner.compute([runner.defer(Task(len), runner.defer(check, chunk)) for chunk in chunks])
