"""Losses for counts."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from parerm._lazy import Array, np, special
from parerm.losses._base import LogLinkLoss, check_parameter
from parerm.losses._family import Extra, Family

# From this size, the next term of Stirling's series is below 1e-16.
_LARGE = 40.0


@dataclass(frozen=True)
class Poisson(LogLinkLoss):
    """``exp(eta) - y * eta``, for counts or rates of 0 or more."""

    def _declare_family(self) -> Family:
        return self._with_log_link(
            name="poisson",
            compiled_as="poisson",
            is_count=True,
            pearson=lambda y, eta: _squared_residuals(y, eta, 0.0),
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
    dispersion : float or "estimate", default=1.0
        It is statsmodels' ``alpha``, and 1 over R's ``theta``. "estimate" fits it with the
        coefficients, by maximum likelihood. The model's ``family_`` is then the loss at that
        estimate, or ``Poisson()`` if it is 0.
    """

    dispersion: float | Literal["estimate"] = 1.0

    def __post_init__(self) -> None:
        if not isinstance(self.dispersion, str):
            check_parameter(self, "dispersion", 0.0)
        elif self.dispersion != "estimate":
            raise TypeError(
                'NegativeBinomial\'s dispersion must be a number or "estimate", but it is '
                f"{self.dispersion!r}."
            )

    @property
    def _size(self) -> float:
        """R's ``theta``."""
        if isinstance(self.dispersion, str):
            raise ValueError(
                'NegativeBinomial("estimate") has no dispersion until GLM.fit estimates it. Use '
                "the fitted model's family_, or give a number."
            )
        return 1.0 / self.dispersion

    def _declare_family(self) -> Family:
        return self._with_log_link(
            name="negative_binomial",
            parameter_help={"dispersion": "above 0, or estimate"},
            to_estimate="estimate",
            extra=None if isinstance(self.dispersion, str) else self._extra(self.dispersion),
            is_count=True,
            pearson=lambda y, eta: _squared_residuals(y, eta, 1.0 / self._size),
            lowest_value=self._saturated_value,
            constants=lambda y, prior: prior * _log_coefficient(y, self._size),
        )

    def _fused(self, y: Array, eta: Array) -> tuple[Array, Array]:
        log_odds, size = eta - math.log(self._size), self._size
        value = -y * special.log_expit(log_odds) - size * special.log_expit(-log_odds)
        return value, size * special.expit(log_odds) - y * special.expit(-log_odds)

    def hessian(self, y: Array, eta: Array) -> Array:
        log_odds = eta - math.log(self._size)
        variance = special.expit(log_odds) * special.expit(-log_odds)
        return np.asarray((y + self._size) * variance)

    def _extra(self, dispersion: float) -> Extra:
        """Derivatives are in multiples of the dispersion. A step is in its logarithm."""

        def moved(step: Array) -> "NegativeBinomial":
            return NegativeBinomial(dispersion * math.exp(step[0]))

        return Extra((dispersion,), (dispersion,), moved, self._in_dispersion)

    def _in_dispersion(self, y: Array, eta: Array) -> tuple[Array, Array, Array, Array]:
        size, mean = self._size, np.exp(eta)
        excess = (y - mean) / (size + mean)
        log_ratio = np.where(
            excess > -0.5, np.log1p(excess.clip(min=-0.5)), np.log(size + y) - np.log(size + mean)
        )
        first = size * (digamma_gap(y, size) + (log_ratio - excess))
        second = -2.0 * first - size**2 * (trigamma_gap(y, size) + np.square(excess) / (y + size))
        cross = size * excess * mean / (size + mean)
        return first[:, None], cross[:, None], second[:, None, None], -size * excess

    def _saturated_value(self, y: Array) -> Array:
        odds = y / self._size
        return np.asarray((y + self._size) * np.log1p(odds) - special.xlogy(y, odds))


def is_to_estimate(loss: object) -> bool:
    return isinstance(loss, NegativeBinomial) and loss.dispersion == "estimate"


def _squared_residuals(y: Array, eta: Array, dispersion: float) -> Array:
    mean = np.exp(eta)
    # A separated row's mean may have underflowed.
    return np.asarray((y - mean) / (mean + 1e-300) * ((y - mean) / (1.0 + dispersion * mean)))


def _log_coefficient(y: Array, size: float) -> Array:
    return np.asarray(log_rising(y, size) + y * math.log(size) - _log_factorial(y))


def _log_factorial(y: Array) -> Array:
    """NaN for a fraction, which has no likelihood as a count."""
    counts = y.astype(np.int64)
    if (counts != y).any():
        return np.full(len(y), np.nan)
    if counts.max(initial=0) < len(y):
        return np.asarray(special.gammaln(np.arange(1.0, counts.max() + 2.0)).take(counts))
    return np.asarray(special.gammaln(y + 1.0))


# Near Poisson's limit the size is huge, and plain differences of the gamma function's logarithm
# would be all rounding. So these leave out their leading terms, and use Stirling's series.


def log_rising(y: Array, size: float) -> Array:
    """``log(gamma(size + y) / gamma(size) / size**y)``."""
    if size < _LARGE:
        return np.asarray(special.gammaln(y + size) - math.lgamma(size) - y * math.log(size))

    def rest(x: Array | float) -> Array:
        return np.asarray(np.polyval([-1 / 1680, 1 / 1260, -1 / 360, 1 / 12], x**-2.0) / x)

    return np.asarray((y + size - 0.5) * np.log1p(y / size) - y + (rest(y + size) - rest(size)))


def digamma_gap(y: Array, size: float) -> Array:
    """The change in ``digamma(x) - log(x)``."""
    series = [1 / 240, 0, -1 / 252, 0, 1 / 120, 0, -1 / 12, -1 / 2, 0]
    return _gap(lambda x: special.digamma(x) - np.log(x), series, y, size)


def trigamma_gap(y: Array, size: float) -> Array:
    """The change in ``trigamma(x) - 1 / x``."""
    series = [-1 / 30, 0, 1 / 42, 0, -1 / 30, 0, 1 / 6, 1 / 2, 0, 0]
    return _gap(lambda x: special.polygamma(1, x) - 1.0 / x, series, y, size)


def _gap(exact: Callable[[Array], Array], series: list[float], y: Array, size: float) -> Array:
    """The targets are whole numbers, and usually few enough to be looked up."""
    is_few = y.max(initial=0) < len(y)
    x = size + (np.arange(y.max(initial=0) + 1) if is_few else np.append(0.0, y))
    values = np.polyval(series, 1.0 / x)
    values[x < _LARGE] = exact(x[x < _LARGE])
    return np.asarray((values.take(y.astype(np.intp)) if is_few else values[1:]) - values[0])
