"""The negative binomial's estimated dispersion, Pearson's dispersion, and the cloglog link."""

import json

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from click.testing import CliRunner
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning

import parerm
from parerm import GLM, GLMCV
from parerm._cli import main
from parerm.losses import NegativeBinomial, Poisson

ESTIMATE = NegativeBinomial("estimate")


def counts(n_rows=1500, dispersion=0.6, seed=0):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(n_rows, 2)), columns=["a", "b"])
    mean = np.exp(1 + 0.4 * table.a - 0.1 * table.b)
    return table.assign(y=rng.poisson(mean * rng.gamma(1 / dispersion, dispersion, n_rows)))


def design(table):
    return sm.add_constant(table[["a", "b"]])


def joint_fit(table, exposure=None, **options):
    model = sm.NegativeBinomial(table.y, design(table), exposure=exposure)
    start = model.fit(disp=0, maxiter=200).params
    return model.fit(start, method="newton", tol=1e-13, disp=0, **options)


def with_dispersion(model):
    table, report = model.coef_table(), model.report_
    return (
        np.append(table.estimate, report.estimated_dispersion),
        np.append(table.std_error, report.dispersion_std_error),
    )


TABLE = counts()


@pytest.mark.parametrize("n_shards", [1, 5])
@pytest.mark.parametrize("cov_type", ["model", "HC0", "cluster"])
def test_the_joint_fit_is_statsmodels(cov_type, n_shards):
    groups, years = np.arange(1500) % 60, 1.0 + np.arange(1500) % 3
    options = {"cov_type": "nonrobust" if cov_type == "model" else cov_type}
    if cov_type == "cluster":
        options["cov_kwds"] = {"groups": groups, "use_correction": False}
    theirs = joint_fit(TABLE, years, **options)
    model = GLM(ESTIMATE, cov_type=cov_type, n_shards=n_shards)
    model.fit(TABLE, "y", exposure=years, clusters=groups if cov_type == "cluster" else None)
    correction = np.sqrt(60 / 59 * 1499 / 1497) if cov_type == "cluster" else 1.0
    estimates, errors = with_dispersion(model)
    assert_allclose(estimates, theirs.params, rtol=1e-7)
    assert_allclose(errors, correction * theirs.bse, rtol=1e-6)
    assert_allclose([model.report_.log_likelihood, model.report_.aic], [theirs.llf, theirs.aic])
    assert model.family_ == NegativeBinomial(model.report_.estimated_dispersion)
    assert model.family == ESTIMATE


@pytest.mark.parametrize("form", ["dask", "uncached file", "sparse"])
def test_every_input_gives_the_joint_fit(form, anywhere, tmp_path):
    table = counts(60_000)
    table.to_parquet(tmp_path / "rows.parquet", row_group_size=5000)
    arguments = {
        "dask": (dd.from_pandas(table.sort_values("y"), npartitions=4, sort=False), "y"),
        "uncached file": (parerm.read(tmp_path / "rows.parquet"), "y"),
        "sparse": (sparse.csr_array(table[["a", "b"]].to_numpy()), table.y),
    }[form]
    model = GLM(ESTIMATE, cache=form != "uncached file").fit(*arguments)
    theirs, (estimates, errors) = joint_fit(table, cov_type="HC0"), with_dispersion(model)
    assert model.report_.converged
    assert np.abs((estimates - theirs.params) / theirs.bse).max() < 0.01
    assert_allclose(errors, theirs.bse, rtol=1e-3)


@pytest.mark.parametrize("dispersion", [0.01, 20.0])
def test_small_and_large_dispersions(dispersion):
    table = counts(20_000, dispersion)
    estimates, _ = with_dispersion(GLM(ESTIMATE, tol=1e-6).fit(table, "y"))
    model = sm.NegativeBinomial(table.y, design(table))
    theirs = model.fit([1, 0.4, -0.1, dispersion], method="newton", tol=1e-12, disp=0)
    assert_allclose(estimates, theirs.params, rtol=1e-6)


