"""Consensus ADMM for a kinked loss, whose local problems are solved exactly."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from parerm._shard.rows import Shard
from parerm._solvers.kinked import beside_minimiser, pooled_fit, solve_kinked
from parerm._solvers.objective import Objective
from parerm._solvers.problem import Goal, Problem, Solution
from parerm._solvers.quadratic import minimise_quadratic
from parerm._solvers.screen_plan import Pull
from parerm._typing import Array

_RELAXATION = 1.6
# The first local fits are all but free, which brings the consensus near their mean at once.
_FIRST_RHO = 1e-3
# Seen from nearer, a shard's loss has sharper corners. So rho follows the residuals' ratio.
_MOST_IMBALANCE, _RHO_FACTOR, _MOST_RHO = 3.0, 1.5, 1e3


def kinked_admm(problem: Problem, goal: Goal, rho: float | None) -> Solution:
    pooled = pooled_fit(problem, goal)
    assert pooled.sandwich is not None
    problem = problem.with_free(problem.objective.free & ~pooled.aliased)
    objective, engine = problem.objective, problem.engine
    free, metric = objective.free, np.zeros((len(objective.free),) * 2)
    # In the user's units with a number for rho, and otherwise in those of the Hessian.
    root = objective.model.uncentred(np.eye(len(free)))[np.ix_(free, free)]
    if rho is None:
        root = np.linalg.inv(pooled.sandwich.bread.whitener[free])
    metric[np.ix_(free, free)] = root.T @ root
    engine = engine.with_constant(replace(objective, penalty=objective.penalty.smooth))

    consensus, duals = objective.start, np.zeros((engine.n_shards, len(free)))
    weight, residuals, distance = rho or _FIRST_RHO, list[tuple[float, float]](), np.inf
    while distance > goal.tol and len(residuals) < goal.max_iter:
        anchors = list(consensus - duals / weight)
        replies = engine.gather("local solves", _solve_locally, weight * metric, each=anchors)
        shares, thetas = map(np.array, zip(*replies, strict=True))
        previous, relaxation = consensus, _RELAXATION if residuals and rho is None else 1.0
        relaxed = relaxation * thetas + (1.0 - relaxation) * previous
        consensus = shares @ (relaxed + duals / weight)
        primal = np.sqrt(shares @ np.square((thetas - shares @ thetas)[:, free] @ root.T).sum(1))
        dual = weight * np.linalg.norm(root @ (consensus - previous)[free])
        if rho is None and not residuals:
            weight = 1.0
        if not objective.penalty.is_smooth:
            pull = weight * metric @ (previous - consensus)
            consensus = minimise_quadratic(weight * metric, pull, previous, objective.penalty, free)
            dual = weight * np.linalg.norm(root @ (consensus - previous)[free])
        duals += weight * (relaxed - consensus)
        if rho is None and residuals:
            weight = _balanced(weight, primal, float(dual))
        residuals.append((float(primal), float(dual)))
        distance = pooled.sandwich.step_length(pooled.theta - consensus)
        engine.meter.reached(consensus, distance)
    return replace(
        beside_minimiser(problem, pooled, consensus),
        n_iter=len(residuals),
        converged=pooled.converged and distance <= goal.tol,
        residuals=np.array(residuals),
        stages=("null model start", "ADMM"),
    )


def _balanced(weight: float, primal: float, dual: float) -> float:
    if primal > _MOST_IMBALANCE * dual:
        return min(weight * _RHO_FACTOR, _MOST_RHO)
    return max(weight / _RHO_FACTOR, 1.0 / _MOST_RHO) if dual > _MOST_IMBALANCE * primal else weight


def _solve_locally(
    shard: Shard, objective: Objective, anchor: Array, matrix: Array
) -> tuple[float, Array]:
    """The shard's share of the weight, and its minimiser. Each shard carries the ridge itself."""
    if not len(shard):
        return 0.0, anchor
    goal = Goal(tol=1.0, max_iter=20, is_quiet=True)
    end = solve_kinked(Problem.local(objective, shard), goal, Pull(matrix, anchor))
    return shard.weight / objective.moments.weight, end.theta
