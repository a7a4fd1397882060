"""From any kind of solution to the fitted model, and its warnings."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from parerm._absorb.absorbed_fit import AbsorbedProblem, AbsorbedSolution
from parerm._covariance.absorbed import AbsorbedInfluence
from parerm._covariance.automatic import default_covariance
from parerm._covariance.estimate import (
    Covariance,
    estimate_covariance,
    is_exact_fit,
    with_unseen,
    without_empty_errors,
)
from parerm._covariance.influence import DenseInfluence, Influence
from parerm._covariance.kinked_errors import KinkedInfluence
from parerm._covariance.wide import WideInfluence, chosen_terms, inverse_of_chosen
from parerm._data.census import Census
from parerm._data.clusters import as_written
from parerm._data.schema import Schema
from parerm._data.source import ABSORBED_ROLE, Source
from parerm._engine.meter import Meter
from parerm._files.libsvm import Numbering
from parerm._fitting.defaults import Errors, choose_errors, is_wide
from parerm._fitting.new_files import files_read
from parerm._fitting.preparing import Prepared
from parerm._fitting.settings import Settings
from parerm._fitting.solving import has_sums
from parerm._lazy import sklearn_exceptions
from parerm._results import diagnoses
from parerm._results.caveats import caveats
from parerm._results.fitted import Estimates, Fitted, RunningSums, SiteSums, aliases_of, probes_of
from parerm._results.report import Report, Statistics, statistics_of, with_pearson
from parerm._shard.model import CompiledBackend
from parerm._solvers.kinked import KinkedSolution
from parerm._solvers.objective import Objective
from parerm._solvers.problem import Solution
from parerm._solvers.sufficient import SufficientStatistics, indicators
from parerm._typing import Array
from parerm._warnings import AveragingWarning, warn
from parerm.losses._counts import is_to_estimate
from parerm.losses._family import family_of


@dataclass(frozen=True, kw_only=True)
class Origin:
    """How the rows were given, as in ``Fitted``, and those that were incomplete."""

    named: Mapping[str, str]
    has_offset: bool
    numbering: Numbering | None
    na_values: tuple[str, ...]
    read_options: Mapping[str, Any]
    has_weights: bool
    binary: frozenset[str]  # of the columns that are no terms themselves
    n_dropped: int
    missing_by_column: Mapping[str, int]

    @classmethod
    def of(cls, source: Source, census: Census) -> Origin:
        return cls(
            named=as_written({r: c for r, c in source.roles.named.items() if r != "folds"}),
            has_offset=source.has_offset,
            numbering=source.table.numbering,
            na_values=source.table.na_values,
            read_options=source.table.read_options,
            has_weights=source.has("sample_weight"),
            binary=census.binary,
            n_dropped=census.n_dropped,
            missing_by_column=census.missing_by_column,
        )

    @classmethod
    def united(cls, parts: Sequence[Origin | Fitted | SiteSums]) -> Origin:
        """With the columns of the first. Files that are written in several ways set no rule."""
        counts = [part.report if isinstance(part, Fitted) else part for part in parts]
        first, options = parts[0], parts[0].read_options
        return cls(
            named=dict(first.named),
            has_offset=first.has_offset,
            numbering=first.numbering,
            na_values=tuple(dict.fromkeys(code for part in parts for code in part.na_values)),
            read_options={
                name: value
                for name, value in options.items()
                if all(part.read_options.get(name) == value for part in parts)
            },
            has_weights=any(part.has_weights for part in parts),
            binary=frozenset(first.binary).intersection(*(part.binary for part in parts)),
            n_dropped=sum(part.n_dropped for part in counts),
            missing_by_column=sum((Counter(p.missing_by_column) for p in counts), Counter[str]()),
        )


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """What every kind of fit hands to ``finish``.

    Attributes
    ----------
    alpha : the penalty on the scale of the mean loss
    influence : is called only if there is to be a covariance, since it may take rounds
    bytes_a_read : the size in storage of what one read takes, if it is of files
    doubt : as in ``Report``
    stale : a root of the whitened variance that rests on residuals at other coefficients
    """

    schema: Schema
    origin: Origin
    objective: Objective
    solution: Solution
    alpha: float
    influence: Callable[[], Influence]
    meter: Meter
    method: str
    route: str
    n_shards: int
    n_clusterings: int = 0
    bytes_a_read: float | None = None
    doubt: str | None = None
    running_sums: RunningSums | None = None
    stale: Array | None = None


def covariance_of(
    errors: Errors, influence: Influence, statistics: Statistics, *, is_exact: bool
) -> Covariance:
    assert errors.cov_type is not None
    if errors.cov_type == "auto":
        covariance = default_covariance(influence, use_t=errors.use_t)
    else:
        covariance = estimate_covariance(
            influence, errors.cov_type, statistics.dispersion, use_t=errors.use_t
        )
    bias = influence.solution.remaining_bias if isinstance(influence, AbsorbedInfluence) else None
    if errors.cov_type == "auto" and bias is not None and covariance.root is not None:
        # On many short levels it outgrows the noise, and intervals must still cover.
        covariance = replace(covariance, root=np.column_stack([covariance.root, bias]))
    if isinstance(influence, KinkedInfluence):
        covariance = influence.allowing_for_density(covariance)
    return without_empty_errors(covariance, influence, statistics.deviance, is_exact=is_exact)


def estimates_of(objective: Objective, solution: Solution, covariance: Covariance) -> Estimates:
    of_aliased = solution.null_directions[-1:] if solution.aliased.any() else ()
    return Estimates(
        coef=objective.model.uncentred(solution.theta),
        covariance_root=covariance.root,
        aliased=solution.aliased,
        separated=solution.separated,
        is_complete=solution.is_complete,
        held=objective.held,
        effective_counts=covariance.counts,
        probes=probes_of(objective, solution.null_directions),
        df=covariance.df,
        has_error=covariance.has_error,
        loadings=covariance.loadings,
        covariations=covariance.covariations,
        unseen=covariance.unseen,
        negative_root=covariance.negative_root,
        alias_probes=probes_of(objective, of_aliased),
        aliases=aliases_of(objective, *of_aliased) if of_aliased and covariance.cov_type else None,
    )


def finish(settings: Settings, outcome: Outcome) -> Fitted:
    objective, solution, origin = outcome.objective, outcome.solution, outcome.origin
    estimates_dispersion = is_to_estimate(settings.loss)
    statistics = statistics_of(objective, solution, n_extra=int(estimates_dispersion))
    errors = choose_errors(settings, len(objective.free), outcome.n_clusterings)
    is_exact = outcome.schema.classes is None and is_exact_fit(objective, statistics.deviance)
    if is_wide(len(objective.free)) and objective.held is not None:
        is_chosen = chosen_terms(outcome.schema, settings.errors_for, settings.fit_intercept)
        errors = errors if (is_chosen & ~objective.held).any() else Errors(None)
    covariance = Covariance()
    if errors.cov_type is not None:
        influence = outcome.influence()
        covariance = covariance_of(errors, influence, statistics, is_exact=is_exact)
        if outcome.stale is not None:
            covariance = with_unseen(covariance, influence.whitener @ outcome.stale)
    meter, gap, n_bytes = outcome.meter, covariance.gap, outcome.bytes_a_read
    extra_errors = covariance.extra_errors
    residuals = None if solution.residuals is None else solution.residuals.T.tolist()
    dispersion = 0.0 if solution.border is None else float(solution.border.values[0])
    report = Report(
        method=outcome.method,
        route=outcome.route,
        n_rows=objective.moments.n_rows,
        n_dropped=origin.n_dropped,
        missing_by_column=dict(origin.missing_by_column),
        n_clusters=min(covariance.cluster_counts, default=None),
        cluster_counts=covariance.cluster_counts,
        n_shards=outcome.n_shards,
        rounds=meter.rounds,
        data_reads=meter.data_reads,
        bytes_read=None if n_bytes is None else round(n_bytes * meter.reads),
        bytes_sent=meter.bytes_sent,
        distance=float(solution.distance),
        distance_is_estimate=solution.distance_is_estimate,
        converged=bool(solution.converged),
        seconds=meter.seconds,
        doubt=outcome.doubt,
        **asdict(statistics),
        generalization_gap=gap,
        tic=None if gap is None else float(solution.loss) + gap,
        primal_residuals=tuple(residuals[0]) if residuals else None,
        dual_residuals=tuple(residuals[1]) if residuals else None,
        estimated_dispersion=dispersion if estimates_dispersion else None,
        dispersion_std_error=None if extra_errors is None else float(extra_errors[0]),
    )
    return Fitted(
        schema=outcome.schema,
        loss=objective.model.loss,
        estimates=estimates_of(objective, solution, covariance),
        report=report,
        alpha=outcome.alpha,
        fit_intercept=settings.fit_intercept and not (settings.absorb or outcome.schema.is_ordered),
        cov_type=covariance.cov_type,
        has_default_errors=errors.cov_type == "auto",
        named={r: c for r, c in origin.named.items() if not r.startswith(ABSORBED_ROLE)},
        has_offset=origin.has_offset,
        l1_ratio=settings.strength.l1_ratio,
        penalty_factor=dict(settings.penalty_factor),
        is_frequency=settings.is_frequency,
        numbering=origin.numbering,
        na_values=origin.na_values,
        read_options=dict(origin.read_options),
        has_weights=origin.has_weights,
        binary=_binary_columns(outcome),
        is_exact=is_exact,
        is_stale=outcome.stale is not None,
        running_sums=outcome.running_sums,
    )


def _binary_columns(outcome: Outcome) -> tuple[str, ...]:
    schema, known = outcome.schema, outcome.origin.binary
    found = schema.plain_numbers(indicators(outcome.objective.moments))
    return (*found, *sorted(known))


def conclude(
    settings: Settings, prepared: Prepared, solution: Solution, doubt: str | None = None
) -> Fitted:
    """``finish``, for a fit that has all its rows."""
    prepared = prepared.at(solution)
    dataset, problem, source = prepared.dataset, prepared.problem, prepared.source
    objective, solution = problem.objective, with_pearson(problem, solution)
    can_grow = has_sums(settings, prepared) and not (
        source.n_clusterings
        or solution.border
        or settings.bounds
        or settings.absorb
        or dataset.schema.is_ordered
        or isinstance(solution, KinkedSolution)
    )
    sufficient = SufficientStatistics.of_solution(objective, solution) if can_grow else None
    witnesses = dataset.census.witnesses
    outcome = Outcome(
        schema=dataset.schema,
        origin=Origin.of(source, dataset.census),
        objective=objective,
        solution=solution,
        alpha=prepared.alpha,
        influence=partial(influence_of, settings, prepared, solution),
        meter=problem.engine.meter,
        method=settings.method,
        route="; ".join([*solution.stages, _back_ends(objective)]),
        n_shards=dataset.engine.n_shards,
        n_clusterings=source.n_clusterings,
        bytes_a_read=source.table.bytes_to_read(source.column_names),
        doubt=doubt,
        running_sums=None
        if sufficient is None
        else RunningSums(sufficient, files=files_read(source, witnesses), witnesses=(witnesses,)),
    )
    fitted = finish(settings, outcome)
    if isinstance(problem, AbsorbedProblem) and isinstance(solution, AbsorbedSolution):
        return _with_effects(fitted, problem, solution)
    return fitted


def _back_ends(objective: Objective) -> str:
    """A worker that lacks the compiled loops falls back on NumPy."""
    own, of_workers = objective.model.backend, objective.moments.backends
    names = of_workers if isinstance(own, CompiledBackend) and of_workers else {own.name}
    return f"{' and '.join(sorted(names))} back end{'s' * (len(names) > 1)}"


def influence_of(settings: Settings, prepared: Prepared, solution: Solution) -> Influence:
    problem, schema = prepared.problem, prepared.dataset.schema
    shared: dict[str, Any] = {
        "objective": problem.objective,
        "solution": solution,
        "n_ways": prepared.source.n_clusterings,
    }
    if isinstance(problem, AbsorbedProblem):
        panels = problem.loaded.panels
        shared["n_ways"] = shared["n_ways"] or int(panels.cluster_factor is not None)
        return AbsorbedInfluence(panels=panels, **shared)
    if isinstance(solution, KinkedSolution):
        return KinkedInfluence.of(problem, solution, prepared.source.n_clusterings)
    if not is_wide(len(solution.theta)):
        return DenseInfluence(problem=problem, **shared)
    is_chosen = chosen_terms(schema, settings.errors_for, settings.fit_intercept)
    if (held := problem.objective.held) is not None:
        is_chosen = is_chosen & ~held
    covered, inverse = inverse_of_chosen(problem, solution, schema, is_chosen, settings.tol)
    return WideInfluence(problem=problem, covered=covered, inverse=inverse, **shared)


def _with_effects(fitted: Fitted, problem: AbsorbedProblem, solution: AbsorbedSolution) -> Fitted:
    loaded, estimate, moments = problem.loaded, solution.estimate, problem.objective.moments
    factors = zip(estimate.effects.factors, loaded.factors, strict=True)
    report = replace(
        fitted.report,
        absorbed_levels={own.name: int(found.is_fitted.sum()) for own, found in factors},
        n_absorbed=solution.n_absorbed,
        n_singletons=loaded.n_singletons,
        n_uninformative=loaded.n_uninformative,
        connected_groups=estimate.n_groups,
        bias_correction=solution.bias_correction,
    )
    trials = None
    if family_of(fitted.loss).name == "binomial":
        has_labels = fitted.schema.classes is not None
        trials = float(moments.targets.n_observations if has_labels else moments.weight)
    factor, clustered_by = loaded.panels.cluster_factor, None
    if factor is not None and "clusters" not in fitted.named:
        clustered_by = estimate.effects.factors[factor].name
    probes = None if estimate.probe is None else estimate.probe[:, None]
    is_separated, aliases = solution.separated.any() or estimate.effects.n_diverging, None
    if fitted.cov_type is not None and solution.aliased.any():
        aliases = aliases_of(problem.objective, solution.fit.end.columns.coef[:, solution.aliased])
    return replace(
        fitted,
        report=report,
        clustered_by=clustered_by,
        estimates=replace(
            fitted.estimates,
            probes=probes,
            alias_probes=None if is_separated else probes,
            aliases=aliases,
        ),
        effects=replace(estimate.effects, trials=trials),
    )


def warn_of_caveats(settings: Settings, fitted: Fitted, n_iter: int) -> None:
    report = fitted.report
    for message, category in caveats(fitted):
        warn(message, category)
    # Shares that need another round say so in their doubt, with its own remedy.
    if not report.converged and report.method != "combine":
        limits = (settings.tol, settings.max_iter)
        warn(
            diagnoses.non_convergence(report, n_iter, *limits),
            sklearn_exceptions.ConvergenceWarning,
        )
    if report.doubt:
        warn(report.doubt, AveragingWarning)
