"""Rows that are not at hand, as the quadratic that their loss is near one point.

Sites combine these into a Newton step. A model that is given its rows in batches keeps one for all
earlier batches. Its gradient then lacks the cubic term, which grows with the square of how far the
predictor has moved since: that error is its drift.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
from scipy import linalg

from parerm._engine.meter import Meter
from parerm._engine.runners import InlineRunner
from parerm._engine.shards import Engine
from parerm._penalty import Penalty
from parerm._random import stream
from parerm._shard.expansion import Expansion, Meat, Request
from parerm._shard.grams import expand
from parerm._shard.moments import Moments
from parerm._shard.sums import (
    GradientSums,
    RowMeans,
    Sums,
    gradient_sums,
    line_sums,
    take_terms,
    term_positions,
    third_derivative_sums,
)
from parerm._solvers.exact import ExactCurvature
from parerm._solvers.newton import ESTIMATE_MARGIN
from parerm._solvers.objective import Objective
from parerm._solvers.problem import Goal, Problem, Solution, Sweep
from parerm._solvers.rank import find_rank
from parerm._typing import Array
from parerm.losses._family import family_of

# These statistics have up to three matrices with a row and a column for each coefficient.
MOST_SUFFICIENT_TERMS = 2000
# The root of a normal variable's fourth moment: a few rows move far more than the typical one.
_TAILS = np.sqrt(3.0)
# The move of a baseline with a greater share of the rows shows well enough in that of all rows.
_RARE = 0.25
# A column whose peak is this many times its variance rests on few rows, as a level does.
_PEAKED = 10.0
# Of squared residuals, in all and in one level. An error is off by half as much at the most.
_MOST_GROWTH, _MOST_GROWTH_OF_LEVEL = 0.04, 0.11
Groups: TypeAlias = Sequence[Array]


@dataclass(frozen=True, kw_only=True)
class SufficientStatistics:
    """Means over some rows, as functions of the coordinates ``axes @ theta - origin``.

    Those coordinates are nearly orthogonal, and no coordinate stands for a direction that the rows
    do not determine. So they add with the accuracy of a QR factorisation, and their sum has
    exactly the null directions that all of them share.

    Attributes
    ----------
    centre : of the columns that theta multiplies
    hessian : None for the identity
    """

    moments: Moments
    centre: Array
    axes: Array
    origin: Array
    loss: float
    gradient: Array
    hessian: Array | None
    meat: Meat
    means: RowMeans

    @classmethod
    def of_solution(cls, objective: Objective, solution: Solution) -> SufficientStatistics | None:
        """None unless the fit ended with the sandwich of all its rows."""
        sandwich, ridge = solution.sandwich, objective.penalty.ridge
        if sandwich is None or not isinstance(sandwich.meat, np.ndarray):
            return None
        if len(ridge) > MOST_SUFFICIENT_TERMS or not objective.penalty.is_smooth:
            return None
        free, whitener = sandwich.bread.basis.free, sandwich.bread.whitener
        root = linalg.solve_triangular(whitener[free], np.eye(free.sum()), check_finite=False)
        axes = _on_all(root, free, solution.null_directions, objective)
        of_penalty = sandwich.bread.to_whitened(objective.penalty.gradient(solution.theta))
        gradient = -root @ solution.remainder[free] - of_penalty
        hessian = np.eye(len(root)) - (whitener.T * ridge) @ whitener if ridge.any() else None
        weight = 1.0 / objective.moments.n_effective
        outer = sandwich.meat + weight * np.outer(gradient, gradient)
        return cls(
            moments=objective.moments,
            centre=objective.model.centre,
            axes=axes,
            origin=axes @ solution.theta,
            loss=float(solution.loss),
            gradient=gradient,
            hessian=hessian,
            meat=Meat(outer, weight * gradient, weight),
            means=replace(solution.means, pearson=solution.pearson, n_flat=0),
        ).about_means(objective)

    @classmethod
    def of_rows(cls, problem: Problem, theta: Array) -> SufficientStatistics:
        """The exact sums at ``theta``, whatever the rows leave undetermined."""
        objective = problem.objective
        unpenalised = problem.with_penalty(Penalty(np.zeros(len(theta))))
        rank = find_rank(unpenalised, theta)
        basis, free = rank.basis, rank.basis.free
        sums = problem.expand(theta, Request(basis=basis))
        assert sums.hessian is not None
        assert sums.meat is not None
        inverse = basis.coordinates(np.eye(len(theta)))[np.ix_(free, free)]
        axes = _on_all(inverse, free, (rank.unit_directions,), objective)
        return cls(
            moments=objective.moments,
            centre=objective.model.centre,
            axes=axes,
            origin=axes @ theta,
            loss=sums.loss,
            gradient=sums.gradient[free],
            hessian=basis.restrict(sums.hessian),
            meat=Meat(basis.restrict(sums.meat.outer), sums.meat.first[free], sums.meat.weight),
            means=sums.means,
        ).about_means(objective)

    def about_means(self, objective: Objective) -> SufficientStatistics:
        """Without the values of single rows that a fit takes as centres, or their layout."""
        mean, has_intercept = self.moments.terms.mean, objective.free[: self.n_outputs].any()
        centre = np.where((np.arange(len(mean)) > 0) & has_intercept, mean, 0.0)
        is_dense = np.ones(len(mean), dtype=bool)
        moments = replace(self.moments, typical=centre, row_cost=1.0 * len(mean), is_dense=is_dense)
        return replace(self.centred_at(centre), moments=moments)

    @property
    def n_outputs(self) -> int:
        return self.moments.target.mean.size

    def centred_at(self, centre: Array) -> SufficientStatistics:
        by_term = self.axes.reshape(len(self.axes), len(centre), self.n_outputs)
        shifted = by_term + (self.centre - centre)[:, None] * by_term[:, :1]
        return replace(self, centre=centre, axes=shifted.reshape(self.axes.shape))

    def in_terms(self, own: Sequence[Hashable], terms: Sequence[Hashable]) -> SufficientStatistics:
        """For a model of these terms. One that is not among its ``own`` is 0 on its rows."""
        taken, by_term = (
            term_positions(own, terms),
            self.axes.T.reshape(len(own), self.n_outputs, -1),
        )
        axes = take_terms(by_term, taken).reshape(len(terms) * self.n_outputs, -1).T
        moments, centre = self.moments.in_terms(taken), take_terms(self.centre, taken)
        return replace(self, moments=moments, centre=centre, axes=axes)

    def times_hessian(self, values: Array) -> Array:
        return values if self.hessian is None else np.asarray(self.hessian @ values)

    def at(self, theta: Array) -> tuple[float, Array]:
        """The mean loss, and its gradient in the coordinates."""
        step = self.axes @ theta - self.origin
        gradient = self.gradient + self.times_hessian(step)
        return self.loss + 0.5 * float(np.dot(self.gradient + gradient, step)), gradient

    def expansion(self, objective: Objective, theta: Array, request: Request) -> Expansion:
        """As a sweep over the rows would give it, at their own total weight."""
        basis, axes, (loss, gradient) = request.basis, self.axes.copy(), self.at(theta)
        axes[:, basis.replaced] = self.axes @ basis.directions
        hessian = diagonal = meat = None
        if request.hessian:
            scale = 1.0 / objective.typical_curvature if request.hessian == "gram" else 1.0
            hessian = scale * axes.T @ self.times_hessian(axes)
            diagonal = scale * (self.axes * self.times_hessian(self.axes)).sum(axis=0)
        means, outer, weight = self.means, self.meat.outer, self.meat.weight
        if family_of(objective.model.loss).is_quadratic:
            # The squared residuals have grown by exactly this. It is spread evenly over the rows.
            loss = max(loss, 0.0)
            growth = 2.0 * max(loss - self.loss, 0.0)
            outer = outer + weight * growth * self.times_hessian(np.eye(len(outer)))
            means = replace(means, size=loss, slope_square=2.0 * loss)
        if request.meat:
            first = self.meat.first + weight * (gradient - self.gradient)
            meat = Meat(axes.T @ outer @ axes, first @ axes, weight)
        n_rows = self.moments.n_rows
        return Expansion(
            theta, self.centre, n_rows, loss, gradient @ axes, hessian, diagonal, meat, means
        )


def _on_all(
    on_free: Array, free: Array, null_directions: Sequence[Array], objective: Objective
) -> Array:
    """A map of the free coefficients, extended to all so that no null direction changes it."""
    axes = np.zeros((len(on_free), len(free)))
    axes[:, free] = on_free
    dropped = objective.free & ~free
    if dropped.any():
        directions = np.hstack(null_directions)
        axes[:, dropped] = -np.linalg.solve(directions[dropped].T, (axes @ directions).T).T
    if (q := objective.model.n_outputs) > 1:
        # A shift of all classes changes no loss, so a pinned first class follows the others.
        by_term, pinned = axes.reshape(len(axes), -1, q), ~objective.free[::q]
        by_term[:, pinned, 0] = -by_term[:, pinned, 1:].sum(axis=2)
    return axes


def with_statistics(problem: Problem, parts: Sequence[SufficientStatistics]) -> Problem:
    """The problem whose sweeps add these to the engine's rows, if it has any."""
    objective, engine = problem.objective, problem.engine
    placed = [sufficient.centred_at(objective.model.centre) for sufficient in parts]

    def total(sweep: Sweep) -> Any:
        sums = [_answer(sufficient, objective, sweep) for sufficient in placed]
        return sum(sums[1:], sums[0] + sweep.run(engine) if engine.n_shards else sums[0])

    return replace(problem, run_sweep=total)


