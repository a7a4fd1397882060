"""The minimisers of many small shards at once.

A shard of a few hundred rows spends its fit in Python's calls, and a study fits tens of thousands.
So all shards take plain Newton steps together, from the pooled fit. That finds the points that
L-BFGS-B would. If any shard is less than plainly solved, the usual fits take over.
"""

from collections.abc import Sequence

import numpy as np

from parerm._shard.rows import Shard
from parerm._solvers.local import LocalFit
from parerm._solvers.objective import Objective
from parerm._typing import Array

_MOST_CELLS = 4_000_000
_MOST_STEPS = 9
# The next step would be of the order of this one's square. A separated shard's never shrink.
_LAST_CHANGE = 1e-3
# The share of a column's curvature that must be its own, and of the pooled fit's that it keeps.
_LEAST_PIVOT = 1e-5


def fit_together(
    shards: Sequence[Shard], objective: Objective, start: Array
) -> list[LocalFit] | None:
    """None unless every shard has one minimiser, to which the steps lead straight."""
    model, free = objective.model, objective.free
    n_rows, ridge = max(map(len, shards)), objective.penalty.ridge[free]
    if model.n_outputs > 1 or len(shards) * n_rows * len(free) > _MOST_CELLS:
        return None
    # Shorter shards are filled up with their last row, at no weight.
    lengths = np.array([len(shard) for shard in shards])[:, None]
    places = np.cumsum(lengths)[:, None] - lengths + np.minimum(np.arange(n_rows), lengths - 1)
    rows = Shard.stack(shards).take(places.ravel())
    weights = rows.shares(1.0).reshape(places.shape) * (np.arange(n_rows) < lengths)
    shares = weights / weights.sum(axis=1, keepdims=True)
    centring = np.eye(len(free))
    centring[0] -= model.centre
    X = rows.design.matvec(centring[:, free]).reshape(*places.shape, -1)
    transposed = np.ascontiguousarray(X.transpose(0, 2, 1))
    theta, eta = np.tile(start[free], (len(shards), 1)), X @ start[free]
    eta += 0.0 if rows.offset is None else rows.offset.reshape(eta.shape)
    least = _LEAST_PIVOT * (objective.typical_diagonal[free] + ridge)
    with np.errstate(all="ignore"):
        for _ in range(_MOST_STEPS):
            derivatives = model.derivatives(rows.target, eta.ravel(), order=2)
            _, slopes, curvatures = (shares * d.reshape(eta.shape) for d in derivatives)
            hessians = (transposed * curvatures[:, None]) @ X + np.diag(ridge)
            if not _are_firm(hessians, least):
                return None
            gradients = transposed @ slopes[..., None] + (ridge * theta)[..., None]
            step = np.linalg.solve(hessians, gradients)
            change = (X @ step)[..., 0]
            theta, eta = theta - step[..., 0], eta - change
            if np.abs(change).max() <= _LAST_CHANGE * min(float(eta.std()), 1.0):
                thetas = np.zeros((len(shards), len(free)))
                thetas[:, free] = theta
                pairs = zip(shards, thetas, strict=True)
                return [LocalFit(s.weight, own, np.zeros(len(free)), True) for s, own in pairs]
    return None


def _are_firm(hessians: Array, least: Array) -> bool:
    try:
        pivots = np.einsum("kjj->kj", np.linalg.cholesky(hessians)) ** 2
    except np.linalg.LinAlgError:
        return False
    return bool((pivots > np.maximum(_LEAST_PIVOT * np.einsum("kjj->kj", hessians), least)).all())
