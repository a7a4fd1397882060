"""A shard's rows with the codes of their levels, and the outline that the driver needs of them.

A cell is a combination of one level of each factor. Where few rows share one, each row is a cell.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from parerm._absorb.levels import Levels, Spec, coded, compact, role_of, roles_of
from parerm._columns import Labels
from parerm._data.batch import Batch
from parerm._data.census import Census, count_batch
from parerm._data.schema import Schema
from parerm._data.survey import checksum
from parerm._shard.rows import Shard, Spillable, Weighting
from parerm._typing import Array
from parerm.losses import Loss
from parerm.losses._family import family_of

# What some row of a cell has. A level needs the first two, or its effect is infinite.
NOT_LOWEST, NOT_HIGHEST, REPEATS = 1, 2, 4
_PROBED_ROWS = 20_000


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How rows become a panel.

    Attributes
    ----------
    cluster_factor : the factor that is also the only clustering, if one is
    keeps_places : whether the graph must know each panel's cells, even if all weigh 1
    may_reorder : whether the rows may come in another order when they are computed again
    may_change : whether they are read again from input that does not notice a change itself
    """

    specs: tuple[Spec, ...]
    loss: Loss
    is_frequency: bool
    cluster_factor: int | None
    keeps_places: bool
    may_reorder: bool
    may_change: bool = False


@dataclass(frozen=True)
class Piece(Spillable):
    """Rows with a weight above 0, before their terms are known.

    Attributes
    ----------
    codes : a row for each factor, of positions among the levels of all factors laid end to end
    cells : each row's cell, or None if each row is one
    """

    batch: Batch
    census: Census
    levels: tuple[Levels, ...]
    codes: Array
    cells: Array | None
    fingerprint: tuple[int, ...]


def piece_of(batch: Batch, recipe: Recipe) -> Piece:
    census = count_batch(batch, family_of(recipe.loss).takes_labels)
    batch = batch.take(batch.weighted_rows)
    codes, levels = np.empty((len(recipe.specs), len(batch)), np.int32), list[Levels]()
    for row, spec in zip(codes, recipe.specs, strict=True):
        own, found = coded([batch.vectors[role_of(column)] for column in spec], allow_gaps=True)
        np.add(own, sum(map(len, levels)), out=row)
        levels.append(found.narrowed())
    cells = _cells(codes, recipe.may_reorder)
    n_cells = len(batch) if cells is None else int(cells.max(initial=-1)) + 1
    fingerprint = (len(batch), n_cells, *map(len, levels), recipe.may_change and checksum(batch))
    spent = {*roles_of(recipe.specs), *(() if recipe.cluster_factor is None else ["clusters"])}
    vectors = {role: values for role, values in batch.vectors.items() if role not in spent}
    return Piece(replace(batch, vectors=vectors), census, (*levels,), codes, cells, fingerprint)


def _cells(codes: Array, must_sort: bool) -> Array | None:
    """Cells are numbered by their levels, so that their order does not depend on the rows'."""
    n_rows = codes.shape[1]
    if not must_sort and n_rows > _PROBED_ROWS:
        probe = np.sort(_combined(codes[:, :_PROBED_ROWS]))
        n_repeats = np.count_nonzero(probe[1:] == probe[:-1])
        # In a random order, a few repeats among the first rows mean many among all.
        is_scattered = n_repeats > 8 * _PROBED_ROWS**2 / n_rows
        if n_repeats < _PROBED_ROWS / 2 and not is_scattered:
            return None
    cells, distinct = compact(_combined(codes))
    return cells if must_sort or 2 * len(distinct) <= n_rows else None


def _combined(codes: Array) -> Array:
    """One integer for each combination."""
    combined, size = np.zeros(codes.shape[1], np.int64), 1
    for own in codes if codes.size else ():
        low = int(own.min())
        width = int(own.max()) - low + 1
        if size * width >= 2**63:
            combined, distinct = compact(combined)
            combined, size = combined.astype(np.int64), len(distinct)
        combined, size = combined * width + (own - low), size * width
    return combined


@dataclass(frozen=True, kw_only=True)
class Outline(Spillable):
    """A piece's cells.

    Attributes
    ----------
    counts : the rows of each cell, or None if each has one
    flags : of each cell, or None if any level with two rows has a finite effect
    outcomes : the target's labels, if it has one or two. Until the classes are known, a row with
        the first is flagged NOT_LOWEST, and one with the second NOT_HIGHEST.
    target_sum, least_target : of a target that is no label: its sum, and its least positive value
    """

    census: Census
    levels: tuple[Levels, ...]
    fingerprint: tuple[int, ...]
    codes: Array
    counts: Array | None
    flags: Array | None
    outcomes: list[Any]
    has_weights: bool
    target_sum: float
    least_target: float


