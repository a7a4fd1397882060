"""The steps of a fit."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial

from sklearn.exceptions import ConvergenceWarning

from parerm._absorb.factor_spec import resolve, roles_of
from parerm._data import penalty_names
from parerm._data.coding import Coding
from parerm._data.formula_binding import bind, target_argument
from parerm._data.inputs import open_input
from parerm._data.loading import Dataset, load
from parerm._data.source import (
    Roles,
    Source,
    choose_features,
    split_arguments,
    warn_of_merged_labels,
)
from parerm._data.split import Layout
from parerm._engine.meter import Meter, metered
from parerm._engine.threads import single_blas_thread
from parerm._estimators import absorb_refusals, dispersion_refusals, refusals
from parerm._estimators.absorbing import fit_absorbed
from parerm._estimators.measuring import measure_shards, objective_of, survey_pieces
from parerm._estimators.ordered_labels import warn_of_ordered_labels
from parerm._estimators.settings import Settings
from parerm._inference import absorbed_notes, diagnoses, thin
from parerm._inference.chosen import chosen_covariance, chosen_terms
from parerm._inference.covariance import estimate_covariance
from parerm._inference.fitted import Estimates, Fitted
from parerm._inference.ledger import Ledger
from parerm._inference.report import SAFE_DISTANCE, Report
from parerm._inference.statistics import fit_statistics
from parerm._shard.weighting import Weighting
from parerm._solvers.admm import admm
from parerm._solvers.average import (
    OneRound,
    average,
    checked_against_null,
    plain_round,
    shards_differ,
)
from parerm._solvers.debiased import SAFE_SHIFT, debiased_round, largest_shift
from parerm._solvers.digest import Digest
from parerm._solvers.dispersion import estimate_dispersion
from parerm._solvers.first_read import FirstRead
from parerm._solvers.local import NoLocalMinimiserError
from parerm._solvers.null import with_null_loss
from parerm._solvers.problem import Goal, Problem, Solution
from parerm._solvers.refine import refine
from parerm._solvers.route import MOST_DENSE_TERMS, choose_route
from parerm._warnings import (
    AveragingWarning,
    CollinearityWarning,
    SeparationWarning,
    StandardErrorWarning,
    warn,
)
from parerm.losses import NegativeBinomial, Poisson
from parerm.losses._counts import is_to_estimate
from parerm.losses._family import family_of


@dataclass(frozen=True)
class Call:
    """The arguments of ``fit``.

    Attributes
    ----------
    arguments : by role, such as "y" or "offset", a vector, a column's name or None
    features : the columns to use, if not all that have no other role
    """

    X: object
    arguments: Mapping[str, object]
    features: tuple[str, ...] | None = None

    @classmethod
    def of(cls, X: object, y: object, **roles: object) -> Call:
        unused = dict.fromkeys(("sample_weight", "offset", "exposure", "clusters"))
        return cls(X, {"y": y, **unused, **roles})


@dataclass(frozen=True)
class Prepared:
    """Shards that are loaded and measured, with the objective on them."""

    source: Source
    dataset: Dataset
    problem: Problem
    alpha: float
    is_shuffled: bool


def fit_model(settings: Settings, call: Call) -> tuple[Fitted, int]:
    """The fitted model, and the number of global updates."""
    with single_blas_thread(), metered(settings.progress) as meter:
        if is_to_estimate(settings.loss):
            return _fit_with_dispersion(settings, call, meter)
        if not settings.absorb:
            return fit_prepared(settings, prepare(settings, call, meter))
        fitted, n_iter = fit_absorbed(settings, *open_source(settings, call), meter)
        warn_of_caveats(settings, fitted, n_iter)
        return fitted, n_iter


def fit_prepared(settings: Settings, prepared: Prepared) -> tuple[Fitted, int]:
    solution = solve(settings, prepared)
    doubt = doubt_of_average(settings, prepared, solution)
    fitted = conclude(settings, prepared, solution, doubt)
    warn_of_caveats(settings, fitted, solution.n_iter)
    if doubt:
        warn(doubt, AveragingWarning)
    return fitted, solution.n_iter


def _fit_with_dispersion(settings: Settings, call: Call, meter: Meter) -> tuple[Fitted, int]:
    """Poisson's fit first, and from there the negative binomial's on the same shards."""
    dispersion_refusals.check_call(settings)
    earlier, guess = settings.earlier, None
    if earlier is not None and isinstance(earlier.loss, NegativeBinomial):
        guess = float(earlier.loss.dispersion)
        earlier = replace(earlier, loss=Poisson())
    settings = replace(settings, loss=Poisson(), earlier=earlier)
    prepared = prepare(settings, call, meter)
    dispersion_refusals.check_rows(prepared.problem.objective, prepared.source)
    poisson = solve(replace(settings, cov_type="HC0"), prepared)
    goal = Goal(tol=settings.tol, max_iter=settings.max_iter)
    problem, solution = estimate_dispersion(prepared.problem, poisson, goal, guess)
    fitted = conclude(settings, replace(prepared, problem=problem), solution)
    report = replace(
        fitted.report,
        estimated_dispersion=0.0 if solution.border is None else solution.border.value,
        aic=None if fitted.report.aic is None else fitted.report.aic + 2.0,
    )
    fitted = replace(fitted, report=report)
    warn_of_caveats(settings, fitted, solution.n_iter)
    return fitted, solution.n_iter


def doubt_of_average(settings: Settings, prepared: Prepared, solution: Solution) -> str | None:
    """Why a one-round method's intervals may not cover. Finding the cause may take a round."""
    if not (settings.averages and solution.distance > SAFE_DISTANCE):
        return None
    problem, is_debiased = prepared.problem, settings.method == "debiased"
    is_ordered = not prepared.is_shuffled and shards_differ(problem, solution)
    is_noise = is_debiased and largest_shift(solution, problem.objective) <= SAFE_SHIFT
    if is_noise and not is_ordered:
        return None
    shape = (problem.n_rows, int(problem.objective.free.sum()), problem.engine.n_shards)
    message = diagnoses.far_average(solution.distance, *shape, is_ordered, is_debiased)
    if solution.null_loss is not None and solution.loss > solution.null_loss:
        message += " It fits worse than a model with no features, as extreme values can cause."
    return message


