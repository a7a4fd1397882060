"""The loss and its gradient, summed over a shard."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np

from parerm._design import Compiled
from parerm._memory import count_bytes
from parerm._shard.model import Model
from parerm._shard.rows import Shard
from parerm._typing import Array
from parerm.losses import Loss
from parerm.losses._family import family_of


@dataclass(frozen=True)
class Sums:
    """Fields that add across shards. One that was not asked for is None in all."""

    def __add__(self, other: Self) -> Self:
        pairs = ((getattr(self, f.name), getattr(other, f.name)) for f in fields(self))
        totals: list[Any] = [None if mine is None else mine + theirs for mine, theirs in pairs]
        return type(self)(*totals)

    def __sizeof__(self) -> int:
        return count_bytes(self)


@dataclass(frozen=True)
class GradientSums(Sums):
    weight: float
    value: float
    gradient: Array


@dataclass(frozen=True)
class LineSums(Sums):
    """The mean loss and its slope at several lengths of one step."""

    values: Array
    slopes: Array


@dataclass(frozen=True)
class DiagonalSums(Sums):
    """The first row and the diagonal of the Hessian and of the meat, as (n_terms, n_outputs)."""

    hessian_margin: Array
    hessian_square: Array
    meat_margin: Array
    meat_square: Array


def by_row(weights: Array, values: Array) -> Array:
    """``values`` with each row scaled by its weight."""
    return np.multiply(values, weights.reshape(-1, *[1] * (values.ndim - 1)))


def gradient_sums(shard: Shard, model: Model, theta: Array) -> GradientSums:
    coef, loss = model.sweep_coef(theta), model.loss
    is_fused = (
        model.is_compiled and bool(family_of(loss).compiled_as) and shard.design.dense is not None
    )
    blocks = shard.blocks(model.sweep_centre)
    if model.is_compiled:
        size = shard.design.streamed_block_rows if is_fused else shard.design.block_rows
        blocks = shard.compiled_blocks(model.sweep_centre, size)
    value, gradient = 0.0, np.zeros_like(coef)
    # A trial step may overflow the loss; the line search then rejects it.
    with np.errstate(over="ignore", invalid="ignore"):
        for block in blocks:
            own_value, own_gradient = (_fused if is_fused else _in_steps)(block, loss, coef)
            value += own_value
            gradient += own_gradient
        total = model.total_weight
        return GradientSums(shard.weight / total, value / total, model.from_sweep(gradient) / total)


def _in_steps(block: Shard, loss: Loss, coef: Array) -> tuple[float, Array]:
    values, slopes = family_of(loss).value_and_gradient(block.target, block.predictor(coef))
    if block.weights is None:
        return values.sum(), block.design.rmatvec(slopes)
    return np.dot(block.weights, values), block.design.rmatvec(by_row(block.weights, slopes))


def _fused(block: Shard, loss: Loss, coef: Array) -> tuple[float, Array]:
    dense, others = block.design.dense, block.design.without_dense()
    assert isinstance(dense, Compiled)
    eta_then_slopes = others.matvec(coef)
    if block.offset is not None:
        eta_then_slopes += block.offset
    value, dense_gradient = dense.loss_and_gradient(
        coef[dense.terms], family_of(loss).compiled_as, block.target, block.weights, eta_then_slopes
    )
    gradient = others.rmatvec(eta_then_slopes)
    gradient[dense.terms] = dense_gradient
    return value, gradient


def line_sums(shard: Shard, model: Model, theta: Array, step: Array, lengths: Array) -> LineSums:
    coef, direction = model.sweep_coef(theta), model.sweep_coef(step)
    values, slopes = np.zeros((2, len(lengths)))
    with np.errstate(over="ignore", invalid="ignore"):
        for block in shard.blocks(model.sweep_centre):
            eta, change = block.predictor(coef), block.design.matvec(direction)
            shares = block.shares(model.total_weight)
            weighted_change = by_row(shares, change)
            for k, length in enumerate(lengths):
                value, slope = family_of(model.loss).value_and_gradient(
                    block.target, eta + length * change
                )
                values[k] += np.dot(shares, value)
                slopes[k] += np.vdot(weighted_change, slope)
    return LineSums(values, slopes)


def diagonal_sums(shard: Shard, model: Model, theta: Array) -> DiagonalSums:
    coef, scratch = model.shaped(theta), shard.design.scratch()
    sums = np.zeros((4, *coef.shape))
    for block in shard.blocks(model.centre):
        eta, squares = block.predictor(coef), block.design.squared(scratch)
        bends = own_bends(model.loss.hessian(block.target, eta))
        bends = by_row(block.shares(model.total_weight), bends)
        pulls = np.square(model.loss.gradient(block.target, eta))
        pulls = by_row(block.meat_shares(model.total_weight), pulls)
        sums += [rows.rmatvec(by) for by in (bends, pulls) for rows in (block.design, squares)]
    return DiagonalSums(*sums.reshape(4, len(coef), -1))


def own_bends(bends: Array) -> Array:
    """Each output's second derivative in itself."""
    return bends if bends.ndim == 1 else np.einsum("ijj->ij", bends)
