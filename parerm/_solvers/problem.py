"""What the solvers are given, and what they return."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from parerm._engine.shards import Engine
from parerm._penalty import Penalty
from parerm._sandwich import Sandwich
from parerm._shard.curvature import CurvatureSums, Request, curvature_sums
from parerm._shard.model import Model
from parerm._shard.moments import Moments
from parerm._shard.rows import Shard
from parerm._shard.sums import gradient_sums
from parerm._typing import Array
from parerm.losses import Loss


@dataclass(frozen=True)
class Objective:
    """F, apart from the rows. Small enough to send to every shard.

    Attributes
    ----------
    free : the coefficients that are fitted, as a mask; the others stay at 0
    moments : those of all rows, even where F is taken over some of them
    """

    model: Model
    penalty: Penalty
    free: Array
    moments: Moments
    seed: int

    @classmethod
    def of(
        cls, loss: Loss, moments: Moments, alpha: float, fit_intercept: bool, seed: int
    ) -> Objective:
        mean, spread = moments.terms.mean, np.sqrt(moments.terms.variance)
        centre = np.clip(moments.typical, mean - spread, mean + spread)
        centre = np.where(moments.is_dense & fit_intercept, centre, 0.0)
        # Centring after the product loses as many digits as this ratio has.
        centre_rows = bool((np.abs(centre) > 1e3 * spread).any())
        free = np.ones(len(centre), dtype=bool)
        free[0] = fit_intercept
        model = Model(loss, moments.weight, centre, centre_rows)
        return cls(model, Penalty.sparing_intercept(alpha, len(centre), 1), free, moments, seed)

    @property
    def has_unpenalised_slopes(self) -> bool:
        return bool((self.free & self.penalty.spared)[self.model.n_outputs :].any())

    @property
    def may_separate(self) -> bool:
        return self.model.loss._can_separate and self.has_unpenalised_slopes

    @cached_property
    def _null_predictor(self) -> Array:
        return np.atleast_1d(self.model.loss._link(self.moments.target.mean))

    @property
    def start(self) -> Array:
        """The model with an intercept alone."""
        theta = np.zeros(len(self.free))
        theta[: self.model.n_outputs] = self._null_predictor - self.moments.offset.mean
        return np.where(self.free, theta, 0.0)

    @cached_property
    def typical_curvature(self) -> float:
        """The loss's second derivative at the start, as a scale."""
        target = np.atleast_1d(self.moments.target.mean)
        bend = float(np.max(self.model.loss.hessian(target, self._null_predictor)))
        return bend if 0 < bend < np.inf else 1.0

    @cached_property
    def term_sizes(self) -> Array:
        """The root mean square of each coefficient's centred column."""
        return np.repeat(self.moments.terms.rms(self.model.centre), self.model.n_outputs)


@dataclass(frozen=True)
class Problem:
    """An objective over the rows of an engine.

    Attributes
    ----------
    n_rows : the rows that a sweep reads
    n_effective : the number of equally weighted rows that they are worth, or stand for
    """

    objective: Objective
    engine: Engine
    n_rows: int
    n_effective: float

    @classmethod
    def pooled(cls, objective: Objective, engine: Engine) -> Problem:
        return cls(objective, engine, objective.moments.n_rows, objective.moments.n_effective)

    @classmethod
    def local(cls, objective: Objective, shard: Shard) -> Problem:
        """The same loss and penalty, with the mean taken over these rows alone."""
        weight = shard.weight
        own = replace(objective, model=replace(objective.model, total_weight=weight))
        return cls(own, Engine.local(shard), len(shard), 1.0 / shard.meat_shares(weight).sum())

    def with_free(self, free: Array) -> Problem:
        return replace(self, objective=replace(self.objective, free=free))

    def with_penalty(self, penalty: Penalty) -> Problem:
        return replace(self, objective=replace(self.objective, penalty=penalty))

    @property
    def is_small(self) -> bool:
        """Whether a sweep that forms Gram matrices takes only a few milliseconds."""
        cost = self.objective.moments.row_cost + 1.0
        size = len(self.objective.free)
        return self.n_rows * cost * (1.0 + cost / 50.0) <= 1e6 and size <= 200

    def value_and_gradient(self, theta: Array) -> tuple[float, Array]:
        sums = self.engine.total("gradient", gradient_sums, self.objective.model, theta)
        penalty = self.objective.penalty
        return sums.value + penalty.value(theta), sums.gradient + penalty.gradient(theta)

    def curvature(self, theta: Array, request: Request) -> CurvatureSums:
        return self.engine.total("curvature", curvature_sums, self.objective.model, theta, request)


@dataclass(frozen=True)
class Goal:
    """When to stop.

    Attributes
    ----------
    exact : whether the sandwich at the final point must come from all rows
    polish : whether to go on past ``tol`` while the distance keeps falling
    """

    tol: float
    max_iter: int
    exact: bool
    polish: bool = False


@dataclass(frozen=True)
class Solution:
    """Where a method stopped, in centred coordinates.

    Attributes
    ----------
    remainder : the Newton step that is left
    aliased : the coefficients dropped as combinations of earlier ones, as a mask
    separated : the coefficients, in the user's coordinates, with no finite estimate
    is_complete : whether that separation predicts every row perfectly
    """

    theta: Array
    n_iter: int
    converged: bool
    distance: float
    distance_is_estimate: bool
    sandwich: Sandwich
    remainder: Array
    aliased: Array
    separated: Array
    is_complete: bool = False
