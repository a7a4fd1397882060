"""Sums over a shard that need no Gram matrix."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, fields
from itertools import repeat
from typing import Any, Self

import numpy as np

from parerm._design import Codes
from parerm._memory import filled_array, room_like
from parerm._shard.model import Model
from parerm._shard.rows import Shard, Spillable, by_row
from parerm._typing import Array
from parerm.losses._family import family_of

_MOST_PRODUCT_CELLS = 2_000_000
_MOST_RUN_CELLS = 2**19
_FEW_COLUMNS = 8
# The fit passes through a row of leverage 1, whose residual is then rounding error.
_MOST_LEVERAGE = 0.95


@dataclass(frozen=True)
class Sums(Spillable):
    """Fields that add across shards. One that was not asked for is None in all."""

    def __add__(self, other: Self) -> Self:
        pairs = ((getattr(self, f.name), getattr(other, f.name)) for f in fields(self))
        totals: list[Any] = [None if mine is None else mine + theirs for mine, theirs in pairs]
        return type(self)(*totals)


@dataclass(frozen=True)
class Several(Sums):
    """A list of sums, which adds item by item."""

    items: list[Any]

    def __add__(self, other: Several) -> Several:
        return Several([a + b for a, b in zip(self.items, other.items, strict=True)])


@dataclass(frozen=True)
class RowMeans(Sums):
    """Weighted means of |loss|, loss'**2 and loss'', which give the scale of rounding and noise.

    Attributes
    ----------
    slope_square : the mean of loss'**2, under the name that model files give it
    pearson : the mean squared Pearson residual, or NaN if it was not formed
    n_flat : the rows whose loss is flat, if they were counted
    """

    size: float = 0.0
    slope_square: float = 0.0
    curvature: float = 0.0
    pearson: float = 0.0
    n_flat: int = 0

    @classmethod
    def of(cls, shares: Array, values: Array, gradients: Array, curvatures: Array) -> RowMeans:
        sizes = np.abs(values, room_like(values))
        terms = (sizes, np.square(gradients, room_like(gradients)), curvatures)
        size, slope_square, curvature = (float(np.dot(shares, term).mean()) for term in terms)
        return cls(size, slope_square, curvature)

    @property
    def dispersion(self) -> float:
        """M over H for one row, if all rows were alike."""
        return self.slope_square / self.curvature if self.curvature > 0 else 1.0


@dataclass(frozen=True)
class GradientSums(Sums):
    weight: float
    value: float
    gradient: Array = field(metadata={"term_axis": 0})
    pearson: float = np.nan


@dataclass(frozen=True)
class BlockSums(Sums):
    """The diagonals of H and M, and for each output their entries in a block of a few terms.

    Attributes
    ----------
    hessian_columns : of shape (n_outputs, n_terms, n_block)
    meat_block : of shape (n_outputs, n_block, n_block)
    hessian_diagonal, meat_diagonal : of shape (n_terms, n_outputs)
    value, gradient : the mean loss and its gradient, if they were asked for
    """

    hessian_columns: Array = field(metadata={"term_axis": 1})
    meat_block: Array
    hessian_diagonal: Array = field(metadata={"term_axis": 0})
    meat_diagonal: Array = field(metadata={"term_axis": 0})
    means: RowMeans
    value: float
    gradient: Array | None = field(metadata={"term_axis": 0})


def gradient_sums(
    shard: Shard, model: Model, theta: Array, with_pearson: bool = False
) -> GradientSums:
    total, coef = model.total_weight, model.sweep_coef(theta)
    # A trial step may overflow the loss; the line search then rejects it.
    with np.errstate(over="ignore", invalid="ignore"):
        value, gradient = model.backend.loss_and_gradient(
            shard, model.sweep_centre, model.loss, coef
        )
        pearson = mean_pearson(shard, model, theta) if with_pearson else np.nan
        gradient = model.from_sweep(gradient)
        gradient /= total
        return GradientSums(shard.weight / total, value / total, gradient, pearson)


def mean_pearson(shard: Shard, model: Model, theta: Array) -> float:
    total, family = 0.0, family_of(model.loss)
    with np.errstate(over="ignore", invalid="ignore"):
        for block in shard.blocks(model.sweep_centre):
            squares = family.pearson(block.target, block.predictor(model.sweep_coef(theta)))
            total += np.nan if squares is None else block.shares(model.total_weight).dot(squares)
    return total


def line_sums(shard: Shard, model: Model, theta: Array, step: Array, lengths: Array) -> Array:
    """The mean loss at several lengths of one step, and below it the derivative there."""
    coef, direction = model.sweep_coef(theta), model.sweep_coef(step)
    sums = np.zeros((2, len(lengths)))
    with np.errstate(over="ignore", invalid="ignore"):
        for block in map(model.paired, shard.blocks(model.sweep_centre)):
            eta, change = block.predictor(coef), block.design.matvec(direction)
            shares = block.shares(model.total_weight)
            weighted_change = by_row(shares, change)
            for k, length in enumerate(lengths):
                values, gradients = model.derivatives(block.target, eta + length * change, order=1)
                sums[:, k] += np.dot(shares, values), np.vdot(weighted_change, gradients)
    return sums


def hessian_product(shard: Shard, model: Model, theta: Array, vector: Array) -> Array:
    coef, direction = model.sweep_coef(theta), model.sweep_coef(vector)
    product, is_quadratic = np.zeros_like(coef), family_of(model.loss).is_quadratic
    for block in model.cut(model.backend.product_blocks(shard, model.sweep_centre)):
        change = block.design.matvec(direction)
        if not is_quadratic:
            eta, is_single = block.predictor(coef), change.ndim == 1
            curvatures = model.derivatives(block.target, eta, order=2)[2]
            change = (
                curvatures * change if is_single else np.einsum("ijk,ik->ij", curvatures, change)
            )
        block.design.add_rmatvec(by_row(block.shares(model.total_weight), change), product)
    return model.from_sweep(product)


def hessian_products(shard: Shard, model: Model, theta: Array, directions: Array) -> Array:
    """As ``hessian_product``, for each column, and with the rows centred for more digits."""
    q, coef = model.n_outputs, directions.reshape(len(model.centre), -1)
    products, size = np.zeros(coef.shape), max(_MOST_PRODUCT_CELLS // (coef.shape[1] + 1), 1024)
    for rows in model.cut(shard.runs(size, model.centre)):
        eta, shares = rows.predictor(model.shaped(theta)), rows.shares(model.total_weight)
        curvatures = by_row(
            shares, model.derivatives(rows.target, eta, order=2)[2].reshape(-1, q, q)
        )
        changes = rows.design.matvec(coef).reshape(len(rows), q, -1)
        curved = curvatures * changes if q == 1 else curvatures @ changes
        products += rows.design.rmatvec(curved.reshape(len(rows), -1))
    return products.reshape(directions.shape)


@np.errstate(over="ignore", invalid="ignore")  # at a trial point, which is then rejected
def block_sums(
    shard: Shard, model: Model, theta: Array, block_terms: Array, with_gradient: bool = False
) -> BlockSums:
    q, n_terms, width = model.n_outputs, shard.design.n_terms, len(block_terms)
    columns, meat_block = filled_array((q, width, n_terms)), np.zeros((q, width, width))
    diagonals, means, scratch = filled_array((2, q, n_terms)), RowMeans(), shard.design.scratch()
    value, gradient = 0.0, filled_array(model.shaped(theta).shape) if with_gradient else None
    # One column at a time is fastest for a few, since the compiled loops can then add them.
    is_narrow = width <= _FEW_COLUMNS
    blocks = model.backend.product_blocks if is_narrow else Shard.blocks
    has_only_dummies = all(isinstance(part, Codes) for part in shard.design.parts)
    for rows in model.cut(blocks(shard, model.centre)):
        eta, shares = rows.predictor(model.shaped(theta)), rows.shares(model.total_weight)
        values, gradients, curvatures = model.derivatives(rows.target, eta, order=2)
        curvatures = own_curvatures(curvatures)
        means += RowMeans.of(shares, values, gradients, curvatures)
        if gradient is not None:
            value += float(np.dot(shares, values))
            rows.design.add_rmatvec(by_row(shares, gradients), gradient)
        for_hessian = by_row(shares, curvatures).reshape(-1, q)
        for_meat = np.square(gradients, room_like(gradients))
        for_meat = by_row(rows.meat_shares(model.total_weight), for_meat).reshape(-1, q)
        chosen = rows.design.plain(scratch).columns(block_terms)
        for k in range(q):
            weighted = by_row(for_hessian[:, k], chosen)
            if is_narrow:
                for column, total in zip(weighted.T, columns[k], strict=True):
                    rows.design.add_rmatvec(column, total)
            else:
                columns[k] += rows.design.rmatvec(weighted).T
            meat_block[k] += np.dot(chosen.T, by_row(for_meat[:, k], chosen))
        squares = rows.design.squared(scratch)
        for k in range(q):
            if not has_only_dummies:
                squares.add_rmatvec(for_hessian[:, k], diagonals[0, k])
            squares.add_rmatvec(for_meat[:, k], diagonals[1, k])
    if has_only_dummies:  # each is its own square, and its product with the intercept
        diagonals[0] = columns[:, 0]
    by_term = (np.ascontiguousarray(own.swapaxes(-1, -2)) for own in (columns, *diagonals))
    flat = None if gradient is None else gradient.ravel()
    return BlockSums(next(by_term), meat_block, next(by_term), next(by_term), means, value, flat)


def own_curvatures(curvatures: Array) -> Array:
    """Each output's second derivative in itself."""
    return curvatures if curvatures.ndim == 1 else np.einsum("ijj->ij", curvatures)


