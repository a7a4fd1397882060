"""Which levels meet in which cells. It holds no column of the data.

Factors are in falling order of their numbers of levels, and all levels are numbered in one run.
Cells are grouped by their level of the first factor, which can then be eliminated exactly.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from parerm._absorb.levels import compact
from parerm._cached import cached_property
from parerm._kernels import allows_compiled, levels
from parerm._typing import Array

NONE = np.empty(0)  # what the compiled loops take for an array that is left out
_EXAMINED_CELLS = 30_000


@dataclass(frozen=True)
class Groups:
    """The connected groups of two factors, the larger first, and each level's group in each."""

    factors: tuple[int, int]
    count: int
    members: tuple[Array, Array]


@dataclass(frozen=True)
class CellGraph:
    """The cells.

    Attributes
    ----------
    bounds : where each factor's levels start, and then the number of all levels
    starts : where the cells of each of the first factor's levels start
    others : a row for each cell with its other levels, numbered from the second factor's first
    places : for each piece, its cells' positions here, or nothing if all cells weigh 1
    """

    bounds: Array
    starts: Array
    others: Array
    places: list[Array]

    @classmethod
    def of(
        cls,
        pieces: list[Array],
        numbers: Sequence[Array],
        order: Array,
        bounds: Array,
        *,
        is_weighted: bool,
    ) -> CellGraph:
        """From each piece's codes, whose rows are to be taken in this order. Empties ``pieces``."""
        n_first, n_others = int(bounds[1]), len(order) - 1
        if not n_others:
            return cls(bounds, np.zeros(n_first + 1, np.int64), np.empty((0, 0), np.int32), [])
        counts = np.zeros((bounds[-1], 1))
        for codes, where in zip(pieces, numbers, strict=True):
            local = np.bincount(codes[order[0]], minlength=len(where)).astype(np.float64)
            sum_levels(local[None], counts, where[None])
        starts = np.append(0, counts[:n_first, 0].astype(np.int64).cumsum())
        others, cursors, places = np.empty((starts[-1], n_others), np.int32), starts.copy(), []
        for where in numbers:
            codes = np.ascontiguousarray(pieces.pop(0))
            own = np.empty(codes.shape[1] * is_weighted, np.int64)
            if loops := compiled():
                arrays = (codes, where, order.astype(np.int32), cursors, others, own)
                loops.place_cells(*arrays, len(order), n_first)
            else:
                own = _places(where[codes[order[0]]], cursors)
                others[own] = where[codes[order[1:]]].T - n_first
            if is_weighted:
                places.append(own.astype(np.int32) if starts[-1] < 2**31 else own)
        return cls(bounds, starts, others, places)

    @property
    def n_first(self) -> int:
        return int(self.bounds[1])

    @property
    def n_rest(self) -> int:
        return int(self.bounds[-1] - self.bounds[1])

    @property
    def n_others(self) -> int:
        return len(self.bounds) - 2

    def levels(self, factor: int) -> slice:
        return slice(self.bounds[factor], self.bounds[factor + 1])

    def rest_levels(self, factor: int) -> slice:
        """A later factor's levels, as ``others`` numbers them."""
        return slice(*(self.bounds[factor : factor + 2] - self.n_first).tolist())

    @cached_property
    def indicators(self) -> tuple[sparse.csr_array, sparse.csr_array]:
        """Of each cell's first level and of its others, for where no loops are compiled."""
        n_cells = len(self.others)
        entries = (np.ones(n_cells), np.arange(n_cells), self.starts)
        first = sparse.csr_array(entries, shape=(self.n_first, n_cells)).T.tocsr()
        row_starts = self.n_others * np.arange(n_cells + 1)
        entries = (np.ones(self.others.size), self.others.flatten(), row_starts)
        return first, sparse.csr_array(entries, shape=(n_cells, self.n_rest))

    def disconnected(self) -> Iterator[Groups]:
        """For each pair of factors whose levels fall into several groups that share no cell."""
        for later in range(1, self.n_others + 1):
            for earlier in range(later):
                if (roots := self._roots(earlier, later)) is None:
                    continue
                own, distinct = compact(roots[self.rest_levels(later)])
                if earlier:
                    theirs = roots[self.rest_levels(earlier)]
                else:
                    theirs = roots[self.others[self.starts[:-1], later - 1]]
                members = (np.searchsorted(distinct, theirs), own)
                yield Groups((earlier, later), len(distinct), members)

    def head(self, n_cells: int) -> CellGraph:
        """Of the first factor's first levels, with about this many cells and no weights."""
        count = min(int(np.searchsorted(self.starts, n_cells)), self.n_first)
        bounds = np.append(0, self.bounds[1:] - self.n_first + count)
        return CellGraph(bounds, self.starts[: count + 1], self.others[: self.starts[count]], [])

    def is_pairwise(self) -> bool:
        """Whether some cells prove that no three factors depend on each other.

        Two cells that differ in one factor alone fix the difference of its two levels. If such
        pairs link all its levels, that factor can be left out of the question.
        """
        n_cells = min(len(self.others), _EXAMINED_CELLS)
        first = np.searchsorted(self.starts, np.arange(n_cells), "right")
        open_factors = list(range(1, self.n_others + 1))
        for factor in reversed(range(1, self.n_others + 1)):
            keys, own = first, self.rest_levels(factor)
            for other in set(open_factors) - {factor}:
                keys = compact(
                    keys.astype(np.int64) * self.n_rest + self.others[:n_cells, other - 1]
                )[0]
            size = own.stop - own.start
            pairs = (self.others[:n_cells, factor - 1] - own.start, size + keys)
            edges = sparse.coo_array((np.ones(n_cells), pairs), shape=(size + n_cells + 1,) * 2)
            if not np.ptp(connected_components(edges, directed=False)[1][:size]):
                open_factors.remove(factor)
            if len(open_factors) < 2:
                return True
        return False

    def _roots(self, earlier: int, later: int) -> Array | None:
        """A number for the group of each level but the first factor's, or None for one group."""
        sizes = np.diff(self.bounds)
        n_levels = int(sizes[later] + (sizes[earlier] if earlier else 0))
        if loops := compiled():
            roots = np.arange(self.n_rest, dtype=np.int32)
            columns = (self.n_others, later - 1, earlier)
            count = loops.find_groups(self.starts, self.others, roots, *columns, n_levels)
        else:
            ends = self.others[:, later - 1]
            leaders = np.repeat(ends[self.starts[:-1]], np.diff(self.starts))
            pairs = (ends, self.others[:, earlier - 1] if earlier else leaders)
            edges = sparse.coo_array((np.ones(len(ends)), pairs), shape=(self.n_rest, self.n_rest))
            count, roots = connected_components(edges, directed=False)
            count -= self.n_rest - n_levels
        return roots if count > 1 else None

    def longest_move(self, step: Array) -> float:
        """The most that a step in the effects changes a cell's predictor."""
        if not self.n_others:
            return float(np.abs(step).max())
        moves = np.repeat(step[: self.n_first], np.diff(self.starts))
        for others in self.others.T:
            moves += step[self.n_first :].take(others)
        return float(np.abs(moves).max())

    def eliminate(
        self,
        levels: range,
        weights: Array | None,
        inverse: Array,
        *,
        right: Array | None = None,
        rest: Array | None = None,
        first: Array | None = None,
        is_stiff: bool = False,
    ) -> Array:
        """Solve the equations of some first levels, for four right-hand sides and given ``rest``.

        The solution goes into ``first``. Without that, the result is what these levels' cells add
        to the other levels' rows of the Hessian's product with the solution and ``rest``. If
        ``is_stiff``, heavy cells' parts of that cancel to far below their own rounding.
        """
        is_stiff &= first is None and rest is not None
        out = np.zeros((self.n_rest, 4)) if first is None else NONE
        if loops := compiled():
            given = (NONE if array is None else array for array in (weights, inverse, right, rest))
            arrays = (self.starts, self.others, *given, out, NONE if first is None else first)
            loop = loops.stiff_product if is_stiff else loops.eliminate
            loop(*arrays, self.n_others, levels.start, levels.stop)
            return out
        assert len(levels) == self.n_first
        of_first, of_rest = self.indicators
        scale = 1.0 if weights is None else weights[:, None]
        sums = np.zeros((len(self.others), 4)) if rest is None else of_rest @ rest
        own = ((0.0 if right is None else right) - of_first.T @ (scale * sums)) * inverse[:, None]
        if first is None:
            sums += of_first @ own
            if is_stiff:
                left = (0.0 if right is None else right) - of_first.T @ (scale * sums)
                sums += of_first @ (left * inverse[:, None])
            return np.asarray(of_rest.T @ (scale * sums))
        first[:] = own
        return out


