"""From a solution to the fitted model, and its warnings."""

from __future__ import annotations

from dataclasses import asdict, replace

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from parerm._absorb.factor_spec import name_of
from parerm._absorb.normalising import Normalised, normalised
from parerm._absorb.panel import rows_of
from parerm._absorb.panel_loading import Loaded
from parerm._absorb.panel_newton import PanelFit
from parerm._covariance.absorbed_covariance import AbsorbedErrors
from parerm._covariance.chosen import chosen_covariance, chosen_terms
from parerm._covariance.estimate import estimate_covariance, warn_of_few_curved_rows
from parerm._data.penalty_names import term_factors
from parerm._data.source import ABSORBED_ROLE, Source
from parerm._fitting.preparing import Prepared
from parerm._fitting.settings import Settings
from parerm._fitting.solving import cov_type_of, has_sums, is_wide
from parerm._results import diagnoses, thin
from parerm._results.fitted import Estimates, Fitted, Ledger
from parerm._results.report import Report, Statistics, fit_statistics, statistics_of
from parerm._shard.backends import choose_backend
from parerm._solvers.digest import Digest
from parerm._solvers.null import null_loss
from parerm._solvers.objective import Objective
from parerm._solvers.problem import Solution
from parerm._typing import Array
from parerm._warnings import (
    CollinearityWarning,
    SeparationWarning,
    StandardErrorWarning,
    warn,
)
from parerm.losses._family import family_of


def warn_of_caveats(settings: Settings, fitted: Fitted, n_iter: int) -> None:
    if message := diagnoses.unjudged(fitted) or diagnoses.incidental_parameters(fitted):
        warn(message)
    if message := diagnoses.collinearity(fitted):
        warn(message, CollinearityWarning)
    if message := diagnoses.separation(fitted) or diagnoses.diverging(fitted):
        warn(message, SeparationWarning)
    for caveat in (
        thin.thin_errors,
        thin.ignored_clusters,
        thin.repaired_covariance,
        thin.stale_sandwich,
    ):
        if message := caveat(fitted):
            warn(message, StandardErrorWarning)
    if not fitted.report.converged:
        limits = (settings.tol, settings.max_iter)
        warn(diagnoses.non_convergence(fitted.report, n_iter, *limits), ConvergenceWarning)


def conclude(
    settings: Settings, prepared: Prepared, solution: Solution, doubt: str | None = None
) -> Fitted:
    dataset, problem, source = prepared.dataset, prepared.problem, prepared.source
    objective, meter = problem.objective, problem.engine.meter
    cov_type, statistics = cov_type_of(settings, prepared), fit_statistics(problem, solution)
    covariance = None
    if cov_type is not None and is_wide(prepared):
        covariance = chosen_covariance(
            problem,
            solution,
            dataset.schema,
            chosen_terms(dataset.schema, settings.errors_for, settings.fit_intercept),
            cov_type,
            statistics.dispersion,
            source.n_clusterings,
            use_t=settings.uses_t(source.n_clusterings),
            tol=settings.tol,
        )
    elif cov_type is not None:
        covariance = estimate_covariance(
            problem,
            solution,
            cov_type,
            statistics.dispersion,
            source.n_clusterings,
            use_t=settings.uses_t(source.n_clusterings),
        )
    gap = covariance.gap if covariance else None
    residuals = None if solution.residuals is None else solution.residuals.T.tolist()
    n_bytes = source.table.bytes_to_read(source.column_names)
    report = Report(
        method=settings.method,
        route="; ".join([*solution.stages, f"{objective.model.backend.name} back end"]),
        n_rows=objective.moments.n_rows,
        n_dropped=dataset.census.n_dropped,
        missing_by_column=dict(dataset.census.missing_by_column),
        n_clusters=covariance.n_clusters if covariance else None,
        cluster_counts=covariance.cluster_counts if covariance else (),
        n_shards=dataset.engine.n_shards,
        rounds=meter.rounds,
        data_reads=meter.data_reads,
        bytes_read=None if n_bytes is None else round(n_bytes * meter.reads),
        bytes_sent=meter.bytes_sent,
        distance=float(solution.distance),
        distance_is_estimate=solution.distance_is_estimate,
        converged=bool(solution.converged),
        seconds=meter.seconds,
        doubt=doubt,
        **asdict(statistics),
        generalization_gap=gap,
        tic=None if gap is None else float(solution.loss) + gap,
        primal_residuals=tuple(residuals[0]) if residuals else None,
        dual_residuals=tuple(residuals[1]) if residuals else None,
        dispersion_std_error=covariance.of_dispersion if covariance else None,
    )
    root, counts = (covariance.root, covariance.counts) if covariance else (None, None)
    estimates = Estimates.of(
        solution, objective, root, counts, covariance.df if covariance else None
    )
    can_grow = has_sums(settings, prepared) and not (source.n_clusterings or solution.border)
    digest = Digest.of_solution(objective, solution) if can_grow else None
    return Fitted(
        dataset.schema,
        objective.model.loss,
        replace(estimates, has_error=covariance.has_error if covariance else None),
        report,
        prepared.alpha,
        settings.fit_intercept,
        cov_type,
        dict(source.roles.named),
        has_offset=source.has_offset,
        l1_ratio=settings.strength.l1_ratio,
        penalty_factor=dict(settings.penalty_factor),
        is_frequency=settings.is_frequency,
        numbering=source.table.numbering,
        na_values=source.table.na_values,
        is_repaired=covariance is not None and covariance.is_repaired,
        ledger=None if digest is None else Ledger(digest),
    )


def conclude_absorbed(settings: Settings, source: Source, loaded: Loaded, fit: PanelFit) -> Fitted:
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
