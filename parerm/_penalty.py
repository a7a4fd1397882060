"""The penalty on the coefficients."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from parerm._typing import Array


@dataclass(frozen=True)
class Penalty:
    """``sum(ridge * theta**2) / 2``, with a strength for each coefficient."""

    ridge: Array

    @classmethod
    def sparing_intercept(cls, alpha: float, n_terms: int, n_outputs: int) -> Penalty:
        ridge = np.full(n_terms * n_outputs, alpha)
        ridge[:n_outputs] = 0.0
        return cls(ridge)

    @property
    def spared(self) -> Array:
        """The coefficients that only the data can pin down."""
        return np.asarray(self.ridge == 0)

    def value(self, theta: Array) -> float:
        return 0.5 * float(np.dot(self.ridge * theta, theta))

    def gradient(self, theta: Array) -> Array:
        return np.multiply(self.ridge, theta)
