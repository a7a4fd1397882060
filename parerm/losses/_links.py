"""Links: each is a function, its inverse, and that inverse's first two derivatives."""

import math
from collections.abc import Callable
from typing import NamedTuple

from parerm._lazy import Array, np, special


class Link(NamedTuple):
    name: str  # as link= and --link take it
    function: Callable[[Array], Array]  # from the mean to eta
    inverse: Callable[[Array], Array]
    # The inverse's first and second derivatives, or None to take them by differences.
    closed_form: Callable[[Array], tuple[Array, Array]] | None = None

    def derivatives(self, eta: Array) -> tuple[Array, Array]:
        if self.closed_form is not None:
            return self.closed_form(eta)
        # Five-point rules, good to about 1e-9 for a smooth mean.
        step = np.maximum(np.abs(eta), 16.0) / 4096.0
        a, b, c, d, e = (self.inverse(eta + k * step) for k in range(-2, 3))
        first = (8.0 * (d - b) - (e - a)) / (12.0 * step)
        return first, (16.0 * (b + d - 2.0 * c) - (a + e - 2.0 * c)) / (12.0 * step**2)


def _logit_derivatives(eta: Array) -> tuple[Array, Array]:
    odds = np.exp(-np.abs(eta))
    first = odds / np.square(1.0 + odds)
    return first, np.copysign(first * (1.0 - odds) / (1.0 + odds), -eta)


def _probit_derivatives(eta: Array) -> tuple[Array, Array]:
    density = np.exp(-0.5 * np.square(eta)) / math.sqrt(2.0 * math.pi)
    return density, -eta * density


def _cloglog_derivatives(eta: Array) -> tuple[Array, Array]:
    eta = np.minimum(eta, 50.0)  # the density is 0 long before, and exp would overflow
    density = np.exp(eta - np.exp(eta))
    return density, -special.expm1(eta) * density


# In lambdas, so that NumPy and SciPy are not imported until a link is used.
IDENTITY = Link(
    "identity",
    lambda mean: mean,
    lambda eta: eta,
    lambda eta: (np.ones_like(eta), np.zeros_like(eta)),
)
LOG = Link(
    "log", lambda mean: np.log(mean), lambda eta: np.exp(eta), lambda eta: (np.exp(eta),) * 2
)
LOGIT = Link(
    "logit", lambda mean: special.logit(mean), lambda eta: special.expit(eta), _logit_derivatives
)
PROBIT = Link(
    "probit", lambda mean: special.ndtri(mean), lambda eta: special.ndtr(eta), _probit_derivatives
)
CLOGLOG = Link(
    "cloglog",
    lambda mean: np.log(-np.log1p(-mean)),
    lambda eta: -np.expm1(-np.exp(np.minimum(eta, 700.0))),
    _cloglog_derivatives,
)
# Of a mean and an eta with a column for each class. Its derivatives are matrices, and not here.
SOFTMAX = Link(
    "logit",
    lambda mean: np.log(mean / mean[0]),
    lambda eta: special.softmax(np.asfortranarray(eta), axis=1),
)
