"""Bounds on coefficients, and the namesakes of scikit-learn's Lasso and ElasticNet."""

import io
import json

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, sparse, special
from sklearn import linear_model
from sklearn.exceptions import ConvergenceWarning

import parerm
from parerm import GLM, GLMCV, LinearRegression, Ridge, losses
from parerm._cli import main
from tests.support import coefficients

COLUMNS = list("abcd")
BOUNDS = {"lower_bounds": {"b": 0.0, "d": -1.0}, "upper_bounds": {"a": 0.3}}
LOW, HIGH = np.array([-np.inf, 0.0, -np.inf, -1.0]), np.array([0.3, np.inf, np.inf, np.inf])


def make(n_rows=400, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, 4)) + 0.5 * rng.normal(size=(n_rows, 1)) + 1.0
    eta = X @ [0.7, -0.5, 0.3, -0.2]
    return pd.DataFrame(X, columns=COLUMNS).assign(
        y=eta + rng.normal(size=n_rows),
        event=1 * (rng.random(n_rows) < special.expit(eta)),
        count=rng.poisson(np.exp(eta) * rng.gamma(2, 0.5, n_rows)),
        grade=np.digitize(eta + rng.logistic(size=n_rows), [-0.5, 0.5, 1.5]),
        group=rng.integers(30, size=n_rows),
    )


ROWS = make()
X = ROWS[COLUMNS]


def by_optimiser(loss, X, y, low, high, alpha=0.0, l1_ratio=0.0):
    """With each slope as the difference of two parts that are 0 or more."""
    size = X.shape[1]

    def objective(z):
        coef = z[1 : size + 1] - z[size + 1 :]
        eta, ridge = z[0] + X @ coef, alpha * (1 - l1_ratio)
        slopes = loss.gradient(y, eta) / len(y)
        gradient = slopes @ X + ridge * coef
        value = loss.value(y, eta).mean() + ridge * coef @ coef / 2 + alpha * l1_ratio * z[1:].sum()
        return value, np.r_[slopes.sum(), np.r_[gradient, -gradient] + alpha * l1_ratio]

    box = optimize.Bounds(
        np.r_[-np.inf, low.clip(0), (-high).clip(0)], np.r_[np.inf, high.clip(0), (-low).clip(0)]
    )
    options = {"ftol": 0, "gtol": 1e-11, "maxiter": 2000}
    z = optimize.minimize(objective, box.lb.clip(0), jac=True, bounds=box, options=options).x
    return np.r_[z[0], z[1 : size + 1] - z[size + 1 :]]


@pytest.mark.parametrize("seed", range(40))
def test_random_boxes_against_a_general_optimiser(seed):
    rng, rows = np.random.default_rng(seed), make(300, seed)
    loss, target = [
        (losses.Gaussian(), "y"),
        (losses.Binomial(), "event"),
        (losses.Poisson(), "count"),
        (losses.Huber(0.7), "y"),
        (losses.SquaredHinge(), "event"),
    ][seed % 5]
    low = rng.choice([-np.inf, -0.4, 0.0, 0.1], 4)
    high = np.maximum(low, rng.choice([np.inf, np.inf, -0.1, 0.0, 0.45], 4))
    alpha, l1_ratio = [(0.0, 0.0), (0.1, 0.0), (0.05, 0.7)][seed % 3]
    model = GLM(
        loss,
        alpha=alpha,
        l1_ratio=l1_ratio,
        lower_bounds=dict(enumerate(low)),
        upper_bounds=dict(enumerate(high)),
        **({"method": "admm", "n_shards": 3, "tol": 1e-5} if seed % 4 == 3 else {}),
    )
    columns, y = rows[COLUMNS].to_numpy(), rows[target].to_numpy(float)
    expected = by_optimiser(loss, columns, y, low, high, alpha, l1_ratio)
    assert_allclose(coefficients(model.fit(columns, y)), expected, atol=2e-6)
    is_held = (expected[1:] == low) | (expected[1:] == high)
    assert_array_equal(model.coef_[is_held], expected[1:][is_held])
    assert_array_equal(model.coef_table().get("at_bound", False), np.r_[False, is_held])


