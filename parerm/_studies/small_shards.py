"""The minimisers of many small shards at once.

A study fits tens of thousands. So all shards take Newton steps together, from the pooled fit. That
finds the points that L-BFGS-B would. If any is less than plainly solved, the usual fits take over.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from parerm._shard.rows import Shard
from parerm._solvers.average import LocalFit
from parerm._solvers.objective import Objective
from parerm._solvers.stacked import Stack, minimise
from parerm._typing import Array
from parerm.losses._family import family_of

_MOST_CELLS = 4_000_000
_MOST_STEPS = 9
# Of a predictor in the last step, as a share of their spread.
_LAST_CHANGE = 1e-3
# The share of the pooled fit's curvature that each column must keep.
_LEAST_KEPT = 1e-5


def fit_together(
    shards: Sequence[Shard], objective: Objective, start: Array
) -> list[LocalFit] | None:
    """None unless every shard has one minimiser, to which the steps lead straight."""
    model, free = objective.model, objective.free
    n_rows = max(map(len, shards))
    if family_of(model.loss).has_kink:
        return None
    if model.n_outputs > 1 or len(shards) * n_rows * len(free) > _MOST_CELLS:
        return None
    # Shorter shards are filled up with their last row, at no weight.
    lengths = np.array([len(shard) for shard in shards])[:, None]
    places = np.cumsum(lengths)[:, None] - lengths + np.minimum(np.arange(n_rows), lengths - 1)
    rows = Shard.stack(shards).take(places.ravel())
    weights = rows.shares(1.0).reshape(places.shape) * (np.arange(n_rows) < lengths)
    centring = np.eye(len(free))
    centring[0] -= model.centre
    X = rows.design.matvec(centring[:, free]).reshape(*places.shape, -1)
    ridge = np.tile(objective.penalty.ridge[free], (len(shards), 1))
    stack = Stack(
        loss=model.loss,
        backend=model.backend,
        columns=np.ascontiguousarray(X.mT),
        target=rows.target.reshape(places.shape),
        shares=weights / weights.sum(axis=1, keepdims=True),
        offset=None if rows.offset is None else rows.offset.reshape(places.shape),
        ridge=ridge,
        least_curvatures=_LEAST_KEPT * (objective.typical_diagonal[free] + ridge),
    )
    starts = np.tile(start[free], (len(shards), 1))
    last_change = _LAST_CHANGE * min(float(stack.predictor(starts).std()), 1.0)
    thetas = np.zeros((len(shards), len(free)))
    thetas[:, free], n_steps = minimise(stack, starts, last_change, _MOST_STEPS)
    if not n_steps.all():
        return None
    pairs = zip(shards, thetas, strict=True)
    return [LocalFit(shard.weight, own, np.zeros(len(free)), True) for shard, own in pairs]
