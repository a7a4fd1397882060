"""What updates and shares have in common: a fit from sums, without some or all of its rows."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from parerm._covariance.cov_types import COV_TYPES
from parerm._covariance.estimate import covariance_from_sums
from parerm._data.coding import Coding, decide_schema
from parerm._data.loading import Dataset, load
from parerm._data.schema import Schema
from parerm._data.source import Source, warn_of_merged_labels
from parerm._data.split import Layout
from parerm._data.survey import EvenDraw, Survey
from parerm._engine.meter import Meter
from parerm._fitting import refusals
from parerm._fitting.measuring import checked_loss, choose_weighting
from parerm._fitting.settings import Settings
from parerm._results.fitted import Estimates
from parerm._results.report import Report, statistics_of
from parerm._shard.moments import Moments, measure
from parerm._solvers.digest import MOST_DIGEST_TERMS
from parerm._solvers.drift import indicators
from parerm._solvers.null import closed_form
from parerm._solvers.objective import Objective
from parerm._solvers.problem import Solution
from parerm._typing import Array
from parerm._warnings import warn
from parerm.losses._counts import is_to_estimate

CLUSTERS = "clustered errors need each cluster's rows together, which sums cannot show"


def obstacle(settings: Settings) -> str | None:
    """Why this model cannot be fitted from sums, if it cannot."""
    kind = COV_TYPES.get(settings.cov_type or "")
    if settings.has_lasso:
        return "an L1 penalty has no Hessian to sum. Use l1_ratio=0"
    if is_to_estimate(settings.loss):
        return "estimating the dispersion needs every row again. Give it as a number"
    if settings.absorb:
        return "absorbed factors need every row again. Make them ordinary factors"
    if kind and kind.needs_clusters:
        return CLUSTERS
    if kind and kind.leverage_power:
        return f'cov_type="{settings.cov_type}" needs every row\'s leverage. Use "HC0" or "HC1"'
    if settings.class_weight == "balanced":
        return "balanced class weights depend on all rows. Give class_weight as numbers"
    return None


def load_rows(
    settings: Settings, source: Source, coding: Coding, meter: Meter
) -> tuple[Dataset, Moments]:
    """Shards as the objective sees them, and their moments. Nothing is asked of them alone."""

    def count(survey: Survey) -> tuple[Dataset, None]:
        census = survey.read(EvenDraw(0.0, 0)).census
        schema = decide_schema(source, census, coding)
        return Dataset(survey.engine(schema, census), schema, census), None

    warn_of_merged_labels(source)
    layout = Layout(settings.n_shards, False, settings.seed, False, settings.cache)
    dataset, _ = load(source, coding, layout, meter, count)
    loss, n_outputs = checked_loss(settings, source, dataset.schema)
    refuse_too_many(dataset.schema.n_terms * n_outputs)
    if (weighting := choose_weighting(settings, None, dataset.schema)) is not None:
        dataset = replace(dataset, engine=dataset.engine.through(weighting))
    moments = dataset.engine.total("measuring", measure, loss, n_outputs)
    refusals.check_values(moments, source, dataset.schema)
    return dataset, moments


def refuse_too_many(size: int) -> None:
    if size > MOST_DIGEST_TERMS:
        raise ValueError(
            f"Shares and updates take at most {MOST_DIGEST_TERMS:,} coefficients, and this model "
            f"has {size:,}. Merge levels, or fit all rows together."
        )


def warn_of_missing_weights(settings: Settings, parts: Sequence[Moments]) -> None:
    """Weights that were given as values, and not by name, are easily left out later."""
    are_plain = {
        math.isclose(part.weight, part.n_rows) and math.isclose(part.least_weight, 1.0)
        for part in parts
    }
    if len(are_plain) > 1 and settings.class_weight is None:
        warn(
            "Some of the rows were given weights, and others none, so each of those counts with a "
            "weight of 1. If that is not meant, pass sample_weight (--weights) for all."
        )


def fingerprint(moments: Moments) -> str:
    """The same for the same rows, however they are cut and whatever levels other rows have."""
    varying = moments.terms.variance > 0
    spreads: list[Any] = [
        moments.terms.rms()[varying],
        np.ravel(moments.target.rms()),
        [moments.weight],
    ]
    text = " ".join(f"{value:.8g}" for value in np.sort(np.concatenate(spreads)))
    return hashlib.sha256(f"{moments.n_rows} {text}".encode()).hexdigest()[:16]


def results_of(
    settings: Settings,
    objective: Objective,
    solution: Solution,
    counts: Array,
    facts: Mapping[str, Any],
) -> tuple[Estimates, Report, str | None]:
    """With the covariance's name. ``facts`` are the fields of the report that sums do not give."""
    moments, null_loss = objective.moments, closed_form(objective)
    statistics = statistics_of(
        objective.model.loss,
        moments,
        mean_loss=solution.loss,
        null_loss=null_loss,
        pearson=moments.weight * solution.pearson,
        n_fitted=solution.n_fitted(objective),
        is_penalised=not objective.penalty.spared.all(),
    )
    if null_loss is None:  # it would need a fit of its own
        statistics = replace(statistics, null_deviance=math.nan)
    cov_type = "HC0" if settings.cov_type == "auto" else settings.cov_type
    estimates, gap = Estimates.of(solution, objective, None, None), None
    if cov_type is not None:
        own = covariance_from_sums(
            objective, solution, cov_type, statistics.dispersion, counts, use_t=settings.uses_t(0)
        )
        estimates, gap = Estimates.of(solution, objective, own.root, own.counts, own.df), own.gap
    report = Report(
        n_rows=moments.n_rows,
        n_clusters=None,
        distance=float(solution.distance),
        distance_is_estimate=solution.distance_is_estimate,
        converged=bool(solution.converged),
        generalization_gap=gap,
        tic=None if gap is None else float(solution.loss) + gap,
        primal_residuals=None,
        dual_residuals=None,
        **asdict(statistics),
        **facts,
    )
    return estimates, report, cov_type


def rows_of_levels(objective: Objective, schema: Schema) -> Array:
    """For each coefficient, the rows of its level or of its baseline, whichever are fewer."""
    moments = objective.moments
    shares = np.where(indicators(moments), moments.terms.mean, np.nan)
    shares = np.minimum(shares, 1.0 - shares)
    for name, factor in schema.main_factors.items():
        terms = schema.terms_of(name)
        if factor.baseline is not None and (rest := 1.0 - moments.terms.mean[terms].sum()) > 1e-12:
            shares[terms] = np.minimum(shares[terms], rest)
    # A penalty steadies a rare level, whose error then does not rest on its rows alone.
    counts = np.repeat(
        np.nan_to_num(shares * moments.n_effective, nan=np.inf), objective.model.n_outputs
    )
    return np.where(objective.penalty.spared, counts, np.inf)
