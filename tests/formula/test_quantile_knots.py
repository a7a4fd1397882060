"""Splines with df=, whose knots are quantiles of all rows."""

from functools import reduce
from operator import add

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose, assert_array_equal

import parerm
from parerm import GLM
from parerm._data.extent import MOST_BINS, Histogram


def rows(n_rows):
    rng = np.random.default_rng(0)
    x = rng.beta(2, 3, n_rows) * 5 - 1
    return pd.DataFrame({"x": x, "y": np.sin(x) + rng.normal(size=n_rows)})


@pytest.mark.parametrize("term", ["bs(x, df=6)", "bs(x, df=4, degree=2)", "cr(x, df=5) - 1"])
def test_the_coefficients_are_statsmodels(term):
    table = rows(900).round(2)
    model = GLM(formula=f"y ~ {term}", n_shards=3).fit(table)
    assert_allclose(model.coef_table().estimate, smf.ols(f"y ~ {term}", table).fit().params)


def test_only_rows_within_the_bounds_count():
    table, bounds = rows(900), "lower_bound=0, upper_bound=2"
    knots = np.quantile(table.x[table.x.between(0, 2)], [1 / 3, 2 / 3]).tolist()
    found, expected = (
        GLM(formula=f"y ~ ns(x, {how}, {bounds})").fit(table) for how in ("df=3", f"knots={knots}")
    )
    assert_allclose(found.coef_, expected.coef_)


def test_frequency_weights_repeat_rows():
    table, model = rows(300), GLM(formula="y ~ ns(x, df=4)")
    weights = np.where(table.x > 0, 4, np.arange(300) % 2)
    expected = model.fit(table.loc[table.index.repeat(weights)]).coef_
    model.set_params(weight_type="frequency").fit(table, sample_weight=weights)
    assert_allclose(model.coef_, expected)


@pytest.mark.parametrize("cache", [True, False])
def test_the_knots_do_not_depend_on_the_shards(cache, anywhere, tmp_path):
    table, model = rows(60_000), GLM(formula="y ~ ns(x, df=5)", tol=1e-6)
    expected = model.fit(table).coef_
    lazy = dd.from_pandas(table.sort_values("x", ignore_index=True), npartitions=7)
    model.set_params(cache=cache).fit(lazy).save(tmp_path / "m.json")
    assert_allclose(model.coef_, expected, rtol=1e-8)
    assert_array_equal(
        parerm.load(tmp_path / "m.json").predict(table[:9]), model.predict(table[:9])
    )


@pytest.mark.parametrize("kind", ["normal", "far from 0", "heavy tails", "half tied"])
def test_many_values_give_nearly_exact_quantiles_in_any_order(kind):
    x = np.random.default_rng(0).normal(size=300_000)
    x = {"normal": x, "far from 0": 1.7e9 + x, "heavy tails": x**9, "half tied": x.clip(0)}[kind]
    whole = Histogram.of(x, None)
    found = whole.quantiles(9, -np.inf, np.inf, of_distinct=False)
    for pieces in (np.array_split(x, 40), np.array_split(np.sort(x), 3)[::-1]):
        total = reduce(add, (Histogram.of(piece, None) for piece in pieces))
        assert_array_equal(total.quantiles(9, -np.inf, np.inf, of_distinct=False), found)
    levels = np.arange(1, 10) / 10
    assert (np.quantile(x, levels - 1e-4) <= found).all()
    assert (found <= np.quantile(x, levels + 1e-4)).all()
    assert len(whole.counts) <= MOST_BINS


@pytest.mark.parametrize("is_lazy", [False, True])
def test_beside_absorbed_factors(is_lazy):
    table = rows(900).assign(g=np.arange(900) % 9)
    expected = GLM(formula="y ~ ns(x, df=3) + C(g)").fit(table).coef_[:3]
    given = dd.from_pandas(table, npartitions=3) if is_lazy else table
    assert_allclose(GLM(formula="y ~ ns(x, df=3) | g", n_shards=3).fit(given).coef_, expected)


def test_tied_knots_are_refused():
    with pytest.raises(ValueError, match=r"tied.*Lower df"):
        GLM(formula="y ~ ns(x, df=5)").fit(rows(300).clip(lower=1))
