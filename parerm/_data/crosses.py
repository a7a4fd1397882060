"""The combinations of an interaction's levels that have a term."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from parerm._columns import RARE
from parerm._data.schema import Factor
from parerm._typing import Array

# With more possible keys, a table of them all would cost more than a search.
_MOST_TABULATED = 2**22


@dataclass(frozen=True)
class Cross:
    """Under a penalty, a combination that no row has would have a coefficient of exactly 0.

    Attributes
    ----------
    packed : the ``cells`` as little-endian bytes, which can be compared, hashed and stored
    has_rare : whether a last term stands for all other combinations
    """

    factors: tuple[str, ...]
    packed: bytes
    has_rare: bool = False

    @classmethod
    def of(
        cls, names: Mapping[str, pa.ChunkedArray], factors: Mapping[str, Factor], has_rare: bool
    ) -> Cross:
        """From the names of each factor's level in each combination, which may be repeated."""
        cells = np.column_stack([factors[f].positions_of_names(own) for f, own in names.items()])
        is_known = (cells >= 0).all(axis=1)
        cells = cells[is_known]
        cells = cells[np.lexsort(cells.T)]
        cells = cells[np.diff(cells, axis=0, prepend=-1).any(axis=1)]
        return cls(tuple(names), cells.astype("<i4").tobytes(), has_rare or not is_known.all())

    @property
    def cells(self) -> Array:
        """A row for each combination, with its levels' positions. The first varies fastest."""
        return np.frombuffer(self.packed, "<i4").reshape(-1, len(self.factors))

    @property
    def width(self) -> int:
        return len(self.cells) + self.has_rare

    def names(self, factors: Mapping[str, Factor]) -> dict[str, pa.Array]:
        return {
            f: factors[f].names_at(own) for f, own in zip(self.factors, self.cells.T, strict=True)
        }

    def levels(self, factors: Mapping[str, Factor]) -> dict[str, list[str]]:
        """Each factor's level in each term."""
        return {
            f: own.to_pylist() + [RARE] * self.has_rare for f, own in self.names(factors).items()
        }

    def positions(self, levels: Sequence[Array]) -> Array:
        """Each row's term, or -1, from the positions of its levels, which are -1 if unknown."""
        cells, found = self.cells, np.zeros(len(levels[0]), np.int64)
        ranks = np.zeros(len(cells), np.int64)
        # One factor at a time, since the product of all their sizes could overflow.
        for own, column in zip(levels[::-1], cells.T[::-1], strict=True):
            size = int(column.max(initial=0)) + 1
            keys = ranks * size + column
            is_first = np.diff(keys, prepend=-1) != 0
            is_possible = (found >= 0) & (own >= 0) & (own < size)
            found = _search(keys[is_first], np.where(is_possible, found * size + own, -1))
            ranks = is_first.cumsum() - 1
        return np.where(found < 0, len(cells), found) if self.has_rare else found


def _search(keys: Array, wanted: Array) -> Array:
    """The position of each among the sorted keys, or -1."""
    if (end := int(keys.max(initial=0)) + 1) <= min(_MOST_TABULATED, 64 * len(wanted)):
        table = np.full(end + 1, -1)
        table[keys] = np.arange(len(keys))
        return np.asarray(table[wanted.clip(max=end)])
    if not len(keys):
        return np.full(len(wanted), -1)
    # In order, the searches stay in the cache.
    order, places = np.argsort(wanted), np.empty(len(wanted), np.int64)
    places[order] = np.searchsorted(keys, wanted[order]).clip(max=len(keys) - 1)
    return np.where(keys[places] == wanted, places, -1)


def united_cross(
    parts: Sequence[Mapping[str, pa.Array]], factors: Mapping[str, Factor], has_rare: bool
) -> Cross:
    """Of several lists of combinations, with the factors in the order of the first."""
    names = {
        name: pa.chunked_array(
            [chunk for part in parts for chunk in getattr(part[name], "chunks", [part[name]])],
            pa.large_string(),
        )
        for name in parts[0]
    }
    return Cross.of(names, factors, has_rare)