def _answer(sufficient: SufficientStatistics, objective: Objective, sweep: Sweep) -> Any:
    share, (_, theta, *others) = (
        sufficient.moments.weight / objective.moments.weight,
        sweep.arguments,
    )
    if sweep.function is expand:
        return sufficient.expansion(objective, theta, *others).scaled(share)
    if sweep.function is gradient_sums:
        loss, gradient = sufficient.at(theta)
        return GradientSums(share, share * loss, share * gradient @ sufficient.axes)
    assert sweep.function is line_sums
    step, lengths = others
    points, along = (
        [sufficient.at(theta + length * step) for length in lengths],
        sufficient.axes @ step,
    )
    return share * np.array([(loss, gradient @ along) for loss, gradient in points]).T


@dataclass(frozen=True)
class PredictorShift(Sums):
    """Sums over rows, by weight and curvature, of how far each one's eta has moved.

    Attributes
    ----------
    first : of that move times each column
    second : of its square. Infinite if the move is not known.
    by_level : for a column of 0 and 1, of the square of the mean move of the rows that have 1. For
        another, of the square of the move's projection on the centred column.
    by_baseline : likewise for each group of terms, such as a factor's, of the rows that have none
    """

    first: Array
    second: float
    by_level: Array
    by_baseline: Array

    @classmethod
    def none(cls, size: int, n_baselines: int) -> PredictorShift:
        return cls(np.zeros(size), 0.0, np.zeros(size), np.zeros(n_baselines))

    def widened(self, positions: Array, size: int) -> PredictorShift:
        first, by_level = np.zeros((2, size))
        first[positions], by_level[positions] = self.first, self.by_level
        return replace(self, first=first, by_level=by_level)

    def after(
        self,
        sufficient: SufficientStatistics,
        groups: Groups,
        objective: Objective,
        theta: Array,
        step: Array,
    ) -> PredictorShift:
        """Once these rows have moved on to ``theta``, by ``step`` in the user's columns."""
        move = sufficient.centred_at(objective.model.centre).axes @ theta - sufficient.origin
        centre, q = _level_centre(objective.moments), sufficient.n_outputs
        axes = _level_axes(sufficient, groups, centre)
        curved = sufficient.times_hessian(axes)
        weight, cross, diagonal = (
            sufficient.moments.weight,
            move @ curved,
            (axes * curved).sum(axis=0),
        )
        mean_move = np.divide(cross, diagonal, out=np.zeros_like(cross), where=diagonal > 0)
        second = weight * move @ sufficient.times_hessian(move) + 2.0 * step @ self.first
        centred = self.first - np.kron(centre, self.first[:q])
        first, size = _with_baselines(centred[None], groups, q)[0], len(step)
        rise = mean_move * (2.0 * first + weight * cross)
        return PredictorShift(
            self.first + weight * (cross[:size] + np.kron(centre, cross[:q])),
            self.second + second,
            self.by_level + rise[:size],
            self.by_baseline + rise[size:],
        )


