"""What a shard must be told to evaluate the loss, and the back ends that multiply for it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from parerm._design import Compiled, Design, as_doubles
from parerm._kernels import LOSS_CODES, allows_compiled, loops
from parerm._memory import MOST_CHEAP_CELLS, filled_array, reused_array
from parerm._shard.rows import Shard, by_row
from parerm._shard.thresholds import PairedDesign, paired
from parerm._typing import Array
from parerm.losses import Loss
from parerm.losses._family import family_of
from parerm.losses._ordinal import count_thresholds

_MOST_CURVATURE_CELLS = 2**22
# Each pair of outputs is one call to BLAS, which fewer rows would not repay.
_FEWEST_BLOCK_ROWS = 1024


@dataclass(frozen=True)
class Backend:
    """NumPy and BLAS, on blocks of rows that stay in the cache."""

    name = "NumPy"

    def loss_and_gradient(
        self, shard: Shard, centre: Array | None, loss: Loss, coef: Array
    ) -> tuple[float, Array]:
        """Weighted sums over the rows."""
        total, gradient = 0.0, filled_array(coef.shape)
        for rows in self.product_blocks(shard, centre):
            block = paired(rows, loss)
            values, gradients = self.derivatives(loss, block.target, block.predictor(coef), order=1)
            if block.weights is not None:
                values, gradients = (by_row(block.weights, own) for own in (values, gradients))
            total += values.sum()
            block.design.add_rmatvec(gradients, gradient)
        return total, gradient

    def derivatives(self, loss: Loss, y: Array, eta: Array, *, order: int) -> Sequence[Array]:
        """Each row's loss, and its derivatives up to the first or the second."""
        both = family_of(loss).value_and_gradient(y, eta)
        return both if order == 1 else (*both, loss.hessian(y, eta))

    def product_blocks(self, shard: Shard, centre: Array | None) -> Iterator[Shard]:
        """Centred blocks for products with one vector for each output."""
        return shard.blocks(centre)

    def moment_blocks(self, shard: Shard, centre: Array | None) -> Iterator[Shard]:
        """Centred blocks for ``Design.moments`` and ``Design.square_matvec``."""
        return shard.blocks(centre, to_copy=True)

    def gram_blocks(self, shard: Shard, centre: Array | None) -> Iterator[Shard]:
        """Centred blocks for ``Design.matvec`` and ``add_grams``."""
        return shard.blocks(centre, to_copy=True)

    def probe(self, design: Design, probes: Array, n_outputs: int) -> tuple[Array, Array]:
        """Of the products with some columns: the first, and the summed squares of the others."""
        products = design.matvec(probes).reshape(design.n_rows, n_outputs, -1)
        first, others = products[:, :, 0].copy(), products[:, :, 1:]
        return first[:, 0] if n_outputs == 1 else first, np.einsum("ijk,ijk->i", others, others)

    def add_grams(
        self,
        design: Design,
        grams: Sequence[tuple[Array, Array]],
        residuals: Sequence[Array],
        scratch: Array,
    ) -> Array:
        """Add ``X' diag(weights) X`` to each pair's matrix, and return each ``X' residual``."""
        for matrix, weights in grams:
            design.add_gram(weights, matrix, scratch)
        return np.array([design.rmatvec(residual).ravel() for residual in residuals])


