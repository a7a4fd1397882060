"""From a source to panels that are ready for sweeps, in one read."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import numpy as np

from parerm._absorb.cell_graph import CellGraph
from parerm._absorb.dropping import Dropped, drop
from parerm._absorb.level_keys import Levels, united
from parerm._absorb.panel import Outline, Recipe, outline_of, panel_of, piece_of
from parerm._absorb.panel_rounds import Panels
from parerm._absorb.recutting import recut
from parerm._data.batch import clean
from parerm._data.census import Census, count_batch
from parerm._data.chunks import UnevenPiecesError, pair
from parerm._data.coding import Coding, decide_schema
from parerm._data.schema import Schema
from parerm._data.source import Source
from parerm._data.split import Layout
from parerm._engine.capacity import machine_memory
from parerm._engine.meter import Meter
from parerm._engine.runners import InlineRunner, choose_runner
from parerm._engine.tasks import CacheFullError, Runner, Task
from parerm._engine.trees import add_up, sum_of
from parerm._memory import count_bytes
from parerm._text import counted
from parerm._typing import Array
from parerm.losses._family import family_of

# Each shard's sums by level go to the driver, so rows in memory are cut into few shards.
_ROWS_FOR_TWO_SHARDS = 100_000
_FIRST_OUTLINES, _WAVE_BYTES = 32, 1e9


@dataclass(frozen=True, kw_only=True)
class FactorLevels:
    """Every level that had a row, and a mask of those that were not dropped."""

    levels: Levels
    is_fitted: Array


@dataclass(frozen=True, kw_only=True)
class Loaded:
    """The panels, and what the first read found.

    Attributes
    ----------
    factors : in the user's order
    level_rows : the rows of each level, as the graph numbers them
    target_mean, least_target : as in an outline, before any rows were dropped
    """

    panels: Panels
    schema: Schema
    census: Census
    factors: list[FactorLevels]
    level_rows: Array
    n_singletons: int
    n_uninformative: int
    target_mean: float
    least_target: float


@dataclass(frozen=True, kw_only=True)
class _Read:
    runner: Runner
    recipe: Recipe
    pieces: list[Any]
    outlines: list[Outline]
    census: Census
    is_cached: bool


def load_panels(
    source: Source,
    coding: Coding,
    layout: Layout,
    recipe: Recipe,
    meter: Meter,
    check: Callable[[Schema, int, int], None],
) -> Loaded:
    """``check`` gets the schema and the numbers of levels and codes, before they take memory."""
    read = _read(source, layout, recipe, meter)
    schema = decide_schema(source, read.census, coding)
    has_rows = [outline.codes.size > 0 for outline in read.outlines]
    if not any(has_rows):
        raise ValueError("All sample weights are zero: at least one must be above zero.")
    for items in (read.pieces, read.outlines):
        items[:] = compress(items, has_rows)
    return _linked(read, schema, meter, check)


def _read(source: Source, layout: Layout, recipe: Recipe, meter: Meter) -> _Read:
    if not source.is_lazy:
        return _in_memory(source, layout, recipe, meter)
    runner = choose_runner(meter)
    size = source.table.estimate_bytes(source.column_names)
    if layout.cache is True or (layout.cache == "auto" and layout.shuffle):
        return _lazily(source, layout, recipe, runner, meter, is_cached=True)
    if layout.cache == "auto" and (size is None or runner.can_cache(size)):
        with suppress(CacheFullError):
            return _lazily(source, layout, recipe, runner, meter, is_cached=True, if_it_fits=True)
    recipe = replace(recipe, may_change=not source.table.notices_changes)
    with suppress(UnevenPiecesError):
        return _lazily(source, layout, recipe, runner, meter, is_cached=False, trust=True)
    return _lazily(source, layout, recipe, runner, meter, is_cached=False)


def _in_memory(source: Source, layout: Layout, recipe: Recipe, meter: Meter) -> _Read:
    inline = InlineRunner(meter)
    batch = clean(pair(source, inline)[0][0], source.roles)
    census = count_batch(batch, source.roles.target_is_labels)
    doublings = np.log2(max(len(batch), 1) / _ROWS_FOR_TWO_SHARDS) / 3.0 + 1.0
    layout = replace(layout, n_shards=layout.n_shards or 2 ** int(max(doublings, 0)))
    batches = recut([batch], [len(batch)], layout, inline) if len(batch) else [batch]
    is_cached = layout.cache is not False
    runner = choose_runner(meter, single_task=len(batches) == 1 and is_cached)
    read = _outlined(runner.place(batches), recipe, runner, meter, is_cached=is_cached)
    return replace(read, census=census)


def _lazily(
    source: Source,
    layout: Layout,
    recipe: Recipe,
    runner: Runner,
    meter: Meter,
    *,
    is_cached: bool,
    if_it_fits: bool = False,
    trust: bool = False,
) -> _Read:
    def hold(references: Sequence[Any]) -> list[Any]:
        meter.data_reads += not is_cached
        return runner.keep(references, if_it_fits=if_it_fits) if is_cached else list(references)

    chunks, _ = pair(source, runner, hold, trust=trust)
    batches = [runner.defer(Task(clean, source.roles), chunk) for chunk in chunks]
    if not layout.recuts:
        return _outlined(batches, recipe, runner, meter, is_cached=is_cached, if_it_fits=if_it_fits)
    meter.start_round("counting", len(batches))
    batches, count = hold(batches), Task(count_batch, source.roles.target_is_labels)
    census: Census = add_up([runner.defer(count, batch) for batch in batches], runner)
    if census.n_rows:
        batches = recut(batches, census.lengths, layout, runner)
    return replace(_outlined(batches, recipe, runner, meter, is_cached=is_cached), census=census)


def _outlined(
    batches: list[Any],
    recipe: Recipe,
    runner: Runner,
    meter: Meter,
    *,
    is_cached: bool,
    if_it_fits: bool = False,
) -> _Read:
    meter.start_round("reading", len(batches))
    pieces = [runner.defer(Task(piece_of, recipe), batch) for batch in batches]
    if is_cached:
        pieces = runner.keep(pieces, pieces, if_it_fits=if_it_fits)
    wanted = [runner.defer(Task(outline_of, recipe), piece) for piece in pieces]
    outlines, count = list[Outline](), _FIRST_OUTLINES
    while wave := wanted[len(outlines) : len(outlines) + count]:
        outlines += runner.compute(wave, () if is_cached else wave)
        n_bytes = count_bytes(outlines)
        _check_room(n_bytes * len(wanted) / len(outlines))
        count = max(int(_WAVE_BYTES * len(outlines) / n_bytes), _FIRST_OUTLINES)
    meter.data_reads += 1
    meter.bytes_sent += count_bytes(outlines)
    census = sum_of(*(outline.census for outline in outlines))
    return _Read(
        runner=runner,
        recipe=recipe,
        pieces=pieces,
        outlines=outlines,
        census=census,
        is_cached=is_cached,
    )


def _check_room(n_bytes: float) -> None:
    """Before all outlines have come, since their coming would be the end of this process."""
    # Asking for the machine's memory takes longer than a small fit.
    if n_bytes > _WAVE_BYTES and n_bytes > (memory := machine_memory()):
        raise ValueError(
            f"To know which absorbed levels meet, the driver needs about {n_bytes / 1e9:,.1f} GB, "
            f"and this machine has {memory / 1e9:,.1f} GB. Start the fit from a larger machine, or "
            "absorb fewer factors."
        )


def _linked(
    read: _Read, schema: Schema, meter: Meter, check: Callable[[Schema, int, int], None]
) -> Loaded:
    """Number the levels of all pieces, drop rows, and build the graph. Empties the read's lists."""
    outlines, runner, recipe = read.outlines, read.runner, read.recipe
    levels, numbers, local_bounds = _numbered(outlines)
    bounds = np.cumsum([0, *map(len, levels)])
    check(schema, int(bounds[-1]), sum(outline.codes.size for outline in outlines))
    dropped = drop(outlines, numbers, int(bounds[-1]), schema)
    _refuse_if_none_left(dropped)
    is_fitted = np.split(dropped.level_rows > 0, bounds[1:-1])
    sizes = np.array([np.count_nonzero(mask) for mask in is_fitted])
    order = np.argsort(-sizes, kind="stable")
    fitted = np.concatenate([bounds[f] + np.flatnonzero(is_fitted[f]) for f in order])
    # A dropped level has no rows, so it may point anywhere.
    renumbered = np.zeros(bounds[-1], np.int32)
    renumbered[fitted] = np.arange(len(fitted), dtype=np.int32)
    for own in numbers:
        own[:] = renumbered.take(own)
    panels = [
        runner.defer(
            Task(panel_of, outline.fingerprint, schema, recipe), piece, *runner.place([is_kept])
        )
        if is_kept is not None
        else runner.defer(Task(panel_of, None, outline.fingerprint, schema, recipe), piece)
        for piece, outline, is_kept in zip(read.pieces, outlines, dropped.is_kept, strict=True)
    ]
    panels = runner.keep(panels) if read.is_cached else panels
    is_weighted = not family_of(recipe.loss).is_quadratic or any(
        outline.counts is not None or outline.has_weights for outline in outlines
    )
    n_rows = sum(outline.fingerprint[0] for outline in outlines)
    target_mean = sum(outline.target_sum for outline in outlines) / n_rows
    least_target = min(outline.least_target for outline in outlines)
    lengths, cells = [outline.fingerprint[0] for outline in outlines], []
    read.pieces.clear()
    for is_kept in dropped.is_kept:
        codes = outlines.pop(0).codes
        cells.append(codes if is_kept is None else np.compress(is_kept, codes, axis=1))
    graph_bounds = np.append(0, sizes[order].cumsum())
    graph = CellGraph.of(cells, numbers, order, graph_bounds, is_weighted=is_weighted)
    seen = np.split(dropped.was_seen, bounds[1:-1])
    return Loaded(
        panels=Panels(
            references=panels,
            runner=runner,
            meter=meter,
            is_cached=read.is_cached,
            graph=graph,
            order=order,
            numbers=numbers,
            local_bounds=local_bounds,
            lengths=lengths,
            cluster_factor=recipe.cluster_factor,
        ),
        schema=schema,
        census=read.census,
        factors=[
            FactorLevels(levels=own.take(np.flatnonzero(was_seen)), is_fitted=mask[was_seen])
            for own, mask, was_seen in zip(levels, is_fitted, seen, strict=True)
        ],
        level_rows=dropped.level_rows[fitted],
        n_singletons=dropped.n_singletons,
        n_uninformative=dropped.n_uninformative,
        target_mean=target_mean,
        least_target=least_target,
    )


def _numbered(outlines: list[Outline]) -> tuple[list[Levels], list[Array], list[Array]]:
    """Each factor's levels; and for each piece its levels' numbers, and its factors' bounds."""
    local_bounds = [np.cumsum([0, *map(len, outline.levels)]) for outline in outlines]
    levels, numbers = list[Levels](), [np.empty(own[-1], np.int32) for own in local_bounds]
    for f in range(len(outlines[0].levels)):
        found, positions = united([outline.levels[f] for outline in outlines])
        for own, bounds, where in zip(numbers, local_bounds, positions, strict=True):
            np.add(where, sum(map(len, levels)), out=own[bounds[f] : bounds[f + 1]])
        levels.append(found)
    outlines[:] = [replace(outline, levels=()) for outline in outlines]
    return levels, numbers, local_bounds


def _refuse_if_none_left(dropped: Dropped) -> None:
    if not dropped.level_rows.any():
        raise ValueError(
            f"No rows are left to fit. {counted(dropped.n_singletons, 'row')} had an absorbed "
            f"level to themselves, and {dropped.n_uninformative:,} lay in levels whose targets "
            "are all 0 or all of one class. Absorb fewer or coarser factors."
        )
