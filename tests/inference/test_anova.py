import json

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from click.testing import CliRunner
from scipy import stats

import parerm
from parerm import (
    GLM,
    CollinearityWarning,
    LinearRegression,
    LogisticRegression,
    StandardErrorWarning,
)
from parerm._cli import main
from tests.support import make_rows, make_table

FORMULA = "y ~ size + colour * count"
# Each term, with the larger and the smaller model of its test.
NESTED = {
    "size": ("size + colour * count", "colour * count"),
    "colour": ("size + colour + count", "size + count"),
    "count": ("size + colour + count", "size + colour"),
    "colour:count": ("size + colour * count", "size + colour + count"),
}


def deviance_changes(table, family, **options):
    def fit(terms):
        return smf.glm(f"y ~ {terms}", table, family=family, **options).fit(tol=1e-12)

    return np.array([fit(small).deviance - fit(large).deviance for large, small in NESTED.values()])


@pytest.mark.parametrize("n_shards", [1, 3, 16])
def test_likelihood_ratios_are_the_changes_in_deviance(n_shards):
    table = make_table()
    anova = GLM("binomial", formula=FORMULA, n_shards=n_shards).fit(table).anova(table, test="lr")
    expected = deviance_changes(table, sm.families.Binomial())
    assert anova.df.to_dict() == {"size": 1, "colour": 2, "count": 1, "colour:count": 2}
    np.testing.assert_allclose(anova.statistic, expected, rtol=1e-7)
    np.testing.assert_allclose(anova.p_value, stats.chi2.sf(expected, anova.df), rtol=1e-6)


def test_a_loaded_model_uses_its_own_columns_again(tmp_path, anywhere):
    rng, table = np.random.default_rng(1), make_table()
    table["time"] = rng.uniform(1, 3, len(table))
    table["y"] = rng.poisson(table.time * np.exp(0.1 * table["size"]))
    table.to_csv(tmp_path / "rows.csv", index=False)
    GLM("poisson", formula=FORMULA).fit(table, exposure="time").save(tmp_path / "model.json")
    anova = parerm.load(tmp_path / "model.json").anova(
        parerm.read(tmp_path / "rows.csv"), test="lr"
    )
    expected = deviance_changes(table, sm.families.Poisson(), exposure=table.time)
    np.testing.assert_allclose(anova.statistic, expected, atol=1e-5)


def test_a_dispersion_scales_the_statistic():
    rng, table = np.random.default_rng(2), make_table()
    table["y"] = rng.gamma(4.0, np.exp(0.05 * table["size"]))
    family = sm.families.Gamma(sm.families.links.Log())
    scale = smf.glm(FORMULA, table, family=family).fit(tol=1e-12).scale
    anova = GLM("gamma", formula=FORMULA).fit(table).anova(table, test="lr")
    np.testing.assert_allclose(anova.statistic, deviance_changes(table, family) / scale, rtol=1e-6)


def test_least_squares_gives_the_classical_tests_of_type_two():
    table = make_table().assign(y=lambda t: t.y + np.random.default_rng(3).normal(size=len(t)))
    model = LinearRegression(formula=FORMULA, cov_type="model", use_t=True).fit(table)
    classical = sm.stats.anova_lm(smf.ols(FORMULA, table).fit(), typ=2).loc[list(NESTED)]
    np.testing.assert_allclose(model.anova().statistic, classical.F, rtol=1e-8)
    np.testing.assert_allclose(model.anova().p_value, classical["PR(>F)"], rtol=1e-6)
    assert (model.anova().df_denominator == len(table) - 7).all()
    ratios = [
        2 * (smf.ols(f"y ~ {large}", table).fit().llf - smf.ols(f"y ~ {small}", table).fit().llf)
        for large, small in NESTED.values()
    ]
    np.testing.assert_allclose(model.anova(table, test="lr").statistic, ratios, rtol=1e-7)


