"""What updates and shares have in common: a fit from sums, without some or all of its rows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from parerm._covariance.influence import DenseInfluence
from parerm._data.coding import Coding, decide_schema
from parerm._data.loading import Dataset, load
from parerm._data.schema import Schema
from parerm._data.source import Source, warn_of_merged_labels
from parerm._data.split import Layout
from parerm._data.survey import EvenDraw, Survey
from parerm._engine.meter import Meter
from parerm._fitting import refusals
from parerm._fitting.finishing import Outcome
from parerm._fitting.modelling import checked_loss, choose_weighting, with_precision
from parerm._fitting.settings import Settings
from parerm._shard.moments import Moments, even_powers, measure
from parerm._shard.rows import Shard
from parerm._shard.sums import Several
from parerm._solvers.objective import Objective, closed_form
from parerm._solvers.problem import Solution
from parerm._solvers.sufficient import MOST_SUFFICIENT_TERMS, indicators, is_peaked
from parerm._typing import Array
from parerm._warnings import warn
from parerm.losses import Loss
from parerm.losses._family import family_of


def load_rows(
    settings: Settings, source: Source, coding: Coding, meter: Meter
) -> tuple[Dataset, Moments, Array]:
    """Shards as the objective sees them, their moments, and their peaks as in ``is_peaked``."""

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
    moments, (squares, fourth) = dataset.engine.total("measuring", _measure, loss, n_outputs).items
    refusals.check_values(moments, source, dataset.schema)
    peaks = np.divide(
        fourth, squares, np.zeros(len(fourth)), where=(fourth > 0) & (fourth < np.inf)
    )
    return dataset, with_precision(moments, dataset.schema, dataset.census), peaks


def _measure(shard: Shard, loss: Loss, n_outputs: int) -> Several:
    return Several([measure(shard, loss, n_outputs), even_powers(shard)])


def pooled_peaks(pooled: Moments, parts: Sequence[Moments], peaks: Sequence[Array]) -> Array:
    """A column may also be peaked because it is far from its mean on all the rows of one part."""
    gaps = [np.square(part.terms.mean - pooled.terms.mean) for part in parts]
    return np.asarray(np.max([*peaks, *gaps], axis=0))


def keeps_residuals(settings: Settings) -> bool:
    """Whether the errors are a sandwich of least squares, whose steps leave its meat behind."""
    return family_of(settings.loss).is_quadratic and settings.cov_type not in (None, "model")


def refuse_too_many(size: int) -> None:
    if size > MOST_SUFFICIENT_TERMS:
        raise ValueError(
            f"Shares and updates take at most {MOST_SUFFICIENT_TERMS:,} coefficients, and this "
            f"model has {size:,}. Merge levels, or fit all rows together, which warm_start=True "
            "(parerm fit --start MODEL.json) shortens."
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


def outcome_of_sums(
    settings: Settings, objective: Objective, solution: Solution, counts: Array, **facts: Any
) -> Outcome:
    """``counts`` stand in for the effective ones, and ``facts`` are the outcome's other fields."""
    # Without a closed form, the null model would need a fit of its own.
    null_loss = closed_form(objective)
    solution = replace(solution, null_loss=math.nan if null_loss is None else null_loss)
    if settings.cov_type != "auto":
        # A penalty steadies a rare level. The default errors' tests are without the penalty.
        counts = np.where(objective.penalty.unpenalised, counts, np.inf)
    return Outcome(
        objective=objective,
        solution=solution,
        alpha=settings.strength.alpha(objective.moments.weight),
        influence=partial(DenseInfluence, objective=objective, solution=solution, counts=counts),
        **facts,
    )


def rows_of_levels(objective: Objective, schema: Schema, peaks: Array) -> Array:
    """For each coefficient, the rows of its level or of its baseline, whichever are fewer."""
    moments = objective.moments
    shares = np.where(indicators(moments), moments.terms.mean, np.nan)
    shares = np.minimum(shares, 1.0 - shares)
    for name, factor in schema.main_factors.items():
        terms = schema.terms_of(name)
        if factor.baseline is not None and (rest := 1.0 - moments.terms.mean[terms].sum()) > 1e-12:
            shares[terms] = np.minimum(shares[terms], rest)
    np.divide(moments.terms.variance, peaks, out=shares, where=is_peaked(moments, peaks))
    counts = np.nan_to_num(shares * moments.n_effective, nan=np.inf)
    return np.repeat(counts, objective.model.n_outputs)
