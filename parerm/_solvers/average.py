"""The shards' own minimisers, their plain and debiased means, and how far those are off.

A shard's minimiser is biased for two reasons, both of order 1 / its rows: its Hessian varies with
its gradient, and its loss is not quadratic. Weighting by the Hessians removes the first exactly.
Each shard estimates the second as what its gradient gains over the spread of its own sandwich.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np
from scipy import special

from parerm._design import Basis
from parerm._memory import count_bytes
from parerm._sandwich import Bread
from parerm._shard.moments import measure
from parerm._shard.rows import Shard
from parerm._shard.sums import Sums, gradient_sums, skew_sums, unshrunk_meat
from parerm._solvers.exact import ExactCurvature
from parerm._solvers.kinked import beside_minimiser, pooled_fit, solve_kinked
from parerm._solvers.metrics import precondition
from parerm._solvers.newton_cg import WideCurvature
from parerm._solvers.objective import Objective, lacks_intercept
from parerm._solvers.outline import exact_block
from parerm._solvers.problem import Goal, Outline, Problem, Solution
from parerm._solvers.rank import find_rank
from parerm._solvers.refine import find_start, refine
from parerm._solvers.route import MOST_DENSE_TERMS, Route, Steps, choose_route
from parerm._solvers.sampled import SampledCurvature, draw_sample, sample_problem
from parerm._solvers.submodels import undetermined
from parerm._typing import Array
from parerm.losses._family import family_of

_MOST_LBFGS_STEPS = 60
_MOST_STEPS = 160
_MOST_ATTEMPTS = 3
# Unequal variances alone can put the two measures of distance a few times apart.
_MOST_UNDERSTATED = 3.0
# In the coverage study, fits shifted further were rare where intervals held, and usual elsewhere.
SAFE_SHIFT = 0.7


@dataclass(frozen=True)
class Flaw:
    """Why a shard has no unique minimiser. Returned as data, to be worded on the driver.

    Attributes
    ----------
    only_target : the one value of the target, if that is the cause
    absent_class : a class that no row has, if that is
    aliased, separated : the coefficients that the shard cannot determine, as masks
    term_means : where terms are aliased, their means, which show the levels that are absent. A
        penalised term has NaN.
    """

    n_rows: int
    only_target: float | None = None
    absent_class: int | None = None
    aliased: Array | None = None
    separated: Array | None = None
    term_means: Array | None = None


@dataclass(frozen=True)
class LocalFit:
    weight: float
    theta: Array
    remainder: Array
    converged: bool


@dataclass
class NoLocalMinimiserError(Exception):
    """Some shards, by position, have no unique minimiser."""

    flaws: dict[int, Flaw]


@dataclass(frozen=True)
class Round:
    """The shards' fits, and the mean that is made of them.

    Attributes
    ----------
    stage : that mean in words, for the report
    correction : what was added to it against its bias, if anything
    """

    fits: list[LocalFit]
    theta: Array
    stage: str
    correction: Array | None = None

    @classmethod
    def of(cls, fits: list[LocalFit]) -> Round:
        shares = np.array([fit.weight for fit in fits]) / sum(fit.weight for fit in fits)
        return cls(fits, shares @ np.array([fit.theta for fit in fits]), "their mean")


OneRound: TypeAlias = Callable[[Problem, float], Round]


def sound_fits(results: Sequence[LocalFit | Flaw | None]) -> list[LocalFit]:
    flaws = {k: result for k, result in enumerate(results) if isinstance(result, Flaw)}
    if flaws:
        raise NoLocalMinimiserError(flaws)
    return [result for result in results if isinstance(result, LocalFit)]


def fit_shard(shard: Shard, objective: Objective, tol: float) -> LocalFit | Flaw | None:
    """Minimise to about ``tol`` of the pooled fit's standard errors. None for an empty shard."""
    if not len(shard):
        return None
    if lacks_intercept(objective, shard.target):
        if shard.target.min() == shard.target.max():
            return Flaw(len(shard), only_target=float(shard.target[0]))
        absent = np.setdiff1d(np.arange(objective.model.n_outputs), shard.target)
        return Flaw(len(shard), absent_class=int(absent[0]))
    problem = Problem.local(objective, shard)
    own_tol = tol * np.sqrt(min(problem.n_effective / objective.moments.n_effective, 1.0))
    solution = _solve_shard(problem, Goal(tol=own_tol, max_iter=_MOST_STEPS))
    if isinstance(solution, Flaw):
        # A penalised level may be absent, and is not the cause.
        is_unpenalised = objective.penalty.unpenalised[:: objective.model.n_outputs]
        return replace(
            solution, term_means=np.where(is_unpenalised, measure(shard).terms.mean, np.nan)
        )
    if solution.separated.any():
        return Flaw(len(shard), separated=solution.separated)
    return LocalFit(shard.weight, solution.theta, solution.remainder, solution.converged)


