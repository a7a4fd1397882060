"""The mean's derivatives in the linear predictor.

Predictors and means have the shape (n_rows, n_outputs). A Jacobian has one more axis, for the
output of the predictor.
"""

from collections.abc import Callable
from functools import cached_property

import numpy as np
from scipy import special

from parerm._typing import Array
from parerm.losses import Loss
from parerm.losses._family import family_of


def _logit(eta: Array) -> tuple[Array, Array]:
    odds = np.exp(-np.abs(eta))
    first = odds / np.square(1.0 + odds)
    return first, np.copysign(first * (1.0 - odds) / (1.0 + odds), -eta)


def _probit(eta: Array) -> tuple[Array, Array]:
    density = np.exp(-0.5 * np.square(eta)) / np.sqrt(2.0 * np.pi)
    return density, -eta * density


def _cloglog(eta: Array) -> tuple[Array, Array]:
    eta = np.minimum(eta, 50.0)  # the density is 0 long before, and exp would overflow
    density = np.exp(eta - np.exp(eta))
    return density, -special.expm1(eta) * density


_BY_LINK: dict[str, Callable[[Array], tuple[Array, Array]]] = {
    "identity": lambda eta: (np.ones_like(eta), np.zeros_like(eta)),
    "log": lambda eta: (np.exp(eta),) * 2,
    "logit": _logit,
    "probit": _probit,
    "cloglog": _cloglog,
}


def _by_differences(loss: Loss, eta: Array) -> tuple[Array, Array]:
    """Five-point rules, good to about 1e-9 for a smooth mean."""
    step = np.maximum(np.abs(eta), 16.0) / 4096.0
    a, b, c, d, e = (loss.mean(eta + k * step) for k in range(-2, 3))
    first = (8.0 * (d - b) - (e - a)) / (12.0 * step)
    return first, (16.0 * (b + d - 2.0 * c) - (a + e - 2.0 * c)) / (12.0 * step**2)


class Means:
    """The means at some predictors, with one output."""

    def __init__(self, loss: Loss, eta: Array) -> None:
        self._loss, self._eta = loss, eta

    @cached_property
    def values(self) -> Array:
        return self._loss.mean(self._eta[:, 0])[:, None]

    @cached_property
    def _derivatives(self) -> tuple[Array, Array]:
        family, eta = family_of(self._loss), self._eta[:, 0]
        if type(self._loss).mean is Loss.mean:
            return _BY_LINK["identity"](eta)
        if family.is_built_in and family.link_name in _BY_LINK:
            return _BY_LINK[family.link_name](eta)
        return _by_differences(self._loss, eta)

    @cached_property
    def jacobian(self) -> Array:
        return self._derivatives[0][:, None, None]

    def along(self, slopes: Array) -> tuple[Array, Array]:
        """The means' rate of change when the predictors have these rates, and its Jacobian."""
        first, second = self._derivatives
        return first[:, None] * slopes, (second[:, None] * slopes)[:, :, None]


class ClassMeans(Means):
    """The probabilities of a softmax."""

    @cached_property
    def values(self) -> Array:
        return np.ascontiguousarray(self._loss.mean(self._eta))

    @cached_property
    def jacobian(self) -> Array:
        p = self.values
        return np.asarray(p[:, :, None] * (np.eye(p.shape[1]) - p[:, None, :]))

    def along(self, slopes: Array) -> tuple[Array, Array]:
        p = self.values
        rates = p * (slopes - (p * slopes).sum(axis=1, keepdims=True))
        own = rates[:, :, None] * (np.eye(p.shape[1]) - p[:, None, :])
        return rates, own - p[:, :, None] * rates[:, None, :]


def means_at(loss: Loss, eta: Array) -> Means:
    return Means(loss, eta) if eta.shape[1] == 1 else ClassMeans(loss, eta)
