"""Sums of the loss's third derivative, which is taken as a difference of second ones."""

from __future__ import annotations

import numpy as np

from parerm._shard.model import Model
from parerm._shard.rows import Shard, by_row
from parerm._typing import Array

# The step, in standard deviations of eta. So wide a one costs a smooth loss no accuracy that
# matters, and it sees the kinks of Huber's.
_STEP = 0.5
_MOST_RUN_CELLS = 2**19


def skew_sums(shard: Shard, model: Model, theta: Array, root: Array) -> Array:
    """What the gradient gains on average, at points about ``theta`` of covariance root root'."""
    n_terms, q = len(model.centre), model.n_outputs
    directions, total = root.reshape(n_terms, -1), np.zeros((n_terms, q))
    size = max(_MOST_RUN_CELLS // max(directions.shape[1], q * q), 64)
    for rows in shard.runs(size, model.centre) if root.size else ():
        y, eta = rows.target, rows.predictor(model.shaped(theta))
        changes, gain = rows.design.matvec(directions).reshape(len(y), q, -1), np.zeros((len(y), q))
        for axis in _principal_axes(changes):
            step = _STEP * axis.reshape(eta.shape)
            rise = model.loss.hessian(y, eta + step) - model.loss.hessian(y, eta - step)
            gain += np.einsum("iab,ib->ia", rise.reshape(-1, q, q), axis) / (4.0 * _STEP)
        total += rows.design.rmatvec(by_row(rows.shares(model.total_weight), gain))
    return total.ravel()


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
