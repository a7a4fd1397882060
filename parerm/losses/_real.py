"""Losses for targets on the whole real line."""

import math
from dataclasses import dataclass

from parerm._lazy import Array, np
from parerm.losses._base import FusedLoss, check_parameter
from parerm.losses._family import Family, FitTotals


@dataclass(frozen=True)
class Gaussian(FusedLoss):
    """Half the squared error, ``(y - eta)**2 / 2``."""

    def _declare_family(self) -> Family:
        return self._family(
            name="gaussian",
            can_separate=False,
            is_quadratic=True,
            is_likelihood=True,
            has_dispersion=True,
            compiled_as="gaussian",
            constants=lambda y, prior: np.multiply(0.5, np.log(prior)),
            log_likelihood=_normal_log_likelihood,
        )

    def _fused(self, y: Array, eta: Array) -> tuple[Array, Array]:
        error = eta - y
        return 0.5 * np.square(error), error

    def hessian(self, y: Array, eta: Array) -> Array:
        return np.ones_like(eta)


def _normal_log_likelihood(totals: FitTotals) -> float:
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

    def _declare_family(self) -> Family:
        return self._family(name="huber", parameter_help={"delta": "in the target's units"})

    def _fused(self, y: Array, eta: Array) -> tuple[Array, Array]:
        error = eta - y
        gradient = np.clip(error, -self.delta, self.delta)
        return gradient * (error - 0.5 * gradient), gradient

    def hessian(self, y: Array, eta: Array) -> Array:
        return np.asarray(np.abs(eta - y) <= self.delta, dtype=np.float64)
