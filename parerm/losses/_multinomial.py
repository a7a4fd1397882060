"""The loss for any number of classes."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import special

from parerm._typing import Array
from parerm.losses._base import FusedLoss


@dataclass(frozen=True)
class Multinomial(FusedLoss):
    """The cross-entropy of a softmax.

    ``y`` holds each row's class as a position, and ``eta`` has the shape (n_rows, n_classes).
    So has the gradient, and the second derivative has (n_rows, n_classes, n_classes).
    """

    _takes_labels = _has_output_per_class = _is_likelihood = True

    def _both(self, y: Array, eta: Array) -> tuple[Array, Array]:
        # With the classes along the first axis, every reduction runs over long rows.
        gaps = np.ascontiguousarray(eta.T) - _largest(eta)
        own = y.astype(np.intp) * len(y) + np.arange(len(y))
        own_gap = gaps.ravel().take(own)
        odds = np.exp(gaps, out=gaps)
        own_odds = odds.ravel().take(own)
        # Summing the other classes keeps a tiny residual accurate, where 1 - p would not.
        odds.ravel()[own] = 0.0
        others = odds.sum(axis=0)
        odds.ravel()[own] = -others
        odds /= others + own_odds
        return np.log1p(others + (own_odds - 1.0)) - own_gap, odds.T

    def hessian(self, y: Array, eta: Array) -> Array:
        chances = np.ascontiguousarray(self.mean(eta).T)
        bends = -chances[:, None] * chances
        diagonal = np.einsum("jji->ji", bends)
        diagonal[...] = 0.0
        diagonal[...] = -bends.sum(axis=0)
        return np.asarray(bends.transpose(2, 0, 1))

    def mean(self, eta: Array) -> Array:
        return np.asarray(special.softmax(np.asfortranarray(eta), axis=1))

    def _link(self, mean: Array) -> Array:
        return np.asarray(np.log(mean / mean[0]))


def _largest(eta: Array) -> Array:
    largest = eta[:, 0].copy()
    for column in eta.T[1:]:
        np.maximum(largest, column, out=largest)
    return largest
