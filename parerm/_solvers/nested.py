"""Fits of a model without some of its terms, which share their rounds."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from parerm._solvers.problem import Goal, Problem, Solution
from parerm._solvers.refine import refine
from parerm._solvers.route import Steps, choose_route
from parerm._solvers.sampler import draw_sample
from parerm._solvers.sharing import Sweep, in_one_round, interleave
from parerm._typing import Array
from parerm.losses._family import family_of

# Each fit holds a few Gram matrices, so wide models are refitted a few at a time.
_MOST_CELLS = 30e6


@dataclass(frozen=True)
class NestedFit:
    loss: float
    n_fitted: int
    converged: bool


def fit_nested(
    problem: Problem, full: Solution, left_out: Sequence[Array], goal: Goal
) -> list[NestedFit]:
    """A fit for each mask of coefficients that are held at 0."""
    objective = problem.objective
    if family_of(objective.model.loss).is_quadratic and not full.aliased.any():
        loss, n_fitted = problem.evaluate(full.theta).loss, full.n_fitted(objective)
        return [
            NestedFit(loss + _held_at_zero(full, mask)[1], n_fitted - int(mask.sum()), True)
            for mask in left_out
        ]
    problem = replace(problem, reading=None)
    sample = draw_sample(problem, choose_route(problem, "refine").sample_size)
    fits = [partial(_fit, replace(problem, sample=sample), full, mask, goal) for mask in left_out]
    size = max(int(_MOST_CELLS / len(full.theta) ** 2), 1)
    return [
        result
        for start in range(0, len(fits), size)
        for result in interleave(fits[start : start + size], partial(in_one_round, problem.engine))
    ]


def _held_at_zero(full: Solution, mask: Array) -> tuple[Array, float]:
    """The minimiser of the full model's quadratic, and how much higher the loss is there."""
    assert full.sandwich is not None
    whitener = full.sandwich.bread.whitener
    sizes = np.linalg.norm(whitener[mask], axis=1)
    sizes[sizes == 0] = 1.0
    move = np.linalg.lstsq(whitener[mask] / sizes[:, None], full.theta[mask] / sizes)[0]
    return np.where(mask, 0.0, full.theta - whitener @ move), 0.5 * float(move @ move)


def _fit(
    problem: Problem, full: Solution, mask: Array, goal: Goal, share: Callable[[Sweep], Any]
) -> NestedFit:
    free = problem.objective.free & ~mask
    warm = None if full.separated.any() else _held_at_zero(full, mask)[0]
    objective = replace(problem.objective, free=free, warm=warm)
    problem = replace(problem, objective=objective, share=share)
    if not mask.any() or not free.any():
        loss = problem.evaluate(np.where(free, full.theta, 0.0)).loss
        return NestedFit(loss, full.n_fitted(objective), full.converged)
    route = choose_route(problem, "refine")
    if route.steps == Steps.CORRECTED:
        # That route would keep a sample for every fit, and only estimate its last loss.
        route = replace(route, steps=Steps.QUASI_NEWTON)
    solution = refine(problem, route, goal)
    return NestedFit(solution.loss, solution.n_fitted(objective), solution.converged)
