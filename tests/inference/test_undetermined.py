import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose, assert_array_equal

import parerm
from parerm import GLM, CollinearityWarning, PredictionWarning, SeparationWarning

CELLS = pd.DataFrame([(a, b) for a in "pqr" for b in "uv"], columns=["a", "b"])


def reloaded(model, tmp_path):
    model.save(tmp_path / "model.json")
    return parerm.load(tmp_path / "model.json")


@pytest.mark.parametrize("empty", [0, 5])
@pytest.mark.parametrize("method", ["refine", "average", "admm"])
@pytest.mark.parametrize("terms", ["a * b", "b * a", "a:b", "0 + a:b", "a + a:b"])
def test_a_cell_without_rows(terms, method, empty, tmp_path):
    table = pd.concat([CELLS.drop(empty)] * 40, ignore_index=True)
    table["y"] = np.random.default_rng(0).normal(size=len(table))
    with pytest.warns(CollinearityWarning):
        model = GLM(formula=f"y ~ {terms}", method=method, n_shards=2).fit(table)
    means = table.groupby(["a", "b"]).y.mean()
    for each in (model, reloaded(model, tmp_path)):
        assert_allclose(each.predict(CELLS.drop(empty)), means, atol=0.03)
        with pytest.warns(PredictionWarning, match="predictions of 2 rows"):
            each.predict(pd.concat([CELLS, CELLS]))
        with pytest.warns(PredictionWarning, match="predictions of 1 row"):
            assert_array_equal(each.mean_interval(CELLS).ci_lower.isna(), CELLS.index == empty)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("scale", [1e-6, 1.0, 1e6])
def test_rows_that_break_a_collinearity(scale, dtype):
    rng = np.random.default_rng(0)
    X = scale * (rng.normal(size=(500, 3)) + np.array([0, 100, 0]))
    X = np.column_stack([X, X[:, 0] + 0.3 * X[:, 1], X[:, 2], np.full(500, 0.1), np.zeros(500)])
    with pytest.warns(CollinearityWarning):
        model = GLM().fit(X.astype(dtype), rng.normal(size=500))
    X[:4, 3:] += np.diag([scale, scale, 1, 1])
    with pytest.warns(PredictionWarning, match="of 4 rows"):
        found = model.mean_interval(X.astype(dtype))
    assert_array_equal(found.ci_upper.isna(), np.arange(500) < 4)


def counts(separated):
    rng = np.random.default_rng(0)
    g = rng.choice(list("abcde"), 2000, p=[0.1, 0.1, 0.1, 0.6, 0.1])
    x = rng.normal(size=2000)
    return pd.DataFrame({"g": g, "x": x, "y": rng.poisson(2, 2000) * ~np.isin(g, list(separated))})


@pytest.mark.parametrize("method", ["refine", "admm"])
@pytest.mark.parametrize("separated", ["a", "c", "ab"])
def test_rows_of_separated_levels(separated, method, tmp_path):
    table = counts(separated)
    with pytest.warns(SeparationWarning):
        model = reloaded(
            GLM("poisson", method=method, n_shards=2, cov_type="HC0").fit(table, "y"), tmp_path
        )
    is_out = table.g.isin(list(separated))
    with pytest.warns(PredictionWarning, match=f"of {is_out.sum()} rows"):
        found = model.mean_interval(table)
    assert found.ci_lower.isna().equals(is_out)
    rest = smf.poisson("y ~ g + x", table[~is_out]).fit(cov_type="HC0", disp=0)
    expected = rest.get_prediction(table[~is_out]).conf_int()
    assert_allclose(found[~is_out].iloc[:, 1:], expected, rtol=1e-4)
    with pytest.warns(PredictionWarning, match="lazy rows"):
        lazy = model.mean_interval(dd.from_pandas(table, npartitions=2))
    assert_array_equal(lazy.compute().ci_lower.isna(), is_out)


def test_the_wald_test_of_the_levels_that_are_not_separated():
    table = counts("c")
    with pytest.warns(SeparationWarning):
        model = GLM("poisson", cov_type="HC0").fit(table, "y")
    with pytest.warns(SeparationWarning, match=r'leaves out 1 separated term.*"g\[c\]".*other 3'):
        found = model.wald_test("g")
    rest = smf.poisson("y ~ g + x", table[table.g != "c"]).fit(cov_type="HC0", disp=0)
    assert found.df == 3
    assert found.statistic == pytest.approx(rest.wald_test(np.eye(5)[1:4], scalar=True).statistic)
    with pytest.raises(ValueError, match="aliased or separated"):
        model.wald_test("g[c]")


@pytest.mark.parametrize(("cov_type", "good"), [("HC0", "d"), (None, "c")])
def test_a_separated_baseline_gets_its_remedy_first(cov_type, good):
    with pytest.warns(SeparationWarning, match=f'^The baseline "a".*?reference={{"g": "{good}"}}'):
        GLM("poisson", cov_type=cov_type).fit(counts("ab"), "y")