def test_frequency_weights_are_repeated_rows():
    weights = 1 + np.arange(1500) % 3
    weighted = GLM(ESTIMATE, weight_type="frequency").fit(TABLE, "y", weights)
    repeated = GLM(ESTIMATE).fit(TABLE.loc[TABLE.index.repeat(weights)], "y")
    assert_allclose(with_dispersion(weighted), with_dispersion(repeated), rtol=1e-7)


def test_under_a_ridge_the_score_is_the_penaltys_gradient():
    estimates, _ = with_dispersion(GLM(ESTIMATE, alpha=0.3).fit(TABLE, "y"))
    model = sm.NegativeBinomial(TABLE.y, design(TABLE))
    model._transparams = False
    assert_allclose(model.score(estimates) / 1500, 0.3 * estimates * [0, 1, 1, 0], atol=1e-8)


def test_underdispersed_counts_get_poissons_fit(tmp_path):
    table = TABLE.assign(y=np.random.default_rng(0).binomial(6, 0.5 + 0.1 * np.tanh(TABLE.a)))
    GLM(ESTIMATE).fit(table, "y").save(tmp_path / "m.json")
    model, poisson = parerm.load(tmp_path / "m.json"), GLM("poisson").fit(table, "y")
    assert (model.family_, model.family) == (Poisson(), ESTIMATE)
    assert (model.report_.estimated_dispersion, model.report_.dispersion_std_error) == (0, None)
    assert_allclose(model.coef_table(), poisson.coef_table())
    assert "so the fit is Poisson's" in str(model.summary())


def test_aliased_and_separated_terms_leave_the_rest_alone():
    is_rare = (TABLE.y == 0) & (TABLE.index % 9 == 0)
    table = TABLE.assign(twice=2 * TABLE.a, rare=is_rare * 1.0)
    with pytest.warns(parerm.SeparationWarning), pytest.warns(parerm.CollinearityWarning):
        model = GLM(ESTIMATE, cov_type="model").fit(table, "y")
    theirs, (estimates, errors) = joint_fit(TABLE[~is_rare]), with_dispersion(model)
    assert_allclose(estimates[[0, 1, 2, 5]], theirs.params, rtol=1e-6)
    assert_allclose(errors[[0, 1, 2, 5]], theirs.bse, rtol=1e-5)


def test_stopping_short_is_warned_of():
    with pytest.warns(ConvergenceWarning):
        assert not GLM(ESTIMATE, max_iter=2).fit(TABLE, "y").report_.converged


def test_likelihood_ratios_hold_the_dispersion_fixed():
    model = GLM(ESTIMATE).fit(TABLE, "y")
    family = sm.families.NegativeBinomial(alpha=model.family_.dispersion)
    full, *smaller = (
        sm.GLM(TABLE.y, design(TABLE).drop(columns=name), family).fit(tol=1e-12).deviance
        for name in ([], "a", "b")
    )
    assert_allclose(model.anova(TABLE, test="lr").statistic, np.subtract(smaller, full), rtol=1e-6)


def test_tables_show_both_dispersions():
    models = [GLM("poisson").fit(TABLE, "y"), GLM(ESTIMATE).fit(TABLE, "y")]
    theirs, text = joint_fit(TABLE, cov_type="HC0"), parerm.model_table(models)
    rows = {line.split("  ")[0]: line.split() for line in text.splitlines()}
    estimate, error = (float(cell.strip("()")) for cell in rows["Dispersion"][1:])
    assert_allclose([estimate, error], [theirs.params.iloc[-1], theirs.bse.iloc[-1]], rtol=1e-3)
    pearson = [model.report_.pearson_dispersion for model in models]
    assert_allclose([*map(float, rows["Pearson's dispersion"][2:])], pearson, rtol=1e-3)
    assert rows["AIC"][-1] == f"{theirs.aic:,.2f}"
    assert rows["Model"][-1] == "NegativeBinomial"


