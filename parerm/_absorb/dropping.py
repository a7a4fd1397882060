"""Drop the rows that say nothing of the slopes, as fixest does.

A singleton is fitted exactly by its own effect. A level whose targets are all 0 (or, of two
classes, all alike) has an infinite effect. Dropping either can make more of both.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from parerm._absorb.level_loops import sum_levels
from parerm._absorb.panel import NOT_HIGHEST, NOT_LOWEST, REPEATS, Outline, flags_of
from parerm._columns import Labels
from parerm._data.schema import Schema
from parerm._typing import Array

_UNINFORMATIVE, _SINGLETON = 1, 2
_CELLS_AT_ONCE = 32_768


@dataclass(frozen=True)
class Dropped:
    """What is left.

    Attributes
    ----------
    is_kept : for each piece, a mask of its cells, or None if all are kept
    was_seen : a mask of the levels that had any row
    level_rows : the rows that each level keeps
    """

    is_kept: list[Array | None]
    was_seen: Array
    level_rows: Array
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
    while (faults := _faults(tallies)).any():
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
    return Dropped(is_kept, was_seen, tallies[:, 0].copy(), n_singletons, n_uninformative)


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
        columns = np.empty((tallies.shape[1], len(codes[0, cells])))
        columns[0] = 1.0 if counts is None else counts[cells]
        if flags is not None:
            columns[1:] = flags[cells] & np.array(
                [[NOT_LOWEST], [NOT_HIGHEST], [REPEATS]], np.uint8
            )
        sum_levels(columns, local, codes, start)
    local *= sign
    sum_levels(local.T, tallies, numbers[None])


def _faults(tallies: Array) -> Array:
    rows, *flagged = tallies.T
    if not flagged:
        return np.asarray((rows == 1) * np.uint8(_SINGLETON))
    not_lowest, not_highest, repeats = flagged
    is_uniform = (rows > 0) & ((not_lowest == 0) | (not_highest == 0))
    is_single = (rows == 1) & (repeats == 0)
    return np.where(is_single, np.uint8(_SINGLETON), is_uniform * np.uint8(_UNINFORMATIVE))
