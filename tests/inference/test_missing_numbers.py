"""What the rows do not determine is missing, and the rest does not depend on arbitrary choices."""

import itertools

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import r2_score

import parerm
from parerm import GLM, LinearRegression, PredictionWarning, StandardErrorWarning

pytestmark = pytest.mark.filterwarnings("ignore::parerm.CollinearityWarning")


def reloaded(model, folder):
    model.save(folder / "model.json")
    return parerm.load(folder / "model.json")


def panel(n=600, seed=0):
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame({name: rng.normal(size=n) for name in ("x", "z", "y")})
    rows["firm"], rows["year"] = rng.integers(30, size=n), rng.integers(6, size=n)
    return rows.assign(size=np.exp(rng.normal(size=30))[rows.firm])


@pytest.mark.parametrize("cov_type", ["auto", "HC0", "model"])
@pytest.mark.parametrize("family", ["gaussian", "gamma"])
@pytest.mark.parametrize("terms", ["| firm", "| firm + year", "+ C(firm)"])
def test_an_exact_fit_has_no_tests(terms, family, cov_type, tmp_path):
    for n in (600, 40_000):
        rows = panel(n)
        model = GLM(family, formula=f"size ~ x + z {terms}", cov_type=cov_type).fit(rows)
        model = reloaded(model, tmp_path)
        assert model.coef_table()[["std_error", "p_value", "ci_lower"]].isna().all(axis=None)
    assert "fits the target exactly" in str(model.summary())
    for test in (lambda: model.wald_test("x"), lambda: model.anova(rows, test="lr")):
        with pytest.raises(ValueError, match="fits the target exactly"):
            test()
    assert model.marginal_effects(rows, "x")["p_value"].isna().all()


def test_a_little_noise_is_no_exact_fit():
    rows = panel()
    small, usual = (
        GLM(formula="t ~ x").fit(rows.assign(t=rows.x + scale * rows.y)) for scale in (1e-8, 1.0)
    )
    expected = 1e-8 * usual.coef_table()["std_error"]
    np.testing.assert_allclose(small.coef_table()["std_error"], expected, rtol=1e-5)


def test_two_rows_of_trials_have_model_errors_and_no_sandwich():
    X, y, trials = [[0.0], [1.0]], [0.12, 0.15], [1000, 1000]
    table = GLM("binomial", cov_type="model").fit(X, y, trials).coef_table()
    expected = np.sqrt(1 / 120 + 1 / 880 + 1 / 150 + 1 / 850)
    assert table.loc["x0", "std_error"] == pytest.approx(expected)
    for cov_type in ("auto", "HC0"):
        model = GLM("binomial", cov_type=cov_type).fit(X, y, trials)
        assert model.coef_table()["std_error"].isna().all()
        assert 'cov_type="model"' in str(model.summary())


@pytest.mark.filterwarnings("ignore::parerm.StandardErrorWarning")
@pytest.mark.parametrize("cov_type", ["auto", "HC0", "HC3"])
@pytest.mark.parametrize("n_alike", [1, 20])
@pytest.mark.parametrize("formula", ["y ~ g", "y ~ 0 + g"])
def test_an_error_is_never_0(formula, n_alike, cov_type):
    rows = panel().assign(g=np.where(np.arange(600) < n_alike, "a", "b"))
    rows.loc[rows.g == "a", "y"] = 0.3
    errors = GLM(formula=formula, cov_type=cov_type).fit(rows).coef_table()["std_error"]
    assert np.isnan(errors.iloc[0])
    assert errors.iloc[1] > 0.01 or (cov_type, n_alike) == ("auto", 1)


def test_clusters_with_their_own_dummies_have_no_errors():
    with pytest.warns(StandardErrorWarning):
        model = GLM(formula="y ~ C(firm)", cov_type="cluster").fit(panel(), clusters="firm")
    assert model.coef_table()["std_error"].isna().all()


@pytest.mark.filterwarnings("ignore::parerm.StandardErrorWarning")
@pytest.mark.parametrize("scale", [1e-3, 1.0, 1e3])
def test_two_way_clusters_keep_the_formula_in_any_units(scale, tmp_path):
    rows = panel().eval("x = x * @scale")
    estimator = GLM(formula="y ~ x + C(year)", cov_type="cluster")
    model = reloaded(estimator.fit(rows, clusters=["firm", "year"]), tmp_path)
    X = np.column_stack([np.ones(600), rows.x, np.eye(6)[rows.year][:, 1:]])
    parts = pd.DataFrame(np.linalg.pinv(X).T * model.residuals(rows)[:, None])
    ways = ([rows.firm], [rows.year], [rows.firm, rows.year])
    by_firm, by_year, by_both = (parts.groupby(way).sum().to_numpy() for way in ways)
    expected = (by_firm.T @ by_firm + by_year.T @ by_year - by_both.T @ by_both) * 6 / 5 * 599 / 593
    errors = np.sqrt(np.where(expected.diagonal() > 0, expected.diagonal(), np.nan))
    assert np.isnan(errors).any()
    np.testing.assert_allclose(model.coef_table()["std_error"], errors, rtol=1e-7)
    np.testing.assert_allclose(np.diag(model.covariance_), errors**2, rtol=1e-7)
    assert model.wald_test("x").statistic == pytest.approx((model.coef_[0] / errors[1]) ** 2)
    assert model.marginal_effects(rows, "x")["std_error"].item() == pytest.approx(errors[1])
    assert "not positive" in str(model.summary())
    with pytest.raises(ValueError, match="not positive"):
        model.wald_test(contrast=np.eye(7)[np.isnan(errors)])


