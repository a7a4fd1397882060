"""A quadratic that is known only by its Hessian's products, minimised by conjugate gradients.

Under L1 they run on one face at a time, and a projected search leads to the next face, as in the
method of Moré and Toraldo (1991).
"""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from parerm._penalty import Penalty
from parerm._solvers.metrics import Metric
from parerm._typing import Array

P = dict(grow=0.3, most=200, gain=0.1, slow=0.25, damp=0, base=4.0) | eval(
    "dict(" + os.environ.get("P", "") + ")"
)
_MOST_PRODUCTS = P["most"]
# The model is only a model, so cutting its gradient by this much is usually enough.
_GAIN = P["gain"]
_MOST_HALVINGS = 8


@dataclass
class Quadratic:
    """``metric`` gives the preconditioner for a mask of the coefficients that may move."""

    product: Callable[[Array], Array]
    metric: Callable[[Array], Metric]
    penalty: Penalty
    free: Array
    diagonal: Array
    n_products: int = 0

    def minimiser(self, theta: Array, gradient: Array, enough: float) -> Array:
        """From a point and the smooth gradient there. ``enough`` is the most gain that matters."""
        has_kink = (
            np.zeros_like(self.free) if self.penalty.lasso is None else self.penalty.lasso > 0
        )
        target = None
        while self.n_products < _MOST_PRODUCTS:
            subgradient = np.where(self.free, self.penalty.subgradient(theta, gradient), 0.0)
            orthant = has_kink * np.where(theta == 0, -np.sign(subgradient), np.sign(theta))
            entering = np.flatnonzero((theta == 0) & (orthant != 0))
            most = max(int(P["grow"] * np.count_nonzero(theta)), 100)
            urgency = np.abs(subgradient[entering]) / np.sqrt(self.diagonal[entering])
            orthant[entering[np.argsort(-urgency)[most:]]] = 0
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
            if gain <= P["slow"] * best_gain and ((theta + step) * orthant < 0).any():
                break
        return step, change

    def _projected(
        self, theta: Array, gradient: Array, orthant: Array, step: Array, change: Array
    ) -> tuple[Array, Array] | None:
        """A lower point along the step, with coefficients stopped at 0, and its gradient."""
        lasso = 0.0 if self.penalty.lasso is None else self.penalty.lasso
        for length in P["base"] ** -np.arange(_MOST_HALVINGS):
            trial, product = theta + length * step, length * change
            if (crossed := trial * orthant < 0).any():
                trial[crossed] = 0.0
                product = self._times(trial - theta)
            if np.dot(trial - theta, gradient + lasso * orthant + 0.5 * product) < 0:
                return trial, gradient + product
        return None
