"""The exact fit from one read: an exact quadratic, and a sample for what it leaves out.

A read near the minimiser sums the gradient, the Hessian and the meat of all rows, and keeps a
sample. The driver minimises

    the expansion of all rows + (the sample's loss - the sample's own expansion).

The sample's noise, and a bound for the rows that it missed, say how far that minimiser may be from
the true one. Unless that is within ``tol``, the rows are read again there.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar, cast

import numpy as np
from scipy import linalg

from parerm._cached import cached_property
from parerm._design import Basis
from parerm._shard.expansion import ROUNDING, Expansion, Request
from parerm._shard.grams import expand
from parerm._shard.model import Model
from parerm._shard.rows import Shard, Spillable
from parerm._shard.sample import Extremes, LeverageDraw, Picks, Sampler
from parerm._shard.sums import line_sums
from parerm._solvers.exact import ExactCurvature, ExpandedPoint
from parerm._solvers.newton import EPS
from parerm._solvers.problem import Goal, Point, Problem, Reading, Solution, Undrawn
from parerm._solvers.route import FINEST_JUDGED_TOL, Steps, leverage_sample_size, may_round
from parerm._solvers.sample_error import SampleError
from parerm._solvers.sampled import sample_problem
from parerm._typing import Array
from parerm.losses._family import family_of

T = TypeVar("T")

# A row whose eta moves by more may be far from its cubic, on which its chance was based.
_MOST_CHANGE = 2.0
# The share of tol by which the variances may be off.
_VARIANCE_ERROR = 0.1
# The multiple of tol by which the log-likelihood may be off.
_LIKELIHOOD_ERROR = 5.0
# The share of a sum that is rounding error, if its products are doubles and if they are floats.
_OF_DOUBLES, _OF_FLOATS = 1e-15, 1e-7


@dataclass(frozen=True)
class Anchor:
    """The point at which to read, with what a shard needs to expand itself and be sampled."""

    model: Model
    theta: Array
    request: Request
    draw: LeverageDraw

    @classmethod
    def near(cls, guide: ExactCurvature, problem: Problem, theta: Array, rows: Shard) -> Anchor:
        """Leverage is by the guide's Hessian, and ``rows`` is a reweighted sample of all."""
        objective, bread = problem.objective, guide.metric
        assert rows.chances is not None
        n_rows = float(np.sum(1.0 / rows.chances))
        size = leverage_sample_size(n_rows, len(theta), objective.moments.row_cost)
        draw = LeverageDraw.tuned(
            objective.model, theta, bread.whitener, guide.means, rows, size, objective.seed
        )
        # With a sample of most rows the result counts as exact, so its sums must not be rounded.
        rounds = may_round(objective, guide.goal.tol) and draw.share < 0.2
        request = Request(
            basis=bread.orthogonalised_basis(), flat_below=objective.flat_level, may_round=rounds
        )
        return cls(objective.model, theta, request, draw)

    def read(
        self, shard: Shard, with_gradients: bool = False
    ) -> tuple[Expansion, Picks, Array | None]:
        """The last is each row's derivative of the loss in its predictor, if that is asked for."""
        sampler = Sampler(self.draw, self.model, len(shard), with_gradients)
        sums = expand(shard, self.model, self.theta, self.request, sampler)
        return sums, sampler.picks(shard.position), sampler.gradients


def undrawn_by(guide: ExactCurvature) -> Undrawn:
    """Of a draw near this guide, before any rows are seen."""
    free = guide.point.basis.free
    root = np.zeros((np.count_nonzero(free), len(free)))
    root[:, free] = linalg.solve_triangular(guide.metric.whitener[free], np.eye(len(root)))
    return Undrawn(root, guide.means)


@dataclass(frozen=True)
class _Read(Spillable):
    sums: Expansion
    samples: tuple[Shard, ...]
    extremes: Extremes

    def __add__(self, other: _Read) -> _Read:
        extremes = self.extremes + other.extremes
        return _Read(self.sums + other.sums, self.samples + other.samples, extremes)


