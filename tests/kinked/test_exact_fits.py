"""Quantiles and the hinge are minimised exactly, as linear programming and libsvm find them."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from click.testing import CliRunner
from numpy.testing import assert_allclose
from scipy import optimize, sparse
from sklearn import linear_model, svm
from sklearn.metrics import d2_pinball_score
from sklearn.model_selection import KFold

import parerm
from parerm import GLM, GLMCV, QuantileRegressor, read
from parerm._cli import main
from parerm._solvers import route
from parerm.losses import Hinge, Quantile

pytestmark = pytest.mark.filterwarnings("ignore::parerm.StandardErrorWarning")


def least_loss(X, position, level, weights=1.0, lasso=0.0):
    """The least summed loss, from the dual linear programme."""
    weights, X = np.broadcast_to(weights, len(position)), np.asarray(X, float)
    X = np.c_[np.ones(len(X)), X]
    slack = sparse.eye(X.shape[1], format="csc")[:, 1:]
    of_slack = np.tile([-lasso, lasso], (slack.shape[1], 1))
    bounds = np.r_[np.c_[(level - 1) * weights, level * weights], of_slack]
    result = optimize.linprog(
        -np.r_[position, np.zeros(slack.shape[1])],
        A_eq=sparse.hstack([X.T, slack]),
        b_eq=np.zeros(X.shape[1]),
        bounds=bounds,
        method="highs-ipm",
    )
    assert result.status == 0
    return -result.fun


def check_loss(residuals, level, weights=1.0):
    return np.sum(weights * np.maximum(level * residuals, (level - 1) * residuals))


def hard_rows(kind, n_rows):
    rng = np.random.default_rng(0)
    X, noise, weights = rng.normal(size=(n_rows, 3)), rng.normal(size=n_rows), np.ones(n_rows)
    y = X @ [1.0, 2.0, 0.0] + noise
    if kind == "heavy tails":
        X, y = rng.standard_t(2, X.shape), y + rng.standard_cauchy(n_rows)
    elif kind == "unequal spread":
        y += np.exp(1.5 * X[:, 0]) * noise
    elif kind == "mostly zeros":
        y = np.where(rng.random(n_rows) < 0.92, 0.0, np.exp(y))
    elif kind == "zeros in a group":
        X[:, 1] = X[:, 1] > 0
        X[:, 2] *= X[:, 1]
        y = X[:, 1] * (y + 5.0) + (rng.random(n_rows) < 0.05) * np.exp(noise)
        X = X[:, 1:]
    elif kind == "ties":
        X = 1.0 * (X > 0)
        y = np.round(X @ [1.0, 2.0, 0.0] + noise)
    elif kind == "weights":
        weights = np.exp(3.0 * rng.normal(size=n_rows))
    elif kind == "sorted":
        X, y = X[np.argsort(y)], np.sort(y)
    elif kind == "rare column":
        X[3:, 2] = 0.0
    elif kind == "powers":
        X = (X[:, :1] + 10.0) ** np.arange(1, 5)
    return X, y, weights


KINDS = ["heavy tails", "unequal spread", "mostly zeros", "zeros in a group", "ties", "weights"]
KINDS += ["sorted", "rare column", "powers"]


@pytest.mark.parametrize(("n_rows", "level"), [(150, 0.5), (9000, 0.85)])
@pytest.mark.parametrize("kind", KINDS)
def test_the_summed_loss_is_the_linear_programmes(kind, n_rows, level):
    X, y, weights = hard_rows(kind, n_rows)
    model = GLM(Quantile(level), n_shards=3).fit(X, y, weights)
    loss = check_loss(y - model.predict(X), level, weights)
    assert_allclose(loss, least_loss(X, y, level, weights), rtol=1e-9)
    assert_allclose(model.report_.deviance, 2 * loss, rtol=1e-9)
    assert_allclose(model.report_.null_deviance, 2 * least_loss(X[:, :0], y, level, weights))
    assert model.report_.converged
    assert model.n_iter_ <= 3


@pytest.mark.parametrize("kind", ["unequal spread", "mostly zeros", "zeros in a group", "sorted"])
def test_rows_near_the_kink_that_outgrow_the_driver_take_further_reads(kind, monkeypatch):
    X, y, _ = hard_rows(kind, 40_000)
    whole = GLM(Quantile(0.6)).fit(X, y)
    monkeypatch.setattr(route, "_MOST_SCREENED_CELLS", 20_000)
    model = GLM(Quantile(0.6), n_shards=4).fit(X, y)
    assert model.report_.converged
    assert 1 < model.n_iter_ < 10
    assert_allclose(model.report_.deviance, whole.report_.deviance, rtol=1e-10)
    assert_allclose(check_loss(y - model.predict(X), 0.6), whole.report_.deviance / 2, rtol=1e-10)


def test_a_fit_without_a_proof_has_not_converged(monkeypatch):
    X, y, _ = hard_rows("sorted", 40_000)
    monkeypatch.setattr(route, "_MOST_SCREENED_CELLS", 5_000)
    with pytest.warns(Warning, match="did not converge"):
        assert not GLM(Quantile(), max_iter=1).fit(X, y).report_.converged


def test_it_agrees_with_statsmodels_on_engel_curves():
    engel = sm.datasets.engel.load_pandas().data
    model = GLM(Quantile(0.25), formula="foodexp ~ income").fit(engel)
    theirs = sm.QuantReg(engel.foodexp, sm.add_constant(engel.income)).fit(0.25, p_tol=1e-9)
    assert_allclose(model.coef_table().estimate, theirs.params, rtol=1e-5)


def test_a_minimiser_that_is_not_unique_is_one_of_them():
    model = GLM("quantile").fit([[0], [0], [1], [1]], [1.0, 3.0, 10.0, 20.0])
    assert (abs(model.predict([[0], [1]]) - [2, 15]) <= [1, 5]).all()
    assert model.report_.converged


def test_a_huge_outlier_costs_no_digits():
    X, y, _ = hard_rows("normal", 500)
    mild, wild = (GLM("quantile").fit(X, np.r_[big, y[1:]]).coef_ for big in (100.0, 1e14))
    assert_allclose(wild, mild, rtol=1e-10)


def test_a_perfect_fit_and_a_constant_target():
    X = hard_rows("normal", 9000)[0]
    assert_allclose(GLM("quantile").fit(X, X @ [1, 2, 3]).coef_, [1, 2, 3], rtol=1e-12)
    model = GLM("quantile").fit(X, np.full(len(X), 7.0))
    assert_allclose(model.predict(X), 7.0, rtol=1e-13)
    assert model.coef_table().std_error.isna().all()


def test_factors_offsets_and_collinear_columns():
    rng = np.random.default_rng(1)
    rows = pd.DataFrame({"x": rng.normal(size=12_000), "g": rng.choice(list("abcdefghij"), 12_000)})
    rows = rows.assign(twice=2 * rows.x, o=rng.normal(size=len(rows)))
    rows["y"] = rows.x + rows.o + (rows.g == "b") + rng.normal(size=len(rows))
    with pytest.warns(parerm.CollinearityWarning, match="twice"):
        model = GLM(Quantile(0.2), formula="y ~ x + twice + g").fit(rows, offset="o")
    X = pd.get_dummies(rows[["x", "g"]], drop_first=True)
    least = least_loss(X, rows.y - rows.o, 0.2)
    assert_allclose(check_loss(rows.y - model.predict(rows), 0.2), least, rtol=1e-10)


@pytest.mark.parametrize("as_matrix", [np.asarray, sparse.csr_array])
def test_the_namesake_has_scikit_learns_objective_and_exact_zeros(as_matrix):
    X, y, _ = hard_rows("normal", 400)
    weights = np.random.default_rng(0).uniform(size=400)
    theirs = linear_model.QuantileRegressor(quantile=0.7, alpha=0.05).fit(X, y, weights)
    ours = QuantileRegressor(quantile=0.7, alpha=0.05).fit(as_matrix(X), y, weights)
    assert_allclose(ours.coef_, theirs.coef_, rtol=1e-8)
    assert ours.coef_[2] == 0
    assert_allclose(ours.score(X, y), theirs.score(X, y))


def test_a_glms_score_is_the_share_of_the_check_loss_explained():
    X, y, _ = hard_rows("normal", 301)
    model = GLM(Quantile(0.8)).fit(X[:200], y[:200])
    expected = d2_pinball_score(y[200:], model.predict(X[200:]), alpha=0.8)
    assert_allclose(model.score(X[200:], y[200:]), expected)


@pytest.mark.parametrize("n_rows", [300, 9000])
def test_the_hinge_under_no_penalty_and_under_l1(n_rows):
    X, y, _ = hard_rows("normal", n_rows)
    labels, signs = np.where(y > 1, "yes", "no"), np.where(y > 1, 1.0, -1.0)
    for alpha in (0.0, 0.02):
        model = GLM("hinge", alpha=alpha, l1_ratio=float(alpha > 0)).fit(X, labels)
        loss = np.maximum(1 - signs * model.predict(X), 0).sum()
        loss += n_rows * alpha * np.abs(model.coef_).sum()
        assert_allclose(loss, least_loss(X, signs, 1.0 * (y > 1), lasso=n_rows * alpha), rtol=1e-9)


def test_the_hinge_under_a_ridge_is_libsvms():
    X, y, _ = hard_rows("normal", 400)
    theirs = svm.SVC(kernel="linear", C=0.1, tol=1e-9).fit(X, y > 0)
    ours = GLM(Hinge(), alpha=1 / (0.1 * len(y))).fit(X, y > 0)
    assert_allclose(ours.predict(X), theirs.decision_function(X), atol=1e-5)


def test_a_rare_class_that_nothing_predicts_gives_the_flat_hinge():
    X = hard_rows("normal", 30_000)[0]
    model = GLM("hinge", alpha=1e-4).fit(X, np.random.default_rng(1).random(len(X)) < 0.1)
    assert model.report_.converged
    assert_allclose(model.predict(X), -1, atol=1e-12)


def test_a_level_of_one_class_has_no_estimate_under_the_hinge():
    X, y, _ = hard_rows("normal", 500)
    rows = pd.DataFrame(
        {"x": X[:, 0], "g": np.where((y > 0) & (X[:, 2] > 1), "b", "a"), "y": y > 0}
    )
    with pytest.warns(parerm.SeparationWarning, match=r"g\[b\]"):
        table = GLM("hinge").fit(rows, "y").coef_table()
    assert table.std_error.isna().tolist() == [False, False, True]


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    rng, folder, n = np.random.default_rng(2), tmp_path_factory.mktemp("log"), 120_000
    rows = pd.DataFrame({"x": rng.uniform(size=n), "g": rng.choice(list("abc"), n)})
    rows["y"] = rows.x + (rows.g == "b") + (1 + rows.x) * rng.normal(size=n)
    rows["store"] = rng.integers(300, size=n)
    rows.loc[[50_000, 50_001, 50_002], "g"] = "z"
    for name, own in (("shuffled", rows), ("sorted", rows.sort_values("y"))):
        (folder / name).mkdir()
        for k in range(12):
            own[k * 10_000 : (k + 1) * 10_000].to_parquet(folder / name / f"{k:02}.pq", index=False)
    return folder, rows


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr("parerm._files.parquet.PIECE_BYTES", 400_000)


@pytest.mark.usefixtures("anywhere", "small_pieces")
@pytest.mark.parametrize("penalty", [{}, {"alpha": 1e-3, "l1_ratio": 1.0}])
def test_shuffled_files_take_one_read_even_with_a_level_that_the_pilot_lacks(log, penalty):
    folder, rows = log
    model = GLM(Quantile(0.9), formula="y ~ x + g", **penalty)
    expected = model.fit(rows).coef_table(), model.report_
    model.set_params(cache=False).fit(read(folder / "shuffled"))
    assert (model.report_.data_reads, model.report_.n_shards) == (1, 12)
    assert model.report_.converged
    assert model.report_.bytes_sent < 16 * len(rows)
    assert_allclose(model.coef_table().estimate, expected[0].estimate, atol=1e-4)
    assert_allclose(model.coef_table().std_error, expected[0].std_error, rtol=0.05)
    for name in ("deviance", "null_deviance"):
        assert_allclose(getattr(model.report_, name), getattr(expected[1], name), rtol=1e-9)


@pytest.mark.usefixtures("small_pieces")
def test_sorted_files_with_clusters(log):
    folder, rows = log
    model = GLM(Quantile(0.3), formula="y ~ x + g")
    expected = model.fit(rows, clusters="store").coef_table(), model.report_.deviance
    model.set_params(cache=False).fit(read(folder / "sorted"), clusters="store")
    assert model.report_.converged
    assert model.report_.data_reads <= 5
    assert_allclose(model.report_.deviance, expected[1], rtol=1e-10)
    assert_allclose(model.coef_table().std_error, expected[0].std_error, rtol=0.1)


def test_cross_validation_scores_each_folds_exact_fit():
    X, y, _ = hard_rows("normal", 201)
    folds = KFold(3)
    model = GLMCV(Quantile(0.7), l1_ratio=1.0, alphas=[0.3, 0.01], cv=folds).fit(X, y)
    for alpha, found in model.cv_results_.mean_loss.items():
        theirs = linear_model.QuantileRegressor(quantile=0.7, alpha=alpha)
        residuals = [y[b] - theirs.fit(X[a], y[a]).predict(X[b]) for a, b in folds.split(X)]
        assert_allclose(found, check_loss(np.concatenate(residuals), 0.7) / len(y), rtol=1e-7)


def test_a_path_starts_where_next_to_nothing_is_left_of_the_slopes():
    X, y, _ = hard_rows("normal", 201)
    path = GLM("quantile", l1_ratio=1.0).path(X, y, alphas=4)
    assert path.iloc[0, 1:].abs().max() < 0.01 * path.iloc[-1, 1:].abs().max()
    assert_allclose(path.iloc[2, 1:], QuantileRegressor(alpha=path.index[2]).fit(X, y).coef_)


def test_the_average_is_that_of_the_shards_exact_fits_and_admm_reaches_the_pooled_one():
    X, y, _ = hard_rows("normal", 603)
    pooled = GLM(Quantile(0.7), cov_type="HC0").fit(X, y)
    with pytest.warns(parerm.AveragingWarning, match='kink.*fewer shards, or use method="refine"'):
        mean = GLM(Quantile(0.7), method="average", n_shards=3, shuffle=False).fit(X, y)
    own = linear_model.QuantileRegressor(quantile=0.7, alpha=0)
    local = [own.fit(X[k : k + 201], y[k : k + 201]).coef_ for k in (0, 201, 402)]
    assert_allclose(mean.coef_, np.mean(local, axis=0), rtol=1e-7)
    gap = mean.coef_table().estimate - pooled.coef_table().estimate
    assert_allclose(mean.report_.distance**2, gap @ np.linalg.solve(pooled.covariance_, gap))

    admm = GLM(Quantile(0.7), method="admm", n_shards=3).fit(X, y)
    assert admm.report_.converged
    assert (abs(admm.coef_ - pooled.coef_) <= 0.01 * pooled.coef_table().std_error[1:]).all()


def test_compare_measures_against_the_exact_fit():
    X, y, _ = hard_rows("normal", 400)
    table = parerm.compare(GLM("hinge", alpha=0.01), X, y > 0, n_shards=2, holdout=0).table
    assert table.converged.all()
    assert (table.distance <= 0.01).tolist() == [True, False, True]
    assert table.objective_gap[0] < 1e-12 < table.objective_gap[1]


def test_a_saved_model_is_the_same(tmp_path):
    X, y, _ = hard_rows("normal", 300)
    for model in (GLM(Quantile(0.3)), QuantileRegressor(quantile=0.3, alpha=0)):
        model.fit(X, y).save(tmp_path / "model.json")
        loaded = parerm.load(tmp_path / "model.json")
        assert loaded.get_params() == model.get_params()
        pd.testing.assert_frame_equal(loaded.coef_table(), model.coef_table())


@pytest.mark.parametrize(
    ("work", "message"),
    [
        (lambda rows: Quantile(1), "strictly between 0 and 1"),
        (lambda rows: GLM("quantile", absorb=["g"]).fit(rows, "y"), "absorbed factors"),
        (lambda rows: GLM("quantile", method="debiased").fit(rows, "y"), "third derivative"),
        (lambda rows: GLM("quantile").share(rows, "y"), "rows near it"),
        (lambda rows: GLM("quantile").partial_fit(rows, "y"), "rows near it"),
        (lambda rows: GLM("hinge").fit(rows.assign(y=rows.y / 40), "y"), "one of two classes"),
    ],
)
def test_what_cannot_be_done_is_refused(work, message):
    with pytest.raises(ValueError, match=message):
        work(pd.DataFrame({"g": list("ab") * 20, "y": np.arange(40.0)}))


def test_a_quantile_is_never_compared_with_a_mean(tmp_path):
    X, y, _ = hard_rows("normal", 300)
    rows = pd.DataFrame(X).add_prefix("x").assign(y=y)
    rows.to_csv(path := tmp_path / "rows.csv", index=False)
    (model := GLM(Quantile(0.9)).fit(rows, "y")).save(saved := tmp_path / "model.json")
    with pytest.raises(ValueError, match="predicts a quantile"):
        model.calibration(rows)
    scores = CliRunner().invoke(main, ["score", str(saved), str(path)]).output
    assert "Deviance explained" in scores
    assert "Observed mean" not in scores
    assert "on the quantile" in CliRunner().invoke(main, ["effects", str(saved), str(path)]).output
