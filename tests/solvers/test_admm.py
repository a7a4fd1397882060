import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.exceptions import ConvergenceWarning

from parerm import GLM, CollinearityWarning, SeparationWarning
from tests.support import coefficients, make_rows, pooled


@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize("family", ["binomial", "gaussian"])
@pytest.mark.parametrize(("n_rows", "n_columns"), [(3000, 6), (20_000, 20), (50_000, 20)])
def test_sixteen_shards_need_at_most_30_iterations(n_rows, n_columns, family, is_sorted):
    X, y = make_rows(n_rows, n_columns, family)
    order = np.argsort(y) if is_sorted else slice(None)
    model = GLM(family, method="admm", n_shards=16, cov_type="HC0").fit(X[order], y[order])
    expected = pooled(X, y, family)
    assert model.n_iter_ <= 30
    assert expected.distance(model) <= 0.01
    assert model.report_.distance == pytest.approx(expected.distance(model), rel=0.02)
    assert_allclose(model.coef_table().std_error, expected.errors, rtol=1e-3)


def test_weights_offsets_and_a_penalty(anywhere):
    X, y = make_rows()
    weights, offset = np.random.default_rng(5).lognormal(size=(2, len(y)))
    weights[:500] = 0
    model = GLM("binomial", alpha=0.01, method="admm", n_shards=4, tol=1e-7)
    report = model.fit(X, y, weights, offset=offset).report_
    assert pooled(X, y, "binomial", weights, offset, 0.01).distance(model) <= 1e-7
    for residuals in (report.primal_residuals, report.dual_residuals):
        assert len(residuals) == model.n_iter_
        assert residuals[-1] < 1e-5 * residuals[0]
    assert GLM("binomial").fit(X, y).report_.primal_residuals is None


def test_a_number_for_rho_gives_the_textbook_iteration():
    X, y = make_rows(400, 3, "gaussian")
    design, rho, shards = np.c_[np.ones(400), X], 0.5, np.arange(400).reshape(4, 100)
    consensus, duals = np.array([y.mean(), 0, 0, 0]), np.zeros((4, 4))
    for _ in range(20):
        local = [
            np.linalg.solve(
                design[rows].T @ design[rows] / 100 + rho * np.eye(4),
                y[rows] @ design[rows] / 100 + rho * (consensus - dual),
            )
            for rows, dual in zip(shards, duals, strict=True)
        ]
        previous, consensus = consensus, np.mean(local + duals, axis=0)
        duals += local - consensus
    dual_residual = rho * np.linalg.norm(consensus - previous)
    model = GLM(method="admm", admm_rho=rho, n_shards=4, max_iter=20)
    with pytest.warns(ConvergenceWarning, match="after 20 updates"):
        model.fit(X, y)
    # The local solves here are exact, and those of the method stop at 2% of their gradient.
    assert_allclose(coefficients(model), consensus, rtol=0.002)
    assert model.report_.dual_residuals[-1] == pytest.approx(dual_residual, rel=0.02)
    X = (X - X.mean(axis=0)) / X.std(axis=0)
    assert pooled(X, y, "gaussian").distance(model.set_params(max_iter=100).fit(X, y)) <= 0.01


def test_rho_is_not_ignored_by_another_method():
    with pytest.raises(ValueError, match='admm_rho needs method="admm"'):
        GLM(admm_rho=1.0).fit(*make_rows())


def test_collinearity_and_separation_are_diagnosed():
    X, y = make_rows(3000, 3)
    dummy = np.isin(np.arange(3000), np.flatnonzero(y)[:5])
    model = GLM("binomial", method="admm", n_shards=4)
    with pytest.warns(CollinearityWarning, match='"x3"'):
        model.fit(np.c_[X, X[:, 0] + X[:, 1]], y)
    assert_allclose(model.coef_table().std_error[:4], pooled(X, y).errors, rtol=1e-3)
    with pytest.warns(SeparationWarning, match='"x3"'):
        model.fit(np.c_[X, dummy], y)
    assert model.n_iter_ <= 30
    assert_allclose(
        model.coef_table().std_error[:4], pooled(X[~dummy], y[~dummy]).errors, rtol=1e-3
    )


def test_the_metric_is_sent_once_and_not_in_every_round():
    X, y = make_rows(30_000, 30)
    loose, tight = (GLM("binomial", method="admm", n_shards=4, tol=t).fit(X, y) for t in (1, 0.01))
    per_iteration = (tight.report_.bytes_sent - loose.report_.bytes_sent) / (
        tight.n_iter_ - loose.n_iter_
    )
    assert 0 < per_iteration < 4 * 8 * 31 * 10


@pytest.mark.parametrize("n_rows", [1500, 20_000])
def test_complete_separation_stops_it_promptly(n_rows):
    X, _ = make_rows(n_rows, 10)
    with pytest.warns(SeparationWarning, match="Complete"):
        model = GLM("binomial", method="admm", n_shards=2).fit(X, X[:, 0] > X[:, 0].mean())
    assert model.n_iter_ <= 30


def test_a_perfect_fit_converges():
    model = GLM("poisson", method="admm").fit(make_rows(300)[0], np.full(300, 2.0))
    assert_allclose(coefficients(model), [np.log(2), 0, 0, 0, 0], atol=1e-12)
