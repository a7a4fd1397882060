"""Rows at hand as a matrix, for methods that multiply by it many times."""

from __future__ import annotations

import numpy as np

from parerm._design import Basis
from parerm._shard.model import CompiledBackend, Model
from parerm._shard.rows import Shard
from parerm._typing import Array


class Columns:
    """The centred design X of a model with one output, times the basis B.

    Vectors and matrices have an entry for each of the basis's free coordinates.
    """

    def __init__(self, rows: Shard, model: Model, basis: Basis) -> None:
        self.basis, self._design = basis, rows.design.centred(model.centre)
        is_compiled = isinstance(model.backend, CompiledBackend)
        self._for_grams = self._design.compiled(None) if is_compiled else self._design
        self._replaced = self._design.matvec(basis.directions) if len(basis.replaced) else None
        self._offset, dense = rows.offset, self._design.dense
        self._scratch = np.empty(0 if dense is None else dense.values.size)

    def predictor(self, theta: Array) -> Array:
        eta = self._design.matvec(theta)
        return eta if self._offset is None else eta + self._offset

    def times(self, coordinates: Array) -> Array:
        return self._design.matvec(self.basis.expand(coordinates))

    def transposed(self, residuals: Array) -> Array:
        product = self._design.rmatvec(residuals)
        if self._replaced is not None:
            product[self.basis.replaced] = np.dot(residuals, self._replaced)
        return np.asarray(product[self.basis.free])

    def gram(self, weights: Array, diagonal: Array | None = None) -> Array:
        """``B' (X' diag(weights) X + diag(diagonal)) B``."""
        gram = np.zeros((self._design.n_terms,) * 2)
        self._for_grams.add_gram(weights, gram, self._scratch)
        if self._replaced is not None:
            weighted = weights[:, None] * self._replaced
            self.basis.fill(gram, self._design.rmatvec(weighted), self._replaced.T @ weighted)
        if diagonal is None:
            return self.basis.restrict(gram)
        return self.basis.add_diagonal(gram, diagonal)
