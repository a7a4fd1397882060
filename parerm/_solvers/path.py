"""Fits for a falling sequence of alphas, and for each fold, that share every sweep."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import numpy as np

from parerm._penalty import Penalty
from parerm._shard.folds import Folds, fold_sums
from parerm._shard.model import Model
from parerm._shard.rows import Shard
from parerm._shard.sums import GradientSums, Several, gradient_sums
from parerm._solvers.checkpoint import Checkpoint
from parerm._solvers.kinked import solve_kinked
from parerm._solvers.objective import Objective
from parerm._solvers.outline import outlined
from parerm._solvers.problem import Goal, Problem, Solution, Sweep, interleave, sweep_all
from parerm._solvers.refine import Start, fit_sample
from parerm._solvers.route import Route, Steps, kinked_sample_size
from parerm._solvers.sampled import draw_sample, sample_problem
from parerm._solvers.submodels import fit_unpenalised, null_fit
from parerm._typing import Array

# The fits that run together hold this many numbers on the driver, at most.
_MOST_CELLS = 6e7
# Rows that fit in this many cells are brought to the driver in place of a sample.
_FEW_CELLS = 4e6


@dataclass(frozen=True)
class Path:
    """The solutions along a path.

    Attributes
    ----------
    thetas : of shape (n_alphas, n_fits, n_coefficients): one fit, or one for each fold
    held_out : the mean loss on each fit's own fold, of shape (n_alphas, n_fits)
    fold_shares : each fold's share of the held-out weight
    converged : for each alpha, whether all its fits did
    """

    alphas: Array
    thetas: Array
    held_out: Array
    fold_shares: Array
    converged: Array


def alpha_grid(problem: Problem, l1_ratio: float, count: int, gradient: Array | None) -> Array:
    """From an alpha that leaves next to nothing of the slopes, to one that hardly matters.

    ``gradient`` is the mean loss's at the fit of the unpenalised terms alone, if that is known.
    """
    objective, q = problem.objective, problem.objective.model.n_outputs
    assert objective.factors is not None
    is_penalised = objective.factors > 0
    variances = objective.moments.terms.variance[is_penalised] / objective.factors[is_penalised]
    if not variances.any():
        raise ValueError(
            f"No penalised feature varies (n_samples={problem.n_rows}), so there is no alpha to "
            "choose."
        )
    if not l1_ratio:
        curvatures = objective.typical_curvature * variances[variances > 0]
        return np.geomspace(100.0 * curvatures.max(), 1e-6 * np.median(curvatures), count)
    if gradient is None:
        if objective.has_unpenalised_slopes:
            theta = fit_unpenalised(problem)
        else:
            theta = objective.start
            theta[: objective.model.n_constants] = null_fit(problem)[0]
        gradient = problem.evaluate(theta).gradient
    # A gradient that presses a coefficient against a bound of 0 never lets it in.
    box = objective.penalty.bounding(Penalty(np.zeros(len(gradient))))
    gradient = box.subgradient(objective.start, gradient)
    sizes = np.abs(gradient).reshape(-1, q).max(axis=1)[is_penalised]
    # A hair more, so that rounding lets no coefficient in at the first alpha.
    top = (1.0 + 1e-9) * (sizes / objective.factors[is_penalised]).max() / l1_ratio or 1.0
    return np.geomspace(top, top * (1e-4 if problem.n_rows > len(gradient) else 1e-2), count)


def with_alpha(objective: Objective, alpha: float, l1_ratio: float) -> Objective:
    assert objective.factors is not None
    penalty = Penalty.of(alpha, l1_ratio, objective.factors, objective.model.n_outputs)
    return replace(objective, penalty=objective.penalty.bounding(penalty))


def solve_path(
    problem: Problem,
    route: Route,
    goal: Goal,
    alphas: Array,
    l1_ratio: float,
    folds: Folds | None,
    *,
    on_sum: bool = False,
    checkpoint: Checkpoint | None = None,
) -> Path:
    """``on_sum`` keeps the penalty beside the summed loss as it is when a fold is left out."""
    if route.steps == Steps.NEWTON_CG:
        problem = outlined(problem, narrows=False)
    if route.steps == Steps.INTERIOR:
        problem = replace(problem, sample=draw_sample(problem, kinked_sample_size(problem)))
    # Of the whole weight, the share that each fit is trained on, and that it is tested on.
    shares, tested, fold_problems = np.ones(1), np.ones(1), [problem]
    if folds is not None:
        shares, tested = _fold_shares(problem, folds)
        fold_problems = [_leaving_out(problem, folds, k, share) for k, share in enumerate(shares)]
    rows = None if route.steps != Steps.PROXIMAL else _guide_rows(problem, route, folds)
    guides = [None if rows is None else _guide(fit, rows) for fit in fold_problems]
    size = len(problem.objective.free)
    # Without a sample to follow the path on, only a solved alpha gives a start for the next.
    together = 1 if rows is None else max(int(_MOST_CELLS // (4 * len(shares) * size**2)), 1)
    pilot, thetas, converged = None, [[problem.objective.start] * len(shares)], []
    for first in range(0, len(alphas), together):
        fits = []
        for alpha in alphas[first : first + together]:
            penalty = with_alpha(problem.objective, alpha, l1_ratio).penalty
            if rows is not None:
                whole = _guide(problem, rows).with_penalty(penalty)
                pilot = fit_sample(whole, problem.objective.start, pilot)
            for fold, (fit, guide, theta, share) in enumerate(
                zip(fold_problems, guides, thetas[-1], shares, strict=True)
            ):
                if on_sum:
                    penalty = with_alpha(problem.objective, alpha / share, l1_ratio).penalty
                start = Start("path", fit.with_penalty(penalty), route, theta)
                if pilot is not None and guide is not None:
                    own = replace(pilot, problem=guide.with_penalty(penalty))
                    start = replace(start, theta=pilot.point.theta, pilot=own)
                slot = None if checkpoint is None else checkpoint.slot(alpha, l1_ratio, fold)
                fits.append(partial(_solve, start, replace(goal, slot=slot)))
        solutions = interleave(fits, partial(_answer, problem, folds, shares))
        for k in range(0, len(solutions), len(shares)):
            thetas.append([solution.theta for solution in solutions[k : k + len(shares)]])
            converged.append(all(solution.converged for solution in solutions[k : k + len(shares)]))
    if checkpoint is not None and not all(converged):
        checkpoint.unfinished = True
    found: Array = np.array(thetas[1:])
    held_out = np.full(found.shape[:2], np.nan)
    if folds is not None:
        for first in range(0, len(alphas), step := max(int(_MOST_CELLS / 8 // found[0].size), 1)):
            points = found[first : first + step].reshape(-1, size)
            arguments = (points, folds, np.arange(len(points)) % folds.count)
            values = problem.total("path", _held_out_values, *arguments)
            held_out[first : first + step] = values.reshape(-1, folds.count) / tested
    return Path(alphas, found, held_out, tested / tested.sum(), np.array(converged))


def _solve(start: Start, goal: Goal, run_sweep: Callable[[Sweep], Any]) -> Solution:
    start = replace(start, problem=replace(start.problem, run_sweep=run_sweep))
    if start.route.steps == Steps.INTERIOR:
        return solve_kinked(start.problem, goal)
    objective = start.problem.objective
    if goal.slot is not None and (coef := goal.slot.point(len(start.theta))) is not None:
        warm = objective.starting_from(coef.reshape(-1, objective.model.n_outputs)).warm
        start = replace(start, theta=cast(Array, warm))
    # Counting the start as an update lets a fit stop there.
    return start.curvature(replace(goal, max_iter=goal.max_iter + 1)).solved(n_iter=1)


def _fold_shares(problem: Problem, folds: Folds) -> tuple[Array, Array]:
    weights = problem.engine.total("folds", folds.weights)
    if not (weights > 0).all():
        raise ValueError(
            f"There are too few rows or clusters to fill {folds.count} folds. Lower cv."
        )
    count = problem.objective.model.n_thresholds
    if count and not problem.engine.total("folds", folds.trained_classes, count + 1).all():
        raise ValueError(
            "Some fold has no training row of some class, and so no threshold for it. Merge rare "
            "classes with their neighbours, or fit at one alpha."
        )
    trained, tested = np.split(weights[1:] / weights[0], 2)
    return trained, tested


def _leaving_out(problem: Problem, folds: Folds, fold: int, share: float) -> Problem:
    rest = problem.with_weight(share * problem.objective.model.total_weight)
    n_effective = share * problem.n_effective
    return replace(rest, n_effective=n_effective, view=partial(folds.rows, fold=fold))


def _guide_rows(problem: Problem, route: Route, folds: Folds | None) -> Shard | None:
    is_few = problem.n_rows * problem.objective.moments.row_cost <= _FEW_CELLS
    return draw_sample(problem, route.sample_size or (np.inf if is_few else 0.0), folds)


def _guide(problem: Problem, rows: Shard) -> Problem:
    rows = rows if problem.view is None else problem.view(rows)
    return sample_problem(problem.objective, rows, use_threads=True)


def _answer(
    problem: Problem, folds: Folds | None, shares: Array, sweeps: dict[int, Sweep]
) -> list[Any]:
    """Serve all the fits in one round, and their gradients with one product of matrices."""
    points = {
        k: sweep.arguments[1] for k, sweep in sweeps.items() if sweep.function is gradient_sums
    }
    others = [sweep for k, sweep in sweeps.items() if k not in points]
    left_out = np.array(list(points), dtype=np.intp) % len(shares)
    arguments = (problem.objective.model, np.array(list(points.values())), folds, left_out, False)
    merged = [Sweep("path", fold_sums, arguments)] if points else []
    totals = problem.engine.total("path", _sweep_folds, folds, merged + others).items
    sums: Any = totals.pop(0) if points else None
    gradients = (
        GradientSums(1.0, sums.value[j] / rest, sums.gradient[j] / rest)
        for j, rest in enumerate(shares[left_out])
    )
    return [next(gradients) if k in points else totals.pop(0) for k in sweeps]


def _held_out_values(
    shard: Shard, model: Model, thetas: Array, folds: Folds, left_out: Array
) -> Array:
    return fold_sums(folds.assigned(shard), model, thetas, folds, left_out, True).value


def _sweep_folds(shard: Shard, folds: Folds | None, sweeps: list[Sweep]) -> Several:
    return sweep_all(shard if folds is None else folds.assigned(shard), sweeps)
