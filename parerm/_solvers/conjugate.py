"""Preconditioned conjugate gradients, for matrices that are known only by their products."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from parerm._typing import Array

LinearMap: TypeAlias = Callable[[Array], Array]

# Up to this many columns, BLAS forms all their inner products faster than einsum the wanted ones.
_FEW_COLUMNS = 4


class ConjugateGradients:
    """Solves ``A solution = right`` from 0, each column on its own. The caller says when to stop.

    Attributes
    ----------
    squares : each residual's squared length, by the preconditioner
    """

    def __init__(self, right: Array, product: LinearMap, precondition: LinearMap) -> None:
        self.solution, self.residual, self._product = np.zeros_like(right), right, product
        self.restart(precondition)

    def restart(self, precondition: LinearMap) -> None:
        """Go on from the present solution with this preconditioner."""
        self._precondition, self._direction = precondition, precondition(self.residual)
        self.squares = column_dots(self.residual, self._direction)

    def step(self, is_open: Array | bool = True) -> Array:
        """One product, which improves the columns of this mask.

        Returns twice what each one's quadratic fell by. That is 0 where A has no curvature.
        """
        product, previous, zeros = self._product(self._direction), self.squares, np.zeros_like
        curvatures = column_dots(self._direction, product)
        lengths = np.divide(previous, curvatures, zeros(previous), where=is_open & (curvatures > 0))
        self.solution += self._direction * lengths
        self.residual = self.residual - product * lengths
        preconditioned = self._precondition(self.residual)
        self.squares = column_dots(self.residual, preconditioned)
        self._direction *= np.divide(self.squares, previous, zeros(previous), where=lengths > 0)
        self._direction += preconditioned
        return np.asarray(lengths * previous)


def column_dots(first: Array, second: Array) -> Array:
    """The inner product of each pair of columns. A vector is one column."""
    if first.ndim == 1:
        return np.asarray(np.dot(first, second))
    if first.shape[1] <= _FEW_COLUMNS:
        return np.asarray(np.dot(first.T, second).diagonal())
    return np.asarray(np.einsum("ij,ij->j", first, second))
