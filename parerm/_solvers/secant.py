"""Models of F's curvature that learn from its gradients: a full matrix, or a diagonal."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from scipy import linalg

from parerm._design import Basis
from parerm._penalty import Penalty
from parerm._sandwich import centred_meat
from parerm._shard.curvature import Request
from parerm._shard.sums import diagonal_sums
from parerm._solvers.orthants import minimise_quadratic
from parerm._solvers.problem import Objective, Problem
from parerm._typing import Array

_MEMORY = 12
_RIDGE = 1e-8


class Secant(Protocol):
    def path(self, theta: Array, gradient: Array, pull: Array) -> Callable[[float], Array]:
        """The trial point for each step length, from the smooth gradient and the subgradient."""

    def learn(self, step: Array, change: Array) -> float:
        """Take in how the smooth gradient changed over a step.

        Returns the factor by which the curvature's distances fall short along such steps.
        """


class Curvature(Protocol):
    """The loss's Hessian and meat at some point, or what is known of them."""

    def secant(self, penalty: Penalty) -> Secant: ...

    def distance(self, theta: Array, pull: Array) -> float:
        """The length of the smallest subgradient, in standard errors."""


@dataclass(frozen=True)
class FullCurvature:
    hessian: Array
    meat: Array
    free: Array

    @classmethod
    def at(cls, problem: Problem, theta: Array) -> FullCurvature:
        objective = problem.objective
        sums = problem.curvature(theta, Request(Basis.identity(objective.free)))
        assert sums.hessian is not None
        assert sums.meat is not None
        floor = _floor(objective)
        hessian, meat = sums.hessian + np.diag(floor), centred_meat(sums.meat, sums.gradient)
        variances = _regular(meat.diagonal(), hessian.diagonal())
        np.fill_diagonal(meat, variances * (1.0 + _RIDGE))
        return cls(hessian, meat, objective.free)

    def secant(self, penalty: Penalty) -> Secant:
        return _Bfgs(self.hessian + np.diag(penalty.ridge), penalty, self.free)

    def distance(self, theta: Array, pull: Array) -> float:
        # A coefficient that the penalty holds at 0 has no error to measure.
        active = np.flatnonzero(self.free & ((theta != 0) | (pull != 0)))
        lower = np.linalg.cholesky(self.meat[np.ix_(active, active)])
        whitened = linalg.solve_triangular(lower, pull[active], lower=True, check_finite=False)
        return float(np.linalg.norm(whitened))


class _Bfgs:
    def __init__(self, hessian: Array, penalty: Penalty, free: Array) -> None:
        self._hessian, self._lasso, self._free = hessian, penalty.lasso, free

    def path(self, theta: Array, gradient: Array, pull: Array) -> Callable[[float], Array]:
        goal = minimise_quadratic(self._hessian, gradient, theta, self._lasso, self._free)
        return lambda length: goal if length == 1 else theta + length * (goal - theta)

    def learn(self, step: Array, change: Array) -> float:
        expected = self._hessian @ step
        believed, seen = np.dot(step, expected), np.dot(step, change)
        if seen > 1e-4 * believed > 0:
            self._hessian += np.outer(change, change / seen) - np.outer(
                expected, expected / believed
            )
        return 1.0


@dataclass(frozen=True)
class DiagonalCurvature:
    """The diagonals, as they would be if each column were centred on its ``tilt``."""

    hessian: Array
    meat: Array
    tilt: Array
    free: Array

    @classmethod
    def at(cls, problem: Problem, theta: Array) -> DiagonalCurvature:
        objective, q = problem.objective, problem.objective.model.n_outputs
        sums = problem.engine.total("diagonals", diagonal_sums, objective.model, theta)
        margin, square = sums.hessian_margin, sums.hessian_square
        tilt = np.divide(margin, margin[0], out=np.zeros_like(margin), where=margin[0] > 0)
        tilt[0] = 0.0
        tilt *= objective.free[:q]
        hessian = np.maximum(square - tilt * margin, 1e-10 * square).ravel() + _floor(objective)
        meat = sums.meat_square - tilt * (2.0 * sums.meat_margin - tilt * sums.meat_margin[0])
        return cls(hessian, _regular(meat.ravel(), hessian), tilt, objective.free)

    def metric(self, penalty: Penalty) -> DiagonalMetric:
        return DiagonalMetric(self.free / np.sqrt(self.hessian + penalty.ridge), self.tilt)

    def secant(self, penalty: Penalty) -> Secant:
        return _LimitedMemory(self.metric(penalty), penalty)

    def distance(self, theta: Array, pull: Array) -> float:
        active = self.free & ((theta != 0) | (pull != 0))
        metric = DiagonalMetric(active / np.sqrt(self.meat), self.tilt)
        return float(np.linalg.norm(metric.to_whitened(pull)))


