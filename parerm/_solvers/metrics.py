"""Linear maps W from whitened coordinates to coefficients, with W' H W near the identity."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from parerm._typing import Array


class Metric(Protocol):
    def to_coefficients(self, whitened: Array) -> Array:
        """W times a step."""

    def to_whitened(self, gradient: Array) -> Array:
        """W' times a gradient."""


def precondition(metric: Metric, gradient: Array) -> Array:
    """W W' times a gradient: about the inverse Hessian times it."""
    return metric.to_coefficients(metric.to_whitened(gradient))


@dataclass(frozen=True)
class MatrixMetric:
    whitener: Array

    def to_coefficients(self, whitened: Array) -> Array:
        return np.asarray(np.dot(self.whitener, whitened))

    def to_whitened(self, gradient: Array) -> Array:
        return np.asarray(np.dot(gradient, self.whitener))


@dataclass(frozen=True)
class DiagonalMetric:
    scale: Array | float

    def to_coefficients(self, whitened: Array) -> Array:
        return np.multiply(self.scale, whitened)

    to_whitened = to_coefficients


@dataclass(frozen=True)
class BlockMetric:
    """Whitens a few terms exactly, and scales what is left of each other term without them.

    Attributes
    ----------
    block : those few terms
    roots : for each output, the inverse root of their Hessian
    regressions : the other terms' regressions on them, of shape (n_outputs, n_terms, n_block)
    scale : of shape (n_terms, n_outputs), and 0 in the block
    """

    block: Array
    roots: Array
    regressions: Array
    scale: Array

    def residual(self, gradient: Array) -> Array:
        """The gradient, by term and output, once the block has been minimised over."""
        by_term = gradient.reshape(self.scale.shape)
        return np.asarray(by_term - (self.regressions @ by_term[self.block].T[..., None])[..., 0].T)

    def to_whitened(self, gradient: Array) -> Array:
        whitened = self.scale * self.residual(gradient)
        own = gradient.reshape(self.scale.shape)[self.block]
        whitened[self.block] = np.einsum("okl,ko->lo", self.roots, own)
        return np.asarray(whitened.ravel())

    def to_coefficients(self, whitened: Array) -> Array:
        by_term = whitened.reshape(self.scale.shape)
        step = self.scale * by_term
        own = np.einsum("okl,lo->ko", self.roots, by_term[self.block])
        step[self.block] = own - (step.T[:, None] @ self.regressions)[:, 0].T
        return np.asarray(step.ravel())


@dataclass(frozen=True)
class Secants:
    """The last few steps, each with the change in the gradient over it: the memory of L-BFGS."""

    pairs: tuple[tuple[Array, Array], ...] = ()

    def plus(self, step: Array, change: Array) -> Secants:
        return Secants((*self.pairs[-19:], (step, change))) if np.dot(step, change) > 0 else self

    def solve(self, gradient: Array, metric: Metric) -> Array:
        """The inverse Hessian times the gradient, by the two-loop recursion from W W'."""
        vector, amounts = gradient.copy(), []
        for step, change in reversed(self.pairs):
            amounts.append(np.dot(step, vector) / np.dot(step, change))
            vector -= amounts[-1] * change
        vector = precondition(metric, vector)
        for step, change in self.pairs[-1:]:
            vector *= np.dot(step, change) / np.square(metric.to_whitened(change)).sum()
        for (step, change), amount in zip(self.pairs, reversed(amounts), strict=True):
            vector += (amount - np.dot(change, vector) / np.dot(step, change)) * step
        return vector
