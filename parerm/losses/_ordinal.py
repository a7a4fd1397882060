"""Losses for ordered classes, where P(y <= k) = F(threshold k - eta).

A row's loss depends on two predictors: eta less the threshold below its class, and eta less the one
above. It is convex in the two together, and so in the slopes and the thresholds.
"""

import copy
import math
from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Self

from parerm._lazy import Array, np, special
from parerm.losses._base import FusedLoss, Loss
from parerm.losses._family import Family
from parerm.losses._links import LOGIT, PROBIT

# Stands for the infinite thresholds outside the end classes. It can be squared and subtracted.
FAR = 1e100
# Beyond this, exp is too small to matter, and its products would underflow, which is slow.
_MOST_EXPONENT = 200.0


@dataclass(frozen=True)
class Cumulative(FusedLoss):
    """``y`` holds each row's class as a position.

    ``eta`` is a vector if the loss has its thresholds. In a fit, where they vary, it has both
    predictors as columns, and the derivatives are in both.
    """

    _thresholds: tuple[float, ...] = field(default=(), init=False, repr=False, compare=False)

    def _declare_family(self) -> Family:
        return self._family(name="ordinal", takes_labels=True, is_likelihood=True)

    def _with_thresholds(self, thresholds: Array) -> Self:
        loss = copy.copy(self)
        object.__setattr__(loss, "_thresholds", tuple(map(float, thresholds)))
        return loss

    def mean(self, eta: Array) -> Array:
        """The probability of each class, of shape (n_rows, n_classes)."""
        predictors = np.subtract.outer(eta, self._ends)
        first, second, cdf = predictors[:, :-1], predictors[:, 1:], self._link.inverse
        # Taken in the nearer tail, a small probability keeps its digits.
        sign = np.where(first + second > 0, -1.0, 1.0)
        return np.asarray(np.abs(cdf(sign * first) - cdf(sign * second)))

    def _mean_derivatives(self, eta: Array) -> list[Array]:
        """The first two of each class's probability."""
        both = self._link.derivatives(np.subtract.outer(eta, self._ends))
        return [-np.diff(own, axis=1) for own in both]

    def _fused(self, y: Array, eta: Array) -> tuple[Array, Array]:
        first, second = self._predictors(y, eta)
        with np.errstate(all="ignore"):
            value, *gradient = self._value_and_gradient(first, second)
        # A trial step may put thresholds out of order; the line search then rejects it.
        value[first < second] = np.inf
        return value, np.array(gradient).T if eta.ndim == 2 else np.add(*gradient)

    def hessian(self, y: Array, eta: Array) -> Array:
        with np.errstate(all="ignore"):
            first, second, coupling = self._curvatures(*self._predictors(y, eta))
            if eta.ndim == 1:
                return np.asarray(np.maximum(first + second, 0.0))
            hessian = np.empty((2, 2, len(y)))
            np.add(first, coupling, out=hessian[0, 0])
            np.add(second, coupling, out=hessian[1, 1])
        hessian[1, 0] = np.negative(coupling, out=hessian[0, 1])
        return hessian.transpose(2, 0, 1)

    @property
    def _ends(self) -> Array:
        if not self._thresholds:
            raise ValueError("This loss has no thresholds yet. Use a fitted model's family_.")
        return np.array([-FAR, *self._thresholds, FAR])

    def _predictors(self, y: Array, eta: Array) -> tuple[Array, Array]:
        if eta.ndim == 2:
            return eta[:, 0], eta[:, 1]
        classes = y.astype(np.intp)
        return eta - self._ends[classes], eta - self._ends[classes + 1]

    @abstractmethod
    def _value_and_gradient(self, a: Array, b: Array) -> tuple[Array, Array, Array]:
        """``-log(F(a) - F(b))``, and its derivatives in a and in b."""

    @abstractmethod
    def _curvatures(self, a: Array, b: Array) -> tuple[Array, Array, Array]:
        """u, v and w, where its Hessian is ``[[u + w, -w], [-w, v + w]]``."""


@dataclass(frozen=True)
class OrderedLogit(Cumulative):
    """Proportional odds: ordered classes whose cumulative probabilities are logistic."""

    _link = LOGIT

    # F(a) - F(b) is the product of F(a), 1 - F(b) and 1 - exp(b - a).
    def _value_and_gradient(self, a: Array, b: Array) -> tuple[Array, Array, Array]:
        of_a, of_b, of_gap = _decay(a), _decay(b), _decay(a - b)
        rest = 1.0 - of_gap
        value = np.log1p((of_a + of_b + of_a * of_b + of_gap) / rest)
        value += np.maximum(b, 0.0) - np.minimum(a, 0.0)
        of_gap /= rest
        in_a = np.maximum(of_a, a < 0) / (-1.0 - of_a) - of_gap
        return value, in_a, np.maximum(of_b, b > 0) / (1.0 + of_b) + of_gap

    def _curvatures(self, a: Array, b: Array) -> tuple[Array, Array, Array]:
        of_a, of_b, of_gap = _decay(a), _decay(b), _decay(a - b)
        of_a /= np.square(1.0 + of_a)
        of_b /= np.square(1.0 + of_b)
        return of_a, of_b, of_gap / np.square(1.0 - of_gap)


@dataclass(frozen=True)
class OrderedProbit(Cumulative):
    """Ordered classes whose cumulative probabilities are normal."""

    _link = PROBIT

    def _value_and_gradient(self, a: Array, b: Array) -> tuple[Array, Array, Array]:
        # By symmetry, the difference can be taken in the lower tail, where it keeps its digits.
        high, low = special.log_ndtr(np.minimum(a, -b)), special.log_ndtr(np.minimum(b, -a))
        value = -high - np.log1p(-np.exp(low - high))
        scaled = value - 0.5 * math.log(2.0 * math.pi)
        return value, -np.exp(scaled - 0.5 * a * a), np.exp(scaled - 0.5 * b * b)

    def _curvatures(self, a: Array, b: Array) -> tuple[Array, Array, Array]:
        _, in_a, in_b = self._value_and_gradient(a, b)
        return in_a * (in_a + in_b - a), in_b * (in_a + in_b - b), -in_a * in_b


def _decay(values: Array) -> Array:
    """``exp(-|values|)``."""
    exponents = np.copysign(values, -1.0)
    return np.asarray(np.exp(np.maximum(exponents, -_MOST_EXPONENT, out=exponents), out=exponents))


def is_ordinal(loss: object) -> bool:
    return isinstance(loss, Cumulative)


def count_thresholds(loss: object) -> int:
    """In a fit, they are the terms that follow the intercept, which is held at 0."""
    return len(loss._thresholds) if isinstance(loss, Cumulative) else 0


def with_thresholds(loss: Loss, thresholds: Array) -> Loss:
    """Any other loss stays as it is."""
    return loss._with_thresholds(thresholds) if isinstance(loss, Cumulative) else loss