@dataclass(frozen=True)
class DiagonalMetric:
    """Scales each column and centres it through the intercept, without touching the rows."""

    scale: Array
    tilt: Array

    def to_coefficients(self, whitened: Array) -> Array:
        step = (self.scale * whitened).reshape(self.tilt.shape)
        step[0] -= np.einsum("jk,jk->k", self.tilt, step)
        return np.asarray(step.ravel())

    def to_whitened(self, gradient: Array) -> Array:
        shaped = gradient.reshape(self.tilt.shape)
        return np.asarray(np.multiply(self.scale, (shaped - self.tilt * shaped[0]).ravel()))


class _LimitedMemory:
    """L-BFGS. Under L1, a step stays in its orthant, and moves only what may leave 0."""

    def __init__(self, metric: DiagonalMetric, penalty: Penalty) -> None:
        self._metric = metric
        self._has_kink = None if penalty.lasso is None else penalty.lasso > 0
        self._pairs: deque[tuple[Array, Array]] = deque(maxlen=_MEMORY)
        self._flatness: deque[float] = deque(maxlen=_MEMORY)

    def path(self, theta: Array, gradient: Array, pull: Array) -> Callable[[float], Array]:
        metric, has_kink = self._metric, self._has_kink
        if has_kink is None:
            step = -metric.to_coefficients(
                self._inverse_times(metric.to_whitened(pull), slice(None))
            )
            return lambda length: theta + length * step
        orthant = np.where(theta == 0, -np.sign(pull), np.sign(theta))
        active = np.flatnonzero(~has_kink | (orthant != 0))
        whitened = np.zeros(len(theta))
        whitened[active] = -self._inverse_times(metric.to_whitened(pull)[active], active)
        edge = np.divide(-theta, metric.scale, out=np.zeros_like(theta), where=metric.scale > 0)

        def trial(length: float) -> Array:
            leaves = has_kink & ((length * whitened - edge) * orthant <= 0)
            step = metric.to_coefficients(np.where(leaves, edge, length * whitened))
            return np.where(leaves, 0.0, theta + step)

        return trial

    def _inverse_times(self, vector: Array, active: Array | slice) -> Array:
        """The two-loop recursion, on the active coordinates."""
        pairs = [(step[active], change[active]) for step, change in self._pairs]
        usable = [(s, y, bend) for s, y in pairs if (bend := np.dot(s, y)) > 1e-12 * np.dot(y, y)]
        vector, amounts = vector.copy(), []
        for step, change, bend in reversed(usable):
            amounts.append(np.dot(step, vector) / bend)
            vector -= amounts[-1] * change
        if usable:
            _, change, bend = usable[-1]
            vector *= bend / np.dot(change, change)
        for (step, change, bend), amount in zip(usable, reversed(amounts), strict=True):
            vector += (amount - np.dot(change, vector) / bend) * step
        return vector

    def learn(self, step: Array, change: Array) -> float:
        metric = self._metric
        centred = step.reshape(metric.tilt.shape).copy()
        centred[0] += np.einsum("jk,jk->k", metric.tilt, centred)
        scale = np.where(metric.scale > 0, metric.scale, np.inf)
        step, change = centred.ravel() / scale, metric.to_whitened(change)
        self._pairs.append((step, change))
        # Correlated columns make F flatter than its diagonal, and the minimiser further off.
        bend = np.dot(step, change)
        self._flatness.append(np.dot(step, step) / bend if bend > 0 else 1.0)
        return math.sqrt(max(1.0, *self._flatness))


def _floor(objective: Objective) -> Array:
    """A little curvature for every coefficient, so that an empty column divides by no zero."""
    return np.asarray(1e-12 * objective.typical_diagonal)


def _regular(variances: Array, bends: Array) -> Array:
    """The meat's diagonal, with the ridge that keeps a distance finite."""
    variances = np.maximum(variances, 0.0)
    return np.asarray(variances + _RIDGE * max(float(np.mean(variances / bends)), 1e-200) * bends)
