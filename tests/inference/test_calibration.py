"""Residuals and calibration, against statsmodels, pandas and SciPy."""

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import sparse, stats
from statsmodels.stats.proportion import proportion_confint

import parerm
from parerm import GLM, LogisticRegression
from parerm._postfit import calibration
from parerm.losses import NegativeBinomial, Tweedie
from tests.inference.test_effects import ROWS, make_frame

families, links = sm.families, sm.families.links


@pytest.mark.parametrize(
    ("model", "peer", "target"),
    [
        (GLM(), families.Gaussian(), "amount"),
        (GLM("binomial"), families.Binomial(), "y"),
        (GLM("binomial", link="probit"), families.Binomial(links.Probit()), "y"),
        (GLM("binomial", link="cloglog"), families.Binomial(links.CLogLog()), "y"),
        (GLM("poisson"), families.Poisson(), "count"),
        (GLM(NegativeBinomial(0.5)), families.NegativeBinomial(alpha=0.5), "count"),
        (GLM("gamma"), families.Gamma(links.Log()), "amount"),
        (GLM(Tweedie(1.4)), families.Tweedie(links.Log(), 1.4), "count"),
    ],
)
def test_residuals_match_statsmodels(model, peer, target):
    rows, offset = ROWS[["x", "u", "w", target]], ROWS.years / 4
    model.set_params(tol=1e-9).fit(rows, target, "w", offset=offset)
    X = sm.add_constant(rows[["x", "u"]])
    fit = sm.GLM(rows[target], X, peer, offset=offset, var_weights=rows.w).fit(tol=1e-13)
    for kind in ("response", "pearson", "deviance"):
        found = model.residuals(rows, kind=kind, offset=offset)
        np.testing.assert_allclose(found, getattr(fit, f"resid_{kind}"), atol=1e-6)
    assert np.square(found).sum() == pytest.approx(model.report_.deviance)


def test_multinomial_residuals():
    model = LogisticRegression().fit(ROWS[["x", "pick"]], "pick")
    chances, is_own = model.predict_proba(ROWS), pd.get_dummies(ROWS.pick).to_numpy()
    expected = {
        "response": is_own - chances,
        "pearson": (is_own - chances) / np.sqrt(chances),
        "deviance": np.sqrt(-2 * np.log(chances[is_own])),
    }
    for kind, values in expected.items():
        np.testing.assert_allclose(
            model.residuals(dd.from_pandas(ROWS, 3), kind=kind).compute(), values
        )


def test_residuals_stay_finite_where_the_mean_rounds_to_1():
    model = GLM("binomial").fit(ROWS[["x"]], ROWS.y)
    far = pd.DataFrame({"x": (np.array([50.0, 50.0]) - model.intercept_) / model.coef_[0]})
    found = model.residuals(far, [1, 0], kind="pearson")
    np.testing.assert_allclose(found, [np.exp(-25), -np.exp(25)])


def test_residuals_are_lazy_and_keep_a_place_for_dropped_rows(anywhere, tmp_path):
    rows = ROWS.assign(x=ROWS.x.mask(ROWS.index == 3), count=ROWS["count"].mask(ROWS.index == 8))
    model = GLM("poisson", formula="log1p(count) ~ x + g", missing="drop").fit(
        rows, exposure="years"
    )
    rows.to_csv(tmp_path / "rows.csv", index=False)
    expected = np.log1p(rows["count"]) - model.predict(rows)
    for X in (dd.from_pandas(rows, 4), parerm.read(tmp_path / "rows.csv")):
        found = model.residuals(X)
        assert isinstance(found, da.Array)
        np.testing.assert_allclose(found.compute(), expected)
    assert np.flatnonzero(np.isnan(model.residuals(rows, kind="deviance"))).tolist() == [3, 8]


