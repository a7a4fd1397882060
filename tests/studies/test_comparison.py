import doctest
import time

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse, stats
from sklearn import linear_model

import parerm
from parerm import GLM, LogisticRegression, compare
from parerm._random import stream
from parerm._studies import comparison
from parerm._studies.plan import PooledFit
from tests.support import coefficients, dummies, make_rows, make_table, pooled

COUNTS = ["rounds", "data_reads", "bytes_sent"]


def logistic_loss(X, y, coef, weights=None, offset=0.0):
    eta = coef[0] + X @ coef[1:] + offset
    return np.average(np.logaddexp(0, eta) - y * eta, weights=weights)


@pytest.fixture(scope="module")
def rows():
    return make_rows(3000)


@pytest.fixture(scope="module")
def study(rows):
    return compare(GLM("binomial"), *rows, n_shards=[4, 2])


def test_every_method_runs_at_every_k(study):
    runs = set(zip(study.table.method, study.table.n_shards, strict=True))
    assert runs == {(m, k) for m in ("refine", "average", "admm") for k in (2, 4)}
    assert study.table.converged.all()
    assert study.table.notna().all(axis=None)
    assert (study.table.failure == "").all()


def test_each_row_is_that_of_a_plain_fit(study, rows):
    """So the work of measuring is in none of the counts."""
    expected = pooled(*rows)
    for run in study.table.itertuples():
        model = GLM("binomial", method=run.method, n_shards=run.n_shards, cov_type="HC0").fit(*rows)
        assert [getattr(run, n) for n in COUNTS] == [getattr(model.report_, n) for n in COUNTS]
        assert run.n_iter == model.n_iter_
        assert run.distance == pytest.approx(expected.distance(model), rel=0.02, abs=1e-7)
        gap = logistic_loss(*rows, coefficients(model)) - logistic_loss(*rows, expected.coef)
        assert run.objective_gap == pytest.approx(gap, abs=1e-14)


def test_the_clock_stands_still_while_the_path_is_measured(rows, monkeypatch):
    clock, measure = [0.0], PooledFit.measure

    def slow(*arguments):
        clock[0] += 1000.0
        return measure(*arguments)

    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(PooledFit, "measure", slow)
    study = compare(GLM("binomial"), *rows, n_shards=2, holdout=0)
    assert clock[0] == 3000.0
    assert not study.paths.seconds.any()


def test_a_path_runs_from_afar_to_the_row_of_the_table(study):
    for run in study.table.itertuples():
        path = study.paths.query("method == @run.method and n_shards == @run.n_shards")
        assert path.rounds.is_monotonic_increasing
        assert path.seconds.is_monotonic_increasing
        last = path.iloc[-1]
        assert (last.rounds, last.seconds, last.distance) == (run.rounds, run.seconds, run.distance)
        if run.method != "average":
            assert len(path) > run.n_iter
            assert path.distance.iloc[0] > 1
            assert run.distance <= 0.01


def test_held_out_loss_with_weights_an_offset_and_a_summed_penalty(rows):
    X, y = rows
    rng = np.random.default_rng(1)
    weights, offset = rng.uniform(0.2, 3, len(y)), rng.normal(0, 0.5, len(y))
    model = LogisticRegression(C=0.01, tol=1e-6, shuffle=False)
    extra = {"sample_weight": weights, "offset": offset}
    table = compare(model, X, y, n_shards=[1, 3], holdout=0.3, random_state=5, **extra).table

    is_out = stream(5, "holdout", 0).random(len(y)) < 0.3
    out, training, alpha = np.flatnonzero(is_out), np.flatnonzero(~is_out), 100 / weights.sum()
    for run in table.itertuples():
        parts = np.array_split(training, run.n_shards if run.method == "average" else 1)
        fits = [
            pooled(X[p], y[p], weights=weights[p], offset=offset[p], alpha=alpha) for p in parts
        ]
        coef = np.average([f.coef for f in fits], 0, [weights[p].sum() for p in parts])
        expected = logistic_loss(X[out], y[out], coef, weights[out], offset[out])
        assert run.held_out_loss == pytest.approx(expected, rel=1e-7)


