"""``refine`` where Newton's method does not apply: under L1, or with too many terms."""

from __future__ import annotations

import math
from dataclasses import replace

from parerm._solvers.pilot import draw_sample
from parerm._solvers.problem import Goal, Problem, Solution
from parerm._solvers.search import Evaluation, Found, drive, search
from parerm._solvers.secant import Curvature, DiagonalCurvature, FullCurvature
from parerm._typing import Array

# Beyond this, the matrices' algebra on the driver outweighs the sweeps that it saves.
MOST_FULL_TERMS = 1000
# A pilot's or a diagonal's estimate of the distance may be short by this factor.
ESTIMATE_MARGIN = 0.7


def uses_diagonals(problem: Problem) -> bool:
    return len(problem.objective.free) > MOST_FULL_TERMS


def curvature_at(problem: Problem, theta: Array) -> Curvature:
    kind = DiagonalCurvature if uses_diagonals(problem) else FullCurvature
    return kind.at(problem, theta)


def proximal(problem: Problem, goal: Goal) -> Solution:
    sample = None if uses_diagonals(problem) else draw_sample(problem)
    theta = (
        problem.objective.start if sample is None else fit_sample(sample, problem.objective.start)
    )
    is_estimate = sample is not None or uses_diagonals(problem)
    tol = goal.tol * (ESTIMATE_MARGIN if is_estimate else 1.0)
    aim = min(tol, 1e-11) if goal.polish else tol
    found = search_in_stages(problem, sample or problem, theta, aim, goal.max_iter)
    return as_solution(found, found.distance <= tol or found.at_rounding, is_estimate)


def as_solution(found: Found, converged: bool, is_estimate: bool) -> Solution:
    return Solution.without_sandwich(
        found.theta,
        found.evaluation[0],
        max(found.n_iter, 1),
        converged,
        found.distance,
        is_estimate,
    )


def sample_tol(sample: Problem) -> float:
    """A distance well within the sample's own standard errors, in those of all rows."""
    return 0.5 * math.sqrt(max(sample.n_effective / sample.n_rows, 1.0))


def fit_sample(sample: Problem, start: Array) -> Array:
    return search_in_stages(sample, sample, start, sample_tol(sample), 50, confirm=False).theta


def search_in_stages(
    problem: Problem, guide: Problem, theta: Array, tol: float, max_iter: int, confirm: bool = True
) -> Found:
    """Search, taking the curvature afresh from the guide's rows every so often.

    With ``confirm``, the distance that ends it is measured with the curvature at that point.
    """

    def evaluate(_: list[int], points: list[Array]) -> list[Evaluation]:
        return [problem.loss_and_gradient(points[0])]

    n_iter, found, reached = 0, None, problem.engine.meter.reached
    # The curvature changes most at first, and each fresh start forgets what was learnt.
    stage = 4
    while True:
        curvature = curvature_at(guide, theta)
        limit = min(stage if guide is problem else 4 * stage, max_iter - n_iter)
        steps = search(problem.objective, curvature, theta, tol, limit, found, reached)
        [found] = drive([steps], evaluate)
        theta, n_iter = found.theta, n_iter + found.n_iter
        if not found.n_iter or (found.distance <= tol and not confirm):
            return replace(found, n_iter=n_iter)
        stage = 4 * stage if uses_diagonals(problem) else 6
