"""The function that a fit minimises, apart from the rows."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from parerm._cached import cached_property
from parerm._penalty import Penalty
from parerm._sandwich import MEAT_RIDGE
from parerm._shard.model import Model, choose_backend
from parerm._shard.moments import Moments
from parerm._typing import Array
from parerm.losses import Loss
from parerm.losses._family import family_of
from parerm.losses._ordinal import count_thresholds
from parerm.losses._probes import null_from_moments


@dataclass(frozen=True)
class Objective:
    """F, apart from the rows. Small enough to send to every shard.

    Attributes
    ----------
    free : the coefficients that are fitted, as a mask; the others stay at 0, unless they are held
    moments : those of all rows, even where F is taken over some of them
    warm : an earlier model's coefficients, from which to start if they suit these rows
    factors : what multiplies each term's penalty, if alpha may be set anew
    warm_loss : that earlier model's, if its extra parameters are to be estimated again
    held, origin : a mask of the coefficients that are held at a bound, and their values, or else 0
    """

    model: Model
    penalty: Penalty
    free: Array
    moments: Moments
    seed: int
    warm: Array | None = None
    factors: Array | None = None
    warm_loss: Loss | None = None
    held: Array | None = None
    origin: Array | float = 0.0

    @classmethod
    def of(
        cls,
        loss: Loss,
        moments: Moments,
        alpha: float,
        fit_intercept: bool,
        seed: int,
        l1_ratio: float = 0.0,
        centre: Array | None = None,
        factors: Array | None = None,
    ) -> Objective:
        mean, spread = moments.terms.mean, np.sqrt(moments.terms.variance)
        if centre is None:
            # Only a sparse column that is all but full can have a mean so far above its spread.
            is_full = (np.abs(mean) > 10.0 * spread) & (moments.typical != 0)
            centre = np.clip(moments.typical, mean - spread, mean + spread)
            centre = np.where((moments.is_dense | is_full) & fit_intercept, centre, 0.0)
        # Centring after the product loses as many digits as this ratio has.
        centre_rows = bool((np.abs(centre) > 1e3 * spread).any())
        q = moments.target.mean.size
        free = np.ones((len(centre), q), dtype=bool)
        free[0] = fit_intercept and not count_thresholds(loss)
        if factors is None:
            factors = 1.0 * (np.arange(len(centre)) > count_thresholds(loss))
        if q > 1:
            # Only differences between classes matter, so pin what no penalty pins.
            free[alpha * factors == 0, 0] = False
        backend = choose_backend(q)
        model = Model(loss, moments.weight, centre, centre_rows, q, backend)
        penalty = Penalty.of(alpha, l1_ratio, factors, q)
        return cls(model, penalty, free.ravel(), moments, seed, factors=factors)

    def starting_from(self, coef: Array) -> Objective:
        """``coef`` is of the user's columns, with a row for each term."""
        free = self.free.reshape(coef.shape)
        coef = self.penalty.feasible(coef.ravel()).reshape(coef.shape)
        theta = coef.copy()
        self.model.add_constant(theta, self.model.centre @ coef)
        if self.model.n_outputs > 1:
            theta -= ~free[:, :1] * theta[:, :1]
        return replace(self, warm=np.where(free, theta, 0.0).ravel())

    def in_terms(self, terms: Array) -> Objective:
        """With these terms alone."""
        q = self.model.n_outputs
        own = (terms[:, None] * q + np.arange(q)).ravel()
        return replace(
            self,
            model=replace(self.model, centre=self.model.centre[terms]),
            penalty=self.penalty.of_some(own),
            free=self.free[own],
            moments=self.moments.in_terms(terms),
            warm=None if self.warm is None else self.warm[own],
            factors=None if self.factors is None else self.factors[terms],
            held=None if self.held is None else self.held[own],
            origin=np.broadcast_to(self.origin, len(self.free))[own],
        )

    def holding(self, held: Array | None, theta: Array) -> Objective:
        if held is None or not held.any():
            return self
        return replace(self, free=self.free & ~held, held=held, origin=np.where(held, theta, 0.0))

    @property
    def has_unpenalised_slopes(self) -> bool:
        return bool((self.free & self.penalty.unpenalised)[self.model.n_constants :].any())

    @property
    def may_separate(self) -> bool:
        return family_of(self.model.loss).can_separate and self.has_unpenalised_slopes

    @cached_property
    def null(self) -> Array:
        """The predictor, for each output, that fits the target's mean. Or else the thresholds."""
        if (shares := self.moments.class_shares) is not None:
            below = np.cumsum(shares)
            return np.append(0.0, family_of(self.model.loss).link.function(below[:-1] / below[-1]))
        if self.own_null is not None:
            return np.array(self.own_null[:1])
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.atleast_1d(family_of(self.model.loss).link.function(self.moments.target.mean))

    @cached_property
    def own_null(self) -> tuple[float, float] | None:
        """For a user's loss: the best constant and its mean loss, if the moments tell them."""
        family = family_of(self.model.loss)
        if family.is_built_in or family.is_likelihood or self.model.n_outputs > 1:
            return None
        target = self.moments.target
        return null_from_moments(self.model.loss, float(target.mean), float(target.variance))

    @property
    def start(self) -> Array:
        """The model with an intercept alone, or near it if there is an offset or bounds."""
        theta = np.zeros(len(self.free))
        sign = -1.0 if self.model.n_thresholds else 1.0
        theta[: self.model.n_constants] = self.null - sign * self.moments.offset.mean
        return self.penalty.feasible(np.where(self.free, theta, self.origin))

    @property
    def has_finite_start(self) -> bool:
        return bool(np.isfinite(self.start[: self.model.n_constants]).all())

    @cached_property
    def typical_curvature(self) -> float:
        """The loss's second derivative at the start, as a scale."""
        mean = self.moments.target.mean
        if mean.ndim:
            return 1.0 / len(mean)
        if self.model.n_thresholds:
            return 0.25
        with np.errstate(all="ignore"):
            curvature = float(self.model.loss.hessian(mean[None], self.null)[0])
        return curvature if 0 < curvature < np.inf else 1.0

    @property
    def meat_ridge(self) -> float:
        """How much of the Hessian stands in where M is singular, as along a level with one row.

        A direction that one light outlier decides has as little variance as that row has weight.
        """
        moments = self.moments
        lightness = moments.least_weight * moments.n_effective / moments.weight
        return MEAT_RIDGE * min(max(lightness, 1e-14), 1.0)

    @property
    def flat_level(self) -> float:
        """Rows whose loss has derivatives below this are predicted perfectly."""
        return 1e-7 * min(self.typical_curvature, 1.0) * family_of(self.model.loss).can_separate

    @cached_property
    def typical_diagonal(self) -> Array:
        """The scale of each coefficient's curvature, above 0 even for an empty column."""
        sizes = np.where(self.term_sizes > 0, self.term_sizes, 1.0)
        return np.asarray(self.typical_curvature * sizes**2)

    @cached_property
    def term_sizes(self) -> Array:
        """The root mean square of each coefficient's centred column."""
        return np.repeat(self.moments.terms.rms(self.model.centre), self.model.n_outputs)


