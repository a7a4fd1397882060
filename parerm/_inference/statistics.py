"""Log-likelihood, deviance, dispersion and AIC, as R gives them."""

import math
from dataclasses import dataclass, replace

from parerm._shard.moments import Moments
from parerm._shard.sums import mean_pearson
from parerm._solvers.problem import Problem, Solution
from parerm.losses import Loss
from parerm.losses._family import FitTotals, family_of


@dataclass(frozen=True)
class Statistics:
    log_likelihood: float | None
    deviance: float
    null_deviance: float
    dispersion: float | None
    aic: float | None
    pearson_dispersion: float | None


def fit_statistics(problem: Problem, solution: Solution) -> Statistics:
    objective = problem.objective
    family, pearson = family_of(objective.model.loss), solution.pearson
    if family.needs_pearson and math.isnan(pearson):
        # Only the sweep for the meat forms it on the way.
        pearson = problem.total("dispersion", mean_pearson, solution.theta)
    return statistics_of(
        objective.model.loss,
        objective.moments,
        mean_loss=solution.loss,
        null_loss=solution.null_loss,
        pearson=objective.moments.weight * pearson,
        n_fitted=solution.n_fitted(objective),
        is_penalised=not objective.penalty.spared.all(),
    )


def statistics_of(
    loss: Loss,
    moments: Moments,
    *,
    mean_loss: float,
    null_loss: float | None,
    pearson: float,
    n_fitted: int,
    is_penalised: bool,
) -> Statistics:
    """``pearson`` is the weighted sum of the squared Pearson residuals."""
    family, weight, sums = family_of(loss), moments.weight, moments.targets
    totals = FitTotals(
        n_observations=sums.n_observations,
        weight=weight,
        loss=weight * mean_loss,
        lowest=sums.lowest,
        constant=sums.constant,
    )
    null_totals = replace(totals, loss=totals.lowest if null_loss is None else weight * null_loss)
    log_likelihood = family.log_likelihood(totals) if family.is_likelihood else math.nan
    has_likelihood = not math.isnan(log_likelihood)

    dispersion = 1.0 if family.is_likelihood and not family.has_dispersion else None
    pearson = totals.deviance if family.is_quadratic else pearson
    by_pearson = None
    if totals.n_observations > n_fitted and not math.isnan(pearson):
        by_pearson = float(pearson / (totals.n_observations - n_fitted))
    # A penalised fit spends fewer degrees of freedom than it has terms; TIC allows for that.
    has_aic = has_likelihood and not is_penalised
    return Statistics(
        log_likelihood=log_likelihood if has_likelihood else None,
        deviance=totals.deviance,
        null_deviance=null_totals.deviance,
        dispersion=by_pearson if family.has_dispersion else dispersion,
        aic=2.0 * (n_fitted + family.has_dispersion - log_likelihood) if has_aic else None,
        pearson_dispersion=by_pearson if family.is_count else None,
    )