def test_an_absorbed_model_has_the_residuals_and_calibration_of_its_dummies():
    absorbed, plain = (
        GLM("poisson", formula=f"count ~ x {sign} g", tol=1e-8).fit(ROWS) for sign in "|+"
    )
    np.testing.assert_allclose(absorbed.residuals(ROWS), plain.residuals(ROWS), atol=1e-6)
    np.testing.assert_allclose(
        absorbed.calibration(ROWS).table, plain.calibration(ROWS).table, 1e-6
    )


def test_calibration_by_quantile_matches_pandas():
    X = ROWS[["x", "u"]].to_numpy()
    model = GLM("binomial").fit(X, ROWS.y)
    rows = ROWS.assign(p=model.predict(X))
    bins = rows.groupby(pd.qcut(rows.p, 9, labels=False))
    ends = proportion_confint(bins.y.sum(), bins.size(), 0.1, "wilson")
    expected = np.column_stack(
        [bins.p.min(), bins.p.max(), bins.size(), bins.p.mean(), bins.y.mean(), *ends]
    )
    for kind in (X, sparse.csr_array(X), da.from_array(X, (130, 2))):
        found = model.calibration(kind, ROWS.y, n_bins=9, level=0.9).table
        np.testing.assert_allclose(found, expected, rtol=1e-10)


@pytest.mark.parametrize("shift", [0.0, 1e6])
def test_bins_of_many_values_do_not_depend_on_the_shards(anywhere, shift, monkeypatch):
    rows = make_frame(3 * calibration.MOST_CELLS)[["u", "w", "amount"]]
    rows["amount"] += shift - rows.amount.mean() + rows.u
    model = GLM().fit(rows, "amount", "w")
    expected = model.calibration(rows).table
    assert (expected.lowest.to_numpy()[1:] > expected.highest.to_numpy()[:-1]).all()
    weights = rows.w.groupby(np.searchsorted(expected.highest + 1e-9, model.predict(rows))).sum()
    np.testing.assert_allclose(weights, rows.w.sum() / 10, rtol=0.01)
    monkeypatch.setattr(calibration, "_BLOCK_ROWS", 5000)
    for n_pieces, order in ((3, "w"), (16, "u")):
        lazy = dd.from_pandas(rows.sort_values(order, ignore_index=True), n_pieces)
        found = model.calibration(lazy).table
        assert found.n_rows.tolist() == expected.n_rows.tolist()
        np.testing.assert_allclose(found, expected, rtol=1e-9)


def test_empty_partitions_count_for_nothing():
    model, lazy = (
        GLM("binomial", formula="y ~ ns(x, knots=[3]) * g").fit(ROWS),
        dd.from_pandas(ROWS.assign(row=ROWS.index), 4),
    )
    lazy, rows = lazy[lazy.row > 500], ROWS.iloc[501:]
    for by in (None, "g", "u"):
        pd.testing.assert_frame_equal(*(model.calibration(X, by=by).table for X in (lazy, rows)))
    np.testing.assert_allclose(model.residuals(lazy).compute(), model.residuals(rows))


def test_groups_keep_their_declared_order():
    model, order = GLM("binomial", formula="y ~ x").fit(ROWS), ["c", "a", "b"]
    rows = ROWS.assign(g=pd.Categorical(ROWS.g, order))
    for by in ("g", rows.g):
        assert model.calibration(rows, by=by).table.index.tolist() == order


def test_ties_share_a_bin():
    model = GLM("binomial", formula="y ~ g").fit(ROWS)
    table = model.calibration(dd.from_pandas(ROWS, 7)).table
    assert sorted(table.n_rows) == sorted(ROWS.g.value_counts())


