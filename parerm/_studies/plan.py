"""The fits that a study is asked to run, and the pooled fit that they are measured against."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from sklearn.base import clone

from parerm._checks import number, whole_number
from parerm._data.inputs import reusable
from parerm._design import Basis
from parerm._estimators.base import ShardedEstimator
from parerm._estimators.parameters import seed_from
from parerm._fitting.finishing import conclude
from parerm._fitting.opening import Call
from parerm._fitting.preparing import Prepared
from parerm._fitting.refusals import check_features_agree
from parerm._fitting.settings import Settings
from parerm._fitting.solving import solve
from parerm._results import diagnoses
from parerm._results.fitted import Fitted
from parerm._shard.expansion import Request
from parerm._shard.model import Model
from parerm._shard.rows import Shard
from parerm._shard.sums import Several, gradient_sums
from parerm._solvers.kinked import KinkedSolution
from parerm._solvers.newton import EPS, Curvature
from parerm._solvers.newton_cg import WideCurvature
from parerm._solvers.problem import Goal, Point, Solution
from parerm._solvers.refine import Start
from parerm._solvers.route import choose_route
from parerm._text import counted
from parerm._typing import Array
from parerm._warnings import CollinearityWarning, SeparationWarning, warn

# Tight enough that the pooled fit's own error changes no result of a study.
_POOLED_TOL = 1e-7
_POOLED_MAX_ITER = 1000

# Rounding may stop the pooled fit short of its tolerance. This distance is still accepted.
_NEAR_ENOUGH = 1e-4


@dataclass(frozen=True)
class StudyPlan:
    """What a study is to fit.

    Attributes
    ----------
    base : the estimator's settings, with the method that suits every model
    runs : those for each method and K, by method and then by K
    has_usual_shards : whether the user has left K to the study
    """

    base: Settings
    runs: tuple[Settings, ...]
    has_usual_shards: bool

    @classmethod
    def checked(
        cls,
        estimator: Any,
        methods: Any,
        n_shards: Any,
        usual_shards: Sequence[int],
        **overrides: Any,
    ) -> StudyPlan:
        """``overrides`` replace the estimator's parameters, where they are not None."""
        if not isinstance(estimator, ShardedEstimator):
            raise TypeError(
                'estimator must be one of parerm\'s, such as GLM("binomial"), but it is '
                f"{estimator!r}."
            )
        given = {name: value for name, value in overrides.items() if value is not None}
        own: ShardedEstimator = clone(estimator).set_params(**given)
        rho = own.admm_rho

        def settings_for(method: Any) -> Settings:
            own.set_params(method=method, admm_rho=rho if method == "admm" else "auto")
            return replace(own._settings(), seed=seed, is_theorem=True)

        # One seed for all runs, even where the estimator would draw a new one for each.
        seed = seed_from(own.random_state)
        base = settings_for("refine")
        check_features_agree(base, task="study")
        by_method = {s.method: s for s in map(settings_for, _several("methods", methods))}
        if rho != "auto" and "admm" not in by_method:
            raise ValueError('admm_rho (--admm-rho) needs "admm" among the methods.')
        is_usual = n_shards is None and base.n_shards is None
        n_shards = (base.n_shards or usual_shards) if n_shards is None else n_shards
        counts = sorted({whole_number("n_shards", k, 1) for k in _several("n_shards", n_shards)})
        runs = (replace(s, n_shards=k) for s in by_method.values() for k in counts)
        return cls(base, tuple(runs), is_usual)

    @property
    def pooled(self) -> Settings:
        """The settings of the fit that the others are measured against."""
        return replace(
            self.base, n_shards=None, shuffle=False, tol=_POOLED_TOL, max_iter=_POOLED_MAX_ITER
        )

    def with_rhos(self, admm_rho: Any) -> StudyPlan:
        """With ADMM's runs again for each of these fixed rhos."""
        if admm_rho is None:
            return self
        rhos = [number("admm_rho", rho, above=0.0) for rho in _several("admm_rho", admm_rho)]
        if not (own := [s for s in self.runs if s.method == "admm"]):
            raise ValueError('admm_rho (--admm-rho) needs "admm" among the methods.')
        others = [rho for rho in dict.fromkeys(rhos) if rho != own[0].admm_rho]
        fixed = (replace(s, admm_rho=rho) for rho in others for s in own)
        return replace(self, runs=(*self.runs, *fixed))

    def with_default_errors(self) -> StudyPlan:
        if self.base.cov_type != "auto":
            raise ValueError('default_errors (--default-errors) needs cov_type="auto".')
        base, *runs = (replace(own, is_theorem=False) for own in (self.base, *self.runs))
        return replace(self, base=base, runs=tuple(runs))

    def refuse_empty_shards(self, n_rows: int) -> None:
        # A fit would take fewer shards instead, and the table would be wrong about its K.
        most = max(settings.n_shards or 1 for settings in self.runs)
        if most > n_rows:
            raise ValueError(
                f"{most:,} shards are more than the {counted(n_rows, 'row')}. Lower n_shards "
                "(--shards)."
            )


