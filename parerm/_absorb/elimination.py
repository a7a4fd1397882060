"""Linear systems in the effects' Hessian, D'WD.

The first factor is eliminated exactly, and conjugate gradients solve for the rest. They start with
the diagonal as their preconditioner, and get a factorisation as soon as they prove slow. Each other
factor's block is then the Laplacian of a graph on its levels, and an approximate Cholesky factor of
that is sparse whatever the graph is like.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import reverse_cuthill_mckee
from scipy.sparse.linalg import splu

from parerm._absorb.cell_graph import NONE, CellGraph, compiled
from parerm._absorb.weight_spread import WeightSpread
from parerm._engine.meter import Meter
from parerm._engine.runners import ThreadRunner
from parerm._engine.tasks import Task, sum_of
from parerm._random import stream
from parerm._solvers.conjugate import ConjugateGradients, LinearMap
from parerm._typing import Array

_MOST_ITERATIONS = 5000
# A factorisation costs about as much as this many iterations.
_TOLERATED_ITERATIONS = 25
_TRIAL_ITERATIONS = 4
_CELLS_A_TASK = 300_000
_MOST_TASKS = 16
_CELLS_A_LEVEL = 30  # among which each level is all but sure to be met
# The Hessian is singular. This share of its diagonal keeps rounding from causing huge steps.
_RIDGE = 1e-13
# A graph that needs more is so dense that the diagonal serves. An entry takes 28 bytes to form.
_MOST_ENTRIES = 60_000_000
# Each level costs conjugate gradients one step at worst, and a factorisation as much as ten.
_FEWEST_LEVELS = 32


@dataclass(frozen=True)
class Solved:
    """For right-hand sides B.

    Attributes
    ----------
    products : B' (D'WD)^-1 B, with an error of the second order in those of the solutions
    leftovers : each residual's squared length, by the preconditioner
    """

    solutions: Array
    products: Array
    leftovers: Array


class Eliminator:
    """It keeps its factorisation from one Newton step to the next, for as long as that helps."""

    def __init__(self, graph: CellGraph, spread: WeightSpread | None = None) -> None:
        self.graph, self.spread, self.n_iterations = graph, spread or WeightSpread(), 0
        self._factor: LinearMap | None = None
        self._is_fresh = False
        self._weights: Array | None = None
        self._diagonal = self._inverse = self._ridge = np.empty(0)
        # The split depends on the cells and not on the threads, so sums are the same anywhere.
        n_cells = len(graph.others)
        most = min(n_cells / _CELLS_A_TASK, n_cells / max(16 * graph.n_rest, 1), _MOST_TASKS)
        n_tasks = 2 ** int(np.log2(max(most, 1))) if compiled() else 1
        cuts = np.searchsorted(graph.starts, np.arange(1, n_tasks) * (n_cells / n_tasks))
        self._ranges = [range(*ends) for ends in pairwise([0, *cuts.tolist(), graph.n_first])]

    @property
    def is_factorised(self) -> bool:
        return self._factor is not None

    @property
    def ridge(self) -> float:
        """As a share of the diagonal. It must stay far below the light links."""
        return _RIDGE * (self.spread.curvature if self.spread.is_stiff else 1.0)

    @property
    def route(self) -> str:
        kind = "approximate Cholesky" if self.is_factorised else "diagonal"
        return f"{self.n_iterations} conjugate gradient steps ({kind})" * bool(self.graph.n_others)

    def reweigh(self, weights: Array | None, diagonal: Array) -> None:
        """``weights`` are the cells', and ``diagonal`` has their sums by level."""
        n_first = self.graph.n_first
        self._weights, self._diagonal, self._is_fresh = weights, diagonal, False
        self._inverse, self._ridge = 1.0 / diagonal[:n_first], self.ridge * diagonal[n_first:, None]

    @property
    def cell_weights(self) -> Array | None:
        return self._weights

    def solve_closely(self, right: Array) -> Array:
        """To about 1e-8 of each column's size."""
        squares = (1.0 / self._diagonal) @ np.square(right)
        return self.solve(right, 1e-22 * squares, np.zeros(len(squares))).solutions

    def explained_by_first(self, right: Array) -> Array:
        """What the first factor alone gives of the diagonal of ``Solved.products``."""
        own = right[: self.graph.n_first]
        return np.array([np.dot(column * self._inverse, column) for column in own.T])

    def solve(self, right: Array, targets: Array, gains: Array) -> Solved:
        """Until each squared residual is under its target, or ``gains`` times what it was."""
        n_first, width = self.graph.n_first, right.shape[1]
        if not self.graph.n_others:
            solutions = right * self._inverse[:, None]
            return Solved(solutions, right.T @ solutions, np.zeros(width))
        solutions, residuals = np.empty(right.shape), np.empty((self.graph.n_rest, width))
        leftovers = np.empty(width)
        for start in range(0, width, 4):
            own, count = slice(start, start + 4), min(width - start, 4)
            four, limits = np.zeros((len(right), 4)), np.ones((2, 4))
            four[:, :count], limits[:, :count] = right[:, own], (targets[own], gains[own])
            reduced = four[n_first:] - self._eliminate(right=four[:n_first])
            rest, residual, squares = self._conjugate_gradients(reduced, limits[0], limits[1])
            self._eliminate(right=four[:n_first], rest=rest, first=four[:n_first])
            four[n_first:] = rest
            solutions[:, own], leftovers[own] = four[:, :count], squares[:count]
            residuals[:, own] = (residual + self._ridge * rest)[:, :count]
        products = right.T @ solutions + solutions[n_first:].T @ residuals
        return Solved(solutions, 0.5 * (products + products.T), leftovers)

    def _eliminate(self, **arrays: Array) -> Array:
        def part(levels: range) -> Array:
            return self.graph.eliminate(
                levels, self._weights, self._inverse, **arrays, is_stiff=self.spread.is_stiff
            )

        if len(self._ranges) == 1:
            return part(self._ranges[0])
        runner = ThreadRunner(Meter())
        parts: list[Any] = [runner.defer(Task(part, levels)) for levels in self._ranges]
        return np.asarray(sum_of(*runner.compute(parts)))

    def _precondition(self, residual: Array) -> Array:
        if self._factor is not None:
            return self._factor(residual)
        return residual / self._diagonal[self.graph.n_first :, None]

    def _conjugate_gradients(
        self, right: Array, targets: Array, gains: Array
    ) -> tuple[Array, Array, Array]:
        """The solution, its residual, and that one's squared length. Each column is on its own."""
        if self.spread.is_stiff and not self._is_fresh:
            # The diagonal hides a light link's residual, and so may a factor of other weights.
            self._refactorise()
        solver = ConjugateGradients(
            right, lambda v: self._eliminate(rest=v) + self._ridge * v, self._precondition
        )
        targets = np.maximum(np.maximum(targets, gains * solver.squares), np.finfo(float).tiny)
        gaps: list[float] = []
        for _ in range(_MOST_ITERATIONS):
            if not (is_open := solver.squares > targets).any():
                break
            gaps.append(float((np.log(solver.squares[is_open]) - np.log(targets[is_open])).max()))
            if not self._is_fresh and self._is_slow(gaps) and self._refactorise():
                solver.restart(self._precondition)
                continue
            solver.step(is_open)
            self.n_iterations += 1
        return solver.solution, solver.residual, solver.squares

    def _refactorise(self) -> bool:
        fewest = 0 if self.spread.is_stiff else _FEWEST_LEVELS
        factor = factorised(self.graph, self._weights, self._diagonal, self.ridge, fewest)
        self._factor, self._is_fresh = factor or self._factor, True
        return factor is not None

    def _is_slow(self, gaps: list[float]) -> bool:
        """From the logarithms of how far the last residuals were above their targets."""
        if len(gaps) <= _TRIAL_ITERATIONS:
            return False
        rate = (gaps[-3] - gaps[-1]) / 2.0
        patience = _TOLERATED_ITERATIONS * (2 if self.is_factorised else 1)
        return gaps[-1] > patience * rate or len(gaps) > 2 * patience