@pytest.mark.parametrize(
    ("family", "target", "options"),
    [
        *[("gaussian", "y", {"cov_type": kind}) for kind in ("auto", "HC1", "HC3", "model")],
        *[("binomial", "event", {"cov_type": k, "clusters": True}) for k in ("auto", "CR2")],
        ("gaussian", "y", {"alpha": 0.2}),
        ("poisson", "count", {"alpha": 0.5}),
        ("huber", "y", {"tol": 1e-7}),
        (losses.NegativeBinomial("estimate"), "count", {}),
        (losses.NegativeBinomial("estimate"), "count", {"alpha": 0.05}),
        ("ordinal", "grade", {}),
    ],
)
def test_the_others_have_the_errors_of_a_fit_with_an_offset(family, target, options):
    options = dict(options)
    roles = {"clusters": ROWS.group} if options.pop("clusters", False) else {}
    model = GLM(family, **BOUNDS, **options).fit(X, ROWS[target], **roles)
    smaller = GLM(family, **options).fit(X[["c", "d"]], ROWS[target], offset=0.3 * X.a, **roles)
    table, expected = model.coef_table(), smaller.coef_table()
    assert table.estimate[table.at_bound].to_dict() == {"a": 0.3, "b": 0.0}
    assert table[table.at_bound].drop(columns=["estimate", "at_bound"]).isna().all(axis=None)
    pd.testing.assert_frame_equal(table.loc[expected.index, expected.columns], expected, rtol=1e-4)
    assert model.report_.deviance == pytest.approx(smaller.report_.deviance)
    if isinstance(family, str) and family != "huber":
        plain = GLM(family).fit(X, ROWS[target])
        assert model.report_.null_deviance == pytest.approx(plain.report_.null_deviance)


@pytest.mark.parametrize("alpha", [0.0, 0.1])
def test_bounds_that_bind_nowhere_change_nothing(alpha):
    tables = (
        GLM("binomial", alpha=alpha, **bounds).fit(X, ROWS.event).coef_table()
        for bounds in ({}, {"lower_bounds": -5, "upper_bounds": 5})
    )
    pd.testing.assert_frame_equal(*tables, rtol=1e-6)


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("alpha", [0.0, 1.0])
def test_all_slopes_fixed(alpha, fit_intercept):
    model = Ridge(alpha, lower_bounds=0.25, upper_bounds=0.25, fit_intercept=fit_intercept)
    table, rest = model.fit(X, ROWS.y).coef_table(), ROWS.y - X.sum(axis=1) / 4
    assert_array_equal(model.coef_, 0.25)
    assert model.intercept_ == pytest.approx(fit_intercept * rest.mean())
    assert table.std_error.dropna().tolist() == pytest.approx([rest.sem()] * fit_intercept)


@pytest.mark.parametrize("positive", [False, True])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Lasso", {"alpha": 0.1, "selection": "random", "precompute": True}),
        ("ElasticNet", {"alpha": 0.2, "l1_ratio": 0.3, "fit_intercept": False}),
        ("Ridge", {"alpha": 30.0}),
    ],
)
def test_namesakes(name, options, positive, tmp_path):
    weights, Y = ROWS.group + 1.0, ROWS[["y", "count"]].to_numpy()
    theirs = getattr(linear_model, name)(**options, positive=positive, tol=1e-12)
    given = theirs.get_params() | {"tol": 1e-4, "max_iter": 1000}
    for y in (Y[:, 0], Y, Y[:, :1]):
        getattr(parerm, name)(**given).fit(X, y, weights).save(tmp_path / "model.json")
        ours = parerm.load(tmp_path / "model.json")
        assert_allclose(
            ours.predict(X).ravel(), theirs.fit(X, y, weights).predict(X).ravel(), atol=1e-5
        )
        if name != "Ridge":
            assert ours.coef_.shape == theirs.coef_.shape
            assert_allclose(ours.sparse_coef_.toarray(), theirs.sparse_coef_.toarray(), atol=1e-6)


