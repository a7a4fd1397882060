"""Newton's method on the slopes and all effects together, with one sweep for each step.

The sweep gives the gradient by level, and the slopes' columns by level. One solve in the effects'
Hessian then gives both the effects' step and a better partialling-out of the columns. So least
squares takes two sweeps: one to solve, and one to measure the distance and sum the meat.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from parerm._absorb.elimination import Eliminator, Solved
from parerm._absorb.panel_loading import Loaded
from parerm._absorb.panel_rounds import Swept
from parerm._absorb.panel_sums import Sweep, Totals
from parerm._absorb.slope_basis import Orthogonal, aliased_norms
from parerm._shard.moments import Moments
from parerm._typing import Array
from parerm.losses import Loss
from parerm.losses._family import family_of

# A residual bounds the error only up to the condition number, so it must be this much smaller.
_MARGIN = 1e4
# A Newton step far from the fit needs its squared residuals cut by no more than this.
_FORCING = 1e-6
# A level whose own step would change its rows' predictors by more than this is held back.
_LONGEST_LEVEL_STEP = 3.0
# Newton's steps along a separating direction stay at about 1, however little they gain.
_SEPARATING_STEP = 0.3
_LEAST_DAMPING = 1e-10
_MOST_HALVINGS = 25
# Small problems go on to this distance, since their sweeps cost next to nothing.
_POLISHED, _MOST_POLISHED_CELLS = 1e-8, 100_000


@dataclass(frozen=True, kw_only=True)
class PanelProblem:
    """What to fit.

    Attributes
    ----------
    alpha : gives the ridge on the mean loss, from the total weight
    check : is shown the moments and the nested factors, before the first step
    warm : an earlier model's coefficients, and its effects by the graph's levels
    """

    loss: Loss
    alpha: Callable[[float], float]
    tol: float
    max_iter: int
    has_keyed_clusters: bool
    check: Callable[[Moments, frozenset[int]], None]
    warm: tuple[Array, Array] | None = None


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
    level_step : the effects' step if the slopes stayed
    level_gain : twice what that would take off the loss
    drift : the relative change in the slopes' columns, and so about the error of the meat's root
    is_at_rounding : whether the step is no more than rounding in the predictor would cause
    """

    totals: Totals
    objective: float
    columns: Columns
    orthogonal: Orthogonal
    step: tuple[Array, Array]
    level_step: Array
    level_gain: float
    curvatures: Array
    dispersion: float
    distance: float
    drift: float
    is_at_rounding: bool


@dataclass(frozen=True, kw_only=True)
class PanelFit:
    """Where the steps ended.

    Attributes
    ----------
    swept : the last sweep, whose slopes' columns were those of ``basis``
    nested : the factors whose every level lies within one cluster of some clustering
    is_diverging : a mask of the levels whose effects go to infinity
    is_complete : whether every row is predicted perfectly
    """

    end: Assessment
    swept: Swept
    basis: Array
    moments: Moments
    nested: frozenset[int]
    n_iter: int
    converged: bool
    is_diverging: Array
    is_complete: bool
    route: str


def fit_panels(loaded: Loaded, problem: PanelProblem) -> PanelFit:
    return _Descent(loaded, problem).run()


