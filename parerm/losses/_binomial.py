"""Losses for two classes."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import special

from parerm._typing import Array
from parerm.losses._base import Loss


@dataclass(frozen=True)
class Binomial(Loss):
    """The logistic loss, ``log(1 + exp(eta)) - y * eta``, for ``y`` in [0, 1]."""

    _takes_labels = True

    def value(self, y: Array, eta: Array) -> Array:
        return self._value_and_gradient(y, eta)[0]

    def gradient(self, y: Array, eta: Array) -> Array:
        return self._value_and_gradient(y, eta)[1]

    def hessian(self, y: Array, eta: Array) -> Array:
        odds = np.exp(-np.abs(eta))
        return np.divide(odds, np.square(1.0 + odds))

    def mean(self, eta: Array) -> Array:
        return np.asarray(special.expit(eta))

    def _link(self, mean: Array) -> Array:
        return np.asarray(special.logit(mean))

    def _value_and_gradient(self, y: Array, eta: Array) -> tuple[Array, Array]:
        # Working from the less likely class avoids overflow, and keeps the relative accuracy
        # of tiny residuals, on which the diagnosis of separation depends.
        odds = np.exp(-np.abs(eta))
        miss = ~np.signbit(eta) - y
        value = np.log1p(odds)
        value += miss * eta
        odds /= 1.0 + odds
        miss -= np.copysign(odds, eta, out=odds)
        return value, miss

    def _lowest_value(self, y: Array) -> Array:
        return np.asarray(special.entr(y) + special.entr(1.0 - y))

    def _can_flatten(self, y: Array) -> Array:
        return np.asarray((y == 0) | (y == 1))