def null_direction(graph: CellGraph) -> Array | None:
    """Random effects, of size about 1, that add up to 0 in every cell, and are not constants.

    None where no three factors depend on each other, unless pairs of them form several groups.
    """
    if graph.n_others < 2 or graph.is_pairwise():
        return None
    # Where some of the cells leave no such direction, all of them do not.
    part = graph.head(_CELLS_A_LEVEL * graph.n_rest)
    has_all = np.bincount(part.others.ravel(), minlength=graph.n_rest).all()
    if 4 * len(part.others) < len(graph.others) and has_all and _projected(part) is None:
        return None
    return _projected(graph)


def _projected(graph: CellGraph) -> Array | None:
    # Equal weights keep the system well conditioned, however far the curvatures have spread.
    counts = np.append(np.diff(graph.starts), np.bincount(graph.others.ravel())).astype(float)
    plain = Eliminator(graph)
    plain.reweigh(None, counts)
    drawn, first = np.zeros((graph.n_rest, 4)), np.empty((graph.n_first, 4))
    drawn[:, 0] = stream(0, "probes").normal(size=graph.n_rest)
    right = plain._eliminate(rest=drawn)
    rest = drawn - plain._conjugate_gradients(right, np.zeros(4), np.full(4, 1e-20))[0]
    for own in map(graph.rest_levels, range(1, graph.n_others + 1)):
        rest[own] -= rest[own].mean(axis=0)
    if np.abs(rest).max() < 1e-4:
        return None
    plain._eliminate(rest=rest, first=first)
    return np.append(first[:, 0], rest[:, 0])