def at_alpha(settings: Settings, alpha: float) -> Settings:
    """The settings with the penalty fixed on the scale of the mean loss, whatever the rows."""
    return replace(settings, strength=replace(settings.strength, value=alpha, on_sum=False))


def _several(name: str, given: Any) -> list[Any]:
    items = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not items:
        raise ValueError(f"{name} is empty. Give at least one.")
    return items


def fit_call(estimator: ShardedEstimator, X: Any, y: Any, fit_params: Mapping[str, Any]) -> Call:
    """The call that ``estimator.fit(X, y, **fit_params)`` would be."""
    roles = [name for name in inspect.signature(estimator.fit).parameters if name != "X"]
    for name in fit_params:
        if name not in roles:
            where = "Set it on the estimator." if name in estimator.get_params() else ""
            raise TypeError(
                f"{name} is an argument neither of the study nor of fit, which takes "
                f"{', '.join(roles)}. {where}".rstrip()
            )
    return Call(reusable(X), {**dict.fromkeys(roles), **fit_params, "y": y})


@dataclass(frozen=True)
class PooledFit:
    """The fit of all rows to a tight tolerance, and how far other points are from it."""

    prepared: Prepared
    solution: Solution
    fitted: Fitted

    @classmethod
    def fit(cls, settings: Settings, prepared: Prepared) -> PooledFit:
        solution = solve(settings, prepared)
        if not (solution.converged or solution.distance <= _NEAR_ENOUGH):
            raise ValueError(
                f"The pooled fit stopped {solution.distance:.3g} standard errors short of its "
                "minimiser, so there is nothing to measure against. Look for extreme values, or "
                "add a penalty."
            )
        return cls(prepared, solution, conclude(settings, prepared, solution))

    def warn_of_diagnoses(self) -> None:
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
            return self._without_sandwich(point)
        if isinstance(self.solution, KinkedSolution):
            return self.solution.sandwich.step_length(point.theta - self.solution.theta)
        of_penalty = self.prepared.problem.objective.penalty.gradient(point.theta)
        return self.solution.sandwich.gradient_distance(point.gradient + of_penalty)

    def _without_sandwich(self, point: Point) -> float:
        pooled, problem = self._curvature, self.prepared.problem
        if not (isinstance(pooled, WideCurvature) and problem.objective.penalty.is_smooth):
            return pooled.distance_of(point)
        # The meat's diagonal misses errors along collinear columns, which the Hessian's norm shows.
        gradient = pooled.smooth_gradient(point)
        square = max(np.dot(gradient, point.theta - pooled.point.theta), 0.0)
        variance = max(pooled.means.dispersion / problem.n_effective, 1e-200)
        return max(pooled.scales.likely_distance(gradient), float(np.sqrt(square / variance)))

    @cached_property
    def _curvature(self) -> Curvature:
        """What stands in for the sandwich under an L1 penalty, and on wide data."""
        problem = self.prepared.problem
        start = Start("pooled", problem, choose_route(problem, "refine"), self.solution.theta)
        return start.curvature(Goal(tol=_NEAR_ENOUGH, max_iter=0))


def _sums_at(shard: Shard, model: Model, thetas: Sequence[Array]) -> Several:
    return Several([gradient_sums(shard, model, theta) for theta in thetas])
