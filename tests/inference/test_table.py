import itertools
import sys

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import sparse

from parerm import GLM, LinearRegression, LogisticRegression
from tests.support import dummies, make_table, pooled

TERMS = ["intercept", "size", "colour[green]", "colour[red]", "count", "flag"]


def test_the_table_equals_statsmodels():
    table = make_table()
    expected = sm.Logit(table.y.to_numpy(), sm.add_constant(dummies(table)))
    expected = expected.fit(cov_type="HC0", disp=0, tol=1e-12)
    model = GLM("binomial", n_shards=3, cov_type="HC0").fit(table, "y")
    found = model.coef_table(level=0.9)
    assert list(found) == ["estimate", "std_error", "z", "p_value", "ci_lower", "ci_upper"]
    assert list(found.index) == list(model.covariance_.index) == list(model.covariance_) == TERMS
    columns = [expected.params, expected.bse, expected.tvalues, expected.pvalues]
    assert_allclose(found, np.column_stack([*columns, expected.conf_int(0.1)]), rtol=1e-8)
    assert_allclose(model.covariance_, expected.cov_params(), rtol=1e-8)

    ratios, ends = model.coef_table(0.9, exponentiate=True), ["estimate", "ci_lower", "ci_upper"]
    assert_allclose(ratios[ends], np.exp(found[ends]))
    assert ratios.drop(columns=ends).equals(found.drop(columns=ends))


def test_the_meat_is_centred_under_a_penalty():
    table = make_table()
    weights = np.random.default_rng(0).lognormal(size=len(table))
    model = GLM("binomial", alpha=0.5, drop_first=True, cov_type="HC0").fit(table, "y", weights)
    expected = pooled(dummies(table), table.y, weights=weights, alpha=0.5)
    assert_allclose(model.covariance_, expected.covariance, rtol=1e-8)


def test_without_an_intercept_the_first_factor_keeps_every_level():
    table = make_table()[["colour", "size"]]
    found = LinearRegression(fit_intercept=False).fit(table, "size").coef_table()
    assert list(found.index) == ["colour[blue]", "colour[green]", "colour[red]"]
    assert_allclose(found.estimate, table.groupby("colour")["size"].mean())


def test_without_a_covariance_there_are_estimates_alone():
    model = GLM("binomial", cov_type=None).fit(make_table(), "y")
    assert model.coef_table().notna().sum().to_dict()["estimate"] == 6
    assert model.coef_table().drop(columns="estimate").isna().all(axis=None)
    with pytest.raises(AttributeError, match="cov_type=None"):
        _ = model.covariance_


@pytest.mark.parametrize("level", [0, 1, 95, np.nan])
def test_a_level_must_be_a_probability(level):
    with pytest.raises(ValueError, match="between 0 and 1"):
        GLM().fit(make_table(), "y").coef_table(level)


def test_the_summary_states_the_positive_class_the_baselines_and_the_penalty():
    table = make_table().replace({"y": {0: "stay", 1: "leave"}})
    plain = str(GLM("binomial", reference={"colour": "red"}).fit(table, "y").summary())
    assert '"stay" (against "leave")' in plain
    assert "colour = red" in plain
    assert "colour[blue]" in plain
    assert "penalised" not in plain
    ridge = LogisticRegression().fit(table, "y")
    assert "of the unpenalised coefficients" in str(ridge.summary())
    assert "penalised population" in str(ridge.summary(of="penalised"))


def test_names_stay_text_in_the_summary():
    hostile = "<script>[bold]\x1b[31m"
    table = make_table().rename(columns={"y": hostile}).replace("blue", "!" + hostile)
    summary = GLM("binomial").fit(table.replace("red", "r" + hostile), hostile).summary()
    assert "\x1b" not in str(summary)
    assert r"colour[r<script>[bold]\x1b[31m]" in str(summary)
    assert "<script>" not in summary._repr_html_()
    assert "&lt;script&gt;" in summary._repr_html_()


def test_a_wide_model_prints_a_short_table_and_predicts_without_a_loop_over_its_terms():
    rng = np.random.default_rng(0)
    X = sparse.random_array((300, 20_000), density=1e-3, rng=rng, format="csr")
    model = GLM(alpha=1.0).fit(X, rng.normal(size=300))
    summary = model.summary()
    assert len(summary.table) == 20_001
    for text in (str(summary), summary._repr_html_()):
        assert ("x48" in text, "x49" in text) == (True, False)
        assert "first 50 of 20,001 terms" in text
    lines = itertools.count()

    def trace(*_):
        next(lines)
        return trace

    before = sys.gettrace()
    model.predict(X[:1])
    sys.settrace(trace)
    try:
        predicted = model.predict(X[:1])
    finally:
        sys.settrace(before)
    assert next(lines) < 20_000
    assert predicted == pytest.approx(X[:1] @ model.coef_ + model.intercept_)
