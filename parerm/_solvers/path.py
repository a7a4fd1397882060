"""Fits for a falling sequence of alphas, and for each fold, that share every sweep."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from parerm._penalty import Penalty
from parerm._shard.folds import NO_FOLD, Folds, FoldSums, fold_sums
from parerm._shard.rows import Shard
from parerm._solvers.null import null_fit
from parerm._solvers.pilot import draw_sample
from parerm._solvers.problem import Goal, Objective, Problem
from parerm._solvers.proximal import ESTIMATE_MARGIN, curvature_at, sample_tol, uses_diagonals
from parerm._solvers.search import Evaluation, Found, drive, search
from parerm._solvers.secant import Curvature
from parerm._typing import Array

# The searches that run together hold this many numbers on the driver, at most.
_MOST_CELLS = 6e7
# Rows that fit in this many cells are brought to the driver in place of a sample.
_FEW_CELLS = 4e6
_ALPHAS_PER_CURVATURE = 8
_STEPS_PER_CURVATURE = 25


@dataclass(frozen=True)
class Path:
    """The solutions along a path.

    Attributes
    ----------
    thetas : of shape (n_alphas, n_fits, n_coefficients): one fit, or one for each fold
    held_out : the mean loss on each fit's own fold, of shape (n_alphas, n_fits)
    fold_shares : each fold's share of the weight
    converged : for each alpha, whether all its fits did
    """

    thetas: Array
    held_out: Array
    fold_shares: Array
    converged: Array


def alpha_grid(problem: Problem, l1_ratio: float, count: int) -> Array:
    """From an alpha that leaves next to nothing of the slopes, to one that hardly matters."""
    objective, q = problem.objective, problem.objective.model.n_outputs
    variances = objective.moments.terms.variance[1:]
    if not variances.any():
        raise ValueError(
            f"No feature varies (n_samples={problem.n_rows}), so there is no alpha to choose."
        )
    if not l1_ratio:
        bends = objective.typical_curvature * variances[variances > 0]
        return np.geomspace(100.0 * bends.max(), 1e-6 * np.median(bends), count)
    theta = objective.start
    theta[:q] = null_fit(problem.engine, objective)[0]
    # A hair more, so that rounding lets no coefficient in at the first alpha.
    top = (1.0 + 1e-9) * np.abs(problem.loss_and_gradient(theta)[1][q:]).max() / l1_ratio or 1.0
    return np.geomspace(top, top * (1e-4 if problem.n_rows > len(theta) else 1e-2), count)


def with_alpha(objective: Objective, alpha: float, l1_ratio: float) -> Objective:
    shape = len(objective.model.centre), objective.model.n_outputs
    return replace(objective, penalty=Penalty.sparing_intercept(alpha, l1_ratio, *shape))


def solve_path(
    problem: Problem, alphas: Array, l1_ratio: float, folds: Folds | None, goal: Goal
) -> Path:
    objectives = [with_alpha(problem.objective, alpha, l1_ratio) for alpha in alphas]
    left_out = np.array([NO_FOLD]) if folds is None else np.arange(folds.count)
    size, is_wide = len(problem.objective.free), uses_diagonals(problem)
    cells = len(left_out) * size * (30 if is_wide else size)
    # Without a sample to follow the path on, only a solved alpha gives a start for the next.
    together = max(min(int(_MOST_CELLS // cells), 2 if is_wide else len(alphas)), 1)
    guide = problem if is_wide else _guide(problem)
    theta, groups = problem.objective.start, []
    for first in range(0, len(alphas), together):
        group = objectives[first : first + together]
        if is_wide:
            starts = [(theta, curvature_at(guide, theta))] * len(group)
        else:
            starts = _follow(guide, group, theta)
        sweeper = _Sweeper(problem, np.tile(left_out, len(group)), folds)
        groups.append(_solve_together(sweeper, guide, group, starts, goal))
        theta = groups[-1].thetas[-1].mean(axis=0)
    return Path(
        np.concatenate([group.thetas for group in groups]),
        np.concatenate([group.held_out for group in groups]),
        groups[0].fold_shares,
        np.concatenate([group.converged for group in groups]),
    )


def _guide(problem: Problem) -> Problem:
    sample = draw_sample(problem)
    if sample is None and problem.n_rows * problem.objective.moments.row_cost <= _FEW_CELLS:
        rows = Shard.stack(problem.engine.gather("sampling", Shard.with_weight))
        return Problem.local(problem.objective, rows)
    return sample or problem


def _follow(
    guide: Problem, objectives: list[Objective], theta: Array
) -> list[tuple[Array, Curvature]]:
    """The path on the guide's rows, each alpha starting from the one before."""
    starts, found = [], None
    for position, objective in enumerate(objectives):
        if position % _ALPHAS_PER_CURVATURE == 0:
            curvature = curvature_at(guide, theta)
        steps = search(objective, curvature, theta, sample_tol(guide), _STEPS_PER_CURVATURE, found)
        [found] = drive([steps], lambda _, points: [guide.loss_and_gradient(points[0])])
        theta = found.theta
        starts.append((theta, curvature))
    return starts


