"""Newton's method with absorbed factors, in one sweep for each step.

A sweep gives the gradient by level, and the slopes' columns by level. One solve in the effects'
Hessian then gives both the effects' step and a better partialling-out of the columns. Least squares
takes two sweeps: one to solve, and one to measure the distance and sum the meat.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

import numpy as np

from parerm._absorb.elimination import Eliminator, Solved
from parerm._absorb.panel_loading import Loaded
from parerm._absorb.panel_sweeps import Sweep, Swept, Totals
from parerm._absorb.slope_basis import Orthogonal, aliased_norms
from parerm._cached import cached_property
from parerm._shard.moments import Moments
from parerm._solvers.newton import Iterate
from parerm._solvers.objective import Objective
from parerm._solvers.problem import Goal
from parerm._solvers.quadratic import minimise_quadratic
from parerm._typing import Array
from parerm.losses import Loss
from parerm.losses._family import Family, family_of

# A squared residual bounds the error only up to the condition number, hence this margin.
_MARGIN = 1e4
# A Newton step far from the fit needs its squared residuals cut by no more than this.
_FORCING = 1e-6
# Beyond this, the residuals of heavy levels are rounding. The next sweep gives fresh ones.
_STIFF_FORCING = 1e-12
# Newton's steps along a separating direction stay at about 1, however little they gain.
_SEPARATING_STEP = 0.3
# Far from the fit, no row asks for a step of over 1 / this. Small levels would overshoot otherwise.
_LIKELIHOOD_DAMPING = 0.2
_LEAST_DAMPING = 1e-10
# Separated rows' weights keep changing, and the columns with them, but add nothing to the meat.
_LASTING_DRIFT = 1e-3
# A kink counts as this share of its term's curvature, so that a penalised term is never aliased.
_KINK_CURVATURE = 1e-6

# For each factor and clustering such that every level lies within one cluster: each level's
# cluster, by the graph's levels, or None if the levels are the clusters.
Nests: TypeAlias = dict[tuple[int, int], Array | None]


@dataclass(frozen=True)
class Columns:
    """The linear predictor and then the slopes' columns: their terms' part, and their levels'."""

    coef: Array
    table: Array


class Trial(NamedTuple):
    """A sweep, with how it was asked for."""

    columns: Columns
    swept: Swept
    damping: float
    has_meat: bool = False
    is_warm: bool = False


def _is_glm(family: Family) -> bool:
    return family.is_likelihood and not family.is_quadratic


def first_sweep(
    loaded: Loaded, loss: Loss, warm: tuple[Array, Array] | None, *, measures: bool
) -> Trial:
    """``warm`` has earlier coefficients and effects, which are used if they suit the rows."""
    family, graph, n_terms = family_of(loss), loaded.panels.graph, loaded.schema.n_terms
    damping = _LIKELIHOOD_DAMPING if _is_glm(family) else float(not family.is_likelihood)

    def sweep_at(coef: Array, effects: Array, constant: float, start_mean: float | None) -> Trial:
        columns = Columns(np.eye(n_terms), np.zeros((graph.bounds[-1], n_terms)))
        columns.coef[:, 0], columns.table[:, 0] = np.append(0.0, coef[1:]), effects
        columns.table[: graph.n_first, 0] += constant
        sweep = Sweep(
            loss=loss,
            coef=columns.coef,
            measures=measures,
            wants_cells=bool(graph.places),
            start_mean=start_mean,
            damping=damping if start_mean is None else 0.0,
            cluster_factor=loaded.panels.cluster_factor,
        )
        return Trial(columns, loaded.panels.sweep(columns.table, sweep), damping)

    if warm is not None:
        trial = sweep_at(*warm, warm[0][0], None)
        assert trial.swept.totals is not None
        # From far above an exponential's minimum, Newton's method comes down by only 1 a step.
        gradient, curvatures = trial.swept.by_level[:, 0], trial.swept.by_level[:, -1]
        if np.isfinite(trial.swept.totals.products).all() and (
            not _is_glm(family)
            or (np.abs(gradient) < np.where(gradient < 0, 0.99 / damping, 0.999) * curvatures).all()
        ):
            return trial._replace(is_warm=True)
    with np.errstate(all="ignore"):
        constant = float(family.link.function(np.asarray(loaded.target_mean)))
    start_mean = loaded.target_mean if _is_glm(family) else None
    constant = constant if np.isfinite(constant) else 0.0
    return sweep_at(np.zeros(n_terms), np.zeros(1), constant, start_mean)


