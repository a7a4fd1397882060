"""The model with no features: an intercept, if one is fitted, and the offset."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import special

from parerm._design import Basis, Design
from parerm._engine.shards import Engine
from parerm._engine.tasks import Task
from parerm._penalty import Penalty
from parerm._shard.curvature import CurvatureSums, Request, curvature_sums
from parerm._shard.model import Model
from parerm._shard.rows import Shard
from parerm._solvers.local import lacks_intercept
from parerm._solvers.newton import descend
from parerm._solvers.point import visit
from parerm._solvers.problem import Goal, Objective, Problem
from parerm._typing import Array
from parerm.losses._family import family_of

_MOST_OWN_ROUNDS = 4


def null_loss(engine: Engine, objective: Objective) -> float | None:
    """The null model's mean loss, or None where its intercept lies at infinity."""
    if not objective.has_finite_start:
        return None
    known = _closed_form(objective)
    if known is None and isinstance(engine.passenger, _NullPassenger):
        known = engine.passenger.finish(engine)
    return known if known is not None else null_fit(engine, objective)[1]


def carry_null_fit(engine: Engine, objective: Objective, samples: Sequence[Shard]) -> None:
    """Where a sweep is a read, fit the null model within the reads that the fit makes anyway."""
    if engine.is_cached or not objective.has_finite_start or _closed_form(objective) is not None:
        return
    bare = _bare(objective)
    start, rows = bare.start, [_without_columns(sample) for sample in samples if len(sample)]
    if rows and not lacks_intercept(bare, (sample := Shard.stack(rows)).target):
        start = null_fit(Engine.local(sample), objective)[0]
    engine.passenger = _NullPassenger(bare, start)


class _NullPassenger:
    """Newton's method with step halving, one point in each round. ``loss`` is its result."""

    def __init__(self, bare: Objective, start: Array) -> None:
        self._bare, self._best, self._lowest = bare, start, np.inf
        self._theta = start
        self.loss: float | None = None

    def finish(self, engine: Engine) -> float | None:
        """The loss, after a few rounds of its own if the fit was over too soon."""
        for _ in range(_MOST_OWN_ROUNDS):
            if self.loss is None:
                engine.total("null model", len)
        return self.loss

    def next_task(self) -> Task | None:
        request = Request(Basis.identity(self._bare.free), meat=False)
        task = Task(_null_sums, self._bare.model, self._theta, request)
        return task if self.loss is None else None

    def receive(self, total: CurvatureSums) -> None:
        if not total.value < self._lowest:
            self._theta = 0.5 * (self._theta + self._best)
            return
        assert total.hessian is not None
        free = self._bare.free
        hessian, step = total.hessian[np.ix_(free, free)], np.zeros(len(free))
        if not (np.isfinite(hessian).all() and (np.linalg.eigvalsh(hessian) > 0).all()):
            return
        step[free] = -np.linalg.solve(hessian, total.gradient[free])
        self._best, self._lowest, self._theta = self._theta, total.value, self._theta + step
        gain = -0.5 * float(total.gradient @ step)
        # What the last step's promise leaves out is of the order of this share to the power 1.5.
        if gain <= 1e-8 * total.size:
            self.loss = total.value - gain


def _null_sums(shard: Shard, model: Model, theta: Array, request: Request) -> CurvatureSums:
    return curvature_sums(_without_columns(shard), model, theta, request)


def _bare(objective: Objective) -> Objective:
    q = objective.model.n_outputs
    return Objective(
        replace(objective.model, centre=np.zeros(1), centre_rows=False),
        Penalty(np.zeros(q)),
        objective.free[:q],
        objective.moments.of_intercept(),
        objective.seed,
    )


def null_fit(engine: Engine, objective: Objective) -> tuple[Array, float]:
    """The null model's intercept and mean loss, from sweeps that skip the columns."""
    bare = _bare(objective)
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
    if family_of(loss).has_output_per_class and family_of(loss).is_likelihood:
        return float(-np.dot(mean, special.log_softmax(eta)))
    if family_of(loss).is_quadratic:
        return float(loss.value(mean, eta)[0] + 0.5 * moments.target.variance)
    return float(loss.value(mean, eta)[0]) if family_of(loss).is_affine_in_target else None


def _without_columns(shard: Shard) -> Shard:
    return replace(shard, design=Design(len(shard), 1, ()))
