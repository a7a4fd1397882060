"""Losses for counts."""

import math
from dataclasses import dataclass

from parerm._lazy import Array, np, special
from parerm.losses._base import LogLinkLoss, check_parameter
from parerm.losses._family import Family


@dataclass(frozen=True)
class Poisson(LogLinkLoss):
    """``exp(eta) - y * eta``, for counts or rates of 0 or more."""

    def _declare_family(self) -> Family:
        return self._with_log_link(
            name="poisson",
            compiled_as="poisson",
            lowest_value=lambda y: y - special.xlogy(y, y),
            constants=lambda y, prior: -prior * _log_factorial(y),
        )

    def _fused(self, y: Array, eta: Array) -> tuple[Array, Array]:
        mean = np.exp(eta)
        return mean - y * eta, mean - y

    def hessian(self, y: Array, eta: Array) -> Array:
        return self.mean(eta)


@dataclass(frozen=True)
class NegativeBinomial(LogLinkLoss):
    """Counts whose variance is ``mean + dispersion * mean**2``, with the log link.

    Parameters
    ----------
    dispersion : float, default=1.0
        Given, not estimated. It is statsmodels' ``alpha``, and 1 over R's ``theta``.
    """

    dispersion: float = 1.0

    def __post_init__(self) -> None:
        check_parameter(self, "dispersion", 0.0)

    def _declare_family(self) -> Family:
        return self._with_log_link(
            name="negative_binomial",
            parameter_help={"dispersion": "above 0"},
            lowest_value=self._saturated_value,
            constants=lambda y, prior: prior * _log_coefficient(y, 1.0 / self.dispersion),
        )

    def _fused(self, y: Array, eta: Array) -> tuple[Array, Array]:
        log_odds, size = eta + math.log(self.dispersion), 1.0 / self.dispersion
        value = -y * special.log_expit(log_odds) - size * special.log_expit(-log_odds)
        return value, size * special.expit(log_odds) - y * special.expit(-log_odds)

    def hessian(self, y: Array, eta: Array) -> Array:
        log_odds = eta + math.log(self.dispersion)
        variance = special.expit(log_odds) * special.expit(-log_odds)
        return np.asarray((y + 1.0 / self.dispersion) * variance)

    def _saturated_value(self, y: Array) -> Array:
        odds = self.dispersion * y
        return np.asarray((y + 1.0 / self.dispersion) * np.log1p(odds) - special.xlogy(y, odds))


def _log_coefficient(y: Array, size: float) -> Array:
    return np.asarray(special.gammaln(y + size) - math.lgamma(size) - _log_factorial(y))


def _log_factorial(y: Array) -> Array:
    """NaN for a fraction, which has no likelihood as a count."""
    counts = y.astype(np.int64)
    if (counts != y).any():
        return np.full(len(y), np.nan)
    if counts.max(initial=0) < len(y):
        return np.asarray(special.gammaln(np.arange(1.0, counts.max() + 2.0)).take(counts))
    return np.asarray(special.gammaln(y + 1.0))
