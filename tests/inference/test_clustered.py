"""Clustering in several ways, CR2 and CR3, and Student's t, against the textbook formulas."""

import json
import re
from itertools import combinations

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
from click.testing import CliRunner
from numpy.testing import assert_allclose
from scipy import sparse, stats

import parerm
from parerm import GLM, GLMCV, StandardErrorWarning
from parerm._cli import main


def make_panel(n_rows=900, n_firms=45, n_years=30):
    """Firms and years share their labels, which must not merge them."""
    rng = np.random.default_rng(0)
    firm, year = rng.integers(n_firms, size=n_rows), rng.integers(n_years, size=n_rows)
    effects = rng.normal(size=(n_firms, 3))[firm] + rng.normal(size=(n_years, 3))[year]
    a, b, noise = (effects + rng.normal(size=(n_rows, 3))).T
    columns = {"a": a, "b": 10 + 5 * b, "y": 0.3 * a + noise, "firm": firm, "year": year}
    return pd.DataFrame(columns).assign(w=rng.uniform(1, 3, n_rows), region=firm * year % 23)


PANEL = make_panel()
WAYS = ["firm", "year"]
FEW = PANEL.assign(state=np.sqrt(np.arange(900) / 6).astype(int))  # 13, of 6 to 138 rows


def crossed(design, residuals, curvatures, labels):
    """Cameron, Gelbach and Miller's sum, with fixest's factor at the fewest clusters."""
    (n, k), fewest = design.shape, labels.nunique().min()
    scores, meat = pd.DataFrame(design * np.asarray(residuals)[:, None]), 0
    for size in range(1, labels.shape[1] + 1):
        for ways in combinations(labels, size):
            sums = scores.groupby([labels[way].to_numpy() for way in ways]).sum().to_numpy()
            meat = meat - (-1) ** size * sums.T @ sums
    bread = np.linalg.inv(design.T * np.asarray(curvatures) @ design)
    return bread @ meat @ bread * fewest / (fewest - 1) * (n - 1) / (n - k)


def least_squares(table, ways=WAYS):
    design = sm.add_constant(table[["a", "b"]].to_numpy())
    return crossed(design, sm.OLS(table.y, design).fit().resid, 1.0, table[ways])


@pytest.mark.parametrize("ways", [WAYS, [*WAYS, "region"]], ids=len)
@pytest.mark.parametrize("n_shards", [1, 16])
def test_several_ways_with_weights(ways, n_shards):
    design, y = sm.add_constant(PANEL[["a", "b"]].to_numpy()), 1.0 * (PANEL.y > 0)
    mean = sm.GLM(y, design, sm.families.Binomial(), var_weights=PANEL.w).fit(tol=1e-14).mu
    expected = crossed(design, PANEL.w * (y - mean), PANEL.w * mean * (1 - mean), PANEL[ways])
    model = GLM("binomial", n_shards=n_shards, tol=1e-8, cov_type="cluster")
    model.fit(PANEL[["a", "b", *ways]], y, PANEL.w, clusters=ways)
    assert_allclose(model.covariance_, expected, rtol=1e-7)
    assert model.report_.cluster_counts == tuple(PANEL[ways].nunique())
    assert model.report_.n_clusters == PANEL[ways].nunique().min()


@pytest.mark.parametrize("form", ["array", "frame", "polars", "tuples", "sparse", "dask"])
def test_clusterings_as_values(form):
    X, labels = PANEL[["a", "b"]], PANEL[WAYS].astype({"firm": str})
    clusters = {
        "frame": labels,
        "polars": pl.from_pandas(labels),
        "tuples": list(labels.itertuples(index=False)),
        "dask": dd.from_pandas(labels, npartitions=2),
    }.get(form, PANEL[WAYS].to_numpy())
    X = {"sparse": sparse.csr_array(X), "dask": dd.from_pandas(X, npartitions=3)}.get(form, X)
    found = GLM(cov_type="cluster").fit(X, PANEL.y.to_numpy(), clusters=clusters).covariance_
    assert_allclose(found, least_squares(PANEL), rtol=1e-7)


@pytest.mark.parametrize(
    "clusters",
    [
        [PANEL.firm, PANEL.year],
        (list(PANEL.firm), PANEL.year.to_numpy()),
        [pl.from_pandas(PANEL.firm), dd.from_pandas(PANEL.year, npartitions=2)],
        ["firm", PANEL.year],
    ],
    ids=["series", "list and array", "polars and dask", "name and series"],
)
def test_a_list_of_columns(clusters):
    found = GLM(formula="y ~ a + b", cov_type="cluster").fit(PANEL, clusters=clusters).covariance_
    assert_allclose(found, least_squares(PANEL), rtol=1e-7)


