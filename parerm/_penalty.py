"""The penalty on the coefficients: a ridge, and any part that is linear between kinks.

The solvers see the kinks only through the methods of ``Penalty``. Between two kinks, a coefficient
is on one *face* of the penalty, where F is smooth.
"""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import ClassVar

import numpy as np

from parerm._typing import Array


@dataclass(frozen=True)
class Penalty:
    """``sum(ridge * theta**2 / 2)``, with a strength for each coefficient. Subclasses add kinks."""

    is_smooth: ClassVar[bool] = True

    ridge: Array

    @staticmethod
    def of(alpha: float, l1_ratio: float, factors: Array, n_outputs: int) -> Penalty:
        """``factors`` multiply each term's strength. The intercept's is 0."""
        strength = np.repeat(alpha * factors, n_outputs)
        ridge = (1.0 - l1_ratio) * strength
        return ElasticNet(ridge, l1_ratio * strength) if alpha * l1_ratio else Penalty(ridge)

    def within(self, lower: Array, upper: Array) -> Penalty:
        if not (np.isfinite(lower).any() or np.isfinite(upper).any()):
            return self
        return Bounded(self.ridge, self.jumps / 2.0, lower, upper)

    def of_some(self, coefficients: Array) -> Penalty:
        return type(self)(*(getattr(self, own.name)[coefficients] for own in fields(self)))

    def bounding(self, other: Penalty) -> Penalty:
        """Another penalty, within this one's bounds."""
        return other

    def feasible(self, theta: Array) -> Array:
        """The nearest point within the bounds."""
        return theta

    @property
    def smooth(self) -> Penalty:
        return Penalty(self.ridge)

    @property
    def unpenalised(self) -> Array:
        """A mask of the coefficients that only the data determine."""
        return np.asarray(self.ridge == 0)

    def value(self, theta: Array) -> float:
        return 0.5 * float(np.dot(self.ridge * theta, theta)) + float(self.nonsmooth(theta).sum())

    def gradient(self, theta: Array) -> Array:
        """The gradient of the smooth part."""
        return np.multiply(self.ridge, theta)

    def nonsmooth(self, theta: Array) -> Array:
        """The rest of the value, by coefficient."""
        return np.zeros(1)

    def prox(self, theta: Array, step_sizes: Array) -> Array:
        """The proximal step of the nonsmooth part."""
        return theta

    def subgradient(self, theta: Array, smooth_gradient: Array) -> Array:
        """The smallest subgradient of F, from the gradient of all its smooth parts."""
        return smooth_gradient

    def at_kink(self, theta: Array) -> Array:
        return np.zeros(len(theta), dtype=bool)

    def face(self, theta: Array, subgradient: Array) -> tuple[Array, Array]:
        """The ends of each coefficient's face. From a kink, it is the face that lies downhill."""
        return np.full(len(theta), -np.inf), np.full(len(theta), np.inf)

    @property
    def jumps(self) -> Array:
        """How much each coefficient's derivative rises across a kink."""
        return np.zeros(len(self.ridge))

    def active(self, theta: Array, subgradient: Array) -> Array:
        """The active set: all coefficients but those that a kink holds."""
        return np.asarray(~self.at_kink(theta) | (subgradient != 0))

    def nonsmooth_change(self, theta: Array, trial: Array) -> float:
        """Taken coefficient by coefficient, so that a small step keeps its digits."""
        return float((self.nonsmooth(trial) - self.nonsmooth(theta)).sum())

    def derivative_along(self, theta: Array, step: Array) -> float:
        return float(np.dot(self.subgradient(theta, self.gradient(theta)), step))


@dataclass(frozen=True)
class ElasticNet(Penalty):
    """The ridge plus ``sum(lasso * |theta|)``."""

    is_smooth = False

    lasso: Array

    @property
    def unpenalised(self) -> Array:
        return np.asarray(self.ridge + self.lasso == 0)

    def nonsmooth(self, theta: Array) -> Array:
        return np.multiply(self.lasso, np.abs(theta))

    def prox(self, theta: Array, step_sizes: Array) -> Array:
        return _soft_threshold(theta, step_sizes * self.lasso)

    def subgradient(self, theta: Array, smooth_gradient: Array) -> Array:
        at_zero = _soft_threshold(smooth_gradient, self.lasso)
        return np.where(theta == 0, at_zero, smooth_gradient + self.lasso * np.sign(theta))

    def at_kink(self, theta: Array) -> Array:
        return np.asarray((theta == 0) & (self.lasso > 0))

    def face(self, theta: Array, subgradient: Array) -> tuple[Array, Array]:
        sign = np.where(theta == 0, -subgradient, theta) * (self.lasso > 0)
        return np.where(sign > 0, 0.0, -np.inf), np.where(sign < 0, 0.0, np.inf)

    @property
    def jumps(self) -> Array:
        return 2.0 * self.lasso


@dataclass(frozen=True)
class Bounded(ElasticNet):
    """The elastic net between two bounds, and infinite beyond them. No solver goes there."""

    lower: Array
    upper: Array

    def bounding(self, other: Penalty) -> Penalty:
        return other.within(self.lower, self.upper)

    def feasible(self, theta: Array) -> Array:
        return np.asarray(np.clip(theta, self.lower, self.upper))

    def at_bound(self, theta: Array) -> Array:
        return np.asarray((theta <= self.lower) | (theta >= self.upper))

    def prox(self, theta: Array, step_sizes: Array) -> Array:
        return self.feasible(super().prox(theta, step_sizes))

    def subgradient(self, theta: Array, smooth_gradient: Array) -> Array:
        left = smooth_gradient + np.where(theta > 0, self.lasso, -self.lasso)
        right = smooth_gradient + np.where(theta < 0, -self.lasso, self.lasso)
        left[theta <= self.lower], right[theta >= self.upper] = -np.inf, np.inf
        return np.asarray(np.clip(0.0, left, right))

    def at_kink(self, theta: Array) -> Array:
        return np.asarray(super().at_kink(theta) | self.at_bound(theta))

    def face(self, theta: Array, subgradient: Array) -> tuple[Array, Array]:
        low, high = super().face(theta, subgradient)
        return np.maximum(low, self.lower), np.minimum(high, self.upper)

    @property
    def jumps(self) -> Array:
        """A search stops at a bounded coefficient's first kink, since the next may be its bound."""
        return np.where(np.isfinite(self.lower) | np.isfinite(self.upper), np.inf, super().jumps)


def _soft_threshold(values: Array, amounts: Array) -> Array:
    return np.asarray(np.subtract(values, np.clip(values, -amounts, amounts)))
