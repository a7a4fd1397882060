"""HC2, HC3, CR2 and CR3 beside several absorbed factors, against the whole hat matrix."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import parerm
from parerm import GLM, StandardErrorWarning
from parerm._covariance import absorbed, level_leverage
from tests.absorb.panels import SLOPES, with_dummies, with_targets
from tests.textbook import adjusted

POWERS = {"HC2": 0.5, "HC3": 1.0, "CR2": 0.5, "CR3": 1.0}


def make_rows(n_rows=600):
    """Workers stay in their state, but move between firms. Cells hold several rows."""
    rng = np.random.default_rng(2)
    worker = rng.permutation(np.arange(n_rows) % 36)
    firm, year = rng.integers(9, size=n_rows), rng.integers(4, size=n_rows)
    table = with_targets({"worker": worker, "firm": firm, "year": year})
    state = np.sqrt(4 * table.worker).astype(int)
    return table.assign(state=state, half=table.year % 2 + 2 * state, pair=table.index // 2)


ROWS = make_rows()


def expected(table, target, factors, family, cov_type, clusters=None, w=1.0):
    y, w = table[target].to_numpy(dtype=float), np.broadcast_to(w, len(table))
    eta = with_dummies(table, y, factors, family, w).eta
    mean, curvature = (eta, w) if family == "gaussian" else (np.exp(eta), w * np.exp(eta))
    dummies = pd.get_dummies(table[factors].astype(str)).to_numpy(dtype=float)
    design = np.column_stack([table[SLOPES], dummies]) * np.sqrt(curvature)[:, None]
    labels = np.arange(len(table)) if clusters is None else table[clusters]
    residuals, contrasts = w * (y - mean) / np.sqrt(curvature), np.eye(design.shape[1])[:2]
    return adjusted(design, residuals, labels, contrasts, POWERS[cov_type])


def check(model, errors, df, rtol=1e-6):
    table = model.coef_table()
    assert_allclose(table.std_error, errors, rtol=rtol)
    if model.cov_type == "CR2":
        assert_allclose(table.df, df, rtol=rtol)


@pytest.mark.parametrize("cov_type", ["HC2", "HC3"])
@pytest.mark.parametrize(("family", "target"), [("gaussian", "y"), ("poisson", "count")])
@pytest.mark.parametrize(
    "factors", [["year", "worker"], ["worker", "firm", "year", "state"]], ids=len
)
@pytest.mark.parametrize("weights", [None, "w"])
def test_by_row(cov_type, family, target, factors, weights):
    model = GLM(family, formula=f"{target} ~ x + z", absorb=factors, cov_type=cov_type, n_shards=3)
    model.fit(ROWS, sample_weight=weights)
    w = 1.0 if weights is None else ROWS.w.to_numpy()
    check(model, *expected(ROWS, target, factors, family, cov_type, w=w))


@pytest.mark.parametrize("cov_type", ["CR2", "CR3"])
@pytest.mark.parametrize(("family", "target"), [("gaussian", "y"), ("poisson", "count")])
@pytest.mark.parametrize(
    ("factors", "clusters"),
    [
        (["worker", "year"], "worker"),
        (["state", "year"], "state"),
        (["worker", "firm", "year", "state"], "state"),
        (["worker", "firm"], "firm"),
        (["worker"], "region"),
        (["worker", "year"], "half"),
        (["firm", "year"], "pair"),
    ],
    ids=str,
)
def test_by_cluster(cov_type, family, target, factors, clusters):
    model = GLM(family, formula=f"{target} ~ x + z", absorb=factors, cov_type=cov_type, n_shards=3)
    model.fit(ROWS, sample_weight="w", clusters=clusters)
    check(model, *expected(ROWS, target, factors, family, cov_type, clusters, ROWS.w.to_numpy()))
    assert model.report_.n_clusters == ROWS[clusters].nunique()


@pytest.mark.parametrize(("cov_type", "clusters"), [("HC2", None), ("CR2", "region")])
def test_uncached_rows_take_one_more_read(cov_type, clusters, anywhere, tmp_path):
    dd.from_pandas(ROWS, npartitions=4).to_parquet(tmp_path, write_index=False)
    estimator = GLM(formula="y ~ x + z | worker + year", cache=False)
    plain = estimator.fit(parerm.read(tmp_path), clusters=clusters).report_.data_reads
    model = estimator.set_params(cov_type=cov_type).fit(parerm.read(tmp_path), clusters=clusters)
    check(model, *expected(ROWS, "y", ["worker", "year"], "gaussian", cov_type, clusters))
    assert model.report_.data_reads == plain + 1


@pytest.mark.parametrize(("cov_type", "clusters"), [("HC3", None), ("CR2", "state")])
def test_disconnected_levels_and_dropped_rows(cov_type, clusters):
    table = ROWS.assign(firm=ROWS.firm + 10 * (ROWS.worker % 3))
    lone = table.head(2).assign(worker=[100, 101])
    model = GLM(formula="y ~ x + z | worker + firm", cov_type=cov_type)
    model.fit(pd.concat([lone, table]), clusters=clusters)
    assert model.report_.connected_groups == {"worker and firm": 3}
    check(model, *expected(table, "y", ["worker", "firm"], "gaussian", cov_type, clusters))


@pytest.mark.parametrize(("cov_type", "clusters"), [("HC2", None), ("CR2", "state")])
def test_frequency_weights_are_repeated_rows(cov_type, clusters):
    table = ROWS.head(300)
    model = GLM(formula="y ~ x + z | firm + year", cov_type=cov_type, weight_type="frequency")
    model.fit(table, sample_weight="w", clusters=clusters)
    repeated = table.loc[table.index.repeat(table.w)]
    check(model, *expected(repeated, "y", ["firm", "year"], "gaussian", cov_type, clusters))


@pytest.mark.parametrize(("cov_type", "clusters"), [("HC3", None), ("CR2", "state")])
def test_a_ridge_spares_the_effects(cov_type, clusters):
    options = {"alpha": 0.3, "cov_type": cov_type, "use_t": True, "tol": 1e-9}
    model = GLM(formula="y ~ x + z | firm + year", **options).fit(ROWS, clusters=clusters)
    spared = {"C(firm)": 0, "C(year)": 0}
    terms = GLM(formula="y ~ x + z + C(firm) + C(year)", penalty_factor=spared, **options)
    table = terms.fit(ROWS, clusters=clusters).coef_table().loc[SLOPES]
    check(model, table.std_error, table.df)


def test_a_slope_that_one_cluster_determines_is_as_with_dummies():
    table = ROWS.assign(z=ROWS.z * (ROWS.state == 7))
    with pytest.warns(StandardErrorWarning, match='"z"'):
        model = GLM(formula="y ~ x + z | state + year", cov_type="CR2").fit(table, clusters="state")
    check(model, *expected(table, "y", ["state", "year"], "gaussian", "CR2", "state"))


@pytest.mark.parametrize(
    ("module", "limit", "cov_type", "message"),
    [
        (absorbed, "MOST_OTHER_LEVELS", "HC2", "up to 8 absorbed levels.*has 9"),
        (absorbed, "MOST_OTHER_LEVELS", "CR3", "up to 8 absorbed levels.*has 9"),
        (level_leverage, "MOST_PRODUCTS", "CR2", "a matrix for each cluster.*too many"),
        (level_leverage, "MOST_ENTRIES", "CR2", "a matrix for each cluster.*too many"),
    ],
)
def test_past_the_limits_they_are_refused(module, limit, cov_type, message, monkeypatch):
    monkeypatch.setattr(module, limit, 8)
    clusters = "state" if cov_type.startswith("CR") else None
    with pytest.raises(ValueError, match=message):
        GLM(formula="y ~ x | worker + firm", cov_type=cov_type).fit(ROWS, clusters=clusters)
