"""The negative binomial's coefficients and dispersion together, by Newton steps from Poisson's fit.

The two models have the same aliased and separated terms, so those that Poisson's fit has fixed
stay fixed. The likelihood is not concave in the dispersion, so a scan chooses where to start.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from parerm._design import Basis
from parerm._sandwich import Border
from parerm._shard.dispersion_sums import JointSums, Scan, joint_sums, scan
from parerm._shard.expansion import Meat, Request
from parerm._solvers.curvature import EPS
from parerm._solvers.exact import ExactCurvature
from parerm._solvers.null import with_null_loss
from parerm._solvers.problem import Goal, Problem, Solution
from parerm._solvers.route import is_small
from parerm._typing import Array
from parerm.losses import NegativeBinomial

# In standard errors. Rounding decides whether a dispersion or a step below this is 0.
_NEGLIGIBLE = 1e-6
_POLISHED = 1e-10
_MOST_LOG_STEP = 1.5
_MOST_HALVINGS = 12
_SCAN_RATIO = 4.0


def estimate_dispersion(
    problem: Problem, poisson: Solution, goal: Goal, earlier: float | None
) -> tuple[Problem, Solution]:
    """The problem with the fitted loss, and its solution: Poisson's if the best dispersion is 0.

    ``earlier`` is the dispersion that goes with the objective's warm start.
    """
    assert poisson.sandwich is not None
    objective, basis = problem.objective, poisson.sandwich.bread.sharper_basis()
    goal = replace(goal, polish=is_small(problem) and problem.engine.is_cached)
    plain = replace(problem, reading=None, null_reading=None)
    # Poisson's F, with the constants that make it comparable.
    to_beat = poisson.loss + objective.penalty.value(poisson.theta)
    to_beat -= objective.moments.targets.constant / objective.model.total_weight
    start, warm = None, objective.warm
    if earlier and warm is not None and np.array_equal(basis.free, objective.free):
        start = _Joint.at(plain, goal, warm, earlier, basis)
    is_doubtful = False
    if start is None or not start.value < to_beat:
        dispersion = _scanned(plain, poisson.theta)
        # A few rows of high leverage can hide a second maximum from a scan at Poisson's fit.
        is_doubtful = dispersion is None
        if is_doubtful and not goal.polish:
            return problem, poisson
        start = _Joint.at(plain, goal, poisson.theta, dispersion or 1.0, basis)
    lowest = 1e-3 / float(objective.moments.target.mean or 1.0) if is_doubtful else 0.0
    end, n_iter = _descend(start, poisson.n_iter, lowest)
    if is_doubtful and not end.value < to_beat - end.value_noise:
        return problem, poisson
    own = end.given.solution(n_iter)
    solution = replace(
        poisson,
        theta=own.theta,
        loss=own.loss,
        n_iter=n_iter,
        converged=end.distance <= goal.tol or end.is_at_rounding,
        distance=end.distance,
        distance_is_estimate=False,
        remainder=own.remainder,
        sandwich=own.sandwich,
        border=end.border,
        pearson=own.pearson,
        stages=(*poisson.stages, "Newton steps with the dispersion"),
    )
    return end.given.problem, with_null_loss(end.given.problem, lambda _: solution)


def _scanned(problem: Problem, theta: Array) -> float | None:
    """The likeliest dispersion at these coefficients, roughly, or None if that is 0."""
    least = 0.01 / max(float(problem.objective.moments.target.mean), 0.01)
    grid = least * _SCAN_RATIO ** np.arange(math.ceil(math.log(300.0 / least, _SCAN_RATIO)))
    found: Scan = problem.total("dispersion", scan, theta, grid)
    best = int(found.gains.argmax())
    rises = found.slope > _NEGLIGIBLE * math.sqrt(found.variance)
    if rises and (best == 0 or found.gains[best] <= 0):
        return min(found.slope / found.information, float(grid[1]))
    if not found.gains[best] > 0:
        return None
    shift = 0.0
    if 0 < best < len(grid) - 1:
        below, top, above = found.gains[best - 1 : best + 2]
        shift = 0.5 * (above - below) / (2.0 * top - above - below)
    return float(grid[best] * _SCAN_RATIO**shift)


def _descend(here: _Joint, n_iter: int, lowest: float) -> tuple[_Joint, int]:
    """Until the goal is met, or the dispersion falls below ``lowest``."""
    goal = here.given.goal
    enough = min(goal.tol, _POLISHED) if goal.polish else goal.tol
    while n_iter < goal.max_iter and here.dispersion > lowest:
        here.given.problem.engine.meter.reached(here.given.point.theta, here.distance)
        if here.distance <= enough and not here.given.metric.blurred.any():
            break
        for length in 0.5 ** np.arange(_MOST_HALVINGS):
            trial = here.stepped(length)
            if trial.value <= here.value + here.value_noise:
                break
        else:
            break
        if _NEGLIGIBLE >= trial.distance >= 0.5 * here.distance:
            return replace(trial, is_at_rounding=True), n_iter + 1
        here, n_iter = trial, n_iter + 1
    return here, n_iter


@dataclass(frozen=True)
class _Joint:
    """F at some coefficients and a dispersion. ``given`` holds the dispersion fixed."""

    dispersion: float
    given: ExactCurvature
    sums: JointSums
    is_at_rounding: bool = False

    @classmethod
    def at(
        cls, problem: Problem, goal: Goal, theta: Array, dispersion: float, basis: Basis
    ) -> _Joint:
        objective = problem.objective
        model = replace(objective.model, loss=NegativeBinomial(dispersion))
        problem = replace(problem, objective=replace(objective, model=model))
        sums = problem.total("curvature", joint_sums, theta, Request(basis=basis))
        moments = replace(objective.moments, targets=sums.targets)
        problem = replace(problem, objective=replace(problem.objective, moments=moments))
        given = ExactCurvature.of(problem, goal, sums.expansion, basis, is_finite=True)
        return cls(dispersion, given, sums)

    @property
    def value(self) -> float:
        constant = self.sums.targets.constant / self.given.problem.objective.model.total_weight
        return self.given.value(self.given.point) - constant

    @property
    def value_noise(self) -> float:
        """The constants are differences of logarithms of factorials."""
        count = float(self.given.problem.objective.moments.target.mean) + 40.0
        return self.given.value_noise + 64 * EPS * count * math.log(count)

    @cached_property
    def border(self) -> Border:
        sums, own, bread = self.sums, self.sums.expansion, self.given.metric
        assert own.meat is not None
        cross = bread.to_whitened(sums.hessian[:-1])
        # The meat's new row is centred as the rest of it is.
        outer = np.zeros((len(cross) + 1,) * 2)
        outer[-1] = outer[:, -1] = np.append(bread.to_whitened(sums.outer[:-1]), sums.outer[-1])
        first = np.append(bread.whiten(own.meat.first), sums.first)
        gradient = np.append(bread.whiten(own.gradient), sums.gradient)
        meat = Meat(outer, first, own.meat.weight).about(gradient)
        meat[:-1, :-1] = self.given.sandwich.meat
        curvature = float(sums.hessian[-1] - cross @ cross)
        return Border(self.dispersion, cross, curvature, meat, gradient)

    @cached_property
    def distance(self) -> float:
        """Of all parameters together. Infinite where the point can be no maximum."""
        border, sandwich = self.border, self.given.sandwich
        if not border.curvature > 0:
            return math.inf
        scale = np.append(np.ones(len(border.cross)), border.curvature**-0.5)
        meat, shares = border.meat * scale * scale[:, None], np.append(sandwich.data_shares, 1.0)
        gradient = scale * np.append(self.given.whitened, self.sums.gradient)
        return replace(sandwich, meat=meat, data_shares=shares).distance(gradient)

    def stepped(self, length: float) -> _Joint:
        given, border = self.given, self.border
        slope = self.sums.gradient - border.cross @ given.whitened
        # The larger of the curvatures in the dispersion and in its logarithm is the safer.
        curvature = max(border.curvature + max(slope, 0.0), abs(slope) / _MOST_LOG_STEP)
        log_step = -slope / curvature if slope else 0.0
        step = -given.metric.to_coefficients(given.whitened + log_step * border.cross)
        return _Joint.at(
            given.problem,
            given.goal,
            given.point.theta + length * step,
            self.dispersion * math.exp(length * log_step),
            given.metric.sharper_basis(),
        )
