import threading

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose
from sklearn import linear_model

from parerm import GLM, AveragingWarning, CollinearityWarning, LogisticRegression, Ridge
from parerm._solvers import average
from tests.support import coefficients, make_rows, make_table, pooled

ignore_distance = pytest.mark.filterwarnings("ignore::parerm.AveragingWarning")


def tight_logistic(C):
    return linear_model.LogisticRegression(C=C, solver="newton-cholesky", tol=1e-13)


@ignore_distance
@pytest.mark.parametrize("C", [np.inf, 0.05])
@pytest.mark.parametrize(("n_rows", "n_shards"), [(1001, 4), (400_001, 2)])
def test_equals_the_mean_of_independent_fits(n_rows, n_shards, C):
    X, y = make_rows(n_rows, 6)
    weights = np.random.default_rng(0).lognormal(size=n_rows)
    shards = np.array_split(np.arange(n_rows), n_shards)
    shares = np.array([weights[rows].sum() for rows in shards]) / weights.sum()
    fits = [
        coefficients(tight_logistic(C / share).fit(X[rows], y[rows], weights[rows]))
        for rows, share in zip(shards, shares, strict=True)
    ]
    model = LogisticRegression(C, method="average", n_shards=n_shards, shuffle=False, tol=1e-8)
    assert_allclose(coefficients(model.fit(X, y, weights)), shares @ fits, rtol=1e-7)
    assert model.report_.converged

    model.set_params(tol=0.01).fit(X, y, weights)
    assert (abs(coefficients(model) - shares @ fits) <= 0.01 * model.coef_table().std_error).all()


@ignore_distance
def test_shards_of_180_and_20_rows_are_weighted_by_size():
    X, y = make_rows(200, 3, "gaussian")
    big = linear_model.Ridge(alpha=9.0).fit(X[:180], y[:180])
    small = linear_model.Ridge(alpha=1.0).fit(X[180:], y[180:])
    model = Ridge(alpha=10.0, method="average").fit(da.from_array(X, chunks=((180, 20), 3)), y)
    assert_allclose(coefficients(model), 0.9 * coefficients(big) + 0.1 * coefficients(small))


@ignore_distance
@pytest.mark.parametrize("cov_type", ["HC0", None])
@pytest.mark.parametrize(("n_rows", "n_shards"), [(20_000, 4), (20_000, 40), (200_000, 16)])
def test_the_distance_is_the_true_one(n_rows, n_shards, cov_type):
    X, y = make_rows(n_rows, 10)
    model = GLM("binomial", method="average", n_shards=n_shards, cov_type=cov_type).fit(X, y)
    truth = pooled(X, y).distance(model)
    assert 0.02 < truth < 2
    assert model.report_.distance == pytest.approx(truth, rel=0.05)


@ignore_distance
def test_scipy_solves_every_shard(monkeypatch):
    solved, minimize = {}, scipy.optimize.minimize
    X, y = make_rows()

    def spy(*args, **options):
        solved[inside.shard.target.tobytes()] = options["method"]
        return minimize(*args, **options)

    def fit_shard(shard, *arguments):
        inside.shard = shard
        return original(shard, *arguments)

    inside, original = threading.local(), average.fit_shard
    monkeypatch.setattr(scipy.optimize, "minimize", spy)
    monkeypatch.setattr(average, "fit_shard", fit_shard)
    GLM("binomial", method="average", n_shards=5, shuffle=False).fit(X, y)
    assert solved == {part.tobytes(): "L-BFGS-B" for part in np.array_split(y, 5)}


def test_small_shards_are_named_as_the_cause():
    with pytest.warns(AveragingWarning, match="too small.*fewer shards.*refine"):
        GLM("binomial", method="average", n_shards=40).fit(*make_rows(6000, 10))


@pytest.mark.parametrize("lazy", [False, True])
def test_ordered_rows_are_named_as_the_cause_and_shuffling_mends_it(lazy, anywhere):
    X, y = make_rows(8000, 3)
    order = np.argsort(y + np.random.default_rng(5).normal(size=len(y)))
    X, y = X[order], y[order]
    expected = pooled(X, y)
    if lazy:
        X, y = da.from_array(X, chunks=(2000, 3)), da.from_array(y, chunks=3000)
    with pytest.warns(AveragingWarning, match="sorted.*shuffle=True"):
        GLM("binomial", method="average", n_shards=4, shuffle=False).fit(X, y)
    model = GLM("binomial", method="average", n_shards=4, shuffle=True).fit(X, y)
    assert model.report_.n_rows == 8000
    assert expected.distance(model) < 0.3


def test_the_seed_decides_the_shuffle():
    X, y = make_rows(8000, 3)
    first, again, other = (
        GLM("binomial", method="average", n_shards=3, random_state=seed).fit(X, y).coef_
        for seed in (1, 1, 2)
    )
    assert (first == again).all()
    assert (first != other).all()


@pytest.mark.parametrize("C", [np.inf, 1.0])
def test_a_shard_with_one_label_is_an_error(C, anywhere):
    table = make_table().sort_values("y").replace({"y": {0: "no", 1: "yes"}})
    model = LogisticRegression(C, method="average", n_shards=4, shuffle=False)
    with pytest.raises(ValueError, match=r'shard 0 of 4.*one label only, "no".*shuffle=True'):
        model.fit(table, "y")


@pytest.mark.parametrize("level", ["blue", "red"])
def test_a_shard_without_a_level_is_an_error(level):
    table = make_table()
    table.loc[1000:, "colour"] = table.colour[1000:].replace(level, "green")
    with pytest.raises(ValueError, match=rf"shard 2 of 3.*absent.*colour\[{level}\].*refine"):
        GLM("binomial", method="average").fit(dd.from_pandas(table, npartitions=3), "y")


def test_a_separated_shard_is_an_error():
    X, y = make_rows(400, 2)
    y[200:] = X[200:, 1] > np.median(X[:, 1])
    with pytest.raises(ValueError, match=r"shard 1 of 2.*separated.*x1.*penalty"):
        GLM("binomial", method="average", n_shards=2, shuffle=False).fit(X, y)


def test_collinearity_is_judged_on_all_rows():
    X, y = make_rows(6000, 3)
    model = GLM("binomial", method="average", n_shards=2)
    expected = coefficients(model.fit(X, y))
    with pytest.warns(CollinearityWarning, match='"x3"'):
        model.fit(np.column_stack([X, X[:, 0] - X[:, 1]]), y)
    assert_allclose(coefficients(model), [*expected, 0.0], rtol=1e-4)
