"""The minimisers of many small shards at once.

A shard of a few hundred rows spends its fit in Python's calls, and a study fits tens of thousands.
So all shards take plain Newton steps together, from the pooled fit. That finds the points that
L-BFGS-B would. If any shard is less than plainly solved, the usual fits take over.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from parerm._shard.rows import Shard
from parerm._solvers.average import LocalFit
from parerm._solvers.newton import Iterate, descend
from parerm._solvers.objective import Objective
from parerm._solvers.problem import Goal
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
    n_rows = max(map(len, shards))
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
    here = _Batch(
        goal=Goal(tol=_LAST_CHANGE, max_iter=_MOST_STEPS, is_quiet=True),
        objective=objective,
        X=X,
        transposed=np.ascontiguousarray(X.transpose(0, 2, 1)),
        target=rows.target,
        shares=weights / weights.sum(axis=1, keepdims=True),
        theta=np.tile(start[free], (len(shards), 1)),
        eta=X @ start[free] + (0.0 if rows.offset is None else rows.offset.reshape(places.shape)),
    )
    with np.errstate(all="ignore"):
        end = cast(_Batch, descend(here).end)
    if not end.is_within_tol:
        return None
    thetas = np.zeros((len(shards), len(free)))
    thetas[:, free] = end.theta
    pairs = zip(shards, thetas, strict=True)
    return [LocalFit(shard.weight, own, np.zeros(len(free)), True) for shard, own in pairs]


@dataclass(frozen=True, kw_only=True)
class _Batch(Iterate):
    """Arrays have a first axis for the shard. Steps are whole, or the batch is given up."""

    most_trials = 1

    objective: Objective
    X: Array
    transposed: Array
    target: Array
    shares: Array
    theta: Array
    eta: Array
    last_change: float = np.inf

    @property
    def distance(self) -> float:
        """The last step's largest change of a predictor, as a share of their spread."""
        return self.last_change

    def trial(self, length: float) -> _Batch | None:
        objective, eta = self.objective, self.eta
        ridge = objective.penalty.ridge[objective.free]
        derivatives = objective.model.derivatives(self.target, eta.ravel(), order=2)
        _, first, second = (self.shares * d.reshape(eta.shape) for d in derivatives)
        hessians = (self.transposed * second[:, None]) @ self.X + np.diag(ridge)
        least = _LEAST_PIVOT * (objective.typical_diagonal[objective.free] + ridge)
        if not _are_nonsingular(hessians, least):
            return None
        gradients = self.transposed @ first[..., None] + (ridge * self.theta)[..., None]
        step = length * np.linalg.solve(hessians, gradients)
        change = (self.X @ step)[..., 0]
        theta, eta = self.theta - step[..., 0], eta - change
        last_change = np.abs(change).max() / max(min(float(eta.std()), 1.0), 1e-300)
        return replace(self, theta=theta, eta=eta, last_change=last_change)

    def accepts(self, trial: _Batch | None) -> bool:
        return trial is not None

    def updated(self, trial: _Batch) -> _Batch:
        return trial


def _are_nonsingular(hessians: Array, least: Array) -> bool:
    try:
        pivots = np.einsum("kjj->kj", np.linalg.cholesky(hessians)) ** 2
    except np.linalg.LinAlgError:
        return False
    return bool((pivots > np.maximum(_LEAST_PIVOT * np.einsum("kjj->kj", hessians), least)).all())