def _solve_shard(problem: Problem, goal: Goal) -> Solution | Flaw:
    route = choose_route(problem, "local")
    if route.steps == Steps.NEWTON_CG:
        return _solve_wide_shard(problem, route, goal)
    if route.steps == Steps.INTERIOR:
        end = solve_kinked(problem, goal)
        return Flaw(problem.n_rows, aliased=end.aliased) if end.aliased.any() else end
    start = find_start(problem, route, needs_gram=True)
    if start.aliased.any():
        return Flaw(problem.n_rows, aliased=start.aliased)
    point, n_iter = start.run_lbfgs(0.7 * goal.tol, _MOST_LBFGS_STEPS)
    # The Newton loop confirms the point, and takes over where L-BFGS-B fell short.
    return start.curvature(goal, point).solved(max(n_iter, 1))


def _solve_wide_shard(problem: Problem, route: Route, goal: Goal) -> Solution | Flaw:
    """The ridge determines all but a few terms, and those are checked by themselves."""
    if problem.objective.has_unpenalised_slopes:
        aliased, separated = undetermined(problem)
        if aliased.any():
            return Flaw(problem.n_rows, aliased=aliased)
        if separated.any():
            return Flaw(problem.n_rows, separated=separated)
    return refine(problem, route, goal)


def plain_round(problem: Problem, tol: float) -> Round:
    results = problem.engine.gather("local fits", fit_shard, problem.objective, tol)
    return Round.of(sound_fits(results))


def average(problem: Problem, route: Route, goal: Goal, one_round: OneRound) -> Solution:
    if route.steps == Steps.NEWTON_CG and not goal.needs_sandwich:
        return _wide_average(problem, goal, one_round)
    try:
        return _average(problem, route, goal, one_round)
    except NoLocalMinimiserError as error:
        # If every shard has full rank, so have all rows. Only now must those be judged.
        if any(flaw.aliased is None for flaw in error.flaws.values()):
            raise
        rank = find_rank(problem, problem.objective.start)
        if not rank.aliased.any():
            raise
    problem = problem.with_free(problem.objective.free & ~rank.aliased)
    solution = _average(problem, route, goal, one_round)
    return solution.with_aliased(rank.aliased, rank.unit_directions)


def _average(problem: Problem, route: Route, goal: Goal, one_round: OneRound) -> Solution:
    tol = 0.7 * goal.tol
    for _ in range(_MOST_ATTEMPTS):
        mean = one_round(problem, tol)
        with problem.engine.meter.checking():
            fits, solution = mean.fits, _locate(problem, route, goal, mean.theta)
        # A shard can only guess at the pooled standard errors, so check it against them.
        assert solution.sandwich is not None
        worst = max(solution.sandwich.step_length(fit.remainder) for fit in fits)
        is_solved = all(fit.converged for fit in fits)
        if worst <= goal.tol or not is_solved:
            break
        tol *= 0.1 * goal.tol / worst
    problem.engine.meter.reached(solution.theta, solution.distance)
    solver = "interior point steps" if route.steps == Steps.INTERIOR else "L-BFGS-B"
    return replace(
        solution,
        converged=is_solved and worst <= goal.tol,
        stages=(f"local fits by {solver}", mean.stage),
        correction=mean.correction,
        local_gap=worst / goal.tol,
    )


