"""Newton steps on the exact Hessian of all rows, and the diagnosis of separation."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from parerm._cached import cached_property
from parerm._design import Basis
from parerm._sandwich import Bread, Sandwich
from parerm._shard.expansion import Expansion, Request
from parerm._solvers.newton import Curvature
from parerm._solvers.problem import Goal, Point, Problem, Solution
from parerm._solvers.rank import find_rank, moved_by
from parerm._solvers.route import Steps
from parerm._typing import Array
from parerm.losses._family import family_of

# Longer steps help separated terms and overshoot the rest, so only much longer ones are tried.
_LONGER = np.array([1.0, 3.0, 5.0, 9.0, 17.0, 33.0])
_MOST_ORTHOGONALISATIONS = 6
# This far under tol, least squares may stop without the meat, which could not raise it as much.
_MARGIN_WITHOUT_MEAT = 1e-4


@dataclass(frozen=True)
class ExpandedPoint(Point):
    """A point with its expansion in a basis. Its gradient is in that basis too."""

    sums: Expansion
    basis: Basis

    @classmethod
    def of(cls, sums: Expansion, basis: Basis) -> ExpandedPoint:
        return cls(sums.point, sums.loss, sums.gradient, sums, basis)


@dataclass(frozen=True, kw_only=True)
class ExactCurvature(Curvature):
    """The Hessian of all rows, formed again at every point.

    Attributes
    ----------
    is_finite : whether separation has been ruled out, or dealt with
    separated : the coefficients that separation leaves without an estimate, if any were found
    null_directions : those along which they could move
    fell_short : whether F still fell steeply at the end of the last step
    """

    kind = Steps.NEWTON

    point: ExpandedPoint
    is_finite: bool = False
    separated: Array | None = None
    null_directions: tuple[Array, ...] = ()
    fell_short: bool = False

    @classmethod
    def of(cls, problem: Problem, goal: Goal, sums: Expansion, basis: Basis, **state: Any) -> Self:
        assert sums.plain_diagonal is not None
        point, scales = ExpandedPoint.of(sums, basis), sums.plain_diagonal
        return cls(
            problem=problem, goal=goal, point=point, means=sums.means, diagonal=scales, **state
        )

    @classmethod
    def at(
        cls, problem: Problem, goal: Goal, theta: Array, basis: Basis, *, meat: bool, **state: Any
    ) -> Self:
        request = Request(basis=basis, meat=meat, flat_below=problem.objective.flat_level)
        return cls.of(problem, goal, problem.expand(theta, request), basis, **state)

    @cached_property
    def metric(self) -> Bread:
        objective, sums, basis = self.problem.objective, self.point.sums, self.point.basis
        assert sums.hessian is not None
        hessian = basis.add_diagonal(sums.hessian, objective.penalty.ridge)
        # Where every row has gone flat, rounding error in the gradient must not set the step.
        floor = 1e-30 * objective.typical_curvature * objective.term_sizes**2
        if family_of(objective.model.loss).can_separate:
            floor = floor + 1e-15 * self.diagonal
        floor = np.where(objective.penalty.unpenalised, floor, objective.penalty.ridge)
        np.fill_diagonal(hessian, np.maximum(hessian.diagonal(), floor[basis.free]))
        return Bread.of(hessian, basis)

    @cached_property
    def sandwich(self) -> Sandwich:
        meat = self.point.sums.meat
        return self.sandwich_around(None if meat is None else meat.about(self.point.gradient))

    def sandwich_around(self, meat: Array | None) -> Sandwich:
        expected = self.means.dispersion / self.problem.n_effective
        if meat is None:
            return Sandwich(self.metric, expected)
        ridge, own = self.problem.objective.penalty.ridge, self.diagonal
        data_shares = np.divide(own, own + ridge, out=np.ones_like(own), where=ridge > 0)
        shares = data_shares[self.point.basis.free]
        return Sandwich.of(self.metric, meat, shares, expected, self.problem.objective.meat_ridge)

    @cached_property
    def whitened(self) -> Array:
        """F's gradient, whose square is twice the gain that the step promises."""
        return self.metric.whiten(self.smooth_gradient(self.point))

    def smooth_gradient(self, point: Point) -> Array:
        of_penalty = self.problem.objective.penalty.gradient(point.theta)
        if isinstance(point, ExpandedPoint):
            of_penalty = point.basis.project(of_penalty)
        return np.add(point.gradient, of_penalty)

    def distance_of(self, point: Point) -> float:
        if point is self.point:
            return self.sandwich.distance(self.whitened)
        return self.sandwich.gradient_distance(self.smooth_gradient(point))

    @cached_property
    def at_rounding(self) -> bool:
        return bool(np.linalg.norm(self.whitened) <= self.gradient_noise)

    @property
    def is_estimate(self) -> bool:
        return self.point.sums.meat is None

    @property
    def is_within_tol(self) -> bool:
        return self.is_near and not self.may_be_separated

    @property
    def may_be_separated(self) -> bool:
        """Along a separating direction all rows' gradients agree, so the distance is at least 1."""
        if self.is_finite or not self.problem.objective.may_separate:
            return False
        return not (self.distance <= 0.5 and self.sandwich.is_nonsingular())

    @property
    def _is_quadratic(self) -> bool:
        return family_of(self.problem.objective.model.loss).is_quadratic

    def step(self) -> Array:
        step = -self.point.basis.expand(self.metric.root @ self.whitened)
        return step * (self.best_of(step, _LONGER) or 1) if self.fell_short else step

    def evaluate(self, theta: Array) -> ExpandedPoint:
        # Convergence is quadratic, so from this near the next point may well be the last.
        is_near = self.distance <= self.problem.n_effective**0.25
        return self._expand(theta, meat=self.goal.needs_sandwich if self._is_quadratic else is_near)

    def _expand(self, theta: Array, *, meat: bool) -> ExpandedPoint:
        """In a well-conditioned basis. Least squares keeps its Hessian."""
        problem, last, basis = self.problem, self.point.sums, self.metric.orthogonalised_basis()
        if not (self._is_quadratic and basis is self.point.basis):
            request = Request(basis=basis, meat=meat, flat_below=problem.objective.flat_level)
            return ExpandedPoint.of(problem.expand(theta, request), basis)
        if meat or len(basis.replaced):
            sums = problem.expand(theta, Request(basis=basis, hessian=None, meat=meat))
            sums = replace(sums, hessian=last.hessian, plain_diagonal=last.plain_diagonal)
            return ExpandedPoint.of(sums, basis)
        point = problem.evaluate(theta)
        means = replace(last.means, size=point.loss, slope_square=2.0 * point.loss, pearson=np.nan)
        sums = replace(last, point=theta, loss=point.loss, gradient=point.gradient, means=means)
        return ExpandedPoint.of(replace(sums, meat=None), basis)

    def _moved_to(self, point: ExpandedPoint) -> Self:
        sums = point.sums
        assert sums.plain_diagonal is not None
        return replace(self, point=point, means=sums.means, diagonal=sums.plain_diagonal)

    def updated(self, point: Point) -> ExactCurvature:
        assert isinstance(point, ExpandedPoint)
        reached, step = self._moved_to(point), point.theta - self.point.theta
        before, after = (
            np.dot(self.smooth_gradient(end), end.basis.coordinates(step))
            for end in (self.point, point)
        )
        promised = np.dot(self.whitened, self.whitened)
        is_whole = abs(before + promised) <= 0.1 * promised
        if (fell_short := bool(is_whole and after < 0.3 * before)) != self.fell_short:
            reached = replace(reached, fell_short=fell_short)
        return reached.fallback() or reached

    def refreshed(self, point: Point) -> ExactCurvature:
        return self._moved_to(self._expand(point.theta, meat=True)).confirmed()

    def confirmed(self) -> ExactCurvature:
        here = self
        for _ in range(_MOST_ORTHOGONALISATIONS):
            is_plain = here.at_rounding or here.distance <= _MARGIN_WITHOUT_MEAT * here.goal.tol
            can_skip = not here.goal.confirms or (here._is_quadratic and is_plain)
            needs_meat = here.goal.needs_sandwich or not can_skip
            if not (here.metric.ill_conditioned.any() or (needs_meat and here.is_estimate)):
                break
            here = here._moved_to(here._expand(here.point.theta, meat=needs_meat))
        return here

    def fallback(self) -> ExactCurvature | None:
        """Once nothing is left to gain, freeze the directions that only flat rows determine."""
        problem, objective, theta = self.problem, self.problem.objective, self.point.theta
        gain = problem.n_effective * np.dot(self.whitened, self.whitened)
        is_exhausted = gain <= 1e-4 * objective.flat_level or self.at_rounding
        if self.is_finite or not objective.may_separate or not is_exhausted:
            return None
        if self.means.n_flat and (self.metric.ill_conditioned.any() or self.may_be_separated):
            rank = find_rank(problem.with_free(self.point.basis.free), theta, objective.flat_level)
            if rank.aliased.any():
                state = {"is_finite": True, "separated": moved_by(objective, rank.null_directions)}
                state["null_directions"] = (rank.unit_directions,)
                return ExactCurvature.at(problem, self.goal, theta, rank.basis, meat=True, **state)
        return replace(self, is_finite=True)

    def solution(self, n_iter: int) -> Solution:
        solution, problem = super().solution(n_iter), self.problem
        separated = solution.separated if self.separated is None else self.separated
        all_flat = self.means.n_flat == problem.n_rows * problem.objective.model.n_predictors
        step = -self.metric.to_coefficients(self.whitened)
        return replace(
            solution,
            sandwich=self.sandwich,
            remainder=solution.remainder if self.at_rounding else step,
            separated=separated,
            null_directions=self.null_directions,
            is_complete=all_flat and bool(separated.any()),
            pearson=self.means.pearson,
            n_flat=self.means.n_flat,
        )
