"""Uncached fits on more rows than a read keeps, with oddities that the pilot does not see."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import special

from parerm import GLM, CollinearityWarning, LogisticRegression, SeparationWarning, read
from parerm._files import parquet
from parerm._fitting import surveying
from parerm._solvers.route import PilotPlan
from tests.support import pooled

N_ROWS = 400_000
# The pilot takes two pieces, 20 apart, so it sees these rows only by a seed's bad luck.
UNSEEN = slice(123_400, 123_460)


@pytest.fixture(autouse=True, params=["one sample", "a corrected sample"])
def pilot(request, monkeypatch):
    """A small sample is corrected by some pieces only in larger data than a test can afford."""
    if request.param != "one sample":
        monkeypatch.setattr(surveying, "plan_pilot", lambda *_: PilotPlan(3000, 0.2, 20_000, True))


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(1, [1, 0.1, 10], (N_ROWS, 3)), columns=["a", "b", "c"])
    table["level"] = rng.choice(["m", "n", "o"], N_ROWS)
    table["shift"], table["w"] = rng.normal(0, 0.3, N_ROWS), rng.uniform(0.5, 2, N_ROWS)
    eta = 0.5 * table.a - 0.02 * table.c + 0.4 * (table.level == "n") + table["shift"] - 1
    return table.assign(
        y=1.0 * (rng.random(N_ROWS) < special.expit(eta)),
        amount=np.exp(eta) * rng.gamma(2, 0.5, N_ROWS),
        label=np.argmax(np.outer(eta, [0, 1, -1]) + rng.gumbel(size=(N_ROWS, 3)), axis=1),
    )


def lazily(table):
    return dd.from_pandas(table.reset_index(drop=True), npartitions=40)


def assert_is_pooled(table, reads):
    rows = table[["a", "b", "c", "level", "y"]]
    model = GLM("binomial", cache=False, cov_type="HC0").fit(lazily(rows), "y")
    expected = pooled(pd.get_dummies(rows.drop(columns="y"), drop_first=True), rows.y)
    assert model.report_.data_reads <= reads
    assert expected.distance(model) <= 0.01
    assert_allclose(model.coef_table().std_error, expected.errors, rtol=1e-3)
    return model


def test_plain_rows_take_one_read_and_the_distance_is_no_understatement(table):
    model = assert_is_pooled(table, reads=1)
    X = pd.get_dummies(table[["a", "b", "c", "level"]], drop_first=True)
    assert model.report_.distance_is_estimate
    assert pooled(X, table.y).distance(model) <= model.report_.distance


@pytest.mark.parametrize(("level", "reads"), [("rare", 1), ("a new baseline", 2)])
def test_a_level_that_the_pilot_never_saw(table, level, reads):
    table.loc[UNSEEN, "level"] = level
    assert_is_pooled(table, reads)


@pytest.mark.parametrize("value", [30.0, 1e3, -1e7])
def test_an_outlier_that_the_pilot_never_saw(table, value):
    table.loc[UNSEEN.start, ["a", "y"]] = value, 0.0
    assert_is_pooled(table, reads=1 if value != 1e3 else 2)


@pytest.mark.parametrize("column", ["y", "a", "level"])
def test_sorted_rows(table, column):
    assert_is_pooled(table.sort_values(column), reads=2)


@pytest.mark.parametrize(
    ("model", "arguments"),
    [
        (GLM("gamma", formula="amount ~ a * level + log(w) + offset(shift)"), {}),
        (GLM("gaussian", formula="amount ~ a + b + I(b^2)"), {"sample_weight": "w"}),
        (GLM("binomial", link="probit", formula="y ~ 0 + a + level"), {"offset": "shift"}),
        (LogisticRegression(C=0.1, formula="label ~ a + level"), {}),
    ],
)
def test_other_models_take_one_read(table, model, arguments):
    table.loc[UNSEEN, "level"] = "rare"
    ours = model.set_params(cache=False, tol=0.01).fit(lazily(table), **arguments)
    found, report = ours.coef_table(), ours.report_
    exact = model.set_params(cache=True, tol=1e-6).fit(table, **arguments)
    expected = exact.coef_table()
    assert report.data_reads == 1
    assert ((found.estimate - expected.estimate).abs() <= 0.01 * expected.std_error).all()
    assert_allclose(found.std_error, expected.std_error, rtol=1e-3)
    # Far less than the 3.84 at which a likelihood ratio is significant.
    assert report.deviance == pytest.approx(exact.report_.deviance, abs=0.05)
    assert report.null_deviance == pytest.approx(exact.report_.null_deviance, abs=0.05)


def test_a_tight_tolerance_gets_an_exact_check(table):
    model = GLM("binomial", cache=False, tol=1e-7).fit(lazily(table[["a", "b", "y"]]), "y")
    assert not model.report_.distance_is_estimate
    assert pooled(table[["a", "b"]], table.y).distance(model) <= 1e-7


def test_separated_and_aliased_terms_are_still_diagnosed(table):
    table.loc[UNSEEN, ["level", "y"]] = "rare", 1.0
    with pytest.warns(SeparationWarning, match=r"1 term.*level\[rare\]"):
        GLM("binomial", cache=False).fit(lazily(table[["a", "level", "y"]]), "y")
    rows = table[["a", "b", "y"]].assign(both=table.a + table.b)
    with pytest.warns(CollinearityWarning, match='"both"'):
        GLM("binomial", cache=False).fit(lazily(rows), "y")


@pytest.mark.parametrize("n_rows", [4_000, 200_000])
@pytest.mark.parametrize("effect", [1e7, 1e9])
@pytest.mark.parametrize("is_factor", [False, True])
def test_a_huge_effect_that_the_pilot_missed_leaves_no_rounding_error(n_rows, effect, is_factor):
    x, noise = np.random.default_rng(0).normal(size=(2, n_rows))
    is_rare = 1 * (np.arange(n_rows) < 40)
    rare = pd.Categorical.from_codes(is_rare, ["no", "yes"]) if is_factor else is_rare
    table = pd.DataFrame({"x": x, "rare": rare, "y": x + noise + effect * is_rare})
    model = GLM(cache=False, cov_type="HC0").fit(dd.from_pandas(table, npartitions=20), "y")
    expected = sm.OLS(x + noise, np.c_[np.ones(n_rows), x, is_rare]).fit(cov_type="HC0")
    assert_allclose(model.coef_table()["std_error"], expected.bse, rtol=1e-3)
    assert model.report_.log_likelihood == pytest.approx(expected.llf, abs=0.05)


@pytest.mark.parametrize("formula", [None, "y ~ a + b + c"])
def test_parquet_that_is_sorted_by_the_label_takes_one_read(table, tmp_path, monkeypatch, formula):
    monkeypatch.setattr(parquet, "PIECE_BYTES", 1)
    rows = table[["a", "b", "c", "y", "w"]].sort_values("y")
    rows.to_parquet(tmp_path / "rows.parquet", index=False, row_group_size=20_000)
    model = GLM("binomial", formula=formula, cache=False, cov_type="HC0")
    model.fit(read(tmp_path), None if formula else "y", sample_weight="w")
    expected = pooled(rows[["a", "b", "c"]], rows.y, weights=rows.w)
    assert model.report_.data_reads == 1
    assert expected.distance(model) <= 0.01
    assert_allclose(model.coef_table().std_error, expected.errors, rtol=1e-3)