def test_wald_tests_do_not_depend_on_the_baseline():
    first, second = (
        GLM("binomial", formula=FORMULA, reference={"colour": level}, cov_type="HC0").fit(
            make_table()
        )
        for level in ("blue", "red")
    )
    pd.testing.assert_frame_equal(first.anova(), second.anova(), rtol=1e-7)
    assert first.anova().statistic["colour:count"] == first.wald_test("colour:count").statistic


def test_a_multinomial_term_is_tested_in_every_class():
    table = make_table().drop(columns="flag")
    model = LogisticRegression(C=np.inf).fit(table, "colour")
    X, y = sm.add_constant(table.drop(columns="colour")), pd.factorize(table.colour)[0]
    full = sm.MNLogit(y, X).fit(disp=0).llf
    ratios = [2 * (full - sm.MNLogit(y, X.drop(columns=c)).fit(disp=0).llf) for c in X.columns[1:]]
    np.testing.assert_allclose(model.anova(table, test="lr").statistic, ratios, rtol=1e-6)
    assert model.anova().df.tolist() == [2, 2, 2]
    assert model.anova().statistic["y"] == pytest.approx(model.wald_test("y").statistic)


def test_the_refits_of_uncached_rows_share_their_reads():
    X, y = make_rows(60_000, 12)
    reads = []

    def counted(part):
        reads.append(len(part))
        return part

    table = pd.DataFrame(X).add_prefix("x").assign(y=y)
    lazy = dd.from_pandas(table, npartitions=6).map_partitions(counted, meta=table)
    model = GLM("binomial", cache=False).fit(table, "y")
    anova = model.anova(lazy, test="lr")
    assert sum(reads) <= 9 * len(table)
    design = sm.add_constant(X)
    full = sm.Logit(y, design).fit(disp=0).llf
    ratios = [2 * (full - sm.Logit(y, np.delete(design, j, 1)).fit(disp=0).llf) for j in (1, 5, 12)]
    np.testing.assert_allclose(anova.statistic.iloc[[0, 4, 11]], ratios, atol=1e-4)


@pytest.mark.filterwarnings("ignore::parerm.CollinearityWarning")
@pytest.mark.parametrize("family", ["binomial", "gaussian"])
def test_a_term_that_another_can_replace_has_no_degrees_of_freedom(family):
    table = make_table().assign(twice=lambda t: 2 * t["size"])
    model = GLM(family).fit(table, "y")
    anova = model.anova(table, test="lr")
    assert anova.df.to_dict() == {"size": 0, "colour": 2, "count": 1, "flag": 1, "twice": 0}
    assert anova.p_value.isna().tolist() == [True, False, False, False, True]
    assert model.anova().df["twice"] == 0


def test_a_separated_term_has_a_likelihood_ratio_but_no_wald_test():
    table = make_table()[["size", "y"]].assign(rare=lambda t: t.y * (t.index < 40))
    with pytest.warns(parerm.SeparationWarning):
        model = GLM("binomial").fit(table, "y")
    with pytest.warns(StandardErrorWarning, match='no Wald test of "rare"'):
        assert model.anova().p_value.isna().tolist() == [False, True]
    rest, everything = (
        smf.logit("y ~ size", t).fit(disp=0) for t in (table[table.rare == 0], table)
    )
    ratio = model.anova(table, test="lr").statistic["rare"]
    assert ratio == pytest.approx(2 * (rest.llf - everything.llf), rel=1e-6)


def test_a_likelihood_that_the_sandwich_contradicts_is_warned_of():
    rng = np.random.default_rng(4)
    table = pd.DataFrame({"x": rng.normal(size=2000), "y": rng.negative_binomial(1, 0.2, 2000)})
    with pytest.warns(StandardErrorWarning, match='tests of "x" cannot be trusted'):
        GLM("poisson", cov_type="model").fit(table, "y").anova(table, test="lr")
    firm = np.arange(2000) // 20
    table = table.assign(firm=firm, policy=rng.normal(size=100)[firm])
    table["y"] = rng.normal(size=100)[firm] + rng.normal(size=2000)
    with pytest.warns(StandardErrorWarning, match='tests of "policy" cannot be trusted'):
        GLM().fit(table, "y", clusters="firm").anova(table, test="lr")