def test_a_method_without_an_answer_gets_a_row_that_says_why(rows):
    X, y = (part[np.argsort(rows[1])] for part in rows)
    study = compare(GLM("binomial", shuffle=False), X, y, n_shards=4)
    table = study.table.set_index("method")
    assert "one label only" in table.failure["average"]
    assert np.isnan(table.distance["average"])
    assert table.converged.to_dict() == {"refine": True, "average": False, "admm": True}
    assert "average, K = 4: Cannot average" in str(study)


def test_a_method_that_runs_out_of_updates(rows):
    model = GLM("binomial", max_iter=2)
    study = compare(model, *rows, methods="admm", n_shards=4, holdout=0)
    assert not study.table.converged[0]
    assert study.table.distance[0] > 0.01
    assert str(study).endswith("NO")


def test_a_number_for_rho_goes_to_admm_alone(rows):
    settings = {"admm_rho": 1.0, "max_iter": 20}
    shape = {"n_shards": 2, "holdout": 0}
    table = compare(GLM("binomial", **settings), *rows, methods=["refine", "admm"], **shape).table
    assert table.converged.tolist() == [True, False]
    with pytest.raises(ValueError, match="among the methods"):
        compare(GLM("binomial", **settings), *rows, methods="refine")


def test_the_lasso_which_averaging_cannot_fit(rows):
    table = compare(GLM("binomial", alpha=0.02, l1_ratio=1.0), *rows, n_shards=2).table
    assert "L1" in table.failure[1]
    assert table.distance[[0, 2]].max() <= 0.01
    assert table.held_out_loss[0] == pytest.approx(table.held_out_loss[2], rel=1e-4)


def test_wide_sparse_rows():
    rng = np.random.default_rng(0)
    X = sparse.random_array((2000, 5000), density=0.002, rng=rng, format="csr")
    y = X @ rng.standard_normal(5000) + rng.logistic(size=2000) > 0
    study = compare(GLM("binomial", alpha=0.01), X, y, n_shards=2)
    assert not study.table.failure.any()
    assert study.table.distance[1] > 0.01
    assert study.table.distance[[0, 2]].max() <= 0.01 < 1 < study.paths.distance[0]


def test_three_classes(rows):
    X = rows[0]
    y = np.digitize(X[:, 3] / 10 + np.random.default_rng(1).logistic(size=len(X)), [-1, 1])
    table = compare(GLM("multinomial"), X, y, n_shards=4).table
    for run in table.itertuples():
        report = GLM("multinomial", method=run.method, n_shards=4).fit(X, y).report_
        assert run.distance == pytest.approx(report.distance, rel=0.02, abs=1e-6)