def _places(levels: Array, cursors: Array) -> Array:
    """The next free position of each cell's level. The cursors move on."""
    order = np.argsort(levels, kind="stable")
    ranked, places = levels[order], np.empty(len(levels), np.int64)
    places[order] = cursors[ranked] + np.arange(len(ranked)) - np.searchsorted(ranked, ranked)
    np.add.at(cursors, levels, 1)
    return places


def compiled() -> Any:
    """The compiled loops, or None."""
    return levels if allows_compiled() else None


def add_levels(rows: Array, table: Array, codes: Array, start: int = 0) -> Array:
    """The transpose of ``rows``, each plus the table's rows for its levels."""
    rows, (n_rows, width) = np.ascontiguousarray(rows, np.float64), rows.shape
    assert table.shape[1] == width
    assert start + n_rows <= codes.shape[1]
    if (loops := compiled()) is None:
        for own in codes[:, start : start + n_rows]:
            rows = rows + table.take(own, axis=0)
        return np.ascontiguousarray(rows.T)
    out = np.empty((width, n_rows))
    loops.add_levels(codes, table, rows, out, len(codes), start, width)
    return out


def sum_levels(columns: Array, out: Array, codes: Array, start: int = 0) -> None:
    """Add each column's entries to that column of ``out``, at each of their rows' levels."""
    width, n_rows = columns.shape
    assert out.shape[1] == width
    assert start + n_rows <= codes.shape[1]
    if not columns.size:
        return
    if (loops := compiled()) is None:
        for own in codes[:, start : start + n_rows]:
            for column, total in zip(columns, out.T, strict=True):
                np.add.at(total, own, column)
        return
    by_row = not columns.flags.c_contiguous
    values = np.ascontiguousarray(columns.T if by_row else columns, np.float64)
    loops.sum_levels(codes, values, out, len(codes), start, width, by_row)
