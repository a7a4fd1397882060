"""SciPy's L-BFGS-B, in coordinates that whiten an approximate Hessian."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import scipy  # which imports optimize on first use

from parerm._solvers.metrics import Metric
from parerm._typing import Array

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


@dataclass
class Search:
    """It stops when ``distance(gradient)`` is at most ``tol``, or no progress is left.

    Attributes
    ----------
    n_iter : the points that were tried after the start
    """

    evaluate: Callable[[Array], tuple[float, Array]]
    metric: Metric
    distance: Callable[[Array], float]
    tol: float
    max_iter: int
    n_iter: int = -1

    def minimise(self, start: Array) -> Visit:
        # A trial point may overflow, and is then rejected.
        with np.errstate(over="ignore", invalid="ignore"):
            best = self._visit(start)
            while np.isfinite(best.value) and not self._is_over(best):
                origin, best = best, self._run_from(best)
                # A run ends when rounding hides its gains. A fresh one measures them anew.
                if not best.distance < 0.5 * origin.distance:
                    break
        return best

    def _visit(self, theta: Array) -> Visit:
        self.n_iter += 1
        value, gradient = self.evaluate(theta)
        if not (np.isfinite(value) and np.isfinite(gradient).all()):
            return Visit(theta, np.inf, gradient, np.inf)
        return Visit(theta, value, gradient, self.distance(gradient))

    def _is_over(self, point: Visit) -> bool:
        return point.distance <= self.tol or self.n_iter >= self.max_iter

    def _run_from(self, origin: Visit) -> Visit:
        first_gradient = self.metric.to_whitened(origin.gradient)
        # SciPy's first trial has length 1, which this unit makes the Newton step.
        unit = float(np.linalg.norm(first_gradient))
        if not unit**2 > 0:
            return origin
        use_values = unit**2 > _VISIBLE_GAIN * abs(origin.value)
        best, lowest = origin, 0.0

        def scaled(position: Array) -> tuple[float, Array]:
            nonlocal best, lowest
            if not position.any():
                return 0.0, first_gradient / unit
            point = self._visit(origin.theta + self.metric.to_coefficients(unit * position))
            if np.isfinite(point.value):
                gradient = self.metric.to_whitened(point.gradient) / unit
                # So near the minimum F is quadratic, and the gradients give its change exactly.
                trapezoid = 0.5 * float(np.dot(first_gradient / unit + gradient, position))
                change = (point.value - origin.value) / unit**2 if use_values else trapezoid
            else:
                change, gradient = 1e3, 1e3 * position / np.dot(position, position)
            if change <= lowest or point.distance <= self.tol:
                best, lowest = point, change
            is_blind = use_values and (
                np.dot(gradient, gradient) * unit**2 < 1e-3 * _VISIBLE_GAIN * abs(origin.value)
            )
            if self._is_over(point) or (is_blind and best is point):
                raise _Stop
            return change, gradient

        with suppress(_Stop):
            scipy.optimize.minimize(
                scaled,
                np.zeros(len(first_gradient)),
                jac=True,
                method="L-BFGS-B",
                options={"ftol": 0.0, "gtol": 0.0, "maxcor": 20},
            )
        return best
