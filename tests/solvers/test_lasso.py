import numpy as np
import pytest
from glum import GeneralizedLinearRegressor
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import linear_model
from sklearn.exceptions import ConvergenceWarning

from parerm import GLM, LogisticRegression
from tests.support import coefficients, make_rows, make_table


def assert_same_solution(ours, theirs, atol=1e-7):
    assert_allclose(coefficients(ours), coefficients(theirs), atol=atol)
    assert_array_equal(ours.coef_ == 0, theirs.coef_ == 0)
    assert 0 < np.count_nonzero(ours.coef_) < ours.coef_.size


@pytest.mark.parametrize("method", ["refine", "admm"])
@pytest.mark.parametrize("n_shards", [1, 4, 16])
def test_three_real_effects_and_seven_exact_zeros(n_shards, method):
    rng = np.random.default_rng(0)
    X = rng.normal(2, 1, (2000, 10))
    y = X[:, :3] @ [1.0, -2.0, 0.5] + rng.normal(size=2000)
    model = GLM(alpha=0.1, l1_ratio=1.0, n_shards=n_shards, method=method, tol=1e-7).fit(X, y)
    assert_same_solution(model, linear_model.Lasso(0.1, tol=1e-14).fit(X, y))
    assert np.flatnonzero(model.coef_).tolist() == [0, 1, 2]


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("l1_ratio", [1.0, 0.4])
@pytest.mark.parametrize(("n_rows", "n_columns"), [(500, 12), (40, 100), (60_000, 30)])
def test_elastic_net_equals_scikit_learn(n_rows, n_columns, l1_ratio, fit_intercept):
    X, y = make_rows(n_rows, n_columns, "gaussian")
    weights = np.random.default_rng(1).lognormal(size=n_rows)
    options = {"alpha": 0.2, "l1_ratio": l1_ratio, "fit_intercept": fit_intercept}
    theirs = linear_model.ElasticNet(**options, tol=1e-14, max_iter=10**6).fit(X, y, weights)
    assert_same_solution(GLM(**options, n_shards=3, tol=1e-7).fit(X, y, weights), theirs, 1e-6)


@pytest.mark.filterwarnings("ignore:Line search")
@pytest.mark.parametrize("method", ["refine", "admm"])
@pytest.mark.parametrize("n_rows", [1500, 80_000])
@pytest.mark.parametrize("family", ["binomial", "poisson", "gamma"])
def test_elastic_net_equals_glum(family, n_rows, method):
    X, y = make_rows(n_rows, 12)
    rng = np.random.default_rng(1)
    y = {"binomial": y, "poisson": rng.poisson(1 + y), "gamma": rng.gamma(2, 1 + y)}[family]
    # glum's gamma loss is ours, as are its binomial and Poisson: half the deviance.
    options, offset = {"alpha": 0.02, "l1_ratio": 0.7}, rng.normal(size=n_rows) / 4
    theirs = GeneralizedLinearRegressor(family=family, **options, gradient_tol=1e-9)
    ours = GLM(family, **options, method=method, n_shards=4, tol=1e-6)
    assert_same_solution(ours.fit(X, y, offset=offset), theirs.fit(X, y, offset=offset), 1e-6)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_the_classifier_equals_its_namesake(n_classes):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 8))
    y = np.argmax(X[:, :n_classes] + rng.gumbel(size=(300, n_classes)), axis=1)
    options = {"C": 0.05, "l1_ratio": 0.8}
    tight = {"solver": "saga", "tol": 1e-12, "max_iter": 10**5, "random_state": 0}
    theirs = linear_model.LogisticRegression(**options, **tight)
    if theirs.get_params().get("penalty") == "l2":  # older releases then ignore l1_ratio
        theirs.set_params(penalty="elasticnet")
    assert_same_solution(LogisticRegression(**options, n_shards=3).fit(X, y), theirs.fit(X, y))


def test_collinear_levels_still_reach_the_minimum():
    table = make_table().assign(again=lambda t: t["size"])
    model = GLM("binomial", alpha=0.003, l1_ratio=1.0, tol=1e-8).fit(table, "y")
    residuals = model.predict(table) - table.y
    pulls = residuals.groupby(table.colour).sum() / len(table)
    colours = model.coef_table().estimate.filter(like="colour").to_numpy()
    assert_allclose(pulls[colours != 0], -0.003 * np.sign(colours[colours != 0]), rtol=1e-7)
    assert (abs(pulls) <= 0.003 * (1 + 1e-7)).all()


def test_a_limit_on_updates_warns():
    with pytest.warns(ConvergenceWarning):
        model = GLM("binomial", alpha=0.001, l1_ratio=1.0, max_iter=1).fit(*make_rows())
    assert not model.report_.converged


def test_there_are_no_p_values_and_the_summary_says_why():
    model = GLM(alpha=0.1, l1_ratio=0.5).fit(*make_rows())
    assert model.coef_table().p_value.isna().all()
    assert "L1 penalty has no standard errors" in str(model.summary())
    with pytest.raises(ValueError, match="L1 penalty"):
        model.wald_test("x0")


@pytest.mark.parametrize("options", [{"method": "average"}, {"cov_type": "HC0"}])
def test_what_cannot_go_with_l1_is_refused_before_any_work(options):
    with pytest.raises(ValueError, match="L1 penalty"):
        GLM(alpha=0.1, l1_ratio=0.5, **options).fit("not even data", [0])
