import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from examples.flights import load_flights
from parerm import (
    GLM,
    CollinearityWarning,
    LinearRegression,
    PredictionWarning,
    SeparationWarning,
    StandardErrorWarning,
)
from tests.support import make_rows, make_table, pooled


def assert_matches(table, expected, tol=0.01):
    assert (abs(table.estimate - expected.coef) <= tol * expected.errors).all()
    assert_allclose(table.std_error, expected.errors, rtol=tol / 10)


@pytest.mark.parametrize("n_rows", [500, 200_000])
@pytest.mark.parametrize("family", ["binomial", "gaussian"])
def test_later_aliased_columns_are_dropped(family, n_rows):
    X, y = make_rows(n_rows, 4, family)
    X[:, 1] += 1e6
    frame = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "sum": 0.3 * X[:, 0] + 0.7 * X[:, 1]})
    frame = frame.assign(c=X[:, 2], constant=0.1, zero=0.0, d=X[:, 3], again=X[:, 2])
    with pytest.warns(CollinearityWarning, match='"sum", "constant", "zero", "again"'):
        model = GLM(family, n_shards=3, cov_type="HC0").fit(frame, y)
    table, aliased = model.coef_table(), ["sum", "constant", "zero", "again"]
    assert table.loc[aliased].isna().all(axis=None)
    assert model.covariance_.loc[aliased].isna().all(axis=None)
    assert (model.coef_[[2, 4, 5, 7]] == 0).all()
    assert_matches(table.drop(aliased), pooled(X, y, family))


def test_collinearity_in_single_precision():
    X, y = make_rows(500, 2, "gaussian")
    X = (X + 100).astype(np.float32)
    with pytest.warns(CollinearityWarning, match='"x2"'):
        LinearRegression().fit(np.column_stack([X, X[:, 0] + X[:, 1]]), y)


def test_more_columns_than_rows():
    X, y = make_rows(6, 9, "gaussian")
    with pytest.warns(CollinearityWarning, match='4 collinear terms: "x5", "x6", "x7", "x8"'):
        model = LinearRegression().fit(X, y)
    assert model.coef_table().std_error.isna().all()
    assert_allclose(model.predict(X), y)


def test_a_penalty_needs_no_diagnosis():
    X, y = make_rows(500, 2)
    X = np.column_stack([X, X.sum(axis=1), y])
    model = GLM("binomial", alpha=1e-7, cov_type="HC0").fit(X, y)
    assert_matches(model.coef_table(), pooled(X, y, alpha=1e-7), tol=1e-4)


@pytest.mark.parametrize("tol", [1e-8, 0.01, 2.0])
@pytest.mark.parametrize(("n_rows", "cov_type"), [(500, "HC0"), (200_000, "HC0"), (200_000, None)])
def test_a_dummy_whose_rows_are_all_positive(n_rows, cov_type, tol):
    X, y = make_rows(n_rows, 6)
    dummy = np.isin(np.arange(n_rows), np.flatnonzero(y)[:5])
    with pytest.warns(SeparationWarning, match='1 term cannot be estimated: "x6"'):
        model = GLM("binomial", n_shards=4, tol=tol, cov_type=cov_type).fit(np.c_[X, dummy], y)
    table, expected = model.coef_table(), pooled(X[~dummy], y[~dummy])
    assert model.report_.converged
    assert model.report_.rounds <= 25
    assert table.loc["x6", "std_error":].isna().all()
    assert (abs(table.estimate[:-1] - expected.coef) <= 1e-5 * expected.errors).all()
    assert cov_type is None or np.allclose(table.std_error[:-1], expected.errors, rtol=1e-6)
    with pytest.warns(PredictionWarning, match="of 5 rows"):
        assert (model.predict(np.c_[X, dummy][dummy]) > 1 - 1e-7).all()


