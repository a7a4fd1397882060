"""A quadratic that is known only by its Hessian's products, minimised by conjugate gradients.

Under L1 they run on one face at a time, and a projected search leads to the next face, as in the
method of Moré and Toraldo (1991).
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from parerm._penalty import Penalty
from parerm._solvers.metrics import Metric
from parerm._typing import Array

_MOST_PRODUCTS = 200
# The model is only a model, so cutting its gradient by this much is usually enough.
_GAIN = 0.1
_PROJECTED_LENGTHS = (1.0, 1 / 4, 1 / 16, 1 / 64)


@dataclass
class Quadratic:
    """``metric`` gives the preconditioner for a mask of the coefficients that may move."""

    product: Callable[[Array], Array]
    metric: Callable[[Array], Metric]
    penalty: Penalty
    free: Array
    n_products: int = 0

    def minimiser(self, theta: Array, gradient: Array, enough: float) -> Array:
        """From a point and the smooth gradient there. ``enough`` is the most gain that matters."""
        has_kink = (
            np.zeros_like(self.free) if self.penalty.lasso is None else self.penalty.lasso > 0
        )
        target = None
        while self.n_products < _MOST_PRODUCTS:
            subgradient = np.where(self.free, self.penalty.subgradient(theta, gradient), 0.0)
            orthant = (
                has_kink * self.free * np.where(theta == 0, -np.sign(subgradient), np.sign(theta))
            )
            metric = self.metric(self.free & (~has_kink | (orthant != 0)))
            size = float(np.linalg.norm(metric.to_whitened(subgradient)))
            if target is None:
                target = size * (_GAIN if has_kink.any() else min(max(enough, 1e-3), _GAIN))
            if size <= target:
                break
            step, change = self._on_face(theta, subgradient, orthant, metric, target)
            if not np.dot(step, change) > 0:
                break
            theta, gradient = self._searched(theta, gradient, orthant, step, change)
        return theta

    def _times(self, vector: Array) -> Array:
        self.n_products += 1
        return self.product(vector)

    def _on_face(
        self, theta: Array, subgradient: Array, orthant: Array, metric: Metric, target: float
    ) -> tuple[Array, Array]:
        """A step, and the Hessian times it. It ends early once it has left the face and slows."""
        step, change = np.zeros((2, len(theta)))
        residual = direction = -metric.to_whitened(subgradient)
        square, best_gain = float(np.dot(residual, residual)), 0.0
        while square > target**2 and self.n_products < _MOST_PRODUCTS:
            move = metric.to_coefficients(direction)
            product = self._times(move)
            if not (curvature := float(np.dot(move, product))) > 0:
                break
            length = square / curvature
            step, change = step + length * move, change + length * product
            residual = residual - length * metric.to_whitened(product)
            gain, previous, square = length * square, square, float(np.dot(residual, residual))
            direction, best_gain = residual + square / previous * direction, max(best_gain, gain)
            if gain <= 0.5 * best_gain and ((theta + step) * orthant < 0).any():
                break
        return step, change

    def _searched(
        self, theta: Array, gradient: Array, orthant: Array, step: Array, change: Array
    ) -> tuple[Array, Array]:
        """The best point along the step, and the gradient there.

        Stopping coefficients at 0 drops many terms at once. But it bends the step, so along
        collinear columns it is better to go straight on through the kinks.
        """
        lasso = np.zeros(len(theta)) if self.penalty.lasso is None else self.penalty.lasso

        def gain(trial: Array, product: Array) -> float:
            of_kinks = np.dot(lasso, np.abs(theta) - np.abs(trial))
            return float(of_kinks - np.dot(trial - theta, gradient + 0.5 * product))

        crossing = np.flatnonzero(step * orthant < 0)
        crossing = crossing[np.argsort(-theta[crossing] / step[crossing])]
        kinks = -theta[crossing] / step[crossing]
        jumps = np.cumsum(np.append(0.0, 2.0 * (lasso * np.abs(step))[crossing]))
        # Where the slope would vanish on each piece of the line, were that piece long enough.
        roots = -(np.dot(gradient + lasso * orthant, step) + jumps) / np.dot(step, change)
        best = max(np.minimum(roots, np.append(kinks, np.inf)).max(), 0.0)
        straight = theta + best * step
        straight[crossing[kinks == best]] = 0.0
        for length in _PROJECTED_LENGTHS:
            if length < best / 4 or not (kinks < length).any():
                break
            trial = theta + length * step
            trial[crossing[kinks <= length]] = 0.0
            product = self._times(trial - theta)
            if gain(trial, product) > gain(straight, best * change):
                return trial, gradient + product
        return straight, gradient + best * change
