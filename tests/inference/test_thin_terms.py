import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import parerm
from parerm import GLM, StandardErrorWarning

ROUTES = [
    {},
    {"cache": False, "n_shards": 3},
    {"method": "admm", "n_shards": 2},
    {"method": "average", "n_shards": 1},
]


def marked(model):
    lines = str(model.summary()).splitlines()
    return [line.split()[0] for line in lines if line.endswith(" thin")]


def counts(model):
    return model._model.estimates.effective_counts


def by_definition(X, curvatures, clusters, ridge=0.0):
    design = np.column_stack([np.ones(len(X)), X])
    hessian = design.T * curvatures @ design + np.diag([0.0] + [ridge] * X.shape[1])
    leverages = pd.DataFrame(curvatures[:, None] * np.linalg.solve(hessian, design.T).T ** 2)
    sums = leverages.groupby(clusters).sum()
    return (sums.sum() ** 2 / (sums**2).sum()).to_numpy()


@pytest.mark.parametrize("alpha", [0.0, 0.05])
@pytest.mark.parametrize("is_clustered", [False, True])
@pytest.mark.parametrize(("n_rows", "rtol"), [(3000, 1e-6), (200_000, 0.3)])
def test_the_count_is_that_of_the_partial_leverages(n_rows, rtol, is_clustered, alpha):
    rng = np.random.default_rng(0)
    clusters = rng.integers(60, size=n_rows)
    X = np.column_stack([rng.normal(3, 1, n_rows), clusters < 12])
    y, weights = rng.poisson(np.exp(0.3 * X[:, 0])), rng.uniform(0.5, 2, n_rows)
    model = GLM("poisson", alpha=alpha, n_shards=3, cov_type="cluster" if is_clustered else "HC0")
    model.fit(X, y, weights, clusters=clusters if is_clustered else None)
    groups = clusters if is_clustered else np.arange(n_rows)
    expected = by_definition(X, weights * model.predict(X), groups, alpha * weights.sum())
    assert_allclose(counts(model), expected, rtol=rtol)


@pytest.mark.parametrize("cov_type", ["HC0", "HC1"])
def test_a_level_with_one_row(cov_type, tmp_path):
    table = pd.DataFrame({"g": [*"ab" * 100, "c"], "y": np.random.default_rng(0).normal(size=201)})
    with (
        pytest.warns(StandardErrorWarning, match=r'no standard error for 1 term: "g\[c\]"'),
        pytest.warns(StandardErrorWarning, match=r'1 term rest.*"g\[c\]" \(1.0\).*rare level'),
    ):
        model = GLM(formula="y ~ 0 + g", cov_type=cov_type).fit(table)
    assert_allclose(counts(model)[1:], [100, 100, 1])
    model.save(tmp_path / "model.json")
    loaded = parerm.load(tmp_path / "model.json")
    assert marked(model) == marked(loaded) == ["g[c]"]
    assert "<td>thin</td>" in loaded.summary()._repr_html_()
    assert list(loaded.summary().table) == list(loaded.coef_table())
    with pytest.warns(StandardErrorWarning, match=r'test cannot be trusted.*"g\[c\]"'):
        loaded.wald_test(contrast={"g[c]": 1, "g[a]": -1})
    with (
        pytest.warns(StandardErrorWarning, match="may have no interval"),
        pytest.warns(StandardErrorWarning, match=r'depend on "g\[c\]" are too narrow'),
    ):
        loaded.mean_interval(table)
    assert loaded.wald_test("g[a]").df == 1
    assert not marked(model.set_params(cov_type="model").fit(table))


@pytest.mark.parametrize("route", ROUTES, ids=str)
@pytest.mark.parametrize("family", ["gaussian", "poisson"])
@pytest.mark.parametrize("form", ["level", "dummy", "difference"])
def test_two_rows_among_many(form, family, route):
    rng = np.random.default_rng(1)
    x, is_rare = rng.normal(size=150_000), np.isin(np.arange(150_000), [7, 90_001])
    column = {
        "level": pd.Categorical.from_codes(1 * is_rare, ["common", "rare"]),
        "dummy": 1.0 * is_rare,
        "difference": x + is_rare,  # no row stands out in either column alone
    }[form]
    with pytest.warns(StandardErrorWarning, match=r"\(2.0\)"):
        model = GLM(family, cov_type="HC0", **route).fit(
            pd.DataFrame({"x": x, "z": column}), rng.poisson(9, len(x))
        )
    assert marked(model) == {"level": ["z[rare]"], "dummy": ["z"], "difference": ["x", "z"]}[form]


def panel(n_states, n_each, seed=0):
    rng = np.random.default_rng(seed)
    state = np.arange(n_states * n_each) % n_states
    x, y = rng.normal(size=(2, len(state)))
    return pd.DataFrame({"state": state, "x": x, "y": y + rng.normal(size=n_states)[state]})


