"""Newton steps in the coefficients and a loss's extra parameters together.

The negative binomial's dispersion is estimated in this way, from Poisson's fit. The two models have
the same aliased and separated terms, so those that Poisson's fit has fixed stay fixed. The
likelihood is not concave in the dispersion, so a scan chooses where to start.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from parerm._cached import cached_property
from parerm._design import Basis
from parerm._sandwich import Border
from parerm._shard.dispersion_sums import JointSums, Scan, extra_of, joint_sums, scan
from parerm._shard.expansion import Meat, Request
from parerm._solvers.exact import ExactCurvature
from parerm._solvers.newton import EPS, Iterate, descend
from parerm._solvers.problem import Goal, Point, Problem, Solution
from parerm._solvers.proximal import ProximalCurvature
from parerm._solvers.quadratic import minimise_quadratic
from parerm._solvers.route import is_small
from parerm._solvers.submodels import with_null_loss
from parerm._typing import Array
from parerm.losses import Loss, NegativeBinomial

# In standard errors. Rounding decides whether a dispersion or a step below this is 0.
_NEGLIGIBLE = 1e-6
_MOST_EXTRA_STEP = 1.5
_SCAN_RATIO = 4.0


def estimate_dispersion(problem: Problem, poisson: Solution, goal: Goal) -> Solution:
    """The solution at the likeliest dispersion: Poisson's if that is 0."""
    objective, basis = problem.objective, Basis.identity(problem.objective.free)
    if objective.penalty.is_smooth:
        assert poisson.sandwich is not None
        basis = poisson.sandwich.bread.orthogonalised_basis()
    goal = replace(goal, polish=is_small(problem) and problem.engine.is_cached)
    plain = replace(problem, reading=None, null_reading=None)
    # Poisson's F, with the constants that make it comparable.
    to_beat = poisson.loss + objective.penalty.value(poisson.theta)
    to_beat -= objective.moments.targets.constant / objective.model.total_weight
    start, warm, earlier = None, objective.warm, objective.warm_loss
    is_warm = isinstance(earlier, NegativeBinomial) and np.array_equal(basis.free, objective.free)
    if is_warm and warm is not None and earlier is not None:
        start = BorderedCurvature.at(plain, goal, warm, earlier, basis)
    is_doubtful = False
    if start is None or not start.value < to_beat:
        dispersion = _scanned(plain, poisson.theta)
        # A few rows of high leverage can hide a second maximum from a scan at Poisson's fit.
        is_doubtful = dispersion is None
        if is_doubtful and not goal.polish:
            return poisson
        loss = NegativeBinomial(dispersion or 1.0)
        start = BorderedCurvature.at(plain, goal, poisson.theta, loss, basis)
    if is_doubtful:
        start = replace(start, lowest=1e-3 / float(objective.moments.target.mean or 1.0))
    descent = descend(start, poisson.n_iter)
    end = cast(BorderedCurvature, descent.end)
    if is_doubtful and not end.value < to_beat - end.value_noise:
        return poisson
    own = end.given.solution(descent.n_iter)
    solution = replace(
        poisson,
        theta=own.theta,
        loss=own.loss,
        n_iter=descent.n_iter,
        converged=end.distance <= goal.tol or end.has_stalled,
        distance=end.distance,
        distance_is_estimate=False,
        remainder=own.remainder,
        sandwich=own.sandwich,
        border=end.border,
        objective=end.given.problem.objective,
        pearson=end.given.means.pearson,
        stages=(*poisson.stages, "Newton steps with the dispersion"),
    )
    return solution if goal.is_quiet else with_null_loss(end.given.problem, lambda _: solution)


def _scanned(problem: Problem, theta: Array) -> float | None:
    """The likeliest dispersion at these coefficients, roughly, or None if that is 0."""
    least = 0.01 / max(float(problem.objective.moments.target.mean), 0.01)
    grid = least * _SCAN_RATIO ** np.arange(math.ceil(math.log(300.0 / least, _SCAN_RATIO)))
    found: Scan = problem.total("dispersion", scan, theta, grid)
    best = int(found.gains.argmax())
    rises = found.score > _NEGLIGIBLE * math.sqrt(found.variance)
    if rises and (best == 0 or found.gains[best] <= 0):
        return min(found.score / found.information, float(grid[1]))
    if not found.gains[best] > 0:
        return None
    shift = 0.0
    if 0 < best < len(grid) - 1:
        below, top, above = found.gains[best - 1 : best + 2]
        shift = 0.5 * (above - below) / (2.0 * top - above - below)
    return float(grid[best] * _SCAN_RATIO**shift)


