"""A quadratic with an L1 penalty, minimised exactly by moving between orthants."""

from __future__ import annotations

import numpy as np
from scipy.linalg import lapack

from parerm._penalty import Penalty
from parerm._typing import Array

# Makes the step unique along collinear columns, and vanishes with the step.
_DAMPING = 1e-11


def minimise_quadratic(
    hessian: Array, gradient: Array, theta: Array, lasso: Array | None, free: Array
) -> Array:
    """The minimiser of ``gradient . s + s' hessian s / 2 + lasso . |theta + s|``, as theta + s."""
    hessian = hessian + np.diag(_DAMPING * hessian.diagonal())
    penalty = Penalty(np.zeros(len(theta)), lasso)
    has_kink = ~penalty.spared
    point, slope, is_face_solved = theta, gradient, False

    def change_to(trial: Array) -> float:
        move = trial - point
        kinks = 0.0 if lasso is None else np.dot(lasso, np.abs(trial) - np.abs(point))
        return float(np.dot(move, slope + 0.5 * (hessian @ move)) + kinks)

    for _ in range(100 + 10 * len(theta)):
        subgradient = np.where(free, penalty.subgradient(point, slope), 0.0)
        at_kink = has_kink & (point == 0)
        entering = at_kink & (subgradient != 0)
        if is_face_solved and not entering.any():
            break
        direction = _face_direction(hessian, subgradient, free & ~at_kink, entering)
        crossing = has_kink & (point * (point + direction) < 0)
        trial = np.where(crossing, 0.0, point + direction)
        if crossing.any():
            # Stopping at the first kink always gains; jumping past all of them usually gains more.
            reach = np.where(crossing, -point / np.where(crossing, direction, 1.0), np.inf)
            cautious = np.where(reach == reach.min(), 0.0, point + reach.min() * direction)
            trial = min(trial, cautious, key=change_to)
        elif is_face_solved and not (trial[entering] != 0).any():
            break
        point, is_face_solved = trial, not crossing.any()
        slope = gradient + hessian @ (point - theta)
    return point


def _face_direction(hessian: Array, subgradient: Array, moving: Array, entering: Array) -> Array:
    """The Newton step, with those entering coefficients that it moves downhill."""
    while True:
        active = np.flatnonzero(moving | entering)
        direction = np.zeros(len(subgradient))
        if len(active):
            direction[active] = -_solve(hessian[np.ix_(active, active)], subgradient[active])
        contrary = entering & (direction * subgradient >= 0)
        if not contrary.any():
            return direction
        entering = entering & ~contrary


def _solve(matrix: Array, vector: Array) -> Array:
    _, solution, failed = lapack.dposv(matrix, vector)
    return np.asarray(np.linalg.lstsq(matrix, vector)[0] if failed else solution)
