"""From one sweep's sums to Newton's step on the slopes and all effects, and to the distance.

The sweep gives the gradient by level, and the slopes' columns by level. One solve in the effects'
Hessian then gives both the effects' step and a better partialling-out of the columns.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from parerm._absorb.elimination import Eliminator, Solved
from parerm._absorb.panel_rounds import Swept
from parerm._absorb.panel_sums import Totals
from parerm._absorb.preconditioner import RIDGE
from parerm._absorb.slope_basis import Orthogonal, aliased_norms
from parerm._shard.moments import Moments
from parerm._typing import Array
from parerm.losses import Loss
from parerm.losses._family import family_of

# A squared residual bounds the error only up to the condition number, hence this margin.
_MARGIN = 1e4
# A Newton step far from the fit needs its squared residuals cut by no more than this.
_FORCING = 1e-6
# Newton's steps along a separating direction stay at about 1, however little they gain.
_SEPARATING_STEP = 0.3


@dataclass(frozen=True)
class Columns:
    """The linear predictor and then the slopes' columns: their terms' part, and their levels'."""

    coef: Array
    table: Array


@dataclass(frozen=True, kw_only=True)
class Assessment:
    """What a sweep says of its point.

    Attributes
    ----------
    columns : the same predictor, with the slopes' columns partialled out at its curvatures
    step : Newton's, for the predictor's terms and levels
    gain : twice what the step would take off a quadratic objective
    curvatures : by level
    divergence : the direction in which effects were last seen to go to infinity, if any were
    may_diverge : whether some level's step is long, and it is too early to tell if it will end
    drift : the relative change in the slopes' columns, and so about the error of the meat's root
    is_at_rounding : whether the step is no more than rounding in the predictor would cause
    """

    totals: Totals
    objective: float
    columns: Columns
    orthogonal: Orthogonal
    step: tuple[Array, Array]
    gain: float
    curvatures: Array
    divergence: Array | None
    may_diverge: bool
    distance: float
    drift: float
    is_at_rounding: bool

    @property
    def is_diverging(self) -> Array:
        """A mask of the levels whose effects have no finite estimate."""
        if self.divergence is None:
            return np.zeros(len(self.curvatures), bool)
        return np.abs(self.divergence) > _SEPARATING_STEP


def can_fade(loss: Loss) -> bool:
    """Whether curvature that fades means separation. A gamma target is never 0."""
    family = family_of(loss)
    if family.link_name == "log":
        return bool(loss.is_valid(np.zeros(1))[0])
    return family.can_separate and family.link_name != "identity"


def allowed_drift(tol: float) -> float:
    return max(0.1 * tol, 1e-9)


def score_weights(whitener: Array, basis: Array, penalty_gradient: Array) -> Array:
    """What turns a score and its weight into a whitened score whose mean is 0 at the fit."""
    return np.vstack([whitener, penalty_gradient @ basis @ whitener])


