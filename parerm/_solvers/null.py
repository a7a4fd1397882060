"""The model with no features: an intercept, if one is fitted, and the offset."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from scipy import special

from parerm._design import Basis, Design
from parerm._engine.shards import Engine
from parerm._penalty import Penalty
from parerm._shard.rows import Shard
from parerm._solvers.exact import ExactCurvature
from parerm._solvers.newton import descend
from parerm._solvers.objective import Objective, lacks_intercept
from parerm._solvers.problem import Goal, Problem, Solution
from parerm._solvers.sharing import in_one_round, interleave
from parerm._typing import Array
from parerm.losses._family import family_of


def null_loss(engine: Engine, objective: Objective) -> float | None:
    """The null model's mean loss, or None where its intercept lies at infinity."""
    if not objective.has_finite_start:
        return None
    known = _closed_form(objective)
    return null_fit(Problem.pooled(objective, engine))[1] if known is None else known


def with_null_loss(problem: Problem, solve: Callable[[Problem], Solution]) -> Solution:
    """The solution. Where a sweep is a read, the null model is fitted within the same reads."""
    engine, objective = problem.engine, problem.objective
    if engine.is_cached or _closed_form(objective) is not None:
        return replace(solve(problem), null_loss=null_loss(engine, objective))
    start, rows = None, problem.sample
    if rows is not None and not lacks_intercept(objective, rows.target):
        start = null_fit(Problem.local(objective, rows))[0]
    results = interleave(
        [
            lambda share: solve(replace(problem, share=share)),
            # The last step's promise is exact to the third order, so a loose tol will do.
            lambda share: null_fit(
                replace(problem, share=share), start, 1e-4 * problem.n_effective**0.5
            ),
        ],
        partial(in_one_round, engine),
    )
    solution: Solution = results[0]
    return replace(solution, null_loss=results[1][1])


def null_fit(
    problem: Problem, start: Array | None = None, tol: float = 1e-7
) -> tuple[Array, float]:
    """The null model's intercept and mean loss, from sweeps that skip the columns."""
    objective, q = problem.objective, problem.objective.model.n_outputs
    bare = Objective(
        replace(objective.model, centre=np.zeros(1), centre_rows=False),
        Penalty(np.zeros(q)),
        objective.free[:q],
        objective.moments.of_intercept(),
        objective.seed,
    )
    problem = replace(problem, objective=bare, view=_without_columns)
    goal, theta = Goal(tol=tol, max_iter=100, is_quiet=True), bare.start if start is None else start
    here = ExactCurvature.at(problem, goal, theta, Basis.identity(bare.free), meat=True)
    end = descend(here, n_iter=1).solution()
    gain = (
        0.5 * np.square(end.sandwich.bread.from_coefficients(end.remainder)).sum()
        if end.sandwich
        else 0.0
    )
    return end.theta, float(end.loss - gain * end.converged)


def _closed_form(objective: Objective) -> float | None:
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
