"""Dense columns whose products are compiled loops, for fits large enough to repay loading them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from types import ModuleType
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from parerm._design.parts import Dense
from parerm._typing import Array, Rows

# Wider, a tile of rows leaves the cache, and BLAS forms a Gram matrix faster.
MOST_GRAM_COLUMNS = 256
_NO_WEIGHTS = np.empty(0)


def _kernels() -> ModuleType:
    from parerm import _kernels

    return _kernels


@dataclass(frozen=True)
class Compiled(Dense):
    """``values - centre``, which is not stored, for products with one vector at a time."""

    centre: Array

    @classmethod
    def of(cls, part: Dense, centre: Array | None) -> Compiled:
        own = np.zeros(len(part.terms)) if centre is None else centre[part.terms]
        return cls(part.values, part.terms, own)

    @cached_property
    def _matrix(self) -> tuple[Array, int, bool, Array]:
        """The first arguments of every loop."""
        values, (n_rows, width) = self.values, self.values.shape
        # A single row or column has whatever strides its history gave it.
        by_column = width == 1 or (n_rows > 1 and self._is_by_column)
        inner, outer = values.strides if by_column else values.strides[::-1]
        # A Dask array's chunks may be unaligned, which the loops, unlike BLAS, do not mind.
        is_regular = inner == values.itemsize and outer > 0 and outer % inner == 0
        if not (is_regular and values.dtype in (np.float64, np.float32)):
            values = np.array(values, np.float64, order="F" if by_column else "C")
            outer = values.itemsize * (n_rows if by_column else width)
        step = outer // values.itemsize
        span = (width - 1) * step + n_rows if by_column else (n_rows - 1) * step + width
        cells = as_strided(values, (span,), (values.itemsize,), writeable=False)
        return cells, step, by_column, _vector(self.centre)

    def _run(self, loop: str, *arguments: Any) -> Any:
        return _kernels().run(loop, *self._matrix, *arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return Compiled, (self.values, self.terms, self.centre)

    def take(self, rows: Rows) -> Compiled:
        return Compiled(self.values[rows], self.terms, self.centre)

    def stack(self, parts: Sequence[Any]) -> Dense:
        return Dense(np.concatenate([part.values - part.centre for part in parts]), self.terms)

    def ready(self, centre: Array | None, scratch: Array) -> Dense:
        return self.plain(scratch).ready(centre, scratch)

    def plain(self, scratch: Array) -> Dense:
        return Dense(np.subtract(self.values, self.centre, out=self.like(scratch)), self.terms)

    def matvec(self, coef: Array) -> Array:
        product = np.zeros(len(self.values))
        if coef.any():
            self._run("add_products", _vector(coef), product)
        return product

    def rmatvec(self, residual: Array) -> Array:
        product = np.zeros(len(self.terms))
        self._run("add_transposed_products", _vector(residual), product)
        return product

    def square_matvec(self, coef: Array, scratch: Array) -> Array:
        product = np.zeros(len(self.values))
        self._run("add_square_products", _vector(coef), product)
        return product

    def margin_and_gram(self, weights: Array, scratch: Array) -> tuple[Array, Array]:
        if len(self.terms) > MOST_GRAM_COLUMNS:
            return self.plain(scratch).margin_and_gram(weights, scratch)
        (bordered,), _ = self.grams([weights], [])
        return bordered[-1, :-1], bordered[:-1, :-1]

    def grams(self, weights: Sequence[Array], residuals: Sequence[Array]) -> tuple[Array, Array]:
        """Gram matrices and transposed products from one read, with a last column of ones."""
        stacked = (np.reshape(rows, (-1, len(self.values))) for rows in (weights, residuals))
        matrices, products = self._run("grams", *map(_vector, stacked))
        return matrices, products

    def moments(self, weights: Array, scratch: Array) -> tuple[Array, Array]:
        first, second = np.zeros((2, len(self.terms)))
        self._run("add_moments", _vector(weights), first, second)
        return first, second

    def loss_and_gradient(
        self, coef: Array, loss_name: str, y: Array, weights: Array | None, eta: Array
    ) -> tuple[float, Array]:
        """The summed loss and its gradient in these columns, from one read of them.

        ``eta`` comes with the rest of the predictor, and leaves with the weighted derivatives.
        """
        gradient = np.zeros(len(self.terms))
        rows = _vector(y), _vector(_NO_WEIGHTS if weights is None else weights), eta
        code = _kernels().LOSS_CODES[loss_name]
        return self._run("add_gradient", _vector(coef), code, *rows, gradient), gradient


def _vector(values: Any) -> Array:
    """In one form, since Numba compiles a loop again for each form that it meets."""
    view = np.require(values, np.float64, ("C", "A")).view()
    view.flags.writeable = False
    return view
