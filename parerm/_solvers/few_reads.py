"""``refine`` where every sweep is a read of the input: a start from the first, then Newton.

In the read that measures the moments, each shard fits itself roughly and expands its loss to
second order about that fit. Adding the expansions combines the fits by their Hessians. That
leaves a bias from the third order, which a random sample estimates: the start minimises

    the sample's loss + (all rows' expansions - the sample's own expansions).

With all rows in the sample this is the pooled fit, and with useless local fits, as on rows
sorted by the label, it is the sample's fit.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from scipy import linalg

from parerm._design import Basis
from parerm._engine.shards import Engine
from parerm._memory import count_bytes
from parerm._penalty import Penalty
from parerm._shard.curvature import Request, curvature_sums
from parerm._shard.moments import Moments, measure
from parerm._shard.rows import Shard
from parerm._shard.sample import Draw, draw_rows
from parerm._solvers.local import lacks_intercept
from parerm._solvers.newton import descend
from parerm._solvers.pilot import Pilot, draw_sample, fit_pilot
from parerm._solvers.point import visit
from parerm._solvers.problem import Goal, Objective, Problem, Solution
from parerm._solvers.refine import descend_warily
from parerm._typing import Array
from parerm.losses import Loss

_SAMPLE_ROWS_PER_TERM = 200
_FEWEST_SAMPLE_ROWS = 20_000
_MOST_SAMPLE_CELLS = 16e6
# On fewer, a local fit is slow and mostly separated.
_FEWEST_ROWS_PER_TERM = 8
_MOST_STEPS = 12


@dataclass(frozen=True)
class SurveyPlan:
    """The objective, as far as it is known before any row is read."""

    loss: Loss
    strength: float
    is_on_sum: bool
    fit_intercept: bool
    seed: int
    n_outputs: int

    def objective(self, moments: Moments, n_shards: int) -> Objective:
        """One shard's objective. Its guess at the total weight only moves its local fit."""
        alpha = self.strength / (n_shards * moments.weight if self.is_on_sum else 1.0)
        return Objective.of(self.loss, moments, alpha, self.fit_intercept, self.seed)


@dataclass(frozen=True)
class Quadratic:
    """``slope . theta + theta' hessian theta / 2``, for ``theta`` centred at ``centre``."""

    centre: Array
    slope: Array
    hessian: Array

    def centred_at(self, centre: Array) -> Quadratic:
        shift = self.centre - centre
        hessian = _shifted(_shifted(self.hessian, shift).T, shift)
        return Quadratic(centre, _shifted(self.slope, shift), hessian)

    def __add__(self, other: Quadratic) -> Quadratic:
        other = other.centred_at(self.centre)
        return Quadratic(self.centre, self.slope + other.slope, self.hessian + other.hessian)


def _shifted(derivatives: Array, shift: Array) -> Array:
    """Derivatives along the first axis, once each column has this much added to it."""
    by_term = derivatives.reshape(len(shift), -1)
    return np.asarray(by_term + np.outer(shift, by_term[0])).reshape(derivatives.shape)


@dataclass(frozen=True)
class Survey:
    """What the first read learns.

    Attributes
    ----------
    samples : a reweighted sample from each shard
    correction : the expansions of all rows' summed loss, less those of the samples'
    """

    moments: Moments
    samples: tuple[Shard, ...] = ()
    correction: Quadratic | None = None

    def __add__(self, other: Survey) -> Survey:
        mine, theirs = self.correction, other.correction
        with np.errstate(over="ignore", invalid="ignore"):
            correction = mine + theirs if mine and theirs else mine or theirs
        return Survey(self.moments + other.moments, self.samples + other.samples, correction)

    def __sizeof__(self) -> int:
        return count_bytes(self)


def take_survey(engine: Engine, plan: SurveyPlan) -> Survey:
    count = engine.n_shards
    return engine.total("local fits", survey_shard, count, plan, each=range(count))


def survey_shard(shard: Shard, position: int, n_shards: int, plan: SurveyPlan) -> Survey:
    moments = measure(shard, plan.loss, plan.n_outputs, n_shards)
    # Values that are too large to fit are refused as soon as the driver sees their moments.
    with np.errstate(all="ignore"):
        sizes = np.append(moments.terms.rms(), [moments.target.rms().max(), moments.weight])
        if not len(shard) or not (sizes < 1e140).all():
            return Survey(moments)
        objective = plan.objective(moments, n_shards)
        size = _sample_size(len(objective.free), moments.row_cost) / n_shards
        sample = shard
        if size < len(shard):
            draw = Draw(size, moments, True, objective.seed, objective.model.is_compiled)
            sample = draw_rows(shard, position, draw)
        correction = None if sample is shard else _correction(objective, shard, sample)
    return Survey(moments, (_weighted(sample),), correction)


