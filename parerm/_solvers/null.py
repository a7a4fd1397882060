"""The model with no features: an intercept, if one is fitted, and the offset."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

import numpy as np
from scipy import special

from parerm._design import Basis, Design
from parerm._engine.shards import Engine
from parerm._penalty import Penalty
from parerm._shard.expansion import Expansion, Request
from parerm._shard.grams import expand
from parerm._shard.model import Model
from parerm._shard.rows import Shard
from parerm._solvers.corrected import CorrectedCurvature
from parerm._solvers.exact import ExactCurvature
from parerm._solvers.objective import Objective, lacks_intercept
from parerm._solvers.problem import Goal, Problem, Reading, Solution
from parerm._solvers.sharing import Fit, in_one_round, interleave
from parerm._typing import Array
from parerm.losses._family import family_of


def null_loss(engine: Engine, objective: Objective) -> float | None:
    """The null model's mean loss, or None where its intercept lies at infinity."""
    if not objective.has_finite_start:
        return None
    known = closed_form(objective)
    return null_fit(Problem.pooled(objective, engine))[1] if known is None else known


def with_null_loss(problem: Problem, solve: Callable[[Problem], Solution]) -> Solution:
    """The solution. Where a sweep is a read, the null model is fitted within the same reads."""
    engine, objective = problem.engine, problem.objective
    if engine.is_cached or closed_form(objective) is not None:
        return replace(solve(problem), null_loss=null_loss(engine, objective))
    # The last step's promise is exact to the third order, so a loose tol will do.
    tol, start, rows = 1e-4 * problem.n_effective**0.5, None, problem.sample
    if (
        problem.null_reading is None
        and rows is not None
        and not lacks_intercept(objective, rows.target)
    ):
        start = null_fit(Problem.local(objective, rows))[0]
    fits: list[Fit] = [
        lambda share: solve(replace(problem, share=share)),
        lambda share: null_fit(replace(problem, share=share), start, tol),
    ]
    solution, (_, loss) = interleave(fits, partial(in_one_round, engine))
    return replace(cast(Solution, solution), null_loss=loss)


def null_fit(
    problem: Problem, start: Array | None = None, tol: float = 1e-7
) -> tuple[Array, float]:
    """The null model's intercept and mean loss, from sweeps that skip the columns."""
    problem, goal = _bare(problem), Goal(tol=tol, max_iter=100, is_quiet=True)
    if problem.null_reading is None:
        theta = problem.objective.start if start is None else start
        here = ExactCurvature.at(
            problem, goal, theta, Basis.identity(problem.objective.free), meat=True
        )
    else:
        here = CorrectedCurvature.after(problem.null_reading, problem, goal)
    end = here.descended(n_iter=int(problem.null_reading is None))
    assert isinstance(end, ExactCurvature)
    gain = 0.5 * np.dot(end.whitened, end.whitened) if end.is_within_tol else 0.0
    return end.point.theta, float(end.point.loss - gain)


@dataclass(frozen=True)
class NullAnchor:
    """The point at which a first read expands the null model."""

    model: Model
    theta: Array
    basis: Basis

    @classmethod
    def of(cls, sample: Problem) -> NullAnchor | None:
        """None if the null model needs no sums."""
        if closed_form(sample.objective) is not None:
            return None
        bare = _bare(sample).objective
        return cls(bare.model, null_fit(sample)[0], Basis.identity(bare.free))

    def read(self, shard: Shard) -> Expansion:
        return expand(_without_columns(shard), self.model, self.theta, Request(basis=self.basis))

    def reading(self, sums: Expansion, sample: Shard) -> Reading:
        return Reading(sums, self.basis, _without_columns(sample), np.eye(len(self.theta)))


def _bare(problem: Problem) -> Problem:
    objective, q = problem.objective, problem.objective.model.n_outputs
    bare = Objective(
        replace(objective.model, centre=np.zeros(1), centre_rows=False),
        Penalty(np.zeros(q)),
        objective.free[:q],
        objective.moments.of_intercept(),
        objective.seed,
    )
    return replace(problem, objective=bare, view=_without_columns)


def closed_form(objective: Objective) -> float | None:
    moments, loss, family = objective.moments, objective.model.loss, family_of(objective.model.loss)
    mean, has_intercept = np.atleast_1d(moments.target.mean), objective.free[: len(objective.null)]
    if moments.offset.rms() > 0:
        exposure = moments.targets.exposure / moments.weight
        if not (has_intercept.any() and 0 < exposure < np.inf):
            return None
        target_offset = moments.targets.target_offset / moments.weight
        return float(mean[0] * (1.0 - np.log(mean[0] / exposure)) - target_offset)
    eta = objective.start[: len(mean)]
    if family.has_output_per_class and family.is_likelihood:
        return float(-np.dot(mean, special.log_softmax(eta)))
    if family.is_quadratic:
        return float(loss.value(mean, eta)[0] + 0.5 * moments.target.variance)
    return float(loss.value(mean, eta)[0]) if family.is_affine_in_target else None


def _without_columns(shard: Shard) -> Shard:
    return shard.with_design(Design(len(shard), 1, ()))
