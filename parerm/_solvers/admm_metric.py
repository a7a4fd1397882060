"""The metric of ADMM's quadratic term, and the L1 prox in it."""

from __future__ import annotations

import numpy as np

from parerm._sandwich import Bread
from parerm._solvers.consensus import Consensus, LocalProblem
from parerm._solvers.curvature import Curvature
from parerm._solvers.metrics import BlockMetric, DiagonalMetric, MatrixMetric, Metric
from parerm._solvers.proximal import ProximalCurvature
from parerm._solvers.quadratic import minimise_quadratic
from parerm._solvers.wide import WideCurvature
from parerm._typing import Array

_RELAXATION = 1.6


def begin(here: Curvature, natural: Metric, theta: Array, rho: float | None) -> Consensus:
    """ADMM from ``theta``: in the natural metric, or with a number for rho in the user's units."""
    objective, penalty = here.problem.objective, here.problem.objective.penalty
    model, free, q = objective.model, objective.free, objective.model.n_outputs
    if isinstance(natural, Bread):
        natural = MatrixMetric(natural.whitener)
    elif isinstance(here, WideCurvature) and (not penalty.is_smooth or rho is not None):
        natural = here.eliminating(1, free)  # the prox needs each penalised term by itself
    metric: Metric = natural
    preconditioner: Metric = DiagonalMetric(np.sqrt(0.5))
    if rho is not None:
        scale = (free / np.sqrt(rho)).reshape(-1, q)
        roots, slopes = scale[0].reshape(q, 1, 1).copy(), np.tile(-model.centre[:, None], (q, 1, 1))
        scale[0] = 0.0
        metric = BlockMetric(np.zeros(1, dtype=np.intp), roots, slopes, scale)
        preconditioner = _preconditioner(metric, natural, free)
    local = LocalProblem(model, penalty.smooth, theta, metric, preconditioner)

    def shrink(position: Array) -> tuple[Array, Array]:
        target = local.theta(position)
        if penalty.is_smooth:
            return position, target
        if isinstance(metric, BlockMetric):
            scale = metric.scale.ravel()
            shrunk = penalty.prox(target, scale**2)
            position = position - (target - shrunk) / np.where(scale > 0, scale, 1.0)
            return position, np.where(penalty.at_kink(shrunk), shrunk, local.theta(position))
        assert isinstance(here, ProximalCurvature)
        hessian = here.damped_hessian
        shrunk = minimise_quadratic(hessian, hessian @ (theta - target), theta, penalty, free)
        return here.metric.from_coefficients(shrunk - theta), shrunk

    relaxation = _RELAXATION if rho is None else 1.0
    return Consensus(here.problem, local, shrink, relaxation, warm_duals=rho is None)


def _preconditioner(plain: BlockMetric, natural: Metric, free: Array) -> Metric:
    """Whitens H + rho I, so that the local solves are quick whatever rho is."""
    if isinstance(natural, BlockMetric):
        ours, theirs = (np.append(m.roots, m.scale[1:]) for m in (plain, natural))
        return DiagonalMetric(1.0 / np.sqrt(1.0 + (ours / np.where(free, theirs, 1.0)) ** 2))
    assert isinstance(natural, MatrixMetric)
    columns = np.column_stack([plain.to_coefficients(unit) for unit in np.eye(len(free))])
    root = np.linalg.solve(natural.whitener[free], columns[free])
    upper = np.linalg.qr(np.vstack([root, np.eye(len(free))]), mode="r")
    return MatrixMetric(np.linalg.inv(upper))
