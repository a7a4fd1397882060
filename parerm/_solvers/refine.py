"""A cheap start, then global steps until the pooled fit is within ``tol``."""

from __future__ import annotations

from dataclasses import replace

from parerm._solvers.corrected import CorrectedCurvature
from parerm._solvers.problem import Goal, Problem, Solution
from parerm._solvers.rank import rounding_of_columns
from parerm._solvers.route import Route, Steps
from parerm._solvers.start import find_start
from parerm.losses._family import family_of


def refine(problem: Problem, route: Route, goal: Goal) -> Solution:
    if route.polish:
        goal = replace(goal, polish=True, needs_sandwich=True)
    if (here := _after_first_read(problem, route, goal)) is not None:
        solution = here.solved()
        return replace(solution, stages=(f"{here.reading.start} start", *solution.stages))
    start = find_start(problem, route)
    point, n_iter, stages = None, 0, [f"{start.name} start"]
    is_likelihood = family_of(problem.objective.model.loss).is_likelihood
    if start.rank is not None and start.sample is None and not is_likelihood:
        # Far from its minimiser, a loss like Huber's has no curvature for Newton's method to use.
        point, n_iter = start.run_lbfgs(1.0, goal.max_iter // 2)
        stages.append("L-BFGS-B")
    solution = start.curvature(goal, point).solved(n_iter)
    return replace(
        start.with_aliased(solution),
        sample=start.sample if solution.sample is None else solution.sample,
        stages=(*stages, *solution.stages),
    )


def _after_first_read(problem: Problem, route: Route, goal: Goal) -> CorrectedCurvature | None:
    """None unless the first read has shown that no term is aliased or separated."""
    objective, reading = problem.objective, problem.reading
    if reading is None or route.steps != Steps.CORRECTED:
        return None
    is_constant = objective.term_sizes <= rounding_of_columns(objective)
    if (is_constant & objective.free & objective.penalty.spared).any():
        return None
    here = CorrectedCurvature.after(reading, problem, goal)
    return None if here.proposal is None else here
