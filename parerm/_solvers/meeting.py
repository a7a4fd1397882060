"""The step that sites take together, and how far it leaves them from the pooled fit."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from parerm._engine.meter import Meter
from parerm._engine.runners import InlineRunner
from parerm._engine.shards import Engine
from parerm._solvers.curvature import ESTIMATE_MARGIN
from parerm._solvers.digest import Digest, with_digests
from parerm._solvers.drift import indicators
from parerm._solvers.exact import ExactCurvature
from parerm._solvers.objective import Objective
from parerm._solvers.problem import Goal, Problem, Solution
from parerm._solvers.rank import find_rank
from parerm._typing import Array
from parerm.losses._family import family_of


def meet(
    objective: Objective,
    digests: Sequence[Digest],
    tol: float,
    point: Array | None,
    last_distance: float | None,
) -> tuple[Solution, float | None]:
    """The next model, and the exact distance of ``point``, if all sums were taken there."""
    problem = with_digests(Problem.pooled(objective, Engine([], InlineRunner(), Meter())), digests)
    rank = find_rank(problem, objective.start)
    problem = problem.with_free(rank.basis.free)
    goal = Goal(tol=tol, max_iter=20, needs_sandwich=True, polish=True)

    def at(theta: Array) -> ExactCurvature:
        here = ExactCurvature.at(problem, goal, theta, rank.basis, meat=True, is_finite=True)
        return here.confirmed()

    start = at(objective.start if point is None else rank.without_aliased(point))
    solution = start.solved()
    distance = None if point is None else start.distance
    if not family_of(objective.model.loss).is_quadratic:
        left = math.nan
        if distance is not None:
            step = solution.theta - start.point.theta
            change = _change_of_eta(objective, step)
            if change > 1.0 and family_of(objective.model.loss).is_likelihood:
                # Curvature grows at most exponentially along a step, which this length allows for.
                solution = at(start.point.theta + step * math.log1p(change) / change).solution(1)
            left = distance * _contraction(distance, last_distance, change)
        is_near = distance is not None and (distance <= tol or left <= ESTIMATE_MARGIN * tol)
        solution = replace(solution, distance=left, distance_is_estimate=True, converged=is_near)
    return replace(solution, n_iter=1).with_aliased(rank.aliased, rank.unit_directions), distance


def _change_of_eta(objective: Objective, step: Array) -> float:
    """About the most that a step moves a row's predictor: that of a level, and of the columns."""
    moments, q = objective.moments, objective.model.n_outputs
    sizes, is_level = np.abs(step).reshape(-1, q).max(axis=1), indicators(moments)
    by_columns = np.linalg.norm((sizes * np.sqrt(moments.terms.variance))[~is_level])
    return float(sizes[0] + sizes[is_level].max(initial=0.0) + 3.0 * by_columns)


def _contraction(distance: float, last_distance: float | None, change: float) -> float:
    """The share of the distance that the step leaves. Without a step before it, assume all.

    Newton's method gains more in each step than in the last. But the last may have been mostly
    along other terms, so the curvature must not change much on the way either.
    """
    if not last_distance:
        return 1.0
    return min(max(distance / last_distance, change), 1.0)
