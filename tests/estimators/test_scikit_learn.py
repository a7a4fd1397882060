import inspect

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import linear_model
from sklearn.base import clone
from sklearn.metrics import brier_score_loss
from sklearn.model_selection import GridSearchCV, StratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import parerm
from parerm import GLM, LogisticRegression, LogisticRegressionCV
from tests.support import coefficients, make_rows
from tests.test_api import ESTIMATORS

# Each estimator is checked at its defaults, or else with these.
OPTIONS = {
    "LinearRegression": [{}, {"positive": True}],
    "LinearSVC": [{}, {"loss": "hinge"}],
    "QuantileRegressor": [{}, {"alpha": 0.01, "quantile": 0.4}],
    "GLMCV": [{"alphas": 4, "cv": 2}],
    "LogisticRegressionCV": [{"Cs": [0.1, 1.0], "cv": 2}],
}
CHECKED = [kind(**own) for kind in ESTIMATORS for own in OPTIONS.get(kind.__name__, [{}])]


# Some of the checks' data sets are collinear, and some have only ten or twenty rows.
@pytest.mark.filterwarnings(
    "ignore::parerm.CollinearityWarning",
    "ignore::parerm.PredictionWarning",
    "ignore::parerm.StandardErrorWarning",
)
@parametrize_with_checks(CHECKED)
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("estimator", CHECKED, ids=repr)
def test_every_estimator_is_saved_and_loaded(estimator, tmp_path):
    X, y = make_rows(300)
    model = clone(estimator).fit(X, y)
    model.save(tmp_path / "model.json")
    loaded = parerm.load(tmp_path / "model.json")
    assert type(loaded) is type(model)
    assert_array_equal(loaded.predict(X), model.predict(X))


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("weighted", [True, False])
@pytest.mark.parametrize(
    ("name", "options"),
    [("LogisticRegression", {"C": 0.1}), ("Ridge", {"alpha": 30.0}), ("LinearRegression", {})],
)
def test_equals_its_namesake(name, options, weighted, fit_intercept):
    is_logistic = name == "LogisticRegression"
    X, y = make_rows(family="binomial" if is_logistic else "gaussian")
    X[:, 1] *= 0.01
    weights = np.random.default_rng(0).lognormal(size=len(y)) if weighted else None
    options = {**options, "fit_intercept": fit_intercept}
    tight = {"solver": "newton-cholesky", "tol": 1e-13} if is_logistic else {}
    theirs = getattr(linear_model, name)(**options, **tight).fit(X, y, weights)
    ours = getattr(parerm, name)(**options, n_shards=5).fit(X, y, weights)
    assert_allclose(coefficients(ours), coefficients(theirs), rtol=1e-7)
    assert np.shape(ours.coef_) == np.shape(theirs.coef_)
    for method in ("predict", "predict_proba", "predict_log_proba", "decision_function"):
        if hasattr(theirs, method):
            assert_allclose(getattr(ours, method)(X), getattr(theirs, method)(X), atol=1e-7)


def test_in_a_pipeline_and_a_grid_search():
    X, y = make_rows(300)
    grid = {"logisticregression__C": [0.001, 0.1, 10.0]}
    ours, theirs = (
        GridSearchCV(make_pipeline(StandardScaler(), model), grid, scoring="neg_log_loss").fit(X, y)
        for model in (LogisticRegression(), linear_model.LogisticRegression(tol=1e-10))
    )
    assert_allclose(ours.cv_results_["mean_test_score"], theirs.cv_results_["mean_test_score"])


def test_set_params_takes_effect():
    X, y = make_rows()
    changed = GLM().fit(X, y).set_params(family="binomial", alpha=0.3, n_shards=3).fit(X, y)
    assert_array_equal(changed.coef_, GLM("binomial", alpha=0.3, n_shards=3).fit(X, y).coef_)
    assert not hasattr(changed.set_params(family="gaussian").fit(X, y), "classes_")


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_every_parameter_is_documented(estimator):
    for name in inspect.signature(estimator).parameters:
        assert f"{name} : " in estimator.__doc__


@pytest.mark.parametrize("name", ["LogisticRegression", "LogisticRegressionCV", "Ridge"])
def test_scikit_learns_own_defaults_mean_ours(name, tmp_path):
    X, y = make_rows(200)
    given = getattr(parerm, name)(**getattr(linear_model, name)().get_params()).fit(X, y)
    given.save(tmp_path / "model.json")
    ours = getattr(parerm, name)().fit(X, y)
    assert_allclose(given.coef_, ours.coef_, atol=1e-3)
    assert parerm.load(tmp_path / "model.json").score(X, y) == pytest.approx(ours.score(X, y))
    assert np.shape(getattr(given, "C_", 0)) == np.shape(getattr(ours, "C_", 0))


@pytest.mark.filterwarnings("ignore:The least populated", "ignore::parerm.StandardErrorWarning")
@pytest.mark.parametrize("labels", [[0, 1], ["no", "yes"], ["a", "b", "c"]])
def test_a_fold_that_lacks_a_class_has_a_brier_score(labels):
    if len(labels) > 2 and "labels" not in inspect.signature(brier_score_loss).parameters:
        pytest.skip("this scikit-learn has no Brier score for several classes")
    rng, last = np.random.default_rng(0), len(labels) - 1
    X, codes = rng.normal(size=(100, 2)), np.append([last] * 3, rng.integers(0, last, 97))
    model = LogisticRegressionCV(
        Cs=[0.5], cv=5, scoring="neg_brier_score", use_legacy_attributes=False, tol=1e-8
    ).fit(X, np.array(labels)[codes])
    for score, (train, test) in zip(model.scores_, StratifiedKFold().split(X, codes), strict=True):
        theirs = linear_model.LogisticRegression(C=0.5, tol=1e-10).fit(X[train], codes[train])
        errors = theirs.predict_proba(X[test]) - np.eye(len(labels))[codes[test]]
        expected = np.square(errors).sum(axis=1).mean() / (2 if last == 1 else 1)
        assert -score.item() == pytest.approx(expected, rel=1e-4)
