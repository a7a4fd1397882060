"""The Newton loop of every method: step, search along it, update, and confirm before stopping."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar, cast

import numpy as np

from parerm._cached import cached_property
from parerm._shard.sums import RowMeans, line_sums
from parerm._solvers.metrics import Metric
from parerm._solvers.problem import Goal, Point, Problem, Solution
from parerm._solvers.route import Steps
from parerm._typing import Array

SHORTER = 4.0 ** -np.arange(12, -1, -1) / 2
# Polishing ends at this distance, or after so many steps that do not halve it.
POLISHED = 1e-10
_PATIENCE = 2
EPS = float(np.finfo(float).eps)
# An estimated distance must be this far under tol, since M may have been overstated a little.
ESTIMATE_MARGIN = 0.8
# A fit that rounding stops short of its tol has converged if it is within this distance.
_MOST_ROUNDING = 0.01


@dataclass(frozen=True, kw_only=True)
class Iterate(ABC):
    """A point of the loop, which knows its own step and how far it is from the minimiser.

    A *trial* is what ``trial`` returns: the sums at some length of the step. The loop only hands
    it back.
    """

    kind: ClassVar[Steps] = Steps.NEWTON
    most_trials: ClassVar[int] = 12

    goal: Goal

    @property
    @abstractmethod
    def distance(self) -> float:
        """From the minimiser, in standard errors."""

    @abstractmethod
    def trial(self, length: float) -> Any: ...

    @abstractmethod
    def accepts(self, trial: Any) -> bool:
        """Whether F is no higher there, up to rounding."""

    @abstractmethod
    def updated(self, trial: Any) -> Iterate:
        """The iterate at a trial that was accepted."""

    def shortened(self, length: float, trial: Any) -> float:
        """The length to try after one that was not, or 0 if none is worth trying."""
        return 0.5 * length

    def fallback(self) -> Iterate | None:
        """A better iterate at the same point, for when no length of the step lowers F."""
        return None

    def confirmed(self) -> Iterate:
        """The same point, with all that it takes to judge it."""
        return self

    def show_progress(self) -> None:
        return None

    def to_keep(self) -> Array:
        """What a checkpoint needs of this point, if the goal has one."""
        raise NotImplementedError

    @property
    def is_near(self) -> bool:
        """Whether the fit may stop, if ``confirmed()`` agrees."""
        return self.distance <= self.goal.tol

    @property
    def is_within_tol(self) -> bool:
        return self.is_near

    @property
    def at_rounding(self) -> bool:
        """Whether the gradient is no more than its own rounding error."""
        return False

    @property
    def is_final(self) -> bool:
        """Whether further steps are of no use, whatever the goal."""
        return False


@dataclass(frozen=True)
class Descent:
    """Where the loop stopped, after how many updates, and by which kinds of step."""

    end: Iterate
    n_iter: int
    kinds: tuple[Steps, ...]


def descend(here: Iterate, n_iter: int = 0) -> Descent:
    """Go on from a point that ``n_iter`` updates have led to, until its goal is met."""
    goal, kinds, last, n_stalled = here.goal, dict[Steps, None](), np.inf, 0
    while True:
        if not goal.is_quiet:
            here.show_progress()
        if here.is_final:
            break
        n_stalled += (here.is_near or here.at_rounding) and here.distance >= 0.5 * last
        last = here.distance
        may_stop = n_iter > 0 and (not goal.polish or last <= POLISHED or n_stalled >= _PATIENCE)
        if n_iter >= goal.max_iter or (may_stop and here.is_near):
            here = here.confirmed() if goal.confirms else here
            if n_iter >= goal.max_iter or here.is_within_tol:
                break
        elif here.at_rounding and n_stalled > _PATIENCE:
            here = here.confirmed()
            if here.at_rounding:
                break
        kinds[here.kind] = None
        if (lower := _line_search(here)) is not None:
            here, n_iter = lower, n_iter + 1
            if goal.slot is not None:
                goal.slot.keep(here.to_keep())
        elif (better := here.fallback()) is not None:
            here = better
        else:
            here = here.confirmed()
            break
    return Descent(here, n_iter, tuple(kinds))


def _line_search(here: Iterate) -> Iterate | None:
    """The iterate at the first length of the step at which F is no higher."""
    length = 1.0
    for n_left in reversed(range(here.most_trials)):
        if here.accepts(trial := here.trial(length)):
            return here.updated(trial)
        if not (n_left and (length := here.shortened(length, trial))):
            break
    return None


def best_length(
    problem: Problem, theta: Array, step: Array, lengths: Array, noise: float, highest: float
) -> float:
    """The best of these rising lengths, from one sweep, or 0 if F is above ``highest`` at all."""
    penalty = problem.objective.penalty
    values, derivatives = problem.total("line search", line_sums, theta, step, lengths)
    with np.errstate(over="ignore", invalid="ignore"):
        values = values + [penalty.value(theta + length * step) for length in lengths]
        derivatives = derivatives + [
            penalty.derivative_along(theta + length * step, step) for length in lengths
        ]
    values = np.where(np.isfinite(values), values, np.inf)
    if not values.min() <= highest:
        return 0.0
    # Among values that rounding cannot tell apart, the derivative still can.
    level = values <= values.min() + noise
    falling = np.flatnonzero(level & (derivatives < 0))
    return float(lengths[falling[-1] if len(falling) else level.argmax()])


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
        # A step to a bound may pass it by rounding.
        penalty = self.problem.objective.penalty
        return self.evaluate(penalty.feasible(self.point.theta + length * self._step))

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

    def to_keep(self) -> Array:
        return self.problem.objective.model.uncentred(self.point.theta)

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
        is_perfect = self.at_rounding and self._residual <= self._rounding_of_gradients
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
        return (self._rounding_of_gradients + 4 * EPS * self._residual) / math.sqrt(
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
    def _rounding_of_gradients(self) -> float:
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
