"""The minimiser of one shard's own objective."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from parerm._shard.moments import measure
from parerm._shard.rows import Shard
from parerm._solvers.objective import Objective, lacks_intercept
from parerm._solvers.problem import Goal, Problem, Solution
from parerm._solvers.route import choose_route
from parerm._solvers.start import find_start
from parerm._typing import Array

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


@dataclass
class NoLocalMinimiserError(Exception):
    """Some shards, by position, have no unique minimiser."""

    flaws: dict[int, Flaw]


@dataclass(frozen=True)
class Round:
    """The shards' fits, and the mean that is made of them.

    Attributes
    ----------
    stage : that mean in words, for the report
    correction : what was added to it against its bias, if anything
    """

    fits: list[LocalFit]
    theta: Array
    stage: str
    correction: Array | None = None

    @classmethod
    def of(cls, fits: list[LocalFit]) -> Round:
        shares = np.array([fit.weight for fit in fits]) / sum(fit.weight for fit in fits)
        return cls(fits, shares @ np.array([fit.theta for fit in fits]), "their mean")


def sound_fits(results: Sequence[LocalFit | Flaw | None]) -> list[LocalFit]:
    flaws = {k: result for k, result in enumerate(results) if isinstance(result, Flaw)}
    if flaws:
        raise NoLocalMinimiserError(flaws)
    return [result for result in results if isinstance(result, LocalFit)]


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
    solution = _solve(problem, Goal(tol=own_tol, max_iter=_MOST_STEPS))
    if isinstance(solution, Flaw):
        return replace(solution, term_means=measure(shard).terms.mean)
    if solution.separated.any():
        return Flaw(len(shard), separated=solution.separated)
    return LocalFit(shard.weight, solution.theta, solution.remainder, solution.converged)


def _solve(problem: Problem, goal: Goal) -> Solution | Flaw:
    start = find_start(problem, choose_route(problem, "local"), needs_gram=True)
    if start.aliased.any():
        return Flaw(problem.n_rows, aliased=start.aliased)
    point, n_iter = start.run_lbfgs(0.7 * goal.tol, _MOST_LBFGS_STEPS)
    # The Newton loop confirms the point, and takes over where L-BFGS-B fell short.
    return start.curvature(goal, point).solved(max(n_iter, 1))
