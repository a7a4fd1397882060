"""Dense columns and factors whose products with one vector are compiled loops."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from parerm._design.parts import Codes, Dense
from parerm._kernels import LOSS_CODES, loops
from parerm._typing import Array

# Wider, a tile of rows leaves the cache, and BLAS forms a Gram matrix faster.
MOST_GRAM_COLUMNS = 256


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


def padded_probes(probes: Array) -> Array:
    """With the nine columns that the loops expect."""
    return np.pad(probes, ((0, 0), (0, 9 - probes.shape[1])))


def as_doubles(values: Any) -> Array:
    doubles = np.ascontiguousarray(values, np.float64)
    return doubles if doubles.flags.aligned else doubles.copy()