def _wide_average(problem: Problem, goal: Goal, one_round: OneRound) -> Solution:
    """Each shard bounds its own distance, so none has to be checked against the pooled errors."""
    objective = problem.objective
    if (n_unpenalised := np.count_nonzero(objective.penalty.unpenalised)) > MOST_DENSE_TERMS:
        raise ValueError(
            f"{n_unpenalised:,} terms have a penalty_factor of 0, and no shard could pin them "
            'down. Give them a factor above 0, or use method="refine".'
        )
    mean = one_round(problem, goal.tol)
    with problem.engine.meter.checking():
        point = problem.evaluate(mean.theta)
        _refuse_overflow(point.loss)
        outline = Outline(exact_block(objective))
        here = WideCurvature.at(replace(problem, outline=outline), goal, point)
    # The bound is far too high for an average, but only the bound can show that one is near.
    distance = max(here.scales.likely_distance(here.subgradient(point)), min(here.distance, 1.0))
    problem.engine.meter.reached(point.theta, distance)
    return replace(
        here.solution(1),
        distance=distance,
        converged=all(fit.converged for fit in mean.fits),
        stages=("local fits by Newton-CG", mean.stage),
    )


def _locate(problem: Problem, route: Route, goal: Goal, theta: Array) -> Solution:
    """The distance of ``theta``, from exact sums or from an exact gradient and a sample."""
    if route.steps == Steps.INTERIOR:
        return beside_minimiser(problem, pooled_fit(problem, goal), theta)
    basis = Basis.identity(problem.objective.free)
    rows = None if goal.needs_sandwich else draw_sample(problem, route.sample_size)
    if rows is not None:
        point = problem.evaluate(theta)
        if np.isfinite(point.loss):
            sample = sample_problem(problem.objective, rows, use_threads=True)
            pilot = ExactCurvature.at(sample, goal, theta, basis, meat=True)
            here = SampledCurvature.of(problem, goal, point, pilot)
            if pilot.sandwich.is_nonsingular() and here.with_own_meat().is_consistent:
                return here.solution(1)
    exact = ExactCurvature.at(problem, replace(goal, needs_sandwich=True), theta, basis, meat=True)
    _refuse_overflow(exact.point.loss, exact.means.slope_square)
    return exact.confirmed().solution(1)


def _refuse_overflow(*means: float) -> None:
    if not np.isfinite(means).all():
        raise ValueError(
            "The loss of some rows overflows at the average of the shards' fits, because the other "
            'shards have no rows like them. Look for extreme values, or use method="refine".'
        )


def checked_against_null(problem: Problem, solution: Solution) -> Solution:
    """An average that fits worse than the null model is far off, whatever its own sandwich says.

    A few rows with huge losses inflate that sandwich, so all distances by it are too small.
    """
    moments = problem.objective.moments
    lowest = moments.targets.lowest / moments.weight
    if solution.null_loss is None or not solution.loss > solution.null_loss > lowest:
        return solution
    # The root of a likelihood-ratio statistic, which against the pooled fit would be larger still.
    ratio = (solution.loss - lowest) / (solution.null_loss - lowest)
    least = float(np.sqrt(problem.n_effective * np.log(ratio)))
    if least <= max(_MOST_UNDERSTATED * solution.distance, 1.0):
        return solution
    converged = solution.converged and bool(solution.local_gap * least <= solution.distance)
    return replace(solution, distance=least, distance_is_estimate=True, converged=converged)


def shards_differ(problem: Problem, solution: Solution) -> bool:
    """Whether the shards' gradients at the average differ by more than a random split explains."""
    theta, sandwich = solution.theta, solution.sandwich
    assert sandwich is not None
    parts = problem.engine.gather("comparing shards", gradient_sums, problem.objective.model, theta)
    parts = [part for part in parts if part.weight]
    pooled = np.sum([part.gradient for part in parts], axis=0)
    statistic = sum(
        part.weight * sandwich.gradient_distance(part.gradient / part.weight - pooled) ** 2
        for part in parts
    )
    freedom = (len(parts) - 1) * np.count_nonzero(sandwich.bread.basis.free)
    return bool(freedom and special.chdtrc(freedom, statistic) < 1e-4)


