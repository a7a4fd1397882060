"""The errors that a fit gets with no option: their values, their cost and their coverage."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import parerm
from parerm import GLM, StandardErrorWarning
from parerm._covariance import effective_counts
from parerm._covariance.automatic import AMPLE
from tests.designs import INTERVALS, TESTS, cases
from tests.textbook import adjusted


def make(n_rows, n_rare=5, seed=0):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"x": rng.lognormal(0, 0.6, n_rows), "z": rng.normal(size=n_rows)})
    table["rare"] = 1.0 * (rng.permutation(n_rows) < n_rare)
    table["y"] = table.z + rng.normal(size=n_rows) * table.x
    return table.assign(count=rng.poisson(np.exp(1 + 0.3 * table.z)))


def design_of(table):
    return np.column_stack([np.ones(len(table)), table[["x", "z", "rare"]]])


@pytest.mark.parametrize(("family", "target"), [("gaussian", "y"), ("poisson", "count")])
@pytest.mark.parametrize("n_shards", [1, 3])
def test_few_rows_get_hc2_with_satterthwaites_degrees_of_freedom(family, target, n_shards):
    table = make(60)
    model = GLM(family, formula=f"{target} ~ x + z + rare", n_shards=n_shards, tol=1e-8).fit(table)
    mean = model.predict(table)
    root = np.sqrt(mean) if family == "poisson" else np.ones(60)
    residuals = (table[target] - mean).to_numpy() / root
    errors, df = adjusted(root[:, None] * design_of(table), residuals, range(60), np.eye(4), 0.5)
    found = model.coef_table()
    assert_allclose(found.std_error, errors, rtol=1e-6)
    assert_allclose(found.df, df, rtol=0.03)  # a bound stands in where it is this close
    assert_allclose(found.ci_upper - found.estimate, stats.t.ppf(0.975, found.df) * errors, 1e-6)
    assert "HC2 sandwich, 95% intervals by Student's t on Satterthwaite's" in str(model.summary())


def test_few_clusters_get_cr2():
    table = make(200, n_rare=40).assign(g=np.sqrt(np.arange(200)).astype(int))
    model = GLM(formula="y ~ x + z + rare", n_shards=3).fit(table, clusters="g")
    residuals = (table.y - model.predict(table)).to_numpy()
    errors, df = adjusted(design_of(table), residuals, table.g, np.eye(4), 0.5)
    assert_allclose(model.coef_table().std_error, errors, rtol=1e-6)
    assert_allclose(model.coef_table().df, df, rtol=0.05)


def test_two_groups_get_welchs_error():
    table = make(100, n_rare=4)
    row = GLM(formula="y ~ rare").fit(table).coef_table().loc["rare"]
    groups = [table.y[table.rare == k] for k in (1, 0)]
    assert row.estimate / row.std_error == pytest.approx(
        stats.ttest_ind(*groups, equal_var=False).statistic
    )


def test_a_balanced_factor_gets_about_the_classical_f_test():
    g = np.repeat(list("abcd"), 30)
    noise = np.tile(np.random.default_rng(0).normal(size=30), 4)
    y = noise + np.repeat([0, 0.2, 0.5, -0.1], 30)
    test = GLM(formula="y ~ g").fit(pd.DataFrame({"g": g, "y": y})).wald_test("g")
    assert test.p_value == pytest.approx(stats.f_oneway(*y.reshape(4, 30)).pvalue, abs=0.01)


def test_errors_do_not_jump_where_the_rule_switches():
    kinds = set()
    for n_rare in range(AMPLE - 150, AMPLE + 200, 50):
        table = make(6000, n_rare)
        model = GLM(formula="y ~ z + rare").fit(table)
        named = GLM(formula="y ~ z + rare", cov_type="HC2").fit(table)
        assert_allclose(model.coef_table().std_error, named.coef_table().std_error, rtol=0.003)
        kinds.add(model._fitted.cov_type)
    assert kinds == {"HC1", "HC2"}


def test_a_rare_dummy_in_large_files_takes_no_further_read(anywhere, tmp_path):
    table = make(400_000)
    for k, rows in table.groupby(table.index // 100_000):
        rows.to_parquet(tmp_path / f"{k}.parquet", index=False)
    default, plain, named = (
        GLM(formula="y ~ x + z + rare", cache=False, cov_type=kind)
        for kind in ("auto", "HC0", "HC2")
    )
    default.fit(parerm.read(tmp_path))
    for model in (plain, named):
        with pytest.warns(StandardErrorWarning, match="rare"):
            model.fit(parerm.read(tmp_path))
    assert default.report_.data_reads == plain.report_.data_reads
    assert_allclose(default.coef_table().std_error, named.coef_table().std_error, rtol=1e-3)
    assert default.coef_table().df["rare"] == pytest.approx(4, abs=0.1)


@pytest.mark.parametrize("clusters", [None, "g"])
def test_what_one_unit_decides_has_no_error(clusters, tmp_path):
    table = make(300, n_rare=1).assign(g=np.arange(300) // 10)
    if clusters:
        table["rare"] = 1.0 * (table.g == 0)
    with pytest.warns(StandardErrorWarning, match='no standard error for 1 term: "rare"'):
        model = GLM(formula="y ~ z + rare").fit(table, clusters=clusters)
    model.save(tmp_path / "model.json")
    loaded = parerm.load(tmp_path / "model.json")
    assert model.coef_table().p_value.isna().tolist() == [False, False, True]
    pd.testing.assert_frame_equal(loaded.coef_table(), model.coef_table())
    with pytest.raises(ValueError, match="rests on a single"):
        loaded.wald_test("rare")


def test_a_saved_model_has_the_same_joint_tests(tmp_path):
    model = GLM(formula="y ~ x + z + rare").fit(make(40))
    model.save(tmp_path / "model.json")
    pd.testing.assert_frame_equal(parerm.load(tmp_path / "model.json").anova(), model.anova())
    terms = ["x", "rare"]
    assert (
        parerm.load(tmp_path / "model.json").wald_test(terms).p_value
        == model.wald_test(terms).p_value
    )


def test_absorbed_factors_supply_the_clusters():
    table = make(300, n_rare=100).assign(year=np.arange(300) % 10, state=np.arange(300) // 10)
    model = GLM(formula="y ~ x + z | year + state")
    found = model.fit(table).coef_table()
    assert 'CR2 (30 clusters) by "state"' in str(model.summary())
    assert_allclose(found, model.fit(table, clusters="state").coef_table(), rtol=1e-9)
    named = model.set_params(cov_type="CR2").fit(table, clusters="state").coef_table()
    assert_allclose(found, named, rtol=1e-6)


def test_two_way_errors_are_no_smaller_than_either_way_whatever_the_units():
    table = make(100, n_rare=50).assign(a=np.arange(100) % 10, b=np.arange(100) // 10)

    def errors(table, clusters, **options):
        model = GLM(formula="y ~ x + z", **options).fit(table, clusters=clusters)
        return model.coef_table().std_error

    both = errors(table, ["a", "b"])
    for way in "ab":
        with pytest.warns(StandardErrorWarning, match="only 10 clusters"):
            assert (both >= errors(table, way, cov_type="cluster")).all()
    assert_allclose(errors(table.assign(x=1000 * table.x), ["a", "b"]), both / [1, 1000, 1], 1e-6)


N_REPLICATES = 150


@pytest.mark.parametrize(
    "name",
    [
        "Least squares, 4 columns, 25 rows",
        "A dummy on 3 of 300 rows",
        "Half of 6 clusters treated",
        "`LogisticRegression()`, a null beside a strong slope",
        "10 by 10, both absorbed and clustered",
    ],
)
def test_intervals_cover(name):
    ends = [(*case.answer(), case.truth) for case in cases(INTERVALS[name], N_REPLICATES)]
    lower, upper, truth = np.transpose(ends)
    assert ((lower <= truth) & (truth <= upper)).mean() >= 0.92


@pytest.mark.parametrize("name", ["A factor of 20 levels of 10 rows", "10 terms on 40 clusters"])
def test_joint_tests_keep_their_size(name):
    p_values = np.array([case.answer()[0] for case in cases(TESTS[name], N_REPLICATES)])
    assert (p_values >= 0.05).mean() >= 0.92
    assert np.median(p_values) < 0.7


@pytest.mark.parametrize("n_states", [12, 30])
def test_a_panel_is_clustered_by_its_units_in_either_order(n_states):
    year, state = np.divmod(np.arange(25 * n_states), n_states)
    table = make(len(year)).assign(fiscal_year=year, state=state)
    found = GLM(formula="y ~ x | fiscal_year + state").fit(table)
    expected = GLM(formula="y ~ x | state + fiscal_year").fit(table, clusters="state")
    assert_allclose(found.coef_table(), expected.coef_table(), rtol=1e-6)


def test_a_vanishing_ridge_leaves_an_updates_degrees_of_freedom():
    table, found = make(600, n_rare=8), []
    for alpha in (0.0, 1e-12):
        model = GLM(formula="y ~ x + rare", alpha=alpha).fit(table[::2])
        found.append(model.partial_fit(table[1::2]).coef_table().df)
    assert_allclose(*found, rtol=0.01)
    assert found[0]["rare"] == pytest.approx(7)


def test_a_mean_without_an_error_says_why():
    table = make(300, n_rare=1)
    with pytest.warns(StandardErrorWarning):
        model = GLM(formula="y ~ z + rare").fit(table)
    with pytest.warns(StandardErrorWarning, match="may have no interval.*single row"):
        assert model.mean_interval(table).ci_lower.isna().equals(table.rare == 1)


@pytest.mark.parametrize("giant", [0.0, 0.7])
def test_a_sample_finds_no_correlation_in_large_clusters_that_have_none(monkeypatch, giant):
    rng, n = np.random.default_rng(0), 200_000
    clusters = np.where(rng.random(n) < giant, 0, rng.integers(12, size=n))
    X = rng.normal(size=(n, 2))
    y = X[:, 0] + rng.normal(size=n)
    tables = [GLM(random_state=k).fit(X, y, clusters=clusters).coef_table() for k in range(4)]
    monkeypatch.setattr(effective_counts, "FEW_CELLS", np.inf)
    whole = GLM().fit(X, y, clusters=clusters).coef_table()
    for table in tables:
        assert_allclose(table.df, whole.df, rtol=0.1)
        assert_allclose(table.std_error, whole.std_error, rtol=0.03)
