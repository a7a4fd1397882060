"""The loss, the weights and the objective that the settings give some terms."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from parerm._data.census import Census
from parerm._data.penalty_names import term_factors
from parerm._data.schema import Schema
from parerm._data.source import (
    Source,
)
from parerm._engine.shards import Engine
from parerm._fitting import refusals
from parerm._fitting.settings import Settings
from parerm._packed import positions_in
from parerm._shard.moments import Moments
from parerm._shard.rows import Weighting, class_totals
from parerm._shard.sums import take_terms
from parerm._solvers.objective import Objective
from parerm._text import listed
from parerm._typing import Array
from parerm.losses import Loss, NegativeBinomial, Poisson
from parerm.losses._continuous import USUAL_DELTA, has_auto_delta, with_delta
from parerm.losses._counts import is_to_estimate
from parerm.losses._family import family_of
from parerm.losses._ordinal import with_thresholds


def with_precision(moments: Moments, schema: Schema, census: Census) -> Moments:
    """A column that came in single precision keeps that rounding in a matrix of doubles."""
    if not census.single:
        return moments
    return replace(moments, is_single=moments.is_single | schema.proportional_to(census.single))


def first_loss(settings: Settings, schema: Schema) -> Loss:
    """A dispersion is estimated from Poisson's fit, on the same shards. Any delta measures them."""
    if has_auto_delta(settings.loss):
        return with_delta(settings.loss, USUAL_DELTA)
    if schema.is_ordered:  # the sweeps need only their number
        return with_thresholds(settings.loss, np.zeros(schema.n_constant_terms - 1))
    return Poisson() if is_to_estimate(settings.loss) else settings.loss_for(schema.classes)


def objective_of(
    settings: Settings, schema: Schema, moments: Moments, centre: Array | None = None
) -> Objective:
    alpha, loss = settings.strength.alpha(moments.weight), first_loss(settings, schema)
    l1_ratio, factors = settings.strength.l1_ratio, term_factors(schema, settings.penalty_factor)
    objective = Objective.of(
        loss, moments, alpha, settings.fit_intercept, settings.seed, l1_ratio, centre, factors
    )
    if settings.bounds:
        ends = np.repeat(settings.bounds.of_terms(schema), objective.model.n_outputs, axis=1)
        objective = replace(objective, penalty=objective.penalty.within(*ends))
    earlier = settings.earlier
    if earlier is None or earlier.schema.classes != schema.classes:
        return objective
    if is_to_estimate(settings.loss) and isinstance(earlier.loss, NegativeBinomial):
        objective = replace(objective, warm_loss=earlier.loss)
    elif earlier.loss != loss:
        return objective
    # A separated term's value is arbitrary, and a new term has none.
    coef = np.where(earlier.estimates.undetermined, 0.0, earlier.estimates.coef)
    taken = positions_in(earlier.schema.encoded_terms, schema.encoded_terms)
    return objective.starting_from(take_terms(coef.reshape(-1, earlier.n_outputs), taken))


def checked_loss(settings: Settings, source: Source, schema: Schema) -> tuple[Loss, int]:
    """The loss and its number of outputs, unless the model is refused."""
    loss = first_loss(settings, schema)
    n_outputs = len(schema.classes or ()) if family_of(loss).has_output_per_class else 1
    in_formula = source.roles.formula is not None and bool(source.roles.formula.inputs("offset"))
    has_offset = source.has_offset or in_formula
    refusals.check_size(settings, schema, n_outputs, source.has("clusters"), has_offset)
    return loss, n_outputs


def choose_weighting(settings: Settings, engine: Engine | None, schema: Schema) -> Weighting | None:
    """The view that the solvers take of each shard, or None if they take it as it is."""
    given = settings.class_weight
    if given is None or schema.classes is None:
        return Weighting(is_frequency=True) if settings.is_frequency else None
    if given == "balanced":
        assert engine is not None
        totals = engine.total("weighing classes", class_totals, len(schema.classes))
        by_class = np.divide(totals.mean(), totals, out=np.zeros_like(totals), where=totals > 0)
        return Weighting(settings.is_frequency, by_class)
    unknown = [label for label in given if label not in schema.classes]
    # A fold may lack a class, so a spare label is suspect only while some class has no weight.
    if unknown and any(label not in given for label in schema.classes):
        raise ValueError(
            f"class_weight names {listed(map(repr, unknown))}, but the classes are "
            f"{listed(map(repr, schema.classes))}."
        )
    return Weighting(settings.is_frequency, np.array([given.get(c, 1.0) for c in schema.classes]))
