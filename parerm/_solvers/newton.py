"""Damped Newton steps on exact sums: the last stage of a fit, and its judge of separation."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from parerm._shard.sums import line_sums
from parerm._solvers.point import Point, examine, flat_level, sharpened, sweep, visit
from parerm._solvers.problem import Goal, Problem, Solution
from parerm._solvers.rank import find_rank, moved_by
from parerm._typing import Array
from parerm.losses._family import family_of

# Stretching a step helps the terms that run away and upsets the rest, so it must be worth it.
_LONGER = np.array([1.0, 3.0, 5.0, 9.0, 17.0, 33.0])
_SHORTER = 4.0 ** -np.arange(12, -1, -1) / 2
_MOST_BACKTRACKS = 8


@dataclass(frozen=True)
class _Walk:
    """Where the descent stands.

    Attributes
    ----------
    fell_short : whether F still fell steeply at the end of the last step
    previous : the decrement before that step
    """

    point: Point
    n_iter: int
    fell_short: bool = False
    previous: float = np.inf
    is_stuck: bool = False


def descend(
    problem: Problem, point: Point, goal: Goal, n_iter: int = 0, *, is_finite: bool = False
) -> Solution:
    """Go from ``point``, which ``n_iter`` updates have led to, until the goal is met.

    ``is_finite`` says that a finite minimiser is known to exist.
    """
    objective = problem.objective
    may_separate = objective.may_separate and not is_finite
    separated = np.zeros(len(point.theta), dtype=bool)
    walk = _Walk(point, n_iter)
    while True:
        point = walk.point
        if not goal.is_quiet:
            problem.engine.meter.reached(point.theta, point.distance)
        needs_meat = goal.exact or may_separate
        is_last = walk.is_stuck or walk.n_iter >= goal.max_iter
        if may_separate and _is_exhausted(problem, point):
            may_separate = False
            point, separated = _set_aside_separated(problem, point)
            walk = replace(walk, point=point, fell_short=False, previous=np.inf, is_stuck=False)
            continue
        if is_last or (walk.n_iter and _has_arrived(walk, goal)):
            point = sharpened(problem, point, meat=needs_meat)
            walk = replace(walk, point=point)
            is_sound = not may_separate or point.rules_out_separation()
            if is_last or (is_sound and _has_arrived(walk, goal)):
                converged = is_sound and (point.distance <= goal.tol or point.at_rounding)
                return _conclude(problem, point.solution(walk.n_iter, converged), separated, point)
        # Convergence is quadratic, so from this near the next point may well be the last.
        is_near = (
            point.distance**4 <= problem.n_effective or family_of(objective.model.loss).is_quadratic
        )
        walk = _advance(problem, walk, meat=needs_meat and is_near)


def _conclude(problem: Problem, solution: Solution, separated: Array, point: Point) -> Solution:
    all_flat = point.sums.n_flat == problem.n_rows * problem.objective.model.n_outputs
    return replace(solution, separated=separated, is_complete=all_flat and bool(separated.any()))


def _has_arrived(walk: _Walk, goal: Goal) -> bool:
    point = walk.point
    is_within = point.at_rounding or point.distance <= goal.tol
    is_falling = 0 < point.decrement <= 0.25 * walk.previous
    return is_within and not (goal.polish and is_falling)


def _is_exhausted(problem: Problem, point: Point) -> bool:
    """Whether so little is left to gain that any separated rows must have gone flat."""
    gain = problem.n_effective * point.decrement
    return gain <= 1e-4 * flat_level(problem) or point.at_rounding


def _set_aside_separated(problem: Problem, point: Point) -> tuple[Point, Array]:
    """Freeze the directions that only perfectly predicted rows determine."""
    none = np.zeros(len(point.theta), dtype=bool)
    if not point.sums.n_flat or (point.is_sharp and point.rules_out_separation()):
        return point, none
    rank = find_rank(problem.with_free(point.basis.free), point.theta, flat_level(problem))
    if not rank.aliased.any():
        return point, none
    separated = moved_by(problem.objective, rank.null_directions)
    return visit(problem, point.theta, rank.basis, meat=True), separated


def _advance(problem: Problem, walk: _Walk, *, meat: bool) -> _Walk:
    point, basis = walk.point, walk.point.sandwich.bread.sharper_basis()
    penalty = problem.objective.penalty
    length = _best_length(problem, point, _LONGER) or 1.0 if walk.fell_short else 1.0
    for attempt in range(_MOST_BACKTRACKS):
        if attempt:
            shorter = length * _SHORTER
            length = _best_length(problem, point, shorter)
            if not length:
                length = shorter[0]
                continue
        theta = point.theta + length * point.step
        sums = sweep(problem, theta, basis, meat=meat, last=point)
        if sums.value + penalty.value(theta) <= point.value + point.slack:
            reached = examine(problem, theta, basis, sums)
            fell_short = length == 1 and _slope_along(reached, point.step) < -0.3 * point.decrement
            return _Walk(reached, walk.n_iter + 1, fell_short, point.decrement)
    return replace(walk, is_stuck=True)


def _slope_along(point: Point, step: Array) -> float:
    free = point.basis.free
    return float(point.gradient[free] @ point.basis.coordinates(step)[free])


def _best_length(problem: Problem, point: Point, lengths: Array) -> float:
    """The best of these lengths of the step, from one sweep, or 0 if none is any good."""
    objective = problem.objective
    sums = problem.engine.total(
        "line search", line_sums, objective.model, point.theta, point.step, lengths
    )
    trials = point.theta + lengths[:, None] * point.step
    with np.errstate(over="ignore", invalid="ignore"):
        values = sums.values + [objective.penalty.value(trial) for trial in trials]
        slopes = sums.slopes + objective.penalty.gradient(trials) @ point.step
    values = np.where(np.isfinite(values), values, np.inf)
    if values.min() > point.value + point.slack:
        return 0.0
    # Among values that rounding cannot tell apart, the slope still can.
    level = values <= values.min() + point.slack
    falling = np.flatnonzero(level & (slopes < 0))
    return float(lengths[falling[-1] if len(falling) else level.argmax()])