@dataclass(frozen=True, kw_only=True)
class Assessment(Iterate):
    """What a sweep says of its point.

    Attributes
    ----------
    swept, basis : that sweep without its sums by level, and the terms of its slopes' columns
    damping, has_meat : as that sweep had them
    columns : the same predictor, with the slopes' columns partialled out at its curvatures. To
        save memory, each trial writes its own predictor into them.
    gradient : the mean loss's, once the effects are minimised over. Only with an L1 penalty.
    step : Newton's, for the predictor's terms and levels
    gain : twice what the step would take off a quadratic objective
    curvatures : by level
    divergence : the direction in which effects were last seen to go to infinity, if any were
    may_diverge : whether some level's step is long, and it is too early to tell if it will end
    drift : the relative change in the slopes' columns, and so about the error of the meat's root
    is_at_rounding : whether the step is no more than rounding in the predictor would cause
    n_rounded : the steps so far of which that was true
    earlier : the distances of the two points before this one
    least_curvature : the total below which every row is predicted perfectly
    is_stuck : whether no length of the last step lowered the objective
    bias : the assessor's ``score_bias``, in the terms' own coordinates
    """

    most_trials = 20

    assessor: Assessor
    totals: Totals
    swept: Swept
    basis: Array
    damping: float
    has_meat: bool
    objective: float
    gradient: Array | None
    columns: Columns
    orthogonal: Orthogonal
    step: tuple[Array, Array]
    gain: float
    curvatures: Array
    divergence: Array | None
    may_diverge: bool
    drift: float
    is_at_rounding: bool
    distance: float = np.inf
    n_steps: int = 0
    n_rounded: int = 0
    earlier: tuple[float, float] = (np.inf, np.inf)
    least_curvature: float = 0.0
    is_stuck: bool = False
    bias: Array | None = None

    @property
    def is_diverging(self) -> Array:
        """A mask of the levels whose effects have no finite estimate."""
        if self.divergence is None:
            return np.zeros(len(self.curvatures), bool)
        return np.abs(self.divergence) > _SEPARATING_STEP

    @property
    def is_complete(self) -> bool:
        return bool(self.curvatures.sum() < self.least_curvature)

    @property
    def is_settled(self) -> bool:
        """Whether the steps are undamped, and it is known what is aliased and what diverges."""
        is_open = self.may_diverge or self.orthogonal.is_unsettled.any()
        return not is_open and self.damping <= _LEAST_DAMPING

    @property
    def converged(self) -> bool:
        tol = self.goal.tol
        is_within = self.distance <= tol and self.drift <= max(tol, _LASTING_DRIFT)
        return self.is_complete or (self.is_settled and (is_within or not self.distance))

    @property
    def _has_arrived(self) -> bool:
        if self.is_complete or not (self.n_steps and self.is_settled):
            return self.is_complete
        tol, distance = self.assessor.tol, self.distance
        if self.n_rounded > 1 or (distance <= tol and self.drift <= _allowed_drift(tol)):
            return True
        # Past the user's tol, steps that no longer gain much are not worth taking.
        is_slow = distance > 0.1 * self.earlier[0] or distance <= tol
        is_within = max(*self.earlier, distance) <= self.goal.tol
        return is_slow and is_within and self.drift <= min(_LASTING_DRIFT, 1e3 * self.goal.tol)

    @property
    def is_near(self) -> bool:
        """Without the meat, one more step costs no more than a sweep for the meat alone."""
        return self.has_meat and self._has_arrived

    @property
    def is_final(self) -> bool:
        return self.is_stuck

    @property
    def _next_may_be_last(self) -> bool:
        """By the quadratic rate of the last step, if nothing else says so."""
        before, last, tol = self.earlier[1], self.distance, self.assessor.tol
        if self.assessor.family.is_quadratic or self.n_steps + 1 >= self.goal.max_iter:
            return True
        is_fast = np.isfinite(before) and last**3 <= 10.0 * tol * before**2
        return bool(self._has_arrived or last <= 10.0 * tol or is_fast)

    @cached_property
    def _origin(self) -> tuple[Array, Array]:
        return self.columns.coef[:, 0].copy(), self.columns.table[:, 0].copy()

    def trial(self, length: float) -> Trial:
        columns, panels, origin = self.columns, self.assessor.loaded.panels, self._origin
        columns.coef[:, 0] = origin[0] + length * self.step[0]
        columns.table[:, 0] = origin[1] + length * self.step[1]
        is_stiff = self.assessor.eliminator.spread.is_stiff and bool(panels.graph.n_others)
        has_meat, influences = self._next_may_be_last or not length, None
        if has_meat:
            scales = np.sqrt(self.orthogonal.inverse_pivots)
            influences = columns.coef[1:, 1:] * scales
            lengths = np.abs(influences).max(axis=1, initial=np.finfo(float).tiny)
            influences = influences / lengths[:, None] * scales
        sweep = Sweep(
            loss=self.assessor.objective.model.loss,
            coef=columns.coef,
            measures=False,
            wants_cells=bool(panels.graph.places) and not self.assessor.family.is_quadratic,
            damping=self._next_damping(has_meat, has_failed=length < 1),
            influences=influences,
            gradient_size=is_stiff * float(np.sqrt(self.totals.gradient_squares)),
            cluster_factor=panels.cluster_factor,
        )
        return Trial(columns, panels.sweep(columns.table, sweep), sweep.damping, has_meat)

    def _next_damping(self, is_last: bool, *, has_failed: bool) -> float:
        if self.assessor.family.is_quadratic:
            return 0.0
        if self.assessor.family.is_likelihood:
            is_far = self.distance > 1.0 and not is_last and np.abs(self.step[1]).max() > 1.0
            return _LIKELIHOOD_DAMPING if is_far or has_failed else 0.0
        if has_failed:
            return min(10.0 * self.damping, 1.0)
        return max(self.damping * (0.5 if self.distance > 0.01 else 1e-3), _LEAST_DAMPING)

    def _rise(self, trial: Trial) -> float:
        """In the objective. Infinite if any sum has overflowed."""
        totals = trial.swept.totals
        assert totals is not None
        if not np.isfinite([totals.size, totals.gradient_squares, *totals.products.flat]).all():
            return np.inf
        return self.assessor.value(trial.columns, totals) - self.objective + self._tilt(trial)

    def _tilt(self, trial: Trial) -> float:
        """What the bias of the score, taken as fixed, adds along the step."""
        if self.bias is None:
            return 0.0
        return float(self.bias @ (trial.columns.coef[1:, 0] - self._origin[0][1:]))

    def accepts(self, trial: Trial) -> bool:
        assert trial.swept.totals is not None
        rise, noise = self._rise(trial), 1e-11 * trial.swept.totals.size
        return self.assessor.family.is_quadratic or (rise < np.inf and rise <= noise)

    def shortened(self, length: float, trial: Trial) -> float:
        """To the lowest point of a parabola through what is known."""
        drop = length * self.gain
        return length * max(0.5 * drop / (drop + self._rise(trial)), 0.1)

    def updated(self, trial: Trial) -> Assessment:
        reached = self.assessor.assess(trial, self)
        return replace(
            reached,
            n_steps=self.n_steps + 1,
            n_rounded=self.n_rounded + reached.is_at_rounding,
            earlier=(self.earlier[1], self.distance),
            least_curvature=self.least_curvature,
        )

    def fallback(self) -> Assessment:
        return replace(self.updated(self.trial(0.0)), is_stuck=True)

    def to_keep(self) -> Array:
        return np.append(self.columns.coef[:, 0], self.columns.table[:, 0])

    def show_progress(self) -> None:
        self.assessor.loaded.panels.shards.meter.reached(self.columns.coef[:, 0], self.distance)


