"""The model with no features: an intercept, if one is fitted, and the offset."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from scipy import special

from parerm._design import Basis, Design
from parerm._engine.shards import Engine
from parerm._penalty import Penalty
from parerm._shard.rows import Shard
from parerm._solvers.newton import descend
from parerm._solvers.point import visit
from parerm._solvers.problem import Goal, Objective, Problem
from parerm._typing import Array


def null_loss(engine: Engine, objective: Objective) -> float | None:
    """The null model's mean loss, or None where its intercept lies at infinity."""
    if not objective.has_finite_start:
        return None
    closed = _closed_form(objective)
    return closed if closed is not None else null_fit(engine, objective)[1]


def null_fit(engine: Engine, objective: Objective) -> tuple[Array, float]:
    """The null model's intercept and mean loss, from sweeps that skip the columns."""
    q = objective.model.n_outputs
    bare = Objective(
        replace(objective.model, centre=np.zeros(1), centre_rows=False),
        Penalty(np.zeros(q)),
        objective.free[:q],
        objective.moments.of_intercept(),
        objective.seed,
    )
    problem = Problem.pooled(bare, engine.through(_without_columns))
    point = visit(problem, bare.start, Basis.identity(bare.free), meat=False)
    if point.distance <= 1e-7 or point.at_rounding:
        return point.theta, point.sums.value
    solution = descend(problem, point, Goal(1e-7, 100, exact=False, is_quiet=True))
    return solution.theta, solution.loss


def _closed_form(objective: Objective) -> float | None:
    moments, loss = objective.moments, objective.model.loss
    mean, has_intercept = np.atleast_1d(moments.target.mean), objective.free[: len(objective.null)]
    if moments.offset.rms() > 0:
        exposure = moments.targets.exposure / moments.weight
        if not (has_intercept.any() and 0 < exposure < np.inf):
            return None
        tilt = moments.targets.target_offset / moments.weight
        return float(mean[0] * (1.0 - np.log(mean[0] / exposure)) - tilt)
    eta = objective.start[: len(mean)]
    if loss._has_output_per_class and loss._is_likelihood:
        return float(-np.dot(mean, special.log_softmax(eta)))
    if loss._is_quadratic:
        return float(loss.value(mean, eta)[0] + 0.5 * moments.target.variance)
    return float(loss.value(mean, eta)[0]) if loss._is_affine_in_target else None


def _without_columns(shard: Shard) -> Shard:
    return replace(shard, design=Design(len(shard), 1, ()))
