"""Averaging, ADMM and ``compare`` above 4,096 terms."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, sparse
from sklearn import linear_model
from sklearn.preprocessing import OneHotEncoder

from parerm import GLM, AveragingWarning, LogisticRegression, compare
from parerm._fitting import solving
from parerm._solvers.route import Route, Steps
from tests.support import click_log, coefficients

LOG = click_log(24_000)
X, y = LOG[["user", "ad", "campaign", "slot"]], LOG.click
DUMMIES = sparse.csr_array(OneHotEncoder().fit_transform(X))


def exact(rows, C):
    model = linear_model.LogisticRegression(C=C, solver="newton-cg", tol=1e-10)
    return coefficients(model.fit(DUMMIES[rows], y[rows]))


def test_the_average_is_that_of_the_shards_own_fits():
    with pytest.warns(AveragingWarning, match="standard errors from the pooled fit"):
        model = LogisticRegression(method="average", n_shards=3, shuffle=False).fit(X, y)
    own = [exact(slice(start, start + 8000), C=3.0) for start in (0, 8000, 16_000)]
    assert_allclose(coefficients(model), np.mean(own, axis=0), atol=1e-3)
    assert model.report_.converged
    assert model.report_.rounds <= 4


def test_one_shards_average_is_known_to_be_near():
    assert LogisticRegression(method="average", n_shards=1).fit(X, y).report_.distance <= 0.01


@pytest.mark.parametrize("alpha", [1e-3, 5e-5])
def test_an_averages_distance_is_near_that_of_the_whole_sandwich(monkeypatch, alpha):
    monkeypatch.setattr(solving, "choose_route", lambda *_: Route(steps=Steps.NEWTON_CG))
    ids = LOG[["campaign", "advertiser", "slot"]]
    model = GLM("binomial", alpha=alpha, method="average", n_shards=8, cov_type=None)
    with pytest.warns(AveragingWarning):
        model.fit(ids, y)
    dummies = OneHotEncoder(sparse_output=False).fit_transform(ids)
    scores = np.c_[np.ones(len(y)), dummies] * (model.predict(ids) - y).to_numpy()[:, None]
    gradient = scores.sum(axis=0) + len(y) * alpha * np.append(0.0, model.coef_)
    expected = np.sqrt(gradient @ linalg.pinvh(np.cov(scores.T) * len(y), rtol=1e-10) @ gradient)
    assert 0.5 < model.report_.distance / expected < 2.0


def test_admm_reaches_the_pooled_fit():
    model = LogisticRegression(method="admm", n_shards=3).fit(X, y)
    assert_allclose(coefficients(model), exact(slice(None), C=1.0), atol=1e-3)
    assert model.n_iter_ <= 40


def test_compare_runs_every_method():
    table = compare(LogisticRegression(), X, y, n_shards=2).table.set_index("method")
    assert (table.failure == "").all()
    assert table.converged.all()
    assert table.distance[["refine", "admm"]].max() <= 0.01
    # Twice the gap in the summed objective is about the squared distance by the Hessian alone.
    least = np.sqrt(2 * len(y) * table.objective_gap["average"])
    assert 1 < 0.9 * least <= table.distance["average"] <= 10 * least
    assert np.isfinite(table.held_out_loss).all()


def test_what_no_shard_can_determine_is_refused():
    with pytest.raises(ValueError, match="Without a penalty"):
        GLM("binomial", method="average").fit(X, y)
    with pytest.raises(ValueError, match="whole Hessians"):
        LogisticRegression(method="debiased").fit(X, y)
    late = X.assign(late=1.0 * (X.index > 20_000))
    model = LogisticRegression(method="average", n_shards=2, shuffle=False)
    with pytest.raises(ValueError, match="late"):
        model.set_params(penalty_factor={"late": 0}).fit(late, y)
