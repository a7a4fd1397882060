"""From a source to the problem of a fit with absorbed factors."""

from __future__ import annotations

from functools import partial

import numpy as np

from parerm._absorb.absorbed_fit import AbsorbedProblem
from parerm._absorb.levels import Spec
from parerm._absorb.panel import Recipe, rows_of
from parerm._absorb.panel_loading import Loaded, load_panels
from parerm._absorb.panel_newton import first_sweep
from parerm._covariance.cov_types import COV_TYPES
from parerm._data.coding import Coding
from parerm._data.penalty_names import check_terms, term_factors
from parerm._data.schema import Schema
from parerm._data.source import Source
from parerm._data.split import Layout
from parerm._engine.meter import Meter
from parerm._engine.shards import Engine
from parerm._fitting import refusals
from parerm._fitting.measuring import choose_weighting
from parerm._fitting.opening import warn_of_ordered_labels
from parerm._fitting.settings import Settings
from parerm._shard.rows import Weighting
from parerm._solvers.objective import Objective
from parerm._text import quoted
from parerm._typing import Array
from parerm.losses._family import family_of


def absorbed_problem(
    settings: Settings, source: Source, coding: Coding, layout: Layout, meter: Meter
) -> AbsorbedProblem:
    """The rows are read, dropped where they say nothing, and measured by the first sweep."""
    if any((target := source.roles.named.get("y")) in spec for spec in source.absorbed):
        raise ValueError(f"The target {quoted(target)} cannot be an absorbed factor too.")
    check = partial(refusals.check_absorbed_size, settings)
    weigh = partial(_weighting, settings, source)
    loaded = load_panels(source, coding, layout, _recipe(settings, source), meter, check, weigh)
    schema, panels, specs = loaded.schema, loaded.panels, source.absorbed
    warn_of_ordered_labels(settings, source, schema)
    check_terms(schema, settings.penalty_factor)
    first = first_sweep(loaded, settings.loss, _warm_start(settings, loaded, specs), measures=True)
    moments, own = first.swept.moments, panels.cluster_factor
    assert moments is not None
    nested = frozenset([f for f, _ in first.swept.nests or ()] + ([] if own is None else [own]))
    refusals.check_moments(moments, source, schema)
    strength, factors = settings.strength, term_factors(schema, settings.penalty_factor)
    alpha = strength.alpha(moments.weight)
    objective = Objective.of(
        settings.loss, moments, alpha, False, settings.seed, strength.l1_ratio, factors=factors
    )
    sizes, engine = (moments.n_rows, moments.n_effective), panels.shards.through(rows_of)
    return AbsorbedProblem(
        objective, engine, *sizes, loaded=loaded, specs=specs, nested=nested, first=[first]
    )


def _weighting(
    settings: Settings, source: Source, engine: Engine, schema: Schema
) -> Weighting | None:
    weighting = choose_weighting(settings, engine, schema)
    by_class = None if weighting is None else weighting.by_class
    # Panels cannot lose rows once their levels are coded. More classes are refused in any case.
    if by_class is not None and len(by_class) == 2 and not by_class.all():
        target = source.roles.describe("y")
        raise ValueError(f"{target} has one class only among the rows with a weight above 0.")
    return weighting


def _recipe(settings: Settings, source: Source) -> Recipe:
    clustering = (source.roles.named.get("clusters"),)
    is_factor = source.n_clusterings == 1 and clustering in source.absorbed
    kind = COV_TYPES.get(settings.cov_type or "")
    return Recipe(
        specs=source.absorbed,
        loss=settings.loss,
        is_frequency=settings.is_frequency,
        cluster_factor=source.absorbed.index(clustering) if is_factor else None,
        keeps_places=kind is not None and kind.meat == "leverages",
        may_reorder=source.is_lazy and not source.table.notices_changes,
    )


def _warm_start(
    settings: Settings, loaded: Loaded, specs: tuple[Spec, ...]
) -> tuple[Array, Array] | None:
    """An earlier model's coefficients and effects, if it has the same terms and factors."""
    earlier, panels = settings.earlier, loaded.panels
    if earlier is None or earlier.effects is None or family_of(settings.loss).is_quadratic:
        return None
    own = (settings.loss, loaded.schema.classes, loaded.schema.terms, specs)
    factors, schema = earlier.effects.factors, earlier.schema
    if own != (earlier.loss, schema.classes, schema.terms, tuple(f.spec for f in factors)):
        return None
    if earlier.estimates.separated.any() or earlier.effects.n_diverging:
        return None
    effects = np.zeros(panels.graph.bounds[-1])
    for position, (factor, found) in enumerate(zip(factors, loaded.factors, strict=True)):
        known, _ = factor.at(found.levels.keys[found.is_fitted], factor.values)
        effects[panels.levels(position)] = np.nan_to_num(known)
    return earlier.estimates.coef, effects
