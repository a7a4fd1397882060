"""The rows of a population from lazy input, in one read: all of them, or a sample that fits."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from parerm._data.batch import Batch
from parerm._data.census import count_batch
from parerm._data.clusters import chosen_clusters, keys_of_clusterings
from parerm._data.coding import Coding, decide_schema
from parerm._data.loading import Dataset, load, reader_for
from parerm._data.source import Source, warn_of_merged_labels
from parerm._data.split import Layout
from parerm._data.survey import EvenDraw, Survey
from parerm._engine.meter import Meter
from parerm._engine.schedulers import count_threads
from parerm._engine.shards import Engine
from parerm._memory import count_bytes
from parerm._shard.rows import Shard
from parerm._typing import Array

# Each thread holds the population or a share of it, a replicate, and that replicate's shards.
_COPIES = 5
_SAMPLE_BYTES = 48e6
FEW_CLUSTERS = (
    "The table does not fit in memory, and a sample that does has too few whole clusters to stand "
    "for it. Give fewer columns or rows (--features, --where), or workers with more memory."
)


@dataclass(frozen=True)
class Drawn:
    """``dataset`` has the rows as one shard. ``n_read`` is None unless they are a sample."""

    dataset: Dataset
    rows: Shard
    n_read: int | None


def draw_population(
    source: Source, coding: Coding, n_rows: int | None, seed: int, meter: Meter
) -> Drawn:
    """A sample has about ``n_rows`` rows at the least."""

    def draw(survey: Survey) -> tuple[Dataset, Drawn]:
        chance = _chance(source, survey, n_rows, meter)
        found = survey.read(_UnitDraw(chance, seed))
        batches, census = [batch for batch, _ in found.sample], found.census
        if chance < 1 and census.n_rows and not batches:
            raise ValueError(FEW_CLUSTERS)
        if chance < 1 and batches:
            # A level that was not drawn is none of the population's.
            first, *others = (count_batch(b, source.roles.target_is_labels) for b in batches)
            own = sum(others, first)
            census = replace(census, levels=own.levels, classes=own.classes)
        schema = decide_schema(source, census, coding)
        rows = Shard.stack([schema.shard(batch) for batch in batches]).with_weight()
        dataset = Dataset(Engine.local(rows), schema, census)
        return dataset, Drawn(dataset, rows, census.n_rows if chance < 1 else None)

    warn_of_merged_labels(source)
    _, drawn = load(source, coding, Layout(None, False, seed, False, cache=False), meter, draw)
    assert drawn is not None
    return drawn


def _chance(source: Source, survey: Survey, n_rows: int | None, meter: Meter) -> float:
    """Of each row or cluster, from the size of a few pieces."""
    n_held = survey.hold_pilot().n_rows
    size = survey.examine_pilot(_weigh).sums / survey.held_share
    if not n_held:  # a filter may have emptied them
        size = source.table.estimate_bytes(source.column_names) or 0
    can_hold = reader_for(source, meter).can_cache
    if size <= _SAMPLE_BYTES or can_hold(_COPIES * count_threads() * size):
        return 1.0
    asked = (n_rows or 0) * survey.held_share / n_held if n_held else 0.0
    if asked * size > _SAMPLE_BYTES and not can_hold(_COPIES * count_threads() * asked * size / 2):
        raise ValueError(
            f"A replicate of {n_rows:,} rows takes {asked * size / 1e9:.2g} GB, and each thread "
            "would hold several. Lower n_rows (--rows), or use workers with more memory."
        )
    return float(min(max(_SAMPLE_BYTES / size, asked), 1.0))


def _weigh(batch: Batch, _: int) -> tuple[Array, Array, int]:
    return np.empty(0, np.intp), np.empty(0), count_bytes(batch)


@dataclass(frozen=True)
class _UnitDraw:
    """Rows, or whole clusters if there are any."""

    chance: float
    seed: int

    def __call__(self, batch: Batch, position: int) -> tuple[Array, Array, None]:
        if (keys := keys_of_clusterings(batch.vectors)) is None or self.chance == 1:
            return EvenDraw(self.chance, self.seed)(batch, position)
        rows = np.flatnonzero(chosen_clusters(keys, self.chance, self.seed, "population"))
        return rows, np.full(len(rows), self.chance), None
