"""The model with an intercept alone."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from parerm._design import Basis, Design
from parerm._engine.shards import Engine
from parerm._shard.moments import Moments
from parerm._shard.rows import Shard
from parerm._solvers.newton import descend
from parerm._solvers.point import visit
from parerm._solvers.problem import Goal, Objective, Problem
from parerm.losses import Loss


def null_loss(engine: Engine, loss: Loss, moments: Moments) -> float | None:
    """The mean loss of the best intercept, or None where that lies at infinity."""
    objective = Objective.of(loss, moments.of_intercept(), alpha=0.0, fit_intercept=True, seed=0)
    with np.errstate(divide="ignore"):
        start = objective.start
    if not np.isfinite(start).all():
        return None
    problem = Problem.pooled(objective, engine.through(_without_columns))
    point = visit(problem, start, Basis.identity(objective.free), meat=False)
    if point.distance <= 1e-7 or point.at_rounding:
        return point.value
    return problem.value_and_gradient(descend(problem, point, Goal(1e-7, 100, False)).theta)[0]


def _without_columns(shard: Shard) -> Shard:
    return replace(shard, design=Design(len(shard), 1, ()))
