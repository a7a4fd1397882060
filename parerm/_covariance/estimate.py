"""The covariances. Each is the same bread around another meat."""

from dataclasses import dataclass

import numpy as np

from parerm._covariance.clustered import clustered_meat, leverage_adjusted_meat, repaired_root
from parerm._covariance.cov_types import COV_TYPES
from parerm._covariance.effective_counts import effective_counts
from parerm._sandwich import Border
from parerm._shard.meats import Whitening, leverage_meat
from parerm._solvers.objective import Objective
from parerm._solvers.problem import Problem, Solution
from parerm._text import counted
from parerm._typing import Array
from parerm._warnings import StandardErrorWarning, warn
from parerm.losses import Loss
from parerm.losses._family import family_of


@dataclass(frozen=True)
class Covariance:
    """The covariance, and what comes from the same meat.

    Attributes
    ----------
    root : L, in centred coordinates, with covariance L L'
    gap : the trace of H^-1 M, which estimates test loss less training loss
    cluster_counts : the clusters of each clustering
    counts : the rows or clusters that each coefficient's error rests on, if it is a sandwich's
    df : each coefficient's degrees of freedom, if Student's t is to be used
    is_repaired : whether negative eigenvalues were set to 0
    has_error : a mask of the coefficients that it covers, unless it covers all
    of_dispersion : the standard error of an estimated dispersion
    """

    root: Array
    gap: float | None
    cluster_counts: tuple[int, ...]
    counts: Array | None
    df: Array | None
    is_repaired: bool
    has_error: Array | None = None
    of_dispersion: float | None = None

    @property
    def n_clusters(self) -> int | None:
        return min(self.cluster_counts, default=None)


def estimate_covariance(
    problem: Problem,
    solution: Solution,
    cov_type: str,
    dispersion: float | None,
    n_clusterings: int,
    *,
    use_t: bool,
) -> Covariance:
    sandwich, objective = solution.sandwich, problem.objective
    assert sandwich is not None
    assert isinstance(sandwich.meat, np.ndarray)
    n, whitener = objective.moments.targets.n_observations, sandwich.bread.whitener
    kind, n_fitted = COV_TYPES[cov_type], solution.n_fitted(objective)
    check_residual_df(cov_type, n, n_fitted, use_t=use_t)
    warn_of_few_curved_rows(objective.model.loss, problem.n_rows, solution.n_flat, n_fitted)
    at = _whitening(problem, solution) if n_clusterings or kind.meat == "leverages" else None
    border, of_dispersion = solution.border, None
    clustered, meat = None, sandwich.meat if border is None else border.meat
    if at is not None and kind.suits_few_clusters:
        with_df = use_t and kind.has_satterthwaite_df
        clustered = leverage_adjusted_meat(problem, at, kind.leverage_power, with_df=with_df)
    elif at is not None and n_clusterings:
        clustered = clustered_meat(problem, at, n_clusterings, border)
    cluster_counts = clustered.counts if clustered else ()
    n_clusters = min(cluster_counts, default=0)
    if clustered and kind.meat == "clusters":
        meat = clustered.meat
    elif at is not None and kind.meat == "leverages":
        meat = _leverage_adjusted(problem, at, cov_type)
    elif kind.meat == "information":
        meat = _information(objective, whitener, dispersion, border)
    if kind.correction:
        meat = meat * kind.correction(n, n - n_fitted, n_clusters)
    if border is not None:
        meat, of_dispersion = border.eliminated(meat)
    counts, repaired = None, None
    if kind.meat != "information":
        counts = effective_counts(problem, solution, cluster_counts if kind.needs_clusters else ())
    if at is not None and kind.needs_clusters and n_clusterings > 1:
        is_plain = objective.model.n_outputs == 1 and not solution.separated.any()
        repaired = repaired_root(meat, at, in_users_terms=is_plain)
    df = np.full(len(whitener), n_clusters - 1.0 if kind.needs_clusters else float(n - n_fitted))
    if clustered and clustered.df is not None:
        df = clustered.df
    return Covariance(
        root=sandwich.bread.around(meat) if repaired is None else repaired,
        gap=clustered.plain_trace if clustered else float(sandwich.meat.trace()),
        cluster_counts=cluster_counts,
        counts=counts,
        df=df if use_t else None,
        is_repaired=repaired is not None,
        of_dispersion=of_dispersion,
    )


def covariance_from_sums(
    objective: Objective,
    solution: Solution,
    cov_type: str,
    dispersion: float | None,
    counts: Array,
    *,
    use_t: bool,
) -> Covariance:
    """Of a kind that needs no sweep of its own. ``counts`` stand in for the effective ones."""
    sandwich, kind = solution.sandwich, COV_TYPES[cov_type]
    assert sandwich is not None
    n, n_fitted = objective.moments.targets.n_observations, solution.n_fitted(objective)
    check_residual_df(cov_type, n, n_fitted, use_t=use_t)
    meat = plain = np.asarray(sandwich.meat)
    if is_model_based := kind.meat == "information":
        meat = _information(objective, sandwich.bread.whitener, dispersion)
    if kind.correction:
        meat = meat * kind.correction(n, n - n_fitted, 0)
    has_error = objective.free & ~(solution.aliased | solution.separated)
    return Covariance(
        root=sandwich.bread.around(meat),
        gap=float(plain.trace()),
        cluster_counts=(),
        counts=None if is_model_based else np.where(has_error, counts, np.inf),
        df=np.full(len(counts), float(n - n_fitted)) if use_t else None,
        is_repaired=False,
    )


def _information(
    objective: Objective, whitener: Array, dispersion: float | None, border: Border | None = None
) -> Array:
    """The whitened meat that the model's own variance would give."""
    assert dispersion is not None
    size = whitener.shape[1]
    information = np.eye(size) if border is None else border.hessian.copy()
    information[:size, :size] -= (whitener.T * objective.penalty.ridge) @ whitener
    return information * (dispersion / objective.model.total_weight)


def check_residual_df(cov_type: str, n: float, n_fitted: int, *, use_t: bool) -> None:
    kind = COV_TYPES[cov_type]
    if n <= n_fitted and (kind.correction or kind.meat == "information" or use_t):
        raise ValueError(
            f'cov_type="{cov_type}" needs more rows than terms, and there are {n:,.0f} rows for '
            f"{counted(n_fitted, 'term')}."
        )


def warn_of_few_curved_rows(loss: Loss, n_rows: int, n_flat: int, n_fitted: int) -> None:
    n_curved = n_rows - n_flat
    if n_curved < min(10 * n_fitted, n_rows / 2) and not family_of(loss).is_likelihood:
        warn(
            f"The loss has curvature on only {n_curved:,} of {n_rows:,} rows, so the "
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
    warn_of_pinned_rows(cov_type, sums.count)
    return sums.outer


def warn_of_pinned_rows(cov_type: str, count: int) -> None:
    if count:
        warn(
            f"{cov_type} is undefined for {counted(count, 'row')} with a leverage of 1, such "
            "as the only row of a level. They add nothing to the covariance, so the errors of "
            "the terms that rest on them alone are too small.",
            StandardErrorWarning,
        )