@dataclass(frozen=True)
class CompiledBackend(Backend):
    """For one output. Each dense cell is read once in a sweep, and never copied."""

    name = "compiled"

    def __reduce__(self) -> tuple[Any, ...]:
        # A worker that was installed without a compiler falls back on NumPy.
        return choose_backend, (1,)

    def loss_and_gradient(
        self, shard: Shard, centre: Array | None, loss: Loss, coef: Array
    ) -> tuple[float, Array]:
        if not (name := family_of(loss).compiled_as) or shard.design.dense is None:
            return super().loss_and_gradient(shard, centre, loss, coef)
        total, gradient = 0.0, np.zeros_like(coef)
        for block in self.moment_blocks(shard, centre):
            dense, others = block.design.dense, block.design.without_dense()
            assert isinstance(dense, Compiled)
            eta_then_gradients = others.matvec(coef)
            if block.offset is not None:
                eta_then_gradients += block.offset
            value, dense_gradient = dense.loss_and_gradient(
                coef[dense.terms], name, block.target, block.weights, eta_then_gradients
            )
            total += value
            others.add_rmatvec(eta_then_gradients, gradient)
            gradient[dense.terms] += dense_gradient
        return total, gradient

    def derivatives(self, loss: Loss, y: Array, eta: Array, *, order: int) -> Sequence[Array]:
        if not (name := family_of(loss).compiled_as):
            return super().derivatives(loss, y, eta, order=order)
        rows = [*(reused_array if len(y) > MOST_CHEAP_CELLS else np.empty)((order + 1, len(y)))]
        loops.derivatives(as_doubles(y), as_doubles(eta), *(*rows, None)[:3], LOSS_CODES[name])
        return rows

    def product_blocks(self, shard: Shard, centre: Array | None) -> Iterator[Shard]:
        # Looking for a sparse column's centre in each block would take a pass over all terms.
        centre = centre if centre is not None and centre.any() else None
        return _compiled(shard, centre, shard.design.block_rows)

    def moment_blocks(self, shard: Shard, centre: Array | None) -> Iterator[Shard]:
        return _compiled(shard, centre, shard.design.streamed_block_rows)

    def gram_blocks(self, shard: Shard, centre: Array | None) -> Iterator[Shard]:
        return _compiled(shard, centre, shard.design.fused_block_rows)

    def probe(self, design: Design, probes: Array, n_outputs: int) -> tuple[Array, Array]:
        if isinstance(design, PairedDesign):
            first, *others = (design.matvec(column) for column in probes.T)
            return first, sum((np.square(own) for own in others), np.zeros_like(first)).sum(axis=1)
        if isinstance(dense := design.dense, Compiled) and len(design.parts) == 1:
            return dense.probe(probes[dense.terms], probes[0])
        first, *others = (design.matvec(column) for column in probes.T)
        return first, np.square(others).sum(axis=0) if others else np.zeros_like(first)

    def add_grams(
        self,
        design: Design,
        grams: Sequence[tuple[Array, Array]],
        residuals: Sequence[Array],
        scratch: Array,
    ) -> Array:
        if not (grams and design.can_fuse_grams):
            return super().add_grams(design, grams, residuals, scratch)
        sums, products = design.fused_grams([weights for _, weights in grams], residuals)
        for (matrix, _), own in zip(grams, sums, strict=True):
            matrix += own
        return products


def choose_backend(n_outputs: int) -> Backend:
    is_allowed = allows_compiled() and n_outputs == 1
    return CompiledBackend() if is_allowed and loops is not None else Backend()


def _compiled(shard: Shard, centre: Array | None, size: int) -> Iterator[Shard]:
    for start in range(0, len(shard), size):
        block = shard if len(shard) <= size else shard.take(slice(start, start + size))
        yield block.with_design(block.design.compiled(centre))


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

    @property
    def n_thresholds(self) -> int:
        return count_thresholds(self.loss)

    @property
    def n_constants(self) -> int:
        """The first coefficients, which are those of a model without features."""
        return self.n_outputs + self.n_thresholds

    @property
    def n_predictors(self) -> int:
        """Of a row that has been through ``paired``."""
        return 2 if self.n_thresholds else self.n_outputs

    def paired(self, rows: Shard) -> Shard:
        return paired(rows, self.loss)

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
        """The blocks, ``paired``, in pieces whose second derivatives take little memory."""
        size = block_rows(self.n_outputs)
        for block in blocks:
            for start in range(0, len(block), size):
                rows = block if len(block) <= size else block.take(slice(start, start + size))
                yield self.paired(rows)

    def uncentred(self, theta: Array) -> Array:
        """The same predictor on the user's columns. ``theta`` may be a matrix of directions."""
        coef = theta.reshape(len(self.centre), theta.size // len(self.centre)).copy()
        self.add_constant(coef, -np.dot(self.centre, coef))
        return coef.reshape(theta.shape)

    def add_constant(self, coef: Array, amount: Array) -> None:
        """To the predictor, in place. Thresholds stand in for the intercept."""
        if self.n_thresholds:
            coef[1 : self.n_constants] -= coef[0] + amount
            coef[0] = 0.0
        else:
            coef[0] += amount

    @property
    def sweep_centre(self) -> Array | None:
        """What a sweep without a Gram matrix subtracts from the rows."""
        return self.centre if self.centre_rows else None

    def sweep_coef(self, theta: Array) -> Array:
        """The coefficients of the rows that such a sweep sees."""
        is_plain = self.centre_rows or not (self.n_thresholds or self.centre.any())
        return self.shaped(theta if is_plain else self.uncentred(theta))

    def from_sweep(self, gradient: Array) -> Array:
        """A gradient from such a sweep, flat and in centred coordinates."""
        if not self.centre_rows and self.centre.any():
            gradient = gradient - np.multiply.outer(self.centre, gradient[0])
        return gradient.ravel()
