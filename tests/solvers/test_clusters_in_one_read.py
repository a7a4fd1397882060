"""Clustered errors from the read that gives the fit, against the textbook's formula on all rows."""

from functools import cache

import dask
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, special

from parerm import GLM, LogisticRegression, SeparationWarning, read
from parerm._engine import exchange, runners
from parerm._files import parquet
from parerm._fitting import surveying
from parerm._solvers.route import PilotPlan
from tests.support import pooled

N_ROWS, N_PIECES = 400_000, 20
FEATURES = ["a", "level", "b", "plan"]
UNSEEN = slice(123_400, 123_460)


@pytest.fixture
def table():
    return make_log().copy()


@cache
def make_log():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"a": rng.normal(5, 1, N_ROWS), "level": rng.choice([*"mnop"], N_ROWS)})
    table["b"], table["plan"] = rng.standard_t(5, N_ROWS), rng.choice(["free", "pro"], N_ROWS)
    table["user"], table["store"] = rng.integers([150_000, 2_000], size=(N_ROWS, 2)).T
    table["uneven"] = rng.choice(20_000, N_ROWS, p=special.softmax(rng.normal(0, 1.2, 20_000)))
    table["w"] = rng.uniform(0.5, 2, N_ROWS)
    eta = 0.5 * table.a - 0.2 * table.b + 0.4 * (table.level == "n") - 3
    for name in ("user", "store", "uneven"):
        eta += rng.normal(0, 0.3, 150_000)[table[name]]
    label = np.argmax(np.outer(eta, [0, 1, -1]) + rng.gumbel(size=(N_ROWS, 3)), axis=1)
    return table.assign(y=1 * (rng.random(N_ROWS) < special.expit(eta)), label=label)


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "PIECE_BYTES", 1)

    def save(table, *others):
        path = tmp_path / "log.parquet"
        table[[*FEATURES, *others]].to_parquet(path, index=False, row_group_size=N_ROWS // N_PIECES)
        return read(path)

    return save


def textbook_errors(table, clusters, weights=None):
    X = pd.get_dummies(table[FEATURES], drop_first=True).astype(float)
    X = X[[c for name in FEATURES for c in X if c.split("_")[0] == name]]
    weights = np.ones(len(X)) if weights is None else weights.to_numpy()
    coef, X = pooled(X, table.y, weights=weights).coef, np.c_[np.ones(len(X)), X]
    means, codes = special.expit(X @ coef), pd.factorize(table[clusters])[0]
    bread = np.linalg.inv(X.T * (weights * means * (1 - means)) @ X)
    scores = sparse.csr_array((weights * (means - table.y), (codes, np.arange(len(X))))) @ X @ bread
    factor = len(scores) / (len(scores) - 1) * (len(X) - 1) / (len(X) - len(coef))
    return np.sqrt(factor * np.square(scores).sum(axis=0))


def fit(files, clusters, **more):
    return GLM("binomial", cache=False, cov_type="cluster").fit(
        files, "y", clusters=clusters, **more
    )


@pytest.mark.parametrize("clusters", ["user", "store", "uneven"])
@pytest.mark.parametrize("has_new_level", [False, True])
def test_clustered_errors_take_no_further_read(table, saved, clusters, has_new_level):
    if has_new_level:
        table.loc[UNSEEN, "level"] = "nn"
    model = fit(saved(table, "y", "w", clusters), clusters, sample_weight="w")
    assert model.report_.data_reads == 1
    assert model.report_.n_clusters == table[clusters].nunique()
    assert_allclose(model.coef_table().std_error, textbook_errors(table, clusters, table.w), 0.005)


@pytest.mark.parametrize("n_regions", [30, 400])
def test_clusters_that_differ_in_their_columns_are_within_half_a_percent(table, saved, n_regions):
    """At the pilot's point, the scores of these are far from those at the fit."""
    table["region"] = pd.qcut(table.a, n_regions, labels=False)
    model = fit(saved(table, "y", "region"), "region")
    assert model.report_.data_reads <= 2
    assert_allclose(model.coef_table().std_error, textbook_errors(table, "region"), 0.005)


@pytest.mark.parametrize(
    ("model", "clusters"),
    [
        (GLM("binomial", formula="y ~ a * level + b", cov_type="cluster"), ["user", "store"]),
        (GLM("binomial", formula="y ~ a + level + plan"), "store"),
        (GLM("gaussian", formula="b ~ a + I(a + w / 1e5) + level"), "user"),
        (LogisticRegression(C=1e-3, formula="label ~ a + level"), "user"),
    ],
)
def test_other_models_equal_their_fits_in_memory(table, saved, model, clusters):
    files = saved(table, "y", "label", "w", "user", "store")
    found = model.set_params(cache=False).fit(files, clusters=clusters).coef_table()
    expected = model.set_params(tol=1e-6).fit(table, clusters=clusters).coef_table()
    model.set_params(tol=0.01)
    assert_allclose(found.std_error, expected.std_error, 0.005)


def test_workers_and_stages_of_the_exchange_change_nothing(table, saved, client, monkeypatch):
    table["user"] = "u" + table.user.astype(str)
    files = saved(table, "y", "user")
    with dask.config.set(scheduler="threads"):
        whole = fit(files, "user").coef_table().std_error
        monkeypatch.setattr(exchange, "PART_BYTES", 2_000_000)
        staged = fit(files, "user").coef_table().std_error
    model = fit(files, "user")
    assert model.report_.data_reads == 1
    assert_array_equal(model.coef_table().std_error, staged)
    assert_allclose(staged, whole, 1e-10)


@pytest.mark.parametrize("may_suffice", [True, False])
def test_by_default_quick_files_are_kept_only_if_more_reads_are_likely(
    table, saved, monkeypatch, may_suffice
):
    monkeypatch.setattr(
        surveying, "plan_pilot", lambda *_: PilotPlan(3000, 0.2, 20_000, may_suffice)
    )
    report = GLM("binomial").fit(saved(table, "y"), "y").report_
    assert report.data_reads == 1
    assert ("sample-corrected" in report.route) == may_suffice


def test_a_default_fit_that_needs_many_sweeps_keeps_the_rows_at_its_third_read(
    table, saved, monkeypatch, anywhere
):
    monkeypatch.setattr(surveying, "plan_pilot", lambda *_: PilotPlan(3000, 0.2, 20_000, True))
    table.loc[UNSEEN, ["level", "y"]] = "nn", 1
    with pytest.warns(SeparationWarning, match=r"level\[nn\]"):
        report = GLM("binomial").fit(saved(table, "y"), "y").report_
    assert report.data_reads == 3 < report.rounds - 3


def test_scores_that_do_not_fit_in_memory_wait_on_the_disk(table, saved, monkeypatch, tmp_path):
    files, folder = saved(table, "y", "user"), tmp_path / "scratch"
    expected = fit(files, "user").coef_table().std_error
    folder.mkdir()
    untouched = folder.stat().st_mtime_ns
    monkeypatch.setattr(runners, "fits_on_machine", lambda n_bytes: n_bytes < 1e6)
    with dask.config.set({"temporary-directory": str(folder)}):
        assert_array_equal(fit(files, "user").coef_table().std_error, expected)
    assert folder.stat().st_mtime_ns > untouched
    assert not list(folder.iterdir())
