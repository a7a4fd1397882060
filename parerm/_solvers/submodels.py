"""Fits with fewer terms: the null model, the unpenalised terms alone, and nested models.

A penalised fit is unique and finite in its unpenalised terms only if their own model is, and a path
under L1 begins there. That model is narrow even where the whole is too wide for a matrix.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import numpy as np

from parerm._design import Basis, Codes, Design, Part
from parerm._engine.shards import Engine
from parerm._penalty import Penalty
from parerm._shard.expansion import Expansion, Request
from parerm._shard.grams import expand
from parerm._shard.model import Model
from parerm._shard.rows import Shard
from parerm._shard.sample import Extremes
from parerm._shard.screening import Screen
from parerm._solvers.corrected import CorrectedCurvature
from parerm._solvers.exact import ExactCurvature
from parerm._solvers.kinked import ScreenedRows, first_screen, screened_rows, solve_kinked
from parerm._solvers.objective import Objective, closed_form, lacks_intercept
from parerm._solvers.problem import (
    Fit,
    Goal,
    Problem,
    Reading,
    Solution,
    Sweep,
    Undrawn,
    in_one_round,
    interleave,
)
from parerm._solvers.refine import find_start, refine
from parerm._solvers.route import MOST_DENSE_TERMS, Steps, choose_route
from parerm._solvers.sampled import draw_sample
from parerm._typing import Array
from parerm.losses._family import family_of

# Each fit holds a few Gram matrices, so wide models are refitted a few at a time.
_MOST_CELLS = 30e6


def null_loss(engine: Engine, objective: Objective) -> float | None:
    """The null model's mean loss, or None where its intercept lies at infinity."""
    if not objective.has_finite_start:
        return None
    known = closed_form(objective)
    return null_fit(Problem.pooled(objective, engine))[1] if known is None else known


def with_null_loss(problem: Problem, solve: Callable[[Problem], Solution]) -> Solution:
    """The solution. Where a sweep is a read, the null model is fitted within the same reads."""
    engine, objective = problem.engine, problem.objective
    if engine.is_cached or closed_form(objective) is not None:
        solved = solve(problem)
        with engine.meter.checking():
            return replace(solved, null_loss=null_loss(engine, objective))
    # The last step's promise is exact to the third order, so a loose tol will do.
    tol, start, rows = 1e-4 * problem.n_effective**0.5, None, problem.sample
    if (
        problem.null_reading is None
        and rows is not None
        and not family_of(objective.model.loss).has_kink
        and not lacks_intercept(objective, rows.target)
    ):
        start = null_fit(Problem.local(objective, rows))[0]
    fits: list[Fit] = [
        lambda run_sweep: solve(replace(problem, run_sweep=run_sweep)),
        lambda run_sweep: null_fit(replace(problem, run_sweep=run_sweep), start, tol),
    ]
    solution, (_, loss) = interleave(fits, partial(in_one_round, engine))
    return replace(cast(Solution, solution), null_loss=loss)


def null_fit(
    problem: Problem, start: Array | None = None, tol: float = 1e-7
) -> tuple[Array, float]:
    """The null model's intercept and mean loss, from sweeps that skip the columns."""
    problem, goal = _bare(problem), Goal(tol=tol, max_iter=100, is_quiet=True)
    if family_of(problem.objective.model.loss).has_kink:
        return _kinked_null_fit(problem, goal)
    if problem.null_reading is None:
        theta = problem.objective.start if start is None else start
        here = ExactCurvature.at(
            problem, goal, theta, Basis.identity(problem.objective.free), meat=True
        )
    else:
        here = CorrectedCurvature.after(problem.null_reading, problem, goal)
    end = here.descended(n_iter=int(problem.null_reading is None))
    assert isinstance(end, ExactCurvature)
    gain = 0.5 * np.dot(end.whitened, end.whitened) if end.is_within_tol else 0.0
    return end.point.theta, float(end.point.loss - gain)


