import dask.dataframe as dd
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import linear_model
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GroupKFold, KFold

from parerm import GLM, GLMCV
from tests.solvers.test_sparse import make_sparse
from tests.support import coefficients, make_rows, make_table


@pytest.mark.parametrize("n_rows", [300, 100_000])
@pytest.mark.parametrize("l1_ratio", [1.0, 0.5])
def test_the_path_equals_scikit_learn(n_rows, l1_ratio):
    X, y = make_rows(n_rows, 12, "gaussian")
    path = GLM(l1_ratio=l1_ratio, tol=1e-7, n_shards=3).path(X, y, alphas=20)
    centred, alphas = X - X.mean(axis=0), path.index.to_numpy()
    options = {"l1_ratio": l1_ratio, "alphas": alphas, "tol": 1e-14, "max_iter": 10**6}
    expected = linear_model.enet_path(centred, y - y.mean(), **options)[1].T
    slopes = path.drop(columns="intercept")
    assert_allclose(slopes, expected, atol=1e-6)
    assert_array_equal(slopes == 0, expected == 0)
    assert_allclose(path.intercept, y.mean() - expected @ X.mean(axis=0), atol=1e-6)
    assert not slopes.iloc[0].any()
    assert slopes.iloc[1].any()


@pytest.mark.parametrize("family", ["binomial", "multinomial", "poisson"])
def test_each_row_of_the_path_is_that_alphas_fit(family):
    table = make_table()
    target = {"binomial": "y", "multinomial": "colour", "poisson": "count"}[family]
    model = GLM(family, l1_ratio=0.5, tol=1e-7, n_shards=2)
    for alpha, row in model.path(table, target, "flag", alphas=[0.001, 0.1, 0.01]).iterrows():
        model.set_params(alpha=alpha).fit(table, target, "flag")
        expected = np.column_stack([np.ravel(model.intercept_), np.atleast_2d(model.coef_)])
        assert_allclose(row, expected.ravel(), atol=1e-6)


def test_a_wide_path():
    X, y = make_sparse(3000, 3000, 8)
    model = GLM("binomial", l1_ratio=1.0, tol=1e-5, max_iter=400)
    path = model.path(X, y, alphas=[1e-2, 3e-3, 1e-3])
    assert_allclose(path.iloc[-1], coefficients(model.set_params(alpha=1e-3).fit(X, y)), atol=1e-4)


def test_cross_validation_equals_scikit_learn_on_the_same_folds():
    X, y = make_rows(400, 15, "gaussian")
    splits = KFold(4, shuffle=True, random_state=0)
    model = GLMCV(l1_ratio=0.8, alphas=15, cv=splits, tol=1e-7, n_shards=3).fit(X, y)
    options = {"alphas": model.alphas_, "cv": splits, "tol": 1e-13, "max_iter": 10**6}
    theirs = linear_model.ElasticNetCV(l1_ratio=0.8, **options).fit(X, y)
    assert_allclose(2 * model.cv_results_.mean_loss, theirs.mse_path_.mean(axis=1), rtol=1e-6)
    assert model.alpha_ == theirs.alpha_
    assert_allclose(coefficients(model), coefficients(theirs), atol=1e-7)


def test_folds_and_alphas_share_each_read(anywhere):
    lazy = dd.from_pandas(make_table(), npartitions=3)
    model = GLMCV("binomial", alphas=30, cv=5, cache=False).fit(lazy, "y")
    assert model.report_.data_reads <= 25
    refit = GLM("binomial", alpha=model.alpha_).fit(lazy, "y")
    assert_allclose(model.coef_table().std_error, refit.coef_table().std_error, rtol=1e-3)
    assert "the best of 30 on 5 folds" in str(model.summary())


def test_clusters_are_held_out_whole():
    X, y = np.random.default_rng(0).normal(size=(60, 40)), np.random.default_rng(1).normal(size=60)
    X, y, clusters = np.tile(X, (10, 1)), np.tile(y, 10), np.tile(np.arange(60), 10)
    model = GLMCV(l1_ratio=1.0, alphas=[1.0, 0.003], n_shards=3)
    assert model.fit(X, y).alpha_ == 0.003
    assert model.fit(X, y, clusters=clusters).alpha_ == 1.0
    with pytest.raises(ValueError, match="too few rows or clusters"):
        model.fit(X, y, clusters=clusters % 3)


def test_a_path_that_does_not_converge_warns():
    with pytest.warns(ConvergenceWarning, match="of 5 alphas"):
        GLM("binomial", l1_ratio=1.0, max_iter=1, tol=1e-9).path(*make_rows(), alphas=5)


@pytest.mark.parametrize("options", [{"alphas": [1.0, 0.0]}, {"alphas": 1}, {"cv": 1}, {"cv": []}])
def test_bad_options(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        GLMCV(**options).fit(*make_rows())


@pytest.mark.parametrize("cv", [5, GroupKFold(5)])
def test_five_clusters_fill_five_folds(cv):
    X, y = make_rows(300, 2, "gaussian")
    model = GLMCV(cv=cv, alphas=[1e9], cov_type=None, n_shards=3).fit(
        X, y, clusters=np.arange(300) % 5
    )
    by_cluster = y.reshape(60, 5)
    others = (y.sum() - by_cluster.sum(axis=0)) / 240
    assert_allclose(model.cv_results_.mean_loss, np.mean((by_cluster - others) ** 2) / 2, rtol=1e-6)
