"""Losses for amounts, with a dispersion to estimate."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from scipy import special

from parerm._typing import Array
from parerm.losses._base import FitTotals, LogLinkLoss, check_parameter


@dataclass(frozen=True)
class Gamma(LogLinkLoss):
    """``y * exp(-eta) + eta``, for targets above 0."""

    _has_dispersion = True
    _can_separate = False
    _valid_targets = "above 0"

    def _both(self, y: Array, eta: Array) -> tuple[Array, Array]:
        ratio = self.hessian(y, eta)
        return ratio + eta, 1.0 - ratio

    def hessian(self, y: Array, eta: Array) -> Array:
        return np.asarray(y * np.exp(-eta))

    def is_valid(self, y: Array) -> Array:
        return y > 0

    def _lowest_value(self, y: Array) -> Array:
        return np.asarray(1.0 + np.log(y))

    def _pearson(self, y: Array, eta: Array) -> Array | None:
        return np.asarray(np.square(self.gradient(y, eta)))

    def _log_likelihood(self, totals: FitTotals) -> float:
        if not totals.deviance:
            return math.inf
        # As in R, the shape comes from the deviance here, and not from Pearson's statistic.
        shape = totals.weight / totals.deviance
        normaliser = shape * math.log(shape) - math.lgamma(shape) - shape
        return totals.weight * (normaliser + 0.5) - totals.lowest


@dataclass(frozen=True)
class Tweedie(LogLinkLoss):
    """Amounts whose variance is proportional to ``mean**power``, with the log link.

    Parameters
    ----------
    power : float, default=1.5
        From 1 (Poisson with an estimated dispersion) to 2 (gamma). Below 2, targets may be 0.
    """

    power: float = 1.5

    _has_dispersion = True
    _valid_targets = "0 or more (above 0 at power 2)"

    def __post_init__(self) -> None:
        check_parameter(self, "power", 1.0, 2.0)

    def _both(self, y: Array, eta: Array) -> tuple[Array, Array]:
        (rising, falling), (up, down) = self._rates, self._powers(y, eta)
        value = _integral(rising, eta, up) - y * _integral(falling, np.where(y > 0, eta, 0), down)
        return value, up - y * down

    def hessian(self, y: Array, eta: Array) -> Array:
        (rising, falling), (up, down) = self._rates, self._powers(y, eta)
        return np.asarray(rising * up - falling * y * down)

    @property
    def _rates(self) -> tuple[float, float]:
        return 2.0 - self.power, 1.0 - self.power

    def _powers(self, y: Array, eta: Array) -> tuple[Array, Array]:
        # The second is multiplied by y, and must not overflow where that is 0.
        rising, falling = self._rates
        return np.exp(rising * eta), np.exp(falling * np.where(y > 0, eta, 0.0))

    def is_valid(self, y: Array) -> Array:
        return y > 0 if self.power == 2 else y >= 0

    def _lowest_value(self, y: Array) -> Array:
        at_zero = _integral(self._rates[0], np.array(-np.inf), np.array(0.0))
        return np.where(y > 0, self._both(y, np.log(np.where(y > 0, y, 1.0)))[0], at_zero)

    def _pearson(self, y: Array, eta: Array) -> Array | None:
        up, down = self._powers(y, eta)
        ratio = y * down / np.where(y > 0, up, 1.0)
        return np.asarray(up * np.square(1.0 - ratio))

    def _log_likelihood(self, totals: FitTotals) -> float:
        # The density has no closed form, and R gives none either.
        return math.nan


def _integral(rate: float, eta: Array, power: Array) -> Array:
    """An antiderivative of ``power = exp(rate * eta)`` with no large constant to cancel."""
    if abs(rate) > 0.02:
        return power / rate
    return np.asarray(special.expm1(rate * eta) / rate) if rate else eta
