import dask.dataframe as dd
import numpy as np
import pytest
from numpy.testing import assert_allclose

import parerm
from parerm import GLM
from parerm._engine import capacity
from parerm._studies import comparison, populations, replicates
from tests.support import make_rows, make_table

STUDY = {"n_replicates": 4, "n_shards": 2}


@pytest.fixture
def little_memory(monkeypatch):
    monkeypatch.setattr(populations, "_SAMPLE_BYTES", 200_000)
    monkeypatch.setattr(capacity, "_ALWAYS_FITS", 0)
    monkeypatch.setattr(capacity, "machine_memory", lambda: 1_000_000)


def written(table, folder):
    table.to_parquet(folder / "rows.parquet", row_group_size=2000)
    return parerm.read(folder / "rows.parquet")


def test_files_that_fit_are_the_population_whole(tmp_path, anywhere):
    table = make_table(6000)
    ours, theirs = (
        parerm.coverage(GLM("binomial"), X, "y", **STUDY) for X in (written(table, tmp_path), table)
    )
    assert ours.population == "a table of 6,000 rows"
    assert_allclose(ours.estimates, theirs.estimates, atol=1e-6)


@pytest.mark.usefixtures("little_memory")
def test_a_table_that_does_not_fit_is_sampled_evenly_in_one_read():
    table, reads = make_table(60_000).sort_values("y").astype({"colour": object}), []
    table.iloc[0, 1] = "a rare one"

    def piece(k):
        reads.append(k)
        return table.iloc[2000 * k : 2000 * (k + 1)]

    lazy = dd.from_map(piece, range(30), meta=table.head(0))
    study = parerm.coverage(GLM("binomial"), lazy, "y", **STUDY)
    assert sorted(reads) == list(range(30))
    assert "a random sample, in one read, of 60,000" in " ".join(str(study).split())
    assert 3000 < study.n_rows < 10_000
    gap = study.truth - GLM("binomial").fit(table[1:], "y").coef_table()["estimate"]
    assert gap @ np.linalg.solve(study.covariance, gap) < 25


@pytest.mark.usefixtures("little_memory")
def test_a_sample_has_whole_clusters_or_is_refused(tmp_path):
    table = make_table(60_000).assign(many=np.arange(60_000) % 3000, few=np.arange(60_000) % 30)
    rows, model = written(table, tmp_path), GLM("binomial", formula="y ~ size")
    study = parerm.coverage(model, rows, clusters="many", **STUDY)
    assert f"{study.n_rows:,} rows in {study.n_rows // 20:,} clusters" in study.population
    assert study.n_rows % 20 == 0 < study.n_rows < 20_000
    with pytest.raises(ValueError, match="too few whole clusters"):
        parerm.coverage(model, rows, clusters="few", **STUDY)
    with pytest.raises(ValueError, match=r"50,000 rows takes.*--rows"):
        parerm.coverage(model, rows, n_rows=50_000, **STUDY)


@pytest.mark.parametrize(
    ("estimator", "roles"),
    [
        (GLM("binomial"), {}),
        (GLM("binomial", alpha=0.02, fit_intercept=False), {"offset": "shift"}),
        (GLM("poisson", weight_type="frequency"), {"sample_weight": "w"}),
        (GLM("huber"), {"sample_weight": "w"}),
    ],
)
def test_shards_fitted_together_give_what_their_own_fits_do(estimator, roles, monkeypatch):
    rng = np.random.default_rng(0)
    table = make_table(3001).assign(w=rng.integers(1, 4, 3001), shift=rng.normal(size=3001))
    settings = {"methods": ["average", "debiased"], "n_shards": 7, "n_replicates": 3, **roles}
    together, used = replicates.fit_together, []

    def study(fit_together):
        monkeypatch.setattr(replicates, "fit_together", fit_together)
        return parerm.coverage(estimator.set_params(tol=1e-5), table, "y", **settings).estimates

    quick = study(lambda *arguments: used.append(together(*arguments)) or used[-1])
    assert any(used)
    assert_allclose(quick, study(lambda *_: None), atol=1e-5)


def test_compare_says_why_an_average_is_far_as_a_fit_does():
    X, y = make_rows(6000)
    order = np.argsort(X[:, 0])
    X, y, estimator = X[order, 1:], y[order], GLM("binomial", n_shards=8, shuffle=False)
    study = parerm.compare(estimator, X, y, holdout=0)
    with pytest.warns(parerm.AveragingWarning, match="sorted") as caught:
        estimator.set_params(method="average").fit(X, y)
    assert study.table["doubt"].tolist() == ["", str(caught[0].message), ""]
    assert "seem to be sorted" in " ".join(str(study).split())


def test_compare_gives_the_times_on_a_link():
    X, y = make_rows()
    study = parerm.compare(GLM("binomial"), X, y, n_shards=2, delay=0.25, bandwidth=1e4)
    table = study.table
    assert_allclose(
        table.seconds_on_link, table.seconds + table.rounds / 4 + table.bytes_sent / 1e4
    )
    assert "on the link" in str(study)
    with pytest.raises(ValueError, match="bandwidth must be finite and above 0"):
        parerm.compare(GLM("binomial"), X, y, bandwidth=0)


@pytest.mark.usefixtures("little_memory")
def test_compare_cuts_no_shard_too_large_for_memory(monkeypatch):
    monkeypatch.setattr(comparison, "count_threads", lambda: 2)
    table = make_table(40_000).drop(columns="colour")
    rows, model = dd.from_pandas(table, npartitions=20), GLM("binomial")
    study = parerm.compare(model, rows, "y", methods="refine")
    assert study.table["n_shards"].tolist() == [16, 64]
    assert (study.table["distance"] < 0.01).all()
    few, enough = parerm.compare(model, rows, "y", methods="refine", n_shards=[4, 16]).table.failure
    assert "too large" in few
    assert not enough