def _read(shard: Shard, model: Model, anchor: Anchor) -> _Read:
    sums, picks, _ = anchor.read(shard)
    return _Read(sums, (shard.take(picks.rows).drawn_with(picks.chances),), picks.extremes)


def read_at(guide: ExactCurvature, problem: Problem, theta: Array, rows: Shard) -> Reading:
    anchor = Anchor.near(guide, problem, theta, rows)
    total = problem.total("curvature", _read, anchor)
    undrawn = replace(undrawn_by(guide), extremes=total.extremes)
    return Reading(total.sums, anchor.request.basis, Shard.stack(total.samples), undrawn)


class _NeedsAllRowsError(ValueError):
    """The corrected loss cannot stand in for the rows: terms may be aliased or separated."""


@dataclass(frozen=True, kw_only=True)
class _CorrectedSample(Problem):
    """``correction`` is the expansion of all rows less the sample's, in the basis."""

    correction: Expansion
    basis: Basis

    def _correction_at(self, theta: Array) -> Expansion:
        anchor = self.correction.point
        moved = self.correction.moved_to(anchor + self.basis.coordinates(theta - anchor))
        return replace(moved, point=theta)

    def total(self, label: str, function: Callable[..., T], *arguments: Any) -> T:
        own: Any = super().total(label, function, *arguments)
        correction = self._correction_at(arguments[0])
        if function is line_sums:
            step, lengths = self.basis.coordinates(arguments[1]), arguments[2]
            first, second = correction.gradient @ step, step @ correction.hessian @ step
            values = correction.loss + lengths * (first + 0.5 * lengths * second)
            return cast(T, own + np.array([values, first + lengths * second]))
        if function is not expand:
            value, gradient = own.value + correction.loss, own.gradient + correction.gradient
            return cast(T, replace(own, value=value, gradient=gradient))
        if arguments[1].basis is not self.basis or arguments[1].hessian == "gram":
            raise _NeedsAllRowsError
        return cast(T, own + correction)


@dataclass(frozen=True)
class _CorrectedPoint(ExpandedPoint):
    """Its sums are a new reading's, or else the corrected sample's, whose noise gives an error."""

    reading: Reading | None = None
    error: float = 0.0


