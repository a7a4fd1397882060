"""A ridge fit's tests and intervals are those of the model without the penalty."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from click.testing import CliRunner
from numpy.testing import assert_allclose
from scipy import special

import parerm
from parerm import GLM, GLMCV, LogisticRegression, LogisticRegressionCV, Ridge
from parerm._cli import main
from parerm.losses import NegativeBinomial

TESTED = ["unpenalised", "unpenalised_std_error"]


def rows(n=600, seed=0):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(rng.normal(size=(n, 2)), columns=["x", "z"])
    data["g"], data["h"] = rng.choice(list("abc"), n), rng.choice(list("uv"), n)
    data["firm"], data["w"] = rng.integers(0, 30, n), rng.uniform(0.5, 2.0, n)
    eta = 0.6 * data["x"] + 0.4 * (data["g"] == "b") - 0.2
    data["amount"], data["ok"] = eta + rng.normal(size=n), rng.random(n) < special.expit(eta)
    data["count"] = rng.poisson(np.exp(eta) * rng.gamma(3.0, 1 / 3, n))
    data["kind"] = (np.outer(eta, [0, 1, -1]) + rng.gumbel(size=(n, 3))).argmax(axis=1)
    return data.astype({"ok": int})


def assert_is_plain(table, plain, tol=0.05):
    """To within this many errors, and with errors that are off by at most this share."""
    plain = plain.loc[table.index]
    assert (np.abs(table["unpenalised"] - plain["estimate"]) <= tol * plain["std_error"]).all()
    assert_allclose(table["unpenalised_std_error"], plain["std_error"], rtol=tol)


FAMILIES = [
    ("gaussian", "amount"),
    ("huber", "amount"),
    ("binomial", "ok"),
    ("poisson", "count"),
    (NegativeBinomial("estimate"), "count"),
    ("multinomial", "kind"),
]


@pytest.mark.parametrize("alpha", [1e-4, 0.3, 1e9])
@pytest.mark.parametrize(("family", "target"), FAMILIES)
@pytest.mark.parametrize("roles", [{}, {"clusters": "firm", "sample_weight": "w"}])
def test_the_table_has_the_fit_without_a_penalty(family, target, alpha, roles):
    data, formula = rows(), f"{target} ~ x + z + g"
    model = GLM(family, formula=formula, alpha=alpha).fit(data, **roles)
    plain = GLM(family, formula=formula).fit(data, **roles)
    table = model.coef_table()
    is_number = table.index.get_level_values("term").isin(["x", "z"])
    assert_is_plain(table[is_number], plain.coef_table())
    assert table.loc[~is_number, [*TESTED, "p_value", "ci_lower"]].isna().all(axis=None)
    own = model.coef_table(of="penalised")
    assert_allclose(table[["estimate", "std_error"]], own[["estimate", "std_error"]])
    assert_allclose(own["z"], own["estimate"] / own["std_error"])
    # Either baseline gives only approximate joint degrees of freedom.
    assert_allclose(model.wald_test("g").statistic, plain.wald_test("g").statistic, rtol=0.1)


@pytest.mark.parametrize("cov_type", ["HC0", "HC3", "model"])
def test_named_errors_equal_statsmodels(cov_type):
    data, formula = rows(), "amount ~ x + g * h"
    model = Ridge(200.0, formula=formula, cov_type=cov_type).fit(data)
    theirs = smf.ols(formula, data).fit(cov_type=cov_type.replace("model", "nonrobust"))
    assert_allclose(model.coef_table().loc["x", TESTED], [theirs.params["x"], theirs.bse["x"]])
    plain = GLM(formula=formula, cov_type=cov_type).fit(data)
    assert_allclose(model.anova(), plain.anova())
    assert_allclose(model.mean_interval(data).iloc[:, 1:], plain.mean_interval(data).iloc[:, 1:])
    assert_allclose(model.mean_interval(data)["mean"], model.predict(data))


def test_only_identified_contrasts_are_tested():
    data = rows().assign(twice=lambda d: 2 * d["z"])
    model = Ridge(50.0, formula="amount ~ x + z + twice + g", cov_type="HC0").fit(data)
    theirs = smf.ols("amount ~ x + z + g", data).fit(cov_type="HC0")
    test = model.wald_test(contrast={"g[c]": 1, "g[a]": -1})
    assert_allclose(test.estimate, theirs.params["g[T.c]"])
    assert_allclose(test.std_error, theirs.bse["g[T.c]"])
    assert_allclose(model.wald_test(["z", "twice"]).p_value, theirs.pvalues["z"])
    assert model.coef_table()["p_value"].dropna().index.tolist() == ["x"]
    for term in ("z", "twice", "g[a]", "g[c]"):
        with pytest.raises(ValueError, match="do not determine"):
            model.wald_test(term)
        with pytest.raises(ValueError, match="do not determine"):
            model.wald_test(contrast={term: 1})


@pytest.mark.parametrize("absorb", ["", " | firm"])
@pytest.mark.parametrize(("alpha", "terms"), [(1e-4, "x + z"), (0.3, "x + z + g")])
def test_averages_have_the_unpenalised_intervals(absorb, alpha, terms, tmp_path):
    data, formula = rows(), f"ok ~ {terms}{absorb}"
    GLM("binomial", formula=formula, alpha=alpha).fit(data).save(tmp_path / "model.json")
    model, plain = parerm.load(tmp_path / "model.json"), GLM("binomial", formula=formula).fit(data)
    assert_is_plain(model.coef_table().loc[["x", "z"]], plain.coef_table())
    assert_is_plain(model.marginal_effects(data), plain.marginal_effects(data))
    average = model.average_prediction(data)
    assert_is_plain(average, plain.average_prediction(data))
    assert_allclose(average["estimate"], model.predict(data).mean())


@pytest.mark.parametrize(("shape", "cause"), [((20, 50), "no more rows"), ((200, 3), "perfectly")])
def test_wide_or_separable_rows_fit_in_silence_and_have_no_tests(shape, cause, tmp_path):
    X = np.random.default_rng(0).normal(size=shape)
    LogisticRegression().fit(X, X[:, 0] > 0).save(tmp_path / "model.json")
    model = parerm.load(tmp_path / "model.json")
    table = model.coef_table()
    assert table["std_error"].notna().all()
    assert table[[*TESTED, "p_value", "ci_upper"]].isna().all(axis=None)
    assert cause in str(model.summary())
    with pytest.raises(ValueError, match=cause):
        model.wald_test("x0")
    with pytest.warns(parerm.StandardErrorWarning, match=cause):
        assert model.mean_interval(X)["ci_lower"].isna().all()
    with pytest.warns(parerm.StandardErrorWarning, match=cause):
        assert model.marginal_effects(X)["ci_lower"].isna().all()


def test_a_separated_term_leaves_the_others_their_tests():
    data = rows().assign(rare=lambda d: 1.0 * (d["ok"] == 1) * (d["z"] > 1.5))
    table = LogisticRegression(formula="ok ~ x + rare", cov_type="HC0").fit(data).coef_table()
    theirs = smf.logit("ok ~ x", data[data["rare"] == 0]).fit(disp=0, cov_type="HC0")
    assert_allclose(table.loc["x", TESTED], [theirs.params["x"], theirs.bse["x"]], rtol=1e-3)
    assert table.loc["rare", TESTED].isna().all()


@pytest.mark.parametrize("C", [1.0, 0.01])
def test_large_files_are_not_read_again(C, tmp_path):
    data = rows(300_000)[["x", "z", "g", "ok"]]
    data.to_parquet(tmp_path / "rows.parquet", row_group_size=10_000)
    files = parerm.read(tmp_path / "rows.parquet")
    model = LogisticRegression(C=C, cache=False).fit(files, "ok")
    plain = GLM("binomial", cache=False).fit(files, "ok")
    assert model.report_.data_reads == plain.report_.data_reads
    assert_is_plain(model.coef_table().loc[["x", "z"]], plain.coef_table())
    assert_allclose(model.wald_test("g").statistic, plain.wald_test("g").statistic, rtol=0.01)


@pytest.mark.filterwarnings("ignore::parerm.StandardErrorWarning")
def test_rare_levels_cost_uncached_rows_no_read():
    data = rows(60_000)[["x", "ok"]]
    data["g"] = np.random.default_rng(1).geometric(0.5, len(data)).astype(str)
    model = LogisticRegression(cache=False).fit(data, "ok")
    bare = LogisticRegression(cache=False, cov_type=None).fit(data, "ok")
    assert model.report_.data_reads <= bare.report_.data_reads + 1  # for the errors themselves
    with pytest.warns(parerm.SeparationWarning):
        plain = GLM("binomial", cov_type="HC0").fit(data, "ok").coef_table()
    assert_is_plain(model.coef_table().loc[["x"]], plain)
    test = model.wald_test(contrast={"g[2]": 1, "g[1]": -1})
    assert abs(test.estimate[0] - plain.loc["g[2]", "estimate"]) < 0.05 * test.std_error[0]
    rare = model.wald_test(contrast={"g[14]": 1, "g[1]": -1})
    assert abs(rare.estimate[0] - plain.loc["g[14]", "estimate"]) < 0.05 * rare.std_error[0]


@pytest.mark.filterwarnings("ignore::parerm.SeparationWarning")
@pytest.mark.parametrize("cache", [True, False])
@pytest.mark.parametrize("separated", ["Baseline", "later"])
@pytest.mark.parametrize("coding", ["factor", "dummies", "weighted"])
def test_rare_levels_are_refitted_without_the_other_rows(coding, separated, cache):
    data = rows(260_000)[["x", "z", "g", "ok", "w"]]
    data.loc[:11, "g"], data.loc[12:41, "g"] = "rare", "scarce"
    data.loc[50:54, ["g", "ok"]] = separated, 1
    y, weights = data.pop("ok"), data.pop("w").to_numpy()
    X = pd.get_dummies(data, drop_first=True, dtype=float) if coding == "dummies" else data
    given = {"sample_weight": weights} if coding == "weighted" else {}
    options = {"drop_first": True, "cache": cache}
    model = LogisticRegression(**options).fit(X, y, **given)
    bare = LogisticRegression(**options, cov_type=None).fit(X, y, **given)
    plain = GLM("binomial", cov_type="HC2").fit(X, y, **given).coef_table()
    table = model.coef_table()
    assert table["p_value"].isna().equals(plain["p_value"].isna())
    assert_is_plain(table.dropna(), plain)
    assert model.report_.rounds <= bare.report_.rounds + (8 if cache else 1)


def test_sums_undo_a_light_penalty_and_say_when_they_cannot():
    data = rows(4000)[["x", "z", "amount"]]
    plain, halves = GLM().fit(data, "amount").coef_table(), (data[:2000], data[2000:])
    updated = Ridge().fit(halves[0], "amount").partial_fit(halves[1], "amount")
    combined = parerm.combine([Ridge().share(half, "amount") for half in halves])
    for model in (updated, combined):
        assert_is_plain(model.coef_table(), plain)
    heavy = Ridge(1e5, cov_type="model").fit(halves[0], "amount").partial_fit(halves[1], "amount")
    assert heavy.coef_table()["p_value"].isna().all()
    assert "warm_start=True" in str(heavy.summary())


@pytest.mark.parametrize(
    "model",
    [
        GLMCV("binomial", alphas=[1.0, 0.1]),
        LogisticRegressionCV(Cs=[0.01, 0.1]),
        GLM("binomial", alpha=0.1, method="admm"),
    ],
)
def test_other_ways_to_a_penalised_fit(model):
    data = rows()[["x", "z", "ok"]]
    plain = GLM("binomial").fit(data, "ok").coef_table()
    assert_is_plain(model.fit(data, "ok").coef_table(), plain)


def shrunk(seed):
    """x0 is shrunk hard, and x1, which has no effect, stands in for it."""
    rng = np.random.default_rng(seed)
    u, v = rng.normal(size=(2, 500))
    return np.column_stack([0.1 * u, 0.8 * u + 0.6 * v]), rng.random(500) < special.expit(u)


def test_intervals_cover_the_true_coefficients():
    tables = [LogisticRegression().fit(*shrunk(seed)).coef_table() for seed in range(200)]
    covered = [(t["ci_lower"] < [0, 10, 0]) & (t["ci_upper"] > [0, 10, 0]) for t in tables]
    assert pd.DataFrame(covered).mean().between(0.92, 0.99).all()


def test_stars_figures_and_the_command_follow(tmp_path):
    model = LogisticRegression().fit(*shrunk(0))
    table = model.coef_table(exponentiate=True)
    assert model.coef_table(of="penalised").loc["x1", "p_value"] < 0.001
    (line,) = (own for own in parerm.model_table(model).splitlines() if own.startswith("x1"))
    assert "*" not in line
    figure = parerm.plot_intervals(model, tmp_path / "odds.png", exponentiate=True)
    assert_allclose(figure.axes[0].lines[0].get_xdata(), table["unpenalised"].iloc[1:])
    model.save(tmp_path / "model.json")
    for of, is_shown in (("unpenalised", True), ("penalised", False)):
        result = CliRunner().invoke(main, ["summary", str(tmp_path / "model.json"), "--of", of])
        assert result.exit_code == 0
        assert ("unpenalised_std_error" in result.output) == is_shown