@pytest.mark.parametrize("kind", [parerm.Lasso, parerm.ElasticNet])
def test_a_lasso_without_a_penalty_is_least_squares(kind):
    assert_allclose(kind(0).fit(X, ROWS.y).coef_, LinearRegression().fit(X, ROWS.y).coef_)


@pytest.mark.parametrize("shape", [(200, 30), (40, 60)])
def test_nonnegative_least_squares(shape):
    rng = np.random.default_rng(0)
    columns, y = rng.random(shape), rng.normal(3.0, size=shape[0])
    model = LinearRegression(positive=True, fit_intercept=False).fit(columns, y)
    assert_allclose(model.coef_, optimize.nnls(columns, y)[0], atol=1e-8)


def test_against_glum():
    glum = pytest.importorskip("glum")
    options = {"family": "poisson", "alpha": 0.05, "l1_ratio": 0.5}
    theirs = glum.GeneralizedLinearRegressor(
        **options, lower_bounds=LOW, upper_bounds=HIGH, gradient_tol=1e-10
    ).fit(X, ROWS["count"])
    assert_allclose(GLM(**options, **BOUNDS).fit(X, ROWS["count"]).coef_, theirs.coef_, atol=1e-6)


@pytest.mark.parametrize("cache", [True, False])
def test_from_files(cache, anywhere, tmp_path):
    rows = make(60_000)
    for k in range(3):
        rows[k::3].to_parquet(tmp_path / f"{k}.parquet")
    files, options = parerm.read(tmp_path), {"family": "binomial", "cache": cache}
    model = GLM(formula="event ~ a + b + c + d", **BOUNDS, **options).fit(files)
    smaller = GLM("binomial", tol=1e-6).fit(rows[["c", "d"]], rows.event, offset=0.3 * rows.a)
    table, expected = model.coef_table().drop(["a", "b"]), smaller.coef_table()
    assert model.coef_[:2].tolist() == [0.3, 0.0]
    assert (abs(table.estimate - expected.estimate) < 0.02 * expected.std_error).all()
    assert_allclose(table.std_error, expected.std_error, rtol=0.01)


@pytest.mark.parametrize("n_columns", [1100, 4200])
def test_wide(n_columns):
    rng = np.random.default_rng(0)
    columns = sparse.random(3000, n_columns, 0.003, "csr", random_state=0)
    y = columns @ rng.normal(size=n_columns) + rng.normal(size=3000)
    low, high = np.full(n_columns, 0.01), np.full(n_columns, 0.2)
    expected = by_optimiser(losses.Gaussian(), columns, y, low, high, 1e-3)
    inside, held = (
        np.flatnonzero((expected[1:] > 0.05) & (expected[1:] < 0.15))[0],
        expected.argmax() - 1,
    )
    model = GLM(alpha=1e-3, lower_bounds=0.01, upper_bounds=0.2, tol=1e-4, cov_type=None)
    if n_columns > 4096:
        model.set_params(cov_type="auto", errors_for=[f"x{inside}", f"x{held}"])
    assert_allclose(coefficients(model.fit(columns, y)), expected, atol=1e-5)
    if n_columns > 4096:
        assert model.coef_table().std_error.dropna().index.drop(
            "intercept", errors="ignore"
        ).tolist() == [f"x{inside}"]
        assert model.set_params(errors_for=[f"x{held}"]).fit(columns, y).coef_table().at_bound.any()