def factorised(
    graph: CellGraph, weights: Array | None, diagonal: Array, ridge: float, fewest: int
) -> LinearMap | None:
    """``diagonal`` is the Hessian's, for all levels. The result, if any, takes four columns."""
    blocks = []
    for factor in range(1, graph.n_others + 1):
        method = _approximate if compiled() else _exact
        own = graph.rest_levels(factor)
        is_large = own.stop - own.start >= fewest
        blocks.append((own, method(graph, weights, diagonal, ridge, factor) if is_large else None))
    if not any(block for _, block in blocks):
        return None
    inverse = 1.0 / diagonal[graph.n_first :, None]

    def solve(right: Array) -> Array:
        return np.concatenate(
            [f(right[own]) if f else right[own] * inverse[own] for own, f in blocks]
        )

    return solve


def _approximate(
    graph: CellGraph, weights: Array | None, diagonal: Array, ridge: float, factor: int
) -> LinearMap | None:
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
    inverse = 1.0 / np.where(pivots > 0, pivots + ridge * own[order], own[order])
    if ridge < _RIDGE:  # too small to hold the group's constant, so that level stays at 0
        inverse *= pivots > 0

    def solve(right: Array) -> Array:
        values = right.take(order, axis=0)
        loops.substitute(starts, rows, shares, inverse, values)
        return values.take(ranks, axis=0)

    return solve


def _exact(
    graph: CellGraph, weights: Array | None, diagonal: Array, ridge: float, factor: int
) -> LinearMap | None:
    """Without compiled loops: SciPy's factor, if the levels can be ordered so that it is small."""
    of_first, of_rest = graph.indicators
    scaled = of_first if weights is None else sparse.diags_array(weights) @ of_first
    pairs = sparse.csr_array(scaled.T @ of_rest[:, graph.rest_levels(factor)])
    own = diagonal[graph.levels(factor)]
    if min(np.square(np.diff(pairs.indptr), dtype=float).sum(), len(own) ** 2) > _MOST_ENTRIES:
        return None
    links = pairs.T @ sparse.diags_array(1.0 / diagonal[: graph.n_first]) @ pairs
    laplacian = sparse.csr_array(sparse.diags_array(own * (1.0 + max(1e4 * ridge, 1e-14))) - links)
    ranks = np.argsort(reverse_cuthill_mckee(laplacian, symmetric_mode=True))
    earliest = np.minimum.reduceat(ranks[laplacian.indices], laplacian.indptr[:-1])
    if (ranks - earliest).sum() > _MOST_ENTRIES:
        return None
    options = {"SymmetricMode": True}
    lu = splu(laplacian.tocsc(), "MMD_AT_PLUS_A", diag_pivot_thresh=0.0, options=options)
    return lambda right: np.ascontiguousarray(lu.solve(right))
