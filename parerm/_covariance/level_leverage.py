"""The leverage that several absorbed factors give a row, or a cluster that they cross.

The largest factor is eliminated exactly. The levels of the others are then few enough to be
treated as terms, with a dense inverse. All of it runs on the driver, on sums by cell: rows that
share all their levels, and their cluster.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import linalg, sparse
from scipy.linalg import lapack

from parerm._cached import cached_property
from parerm._covariance.meats import Adjustment, VarianceMoments, eigenpairs, inflation
from parerm._shard.cluster_sums import DENSE_CELLS, ClusterSums, membership
from parerm._typing import Array

# Of all factors but the largest. Their inverse takes 134 MB.
MOST_OTHER_LEVELS = 4096
# A dense matrix of 400 MB, and about a minute of arithmetic on one core.
MOST_ENTRIES, MOST_PRODUCTS = 5e7, 5e11
# A level with less of its curvature left is a combination of others.
_LEAST_PIVOT = 1e-10


@dataclass(frozen=True)
class Dummies:
    """The absorbed factors' dummies D, on cells whose curvatures are W.

    Attributes
    ----------
    first : each cell's level of the largest factor
    others : a row for each cell with its other levels, numbered from 0
    """

    first: Array
    others: Array
    curvatures: Array
    n_first: int
    n_others: int

    @cached_property
    def of_first(self) -> Any:
        return _indicators(self.first[:, None], self.n_first)

    @cached_property
    def of_others(self) -> Any:
        return _indicators(self.others, self.n_others)

    @cached_property
    def inverse_totals(self) -> Array:
        """One over the curvature of each level of the largest factor."""
        return np.asarray(1.0 / np.maximum(self.of_first.T @ self.curvatures, 1e-300))

    @cached_property
    def means(self) -> Any:
        """The other dummies' means within each level of the largest factor."""
        shares = sparse.diags_array(self.curvatures * self.inverse_totals[self.first])
        return sparse.csr_array(self.of_first.T @ (shares @ self.of_others))

    @cached_property
    def root(self) -> Array:
        """Whitens the other dummies, less those means. It has a column for each of their rank."""
        if not self.n_others:
            return np.empty((0, 0))
        gram = (self.of_others.T @ (sparse.diags_array(self.curvatures) @ self.of_others)).toarray()
        scale = 1.0 / np.sqrt(np.maximum(gram.diagonal(), 1e-300))
        totals = sparse.diags_array(1.0 / self.inverse_totals)
        gram -= (self.means.T @ (totals @ self.means)).toarray()
        gram *= np.outer(scale, scale)
        upper, order, rank, _ = lapack.dpstrf(gram, tol=_LEAST_PIVOT)
        # LAPACK takes the first pivot, however small.
        rank *= gram.diagonal().max() > _LEAST_PIVOT
        root = np.zeros((self.n_others, rank))
        root[order[:rank] - 1] = linalg.solve_triangular(upper[:rank, :rank], np.eye(rank))
        return np.asarray(root * scale[:, None])

    def whitened(self, cells: Array) -> Array:
        """Those whitened columns, on some cells."""
        levels, codes = np.unique(self.first[cells], return_inverse=True)
        return np.asarray(
            self.of_others[cells] @ self.root - (self.means[levels] @ self.root)[codes]
        )

    def whiten(self, of_first: Any, of_others: Any) -> Array:
        """Gradients in the effects, a row each, in those whitened coordinates."""
        return np.asarray((of_others - of_first @ self.means) @ self.root)

    def projected(self, sums: Array) -> Array:
        """``D (D'WD)^-1 D' sums``: each cell's fitted values."""
        of_first = self.of_first.T @ sums
        others = self.root @ self.whiten(of_first.T, (self.of_others.T @ sums).T).T
        first = self.inverse_totals[:, None] * of_first - self.means @ others
        return np.asarray(first[self.first] + self.of_others @ others)

    def other_leverages(self) -> Array:
        """What the other factors add to the leverage of each cell's rows, over their curvature."""
        inverse, found = self.root @ self.root.T, np.zeros(len(self.first))
        size = max(DENSE_CELLS // self.n_others, 1)
        starts = np.searchsorted(self.first, np.arange(0, self.n_first + size, size))
        # The cells are in the order of their first levels, which are taken a few at a time.
        for block, low in enumerate(range(0, self.n_first, size)):
            cells, means = slice(starts[block], starts[block + 1]), self.means[low : low + size]
            levels, others, moved = self.first[cells] - low, self.others[cells].T, means @ inverse
            found[cells] = means.multiply(moved).sum(axis=1)[levels]
            for own in others:
                found[cells] += inverse[own, others].sum(axis=0) - 2.0 * moved[levels, own]
        return found


def _indicators(levels: Array, n_levels: int) -> Any:
    n_cells, width = levels.shape
    entries = (np.ones(levels.size), levels.ravel(), width * np.arange(n_cells + 1))
    return sparse.csr_array(entries, shape=(n_cells, n_levels))


class CrossedClusters:
    """CR2 and CR3 where some factor crosses the clusters.

    A cluster's Hessian is A'A. A has a row for each of its cells, and as many again as there are
    slopes, for the spread within the cells. Its columns are the whitened slopes, the other factors'
    whitened dummies, and the dummies of the largest factor's levels that reach other clusters.
    A level that lies within one cluster changes nothing (Pustejovsky and Tipton, 2018).
    """

    def __init__(self, dummies: Dummies, keys: Array, sums: Array, clusters: ClusterSums) -> None:
        """By cell: its cluster's key, and its sums of the gradient and the curved columns."""
        self._dummies, self._clusters = dummies, clusters.take(np.argsort(clusters.keys))
        self._codes = np.searchsorted(self._clusters.keys, keys)
        self._members, size = membership(keys)[1], sums.shape[1] - 1
        gradients, curved, curvatures = sums[:, :1], sums[:, 1:], dummies.curvatures[:, None]
        means = np.divide(curved, curvatures, np.zeros_like(curved), where=curvatures > 0)
        # Each cluster's score and then its Hessian, less what its cells' means make of them.
        whole = self._clusters.values.reshape(len(clusters.keys), size + 1, size)
        self._within = whole - self._by_cluster(sums, means)
        # The fit's columns are only nearly free of the dummies, and a leverage of 1 must be exact.
        fitted = dummies.projected(sums)
        self._gradients = (gradients - curvatures * fitted[:, :1]).ravel()
        self._means = means - fitted[:, 1:]

        pairs = sparse.csr_array(dummies.of_first.T @ self._members.T)
        self._crosses = np.diff(pairs.indptr) > 1
        self._places = self._places_of_first()

    def _by_cluster(self, left: Array, right: Array) -> Array:
        """The sum over each cluster's cells of the outer products of their rows."""
        return np.stack([self._members @ (column[:, None] * right) for column in left.T], axis=1)

    def _places_of_first(self) -> Array:
        """Each cell's first level among its cluster's that cross, or -1."""
        dummies, places = self._dummies, np.full(len(self._codes), -1)
        cells = np.flatnonzero(self._crosses[dummies.first])
        starts = self._codes[cells] * np.int64(dummies.n_first)
        distinct, ranks = np.unique(starts + dummies.first[cells], return_inverse=True)
        places[cells] = ranks - np.searchsorted(distinct, starts)
        return places

    def adjustment(self, power: float, ridge: Array, penalty_gradient: Array) -> Adjustment:
        sums = np.column_stack([self._gradients, self._dummies.curvatures[:, None] * self._means])
        total = self._within.sum(axis=0) + sums.T @ self._means
        return Adjustment.of(power, total[0], total[1:], ridge, penalty_gradient)

    def scores(
        self, adjustment: Adjustment, contrasts: Array | None, of_effects: Array
    ) -> tuple[Array, VarianceMoments | None]:
        """Each cluster's adjusted score: of the slopes, and then along gradients in the effects.

        ``of_effects`` has those as columns. ``contrasts`` are the slopes' that need their df.
        """
        dummies, size, n_clusters = self._dummies, len(adjustment.root), len(self._clusters.keys)
        n_dense, n_contrasts = (
            size + dummies.root.shape[1],
            0 if contrasts is None else len(contrasts.T),
        )
        self._check_size(n_dense, n_contrasts)
        of_first, of_others = np.split(of_effects, [dummies.n_first])
        along_others = dummies.whiten(of_first.T, of_others.T).T
        scores = np.empty((n_clusters, size + of_effects.shape[1]))
        # For the df: each cluster's Hessian times its adjusted contrasts, in two parts.
        by_cell = np.zeros((len(self._codes), n_contrasts))
        of_slopes, moments = np.zeros((n_clusters, size, n_contrasts)), None
        for clusters, cells in self._batches(n_dense):
            design, plain = self._design(clusters, cells, adjustment)
            leverages, vectors = eigenpairs(design)
            factors = inflation(leverages, adjustment.power)
            along = (factors - 1.0)[..., None] * (vectors.swapaxes(1, 2) @ plain)
            adjusted = (plain + vectors @ along)[..., 0]
            scores[clusters, :size] = adjusted[:, :size] @ adjustment.root
            scores[clusters, size:] = adjusted[:, size:n_dense] @ along_others
            if of_effects.size:
                at_first = self._first_along(cells, of_first, adjusted.shape[1] - n_dense)
                scores[clusters, size:] += np.einsum("gk,gkj->gj", adjusted[:, n_dense:], at_first)
            if contrasts is not None:
                along_contrasts = vectors[:, :size].swapaxes(1, 2) @ contrasts
                inflated = inflation(leverages, 0.5)[..., None] * along_contrasts
                own = VarianceMoments.of(leverages, inflated, np.zeros((n_contrasts, 1, 1)))
                moments = own if moments is None else moments + own
                by_cell[cells] = (design @ (vectors @ inflated))[:, size:]
                of_slopes[clusters] = vectors[:, :size] @ (leverages[..., None] * inflated)
        for j in range(n_contrasts):
            assert moments is not None
            moments.overlaps[j] = self._overlap(by_cell[:, j], of_slopes[..., j])
        return scores, moments

    def _check_size(self, n_dense: int, n_contrasts: int) -> None:
        n_cells, n_clusters = np.diff(self._members.indptr), len(self._clusters.keys)
        widths = (
            n_dense
            + 1.0
            + np.maximum.reduceat(self._places[self._members.indices], self._members.indptr[:-1])
        )
        entries, products = (n_cells * widths).max(), 0.0
        if n_contrasts:
            entries = max(entries, n_dense * max(n_clusters, self._crosses.sum()))
            products = float(n_contrasts * n_clusters * n_dense) * min(n_clusters, n_dense)
        products += 10.0 * np.dot(n_cells * widths, np.minimum(n_cells, widths))
        if entries > MOST_ENTRIES or products > MOST_PRODUCTS:
            raise ValueError(
                "Where absorbed factors cross the clusters, CR2 and CR3 decompose a matrix for "
                f"each cluster. These {n_clusters:,} have up to {n_cells.max():,} cells and "
                f'{widths.max():,.0f} levels and terms, which is too many. Use cov_type="cluster" '
                "(--cov-type)."
            )

    def _batches(self, n_dense: int) -> Iterator[tuple[Array, Array]]:
        """Clusters that have equally many cells, and a row of those cells for each."""
        starts, counts = self._members.indptr, np.diff(self._members.indptr)
        order = np.argsort(counts, kind="stable")
        for alike in np.split(order, np.flatnonzero(np.diff(counts[order])) + 1):
            count = counts[alike[0]]
            step = max(DENSE_CELLS // (int(count + self._means.shape[1]) * int(n_dense + count)), 1)
            for clusters in np.split(alike, range(step, len(alike), step)):
                yield clusters, self._members.indices[starts[clusters, None] + np.arange(count)]

    def _design(self, clusters: Array, cells: Array, adjustment: Adjustment) -> tuple[Array, Array]:
        """Each cluster's A, with the rows of its spread first, and its score as a column."""
        dummies, root, step = self._dummies, adjustment.root, adjustment.step
        size, n_dense, places = len(root), len(root) + dummies.root.shape[1], self._places[cells]
        design = np.zeros((len(cells), size + cells.shape[1], n_dense + places.max() + 1))
        rows, curvatures = design[:, size:], dummies.curvatures[cells]
        rows[..., :size] = self._means[cells] @ root
        rows[..., size:n_dense] = dummies.whitened(cells.ravel()).reshape(
            *cells.shape, n_dense - size
        )
        crossing = np.nonzero(places >= 0)
        scales = np.sqrt(dummies.inverse_totals[dummies.first[cells[crossing]]])
        rows[*crossing, n_dense + places[crossing]] = scales

        within = self._within[clusters] @ root
        spread = root @ within[:, 1:]
        gradients = self._gradients[cells] + curvatures * (rows[..., :size] @ step)
        score = np.einsum("gi,gik->gk", gradients, rows)
        score[:, :size] += within[:, 0] + spread @ step
        score[:, :size] -= np.outer(self._clusters.shares[clusters], adjustment.mean_score)

        rows *= np.sqrt(curvatures)[..., None]
        values, vectors = np.linalg.eigh(spread)
        design[:, :size, :size] = np.sqrt(values.clip(min=0))[..., None] * vectors.swapaxes(1, 2)
        return design, score[..., None]

    def _first_along(self, cells: Array, of_first: Array, width: int) -> Array:
        """Gradients in the largest factor's effects, in each cluster's own whitened coordinates."""
        places, found = self._places[cells], np.zeros((len(cells), width, of_first.shape[1]))
        crossing = np.nonzero(places >= 0)
        levels = self._dummies.first[cells[crossing]]
        scales = np.sqrt(self._dummies.inverse_totals[levels])
        found[crossing[0], places[crossing]] = scales[:, None] * of_first[levels]
        return found

    def _overlap(self, by_cell: Array, of_slopes: Array) -> float:
        """The norm of B'B, where B has the vector A' t of each cluster, and ``by_cell`` has t."""
        dummies = self._dummies
        scaled = self._members @ sparse.diags_array(np.sqrt(dummies.curvatures) * by_cell)
        of_first = sparse.csc_array(scaled @ dummies.of_first)
        dense = np.hstack([of_slopes, dummies.whiten(of_first, scaled @ dummies.of_others)])
        first = (of_first @ sparse.diags_array(np.sqrt(dummies.inverse_totals)))[:, self._crosses]
        squares = _gram_squares(dense) + 2.0 * np.square(first.T @ dense).sum()
        return float(np.sqrt(squares + _gram_squares(first)))


def _gram_squares(matrix: Any) -> float:
    """The sum of the squares of M'M, which M M' has too."""
    gram = matrix.T @ matrix if matrix.shape[0] > matrix.shape[1] else matrix @ matrix.T
    return float((gram * gram).sum())
