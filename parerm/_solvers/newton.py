"""The Newton loop of every method: step, search along it, update, and confirm before stopping."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from parerm._shard.sums import line_sums
from parerm._solvers.curvature import Curvature
from parerm._solvers.problem import Point, Problem, Solution
from parerm._solvers.route import Steps
from parerm._typing import Array

SHORTER = 4.0 ** -np.arange(12, -1, -1) / 2
_MOST_BACKTRACKS = 8
# Polishing ends at this distance, or after so many steps that do not halve it.
_POLISHED = 1e-11
_PATIENCE = 2


@dataclass(frozen=True)
class Descent:
    """Where the loop stopped, after how many updates, and by which kinds of step."""

    curvature: Curvature
    n_iter: int
    kinds: tuple[Steps, ...]

    def solution(self) -> Solution:
        stages = tuple(f"{kind} steps" for kind in self.kinds)
        return replace(self.curvature.solution(self.n_iter), stages=stages)


def descend(here: Curvature, n_iter: int = 0) -> Descent:
    """Go on from a point that ``n_iter`` updates have led to, until its goal is met."""
    goal, kinds, last, n_stalled = here.goal, dict[Steps, None](), np.inf, 0
    while True:
        if not goal.is_quiet:
            here.problem.engine.meter.reached(here.point.theta, here.distance)
        n_stalled += (here.is_near or here.at_rounding) and here.distance >= 0.5 * last
        last = here.distance
        may_stop = n_iter > 0 and (not goal.polish or last <= _POLISHED or n_stalled >= _PATIENCE)
        if n_iter >= goal.max_iter or (may_stop and here.is_near):
            here = here.confirmed() if goal.confirms else here
            if n_iter >= goal.max_iter or here.is_within_tol:
                break
        elif here.at_rounding and n_stalled > _PATIENCE:
            here = here.confirmed()
            if here.at_rounding:
                break
        kinds[here.kind] = None
        if (point := _line_search(here, here.step())) is not None:
            here, n_iter = here.updated(point), n_iter + 1
        elif (better := here.fallback()) is not None:
            here = better
        else:
            here = here.confirmed()
            break
    return Descent(here, n_iter, tuple(kinds))


def _line_search(here: Curvature, step: Array) -> Point | None:
    """The first point along the step at which F is no higher."""
    theta, highest, length = here.point.theta, here.value(here.point) + here.value_noise, 1.0
    for attempt in range(_MOST_BACKTRACKS):
        if attempt:
            lengths = length * SHORTER
            length = best_length(here.problem, theta, step, lengths, here.value_noise, highest)
            if not length:
                length = lengths[0]
                continue
        trial = here.evaluate(theta + length * step)
        with np.errstate(over="ignore", invalid="ignore"):
            if here.value(trial) <= highest and np.isfinite(trial.gradient).all():
                return trial
    return None


def best_length(
    problem: Problem, theta: Array, step: Array, lengths: Array, noise: float, highest: float
) -> float:
    """The best of these rising lengths, from one sweep, or 0 if F is above ``highest`` at all."""
    penalty = problem.objective.penalty
    values, slopes = problem.total("line search", line_sums, theta, step, lengths)
    with np.errstate(over="ignore", invalid="ignore"):
        values = values + [penalty.value(theta + length * step) for length in lengths]
        slopes = slopes + [
            penalty.derivative_along(theta + length * step, step) for length in lengths
        ]
    values = np.where(np.isfinite(values), values, np.inf)
    if not values.min() <= highest:
        return 0.0
    # Among values that rounding cannot tell apart, the slope still can.
    level = values <= values.min() + noise
    falling = np.flatnonzero(level & (slopes < 0))
    return float(lengths[falling[-1] if len(falling) else level.argmax()])
