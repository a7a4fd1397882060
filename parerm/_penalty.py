"""The penalty on the coefficients."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from parerm._typing import Array


@dataclass(frozen=True)
class Penalty:
    """``sum(ridge * theta**2 / 2 + lasso * |theta|)``, with strengths for each coefficient."""

    ridge: Array
    lasso: Array | None = None

    @classmethod
    def of(cls, alpha: float, l1_ratio: float, factors: Array, n_outputs: int) -> Penalty:
        """``factors`` multiply each term's strength. The intercept's is 0."""
        strength = np.repeat(alpha * factors, n_outputs)
        return cls((1.0 - l1_ratio) * strength, l1_ratio * strength if alpha * l1_ratio else None)

    @property
    def spared(self) -> Array:
        """The coefficients that only the data can pin down."""
        return np.asarray((self.ridge if self.lasso is None else self.ridge + self.lasso) == 0)

    @property
    def smooth(self) -> Penalty:
        return Penalty(self.ridge)

    def value(self, theta: Array) -> float:
        value = 0.5 * float(np.dot(self.ridge * theta, theta))
        return value if self.lasso is None else value + float(np.dot(self.lasso, np.abs(theta)))

    def gradient(self, theta: Array) -> Array:
        """The gradient of the smooth part."""
        return np.multiply(self.ridge, theta)

    def slope(self, theta: Array, step: Array) -> float:
        kinks = 0.0 if self.lasso is None else self.lasso * np.sign(theta)
        return float(np.dot(self.gradient(theta) + kinks, step))

    def subgradient(self, theta: Array, smooth_gradient: Array) -> Array:
        """The smallest subgradient of F, from the gradient of all its smooth parts."""
        if self.lasso is None:
            return smooth_gradient
        at_zero = soft_threshold(smooth_gradient, self.lasso)
        return np.where(theta == 0, at_zero, smooth_gradient + self.lasso * np.sign(theta))


def soft_threshold(values: Array, amounts: Array) -> Array:
    """The prox of the L1 norm."""
    return np.asarray(np.subtract(values, np.clip(values, -amounts, amounts)))