@pytest.mark.parametrize("l1_ratio", [0.0, 1.0])
def test_paths_and_cross_validation(l1_ratio):
    def expected(alpha):
        y = ROWS["count"].to_numpy(float)
        return by_optimiser(losses.Poisson(), X.to_numpy(), y, LOW, HIGH, alpha, l1_ratio)

    options = {"family": "poisson", "l1_ratio": l1_ratio, "tol": 1e-5, **BOUNDS}
    for alpha, row in GLM(**options).path(X, ROWS["count"], alphas=4).iterrows():
        assert_allclose(row, expected(alpha), atol=1e-5)
    search = GLMCV(**options, alphas=4, cv=3).fit(X, ROWS["count"])
    assert_allclose(coefficients(search), expected(search.alpha_), atol=1e-5)


def test_many_models_warm_starts_and_files(tmp_path):
    rows = ROWS.assign(half=ROWS.index % 2, a=np.where(ROWS.index % 2, ROWS.a, -ROWS.a))
    model = GLM(formula="y ~ a + c", upper_bounds={"a": 0.3})
    table = parerm.fit_many(model, rows, by="half").coef_table()
    assert table.at_bound.tolist() == [False] * 4 + [True, False]
    model = GLM(warm_start=True, checkpoint=tmp_path / "point").fit(X, ROWS.y)
    model.set_params(**BOUNDS, checkpoint=str(tmp_path / "point")).fit(X, ROWS.y).save(
        tmp_path / "model.json"
    )
    assert_allclose(
        coefficients(model),
        by_optimiser(losses.Gaussian(), X.to_numpy(), ROWS.y.to_numpy(), LOW, HIGH),
        atol=1e-7,
    )
    pd.testing.assert_frame_equal(
        parerm.load(tmp_path / "model.json").coef_table(), model.coef_table()
    )


def test_aliased_terms():
    with pytest.warns(parerm.CollinearityWarning, match="Dropped 2 collinear terms"):
        model = LinearRegression(positive=True).fit(X.assign(copy=X.a, one=1.0), ROWS.y)
    assert_allclose(model.coef_[:4], LinearRegression(positive=True).fit(X, ROWS.y).coef_)
    # Dropping the mirror image would leave b unable to act.
    with pytest.warns(parerm.CollinearityWarning, match="may not be unique.*mirror"):
        model = LinearRegression(lower_bounds={"b": 0, "mirror": 0}).fit(
            X.assign(mirror=-X.b), ROWS.y
        )
    assert_allclose(
        model.predict(X.assign(mirror=-X.b)), LinearRegression().fit(X, ROWS.y).predict(X)
    )


@pytest.mark.parametrize("bound", [2.0, 25.0, 200.0])
def test_a_bound_makes_a_separated_term_finite(bound):
    columns = X.assign(sure=1.0 * ((ROWS.event == 1) & (ROWS.group < 6)))
    table = GLM("binomial", upper_bounds=bound).fit(columns, ROWS.event).coef_table()
    smaller = GLM("binomial").fit(X, ROWS.event, offset=bound * columns.sure)
    assert_allclose(table.estimate, [*coefficients(smaller), bound], atol=1e-6)
    with pytest.warns(parerm.SeparationWarning, match="sure"):
        model = GLM("binomial", lower_bounds=-bound / 100).fit(columns, ROWS.event)
    assert model.report_.converged


def test_a_bound_makes_an_unpenalised_term_of_a_lasso_finite():
    columns = X.assign(sure=1.0 * ((ROWS.event == 1) & (ROWS.group < 6)))
    options = {"family": "binomial", "alpha": 0.01, "l1_ratio": 1.0, "penalty_factor": {"sure": 0}}
    assert GLM(**options, upper_bounds=3).fit(columns, ROWS.event).coef_[-1] == 3
    with pytest.raises(ValueError, match="predict some rows perfectly"):
        GLM(**options, lower_bounds=0).fit(columns, ROWS.event)


