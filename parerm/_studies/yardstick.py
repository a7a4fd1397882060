"""The pooled fit, and how far other points are from it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from parerm._design import Basis
from parerm._fitting.finishing import conclude
from parerm._fitting.preparing import Prepared
from parerm._fitting.settings import Settings
from parerm._fitting.solving import solve
from parerm._results import diagnoses
from parerm._results.fitted import Fitted
from parerm._shard.expansion import Request
from parerm._shard.model import Model
from parerm._shard.rows import Shard
from parerm._shard.sums import Several, gradient_sums
from parerm._solvers.curvature import EPS, Curvature
from parerm._solvers.problem import Goal, Point, Solution
from parerm._solvers.route import choose_route
from parerm._solvers.start import Start
from parerm._typing import Array
from parerm._warnings import CollinearityWarning, SeparationWarning, warn

# Rounding may stop the pooled fit short of its own goal. This near, no study can tell.
_NEAR_ENOUGH = 1e-4


@dataclass(frozen=True)
class Yardstick:
    prepared: Prepared
    solution: Solution
    fitted: Fitted

    @classmethod
    def fit(cls, settings: Settings, prepared: Prepared) -> Yardstick:
        solution = solve(settings, prepared)
        if not (solution.converged or solution.distance <= _NEAR_ENOUGH):
            raise ValueError(
                f"The pooled fit stopped {solution.distance:.3g} standard errors short of its "
                "minimiser, so there is nothing to measure against. Look for extreme values, or "
                "add a penalty."
            )
        return cls(prepared, solution, conclude(settings, prepared, solution))

    def warn_of_flaws(self) -> None:
        if message := diagnoses.collinearity(self.fitted):
            warn(message, CollinearityWarning)
        if message := diagnoses.separation(self.fitted):
            warn(message, SeparationWarning)

    def is_perfect(self) -> bool:
        """Whether the residuals are rounding error, so that no standard error means anything."""
        problem, theta = self.prepared.problem, self.solution.theta
        basis = Basis.identity(problem.objective.free)
        sums = problem.expand(theta, Request(basis=basis, hessian=None, meat=False)).means
        predictor = np.dot(np.abs(theta), problem.objective.term_sizes)
        return bool(np.sqrt(sums.slope_square) <= 1e3 * EPS * predictor * sums.curvature)

    def measure(self, points: Sequence[Array], model: Model) -> list[tuple[float, float]]:
        """The objective gap and the distance of points in another fit's coordinates.

        One sweep serves them all, since each may be a read of the data.
        """
        problem = self.prepared.problem
        own, penalty = problem.objective.model, problem.objective.penalty
        shift = replace(model, centre=model.centre - own.centre)
        thetas = [self.solution.theta, *map(shift.uncentred, points)]
        totals = problem.total("measuring", _sums_at, thetas).items
        best, *others = (Point(t, s.value, s.gradient) for t, s in zip(thetas, totals, strict=True))
        lowest = best.loss + penalty.value(best.theta)
        return [
            (max(point.loss + penalty.value(point.theta) - lowest, 0.0), self._distance(point))
            for point in others
        ]

    def _distance(self, point: Point) -> float:
        if not np.isfinite(point.gradient).all():
            return np.inf
        if self.solution.sandwich is None:
            return self._curvature.distance_of(point)
        of_penalty = self.prepared.problem.objective.penalty.gradient(point.theta)
        return self.solution.sandwich.gradient_distance(point.gradient + of_penalty)

    @cached_property
    def _curvature(self) -> Curvature:
        """What stands in for the sandwich under an L1 penalty, and on wide data."""
        problem = self.prepared.problem
        start = Start("pooled", problem, choose_route(problem, "refine"), self.solution.theta)
        return start.curvature(Goal(tol=_NEAR_ENOUGH, max_iter=0))


def _sums_at(shard: Shard, model: Model, thetas: Sequence[Array]) -> Several:
    return Several([gradient_sums(shard, model, theta) for theta in thetas])