@dataclass(frozen=True)
class Contribution(Sums):
    """Some shards' results in order, and sums over them that are weighted by their shares.

    Attributes
    ----------
    hessian, hessian_theta : F's Hessian at a shard's minimiser, and its product with that minimiser
    skew : the mean gradient at the pooled fit, less what that Hessian alone would make it
    """

    results: tuple[LocalFit | Flaw | None, ...]
    hessian: Array | float = 0.0
    hessian_theta: Array | float = 0.0
    skew: Array | float = 0.0


def debiased_round(problem: Problem, tol: float) -> Round:
    total: Contribution = problem.engine.total("local fits", contribute, problem.objective, tol)
    # A total is counted once for each shard, but each has sent only its own result.
    problem.engine.meter.bytes_sent -= (problem.engine.n_shards - 1) * count_bytes(total.results)
    return debiased_mean(total, problem.objective)


def debiased_mean(total: Contribution, objective: Objective) -> Round:
    plain, basis = Round.of(sound_fits(total.results)), Basis.identity(objective.free)
    hessian = np.asarray(total.hessian)
    bread = Bread.of(basis.restrict(hessian), basis)
    # As a step from the plain mean, so that rounding in the Hessians costs only the step's digits.
    weighting, correction = (
        precondition(bread, np.asarray(gradient))
        for gradient in (total.hessian_theta - hessian @ plain.theta, -total.skew)
    )
    # A shard that barely determines a term may overflow. The distance then shows what is left.
    correction = correction if np.isfinite(correction).all() else np.zeros_like(correction)
    stage = "their mean by Hessians, less its bias"
    return Round(plain.fits, plain.theta + weighting + correction, stage, correction)


def contribute(shard: Shard, objective: Objective, tol: float) -> Contribution:
    fit = fit_shard(shard, objective, tol)
    if isinstance(fit, LocalFit):
        return contribution_of(shard, objective, fit)
    return Contribution((fit,))


def contribution_of(shard: Shard, objective: Objective, fit: LocalFit) -> Contribution:
    # Rows are dealt to shards whole, so a frequency weight does not make a shard's fit steadier.
    problem, theta = Problem.local(objective, replace(shard, repeats=None)), fit.theta
    goal, basis = Goal(tol=np.inf, max_iter=0, confirms=False), Basis.identity(objective.free)
    here = ExactCurvature.at(problem, goal, theta, basis, meat=False)
    hessian = np.diag(objective.penalty.ridge) + here.point.sums.hessian
    share, skew = fit.weight / objective.moments.weight, np.zeros(len(theta))
    if not family_of(objective.model.loss).is_quadratic:
        bread = here.confirmed().metric
        mean = bread.to_whitened(here.point.gradient)
        meat = problem.total("meat", unshrunk_meat, theta, bread.whitener, mean)
        # The pooled fit follows this shard by its share, which narrows the gap between them.
        root = bread.around(meat * max(1.0 - share, 0.0))
        with np.errstate(over="ignore", invalid="ignore"):
            skew = problem.total("skew", skew_sums, theta, root)
    return Contribution((fit,), share * hessian, share * (hessian @ theta), share * skew)


def largest_shift(solution: Solution, objective: Objective) -> float:
    """How many standard errors off the intervals are that a debiased mean puts most at risk.

    Those are each coefficient's, and that along the correction, where any bias that is left lies.
    The rest of the distance is noise. Spread over d terms it adds distance**2 / d to a variance,
    which costs as much coverage as a shift of its root would. It touches every interval, and so
    counts double.
    """
    sandwich, step, correction = solution.sandwich, solution.remainder, solution.correction
    assert sandwich is not None
    assert correction is not None
    shifts = [2.0 * solution.distance / np.sqrt(solution.n_fitted(objective))]
    if size := sandwich.step_length(correction):
        plus, minus = (sandwich.step_length(step + sign * correction / size) for sign in (1, -1))
        shifts.append(abs(plus**2 - minus**2) / 4.0)
    if isinstance(sandwich.meat, np.ndarray):
        uncentred = objective.model.uncentred
        errors = np.linalg.norm(uncentred(sandwich.bread.around(sandwich.meat)), axis=1)
        shifts.append(np.max(np.abs(uncentred(step))[errors > 0] / errors[errors > 0], initial=0.0))
    return float(min(max(shifts), solution.distance))