def unshrunk_meat(shard: Shard, model: Model, theta: Array, whitener: Array, mean: Array) -> Array:
    """HC2's whitened meat, about the whitened ``mean`` gradient. Classes share a row's leverage."""
    q, meat = model.n_outputs, np.zeros((len(mean), len(mean)))
    for rows, eta, whitened in _runs(shard, model, theta, whitener):
        y, shares = rows.target, rows.shares(model.total_weight)
        gradients, curvatures = model.loss.gradient(y, eta), model.loss.hessian(y, eta)
        forms = np.einsum("iak,ibk->iab", whitened, whitened)
        leverages = shares * (forms * curvatures.reshape(-1, q, q)).sum(axis=(1, 2)) / max(q - 1, 1)
        scores = np.einsum("ia,iak->ik", gradients.reshape(-1, q), whitened) - mean
        scores *= (shares / np.sqrt(1.0 - np.minimum(leverages, _MOST_LEVERAGE)))[:, None]
        meat += scores.T @ scores
    return meat


def skew_sums(shard: Shard, model: Model, theta: Array, root: Array) -> Array:
    """What the gradient gains on average, at points about ``theta`` of covariance root root'."""
    total, gradient = np.zeros_like(model.shaped(theta)), model.loss.gradient
    for rows, eta, changes in _runs(shard, model, theta, root) if root.size else ():
        y, gain = rows.target, np.zeros_like(eta)
        twice_here = 2.0 * gradient(y, eta)
        # Gauss and Hermite's three points, along each axis.
        for axis in _principal_axes(changes):
            step = np.sqrt(3.0) * axis.reshape(eta.shape)
            gain += (gradient(y, eta + step) + gradient(y, eta - step) - twice_here) / 6.0
        total += rows.design.rmatvec(by_row(rows.shares(model.total_weight), gain))
    return total.ravel()


