"""The three ways in which columns are stored.

Each part knows which of the model's terms its columns are. Products take one vector or a
matrix of several. They use ``np.dot``, which releases the GIL where ``@`` may not.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self, TypeAlias

import numpy as np
from scipy import sparse

from parerm._columns import code_type, used_codes
from parerm._kernels import LOSS_CODES, loops
from parerm._memory import looked_up, reused_array
from parerm._typing import Array, Rows

# Wider, a tile of rows leaves the cache, and BLAS forms a Gram matrix faster.
MOST_GRAM_COLUMNS = 256
_CACHED_CELLS = 30_000
_MOST_FUSED_FACTORS = 16  # as in loops.c


@dataclass(frozen=True)
class Dense:
    values: Array
    terms: Array

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickle would turn a column-major slice row-major, which changes the rounding of sums.
        values = np.asfortranarray(self.values) if self._is_by_column else self.values
        return _arrived, (values, self.terms)

    @property
    def _is_by_column(self) -> bool:
        return abs(self.values.strides[0]) < abs(self.values.strides[1])

    @property
    def row_cost(self) -> float:
        return len(self.terms)

    @property
    def _product(self) -> Any:
        # Only matmul hands BLAS a slice of a column-major array without copying it.
        return np.dot if self.values.flags.forc else np.matmul

    def take(self, rows: Rows) -> Dense:
        # For rows that lie whole, take is twice as fast as indexing. Others it would copy first.
        is_whole = self.values.flags.c_contiguous and self.values.flags.aligned
        if is_whole and isinstance(rows, np.ndarray) and rows.dtype != bool:
            return Dense(self.values.take(rows, axis=0), self.terms)
        return Dense(self.values[rows], self.terms)

    def used(self) -> Array:
        """A mask of the columns that may have an entry."""
        return np.ones(len(self.terms), dtype=bool)

    def narrowed(self, columns: Array, terms: Array) -> Dense:
        """With these columns alone, which must include all ``used``, as these new terms."""
        return Dense(self.values, terms)

    def centred(self, centre: Array | None, dtype: Any, order: Array | None) -> Dense:
        values, size = reused_array(self.values.shape, dtype), _CACHED_CELLS // len(self.terms) + 1
        size = max(min(size, len(values)), 1)
        own = 0.0 if centre is None else centre[self.terms]
        places = np.arange(len(values), dtype=np.int32)
        if order is not None:
            places[order] = places.copy()
        # Each row as one item, which is several times faster to put in its place.
        row = np.dtype((np.void, values.shape[1] * values.itemsize))
        rounded = reused_array((size, len(self.terms)), dtype)
        scratch = (
            reused_array(rounded.shape[::-1]).T
            if self._is_by_column
            else reused_array(rounded.shape)
        )
        with np.errstate(over="ignore"):
            for run in (slice(start, start + size) for start in range(0, len(values), size)):
                count = len(places[run])
                rounded[:count] = np.subtract(self.values[run], own, out=scratch[:count])
                values.view(row)[:, 0][places[run]] = rounded.view(row)[:count, 0]
        return Dense(values, self.terms)

    def stack(self, parts: Sequence[Any]) -> Dense:
        return Dense(np.concatenate([part.values for part in parts]), self.terms)

    def matvec(self, coef: Array) -> Array:
        return np.asarray(self._product(self.values, coef))

    def rmatvec(self, residual: Array) -> Array:
        return np.asarray(self._product(self.values.T, residual))

    def square_matvec(self, coef: Array, scratch: Array) -> Array:
        return self.squared(scratch).matvec(coef)

    def margin_and_gram(self, weights: Array, scratch: Array) -> tuple[Array, Array]:
        """``X' weights`` and ``X' diag(weights) X``."""
        return self.rmatvec(weights), self._gram(weights, scratch)

    def _gram(self, weights: Array, scratch: Array) -> Array:
        if weights.min() == weights.max():
            return np.asarray(weights[0] * self._product(self.values.T, self.values))
        # Scaling by the root lets BLAS form one triangle only.
        root = np.sqrt(np.abs(weights))[:, None]
        scaled = np.multiply(self.values, root, out=self.like(scratch))
        negative = weights < 0
        gram: Array = np.dot(scaled.T, scaled)
        if not negative.any():
            return gram
        if not (weights > 0).any():
            return np.negative(gram)
        below = scaled[negative]
        return np.asarray(np.subtract(gram, 2.0 * np.dot(below.T, below)))

    def moments(self, weights: Array, scratch: Array) -> tuple[Array, Array]:
        """The weighted sums of each column, and of its squares."""
        return self.rmatvec(weights), self.squared(scratch).rmatvec(weights)

    def squared(self, scratch: Array) -> Dense:
        return Dense(np.square(self.plain(scratch).values, out=self.like(scratch)), self.terms)

    def plain(self, scratch: Array) -> Dense:
        """The same columns, with every cell stored in ``values``."""
        return self

    def like(self, scratch: Array) -> Array:
        """A view of the scratch vector with this part's shape and memory order."""
        order: Literal["C", "F"] = "F" if self._is_by_column else "C"
        return scratch[: self.values.size].reshape(self.values.shape, order=order)

    def ready(self, centre: Array | None, scratch: Array) -> Dense:
        """These columns less their centre, in a form that BLAS takes without a copy."""
        has_unit_step = self.values.dtype == np.float64 and 8 in self.values.strides
        if centre is None and has_unit_step and self.values.flags.aligned:
            return self
        values = self.like(scratch)
        if centre is None:
            np.copyto(values, self.values)
        else:
            np.subtract(self.values, centre[self.terms], out=values)
        return Dense(values, self.terms)


