"""The steps of a fit with absorbed factors."""

from __future__ import annotations

from dataclasses import asdict, replace
from functools import partial

import numpy as np

from parerm._absorb.factor_spec import Spec, name_of
from parerm._absorb.normalising import Normalised, normalised
from parerm._absorb.panel import Recipe, rows_of
from parerm._absorb.panel_loading import Loaded, load_panels
from parerm._absorb.panel_newton import PanelFit, PanelProblem, fit_panels
from parerm._data.coding import Coding
from parerm._data.penalty_names import check_terms, term_factors
from parerm._data.source import ABSORBED_ROLE, Source, warn_of_merged_labels
from parerm._data.split import Layout
from parerm._engine.meter import Meter
from parerm._estimators import absorb_refusals, refusals
from parerm._estimators.ordered_labels import warn_of_ordered_labels
from parerm._estimators.settings import Settings
from parerm._inference.absorbed_covariance import AbsorbedErrors
from parerm._inference.covariance import warn_of_few_curved_rows
from parerm._inference.fitted import Estimates, Fitted
from parerm._inference.report import Report
from parerm._inference.statistics import Statistics, statistics_of
from parerm._shard.backends import choose_backend
from parerm._shard.moments import Moments
from parerm._solvers.null import null_loss
from parerm._solvers.objective import Objective
from parerm._typing import Array
from parerm.losses._family import family_of


def fit_absorbed(
    settings: Settings, source: Source, coding: Coding, meter: Meter
) -> tuple[Fitted, int]:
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
    fit = fit_panels(loaded, problem)
    return _conclude(settings, source, loaded, fit), fit.n_iter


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


def _conclude(settings: Settings, source: Source, loaded: Loaded, fit: PanelFit) -> Fitted:
    moments, specs, meter = fit.moments, source.absorbed, loaded.panels.meter
    alpha, estimate = settings.strength.alpha(moments.weight), normalised(loaded, fit, specs)
    aliased = np.append(False, fit.end.orthogonal.is_aliased)
    n_absorbed = 1 + sum(estimate.n_parameters)
    n_fitted = n_absorbed + int((~aliased[1:]).sum())
    statistics = _statistics(settings, loaded, fit, n_fitted)
    cov_type, covariance = settings.cov_type, None
    if cov_type == "auto":
        cov_type = "cluster" if source.has("clusters") else "HC0"
    if cov_type is not None:
        warn_of_few_curved_rows(settings.loss, moments.n_rows, fit.end.totals.n_flat, n_fitted)
        factors = term_factors(loaded.schema, settings.penalty_factor)
        errors = AbsorbedErrors(
            loaded=loaded,
            fit=fit,
            objective=Objective.of(
                settings.loss, moments, alpha, False, settings.seed, factors=factors
            ),
            alpha=alpha * factors[1:],
            n_parameters=estimate.n_parameters,
            dispersion=statistics.dispersion,
        )
        use_t = settings.use_t is not False
        covariance = errors.covariance(cov_type, source.n_clusterings, use_t=use_t)
    n_bytes = source.table.bytes_to_read(source.column_names)
    report = Report(
        method=settings.method,
        route=f"{fit.route}; {choose_backend(1).name} back end",
        n_rows=moments.n_rows,
        n_dropped=loaded.census.n_dropped,
        missing_by_column=dict(loaded.census.missing_by_column),
        n_clusters=covariance.n_clusters if covariance else None,
        cluster_counts=covariance.cluster_counts if covariance else (),
        n_shards=len(loaded.panels.references),
        rounds=meter.rounds,
        data_reads=meter.data_reads,
        bytes_read=None if n_bytes is None else round(n_bytes * meter.data_reads),
        bytes_sent=meter.bytes_sent,
        distance=fit.end.distance,
        distance_is_estimate=True,
        converged=fit.converged,
        seconds=meter.seconds,
        **asdict(statistics),
        generalization_gap=None,
        tic=None,
        primal_residuals=None,
        dual_residuals=None,
        absorbed_levels={
            name_of(spec): int(found.is_fitted.sum())
            for spec, found in zip(specs, loaded.factors, strict=True)
        },
        n_absorbed=n_absorbed,
        n_singletons=loaded.n_singletons,
        n_uninformative=loaded.n_uninformative,
        connected_groups=estimate.n_groups,
    )
    estimates = Estimates(
        coef=estimate.coef,
        covariance_root=covariance.root if covariance else None,
        aliased=aliased,
        separated=estimate.separated,
        is_complete=fit.is_complete,
        effective_counts=_where_defined(covariance.counts, aliased, estimate)
        if covariance
        else None,
        probes=None if estimate.probe is None else estimate.probe[:, None],
        df=covariance.df if covariance else None,
    )
    trials = None
    if family_of(settings.loss).name == "binomial":
        trials = moments.weight if loaded.schema.classes is None else moments.targets.n_observations
    return Fitted(
        schema=loaded.schema,
        loss=settings.loss,
        estimates=estimates,
        report=report,
        alpha=alpha,
        fit_intercept=False,
        cov_type=cov_type,
        named={r: c for r, c in source.roles.named.items() if not r.startswith(ABSORBED_ROLE)},
        has_offset=source.has_offset,
        l1_ratio=settings.strength.l1_ratio,
        penalty_factor=dict(settings.penalty_factor),
        is_frequency=settings.is_frequency,
        numbering=source.table.numbering,
        na_values=source.table.na_values,
        is_repaired=covariance is not None and covariance.is_repaired,
        effects=replace(estimate.effects, trials=None if trials is None else float(trials)),
    )


def _where_defined(counts: Array | None, aliased: Array, estimate: Normalised) -> Array | None:
    return None if counts is None else np.where(aliased | estimate.separated, np.inf, counts)


def _statistics(settings: Settings, loaded: Loaded, fit: PanelFit, n_fitted: int) -> Statistics:
    """The null model is one constant, on the rows that were kept."""
    moments, totals = fit.moments, fit.end.totals
    with loaded.panels.engine(rows_of, None) as engine:
        null = null_loss(engine, Objective.of(settings.loss, moments.of_intercept(), 0.0, True, 0))
    return statistics_of(
        settings.loss,
        moments,
        mean_loss=float(totals.loss / moments.weight),
        null_loss=null,
        pearson=float(totals.pearson),
        n_fitted=n_fitted,
        is_penalised=settings.strength.value > 0,
    )
