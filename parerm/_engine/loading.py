"""From a source to shards that are ready for rounds."""

from __future__ import annotations

from dataclasses import dataclass, replace

from parerm._data.batch import clean
from parerm._data.census import Census, take_census
from parerm._data.chunks import pair
from parerm._data.coding import Coding, decide_schema
from parerm._data.schema import Schema
from parerm._data.source import Source
from parerm._data.split import Layout, split_in_memory, split_lazily
from parerm._data.tasks import Runner, Task
from parerm._engine.meter import Meter
from parerm._engine.runners import DaskRunner, InlineRunner, choose_runner
from parerm._engine.shards import Engine


@dataclass(frozen=True)
class Dataset:
    engine: Engine
    schema: Schema
    census: Census


def reader_for(source: Source, meter: Meter) -> Runner:
    """Lazy input is read by Dask; input in memory is read where it is."""
    return DaskRunner(meter) if source.is_lazy else InlineRunner(meter)


def load(source: Source, coding: Coding, layout: Layout, meter: Meter) -> Dataset:
    runner = reader_for(source, meter)
    chunks, _ = pair(source, runner)
    if source.is_lazy:
        meter.start_round("reading", len(chunks))
    meter.data_reads += 1
    batches = [runner.defer(Task(clean, source.roles), chunk) for chunk in chunks]
    batches = runner.keep(batches, watched=batches)
    del chunks
    count = Task(take_census, source.roles.target_is_labels)
    counts = runner.compute([runner.defer(count, batch) for batch in batches])
    census = Census.merge(counts)
    schema = decide_schema(source, census, coding)
    pieces = [runner.defer(Task(schema.shard), batch) for batch in batches]
    if source.is_lazy:
        shards = runner.keep(split_lazily(pieces, [c.n_rows for c in counts], layout, runner))
    else:
        shards = split_in_memory(pieces[0], layout)
        runner = choose_runner(meter, single_task=len(shards) == 1)
        shards = runner.place(shards)
    return Dataset(Engine(shards, runner, meter), schema, census)


def check_features(source: Source) -> None:
    """Read the source again, and raise the error for a value that is not finite, if any is."""
    runner = reader_for(source, Meter())
    check = Task(clean, replace(source.roles, check_features=True))
    chunks, _ = pair(source, runner)
    runner.compute([runner.defer(Task(len), runner.defer(check, chunk)) for chunk in chunks])
