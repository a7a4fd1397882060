"""Steps, a distance and columns of the inverse Hessian, for models too wide for a matrix.

The intercept and the dense columns form a block, whose Hessian is kept exactly and eliminated.
Of the other terms only the diagonal is kept. That cannot see two columns that are nearly equal,
so the distance assumes the worst: along some combination of the terms, only the ridge curves F.
"""

from __future__ import annotations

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
from parerm._solvers.metrics import BlockMetric, Secants, precondition
from parerm._solvers.newton import Curvature
from parerm._solvers.problem import Goal, Point, Problem
from parerm._solvers.quadratic import ImplicitQuadratic
from parerm._solvers.route import Steps
from parerm._typing import Array

_MOST_BLOCK_TERMS = 128
_MOST_BLOCK_CELLS = 4e6
# L-BFGS needs no Hessian products, and solves a well-conditioned problem within these steps.
_QUASI_NEWTON_STEPS = 40
# The curvature changes most in the first steps from the null model.
_FIRST_REFRESH = 3
_FEWEST_ENTERING = 500
# A combination of columns with less than this share of their curvature is collinear, as in R.
_LEAST_CURVATURE = 1e-14
# L1 keeps coefficients small, so that flatter combinations cannot be many errors off.
_LEAST_CURVATURE_UNDER_L1 = 1e-10
MOST_PRODUCTS = 2000
# A variance this many times that of a term on its own is one that the rows do not bound.
_MOST_INFLATION = 1e10


