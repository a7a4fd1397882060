"""Steps, a distance and columns of the inverse Hessian, for models too wide for a matrix.

The intercept and the dense columns form a block, whose Hessian is kept exactly and eliminated.
Of the other terms only the diagonal is kept, and how factors nest. That cannot see every pair of
nearly equal columns, so the distance assumes that along some combination only the ridge curves F.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import linalg

from parerm._cached import cached_property
from parerm._design import Basis
from parerm._sandwich import factorise
from parerm._shard.sums import BlockSums, block_sums, hessian_product, hessian_products
from parerm._solvers.conjugate import ConjugateGradients, column_dots
from parerm._solvers.exact import ExactCurvature
from parerm._solvers.metrics import (
    BlockMetric,
    ClassMetric,
    FactorMetric,
    Metric,
    Secants,
    precondition,
    times,
)
from parerm._solvers.newton import Curvature
from parerm._solvers.outline import outlined
from parerm._solvers.problem import Goal, Outline, Point, Problem
from parerm._solvers.quadratic import ImplicitQuadratic
from parerm._solvers.route import Steps
from parerm._typing import Array

# L-BFGS needs no Hessian products, and solves a well-conditioned problem within these steps.
_QUASI_NEWTON_STEPS = 40
# The curvature changes most in the first steps, so their secants are dropped. From the null
# model, its diagonal is formed again too.
_FIRST_REFRESH = 3
# Under a weak ridge it goes on changing, for as long as the distance is this large.
_LATER_REFRESHES, _FAR = (8, 16, 28), 300.0
_FEWEST_ENTERING = 500
# A combination of columns with less than this share of their curvature is collinear, as in R.
_LEAST_CURVATURE = 1e-14
# L1 keeps coefficients small, so that flatter combinations cannot be many errors off.
_LEAST_CURVATURE_UNDER_L1 = 1e-10
MOST_PRODUCTS = 2000
# A variance this many times that of a term on its own is one that the rows do not bound.
_MOST_INFLATION = 1e10


@dataclass(frozen=True)
class Scales:
    """What the sums at one point give. The steps that follow share it, and what it has cached.

    Attributes
    ----------
    ridge : the penalty's, and a trace that keeps a step finite along collinear columns
    """

    problem: Problem
    outline: Outline
    sums: BlockSums
    diagonal: Array
    ridge: Array

    def eliminating(self, width: int, moving: Array) -> BlockMetric:
        """The metric on the moving coefficients, with the first few of the block eliminated."""
        shape, block = self.sums.hessian_diagonal.shape, self.outline.block[:width]
        columns, moving = self.sums.hessian_columns[..., :width], moving.reshape(shape)
        ridge, diagonal = (v.reshape(shape) for v in (self.ridge, self.diagonal))
        roots = np.zeros((shape[1], width, width))
        for k, root in enumerate(roots):
            own = np.ix_(*[moving[block, k]] * 2)
            hessian = columns[k, block] + np.diag(ridge[block, k])
            root[own] = linalg.solve_triangular(factorise(hessian[own]), np.eye(len(own[0])))
        explained = times(columns, roots)
        left = diagonal - np.einsum("otk,otk->to", explained, explained)
        scale = moving / np.sqrt(np.maximum(left, 1e-13 * diagonal) + ridge)
        scale[block] = 0.0
        return BlockMetric(block, roots, times(explained, roots.swapaxes(1, 2)), scale)

    @cached_property
    def base(self) -> BlockMetric:
        return self.eliminating(len(self.outline.block), self.problem.objective.free)

    @cached_property
    def metric(self) -> Metric:
        outline, objective, shape = self.outline, self.problem.objective, self.base.scale.shape
        metric: Metric = self.base
        ridge = self.ridge.reshape(shape)
        if outline.factors:
            hessian = self.sums.hessian_columns, self.diagonal.reshape(shape), ridge
            metric = FactorMetric.of(self.base, outline.factors, outline.nestings, *hessian)
        if objective.model.n_outputs == 1:
            return metric
        can_shift = (objective.free & (objective.penalty.ridge > 0)).reshape(shape).all(axis=1)
        return ClassMetric(metric, can_shift / np.sqrt(ridge.sum(axis=1)))

    @cached_property
    def fitted(self) -> Array:
        """With several outputs, a pinned one's gradient shows what the others share."""
        free = self.problem.objective.free.reshape(self.sums.hessian_diagonal.shape)
        return np.repeat(free.any(axis=1), self.problem.objective.model.n_outputs)

    @cached_property
    def smooth_distance(self) -> Callable[[Array], float]:
        return self.distance_on(self.fitted)

    @cached_property
    def likely_distance(self) -> Callable[[Array], float]:
        """By the meat's diagonal. That suits a point which is off by noise, as an average is."""
        return self.distance_on(self.fitted, assumes_worst=False)

    def distance_on(
        self, is_active: Array, *, assumes_worst: bool = True
    ) -> Callable[[Array], float]:
        """The distance, as a function of a subgradient."""
        objective, sums, q = self.problem.objective, self.sums, self.sums.hessian_diagonal.shape[1]
        if q == 1 and is_active is self.fitted:
            metric = self.base
        else:  # the block knows nothing of how the outputs depend on each other
            metric = self.eliminating(len(self.outline.block) if q == 1 else 1, is_active)
        variance = max(sums.means.dispersion / self.problem.n_effective, 1e-200)
        width, least_meat = len(metric.block), objective.meat_ridge * variance
        meat_roots = [
            factorise(root.T @ meat[:width, :width] @ root + least_meat * np.eye(width))
            for root, meat in zip(metric.roots, sums.meat_block, strict=True)
        ]
        weights, rest = np.zeros(len(is_active)), np.flatnonzero(metric.scale > 0)
        if len(rest):
            ridge, diagonal = objective.penalty.ridge[rest], self.diagonal[rest]
            own = 1.0 / np.square(metric.scale.ravel()[rest]) - self.ridge[rest]
            own = np.maximum(own, 1e-13 * diagonal)
            # The first factor bounds the error in F's own norm. Along a combination that only the
            # ridge curves, standard errors are smaller than that norm says, hence the second.
            n_used = max(np.count_nonzero(sums.hessian_diagonal.ravel()[rest] > 0), 1)
            flatness = np.minimum(ridge / own, 1.0) * np.minimum(ridge * n_used / own.sum(), 1.0)
            flatness = flatness if assumes_worst else np.ones(len(rest))
            is_smooth = objective.penalty.is_smooth
            least = _LEAST_CURVATURE if is_smooth else _LEAST_CURVATURE_UNDER_L1
            ratios = sums.meat_diagonal.ravel()[rest] / diagonal
            variances = own * np.maximum(ratios * np.maximum(flatness, least), 1e-16 * variance)
            weights[rest] = 1.0 / np.sqrt(variances)

        def distance(subgradient: Array) -> float:
            subgradient = subgradient if is_active.all() else np.where(is_active, subgradient, 0.0)
            others = metric.residual(subgradient).ravel()
            others *= weights
            pairs = zip(meat_roots, metric.of_block(subgradient).T, strict=True)
            in_block = [linalg.solve_triangular(root, own, "T") for root, own in pairs]
            return float(np.sqrt(np.square(in_block).sum() + np.dot(others, others)))

        return distance


