"""How far the weights that determine the effects lie below the heavy ones.

A light row can be all that links two groups of heavy levels. Its fitted value then has as small a
standard error as theirs, but hardly shows in the objective, and is lost in their rounding.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import minimum_spanning_tree

from parerm._absorb.cell_graph import CellGraph
from parerm._shard.moments import Moments
from parerm._typing import Array

# Below this ratio, the plain sums and the plain ridge would show in the light links.
_STIFF = 1e-5
# A link's weight is that of all its rows. Each is taken to have at least one part in this many.
_ROWS_OF_A_LINK = 100.0


@dataclass(frozen=True)
class WeightSpread:
    """Both are at most 1.

    Attributes
    ----------
    variance : of a light link's gradient, for a unit of its curvature, over the rows' mean
    curvature : of such a link, over a heavy row's
    """

    variance: float = 1.0
    curvature: float = 1.0

    @property
    def is_stiff(self) -> bool:
        return self.curvature < _STIFF

    @classmethod
    def of(
        cls,
        moments: Moments,
        graph: CellGraph,
        by_cell: Array | None,
        by_level: Array,
        *,
        has_exposure: bool,
    ) -> WeightSpread:
        """From the curvatures of a first sweep."""
        least = moments.least_weight
        heavy = moments.weight / min(moments.n_effective, moments.n_rows)
        if least < _STIFF * heavy:
            # A light row among heavy ones decides nothing.
            mean_curvature = by_level[: graph.n_first].sum() / moments.weight
            weakest = by_level.min() if by_cell is None else _weakest_link(graph, by_cell, by_level)
            least = max(least, weakest / mean_curvature / _ROWS_OF_A_LINK)
        of_exposures = np.exp(-4.0 * has_exposure * np.sqrt(moments.offset.variance))
        return cls(
            float(min(least * moments.n_effective / moments.weight, 1.0)),
            float(np.clip(least / heavy * of_exposures, 1e-20, 1.0)),
        )


def _weakest_link(graph: CellGraph, by_cell: Array, by_level: Array) -> float:
    """The lightest edge of the heaviest tree between the first factor and any other."""
    weakest = by_level.min()
    first = np.repeat(np.arange(graph.n_first, dtype=np.int32), np.diff(graph.starts))
    for others in graph.others.T:
        edges = (by_cell, (first, graph.n_first + others))
        links = sparse.csr_array(edges, shape=(graph.bounds[-1],) * 2)
        links.data = 1.0 / np.maximum(links.data, 1e-300)
        weakest = min(weakest, 1.0 / minimum_spanning_tree(links, overwrite=True).data.max())
    return float(weakest)
