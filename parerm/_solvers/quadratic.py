"""The minimiser of a quadratic plus a penalty's kinks, found face by face.

With the Hessian at hand, each face is solved exactly. With only its products, conjugate gradients
solve a face and a projected search leads to the next, as in Moré and Toraldo (1991).
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.linalg import lapack

from parerm._penalty import Penalty
from parerm._solvers.conjugate import ConjugateGradients
from parerm._solvers.metrics import Metric, precondition
from parerm._typing import Array

# Makes the step unique along collinear columns, and vanishes with the step.
_DAMPING = 1e-11
_MOST_PRODUCTS = 200
# The quadratic only approximates F, so cutting its gradient by this much is usually enough.
_GAIN = 0.1
_PROJECTED_LENGTHS = (1.0, 1 / 4, 1 / 16, 1 / 64)


def minimise_quadratic(
    hessian: Array, gradient: Array, theta: Array, penalty: Penalty, free: Array
) -> Array:
    """The Hessian and the gradient at ``theta`` already include the penalty's smooth part."""
    hessian = hessian + np.diag(_DAMPING * hessian.diagonal())
    point, own_gradient, is_face_solved = theta, gradient, False

    def change_to(trial: Array) -> float:
        move = trial - point
        smooth = float(np.dot(move, own_gradient + 0.5 * (hessian @ move)))
        return smooth + penalty.nonsmooth_change(point, trial)

    for _ in range(100 + 10 * len(theta)):
        subgradient = np.where(free, penalty.subgradient(point, own_gradient), 0.0)
        at_kink = penalty.at_kink(point)
        entering = at_kink & (subgradient != 0)
        if is_face_solved and not entering.any():
            break
        direction = _face_direction(hessian, subgradient, free & ~at_kink, entering)
        trial = np.clip(point + direction, *penalty.face(point, subgradient))
        crossing = trial != point + direction
        if crossing.any():
            # Stopping at the first kink always gains; stopping each at its own usually gains more.
            reach = np.where(crossing, (trial - point) / np.where(crossing, direction, 1.0), np.inf)
            cautious = np.where(reach == reach.min(), trial, point + reach.min() * direction)
            trial = min(trial, cautious, key=change_to)
        elif is_face_solved and not (trial != point)[entering].any():
            break
        point, is_face_solved = trial, not crossing.any()
        own_gradient = gradient + hessian @ (point - theta)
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


@dataclass
class ImplicitQuadratic:
    """``metric`` gives the preconditioner for a mask of the coefficients that may move."""

    product: Callable[[Array], Array]
    metric: Callable[[Array], Metric]
    penalty: Penalty
    free: Array
    n_products: int = 0

    def minimiser(self, theta: Array, gradient: Array, enough: float) -> Array:
        """From a point and the smooth gradient there. ``enough`` is the most gain that matters."""
        penalty, target = self.penalty, None
        while self.n_products < _MOST_PRODUCTS:
            subgradient = np.where(self.free, penalty.subgradient(theta, gradient), 0.0)
            metric = self.metric(self.free & penalty.active(theta, subgradient))
            size = float(np.linalg.norm(metric.to_whitened(subgradient)))
            if target is None:
                target = size * (min(max(enough, 1e-3), _GAIN) if penalty.is_smooth else _GAIN)
            if size <= target:
                break
            step, change = self._on_face(theta, subgradient, metric, target)
            if not np.dot(step, change) > 0:
                break
            theta, gradient = self._searched(theta, gradient, subgradient, step, change)
        return theta

    def _times(self, vector: Array) -> Array:
        self.n_products += 1
        return self.product(vector)

    def _on_face(
        self, theta: Array, subgradient: Array, metric: Metric, target: float
    ) -> tuple[Array, Array]:
        """A step, and the Hessian times it. It ends early once it has left the face and slows."""
        solver = ConjugateGradients(-subgradient, self._times, lambda r: precondition(metric, r))
        (low, high), best_gain = self.penalty.face(theta, subgradient), 0.0
        while solver.squares > target**2 and self.n_products < _MOST_PRODUCTS:
            gain, end = float(solver.step()), theta + solver.solution
            best_gain = max(best_gain, gain)
            if not gain or (gain <= 0.5 * best_gain and ((end < low) | (end > high)).any()):
                break
        return solver.solution, -subgradient - solver.residual

    def _searched(
        self, theta: Array, gradient: Array, subgradient: Array, step: Array, change: Array
    ) -> tuple[Array, Array]:
        """The best point along the step, and the gradient there.

        Stopping coefficients at their kinks drops many terms at once. But it bends the step, so
        along collinear columns it is better to go straight on through the kinks.
        """

        def gain(trial: Array, product: Array) -> float:
            smooth = float(np.dot(trial - theta, gradient + 0.5 * product))
            return -smooth - self.penalty.nonsmooth_change(theta, trial)

        low, high = self.penalty.face(theta, subgradient)
        ends = np.where(step > 0, high, low)
        crossing = np.flatnonzero(np.isfinite(ends) & (step != 0))
        crossing = crossing[np.argsort((ends - theta)[crossing] / step[crossing])]
        ends = ends[crossing]
        kinks = (ends - theta[crossing]) / step[crossing]
        jumps = np.cumsum(np.append(0.0, self.penalty.jumps[crossing] * np.abs(step[crossing])))
        # Where the derivative would vanish on each piece of the line, were that piece long enough.
        roots = -(np.dot(subgradient, step) + jumps) / np.dot(step, change)
        best = max(np.minimum(roots, np.append(kinks, np.inf)).max(), 0.0)
        straight = theta + best * step
        straight[crossing[kinks == best]] = ends[kinks == best]
        for length in _PROJECTED_LENGTHS:
            if length < best / 4 or not (kinks < length).any():
                break
            trial = theta + length * step
            trial[crossing[kinks <= length]] = ends[kinks <= length]
            product = self._times(trial - theta)
            if gain(trial, product) > gain(straight, best * change):
                return trial, gradient + product
        return straight, gradient + best * change
