"""The covariances. Each is the same bread around another meat."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from parerm._shard.meats import Whitening, cluster_meat, cluster_scores, leverage_meat
from parerm._solvers.problem import Problem, Solution
from parerm._text import counted
from parerm._typing import Array
from parerm._warnings import warn

_LEVERAGE_POWERS = {"HC2": 0.5, "HC3": 1.0}


@dataclass(frozen=True)
class Covariance:
    """Attributes
    ----------
    root : L, in centred coordinates, with covariance L L'
    gap : the trace of H^-1 M, which estimates test loss less training loss
    """

    root: Array
    gap: float
    n_clusters: int | None


def estimate_covariance(
    problem: Problem,
    solution: Solution,
    cov_type: str,
    dispersion: float | None,
    has_clusters: bool,
) -> Covariance:
    sandwich, objective = solution.sandwich, problem.objective
    assert sandwich is not None
    assert isinstance(sandwich.meat, np.ndarray)
    n, whitener = objective.moments.targets.n_observations, sandwich.bread.whitener
    freedom = n - solution.n_fitted(objective)
    if freedom <= 0 and cov_type in ("HC1", "cluster", "model"):
        raise ValueError(
            f'cov_type="{cov_type}" needs more rows than terms, and there are {n:,.0f} rows for '
            f"{counted(solution.n_fitted(objective), 'term')}."
        )
    meat = plain = sandwich.meat
    n_clusters = None
    if has_clusters:
        plain, n_clusters = _clustered(problem, _whitening(problem, solution))
    if cov_type == "cluster":
        assert n_clusters is not None
        meat = plain * (n_clusters / (n_clusters - 1) * (n - 1) / freedom)
    elif cov_type == "HC1":
        meat = meat * (n / freedom)
    elif cov_type in _LEVERAGE_POWERS:
        meat = _leverage_adjusted(problem, _whitening(problem, solution), cov_type)
    elif cov_type == "model":
        assert dispersion is not None
        information = np.eye(len(meat)) - (whitener.T * objective.penalty.ridge) @ whitener
        meat = information * (dispersion / objective.model.total_weight)
    return Covariance(sandwich.bread.around(meat), float(plain.trace()), n_clusters)


def _whitening(problem: Problem, solution: Solution) -> Whitening:
    assert solution.sandwich is not None
    bread, theta = solution.sandwich.bread, solution.theta
    penalty_pull = bread.to_whitened(problem.objective.penalty.gradient(theta))
    mean_gradient = -bread.from_coefficients(solution.remainder) - penalty_pull
    return Whitening(problem.objective.model, theta, bread.whitener, mean_gradient)


def _leverage_adjusted(problem: Problem, at: Whitening, cov_type: str) -> Array:
    sums = problem.engine.total("leverages", leverage_meat, at, _LEVERAGE_POWERS[cov_type])
    if sums.count:
        warn(
            f"{cov_type} is undefined for {counted(sums.count, 'row')} with a leverage of 1, such "
            "as the only row of a level. They add nothing to the covariance, so the errors of "
            "the terms that rest on them alone are too small."
        )
    return sums.outer


def _clustered(problem: Problem, at: Whitening) -> tuple[Array, int]:
    sums = problem.engine.exchange(
        "clusters", cluster_scores, (at.model, at.theta), cluster_meat, (at,)
    )
    if sums.count < 2:
        raise ValueError("All rows are in one cluster, and clustered errors need at least two.")
    return sums.outer, sums.count
