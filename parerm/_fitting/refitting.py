"""Fit a model's own rows again, for what its file cannot hold."""

from dataclasses import replace

from parerm._data.clusters import CLUSTER_ROLES, names_columns
from parerm._data.inputs import open_input
from parerm._engine.meter import Meter
from parerm._fitting.opening import Call, with_fitted_columns
from parerm._fitting.preparing import Prepared, prepare
from parerm._fitting.settings import Settings
from parerm._fitting.solving import solve
from parerm._results.fitted import Fitted
from parerm._results.report import Statistics, statistics_of, with_pearson
from parerm._solvers.problem import Solution
from parerm._warnings import silence


class OtherRowsError(ValueError):
    """The rows are not those of the fit. The message says how they differ."""


def refit(
    fitted: Fitted, settings: Settings, call: Call, meter: Meter
) -> tuple[Prepared, Solution, Statistics]:
    """From the fit's estimate, with the columns that it named in place of arguments left out."""
    call = with_fitted_columns(fitted, call)
    if call.arguments["clusters"] is None and (table := open_input(call.X)).is_table:
        # The fit dropped the rows that lack a cluster.
        ways = [fitted.named[role] for role in CLUSTER_ROLES if role in fitted.named]
        ways = [way for way in ways if names_columns(way, table.columns)]
        call = replace(call, arguments={**call.arguments, "clusters": ways or None})
    loss = fitted.loss if fitted.n_outputs == 1 else settings.loss
    settings = replace(settings, loss=loss, method="refine", earlier=fitted)
    settings = replace(settings, bias_correction=fitted.report.bias_correction and "auto")
    if fitted.n_means == 1 and fitted.schema.classes is not None:
        settings = replace(settings, pos_label=fitted.schema.classes[1])
    with silence():  # the fit has given these warnings
        prepared = prepare(settings, call, meter)
    solution = with_pearson(prepared.problem, solve(settings, prepared))
    statistics = statistics_of(prepared.problem.objective, solution)

    report, n_rows = fitted.report, prepared.problem.objective.moments.n_rows
    # An average or an unfinished fit has a deviance of its own, but the same null model.
    is_exact = report.converged and report.method == "refine" and report.distance < 0.1
    ours, theirs = (s.deviance if is_exact else s.null_deviance for s in (statistics, report))
    slack = 0.1 * (statistics.dispersion or 0.0) + 1e-5 * statistics.null_deviance
    if n_rows != report.n_rows:
        raise OtherRowsError(f"there are {n_rows:,} rows, and the fit had {report.n_rows:,}")
    if prepared.dataset.schema.terms != fitted.schema.terms:
        raise OtherRowsError("their terms differ from the fit's")
    if not abs(ours - theirs) <= slack:
        raise OtherRowsError(f"their deviance is {ours:,.8g}, and the fit's was {theirs:,.8g}")
    return prepared, solution, statistics
