"""Populations whose minimiser is known.

All have uncorrelated columns of mean 0, an intercept of -0.5 and equal slopes.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from scipy import special

from parerm._design import Dense, Design
from parerm._shard.rows import Shard
from parerm._studies.quadrature import Nodes, normal_grid
from parerm._typing import Array

_INTERCEPT = -0.5
_FINE, _COARSE = 401, 121
_GOLDEN = (5**0.5 - 1) / 2


@dataclass(frozen=True)
class BuiltIn(ABC):
    """Attributes
    ----------
    family, alpha : the model that the command fits to it by default
    norm : that of the slopes
    """

    n_features: int

    family: ClassVar[str] = "gaussian"
    alpha: ClassVar[float] = 0.0
    norm: ClassVar[float] = 2.0
    cluster_size: ClassVar[int] = 1

    @property
    def direction(self) -> Array:
        return np.full(self.n_features, self.n_features**-0.5)

    def predictor(self, index: Array) -> Array:
        return np.asarray(_INTERCEPT + self.norm * index)

    @abstractmethod
    def nodes(self) -> Nodes:
        """The population as a grid."""

    @abstractmethod
    def sample(self, rng: np.random.Generator, n_rows: int) -> tuple[Array, Array]:
        """X and y."""

    def draw(self, rng: np.random.Generator, n_rows: int) -> Shard:
        X, y = self.sample(rng, n_rows)
        columns = Dense(X, np.arange(1, self.n_features + 1))
        return Shard(Design(len(y), self.n_features + 1, (columns,)), y)

    def _columns(self, rng: np.random.Generator, n_rows: int) -> tuple[Array, Array]:
        X = rng.standard_normal((n_rows, self.n_features))
        return X, self.predictor(X @ self.direction)


class Logistic(BuiltIn):
    family = "binomial"

    def nodes(self) -> Nodes:
        index, chance = normal_grid(_FINE)
        labels = special.expit(np.outer(self.predictor(index), [-1.0, 1.0]))
        return Nodes(chance, index, np.ones(_FINE), np.array([0.0, 1.0]), labels)

    def sample(self, rng: np.random.Generator, n_rows: int) -> tuple[Array, Array]:
        X, eta = self._columns(rng, n_rows)
        return X, (rng.random(n_rows) < special.expit(eta)).astype(np.float64)


class Linear(BuiltIn):
    """Standard normal noise. Each kind of row has its columns and its noise on one scale."""

    alpha = 0.1
    scales: ClassVar[Array] = np.array([1.0])
    shares: ClassVar[Array] = np.array([1.0])

    def nodes(self) -> Nodes:
        normal, chance = normal_grid(_FINE)
        scale, index = np.repeat(self.scales, _FINE), np.outer(self.scales, normal).ravel()
        # Shifted anew for each node, so that a kink does not meet every grid at the same place.
        shifts = np.arange(len(index)) * _GOLDEN % 1.0 * (normal[1] - normal[0])
        noise = normal + shifts[:, None]
        density = np.exp(-0.5 * noise**2)
        target = self.predictor(index)[:, None] + scale[:, None] * noise
        given = density / density.sum(axis=1, keepdims=True)
        return Nodes(np.outer(self.shares, chance).ravel(), index, scale, target, given)

    def sample(self, rng: np.random.Generator, n_rows: int) -> tuple[Array, Array]:
        scale = rng.choice(self.scales, n_rows, p=self.shares)
        X = scale[:, None] * rng.standard_normal((n_rows, self.n_features))
        return X, self.predictor(X @ self.direction) + scale * rng.standard_normal(n_rows)


class Heteroscedastic(Linear):
    """The noisiest rows have the most leverage, which model-based errors do not allow for."""

    alpha = 0.0
    scales = np.array([1.0, 3.0])
    shares = np.array([0.9, 0.1])


BUILT_IN: dict[str, type[BuiltIn]] = {
    "logistic": Logistic,
    "ridge": Linear,
    "heteroscedastic": Heteroscedastic,
}
