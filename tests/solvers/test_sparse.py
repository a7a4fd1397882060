import warnings
from contextlib import nullcontext

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, special
from sklearn import linear_model

from parerm import (
    GLM,
    CollinearityWarning,
    LogisticRegression,
    PredictionWarning,
    Ridge,
    SeparationWarning,
    StandardErrorWarning,
)
from tests.support import coefficients, peak_bytes, pooled


def make_sparse(n_rows, n_columns, per_row, seed=0):
    """Rows whose columns' frequencies fall as 1 / rank, with a binary target."""
    rng = np.random.default_rng(seed)
    chances = 1 / np.arange(1, n_columns + 1)
    columns = rng.choice(n_columns, n_rows * per_row, p=chances / chances.sum()).astype(np.int32)
    starts = np.arange(n_rows + 1, dtype=np.int32) * per_row
    X = sparse.csr_array((rng.random(len(columns)), columns, starts), (n_rows, n_columns))
    X.sum_duplicates()
    return X, rng.random(n_rows) < special.expit(X @ rng.normal(size=n_columns))


def test_every_sparse_form_gives_the_dense_answer():
    rng = np.random.default_rng(0)
    dense = rng.normal(size=(6000, 20)) * (rng.random((6000, 20)) < 0.01)
    dense[:, 7], y = 0.0, rng.random(6000) < special.expit(dense.sum(axis=1))
    expected, X = pooled(np.delete(dense, 7, axis=1), y), sparse.csr_array(dense)
    halves = sparse.csr_array((X.data.repeat(2) / 2, X.indices.repeat(2), 2 * X.indptr), X.shape)
    lazy = da.from_array(dense, chunks=(2500, 20)).map_blocks(sparse.csr_matrix)
    frame = pd.DataFrame(dense).astype(pd.SparseDtype(float, 0.0))
    for rows in (X, X.tocsc(), sparse.coo_matrix(X), halves, lazy, frame):
        with pytest.warns(CollinearityWarning, match='"x?7"'):
            model = GLM("binomial", n_shards=3, cov_type="HC0").fit(rows, y)
        table = model.coef_table().dropna()
        assert_allclose(table.iloc[:, :2], np.c_[expected.coef, expected.errors], rtol=1e-8)
        with pytest.warns(PredictionWarning, match="lazy") if rows is lazy else nullcontext():
            assert_allclose(np.asarray(model.predict(rows)), model.predict(dense))


def test_a_missing_entry_is_located_or_dropped():
    X, y = make_sparse(300, 20, 3)
    X.data[X.indptr[250]] = np.nan
    with pytest.raises(ValueError, match=f'Row 250, column "x{X.indices[X.indptr[250]]}"'):
        Ridge().fit(X, y)
    assert Ridge(missing="drop").fit(X, y).report_.n_dropped == 1


def test_separation_on_sparse_rows():
    X, y = make_sparse(2000, 10, 3)
    dummy = sparse.csr_array(1.0 * np.isin(np.arange(2000), np.flatnonzero(y)[:4])[:, None])
    with pytest.warns(SeparationWarning, match='1 term cannot be estimated: "x10"'):
        GLM("binomial").fit(sparse.hstack([X, dummy]), y)


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("n_columns", [1100, 200_000])
def test_wide_fits_equal_scikit_learn(n_columns, fit_intercept):
    X, y = make_sparse(8000, n_columns, 12)
    theirs = linear_model.LogisticRegression(
        solver="newton-cg", tol=1e-12, fit_intercept=fit_intercept
    )
    ours = LogisticRegression(n_shards=2, tol=1e-6, max_iter=300, fit_intercept=fit_intercept)
    # Tests would take a second fit, without the penalty.
    assert peak_bytes(lambda: ours.set_params(cov_type=None).fit(X, y)) < 200e6
    if n_columns <= 4096:
        with warnings.catch_warnings(action="ignore", category=StandardErrorWarning):
            ours.set_params(cov_type="auto").fit(X, y)
    assert_allclose(coefficients(ours), coefficients(theirs.fit(X, y)), atol=1e-6)
    assert ours.report_.distance_is_estimate == (n_columns > 4096)