@pytest.mark.parametrize("family", ["gaussian", "multinomial"])
@pytest.mark.parametrize("terms", ["school + room + x", "room + school", "x + z + both + room"])
def test_anova_gives_nothing_to_a_term_that_others_span(terms, family, tmp_path):
    rows = panel(3000).eval("both = 1000 * x + z")
    rows["room"], rows["school"] = (rows.firm % 9).astype(str), (rows.firm % 9 // 3).astype(str)
    target, tables = "y" if family == "gaussian" else "I(year % 3)", []
    for baseline in ("0", "4"):
        estimator = GLM(family, formula=f"{target} ~ {terms}", reference={"room": baseline})
        model = reloaded(estimator.set_params(cov_type="model").fit(rows), tmp_path)
        tables.append(model.anova())
        assert tables[-1]["df"].equals(model.anova(rows, test="lr")["df"])
    pd.testing.assert_frame_equal(*tables)
    assert tables[0]["df"].get("school", tables[0]["df"].get("x")) == 0


def test_anova_finds_what_is_left_of_a_partly_nested_factor():
    rows = panel()
    rows = rows.assign(a=(rows.firm % 4).astype(str), b=(rows.firm % 4 == 0) * 9 + rows.year % 2)
    first, second = (
        GLM(formula=f"y ~ {terms} | year", cov_type="HC0").fit(rows).anova().sort_index()
        for terms in ("a + C(b)", "C(b) + a")
    )
    assert first["df"].tolist() == [2, 1]
    pd.testing.assert_frame_equal(first, second)


def test_an_empty_cell_has_no_prediction(tmp_path):
    rows = panel()
    rows = rows.assign(a=(rows.firm % 2).astype(str), b=(rows.year % 3).astype(str))
    is_empty = (rows.a == "1") & (rows.b == "2")
    model = reloaded(GLM(formula="y ~ a * b").fit(seen := rows[~is_empty]), tmp_path)
    means = rows.join(seen.groupby(["a", "b"]).y.mean().rename("mean"), on=["a", "b"])["mean"]
    for predict in (
        model.predict,
        lambda X: model.predict(dd.from_pandas(X, 2)).compute(),
        lambda X: model.mean_interval(X)["mean"],
        lambda X: X.y - model.residuals(X),
    ):
        with pytest.warns(PredictionWarning, match="missing"):
            np.testing.assert_allclose(predict(rows), means)
    with pytest.warns(PredictionWarning, match=f"leaves out {is_empty.sum()} rows"):
        assert model.score(rows) == pytest.approx(r2_score(seen.y, means[~is_empty]))
    with pytest.warns(PredictionWarning, match=f"leaves out {is_empty.sum()} rows"):
        assert model.calibration(rows).n_rows == len(seen)
    with pytest.warns(PredictionWarning, match="arbitrary"):
        assert np.isfinite(LinearRegression(formula="y ~ a * b").fit(seen).predict(rows)).all()


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_three_dependent_factors_predict_only_what_they_determine(family, tmp_path):
    rows = panel(2000).assign(age=lambda d: d.firm % 8, y=lambda d: np.exp(d.y))
    rows["cohort"] = rows.year - rows.age
    model = reloaded(GLM(family, formula="y ~ x | age + year + cohort").fit(rows), tmp_path)
    new = pd.DataFrame(itertools.product(range(8), range(6), range(-7, 6)))
    new = new.set_axis(["age", "year", "cohort"], axis=1).assign(x=1.0)
    with pytest.warns(PredictionWarning, match="depend on each other"):
        predicted = model.predict(new)
    assert (np.isnan(predicted) == (new.cohort != new.year - new.age)).all()
    assert np.isfinite(model.predict(rows)).all()


@pytest.mark.parametrize("n_levels", [5, 150])
def test_three_free_factors_predict_any_combination(n_levels):
    rng = np.random.default_rng(0)
    rows, new = (
        panel(3000).assign(**{f: rng.integers(n_levels, size=3000) for f in "abc"}) for _ in "12"
    )
    assert np.isfinite(GLM(formula="y ~ x | a + b + c").fit(rows).predict(new)).all()


@pytest.mark.parametrize("formula", [None, "y ~ . + x:year", "y ~ . | firm"])
@pytest.mark.parametrize("source", ["frame", "uncached", "shares"])
def test_single_precision_columns_are_collinear_beside_doubles(formula, source, tmp_path):
    rows = panel(3000)
    rows = rows.assign(gdp=50 + 9 * rows.z, people=5 + rows["size"] + rows.x**2)
    rows = rows[["gdp", "people", "x", "firm", "year"]].assign(y=rows.gdp + rows.y)
    rows = rows.astype({"gdp": "float32", "people": "float32"})
    estimator, y = GLM(formula=formula, cov_type="model"), None if formula else "y"
    expected = estimator.fit(rows, y).coef_table().loc["gdp", "estimate"]
    rows["per_head"] = rows.gdp - rows.people
    if source == "shares" and "|" not in str(formula):
        model = parerm.combine([estimator.share(part, y) for part in (rows[:900], rows[900:])])
    elif source == "uncached":
        rows.to_parquet(tmp_path / "rows.parquet")
        model = estimator.set_params(cache=False).fit(parerm.read(tmp_path), y)
    else:
        model = estimator.fit(rows, y)
    assert np.isnan(model.coef_table().loc["per_head", "estimate"])
    assert model.coef_table().loc["gdp", "estimate"] == pytest.approx(expected, rel=1e-4)