def warn_of_caveats(settings: Settings, fitted: Fitted, n_iter: int) -> None:
    if message := diagnoses.unjudged(fitted) or absorbed_notes.incidental_parameters(fitted):
        warn(message)
    if message := diagnoses.collinearity(fitted):
        warn(message, CollinearityWarning)
    if message := diagnoses.separation(fitted) or absorbed_notes.diverging(fitted):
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


def open_source(settings: Settings, call: Call) -> tuple[Source, Coding]:
    if is_to_estimate(settings.loss):
        dispersion_refusals.check_call(settings)
    if settings.absorb:
        absorb_refusals.check_call(settings)
    refusals.check_call(settings, call.arguments)
    table = open_input(call.X)
    y = target_argument(settings.formula, call.arguments["y"], table.own_target)
    named, vectors = split_arguments(table, {**call.arguments, "y": y})
    refusals.check_clusterings(settings, {*named, *vectors})
    if settings.absorb and not table.is_table:
        raise TypeError("absorb names columns, so X must be a table, not an array.")
    absorbed = resolve(settings.absorb, table.columns)
    named |= roles_of(absorbed)
    plan = None
    if settings.formula is None:
        chosen = call.features
        features, factors, asked = choose_features(table, named, settings.categorical, chosen)
    else:
        plan, asked = bind(settings.formula, table, named, settings.categorical)
        plan = replace(plan, weights_repeat_rows=settings.is_frequency)
        features, factors = plan.features, frozenset()
    is_labels = family_of(settings.loss).takes_labels
    roles = Roles(
        features, factors, named, is_labels, settings.drop_missing, False, settings.loss, plan
    )
    penalty_names.check_columns(features, plan, settings.penalty_factor)
    coding = Coding(
        asked,
        settings.reference,
        settings.drop_first,
        settings.strength.value > 0,
        settings.fit_intercept,
        settings.pos_label,
        "labels"
        if settings.many_classes or family_of(settings.loss).has_output_per_class
        else "two labels",
        unpenalised=frozenset(
            penalty_names.unpenalised_groups(features, plan, settings.penalty_factor)
        ),
    )
    return Source(table, roles, vectors, absorbed), coding


