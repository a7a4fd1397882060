"""Least squares with several targets, against scikit-learn's."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from sklearn import linear_model

import parerm
from tests.many.shops import assert_same_model, shops

TABLE = shops(n_shops=1)
X, Y = TABLE[["x", "z"]].to_numpy(), TABLE[["amount", "size", "count"]].to_numpy()


@pytest.mark.parametrize("n_targets", [1, 3])
@pytest.mark.parametrize("name", ["LinearRegression", "Ridge"])
def test_as_scikit_learn(name, n_targets, tmp_path):
    y, w = Y[:, :n_targets], TABLE["w"].to_numpy()
    ours, theirs = (getattr(home, name)().fit(X, y, w) for home in (parerm, linear_model))
    ours.save(tmp_path / "model.json")
    for model in (ours, parerm.load(tmp_path / "model.json")):
        assert type(model) is type(ours)
        np.testing.assert_allclose(model.coef_, theirs.coef_, strict=True)
        np.testing.assert_allclose(model.intercept_, theirs.intercept_, strict=True)
        np.testing.assert_allclose(model.predict(X), theirs.predict(X), strict=True)
        assert model.score(X, y, w) == pytest.approx(theirs.score(X, y, w))
    assert ours.fit(X, y[:, 0]).predict(X).shape == (len(X),)
    assert not hasattr(ours, "estimators_")


def test_each_target_has_its_own_inference():
    table, targets = TABLE[["x", "kind", "amount", "size"]], ["amount", "size"]
    model = parerm.LinearRegression().fit(table, targets)
    own = parerm.LinearRegression().fit(table.drop(columns="amount"), "size")
    assert_same_model(model.estimators_[1], own)
    pd.testing.assert_frame_equal(model.coef_table().loc["size"], own.coef_table())
    assert model.score(table) == model.score(table, table[targets[::-1]])
    assert not hasattr(model, "covariance_")
    with pytest.raises(ValueError, match="estimators_"):
        model.summary()
    with pytest.raises(ValueError, match="fitted on 2 targets"):
        model.score(table, "size")


def test_lazy_rows_batches_and_assigned_coefficients():
    expected = linear_model.Ridge().fit(X, Y)
    lazy = da.from_array(X, chunks=70)
    model = parerm.Ridge().fit(lazy, da.from_array(Y, chunks=70))
    np.testing.assert_allclose(model.predict(lazy).compute(), expected.predict(X))
    model = parerm.Ridge().partial_fit(X[:120], Y[:120]).partial_fit(X[120:], Y[120:])
    np.testing.assert_allclose(model.coef_, expected.coef_)
    model.coef_[1] = 0.0
    np.testing.assert_allclose(model.predict(X)[:, 1], model.intercept_[1])


def test_a_missing_target_is_refused_or_dropped_as_the_estimator_says():
    y = Y.copy()
    y[7, 2] = np.nan
    with pytest.raises(ValueError, match='For target "2": Row 7, y'):
        parerm.Ridge().fit(X, y)
    models = parerm.Ridge(missing="drop").fit(X, y).estimators_
    assert [model.report_.n_dropped for model in models] == [0, 0, 1]
