"""L-BFGS-B on a problem, preconditioned by a sandwich."""

from __future__ import annotations

from parerm._sandwich import Bread, Sandwich
from parerm._solvers.lbfgs import Iterate, minimise
from parerm._solvers.point import examine
from parerm._solvers.problem import Problem
from parerm._solvers.rank import Rank
from parerm._typing import Array
from parerm.losses._family import family_of


def run_lbfgs(
    problem: Problem, start: Array, sandwich: Sandwich, tol: float, max_iter: int
) -> tuple[Iterate, int]:
    """Go on until the distance, as this sandwich estimates it, is at most ``tol``."""

    def distance(theta: Array, gradient: Array) -> float:
        estimate = sandwich.gradient_distance(gradient)
        problem.engine.meter.reached(theta, estimate)
        return estimate

    return minimise(problem.value_and_gradient, start, sandwich.bread, distance, tol, max_iter)


def gram_bread(problem: Problem, rank: Rank, bend: float) -> Bread:
    """The bread that F would have if every row's loss had this curvature."""
    assert rank.sums.hessian is not None
    ridge = problem.objective.penalty.ridge
    return Bread.of(rank.basis.add_diagonal(bend * rank.sums.hessian, ridge), rank.basis)


def approach(problem: Problem, rank: Rank, tol: float, max_iter: int) -> tuple[Array, int]:
    """Run from the null model, with the Gram matrix standing in for the Hessian."""
    objective, sums = problem.objective, rank.sums
    if family_of(objective.model.loss).is_quadratic:
        sandwich = examine(problem, objective.start, rank.basis, sums).sandwich
    else:
        bend = objective.typical_curvature
        dispersion = sums.slope_square / bend / problem.n_effective
        sandwich = Sandwich(gram_bread(problem, rank, bend), dispersion)
    # The null model's residuals overstate the standard errors, hence the margin.
    reached, n_iter = run_lbfgs(problem, objective.start, sandwich, 0.25 * tol, max_iter)
    return reached.theta, n_iter