def test_other_rows_than_the_fits_are_refused():
    table = make_table()
    weights = np.random.default_rng(5).integers(1, 3, len(table))
    model = GLM("binomial", weight_type="sampling").fit(table, "y", weights)
    with pytest.raises(ValueError, match="needs the rows"):
        model.anova(test="lr")
    with pytest.raises(ValueError, match="there are 1,000 rows, and the fit had 1,500"):
        model.anova(table[:1000], test="lr", sample_weight=weights[:1000])
    with pytest.raises(ValueError, match="their deviance is"):
        model.anova(table, test="lr")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"alpha": 0.1}, "penalised"),
        ({"family": "huber"}, "no likelihood"),
    ],
)
def test_a_model_without_a_likelihood_ratio_still_has_wald_tests(options, cause):
    model = GLM(**options).fit(make_table(), "size")
    with pytest.raises(ValueError, match=cause):
        model.anova(make_table(), test="lr")
    assert model.anova().statistic["y"] == pytest.approx(model.coef_table().z["y"] ** 2)


def test_a_column_finds_its_spline_and_transforms():
    formula = "y ~ bs(size, knots=[5]) + log(count + 1) + I(count**2) + flag"
    model = GLM("binomial", formula=formula, cov_type="HC0").fit(make_table())
    assert model.wald_test("size").statistic == model.anova().statistic["bs(size, knots=[5])"]
    test = model.wald_test("count")
    assert test.terms == ("log(count + 1)", "I(count**2)")
    assert str(test).splitlines() == [
        'Wald test of "log(count + 1)", "I(count**2)"',
        "Hypothesis: each of 2 terms equals 0",
        f"Chi-square: {test.statistic:#.5g} on 2 df",
        f"p-value:    {test.p_value:.4f}",
    ]


def test_the_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = make_table()
    table.to_parquet("rows.parquet")
    fit = ["fit", "rows.parquet", "--family", "binomial", "--target", "y", "--output", "m.json"]
    assert CliRunner().invoke(main, [*fit, "--features", "colour,size"]).exit_code == 0
    result = CliRunner().invoke(main, ["anova", "m.json", "rows.parquet", "--format", "json"])
    full, without = (smf.logit(f"y ~ {f}", table).fit(disp=0) for f in ("colour + size", "size"))
    row = json.loads(result.stdout)["terms"][0]
    assert (row["term"], row["df"]) == ("colour", 2)
    assert row["statistic"] == pytest.approx(2 * (full.llf - without.llf))
    assert "Wald tests" in CliRunner().invoke(main, ["anova", "m.json"]).stderr
    assert CliRunner().invoke(main, ["anova", "m.json", "--test", "lr"]).exit_code == 2


def crossed_table():
    rng, n = np.random.default_rng(6), 2000
    table = pd.DataFrame({"x": rng.normal(size=n), "on": rng.random(n) < 0.4})
    table["g"], table["h"] = rng.choice(list("abc"), n), rng.choice(list("uvwz"), n)
    eta = 0.4 * table.x + 0.3 * (table.g == "b") + rng.logistic(size=n)
    return table.assign(y=eta > 0, grade=np.digitize(eta, [-0.5, 1]), size=eta)


