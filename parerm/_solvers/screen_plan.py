"""How wide a screen must be to hold the minimiser, judging by a sample's own noise."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from parerm._design import Basis
from parerm._penalty import Penalty
from parerm._sandwich import Bread, factorise
from parerm._shard.columns import Columns
from parerm._shard.rows import Shard
from parerm._shard.screening import Screen, squared_reaches, sums_in
from parerm._solvers.density import Density, bread_of
from parerm._solvers.exact import ExactCurvature
from parerm._solvers.objective import Objective
from parerm._solvers.problem import Goal, Problem
from parerm._solvers.route import most_screened_rows
from parerm._typing import Array
from parerm.losses import Binomial

# The chance that the minimiser lies outside a screen's radius, if its sample is a fair one.
_MISS = 1e-3
# With this many tied rows a term in a sample, the ties of all rows are too many to keep.
_MANY_TIES = 3
_PROBED_ROWS = 2000


@dataclass(frozen=True)
class Pull:
    """Adds ``(theta - anchor)' matrix (theta - anchor) / 2`` to F."""

    matrix: Array
    anchor: Array


def plan_screen(
    objective: Objective,
    rows: Shard,
    n_rows: float,
    basis: Basis,
    pull: Pull | None,
    theta: Array,
    *,
    known: Array | float = 0.0,
    sides: Array | None = None,
    tie_sides: Array | None = None,
    n_reads: int = 0,
) -> Screen:
    """``theta`` is the fit of this sample, less the ``known`` part of its rows' gradients.

    The rows' ``sides`` at that fit, if given, replace the ``tie_sides`` of the last screen.
    """
    assert rows.chances is not None
    columns, shares = Columns(rows, objective.model, basis), rows.shares(rows.weight)
    density = Density.of(rows, objective, theta, basis, len(rows))
    eta, size = columns.predictor(theta), np.count_nonzero(basis.free)
    gradients = density.loss.gradient(rows.target, eta)
    # The second part keeps the radius above 0.
    variances = (1.0 - rows.chances) * np.square(gradients - known)
    variances += 1e-2 ** max(n_reads, 1) * rows.chances * density.tail
    meat, smooth = columns.gram(shares**2 * variances), smooth_hessian(objective, basis, pull)
    # Neither estimate of the Hessian is safe alone: one is noisy, and the other ignores spread.
    roots = [_noise_root(density.bread(smooth, is_even=is_even), meat) for is_even in (False, True)]
    lower = np.linalg.qr(np.hstack(roots).T).R.T
    root = basis.expand(lower) * np.sqrt(0.5 * special.chdtri(float(size), _MISS))

    probed = slice(None, None, len(rows) // _PROBED_ROWS + 1)
    few = rows.take(probed)
    reaches = squared_reaches(few.design.centred(objective.model.centre), root, basis)
    is_tied = np.abs(density.loss.gaps(rows.target, eta)) <= density.loss.width
    most = most_screened_rows(objective)
    n_drawn = min(n_rows ** (2.0 / 3.0) + 50.0 * size, 0.15 * most)
    tie_root = None
    if np.sum(1.0 / rows.chances[is_tied]) > n_drawn and is_tied.sum() > _MANY_TIES * size:
        # By leverage among the ties, so that the few which pin a term by themselves are certain.
        gram = columns.gram(shares * (is_tied + 1e-3 / n_rows))
        n_tied = min(4.0 ** min(n_reads + 1, 20) * n_drawn, 0.4 * most)
        tie_root = bread_of(gram, basis).whitener * np.sqrt(n_tied / size / rows.weight)
        if sides is not None:
            tie_sides = _tie_sides(objective, rows, is_tied, sides)
    return Screen(
        model=replace(objective.model, loss=replace(density.loss, density=0.0)),
        theta=theta,
        request=sums_in(basis),
        root=root,
        window=density.window * (len(rows) / n_rows) ** (1.0 / 3.0),
        share=min(n_drawn / n_rows, 1.0),
        typical=float(np.average(reaches, weights=shares[probed])) * rows.weight / n_rows or 1.0,
        tie_root=tie_root,
        tie_sides=tie_sides,
        most_share=most / n_rows,
        seed=objective.seed + n_reads,
    )


def _noise_root(bread: Bread, meat: Array) -> Array:
    """Of the sandwich. A direction in which the sample shows no noise gets some of the others'."""
    whitened = bread.root.T @ meat @ bread.root
    whitened += 0.1 * np.mean(whitened.diagonal()) * np.eye(len(meat))
    return np.asarray(bread.root @ factorise(whitened).T)


def _tie_sides(objective: Objective, rows: Shard, is_tied: Array, sides: Array) -> Array:
    """A logistic curve through the tied rows' sides, which therefore has the same gradient."""
    tied = replace(rows, target=sides.clip(0.0, 1.0), offset=None).take(np.flatnonzero(is_tied))
    model, zeros = replace(objective.model, loss=Binomial()), np.zeros(len(objective.free))
    penalty = Penalty(1e-3 * objective.typical_diagonal / len(tied))
    curve = Objective(model, penalty, objective.free, objective.moments, objective.seed)
    goal = Goal(tol=0.01, max_iter=20, is_quiet=True, confirms=False)
    problem, basis = Problem.local(curve, tied), Basis.identity(objective.free)
    start = ExactCurvature.at(problem, goal, zeros, basis, meat=False, is_finite=True)
    return start.descended().point.theta


def smooth_hessian(objective: Objective, basis: Basis, pull: Pull | None) -> Array:
    """Of the ridge and the pull, in the basis."""
    size = len(basis.free)
    hessian = basis.add_diagonal(np.zeros((size, size)), objective.penalty.ridge)
    if pull is None:
        return hessian
    directions = basis.expand(np.eye(len(hessian)))
    return np.asarray(hessian + directions.T @ pull.matrix @ directions)
