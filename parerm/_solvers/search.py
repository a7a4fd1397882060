"""A quasi-Newton descent that asks for its evaluations, so that many can share each sweep."""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from parerm._solvers.point import EPS
from parerm._solvers.problem import Objective
from parerm._solvers.secant import Curvature
from parerm._typing import Array

# The mean loss and its gradient, without the penalty.
Evaluation: TypeAlias = tuple[float, Array]

_MOST_BACKTRACKS = 30


@dataclass(frozen=True)
class Found:
    """Where a search stands.

    Attributes
    ----------
    pull : the smallest subgradient of F
    shortfall : what the curvature's own distance was multiplied by
    """

    theta: Array
    evaluation: Evaluation
    value: float
    gradient: Array
    pull: Array
    distance: float
    shortfall: float
    n_iter: int
    at_rounding: bool = False


Search: TypeAlias = Generator[Array, Evaluation, Found]


def search(
    objective: Objective,
    curvature: Curvature,
    start: Array,
    tol: float,
    max_iter: int,
    before: Found | None = None,
    reached: Callable[[Array, float], None] = lambda theta, distance: None,
) -> Search:
    """Yield points and receive their evaluations, until the distance is at most ``tol``.

    ``before`` is an earlier search that ended at ``start``.
    """
    penalty, secant = objective.penalty, curvature.secant(objective.penalty)

    shortfall = 1.0 if before is None else before.shortfall

    def arrive(theta: Array, evaluation: Evaluation, n_iter: int, at_rounding: bool) -> Found:
        gradient = evaluation[1] + penalty.gradient(theta)
        pull = np.where(objective.free, penalty.subgradient(theta, gradient), 0.0)
        value = evaluation[0] + penalty.value(theta)
        distance = shortfall * curvature.distance(theta, pull)
        reached(theta, distance)
        return Found(
            theta, evaluation, value, gradient, pull, distance, shortfall, n_iter, at_rounding
        )

    here = arrive(start, before.evaluation if before else (yield start), 0, False)
    while here.distance > tol and here.n_iter < max_iter:
        path, length = secant.path(here.theta, here.gradient, here.pull), 1.0
        for _ in range(_MOST_BACKTRACKS):
            theta = path(length)
            step = theta - here.theta
            if _is_rounding(objective, here.theta, step):
                return arrive(here.theta, here.evaluation, here.n_iter, length == 1)
            evaluation = yield theta
            change = evaluation[0] + penalty.value(theta) - here.value
            promised = min(float(np.dot(here.pull, step)), 0.0)
            if abs(change) <= 1e-13 * abs(here.value):
                # Rounding hides the change, but so near the minimum the gradients give it.
                bend = evaluation[1] - here.evaluation[1] + penalty.gradient(step)
                change = float(np.dot(here.pull + 0.5 * bend, step))
            if change <= 1e-4 * promised and np.isfinite(evaluation[1]).all():
                break
            vertex = -0.5 * promised / (change - promised) if np.isfinite(change) else 0.0
            length *= min(max(vertex, 0.1), 0.5)
        else:
            break
        shortfall = secant.learn(step, evaluation[1] - here.evaluation[1] + penalty.gradient(step))
        here = arrive(theta, evaluation, here.n_iter + 1, False)
    return here


def _is_rounding(objective: Objective, theta: Array, step: Array) -> bool:
    sizes = objective.term_sizes
    return bool(np.linalg.norm(step * sizes) <= 16 * EPS * np.dot(np.abs(theta), sizes))


def drive(
    searches: Sequence[Search], evaluate: Callable[[list[int], list[Array]], list[Evaluation]]
) -> list[Found]:
    """Run the searches in step: ``evaluate`` gets the positions and points of all that go on."""
    results: dict[int, Found] = {}
    answers: dict[int, Evaluation | None] = dict.fromkeys(range(len(searches)))
    while True:
        points = {}
        for k, answer in answers.items():
            try:
                points[k] = next(searches[k]) if answer is None else searches[k].send(answer)
            except StopIteration as finished:
                results[k] = finished.value
        if not points:
            return [results[k] for k in range(len(searches))]
        answers = dict(zip(points, evaluate(list(points), list(points.values())), strict=True))