@dataclass(frozen=True)
class PanelFit:
    """Where the steps ended."""

    end: Assessment
    nests: Nests
    route: str

    @property
    def nested(self) -> set[int]:
        return {factor for factor, _ in self.nests}

    @property
    def moments(self) -> Moments:
        return self.end.assessor.objective.moments

    @property
    def cell_weights(self) -> Array | None:
        """The final curvature of each of the graph's cells, or None if all are 1."""
        return self.end.assessor.eliminator.cell_weights

    def solve_effects(self, right: Array) -> Array:
        """A solution of D'WD v = right at the final curvatures, with a row for each level.

        D'WD is singular with several factors, so each column must be D' times some vector.
        """
        return self.end.assessor.eliminator.solve_closely(right)


def _allowed_drift(tol: float) -> float:
    return max(0.1 * tol, 1e-9)


def score_weights(whitener: Array, basis: Array, penalty_gradient: Array) -> Array:
    """What turns a score and its weight into a whitened score whose mean is 0 at the fit."""
    return np.vstack([whitener, penalty_gradient @ basis @ whitener])


@dataclass(frozen=True)
class Assessor:
    """What stays the same from step to step.

    Attributes
    ----------
    tol : the goal's, or finer for polishing
    score_bias : gives what to add to the slopes' gradient. The steps then seek a root of that sum.
    relaxation : the share of the slopes' step to take, since the Hessian lacks that bias's part
    """

    loaded: Loaded
    objective: Objective
    goal: Goal
    tol: float
    eliminator: Eliminator
    score_bias: Callable[[Columns], Array] | None = None
    relaxation: float = 1.0

    @cached_property
    def family(self) -> Family:
        return family_of(self.objective.model.loss)

    @cached_property
    def _can_separate(self) -> bool:
        """Whether curvature that tends to 0 means separation. A gamma target is never 0."""
        if self.family.link_name == "log":
            return bool(self.objective.model.loss.is_valid(np.zeros(1))[0])
        return self.family.can_separate and self.family.link_name != "identity"

    def value(self, columns: Columns, totals: Totals) -> float:
        """Of the objective, on the scale of the summed loss."""
        penalty = self.objective.penalty.value(columns.coef[:, 0])
        return float(totals.loss + self.objective.moments.weight * penalty)

    def start(self, first: Trial) -> Assessment:
        here = self.assess(first, None)
        if _is_glm(self.family) and not first.is_warm:  # it swept a quadratic, and not the loss
            here = replace(here, objective=np.inf)
        return replace(here, least_curvature=1e-9 * here.curvatures.sum() * self._can_separate)

    def assess(self, trial: Trial, last: Assessment | None) -> Assessment:
        columns, swept, totals = trial.columns, trial.swept, trial.swept.totals
        moments, penalty = self.objective.moments, self.objective.penalty
        is_quadratic = self.family.is_quadratic
        assert totals is not None
        before = last.orthogonal if last else Orthogonal.before_any(self.objective.free[1:])
        right, curvatures = swept.by_level[:, :-1], swept.by_level[:, -1].copy()
        total_curvature = curvatures[: self.eliminator.graph.n_first].sum()
        if not (np.isfinite(totals.products).all() and 0 < total_curvature < np.inf):
            raise ValueError("The loss's derivatives are not finite on these rows. Rescale them.")
        if last is None or not is_quadratic:
            self.eliminator.reweigh(swept.by_cell, curvatures)
        dispersion = totals.gradient_squares / total_curvature
        squares = np.append(dispersion * moments.n_effective, totals.products[1:].diagonal())
        within = np.maximum(squares - self.eliminator.explained_by_first(right), 1e-14 * squares)
        solved = self._solve(right, squares, within, before, last)

        basis, slopes = columns.coef[1:, 1:], columns.coef[1:, 0]
        ridge = penalty.ridge[1:] * moments.weight
        gradient = totals.products[0] - solved.products[0, 1:] + ridge * slopes @ basis
        hessian = totals.products[1:] - solved.products[1:, 1:] + ridge * basis.T @ basis
        hessian, penalty_gradient, kinked = 0.5 * (hessian + hessian.T), ridge * slopes, None
        if not penalty.is_smooth:
            kinked = _Kinked.of(self.objective, columns, gradient, hessian, total_curvature)
            penalty_gradient += kinked.subgradient - kinked.gradient
            gradient = kinked.subgradient @ basis
            hessian = hessian + kinked.damping * basis.T @ basis
        bias = None if self.score_bias is None else self.score_bias(columns)
        gradient += 0.0 if bias is None else bias
        may_separate = penalty.unpenalised[1:].any()
        orthogonal = before.next(
            hessian,
            gradient,
            sizes=within[1:] + 1e-4 * squares[1:],
            floors=np.square(aliased_norms(moments, basis)) * total_curvature,
            most_gain=self._separated_gain(dispersion, total_curvature) if may_separate else 0.0,
        )
        mixing = np.eye(len(columns.coef))
        mixing[1:, 1:] = orthogonal.combinations
        _clear_aliased(mixing, columns.coef, orthogonal.is_aliased & ~before.is_aliased)
        level_step = -solved.solutions[:, 0]
        solved.solutions[:, 0] = 0.0
        projected = np.subtract(columns.table, solved.solutions, out=solved.solutions)
        moved = Columns(columns.coef @ mixing, projected @ mixing)
        along = np.append(0.0, -(gradient @ orthogonal.combinations) * orthogonal.inverse_pivots)
        along *= self.relaxation
        term_step = moved.coef @ along
        if kinked is not None:
            term_step = kinked.step(moved.coef[:, 0], orthogonal.is_active)
            along[1:] = np.linalg.solve(moved.coef[1:, 1:], term_step[1:])
        whitener = orthogonal.whitener
        whitened = gradient @ whitener
        level_gain = max(solved.products[0, 0], 0.0) + _MARGIN * solved.leftovers[0]
        can_diverge = self._can_separate and self.family.is_likelihood
        longest = float(np.abs(level_step).max()) if can_diverge else 0.0
        is_long = longest > _SEPARATING_STEP
        # The solve's ridge shortens a diverging step in the end, but never to almost 0.
        divergence = last.divergence if last and longest > 0.01 * _SEPARATING_STEP else None
        of_light_rows = dispersion * self.eliminator.spread.variance
        if is_long and self._is_separating(level_gain, dispersion, level_step, curvatures):
            divergence = level_step
        errors = whitener.T @ solved.products[1:, 1:] @ whitener
        drift = errors.diagonal() + _MARGIN * solved.leftovers[1:] @ np.square(whitener)
        size = np.dot(np.abs(slopes), moments.terms.rms()[1:]) + moments.offset.rms()
        size += np.abs(moved.table[:, 0]).mean() + is_quadratic * moments.target.rms()
        rounding = total_curvature * (8 * np.finfo(float).eps * size) ** 2
        assessment = Assessment(
            goal=self.goal,
            assessor=self,
            totals=totals,
            swept=replace(swept, by_level=swept.by_level[:0].copy(), by_cell=None),
            basis=basis,
            damping=trial.damping,
            has_meat=trial.has_meat,
            objective=self.value(columns, totals),
            gradient=None if kinked is None else kinked.loss_gradient(columns.coef[:, 0]),
            columns=moved,
            orthogonal=orthogonal,
            step=(term_step, moved.table @ along + level_step),
            gain=float(level_gain + whitened @ whitened),
            curvatures=curvatures,
            divergence=divergence,
            bias=None if bias is None else np.linalg.solve(basis.T, bias),
            may_diverge=is_long and divergence is None,
            drift=float(np.sqrt(drift.max(initial=0.0))),
            is_at_rounding=bool(level_gain + whitened @ whitened <= rounding),
        )
        if last is None:
            return assessment
        if dispersion * moments.n_effective <= 100.0 * rounding:
            return replace(assessment, distance=0.0)  # a perfect fit has no errors to measure by
        meat = np.eye(len(whitened)) * dispersion
        if totals.meat.any():
            scores = score_weights(whitener, basis, penalty_gradient / moments.weight)
            # The meat is singular along a term that a few rows fit exactly.
            meat = scores.T @ totals.meat @ scores + 1e-8 * meat
        # The effects have no meat of their own, and are measured by the light rows' dispersion.
        # Diverging effects have no minimiser, so their small remaining gain does not count.
        of_levels = level_gain / of_light_rows
        if divergence is not None and level_gain < 1e-4 * dispersion:
            of_levels = 0.0
        squared = whitened @ np.linalg.solve(meat, whitened) + of_levels
        return replace(assessment, distance=float(np.sqrt(abs(squared))))

    @property
    def _least_curvature(self) -> float:
        """A level with a finite effect has a curvature of about its least target, or more."""
        moments = self.objective.moments
        return self.loaded.least_target * moments.weight / moments.n_rows

    def _separated_gain(self, dispersion: float, total_curvature: float) -> float:
        """The most that a step along a separated slope still gains."""
        # If all other rows are fitted exactly, the dispersion tends to 0 with the separated ones.
        floor = min(self._least_curvature, total_curvature / self.objective.moments.n_rows)
        scale = max(dispersion, floor * self.family.is_likelihood)
        return 1e-6 * scale * self._can_separate

    def _is_separating(
        self, gain: float, dispersion: float, step: Array, curvatures: Array
    ) -> bool:
        """Whether a long step gains so little that it can only be along a separating direction.

        Among very large levels, the solve's ridge takes over before the gain is that small.
        """
        unit, rest = self._least_curvature, slice(self.eliminator.graph.n_first, None)
        graph, ridge = self.eliminator.graph, self.eliminator.ridge
        is_ridged = ridge * np.dot(curvatures[rest], np.square(step[rest])) > 0.1 * gain
        least = max(1e-6 * min(dispersion, unit), (1e-4 if is_ridged else 1e-12) * dispersion)
        # Along a chain of levels, effects can move far while no row does.
        is_small = gain < least * self.eliminator.spread.variance
        return bool(is_small and graph.longest_move(step) > _SEPARATING_STEP)

    def _solve(
        self,
        right: Array,
        squares: Array,
        within: Array,
        before: Orthogonal,
        last: Assessment | None,
    ) -> Solved:
        """``squares`` are the columns' own, and ``within`` what the first factor leaves of them."""
        is_quadratic, margin = self.family.is_quadratic, 10.0 * _MARGIN
        of_a_row = self.tol**2 / (margin * self.objective.moments.n_effective)
        targets = np.append(
            squares[0] * of_a_row, within[1:] * _allowed_drift(self.tol) ** 2 / margin
        )
        if last is None and is_quadratic:
            # The residuals' variance is not known yet. It is taken to be 1% of the target's.
            targets = 0.01 * within * of_a_row
        targets[0] *= self.eliminator.spread.variance
        if last is not None and (last.may_diverge or last.divergence is not None):
            # The gradient along a separating direction is far below what any tol would ask for.
            targets[0] = 0.0
        gains = np.full(len(targets), 0.0 if is_quadratic else _FORCING)
        is_unsettled = np.append(False, before.is_unsettled)
        targets[is_unsettled] = np.minimum(targets, 1e-14 * within)[is_unsettled]
        gains[is_unsettled] = 0.0
        # What is left of an aliased column is rounding.
        gains[1:][before.is_aliased] = 1.0
        if self.eliminator.spread.is_stiff:
            gains = np.maximum(gains, _STIFF_FORCING)
        floors = 1e-28 * squares
        floors[0] *= self.eliminator.spread.variance
        return self.eliminator.solve(right, np.maximum(targets, floors), gains)


