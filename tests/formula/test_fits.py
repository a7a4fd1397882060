import re
import tracemalloc

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special
from sklearn import linear_model
from sklearn.model_selection import GridSearchCV

import parerm
from parerm import GLM, CollinearityWarning, LogisticRegression


def in_our_words(term):
    """One of patsy's names as parerm spells it, with an interaction's parts in any order."""
    term = re.sub(r"C\((\w+)[^\[]*", r"\1", term).replace("[T.True]", "").replace("[T.", "[")
    term = re.sub(r"(bs\(.*\))\[(\d+)\]", lambda m: f"{m[1]}[{int(m[2]) + 1}]", term)
    return frozenset(term.replace("Intercept", "intercept").split(":"))


def assert_as_statsmodels(model, formula, rows):
    expected = smf.glm(formula, rows, family=sm.families.Binomial()).fit(cov_type="HC0", tol=1e-13)
    table = model.coef_table()
    position = {frozenset(term.split(":")): k for k, term in enumerate(table.index)}
    order = [position[in_our_words(term)] for term in expected.params.index]
    assert len(order) == len(table)
    assert_allclose(table.estimate.iloc[order], expected.params, rtol=1e-6, atol=1e-9)
    assert_allclose(table.std_error.iloc[order], expected.bse, rtol=1e-6)
    assert_allclose(model.predict(rows[:7]), expected.predict(rows[:7]), rtol=1e-7)


@pytest.mark.parametrize(
    "terms",
    [
        "1",
        "C(month) + g * np.log(x)",
        "g * h * z",
        "g + g:x",
        "g:x",
        "g / h",
        "g:h",
        "0 + g + h",
        "g:h + x - 1",
        "(g + h + x + z)**2 - g:h",
        "flag * g + flag:x",
        "0 + flag + z",
        "x * z + I(x ** 2) + np.log1p(x)",
        "center(x) * g + I(center(x) ** 2) + standardize(np.log(x))",
        "C(g, Treatment('c')) * h",
        "bs(x, knots=[3, 6]) * h",
        "h:z:bs(x, knots=[4], degree=2, lower_bound=0, upper_bound=10)",
        "C(month):x + x:z:g",
    ],
)
def test_terms_are_those_of_statsmodels(rows, terms):
    formula = f"y ~ {terms}"
    assert_as_statsmodels(
        GLM("binomial", formula=formula, n_shards=3, cov_type="HC0").fit(rows), formula, rows
    )


def test_names_and_order_are_those_of_r(rows):
    model = GLM(formula="z ~ g:h + h * log( x ) + C(month) + g + I(x > 5)").fit(rows)
    assert model.coef_table().index.tolist() == [
        *("intercept", "h[v]", "log( x )", "month[2]", "month[10]", "g[b]", "g[c]", "I(x > 5)"),
        *("g[b]:h[v]", "g[c]:h[v]", "h[v]:log( x )"),
    ]
    assert sorted(model.feature_names_in_) == ["g", "h", "month", "x"]
    assert "Formula:" in str(model.summary())


def test_files_sorted_by_the_factor_give_the_pooled_table(rows, tmp_path, anywhere):
    ordered = rows.sort_values(["g", "x"], ascending=False)
    for k, (_, part) in enumerate(ordered.groupby("g", sort=False)):
        part.to_csv(tmp_path / f"part-{k}.csv", index=False)
    formula = "y ~ g * center(x) + h + bs(z, knots=[3])"
    for table in (parerm.read(tmp_path), dd.from_pandas(ordered, npartitions=7, sort=False)):
        model = GLM("binomial", formula=formula, n_shards=3, cov_type="HC0").fit(table)
        assert_as_statsmodels(model, formula, rows)
        assert_allclose(model.predict(table).compute(), model.predict(ordered), rtol=1e-12)


