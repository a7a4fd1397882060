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
        rising, falling = 2.0 - self.power, 1.0 - self.power
        value = _integral_of_exp(rising, eta) - y * _integral_of_exp(falling, eta)
        return value, np.exp(rising * eta) - y * np.exp(falling * eta)

    def hessian(self, y: Array, eta: Array) -> Array:
        rising, falling = 2.0 - self.power, 1.0 - self.power
        return np.asarray(rising * np.exp(rising * eta) - falling * y * np.exp(falling * eta))

    def is_valid(self, y: Array) -> Array:
        return y > 0 if self.power == 2 else y >= 0

    def _lowest_value(self, y: Array) -> Array:
        at_zero = -1.0 / (2.0 - self.power) if self.power < 2 else np.nan
        return np.where(y > 0, self._both(y, np.log(np.where(y > 0, y, 1.0)))[0], at_zero)

    def _pearson(self, y: Array, eta: Array) -> Array | None:
        scaled = np.exp((1.0 - self.power / 2) * eta) - y * np.exp(-self.power / 2 * eta)
        return np.asarray(np.square(scaled))

    def _log_likelihood(self, totals: FitTotals) -> float:
        # The density has no closed form, and R gives none either.
        return math.nan


def _integral_of_exp(rate: float, eta: Array) -> Array:
    """The integral of ``exp(rate * t)`` from 0 to ``eta``, which is smooth through a rate of 0."""
    return np.asarray(special.expm1(rate * eta) / rate) if rate else eta
