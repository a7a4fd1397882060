"""SciPy's L-BFGS-B, in coordinates that whiten an approximate Hessian."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from scipy import optimize

from parerm._solvers.metrics import Metric
from parerm._typing import Array

Evaluate = Callable[[Array], tuple[float, Array]]

# Below this share of F, differences of its values are mostly rounding error.
_VISIBLE_GAIN = 1e-10


@dataclass(frozen=True)
class Visit:
    theta: Array
    value: float
    gradient: Array
    distance: float


class _Stop(Exception):
    """Leaves SciPy's loop, whose own tests know nothing of standard errors."""


def minimise(
    evaluate: Evaluate,
    start: Array,
    metric: Metric,
    distance: Callable[[Array], float],
    tol: float,
    max_iter: int,
) -> tuple[Visit, int]:
    """The best point found, and the number of points tried after the start.

    Stops when ``distance(gradient)`` is at most ``tol``, or no progress is left.
    """
    search = _Search(evaluate, metric, distance, tol, max_iter)
    # A trial point may overflow, and is then rejected.
    with np.errstate(over="ignore", invalid="ignore"):
        best = search.visit(start)
        while np.isfinite(best.value) and not search.is_over(best):
            origin, best = best, search.run_from(best)
            # A run ends by itself when rounding hides its gains; a fresh one measures them anew.
            if not best.distance < 0.5 * origin.distance:
                break
    return best, search.n_iter


class _Search:
    def __init__(
        self,
        evaluate: Evaluate,
        metric: Metric,
        distance: Callable[[Array], float],
        tol: float,
        max_iter: int,
    ) -> None:
        self._evaluate, self._metric, self._distance = evaluate, metric, distance
        self._tol, self._max_iter = tol, max_iter
        self.n_iter = -1

    def visit(self, theta: Array) -> Visit:
        self.n_iter += 1
        value, gradient = self._evaluate(theta)
        if not (np.isfinite(value) and np.isfinite(gradient).all()):
            return Visit(theta, np.inf, gradient, np.inf)
        return Visit(theta, value, gradient, self._distance(gradient))

    def is_over(self, point: Visit) -> bool:
        return point.distance <= self._tol or self.n_iter >= self._max_iter

    def run_from(self, origin: Visit) -> Visit:
        slope = self._metric.to_whitened(origin.gradient)
        # SciPy's first trial has length 1, which this unit makes the Newton step.
        unit = float(np.linalg.norm(slope))
        if not unit**2 > 0:
            return origin
        use_values = unit**2 > _VISIBLE_GAIN * abs(origin.value)
        best, lowest = origin, 0.0

        def scaled(position: Array) -> tuple[float, Array]:
            nonlocal best, lowest
            if not position.any():
                return 0.0, slope / unit
            point = self.visit(origin.theta + self._metric.to_coefficients(unit * position))
            if np.isfinite(point.value):
                gradient = self._metric.to_whitened(point.gradient) / unit
                # So near the minimum F is quadratic, and the gradients give its change exactly.
                trapezoid = 0.5 * float(np.dot(slope / unit + gradient, position))
                change = (point.value - origin.value) / unit**2 if use_values else trapezoid
            else:
                change, gradient = 1e3, 1e3 * position / np.dot(position, position)
            if change <= lowest or point.distance <= self._tol:
                best, lowest = point, change
            is_blind = use_values and (
                np.dot(gradient, gradient) * unit**2 < 1e-3 * _VISIBLE_GAIN * abs(origin.value)
            )
            if self.is_over(point) or (is_blind and best is point):
                raise _Stop
            return change, gradient

        with suppress(_Stop):
            optimize.minimize(
                scaled,
                np.zeros(len(slope)),
                jac=True,
                method="L-BFGS-B",
                options={"ftol": 0.0, "gtol": 0.0, "maxcor": 20},
            )
        return best
