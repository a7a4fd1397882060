"""The coordinates in which Gram matrices are formed.

A Gram matrix squares the condition number of its columns. So a column that is nearly a
combination of earlier ones is replaced, row by row, by what is left of it without them.
That keeps the accuracy of a QR factorisation, and costs nothing for the other columns.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from parerm._typing import Array


@dataclass(frozen=True)
class Basis:
    """A unit upper-triangular matrix B: the identity, except in the replaced columns.

    Attributes
    ----------
    free : the coefficients that may move, as a mask
    replaced : the positions of the replaced columns, all free
    directions : those columns of B, of shape (n_coefficients, n_replaced)
    """

    free: Array
    replaced: Array
    directions: Array

    @classmethod
    def identity(cls, free: Array) -> Basis:
        return cls(free, np.empty(0, dtype=np.intp), np.empty((len(free), 0)))

    def expand(self, coordinates: Array) -> Array:
        """``B coordinates``, for a vector or matrix with a row for each free coefficient."""
        full = np.zeros((len(self.free), *coordinates.shape[1:]))
        full[self.free] = coordinates
        if len(self.replaced):
            along = full[self.replaced]
            full[self.replaced] = 0.0
            full += self.directions @ along
        return full

    def coordinates(self, step: Array) -> Array:
        """``B^-1 step``."""
        if not len(self.replaced):
            return step
        along = np.linalg.solve(self.directions[self.replaced], step[self.replaced])
        coordinates = step - self.directions @ along
        coordinates[self.replaced] = along
        return np.asarray(coordinates)

    def project(self, gradient: Array) -> Array:
        """``B' gradient``."""
        projected = gradient.copy()
        projected[self.replaced] = gradient @ self.directions
        return projected

    def add_diagonal(self, gram: Array, diagonal: Array) -> Array:
        """``gram + B' diag(diagonal) B``, on the free coefficients."""
        added = np.diag(diagonal)
        if len(self.replaced):
            cross = diagonal[:, None] * self.directions
            self.fill(added, cross, self.directions.T @ cross)
        added += gram
        return self.restrict(added)

    def fill(self, gram: Array, cross: Array, corner: Array) -> None:
        """Write the products of the replaced columns with the plain ones and with each other."""
        if not len(self.replaced):
            return
        gram[:, self.replaced] = cross
        gram[self.replaced] = cross.T
        gram[np.ix_(self.replaced, self.replaced)] = corner

    def restrict(self, gram: Array) -> Array:
        return gram if self.free.all() else gram[np.ix_(self.free, self.free)]

    def widened(self, positions: Array, free: Array) -> Basis:
        """As some of more coefficients. ``free`` says which of the others may move."""
        free, directions = free.copy(), np.zeros((len(free), len(self.replaced)))
        free[positions], directions[positions] = self.free, self.directions
        return Basis(free, positions[self.replaced], directions)

    def replacing(self, columns: Array, combinations: Array) -> Basis:
        """This basis with some free columns swapped for combinations of the present ones."""
        new = np.flatnonzero(self.free)[columns]
        others = ~np.isin(self.replaced, new)
        return Basis(
            self.free,
            np.concatenate([self.replaced[others], new]),
            np.hstack([self.directions[:, others], self.expand(combinations)]),
        )
