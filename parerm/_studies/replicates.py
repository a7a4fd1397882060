"""One replicate of a coverage study: draw the rows, and fit them in every way."""

from __future__ import annotations

import operator
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import numpy as np
from scipy import special

from parerm._data.split import Layout, split_in_memory
from parerm._engine.meter import Meter
from parerm._engine.runners import InlineRunner
from parerm._engine.shards import Engine
from parerm._fitting.finishing import conclude
from parerm._fitting.preparing import Prepared, set_up
from parerm._fitting.settings import Settings
from parerm._fitting.solving import doubt_of_average, solve
from parerm._postfit.wald import as_f, joint_df
from parerm._random import stream
from parerm._results.coefficients import TableTerms, coefficient_table, covariance_table
from parerm._results.fitted import Fitted
from parerm._shard.rows import Shard
from parerm._solvers.average import Round, contribution_of, debiased_mean
from parerm._solvers.problem import Solution
from parerm._studies.plan import StudyPlan, at_alpha
from parerm._studies.populations import Population, Truth
from parerm._studies.small_shards import fit_together
from parerm._text import listed
from parerm._typing import Array
from parerm._warnings import silence

# A direction with less variance than this, on the scale of correlations, has none.
_LEAST_VARIANCE = 1e-13

# A fit within this distance is taken as the pooled fit.
_POOLED_TOL = 0.01


@dataclass(frozen=True)
class Outcome:
    """What one fit says of the truth. The vectors have an entry for each of its terms.

    Attributes
    ----------
    covered : whether each interval holds the truth
    standardised : the error, decorrelated and scaled by the fit's own covariance
    along : the error along the true slopes, in its own standard error

    Under Student's t, the last two are shrunk to the normal values that have the same p-values.
    """

    estimate: Array
    std_error: Array
    covered: Array
    standardised: Array
    along: float
    distance: float
    has_warned: bool


@dataclass(frozen=True)
class Replicate:
    """An outcome, or the reason why there is none, for the pooled fit and for each run."""

    pooled: Outcome | str
    runs: tuple[Outcome | str, ...]


def inverse_root(covariance: Array) -> Array:
    """W with W covariance W' = I. It treats all terms alike, whatever their order and units."""
    scale = np.sqrt(covariance.diagonal())
    scale = np.where(scale > 0, scale, 1.0)
    variances, axes = np.linalg.eigh(covariance / scale / scale[:, None])
    return np.asarray((axes / np.sqrt(np.maximum(variances, _LEAST_VARIANCE))) @ axes.T / scale)


def along_truth(truth: Truth) -> Array:
    """The contrast that best shows a stretch of the true slopes, scaled to a variance of 1.

    It is their direction in the metric of their covariance, so no column's units matter.
    NaN if there are no slopes, or all are 0.
    """
    slopes, covariance = truth.is_slope, truth.covariance.to_numpy()
    whitener = inverse_root(covariance[np.ix_(slopes, slopes)])
    standardised = whitener @ truth.coef.to_numpy()[slopes]
    if not standardised.any():
        return np.full(len(slopes), np.nan)
    contrast = np.zeros(len(slopes))
    contrast[slopes] = standardised @ whitener / np.linalg.norm(standardised)
    return contrast


def run_replicate(
    population: Population, position: int, plan: StudyPlan, level: float, contrast: Array
) -> Replicate:
    """Its random numbers depend on the seed and its position alone."""
    rng = stream(plan.base.seed, "replicate", position)
    seed = int(rng.integers(2**31))
    rows = population.rows.draw(rng, population.n_rows)
    fits = _ReplicateFits(rows, population, plan.base, seed)

    def outcome(settings: Settings) -> Outcome | str:
        try:
            with silence():
                fitted = fits.fit(settings)
        except ValueError as error:
            return str(error)
        return _outcome_of(fitted, population.truth, level, contrast)

    # The shards do not change what refine reaches, so one fit stands for every K.
    refined = outcome(plan.base) if any(s.method == "refine" for s in plan.runs) else ""
    runs = tuple(refined if s.method == "refine" else outcome(s) for s in plan.runs)
    near = [run for run in runs if isinstance(run, Outcome) and run.distance <= _POOLED_TOL]
    pooled = min(near, key=lambda run: run.distance, default=None)
    return Replicate(pooled or outcome(replace(plan.pooled, tol=_POOLED_TOL)), runs)


