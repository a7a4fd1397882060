"""Log-likelihood, deviance, dispersion and AIC, as R gives them."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from parerm._solvers.problem import Problem, Solution
from parerm.losses._base import FitTotals
from parerm.losses._family import family_of


@dataclass(frozen=True)
class Statistics:
    log_likelihood: float | None
    deviance: float
    null_deviance: float
    dispersion: float | None
    aic: float | None


def fit_statistics(problem: Problem, solution: Solution) -> Statistics:
    objective = problem.objective
    loss, weight, sums = objective.model.loss, objective.moments.weight, objective.moments.targets
    totals = FitTotals(
        sums.n_observations, weight, weight * solution.loss, sums.lowest, sums.constant
    )
    null = solution.null_loss
    null_totals = replace(totals, loss=totals.lowest if null is None else weight * null)
    log_likelihood, n_fitted = family_of(loss).log_likelihood(totals), solution.n_fitted(objective)
    has_likelihood = not math.isnan(log_likelihood)

    dispersion = (
        1.0 if family_of(loss).is_likelihood and not family_of(loss).has_dispersion else None
    )
    pearson = totals.deviance if family_of(loss).is_quadratic else weight * solution.pearson
    if (
        family_of(loss).has_dispersion
        and totals.n_observations > n_fitted
        and not math.isnan(pearson)
    ):
        dispersion = pearson / (totals.n_observations - n_fitted)
    # A penalised fit spends fewer degrees of freedom than it has terms; TIC allows for that.
    has_aic = has_likelihood and objective.penalty.spared.all()
    return Statistics(
        log_likelihood if has_likelihood else None,
        totals.deviance,
        null_totals.deviance,
        dispersion,
        2.0 * (n_fitted + family_of(loss).has_dispersion - log_likelihood) if has_aic else None,
    )
