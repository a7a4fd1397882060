"""Losses for two classes, or for the share of successes in some trials."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from scipy import special

from parerm._typing import Array
from parerm.losses._base import FusedLoss


class _Proportion(FusedLoss):
    _takes_labels = _is_likelihood = _is_affine_in_target = True
    _valid_targets = "from 0 to 1"

    def is_valid(self, y: Array) -> Array:
        return (y >= 0) & (y <= 1)

    def _lowest_value(self, y: Array) -> Array:
        return np.asarray(special.entr(y) + special.entr(1.0 - y))

    def _can_flatten(self, y: Array) -> Array:
        return np.asarray((y == 0) | (y == 1))

    def _constants(self, y: Array, prior: Array | float) -> Array | float:
        successes = prior * y
        ways = special.gammaln(prior + 1.0) - special.gammaln(successes + 1.0)
        return np.asarray(ways - special.gammaln(prior - successes + 1.0))


@dataclass(frozen=True)
class Binomial(_Proportion):
    """The logistic loss, ``log(1 + exp(eta)) - y * eta``, for ``y`` in [0, 1]."""

    _compiled_as = "binomial"

    def _both(self, y: Array, eta: Array) -> tuple[Array, Array]:
        # Working from the less likely class avoids overflow, and keeps the relative accuracy
        # of tiny residuals, on which the diagnosis of separation depends.
        odds = np.exp(-np.abs(eta))
        miss = ~np.signbit(eta) - y
        value = np.log1p(odds)
        value += miss * eta
        odds /= 1.0 + odds
        miss -= np.copysign(odds, eta, out=odds)
        return value, miss

    def hessian(self, y: Array, eta: Array) -> Array:
        odds = np.exp(-np.abs(eta))
        return np.divide(odds, np.square(1.0 + odds))

    def mean(self, eta: Array) -> Array:
        return np.asarray(special.expit(eta))

    def _link(self, mean: Array) -> Array:
        return np.asarray(special.logit(mean))


@dataclass(frozen=True)
class Probit(_Proportion):
    """The binomial loss whose mean is the normal distribution function of ``eta``."""

    def _both(self, y: Array, eta: Array) -> tuple[Array, Array]:
        value = -y * special.log_ndtr(eta) - (1.0 - y) * special.log_ndtr(-eta)
        return value, (1.0 - y) * _mills(-eta) - y * _mills(eta)

    def hessian(self, y: Array, eta: Array) -> Array:
        up, down = _mills(eta), _mills(-eta)
        # Each product lies in [0, 1], but loses its digits far out in the wrong tail.
        success, failure = np.clip(up * (up + eta), 0, 1), np.clip(down * (down - eta), 0, 1)
        return np.asarray(y * success + (1.0 - y) * failure)

    def mean(self, eta: Array) -> Array:
        return np.asarray(special.ndtr(eta))

    def _link(self, mean: Array) -> Array:
        return np.asarray(special.ndtri(mean))


def _mills(eta: Array) -> Array:
    """The normal density over the distribution function."""
    return np.asarray(math.sqrt(2.0 / math.pi) / special.erfcx(-eta / math.sqrt(2.0)))
