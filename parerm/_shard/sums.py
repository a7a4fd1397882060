"""The loss and its gradient, summed over a shard."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np

from parerm._memory import count_bytes
from parerm._shard.model import Model
from parerm._shard.rows import Shard
from parerm._typing import Array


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
    coef = model.sweep_coef(theta)
    weight, value, gradient = 0.0, 0.0, np.zeros_like(coef)
    # A trial step may overflow the loss; the line search then rejects it.
    with np.errstate(over="ignore", invalid="ignore"):
        for block in shard.blocks(model.sweep_centre):
            values, slopes = model.loss._value_and_gradient(block.target, block.predictor(coef))
            if block.weights is None:
                weight += len(block)
                value += values.sum()
            else:
                weight += block.weights.sum()
                value += np.dot(block.weights, values)
                slopes = by_row(block.weights, slopes)
            gradient += block.design.rmatvec(slopes)
        total = model.total_weight
        return GradientSums(weight / total, value / total, model.from_sweep(gradient) / total)


def line_sums(shard: Shard, model: Model, theta: Array, step: Array, lengths: Array) -> LineSums:
    coef, direction = model.sweep_coef(theta), model.sweep_coef(step)
    values, slopes = np.zeros((2, len(lengths)))
    with np.errstate(over="ignore", invalid="ignore"):
        for block in shard.blocks(model.sweep_centre):
            eta, change = block.predictor(coef), block.design.matvec(direction)
            shares = block.shares(model.total_weight)
            weighted_change = by_row(shares, change)
            for k, length in enumerate(lengths):
                value, slope = model.loss._value_and_gradient(block.target, eta + length * change)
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