@dataclass(frozen=True, kw_only=True)
class Assessor:
    """``alpha`` is each slope's ridge on the mean loss. ``least_target`` is as in an outline."""

    loss: Loss
    moments: Moments
    alpha: Array
    tol: float
    least_target: float
    eliminator: Eliminator

    def objective(self, columns: Columns, totals: Totals) -> float:
        slopes = columns.coef[1:, 0]
        return float(totals.loss + 0.5 * self.moments.weight * (self.alpha * slopes @ slopes))

    def assess(self, columns: Columns, swept: Swept, last: Assessment | None) -> Assessment:
        totals, moments, is_quadratic = (
            swept.totals,
            self.moments,
            family_of(self.loss).is_quadratic,
        )
        assert totals is not None
        before = last.orthogonal if last else Orthogonal.before_any(len(columns.coef) - 1)
        right, curvatures = swept.by_level[:, :-1], swept.by_level[:, -1].copy()
        total_curvature = curvatures[: self.eliminator.graph.n_first].sum()
        if not (np.isfinite(totals.products).all() and 0 < total_curvature < np.inf):
            raise ValueError("The loss's derivatives are not finite on these rows. Rescale them.")
        if last is None or not is_quadratic:
            self.eliminator.reweigh(swept.by_cell, curvatures)
        dispersion = totals.slope_squares / total_curvature
        squares = np.append(dispersion * moments.n_effective, totals.products[1:].diagonal())
        within = np.maximum(squares - self.eliminator.explained_by_first(right), 1e-14 * squares)
        solved = self._solve(right, squares, within, before, last)

        basis, slopes = columns.coef[1:, 1:], columns.coef[1:, 0]
        ridge = self.alpha * moments.weight
        gradient = totals.products[0] - solved.products[0, 1:] + ridge * slopes @ basis
        hessian = totals.products[1:] - solved.products[1:, 1:] + ridge * basis.T @ basis
        orthogonal = before.next(
            0.5 * (hessian + hessian.T),
            gradient,
            sizes=within[1:] + 1e-4 * squares[1:],
            floors=np.square(aliased_norms(moments, basis)) * total_curvature,
            most_gain=0.0 if ridge.all() else self._faded_gain(dispersion, total_curvature),
        )
        mixing = np.eye(len(columns.coef))
        mixing[1:, 1:] = orthogonal.combinations
        _clear_aliased(mixing, columns.coef, orthogonal.is_aliased & ~before.is_aliased)
        level_step = -solved.solutions[:, 0]
        solved.solutions[:, 0] = 0.0
        projected = np.subtract(columns.table, solved.solutions, out=solved.solutions)
        moved = Columns(columns.coef @ mixing, projected @ mixing)
        along = np.append(0.0, -(gradient @ orthogonal.combinations) * orthogonal.inverse_pivots)

        whitener = orthogonal.whitener
        whitened = gradient @ whitener
        level_gain = max(solved.products[0, 0], 0.0) + _MARGIN * solved.leftovers[0]
        can_diverge = can_fade(self.loss) and family_of(self.loss).is_likelihood
        longest = float(np.abs(level_step).max()) if can_diverge else 0.0
        is_long = longest > _SEPARATING_STEP
        # The solve's ridge shortens diverging steps in the end, but only a fit makes them vanish.
        divergence = last.divergence if last and longest > 0.01 * _SEPARATING_STEP else None
        if is_long and self._is_spent(level_gain, dispersion, level_step, curvatures):
            divergence = level_step
        errors = whitener.T @ solved.products[1:, 1:] @ whitener
        drift = errors.diagonal() + _MARGIN * solved.leftovers[1:] @ np.square(whitener)
        size = np.dot(np.abs(slopes), moments.terms.rms()[1:]) + moments.offset.rms()
        size += np.abs(moved.table[:, 0]).mean() + is_quadratic * moments.target.rms()
        rounding = total_curvature * (8 * np.finfo(float).eps * size) ** 2
        assessment = Assessment(
            totals=totals,
            objective=self.objective(columns, totals),
            columns=moved,
            orthogonal=orthogonal,
            step=(moved.coef @ along, moved.table @ along + level_step),
            gain=float(level_gain + whitened @ whitened),
            curvatures=curvatures,
            divergence=divergence,
            may_diverge=is_long and divergence is None,
            distance=np.inf,
            drift=float(np.sqrt(drift.max(initial=0.0))),
            is_at_rounding=bool(level_gain + whitened @ whitened <= rounding),
        )
        if last is None:
            return assessment
        if dispersion * moments.n_effective <= 100.0 * rounding:
            return replace(assessment, distance=0.0)  # a perfect fit has no errors to measure by
        meat = np.eye(len(whitened)) * dispersion
        if totals.meat.any():
            scores = score_weights(whitener, basis, self.alpha * slopes)
            # The meat is singular along a term that a few rows fit exactly.
            meat = scores.T @ totals.meat @ scores + 1e-8 * meat
        # The effects have no meat of their own, and are measured by the rows' mean dispersion.
        # What diverging ones still gain is no distance from anything.
        of_levels = level_gain / dispersion
        if divergence is not None and of_levels < 1e-4:
            of_levels = 0.0
        squared = whitened @ np.linalg.solve(meat, whitened) + of_levels
        return replace(assessment, distance=float(np.sqrt(abs(squared))))

    @property
    def _least_curvature(self) -> float:
        """A level with a finite effect has a curvature of about its least target, or more."""
        return self.least_target * self.moments.weight / self.moments.n_rows

    def _faded_gain(self, dispersion: float, total_curvature: float) -> float:
        """The most that a step along a separated slope still gains."""
        # If all other rows are fitted exactly, the dispersion fades with the separated ones.
        floor = min(self._least_curvature, total_curvature / self.moments.n_rows)
        scale = max(dispersion, floor * family_of(self.loss).is_likelihood)
        return 1e-6 * scale * can_fade(self.loss)

    def _is_spent(self, gain: float, dispersion: float, step: Array, curvatures: Array) -> bool:
        """Whether a long step gains so little that it can only be along a separating direction.

        Among very large levels, the solve's ridge takes over before the gain is that small.
        """
        unit, rest = self._least_curvature, slice(self.eliminator.graph.n_first, None)
        is_ridged = RIDGE * np.dot(curvatures[rest], np.square(step[rest])) > 0.1 * gain
        least = max(1e-6 * min(dispersion, unit), (1e-4 if is_ridged else 1e-12) * dispersion)
        return bool(gain < least)

    def _solve(
        self,
        right: Array,
        squares: Array,
        within: Array,
        before: Orthogonal,
        last: Assessment | None,
    ) -> Solved:
        """``squares`` are the columns' own, and ``within`` what the first factor leaves of them."""
        is_quadratic, margin = family_of(self.loss).is_quadratic, 10.0 * _MARGIN
        of_a_row = self.tol**2 / (margin * self.moments.n_effective)
        targets = np.append(
            squares[0] * of_a_row, within[1:] * allowed_drift(self.tol) ** 2 / margin
        )
        if last is None and is_quadratic:
            # The residuals' variance is not known yet. It is taken to be 1% of the target's.
            targets = 0.01 * within * of_a_row
        if last is not None and (last.may_diverge or last.divergence is not None):
            # The gradient along a separating direction is far below what any tol would ask for.
            targets[0] = 0.0
        gains = np.full(len(targets), 0.0 if is_quadratic else _FORCING)
        is_unsettled = np.append(False, before.is_unsettled)
        targets[is_unsettled] = np.minimum(targets, 1e-14 * within)[is_unsettled]
        gains[is_unsettled] = 0.0
        # What is left of an aliased column is rounding.
        gains[1:][before.is_aliased] = 1.0
        return self.eliminator.solve(right, np.maximum(targets, 1e-28 * squares), gains)


def _clear_aliased(mixing: Array, coef: Array, is_new: Array) -> None:
    """Take newly aliased terms out of the predictor and the other columns, changing neither."""
    for j in np.flatnonzero(is_new)[::-1] + 1:
        shares = coef[j] @ mixing
        shares[j] = 0.0
        mixing -= np.outer(mixing[:, j], shares)
