"""Huber's delta from the residuals, as in R's ``rlm``, before the fit itself.

Delta is 1.345 times the median absolute residual over 0.6745, at the fit with that delta. A sample
stands in for many rows: any delta near that one gives valid errors, and as good an estimate.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from parerm._absorb.absorbed_fit import AbsorbedProblem, fit_absorbed
from parerm._absorb.panel import Panel
from parerm._absorb.panel_sweeps import columns_by_block
from parerm._fitting.defaults import is_wide
from parerm._penalty import Penalty
from parerm._shard.model import Model
from parerm._shard.rows import Shard
from parerm._solvers.exact import ExactCurvature
from parerm._solvers.problem import Goal, Problem, Solution
from parerm._solvers.refine import refine
from parerm._solvers.route import choose_route
from parerm._solvers.sampled import draw_sample, sample_problem
from parerm._typing import Array
from parerm.losses._continuous import USUAL_DELTA, with_delta

_NORMAL_MEDIAN = 0.6744897501960817
_NORMAL_MEAN = 0.7978845608028654
_MOST_FITS = 30
# A sample of this size gives delta to about 1%. Each term takes a little from the residuals.
_SAMPLE_ROWS, _ROWS_PER_TERM = 20_000, 50
# With fewer rows a term, a fit without the penalty leaves too little of the noise in its residuals.
_FEWEST_ROWS_PER_TERM = 3
# The residuals that each shard sends, as quantiles if it has more.
_MOST_SENT = 20_000


def with_estimated_delta(problem: Problem, tol: float) -> Problem:
    """The estimate stops once a fit changes it by less than the share ``tol``."""
    objective, size = problem.objective, len(problem.objective.free)
    rows, wanted = problem.sample, max(_SAMPLE_ROWS, _ROWS_PER_TERM * size)
    if rows is None and not (isinstance(problem, AbsorbedProblem) or is_wide(size)):
        rows = draw_sample(problem, wanted if problem.n_rows > 2 * wanted else np.inf)
    own = problem if rows is None else sample_problem(objective, rows, use_threads=True)
    parts = own.engine.gather("scale", _residuals, objective.model, np.zeros(size))
    targets, weights = map(np.concatenate, zip(*parts, strict=True))
    distances = np.abs(targets - _median(targets, weights))
    delta = _delta(distances, weights) or 1.0
    is_penalised = not objective.penalty.unpenalised.all()
    if not (is_wide(size) or (is_penalised and own.n_rows < _FEWEST_ROWS_PER_TERM * size)):
        only_bounds = objective.penalty.bounding(Penalty(np.zeros(size)))
        delta, own = _settled(own.with_penalty(only_bounds), delta, tol)
    if isinstance(problem, AbsorbedProblem) and isinstance(own, AbsorbedProblem):
        problem = replace(problem, warm=own.warm)
    elif not (own.is_sample or is_penalised) and objective.warm is None:
        problem = replace(problem, objective=replace(objective, warm=own.objective.warm))
    return _at_delta(problem, delta)


def _settled(problem: Problem, delta: float, tol: float) -> tuple[float, Problem]:
    """Delta, and the problem with its last fit as a start."""
    goal, first = Goal(tol=max(tol, 1e-8), max_iter=100, is_quiet=True), delta
    solution = None
    for _ in range(_MOST_FITS):
        problem = _at_delta(problem, delta)
        if isinstance(problem, AbsorbedProblem):
            absorbed = fit_absorbed(problem, goal)
            columns, problem = absorbed.fit.end.columns, problem.starting_from(absorbed)
            engine = problem.loaded.panels.with_table(columns.table[:, :1])
            parts = engine.gather("scale", _panel_residuals, columns.coef[:, :1])
        else:
            solution = _refined(problem, goal, solution)
            problem = problem.starting_from(solution)
            parts = problem.engine.gather(
                "scale", _residuals, problem.objective.model, solution.theta
            )
        residuals, weights = map(np.concatenate, zip(*parts, strict=True))
        last, delta = delta, _delta(np.abs(residuals), weights)
        if delta <= 1e-12 * first:  # a perfect fit, which any delta gives
            return first, problem
        if abs(delta - last) <= goal.tol * delta:
            return delta, problem
    # Where over half of the rows can be fitted exactly, the median only keeps falling.
    is_falling = delta < 0.99 * last
    return _by_mean(np.abs(residuals), weights) if is_falling else delta, problem


def _refined(problem: Problem, goal: Goal, last: Solution | None) -> Solution:
    """A fit at a nearby delta has found the rank, and is near enough for Newton's steps."""
    if last is not None and last.sandwich is not None and not last.separated.any():
        basis = last.sandwich.bread.basis
        here = ExactCurvature.at(problem.with_free(basis.free), goal, last.theta, basis, meat=True)
        if (solution := here.solved()).converged:
            return solution
    return refine(problem, replace(choose_route(problem, "refine"), polish=False), goal)


def _at_delta(problem: Problem, delta: float) -> Problem:
    objective = problem.objective
    model = replace(objective.model, loss=with_delta(objective.model.loss, delta))
    problem = replace(problem, objective=replace(objective, model=model))
    # The sweep that measured the rows had another delta.
    return replace(problem, first=[]) if isinstance(problem, AbsorbedProblem) else problem


def _delta(sizes: Array, weights: Array) -> float:
    median = _median(sizes, weights)
    is_rounding = median <= 1e-13 * np.average(sizes, weights=weights)
    return _by_mean(sizes, weights) if is_rounding else USUAL_DELTA * median / _NORMAL_MEDIAN


def _by_mean(sizes: Array, weights: Array) -> float:
    return USUAL_DELTA * float(np.average(sizes, weights=weights)) / _NORMAL_MEAN


def _median(values: Array, weights: Array) -> float:
    order = np.argsort(values)
    totals = np.cumsum(weights[order])
    middle = np.searchsorted(totals, 0.5 * totals[-1] * np.array([1.0 - 1e-12, 1.0 + 1e-12]))
    return float(values[order[middle]].mean())


def _residuals(shard: Shard, model: Model, theta: Array) -> tuple[Array, Array]:
    coef = model.sweep_coef(theta)
    fits = [block.predictor(coef) for block in shard.blocks(model.sweep_centre)]
    return _summarised(shard, fits)


def _panel_residuals(with_table: tuple[Panel, Array], coef: Array) -> tuple[Array, Array]:
    fits = [columns[0] for _, _, columns in columns_by_block(*with_table, coef)]
    return _summarised(with_table[0].rows, fits)


def _summarised(rows: Shard, fits: list[Array]) -> tuple[Array, Array]:
    """The residuals and their weights."""
    residuals = rows.target - np.concatenate([np.empty(0), *fits])
    weights = np.ones(len(rows)) if rows.weights is None else rows.weights
    if len(rows) <= _MOST_SENT:
        return residuals, weights
    order = np.argsort(residuals)
    totals = np.cumsum(weights[order])
    part = totals[-1] / _MOST_SENT
    places = np.searchsorted(totals, part * (np.arange(_MOST_SENT) + 0.5))
    return residuals[order[places]], np.full(_MOST_SENT, part)
