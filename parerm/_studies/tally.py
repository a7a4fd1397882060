"""The statistics of one method and K over the replicates, with their Monte Carlo errors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import special, stats

from parerm._studies.populations import Truth
from parerm._studies.replicates import Outcome, inverse_root
from parerm._typing import Array

_WITH_ERRORS = (
    "coverage_mean",
    "coverage_worst",
    "coverage_along_truth",
    "coverage_joint",
    "bias_along_truth",
    "mse_ratio",
    "variance_ratio",
)
STATISTICS = (
    *(f"{name}{suffix}" for name in _WITH_ERRORS for suffix in ("", "_error")),
    "bias",
    "shift",
    "covariance_p_value",
    "normality_p_value",
)


@dataclass(frozen=True)
class Tally:
    """The fields of the outcomes, with a row for each replicate that did not fail.

    Attributes
    ----------
    pooled : the pooled fit of the same rows, or NaN where that failed
    """

    estimate: Array
    std_error: Array
    covered: Array
    standardised: Array
    along: Array
    pooled: Array

    @classmethod
    def of(
        cls, outcomes: Sequence[Outcome | str], pooled: Sequence[Outcome | str], n_terms: int
    ) -> Tally:
        pairs = [(o, p) for o, p in zip(outcomes, pooled, strict=True) if isinstance(o, Outcome)]

        def stacked(name: str) -> Array:
            return np.reshape([getattr(outcome, name) for outcome, _ in pairs], (-1, n_terms))

        pooled_estimates = [
            p.estimate if isinstance(p, Outcome) else np.nan * o.estimate for o, p in pairs
        ]
        return cls(
            stacked("estimate"),
            stacked("std_error"),
            stacked("covered"),
            stacked("standardised"),
            np.array([outcome.along for outcome, _ in pairs]),
            np.reshape(pooled_estimates, (-1, n_terms)),
        )

    @property
    def normals(self) -> Array:
        """The standardised errors, of the fits that have clusters enough to give them."""
        return np.asarray(self.standardised[~np.isnan(self.standardised)])

    def statistics(self, truth: Truth, level: float, contrast: Array) -> dict[str, float]:
        if not len(self.estimate):
            return dict.fromkeys(STATISTICS, np.nan)
        coef, covariance = truth.coef.to_numpy(), truth.covariance.to_numpy()
        errors = self.estimate - coef
        whitener = inverse_root(covariance).T
        whitened, shifts = errors @ whitener, (self.estimate - self.pooled) @ whitener
        lengths, normals = np.square(self.standardised).sum(axis=1), self.normals
        radius = special.chdtri(len(coef), 1.0 - level)
        along = np.abs(self.along) <= special.ndtri((1.0 + level) / 2)
        scale = np.sqrt(covariance.diagonal())
        mean, mean_error = _mean(self.covered.mean(axis=1))
        pairs = (
            (mean, mean_error or _proportion(self.covered[:, 0])[1]),
            _proportion(self.covered[:, self.covered.mean(axis=0).argmin()]),
            (np.nan, np.nan) if np.isnan(contrast).any() else _proportion(along),
            _proportion(lengths[~np.isnan(lengths)] <= radius),
            _mean(errors @ contrast),
            _ratio(*(np.square((e - coef) / scale).sum(1) for e in (self.estimate, self.pooled))),
            _variance_ratio(whitened),
        )
        values = (
            *(value for pair in pairs for value in pair),
            _bias(whitened),
            _bias(shifts[~np.isnan(shifts[:, 0])]),
            _identity_test(whitened),
            stats.ks_1samp(normals, special.ndtr).pvalue if len(normals) else np.nan,
        )
        return dict(zip(STATISTICS, map(float, values), strict=True))

    def by_term(self, truth: Truth) -> pd.DataFrame:
        coverage, coverage_error = np.transpose([_proportion(column) for column in self.covered.T])
        estimates = pd.DataFrame(self.estimate, columns=truth.coef.index)
        columns = {
            "truth": truth.coef,
            "coverage": coverage,
            "coverage_error": coverage_error,
            "bias": estimates.mean() - truth.coef,
            "bias_error": estimates.sem(),
            "std_empirical": estimates.std(),
            "std_theory": np.sqrt(truth.covariance.to_numpy().diagonal()),
            "std_error_mean": pd.DataFrame(self.std_error).mean().to_numpy(),
        }
        return pd.DataFrame(columns, index=truth.coef.index)


def _mean(values: Array) -> tuple[float, float]:
    """The mean of independent values, and its standard error."""
    error = values.std(ddof=1) / np.sqrt(len(values)) if len(values) > 1 else np.nan
    return values.mean(), error


def _proportion(hits: Array) -> tuple[float, float]:
    if not len(hits):
        return np.nan, np.nan
    # With no miss or no hit the usual error is 0, which claims too much: count half of one.
    proportion = np.clip(hits.mean(), 0.5 / len(hits), 1.0 - 0.5 / len(hits))
    return hits.mean(), np.sqrt(proportion * (1.0 - proportion) / len(hits))


def _ratio(numerator: Array, denominator: Array) -> tuple[float, float]:
    """The ratio of paired means, with the delta method's error."""
    numerator, denominator = numerator[~np.isnan(denominator)], denominator[~np.isnan(denominator)]
    if not len(denominator):
        return np.nan, np.nan
    ratio = numerator.mean() / denominator.mean()
    return ratio, _mean((numerator - ratio * denominator) / denominator.mean())[1]


def _variance_ratio(whitened: Array) -> tuple[float, float]:
    n = len(whitened)
    if n < 2:
        return np.nan, np.nan
    return _mean(np.square(whitened - whitened.mean(axis=0)).mean(axis=1) * n / (n - 1))


def _bias(whitened: Array) -> float:
    """The length of the mean, less what the replicates' own scatter adds to it."""
    if len(whitened) < 2:
        return np.nan
    noise = whitened.var(axis=0, ddof=1).sum() / len(whitened)
    return float(np.sqrt(max(np.square(whitened.mean(axis=0)).sum() - noise, 0.0)))


def _identity_test(whitened: Array) -> float:
    """The p-value of Ledoit and Wolf's test that the covariance is I, sound for any d."""
    n, d = len(whitened) - 1, whitened.shape[1]
    if n < 1:
        return np.nan
    centred = whitened - whitened.mean(axis=0)
    scatter = centred.T @ centred / n
    statistic = np.square(scatter - np.eye(d)).sum() / d + d / n * (1 - (scatter.trace() / d) ** 2)
    return float(special.chdtrc(d * (d + 1) / 2, max(n * d * statistic / 2, 0.0)))