def _sample_size(n_coefficients: int, row_cost: float) -> float:
    wanted = max(_SAMPLE_ROWS_PER_TERM * n_coefficients, _FEWEST_SAMPLE_ROWS)
    return min(wanted, _MOST_SAMPLE_CELLS / (row_cost + 1.0))


def _weighted(rows: Shard) -> Shard:
    """With weights and repeats spelled out, so that whole shards stack with samples."""
    ones = np.ones(len(rows))
    weights, repeats = (ones if v is None else v for v in (rows.weights, rows.repeats))
    return replace(rows, weights=weights, repeats=repeats)


def _correction(objective: Objective, shard: Shard, sample: Shard) -> Quadratic | None:
    """None for a shard that cannot be fitted. Its sample then speaks for it alone."""
    is_tiny = len(shard) < _FEWEST_ROWS_PER_TERM * len(objective.free)
    if is_tiny or lacks_intercept(objective, shard.target):
        return None
    problem = Problem.local(objective, shard)
    try:
        anchor = fit_pilot(draw_sample(problem) or problem).theta
    except ValueError:
        return None
    summed = replace(objective.model, total_weight=1.0)
    request = Request(Basis.identity(objective.free), meat=False)
    whole, part = (curvature_sums(rows, summed, anchor, request) for rows in (shard, sample))
    assert whole.hessian is not None
    assert part.hessian is not None
    hessian = whole.hessian - part.hessian
    slope = whole.gradient - part.gradient - hessian @ anchor
    return Quadratic(summed.centre, slope, hessian) if np.isfinite(slope).all() else None


def refine_from_survey(problem: Problem, survey: Survey, goal: Goal) -> Solution:
    objective = problem.objective
    rows = Shard.stack(survey.samples)
    if not len(rows) or lacks_intercept(objective, rows.target):
        return descend_warily(problem, None, goal)
    # The sample's sums are divided by the weight of all rows, as the correction's will be.
    sample = replace(Problem.local(objective, rows), objective=objective)
    pilot = fit_pilot(sample)
    start = _corrected(sample, pilot, survey.correction)
    if pilot.sandwich is None:
        return descend_warily(problem, start, goal)
    point = visit(problem, start, pilot.sandwich.bread.basis, meat=True)
    return descend(problem, point, goal, n_iter=1, is_finite=True)


def _corrected(sample: Problem, pilot: Pilot, correction: Quadratic | None) -> Array:
    """Newton's method from the pilot, or the pilot itself if the corrected loss misbehaves."""
    if correction is None:
        return pilot.theta
    objective = sample.objective
    weight, free = objective.model.total_weight, objective.free
    correction = correction.centred_at(objective.model.centre)
    # A vanishing ridge, for terms that are aliased or separated.
    extra = objective.typical_diagonal / objective.moments.n_rows
    penalty = Penalty(objective.penalty.ridge + (0.0 if pilot.sandwich else 0.01) * extra)
    theta, previous = pilot.theta, np.inf
    for _ in range(_MOST_STEPS):
        sums = sample.curvature(theta, Request(Basis.identity(free), meat=False))
        assert sums.hessian is not None
        gradient = sums.gradient + penalty.gradient(theta)
        gradient += (correction.slope + correction.hessian @ theta) / weight
        hessian = sums.hessian + correction.hessian / weight + np.diag(penalty.ridge)
        try:
            factor = linalg.cho_factor(hessian[np.ix_(free, free)])
        except ValueError:  # not positive definite, or not finite
            break
        step = linalg.cho_solve(factor, gradient[free], check_finite=False)
        decrement = float(gradient[free] @ step)
        if not decrement < previous:
            break
        theta, previous = theta.copy(), decrement
        theta[free] -= step
        # Under a hundredth of a standard error, so what is left after this step is nothing.
        if objective.moments.n_effective * decrement * sums.curvature <= 1e-4 * sums.slope_square:
            return theta
    return pilot.theta
