"""Losses for classes, or for the share of successes in some trials."""

import math
from dataclasses import dataclass

from parerm._lazy import Array, np, special
from parerm.losses._base import FusedLoss, MarginLoss
from parerm.losses._family import Family
from parerm.losses._links import CLOGLOG, IDENTITY, LOGIT, PROBIT, SOFTMAX

# A chance is kept this far from 0 and 1, so that its logarithms are finite.
_TINY = 1e-15


class _Proportion(FusedLoss):
    """The binomial loss under any link. A subclass's own forms keep more digits in the tails."""

    def _declare_family(self) -> Family:
        return self._family(
            name="binomial",
            compiled_as="binomial" if self._link is LOGIT else "",
            valid_targets="from 0 to 1",
            takes_labels=True,
            is_likelihood=True,
            is_affine_in_target=True,
            lowest_value=lambda y: special.entr(y) + special.entr(1.0 - y),
            can_flatten=lambda y: (y == 0) | (y == 1),
            constants=lambda y, trials: _log_choose(trials, trials * y),
        )

    def is_valid(self, y: Array) -> Array:
        return (y >= 0) & (y <= 1)

    def _fused(self, y: Array, eta: Array) -> tuple[Array, Array]:
        mean, (first, _) = self.mean(eta).clip(_TINY, 1.0 - _TINY), self._link.derivatives(eta)
        value = -y * np.log(mean) - (1.0 - y) * np.log1p(-mean)
        return value, first * (mean - y) / (mean * (1.0 - mean))

    def hessian(self, y: Array, eta: Array) -> Array:
        mean, (first, second) = self.mean(eta).clip(_TINY, 1.0 - _TINY), self._link.derivatives(eta)
        in_mean = y / np.square(mean) + (1.0 - y) / np.square(1.0 - mean)
        return np.asarray(np.square(first) * in_mean + second * (mean - y) / (mean * (1.0 - mean)))


@dataclass(frozen=True)
class Binomial(_Proportion):
    """The logistic loss, ``log(1 + exp(eta)) - y * eta``, for ``y`` in [0, 1]."""

    _link = LOGIT

    def _fused(self, y: Array, eta: Array) -> tuple[Array, Array]:
        # Working from the less likely class avoids overflow, and keeps the relative accuracy
        # of tiny residuals, on which the diagnosis of separation depends.
        odds = np.exp(-np.abs(eta))
        residual = ~np.signbit(eta) - y
        value = np.log1p(odds)
        value += residual * eta
        odds /= 1.0 + odds
        residual -= np.copysign(odds, eta, out=odds)
        return value, residual

    def hessian(self, y: Array, eta: Array) -> Array:
        odds = np.exp(-np.abs(eta))
        return np.divide(odds, np.square(1.0 + odds))


@dataclass(frozen=True)
class Probit(_Proportion):
    """The binomial loss whose mean is the normal distribution function of ``eta``."""

    _link = PROBIT

    def _fused(self, y: Array, eta: Array) -> tuple[Array, Array]:
        value = -y * special.log_ndtr(eta) - (1.0 - y) * special.log_ndtr(-eta)
        return value, (1.0 - y) * _mills(-eta) - y * _mills(eta)

    def hessian(self, y: Array, eta: Array) -> Array:
        ratio, mirrored = _mills(eta), _mills(-eta)
        # Each product lies in [0, 1], but loses its digits far out in the wrong tail.
        success = np.clip(ratio * (ratio + eta), 0, 1)
        failure = np.clip(mirrored * (mirrored - eta), 0, 1)
        return np.asarray(y * success + (1.0 - y) * failure)


