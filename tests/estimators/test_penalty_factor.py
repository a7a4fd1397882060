"""A penalty of each term's own, judged by the conditions that hold at the minimiser."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose
from scipy import sparse, special
from sklearn import linear_model
from sklearn.model_selection import KFold

import parerm
from parerm import GLM, GLMCV, LogisticRegression, Ridge
from parerm._cli import main
from parerm._fitting import solving
from parerm._solvers.route import Route, Steps
from tests.support import coefficients, make_rows, make_table

TABLE = make_table()
GIVEN = {"size": 0, "colour": 3, "colour[red]": 0.5, "flag": 0}
FACTORS = np.array([0, 0, 3, 3, 0.5, 1, 0])


def design(table):
    colours = [table.colour == colour for colour in ("blue", "green", "red")]
    columns = [np.ones(len(table)), table["size"], *colours, table["count"], table.flag]
    return np.column_stack(columns).astype(float)


def violation(X, residuals, coef, strengths, l1_ratio=0.0):
    """The largest entry of the smallest subgradient."""
    smooth = X.T @ residuals / X.shape[0] + (1 - l1_ratio) * strengths * coef
    kinks = l1_ratio * strengths
    at_zero = np.maximum(np.abs(smooth) - kinks, 0)
    return np.where(coef == 0, at_zero, np.abs(smooth + kinks * np.sign(coef))).max()


def logistic_violation(table, coef, alpha, l1_ratio):
    residuals = special.expit(design(table) @ coef) - table.y.to_numpy()
    return violation(design(table), residuals, coef, alpha * FACTORS, l1_ratio)


@pytest.mark.parametrize("method", ["refine", "admm"])
@pytest.mark.parametrize(
    ("steps", "l1_ratio"),
    [
        *((s, 0.0) for s in Steps if s != Steps.INTERIOR),
        (Steps.PROXIMAL, 1),
        (Steps.NEWTON_CG, 0.5),
    ],
)
def test_every_route(monkeypatch, steps, l1_ratio, method):
    route = Route(steps=steps, sample_size=0 if steps == Steps.NEWTON_CG else 2000)
    monkeypatch.setattr(solving, "choose_route", lambda *_: route)
    table = make_table(8000)
    model = GLM("binomial", alpha=0.01, l1_ratio=l1_ratio, penalty_factor=GIVEN, cov_type=None)
    model.set_params(method=method, n_shards=2, tol=1e-5, max_iter=500).fit(table, "y")
    assert logistic_violation(table, coefficients(model), 0.01, l1_ratio) < 1e-6


@pytest.mark.parametrize("l1_ratio", [0, 1])
def test_uncached_files_with_a_level_that_comes_late(l1_ratio, anywhere):
    table = make_table(40_000).sort_values("colour", key=lambda c: c == "red", ignore_index=True)
    model = GLM("binomial", alpha=0.01, l1_ratio=l1_ratio, penalty_factor=GIVEN, cache=False)
    model.set_params(tol=1e-4).fit(dd.from_pandas(table, npartitions=6), "y")
    assert logistic_violation(table, coefficients(model), 0.01, l1_ratio) < 1e-6


def test_an_average_is_of_the_shards_own_fits():
    model = GLM("binomial", alpha=0.01, penalty_factor=GIVEN, tol=1e-4)
    halves = [coefficients(model.fit(half, "y")) for half in (TABLE[:750], TABLE[750:])]
    model.set_params(method="average", n_shards=2, shuffle=False).fit(TABLE, "y")
    assert_allclose(coefficients(model), np.mean(halves, axis=0), atol=1e-4)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_a_factor_is_a_change_of_scale(form):
    (X, y), scales = make_rows(family="gaussian"), np.sqrt([4, 1, 0.25, 1])
    ours = Ridge(30.0, penalty_factor={0: 4, "x2": 0.25}).fit(form(X), y)
    assert_allclose(ours.coef_, linear_model.Ridge(30.0).fit(X / scales, y).coef_ / scales)
    errors = Ridge(30.0).fit(X / scales, y).coef_table().std_error[1:] / scales
    assert_allclose(ours.coef_table().std_error[1:], errors)


@pytest.mark.parametrize("cov_type", ["HC0", "HC2", "model", "cluster"])
def test_beside_absorbed_factors(cov_type):
    table = TABLE.assign(g=np.arange(1500) % 20)
    clusters = "g" if cov_type == "cluster" else None
    model = GLM(formula="y ~ size + count | g", alpha=0.5, cov_type=cov_type)
    expected = model.fit(table.assign(size=table["size"] / 3), clusters=clusters).coef_table()
    found = model.set_params(penalty_factor={"size": 9}).fit(table, clusters=clusters).coef_table()
    assert_allclose(found.iloc[:, :2], expected.iloc[:, :2] / np.c_[[3, 1]])
    model.set_params(penalty_factor={"size": 0}).fit(table, clusters=clusters)
    dummies = GLM(formula="y ~ size + count + C(g)", alpha=0.5, penalty_factor={"size": 0, "g": 0})
    assert_allclose(model.coef_, dummies.fit(table).coef_[:2])


@pytest.mark.parametrize("l1_ratio", [0, 0.5])
def test_one_large_factor_is_shrunk_and_the_rest_left_free(l1_ratio):
    table = make_table(30_000)[["size", "colour", "y"]].assign(shop=np.arange(30_000) % 5000)
    model = GLM("binomial", alpha=1e-4, l1_ratio=l1_ratio, categorical=["shop"], tol=1e-6)
    model.set_params(penalty_factor={"size": 0, "colour": 0}).fit(table, "y")
    shops = sparse.csr_array((np.ones(30_000), (np.arange(30_000), table.shop)))
    free = sparse.csr_array(design(table.assign(count=0, flag=0))[:, [0, 1, 3, 4]])
    X = sparse.hstack([free, shops], "csr")
    residuals, strengths = model.predict(table) - table.y, 1e-4 * (np.arange(5004) > 3)
    assert violation(X, residuals, coefficients(model), strengths, l1_ratio) < 1e-7


@pytest.mark.parametrize("l1_ratio", [0, 1])
def test_several_classes(l1_ratio, tmp_path):
    X = TABLE[["size", "count", "y"]]
    model = LogisticRegression(0.2, l1_ratio=l1_ratio, penalty_factor={"size": 0, "y": 2})
    model.fit(X, TABLE.colour).save(tmp_path / "m.json")
    model = parerm.load(tmp_path / "m.json")
    residuals = model.predict_proba(X) - pd.get_dummies(TABLE.colour).to_numpy()
    coef, strengths = np.vstack([model.intercept_, model.coef_.T]), np.c_[[0, 0, 1, 2]] / 300
    assert violation(np.c_[np.ones(1500), X], residuals, coef, strengths, l1_ratio) < 1e-8
    assert model.coef_[:, 0].sum() == pytest.approx(0, abs=1e-12)


@pytest.mark.parametrize("formula", [None, "y ~ size + colour + count + flag"])
def test_an_unpenalised_factor_has_a_baseline(formula):
    model = GLM("binomial", alpha=1e9, penalty_factor={"colour": 0}, formula=formula)
    found = model.fit(TABLE, None if formula else "y").coef_table(of="penalised")
    expected = GLM("binomial", formula="y ~ colour").fit(TABLE).coef_table(of="penalised")
    assert_allclose(found.loc[expected.index], expected, rtol=1e-5)
    assert "colour = 0" in str(model.summary())


def test_names_in_a_formula():
    model = GLM(formula="y ~ ns(size, df=2) + log(count + 1) + C(flag) * colour", alpha=1e12)
    given = {"size": 0, "log(count + 1)": 0, "C(flag)": 0, "colour:flag": 1e-12}
    estimates = model.set_params(penalty_factor=given).fit(TABLE).coef_table().estimate
    shrunk = estimates.index[estimates.abs() < 1e-10].tolist()
    assert shrunk == ["colour[blue]", "colour[green]", "colour[red]"]
    assert len(estimates) == 1 + 2 + 1 + 1 + 3 + 6


def test_a_path_begins_where_the_penalised_terms_vanish():
    model = GLM("binomial", l1_ratio=1.0, penalty_factor=GIVEN, tol=1e-5)
    path = model.path(TABLE, "y", alphas=8)
    for alpha, coef in path.iterrows():
        assert logistic_violation(TABLE, coef.to_numpy(), alpha, 1.0) < 1e-6
    assert not model.set_params(alpha=path.index[0]).fit(TABLE, "y").coef_[FACTORS[1:] > 0].any()
    assert model.set_params(alpha=0.99 * path.index[0]).fit(TABLE, "y").coef_[FACTORS[1:] > 0].any()


def test_cross_validation():
    options = {"penalty_factor": GIVEN, "tol": 1e-5}
    model = GLMCV("binomial", alphas=[1.0, 0.01], cv=KFold(3), **options).fit(TABLE, "y")
    for alpha, found in model.cv_results_.mean_loss.items():
        losses = []
        for train, test in KFold(3).split(TABLE):
            fit = GLM("binomial", alpha=alpha, **options).fit(TABLE.iloc[train], "y")
            losses.append(-np.log(np.abs(1 - TABLE.y[test] - fit.predict(TABLE.iloc[test]))))
        assert found == pytest.approx(np.mean(losses))
    assert logistic_violation(TABLE, coefficients(model), model.alpha_, 0.0) < 1e-8


@pytest.mark.parametrize(
    ("column", "warning", "fault"),
    [
        (2 * TABLE["size"], parerm.CollinearityWarning, "combinations"),
        (TABLE.y * (TABLE.index < 30), parerm.SeparationWarning, "perfectly"),
    ],
)
def test_unpenalised_terms_without_an_estimate(column, warning, fault):
    table = TABLE.assign(bad=column)
    model = GLM("binomial", alpha=0.01, penalty_factor={"size": 0, "bad": 0})
    with pytest.warns(warning, match='"bad"'):
        model.fit(table, "y")
    for other in (
        model.set_params(l1_ratio=1),
        GLMCV("binomial", penalty_factor={"size": 0, "bad": 0}),
    ):
        with pytest.raises(ValueError, match=f'"bad" have a penalty_factor of 0 and .*{fault}'):
            other.fit(table, "y")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"sise": 0}, 'penalty_factor.*Did you mean "size"'),
        ({"y": 0}, "penalty_factor"),
        ({"colour[pink]": 0}, "no term of the model"),
        ({"intercept": 1}, "never penalised"),
        ({"size": -1}, "0 or more"),
        ([0, 1], "must be a dict"),
        (dict.fromkeys(["size", "colour", "count", "flag"], 0), "nothing is penalised"),
    ],
)
def test_refusals(given, message):
    with pytest.raises((ValueError, TypeError), match=message):
        GLM(alpha=1.0, penalty_factor=given).fit(TABLE, "y")


def test_without_a_penalty_it_is_warned_of():
    with pytest.warns(UserWarning, match="penalty_factor has no effect"):
        GLM(penalty_factor={"size": 0}).fit(TABLE, "y")


def test_from_the_command_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    TABLE.to_parquet("rows.parquet")
    options = {"formula": "y ~ ns(size, df=3) + count", "alpha": 1.0}
    fit = ["fit", "rows.parquet", "--formula", options["formula"], "--alpha", "1"]
    result = CliRunner().invoke(
        main, [*fit, "--penalty-factor", "ns(size, df=3)=0", "--output", "m"]
    )
    assert result.exit_code == 0, result.stderr
    expected = GLM(penalty_factor={"size": 0}, **options).fit(TABLE)
    assert_allclose(parerm.load("m").predict(TABLE), expected.predict(TABLE))
    assert CliRunner().invoke(main, [*fit, "--penalty-factor", "count=none"]).exit_code == 2