def _arrived(values: Array, terms: Array) -> Dense:
    # Arrays reach workers unaligned, which makes every sweep over twice as slow.
    return Dense(values if values.flags.aligned else values.copy(order="K"), terms)


@dataclass(frozen=True)
class Codes:
    """A factor: code k stands for its k-th term, counting from 1, and code 0 for no term."""

    values: Array
    terms: Array

    row_cost = 2.0

    def take(self, rows: Rows) -> Codes:
        return Codes(self.values[rows], self.terms)

    def used(self) -> Array:
        return used_codes(self.values - 1, len(self.terms))

    def narrowed(self, columns: Array, terms: Array) -> Codes:
        if len(columns) == len(self.terms):
            return Codes(self.values, terms)
        codes = np.zeros(len(self.terms) + 1, code_type(len(columns)))
        codes[columns + 1] = np.arange(1, len(columns) + 1)
        return Codes(looked_up(codes, self.values), terms)

    def stack(self, parts: Sequence[Any]) -> Codes:
        return Codes(np.concatenate([part.values for part in parts]), self.terms)

    def matvec(self, coef: Array) -> Array:
        return np.concatenate([np.zeros((1, *coef.shape[1:])), coef]).take(self.values, axis=0)

    def rmatvec(self, residual: Array) -> Array:
        if residual.ndim == 1:
            return np.bincount(self.values, residual, len(self.terms) + 1)[1:]
        return np.asarray(self.indicators(np.ones(len(residual))) @ residual)[1:]

    def moments(self, weights: Array, scratch: Array) -> tuple[Array, Array]:
        sums = self.rmatvec(weights)
        return sums, sums

    def squared(self, scratch: Array) -> Codes:
        return self

    def indicators(self, weights: Array) -> Any:
        """The weighted dummies, transposed and sparse, with a first row for code 0."""
        shape = (len(self.terms) + 1, len(weights))
        return sparse.csc_array((weights, self.values, np.arange(len(weights) + 1)), shape=shape)

    def ready(self, centre: Array | None, scratch: Array) -> Codes:
        return Codes(self.values.astype(np.intp, copy=False), self.terms)


@dataclass(frozen=True)
class Sparse:
    values: Any  # a CSR array
    terms: Array

    @property
    def row_cost(self) -> float:
        return float(2.0 * self.values.nnz / max(self.values.shape[0], 1))

    def take(self, rows: Rows) -> Sparse:
        if isinstance(rows, slice):
            return Sparse(row_range(self.values, rows), self.terms)
        return Sparse(self.values[rows], self.terms)

    def used(self) -> Array:
        is_used = np.zeros(len(self.terms), dtype=bool)
        is_used[self.values.indices] = True
        return is_used

    def narrowed(self, columns: Array, terms: Array) -> Sparse:
        rows, shape = self.values, (self.values.shape[0], len(columns))
        places = np.zeros(len(self.terms), rows.indices.dtype)
        places[columns] = np.arange(len(columns))
        return Sparse(_view(sparse.csr_array, shape, rows, indices=places[rows.indices]), terms)

    def stack(self, parts: Sequence[Any]) -> Sparse:
        return Sparse(sparse.vstack([part.values for part in parts], format="csr"), self.terms)

    def matvec(self, coef: Array) -> Array:
        return np.asarray(self.values @ coef)

    def rmatvec(self, residual: Array) -> Array:
        rows = self.values
        return np.asarray(_view(sparse.csc_array, rows.shape[::-1], rows) @ residual)

    def scaled(self, weights: Array) -> Any:
        rows = self.values
        data = rows.data * np.repeat(weights, np.diff(rows.indptr))
        return _view(sparse.csr_array, rows.shape, rows, data=data)

    def moments(self, weights: Array, scratch: Array) -> tuple[Array, Array]:
        return self.rmatvec(weights), self.squared(scratch).rmatvec(weights)

    def squared(self, scratch: Array) -> Sparse:
        rows = self.values
        data = np.square(rows.data, dtype=np.float64)
        return Sparse(_view(sparse.csr_array, rows.shape, rows, data=data), self.terms)

    def ready(self, centre: Array | None, scratch: Array) -> Sparse:
        """Only columns that are all but full have a centre, so this stays as sparse as it is."""
        if centre is None or not centre[self.terms].any():
            return self
        ones = sparse.csr_array(np.ones((self.values.shape[0], 1)))
        return Sparse(self.values - ones @ sparse.csr_array(centre[self.terms][None]), self.terms)


