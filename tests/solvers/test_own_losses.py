"""A user's loss costs what the same built-in one does, and one with a kink is refused at once."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from parerm import GLM
from parerm.losses import Loss


def loss_of(value, gradient, hessian):
    methods = {"value": value, "gradient": gradient, "hessian": hessian}
    return type("Own", (Loss,), {name: staticmethod(f) for name, f in methods.items()})()


def variance(eta):
    return special.expit(eta) * special.expit(-eta)


LOGISTIC = loss_of(
    lambda y, eta: np.logaddexp(0, eta) - y * eta,
    lambda y, eta: special.expit(eta) - y,
    lambda y, eta: variance(eta),
)
OF_SIGNS = loss_of(
    lambda y, eta: np.logaddexp(0, -y * eta),
    lambda y, eta: -y * special.expit(-y * eta),
    lambda y, eta: variance(eta),
)
POISSON = loss_of(
    lambda y, eta: np.exp(eta) - y * eta, lambda y, eta: np.exp(eta) - y, lambda y, eta: np.exp(eta)
)
RNG = np.random.default_rng(0)
X = RNG.normal(size=(20_000, 5)) * [1, 10, 0.1, 1, 1]
ETA = X @ [1, 0.05, 0, -0.5, 0.3] + 1
LABELS, COUNTS = 1.0 * (RNG.random(len(X)) < special.expit(ETA)), RNG.poisson(np.exp(ETA / 2))


@pytest.mark.parametrize("method", ["admm", "average"])
@pytest.mark.parametrize(
    ("own", "y", "family", "plain_y"),
    [
        (LOGISTIC, LABELS, "binomial", LABELS),
        (OF_SIGNS, 2 * LABELS - 1, "binomial", LABELS),
        (POISSON, COUNTS, "poisson", COUNTS),
    ],
)
def test_the_counts_are_those_of_the_built_in_loss(own, y, family, plain_y, method):
    ours, theirs = (
        GLM(loss, method=method, n_shards=8).fit(X, target)
        for loss, target in ((own, y), (family, plain_y))
    )
    assert (ours.n_iter_, ours.report_.rounds) == (theirs.n_iter_, theirs.report_.rounds)
    assert_allclose(ours.coef_, theirs.coef_, atol=1e-4)


@pytest.mark.parametrize(
    ("value", "gradient", "curvature"),
    [
        (lambda y, e: np.maximum(0, 1 - y * e), lambda y, e: -y * (y * e < 1), 0.0),
        (lambda y, e: np.maximum(0.9 * (y - e), 0.1 * (e - y)), lambda y, e: (e > y) - 0.9, 0.0),
        (lambda y, e: abs(e - y) + (e - y) ** 2, lambda y, e: np.sign(e - y) + 2 * (e - y), 2.0),
        (
            lambda y, e: np.maximum(abs(e - y) - 500, 0),
            lambda y, e: np.sign(e - y) * (abs(e - y) > 500),
            0.0,
        ),
    ],
    ids=["hinge", "pinball", "absolute and squared", "insensitive"],
)
def test_a_kink_is_refused(value, gradient, curvature):
    loss = loss_of(value, gradient, lambda y, eta: np.full(len(y), curvature))
    with pytest.raises(ValueError, match="Own has a kink"):
        GLM(loss).fit(X, 2 * LABELS - 1)


def test_a_jump_in_the_curvature_is_no_kink():
    squared_hinge = loss_of(
        lambda y, eta: np.maximum(0, 1 - y * eta) ** 2,
        lambda y, eta: -2 * y * np.maximum(0, 1 - y * eta),
        lambda y, eta: 2.0 * (y * eta < 1),
    )
    y = 2 * LABELS - 1
    model = GLM(squared_hinge, tol=1e-6).fit(X, y)
    assert np.abs(squared_hinge.gradient(y, model.predict(X)) @ X).max() < 1e-2


def mills(y, eta):
    return np.exp(stats.norm.logpdf(eta) - special.log_ndtr(y * eta))


def test_rounding_far_out_is_no_kink():
    probit = loss_of(
        lambda y, eta: -special.log_ndtr(y * eta),
        lambda y, eta: -y * mills(y, eta),
        lambda y, eta: mills(y, eta) * (mills(y, eta) + y * eta),
    )
    expected = GLM("binomial", link="probit").fit(X, LABELS).coef_
    assert_allclose(GLM(probit).fit(X, 2 * LABELS - 1).coef_, expected, atol=1e-4)