@pytest.mark.parametrize("n_rows", [1500, 200_000])
def test_a_separated_baseline_points_to_reference(n_rows):
    table = make_table(n_rows)
    table.loc[:19, ["colour", "y"]] = ["amber", 0]
    with pytest.warns(SeparationWarning, match='baseline "amber" of column "colour".*reference='):
        first = GLM("binomial", n_shards=3, cov_type="HC0").fit(table, "y").coef_table()
    with pytest.warns(SeparationWarning, match=r'1 term cannot be estimated: "colour\[amber\]"'):
        second = (
            GLM("binomial", reference={"colour": "blue"}, cov_type="HC0")
            .fit(table, "y")
            .coef_table()
        )
    rest, numbers = (
        GLM("binomial", tol=1e-8, cov_type="HC0").fit(table[20:], "y").coef_table(),
        ["size", "count"],
    )
    assert first.std_error.dropna().index.tolist() == [*numbers, "flag"]
    assert_allclose(first.loc[numbers].iloc[:, :2], rest.loc[numbers].iloc[:, :2], rtol=1e-6)
    assert_allclose(second.drop("colour[amber]").iloc[:, :2], rest.iloc[:, :2], rtol=1e-6)


@pytest.mark.parametrize("seed", range(6))
def test_complete_separation_stops_promptly(seed):
    X, _ = make_rows((40, 2000, 100_000)[seed % 3], 5, seed=seed)
    eta = X @ (np.random.default_rng(seed).normal(size=5) / X.std(axis=0))
    y = eta > np.median(eta)
    with pytest.warns(SeparationWarning, match="Complete separation"):
        model = GLM("binomial", n_shards=3).fit(X, y)
    assert model.coef_table().std_error.isna().all()
    with pytest.warns(PredictionWarning, match=f"of {len(y):,} rows"):
        assert_allclose(model.predict(X), y, atol=1e-6)
    assert model.n_iter_ <= 25


def test_separation_along_a_combination_of_columns():
    X, y = make_rows(3000, 3)
    gap = np.where(np.arange(3000) < 40, (2 * y - 1) * np.abs(X[:, 0]), 0.0)
    with pytest.warns(SeparationWarning, match='2 terms cannot be estimated: "x1", "x3"'):
        table = (
            GLM("binomial", cov_type="HC0").fit(np.column_stack([X, X[:, 1] + gap]), y).coef_table()
        )
    expected = pooled(X[40:], y[40:])
    assert_allclose(table.estimate.iloc[[0, 1, 3]], expected.coef[[0, 1, 3]], rtol=1e-6)
    assert_allclose(table.std_error.iloc[[0, 1, 3]], expected.errors[[0, 1, 3]], rtol=1e-6)


@pytest.mark.parametrize("oddity", ["strong effect", "outlier"])
def test_saturated_rows_alone_are_no_separation(oddity):
    X, y = make_rows(3000, 2)
    if oddity == "outlier":
        X[0, 0], y[0] = 1e9, pooled(X, y).coef[1] > 0
        expected = pooled(X[1:], y[1:])
    else:
        y = 1.0 * (X[:, 1] + np.random.default_rng(1).logistic(size=3000) / 10 > X[:, 1].mean())
        expected = pooled(X, y)
    assert_matches(GLM("binomial", cov_type="HC0").fit(X, y).coef_table(), expected, tol=1e-5)


def test_a_level_with_one_row_converges_in_least_squares():
    table = make_table()
    table.loc[0, "colour"] = "violet"
    with pytest.warns(StandardErrorWarning, match="violet"):
        assert LinearRegression(tol=1e-8).fit(table, "size").report_.distance <= 1e-8


def test_the_destination_with_one_flight():
    flights = load_flights()[["late", "hour", "carrier", "dest"]]
    model = GLM("binomial", missing="drop", n_shards=4, cov_type="HC0")
    with pytest.warns(SeparationWarning, match=r'1 term cannot be estimated: "dest\[LEX\]"'):
        table = model.fit(flights, "late").coef_table()
    assert (model.report_.n_rows, model.report_.n_dropped) == (327_346, 9_430)
    rest = model.set_params(tol=1e-6).fit(flights[flights.dest != "LEX"], "late").coef_table()
    assert_allclose(table.drop("dest[LEX]").iloc[:, :2], rest.iloc[:, :2], atol=1e-6)