@pytest.mark.parametrize("by", ["g", "k", "flag", ["g", "k"]])
def test_calibration_by_a_column_has_the_t_interval_of_each_groups_residuals(by):
    model = GLM("poisson", formula="count ~ x").fit(ROWS, exposure="years")
    found = model.calibration(dd.from_pandas(ROWS, 3), by=by, n_bins=2).table
    groups = ROWS.assign(gap=ROWS["count"] - model.predict(ROWS)).groupby(by)
    assert found.index.tolist() == groups.size().index.tolist()
    np.testing.assert_allclose(found.observed, groups["count"].mean())
    ends = [stats.ttest_1samp(gaps, 0).confidence_interval() for _, gaps in groups.gap]
    margins = np.diff(ends)[:, 0] / 2
    np.testing.assert_allclose(np.log(found.ci_upper / found.observed), margins / found.observed)
    np.testing.assert_allclose(np.log(found.observed / found.ci_lower), margins / found.observed)


def test_a_column_of_fractions_is_cut_into_bins():
    found = GLM("binomial", formula="y ~ x").fit(ROWS).calibration(ROWS, by="u", n_bins=4).table
    bins = ROWS.groupby(pd.qcut(ROWS.u, 4, labels=False))
    np.testing.assert_allclose(found[["lowest", "observed"]].T, [bins.u.min(), bins.y.mean()])


def test_each_class_has_its_own_bins():
    model = GLM("multinomial", formula="pick ~ x + u").fit(ROWS)
    found = model.calibration(ROWS, n_bins=5).table.loc["q"]
    bins = pd.qcut(model.predict(ROWS)[:, 1], 5, labels=False)
    np.testing.assert_allclose(found.observed, (ROWS.pick == "q").groupby(bins).mean())


def test_frequency_weights_count_as_rows():
    model = GLM("binomial", formula="y ~ x", weight_type="frequency").fit(ROWS, sample_weight="k")
    repeated = ROWS.loc[ROWS.index.repeat(ROWS.k)].assign(k=1)
    found, expected = (model.calibration(X).table.drop(columns="n_rows") for X in (ROWS, repeated))
    pd.testing.assert_frame_equal(found, expected)


def test_calibration_reads_once_even_beside_a_lazy_target():
    reads = []

    def piece(k):
        reads.append(k)
        return ROWS[["x", "y"]].iloc[k::5]

    model = GLM("binomial").fit(ROWS[["x"]], ROWS.y)
    rows = dd.from_delayed([dask.delayed(piece)(k) for k in range(5)], meta=ROWS[["x", "y"]][:0])
    assert model.calibration(rows[["x"]], rows.y).n_rows == len(ROWS)
    assert sorted(reads) == list(range(5))


def test_bad_arguments_are_named():
    X = ROWS[["x"]]
    model = GLM("huber").fit(X, ROWS.amount)
    with pytest.raises(ValueError, match="Huber is none"):
        model.residuals(X, ROWS.amount, kind="pearson")
    with pytest.raises(ValueError, match="kind must be one of"):
        model.residuals(X, ROWS.amount, kind="working")
    with pytest.raises(ValueError, match="so pass y"):
        model.calibration(X)
    with pytest.raises(ValueError, match="n_bins must be at least 1"):
        model.calibration(X, ROWS.amount, n_bins=0)
    with pytest.raises(ValueError, match="no complete rows"):
        model.calibration(X, ROWS.amount, sample_weight=0 * ROWS.w)
    with pytest.raises(ValueError, match="too large to tell apart"):
        model.calibration(X, ROWS.amount, by=ROWS.k + 2**60)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_bins_are_as_even_near_1_as_near_0(n_classes):
    rng = np.random.default_rng(0)
    X = rng.uniform(-26, 26, (60_000, 1))
    edges = [0.0] if n_classes == 2 else [-1.0, 1.0]
    y = np.digitize(X[:, 0] + rng.logistic(size=len(X)), edges)
    model = LogisticRegression().fit(X, y)
    table = model.calibration(X, y).table
    np.testing.assert_allclose(table.n_rows, 6000, rtol=0.01)
    in_shards = model.calibration(da.from_array(X, 7000), y).table
    assert in_shards.n_rows.tolist() == table.n_rows.tolist()
