"""The slopes' columns, each made orthogonal to the effects and to the earlier ones.

Every sweep forms them anew from the rows, so what one solve or one Gram matrix loses to rounding
the next one mends. A column that shrinks to nothing is collinear. One whose curvature tends to
0 from step to step is separated.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from parerm._shard.moments import Moments
from parerm._typing import Array

# R's rule: a column is aliased if this share of its norm is left.
_ALIASED_NORM = 1e-7
# If less of a column's square is left, it takes another sweep to tell that from rounding.
_RESOLVED_SHARE = 1e-8
_SEPARATED_SHARE = 1e-9


@dataclass(frozen=True, kw_only=True)
class Orthogonal:
    """Gram-Schmidt on one Hessian.

    Attributes
    ----------
    combinations : unit upper triangular. Its columns make the next sweep's from this one's.
    pivots : the curvature along each of those
    is_active : whether it takes part in the step
    is_unsettled : whether it will take another sweep to tell if it is aliased
    first_pivots : from when each was first active, or 0
    """

    combinations: Array
    pivots: Array
    is_active: Array
    is_aliased: Array
    is_unsettled: Array
    is_separated: Array
    first_pivots: Array

    @classmethod
    def before_any(cls, free: Array) -> Orthogonal:
        """A slope that is not free stays at 0, as an aliased one does."""
        size, no = len(free), np.zeros_like(free)
        return cls(
            combinations=np.eye(size),
            pivots=np.zeros(size),
            is_active=no,
            is_aliased=~free,
            is_unsettled=free,
            is_separated=no,
            first_pivots=np.zeros(size),
        )

    @property
    def inverse_pivots(self) -> Array:
        return np.divide(1.0, self.pivots, np.zeros(len(self.pivots)), where=self.is_active)

    @property
    def whitener(self) -> Array:
        """A column for each active direction, in the columns of the sweep."""
        return np.asarray((self.combinations * np.sqrt(self.inverse_pivots))[:, self.is_active])

    def next(
        self, hessian: Array, gradient: Array, sizes: Array, floors: Array, most_gain: float
    ) -> Orthogonal:
        """For the next sweep's Hessian.

        ``sizes`` are the squares that each column's entries were computed from, and ``floors`` the
        curvatures at which it is aliased. A direction counts as separated only if a step along it
        would gain less than ``most_gain``.
        """
        size, norms = len(hessian), np.sqrt(sizes)
        combinations, (pivots, inverse) = np.eye(size), np.zeros((2, size))
        is_unsettled, is_separated = np.zeros((2, size), bool)
        is_aliased, first_pivots = self.is_aliased.copy(), self.first_pivots.copy()
        for j in np.flatnonzero(~is_aliased):
            earlier, column = combinations[:j, :j], combinations[: j + 1, j]
            column[:j] = -earlier @ (hessian[j, :j] @ earlier * inverse[:j])
            pivot = pivots[j] = column @ hessian[: j + 1, : j + 1] @ column
            scale = np.dot(np.abs(column), norms[: j + 1]) ** 2
            if self.is_unsettled[j] and pivot + 1e-3 * _RESOLVED_SHARE * scale <= floors[j]:
                is_aliased[j] = True
            elif pivot <= _RESOLVED_SHARE * scale:
                is_unsettled[j], first_pivots[j] = True, 0.0
            elif (
                pivot < _SEPARATED_SHARE * first_pivots[j]
                and np.dot(column, gradient[: j + 1]) ** 2 < most_gain * pivot
            ):
                is_separated[j] = True
            else:
                inverse[j], first_pivots[j] = 1.0 / pivot, first_pivots[j] or pivot
        return Orthogonal(
            combinations=combinations,
            pivots=pivots,
            is_active=inverse > 0,
            is_aliased=is_aliased,
            is_unsettled=is_unsettled,
            is_separated=is_separated,
            first_pivots=first_pivots,
        )


def aliased_norms(moments: Moments, basis: Array) -> Array:
    """The root mean square at which each column of a basis of the slopes is taken for 0."""
    rounding = moments.rounding[1:] @ np.abs(basis)
    return np.asarray(np.hypot(_ALIASED_NORM * np.sqrt(moments.terms.variance[1:]), rounding))