def _with_baselines(columns: Array, groups: Groups, n_outputs: int) -> Array:
    """The terms' columns, and then for each group the intercept's less its own."""
    by_term = columns.reshape(len(columns), -1, n_outputs)
    return np.hstack([columns, *(by_term[:, 0] - by_term[:, g].sum(axis=1) for g in groups)])


def _level_centre(moments: Moments) -> Array:
    return np.where(indicators(moments) | (moments.terms.variance == 0), 0.0, moments.terms.mean)


def _level_axes(sufficient: SufficientStatistics, groups: Groups, centre: Array) -> Array:
    return _with_baselines(sufficient.centred_at(centre).axes, groups, sufficient.n_outputs)


def is_peaked(moments: Moments, peaks: Array) -> Array:
    """A mask of the terms, but for levels, that a few rows decide.

    A peak is a column's mean fourth power over its variance: its square on the rows that matter.
    """
    variance = moments.terms.variance
    return np.asarray((peaks > _PEAKED * variance) & (variance > 0) & ~indicators(moments))


def _of_levels(
    shift: PredictorShift,
    sufficient: SufficientStatistics,
    groups: Groups,
    peaks: Array,
    most_in_baseline: float,
) -> tuple[Array, Array, Array]:
    """Each level's mean squared move, its share of the curvature, and its axis.

    A peaked column counts as a level of the rows that decide it.
    """
    moments, q = sufficient.moments, sufficient.n_outputs
    is_level, shares, peaked = indicators(moments), moments.terms.mean, is_peaked(moments, peaks)
    has_baseline = [
        is_level[g].all() and 1e-9 < 1.0 - shares[g].sum() < most_in_baseline for g in groups
    ]
    axes = _level_axes(sufficient, groups, _level_centre(moments))
    axes[:, : len(peaks) * q] /= np.repeat(np.sqrt(np.where(peaked, peaks, 1.0)), q)
    diagonal = (axes * sufficient.times_hessian(axes)).sum(axis=0)
    levels = np.repeat([*(is_level | peaked), *has_baseline], q) & (diagonal > 0)
    squares = np.concatenate([shift.by_level, shift.by_baseline])[levels]
    return squares / moments.weight / diagonal[levels], diagonal[levels], axes[:, levels]


