import doctest
import importlib
import itertools
import sys

import dask
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from scipy import stats

import parerm
from parerm import GLM, Ridge, coverage
from parerm._random import stream
from tests.support import coefficients, dummies, make_rows, make_table, pooled

TINY = {"n_rows": 400, "n_features": 2, "n_replicates": 6, "n_shards": [1, 3]}
POOLED = {"methods": "refine", "n_shards": 1}


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """Fits this small spend their time in Python, where a second thread only gets in the way."""
    with dask.config.set(num_workers=1):
        yield


@pytest.fixture(scope="module")
def study():
    return coverage(GLM("binomial"), n_rows=2000, n_features=4, n_shards=[1, 20], n_replicates=40)


def is_nominal(run):
    return abs(run.coverage_mean - 0.95) < 3 * run.coverage_mean_error


def test_averaging_fails_along_the_truth_where_refine_holds(study):
    table = study.table.set_index(["method", "n_shards"])
    assert table.held.tolist() == [True, False, True, True]
    assert all(is_nominal(run) for _, run in table[table.held].iterrows())
    far = table.loc["average", 20]
    assert far.coverage_along_truth < 0.5 < far.coverage_mean < 0.85
    assert far.bias_along_truth == pytest.approx(far.bias, rel=0.05)
    assert far.mse_ratio > 2
    assert far.normality_p_value < 1e-6
    # Two fits within tol of each other, on errors of length sqrt(5), differ by under 1%.
    assert table.mse_ratio["refine", 20] == pytest.approx(1, abs=0.01)
    assert study.largest_k == 1
    assert str(study).endswith("The largest K at which plain averaging held: 1.")


def test_a_replicate_is_a_plain_fit_of_the_rows_drawn():
    table = make_table(600).assign(w=np.tile([0.5, 1, 2], 200), o=np.tile([0.2, -0.2], 300))
    roles = {"sample_weight": "w", "offset": "o"}
    shape = {"n_shards": 2, "n_replicates": 8, "level": 0.6, "random_state": 3}
    study = coverage(GLM("binomial", tol=1e-6), table, "y", n_rows=900, **shape, **roles)
    truth = pooled(dummies(table), table.y, weights=table.w, offset=table.o.to_numpy()).coef
    assert_allclose(study.truth, truth, rtol=1e-7)
    for method in ("average", "refine"):
        covered = []
        for replicate in range(8):
            rng = stream(3, "replicate", replicate)
            seed, rows = int(rng.integers(2**31)), np.sort(rng.integers(600, size=900))
            model = GLM("binomial", method=method, n_shards=2, tol=1e-6, random_state=seed)
            intervals = model.fit(table.iloc[rows], "y", **roles).coef_table(0.6)
            assert_allclose(study.estimates.loc[method, 2, replicate], coefficients(model), 0, 1e-7)
            covered.append((intervals.ci_lower < truth) & (truth < intervals.ci_upper))
        assert_allclose(study.terms.loc[method, 2].coverage, np.mean(covered, axis=0))
        run = study.table.set_index("method").loc[method]
        assert run.coverage_mean == pytest.approx(np.mean(covered))
        assert run.coverage_worst == pytest.approx(np.mean(covered, axis=0).min())


@pytest.mark.parametrize(
    ("population", "family", "sound", "n_rows"),
    [
        ("heteroscedastic", "gaussian", "HC0", 4000),
        ("overdispersed", "poisson", "HC0", 3000),
        ("clustered", "gaussian", "cluster", 2000),
    ],
)
def test_the_sandwich_holds_where_model_errors_fail(population, family, sound, n_rows):
    shape = {"population": population, "n_rows": n_rows, "n_features": 4, **POOLED}
    robust = coverage(GLM(family), n_replicates=200, **shape)
    run = robust.table.iloc[0]
    assert robust.cov_type == sound
    assert is_nominal(run)
    for share in (run.coverage_along_truth, run.coverage_joint):
        assert stats.binomtest(round(200 * share), 200, 0.95).pvalue > 0.003
    assert abs(run.variance_ratio - 1) < 3 * run.variance_ratio_error
    naive = coverage(GLM(family, cov_type="model"), n_replicates=30, **shape).table.iloc[0]
    assert naive.coverage_mean < 0.87
    assert not naive.held


def test_two_ways_hold():
    shape = {"n_rows": 1600, "n_features": 2, "n_replicates": 100, **POOLED}
    run = coverage(GLM(), population="two-way", **shape).table.iloc[0]
    assert is_nominal(run)
    assert abs(run.variance_ratio - 1) < 3 * run.variance_ratio_error


def test_cr2_holds_on_few_clusters_where_the_default_fails():
    shape = {"population": "few-clusters", "n_rows": 550, "n_features": 10, **POOLED}
    adjusted = coverage(GLM(cov_type="CR2"), n_replicates=100, **shape)
    run = adjusted.table.iloc[0]
    assert is_nominal(run)
    assert run.coverage_along_truth > 0.88
    assert np.isnan(run.coverage_joint)  # ten clusters cannot test eleven terms at once
    assert "nan" not in str(adjusted).lower()
    adjusted.plot()
    assert coverage(GLM(), n_replicates=30, **shape).table.coverage_mean[0] < 0.88


