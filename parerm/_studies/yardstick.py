"""The pooled fit, and how far other points are from it."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from parerm._estimators.fitting import Prepared, conclude, solve
from parerm._estimators.settings import Settings
from parerm._inference import diagnoses
from parerm._inference.fitted import Fitted
from parerm._shard.model import Model
from parerm._solvers.point import EPS, sweep
from parerm._solvers.problem import Solution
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
        sums = sweep(problem, theta, self.solution.sandwich.bread.basis, meat=False)
        predictor = np.dot(np.abs(theta), problem.objective.term_sizes)
        return bool(np.sqrt(sums.slope_square) <= 1e3 * EPS * predictor * sums.curvature)

    def measure(self, theta: Array, model: Model) -> tuple[float, float]:
        """F at a point in the coordinates of another fit, and its distance, from all rows."""
        problem = self.prepared.problem
        shifted = replace(model, centre=model.centre - problem.objective.model.centre)
        value, gradient = problem.value_and_gradient(shifted.uncentred(theta))
        if not (np.isfinite(value) and np.isfinite(gradient).all()):
            return np.inf, np.inf
        return value, self.solution.sandwich.gradient_distance(gradient)

    def lowest_value(self) -> float:
        return self.prepared.problem.value_and_gradient(self.solution.theta)[0]
