"""Losses for targets on the whole real line, and for amounts with a dispersion to estimate."""

import copy
import math
from dataclasses import dataclass
from typing import Literal, TypeVar

from parerm._lazy import Array, np, special
from parerm.losses._base import FusedLoss, LogLinkLoss, check_parameter
from parerm.losses._family import Family, FitTotals

L = TypeVar("L")
# In standard deviations. It keeps 95% of the efficiency of least squares on normal errors.
USUAL_DELTA = 1.345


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
    delta : float or "auto", default="auto"
        A number is in the target's units. "auto" is 1.345 times a robust scale of the residuals,
        and the model's ``family_`` is then the loss with that number.
    """

    delta: float | Literal["auto"] = "auto"

    def __post_init__(self) -> None:
        if not isinstance(self.delta, str):
            check_parameter(self, "delta", 0.0)
        elif self.delta != "auto":
            raise TypeError(f'Huber\'s delta must be a number or "auto", but it is {self.delta!r}.')

    @property
    def _delta(self) -> float:
        if isinstance(self.delta, str):
            raise ValueError(
                'Huber("auto") has no delta until GLM.fit estimates it. Use the fitted model\'s '
                "family_, or give a number."
            )
        return self.delta

    def _declare_family(self) -> Family:
        return self._family(
            name="huber",
            parameter_help={"delta": "in the target's units, or auto"},
            to_estimate="auto",
        )

    def _fused(self, y: Array, eta: Array) -> tuple[Array, Array]:
        error = eta - y
        gradient = np.clip(error, -self._delta, self._delta)
        return gradient * (error - 0.5 * gradient), gradient

    def hessian(self, y: Array, eta: Array) -> Array:
        return np.asarray(np.abs(eta - y) <= self._delta, dtype=np.float64)


def has_auto_delta(loss: object) -> bool:
    return isinstance(loss, Huber) and loss.delta == "auto"


def with_delta(loss: L, delta: float | str) -> L:
    """A copy, since a user's subclass may take other arguments."""
    loss = copy.copy(loss)
    object.__setattr__(loss, "delta", delta)
    return loss


@dataclass(frozen=True)
class Gamma(LogLinkLoss):
    """``y * exp(-eta) + eta``, for targets above 0."""

    def _declare_family(self) -> Family:
        return self._with_log_link(
            name="gamma",
            valid_targets="above 0",
            can_separate=False,
            has_dispersion=True,
            lowest_value=lambda y: 1.0 + np.log(y),
            pearson=lambda y, eta: np.square(self.gradient(y, eta)),
            log_likelihood=_gamma_log_likelihood,
        )

    def _fused(self, y: Array, eta: Array) -> tuple[Array, Array]:
        ratio = self.hessian(y, eta)
        return ratio + eta, 1.0 - ratio

    def hessian(self, y: Array, eta: Array) -> Array:
        return np.asarray(y * np.exp(-eta))

    def is_valid(self, y: Array) -> Array:
        return y > 0


def _gamma_log_likelihood(totals: FitTotals) -> float:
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

    def __post_init__(self) -> None:
        check_parameter(self, "power", 1.0, 2.0)

    def _declare_family(self) -> Family:
        return self._with_log_link(
            name="tweedie",
            parameter_help={"power": "from 1 to 2"},
            valid_targets="0 or more (above 0 at power 2)",
            has_dispersion=True,
            lowest_value=self._saturated_value,
            pearson=self._squared_residuals,
            log_likelihood=lambda totals: math.nan,  # R gives none either
        )

    def _fused(self, y: Array, eta: Array) -> tuple[Array, Array]:
        p, (first, second) = self.power, self._powers(y, eta)
        by_target = _integral(1.0 - p, np.where(y > 0, eta, 0), second)
        return _integral(2.0 - p, eta, first) - y * by_target, first - y * second

    def hessian(self, y: Array, eta: Array) -> Array:
        first, second = self._powers(y, eta)
        return np.asarray((2.0 - self.power) * first - (1.0 - self.power) * y * second)

    def is_valid(self, y: Array) -> Array:
        return y > 0 if self.power == 2 else y >= 0

    def _powers(self, y: Array, eta: Array) -> tuple[Array, Array]:
        """``mean**(2 - power)``, and ``mean**(1 - power)``, kept from overflowing where y is 0."""
        p = self.power
        return np.exp((2.0 - p) * eta), np.exp((1.0 - p) * np.where(y > 0, eta, 0.0))

    def _saturated_value(self, y: Array) -> Array:
        at_zero = _integral(2.0 - self.power, np.array(-np.inf), np.array(0.0))
        return np.where(y > 0, self._fused(y, np.log(np.where(y > 0, y, 1.0)))[0], at_zero)

    def _squared_residuals(self, y: Array, eta: Array) -> Array:
        first, second = self._powers(y, eta)
        ratio = y * second / np.where(y > 0, first, 1.0)
        return np.asarray(first * np.square(1.0 - ratio))


def _integral(rate: float, eta: Array, power: Array) -> Array:
    """An antiderivative of ``power = exp(rate * eta)`` with no large constant to cancel."""
    if abs(rate) > 0.02:
        return power / rate
    return np.asarray(special.expm1(rate * eta) / rate) if rate else eta