def test_a_table_of_households_needs_its_clusters():
    rng = np.random.default_rng(0)
    household = rng.permutation(np.repeat(np.arange(300), rng.integers(2, 15, 300)))
    x, luck = rng.standard_normal((2, 300))[:, household]
    table = pd.DataFrame({"x": x, "y": x + luck + rng.random(len(x)), "household": household})
    shape = {"clusters": "household", "n_replicates": 100, "methods": "refine", "n_shards": 3}
    clustered, plain = (coverage(GLM(cov_type=c), table, "y", **shape) for c in ("auto", "HC0"))
    assert is_nominal(clustered.table.iloc[0])
    assert plain.table.coverage_mean[0] < 0.65
    assert "in 300 clusters" in plain.population


def test_three_classes_with_class_weights():
    X, _ = make_rows(1500, 2)
    y = np.digitize(X[:, 1] / 10 + np.random.default_rng(1).logistic(size=1500), [-1, 1])
    model = parerm.LogisticRegression(class_weight={0: 2.0})
    study = coverage(model, X, y, n_replicates=60, **POOLED)
    assert_allclose(study.truth, model.fit(X, y).coef_table().estimate, rtol=1e-6)
    assert study.terms.index.names == ["method", "n_shards", "class", "term"]
    assert is_nominal(study.table.iloc[0])


def test_a_penalised_fit_covers_the_penalised_minimiser():
    study = coverage(Ridge(alpha=500), n_rows=1000, n_features=4, n_replicates=150, **POOLED)
    assert study.alpha == 0.5
    assert_allclose(study.truth[1:], 1 / 1.5)
    assert is_nominal(study.table.iloc[0])


def test_the_workers_do_not_change_the_result(client):
    table = make_table(400)
    shape = {"n_replicates": 6, "n_shards": 2, "methods": ["average", "refine", "admm"]}

    def both():
        return coverage(GLM("binomial"), **TINY), coverage(GLM("binomial"), table, "y", **shape)

    with dask.config.set(num_workers=2), pytest.MonkeyPatch.context() as patch:
        patch.setattr("parerm._engine.runners.current_client", lambda: None)
        on_threads = both()
    for here, there in zip(on_threads, both(), strict=True):
        assert_frame_equal(here.estimates, there.estimates, check_exact=True)
        assert_frame_equal(here.table, there.table, check_exact=True)


def test_a_longer_study_begins_with_the_same_replicates_and_a_new_seed_does_not():
    short = coverage(GLM(), **TINY).estimates
    longer = coverage(GLM(), **{**TINY, "n_replicates": 9}).estimates
    assert_frame_equal(longer.loc[short.index], short, check_exact=True)
    assert (coverage(GLM(random_state=1), **TINY).estimates != short).all(axis=None)


def test_a_sorted_table_hurts_averaging_only_without_a_shuffle():
    X, y = make_rows(3000, 2, family="gaussian")
    order, shape = np.argsort(y), {"methods": "average", "n_shards": 4, "n_replicates": 10}
    assert coverage(GLM(), X[order], y[order], **shape).largest_k == 4
    kept = coverage(GLM(shuffle=False), X[order], y[order], **shape)
    assert kept.largest_k is None
    assert str(kept).endswith("Plain averaging held at no K that was tried.")


def test_failed_replicates_are_counted_and_explained(tmp_path):
    X, y = make_rows(300, 1, family="gaussian")
    table = pd.DataFrame({"x": X[:, 0], "kind": ["rare"] * 2 + ["common"] * 298, "y": y})
    study = coverage(GLM(), table, "y", n_shards=[1, 8], n_replicates=40)
    absent = []
    for replicate in range(40):
        rng = stream(0, "replicate", replicate)
        rng.integers(2**31)
        if rng.integers(300, size=300).min() >= 2:
            absent.append(replicate)
    assert study.table.n_failed.tolist() == [len(absent), 40, len(absent), len(absent)]
    failed = study.failures.query("method == 'refine' and n_shards == 8")
    assert failed.replicate.tolist() == absent != []
    assert study.failures.reason.str.contains("kind[rare]", regex=False).all()
    assert len(study.estimates.loc["refine", 8]) == 40 - len(absent)
    assert study.table.coverage_mean.isna().tolist() == [False, True, False, False]
    assert "average, K = 8: 40 of 40 replicates failed" in str(study)
    mean, *others = study.plot(tmp_path / "partly.svg").axes
    assert len(others) == 5
    assert {text.get_text() for text in mean.texts} == {
        f"{n} of 40 failed" for n in (len(absent), 40)
    }
    mean.figure.draw_without_rendering()
    boxes = [item.get_window_extent() for item in (mean, mean.title, *mean.texts)]
    assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))
    (misses,) = (line for line in mean.get_lines() if line.get_label().startswith("average, with"))
    covered = study.table.coverage_mean[0] * (40 - len(absent))
    assert_allclose(misses.get_xydata(), [[1, 100 * covered / 40], [8, 0]])