def residual_growth(shift: PredictorShift, sufficient: SufficientStatistics) -> float:
    """The share of least squares' squared residuals that moves made."""
    square = 2.0 * sufficient.loss
    if not square > 1e-12 * sufficient.moments.target.variance:
        return 0.0
    return shift.second / sufficient.moments.weight / square


def stale_directions(
    shift: PredictorShift, sufficient: SufficientStatistics, groups: Groups, peaks: Array
) -> Array | None:
    """A root of the part of least squares' whitened meat that moves have put in doubt, if any."""
    meat = sufficient.meat.outer
    if not (growth := residual_growth(shift, sufficient)):
        return None
    if growth > _MOST_GROWTH:
        return stream(0, "probes").normal(0.0, 1e3 * math.sqrt(meat.trace()), (len(meat), 3))
    moves, curvatures, axes = _of_levels(shift, sufficient, groups, peaks, 1.0)
    # A level's own residuals may be far smaller than the others'.
    own = (axes * (meat @ axes)).sum(axis=0) / sufficient.meat.weight / curvatures
    is_stale = moves > _MOST_GROWTH_OF_LEVEL * np.maximum(own, 2e-12 * sufficient.loss)
    root = axes * np.sqrt(moves.clip(min=0) * sufficient.meat.weight / curvatures)
    return np.asarray(root[:, is_stale]) if is_stale.any() else None


