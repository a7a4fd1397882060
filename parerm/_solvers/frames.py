"""The metric of ADMM's quadratic term, and the L1 prox in it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from parerm._design import Basis
from parerm._penalty import soft_threshold
from parerm._sandwich import Bread
from parerm._solvers.consensus import Consensus, Frame
from parerm._solvers.lbfgs import Metric
from parerm._solvers.orthants import minimise_quadratic
from parerm._solvers.problem import Problem
from parerm._solvers.secant import Curvature, DiagonalCurvature, DiagonalMetric, FullCurvature
from parerm._typing import Array

_RELAXATION = 1.6


@dataclass(frozen=True)
class _Matrix:
    whitener: Array

    def to_coefficients(self, whitened: Array) -> Array:
        return np.asarray(np.dot(self.whitener, whitened))

    def to_whitened(self, gradient: Array) -> Array:
        return np.asarray(np.dot(gradient, self.whitener))


@dataclass(frozen=True)
class _Scaling:
    scale: Array | float

    def to_coefficients(self, whitened: Array) -> Array:
        return np.multiply(self.scale, whitened)

    to_whitened = to_coefficients


def begin(problem: Problem, theta: Array, guide: Bread | Curvature, rho: float | None) -> Consensus:
    """ADMM from ``theta``: in the guide's metric, or with a number for rho in the user's units."""
    objective, lasso = problem.objective, problem.objective.penalty.lasso
    model, ridge, free = objective.model, objective.penalty.smooth, objective.free
    hessian = None
    if isinstance(guide, FullCurvature):
        # Collinear columns leave the Hessian singular, and a metric must not be.
        hessian = guide.hessian + np.diag(ridge.ridge + 1e-4 * guide.hessian.diagonal())
        basis = Basis.identity(free)
        guide = Bread.of(basis.restrict(hessian), basis)
    natural: Metric
    if isinstance(guide, Bread):
        natural = _Matrix(guide.whitener)
    else:
        assert isinstance(guide, DiagonalCurvature)
        natural = guide.metric(ridge)

    if rho is None:
        frame = Frame(model, ridge, theta, natural, _Scaling(np.sqrt(0.5)))
    else:
        tilt = -np.outer(model.centre, np.ones(model.n_outputs))
        plain = DiagonalMetric(free / np.sqrt(rho), tilt)
        frame = Frame(model, ridge, theta, plain, _preconditioner(plain, natural, free))

    def shrink(position: Array) -> tuple[Array, Array]:
        target, metric = frame.theta(position), frame.metric
        if lasso is None:
            return position, target
        if isinstance(metric, DiagonalMetric):
            cut = target - soft_threshold(target, lasso * metric.scale**2)
            position = position - cut / np.where(free, metric.scale, 1.0)
            return position, np.where((cut == target) & (lasso > 0), 0.0, frame.theta(position))
        assert hessian is not None
        assert isinstance(guide, Bread)
        shrunk = minimise_quadratic(hessian, hessian @ (theta - target), theta, lasso, free)
        return guide.from_coefficients(shrunk - theta), shrunk

    is_tuned = rho is None
    return Consensus(problem, frame, shrink, _RELAXATION if is_tuned else 1.0, warm_duals=is_tuned)


def _preconditioner(plain: DiagonalMetric, natural: Metric, free: Array) -> Metric:
    """Whitens H + rho I, so that the local solves are quick whatever rho is."""
    if isinstance(natural, DiagonalMetric):
        ratio = plain.scale / np.where(free, natural.scale, 1.0)
        return _Scaling(1.0 / np.sqrt(1.0 + ratio**2))
    assert isinstance(natural, _Matrix)
    columns = np.column_stack([plain.to_coefficients(unit) for unit in np.eye(len(free))])
    root = np.linalg.solve(natural.whitener[free], columns[free])
    return _Matrix(np.linalg.inv(np.linalg.qr(np.vstack([root, np.eye(len(free))]), mode="r")))