def _runs(
    shard: Shard, model: Model, theta: Array, directions: Array
) -> Iterator[tuple[Shard, Array, Array]]:
    """Some rows, their eta, and its change for each row, output and direction."""
    q, by_term = model.n_outputs, directions.reshape(len(model.centre), -1)
    for rows in shard.runs(max(_MOST_RUN_CELLS // max(by_term.shape[1], q * q), 64), model.centre):
        changes = rows.design.matvec(by_term).reshape(len(rows), q, -1)
        yield rows, rows.predictor(model.shaped(theta)), changes


def _principal_axes(changes: Array) -> list[Array]:
    """Of each row's covariance of eta, with the lengths of their standard deviations."""
    if changes.shape[1] == 1:
        return [np.sqrt(np.einsum("iak,iak->ia", changes, changes))]
    variances, axes = np.linalg.eigh(changes @ changes.transpose(0, 2, 1))
    return list((axes * np.sqrt(np.maximum(variances, 0.0))[:, None, :]).transpose(2, 0, 1))


def third_derivative_sums(shard: Shard, model: Model, theta: Array, step: float) -> Array:
    """The mean size of the third derivative of a loss with one output, and the mean second."""
    sums = np.zeros(2)
    for rows in shard.blocks(model.sweep_centre):
        eta, shares = rows.predictor(model.sweep_coef(theta)), rows.shares(model.total_weight)
        above, below = (model.loss.hessian(rows.target, eta + shift) for shift in (step, -step))
        sums += np.dot(shares, np.abs(above - below)) / step, np.dot(shares, above + below)
    return 0.5 * sums


def term_positions(own: Sequence[Hashable], terms: Sequence[Hashable]) -> Array:
    """Each term's position among ``own``, or -1 if it is not there."""
    position = dict(zip(own, range(len(own)), strict=True))
    return np.fromiter(map(position.get, terms, repeat(-1)), np.intp, len(terms))


def take_terms(values: Array, taken: Array) -> Array:
    """The rows at these positions. -1 stands for a term that is 0 on all rows, and gives zeros."""
    return np.asarray(np.concatenate([values, np.zeros_like(values[:1])])[taken])
