"""How a sweep multiplies: with NumPy, or with compiled loops over the dense columns."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from parerm._design import Compiled, Design
from parerm._shard.rows import Shard, by_row
from parerm._typing import Array
from parerm.losses import Loss
from parerm.losses._family import family_of

# With fewer dense cells, loading the compiled loops takes longer than they save.
FEWEST_COMPILED_CELLS = 10_000_000


@dataclass(frozen=True)
class Backend:
    """NumPy and BLAS, on blocks of rows that stay in the cache."""

    name = "NumPy"

    def loss_and_gradient(
        self, shard: Shard, centre: Array | None, loss: Loss, coef: Array
    ) -> tuple[float, Array]:
        """Weighted sums over the rows."""
        return _in_steps(shard.blocks(centre), loss, coef)

    def moment_blocks(self, shard: Shard, centre: Array | None) -> Iterator[Shard]:
        """Centred blocks for ``Design.moments`` and ``Design.square_matvec``."""
        return shard.blocks(centre, to_copy=True)

    def gram_blocks(self, shard: Shard, centre: Array | None) -> Iterator[Shard]:
        """Centred blocks for ``Design.matvec`` and ``add_grams``."""
        return shard.blocks(centre, to_copy=True)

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

    def loss_and_gradient(
        self, shard: Shard, centre: Array | None, loss: Loss, coef: Array
    ) -> tuple[float, Array]:
        if not (name := family_of(loss).compiled_as) or shard.design.dense is None:
            return _in_steps(_compiled(shard, centre, shard.design.block_rows), loss, coef)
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

    def moment_blocks(self, shard: Shard, centre: Array | None) -> Iterator[Shard]:
        return _compiled(shard, centre, shard.design.streamed_block_rows)

    def gram_blocks(self, shard: Shard, centre: Array | None) -> Iterator[Shard]:
        return _compiled(shard, centre, shard.design.fused_block_rows)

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


def choose_backend(n_dense_cells: float, n_outputs: int) -> Backend:
    is_allowed = n_outputs == 1 and os.environ.get("NUMBA_DISABLE_JIT", "0") == "0"
    return CompiledBackend() if is_allowed and n_dense_cells >= FEWEST_COMPILED_CELLS else Backend()


def _in_steps(blocks: Iterator[Shard], loss: Loss, coef: Array) -> tuple[float, Array]:
    total, gradient = 0.0, np.zeros_like(coef)
    for block in blocks:
        values, slopes = family_of(loss).value_and_gradient(block.target, block.predictor(coef))
        if block.weights is not None:
            values, slopes = block.weights * values, by_row(block.weights, slopes)
        total += values.sum()
        gradient += block.design.rmatvec(slopes)
    return total, gradient


def _compiled(shard: Shard, centre: Array | None, size: int) -> Iterator[Shard]:
    if shard.design.dense is None:
        yield from shard.blocks(centre)
        return
    for start in range(0, len(shard), size):
        block = shard.take(slice(start, start + size))
        yield block.with_design(block.design.compiled(centre))