def test_from_the_command_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    TABLE.to_csv("rows.csv", index=False)
    fit = "fit rows.csv --target y --family negative_binomial --dispersion estimate --format json"
    expected = joint_fit(TABLE).params.iloc[-1]
    for more in ("--output m.json", "--start m.json"):
        report = json.loads(CliRunner().invoke(main, f"{fit} {more}").stdout)["report"]
        assert report["estimated_dispersion"] == pytest.approx(expected)
    assert parerm.load("m.json").family_.dispersion == pytest.approx(expected)
    assert CliRunner().invoke(main, "anova m.json rows.csv --test lr").exit_code == 0


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (GLM(ESTIMATE, method="average"), "average"),
        (GLM(ESTIMATE, absorb=["b"]), "absorb"),
        (GLMCV(ESTIMATE), "cross-validation"),
        (GLM(ESTIMATE, formula="I(y / 2) ~ a"), "fraction"),
    ],
)
def test_what_does_not_go_with_an_estimate(model, cause):
    with pytest.raises(ValueError, match=f"{cause}.* does not go with"):
        model.fit(TABLE, None if model.formula else "y")


@pytest.mark.parametrize(
    "options",
    [{}, {"cov_type": None}, {"cache": False}, {"method": "admm"}, {"method": "average"}],
    ids=str,
)
@pytest.mark.parametrize("dispersion", [0.0, 0.3])
def test_pearsons_dispersion(dispersion, options):
    table, weights = counts(100_000), 1.0 + np.arange(100_000) % 2
    loss = NegativeBinomial(dispersion) if dispersion else Poisson()
    model = GLM(loss, n_shards=2, **options).fit(table, "y", weights)
    mean = model.predict(table)
    expected = weights @ ((table.y - mean) ** 2 / (mean + dispersion * mean**2)) / 99_997
    assert model.report_.pearson_dispersion == pytest.approx(expected, rel=1e-4)
    assert model.report_.dispersion == 1


def test_pearsons_dispersion_counts_absorbed_levels():
    table = TABLE.assign(g=np.arange(1500) % 30)
    theirs = sm.GLM.from_formula("y ~ a + C(g)", table, family=sm.families.Poisson()).fit()
    report = GLM("poisson", formula="y ~ a | g").fit(table).report_
    assert report.pearson_dispersion == pytest.approx(theirs.pearson_chi2 / theirs.df_resid)


def test_overdispersion_is_noted_where_it_spoils_the_errors():
    assert "over-dispersed" in str(GLM("poisson", cov_type="model").fit(TABLE, "y").summary())
    assert "over-dispersed" not in str(GLM("poisson").fit(TABLE, "y").summary())
    assert GLM().fit(TABLE, "y").report_.pearson_dispersion is None


@pytest.mark.parametrize("terms", ["a + b + C(g)", "a + b | g"])
def test_cloglog(terms, tmp_path):
    table = TABLE.assign(y=(TABLE.y > 2) * 1, g=np.arange(1500) % 3)
    family = sm.families.Binomial(sm.families.links.CLogLog())
    theirs, without_a = (
        sm.GLM.from_formula(formula, table, family=family).fit(method="newton", cov_type="HC0")
        for formula in ("y ~ a + b + C(g)", "y ~ b + C(g)")
    )
    ours = GLM("binomial", link="cloglog", formula=f"y ~ {terms}", cov_type="HC0")
    ours.set_params(bias_correction=None).fit(table).save(tmp_path / "m.json")
    model = parerm.load(tmp_path / "m.json")
    assert_allclose(model.predict(table), theirs.predict(table), rtol=1e-6)
    assert_allclose(model.coef_table().std_error[["a", "b"]], theirs.bse[["a", "b"]], rtol=1e-6)
    assert model.report_.aic == pytest.approx(theirs.aic)
    assert "hazard ratio" in parerm.model_table([model], exponentiate=True)
    if "|" not in terms:
        statistic = model.anova(table, test="lr").statistic["a"]
        assert statistic == pytest.approx(2 * (theirs.llf - without_a.llf))