def indicators(moments: Moments) -> Array:
    """A mask of the terms that are 0 on some rows and 1 on all others."""
    mean, variance = moments.terms.mean, moments.terms.variance
    return np.asarray((variance > 0) & (np.abs(variance - mean * (1.0 - mean)) <= 1e-9 * variance))


def estimate_drift(
    shift: PredictorShift,
    rows: Problem,
    solution: Solution,
    sufficient: SufficientStatistics,
    groups: Groups,
    peaks: Array,
) -> float:
    """In standard errors. ``sufficient`` is of all rows, and ``rows`` has the last batch."""
    objective, means = rows.objective, sufficient.means
    if family_of(objective.model.loss).is_quadratic or not shift.second:
        return 0.0
    if not (np.isfinite(shift.second) and means.slope_square > 0 and means.curvature > 0):
        return np.inf
    moments, q = objective.moments, objective.model.n_outputs
    mean_square, nonlinearity = max(shift.second, 0.0) / moments.weight, 1.0
    if q == 1 and mean_square:
        # Differences over the typical move, and not a tiny one, also notice a kink such as Huber's.
        step = max(np.sqrt(mean_square / means.curvature), 1e-6)
        third, second = replace(rows, run_sweep=None).total(
            "third derivatives", third_derivative_sums, solution.theta, step
        )
        nonlinearity = third / second if second > 0 else 1.0 / step
    moves, curvatures, _ = _of_levels(shift, sufficient, groups, peaks, _RARE)
    whitened = _TAILS * np.sqrt(mean_square**2 / means.curvature + np.dot(moves**2, curvatures))
    return float(0.5 * nonlinearity * whitened * np.sqrt(moments.n_effective / means.dispersion))


def combined_step(
    objective: Objective,
    parts: Sequence[SufficientStatistics],
    tol: float,
    point: Array | None,
    last_distance: float | None,
) -> tuple[Solution, float | None]:
    """The next model, and the exact distance of ``point``, if all sums were taken there."""
    problem = with_statistics(Problem.pooled(objective, Engine([], InlineRunner(), Meter())), parts)
    rank = find_rank(problem, objective.start)
    problem = problem.with_free(rank.basis.free)
    goal = Goal(tol=tol, max_iter=20, needs_sandwich=True, polish=True)

    def at(theta: Array) -> ExactCurvature:
        here = ExactCurvature.at(problem, goal, theta, rank.basis, meat=True, is_finite=True)
        return here.confirmed()

    start = at(objective.start if point is None else rank.without_aliased(point))
    solution = start.solved()
    distance = None if point is None else start.distance
    if not family_of(objective.model.loss).is_quadratic:
        left = math.nan
        if distance is not None:
            step = solution.theta - start.point.theta
            change = change_of_eta(objective, step)
            if change > 1.0 and family_of(objective.model.loss).is_likelihood:
                # Curvature grows at most exponentially along a step, which this length allows for.
                solution = at(start.point.theta + step * math.log1p(change) / change).solution(1)
            left = distance * _contraction(distance, last_distance, change)
        is_near = distance is not None and (distance <= tol or left <= ESTIMATE_MARGIN * tol)
        solution = replace(solution, distance=left, distance_is_estimate=True, converged=is_near)
    return replace(solution, n_iter=1).with_aliased(rank.aliased, rank.unit_directions), distance


def change_of_eta(objective: Objective, step: Array) -> float:
    """About the most that a step moves a row's predictor: that of a level, and of the columns."""
    moments, q = objective.moments, objective.model.n_outputs
    sizes, is_level = np.abs(step).reshape(-1, q).max(axis=1), indicators(moments)
    by_columns = np.linalg.norm((sizes * np.sqrt(moments.terms.variance))[~is_level])
    return float(sizes[0] + sizes[is_level].max(initial=0.0) + 3.0 * by_columns)


def _contraction(distance: float, last_distance: float | None, change: float) -> float:
    """The share of the distance that the step leaves. Without a step before it, assume all.

    Newton's method gains more in each step than in the last. But the last may have been mostly
    along other terms, so the curvature must not change much on the way either.
    """
    if not last_distance:
        return 1.0
    return min(max(distance / last_distance, change), 1.0)
