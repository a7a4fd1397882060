"""The steps of a fit with absorbed factors."""

from __future__ import annotations

from functools import partial

import numpy as np

from parerm._absorb.factor_spec import Spec
from parerm._absorb.panel import Recipe
from parerm._absorb.panel_loading import Loaded, load_panels
from parerm._absorb.panel_newton import PanelFit, PanelProblem, fit_panels
from parerm._data.coding import Coding
from parerm._data.penalty_names import check_terms, term_factors
from parerm._data.source import Source, warn_of_merged_labels
from parerm._data.split import Layout
from parerm._engine.meter import Meter
from parerm._fitting import absorb_refusals, refusals
from parerm._fitting.opening import warn_of_ordered_labels
from parerm._fitting.settings import Settings
from parerm._shard.moments import Moments
from parerm._typing import Array
from parerm.losses._family import family_of


def solve_absorbed(
    settings: Settings, source: Source, coding: Coding, meter: Meter
) -> tuple[Loaded, PanelFit]:
    specs = source.absorbed
    absorb_refusals.check_factors(settings, source)
    warn_of_merged_labels(source)
    layout = Layout(
        settings.n_shards, settings.shuffle is True, settings.seed, False, settings.cache
    )
    check = partial(absorb_refusals.check_size, settings)
    loaded = load_panels(source, coding, layout, _recipe(settings, source), meter, check)
    warn_of_ordered_labels(settings, source, loaded.schema)
    check_terms(loaded.schema, settings.penalty_factor)
    factors = term_factors(loaded.schema, settings.penalty_factor)

    def check_first_sweep(moments: Moments, nested: frozenset[int]) -> None:
        refusals.check_moments(moments, source, loaded.schema)
        absorb_refusals.check_nesting(settings, specs, nested)

    problem = PanelProblem(
        loss=settings.loss,
        alpha=lambda weight: settings.strength.alpha(weight) * factors[1:],
        tol=settings.tol,
        max_iter=settings.max_iter,
        has_keyed_clusters=source.has("clusters") and loaded.panels.cluster_factor is None,
        check=check_first_sweep,
        warm=_warm_start(settings, loaded, specs),
    )
    return loaded, fit_panels(loaded, problem)


def _recipe(settings: Settings, source: Source) -> Recipe:
    clustering = (source.roles.named.get("clusters"),)
    is_factor = source.n_clusterings == 1 and clustering in source.absorbed
    return Recipe(
        specs=source.absorbed,
        loss=settings.loss,
        is_frequency=settings.is_frequency,
        cluster_factor=source.absorbed.index(clustering) if is_factor else None,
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
