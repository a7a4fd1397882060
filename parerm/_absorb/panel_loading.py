"""From a source to panels that are ready for sweeps, in one read.

Rows that say nothing of the slopes are dropped, as fixest does. A singleton is fitted exactly by
its own effect. A level whose targets are all 0 (or, of two classes, all alike) has an infinite
effect. Dropping either can make more of both.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress, count
from typing import Any

import numpy as np

from parerm._absorb.cell_graph import CellGraph, sum_levels
from parerm._absorb.levels import Levels, united
from parerm._absorb.panel import (
    NOT_HIGHEST,
    NOT_LOWEST,
    REPEATS,
    Outline,
    Piece,
    Recipe,
    flags_of,
    outline_of,
    panel_of,
    piece_of,
)
from parerm._absorb.panel_sweeps import Panels
from parerm._columns import Labels
from parerm._data.census import Census
from parerm._data.coding import Coding, decide_schema
from parerm._data.loading import Reader, read_source
from parerm._data.schema import Schema
from parerm._data.source import Source
from parerm._data.split import Layout, split_lazily
from parerm._engine.capacity import machine_memory
from parerm._engine.meter import Meter
from parerm._engine.shards import Engine
from parerm._engine.tasks import Task, sum_of
from parerm._memory import count_bytes
from parerm._shard.rows import Shard, Weighting
from parerm._text import counted
from parerm._typing import Array
from parerm.losses._family import family_of

# Up to this many rows times slopes, the default errors take each row's leverage, by its cell.
MOST_SMALL_CELLS = 100_000
# Each shard's sums by level go to the driver, so rows in memory are cut into few shards.
_ROWS_FOR_TWO_SHARDS = 100_000
_FIRST_OUTLINES, _WAVE_BYTES = 32, 1e9
_UNINFORMATIVE, _SINGLETON = 1, 2
_CELLS_AT_ONCE = 32_768
# Indexing the cells by level costs about as much as this many passes over them.
_MOST_PASSES = 12


@dataclass(frozen=True, kw_only=True)
class FactorLevels:
    """Every level that had a row, and a mask of those that were not dropped."""

    levels: Levels
    is_fitted: Array
    limits: Array  # as in FactorEffects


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
    reader: Reader
    recipe: Recipe
    pieces: list[Any]
    outlines: list[Outline]
    census: Census


def load_panels(
    source: Source,
    coding: Coding,
    layout: Layout,
    recipe: Recipe,
    meter: Meter,
    check: Callable[[Schema, int, int], None],
    choose_weighting: Callable[[Engine, Schema], Weighting | None],
) -> Loaded:
    """``check`` gets the schema and the numbers of levels and codes, before they take memory.

    ``choose_weighting`` gets all rows, before any are dropped.
    """
    read = read_source(source, layout, meter, partial(_read, layout, recipe))
    schema = decide_schema(source, read.census, coding)
    has_rows = [outline.codes.size > 0 for outline in read.outlines]
    if not any(has_rows):
        raise ValueError("All sample weights are zero: at least one must be above zero.")
    for items in (read.pieces, read.outlines):
        items[:] = compress(items, has_rows)
    rows = read.reader.engine(read.pieces).through(partial(_rows_of_piece, schema))
    weighting = choose_weighting(rows, schema)
    del rows  # or it would hold the pieces beside the panels
    return _linked(read, schema, weighting, check)


def _rows_of_piece(schema: Schema, piece: Piece) -> Shard:
    return schema.shard(piece.batch)


def _read(layout: Layout, recipe: Recipe, reader: Reader) -> _Read:
    source, batches, census = reader.source, reader.batches(), None
    if not source.is_lazy:
        doublings = np.log2(max(len(batches[0]), 1) / _ROWS_FOR_TWO_SHARDS) / 3.0 + 1.0
        layout = replace(layout, n_shards=layout.n_shards or 2 ** int(max(doublings, 0)))
    elif not reader.is_cached:
        recipe = replace(recipe, may_change=not source.table.notices_changes)
    if layout.recuts:
        if source.is_lazy:
            reader.meter.start_round("counting", len(batches))
            batches, reader = reader.hold(batches), replace(reader, if_it_fits=False)
        census = reader.census(batches, shows_progress=source.is_lazy)
        if census.n_rows:
            batches = split_lazily(batches, census.lengths, layout, reader.runner)
    if not source.is_lazy:
        reader, batches = reader.placed(batches)
    reader.meter.start_round("reading", len(batches))
    pieces = [reader.runner.defer(Task(piece_of, recipe), batch) for batch in batches]
    pieces = reader.hold(pieces, pieces)
    reader.meter.data_reads += reader.is_cached
    outlines = _outlines(pieces, recipe, reader)
    census = census or sum_of(*(outline.census for outline in outlines))
    return _Read(reader=reader, recipe=recipe, pieces=pieces, outlines=outlines, census=census)


def _outlines(pieces: list[Any], recipe: Recipe, reader: Reader) -> list[Outline]:
    wanted = [reader.runner.defer(Task(outline_of, recipe), piece) for piece in pieces]
    outlines, size = list[Outline](), _FIRST_OUTLINES
    while wave := wanted[len(outlines) : len(outlines) + size]:
        outlines += reader.runner.compute(wave, () if reader.is_cached else wave)
        n_bytes = count_bytes(outlines)
        _check_room(n_bytes * len(wanted) / len(outlines))
        size = max(int(_WAVE_BYTES * len(outlines) / n_bytes), _FIRST_OUTLINES)
    reader.meter.bytes_sent += count_bytes(outlines)
    return outlines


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
    read: _Read,
    schema: Schema,
    weighting: Weighting | None,
    check: Callable[[Schema, int, int], None],
) -> Loaded:
    """Number the levels of all pieces, drop rows, and build the graph. Empties the read's lists."""
    outlines, runner, recipe = read.outlines, read.reader.runner, read.recipe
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

    def panel(piece: Any, outline: Outline, is_kept: Array | None) -> Any:
        arguments = (outline.fingerprint, schema, weighting, recipe)
        if is_kept is None:
            return runner.defer(Task(panel_of, None, *arguments), piece)
        return runner.defer(Task(panel_of, *arguments), piece, *runner.place([is_kept]))

    panels = list(map(panel, read.pieces, outlines, dropped.is_kept))
    panels = runner.keep(panels) if read.reader.is_cached else panels
    is_weighted = recipe.keeps_places or not family_of(recipe.loss).is_quadratic
    is_weighted |= any(outline.counts is not None or outline.has_weights for outline in outlines)
    n_rows = sum(outline.fingerprint[0] for outline in outlines)
    is_weighted |= n_rows <= MOST_SMALL_CELLS
    target_mean = sum(outline.target_sum for outline in outlines) / n_rows
    least_target = min(outline.least_target for outline in outlines)
    lengths, cells = [outline.fingerprint[0] for outline in outlines], []
    read.pieces.clear()
    for is_kept in dropped.is_kept:
        codes = outlines.pop(0).codes
        cells.append(codes if is_kept is None else np.compress(is_kept, codes, axis=1))
    graph_bounds = np.append(0, sizes[order].cumsum())
    graph = CellGraph.of(cells, numbers, order, graph_bounds, is_weighted=is_weighted)
    seen = [np.flatnonzero(own) for own in np.split(dropped.was_seen, bounds[1:-1])]
    all_limits = np.split(dropped.limits, bounds[1:-1])
    return Loaded(
        panels=Panels(
            shards=read.reader.engine(panels),
            graph=graph,
            order=order,
            numbers=numbers,
            local_bounds=local_bounds,
            lengths=lengths,
            cluster_factor=recipe.cluster_factor,
            has_keyed_clusters=read.reader.source.has("clusters") and recipe.cluster_factor is None,
        ),
        schema=schema,
        census=read.census,
        factors=[
            FactorLevels(levels=own.take(kept), is_fitted=mask[kept], limits=limits[kept])
            for own, mask, limits, kept in zip(levels, is_fitted, all_limits, seen, strict=True)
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


@dataclass(frozen=True)
class Dropped:
    """What is left.

    Attributes
    ----------
    is_kept : for each piece, a mask of its cells, or None if all are kept
    was_seen : a mask of the levels that had any row
    level_rows : the rows that each level keeps
    limits : as in ``FactorEffects``
    """

    is_kept: list[Array | None]
    was_seen: Array
    level_rows: Array
    limits: Array
    n_singletons: int
    n_uninformative: int


def drop(
    outlines: Sequence[Outline], numbers: Sequence[Array], n_levels: int, schema: Schema
) -> Dropped:
    """``numbers`` has, for each piece, its levels' positions among all."""
    flags = [_true_flags(outline, schema) for outline in outlines]
    tallies = np.zeros((n_levels, 1 if flags[0] is None else 4))
    for outline, own, where in zip(outlines, flags, numbers, strict=True):
        _tally(tallies, where, outline.codes, outline.counts, own, 1.0)
    was_seen, n_rows = tallies[:, 0] > 0, np.zeros(_SINGLETON + 1)
    is_kept: list[Array | None] = [None] * len(outlines)
    limits = np.zeros(n_levels, np.int8)
    for n_passes in count():
        if not (faults := _faults(tallies)).any():
            break
        if n_passes == _MOST_PASSES:
            is_kept = _follow_chains(outlines, numbers, flags, is_kept, tallies, limits, n_rows)
            break
        _note_limits(limits, tallies, np.flatnonzero(faults))
        for k, (outline, own, where) in enumerate(zip(outlines, flags, numbers, strict=True)):
            if not (local := faults.take(where)).any():
                continue
            found = np.maximum.reduce([local.take(codes) for codes in outline.codes])
            if (mask := is_kept[k]) is None:
                mask = is_kept[k] = np.ones(len(found), bool)
            cells = np.flatnonzero((found > 0) & mask)
            mask[cells] = False
            counts = None if outline.counts is None else outline.counts[cells]
            n_rows += np.bincount(found[cells], counts, len(n_rows))
            codes = outline.codes.take(cells, axis=1)
            _tally(tallies, where, codes, counts, None if own is None else own[cells], -1.0)
    n_singletons, n_uninformative = int(n_rows[_SINGLETON]), int(n_rows[_UNINFORMATIVE])
    return Dropped(is_kept, was_seen, tallies[:, 0].copy(), limits, n_singletons, n_uninformative)


def _note_limits(limits: Array, tallies: Array, levels: Array) -> None:
    if tallies.shape[1] > 1:
        limits[levels] = np.sign(tallies[levels, 1]) - np.sign(tallies[levels, 2])


def _follow_chains(
    outlines: Sequence[Outline],
    numbers: Sequence[Array],
    flags: Sequence[Array | None],
    is_kept: list[Array | None],
    tallies: Array,
    limits: Array,
    n_rows: Array,
) -> list[Array | None]:
    """Go on dropping, but visit only the levels that have just lost a cell. Gives ``is_kept``.

    A chain of levels loses one link in each pass, which would take the square of its length.
    """
    sizes = [outline.codes.shape[1] for outline in outlines]
    codes = np.hstack([n.take(o.codes) for o, n in zip(outlines, numbers, strict=True)])
    parts = zip(outlines, flags, strict=True)
    columns = np.hstack([_tallied(o.codes.shape[1], o.counts, own) for o, own in parts]).T
    masks = zip(is_kept, sizes, strict=True)
    is_left = np.concatenate([np.ones(n, bool) if mask is None else mask for mask, n in masks])
    by_level = np.argsort(codes.ravel(), kind="stable") % len(is_left)
    starts = np.append(0, np.bincount(codes.ravel(), minlength=len(tallies)).cumsum())
    faults, levels = np.zeros(len(tallies), np.uint8), np.arange(len(tallies))
    while len(levels := levels[(found := _faults(tallies[levels])) > 0]):
        faults[levels] = found[found > 0]
        _note_limits(limits, tallies, levels)
        cells = np.concatenate([by_level[starts[k] : starts[k + 1]] for k in levels.tolist()])
        cells = np.unique(cells[is_left[cells]])
        is_left[cells], touched = False, codes[:, cells]
        n_rows += np.bincount(faults[touched].max(axis=0), columns[cells, 0], len(n_rows))
        for own in touched:
            np.subtract.at(tallies, own, columns[cells])
        levels = np.unique(touched)
    return [None if mask.all() else mask for mask in np.split(is_left, np.cumsum(sizes)[:-1])]


def _true_flags(outline: Outline, schema: Schema) -> Array | None:
    """With the piece's own two labels replaced by what the classes make of them."""
    if outline.flags is None or not outline.outcomes:
        return outline.flags
    targets = schema.target(Labels(np.arange(len(outline.outcomes)), outline.outcomes))
    first, second = flags_of(targets)[[0, -1]]
    given = np.arange(2 * REPEATS, dtype=np.uint8)
    meant = (given & NOT_LOWEST > 0) * first | (given & NOT_HIGHEST > 0) * second | given & REPEATS
    return np.asarray(meant.take(outline.flags))


def _tally(
    tallies: Array,
    numbers: Array,
    codes: Array,
    counts: Array | None,
    flags: Array | None,
    sign: float,
) -> None:
    """Add to each level its rows, and its cells with each flag."""
    local = np.zeros((len(numbers), tallies.shape[1]))
    for start in range(0, codes.shape[1], _CELLS_AT_ONCE):
        cells = slice(start, start + _CELLS_AT_ONCE)
        own = (None if values is None else values[cells] for values in (counts, flags))
        sum_levels(_tallied(len(codes[0, cells]), *own), local, codes, start)
    local *= sign
    sum_levels(local.T, tallies, numbers[None])


def _tallied(n_cells: int, counts: Array | None, flags: Array | None) -> Array:
    """A column for each cell: its rows, and whether it has each flag."""
    columns = np.empty((1 if flags is None else 4, n_cells))
    columns[0] = 1.0 if counts is None else counts
    if flags is not None:
        columns[1:] = flags & np.array([[NOT_LOWEST], [NOT_HIGHEST], [REPEATS]], np.uint8)
    return columns


def _faults(tallies: Array) -> Array:
    rows, *flagged = tallies.T
    if not flagged:
        return np.asarray((rows == 1) * np.uint8(_SINGLETON))
    not_lowest, not_highest, repeats = flagged
    is_uniform = (rows > 0) & ((not_lowest == 0) | (not_highest == 0))
    is_single = (rows == 1) & (repeats == 0)
    return np.where(is_single, np.uint8(_SINGLETON), is_uniform * np.uint8(_UNINFORMATIVE))
