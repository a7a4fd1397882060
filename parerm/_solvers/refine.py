"""A cheap start, then global steps until the pooled fit is within ``tol``."""

from __future__ import annotations

from dataclasses import replace

from parerm._solvers.newton import descend
from parerm._solvers.problem import Goal, Problem, Solution
from parerm._solvers.route import Route, Steps
from parerm._solvers.start import find_start
from parerm.losses._family import family_of


def refine(problem: Problem, route: Route, goal: Goal) -> Solution:
    if route.polish:
        goal = replace(goal, polish=True, needs_sandwich=True)
    start = find_start(problem, route)
    point, n_iter, stages = None, 0, [f"{start.name} start"]
    is_likelihood = family_of(problem.objective.model.loss).is_likelihood
    if start.rank is not None and start.name == "null model" and not is_likelihood:
        # Far from its minimiser, a loss like Huber's has no curvature for Newton's method to use.
        point, n_iter = start.run_lbfgs(1.0, goal.max_iter // 2)
        stages.append("L-BFGS-B")
    elif start.pilot is not None and route.steps == Steps.CORRECTED:
        n_iter = 1  # so that a pilot that is near enough costs no further read
    solution = descend(start.curvature(goal, point), n_iter).solution()
    return replace(
        start.with_aliased(solution), sample=start.sample, stages=(*stages, *solution.stages)
    )
