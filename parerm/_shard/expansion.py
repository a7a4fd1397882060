"""The loss of some rows to second order at a point, without the rows."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from parerm._design import Basis
from parerm._shard.rows import Spillable
from parerm._shard.sums import RowMeans, Sums, take_terms
from parerm._typing import Array

ROUNDING = 2e-5


@dataclass(frozen=True, kw_only=True)
class Request:
    """Which sums to form.

    Attributes
    ----------
    hessian : that of the loss, or in its place the Gram matrix of the rows that are not flat
    flat_below : a row is flat when both derivatives of its loss are smaller than this
    may_round : whether the matrices may be off by ``ROUNDING`` of their size in any direction
    """

    basis: Basis
    hessian: Literal["loss", "gram"] | None = "loss"
    meat: bool = True
    flat_below: float = 0.0
    may_round: bool = False


@dataclass(frozen=True)
class Meat(Sums):
    """Sums of the rows' gradients s under the weights u of ``Shard.meat_shares``."""

    outer: Array  # sum of u s s'
    first: Array  # sum of u s
    weight: float  # sum of u

    def about(self, gradient: Array) -> Array:
        """M: the gradients' scatter about their mean, which under a penalty is not zero."""
        cross = np.outer(self.first - 0.5 * self.weight * gradient, gradient)
        return np.asarray(self.outer - cross - cross.T)


@dataclass(frozen=True)
class Expansion(Spillable):
    """Weighted sums over rows at ``point``, divided by one total weight so that they add.

    Vectors and matrices are in the basis that the sweep was given. A move is along that
    basis's coordinates.

    Attributes
    ----------
    point, centre : the coefficients, and the centre of the columns that they multiply
    plain_diagonal : the Hessian's diagonal in the identity basis
    """

    point: Array
    centre: Array
    n_rows: int
    loss: float
    gradient: Array
    hessian: Array | None
    plain_diagonal: Array | None
    meat: Meat | None
    means: RowMeans

    def __add__(self, other: Expansion) -> Expansion:
        """The expansion of both sets of rows, which must have the same centre and point."""
        hessian = diagonal = None
        if self.hessian is not None and self.plain_diagonal is not None:
            hessian = self.hessian + other.hessian
            diagonal = self.plain_diagonal + other.plain_diagonal
        return replace(
            self,
            n_rows=self.n_rows + other.n_rows,
            loss=self.loss + other.loss,
            gradient=self.gradient + other.gradient,
            hessian=hessian,
            plain_diagonal=diagonal,
            meat=self.meat + other.meat if self.meat and other.meat else None,
            means=self.means + other.means,
        )

    def __sub__(self, other: Expansion) -> Expansion:
        return self + other._times(-1.0, -1.0, -1)

    def scaled(self, factor: float) -> Expansion:
        """As if the total weight had been this many times smaller."""
        return self._times(factor, factor**2, 1)

    def _times(self, factor: float, of_meat: float, of_counts: int) -> Expansion:
        def times(values: Any, by: float = factor) -> Any:
            return None if values is None else by * values

        *means, n_flat = vars(self.means).values()
        meat = self.meat and Meat(*(times(part, of_meat) for part in vars(self.meat).values()))
        return replace(
            self,
            n_rows=of_counts * self.n_rows,
            loss=factor * self.loss,
            gradient=times(self.gradient),
            hessian=times(self.hessian),
            plain_diagonal=times(self.plain_diagonal),
            meat=meat,
            means=replace(RowMeans(*map(times, means)), n_flat=of_counts * n_flat),
        )

    def moved_to(self, point: Array) -> Expansion:
        """The same quadratic, expanded at another point. The meat is carried over unchanged."""
        step = point - self.point
        if not np.any(np.abs(step) > 0):
            return self
        assert self.hessian is not None
        gradient = self.gradient + self.hessian @ step
        loss = self.loss + 0.5 * float(np.dot(self.gradient + gradient, step))
        return replace(self, point=point, loss=loss, gradient=gradient)

    def in_terms(self, taken: Array) -> Expansion:
        """For other terms, as in ``take_terms``."""

        def vector(values: Array) -> Array:
            by_term = take_terms(values.reshape(len(self.centre), -1), taken)
            return by_term.reshape(-1, *values.shape[1:])

        def matrix(values: Array) -> Array:
            return vector(vector(values).T)

        hessian, meat = None if self.hessian is None else matrix(self.hessian), self.meat
        return replace(
            self,
            point=vector(self.point),
            centre=take_terms(self.centre, taken),
            gradient=vector(self.gradient),
            hessian=hessian,
            plain_diagonal=None if hessian is None else hessian.diagonal().copy(),
            meat=meat and Meat(matrix(meat.outer), vector(meat.first), meat.weight),
        )
