"""Absorbed factors with class weights, an L1 penalty, a path and likelihood-ratio tests."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg
from sklearn import linear_model

from parerm import GLM, LogisticRegression
from tests.absorb.panels import make_panel

pytestmark = pytest.mark.filterwarnings("ignore:.*incidental parameter")

PANEL = make_panel()
NOISE = np.random.default_rng(3).normal(size=(len(PANEL), 3))
# One term is a sum of others, and the effects absorb another.
TABLE = PANEL.assign(u=NOISE[:, 0], v=NOISE[:, 1], both=PANEL.x + NOISE[:, 0], era=PANEL.worker % 3)
TABLE = TABLE.assign(
    kind=np.digitize(NOISE[:, 2], [-0.5, 0.5]).astype(str), hit=TABLE.event == "yes"
)
TERMS = ["x", "z", "u", "v", "both", "era"]
RIGHT = " + ".join(TERMS)
DUMMIES = pd.get_dummies(TABLE[["worker", "firm"]].astype(str)).to_numpy(dtype=float)


@pytest.mark.parametrize("cache", [True, False])
@pytest.mark.parametrize("class_weight", ["balanced", {"yes": 3.0, "no": 0.5}])
def test_class_weights_are_those_of_the_fit_with_dummies(class_weight, cache):
    model = LogisticRegression(C=np.inf, formula="event ~ x + z | worker + firm", tol=1e-7)
    model.set_params(class_weight=class_weight, cache=cache, bias_correction=None).fit(
        TABLE, sample_weight="w"
    )
    totals = TABLE.groupby("event").w.sum()
    by_class = totals.mean() / totals if class_weight == "balanced" else class_weight
    X = np.column_stack([TABLE[["x", "z"]], linalg.orth(DUMMIES)])
    theirs = linear_model.LogisticRegression(
        C=1e30, fit_intercept=False, solver="newton-cholesky", tol=1e-12
    ).fit(X, TABLE.event, TABLE.w * TABLE.event.map(by_class))
    assert_allclose(model.coef_[0], theirs.coef_[0, :2], rtol=1e-6)


def test_a_class_without_weight_is_refused():
    model = LogisticRegression(formula="event ~ x | worker", class_weight={"yes": 0, "no": 1})
    with pytest.raises(ValueError, match="one class only"):
        model.fit(TABLE)


def within(values):
    basis = linalg.orth(DUMMIES)
    return values.to_numpy() - basis @ (basis.T @ values.to_numpy())


@pytest.mark.parametrize("l1_ratio", [1.0, 0.5])
def test_the_lasso_is_that_of_the_partialled_out_columns(l1_ratio):
    model = GLM(formula=f"y ~ {RIGHT} | worker + firm", alpha=0.05, l1_ratio=l1_ratio).fit(TABLE)
    theirs = linear_model.ElasticNet(0.05, l1_ratio=l1_ratio, tol=1e-13, max_iter=10**5)
    theirs.fit(within(TABLE[TERMS]), within(TABLE.y))
    assert model.report_.converged
    assert_allclose(model.coef_, theirs.coef_, atol=1e-8)
    assert_array_equal(model.coef_ == 0, theirs.coef_ == 0)


@pytest.mark.parametrize("cache", [True, False])
@pytest.mark.parametrize(
    ("family", "y"), [("poisson", "count"), ("binomial", "hit"), ("huber", "y")]
)
def test_a_lasso_meets_its_conditions_for_a_minimum(family, y, cache):
    model = GLM(family, formula=f"{y} ~ {RIGHT} | worker + firm", alpha=0.02, l1_ratio=1.0)
    model.set_params(penalty_factor={"v": 0.0}, cache=cache, tol=1e-7).fit(TABLE)
    residuals = (model.predict(TABLE) - TABLE[y]).to_numpy()
    if family == "huber":
        residuals = residuals.clip(-model.family_.delta, model.family_.delta)
    gradient, bound = residuals @ TABLE[TERMS] / len(TABLE), 0.02 * (np.array(TERMS) != "v")
    is_zero = model.coef_ == 0
    assert model.report_.converged
    assert 1 < is_zero.sum() < 5
    assert_allclose(residuals @ DUMMIES / len(TABLE), 0, atol=1e-8)
    assert_allclose(gradient[~is_zero], -(bound * np.sign(model.coef_))[~is_zero], atol=1e-8)
    assert (np.abs(gradient) < bound)[is_zero].all()


def test_a_path_is_that_of_the_partialled_out_columns():
    path = GLM(formula=f"y ~ {RIGHT} | worker + firm", l1_ratio=1.0).path(TABLE, alphas=8)
    alphas, coef, _ = linear_model.lasso_path(
        within(TABLE[TERMS]), within(TABLE.y), alphas=path.index, tol=1e-13, max_iter=10**6
    )
    top = np.abs(within(TABLE.y) @ within(TABLE[TERMS])).max() / len(TABLE)
    assert list(path.columns) == TERMS
    assert_allclose(alphas[0], top, rtol=1e-7)
    assert_allclose(path, coef.T, atol=1e-7)


@pytest.mark.parametrize("l1_ratio", [0.0, 0.7])
def test_a_poisson_path_is_that_with_unpenalised_dummies(l1_ratio):
    model = GLM("poisson", formula="count ~ x + z + u | worker + firm", l1_ratio=l1_ratio)
    path = model.path(TABLE, alphas=5)
    table = TABLE.assign(worker=TABLE.worker.astype(str))
    model.set_params(formula="count ~ x + z + u + worker + firm", tol=1e-8, drop_first=True)
    model.set_params(penalty_factor={"worker": 0.0, "firm": 0.0})
    assert_allclose(path, model.path(table, alphas=path.index)[["x", "z", "u"]], atol=1e-7)


@pytest.mark.filterwarnings("ignore::parerm.StandardErrorWarning")
@pytest.mark.parametrize(("family", "y"), [("gaussian", "y"), ("poisson", "count")])
def test_likelihood_ratios_are_those_of_the_fits_with_dummies(family, y):
    model = GLM(family, formula=f"{y} ~ x + u + kind | worker + firm").fit(TABLE)
    theirs = {"gaussian": sm.families.Gaussian(), "poisson": sm.families.Poisson()}[family]

    def log_likelihood(right):
        return smf.glm(f"{y} ~ {right} + C(worker) + firm", TABLE, family=theirs).fit().llf

    smaller = np.array([log_likelihood(right) for right in ("u + kind", "x + kind", "x + u")])
    tests = model.anova(TABLE, test="lr")
    assert tests.iloc[:, 0].tolist() == [1, 1, 2]
    assert_allclose(tests.iloc[:, 1], 2 * (log_likelihood("x + u + kind") - smaller), rtol=1e-6)