@dataclass(frozen=True)
class _Kinked:
    """The slopes' quadratic in the terms' own coordinates, where a penalty's kinks lie.

    All is on the scale of the summed loss. ``damping`` is each kink's stand-in curvature.
    """

    objective: Objective
    gradient: Array
    subgradient: Array
    hessian: Array
    damping: Array

    @classmethod
    def of(
        cls, objective: Objective, columns: Columns, gradient: Array, hessian: Array, total: float
    ) -> _Kinked:
        """From the quadratic in the columns, and the rows' total curvature."""
        penalty, moments = objective.penalty, objective.moments
        inverse = np.linalg.inv(columns.coef[1:, 1:])
        gradient = gradient @ inverse
        of_mean = penalty.subgradient(columns.coef[:, 0], np.append(0.0, gradient / moments.weight))
        damping = _KINK_CURVATURE * total * (moments.terms.variance * ~penalty.unpenalised)[1:]
        # A term that the effects absorb has only rounding for curvature, which may be negative.
        hessian = inverse.T @ hessian @ inverse + np.diag(_KINK_CURVATURE * damping)
        return cls(objective, gradient, moments.weight * of_mean[1:], hessian, damping)

    def loss_gradient(self, coef: Array) -> Array:
        smooth = np.append(0.0, self.gradient) / self.objective.moments.weight
        return np.asarray(smooth - self.objective.penalty.gradient(coef))

    def step(self, coef: Array, is_active: Array) -> Array:
        weight, free = self.objective.moments.weight, np.append(False, is_active)
        hessian, gradient = (np.pad(v / weight, (1, 0)) for v in (self.hessian, self.gradient))
        end = minimise_quadratic(hessian, gradient, coef, self.objective.penalty, free)
        return np.subtract(end, coef)


def _clear_aliased(mixing: Array, coef: Array, is_new: Array) -> None:
    """Take newly aliased terms out of the predictor and the other columns, changing neither."""
    for j in np.flatnonzero(is_new)[::-1] + 1:
        shares = coef[j] @ mixing
        shares[j] = 0.0
        mixing -= np.outer(mixing[:, j], shares)