def test_clusters_are_held_out_whole():
    """Each cluster has a term of its own, which predicts it only if some of its rows were seen."""
    cluster = np.arange(2000) % 100
    y = np.random.default_rng(0).choice([-1.0, 1.0], 100)[cluster]
    table, model = pd.DataFrame({"level": [f"c{k}" for k in cluster], "y": y}), GLM(alpha=1e-3)
    by_row, whole, crossed = (
        compare(model, table, "y", methods="refine", n_shards=3, clusters=given).table
        for given in (None, cluster, np.c_[cluster, np.arange(2000) // 100])
    )
    assert by_row.held_out_loss[0] < 0.05 < 0.4 < whole.held_out_loss[0]
    assert crossed.held_out_loss[0] == whole.held_out_loss[0]


def test_the_rows_behind_a_frequency_weight_are_held_out_one_by_one():
    X, y, counts = [[0.0], [0.0], [1.0], [1.0]], [0, 1, 0, 1], np.array([3, 1, 1, 3]) * 10**5
    model = GLM("binomial", weight_type="frequency")
    study = compare(model, X, y, methods="refine", n_shards=1, sample_weight=counts)
    assert study.table.held_out_loss[0] == pytest.approx(stats.entropy([1, 3]), abs=0.005)


def test_a_column_whose_mean_dwarfs_its_spread(rows):
    X, y = rows
    near, far = (compare(GLM("binomial"), X + m, y, n_shards=3, holdout=0) for m in (0, 1e7))
    assert_allclose(far.table.distance, near.table.distance, atol=0.01)


def test_collinear_columns_are_named_once(rows):
    X, y = rows
    with pytest.warns(parerm.CollinearityWarning, match="x4") as caught:
        study = compare(GLM("binomial"), np.c_[X, X[:, 0] + X[:, 1]], y, n_shards=2)
    assert len(caught) == 1
    assert study.table.distance.max() < 0.5


@pytest.mark.parametrize("cache", [True, False])
def test_lazy_tables_anywhere(anywhere, cache):
    table = make_table()
    lazy, model = dd.from_pandas(table, npartitions=3), GLM("binomial", cache=cache)
    result = compare(model, lazy, "y", methods=["refine", "average"], n_shards=2).table
    halves = [pooled(dummies(half), half.y).coef for half in (table[:750], table[750:])]
    whole = pooled(dummies(table), table.y)
    gap = np.mean(halves, axis=0) - whole.coef
    assert result.distance[0] <= 0.01
    assert result.distance[1] == pytest.approx(
        np.sqrt(gap @ np.linalg.solve(whole.covariance, gap)), abs=0.02
    )
    assert result.data_reads.tolist() == [1, 1 if cache else 3]
    assert_allclose(result.held_out_loss[0], result.held_out_loss[1], rtol=0.01)


def test_the_estimator_gives_the_defaults_and_is_left_alone(rows):
    model = GLM("binomial", n_shards=3, random_state=None)
    study = compare(model, *rows, methods="refine", holdout=0)
    assert study.table.n_shards.tolist() == [3]
    assert study.table.held_out_loss.isna().all()
    assert (model.random_state, hasattr(model, "coef_")) == (None, False)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"methods": ["refine", "sgd"]}, ValueError, "method must be one of"),
        ({"methods": []}, ValueError, "methods is empty"),
        ({"n_shards": [2, 0]}, ValueError, "at least 1"),
        ({"n_shards": "4"}, TypeError, "whole number"),
        ({"n_shards": 5000}, ValueError, "more than the 3,000 rows"),
        ({"holdout": 1}, ValueError, "share below 1"),
        ({"holdout": 1e-9}, ValueError, "too few rows"),
        ({"tol": 0.1}, TypeError, "Set it on the estimator"),
        ({"weights": 1}, TypeError, "sample_weight"),
        ({"sample_weight": np.full(3000, -1.0)}, ValueError, "negative weight"),
        ({"estimator": linear_model.Ridge()}, TypeError, "one of parerm's"),
    ],
)
def test_bad_arguments(rows, arguments, error, message):
    with pytest.raises(error, match=message):
        compare(**{"estimator": GLM("binomial"), "X": rows[0], "y": rows[1], **arguments})


def test_the_figure_has_a_line_for_each_run(study, tmp_path):
    by_rounds, by_time, by_bytes, *_ = study.plot(tmp_path / "study.png").axes
    assert (tmp_path / "study.png").read_bytes().startswith(b"\x89PNG")
    path = study.paths.query("method == 'admm' and n_shards == 4")
    for axes, cost in (
        (by_rounds, path.rounds),
        (by_time, path.seconds),
        (by_bytes, path.bytes_sent),
    ):
        lines = {line.get_label(): line.get_xydata() for line in axes.get_lines()}
        assert len(lines) == len(study.table) + 1
        assert_allclose(lines["admm, K = 4"], np.c_[cost, path.distance])


def test_text_html_and_the_docstring(study):
    assert "held-out loss" in str(study)
    assert "<table" in study._repr_html_()
    assert doctest.testmod(comparison).failed == 0
