"""Losses for targets on the whole real line."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from parerm._typing import Array
from parerm.losses._base import FitTotals, FusedLoss, check_parameter


@dataclass(frozen=True)
class Gaussian(FusedLoss):
    """Half the squared error, ``(y - eta)**2 / 2``."""

    _is_quadratic = _is_likelihood = _has_dispersion = True
    _can_separate = False
    _compiled_as = "gaussian"

    def _both(self, y: Array, eta: Array) -> tuple[Array, Array]:
        error = eta - y
        return 0.5 * np.square(error), error

    def hessian(self, y: Array, eta: Array) -> Array:
        return np.ones_like(eta)

    def _link(self, mean: Array) -> Array:
        return mean

    def _constants(self, y: Array, prior: Array | float) -> Array | float:
        return np.multiply(0.5, np.log(prior))

    def _log_likelihood(self, totals: FitTotals) -> float:
        if not totals.deviance:
            return math.inf
        n = totals.n_observations
        return totals.constant - 0.5 * n * (math.log(2.0 * math.pi * totals.deviance / n) + 1.0)


@dataclass(frozen=True)
class Huber(FusedLoss):
    """Half the squared error up to ``delta``, and linear beyond.

    Parameters
    ----------
    delta : float, default=1.345
        In the target's units: no scale is estimated. 1.345 standard deviations of the noise
        keep 95% of the efficiency of least squares on normal errors.
    """

    delta: float = 1.345

    def __post_init__(self) -> None:
        check_parameter(self, "delta", 0.0)

    def _both(self, y: Array, eta: Array) -> tuple[Array, Array]:
        error = eta - y
        slope = np.clip(error, -self.delta, self.delta)
        return slope * (error - 0.5 * slope), slope

    def hessian(self, y: Array, eta: Array) -> Array:
        return np.asarray(np.abs(eta - y) <= self.delta, dtype=np.float64)

    def _link(self, mean: Array) -> Array:
        return mean