@dataclass(frozen=True)
class ScaledPoint(Point):
    sums: BlockSums


def scaled_point(problem: Problem, theta: Array) -> Point:
    """With the sums for a new curvature from the same round. The problem must have its outline."""
    assert problem.outline is not None
    if problem.keeps_pearson:
        return problem.evaluate(theta)
    sums = problem.total_by_term("diagonals", block_sums, theta, problem.outline.block, True)
    assert sums.gradient is not None
    return ScaledPoint(theta, sums.value, sums.gradient, sums)


@dataclass(frozen=True, kw_only=True)
class WideCurvature(Curvature):
    kind = Steps.NEWTON_CG

    scales: Scales
    secants: Secants = Secants()

    @classmethod
    def at(cls, problem: Problem, goal: Goal, point: Point) -> WideCurvature:
        problem = outlined(problem)
        objective, outline, penalty = problem.objective, problem.outline, problem.objective.penalty
        assert outline is not None
        if isinstance(point, ScaledPoint):
            sums = point.sums
        else:
            sums = problem.total_by_term("diagonals", block_sums, point.theta, outline.block)
        diagonal = sums.hessian_diagonal.ravel() + 1e-30 * objective.typical_diagonal
        damping = np.zeros(sums.hessian_diagonal.shape)
        if not penalty.is_smooth:
            # Until the right terms are found, there may be more of them than the rows determine.
            gradient = point.gradient + penalty.gradient(point.theta)
            subgradient = penalty.subgradient(point.theta, gradient)[objective.free]
            squares = np.sum(np.square(subgradient) / diagonal[objective.free])
            damping += min(np.sqrt(squares / max(sums.means.dispersion, 1e-200)), 1.0)
            damping[outline.block] = 0.0
        ridge = penalty.ridge + (damping.ravel() + _LEAST_CURVATURE) * diagonal
        scales = Scales(problem, outline, sums, diagonal, ridge)
        state: Any = {"means": sums.means, "diagonal": diagonal, "scales": scales}
        return cls(problem=problem, goal=goal, point=point, **state)

    @property
    def metric(self) -> Metric:
        return self.scales.metric

    @cached_property
    def _gradient(self) -> Array:
        return super().smooth_gradient(self.point)

    def smooth_gradient(self, point: Point) -> Array:
        return self._gradient if point is self.point else super().smooth_gradient(point)

    def _takes_secants(self, n_steps: int) -> bool:
        return self.problem.objective.penalty.is_smooth and n_steps < _QUASI_NEWTON_STEPS

    def _working_set(self) -> Array:
        """The coefficients that a step may move. Under L1, their number at most doubles."""
        objective, theta = self.problem.objective, self.point.theta
        if objective.penalty.is_smooth:
            return objective.free
        is_in = ~objective.penalty.at_kink(theta)
        urgency = np.where(is_in, 0.0, np.square(self.subgradient(self.point)) / self.diagonal)
        is_in[np.argsort(-urgency)[: max(np.count_nonzero(is_in), _FEWEST_ENTERING)]] = True
        return np.asarray(is_in & objective.free)

    def step(self) -> Array:
        problem, theta, scales = self.problem, self.point.theta, self.scales
        if self._takes_secants(self.n_steps):
            return -self.secants.solve(self._gradient, self.metric)

        def metric(moving: Array) -> Metric:
            if problem.objective.penalty.is_smooth:
                return self.metric
            # Long steps along the factors' flat directions would only cross many kinks.
            return scales.eliminating(len(scales.outline.block), moving)

        def product(vector: Array) -> Array:
            of_loss = problem.total_by_term("Hessian product", hessian_product, theta, vector)
            return np.asarray(of_loss + scales.ridge * vector)

        model = ImplicitQuadratic(product, metric, problem.objective.penalty, self._working_set())
        enough = 0.3 * self.goal.tol / self.distance if self.distance else 1.0
        return model.minimiser(theta, self._gradient, enough) - theta

    def shortened(self, length: float, trial: Point) -> float:
        """To where the derivative would vanish, if F is near a parabola. That takes no round."""
        is_finite = np.isfinite(trial.loss) and np.isfinite(trial.gradient).all()
        if self._takes_secants(self.n_steps) and is_finite:
            ends = (self.point, trial)
            before, after = (np.dot(self.smooth_gradient(end), self._step) for end in ends)
            if 0 < -0.5 * before < after <= -20.0 * before:
                return float(length * before / (before - after))
        return super().shortened(length, trial)

    def distance_of(self, point: Point) -> float:
        penalty, subgradient = self.problem.objective.penalty, self.subgradient(point)
        if penalty.is_smooth:
            return self.scales.smooth_distance(subgradient)
        is_active = self.scales.fitted & penalty.active(point.theta, subgradient)
        return self.scales.distance_on(is_active)(subgradient)

    @property
    def _starts_afresh(self) -> bool:
        """Whether the next point gets a new curvature, and no secants."""
        n_steps, is_cold = self.n_steps + 1, self.problem.objective.warm is None
        return not self._takes_secants(n_steps) or (n_steps == _FIRST_REFRESH and is_cold)

    @property
    def _rescales(self) -> bool:
        """Whether it gets a new curvature, and keeps the secants."""
        return self.n_steps + 1 in _LATER_REFRESHES and self.distance > _FAR

    def evaluate(self, theta: Array) -> Point:
        is_due = self._starts_afresh or self._rescales
        return scaled_point(self.problem, theta) if is_due else self.problem.evaluate(theta)

    def updated(self, point: Point) -> Curvature:
        here = replace(self, point=point, is_stale=True, n_steps=self.n_steps + 1)
        if self._starts_afresh:
            return replace(WideCurvature.at(self.problem, self.goal, point), n_steps=here.n_steps)
        if here.n_steps == _FIRST_REFRESH:
            return replace(here, secants=Secants())
        step, change = point.theta - self.point.theta, here._gradient - self._gradient
        here = replace(here, secants=self.secants.plus(step, change))
        return here._rescaled(point) if self._rescales else here

    def _rescaled(self, point: Point) -> WideCurvature:
        fresh = WideCurvature.at(self.problem, self.goal, point)
        return replace(fresh, secants=self.secants, n_steps=self.n_steps)

    def confirmed(self) -> Curvature:
        return self.refreshed(self.point) if self.is_stale or self.goal.needs_sandwich else self

    def refreshed(self, point: Point) -> Curvature:
        problem, goal = self.problem, self.goal
        if goal.needs_sandwich:
            basis = Basis.identity(problem.objective.free)
            return ExactCurvature.at(problem, goal, point.theta, basis, meat=True).confirmed()
        return self._rescaled(point)

    def fallback(self) -> Curvature | None:
        if self.n_steps >= _QUASI_NEWTON_STEPS:
            return None
        fresh = WideCurvature.at(self.problem, self.goal, self.point)
        return replace(fresh, n_steps=_QUASI_NEWTON_STEPS)


