"""One contract for every loss."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize

from examples.squared_hinge import SquaredHinge
from parerm import GLM, losses
from parerm.losses import _links as links
from parerm.losses._classes import _Proportion
from parerm.losses._family import family_of
from parerm.losses._ordinal import with_thresholds
from tests.support import coefficients

RNG = np.random.default_rng(0)
SHARES = np.r_[RNG.integers(0, 2, 30), RNG.random(10)]
COUNTS = RNG.poisson(1.5, 40).astype(float)
AMOUNTS = RNG.gamma(2.0, size=40)
CASES = [
    (losses.Gaussian(), AMOUNTS - 2),
    (losses.Huber(0.7), AMOUNTS - 2),
    (losses.Binomial(), SHARES),
    (losses.Probit(), SHARES),
    (losses.CLogLog(), SHARES),
    (losses.Poisson(), COUNTS),
    (losses.NegativeBinomial(0.4), COUNTS),
    (losses.Gamma(), AMOUNTS),
    (losses.Tweedie(1.0), COUNTS),
    (losses.Tweedie(1.3), COUNTS * AMOUNTS),
    (losses.Tweedie(2.0), AMOUNTS),
    (losses.SquaredHinge(), 1.0 * (COUNTS > 1)),
    (losses.Multinomial(), np.arange(40.0) % 3),
    (SquaredHinge(), 2.0 * (COUNTS > 1) - 1),
]
KINKED = [(losses.Quantile(0.3), AMOUNTS - 2), (losses.Hinge(), 1.0 * (COUNTS > 1))]
ORDERED = [
    (with_thresholds(kind(), [-1.0, 0.2, 0.5]), np.arange(40.0) % 4)
    for kind in (losses.OrderedLogit, losses.OrderedProbit)
]
every_smooth_loss = pytest.mark.parametrize(("loss", "y"), CASES, ids=lambda x: type(x).__name__)
every_loss = pytest.mark.parametrize(
    ("loss", "y"), CASES + KINKED + ORDERED, ids=lambda x: type(x).__name__
)


def predictors(loss, scale=2.0):
    shape = (40, 3) if isinstance(loss, losses.Multinomial) else 40
    return scale * np.random.default_rng(1).uniform(-1, 1, shape)


def test_every_public_loss_is_covered():
    assert {type(loss).__name__ for loss, _ in CASES + KINKED + ORDERED} >= set(losses.__all__) - {
        "Loss"
    }


@every_loss
def test_derivatives_are_those_of_the_value(loss, y):
    eta = predictors(loss)
    gradient = loss.gradient(y, eta).reshape(40, -1)
    hessian = loss.hessian(y, eta).reshape(40, gradient.shape[1], -1)
    for k, nudge in enumerate(1e-6 * np.eye(gradient.shape[1])):
        slope = (loss.value(y, eta + nudge) - loss.value(y, eta - nudge)) / 2e-6
        curvature = (loss.gradient(y, eta + nudge) - loss.gradient(y, eta - nudge)) / 2e-6
        assert_allclose(gradient[:, k], slope, atol=1e-7)
        assert_allclose(hessian[:, k], curvature.reshape(40, -1), atol=1e-7)


@every_loss
def test_is_convex_and_finite_far_out_and_leaves_its_arguments_alone(loss, y):
    is_exponential = isinstance(loss, losses.Poisson | losses.Gamma | losses.Tweedie)
    eta = predictors(loss, 300.0 if is_exponential else 800.0)
    eta.flags.writeable = y.flags.writeable = False
    assert loss.is_valid(y).all()
    assert np.isfinite(loss.value(y, eta)).all()
    assert np.isfinite(loss.gradient(y, eta)).all()
    hessian = loss.hessian(y, eta)
    assert (hessian if hessian.ndim == 1 else np.linalg.eigvalsh(hessian) + 1e-15).min() >= 0


@every_loss
def test_the_lowest_value_is_the_infimum(loss, y):
    if family_of(loss).name == "ordinal":  # whose thresholds are free too
        lowest = with_thresholds(loss, [50.0, 150.0, 250.0]).value(y, 100.0 * y)
    elif isinstance(loss, losses.Multinomial):
        lowest = loss.value(y, 50.0 * np.eye(3)[y.astype(int)])
    else:
        grid = np.r_[-100, np.linspace(-8, 8, 160_001), 100, y]
        lowest = [loss.value(np.full(len(grid), target), grid).min() for target in y]
    assert_allclose(family_of(loss).lowest_value(y), lowest, atol=1e-7)


@pytest.mark.parametrize(("loss", "y"), ORDERED)
def test_an_ordinal_loss_is_convex_in_both_its_predictors(loss, y):
    eta = predictors(loss, 9.0)[:, None] - np.column_stack([np.zeros(40), 0.1 + AMOUNTS])
    gradient, hessian = loss.gradient(y, eta), loss.hessian(y, eta)
    for k, nudge in enumerate(1e-6 * np.eye(2)):
        slope = (loss.value(y, eta + nudge) - loss.value(y, eta - nudge)) / 2e-6
        curvature = (loss.gradient(y, eta + nudge) - loss.gradient(y, eta - nudge)) / 2e-6
        assert_allclose(gradient[:, k], slope, atol=1e-7)
        assert_allclose(hessian[:, k], curvature, atol=1e-6)
    assert np.linalg.eigvalsh(hessian).min() > -1e-12
    assert np.isposinf(loss.value(y, eta[:, ::-1])).all()


@every_loss
def test_survives_the_trip_to_a_worker(loss, y):
    eta = predictors(loss)
    assert_array_equal(pickle.loads(pickle.dumps(loss)).value(y, eta), loss.value(y, eta))


@pytest.mark.filterwarnings("ignore::parerm.AveragingWarning")
@pytest.mark.parametrize("method", ["refine", "admm", "average"])
@every_smooth_loss
def test_every_method_minimises_it(loss, y, method):
    X, q = np.random.default_rng(2).normal(1, 1, (40, 2)), predictors(loss).size // 40

    def objective(theta):
        theta = theta.reshape(3, q)
        eta = theta[0] + X @ theta[1:]
        return loss.value(y, eta if q > 1 else eta[:, 0]).mean() + 0.05 * np.sum(theta[1:] ** 2)

    best = optimize.minimize(objective, np.zeros(3 * q), jac="3-point", tol=1e-12)
    # Every shard holds the same rows, so that their average is the pooled fit too.
    model = GLM(loss, alpha=0.1, method=method, n_shards=3, shuffle=False, tol=1e-7)
    model.fit(np.tile(X, (3, 1)), np.tile(y, 3))
    assert_allclose(np.atleast_2d(model.coef_).T, best.x.reshape(3, q)[1:], atol=1e-6)
    assert model.report_.converged


@pytest.mark.parametrize(
    ("loss", "target", "message"),
    [
        ("poisson", -1.0, "Row 3, y: found -1.*0 or more"),
        ("gamma", 0.0, "Row 3, y: found 0.*above 0"),
        (losses.Tweedie(2), 0.0, "Row 3, y: found 0"),
        ("binomial", 1.5, "proportions from 0 to 1.*1.5"),
        (SquaredHinge(), 0.0, "Row 3, y: found 0.*is_valid"),
    ],
)
def test_an_invalid_target_is_refused(loss, target, message):
    with pytest.raises(ValueError, match=message):
        GLM(loss).fit(np.arange(4.0)[:, None], [1.0, 1.0, 1.0, target])


def test_counts_that_are_all_zero_are_refused():
    with pytest.raises(ValueError, match="Every value of y is 0"):
        GLM("poisson", alpha=1.0).fit(np.arange(4.0)[:, None], np.zeros(4))


@pytest.mark.parametrize(
    ("kind", "value"), [(losses.Tweedie, 2.5), (losses.Huber, 0), (losses.NegativeBinomial, -1)]
)
def test_a_bad_parameter_is_refused(kind, value):
    with pytest.raises(ValueError, match=kind.__name__):
        kind(value)


@pytest.mark.parametrize("method", ["gradient", "hessian"])
def test_a_wrong_derivative_of_a_users_loss_is_refused(method):
    wrong = {method: lambda self, y, eta: 2 * getattr(SquaredHinge, method)(self, y, eta)}
    with pytest.raises(ValueError, match=f"Wrong.{method} is not the derivative"):
        GLM(type("Wrong", (SquaredHinge,), wrong)()).fit(AMOUNTS[:, None], CASES[-1][1])


@pytest.mark.parametrize("by_mixin", [False, True])
def test_what_a_subclass_overrides_is_used(by_mixin):
    class Shift(object if by_mixin else losses.Gaussian):
        def value(self, y, eta):
            return super().value(y + 5, eta)

        def gradient(self, y, eta):
            return super().gradient(y + 5, eta)

    shifted = type("Shifted", (Shift, losses.Gaussian), {})() if by_mixin else Shift()
    fits = [coefficients(GLM(loss).fit(COUNTS[:, None], AMOUNTS)) for loss in ("gaussian", shifted)]
    assert_allclose(fits[1] - fits[0], [5, 0], atol=1e-9)


@pytest.mark.parametrize(
    "link", [links.IDENTITY, links.LOG, links.LOGIT, links.PROBIT, links.CLOGLOG]
)
def test_a_link_inverts_its_function_and_has_its_derivatives(link):
    eta = np.linspace(-3, 2, 21)
    assert_allclose(link.function(link.inverse(eta)), eta, atol=1e-12)
    by_differences = link._replace(closed_form=None).derivatives(eta)
    assert_allclose(link.derivatives(eta), by_differences, atol=1e-8)


@pytest.mark.parametrize("loss", [losses.Binomial(), losses.Probit(), losses.CLogLog()])
def test_a_link_alone_gives_its_binomial_loss(loss):
    plain, eta = type("Plain", (_Proportion,), {"_link": loss._link})(), predictors(loss)
    for name in ("value", "gradient", "hessian"):
        assert_allclose(getattr(plain, name)(SHARES, eta), getattr(loss, name)(SHARES, eta))