@dataclass(frozen=True)
class _Sweeper:
    """Evaluates any of some fits in one round. ``left_out`` has each fit's fold."""

    problem: Problem
    left_out: Array
    folds: Folds | None

    def sums(self, fits: list[int], points: list[Array]) -> FoldSums:
        engine, model = self.problem.engine, self.problem.objective.model
        arguments = (model, np.array(points), self.left_out[fits], self.folds)
        sums = engine.total("path", fold_sums, *arguments, each=range(engine.n_shards))
        if self.folds is not None and not ((sums.weight > 0) & (sums.weight < 1 - 1e-12)).all():
            raise ValueError(
                f"There are too few rows or clusters to fill {self.folds.count} folds. Lower cv."
            )
        return sums

    def __call__(self, fits: list[int], points: list[Array]) -> list[Evaluation]:
        sums = self.sums(fits, points)
        return list(
            zip(sums.value / sums.weight, sums.gradient / sums.weight[:, None], strict=True)
        )


def _solve_together(
    sweeper: _Sweeper,
    guide: Problem,
    objectives: list[Objective],
    starts: list[tuple[Array, Curvature]],
    goal: Goal,
) -> Path:
    n_fits, tol = len(sweeper.left_out) // len(objectives), ESTIMATE_MARGIN * goal.tol
    thetas = [theta for theta, _ in starts for _ in range(n_fits)]
    curvatures = [curvature for _, curvature in starts]
    known: Sequence[Found | None] = [None] * len(thetas)
    # A fit that is done gets a limit of no steps, and asks for no evaluation.
    is_open, n_iter = np.ones(len(thetas), dtype=bool), 0
    while is_open.any() and n_iter < goal.max_iter:
        limit = min(max(_STEPS_PER_CURVATURE, n_iter), goal.max_iter - n_iter)
        if n_iter:
            for k in np.unique(np.flatnonzero(is_open) // n_fits).tolist():
                curvatures[k] = curvature_at(guide, thetas[k * n_fits])
        searches = [
            search(objectives[k // n_fits], curvatures[k // n_fits], theta, tol, steps, known[k])
            for k, (theta, steps) in enumerate(zip(thetas, limit * is_open, strict=True))
        ]
        found: list[Found] = drive(searches, sweeper)
        thetas, known = [f.theta for f in found], found
        is_open &= [f.distance > tol and not f.at_rounding for f in found]
        n_iter += limit
    shape = (len(objectives), n_fits)
    held_out, shares = np.full(shape, np.nan), np.zeros(n_fits)
    if sweeper.folds is not None:
        sums = sweeper.sums(list(range(len(thetas))), thetas)
        shares = 1.0 - sums.weight[:n_fits]
        held_out = sums.held_out_value.reshape(shape) / shares
    return Path(
        np.reshape(thetas, (*shape, -1)),
        held_out,
        shares,
        np.asarray(~is_open.reshape(shape).any(axis=1)),
    )
