"""Least squares."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from parerm._typing import Array
from parerm.losses._base import Loss


@dataclass(frozen=True)
class Gaussian(Loss):
    """Half the squared error, ``(y - eta)**2 / 2``."""

    _is_quadratic = True
    _can_separate = False

    def value(self, y: Array, eta: Array) -> Array:
        return np.multiply(0.5, np.square(eta - y))

    def gradient(self, y: Array, eta: Array) -> Array:
        return np.subtract(eta, y)

    def hessian(self, y: Array, eta: Array) -> Array:
        return np.ones_like(eta)

    def _link(self, mean: Array) -> Array:
        return mean
