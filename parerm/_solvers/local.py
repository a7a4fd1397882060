"""The minimiser of one shard's own objective."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from parerm._shard.moments import measure
from parerm._shard.rows import Shard
from parerm._solvers.newton import descend
from parerm._solvers.pilot import take_pilot
from parerm._solvers.point import visit
from parerm._solvers.problem import Goal, Objective, Problem, Solution
from parerm._solvers.quasi_newton import approach
from parerm._solvers.rank import find_rank
from parerm._solvers.refine import follow_pilot
from parerm._typing import Array
from parerm.losses._family import family_of

_MOST_LBFGS_STEPS = 60
_MOST_STEPS = 160


@dataclass(frozen=True)
class Flaw:
    """Why a shard has no unique minimiser. Returned as data, to be worded on the driver.

    Attributes
    ----------
    only_target : the one value of the target, if that is the cause
    absent_class : a class that no row has, if that is
    aliased, separated : the coefficients that the shard cannot determine, as masks
    term_means : where terms are aliased, their means, which show the levels that are absent
    """

    n_rows: int
    only_target: float | None = None
    absent_class: int | None = None
    aliased: Array | None = None
    separated: Array | None = None
    term_means: Array | None = None


@dataclass(frozen=True)
class LocalFit:
    weight: float
    theta: Array
    remainder: Array
    converged: bool


def fit_shard(shard: Shard, objective: Objective, tol: float) -> LocalFit | Flaw | None:
    """Minimise to about ``tol`` of the pooled fit's standard errors. None for an empty shard."""
    if not len(shard):
        return None
    if lacks_intercept(objective, shard.target):
        if shard.target.min() == shard.target.max():
            return Flaw(len(shard), only_target=float(shard.target[0]))
        absent = np.setdiff1d(np.arange(objective.model.n_outputs), shard.target)
        return Flaw(len(shard), absent_class=int(absent[0]))
    problem = Problem.local(objective, shard)
    own_tol = tol * np.sqrt(min(problem.n_effective / objective.moments.n_effective, 1.0))
    solution = _solve(problem, Goal(own_tol, _MOST_STEPS, exact=False))
    if isinstance(solution, Flaw):
        return replace(solution, term_means=measure(shard).terms.mean)
    if solution.separated.any():
        return Flaw(len(shard), separated=solution.separated)
    return LocalFit(shard.weight, solution.theta, solution.remainder, solution.converged)


def lacks_intercept(objective: Objective, target: Array) -> bool:
    """Whether these targets send the intercept to infinity, whatever the penalty."""
    q = objective.model.n_outputs
    if not objective.free[:q].any():
        return False
    if q > 1:
        return not np.bincount(target.astype(np.intp), minlength=q).all()
    if target.min() < target.max():
        return False
    with np.errstate(divide="ignore"):
        return not np.isfinite(family_of(objective.model.loss).link(target[:1])).all()


def _solve(problem: Problem, goal: Goal) -> Solution | Flaw:
    is_quadratic = family_of(problem.objective.model.loss).is_quadratic
    pilot = None if is_quadratic else take_pilot(problem)
    if pilot is not None and pilot.sandwich is not None:
        return follow_pilot(problem, pilot, goal)
    rank = find_rank(problem, problem.objective.start)
    if rank.aliased.any():
        return Flaw(problem.n_rows, aliased=rank.aliased)
    theta, n_iter = approach(problem, rank, goal.tol, _MOST_LBFGS_STEPS)
    # Exact sums confirm the point, and take over where L-BFGS-B fell short.
    point = visit(problem, theta, rank.basis, meat=not is_quadratic)
    return descend(problem, point, goal, max(n_iter, 1))
