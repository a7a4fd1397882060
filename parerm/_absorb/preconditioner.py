"""A preconditioner for levels that are badly connected.

Once the first factor is eliminated, each other factor's block of the Hessian is the Laplacian of a
graph on its levels. An approximate Cholesky factor of it is sparse whatever the graph is like.
"""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import reverse_cuthill_mckee
from scipy.sparse.linalg import splu

from parerm._absorb.cell_graph import CellGraph
from parerm._absorb.level_loops import NONE, compiled
from parerm._random import stream
from parerm._typing import Array

Solve: TypeAlias = Callable[[Array], Array]

# The Hessian is singular. This share of its diagonal keeps rounding from causing huge steps.
RIDGE = 1e-13
# A graph that needs more is so dense that the diagonal serves. An entry takes 28 bytes to form.
_MOST_ENTRIES = 60_000_000
# Each level costs conjugate gradients one step at worst, and a factorisation as much as ten.
_FEWEST_LEVELS = 32


def factorised(graph: CellGraph, weights: Array | None, diagonal: Array) -> Solve | None:
    """``diagonal`` is the Hessian's, for all levels. The result, if any, takes four columns."""
    blocks = []
    for factor in range(1, graph.n_others + 1):
        method = _approximate if compiled() else _exact
        own = graph.rest_levels(factor)
        is_large = own.stop - own.start >= _FEWEST_LEVELS
        blocks.append((own, method(graph, weights, diagonal, factor) if is_large else None))
    if not any(block for _, block in blocks):
        return None
    inverse = 1.0 / diagonal[graph.n_first :, None]

    def solve(right: Array) -> Array:
        return np.concatenate(
            [f(right[own]) if f else right[own] * inverse[own] for own, f in blocks]
        )

    return solve


def _approximate(
    graph: CellGraph, weights: Array | None, diagonal: Array, factor: int
) -> Solve | None:
    own, loops = diagonal[graph.levels(factor)], compiled()
    n_levels, lowest = len(own), graph.rest_levels(factor).start
    counts = np.bincount(graph.others[:: max(len(graph.others) >> 23, 1), factor - 1] - lowest)
    counts = np.pad(counts, (0, n_levels - len(counts)))
    # Small levels first keeps the fill low. Among equals, chance breaks up long chains.
    order = np.argsort((counts + 1.0) * (1.0 + stream(0, "elimination").random(n_levels)))
    ranks = np.empty(n_levels, np.int32)
    ranks[order] = np.arange(n_levels)
    most = min(20 * len(graph.others), n_levels**2, _MOST_ENTRIES)
    starts, pivots = np.zeros(n_levels + 1, np.int64), np.empty(n_levels)
    rows, shares = np.empty(most, np.int32), np.empty(most)
    given = (graph.starts, graph.others, NONE if weights is None else weights, ranks)
    if (
        loops.factorise(*given, starts, rows, shares, pivots, graph.n_others, factor - 1, lowest)
        < 0
    ):
        return None
    # The last level of a connected group has no pivot, and any positive number will do for it.
    inverse = 1.0 / np.where(pivots > 0, pivots + RIDGE * own[order], own[order])

    def solve(right: Array) -> Array:
        values = right.take(order, axis=0)
        loops.substitute(starts, rows, shares, inverse, values)
        return values.take(ranks, axis=0)

    return solve


def _exact(graph: CellGraph, weights: Array | None, diagonal: Array, factor: int) -> Solve | None:
    """Without compiled loops: SciPy's factor, if the levels can be ordered so that it is small."""
    of_first, of_rest = graph.indicators
    scaled = of_first if weights is None else sparse.diags_array(weights) @ of_first
    pairs = sparse.csr_array(scaled.T @ of_rest[:, graph.rest_levels(factor)])
    own = diagonal[graph.levels(factor)]
    if min(np.square(np.diff(pairs.indptr), dtype=float).sum(), len(own) ** 2) > _MOST_ENTRIES:
        return None
    links = pairs.T @ sparse.diags_array(1.0 / diagonal[: graph.n_first]) @ pairs
    laplacian = sparse.csr_array(sparse.diags_array(own * (1.0 + 1e4 * RIDGE)) - links)
    ranks = np.argsort(reverse_cuthill_mckee(laplacian, symmetric_mode=True))
    earliest = np.minimum.reduceat(ranks[laplacian.indices], laplacian.indptr[:-1])
    if (ranks - earliest).sum() > _MOST_ENTRIES:
        return None
    options = {"SymmetricMode": True}
    lu = splu(laplacian.tocsc(), "MMD_AT_PLUS_A", diag_pivot_thresh=0.0, options=options)
    return lambda right: np.ascontiguousarray(lu.solve(right))