@dataclass(frozen=True, kw_only=True)
class BorderedCurvature(Iterate):
    """F at some coefficients and extra parameters.

    Attributes
    ----------
    given : the curvature with the extra parameters held fixed
    lowest : the steps end if an extra parameter falls to this
    has_stalled : whether rounding kept the last step from halving the distance
    """

    given: ExactCurvature | ProximalCurvature
    sums: JointSums
    lowest: float = -math.inf
    has_stalled: bool = False

    @classmethod
    def at(
        cls, problem: Problem, goal: Goal, theta: Array, loss: Loss, basis: Basis
    ) -> BorderedCurvature:
        objective = replace(problem.objective, model=replace(problem.objective.model, loss=loss))
        problem = replace(problem, objective=objective)
        sums = problem.total("curvature", joint_sums, theta, Request(basis=basis))
        moments, own = replace(objective.moments, targets=sums.targets), sums.expansion
        problem = replace(problem, objective=replace(objective, moments=moments))
        if objective.penalty.is_smooth:
            exact = ExactCurvature.of(problem, goal, own, basis, is_finite=True)
            return cls(goal=goal, given=exact, sums=sums)
        point = Point(theta, own.loss, own.gradient)
        given = ProximalCurvature.of(problem, goal, point, problem, own)
        return cls(goal=goal, given=given, sums=sums)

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
        size, extra = len(own.point), extra_of(self.given.problem.objective.model)
        cross, margin = (bread.to_whitened(rows[:, :size]) for rows in (sums.hessian, sums.outer))
        corner = bread.root.T @ bread.basis.restrict(own.meat.outer) @ bread.root
        outer = np.block([[corner, margin.T], [margin, sums.outer[:, size:]]])
        first = np.append(bread.whiten(own.meat.first), sums.first)
        gradient = np.append(bread.whiten(own.gradient), sums.gradient)
        meat = Meat(outer, first, own.meat.weight).about(gradient)
        curvature = sums.hessian[:, size:] - cross @ cross.T
        values, units = np.array(extra.values), np.array(extra.units)
        return Border(values, units, cross.T, curvature, meat, gradient)

    @cached_property
    def distance(self) -> float:
        """Of all parameters together. Infinite where the point can be no minimum."""
        border, given, gradient = self.border, self.given, self.sums.gradient
        if isinstance(given, ProximalCurvature):
            variances = border.meat.diagonal()[len(border.cross) :]
            return math.hypot(given.distance, *(gradient / np.sqrt(variances)))
        if not border.is_convex:
            return math.inf
        scale = np.append(np.ones(len(border.cross)), border.curvature.diagonal() ** -0.5)
        shares = np.append(given.sandwich.data_shares, np.ones(len(gradient)))
        meat = border.meat * scale * scale[:, None]
        sandwich = replace(given.sandwich, meat=meat, data_shares=shares)
        return sandwich.distance(scale * np.append(given.whitened, gradient))

    @cached_property
    def _step(self) -> tuple[Array, Array]:
        """In the coefficients, and in the extra parameters."""
        given, border, point = self.given, self.border, self.given.point
        whitened = given.metric.whiten(given.subgradient(point))
        reduced = self.sums.gradient - whitened @ border.cross
        # The larger of the curvatures in a parameter and in its logarithm is the safer.
        values, axes = np.linalg.eigh(border.curvature + np.diag(np.maximum(reduced, 0.0)))
        values = np.maximum(values, np.maximum(np.abs(reduced @ axes) / _MOST_EXTRA_STEP, 1e-300))
        if isinstance(given, ExactCurvature):
            extra_step = -axes @ (reduced @ axes / values)
            return -given.metric.to_coefficients(whitened + border.cross @ extra_step), extra_step
        # The kinks are the coefficients', so it is the extra parameters that are eliminated.
        objective, cross = given.problem.objective, self.sums.hessian[:, : len(point.theta)]
        inverse = np.linalg.inv(axes * values @ axes.T + border.cross.T @ border.cross)
        hessian = given.hessian + np.diag(objective.penalty.ridge) - cross.T @ inverse @ cross
        gradient = given.smooth_gradient(point) - self.sums.gradient @ inverse @ cross
        end = minimise_quadratic(hessian, gradient, point.theta, objective.penalty, objective.free)
        return end - point.theta, -inverse @ (self.sums.gradient + cross @ (end - point.theta))

    def trial(self, length: float) -> BorderedCurvature:
        given, (step, extra_step) = self.given, self._step
        loss = extra_of(given.problem.objective.model).moved(length * extra_step)
        theta, basis = given.point.theta + length * step, given.metric.basis
        basis = given.metric.orthogonalised_basis() if self._is_ill_conditioned else basis
        trial = BorderedCurvature.at(given.problem, self.goal, theta, loss, basis)
        return replace(trial, lowest=self.lowest)

    def accepts(self, trial: BorderedCurvature) -> bool:
        return trial.value <= self.value + self.value_noise

    def updated(self, trial: BorderedCurvature) -> BorderedCurvature:
        has_stalled = _NEGLIGIBLE >= trial.distance >= 0.5 * self.distance
        return replace(trial, has_stalled=True) if has_stalled else trial

    def to_keep(self) -> Array:
        return self.given.to_keep()

    def show_progress(self) -> None:
        self.given.problem.engine.meter.reached(self.given.point.theta, self.distance)

    @property
    def _is_ill_conditioned(self) -> bool:
        return isinstance(self.given, ExactCurvature) and bool(
            self.given.metric.ill_conditioned.any()
        )

    @property
    def is_near(self) -> bool:
        return self.distance <= self.goal.tol and not self._is_ill_conditioned

    @property
    def is_final(self) -> bool:
        return self.has_stalled or bool((self.border.values <= self.lowest).any())