def test_each_class_against_the_rest():
    model = parerm.LinearSVC(lower_bounds=0)
    each = [model.fit(X, ROWS.grade == k).coef_[0] for k in range(4)]
    assert_allclose(model.fit(X, ROWS.grade).coef_, each, atol=1e-7)
    assert model.coef_.min() == 0


def test_an_unfinished_fit_says_so():
    rng = np.random.default_rng(0)
    columns = rng.normal(size=(400, 30)) + 2.0 * rng.normal(size=(400, 1))
    y = columns @ rng.normal(size=30) + rng.logistic(size=400) > 0
    with pytest.warns(ConvergenceWarning):
        model = GLM("binomial", lower_bounds=-0.2, max_iter=1, cov_type=None).fit(columns, y)
    assert model.coef_.min() == -0.2


def test_tests_and_effects_of_held_terms():
    rows = ROWS.assign(f=np.array(list("pqr"))[ROWS.group % 3])
    bounds = {"lower_bounds": {"f[q]": 1.0}, "upper_bounds": {"a": 0.3}}
    model = GLM("binomial", formula="event ~ a + c + f", **bounds).fit(rows)
    for arguments in ({"terms": "a"}, {"terms": "f"}, {"contrast": {"a": 1, "c": -1}}):
        with pytest.raises(ValueError, match="at a bound"):
            model.wald_test(**arguments)
    with pytest.warns(parerm.StandardErrorWarning, match="at a bound"):
        assert model.anova().p_value.dropna().index.tolist() == ["c"]
    with pytest.warns(parerm.StandardErrorWarning, match="at a bound"):
        assert model.marginal_effects(rows).ci_lower.dropna().index.tolist() == ["c", "f[r]"]
    assert "(at bound)" in str(parerm.model_table([model]))


def test_the_effect_of_a_held_step_has_no_interval_and_that_of_an_offset_has_one():
    rows = make()
    model = GLM(formula="y ~ a + I(b > 1)", lower_bounds=0).fit(rows)
    with pytest.warns(parerm.StandardErrorWarning, match="at a bound"):
        assert model.marginal_effects(rows).ci_lower.dropna().index.tolist() == ["a"]
    rows = rows[["a", "b", "c", "event"]]
    model = GLM("binomial", lower_bounds=0).fit(rows, "event", offset="c")
    assert model.coef_table().at_bound["b"]
    assert model.marginal_effects(rows, "c").std_error.item() > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lower_bounds": 1, "upper_bounds": {"price": 0}}, '"price" contradict'),
        ({"positive": True, "upper_bounds": -1}, "positive=True"),
        ({"lower_bounds": {"prise": 0}}, 'lower_bounds.*Did you mean "price"'),
        ({"upper_bounds": {"price[x]": 0}}, "upper_bounds names.*no term"),
        ({"upper_bounds": {"intercept": 0}}, "names the intercept"),
        ({"lower_bounds": np.nan}, "must be finite"),
        ({"lower_bounds": {"price": np.inf}}, "must be finite"),
        ({"lower_bounds": [0, 0]}, "a number, or a dict"),
    ],
)
def test_bad_bounds(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        LinearRegression(**options).fit(X.rename(columns={"a": "price"}), ROWS.y)


def test_the_command(tmp_path):
    ROWS[[*COLUMNS, "y"]].to_csv(tmp_path / "rows.csv", index=False)

    def run(flags):
        arguments = ["fit", str(tmp_path / "rows.csv"), "--target", "y", *flags.split()]
        return CliRunner().invoke(main, arguments).stdout

    table = pd.read_csv(io.StringIO(run("--lower-bounds 0 --upper-bounds a=0.3 --format csv")))
    assert table.term[table.at_bound].tolist() == ["a", "b", "d"]
    assert json.loads(run("--lower-bounds b=-0.1 --format json"))["terms"][2]["at_bound"] is True
    assert "at bound" in run("--lower-bounds 0")
