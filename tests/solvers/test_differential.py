"""A fit that does not warn is within tol. ``benchmarks/differential.py`` is the long form."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import sparse, special

from parerm import AveragingWarning, LogisticRegression
from tests.hard_cases import Case, judge
from tests.missed_pieces import Pieces, judge_pieces
from tests.newton import Reference

QUICK = [c for c in map(Case.drawn, range(80)) if not (c.flaw == "wide" and c.method == "admm")]
QUICK = [c for c in QUICK if not (c.flaw == "wide" and c.l1_ratio)]


def test_hard_fits_are_right_or_warn_and_few_warn():
    outcomes = [judge(case) for case in QUICK]
    assert [outcome for outcome in outcomes if (outcome.gap or 0) > 1] == []
    assert len([outcome for outcome in outcomes if outcome.complaint]) <= 0.05 * len(outcomes)


@pytest.mark.parametrize(
    "case",
    [
        Pieces(family="gamma", kept=0.02, n_odd_rare=20, n_columns=1),
        Pieces(family="gaussian", kept=0.01),
    ],
    ids=lambda case: case.family,
)
def test_a_heavy_piece_does_not_hide_its_rare_rows_from_the_certificate(case):
    for verdict in judge_pieces(case, 3):
        assert verdict.gap <= 1
        assert verdict.errors_off < 0.005


@pytest.mark.parametrize("seed", [306, 449], ids=["fills the Hessian", "has almost no weight"])
def test_an_outlier_in_the_billions(seed):
    assert judge(Case.drawn(seed)).gap <= 1


@pytest.mark.parametrize("options", [{"cov_type": None}, {"l1_ratio": 0.5}, {"cache": False}])
def test_a_greater_outlier_with_still_less_weight(options):
    case = replace(Case.drawn(449), **{"l1_ratio": 0.0, "cache": True} | options)
    table, y, weights = case.rows()
    row = table.x0.abs().argmax()
    table.iloc[row, 0] *= 1e4
    weights[row] /= 1e4
    assert judge(case, (table, y, weights)).gap <= 1


@pytest.mark.parametrize("seed", range(3))
def test_year_and_its_square_beside_a_wide_factor(seed):
    rng = np.random.default_rng(seed)
    x, year = rng.normal(size=60_000), rng.integers(1990, 2025, 60_000).astype(float)
    level = rng.permutation(60_000) % 4200
    eta = 0.5 * x + ((year - 2007) / 15) ** 2 + rng.normal(0, 0.5, 4200)[level]
    table = pd.DataFrame({"x": x, "year": year, "square": year**2, "level": pd.Categorical(level)})
    y = 1.0 * (rng.random(60_000) < special.expit(eta))
    assert judge(Case(alpha=1e-4), (table, y, None)).gap <= 1


def gamma_with_an_outlier(seed):
    rng = np.random.default_rng(seed)
    X = np.exp(2.5 * rng.normal(size=(2000, 12)))
    y = np.exp(np.clip(X @ (0.2 * rng.normal(size=12)), -4, 4)) * rng.gamma(2, 0.5, 2000)
    X[5, 0] = 1e8
    return pd.DataFrame(X).add_prefix("x"), y, np.exp(4 * rng.normal(size=2000))


@pytest.mark.parametrize("cov_type", [None, "auto"])
@pytest.mark.parametrize("seed", range(8))
def test_gamma_with_an_outlier_and_extreme_weights(seed, cov_type):
    case = Case(family="gamma", cache=False, cov_type=cov_type)
    assert judge(case, gamma_with_an_outlier(seed)).gap <= 1


@pytest.mark.parametrize("seed", range(8))
def test_the_same_by_admm_is_right_or_names_the_cause(seed):
    outcome = judge(Case(family="gamma", method="admm"), gamma_with_an_outlier(seed))
    assert "outliers" in outcome.complaint if outcome.gap is None else outcome.gap <= 1


def test_a_weak_lasso_on_word_counts_converges_by_default():
    rng, shape = np.random.default_rng(0), (600, 140_000)
    chances = 1 / np.arange(1, shape[1] + 1)
    words = rng.choice(shape[1], shape[0] * 100, p=chances / chances.sum())
    X = sparse.csr_array((np.ones(len(words)), (np.arange(len(words)) // 100, words)), shape)
    y = rng.random(shape[0]) < special.expit(X[:, 20:] @ rng.normal(0, 0.3, shape[1] - 20))
    model = LogisticRegression(C=10, l1_ratio=1.0).fit(X, y)
    coef, gradient = model.coef_[0], 10 * (model.predict_proba(X)[:, 1] - y) @ X
    assert np.abs(gradient + np.sign(coef))[coef != 0].max() < 1e-4
    assert np.abs(gradient).max() < 1 + 1e-4


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.filterwarnings("ignore::parerm.StandardErrorWarning")
@pytest.mark.parametrize("cov_type", [None, "auto"])
def test_an_average_whose_own_sandwich_hides_its_distance_warns(cov_type):
    case = replace(Case.drawn(1413), cov_type=cov_type)
    table, y, weights = case.rows()
    with pytest.warns(AveragingWarning, match="worse than a model with no features"):
        model = case.estimator().fit(table, y, weights)
    pooled = Reference("gamma", table.to_numpy(), y, weights, case.alpha, 0.0)
    found = np.r_[model.intercept_, model.coef_][:, None]
    assert pooled.distance(found, pooled.minimiser(0 * found), 8) > model.report_.distance > 10
    assert not model.report_.converged