def refuse_for_studies(settings: Settings) -> None:
    """Models whose plain fit takes a way of its own."""
    if settings.absorb:
        raise ValueError(
            "The studies compare methods, and absorbed factors (absorb) have only one."
        )
    if is_to_estimate(settings.loss):
        raise dispersion_refusals.refusal("Anything but a plain fit, such as a study,")


def prepare(settings: Settings, call: Call, meter: Meter) -> Prepared:
    source, coding = open_source(settings, call)
    refuse_for_studies(settings)
    warn_of_merged_labels(source)
    shuffle = settings.shuffle
    if shuffle == "auto":
        shuffle = settings.averages and not source.is_lazy
    layout = Layout(settings.n_shards, shuffle, settings.seed, settings.averages, settings.cache)
    survey = partial(survey_pieces, settings, source, coding)
    dataset, first = load(source, coding, layout, meter, survey)
    warn_of_ordered_labels(settings, source, dataset.schema)
    return set_up(settings, source, dataset, shuffle, first)


def set_up(
    settings: Settings,
    source: Source,
    dataset: Dataset,
    shuffle: bool,
    first: tuple[Weighting | None, FirstRead] | None = None,
) -> Prepared:
    """Set the objective on shards that are loaded, after a first round if they have had none."""
    weighting, read = first or measure_shards(settings, source, dataset.engine, dataset.schema)
    refusals.check_moments(read.moments, source, dataset.schema)
    penalty_names.check_terms(dataset.schema, settings.penalty_factor)
    refusals.check_memory(read.moments, dataset.engine.n_shards)
    centre = None if read.reading is None else read.reading.sums.centre
    objective = objective_of(settings, dataset.schema, read.moments, centre)
    refusals.check_start(objective, source)
    engine = dataset.engine if weighting is None else dataset.engine.through(weighting)
    problem = read.added_to(Problem.pooled(objective, engine))
    refusals.check_unpenalised(settings, problem, dataset.schema)
    return Prepared(source, dataset, problem, settings.strength.alpha(read.moments.weight), shuffle)


def _is_wide(prepared: Prepared) -> bool:
    return len(prepared.problem.objective.free) > MOST_DENSE_TERMS


def _cov_type(settings: Settings, prepared: Prepared) -> str | None:
    if settings.cov_type != "auto":
        return settings.cov_type
    if settings.has_lasso or (_is_wide(prepared) and not settings.errors_for):
        return None
    return "cluster" if prepared.source.has("clusters") else "HC0"


def _has_sums(settings: Settings, prepared: Prepared) -> bool:
    """Whether the fit ends with the Hessian and the meat of all rows."""
    is_wanted = settings.keeps_sums or _cov_type(settings, prepared) is not None
    return is_wanted and not _is_wide(prepared)


def solve(settings: Settings, prepared: Prepared, one_round: OneRound | None = None) -> Solution:
    """``one_round`` stands in for that of a method that averages."""
    needs_sandwich = _has_sums(settings, prepared)
    goal = Goal(tol=settings.tol, max_iter=settings.max_iter, needs_sandwich=needs_sandwich)
    route = choose_route(prepared.problem, settings.method)
    route = replace(route, polish=route.polish and settings.may_polish)
    methods: dict[str, Callable[..., Solution]] = {
        "refine": refine,
        "average": partial(average, one_round=one_round or plain_round),
        "debiased": partial(average, one_round=one_round or debiased_round),
        "admm": partial(admm, rho=settings.admm_rho),
    }
    method = methods[settings.method]
    try:
        solution = with_null_loss(prepared.problem, partial(method, route=route, goal=goal))
    except NoLocalMinimiserError as error:
        dataset = prepared.dataset
        message = diagnoses.flawed_shards(
            error.flaws, dataset.engine.n_shards, dataset.schema, prepared.is_shuffled
        )
        raise ValueError(message) from None
    return checked_against_null(prepared.problem, solution) if settings.averages else solution


def conclude(
    settings: Settings, prepared: Prepared, solution: Solution, doubt: str | None = None
) -> Fitted:
    dataset, problem, source = prepared.dataset, prepared.problem, prepared.source
    objective, meter = problem.objective, problem.engine.meter
    cov_type, statistics = _cov_type(settings, prepared), fit_statistics(problem, solution)
    covariance = None
    if cov_type is not None and _is_wide(prepared):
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
    can_grow = _has_sums(settings, prepared) and not (source.n_clusterings or solution.border)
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
