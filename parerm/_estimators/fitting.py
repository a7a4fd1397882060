"""The steps of a fit."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from parerm._data.coding import Coding
from parerm._data.inputs import open_input
from parerm._data.schema import Schema
from parerm._data.source import Roles, Source, choose_features, split_arguments
from parerm._data.split import Layout
from parerm._engine.loading import Dataset, check_features, load
from parerm._engine.meter import Meter, metered
from parerm._engine.shards import Engine
from parerm._engine.threads import single_blas_thread
from parerm._estimators.settings import Settings
from parerm._inference import diagnoses
from parerm._inference.fitted import Estimates, Fitted
from parerm._inference.report import Report
from parerm._shard.moments import Moments, measure
from parerm._solvers.average import NoLocalMinimiserError, average, shards_differ
from parerm._solvers.few_reads import Plan, Survey, refine_from_survey, take_survey
from parerm._solvers.problem import Goal, Objective, Problem, Solution
from parerm._solvers.refine import refine
from parerm._text import listed
from parerm._warnings import AveragingWarning, CollinearityWarning, SeparationWarning, warn

MOST_DENSE_TERMS = 4096


@dataclass(frozen=True)
class Call:
    """The arguments of ``fit``.

    Attributes
    ----------
    arguments : "y", "sample_weight" and "offset", each a vector, a column's name or None
    features : the columns to use, if not all that have no other role
    positive : the name of the positive class, if not the last in sorted order
    """

    X: object
    arguments: Mapping[str, object]
    features: tuple[str, ...] | None = None
    positive: str | None = None


@dataclass(frozen=True)
class Prepared:
    """Shards that are loaded and measured, with the objective on them."""

    source: Source
    dataset: Dataset
    problem: Problem
    alpha: float
    is_shuffled: bool
    survey: Survey


def fit_model(settings: Settings, call: Call) -> tuple[Fitted, int]:
    """The fitted model, and the number of global updates."""
    with single_blas_thread(), metered(settings.progress) as meter:
        prepared = prepare(settings, call, meter)
        solution = solve(settings, prepared)
        is_far = settings.method == "average" and solution.distance > diagnoses.SAFE_DISTANCE
        is_ordered = is_far and shards_differ(prepared.problem, solution.theta, solution.sandwich)
        fitted = conclude(settings, prepared, solution)
    if message := diagnoses.collinearity(fitted):
        warn(message, CollinearityWarning)
    if message := diagnoses.separation(fitted):
        warn(message, SeparationWarning)
    if not solution.converged:
        limits = (settings.tol, settings.max_iter)
        warn(diagnoses.non_convergence(fitted.report, solution.n_iter, *limits), ConvergenceWarning)
    if is_far:
        n_terms = int(prepared.problem.objective.free.sum())
        is_ordered = is_ordered and not prepared.is_shuffled
        warn(diagnoses.far_average(fitted.report, n_terms, is_ordered), AveragingWarning)
    return fitted, solution.n_iter


def open_source(settings: Settings, call: Call) -> tuple[Source, Coding]:
    if call.arguments["y"] is None:
        raise ValueError(
            "This estimator requires y to be passed, but the target y is None. Pass its values, "
            "or the name of its column."
        )
    table = open_input(call.X)
    named, vectors = split_arguments(table, call.arguments)
    features, factors, asked = choose_features(table, named, settings.categorical, call.features)
    is_labels = settings.loss._takes_labels
    roles = Roles(features, factors, named, is_labels, settings.drop_missing, check_features=False)
    coding = Coding(
        asked,
        settings.reference,
        settings.drop_first,
        settings.strength.value > 0,
        settings.fit_intercept,
        call.positive,
    )
    return Source(table, roles, vectors), coding


def prepare(settings: Settings, call: Call, meter: Meter) -> Prepared:
    source, coding = open_source(settings, call)
    is_average = settings.method == "average"
    shuffle = settings.shuffle
    if shuffle == "auto":
        shuffle = is_average and not source.is_lazy
    layout = Layout(settings.n_shards, shuffle, settings.seed, is_average, settings.cache)
    dataset, survey = load(source, coding, layout, meter, partial(_first_round, settings))
    return pose(settings, source, dataset, shuffle, survey)


def pose(
    settings: Settings,
    source: Source,
    dataset: Dataset,
    shuffle: bool,
    survey: Survey | None = None,
) -> Prepared:
    """Set the objective on shards that are loaded, after a first round if they have had none."""
    survey = survey or _first_round(settings, dataset.engine, dataset.schema)
    moments = survey.moments
    _check_moments(moments, source, dataset, settings)
    alpha = settings.strength.alpha(moments.weight)
    objective = Objective.of(settings.loss, moments, alpha, settings.fit_intercept, settings.seed)
    problem = Problem.pooled(objective, dataset.engine)
    return Prepared(source, dataset, problem, alpha, shuffle, survey)


def _first_round(settings: Settings, engine: Engine, schema: Schema) -> Survey:
    """The moments, and where reads are dear, a start for ``refine`` from the same read."""
    # Least squares needs no start: its second read solves it.
    needs_start = settings.method == "refine" and not settings.loss._is_quadratic
    if engine.is_cached or not needs_start or schema.n_terms > MOST_DENSE_TERMS:
        return Survey(engine.total("measuring", measure))
    strength = settings.strength
    plan = Plan(
        settings.loss, strength.value, strength.on_sum, settings.fit_intercept, settings.seed
    )
    return take_survey(engine, plan)


def _check_moments(moments: Moments, source: Source, dataset: Dataset, settings: Settings) -> None:
    schema, target = dataset.schema, source.roles.describe("y")
    if not moments.n_rows:
        raise ValueError("All sample weights are zero: at least one must be above zero.")
    if not np.isfinite(moments.weight):
        raise ValueError("The sum of the sample weights overflows. Rescale them.")
    with np.errstate(over="ignore", invalid="ignore"):
        sizes = moments.terms.rms()
        outside = ~(sizes < 1e140) | ((sizes < 1e-140) & (moments.terms.mean != 0))
    if outside.any():
        check_features(source)
        raise ValueError(
            f"The values of {listed(schema.terms[j] for j in np.flatnonzero(outside))} are too "
            "large or too small to be squared in floating point. Rescale them."
        )
    if not moments.target.variance < 1e280:
        raise ValueError(f"The values of {target} are too large to be squared. Rescale them.")
    if schema.classes is not None and not moments.target.variance > 0:
        raise ValueError(f"{target} has one class only among the rows with a weight above 0.")
    if schema.n_terms == 1 and not settings.fit_intercept:
        raise ValueError("The model has no terms: there are no features, and no intercept.")
    if schema.n_terms > MOST_DENSE_TERMS:
        raise ValueError(
            f"The model has {schema.n_terms:,} terms, and the limit is {MOST_DENSE_TERMS:,}."
        )


def solve(settings: Settings, prepared: Prepared) -> Solution:
    goal = Goal(settings.tol, settings.max_iter, exact=settings.cov_type is not None)
    if settings.method == "refine" and prepared.survey.samples:
        return refine_from_survey(prepared.problem, prepared.survey, goal)
    if settings.method == "refine":
        return refine(prepared.problem, goal)
    try:
        return average(prepared.problem, goal)
    except NoLocalMinimiserError as error:
        dataset = prepared.dataset
        message = diagnoses.flawed_shards(
            error.flaws, dataset.engine.n_shards, dataset.schema, prepared.is_shuffled
        )
        raise ValueError(message) from None


def conclude(settings: Settings, prepared: Prepared, solution: Solution) -> Fitted:
    dataset, objective, source = prepared.dataset, prepared.problem.objective, prepared.source
    cov_type = None if settings.cov_type is None else "HC0"
    estimates = Estimates.of(solution, objective, with_covariance=cov_type is not None)
    meter = dataset.engine.meter
    report = Report(
        method=settings.method,
        n_rows=objective.moments.n_rows,
        n_dropped=dataset.census.n_dropped,
        missing_by_column=dict(dataset.census.missing_by_column),
        n_shards=dataset.engine.n_shards,
        rounds=meter.rounds,
        data_reads=meter.data_reads,
        bytes_sent=meter.bytes_sent,
        distance=float(solution.distance),
        distance_is_estimate=solution.distance_is_estimate,
        converged=bool(solution.converged),
        seconds=meter.seconds,
    )
    return Fitted(
        dataset.schema,
        settings.loss,
        estimates,
        report,
        prepared.alpha,
        settings.fit_intercept,
        cov_type,
        dict(source.roles.named),
        has_offset="offset" in source.roles.named or "offset" in source.vectors,
    )