Part: TypeAlias = Dense | Codes | Sparse


def cell_codes(factors: Sequence[Part]) -> Array:
    """Each row's combination of their levels, of which there may be up to 2**15."""
    codes = np.zeros(len(factors[0].values), np.int16)
    for part in factors:
        codes *= len(part.terms) + 1
        codes += part.values
    return codes


def row_range(matrix: Any, rows: slice) -> Any:
    """Consecutive rows of a CSR array, without the search and copy of SciPy's slicing."""
    start, stop, _ = rows.indices(matrix.shape[0])
    if stop - start == matrix.shape[0]:
        return matrix
    first, last = matrix.indptr[start], matrix.indptr[stop]
    return _view(
        sparse.csr_array,
        (stop - start, matrix.shape[1]),
        matrix,
        data=matrix.data[first:last],
        indices=matrix.indices[first:last],
        indptr=matrix.indptr[start : stop + 1] - first,
    )


def _view(kind: Any, shape: tuple[int, int], matrix: Any, **arrays: Array) -> Any:
    """A compressed array on the matrix's own arrays, or on others in their place."""
    view = kind(shape)
    # Set afterwards, since the constructor copies a small view of a large array.
    for name in ("data", "indices", "indptr"):
        setattr(view, name, arrays.get(name, getattr(matrix, name)))
    return view


def cross_gram(left: Part, right: Part, weights: Array) -> Array:
    """``left' diag(weights) right``, where the parts come in the order dense, sparse, codes."""
    if isinstance(right, Codes):
        if isinstance(left, Codes):
            width = len(right.terms) + 1
            cells = (len(left.terms) + 1) * width
            table = np.bincount(
                np.multiply(left.values, width, dtype=np.intp) + right.values, weights, cells
            )
            return table.reshape(-1, width)[1:, 1:]
        return as_array(right.indicators(weights) @ left.values)[1:].T
    assert isinstance(right, Sparse)
    return as_array(right.scaled(weights).T @ left.values).T


def as_array(matrix: Any) -> Array:
    return np.asarray(matrix if isinstance(matrix, np.ndarray) else matrix.toarray())


