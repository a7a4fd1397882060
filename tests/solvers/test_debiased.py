import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit, softmax

import parerm
from parerm import GLM, AveragingWarning
from parerm.losses import Loss
from tests.support import coefficients, make_rows, pooled

ANY_DISTANCE = pytest.mark.filterwarnings("ignore::parerm.AveragingWarning")


class LogCosh(Loss):
    def value(self, y, eta):
        return np.logaddexp(eta - y, y - eta)

    def gradient(self, y, eta):
        return np.tanh(eta - y)

    def hessian(self, y, eta):
        return 1.0 - np.tanh(eta - y) ** 2


def draw(family, n_rows=12_800, n_columns=9, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n_rows, n_columns))
    eta = -0.5 + X.sum(axis=1) / np.sqrt(n_columns)
    if family == "multinomial":
        chances = softmax(np.outer(eta, [0, 2, -1]), axis=1).cumsum(axis=1)
        return X + 3, (rng.random((n_rows, 1)) > chances[:, :2]).sum(axis=1)
    y = {
        "binomial": lambda: rng.random(n_rows) < expit(2 * eta),
        "poisson": lambda: rng.negative_binomial(1, 1 / (1 + np.exp(eta / 2))),
        "gamma": lambda: rng.gamma(1, np.exp(eta)),
    }.get(family, lambda: eta + 3 * rng.exponential(size=n_rows))()
    return X + 3, y * 1.0


@pytest.mark.parametrize(
    "family", ["binomial", "poisson", "gamma", "multinomial", "huber", LogCosh()]
)
@ANY_DISTANCE
def test_it_removes_most_of_the_plain_averages_distance_in_as_many_rounds(family):
    X, y = draw(family)
    plain, debiased = (
        GLM(family, method=m, n_shards=64).fit(X, y) for m in ("average", "debiased")
    )
    assert debiased.report_.distance < 0.5 * plain.report_.distance
    assert debiased.report_.rounds == plain.report_.rounds
    assert debiased.report_.converged


@pytest.mark.parametrize("alpha", [0.0, 0.01])
@ANY_DISTANCE
def test_with_weights_offsets_and_ridge_it_nears_the_pooled_fit(alpha, anywhere):
    X, y = draw("binomial")
    rng = np.random.default_rng(1)
    weights, offset = rng.uniform(0.5, 1.5, len(y)) + y, rng.normal(0, 0.3, len(y))
    exact = pooled(X, y, "binomial", weights, offset, alpha)
    plain, debiased = (
        GLM("binomial", alpha=alpha, method=m, n_shards=32).fit(X, y, weights, offset=offset)
        for m in ("average", "debiased")
    )
    assert exact.distance(debiased) < min(0.45, 0.35 * exact.distance(plain))
    assert_allclose(debiased.report_.distance, exact.distance(debiased), rtol=0.05)


@pytest.mark.parametrize("alpha", [0.0, 0.5])
def test_least_squares_is_exact_in_any_order(alpha):
    X, y = make_rows(family="gaussian")
    order = np.argsort(y)
    model = GLM(alpha=alpha, method="debiased", n_shards=16, shuffle=False).fit(X[order], y[order])
    assert_allclose(coefficients(model), pooled(X, y, "gaussian", alpha=alpha).coef, rtol=1e-7)


def test_one_shard_is_the_pooled_fit():
    X, y = make_rows()
    assert pooled(X, y).distance(GLM("binomial", method="debiased", n_shards=1).fit(X, y)) < 0.01


def test_noise_over_many_terms_is_no_cause_for_a_warning():
    X, y = draw("binomial", 40_000, 39)
    model = GLM("binomial", method="debiased", n_shards=64).fit(X, y)
    assert model.report_.distance > 0.5
    assert "may not cover" not in str(model.summary())


def test_it_warns_when_the_shards_are_too_small():
    X, y = draw("poisson")
    with pytest.warns(AveragingWarning, match="debiased average of 256 shards.*too small"):
        model = GLM("poisson", method="debiased", n_shards=256).fit(X, y)
    assert "may not cover" in str(model.summary())


def test_it_says_that_it_cannot_mend_sorted_rows():
    X, y = draw("binomial")
    order = np.argsort(X[:, 0])
    with pytest.warns(AveragingWarning, match="sorted.*debiasing cannot mend"):
        GLM("binomial", method="debiased", n_shards=8, shuffle=False).fit(X[order, 1:], y[order])


def test_it_refuses_what_the_plain_average_does():
    X, y = draw("binomial")
    with pytest.raises(ValueError, match=r'"debiased" cannot take an L1'):
        GLM("binomial", alpha=0.1, l1_ratio=1.0, method="debiased").fit(X, y)
    with pytest.raises(ValueError, match=r"shard 0 of 4 .* one label only"):
        GLM("binomial", method="debiased", n_shards=4, shuffle=False).fit(X, np.sort(y))


def test_its_intervals_cover_where_the_plain_averages_do_not():
    study = parerm.coverage(
        GLM("binomial"), methods=["average", "debiased"], n_shards=64, n_replicates=40
    )
    plain, debiased = study.table.itertuples()
    assert plain.coverage_mean < 0.45
    assert 0.93 <= debiased.coverage_mean <= 0.97
    assert (plain.warned, debiased.held) == (1.0, True)
    assert debiased.warned < 0.1