def test_a_multi_index_is_one_clustering():
    index = pd.MultiIndex.from_frame(PANEL[WAYS])
    model = GLM(formula="y ~ a + b").fit(PANEL, clusters=index)
    assert model.report_.cluster_counts == (index.nunique(),)


@pytest.mark.parametrize("cache", [True, False])
def test_two_ways_from_files_with_a_missing_label(tmp_path, anywhere, cache):
    table = PANEL[["a", "b", "y", *WAYS]].assign(year=PANEL.year.where(PANEL.index != 5))
    table.to_parquet(tmp_path / "rows.parquet")
    model = GLM(cache=cache, n_shards=3, missing="drop", cov_type="cluster")
    model.fit(parerm.read(tmp_path), "y", clusters=WAYS)
    assert_allclose(model.covariance_, least_squares(table.dropna()), rtol=1e-7)
    assert model.report_.missing_by_column == {"year": 1}


def bell_mccaffrey(design, residuals, labels, power):
    """The covariance, and each term's degrees of freedom, from the n x n hat matrix."""
    bread = np.linalg.inv(design.T @ design)
    left, scores, columns = np.eye(len(design)) - design @ bread @ design.T, [], []
    for label in np.unique(labels):
        own = np.flatnonzero(labels == label)
        values, vectors = np.linalg.eigh(left[np.ix_(own, own)])
        adjusted = vectors * np.where(values > 1e-9, values, np.inf) ** -power @ vectors.T
        scores.append(bread @ design[own].T @ adjusted @ residuals[own])
        columns.append(left[:, own] @ adjusted @ design[own] @ bread)
    forms = np.einsum("gnj,hnj->jgh", columns, columns)
    df = np.einsum("jgg->j", forms) ** 2 / np.square(forms).sum(axis=(1, 2))
    return np.transpose(scores) @ scores, df


@pytest.mark.parametrize("n_shards", [1, 16])
@pytest.mark.parametrize("family", ["gaussian", "poisson"])
@pytest.mark.parametrize(("cov_type", "power"), [("CR2", 0.5), ("CR3", 1.0)])
def test_few_clusters(cov_type, power, family, n_shards):
    table = FEW.sample(frac=1, random_state=0).assign(y=lambda t: np.floor(np.exp(t.y / 3)))
    design = sm.add_constant(table[["a", "b"]].to_numpy())
    kind = sm.families.Poisson() if family == "poisson" else sm.families.Gaussian()
    fit = sm.GLM(table.y, design, kind, var_weights=table.w).fit(tol=1e-14)
    root = np.sqrt(table.w.to_numpy() * kind.variance(fit.mu))
    residuals = (table.w * (table.y - fit.mu)).to_numpy() / root
    covariance, df = bell_mccaffrey(design * root[:, None], residuals, table.state, power)
    model = GLM(family, formula="y ~ a + b", cov_type=cov_type, n_shards=n_shards, tol=1e-8)
    found = model.fit(table, sample_weight="w", clusters="state").coef_table(0.9)
    assert_allclose(model.covariance_, covariance, rtol=1e-7)
    df = df if cov_type == "CR2" else np.full(3, 12.0)
    assert_allclose(found.df, df, rtol=1e-7)
    errors = np.sqrt(covariance.diagonal())
    assert_allclose(found.ci_upper, fit.params + stats.t.ppf(0.95, df) * errors, rtol=1e-6)
    assert_allclose(found.p_value, 2 * stats.t.sf(np.abs(fit.params) / errors, df), rtol=1e-5)
    assert model.wald_test("a").p_value == pytest.approx(found.p_value["a"])


def test_cr2_beside_the_clusters_own_dummies(anywhere):
    design = np.column_stack([np.ones(900), FEW.a, np.eye(13)[FEW.state][:, 1:]])
    residuals = sm.OLS(FEW.y, design).fit().resid.to_numpy()
    covariance, df = bell_mccaffrey(design, residuals, FEW.state, 0.5)
    model = GLM(formula="y ~ a + C(state)", cov_type="CR2", cache=False)
    with pytest.warns(StandardErrorWarning, match=r"errors of 13 terms.*state") as caught:
        model.fit(dd.from_pandas(FEW, npartitions=4), clusters="state")
    assert '"a"' not in str(caught[0].message)
    found = model.coef_table().loc["a"]
    assert_allclose([found.std_error**2, found.df], [covariance[1, 1], df[1]], rtol=1e-7)