@pytest.mark.parametrize("gaps", [False, True])
def test_rows_that_are_read_again_for_every_round(rows, gaps):
    frame = rows.assign(z=rows.z.mask(gaps & (rows.x > 8.5))).sort_values("g", ignore_index=True)
    formula = "I(delay > 15) ~ g * scale(x) + z"
    expected = GLM("binomial", formula=formula, missing="drop").fit(frame)
    model = GLM("binomial", formula=formula, missing="drop", cache=False, tol=1e-8)
    model.fit(dd.from_pandas(frame, npartitions=3))
    pd.testing.assert_frame_equal(model.coef_table(), expected.coef_table(), rtol=1e-6)


def test_a_missing_value_in_a_comparison_is_dropped_and_not_false(rows):
    gappy = rows.assign(delay=rows.delay.mask(rows.index % 20 == 0))
    formula = "I(delay > 15) ~ g + center(x)"
    model = GLM("binomial", formula=formula, missing="drop", cov_type="HC0").fit(gappy)
    assert (model.report_.n_dropped, model.report_.missing_by_column) == (60, {"delay": 60})
    assert model.classes_.tolist() == [False, True]
    complete = gappy.dropna().assign(late=lambda frame: (frame.delay > 15).astype(int))
    assert_as_statsmodels(model, "late ~ g + center(x)", complete)
    assert not np.isnan(model.predict(gappy)).any()
    assert model.score(gappy) == model.score(complete.drop(columns="delay"), complete.late > 0)
    with pytest.raises(ValueError, match='Row 0, column "delay": the value is missing'):
        GLM("binomial", formula=formula, cov_type="HC0").fit(gappy)


def test_rows_are_dropped_before_any_transform_or_level(rows):
    spoiled = rows.copy()
    spoiled.loc[3, ["x", "g", "z"]] = [-1.0, "rare", np.nan]
    weights = np.where(rows.index == 5, np.nan, 1.0)
    model = GLM(formula="delay ~ scale(log(x)) + g + z", missing="drop")
    expected = model.fit(rows.drop([3, 5])).coef_
    assert_allclose(model.fit(spoiled, sample_weight=weights).coef_, expected, rtol=1e-10)
    assert np.flatnonzero(np.isnan(model.predict(spoiled))).tolist() == [3]
    assert np.isnan(model.predict(spoiled[3:4])).all()
    spoiled.loc[9, "x"] = 0.0
    with pytest.raises(ValueError, match=r'Row 9, column "log\(x\)": found infinity'):
        model.fit(spoiled)
    spoiled.loc[9, "x"] = -2.0
    with pytest.raises(ValueError, match="no value at Row 9"):
        model.fit(spoiled)


def test_scale_is_exact_for_a_mean_that_dwarfs_the_spread(rows):
    shifted = rows.assign(x=rows.x + 1e9).sort_values("x", ignore_index=True)
    model = GLM(formula="delay ~ scale(x)").fit(dd.from_pandas(shifted, npartitions=5))
    x = shifted.x - 1e9
    slope, intercept = np.polyfit((x - x.mean()) / x.std(ddof=1), shifted.delay, 1)
    assert_allclose([model.intercept_, *model.coef_], [intercept, slope], rtol=1e-7)


def test_natural_splines(rows):
    new = pd.DataFrame({"x": [-3.0, 2.5, 7.0, 14.0]})
    expected = smf.ols("delay ~ 0 + cr(x, knots=[3, 6])", rows).fit()
    for function in ("ns", "cr"):
        model = GLM(formula=f"delay ~ {function}(x, knots=c(3, 6))").fit(rows)
        assert_allclose(model.predict(new), expected.predict(new), rtol=1e-9)
    model = GLM(formula="delay ~ 0 + cr(x, knots=[3, 6])").fit(rows)
    assert_allclose(model.coef_, expected.params, rtol=1e-9)


