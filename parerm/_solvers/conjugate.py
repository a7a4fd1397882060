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
_MOST_BACKTRACKS = 5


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
            moved = self._projected(theta, gradient, orthant, step, change)
            if moved is None:
                break
            theta, gradient = moved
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

    def _projected(
        self, theta: Array, gradient: Array, orthant: Array, step: Array, change: Array
    ) -> tuple[Array, Array] | None:
        """A lower point along the step, with coefficients stopped at 0, and its gradient."""
        lasso = 0.0 if self.penalty.lasso is None else self.penalty.lasso
        with np.errstate(divide="ignore", invalid="ignore"):
            kinks = np.where(step * orthant < 0, -theta / step, np.inf)
        # A step that ends on its first kink always gains, and drops a term. Longer ones drop more.
        first = kinks[kinks > 0].min(initial=1.0)
        lengths = 4.0 ** -np.arange(_MOST_BACKTRACKS)
        for length in [*lengths[lengths > first], *(first * lengths)]:
            trial = np.where(kinks <= length, 0.0, theta + length * step)
            product = self._times(trial - theta) if (kinks < length).any() else length * change
            if np.dot(trial - theta, gradient + lasso * orthant + 0.5 * product) < 0:
                return trial, gradient + product
        return None
