"""The covariances. Each is the same bread around another meat."""

from dataclasses import dataclass

import numpy as np

from parerm._inference.cov_types import COV_TYPES
from parerm._inference.effective_counts import effective_counts
from parerm._shard.meats import Whitening, cluster_meat, cluster_scores, leverage_meat
from parerm._solvers.problem import Problem, Solution
from parerm._text import counted
from parerm._typing import Array
from parerm._warnings import StandardErrorWarning, warn
from parerm.losses._family import family_of


@dataclass(frozen=True)
class Covariance:
    """The covariance, and what comes from the same meat.

    Attributes
    ----------
    root : L, in centred coordinates, with covariance L L'
    gap : the trace of H^-1 M, which estimates test loss less training loss
    counts : the rows or clusters that each coefficient's error rests on, if it is a sandwich's
    """

    root: Array
    gap: float
    n_clusters: int | None
    counts: Array | None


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
    kind, residual_df = COV_TYPES[cov_type], n - solution.n_fitted(objective)
    if residual_df <= 0 and (kind.correction or kind.meat == "information"):
        raise ValueError(
            f'cov_type="{cov_type}" needs more rows than terms, and there are {n:,.0f} rows for '
            f"{counted(solution.n_fitted(objective), 'term')}."
        )
    _warn_of_few_curved_rows(problem, solution)
    meat = uncorrected = sandwich.meat
    n_clusters = None
    if has_clusters:
        uncorrected, n_clusters = _clustered(problem, _whitening(problem, solution))
    if kind.meat == "clusters":
        meat = uncorrected
    elif kind.meat == "leverages":
        meat = _leverage_adjusted(problem, _whitening(problem, solution), cov_type)
    elif kind.meat == "information":
        assert dispersion is not None
        information = np.eye(len(meat)) - (whitener.T * objective.penalty.ridge) @ whitener
        meat = information * (dispersion / objective.model.total_weight)
    if kind.correction:
        meat = meat * kind.correction(n, residual_df, n_clusters or 0)
    counts = None
    if kind.meat != "information":
        counts = effective_counts(problem, solution, n_clusters if kind.needs_clusters else None)
    return Covariance(sandwich.bread.around(meat), float(uncorrected.trace()), n_clusters, counts)


def _warn_of_few_curved_rows(problem: Problem, solution: Solution) -> None:
    n_curved, objective = problem.n_rows - solution.n_flat, problem.objective
    is_few = n_curved < min(10 * solution.n_fitted(objective), problem.n_rows / 2)
    if is_few and not family_of(objective.model.loss).is_likelihood:
        warn(
            f"The loss has curvature on only {n_curved:,} of {problem.n_rows:,} rows, so the "
            "standard errors cannot be trusted. Huber's delta is in the target's units: set it to "
            "about 1.3 times the spread of the residuals.",
            StandardErrorWarning,
        )


def _whitening(problem: Problem, solution: Solution) -> Whitening:
    assert solution.sandwich is not None
    bread, theta = solution.sandwich.bread, solution.theta
    penalty_gradient = bread.to_whitened(problem.objective.penalty.gradient(theta))
    mean_gradient = -bread.from_coefficients(solution.remainder) - penalty_gradient
    return Whitening(problem.objective.model, theta, bread.whitener, mean_gradient)


def _leverage_adjusted(problem: Problem, at: Whitening, cov_type: str) -> Array:
    sums = problem.engine.total("leverages", leverage_meat, at, COV_TYPES[cov_type].leverage_power)
    if sums.count:
        warn(
            f"{cov_type} is undefined for {counted(sums.count, 'row')} with a leverage of 1, such "
            "as the only row of a level. They add nothing to the covariance, so the errors of "
            "the terms that rest on them alone are too small.",
            StandardErrorWarning,
        )
    return sums.outer


def _clustered(problem: Problem, at: Whitening) -> tuple[Array, int]:
    sums = problem.engine.exchange(
        "clusters", cluster_scores, (at.model, at.theta), cluster_meat, (at,)
    )
    if sums.count < 2:
        raise ValueError("All rows are in one cluster, and clustered errors need at least two.")
    return sums.outer, sums.count
