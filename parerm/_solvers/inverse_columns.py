"""A few columns of the inverse Hessian of a wide model, with no matrix for all its terms.

The intercept and the dense columns are eliminated exactly, and conjugate gradients do the rest.
All columns share their rounds.
"""

from dataclasses import dataclass

import numpy as np

from parerm._shard.directions import hessian_products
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

    def preconditioned(residuals: Array) -> Array:
        return np.column_stack([metric.to_coefficients(metric.to_whitened(r)) for r in residuals.T])

    def dots(first: Array, second: Array) -> Array:
        return np.asarray(np.einsum("ij,ij->j", first, second))

    columns, residuals = np.zeros(contrasts.shape), contrasts * free
    directions = preconditioned(residuals)
    squares = dots(residuals, directions)
    # A residual bounds the error only up to the condition number, so it must be far under tol.
    targets = squares * max((1e-4 * min(tol, 0.01)) ** 2, 1e-22)
    alone = dots(contrasts, contrasts / (objective.typical_diagonal[:, None] + ridge))
    is_unbounded = np.zeros(len(squares), dtype=bool)
    for _ in range(MOST_PRODUCTS):
        if not len(own := np.flatnonzero((squares > targets) & ~is_unbounded)):
            break
        moves = np.ascontiguousarray(directions[:, own])
        products = problem.total("Hessian products", hessian_products, theta, moves)
        products = (products + ridge * moves) * free
        lengths = squares[own] / np.maximum(dots(moves, products), 1e-30 * squares[own])
        columns[:, own] += lengths * moves
        residuals[:, own] -= lengths * products
        fresh, previous = preconditioned(residuals[:, own]), squares[own]
        squares[own] = dots(residuals[:, own], fresh)
        directions[:, own] = fresh + squares[own] / previous * moves
        is_unbounded |= dots(contrasts, columns) > _MOST_INFLATION * alone
    return InverseColumns(columns, is_unbounded, (squares > targets) & ~is_unbounded)
