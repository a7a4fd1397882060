import json

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose

import parerm
from parerm import GLM, LogisticRegression
from parerm._cli import main
from tests.support import click_log, coefficients, make_rows, make_table, pooled


@pytest.mark.parametrize("cache", [True, False])
def test_yesterdays_model_is_the_start_and_the_answer_is_the_same(tmp_path, cache):
    X, y = make_rows(300_000, 10)
    GLM("binomial").fit(X[:290_000], y[:290_000]).save(tmp_path / "model.json")
    rows = da.from_array(X, chunks=(10_000, 10))
    cold = GLM("binomial", cache=cache).fit(rows, y)
    model = parerm.load(tmp_path / "model.json").set_params(warm_start=True, cache=cache)
    assert pooled(X, y).distance(model.fit(rows, y)) <= 0.01
    assert model.report_.route.startswith("warm start")
    assert model.n_iter_ < cold.n_iter_ if cache else model.report_.data_reads == 1


@pytest.mark.parametrize("n_rows", [2000, 200_000])
def test_a_model_of_other_rows_is_passed_over(n_rows):
    X, y = make_rows(n_rows, 10)
    model = GLM("binomial", warm_start=True).fit(X / 50, 1 - y).fit(X, y)
    assert pooled(X, y).distance(model) <= 0.01
    assert "warm" not in model.report_.route


@pytest.mark.parametrize("options", [{}, {"l1_ratio": 1.0}, {"method": "admm"}])
def test_terms_are_matched_by_name(options):
    table = make_table(3000)
    model = LogisticRegression(tol=1e-7, warm_start=True, **options)
    expected = model.fit(table, "colour").predict_proba(table)
    model.fit(table[["y", "colour", "size"]], "colour").fit(table, "colour")
    assert model.report_.route.startswith("warm start")
    assert_allclose(model.predict_proba(table), expected, atol=1e-6)


@pytest.mark.parametrize(
    "formula", ["user + ad + slot", "hash(user, bits=13) + ad + price", "user + campaign * slot"]
)
def test_a_wide_model_goes_on_from_the_levels_that_it_had(formula):
    log, options = click_log(24_000), {"formula": f"click ~ {formula}", "tol": 1e-5}
    cold = LogisticRegression(**options).fit(log)
    # A row of new ids that sort first moves every term, and hardly changes the fit.
    more = pd.concat([log, log[:1].assign(user="!", ad="!", campaign="!")])
    model = LogisticRegression(**options, warm_start=True).fit(more).set_params(tol=30.0).fit(log)
    assert model.report_.route.startswith("warm start")
    assert model.n_iter_ == 1
    assert_allclose(model.predict_proba(log), cold.predict_proba(log), atol=0.02)


def test_a_wide_model_of_other_rows_is_passed_over():
    log, ids = click_log(24_000), ["user", "ad", "slot"]
    cold = LogisticRegression().fit(log[ids], log.click)
    model = LogisticRegression(warm_start=True).fit(log[ids], 1 - log.click)
    assert_allclose(coefficients(model.fit(log[ids], log.click)), coefficients(cold), atol=1e-12)
    assert "warm" not in model.report_.route


def test_a_wide_model_goes_on_under_bounds_that_rule_out_the_null_model():
    log, ids = click_log(24_000), ["user", "ad", "slot"]
    model = LogisticRegression(C=0.01, lower_bounds=0.5, warm_start=True).fit(log[ids], log.click)
    assert model.fit(log[ids], log.click).report_.route.startswith("warm start")
    assert model.n_iter_ == 1


def test_the_flag(tmp_path):
    table, rows, saved = make_table(), tmp_path / "rows.csv", tmp_path / "model.json"
    table.to_csv(rows, index=False)
    expected = GLM("binomial").fit(table, "y")
    expected.save(saved)
    flags = ["--target", "y", "--family", "binomial", "--start", str(saved), "--output", str(saved)]
    result = CliRunner().invoke(main, ["fit", str(rows), *flags, "--format", "json"])
    assert json.loads(result.stdout)["report"]["route"].startswith("warm start")
    assert np.allclose(coefficients(parerm.load(saved)), coefficients(expected))