def outline_of(piece: Piece, recipe: Recipe) -> Outline:
    family, y = family_of(recipe.loss), piece.batch.vectors["y"]
    outcomes, flags = piece.census.classes if len(piece.census.classes) <= 2 else [], None
    if family.name == "binomial" and outcomes:
        is_label = isinstance(y, Labels)
        is_first = y.codes == y.values.index(outcomes[0]) if is_label else y == outcomes[0]
        flags = np.where(is_first, np.uint8(NOT_LOWEST), np.uint8(NOT_HIGHEST))
    elif family.name == "binomial":
        flags = flags_of(y if isinstance(y, np.ndarray) else np.array(y.values).take(y.codes))
    elif family.link_name == "log":
        flags = (y != 0).astype(np.uint8) | np.uint8(NOT_HIGHEST)
    if recipe.is_frequency:
        repeats = (piece.batch.vectors["sample_weight"] > 1) * np.uint8(REPEATS)
        flags = repeats | (np.uint8(NOT_LOWEST | NOT_HIGHEST) if flags is None else flags)
    codes, counts = piece.codes, None
    if piece.cells is not None:
        counts = np.bincount(piece.cells).astype(np.int32)
        members = np.empty(len(counts), np.intp)
        members[piece.cells] = np.arange(len(piece.cells))
        codes = codes.take(members, axis=1)
        if flags is not None:
            by_row, flags = flags, np.zeros(len(counts), np.uint8)
            for flag in (NOT_LOWEST, NOT_HIGHEST, REPEATS):
                flags[piece.cells[by_row & flag > 0]] |= flag
    with np.errstate(over="ignore", invalid="ignore"):
        target_sum = 0.5 * len(piece.batch) if family.takes_labels else float(y.sum())
    return Outline(
        census=piece.census,
        levels=piece.levels,
        fingerprint=piece.fingerprint,
        codes=codes,
        counts=counts,
        flags=flags,
        outcomes=outcomes,
        has_weights="sample_weight" in piece.batch.vectors,
        target_sum=target_sum,
        least_target=np.where(y > 0, y, np.inf).min(initial=np.inf)
        if family.link_name == "log"
        else 1.0,
    )


def flags_of(proportions: Array) -> Array:
    not_lowest = (proportions != 0) * np.uint8(NOT_LOWEST)
    return np.asarray(not_lowest | (proportions != 1) * np.uint8(NOT_HIGHEST))


@dataclass(frozen=True)
class Panel(Spillable):
    """Rows that are ready for sweeps. ``codes`` and ``cells`` are as in a piece.

    Attributes
    ----------
    bounds : where each factor's levels start among all, and then their number
    """

    rows: Shard
    codes: Array
    bounds: Array
    cells: Array | None


def rows_of(panel: Panel) -> Shard:
    return panel.rows


def panel_of(
    piece: Piece,
    is_kept: Array | None,
    fingerprint: tuple[int, ...],
    schema: Schema,
    weighting: Weighting | None,
    recipe: Recipe,
) -> Panel:
    """``is_kept`` is a mask of the cells, or None for all."""
    if piece.fingerprint != fingerprint:
        raise ValueError(
            "The input changed between two reads: a shard holds other rows than before. Run again "
            "once nothing writes to its files, seed any random step, or pass cache=True to read "
            "it only once."
        )
    rows, codes, cells = schema.shard(piece.batch), piece.codes, piece.cells
    if is_kept is not None:
        kept = np.flatnonzero(is_kept if cells is None else is_kept.take(cells))
        rows, codes = rows.take(kept), codes.take(kept, axis=1)
        cells = None if cells is None else (np.cumsum(is_kept, dtype=np.int32) - 1)[cells[kept]]
    rows = rows if weighting is None else weighting(rows)
    if family_of(recipe.loss).is_quadratic and rows.offset is not None:
        # The same fit, and the null model then has a closed form.
        rows = replace(rows, target=rows.target - rows.offset, offset=None)
    bounds = np.cumsum([0, *map(len, piece.levels)])
    return Panel(rows, np.ascontiguousarray(codes), bounds, cells)