def _outcome_of(fitted: Fitted, truth: Truth, level: float, contrast: Array) -> Outcome | str:
    if not fitted.report.converged:
        return "The fit did not converge. Raise max_iter (--max-iter), or loosen tol (--tol)."
    table = coefficient_table(fitted, level, exponentiate=False).iloc[truth.positions]
    estimate, std_error, lower, upper = (
        table[name].to_numpy() for name in ("estimate", "std_error", "ci_lower", "ci_upper")
    )
    if np.isnan(std_error).any():
        return (
            f"Some terms are separated, absent or collinear in the rows drawn, and have no "
            f"interval: {listed(table.index[np.isnan(std_error)])}. Draw more rows, merge rare "
            "levels, or add a penalty."
        )
    covariance = covariance_table(fitted).to_numpy()[np.ix_(truth.positions, truth.positions)]
    coef = truth.coef.to_numpy()
    error = estimate - coef
    with np.errstate(divide="ignore", invalid="ignore"):
        along = float(contrast @ error / np.sqrt(np.abs(contrast @ covariance @ contrast)))
    covered = (lower <= coef) & (coef <= upper)
    standardised = inverse_root(covariance) @ error
    if "df" in table:
        listed_terms = TableTerms.of(fitted)
        every = np.eye(len(listed_terms.coef))[truth.positions]
        jointly = joint_df(fitted, listed_terms, every, len(every))
        standardised = _as_normal(fitted, standardised, jointly)
        alone = joint_df(fitted, listed_terms, contrast[None] @ every, 1)
        along = _as_normal(fitted, np.array([along]), alone)[0]
    report = fitted.report
    return Outcome(
        estimate, std_error, covered, standardised, along, report.distance, report.is_far
    )


def _as_normal(fitted: Fitted, errors: Array, fewest: float) -> Array:
    """With the length at which a chi-square test agrees with ``wald_test``. NaN if it refuses."""
    square = float(errors @ errors)
    try:
        f, below = as_f(fitted, square, len(errors), fewest)
    except ValueError:
        return np.full(len(errors), np.nan)
    p_value = max(special.fdtrc(len(errors), below, f), np.finfo(float).tiny)
    return np.asarray(errors * np.sqrt(special.chdtri(len(errors), p_value) / (square or 1.0)))


@dataclass(frozen=True)
class _ReplicateFits:
    """The fits of one replicate's rows, in one task. They reuse what K does not change."""

    rows: Shard
    population: Population
    base: Settings
    seed: int

    def fit(self, settings: Settings) -> Fitted:
        settings = self._own(settings)
        if settings.method == "refine":
            prepared = self._whole
            is_pooled = settings == self._pooled_settings
            return conclude(
                settings, prepared, self._pooled if is_pooled else solve(settings, prepared)
            )
        shuffle = settings.averages if settings.shuffle == "auto" else settings.shuffle
        layout = Layout(settings.n_shards, shuffle, self.seed, settings.averages)
        shards = split_in_memory(self.rows, layout)
        if len(shards) != settings.n_shards:
            raise ValueError(f"Only {len(self.rows):,} rows were drawn, fewer than the shards.")
        if (mean := self._batched_mean(settings, shards)) is None:
            prepared = self._set_up(settings, shards, shuffle)
            solution = solve(settings, prepared)
        else:
            # Only sums over all rows remain, and those do not depend on the shards.
            prepared = replace(self._whole, is_shuffled=True)
            solution = solve(settings, prepared, lambda *_: mean)
        doubt = doubt_of_average(settings, replace(prepared, is_shuffled=True), solution)
        return conclude(settings, prepared, solution, doubt)

    def _own(self, settings: Settings) -> Settings:
        settings = settings.with_delta_of(self.population.loss)
        # Steps beyond tol cost little in one small fit, but a study makes thousands.
        settings = replace(at_alpha(settings, self.population.alpha), may_polish=False)
        n_shards = None if settings.method == "refine" else settings.n_shards
        return replace(settings, seed=self.seed, n_shards=n_shards)

    def _set_up(self, settings: Settings, shards: list[Shard], shuffle: bool) -> Prepared:
        dataset = replace(self.population.dataset, engine=Engine(shards, InlineRunner(), Meter()))
        return set_up(settings, self.population.source, dataset, shuffle)

    @cached_property
    def _pooled_settings(self) -> Settings:
        return self._own(self.base)

    @cached_property
    def _whole(self) -> Prepared:
        return self._set_up(self._pooled_settings, [self.rows.with_weight()], shuffle=False)

    @cached_property
    def _pooled(self) -> Solution:
        return solve(self._pooled_settings, self._whole)

    def _batched_mean(self, settings: Settings, shards: list[Shard]) -> Round | None:
        if not settings.averages or settings.class_weight is not None:
            return None
        objective = self._whole.problem.objective
        if (fits := fit_together(shards, objective, self._pooled.theta)) is None:
            return None
        if settings.method == "average":
            return Round.of(fits)
        parts = (contribution_of(s, objective, fit) for s, fit in zip(shards, fits, strict=True))
        return debiased_mean(reduce(operator.add, parts), objective)
