"""Sums along a few directions in the coefficients of a wide model. Each direction is a column."""

from collections.abc import Iterator

import numpy as np

from parerm._shard.model import Model
from parerm._shard.rows import Shard
from parerm._typing import Array

_MOST_CELLS = 2_000_000


def _changes(
    shard: Shard, model: Model, theta: Array, directions: Array
) -> Iterator[tuple[Shard, Array, Array, Array]]:
    """Runs of rows, with their gradients, their predictors' changes, and their gradients' changes.

    The last two have the shape (n_rows, n_outputs, n_directions). Gradients are shares of the mean.
    """
    q, coef = model.n_outputs, directions.reshape(len(model.centre), -1)
    for rows in model.cut(shard.runs(max(_MOST_CELLS // (coef.shape[1] + 1), 1024), model.centre)):
        eta, shares = rows.predictor(model.shaped(theta)), rows.shares(model.total_weight)
        _, slopes, curvatures = model.derivatives(rows.target, eta, order=2)
        changes = rows.design.matvec(coef).reshape(len(rows), q, -1)
        curvatures = curvatures.reshape(len(rows), q, q) * shares[:, None, None]
        curved = curvatures * changes if q == 1 else curvatures @ changes
        yield rows, slopes.reshape(len(rows), q) * shares[:, None], changes, curved


def hessian_products(shard: Shard, model: Model, theta: Array, directions: Array) -> Array:
    products = np.zeros(directions.shape)
    for rows, _, _, curved in _changes(shard, model, theta, directions):
        products += rows.design.rmatvec(curved.reshape(len(rows), -1)).reshape(products.shape)
    return products
