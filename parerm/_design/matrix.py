"""The design matrix, assembled from its parts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from parerm._cached import cached_property
from parerm._design.parts import (
    MOST_GRAM_COLUMNS,
    Codes,
    Compiled,
    CompiledCodes,
    CompiledSparse,
    Dense,
    Part,
    Sparse,
    add_in_place,
    as_array,
    cell_codes,
    cross_gram,
    is_run,
)
from parerm._kernels import allows_compiled, loops
from parerm._memory import MOST_CHEAP_CELLS, filled_array
from parerm._typing import Array, Rows

# A block is read twice in a sweep; at this size the second read comes from the cache. Smaller
# blocks lose more to threads handing over the GIL than they gain.
_BLOCK_CELLS = 400_000
# With more, the temporaries of a loss make it three times slower.
_MOST_BLOCK_ROWS = MOST_CHEAP_CELLS
# The sums of this many levels stay in the cache.
_MOST_CROSSED_LEVELS = 512
# BLAS forms this many in a fraction of the time that crossing saves on a row.
_PRODUCTS_A_ROW = 40


@dataclass(frozen=True)
class Design:
    """Rows of the model's terms. Term 0 is the constant 1, which is not stored.

    The parts come in the order dense, sparse, codes, and at most one is dense. Their terms rise.
    """

    n_rows: int
    n_terms: int
    parts: tuple[Part, ...]

    @property
    def dense(self) -> Dense | None:
        return self.parts[0] if self.parts and isinstance(self.parts[0], Dense) else None

    @property
    def row_cost(self) -> float:
        """The work of one row in a product, in dense cells."""
        return sum(part.row_cost for part in self.parts)

    @property
    def block_rows(self) -> int:
        width = len(self.dense.terms) if self.dense else 0
        # A block's share of a gradient costs n_terms, which its rows must outweigh.
        return max(
            min(max(_BLOCK_CELLS // (width + 1), 1024), _MOST_BLOCK_ROWS),
            self.n_terms // (width + 1),
        )

    @property
    def copied_block_rows(self) -> int:
        """Fewer, for a sweep that writes copies of each block, so that those stay cached too."""
        width = len(self.dense.terms) if self.dense else 0
        least = max(1024, 4 * self.n_terms)
        return min(max(_BLOCK_CELLS // (2 * width + 1), least), self.block_rows)

    @property
    def streamed_block_rows(self) -> int:
        """More, for a compiled sweep that reads each cell once and writes no copy."""
        return self.block_rows * (8 if len(self.parts) == 1 else 4)

    @property
    def can_fuse_grams(self) -> bool:
        """Whether ``fused_grams`` applies, once this design is compiled."""
        return len(self.parts) == 1 and self.dense is not None and self.n_terms <= MOST_GRAM_COLUMNS

    @property
    def fused_block_rows(self) -> int:
        return _MOST_BLOCK_ROWS if self.can_fuse_grams else self.block_rows

    def scratch(self) -> Array:
        """Memory for one block of the dense part, to be reused: workers are slow to allocate."""
        width = len(self.dense.terms) if self.dense else 0
        return np.empty(min(self.block_rows, self.n_rows) * width)

    def take(self, rows: Rows) -> Design:
        n_rows = len(range(self.n_rows)[rows]) if isinstance(rows, slice) else len(rows)
        return Design(n_rows, self.n_terms, tuple(part.take(rows) for part in self.parts))

    @staticmethod
    def stack(designs: Sequence[Design]) -> Design:
        columns = zip(*(design.parts for design in designs), strict=True)
        parts = tuple(same[0].stack(same) for same in columns)
        return Design(sum(design.n_rows for design in designs), designs[0].n_terms, parts)

    def ready(self, centre: Array | None, scratch: Array) -> Design:
        parts = tuple(part.ready(centre, scratch) for part in self.parts)
        return Design(self.n_rows, self.n_terms, parts)

    def centred(
        self, centre: Array | None, dtype: Any = np.float64, order: Array | None = None
    ) -> Design:
        """A copy, in this order of all rows, whose dense columns are stored row by row."""
        parts: list[Part] = [] if self.dense is None else [self.dense.centred(centre, dtype, order)]
        for part in self.without_dense().parts:
            part = part if order is None else part.take(order)
            parts.append(part.ready(centre, np.empty(0)) if isinstance(part, Sparse) else part)
        return Design(self.n_rows, self.n_terms, tuple(parts))

    def compiled(self, centre: Array | None) -> Design:
        """As ``ready``, but the dense part is centred as it is read, and nothing is copied."""
        parts: list[Part] = [] if self.dense is None else [Compiled.of(self.dense, centre)]
        for part in self.without_dense().parts:
            if isinstance(part, Codes):
                parts.append(CompiledCodes.of(part))
            elif isinstance(part := part.ready(centre, np.empty(0)), Sparse):
                is_suited = CompiledSparse.suits(part)
                parts.append(CompiledSparse(part.values, part.terms) if is_suited else part)
        return Design(self.n_rows, self.n_terms, tuple(parts))

    def crossed(self) -> tuple[Design, Array] | None:
        """The same rows with the smallest factors as one, so that each row is added to one level.

        The matrix takes the result's columns back to these. None where it would save no time.
        """
        factors = sorted(
            (p for p in self.parts if isinstance(p, Codes)), key=lambda p: len(p.terms)
        )
        shape: list[int] = []
        for part in factors:
            n_cells = math.prod(shape) * (len(part.terms) + 1)
            cost = (self.n_terms + n_cells) ** 2 * self.n_terms
            if n_cells <= _MOST_CROSSED_LEVELS and cost <= _PRODUCTS_A_ROW * self.n_rows:
                shape.append(len(part.terms) + 1)
        if len(shape) < 2:
            return None
        small, n_cells = factors[: len(shape)], math.prod(shape)
        back = np.eye(self.n_terms + n_cells, self.n_terms)[:-1]
        for part, size, levels in zip(small, shape, np.indices(shape), strict=True):
            back[self.n_terms :, part.terms] = np.eye(size)[levels.ravel()[1:], 1:]
        others = (part for part in self.parts if not any(part is own for own in small))
        cells = Codes(cell_codes(small), np.arange(self.n_terms, len(back)))
        return Design(self.n_rows, len(back), (*others, cells)), back

    def without_dense(self) -> Design:
        return Design(self.n_rows, self.n_terms, self.parts[self.dense is not None :])

    def matvec(self, coef: Array) -> Array:
        """``X coef``, for ``coef`` of shape (n_terms,) or (n_terms, k)."""
        fused, others = self._fused_and_others()
        if others:
            product = others[0].matvec(coef[_run(others[0].terms)])
        else:
            product = filled_array((self.n_rows, *coef.shape[1:]))
        for part in others[1:]:
            product += part.matvec(coef[_run(part.terms)])
        add_in_place(fused, coef, product, is_transposed=False)
        product += coef[0]
        return product

    def rmatvec(self, residual: Array) -> Array:
        """``X' residual``, for ``residual`` of shape (n_rows,) or (n_rows, k)."""
        product = np.zeros((self.n_terms, *residual.shape[1:]))
        self.add_rmatvec(residual, product)
        return product

    def add_rmatvec(self, residual: Array, out: Array) -> None:
        """Add ``X' residual`` to ``out``, which must be contiguous."""
        fused, others = self._fused_and_others()
        out[0] += residual.sum(axis=0)
        for part in others:
            out[_run(part.terms)] += part.rmatvec(residual)
        add_in_place(fused, out, residual, is_transposed=True)

    def _fused_and_others(self) -> tuple[list[Part], list[Part]]:
        """The parts that the compiled loops add in place, and the others."""
        fused, others = list[Part](), list[Part]()
        for part in self.parts:
            is_fused = isinstance(part, CompiledCodes | CompiledSparse) and is_run(part.terms)
            (fused if is_fused else others).append(part)
        return fused, others

    def plain(self, scratch: Array) -> Design:
        """With every cell of the dense part stored."""
        if self.dense is None:
            return self
        return replace(self, parts=(self.dense.plain(scratch), *self.parts[1:]))

    def columns(self, terms: Array) -> Array:
        """Some columns as a dense matrix."""
        chosen = filled_array((self.n_rows, len(terms)), 1.0)
        for part in self.parts if terms.any() else ():
            places = np.searchsorted(part.terms, terms)
            positions = np.flatnonzero(places < np.searchsorted(part.terms, terms, "right"))
            if len(own := places[positions]) and isinstance(part, Codes):
                chosen[:, positions] = part.values[:, None] == own + 1
            elif len(own):
                chosen[:, positions] = as_array(part.values[:, own])
        return chosen

    def codes_of(self, factor: slice) -> Array:
        """Which of a run of dummies each row has, counting from 1, or 0 for none."""
        for part in self.parts:
            if isinstance(part, Codes) and part.terms[0] == factor.start:
                return part.values
        ramp = np.zeros(self.n_terms)
        ramp[factor] = np.arange(1, factor.stop - factor.start + 1)
        rows = replace(self, parts=tuple(p for p in self.parts if isinstance(p, Sparse)))
        return rows.matvec(ramp).clip(0, factor.stop - factor.start).astype(np.int32)

    @cached_property
    def is_used(self) -> Array:
        """A mask of the terms that some row has, and each part's first, so that none is empty."""
        is_used = np.zeros(self.n_terms, dtype=bool)
        for part in self.parts:
            is_used[_run(part.terms)] = part.used()
            is_used[part.terms[:1]] = True
        return is_used

    def used_terms(self, besides: Array | int = 0) -> Array:
        """In order: those of ``is_used``, the constant, and any besides."""
        is_used = self.is_used.copy()
        is_used[0] = is_used[besides] = True
        return np.flatnonzero(is_used)

    def narrowed(self, terms: Array) -> Design:
        """The same rows with these terms alone, which must include those of ``used_terms``."""
        parts = []
        for part in self.parts:
            start, stop = np.searchsorted(terms, [part.terms[0], part.terms[-1] + 1])
            new, wanted = np.arange(start, stop), terms[start:stop]
            if is_run(part.terms):
                parts.append(part.narrowed(wanted - part.terms[0], new))
            else:
                columns = np.searchsorted(part.terms, wanted)
                is_own = part.terms[columns] == wanted
                parts.append(part.narrowed(columns[is_own], new[is_own]))
        return Design(self.n_rows, len(terms), tuple(parts))

    def premultiplied(self, left: Any) -> Any:
        """``left X``, where both it and the result are CSR arrays."""
        products = [sparse.csr_array(left.sum(axis=1).reshape(-1, 1))]
        for part in self.parts:
            if isinstance(part, Codes):
                products.append(
                    sparse.csr_array(left @ part.indicators(np.ones(self.n_rows)).T)[:, 1:]
                )
            else:
                products.append(sparse.csr_array(left @ part.values))
        joined = sparse.hstack(products, format="csr")
        terms = np.concatenate([[0], *(part.terms for part in self.parts)])
        shape = (left.shape[0], self.n_terms)
        return sparse.csr_array((joined.data, terms[joined.indices], joined.indptr), shape=shape)

    def add_by_group(
        self,
        residuals: Array,
        groups: Array,
        shares: Array | float,
        table: Array,
        places: Array,
        centre: Array | None,
    ) -> None:
        """Add each centred row, times its residual, to these places of its group's row.

        Its share goes to the last column.
        """
        factors = [part for part in self.parts if isinstance(part, Codes)]
        is_compiled = loops is not None and allows_compiled()
        rest = tuple(p for p in self.parts if isinstance(p, Sparse) or not is_compiled)
        if is_compiled:
            dense = self.dense or Dense(np.empty((self.n_rows, 0)), np.empty(0, dtype=np.intp))
            terms = np.concatenate([[0], dense.terms, *(np.append(0, p.terms) for p in factors)])
            Compiled.of(dense, centre).add_by_group(
                (residuals, groups, shares), factors, places[terms], table
            )
        else:
            table[:, -1] += np.bincount(groups, np.broadcast_to(shares, len(groups)), len(table))
        if rest or not is_compiled:
            entries = (residuals, groups, np.arange(self.n_rows + 1))
            left = sparse.csc_array(entries, shape=(len(table), self.n_rows)).tocsr()
            sums = replace(self, parts=rest).centred(centre).premultiplied(left).tocoo()
            own = sums.col >= is_compiled  # the loop has added the constant
            table[sums.row[own], places[sums.col[own]]] += sums.data[own]

    def add_gram(self, weights: Array, out: Array, scratch: Array) -> None:
        """Add ``X' diag(weights) X`` to ``out``. The weights may be negative."""
        margin = self.without_dense().rmatvec(weights)
        if self.dense is not None:
            margin[self.dense.terms], gram = self.dense.margin_and_gram(weights, scratch)
            out[_cells(self.dense, self.dense)] += gram
        out[0] += margin
        out[1:, 0] += margin[1:]
        stored: list[Part] = []
        for part in self.parts:
            if isinstance(part, Codes):
                out[part.terms, part.terms] += margin[part.terms]
            elif isinstance(part, Sparse):
                out[_cells(part, part)] += cross_gram(part, part, weights)
            elif len(self.parts) > 1:
                part = part.plain(scratch)
            for earlier in stored:
                cross = cross_gram(earlier, part, weights)
                out[_cells(earlier, part)] += cross
                out[_cells(part, earlier)] += cross.T
            stored.append(part)

    def fused_grams(
        self, weights: Sequence[Array], residuals: Sequence[Array]
    ) -> tuple[Array, Array]:
        """``X' diag(w) X`` for each of the weights and ``X' r`` for each residual, in one read."""
        assert isinstance(self.dense, Compiled)
        matrices, products = self.dense.grams(weights, residuals)
        order = np.argsort(np.append(self.dense.terms, 0))
        return matrices[:, order[:, None], order], products[:, order]

    def moments(self, weights: Array, scratch: Array) -> Array:
        """``X' weights``, and below it the same with every entry of X squared."""
        sums = np.zeros((2, self.n_terms))
        sums[:, 0] = weights.sum()
        for part in self.parts:
            sums[:, part.terms] = part.moments(weights, scratch)
        return sums

    def square_matvec(self, coef: Array, scratch: Array) -> Array:
        """``X coef``, with every entry of X squared."""
        product = self.without_dense().squared(scratch).matvec(coef)
        if self.dense is not None:
            product += self.dense.square_matvec(coef[self.dense.terms], scratch)
        return product

    def quadratic(self, matrix: Array) -> Array:
        """``x' matrix x`` for each row x, of a symmetric matrix. No part may be sparse."""
        factors = self.without_dense()
        # Code 0 has no term, and takes a last row and column of zeros.
        padded = np.pad(matrix, (0, 1))
        terms = [np.append(self.n_terms, part.terms) for part in factors.parts]
        total = 2.0 * factors.matvec(matrix[0]) - matrix[0, 0]
        for k, (part, own) in enumerate(zip(factors.parts, terms, strict=True)):
            total += padded[own, own].take(part.values)
            for other, theirs in zip(factors.parts[:k], terms[:k], strict=True):
                total += 2.0 * padded[np.ix_(own, theirs)][part.values, other.values]
        if (dense := self.dense) is not None:
            beside = factors.matvec(2.0 * matrix[:, dense.terms])
            beside += dense.matvec(matrix[np.ix_(dense.terms, dense.terms)])
            total += np.einsum("ij,ij->i", beside, dense.values)
        return np.asarray(total)

    def squared(self, scratch: Array) -> Design:
        """The design with every entry squared."""
        parts = tuple(part.squared(scratch) for part in self.parts)
        return Design(self.n_rows, self.n_terms, parts)


def _run(terms: Array) -> Rows:
    """Rising terms as a slice if possible, which spares a copy."""
    return slice(terms[0], terms[-1] + 1) if is_run(terms) else terms


def _cells(rows: Part, columns: Part) -> tuple[Rows, Rows]:
    """Where two parts meet in a Gram matrix: as slices if possible, which is far faster."""
    down, across = rows.terms, columns.terms
    if is_run(down) and is_run(across):
        return slice(down[0], down[-1] + 1), slice(across[0], across[-1] + 1)
    return down[:, None], across