@dataclass(frozen=True)
class CLogLog(_Proportion):
    """The binomial loss whose mean is ``1 - exp(-exp(eta))``, so that eta is a log hazard."""

    _link = CLOGLOG

    def _fused(self, y: Array, eta: Array) -> tuple[Array, Array]:
        hazard = _hazard(eta)
        # Each form keeps its digits in its own tail.
        log_mean = np.where(
            eta < 0,
            eta + np.log(special.exprel(-hazard)),
            np.log1p(-np.exp(-np.maximum(hazard, 1.0))),
        )
        of_failures = (1.0 - y) * hazard
        return of_failures - y * log_mean, of_failures - y / special.exprel(hazard)

    def hessian(self, y: Array, eta: Array) -> Array:
        hazard = _hazard(eta)
        ratio, small = 1.0 / special.exprel(hazard), np.minimum(hazard, 1e-3)
        excess = np.where(hazard < 1e-3, small * (0.5 + small / 12.0), hazard + ratio - 1.0)
        return np.asarray((1.0 - y) * hazard + y * ratio * excess)


def _hazard(eta: Array) -> Array:
    """Held finite, so that a success far out has a loss of 0 and not 0 times infinity."""
    return np.asarray(np.exp(np.minimum(eta, 700.0)))


def _mills(eta: Array) -> Array:
    """The inverse Mills ratio: the normal density over the distribution function."""
    return np.asarray(math.sqrt(2.0 / math.pi) / special.erfcx(-eta / math.sqrt(2.0)))


def _log_choose(n: Array | float, k: Array) -> Array:
    gammaln = special.gammaln
    return np.asarray(gammaln(n + 1.0) - gammaln(k + 1.0) - gammaln(n - k + 1.0))


@dataclass(frozen=True)
class SquaredHinge(MarginLoss):
    """``max(0, 1 - s * eta) ** 2``, where s is 1 for the positive class and -1 for the other."""

    _link = IDENTITY._replace(function=lambda share: 2.0 * share - 1.0)

    def _declare_family(self) -> Family:
        return self._with_margin(name="squared_hinge", is_affine_in_target=True)

    def _fused(self, y: Array, eta: Array) -> tuple[Array, Array]:
        of_positive, of_negative = np.minimum(eta - 1.0, 0.0), np.maximum(eta + 1.0, 0.0)
        positive, negative = y * of_positive, (1.0 - y) * of_negative
        return positive * of_positive + negative * of_negative, 2.0 * (positive + negative)

    def hessian(self, y: Array, eta: Array) -> Array:
        return np.asarray(2.0 * (y * (eta < 1.0) + (1.0 - y) * (eta > -1.0)))


@dataclass(frozen=True)
class Multinomial(FusedLoss):
    """The cross-entropy of a softmax.

    ``y`` holds each row's class as a position, and ``eta`` has the shape (n_rows, n_classes).
    So has the gradient, and the second derivative has (n_rows, n_classes, n_classes).
    """

    _link = SOFTMAX

    def _declare_family(self) -> Family:
        return self._family(
            name="multinomial", takes_labels=True, has_output_per_class=True, is_likelihood=True
        )

    def _fused(self, y: Array, eta: Array) -> tuple[Array, Array]:
        # With the classes along the first axis, every reduction runs over long rows.
        shifted = np.ascontiguousarray(eta.T) - _largest(eta)
        own = y.astype(np.intp) * len(y) + np.arange(len(y))
        own_shifted = shifted.ravel().take(own)
        odds = np.exp(shifted, out=shifted)
        own_odds = odds.ravel().take(own)
        # Summing the other classes keeps a tiny residual accurate, where 1 - p would not.
        odds.ravel()[own] = 0.0
        others = odds.sum(axis=0)
        odds.ravel()[own] = -others
        odds /= others + own_odds
        return np.log1p(others + (own_odds - 1.0)) - own_shifted, odds.T

    def hessian(self, y: Array, eta: Array) -> Array:
        probabilities = np.ascontiguousarray(self.mean(eta).T)
        hessian = -probabilities[:, None] * probabilities
        diagonal = np.einsum("jji->ji", hessian)
        diagonal[...] = 0.0
        diagonal[...] = -hessian.sum(axis=0)
        return np.asarray(hessian.transpose(2, 0, 1))


def _largest(eta: Array) -> Array:
    largest = eta[:, 0].copy()
    for column in eta.T[1:]:
        np.maximum(largest, column, out=largest)
    return largest
