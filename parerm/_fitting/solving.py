"""Run the method that the settings ask for."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from parerm._absorb.absorbed_fit import AbsorbedProblem, fit_absorbed
from parerm._absorb.incidental import without_bias
from parerm._fitting.defaults import choose_errors, is_wide
from parerm._fitting.preparing import Prepared
from parerm._fitting.resuming import resumed
from parerm._fitting.settings import Settings
from parerm._penalty import Bounded
from parerm._results import diagnoses
from parerm._results.fitted import term_names
from parerm._results.report import SAFE_DISTANCE
from parerm._solvers.admm import admm
from parerm._solvers.average import (
    SAFE_SHIFT,
    NoLocalMinimiserError,
    OneRound,
    average,
    checked_against_null,
    debiased_round,
    largest_shift,
    plain_round,
    shards_differ,
)
from parerm._solvers.dispersion import estimate_dispersion
from parerm._solvers.held import marked, refit_held
from parerm._solvers.kinked_admm import kinked_admm
from parerm._solvers.problem import Goal, Problem, Solution
from parerm._solvers.refine import refine
from parerm._solvers.route import Steps, choose_route
from parerm._solvers.submodels import with_null_loss
from parerm._warnings import CollinearityWarning, warn
from parerm.losses._counts import is_to_estimate
from parerm.losses._family import family_of


def doubt_of_average(settings: Settings, prepared: Prepared, solution: Solution) -> str | None:
    """Why a one-round method's intervals may not cover. Finding the cause may take a round."""
    if not (settings.averages and solution.distance > SAFE_DISTANCE):
        return None
    problem, is_debiased = prepared.problem, settings.method == "debiased"
    if solution.sandwich is None:
        return diagnoses.far_wide_average(solution.distance, problem.engine.n_shards)
    is_ordered = not prepared.is_shuffled and shards_differ(problem, solution)
    is_noise = is_debiased and largest_shift(solution, problem.objective) <= SAFE_SHIFT
    if is_noise and not is_ordered:
        return None
    shape = (problem.n_rows, int(problem.objective.free.sum()), problem.engine.n_shards)
    has_kink = family_of(problem.objective.model.loss).has_kink
    message = diagnoses.far_average(solution.distance, *shape, is_ordered, is_debiased, has_kink)
    if solution.null_loss is not None and solution.loss > solution.null_loss:
        message += " It fits worse than a model with no features, as extreme values can cause."
    return message


def has_sums(settings: Settings, prepared: Prepared) -> bool:
    """Whether the fit ends with the Hessian and the meat of all rows."""
    size = len(prepared.problem.objective.free)
    errors = choose_errors(settings, size, prepared.source.n_clusterings)
    return (settings.keeps_sums or errors.cov_type is not None) and not is_wide(size)


def solve(
    settings: Settings,
    prepared: Prepared,
    one_round: OneRound | None = None,
    *,
    is_quiet: bool = False,
) -> Solution:
    """``one_round`` stands in for that of a method that averages.

    A quiet fit is one of many: it shows no progress, and needs no null model or covariance.
    """
    goal = Goal(tol=settings.tol, max_iter=settings.max_iter, is_quiet=is_quiet)
    problem, trimmed = prepared.problem, prepared.trimmed
    solution = _checkpointed(
        settings, replace(prepared, problem=prepared.to_solve), goal, one_round
    )
    if trimmed is not None:
        solution = trimmed.solution(solution, problem.objective)
    if isinstance(box := problem.objective.penalty, Bounded) and not is_quiet:
        solution = _with_held(settings, prepared, goal, solution, box)
    if prepared.checkpoint is not None:
        prepared.checkpoint.unfinished |= not solution.converged
    return solution


def _checkpointed(
    settings: Settings, prepared: Prepared, goal: Goal, one_round: OneRound | None
) -> Solution:
    if (checkpoint := prepared.checkpoint) is None:
        return _solve(settings, prepared, goal, one_round)
    slot = checkpoint.slot(prepared.alpha, settings.strength.l1_ratio)
    if (problem := resumed(prepared.problem, slot)) is not None:
        prepared = replace(prepared, problem=problem)
    solution = _solve(settings, prepared, replace(goal, slot=slot), one_round)
    if problem is not None and solution.stages[:1] == ("warm start",):
        return replace(solution, stages=("checkpoint start", *solution.stages[1:]))
    return solution


def _solve(
    settings: Settings, prepared: Prepared, goal: Goal, one_round: OneRound | None
) -> Solution:
    problem, is_quiet = prepared.problem, goal.is_quiet
    if isinstance(problem, AbsorbedProblem):
        absorbed = fit_absorbed(problem, goal)
        is_biased = family_of(settings.loss).name == "binomial"
        # A path, and an L1 penalty's zeros, are those of the plain objective.
        if is_biased and settings.bias_correction and not (is_quiet or settings.has_lasso):
            return without_bias(
                problem, absorbed, has_labels=prepared.dataset.schema.classes is not None
            )
        return absorbed
    penalty = problem.objective.penalty
    if is_to_estimate(settings.loss):
        poisson = _by_method(
            settings, prepared, replace(goal, needs_sandwich=penalty.is_smooth), None
        )
        return estimate_dispersion(problem, poisson, goal)
    has_sandwich = has_sums(settings, prepared) and penalty.is_smooth and not is_quiet
    return _by_method(settings, prepared, replace(goal, needs_sandwich=has_sandwich), one_round)


def _with_held(
    settings: Settings, prepared: Prepared, goal: Goal, bounded: Solution, box: Bounded
) -> Solution:
    """Errors and diagnoses come from the smooth model with the bounds that bind held fixed."""
    problem, objective = prepared.problem, prepared.problem.objective
    is_needed = has_sums(settings, prepared) or objective.has_unpenalised_slopes
    if settings.has_lasso or is_wide(len(objective.free)) or not is_needed:
        return marked(problem, bounded, box)

    def refit(smooth: Problem) -> Solution:
        return _solve(
            replace(settings, method="refine"), replace(prepared, problem=smooth), goal, None
        )

    solution, tied = refit_held(problem, bounded, box, refit, settings.tol)
    if names := term_names(prepared.dataset.schema, tied):
        warn(diagnoses.collinear_within_bounds(names), CollinearityWarning)
    return solution


def _by_method(
    settings: Settings, prepared: Prepared, goal: Goal, one_round: OneRound | None
) -> Solution:
    route = choose_route(prepared.problem, settings.method)
    route = replace(route, polish=route.polish and settings.may_polish)
    methods: dict[str, Callable[..., Solution]] = {
        "refine": refine,
        "average": partial(average, one_round=one_round or plain_round),
        "debiased": partial(average, one_round=one_round or debiased_round),
        "admm": partial(admm, rho=settings.admm_rho),
    }
    if route.steps == Steps.INTERIOR:
        methods["admm"] = lambda problem, route, goal: kinked_admm(problem, goal, settings.admm_rho)
    method = partial(methods[settings.method], route=route, goal=goal)
    if goal.is_quiet:
        return method(prepared.problem)
    try:
        solution = with_null_loss(prepared.problem, method)
    except NoLocalMinimiserError as error:
        dataset = prepared.dataset
        message = diagnoses.flawed_shards(
            error.flaws, dataset.engine.n_shards, dataset.schema, prepared.is_shuffled
        )
        raise ValueError(message) from None
    return checked_against_null(prepared.problem, solution) if settings.averages else solution
