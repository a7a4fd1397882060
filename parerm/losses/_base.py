"""What every loss provides."""

from __future__ import annotations

from abc import ABC, abstractmethod

import numpy as np

from parerm._typing import Array


class Loss(ABC):
    """A loss that is convex in the linear predictor ``eta``.

    Every method takes and returns arrays with one entry a row.
    """

    # What the solvers may assume. The defaults are safe for any convex loss.
    _is_quadratic = False
    _can_separate = True
    _takes_labels = False

    @abstractmethod
    def value(self, y: Array, eta: Array) -> Array:
        """The loss of each row."""

    @abstractmethod
    def gradient(self, y: Array, eta: Array) -> Array:
        """Its first derivative in ``eta``."""

    @abstractmethod
    def hessian(self, y: Array, eta: Array) -> Array:
        """Its second derivative in ``eta``."""

    def mean(self, eta: Array) -> Array:
        """The prediction at ``eta``: the inverse link."""
        return eta

    def _link(self, mean: Array) -> Array:
        """The ``eta`` at which to start a fit whose targets have this mean."""
        return np.zeros_like(mean)

    def _value_and_gradient(self, y: Array, eta: Array) -> tuple[Array, Array]:
        return self.value(y, eta), self.gradient(y, eta)

    def _lowest_value(self, y: Array) -> Array:
        """The infimum of each row's loss, from which the deviance is measured."""
        return np.zeros_like(y)

    def _can_flatten(self, y: Array) -> Array:
        """The rows whose loss may go flat as ``eta`` runs away, as it does under separation."""
        return np.ones(len(y), dtype=bool)