def _kinked_null_fit(bare: Problem, goal: Goal) -> tuple[Array, float]:
    if not bare.objective.free.any():
        return np.zeros(1), bare.evaluate(np.zeros(1)).loss
    sample = None if bare.sample is None else _without_columns(bare.sample)
    engine = bare.engine.through(_without_columns)
    end = solve_kinked(replace(bare, engine=engine, sample=sample, reading=bare.null_reading), goal)
    return end.theta, end.loss


@dataclass(frozen=True)
class NullScreen:
    """As ``NullAnchor``, for a kinked loss. It keeps rows of its own."""

    screen: Screen

    @classmethod
    def of(cls, objective: Objective, rows: Shard) -> NullScreen | None:
        if closed_form(objective) is not None or not objective.free[0]:
            return None
        bare = _bare(Problem.local(objective, rows)).objective
        screen = first_screen(bare, _without_columns(rows))
        return None if screen is None else cls(screen)

    def read(self, shard: Shard) -> ScreenedRows:
        return screened_rows(_without_columns(shard), self.screen.model, self.screen)

    def reading(self, sums: ScreenedRows, sample: Shard) -> Reading:
        return sums.reading(self.screen)


@dataclass(frozen=True)
class NullAnchor:
    """The point at which a first read expands the null model."""

    model: Model
    theta: Array
    basis: Basis

    @classmethod
    def of(cls, sample: Problem) -> NullAnchor | None:
        """None if the null model needs no sums."""
        if closed_form(sample.objective) is not None:
            return None
        bare = _bare(sample).objective
        return cls(bare.model, null_fit(sample)[0], Basis.identity(bare.free))

    def read(self, shard: Shard) -> Expansion:
        rows = _without_columns(shard, len(self.model.centre))
        return expand(rows, self.model, self.theta, Request(basis=self.basis))

    def reading(self, sums: Expansion, sample: Shard) -> Reading:
        undrawn = Undrawn(np.eye(len(self.theta)), sums.means, Extremes(leverage=1.0))
        return Reading(sums, self.basis, _without_columns(sample, len(self.model.centre)), undrawn)


def _bare(problem: Problem) -> Problem:
    objective, q = problem.objective, problem.objective.model.n_constants
    n_terms = 1 + objective.model.n_thresholds
    bare = Objective(
        replace(objective.model, centre=np.zeros(n_terms), centre_rows=False),
        Penalty(np.zeros(q)),
        objective.free[:q],
        objective.moments.of_intercept(),
        objective.seed,
    )
    return replace(problem, objective=bare, view=partial(_without_columns, n_terms=n_terms))


def _without_columns(shard: Shard, n_terms: int = 1) -> Shard:
    return shard.with_design(Design(len(shard), n_terms, ()))


def fit_unpenalised(problem: Problem) -> Array:
    """All coefficients, with the penalised ones at 0."""
    unpenalised, narrow = problem.objective.penalty.unpenalised, _narrowed(problem)
    theta, goal = np.zeros(len(unpenalised)), Goal(tol=1e-6, max_iter=100, is_quiet=True)
    theta[unpenalised] = refine(narrow, choose_route(narrow, "refine"), goal).theta
    return theta


def undetermined(problem: Problem) -> tuple[Array, Array]:
    """Masks of the unpenalised coefficients that are aliased, and of those that are separated."""
    unpenalised, narrow = problem.objective.penalty.unpenalised, _narrowed(problem)
    aliased, separated = np.zeros((2, len(unpenalised)), dtype=bool)
    route = choose_route(narrow, "refine")
    # A sample with one finite minimiser proves that all rows have one.
    if unpenalised.sum() <= MOST_DENSE_TERMS and not (
        route.sample_size and find_start(narrow, route).pilot
    ):
        goal = Goal(tol=0.01, max_iter=100, is_quiet=True, needs_sandwich=True)
        solution = refine(narrow, route, goal)
        aliased[unpenalised], separated[unpenalised] = solution.aliased, solution.separated
        # A bound on the side to which a slope diverges makes it finite.
        limits = np.zeros(len(unpenalised))
        limits[unpenalised] = np.copysign(np.inf, solution.theta)
        separated &= np.isinf(problem.objective.penalty.feasible(limits))
        separated &= separated[problem.objective.model.n_constants :].any()
    return aliased, separated