@pytest.mark.parametrize("method", ["refine", "admm"])
@pytest.mark.parametrize("l1_ratio", [1.0, 0.5])
def test_a_wide_lasso_has_the_same_zeros(l1_ratio, method):
    X, y = make_sparse(5000, 6000, 12)
    theirs = linear_model.ElasticNet(3e-4, l1_ratio=l1_ratio, tol=1e-13, max_iter=10**5).fit(X, y)
    ours = GLM(alpha=3e-4, l1_ratio=l1_ratio, method=method, n_shards=2, tol=1e-5, max_iter=1000)
    assert_allclose(coefficients(ours.fit(X, y)), coefficients(theirs), atol=1e-5)
    assert_array_equal(ours.coef_ == 0, theirs.coef_ == 0)
    assert np.count_nonzero(ours.coef_) > 30


def test_a_wide_multinomial_fit():
    X, y = make_sparse(3000, 2000, 8)
    y = y + (X[:, [0]].toarray().ravel() > 0.8) * 1
    theirs = linear_model.LogisticRegression(solver="newton-cg", tol=1e-12).fit(X, y)
    ours = LogisticRegression(tol=1e-5, max_iter=500).fit(X, y)
    assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), atol=1e-5)


def test_a_wide_covariance_is_refused_with_its_size():
    X, y = make_sparse(200, 200_000, 5)
    with pytest.raises(ValueError, match=r"200,001 would take 320\.0 GB"):
        Ridge(cov_type="HC0").fit(X, y)
    with pytest.raises(AttributeError, match=r"320\.0 GB"):
        _ = Ridge().fit(X, y).covariance_
    with pytest.raises(ValueError, match="debiased"):
        Ridge(method="debiased").fit(X, y)


def test_a_wide_fit_without_a_penalty_says_what_was_not_judged():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"level": np.arange(50_000) % 5000, "y": rng.normal(size=50_000)})
    with pytest.warns(UserWarning, match="not diagnosed"):
        model = GLM(categorical=["level"], tol=1e-4).fit(table, "y")
    assert_allclose(model.predict(table[:5000]), table.groupby("level").y.mean(), atol=1e-4)


@pytest.mark.parametrize(("seed", "difference"), [(0, 0.03), (4, 0.01)])
def test_a_wide_distance_allows_for_correlated_columns(seed, difference):
    rng = np.random.default_rng(seed)
    first = sparse.random_array((20_000, 2500), density=8 / 2500, rng=rng, format="csr")
    second = first.copy()
    second.data += difference * rng.normal(size=second.nnz)
    X = sparse.hstack([first, second], format="csr")
    y = X @ rng.normal(size=5000) + rng.normal(size=20_000)
    exact = linear_model.Ridge(1e-4, solver="sparse_cg", tol=1e-13).fit(X, y)
    # The noise has variance 1, so this is the distance in standard errors.
    assert np.linalg.norm(Ridge(1e-4, max_iter=800).fit(X, y).predict(X) - exact.predict(X)) < 0.01


@pytest.mark.parametrize("mean", [2000.0, 1e9])
@pytest.mark.parametrize(
    "options",
    [{}, {"alpha": 0.01, "l1_ratio": 1.0}, {"alpha": 0.01, "l1_ratio": 1.0, "method": "admm"}],
)
def test_a_full_column_with_a_large_mean_gives_the_dense_answer(options, mean):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(500, 3)) * (rng.random((500, 3)) < [1.0, 0.2, 0.2])
    y, model = X @ [0.5, -0.3, 0.2] + rng.normal(size=500), GLM(n_shards=4, tol=1e-4, **options)
    expected = model.fit(X, y).coef_
    assert_allclose(
        model.fit(sparse.csr_array(X + np.array([mean, 0, 0])), y).coef_, expected, atol=1e-4
    )