@pytest.mark.parametrize("cov_type", ["model", "HC1", "cluster"])
def test_students_t_equals_statsmodels(cov_type):
    X, groups = PANEL[["a", "b"]], PANEL.firm if cov_type == "cluster" else None
    expected = sm.OLS(PANEL.y, sm.add_constant(X)).fit(
        cov_type=cov_type.replace("model", "nonrobust"),
        cov_kwds=None if groups is None else {"groups": groups},
        use_t=True,
    )
    model = GLM(cov_type=cov_type).fit(X, PANEL.y, clusters=groups)
    assert "df" not in model.coef_table()
    assert model.wald_test().df_denominator is None
    table = model.set_params(use_t=True).fit(X, PANEL.y, clusters=groups).coef_table()
    assert_allclose(table[["ci_lower", "ci_upper"]], expected.conf_int(), rtol=1e-7)
    assert_allclose(table.p_value, expected.pvalues, rtol=1e-6)
    test, f_test = model.wald_test(), expected.f_test("a = 0, b = 0")
    found = [test.statistic, test.p_value, test.df_denominator]
    assert_allclose(found, [f_test.fvalue, f_test.pvalue, f_test.df_denom], rtol=1e-6)
    width = np.diff(model.mean_interval(X[:1])[["ci_lower", "ci_upper"]]).item()
    error = expected.get_prediction().se_mean[0]
    assert width == pytest.approx(2 * stats.t.ppf(0.975, f_test.df_denom) * error)


@pytest.mark.parametrize(("cov_type", "clusters"), [("CR2", "state"), ("auto", WAYS)])
def test_saved_and_from_the_command_line(cov_type, clusters, tmp_path):
    FEW.to_csv(tmp_path / "rows.csv", index=False)
    model = GLM(formula="y ~ a + b", cov_type=cov_type).fit(FEW, clusters=clusters)
    label = "CR2 (13 clusters)" if cov_type == "CR2" else "clustered (45 by 30 clusters)"
    assert re.search(rf"{re.escape(label)}.* 95% intervals by Student's t", str(model.summary()))
    command = f"fit {tmp_path}/rows.csv --target y --features a,b --cov-type {cov_type}"
    command += f" --clusters {','.join(np.atleast_1d(clusters))} --format json"
    result = CliRunner().invoke(main, [*command.split(), "--output", f"{tmp_path}/model.json"])
    printed = pd.DataFrame(json.loads(result.stdout)["terms"]).set_index("term")
    pd.testing.assert_frame_equal(printed, model.coef_table())
    loaded = parerm.load(tmp_path / "model.json")
    pd.testing.assert_frame_equal(loaded.coef_table(), model.coef_table())
    assert label in str(loaded.summary())
    assert_allclose(loaded.predict(FEW[["a", "b"]]), model.predict(FEW))


def test_students_t_can_be_declined():
    assert "df" not in GLM(formula="y ~ a", use_t=False).fit(PANEL, clusters=WAYS).coef_table()
    with pytest.warns(StandardErrorWarning, match='only 13 clusters.*use_t at "auto"'):
        GLM(formula="y ~ a", cov_type="CR2", use_t=False).fit(FEW, clusters="state")


@pytest.mark.parametrize(
    ("model", "clusters", "message"),
    [
        (GLM(cov_type="CR2"), None, "needs clusters="),
        (GLM(cov_type="CR3"), WAYS, "defined for one clustering"),
        (GLM(cov_type=None, use_t=True), None, "use_t affects only"),
        (GLMCV(), WAYS, "several clusterings"),
        (GLM(), ["firm", "firm"], "names a column twice"),
        (GLM(), ["firm", "yaer"], "yaer"),
        (GLM(), np.c_[PANEL.firm, np.zeros(900)], "one cluster of clustering 2"),
        (GLM(), PANEL[WAYS].to_numpy().T, "a column for each clustering"),
        (GLM(), np.c_[PANEL.firm, PANEL.year][1:], "inconsistent numbers"),
    ],
)
def test_refusals(model, clusters, message):
    with pytest.raises(ValueError, match=message):
        model.fit(PANEL, "y", clusters=clusters)


def test_more_contrasts_than_the_clusters_can_test():
    X = np.random.default_rng(0).normal(size=(900, 10))
    model = GLM(cov_type="CR2").fit(X, FEW.y, clusters=FEW.state)
    with pytest.raises(ValueError, match="too few clusters to test 10 contrasts"):
        model.wald_test()