def _narrowed(problem: Problem) -> Problem:
    objective, moments = problem.objective, problem.objective.moments
    unpenalised = objective.penalty.unpenalised
    terms = np.flatnonzero(unpenalised[:: objective.model.n_outputs])
    moments = replace(moments.in_terms(terms), row_cost=min(moments.row_cost, float(len(terms))))
    model = replace(objective.model, centre=objective.model.centre[terms])
    penalty, view = Penalty(np.zeros(unpenalised.sum())), partial(_with_only, terms=terms)
    return Problem(
        Objective(model, penalty, objective.free[unpenalised], moments, objective.seed),
        problem.engine.through(view),
        problem.n_rows,
        problem.n_effective,
        sample=None if problem.sample is None else view(problem.sample),
    )


def _with_only(shard: Shard, terms: Array) -> Shard:
    parts: list[Part] = []
    for part in shard.design.parts:
        is_kept = np.isin(part.terms, terms)
        if not is_kept.any():
            continue
        if is_kept.all():
            values = part.values
        elif isinstance(part, Codes):
            values = np.append(0, is_kept * is_kept.cumsum()).astype(part.values.dtype)[part.values]
        else:
            values = part.values[:, np.flatnonzero(is_kept)]
        parts.append(type(part)(values, np.searchsorted(terms, part.terms[is_kept])))
    return shard.with_design(Design(len(shard), len(terms), tuple(parts)))


@dataclass(frozen=True)
class NestedFit:
    loss: float
    n_fitted: int
    converged: bool


def fit_nested(
    problem: Problem, full: Solution, left_out: Sequence[Array], goal: Goal
) -> list[NestedFit]:
    """A fit for each mask of coefficients that are held at 0."""
    objective = problem.objective
    if family_of(objective.model.loss).is_quadratic and not full.aliased.any():
        loss, n_fitted = problem.evaluate(full.theta).loss, full.n_fitted(objective)
        return [
            NestedFit(loss + _held_at_zero(full, mask)[1], n_fitted - int(mask.sum()), True)
            for mask in left_out
        ]
    problem = replace(problem, reading=None)
    sample = draw_sample(problem, choose_route(problem, "refine").sample_size)
    fits = [partial(_fit, replace(problem, sample=sample), full, mask, goal) for mask in left_out]
    size = max(int(_MOST_CELLS / len(full.theta) ** 2), 1)
    return [
        result
        for start in range(0, len(fits), size)
        for result in interleave(fits[start : start + size], partial(in_one_round, problem.engine))
    ]


def _held_at_zero(full: Solution, mask: Array) -> tuple[Array, float]:
    """The minimiser of the full model's quadratic, and how much higher the loss is there."""
    assert full.sandwich is not None
    whitener = full.sandwich.bread.whitener
    sizes = np.linalg.norm(whitener[mask], axis=1)
    sizes[sizes == 0] = 1.0
    move = np.linalg.lstsq(whitener[mask] / sizes[:, None], full.theta[mask] / sizes)[0]
    return np.where(mask, 0.0, full.theta - whitener @ move), 0.5 * float(move @ move)


def _fit(
    problem: Problem, full: Solution, mask: Array, goal: Goal, run_sweep: Callable[[Sweep], Any]
) -> NestedFit:
    free = problem.objective.free & ~mask
    warm = None if full.separated.any() else _held_at_zero(full, mask)[0]
    objective = replace(problem.objective, free=free, warm=warm)
    problem = replace(problem, objective=objective, run_sweep=run_sweep)
    if not mask.any() or not free.any():
        loss = problem.evaluate(np.where(free, full.theta, 0.0)).loss
        return NestedFit(loss, full.n_fitted(objective), full.converged)
    route = choose_route(problem, "refine")
    if route.steps == Steps.CORRECTED:
        # That route would keep a sample for every fit, and only estimate its last loss.
        route = replace(route, steps=Steps.QUASI_NEWTON)
    solution = refine(problem, route, goal)
    return NestedFit(solution.loss, solution.n_fitted(objective), solution.converged)
