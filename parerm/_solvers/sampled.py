"""A reweighted sample of the rows, and quasi-Newton steps from its Hessian and meat."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from parerm._design import Basis
from parerm._engine.shards import Engine
from parerm._sandwich import Bread, Sandwich
from parerm._shard.expansion import Request
from parerm._shard.folds import Folds
from parerm._shard.grams import expand
from parerm._shard.model import Model
from parerm._shard.rows import Shard
from parerm._shard.sample import Draw, draw_rows, represents
from parerm._shard.sums import Several
from parerm._solvers.exact import ExactCurvature, ExpandedPoint
from parerm._solvers.metrics import Secants, precondition
from parerm._solvers.newton import Curvature
from parerm._solvers.objective import Objective
from parerm._solvers.problem import Goal, Point, Problem, Solution
from parerm._solvers.route import Steps, is_small, may_round
from parerm._typing import Array

_PARTS_USED = 3
_ROWS_PER_COEFFICIENT = 25
_FEWEST_PART_ROWS = 2000
_MOST_CHANGE = 8.0
# A row this likely to be drawn stands for little more than itself.
_CERTAIN = 0.5
# A good sample needs under ten; past this many, exact Hessians are the cheaper way.
_MOST_QUASI_NEWTON_STEPS = 25
# If a part of the sample gives this many times the distance of the whole, a few rows decide it.
_MOST_DISAGREEMENT = 2.0
# A step may gain this many times less than the one before it.
_MOST_SLOWDOWN = 2.0


def draw_sample(problem: Problem, size: float, folds: Folds | None = None) -> Shard | None:
    """About ``size`` rows, or None for none."""
    objective, engine = problem.objective, problem.engine
    if not size or problem.sample is not None:
        return problem.sample if size else None
    # On one shard the chances are still those of all rows, so they must be raised.
    size *= objective.moments.weight / objective.model.total_weight
    for dense_norms in (False, True):
        draw = Draw(
            size, objective.moments, dense_norms, objective.seed, objective.model.backend, folds
        )
        rows = Shard.stack(engine.gather("sampling", draw_rows, draw))
        if not len(rows) or dense_norms or represents(rows, objective.moments):
            break
    return rows if len(rows) else None


def sample_problem(objective: Objective, rows: Shard, *, use_threads: bool) -> Problem:
    is_sample = rows.chances is not None and bool((rows.chances < 1).any())
    problem = replace(Problem.local(objective, rows), is_sample=is_sample)
    if use_threads and not is_small(problem):
        return replace(problem, engine=Engine.threaded(rows))
    return problem


def meats_of_parts(sample: Problem, theta: Array, basis: Basis, gradient: Array) -> list[Array]:
    """Independent estimates of M about this gradient, from parts of the sample.

    A drawn row stands for many. If its gradient is extreme, the sample overstates M, and so
    understates the distance. The parts that lack this row do not.
    """
    rows_wanted = max(_ROWS_PER_COEFFICIENT * len(theta), _FEWEST_PART_ROWS)
    n_parts = max(sample.n_rows // rows_wanted, _PARTS_USED)
    request = Request(basis=basis, hessian=None)
    totals = sample.total("meat", _meats, theta, request, n_parts).items
    certain, *parts = (meat.about(gradient) for meat in totals)
    return [certain + n_parts * part for part in parts]


def _meats(shard: Shard, model: Model, theta: Array, request: Request, n_parts: int) -> Several:
    assert shard.chances is not None
    drawn = np.flatnonzero(shard.chances < _CERTAIN)
    picks = [np.flatnonzero(shard.chances >= _CERTAIN)]
    picks += [drawn[k::n_parts] for k in range(_PARTS_USED)]
    return Several([expand(shard.take(rows), model, theta, request).meat for rows in picks])


def keeps_its_hessian(sample: Problem, step: Array) -> bool:
    """Whether the step leaves the curvature of each extreme row within a few powers of ten."""
    return sample.total("leverage", _largest_change, step) <= _MOST_CHANGE


def _largest_change(shard: Shard, model: Model, step: Array) -> float:
    """Its sum over shards is a bound, which is all that is needed."""
    assert shard.chances is not None
    certain = model.paired(shard.take(np.flatnonzero(shard.chances >= _CERTAIN))).design
    return float(np.abs(certain.matvec(model.shaped(model.uncentred(step)))).max(initial=0.0))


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
        return is_agreed and not self.metric.ill_conditioned.any()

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
