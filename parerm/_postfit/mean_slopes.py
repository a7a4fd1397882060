"""The mean's derivatives in the linear predictor.

Predictors and means have the shape (n_rows, n_outputs). A Jacobian has one more axis, for the
output of the predictor.
"""

from functools import cached_property

import numpy as np

from parerm._typing import Array
from parerm.losses import Loss
from parerm.losses._family import family_of


class Means:
    """The means at some predictors, with one output."""

    def __init__(self, loss: Loss, eta: Array) -> None:
        self._loss, self._eta = loss, eta

    @cached_property
    def values(self) -> Array:
        return self._loss.mean(self._eta[:, 0])[:, None]

    @cached_property
    def _derivatives(self) -> tuple[Array, Array]:
        return family_of(self._loss).link.derivatives(self._eta[:, 0])

    @cached_property
    def jacobian(self) -> Array:
        return self._derivatives[0][:, None, None]

    def along(self, changes: Array) -> tuple[Array, Array]:
        """The means' rate of change when the predictors have these rates, and its Jacobian."""
        first, second = self._derivatives
        return first[:, None] * changes, (second[:, None] * changes)[:, :, None]


class ClassMeans(Means):
    """The probabilities of a softmax."""

    @cached_property
    def values(self) -> Array:
        return np.ascontiguousarray(self._loss.mean(self._eta))

    @cached_property
    def jacobian(self) -> Array:
        p = self.values
        return np.asarray(p[:, :, None] * (np.eye(p.shape[1]) - p[:, None, :]))

    def along(self, changes: Array) -> tuple[Array, Array]:
        p = self.values
        rates = p * (changes - (p * changes).sum(axis=1, keepdims=True))
        own = rates[:, :, None] * (np.eye(p.shape[1]) - p[:, None, :])
        return rates, own - p[:, :, None] * rates[:, None, :]


def means_at(loss: Loss, eta: Array) -> Means:
    return Means(loss, eta) if eta.shape[1] == 1 else ClassMeans(loss, eta)