@dataclass(frozen=True)
class Compiled(Dense):
    """``values - centre``, which is not stored. It is made for one block, and never sent."""

    centre: Array

    @classmethod
    def of(cls, part: Dense, centre: Array | None) -> Self:
        values = part.values
        if values.dtype not in (np.float64, np.float32):
            values = values.astype(np.float64)
        own = np.zeros(len(part.terms)) if centre is None else centre[part.terms]
        return cls(values, part.terms, own)

    def _run(self, loop: str, *arguments: Any) -> Any:
        return getattr(loops, loop)(self.values, self.centre, *arguments)

    def plain(self, scratch: Array) -> Dense:
        return Dense(np.subtract(self.values, self.centre, out=self.like(scratch)), self.terms)

    def matvec(self, coef: Array) -> Array:
        product = np.zeros(len(self.values))
        if coef.any():
            self._run("products", as_doubles(coef), product, False)
        return product

    def rmatvec(self, residual: Array) -> Array:
        product = np.zeros(len(self.terms))
        self._run("moments", as_doubles(residual), product, None, 0)
        return product

    def square_matvec(self, coef: Array, scratch: Array) -> Array:
        product = np.zeros(len(self.values))
        self._run("products", as_doubles(coef), product, True)
        return product

    def probe(self, probes: Array, constants: Array) -> tuple[Array, Array]:
        """Of the products with at most 9 columns: the first, and the others' summed squares."""
        first, squares = np.zeros((2, len(self.values)))
        self._run("probe", padded_probes(np.vstack([probes, constants])), first, squares, 0)
        return first, squares

    def expand(self, *arguments: Any) -> None:
        self._run("expand", *arguments)

    def expand_targets(self, *arguments: Any) -> None:
        self._run("expand_targets", *arguments)

    def add_by_group(
        self, rows: tuple[Any, ...], factors: Sequence[Codes], places: Array, table: Array
    ) -> None:
        """``rows`` has their residuals, groups and shares."""
        n_slots = np.array([len(part.terms) + 1 for part in factors], np.int32)
        codes = reused_array((len(factors), len(self.values)), np.int32)
        for own, part in zip(codes, factors, strict=True):
            own[:] = part.values
        rows = as_doubles(rows[0]), np.ascontiguousarray(rows[1], np.int32), as_doubles(rows[2])
        self._run("by_group", *rows, n_slots, codes, places.astype(np.int64), table, table.shape[1])

    def margin_and_gram(self, weights: Array, scratch: Array) -> tuple[Array, Array]:
        if len(self.terms) > MOST_GRAM_COLUMNS:
            return self.plain(scratch).margin_and_gram(weights, scratch)
        (bordered,), _ = self.grams([weights], [])
        return bordered[-1, :-1], bordered[:-1, :-1]

    def grams(self, weights: Sequence[Array], residuals: Sequence[Array]) -> tuple[Array, Array]:
        """Gram matrices and transposed products from one read, with a last column of ones."""
        size = len(self.terms) + 1
        sums = np.zeros((len(weights), size, size)), np.zeros((len(residuals), size))
        self._run("grams", as_doubles(weights), as_doubles(residuals), *sums, len(weights))
        return sums

    def moments(self, weights: Array, scratch: Array) -> tuple[Array, Array]:
        first, second = np.zeros((2, len(self.terms)))
        self._run("moments", as_doubles(weights), first, second, 0)
        return first, second

    def loss_and_gradient(
        self, coef: Array, loss_name: str, y: Array, weights: Array | None, eta: Array
    ) -> tuple[float, Array]:
        """The summed loss and its gradient in these columns, from one read of them.

        ``eta`` comes with the rest of the predictor, and leaves with the weighted derivatives.
        """
        gradient = np.zeros(len(self.terms))
        rows = as_doubles(y), None if weights is None else as_doubles(weights), eta
        value = self._run("gradient", as_doubles(coef), *rows, gradient, LOSS_CODES[loss_name])
        return value, gradient


@dataclass(frozen=True)
class CompiledCodes(Codes):
    """Reads the codes in their own width."""

    @classmethod
    def of(cls, part: Codes) -> Self:
        return cls(np.require(part.values, requirements=("C", "A")), part.terms)

    def matvec(self, coef: Array) -> Array:
        product = np.zeros(len(self.values))
        loops.by_code(self.values, np.append(0.0, coef), product, False)
        return product

    def rmatvec(self, residual: Array) -> Array:
        sums = np.zeros(len(self.terms) + 1)
        loops.by_code(self.values, sums, as_doubles(residual), True)
        return sums[1:]


@dataclass(frozen=True)
class CompiledSparse(Sparse):
    @staticmethod
    def suits(part: Sparse) -> bool:
        rows = part.values
        has_narrow_indices = rows.indices.dtype == rows.indptr.dtype == np.int32
        return has_narrow_indices and rows.dtype in (np.float32, np.float64) and is_run(part.terms)

    def squared(self, scratch: Array) -> Sparse:
        return CompiledSparse(super().squared(scratch).values, self.terms)


def is_run(terms: Array) -> bool:
    """Whether these rising terms have no gaps."""
    return bool(len(terms) and terms[-1] - terms[0] == len(terms) - 1)


def add_in_place(
    parts: Sequence[Part], by_term: Array, by_row: Array, *, is_transposed: bool
) -> None:
    """Add compiled parts' product to the rows' vector, or if transposed to that of all terms."""
    if not parts:
        return
    by_term, by_row = (
        (by_term, as_doubles(by_row)) if is_transposed else (as_doubles(by_term), by_row)
    )
    for part in parts:
        if isinstance(part, Sparse):
            arrays = (part.values.indptr, part.values.indices, part.values.data)
            own = (np.require(array, requirements=("C", "A")) for array in arrays)
            loops.by_entries(*own, by_term[part.terms[0] :], by_row, is_transposed)
    factors = [part for part in parts if isinstance(part, Codes)]
    for first in range(0, len(factors), _MOST_FUSED_FACTORS):
        some = factors[first : first + _MOST_FUSED_FACTORS]
        codes = [part.values for part in some] + [None] * (_MOST_FUSED_FACTORS - len(some))
        starts = np.array([part.terms[0] for part in some], np.int64)
        loops.by_factors(starts, by_term, by_row, *codes, is_transposed)


def padded_probes(probes: Array) -> Array:
    """With the nine columns that the loops expect."""
    return np.pad(probes, ((0, 0), (0, 9 - probes.shape[1])))


def as_doubles(values: Any) -> Array:
    doubles = np.ascontiguousarray(values, np.float64)
    return doubles if doubles.flags.aligned else doubles.copy()
