"""A few columns of the inverse Hessian of a wide model, with no matrix for all its terms.

The intercept and the dense columns are eliminated exactly, and conjugate gradients do the rest.
All columns share their rounds.
"""

from dataclasses import dataclass

import numpy as np

from parerm._shard.directions import hessian_products
from parerm._solvers.conjugate import ConjugateGradients, column_dots
from parerm._solvers.metrics import precondition
from parerm._solvers.problem import Goal, Point, Problem
from parerm._solvers.wide import WideCurvature
from parerm._typing import Array

MOST_PRODUCTS = 2000
# A variance this many times that of a term on its own is one that the rows do not bound.
_MOST_INFLATION = 1e10


@dataclass(frozen=True)
class InverseColumns:
    """H^-1 C, and masks of the columns that do not exist and that were not reached."""

    columns: Array
    is_unbounded: Array
    is_unfinished: Array


def inverse_columns(problem: Problem, theta: Array, contrasts: Array, tol: float) -> InverseColumns:
    objective, point = problem.objective, Point(theta, np.nan, np.zeros(len(theta)))
    metric = WideCurvature.at(problem, Goal(tol=tol, max_iter=0), point).metric
    ridge, free = objective.penalty.ridge[:, None], objective.free[:, None]

    is_open = np.ones(contrasts.shape[1], dtype=bool)

    def product(directions: Array) -> Array:
        products, moves = np.zeros_like(directions), np.ascontiguousarray(directions[:, is_open])
        of_loss = problem.total("Hessian products", hessian_products, theta, moves)
        products[:, is_open] = (of_loss + ridge * moves) * free
        return products

    def preconditioned(residuals: Array) -> Array:
        pairs = zip(residuals.T, is_open, strict=True)
        return np.column_stack([precondition(metric, r) if own else 0.0 * r for r, own in pairs])

    solver = ConjugateGradients(contrasts * free, product, preconditioned)
    # A residual bounds the error only up to the condition number, so it must be far under tol.
    targets = solver.squares * max((1e-4 * min(tol, 0.01)) ** 2, 1e-22)
    alone = column_dots(contrasts, contrasts / (objective.typical_diagonal[:, None] + ridge))
    is_open &= solver.squares > targets
    is_unbounded = np.zeros_like(is_open)
    for _ in range(MOST_PRODUCTS):
        if not is_open.any():
            break
        is_unbounded |= is_open & (solver.step(is_open) == 0)
        is_unbounded |= column_dots(contrasts, solver.solution) > _MOST_INFLATION * alone
        is_open &= (solver.squares > targets) & ~is_unbounded
    return InverseColumns(solver.solution, is_unbounded, is_open)
