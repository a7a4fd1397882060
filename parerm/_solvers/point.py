"""Everything that one sweep with Gram matrices tells about a point."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from parerm._design import Basis
from parerm._sandwich import Bread, Sandwich, centred_meat
from parerm._shard.curvature import CurvatureSums, Request
from parerm._solvers.problem import Problem, Solution
from parerm._typing import Array
from parerm.losses._family import family_of

EPS = float(np.finfo(float).eps)
_MOST_SHARPENINGS = 6


@dataclass(frozen=True)
class Point:
    """A point with its Newton step.

    Attributes
    ----------
    value : F
    slack : how far rounding can move that value
    gradient : F's gradient, in the basis
    decrement : the squared Newton decrement, twice the gain that the step promises
    at_rounding : whether the step is too small for floating point to take
    """

    theta: Array
    sums: CurvatureSums
    sandwich: Sandwich
    value: float
    slack: float
    gradient: Array
    step: Array
    decrement: float
    distance: float
    at_rounding: bool

    @property
    def basis(self) -> Basis:
        return self.sandwich.bread.basis

    @property
    def is_sharp(self) -> bool:
        return not self.sandwich.bread.blurred.any()

    def rules_out_separation(self) -> bool:
        """Along a separating direction all rows pull one way, so the distance is at least 1."""
        return self.distance <= 0.5 and self.sandwich.is_firm()

    def solution(self, n_iter: int, converged: bool) -> Solution:
        none = np.zeros(len(self.theta), dtype=bool)
        return Solution(
            self.theta,
            self.sums.value,
            n_iter,
            converged,
            self.distance,
            not self.sandwich.has_meat,
            self.sandwich,
            np.zeros_like(self.step) if self.at_rounding else self.step,
            aliased=none,
            separated=none,
            pearson=self.sums.pearson,
            n_flat=self.sums.n_flat,
        )


def flat_level(problem: Problem) -> float:
    """Rows whose loss has derivatives below this are predicted perfectly."""
    objective = problem.objective
    return (
        1e-7 * min(objective.typical_curvature, 1.0) * family_of(objective.model.loss).can_separate
    )


def sweep(
    problem: Problem, theta: Array, basis: Basis, *, meat: bool, last: Point | None = None
) -> CurvatureSums:
    """The sums at ``theta``. A quadratic loss reuses the last point's Hessian."""
    if (
        last is not None
        and last.basis is basis
        and family_of(problem.objective.model.loss).is_quadratic
    ):
        if not (meat or len(basis.replaced)):
            value, gradient = problem.loss_and_gradient(theta)
            sums = replace(last.sums, value=value, size=value, slope_square=2.0 * value)
            return replace(sums, gradient=gradient, pearson=np.nan, meat=None)
        sums = problem.curvature(theta, Request(basis, hessian=False, meat=meat))
        return replace(sums, hessian=last.sums.hessian, plain_diagonal=last.sums.plain_diagonal)
    return problem.curvature(theta, Request(basis, True, meat, flat_level(problem)))


def examine(problem: Problem, theta: Array, basis: Basis, sums: CurvatureSums) -> Point:
    """The point, from its sums in the basis."""
    objective, penalty = problem.objective, problem.objective.penalty
    bread = Bread.of(_hessian(problem, basis, sums), basis)
    dispersion = sums.slope_square / sums.curvature if sums.curvature > 0 else 1.0
    expected = dispersion / problem.n_effective
    sandwich = Sandwich(bread, expected)
    if sums.meat is not None:
        meat = centred_meat(sums.meat, sums.gradient)
        sandwich = Sandwich.of(bread, meat, _data_shares(problem, sums)[basis.free], expected)
    gradient = sums.gradient + basis.project(penalty.gradient(theta))
    whitened = bread.whiten(gradient)
    decrement = float(np.dot(whitened, whitened))

    # Both sides of these comparisons are changes in the predictor, times the curvature.
    predictor = np.dot(np.abs(theta), objective.term_sizes) + objective.moments.offset.rms()
    blur, residual = 16 * EPS * predictor * sums.curvature, np.sqrt(sums.slope_square)
    at_rounding = sums.curvature > 0 and (
        np.sqrt(decrement) * np.sqrt(sums.curvature) <= blur + 4 * EPS * residual
    )
    # A perfect fit has no standard errors to measure in.
    distance = 0.0 if at_rounding and residual <= blur else sandwich.distance(whitened)
    penalty_value = penalty.value(theta)
    return Point(
        theta,
        sums,
        sandwich,
        sums.value + penalty_value,
        8 * EPS * (sums.size + penalty_value + predictor * residual),
        gradient,
        -basis.expand(bread.root @ whitened),
        decrement,
        distance,
        bool(at_rounding),
    )


def _data_shares(problem: Problem, sums: CurvatureSums) -> Array:
    assert sums.plain_diagonal is not None
    ridge = problem.objective.penalty.ridge
    total = sums.plain_diagonal + ridge
    return np.asarray(
        np.divide(sums.plain_diagonal, total, out=np.ones_like(total), where=ridge > 0)
    )


def _hessian(problem: Problem, basis: Basis, sums: CurvatureSums) -> Array:
    assert sums.hessian is not None
    assert sums.plain_diagonal is not None
    objective = problem.objective
    hessian = basis.add_diagonal(sums.hessian, objective.penalty.ridge)
    # Where every row has gone flat, rounding error in the gradient must not set the step.
    floor = 1e-30 * objective.typical_curvature * objective.term_sizes**2
    if family_of(objective.model.loss).can_separate:
        floor = floor + 1e-15 * sums.plain_diagonal
    floor = np.where(objective.penalty.spared, floor, 0.0)
    np.fill_diagonal(hessian, np.maximum(hessian.diagonal(), floor[basis.free]))
    return hessian


def visit(problem: Problem, theta: Array, basis: Basis, *, meat: bool) -> Point:
    return examine(problem, theta, basis, sweep(problem, theta, basis, meat=meat))


def sharpened(problem: Problem, point: Point, *, meat: bool) -> Point:
    """The same point in a basis that rounding does not blur, and with the meat if asked."""
    for _ in range(_MOST_SHARPENINGS):
        if point.is_sharp and (point.sandwich.has_meat or not meat):
            break
        basis = point.sandwich.bread.sharper_basis()
        sums = sweep(problem, point.theta, basis, meat=meat, last=point)
        point = examine(problem, point.theta, basis, sums)
    return point
