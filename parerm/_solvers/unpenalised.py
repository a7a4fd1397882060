"""The model of the unpenalised terms alone.

A penalised fit is unique and finite in those terms only if this model is, and it is where a path
under L1 begins. It is narrow even where the whole model is too wide for a matrix.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from parerm._design import Codes, Design, Part
from parerm._penalty import Penalty
from parerm._shard.moments import Spread
from parerm._shard.rows import Shard
from parerm._solvers.objective import Objective
from parerm._solvers.problem import Goal, Problem
from parerm._solvers.refine import refine
from parerm._solvers.route import MOST_DENSE_TERMS, choose_route
from parerm._solvers.start import find_start
from parerm._typing import Array


def fit_unpenalised(problem: Problem) -> Array:
    """All coefficients, with the penalised ones at 0."""
    spared, narrow = problem.objective.penalty.spared, _narrowed(problem)
    theta, goal = np.zeros(len(spared)), Goal(tol=1e-6, max_iter=100, is_quiet=True)
    theta[spared] = refine(narrow, choose_route(narrow, "refine"), goal).theta
    return theta


def undetermined(problem: Problem) -> tuple[Array, Array]:
    """Masks of the unpenalised coefficients that are aliased, and of those that are separated."""
    spared, narrow = problem.objective.penalty.spared, _narrowed(problem)
    aliased, separated = np.zeros((2, len(spared)), dtype=bool)
    route = choose_route(narrow, "refine")
    # A sample with one finite minimiser proves that all rows have one.
    if spared.sum() <= MOST_DENSE_TERMS and not (
        route.sample_size and find_start(narrow, route).pilot
    ):
        goal = Goal(tol=0.01, max_iter=100, is_quiet=True, needs_sandwich=True)
        solution = refine(narrow, route, goal)
        aliased[spared], separated[spared] = solution.aliased, solution.separated
    return aliased, separated


def _narrowed(problem: Problem) -> Problem:
    objective, moments = problem.objective, problem.objective.moments
    spared = objective.penalty.spared
    terms = np.flatnonzero(spared[:: objective.model.n_outputs])
    moments = replace(
        moments,
        terms=Spread(moments.terms.mean[terms], moments.terms.variance[terms]),
        typical=moments.typical[terms],
        row_cost=min(moments.row_cost, float(len(terms))),
        is_dense=moments.is_dense[terms],
        is_single=moments.is_single[terms],
    )
    model = replace(objective.model, centre=objective.model.centre[terms])
    penalty, view = Penalty(np.zeros(spared.sum())), partial(_with_only, terms=terms)
    return Problem(
        Objective(model, penalty, objective.free[spared], moments, objective.seed),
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
