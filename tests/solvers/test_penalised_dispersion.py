"""The negative binomial's dispersion, estimated under an L1 penalty and along a path."""

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import optimize

from parerm import GLM
from parerm.losses import NegativeBinomial


def overdispersed(n_rows):
    rng = np.random.default_rng(5)
    X = rng.normal(size=(n_rows, 6)) + rng.normal(size=(n_rows, 1))
    return X, rng.poisson(rng.gamma(2.0, 0.5 * np.exp(0.5 + 0.4 * X[:, 0] - 0.2 * X[:, 1])))


def by_scipy(X, y, alpha):
    """The lasso's slopes as differences of positive parts, and the dispersion."""
    X, k = np.column_stack([np.ones(len(X)), X]), X.shape[1]
    likelihood = sm.NegativeBinomial(y, X)
    likelihood._transparams = False

    def objective(values):
        point = np.r_[values[0], values[2 : 2 + k] - values[2 + k :], values[1]]
        score = -likelihood.score(point) / len(y)
        gradient = np.r_[score[0], score[-1], alpha + score[1:-1], alpha - score[1:-1]]
        return alpha * values[2:].sum() - likelihood.loglike(point) / len(y), gradient

    bounds = [(None, None), (1e-3, None), *[(0, None)] * (2 * k)]
    start, options = np.r_[0.0, 1.0, np.zeros(2 * k)], {"ftol": 0.0, "gtol": 1e-10}
    end = optimize.minimize(objective, start, jac=True, bounds=bounds, options=options).x
    return end[2 : 2 + k] - end[2 + k :], end[1]


@pytest.mark.parametrize(("n_rows", "cache"), [(400, True), (20_000, False)])
def test_the_dispersion_is_estimated_under_an_l1_penalty(n_rows, cache):
    X, y = overdispersed(n_rows)
    model = GLM(NegativeBinomial("estimate"), alpha=0.08, l1_ratio=1.0, cache=cache, tol=1e-6)
    coef, dispersion = by_scipy(X, y, 0.08)
    assert model.fit(X, y).report_.converged
    assert_allclose(model.coef_, coef, atol=1e-6)
    assert ((model.coef_ == 0) == (coef == 0)).all()
    assert_allclose(model.family_.dispersion, dispersion, rtol=1e-5)


def test_a_path_estimates_the_dispersion_at_each_alpha():
    X, y = overdispersed(400)
    path = GLM(NegativeBinomial("estimate"), l1_ratio=1.0).path(X, y, alphas=5).iloc[:, 1:]
    assert_allclose(path, [by_scipy(X, y, alpha)[0] for alpha in path.index], atol=1e-6)
    assert not path.iloc[0].any()
    assert by_scipy(X, y, 0.99 * path.index[0])[0].any()