def closed_form(objective: Objective) -> float | None:
    """The null model's mean loss, where the moments tell it."""
    moments, loss, family = objective.moments, objective.model.loss, family_of(objective.model.loss)
    mean, has_intercept = np.atleast_1d(moments.target.mean), objective.free[: len(objective.null)]
    if moments.offset.rms() > 0:
        exposure = moments.targets.exposure / moments.weight
        if not (has_intercept.any() and 0 < exposure < np.inf):
            return None
        target_offset = moments.targets.target_offset / moments.weight
        return float(mean[0] * (1.0 - np.log(mean[0] / exposure)) - target_offset)
    if moments.class_shares is not None:
        return float(special.entr(moments.class_shares).sum())
    if objective.own_null is not None and has_intercept.any():
        return objective.own_null[1]
    eta = objective.start[: len(mean)]
    if family.has_output_per_class and family.is_likelihood:
        return float(-np.dot(mean, special.log_softmax(eta)))
    if family.has_kink and family.takes_labels:
        return float(2.0 * min(mean[0], 1.0 - mean[0])) if has_intercept.any() else 1.0
    if family.is_quadratic:
        return float(loss.value(mean, eta)[0] + 0.5 * moments.target.variance)
    return float(loss.value(mean, eta)[0]) if family.is_affine_in_target else None


def lacks_intercept(objective: Objective, target: Array) -> bool:
    """Whether these targets leave an intercept or a threshold no estimate under any penalty."""
    q = objective.model.n_constants
    if not objective.free[:q].any():
        return False
    if q > 1:
        return not np.bincount(target.astype(np.intp), minlength=q).all()
    if target.min() < target.max():
        return False
    with np.errstate(divide="ignore"):
        return not np.isfinite(family_of(objective.model.loss).link.function(target[:1])).all()
