"""The statistics, on errors whose law is known."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from parerm._studies.coverage import Tally
from parerm._studies.populations import Truth
from parerm._studies.replicates import along_truth, inverse_root

TERMS = pd.Index(["intercept", "a", "b", "c"], name="term")
UNITS = np.array([1.0, 1e-6, 1e4, 3.0])
COVARIANCE = 0.6 ** np.abs(np.subtract.outer(range(4), range(4))) * np.outer(UNITS, UNITS)
TRUTH = Truth(
    pd.Series(UNITS * [50, 1, -2, 3], TERMS), pd.DataFrame(COVARIANCE, TERMS, TERMS), [0, 1, 2, 3]
)


def statistics(noise, shift=0.0, spread=1.0):
    """For estimates with ``spread`` times the pooled fit's error, and a shift on top."""
    pooled, contrast = noise @ np.linalg.cholesky(COVARIANCE).T, along_truth(TRUTH)
    errors, coef = spread * pooled + shift, TRUTH.coef.to_numpy()
    tally = Tally(
        coef + errors,
        np.broadcast_to(UNITS, errors.shape),
        np.abs(errors / UNITS) <= stats.norm.ppf(0.975),
        errors @ inverse_root(COVARIANCE).T,
        errors @ contrast,
        coef + pooled,
    )
    return pd.Series(tally.statistics(TRUTH, 0.95, contrast))


def normal(n, seed=0):
    return np.random.default_rng(seed).standard_normal((n, 4))


def test_monte_carlo_errors_and_p_values_are_calibrated():
    exact = pd.DataFrame([statistics(normal(200, seed)) for seed in range(300)])
    for name in ("covariance_p_value", "normality_p_value"):
        assert stats.kstest(exact[name], "uniform").pvalue > 0.01
    for name in ("coverage_mean", "coverage_along_truth", "coverage_joint"):
        assert exact[name].mean() == pytest.approx(0.95, abs=0.003)
    off = pd.DataFrame([statistics(normal(200, seed), 0.5 * UNITS, 1.2) for seed in range(300)])
    for name in (column.removesuffix("_error") for column in off if column.endswith("_error")):
        # The worst has its own coefficient's error, and the least of several varies less.
        most = 1.6 if name == "coverage_worst" else 1.2
        assert 0.8 < off[f"{name}_error"].mean() / off[name].std() < most, name


def test_a_stretch_of_the_slopes_shows_along_the_truth():
    contrast = along_truth(TRUTH)
    result = statistics(normal(20_000), shift=1.5 * COVARIANCE @ contrast)
    stretch = (COVARIANCE @ contrast)[1:] / TRUTH.coef[1:]
    assert np.ptp(stretch) < 1e-9 * stretch.min()
    assert result[["bias", "bias_along_truth", "shift"]].tolist() == pytest.approx(
        [1.5] * 3, abs=0.03
    )
    assert result.coverage_along_truth == pytest.approx(stats.norm.cdf(1.96 - 1.5), abs=0.01)
    joint = stats.ncx2.cdf(stats.chi2.ppf(0.95, 4), 4, 1.5**2)
    assert result.coverage_joint == pytest.approx(joint, abs=0.01)
    assert result.coverage_mean > result.coverage_worst > result.coverage_along_truth
    assert result.variance_ratio == pytest.approx(1, abs=0.02)


def test_too_wide_a_spread():
    result = statistics(normal(2000), spread=1.2)
    assert result.mse_ratio == pytest.approx(1.44)
    assert result.variance_ratio == pytest.approx(1.44, abs=0.07)
    assert result.covariance_p_value < 1e-6
    assert result.bias < 0.1


def test_heavy_tails_with_the_right_covariance():
    result = statistics(np.random.default_rng(0).laplace(0, 0.5**0.5, (2000, 4)))
    assert result.variance_ratio == pytest.approx(1, abs=0.07)
    assert result.normality_p_value < 1e-6
