"""How far a model that was given its rows in batches lies from their pooled fit.

Each batch is kept as the quadratic that its loss was when it was added. The gradient then lacks
the next term, which grows with the square of how far the predictor has moved since.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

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


@dataclass(frozen=True)
class Travel(Sums):
    """Sums over rows, by weight and curvature, of how far each one's eta has moved.

    Attributes
    ----------
    first : of that move times each column
    second : of its square. Infinite if the move is not known.
    by_level : for a column of 0 and 1, of the square of the mean move of the rows that have 1
    """

    first: Array
    second: float
    by_level: Array

    @classmethod
    def none(cls, size: int) -> Travel:
        return cls(np.zeros(size), 0.0, np.zeros(size))

    def widened(self, positions: Array, size: int) -> Travel:
        first, by_level = np.zeros((2, size))
        first[positions], by_level[positions] = self.first, self.by_level
        return Travel(first, self.second, by_level)

    def after(self, digest: Digest, objective: Objective, theta: Array, step: Array) -> Travel:
        """Once the digest's rows have moved on to ``theta``, by ``step`` in the user's columns."""
        move = digest.centred_at(objective.model.centre).axes @ theta - digest.origin
        curved, diagonal = _of_users_columns(digest)
        weight, pull = digest.moments.weight, move @ curved
        by_level = np.divide(pull, diagonal, out=np.zeros_like(pull), where=diagonal > 0)
        second = weight * move @ digest.times_hessian(move) + 2.0 * step @ self.first
        rise = by_level * (2.0 * self.first + weight * pull)
        return Travel(self.first + weight * pull, self.second + second, self.by_level + rise)


def _of_users_columns(digest: Digest) -> tuple[Array, Array]:
    """The Hessian between the coordinates and the columns, and its diagonal in the columns."""
    axes = digest.centred_at(np.zeros_like(digest.centre)).axes
    curved = digest.times_hessian(axes)
    return curved, (axes * curved).sum(axis=0)


def _of_levels(travel: Travel, digest: Digest) -> tuple[Array, Array]:
    """Each level's mean squared move, and its share of the curvature."""
    diagonal = _of_users_columns(digest)[1]
    levels = np.repeat(indicators(digest.moments), digest.n_outputs) & (diagonal > 0)
    return travel.by_level[levels] / digest.moments.weight / diagonal[levels], diagonal[levels]


def residual_growth(travel: Travel, digest: Digest) -> tuple[float, float]:
    """The share of least squares' squared residuals that moves made: in all, and in any level."""
    square = 2.0 * digest.loss
    if not square > 1e-12 * digest.moments.target.variance:
        return 0.0, 0.0
    of_level = _of_levels(travel, digest)[0].max(initial=0.0)
    return travel.second / digest.moments.weight / square, float(of_level / square)


def indicators(moments: Moments) -> Array:
    """A mask of the terms that are 0 on some rows and 1 on all others."""
    mean, variance = moments.terms.mean, moments.terms.variance
    return np.asarray((variance > 0) & np.isclose(variance, mean * (1.0 - mean), 1e-9, 0.0))


def estimate_drift(travel: Travel, rows: Problem, solution: Solution, digest: Digest) -> float:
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
    moves, curvatures = _of_levels(travel, digest)
    whitened = _TAILS * np.sqrt(mean_square**2 / means.curvature + np.dot(moves**2, curvatures))
    return float(0.5 * bend * whitened * np.sqrt(moments.n_effective / means.dispersion))
