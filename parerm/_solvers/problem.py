"""What the solvers are given, and what they return."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from parerm._design import is_worth_compiling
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
from parerm.losses._family import family_of

# Above this many coefficients, no matrix with a row and a column for each is formed.
MOST_DENSE_TERMS = 4096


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
        cls,
        loss: Loss,
        moments: Moments,
        alpha: float,
        fit_intercept: bool,
        seed: int,
        l1_ratio: float = 0.0,
    ) -> Objective:
        mean, spread = moments.terms.mean, np.sqrt(moments.terms.variance)
        centre = np.clip(moments.typical, mean - spread, mean + spread)
        # Only a sparse column that is all but full can have a mean so far above its spread.
        is_full = (np.abs(mean) > 10.0 * spread) & (moments.typical != 0)
        centre = np.where((moments.is_dense | is_full) & fit_intercept, centre, 0.0)
        # Centring after the product loses as many digits as this ratio has.
        centre_rows = bool((np.abs(centre) > 1e3 * spread).any())
        q = moments.target.mean.size
        free = np.ones((len(centre), q), dtype=bool)
        free[0] = fit_intercept
        if q > 1:
            # Only differences between classes matter, so pin what no penalty pins.
            free[: 1 if alpha else None, 0] = False
        is_compiled = q == 1 and is_worth_compiling(moments.n_rows * int(moments.is_dense.sum()))
        model = Model(loss, moments.weight, centre, centre_rows, q, is_compiled)
        penalty = Penalty.sparing_intercept(alpha, l1_ratio, len(centre), q)
        return cls(model, penalty, free.ravel(), moments, seed)

    @property
    def is_wide(self) -> bool:
        return len(self.free) > MOST_DENSE_TERMS

    @property
    def has_unpenalised_slopes(self) -> bool:
        return bool((self.free & self.penalty.spared)[self.model.n_outputs :].any())

    @property
    def may_separate(self) -> bool:
        return family_of(self.model.loss).can_separate and self.has_unpenalised_slopes

    @cached_property
    def null(self) -> Array:
        """The predictor, for each output, that fits the target's mean."""
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.atleast_1d(family_of(self.model.loss).link(self.moments.target.mean))

    @property
    def start(self) -> Array:
        """The model with an intercept alone, or near it if there is an offset."""
        theta = np.zeros(len(self.free))
        theta[: self.model.n_outputs] = self.null - self.moments.offset.mean
        return np.where(self.free, theta, 0.0)

    @property
    def has_finite_start(self) -> bool:
        return bool(np.isfinite(self.start[: self.model.n_outputs]).all())

    @cached_property
    def typical_curvature(self) -> float:
        """The loss's second derivative at the start, as a scale."""
        mean = self.moments.target.mean
        if mean.ndim:
            return 1.0 / len(mean)
        with np.errstate(all="ignore"):
            bend = float(self.model.loss.hessian(mean[None], self.null)[0])
        return bend if 0 < bend < np.inf else 1.0

    @property
    def typical_diagonal(self) -> Array:
        """The scale of each coefficient's curvature, above 0 even for an empty column."""
        sizes = np.where(self.term_sizes > 0, self.term_sizes, 1.0)
        return np.asarray(self.typical_curvature * sizes**2)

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

    def loss_and_gradient(self, theta: Array) -> tuple[float, Array]:
        sums = self.engine.total("gradient", gradient_sums, self.objective.model, theta)
        return sums.value, sums.gradient

    def value_and_gradient(self, theta: Array) -> tuple[float, Array]:
        (loss, gradient), penalty = self.loss_and_gradient(theta), self.objective.penalty
        return loss + penalty.value(theta), gradient + penalty.gradient(theta)

    def curvature(self, theta: Array, request: Request) -> CurvatureSums:
        return self.engine.total("curvature", curvature_sums, self.objective.model, theta, request)


@dataclass(frozen=True)
class Goal:
    """When to stop.

    Attributes
    ----------
    exact : whether the sandwich at the final point must come from all rows
    polish : whether to go on past ``tol`` while the distance keeps falling
    may_polish : whether ``refine`` may choose to, where a sweep costs next to nothing
    is_quiet : whether this is a side calculation, whose points are not the fit's progress
    """

    tol: float
    max_iter: int
    exact: bool
    polish: bool = False
    may_polish: bool = True
    is_quiet: bool = False


@dataclass(frozen=True)
class Solution:
    """Where a method stopped, in centred coordinates.

    Attributes
    ----------
    loss, pearson : the means of the loss and, if it was formed, of the squared Pearson residual
    n_flat : the rows whose loss is flat there, if they were counted
    residuals : ADMM's primal and dual residuals, with a row for each iteration
    remainder : the Newton step that is left
    aliased : the coefficients dropped as combinations of earlier ones, as a mask
    separated : the coefficients, in the user's coordinates, with no finite estimate
    is_complete : whether that separation predicts every row perfectly
    """

    theta: Array
    loss: float
    n_iter: int
    converged: bool
    distance: float
    distance_is_estimate: bool
    sandwich: Sandwich | None
    remainder: Array
    aliased: Array
    separated: Array
    is_complete: bool = False
    pearson: float = np.nan
    n_flat: int = 0
    residuals: Array | None = None

    @classmethod
    def without_sandwich(
        cls,
        theta: Array,
        loss: float,
        n_iter: int,
        converged: bool,
        distance: float,
        distance_is_estimate: bool,
    ) -> Solution:
        none = np.zeros(len(theta), dtype=bool)
        outcome = (n_iter, converged, distance, distance_is_estimate)
        return cls(theta, loss, *outcome, None, np.zeros_like(theta), none, none)

    def n_fitted(self, objective: Objective) -> int:
        """The coefficients that the data had to determine: R's rank."""
        fitted = objective.free & ~self.aliased
        if objective.penalty.lasso is not None:
            fitted &= self.theta != 0
        q = objective.model.n_outputs
        return int(fitted.reshape(-1, q).sum(axis=1).clip(max=max(q - 1, 1)).sum())