def test_splines_have_the_coefficients_of_r():
    k = np.arange(1, 41)
    frame = pd.DataFrame({"x": k**0.7, "y": np.sin(k**0.7 / 2) + np.cos(k)})
    # From lm(y ~ ns(x, knots=c(4, 9))) in R.
    expected = [0.426022976770631, -2.78986892063543, 0.116681725489796, -0.648545070317493]
    model = GLM(formula="y ~ ns(x, knots=c(4, 9))", cov_type="model").fit(frame)
    assert_allclose([model.intercept_, *model.coef_], expected, rtol=1e-11)


def test_a_b_spline_is_extended_only_on_request(rows):
    new = pd.DataFrame({"x": [12.0]})

    def prediction(options, frame=new):
        return GLM(formula=f"delay ~ bs(x{options})").fit(rows).predict(frame)

    with pytest.raises(ValueError, match="12 is outside its bounds"):
        prediction("")
    cubic = GLM(formula="delay ~ poly(x, 3, raw=True)").fit(rows)
    assert_allclose(cubic.coef_, np.polyfit(rows.x, rows.delay, 3)[2::-1], rtol=1e-8)
    assert_allclose(prediction(", extrapolation='extend'"), cubic.predict(new))
    assert_allclose(prediction(", extrapolation='clip'"), prediction("", rows.nlargest(1, "x")))


def test_offsets_add_up_and_are_used_again(rows):
    model = GLM("binomial", formula="y ~ g + offset(log(x))").fit(rows, offset="z")
    total = np.log(rows.x) + rows.z
    expected = GLM("binomial").fit(rows[["g"]], rows.y, offset=total)
    assert_allclose(model.coef_, expected.coef_, rtol=1e-9)
    assert_allclose(model.predict(rows), expected.predict(rows, offset=total), rtol=1e-9)


def test_a_dot_is_every_column_without_another_role(rows):
    frame = rows.rename(columns={"z": "odd ` name", "x": "unit price"})
    model = GLM("binomial", formula="I(delay > 15) ~ . - y - h + {`unit price`^2}")
    model.fit(frame, sample_weight="month")
    plain = frame.drop(columns=["y", "h", "delay"]).assign(square=rows.x**2)
    expected = GLM("binomial").fit(plain, rows.delay > 15, "month")
    assert_allclose(model.coef_, expected.coef_, rtol=1e-9)
    assert model.coef_table().index[:-1].equals(expected.coef_table().index[:-1])


def test_a_penalty_keeps_every_level(rows):
    model = LogisticRegression(C=0.1, formula="y ~ g * x + flag").fit(rows)
    levels = pd.get_dummies(rows.g).to_numpy(float)
    X = np.column_stack([levels, rows.x, rows.flag, levels * rows[["x"]].to_numpy()])
    expected = linear_model.LogisticRegression(C=0.1, solver="newton-cholesky", tol=1e-12)
    assert_allclose(model.coef_, expected.fit(X, rows.y).coef_, atol=1e-8)


def test_the_other_parameters_apply_to_a_formula(rows):
    ordered = rows.astype({"g": pd.CategoricalDtype(["c", "b", "a"])})
    model = GLM(formula="~ g + month + C(h)", categorical=["month"], reference={"h": "v"})
    terms = model.fit(ordered, "z").coef_table().index.tolist()
    assert terms == ["intercept", "g[b]", "g[a]", "month[2]", "month[10]", "h[u]"]
    terms = GLM(formula="z ~ C(h, Treatment('v')) + h * x").fit(rows).coef_table().index.tolist()
    assert terms == ["intercept", "h[u]", "x", "h[u]:x"]
    model = GLM(formula="z ~ h + g", fit_intercept=False).fit(rows)
    assert model.coef_table().index.tolist() == ["h[u]", "h[v]", "g[b]", "g[c]"]
    with pytest.warns(CollinearityWarning, match=r"C\(month\)\[10\]"):
        GLM(formula="z ~ month + C(month)").fit(rows)