@dataclass(frozen=True, kw_only=True)
class WideCurvature(Curvature):
    kind = Steps.NEWTON_CG

    block: Array
    sums: BlockSums
    secants: Secants = Secants()

    @classmethod
    def at(cls, problem: Problem, goal: Goal, point: Point) -> WideCurvature:
        objective = problem.objective
        is_full = objective.moments.is_dense | (objective.moments.typical != 0)
        most = min(_MOST_BLOCK_TERMS, int(_MOST_BLOCK_CELLS // len(objective.free)))
        # No ridge bounds the error of an unpenalised term, so those come first.
        is_unpenalised = objective.penalty.unpenalised[:: objective.model.n_outputs].copy()
        is_unpenalised[0] = False
        is_unpenalised &= is_unpenalised.sum() <= most
        wanted = np.append(
            np.flatnonzero(is_unpenalised), np.flatnonzero(is_full & ~is_unpenalised)
        )
        block = np.append(0, np.sort(wanted[:most]))
        sums = problem.total("diagonals", block_sums, point.theta, block)
        diagonal = sums.hessian_diagonal.ravel() + 1e-30 * objective.typical_diagonal
        state: Any = {"means": sums.means, "diagonal": diagonal, "block": block, "sums": sums}
        return cls(problem=problem, goal=goal, point=point, **state)

    @cached_property
    def metric(self) -> BlockMetric:
        return self.eliminating(len(self.block), self.problem.objective.free)

    def eliminating(self, width: int, moving: Array) -> BlockMetric:
        """The metric on the moving coefficients, with the first few of the block eliminated."""
        shape, block = self.sums.hessian_diagonal.shape, self.block[:width]
        columns, moving = self.sums.hessian_columns[..., :width], moving.reshape(shape)
        ridge, diagonal = (v.reshape(shape) for v in (self._ridge, self.diagonal))
        roots = np.zeros((shape[1], width, width))
        for k, root in enumerate(roots):
            own = np.ix_(*[moving[block, k]] * 2)
            hessian = columns[k, block] + np.diag(ridge[block, k])
            root[own] = linalg.solve_triangular(factorise(hessian[own]), np.eye(len(own[0])))
        explained = columns @ roots
        left = diagonal - np.square(explained).sum(axis=2).T
        scale = moving / np.sqrt(np.maximum(left, 1e-13 * diagonal) + ridge)
        scale[block] = 0.0
        return BlockMetric(block, roots, explained @ roots.swapaxes(1, 2), scale)

    @cached_property
    def _ridge(self) -> Array:
        """The penalty's, and a trace that keeps a step finite along collinear columns."""
        penalty = self.problem.objective.penalty
        damping = np.zeros(self.sums.hessian_diagonal.shape)
        if not penalty.is_smooth:
            # Until the right terms are found, there may be more of them than the rows determine.
            subgradient = self.subgradient(self.point)[self.problem.objective.free]
            squares = np.sum(np.square(subgradient) / self.diagonal[self.problem.objective.free])
            damping += min(np.sqrt(squares / max(self.means.dispersion, 1e-200)), 1.0)
            damping[self.block] = 0.0
        return np.add(penalty.ridge, (damping.ravel() + _LEAST_CURVATURE) * self.diagonal)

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
        problem, theta = self.problem, self.point.theta
        if problem.objective.penalty.is_smooth and self.n_steps < _QUASI_NEWTON_STEPS:
            return -self.secants.solve(self.smooth_gradient(self.point), self.metric)
        model = ImplicitQuadratic(
            product=lambda v: (
                problem.total("Hessian product", hessian_product, theta, v) + self._ridge * v
            ),
            metric=lambda moving: self.eliminating(len(self.block), moving),
            penalty=problem.objective.penalty,
            free=self._working_set(),
        )
        enough = 0.3 * self.goal.tol / self.distance if self.distance else 1.0
        return model.minimiser(theta, self.smooth_gradient(self.point), enough) - theta

    def distance_of(self, point: Point) -> float:
        objective, sums = self.problem.objective, self.sums
        (n_terms, q), subgradient = sums.hessian_diagonal.shape, self.subgradient(point)
        # With several outputs, a pinned one's gradient shows what the others share.
        is_active = np.repeat(objective.free.reshape(n_terms, q).any(axis=1), q)
        is_active &= objective.penalty.active(point.theta, subgradient)
        # The block knows nothing of how the outputs depend on each other.
        metric = self.eliminating(len(self.block) if q == 1 else 1, is_active)
        subgradient, block = np.where(is_active, subgradient, 0.0), metric.block
        variance = max(self.means.dispersion / self.problem.n_effective, 1e-200)
        in_block, squares = metric.to_whitened(subgradient).reshape(n_terms, q)[block], 0.0
        for k, root in enumerate(metric.roots):
            meat = root.T @ sums.meat_block[k, : len(block), : len(block)] @ root
            meat_root = factorise(meat + objective.meat_ridge * variance * np.eye(len(block)))
            squares += np.square(linalg.solve_triangular(meat_root, in_block[:, k], "T")).sum()
        rest = np.flatnonzero(metric.scale)
        if len(rest):
            ridge, diagonal = objective.penalty.ridge[rest], self.diagonal[rest]
            own = np.maximum(metric.scale.ravel()[rest] ** -2 - self._ridge[rest], 1e-13 * diagonal)
            # The first factor bounds the error in F's own norm. Along a combination that only the
            # ridge curves, standard errors are smaller than that norm says, hence the second.
            flatness = np.minimum(ridge / own, 1.0) * np.minimum(ridge / own.mean(), 1.0)
            is_smooth = objective.penalty.is_smooth
            least = _LEAST_CURVATURE if is_smooth else _LEAST_CURVATURE_UNDER_L1
            ratios = sums.meat_diagonal.ravel()[rest] / diagonal
            variances = own * np.maximum(ratios * np.maximum(flatness, least), 1e-16 * variance)
            squares += np.sum(np.square(metric.residual(subgradient).ravel()[rest]) / variances)
        return float(np.sqrt(squares))

    def updated(self, point: Point) -> Curvature:
        n_steps = self.n_steps + 1
        is_smooth = self.problem.objective.penalty.is_smooth
        if not is_smooth or n_steps >= _QUASI_NEWTON_STEPS or n_steps == _FIRST_REFRESH:
            return replace(WideCurvature.at(self.problem, self.goal, point), n_steps=n_steps)
        change = self.smooth_gradient(point) - self.smooth_gradient(self.point)
        secants = self.secants.plus(point.theta - self.point.theta, change)
        return replace(self, point=point, secants=secants, is_stale=True, n_steps=n_steps)

    def confirmed(self) -> Curvature:
        return self.refreshed(self.point) if self.is_stale or self.goal.needs_sandwich else self

    def refreshed(self, point: Point) -> Curvature:
        problem, goal = self.problem, self.goal
        if goal.needs_sandwich:
            basis = Basis.identity(problem.objective.free)
            return ExactCurvature.at(problem, goal, point.theta, basis, meat=True).confirmed()
        fresh = WideCurvature.at(problem, goal, point)
        return replace(fresh, secants=self.secants, n_steps=self.n_steps)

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
