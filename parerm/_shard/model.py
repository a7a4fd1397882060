"""What a shard must be told to evaluate the loss."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from parerm._shard.backends import Backend
from parerm._shard.rows import Shard
from parerm._typing import Array
from parerm.losses import Loss

_MOST_CURVATURE_CELLS = 2**22
# Each pair of outputs is one call to BLAS, which fewer rows would not repay.
_FEWEST_BLOCK_ROWS = 1024


def block_rows(n_outputs: int) -> int:
    """The most rows whose second derivatives, a matrix for each, are formed at once."""
    return max(_MOST_CURVATURE_CELLS // n_outputs**2, _FEWEST_BLOCK_ROWS)


@dataclass(frozen=True)
class Model:
    """The loss, and the centred coordinates in which the solvers work.

    ``theta`` is flat, with the outputs of one term side by side. It gives the linear predictor
    ``theta[0] + (x - centre) . theta[1:] + offset``.

    Attributes
    ----------
    total_weight : what sums are divided by, so that they add up to means
    centre_rows : whether some centre dwarfs its column's spread. It is then subtracted from the
        rows in every sweep, and otherwise only in those that form a Gram matrix.
    """

    loss: Loss
    total_weight: float
    centre: Array
    centre_rows: bool
    n_outputs: int = 1
    backend: Backend = Backend()

    def derivatives(self, y: Array, eta: Array, *, order: int) -> Sequence[Array]:
        return self.backend.derivatives(self.loss, y, eta, order=order)

    def shaped(self, theta: Array) -> Array:
        return theta if self.n_outputs == 1 else theta.reshape(-1, self.n_outputs)

    def by_term(self, directions: Array) -> Array:
        """Directions with a row for each term, less the shift of all classes that no loss sees."""
        shaped = directions.reshape(len(self.centre), self.n_outputs, -1)
        if self.n_outputs > 1:
            shaped = shaped - shaped.mean(axis=1, keepdims=True)
        return np.ascontiguousarray(shaped.reshape(len(self.centre), -1))

    def cut(self, blocks: Iterable[Shard]) -> Iterator[Shard]:
        """The blocks, in pieces whose second derivatives take little memory."""
        size = block_rows(self.n_outputs)
        for block in blocks:
            for start in range(0, len(block), size):
                yield block if len(block) <= size else block.take(slice(start, start + size))

    def uncentred(self, theta: Array) -> Array:
        """The same predictor on the user's columns. ``theta`` may be a matrix of directions."""
        coef = theta.reshape(len(self.centre), theta.size // len(self.centre)).copy()
        coef[0] -= np.dot(self.centre, coef)
        return coef.reshape(theta.shape)

    @property
    def sweep_centre(self) -> Array | None:
        """What a sweep without a Gram matrix subtracts from the rows."""
        return self.centre if self.centre_rows else None

    def sweep_coef(self, theta: Array) -> Array:
        """The coefficients of the rows that such a sweep sees."""
        return self.shaped(theta if self.centre_rows else self.uncentred(theta))

    def from_sweep(self, gradient: Array) -> Array:
        """A gradient from such a sweep, flat and in centred coordinates."""
        if not self.centre_rows:
            gradient = gradient - np.multiply.outer(self.centre, gradient[0])
        return gradient.ravel()
