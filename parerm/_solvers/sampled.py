"""Quasi-Newton steps from a sample's Hessian, judged by the sample's meat."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from parerm._sandwich import Bread, Sandwich
from parerm._shard.expansion import Request
from parerm._solvers.curvature import Curvature
from parerm._solvers.exact import ExactCurvature, ExpandedPoint
from parerm._solvers.metrics import Secants, precondition
from parerm._solvers.problem import Goal, Point, Problem, Solution
from parerm._solvers.route import Steps, may_round
from parerm._solvers.sampler import keeps_its_hessian, meats_of_parts
from parerm._typing import Array

# A good sample needs under ten; past this many, exact Hessians are the cheaper way.
_MOST_QUASI_NEWTON_STEPS = 25
# If a part of the sample gives this many times the distance of the whole, a few rows decide it.
_MOST_DISAGREEMENT = 2.0
# A step may gain this many times less than the one before it.
_MOST_SLOWDOWN = 2.0


@dataclass(frozen=True, kw_only=True)
class SampledCurvature(Curvature):
    """L-BFGS on exact gradients, from the Hessian of a sample that has a finite minimiser.

    Attributes
    ----------
    pilot : the sample, at the point where its Hessian was formed
    sandwich, parts : the sample's estimate of the sandwich, and those of its parts
    """

    kind = Steps.QUASI_NEWTON

    pilot: ExactCurvature
    sandwich: Sandwich
    parts: tuple[Sandwich, ...] = ()
    secants: Secants = Secants()
    last_distance: float = 0.0

    @classmethod
    def of(
        cls, problem: Problem, goal: Goal, point: Point, pilot: ExactCurvature
    ) -> SampledCurvature:
        return cls(
            problem=problem,
            goal=goal,
            point=point,
            means=pilot.means,
            diagonal=pilot.diagonal,
            pilot=pilot,
            sandwich=pilot.sandwich,
        )

    def with_own_meat(self) -> SampledCurvature:
        """With the sample's meat at this very point, and its Hessian too if that is far out."""
        pilot, theta, basis = self.pilot, self.point.theta, self.metric.basis
        if not keeps_its_hessian(pilot.problem, theta - pilot.point.theta):
            pilot = ExactCurvature.at(pilot.problem, pilot.goal, theta, basis, meat=False)
        meats = meats_of_parts(pilot.problem, theta, basis, basis.project(self.point.gradient))
        whole, *parts = map(pilot.sandwich_around, [np.mean(meats, axis=0), *meats])
        return replace(self, pilot=pilot, sandwich=whole, parts=tuple(parts), is_stale=False)

    @property
    def metric(self) -> Bread:
        return self.sandwich.bread

    @property
    def at_rounding(self) -> bool:
        """Left to exact sums to judge."""
        return False

    def step(self) -> Array:
        return -self.secants.solve(self.smooth_gradient(self.point), self.metric)

    def distance_of(self, point: Point) -> float:
        gradient = self.smooth_gradient(point)
        return max(each.gradient_distance(gradient) for each in (self.sandwich, *self.parts))

    def evaluate(self, theta: Array) -> Point:
        """The sandwich's sweep gives the gradient too, so it takes the place of the last one."""
        rate = self.distance / self.last_distance if self.last_distance else 1.0
        is_last = _MOST_SLOWDOWN * rate * self.distance <= self.goal.tol
        if is_last and self.goal.needs_sandwich:
            return self._expand(theta)
        return super().evaluate(theta)

    def updated(self, point: Point) -> Curvature:
        if self.n_steps >= _MOST_QUASI_NEWTON_STEPS or isinstance(point, ExpandedPoint):
            return self._exact(point)
        change = self.smooth_gradient(point) - self.smooth_gradient(self.point)
        secants = self.secants.plus(point.theta - self.point.theta, change)
        return replace(
            self,
            point=point,
            secants=secants,
            is_stale=True,
            n_steps=self.n_steps + 1,
            last_distance=self.distance,
        )

    def confirmed(self) -> Curvature:
        return self if self.parts and not self.is_stale else self.refreshed(self.point)

    def refreshed(self, point: Point) -> Curvature:
        if self.goal.needs_sandwich:
            return self._exact(point)
        here = replace(self, point=point).with_own_meat()
        return here if here.is_consistent else self._exact(point)

    @property
    def is_consistent(self) -> bool:
        """Whether the distance is free of rounding, and of the luck of a few rows."""
        by_whole = self.sandwich.gradient_distance(self.smooth_gradient(self.point))
        is_agreed = self.is_within_tol or self.distance <= _MOST_DISAGREEMENT * by_whole
        return is_agreed and not self.metric.blurred.any()

    def fallback(self) -> Curvature:
        return self._exact(self.point)

    def _exact(self, point: Point) -> ExactCurvature:
        if not isinstance(point, ExpandedPoint):
            point = self._expand(point.theta)
        arguments = (self.problem, self.goal, point.sums, point.basis)
        return ExactCurvature.of(*arguments, is_finite=True).confirmed()

    def _expand(self, theta: Array) -> ExpandedPoint:
        objective, basis = self.problem.objective, self.metric.basis
        rounds = may_round(objective, self.goal.tol)
        request = Request(basis=basis, flat_below=objective.flat_level, may_round=rounds)
        return ExpandedPoint.of(self.problem.expand(theta, request), basis)

    def solution(self, n_iter: int) -> Solution:
        step = precondition(self.metric, self.smooth_gradient(self.point))
        return replace(super().solution(n_iter), sandwich=self.sandwich, remainder=-step)