@dataclass(frozen=True)
class InverseColumns:
    """H^-1 C, and masks of the columns that do not exist and that were not reached."""

    columns: Array
    is_unbounded: Array
    is_unfinished: Array


def inverse_columns(problem: Problem, theta: Array, contrasts: Array, tol: float) -> InverseColumns:
    """By conjugate gradients, in which all columns share their rounds."""
    problem = outlined(problem)
    objective, point = problem.objective, Point(theta, np.nan, np.zeros(len(theta)))
    metric = WideCurvature.at(problem, Goal(tol=tol, max_iter=0), point).metric
    ridge, free = objective.penalty.ridge[:, None], objective.free[:, None]

    is_open = np.ones(contrasts.shape[1], dtype=bool)

    def product(directions: Array) -> Array:
        products, moves = np.zeros_like(directions), np.ascontiguousarray(directions[:, is_open])
        of_loss = problem.total("Hessian products", hessian_products, theta, moves)
        products[:, is_open] = (of_loss + ridge * moves) * free
        return products

    def preconditioned(residuals: Array) -> Array:
        pairs = zip(residuals.T, is_open, strict=True)
        return np.column_stack([precondition(metric, r) if own else 0.0 * r for r, own in pairs])

    solver = ConjugateGradients(contrasts * free, product, preconditioned)
    # A residual bounds the error only up to the condition number, so it must be far under tol.
    targets = solver.squares * max((1e-4 * min(tol, 0.01)) ** 2, 1e-22)
    alone = column_dots(contrasts, contrasts / (objective.typical_diagonal[:, None] + ridge))
    is_open &= solver.squares > targets
    is_unbounded = np.zeros_like(is_open)
    for _ in range(MOST_PRODUCTS):
        if not is_open.any():
            break
        is_unbounded |= is_open & (solver.step(is_open) == 0)
        is_unbounded |= column_dots(contrasts, solver.solution) > _MOST_INFLATION * alone
        is_open &= (solver.squares > targets) & ~is_unbounded
    return InverseColumns(solver.solution, is_unbounded, is_open)
