"""What the Newton loop knows of F near its current point."""

from __future__ import annotations

import math
from abc import abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import cast

import numpy as np

from parerm._shard.sums import RowMeans
from parerm._solvers.metrics import Metric
from parerm._solvers.newton import SHORTER, Iterate, best_length, descend
from parerm._solvers.problem import Point, Problem, Solution
from parerm._typing import Array

EPS = float(np.finfo(float).eps)
# An estimated distance must be this far under tol, since M may have been overstated a little.
ESTIMATE_MARGIN = 0.8
# Rounding excuses a fit from a finer tol, but not from this one.
_MOST_ROUNDING = 0.01


@dataclass(frozen=True, kw_only=True)
class Curvature(Iterate):
    """An iterate of the coefficients, with the Hessian and the meat or their stand-ins.

    They may come from an earlier point, and then only guide the steps. A fit is judged by
    ``confirmed()``, whose meat is that of the point itself.

    Attributes
    ----------
    means, diagonal : the rows' means and the loss's Hessian's diagonal, where it was formed
    is_stale : whether that was at another point
    n_steps : the steps that this kind of curvature has made
    """

    most_trials = 8

    problem: Problem
    point: Point
    means: RowMeans
    diagonal: Array
    is_stale: bool = False
    n_steps: int = 0

    @abstractmethod
    def step(self) -> Array:
        """The step to the minimiser of the local model of F."""

    @abstractmethod
    def distance_of(self, point: Point) -> float:
        """How many standard errors a point lies from the minimiser, by this meat."""

    @abstractmethod
    def updated(self, point: Point) -> Curvature:
        """The curvature at the point that a step has reached."""

    @abstractmethod
    def refreshed(self, point: Point) -> Curvature:
        """The curvature formed anew at a point, and fit to judge it."""

    @property
    @abstractmethod
    def metric(self) -> Metric:
        """Whitens the Hessian of F's smooth part."""

    @property
    def is_estimate(self) -> bool:
        """Whether the distance rests on less than the whole meat of all rows."""
        return True

    def evaluate(self, theta: Array) -> Point:
        """A trial point, with whatever ``updated`` needs of it."""
        return self.problem.evaluate(theta)

    @cached_property
    def _step(self) -> Array:
        return self.step()

    @property
    def _highest(self) -> float:
        return self.value(self.point) + self.value_noise

    def trial(self, length: float) -> Point:
        return self.evaluate(self.point.theta + length * self._step)

    def accepts(self, trial: Point) -> bool:
        with np.errstate(over="ignore", invalid="ignore"):
            return bool(self.value(trial) <= self._highest and np.isfinite(trial.gradient).all())

    def shortened(self, length: float, trial: Point) -> float:
        for _ in range(self.most_trials - 1):
            if best := self.best_of(self._step, length * SHORTER):
                return best
            length *= SHORTER[0]
        return 0.0

    def best_of(self, step: Array, lengths: Array) -> float:
        """The best of these rising lengths of a step, or 0 if F is higher at all of them."""
        theta = self.point.theta
        return best_length(self.problem, theta, step, lengths, self.value_noise, self._highest)

    def show_progress(self) -> None:
        self.problem.engine.meter.reached(self.point.theta, self.distance)

    def descended(self, n_iter: int = 0) -> Curvature:
        """Where the Newton loop leads from here, after ``n_iter`` earlier updates."""
        return cast(Curvature, descend(self, n_iter).end)

    def solved(self, n_iter: int = 0) -> Solution:
        descent = descend(self, n_iter)
        solution = cast(Curvature, descent.end).solution(descent.n_iter)
        return replace(solution, stages=tuple(f"{kind} steps" for kind in descent.kinds))

    def confirmed(self) -> Curvature:
        return self.refreshed(self.point) if self.is_stale else self

    def fallback(self) -> Curvature | None:
        return self.refreshed(self.point) if self.is_stale else None

    @cached_property
    def distance(self) -> float:
        is_perfect = self.at_rounding and self._residual <= self._rounding_of_slopes
        # A perfect fit has no standard errors to measure in.
        return 0.0 if is_perfect else self.distance_of(self.point)

    @property
    def is_near(self) -> bool:
        margin = ESTIMATE_MARGIN if self.is_estimate else 1.0
        is_at_limit = self.at_rounding and self.distance <= _MOST_ROUNDING
        return self.distance <= margin * self.goal.tol or is_at_limit

    def value(self, point: Point) -> float:
        return point.loss + self.problem.objective.penalty.value(point.theta)

    def smooth_gradient(self, point: Point) -> Array:
        return np.add(point.gradient, self.problem.objective.penalty.gradient(point.theta))

    def subgradient(self, point: Point) -> Array:
        """The smallest subgradient of F."""
        return self.problem.objective.penalty.subgradient(point.theta, self.smooth_gradient(point))

    @cached_property
    def at_rounding(self) -> bool:
        free = self.problem.objective.free
        noise = self.gradient_noise * np.sqrt(self.diagonal)
        return bool((np.abs(self.subgradient(self.point)) <= noise)[free].all())

    @property
    def gradient_noise(self) -> float:
        """The rounding error of a whitened gradient."""
        if not self.means.curvature > 0:
            return 0.0
        return (self._rounding_of_slopes + 4 * EPS * self._residual) / math.sqrt(
            self.means.curvature
        )

    @property
    def value_noise(self) -> float:
        """How far rounding can move F's value."""
        penalty = self.problem.objective.penalty.value(self.point.theta)
        return 64 * EPS * (self.means.size + penalty) + 8 * EPS * self._predictor * self._residual

    @property
    def _residual(self) -> float:
        return float(np.sqrt(self.means.slope_square))

    @property
    def _rounding_of_slopes(self) -> float:
        return 16 * EPS * self._predictor * self.means.curvature

    @cached_property
    def _predictor(self) -> float:
        """The size of the terms that add up to eta. Rows without curvature do not count."""
        objective, sizes = self.problem.objective, self.problem.objective.term_sizes
        if self.means.curvature > 0:
            sizes = np.minimum(sizes, np.sqrt(np.abs(self.diagonal) / self.means.curvature))
        return float(np.dot(np.abs(self.point.theta), sizes) + objective.moments.offset.rms())

    def solution(self, n_iter: int) -> Solution:
        theta = self.point.theta
        none = np.zeros(len(theta), dtype=bool)
        return Solution(
            theta=theta,
            loss=self.point.loss,
            n_iter=max(n_iter, 1),
            converged=self.is_within_tol,
            distance=self.distance,
            distance_is_estimate=self.is_estimate,
            remainder=np.zeros_like(theta),
            aliased=none,
            separated=none,
            means=self.means,
            pearson=self.point.pearson,
        )