@pytest.mark.parametrize("route", ROUTES, ids=str)
@pytest.mark.parametrize(("n_each", "between"), [(20, 0), (20, 30), (1000, 0)])
def test_dummies_nested_in_clusters(n_each, between, route):
    table = panel(50, n_each)
    table["x"] += between * (table.state % 5)
    with pytest.warns(StandardErrorWarning, match="50 terms rest on fewer than 6 clusters"):
        model = GLM(formula="y ~ x + C(state)", cov_type="cluster", **route).fit(
            table, clusters="state"
        )
    assert marked(model) == [term for term in model.coef_table().index if term != "x"]


@pytest.mark.parametrize("n_each", [10, 2000])
@pytest.mark.parametrize("cache", [True, False])
def test_one_treated_cluster(n_each, cache, anywhere):
    table = panel(119, n_each).assign(treated=lambda rows: 1.0 * (rows.state == 5))
    with pytest.warns(StandardErrorWarning, match=r'1 term rest.*"treated" \(1\.\d\)'):
        model = GLM(cache=cache, cov_type="cluster").fit(
            dd.from_pandas(table, npartitions=3), "y", clusters="state"
        )
    assert marked(model) == ["treated"]


@pytest.mark.parametrize("seed", range(8))
def test_a_dummy_of_which_an_even_sample_has_a_row_or_two(seed):
    table = panel(5000, 40, seed)
    table = table.assign(few=table.state < 2, many=table.index.isin(range(100, 150)))
    with pytest.warns(StandardErrorWarning):
        assert marked(
            GLM(random_state=seed, cov_type="cluster").fit(table, "y", clusters="state")
        ) == ["few"]


@pytest.mark.parametrize("n_states", [2, 5, 12, 19])
def test_few_clusters(n_states):
    with pytest.warns(StandardErrorWarning, match=f"only {n_states} clusters.*auto"):
        model = GLM(cov_type="cluster").fit(panel(n_states, 100), "y", clusters="state")
    assert marked(model) == ["intercept", "x"]


@pytest.mark.parametrize("cov_type", ["HC0", "HC3", "model"])
def test_errors_that_ignore_the_clusters(cov_type):
    with pytest.warns(StandardErrorWarning, match='no use of the clusters.*cov_type="auto"'):
        GLM(cov_type=cov_type).fit(panel(50, 10), "y", clusters="state")


def test_hc0_with_few_rows_a_term():
    X = np.random.default_rng(0).normal(size=(200, 81))
    with pytest.warns(StandardErrorWarning, match='200 rows, the HC0 errors of 81 terms.*"auto"'):
        GLM(cov_type="HC0").fit(X[:, 1:], X[:, 0])
    assert not marked(GLM(cov_type="HC3").fit(X[:, 1:], X[:, 0]))


def test_a_multinomial_term_of_one_cluster():
    table = panel(60, 60).assign(treated=lambda rows: rows.state == 5, y=np.arange(3600) // 1200)
    with pytest.warns(StandardErrorWarning, match='1 term rest.*"treated"'):
        GLM("multinomial", cov_type="cluster").fit(table, "y", clusters="state")


def test_frequency_weights_count_as_rows():
    table = pd.DataFrame({"g": list("aabb"), "y": [0, 1, 0, 1], "n": [30, 20, 10, 15]})
    model = GLM("binomial", formula="y ~ 0 + g", weight_type="frequency").fit(table, None, "n")
    assert_allclose(counts(model)[1:], [50, 25])


@pytest.mark.parametrize("cache", [True, False])
@pytest.mark.parametrize("family", ["gaussian", "binomial", "gamma"])
@pytest.mark.parametrize("clusters", [None, "state"])
def test_well_populated_designs_are_quiet_and_cost_no_read(clusters, family, cache, monkeypatch):
    table, rng = panel(50, 1200), np.random.default_rng(2)
    table = table.assign(
        y=table.y > 0 if family == "binomial" else np.exp(table.y / 3),
        g=rng.integers(30, size=len(table)),
        skewed=rng.exponential(size=len(table)),
        rare=rng.random(len(table)) < 0.002,
    )
    model = GLM(
        family,
        formula="y ~ x + C(g) + skewed + rare + I(state < 20)",
        cache=cache,
        cov_type="cluster" if clusters else "HC0",
    )
    assert not marked(model.fit(table, clusters=clusters))
    reads = model.report_.data_reads
    monkeypatch.setattr("parerm._covariance.influence.effective_counts", lambda *_: None)
    assert model.fit(table, clusters=clusters).report_.data_reads == reads


def test_tiny_targets_are_right_or_refused():
    X, y = panel(1, 200)[["x"]].to_numpy(), panel(1, 200).y.to_numpy()
    for scale in (1e-160, 1e-200):
        with pytest.raises(ValueError, match="y are too small to be squared"):
            GLM().fit(X, y * scale)
    expected = GLM().fit(X, y).coef_table().z
    assert_allclose(GLM().fit(X * 1e100, y * 1e-100).coef_table().z, expected, rtol=1e-8)
    usual, tiny = (GLM("gamma").fit(X, np.exp(y) * s).coef_table() for s in (1.0, 1e-160))
    assert_allclose(tiny.std_error, usual.std_error, rtol=1e-8)