@pytest.mark.parametrize(
    "formula",
    [
        "y ~ g + h + x",
        "y ~ g * h + x",
        "y ~ g * x * on",
        "y ~ g:h + x",
        "y ~ g + g:x",
        "y ~ g * cr(x, df=3)",
        "grade ~ g * x",
    ],
)
def test_a_slight_ridge_hardly_changes_the_tests_though_it_keeps_every_level(formula):
    table = crossed_table()
    ridge, plain = (
        LogisticRegression(C, formula=formula, cov_type="HC0").fit(table) for C in (1e3, np.inf)
    )
    pd.testing.assert_frame_equal(ridge.anova(), plain.anova(), rtol=2e-3, atol=1e-3)
    assert ridge.wald_test().df == plain.wald_test().df
    assert ridge.wald_test().statistic == pytest.approx(plain.wald_test().statistic, rel=1e-3)


@pytest.mark.parametrize("penalty_factor", [None, {"g[a]": 3.0}])
def test_a_penalised_factor_has_one_degree_of_freedom_fewer_than_levels(penalty_factor):
    table = crossed_table()[["g", "x", "y"]]
    ridge = LogisticRegression(100.0, penalty_factor=penalty_factor).fit(table, "y")
    expected = LogisticRegression(np.inf).fit(table, "y").wald_test("g").statistic
    assert (ridge.wald_test("g").df, ridge.anova().df["g"]) == (2, 2)
    assert ridge.wald_test("g").statistic == pytest.approx(expected, rel=1e-3)
    assert ridge.anova().statistic["g"] == pytest.approx(expected, rel=1e-3)


@pytest.mark.filterwarnings("ignore:The standard errors of 1 term")
def test_a_penalised_interaction_with_an_empty_cell_has_the_unpenalised_tests():
    table = crossed_table().query("g != 'a' or h != 'u'")
    model = LogisticRegression(formula="y ~ g * h + x", cov_type="HC0", tol=1e-6).fit(table)
    with pytest.warns(CollinearityWarning):
        plain = GLM("binomial", formula="y ~ g * h + x", cov_type="HC0").fit(table)
    pd.testing.assert_frame_equal(model.anova(), plain.anova(), rtol=1e-4)


@pytest.mark.parametrize("formula", ["size ~ poly(x, 3, raw=True)", "size ~ g * x"])
def test_wald_tests_do_not_depend_on_a_columns_origin(formula):
    table = crossed_table()
    shifted = table.assign(x=3 * table.x + (2010 if "poly" in formula else 1e7))
    near, far = (GLM(formula=formula).fit(rows) for rows in (table, shifted))
    pd.testing.assert_frame_equal(far.anova(), near.anova(), rtol=1e-4)
    assert far.wald_test().df == near.wald_test().df
    assert far.wald_test().statistic == pytest.approx(near.wald_test().statistic, rel=1e-4)


@pytest.mark.filterwarnings("ignore:(With only 5 clusters|This test cannot be trusted)")
def test_too_few_clusters_for_an_interaction_leave_its_parts_untested():
    table = crossed_table().assign(firm=lambda t: t.index % 5)
    model = GLM(formula="size ~ g * h + x").fit(table, clusters="firm")
    with pytest.warns(StandardErrorWarning, match='no Wald test of "g", "h", "g:h"'):
        assert model.anova().p_value.isna().tolist() == [True, True, False, True]


def test_unpenalised_terms_take_the_effects_that_they_share():
    table = crossed_table()
    ridge = GLM(
        formula="size ~ g * h", alpha=1e-7, penalty_factor={"g": 0, "h": 0}, cov_type="HC0"
    ).fit(table)
    plain = GLM(formula="size ~ g * h", cov_type="HC0").fit(table)
    pd.testing.assert_frame_equal(ridge.anova(), plain.anova(), rtol=1e-4)
    assert ridge.wald_test().df == 11
    assert ridge.wald_test("g:h").statistic == pytest.approx(plain.anova().statistic["g:h"], 1e-4)
    slopes = GLM(formula="size ~ g * x", alpha=0.01, penalty_factor={"g:x": 0}).fit(table)
    assert slopes.anova().df.tolist() == GLM(formula="size ~ g * x").fit(table).anova().df.tolist()
