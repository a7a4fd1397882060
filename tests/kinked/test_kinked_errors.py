"""The sandwich of a kinked loss: its limit, its coverage, and where it is withheld."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import parerm
from benchmarks.quantile_coverage import DESIGNS, covered
from parerm import GLM
from parerm._studies.builtin import Linear
from parerm.losses import Quantile


@pytest.mark.parametrize("level", [0.5, 0.9])
def test_it_tends_to_koenker_and_bassetts_sandwich(level):
    rng, n = np.random.default_rng(0), 400_000
    x = rng.uniform(-1, 2, n)
    X, spread = np.c_[np.ones(n), x], 0.3 + np.abs(x)
    z = stats.norm.ppf(level)
    model = GLM(Quantile(level)).fit(x[:, None], x + spread * (rng.normal(size=n) - z))
    bread = np.linalg.inv((X.T * stats.norm.pdf(z) / spread) @ X)
    expected = np.sqrt(np.diag(level * (1 - level) * bread @ X.T @ X @ bread))
    assert_allclose(model.coef_table().std_error, expected, rtol=0.06)


@pytest.mark.parametrize(
    ("design", "level"), [("linear spread", 0.1), ("two spreads", 0.5), ("clustered", 0.9)]
)
def test_default_intervals_cover_on_200_rows(design, level):
    hits = covered(DESIGNS[design], 200, level, n_replicates=150)
    assert 0.92 <= hits.mean() <= 0.98


def test_a_tail_with_too_few_rows_has_no_interval():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"g": ["a"] * 990 + ["b"] * 10, "y": rng.normal(size=1000)})
    with pytest.warns(parerm.StandardErrorWarning, match=r"1 term.*g\[b\].*rarer side"):
        table = GLM(Quantile(0.9)).fit(rows, "y").coef_table()
    assert table.ci_lower.isna().tolist() == [False, True]
    with pytest.warns(parerm.StandardErrorWarning, match="2 terms"):
        GLM(Quantile(0.999)).fit(rows, "y")


def test_a_mass_of_ties_has_no_interval_but_a_rounded_target_has():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"g": rng.choice(["a", "b"], 2000), "y": rng.normal(size=2000)})
    with pytest.warns(parerm.StandardErrorWarning, match="tied"):
        assert GLM("quantile").fit(rows.round(), "y").coef_table().std_error.isna().all()
    exact, rounded = (GLM("quantile").fit(own, "y").coef_table() for own in (rows, rows.round(2)))
    assert_allclose(rounded.std_error, exact.std_error, rtol=0.1)


def test_frequency_weights_are_repeated_rows():
    rng = np.random.default_rng(0)
    X, counts = rng.normal(size=(600, 2)), rng.integers(1, 4, 600)
    y = X[:, 0] + rng.normal(size=600)
    weighted = GLM("quantile", weight_type="frequency").fit(X, y, counts).coef_table()
    repeated = GLM("quantile").fit(X.repeat(counts, 0), y.repeat(counts)).coef_table()
    assert_allclose(weighted, repeated, rtol=0.02, atol=1e-9)


def test_a_ridge_is_tested_without_its_penalty():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(500, 2))
    y = X[:, 0] + rng.normal(size=500)
    table, plain = (GLM("quantile", alpha=alpha).fit(X, y).coef_table() for alpha in (0.2, 0.0))
    assert table.estimate["x0"] < 0.8 * plain.estimate["x0"]
    assert_allclose(table[["unpenalised", "ci_lower"]], plain[["estimate", "ci_lower"]])


def test_a_built_in_populations_quantile_has_the_textbook_variance():
    coef, sigma = Linear(3).truth(Quantile(0.8), 0.0, True, 1)
    z = stats.norm.ppf(0.8)
    assert_allclose(coef, [z - 0.5, *[2 / 3**0.5] * 3], atol=1e-4)
    assert_allclose(sigma, np.eye(4) * 0.16 / stats.norm.pdf(z) ** 2, atol=2e-3)


def test_the_coverage_study_takes_the_hinge():
    study = parerm.coverage(
        GLM("hinge", alpha=0.01), n_rows=1500, n_features=3, n_replicates=100, methods="refine"
    )
    assert 0.91 <= study.table.coverage_mean.iloc[0] <= 0.985
