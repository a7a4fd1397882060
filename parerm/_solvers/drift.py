"""How far a model that was given its rows in batches lies from their pooled fit.

Each batch is kept as the quadratic that its loss was when it was added. The gradient then lacks
the next term, which grows with the square of how far the predictor has moved since.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from parerm._shard.moments import Moments
from parerm._shard.nonlinearity import bend_sums
from parerm._shard.sums import Sums
from parerm._solvers.digest import Digest
from parerm._solvers.objective import Objective
from parerm._solvers.problem import Problem, Solution
from parerm._typing import Array
from parerm.losses._family import family_of

# The root of a normal variable's fourth moment: a few rows move far more than the typical one.
_TAILS = np.sqrt(3.0)
# The move of a baseline with a greater share of the rows shows well enough in that of all rows.
_RARE = 0.25

Groups: TypeAlias = Sequence[Array]


@dataclass(frozen=True)
class Travel(Sums):
    """Sums over rows, by weight and curvature, of how far each one's eta has moved.

    Attributes
    ----------
    first : of that move times each column
    second : of its square. Infinite if the move is not known.
    by_level : for a column of 0 and 1, of the square of the mean move of the rows that have 1
    by_baseline : likewise for each group of terms, such as a factor's, of the rows that have none
    """

    first: Array
    second: float
    by_level: Array
    by_baseline: Array

    @classmethod
    def none(cls, size: int, n_baselines: int) -> Travel:
        return cls(np.zeros(size), 0.0, np.zeros(size), np.zeros(n_baselines))

    def widened(self, positions: Array, size: int) -> Travel:
        first, by_level = np.zeros((2, size))
        first[positions], by_level[positions] = self.first, self.by_level
        return replace(self, first=first, by_level=by_level)

    def after(
        self, digest: Digest, groups: Groups, objective: Objective, theta: Array, step: Array
    ) -> Travel:
        """Once the digest's rows have moved on to ``theta``, by ``step`` in the user's columns."""
        move = digest.centred_at(objective.model.centre).axes @ theta - digest.origin
        axes = _level_axes(digest, groups)
        curved = digest.times_hessian(axes)
        weight, pull, diagonal = digest.moments.weight, move @ curved, (axes * curved).sum(axis=0)
        mean_move = np.divide(pull, diagonal, out=np.zeros_like(pull), where=diagonal > 0)
        second = weight * move @ digest.times_hessian(move) + 2.0 * step @ self.first
        first, size = _with_baselines(self.first[None], groups, digest.n_outputs)[0], len(step)
        rise = mean_move * (2.0 * first + weight * pull)
        return Travel(
            self.first + weight * pull[:size],
            self.second + second,
            self.by_level + rise[:size],
            self.by_baseline + rise[size:],
        )


def _with_baselines(columns: Array, groups: Groups, n_outputs: int) -> Array:
    """The terms' columns, and then for each group the intercept's less its own."""
    by_term = columns.reshape(len(columns), -1, n_outputs)
    return np.hstack([columns, *(by_term[:, 0] - by_term[:, g].sum(axis=1) for g in groups)])


def _level_axes(digest: Digest, groups: Groups) -> Array:
    axes = digest.centred_at(np.zeros_like(digest.centre)).axes
    return _with_baselines(axes, groups, digest.n_outputs)


def _of_levels(
    travel: Travel, digest: Digest, groups: Groups, most_in_baseline: float
) -> tuple[Array, Array, Array]:
    """Each level's mean squared move, its share of the curvature, and its axis."""
    is_level, shares = indicators(digest.moments), digest.moments.terms.mean
    has_baseline = [
        is_level[g].all() and 1e-9 < 1.0 - shares[g].sum() < most_in_baseline for g in groups
    ]
    axes = _level_axes(digest, groups)
    diagonal = (axes * digest.times_hessian(axes)).sum(axis=0)
    levels = np.repeat([*is_level, *has_baseline], digest.n_outputs) & (diagonal > 0)
    squares = np.concatenate([travel.by_level, travel.by_baseline])[levels]
    return squares / digest.moments.weight / diagonal[levels], diagonal[levels], axes[:, levels]


def residual_growth(travel: Travel, digest: Digest, groups: Groups) -> tuple[float, float]:
    """The share of least squares' squared residuals that moves made: in all, and in any level."""
    square = 2.0 * digest.loss
    if not square > 1e-12 * digest.moments.target.variance:
        return 0.0, 0.0
    moves, curvatures, axes = _of_levels(travel, digest, groups, 1.0)
    # A level's own residuals may be far smaller than the others'.
    own = (axes * (digest.meat.outer @ axes)).sum(axis=0) / digest.meat.weight / curvatures
    of_level = (moves / np.maximum(own, 1e-12 * square)).max(initial=0.0)
    return travel.second / digest.moments.weight / square, float(of_level)


def indicators(moments: Moments) -> Array:
    """A mask of the terms that are 0 on some rows and 1 on all others."""
    mean, variance = moments.terms.mean, moments.terms.variance
    return np.asarray((variance > 0) & np.isclose(variance, mean * (1.0 - mean), 1e-9, 0.0))


def estimate_drift(
    travel: Travel, rows: Problem, solution: Solution, digest: Digest, groups: Groups
) -> float:
    """In standard errors. ``digest`` is of all rows, and ``rows`` has the last batch."""
    objective, means = rows.objective, digest.means
    if family_of(objective.model.loss).is_quadratic or not travel.second:
        return 0.0
    if not (np.isfinite(travel.second) and means.slope_square > 0 and means.curvature > 0):
        return np.inf
    moments, q = objective.moments, objective.model.n_outputs
    mean_square, bend = max(travel.second, 0.0) / moments.weight, 1.0
    if q == 1 and mean_square:
        # Over the typical move, so that a kink counts as a steep bend.
        step = max(np.sqrt(mean_square / means.curvature), 1e-6)
        third, second = replace(rows, share=None).total("bend", bend_sums, solution.theta, step)
        bend = third / second if second > 0 else 1.0 / step
    moves, curvatures, _ = _of_levels(travel, digest, groups, _RARE)
    whitened = _TAILS * np.sqrt(mean_square**2 / means.curvature + np.dot(moves**2, curvatures))
    return float(0.5 * bend * whitened * np.sqrt(moments.n_effective / means.dispersion))
