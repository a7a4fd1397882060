"""How a sweep multiplies: with NumPy, or with compiled loops."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from parerm._design import Compiled, Design, as_doubles
from parerm._kernels import LOSS_CODES, allows_compiled, loops
from parerm._shard.rows import Shard, by_row
from parerm._typing import Array
from parerm.losses import Loss
from parerm.losses._family import family_of


@dataclass(frozen=True)
class Backend:
    """NumPy and BLAS, on blocks of rows that stay in the cache."""

    name = "NumPy"

    def loss_and_gradient(
        self, shard: Shard, centre: Array | None, loss: Loss, coef: Array
    ) -> tuple[float, Array]:
        """Weighted sums over the rows."""
        return self._in_steps(shard.blocks(centre), loss, coef)

    def _in_steps(self, blocks: Iterator[Shard], loss: Loss, coef: Array) -> tuple[float, Array]:
        total, gradient = 0.0, np.zeros_like(coef)
        for block in blocks:
            values, slopes = self.derivatives(loss, block.target, block.predictor(coef), order=1)
            if block.weights is not None:
                values, slopes = block.weights * values, by_row(block.weights, slopes)
            total += values.sum()
            gradient += block.design.rmatvec(slopes)
        return total, gradient

    def derivatives(self, loss: Loss, y: Array, eta: Array, *, order: int) -> Sequence[Array]:
        """Each row's loss, and its derivatives up to the first or the second."""
        both = family_of(loss).value_and_gradient(y, eta)
        return both if order == 1 else (*both, loss.hessian(y, eta))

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
            return self._in_steps(_compiled(shard, centre, shard.design.block_rows), loss, coef)
        total, gradient = 0.0, np.zeros_like(coef)
        for block in self.moment_blocks(shard, centre):
            dense, others = block.design.dense, block.design.without_dense()
            assert isinstance(dense, Compiled)
            eta_then_slopes = others.matvec(coef)
            if block.offset is not None:
                eta_then_slopes += block.offset
            value, dense_gradient = dense.loss_and_gradient(
                coef[dense.terms], name, block.target, block.weights, eta_then_slopes
            )
            total += value
            gradient += others.rmatvec(eta_then_slopes)
            gradient[dense.terms] += dense_gradient
        return total, gradient

    def derivatives(self, loss: Loss, y: Array, eta: Array, *, order: int) -> Sequence[Array]:
        if not (name := family_of(loss).compiled_as):
            return super().derivatives(loss, y, eta, order=order)
        rows = [np.empty(len(y)) for _ in range(order + 1)]
        loops.derivatives(as_doubles(y), as_doubles(eta), *(*rows, None)[:3], LOSS_CODES[name])
        return rows

    def moment_blocks(self, shard: Shard, centre: Array | None) -> Iterator[Shard]:
        return _compiled(shard, centre, shard.design.streamed_block_rows)

    def gram_blocks(self, shard: Shard, centre: Array | None) -> Iterator[Shard]:
        return _compiled(shard, centre, shard.design.fused_block_rows)

    def probe(self, design: Design, probes: Array, n_outputs: int) -> tuple[Array, Array]:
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