def test_an_unseen_level(rows):
    model = GLM("binomial", formula="y ~ g * x + g * h").fit(rows)
    with pytest.raises(ValueError, match=r'"g" has levels that the fit did not see: "new"'):
        model.predict(rows.assign(g="new"))
    model.set_params(handle_unknown="baseline")
    assert_array_equal(model.predict(rows.assign(g="new")), model.predict(rows.assign(g="a")))
    with pytest.raises(ValueError, match=r'lacks columns .*"x"'):
        model.predict(rows.drop(columns="x"))
    with pytest.raises(ValueError, match='Row 0, column "x": expected a number'):
        model.predict(rows.assign(x="five"))


def test_frequency_weights_equal_repeated_rows(rows):
    model = GLM(formula="delay ~ g * scale(x) + ns(z, knots=[3])")
    counts = (rows.month // 2).to_numpy()
    expected = model.fit(rows.loc[rows.index.repeat(counts)]).coef_table()
    model.set_params(weight_type="frequency").fit(rows, sample_weight=counts)
    pd.testing.assert_frame_equal(model.coef_table(), expected, rtol=1e-7)


def test_joint_tests_and_intervals(rows):
    formula = "delay ~ C(month) + g * x"
    model, expected = (
        GLM(formula=formula, cov_type="HC0").fit(rows),
        smf.ols(formula, rows).fit(cov_type="HC0"),
    )
    tests = expected.wald_test_terms(scalar=True).table.statistic
    for ours, theirs in (("month", "C(month)"), ("C(month)", "C(month)"), ("x:g", "g:x")):
        assert model.wald_test(ours).statistic == pytest.approx(tests[theirs], rel=1e-8)
    bounds = model.mean_interval(rows[:5])[["ci_lower", "ci_upper"]]
    assert_allclose(bounds, expected.get_prediction(rows[:5]).conf_int())


def test_more_than_two_classes(rows):
    model = GLM("multinomial", formula="g ~ h * center(x)").fit(rows)
    expected = smf.mnlogit("code ~ h * center(x)", rows.assign(code=rows.g.map("abc".index)))
    assert_allclose(model.predict(rows), expected.fit(disp=False).predict(), rtol=1e-7)
    with pytest.raises(ValueError, match="takes no offset"):
        LogisticRegression(formula="g ~ x + offset(z)").fit(rows)


def test_a_search_over_formulas(rows):
    formulas = {"formula": ["y ~ h", "y ~ g * x + z"]}
    search = GridSearchCV(GLM("binomial"), formulas, cv=2, error_score="raise").fit(rows)
    assert search.best_params_ == {"formula": "y ~ g * x + z"}


def test_interactions_of_a_large_factor_are_never_dense():
    rng, n_rows = np.random.default_rng(1), 100_000
    frame = pd.DataFrame({"shop": rng.integers(300, size=n_rows), "x": rng.normal(size=n_rows)})
    frame["h"] = rng.integers(2, size=n_rows)
    frame["y"] = special.expit(frame.shop / 100) * frame.x + rng.normal(size=n_rows)
    tracemalloc.start()
    model = GLM(formula="y ~ 0 + C(shop):C(h) + C(shop):x").fit(frame)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * n_rows * len(model.coef_) / 4
    own = smf.ols("y ~ 0 + C(h) + x", frame[frame.shop == 7]).fit().params
    terms = ["shop[7]:h[0]", "shop[7]:h[1]", "shop[7]:x"]
    assert_allclose(model.coef_table().estimate[terms], own, rtol=1e-8)


def test_the_studies_take_a_formula(rows):
    model = GLM("binomial", formula="I(delay > 15) ~ g + x + z")
    runs = {"methods": ["refine"], "n_shards": [2], "n_replicates": 5}
    plain = parerm.coverage(GLM("binomial"), rows[["g", "x", "z"]], rows.delay > 15, **runs)
    pd.testing.assert_frame_equal(parerm.coverage(model, rows, **runs).table, plain.table)