@dataclass(frozen=True, kw_only=True)
class CorrectedCurvature(ExactCurvature):
    """``reading`` is the latest. Each step goes to the minimiser of its corrected sample."""

    kind = Steps.CORRECTED

    reading: Reading

    @classmethod
    def after(cls, reading: Reading, problem: Problem, goal: Goal) -> CorrectedCurvature:
        return cls.of(problem, goal, reading.sums, reading.basis, reading=reading)

    @cached_property
    def proposal(self) -> ExactCurvature | None:
        """The corrected sample at its minimiser, if it clearly has just one."""
        problem, reading = self.problem, self.reading
        if self.point.sums is not reading.sums or not len(reading.sample):
            return None
        sample = sample_problem(problem.objective, reading.sample, use_threads=True)
        sample = replace(sample, objective=problem.objective, n_effective=problem.n_effective)
        goal = Goal(tol=0.02 * self.goal.tol, max_iter=25, needs_sandwich=True, is_quiet=True)
        try:
            with np.errstate(all="ignore"):
                request = Request(basis=reading.basis, flat_below=problem.objective.flat_level)
                is_whole = len(reading.sample) == problem.n_rows and not sample.is_sample
                own = reading.sums if is_whole else sample.expand(self.point.theta, request)
                correction = reading.sums - own
                corrected = _CorrectedSample(
                    **vars(sample), correction=correction, basis=reading.basis
                )
                start = ExactCurvature.of(corrected, goal, reading.sums, reading.basis)
                end = replace(start, is_finite=self.is_finite).descended()
                assert isinstance(end, ExactCurvature)
                return end if end.is_within_tol else None
        except ValueError:
            return None

    def step(self) -> Array:
        if self.proposal is None:
            return super().step()
        return np.subtract(self.proposal.point.theta, self.point.theta)

    def evaluate(self, theta: Array) -> ExpandedPoint:
        end, start = self.proposal, self.point.theta
        if end is not None and np.array_equal(theta, start + self.step()):
            error = self._error(end)
            if error + end.distance <= self.goal.tol:
                return _CorrectedPoint(**vars(end.point), error=error)
        if self.proposal is None:
            return super().evaluate(theta)
        reading = read_at(self, self.problem, theta, self.reading.sample)
        point = ExpandedPoint.of(reading.sums, reading.basis)
        return _CorrectedPoint(**vars(point), reading=reading)

    def _error(self, end: ExactCurvature) -> float:
        """How far the proposal may be from the minimiser. Infinite if the sample cannot tell."""
        objective, start, theta = self.problem.objective, self.point.theta, end.point.theta
        unit = min(end.means.dispersion, end.means.size) / self.problem.n_effective
        loss_error = _LIKELIHOOD_ERROR * self.goal.tol * unit
        if self._cancels(end, loss_error):
            return np.inf
        if not len(end.whitened):
            return 0.0
        if not end.problem.is_sample:
            # If rounding is too small to matter, the distance is reported as exact.
            rounding = self._lost_distance(end)
            return rounding if rounding > 0.01 * self.goal.tol else 0.0
        is_quadratic = family_of(objective.model.loss).is_quadratic
        moves_far = self.reading.undrawn.reach(theta - start) > _MOST_CHANGE
        if self.goal.tol < FINEST_JUDGED_TOL or (moves_far and not is_quadratic):
            return np.inf
        with np.errstate(over="ignore", invalid="ignore"):
            error = SampleError.of(end, objective.model, start, self.reading.undrawn)
        is_precise = error.of_variances <= _VARIANCE_ERROR * self.goal.tol
        is_precise &= error.missed_variances <= self.goal.tol
        is_enough = error.of_loss <= loss_error and (is_precise or not self.goal.needs_sandwich)
        of_rounding = self._lost_distance(end) + (0.0 if is_quadratic else ROUNDING * self.distance)
        total = error.of_gradient + error.missed_gradient + of_rounding
        return total if is_enough else np.inf

    def _cancels(self, end: ExactCurvature, loss_error: float) -> bool:
        """Whether rounding in the read's sums spoils the proposal's much smaller ones.

        Rows that the pilot fits very badly do this even if all of them are in the sample.
        """
        before, after = self.reading.sums, end.point.sums
        if _OF_DOUBLES * (before.means.size - 2.0 * after.means.size) > loss_error:
            return True
        assert before.meat is not None
        assert after.meat is not None
        lost = np.maximum(before.meat.outer.diagonal() - 2.0 * after.meat.outer.diagonal(), 0.0)
        is_dense = not self.reading.sample.design.without_dense().parts
        in_floats = is_dense and may_round(self.problem.objective, self.goal.tol)
        errors = lost * (_OF_FLOATS if in_floats and end.problem.is_sample else _OF_DOUBLES)
        return end.sandwich.share_of_meat(errors) > _VARIANCE_ERROR * self.goal.tol

    def _lost_distance(self, end: ExactCurvature) -> float:
        """The distance that is lost in subtracting two Hessians, which one outlier may fill."""
        sizes, step = np.sqrt(np.abs(self.diagonal)), end.point.theta - self.point.theta
        noise = 4 * EPS * sizes * np.dot(sizes, np.abs(step))
        if not (noise.any() and end.sandwich.dispersion > 0 and end.distance > 0):
            return 0.0
        return float(np.linalg.norm(noise[:, None] * end.sandwich.meat_whitener))

    def updated(self, point: Point) -> ExactCurvature:
        here = super().updated(point)
        reading = point.reading if isinstance(point, _CorrectedPoint) else None
        if reading is not None and isinstance(here, CorrectedCurvature):
            return replace(here, reading=reading)
        return here

    @property
    def _sample_error(self) -> float:
        return self.point.error if isinstance(self.point, _CorrectedPoint) else 0.0

    @cached_property
    def distance(self) -> float:
        return super().distance + self._sample_error

    def solution(self, n_iter: int) -> Solution:
        solution = super().solution(n_iter)
        return replace(
            solution, distance_is_estimate=self._sample_error > 0, sample=self.reading.sample
        )
