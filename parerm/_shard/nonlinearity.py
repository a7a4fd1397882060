"""How far the loss of some rows is from quadratic, near a point."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from parerm._shard.model import Model
from parerm._shard.rows import Shard, by_row
from parerm._typing import Array

_MOST_RUN_CELLS = 2**19
# The fit passes through a row of leverage 1, whose residual is then rounding error.
_MOST_LEVERAGE = 0.95


def unshrunk_meat(shard: Shard, model: Model, theta: Array, whitener: Array, mean: Array) -> Array:
    """HC2's whitened meat, about the whitened ``mean`` gradient. Classes share a row's leverage."""
    q, meat = model.n_outputs, np.zeros((len(mean), len(mean)))
    for rows, eta, whitened in _runs(shard, model, theta, whitener):
        y, shares = rows.target, rows.shares(model.total_weight)
        slopes, curvatures = model.loss.gradient(y, eta), model.loss.hessian(y, eta)
        forms = np.einsum("iak,ibk->iab", whitened, whitened)
        leverages = shares * (forms * curvatures.reshape(-1, q, q)).sum(axis=(1, 2)) / max(q - 1, 1)
        gradients = np.einsum("ia,iak->ik", slopes.reshape(-1, q), whitened) - mean
        gradients *= (shares / np.sqrt(1.0 - np.minimum(leverages, _MOST_LEVERAGE)))[:, None]
        meat += gradients.T @ gradients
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


def bend_sums(shard: Shard, model: Model, theta: Array, step: float) -> Array:
    """The mean size of the third derivative of a loss with one output, and the mean second."""
    sums = np.zeros(2)
    for rows in shard.blocks(model.sweep_centre):
        eta, shares = rows.predictor(model.sweep_coef(theta)), rows.shares(model.total_weight)
        above, below = (model.loss.hessian(rows.target, eta + shift) for shift in (step, -step))
        sums += np.dot(shares, np.abs(above - below)) / step, np.dot(shares, above + below)
    return 0.5 * sums