def test_fits_that_do_not_converge_are_failures():
    study = coverage(GLM("binomial", max_iter=1), methods="refine", **TINY)
    assert study.table.n_failed.tolist() == [6, 6]
    assert not study.table.held.any()
    assert "did not converge" in str(study)


def test_a_collinear_term_of_the_table_is_left_out():
    X, y = make_rows(500, 2, family="gaussian")
    with pytest.warns(parerm.CollinearityWarning, match="x1"):
        study = coverage(GLM(), X[:, [0, 0, 1]], y, n_shards=2, n_replicates=4)
    assert study.truth.index.tolist() == ["intercept", "x0", "x2"]
    assert not study.table.n_failed.any()


X = np.arange(20.0)[:, None]


@pytest.mark.parametrize(
    ("model", "arguments", "error", "message"),
    [
        (GLM(cov_type=None), {}, ValueError, "no intervals"),
        (GLM(), {"population": "cauchy"}, ValueError, "population must be one of"),
        (GLM("binomial"), {"population": "ridge"}, ValueError, "ridge population"),
        (GLM("poisson"), {"population": "ridge"}, ValueError, "ridge population"),
        (GLM("gamma"), {}, ValueError, "No built-in population"),
        (GLM(categorical=[0]), {}, ValueError, "number columns only"),
        (GLM(alpha=0.1, l1_ratio=1.0), {"methods": "refine"}, ValueError, "no intervals"),
        (GLM(), {"X": X, "y": X[:, 0], "population": "ridge"}, ValueError, "not both"),
        (GLM(), {"X": X, "y": 0.1 * X[:, 0]}, ValueError, "fits the table perfectly"),
        (GLM("binomial"), {"X": X, "y": X[:, 0] > 9}, ValueError, "no finite minimiser"),
        (GLM(formula="~ x0"), {}, ValueError, "formula"),
        (parerm.GLMCV(), {}, ValueError, "one fixed penalty"),
        (GLM(cov_type="cluster"), {}, ValueError, "needs clusters"),
        (GLM(weight_type="frequency"), {}, ValueError, "needs sample_weight"),
        (GLM(), {"X": X}, ValueError, "y is None"),
        (GLM(), {"sample_weight": "w"}, ValueError, "X is None"),
        (GLM(), {"n_rows": 10}, ValueError, "more than the 10 rows"),
        (GLM(), {"n_rows": 1e4}, TypeError, "whole number"),
        (GLM(), {"n_replicates": 1}, ValueError, "at least 2"),
        (GLM(), {"level": 95}, ValueError, "between 0 and 1"),
    ],
)
def test_bad_arguments(model, arguments, error, message):
    with pytest.raises(error, match=message):
        coverage(model, **arguments)


def test_the_figure_shows_the_table_and_the_errors(study, tmp_path):
    mean, *_, far = study.plot(tmp_path / "study.pdf").axes
    assert (tmp_path / "study.pdf").read_bytes().startswith(b"%PDF")
    average = study.table.query("method == 'average'")
    assert_allclose(mean.get_lines()[0].get_xydata(), np.c_[[1, 20], 100 * average.coverage_mean])
    lowest = 100 * (average.coverage_mean - 2 * average.coverage_mean_error).min()
    assert mean.collections[0].get_paths()[0].vertices[:, 1].min() == pytest.approx(lowest)
    biased, sound = (np.mean(line.get_ydata() - line.get_xdata()) for line in far.get_lines()[:2])
    assert biased > 0.5 > 0.25 > abs(sound)


def test_a_figure_without_a_path_is_shown_by_pyplot(study):
    from matplotlib import pyplot

    pyplot.switch_backend("agg")
    figure = study.plot()
    assert pyplot.gcf() is figure
    pyplot.close(figure)


def test_a_figure_without_matplotlib(study, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.backend_bases", None)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        study.plot()


def test_the_docstring():
    results = doctest.testmod(importlib.import_module("parerm._studies.coverage"))
    assert results.attempted
    assert not results.failed


def test_the_default_errors_can_be_checked_in_place_of_the_plain_sandwich():
    shape = {"population": "few-clusters", "methods": "refine", "n_shards": 1, "n_replicates": 100}
    plain, default = (coverage(GLM(), default_errors=asked, **shape) for asked in (False, True))
    assert (plain.cov_type, default.cov_type) == ("cluster", "default")
    assert plain.table["coverage_mean"].item() < 0.91 < 0.92 < default.table["coverage_mean"].item()
    with pytest.raises(ValueError, match='needs cov_type="auto"'):
        coverage(GLM(cov_type="HC1"), default_errors=True)
