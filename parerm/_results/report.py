"""What a fit did, and what it cost."""

import math
from dataclasses import dataclass, replace

from parerm._shard.sums import mean_pearson
from parerm._solvers.objective import Objective
from parerm._solvers.problem import Problem, Solution
from parerm.losses._family import FitTotals, family_of

# Up to this distance from the pooled fit, intervals were seen to cover.
SAFE_DISTANCE = 0.5
# The route of a model that was saved in format version 1.
UNRECORDED_ROUTE = "not recorded"


@dataclass(frozen=True)
class Report:
    """The ``report_`` of a fitted estimator.

    Attributes
    ----------
    method : str
    n_rows : int
        The rows used: complete, and with a weight above 0.
    n_dropped : int
        The rows dropped for a missing value.
    missing_by_column : dict of str to int
        The missing values in each column that has any.
    n_clusters : int or None
        Of several clusterings, the fewest that any has.
    n_shards : int
    rounds : int
        The exchanges between the driver and the shards.
    data_reads : int
        How often the input was read. Sweeps over cached shards are no reads.
    bytes_sent : int
        The numbers sent to and from the shards in those rounds, apart from the input itself.
    distance : float
        How far the estimate is from the pooled fit, in HC0 standard errors.
    distance_is_estimate : bool
        Whether those standard errors were approximated, from a sample or otherwise.
    converged : bool
    seconds : float
    log_likelihood, deviance, null_deviance, dispersion, aic : float or None
        As R gives them, constants included, or None where the model has no such number.
    generalization_gap : float or None
        The mean loss to expect on new rows, less that on the training rows. It needs the
        covariance.
    tic : float or None
        Takeuchi's criterion: the mean training loss plus that gap.
    primal_residuals, dual_residuals : tuple of float, or None
        ADMM's, for each iteration.
    doubt : str or None
        Why the intervals may not cover, where an average, an update or combined shares may be too
        far from the pooled fit. It is the text of the fit's ``AveragingWarning``.
    is_far : bool
        Whether there is such a doubt, or the distance is over 0.5 for a fit that stopped short.
    route : str
        The start, the steps and the back end that ran, as a short text for people to read.
    bytes_read : int or None
        The size in storage of what those reads took from files, by their metadata. None for other
        input.
    cluster_counts : tuple of int
        The clusters of each clustering, in the order given.
    absorbed_levels : dict of str to int, or None
        The levels of each absorbed factor, among the rows used.
    n_absorbed : int
        The parameters that those levels stand for, the constant included.
    n_singletons, n_uninformative : int
        The rows dropped for having an absorbed level to themselves, and for lying in one whose
        targets are all 0 or all of one class.
    connected_groups : dict of str to int, or None
        For each pair of absorbed factors whose levels fall into several groups that share no rows,
        the number of groups.
    pearson_dispersion : float or None
        Of a count model: Pearson's statistic over the residual degrees of freedom. It is near 1 if
        the family's variance is right, and well above 1 under over-dispersion.
    estimated_dispersion, dispersion_std_error : float or None
        Under ``NegativeBinomial("estimate")``: the estimate, and its error by ``cov_type``. An
        estimate of 0 has no error.
    bias_correction : str or None
        Of a binomial model with absorbed factors: "conditional", "analytical", or "negligible"
        where none was needed. None if the slopes are uncorrected.
    """

    method: str
    n_rows: int
    n_dropped: int
    missing_by_column: dict[str, int]
    n_clusters: int | None
    n_shards: int
    rounds: int
    data_reads: int
    bytes_sent: int
    distance: float
    distance_is_estimate: bool
    converged: bool
    seconds: float
    log_likelihood: float | None
    deviance: float
    null_deviance: float
    dispersion: float | None
    aic: float | None
    generalization_gap: float | None
    tic: float | None
    primal_residuals: tuple[float, ...] | None
    dual_residuals: tuple[float, ...] | None
    route: str = ""
    bytes_read: int | None = None
    cluster_counts: tuple[int, ...] = ()
    absorbed_levels: dict[str, int] | None = None
    n_absorbed: int = 0
    n_singletons: int = 0
    n_uninformative: int = 0
    connected_groups: dict[str, int] | None = None
    pearson_dispersion: float | None = None
    estimated_dispersion: float | None = None
    dispersion_std_error: float | None = None
    doubt: str | None = None
    bias_correction: str | None = None

    @property
    def is_far(self) -> bool:
        """Whether the estimate may be too far from the pooled fit for its intervals to cover."""
        # A debiased mean's distance is mostly noise, which its own rule allows for.
        return bool(self.doubt) or (self.distance > SAFE_DISTANCE and self.method != "debiased")


@dataclass(frozen=True)
class Statistics:
    log_likelihood: float | None
    deviance: float
    null_deviance: float
    dispersion: float | None
    aic: float | None
    pearson_dispersion: float | None


def with_pearson(problem: Problem, solution: Solution) -> Solution:
    """Only the sweep for the meat forms Pearson's statistic on the way."""
    if family_of(problem.objective.model.loss).needs_pearson and math.isnan(solution.pearson):
        return replace(solution, pearson=problem.total("dispersion", mean_pearson, solution.theta))
    return solution


def statistics_of(objective: Objective, solution: Solution, n_extra: int = 0) -> Statistics:
    """``n_extra`` counts the estimated parameters that are no coefficients."""
    loss, moments, null_loss = objective.model.loss, objective.moments, solution.null_loss
    n_fitted = solution.n_fitted(objective)
    family, weight, sums = family_of(loss), moments.weight, moments.targets
    totals = FitTotals(
        n_observations=sums.n_observations,
        weight=weight,
        loss=weight * solution.loss,
        lowest=sums.lowest,
        constant=sums.constant,
    )
    null_totals = replace(totals, loss=totals.lowest if null_loss is None else weight * null_loss)
    log_likelihood = family.log_likelihood(totals) if family.is_likelihood else math.nan
    has_likelihood = not math.isnan(log_likelihood)

    dispersion = 1.0 if family.is_likelihood and not family.has_dispersion else None
    pearson = totals.deviance if family.is_quadratic else weight * solution.pearson
    by_pearson = None
    if totals.n_observations > n_fitted and not math.isnan(pearson):
        by_pearson = float(pearson / (totals.n_observations - n_fitted))
    # A penalised fit spends fewer degrees of freedom than it has terms; TIC allows for that.
    has_aic = has_likelihood and objective.penalty.unpenalised.all()
    return Statistics(
        log_likelihood=log_likelihood if has_likelihood else None,
        deviance=totals.deviance,
        null_deviance=null_totals.deviance,
        dispersion=by_pearson if family.has_dispersion else dispersion,
        aic=2.0 * (n_fitted + n_extra + family.has_dispersion - log_likelihood)
        if has_aic
        else None,
        pearson_dispersion=by_pearson if family.is_count else None,
    )