class _Descent:
    def __init__(self, loaded: Loaded, problem: PanelProblem) -> None:
        self.loaded, self.problem, self.family = loaded, problem, family_of(problem.loss)
        self.panels, self.eliminator = loaded.panels, Eliminator(loaded.panels.graph)
        self.damping = 0.0 if self.family.is_likelihood else 1.0
        is_small = sum(self.panels.lengths) * loaded.schema.n_terms <= _MOST_POLISHED_CELLS
        self.tol = (
            min(problem.tol, _POLISHED) if is_small and self.panels.is_cached else problem.tol
        )
        self.moments: Moments
        self.alpha, self.is_warm = 0.0, False

    def run(self) -> PanelFit:
        problem, (columns, swept) = self.problem, self._first_sweep()
        assert swept.moments is not None
        self.moments, own = swept.moments, self.panels.cluster_factor
        nested = frozenset(
            [factor for factor, _ in swept.nests or ()] + ([] if own is None else [own])
        )
        problem.check(self.moments, nested)
        self.alpha = problem.alpha(self.moments.weight)
        here = self._assess(columns, swept, None)
        first_curvature, distances = here.curvatures.sum(), [np.inf, np.inf]
        n_iter = n_rounded = 0
        is_last = is_stuck = False
        while True:
            n_iter += 1
            is_last = is_last or n_iter == problem.max_iter or self._expects_arrival(distances)
            del swept, columns
            columns, swept, is_stuck = self._searched(here, is_last)
            here = self._assess(columns, swept, here.orthogonal)
            distances.append(here.distance)
            self.panels.meter.reached(here.columns.coef[:, 0], here.distance)
            is_complete = self._can_fade and here.curvatures.sum() < 1e-9 * first_curvature
            is_diverging, is_moving = self._divergence(here)
            n_rounded += here.is_at_rounding
            is_settled = not (is_moving or here.orthogonal.is_unsettled.any())
            is_settled &= self.damping <= _LEAST_DAMPING
            is_done = is_settled and (self._is_within(here, self.tol) or n_rounded > 1)
            is_done |= is_complete or is_stuck or n_iter >= problem.max_iter
            if is_done and is_last:
                break
            is_last = is_done
        kind = "approximate Cholesky" if self.eliminator.is_factorised else "diagonal"
        route = f"{'warm' if self.is_warm else 'cold'} start; Newton with absorbed factors"
        if self.panels.graph.n_others:
            route += f"; {self.eliminator.n_iterations} conjugate gradient steps ({kind})"
        return PanelFit(
            end=here,
            swept=swept,
            basis=columns.coef[1:, 1:],
            moments=self.moments,
            nested=nested,
            n_iter=n_iter,
            converged=bool(is_complete or (is_settled and here.distance <= problem.tol)),
            is_diverging=is_diverging,
            is_complete=bool(is_complete),
            route=route,
        )

    @property
    def _can_fade(self) -> bool:
        """Whether curvature that fades means separation. A gamma target is never 0."""
        family = self.family
        if family.link_name == "log":
            return bool(self.problem.loss.is_valid(np.zeros(1))[0])
        return family.can_separate and family.link_name != "identity"

    @property
    def _is_glm(self) -> bool:
        return self.family.is_likelihood and not self.family.is_quadratic

    @property
    def _starts_at_targets(self) -> bool:
        return self._is_glm and not self.is_warm

    def _first_sweep(self) -> tuple[Columns, Swept]:
        if self.problem.warm is not None:
            columns, self.is_warm = self._start(), True
            columns.coef[:, 0], columns.table[:, 0] = self.problem.warm
            columns.table[: self.panels.graph.n_first, 0] += columns.coef[0, 0]
            columns.coef[0, 0] = 0.0
            swept = self._sweep(columns, None)
            assert swept.totals is not None
            # It suits the rows unless some level is far from its own best effect.
            gradient, curvatures = swept.by_level[:, 0], swept.by_level[:, -1]
            is_near = np.abs(gradient) < np.where(gradient < 0, 20.0, 0.999) * curvatures
            if is_near.all() if self._is_glm else np.isfinite(swept.totals.products).all():
                return columns, swept
        columns, self.is_warm = self._start(), False
        return columns, self._sweep(columns, None)

    def _start(self) -> Columns:
        n_terms, graph = self.loaded.schema.n_terms, self.panels.graph
        coef, table = np.eye(n_terms), np.zeros((graph.bounds[-1], n_terms))
        with np.errstate(all="ignore"):
            constant = self.family.link(np.asarray(self.loaded.target_mean))
        coef[0, 0], table[: graph.n_first, 0] = 0.0, constant if np.isfinite(constant) else 0.0
        return Columns(coef, table)

    def _expects_arrival(self, distances: list[float]) -> bool:
        """Whether the next sweep should sum the meat too, by the quadratic rate of the last."""
        before, last = distances[-2:]
        if self.family.is_quadratic or last <= 10.0 * self.tol:
            return True
        return bool(np.isfinite(before) and last**3 <= 10.0 * self.tol * before**2)

    def _is_within(self, here: Assessment, tol: float) -> bool:
        return here.distance <= tol and here.drift <= max(0.1 * tol, 1e-9)

    def _divergence(self, here: Assessment) -> tuple[Array, bool]:
        """The levels that diverge, and whether it is too early to tell them from small ones."""
        is_long = np.zeros(0, bool)
        if self._can_fade and self.family.is_likelihood:
            is_long = np.abs(here.level_step) > _SEPARATING_STEP
        is_spent = self._gains_nothing(here.level_gain, here.dispersion)
        return is_long & is_spent, bool(is_long.any() and not is_spent)

    def _gains_nothing(self, gain: float, dispersion: float) -> bool:
        """A level with a finite effect has a curvature of about its least target, or more."""
        unit = self.loaded.least_target * self.moments.weight / self.moments.n_rows
        return gain < max(1e-6 * min(dispersion, unit), 1e-12 * dispersion)

    def _sweep(self, columns: Columns, last: Assessment | None, *, is_last: bool = False) -> Swept:
        influences = None
        if is_last and last is not None:
            influences = columns.coef[1:, 1:] * np.sqrt(last.orthogonal.inverse_pivots)
            lengths = np.abs(influences).max(axis=1, initial=np.finfo(float).tiny)
            influences = influences / lengths[:, None] * np.sqrt(last.orthogonal.inverse_pivots)
        is_first = last is None
        sweep = Sweep(
            loss=self.problem.loss,
            coef=columns.coef,
            is_first=is_first,
            wants_cells=bool(self.panels.graph.places)
            and (is_first or not self.family.is_quadratic),
            start_mean=self.loaded.target_mean if is_first and self._starts_at_targets else None,
            damping=self.damping,
            influences=influences,
            cluster_factor=self.panels.cluster_factor,
        )
        return self.panels.sweep(
            columns.table, sweep, has_keyed_clusters=self.problem.has_keyed_clusters
        )

    def _objective(self, columns: Columns, totals: Totals) -> float:
        slopes = columns.coef[1:, 0]
        return float(totals.loss + 0.5 * self.alpha * self.moments.weight * (slopes @ slopes))

    def _searched(self, here: Assessment, is_last: bool) -> tuple[Columns, Swept, bool]:
        """The sweep at the longest half of a half of the step that lowers the objective.

        If none does, it is at the same point, and the last result is true.
        """
        columns = here.columns
        origin = columns.coef[:, 0].copy(), columns.table[:, 0].copy()
        damping = self.damping
        for k, length in enumerate([*(0.5 ** np.arange(_MOST_HALVINGS)), 0.0]):
            if damping:
                shrinks = 0.2 if here.distance > 1.0 else 1e-3
                self.damping = (
                    min(damping * 10.0, 1.0) if k else max(damping * shrinks, _LEAST_DAMPING)
                )
            columns.coef[:, 0] = origin[0] + length * here.step[0]
            columns.table[:, 0] = origin[1] + length * here.step[1]
            swept = self._sweep(columns, here, is_last=is_last)
            assert swept.totals is not None
            rise = self._objective(columns, swept.totals) - here.objective
            is_finite = np.isfinite(swept.totals.slope_squares + swept.totals.products.sum())
            if self.family.is_quadratic or (
                is_finite and rise <= 1e-11 * swept.totals.size < np.inf
            ):
                break
        return columns, swept, not length

    def _assess(self, columns: Columns, swept: Swept, before: Orthogonal | None) -> Assessment:
        totals, moments, is_first = swept.totals, self.moments, before is None
        assert totals is not None
        before = before or Orthogonal.before_any(len(columns.coef) - 1)
        right, curvatures = swept.by_level[:, :-1], swept.by_level[:, -1].copy()
        total_curvature = curvatures[: self.panels.graph.n_first].sum()
        if not (np.isfinite(totals.products).all() and 0 < total_curvature < np.inf):
            raise ValueError("The loss's derivatives are not finite on these rows. Rescale them.")
        self._reweigh(swept, curvatures, is_first)
        dispersion = totals.slope_squares / total_curvature
        squares = np.append(dispersion * moments.n_effective, totals.products[1:].diagonal())
        within = np.maximum(squares - self.eliminator.explained_by_first(right), 1e-14 * squares)
        solved = self._solve(right, squares, within, dispersion, before, is_first)

        basis, slopes = columns.coef[1:, 1:], columns.coef[1:, 0]
        ridge = self.alpha * moments.weight
        gradient = totals.products[0] - solved.products[0, 1:] + ridge * slopes @ basis
        hessian = totals.products[1:] - solved.products[1:, 1:] + ridge * basis.T @ basis
        floors = np.square(aliased_norms(moments, basis)) * total_curvature
        most_gain = 1e-6 * dispersion * (self._can_fade and not ridge)
        sizes = within[1:] + 1e-4 * squares[1:]
        orthogonal = before.next(0.5 * (hessian + hessian.T), gradient, sizes, floors, most_gain)

        mixing = np.eye(len(columns.coef))
        mixing[1:, 1:] = orthogonal.combinations
        _clear_aliased(mixing, columns.coef, orthogonal.is_aliased & ~before.is_aliased)
        level_step = -solved.solutions[:, 0]
        solved.solutions[:, 0] = 0.0
        projected = np.subtract(columns.table, solved.solutions, out=solved.solutions)
        moved = Columns(columns.coef @ mixing, projected @ mixing)
        along = np.append(0.0, -(gradient @ orthogonal.combinations) * orthogonal.inverse_pivots)
        step = (moved.coef @ along, moved.table @ along + level_step)

        level_gain = max(solved.products[0, 0], 0.0) + _MARGIN * solved.leftovers[0]
        whitener = orthogonal.whitener
        whitened = gradient @ whitener
        errors = whitener.T @ solved.products[1:, 1:] @ whitener
        drift = errors.diagonal() + _MARGIN * solved.leftovers[1:] @ np.square(whitener)
        size = np.dot(np.abs(slopes), moments.terms.rms()[1:]) + moments.offset.rms()
        size += np.abs(moved.table[:, 0]).mean() + self.family.is_quadratic * moments.target.rms()
        rounding = total_curvature * (8 * np.finfo(float).eps * size) ** 2
        assessment = Assessment(
            totals=totals,
            objective=np.inf
            if is_first and self._starts_at_targets
            else self._objective(columns, totals),
            columns=moved,
            orthogonal=orthogonal,
            step=step,
            level_step=level_step,
            level_gain=level_gain,
            curvatures=curvatures,
            dispersion=dispersion,
            distance=np.inf,
            drift=float(np.sqrt(drift.max(initial=0.0))),
            is_at_rounding=bool(level_gain + whitened @ whitened <= rounding),
        )
        if is_first:
            return assessment
        if dispersion * moments.n_effective <= 100.0 * rounding:
            return replace(assessment, distance=0.0)  # a perfect fit has no errors to measure by
        if self._divergence(assessment)[0].any():
            level_gain = 0.0
        meat = np.eye(len(whitened)) * dispersion
        if totals.meat.any():
            scores = score_weights(whitener, basis, self.alpha * slopes)
            # The meat is singular along a term that a few rows fit exactly.
            meat = scores.T @ totals.meat @ scores + 1e-8 * meat
        squared = whitened @ np.linalg.solve(meat, whitened) + level_gain / dispersion
        return replace(assessment, distance=float(np.sqrt(abs(squared))))

    def _reweigh(self, swept: Swept, curvatures: Array, is_first: bool) -> None:
        if self.family.is_quadratic and not is_first:
            return
        damping: Array | float = 0.0
        if self._is_glm and not (is_first and self._starts_at_targets):
            damping = np.maximum(
                np.abs(swept.by_level[:, 0]) / _LONGEST_LEVEL_STEP - curvatures, 0.0
            )
        self.eliminator.reweigh(swept.by_cell, curvatures, damping)

    def _solve(
        self,
        right: Array,
        squares: Array,
        within: Array,
        dispersion: float,
        before: Orthogonal,
        is_first: bool,
    ) -> Solved:
        """``squares`` are the columns' own, and ``within`` what the first factor leaves of them."""
        tol, is_quadratic = self.tol, self.family.is_quadratic
        targets = within * max(0.1 * tol, 1e-9) ** 2 / (10.0 * _MARGIN)
        targets[0] = dispersion * tol**2 / (10.0 * _MARGIN)
        gains = np.full(len(targets), 0.0 if is_quadratic else _FORCING)
        if is_first and is_quadratic:
            # The residuals' variance is not known yet. It is taken to be 1% of the target's.
            targets = within * 0.01 * tol**2 / (10.0 * _MARGIN * self.moments.n_effective)
        is_unsettled = np.append(False, before.is_unsettled)
        targets[is_unsettled] = np.minimum(targets, 1e-14 * within)[is_unsettled]
        gains[is_unsettled] = 0.0
        # What is left of an aliased column is rounding.
        gains[1:][before.is_aliased] = 1.0
        return self.eliminator.solve(right, np.maximum(targets, 1e-28 * squares), gains)


def score_weights(whitener: Array, basis: Array, penalty_gradient: Array) -> Array:
    """What turns a score and its weight into a whitened score whose mean is 0 at the fit."""
    return np.vstack([whitener, penalty_gradient @ basis @ whitener])


def _clear_aliased(mixing: Array, coef: Array, is_new: Array) -> None:
    """Take newly aliased terms out of the predictor and the other columns, changing neither."""
    for j in np.flatnonzero(is_new)[::-1] + 1:
        shares = coef[j] @ mixing
        shares[j] = 0.0
        mixing -= np.outer(mixing[:, j], shares)
