"""A scikit-learn script runs after changing its import."""

import dask.dataframe as dd
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import linear_model
from sklearn.metrics import fbeta_score, make_scorer, roc_auc_score
from sklearn.model_selection import KFold, cross_val_score

import parerm
from parerm import LogisticRegression, LogisticRegressionCV, Ridge
from parerm._fitting import cross_validation
from tests.support import coefficients, make_rows, make_table

X, Y = make_rows(500)
X = (X - X.mean(axis=0)) / X.std(axis=0)
THREE = np.array(["b", "c", "a"])[(Y + (X[:, 1] + np.sin(np.arange(500)) > 0)).astype(int)]
CS = [3.0, 0.003, 0.1]
EXACT = {"solver": "newton-cholesky", "tol": 1e-12}

# scikit-learn warns of its own changing defaults.
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


@pytest.mark.parametrize(
    "name", ["LogisticRegression", "LogisticRegressionCV", "Ridge", "LinearRegression"]
)
def test_every_parameter_of_theirs_is_taken(name, tmp_path):
    given = getattr(linear_model, name)().get_params()
    given = {key: value for key, value in given.items() if value != "warn"}
    getattr(parerm, name)(**given).fit(X, Y).save(tmp_path / "m.json")
    found = parerm.load(tmp_path / "m.json")
    assert_allclose(found.coef_, getattr(parerm, name)().fit(X, Y).coef_, rtol=1e-7)
    assert found.get_params().items() >= given.items()


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ({"penalty": "l1", "C": 0.05}, {"l1_ratio": 1.0, "C": 0.05}),
        ({"penalty": "l2", "l1_ratio": None, "n_jobs": -1, "multi_class": "ovr"}, {}),
        ({"penalty": "elasticnet", "l1_ratio": 0.3}, {"l1_ratio": 0.3}),
        ({"penalty": None, "max_iter": None, "solver": "sag"}, {"C": np.inf}),
    ],
)
def test_penalty(given, meant):
    found, expected = (LogisticRegression(**options).fit(X, Y) for options in (given, meant))
    assert_array_equal(coefficients(found), coefficients(expected))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"solver": "liblinear"}, "penalises the intercept"),
        ({"penalty": "l2", "l1_ratio": 0.5}, "l1_ratio has no effect"),
        ({"penalty": None, "C": 3.0}, "C and l1_ratio have no effect"),
    ],
)
def test_warnings(given, message):
    with pytest.warns(UserWarning, match=message):
        LogisticRegression(**given).fit(X, Y)


@pytest.mark.parametrize(
    ("model", "y", "message"),
    [
        (Ridge(solver="newton"), Y, "solver must be"),
        (LogisticRegression(penalty="l3"), Y, "penalty must be"),
        (LogisticRegression(multi_class="ovr"), THREE, "OneVsRestClassifier"),
        (LogisticRegression(multi_class="multinomial"), Y, "twice the C"),
        (LogisticRegressionCV(penalty="elasticnet"), Y, "needs l1_ratios"),
        (LogisticRegressionCV(penalty=None), Y, "no C to choose"),
        (LogisticRegressionCV(refit=False), Y, "refit=False"),
        (LogisticRegressionCV(Cs=[0.0]), Y, "Each of Cs"),
        (LogisticRegressionCV(scoring="auk"), Y, "auk"),
        (LogisticRegressionCV(scoring=lambda model, X, y: 0), Y, "make_scorer"),
    ],
)
def test_refusals(model, y, message):
    with pytest.raises((ValueError, TypeError), match=message):
        model.fit(X, y)


def test_verbose_shows_progress(capsys):
    LogisticRegression().fit(X, Y)
    assert not capsys.readouterr().err
    LogisticRegression(verbose=1).fit(X, Y)
    assert capsys.readouterr().err


def test_unknown_levels_may_be_ignored():
    table = make_table()
    new, model = table[:5].assign(colour="pink"), Ridge(handle_unknown="ignore").fit(table, "y")
    found = model.predict(new)
    assert_array_equal(found, model.set_params(handle_unknown="baseline").predict(new))


def assert_the_same_search(y, weights=None, tight=EXACT, **options):
    ours = LogisticRegressionCV(Cs=CS, tol=1e-7, n_shards=3, **options).fit(X, y, weights)
    theirs = linear_model.LogisticRegressionCV(Cs=CS, **tight, **options).fit(X, y, weights)
    for name in ("scores_", "coefs_paths_"):
        found, expected = getattr(ours, name), getattr(theirs, name)
        if isinstance(expected, dict):
            assert list(found) == list(expected)
            found, expected = np.array([*found.values()]), np.array([*expected.values()])
        assert_allclose(found, expected, atol=1e-6, strict=True)
    assert_array_equal(ours.C_, theirs.C_, strict=True)
    assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), atol=1e-6)
    assert ours.score(X, y) == pytest.approx(theirs.score(X, y))
    return ours, theirs


@pytest.mark.parametrize(
    ("y", "scoring"),
    [
        (Y, None),
        (Y, "neg_log_loss"),
        (Y, "roc_auc"),
        (Y, make_scorer(fbeta_score, beta=2)),
        (THREE, None),
        (THREE, "neg_log_loss"),
        (THREE, "roc_auc_ovr"),
    ],
)
def test_cross_validation_is_scikit_learns(y, scoring):
    # In scikit-learn 1.6, newton-cholesky misses the minimum along a path of several classes.
    assert_the_same_search(y, tight={"solver": "newton-cg", "tol": 1e-10}, scoring=scoring)


@pytest.mark.parametrize("scoring", ["accuracy", "roc_auc"])
def test_weights_and_given_folds(scoring):
    options = {"class_weight": {0: 1, 1: 3}, "cv": KFold(3), "fit_intercept": False}
    assert_the_same_search(Y, 1.0 + np.arange(500) % 3, scoring=scoring, **options)


@pytest.mark.parametrize("is_legacy", [True, False])
def test_the_share_of_l1_is_chosen_too(is_legacy, tmp_path):
    if "use_legacy_attributes" not in linear_model.LogisticRegressionCV().get_params():
        pytest.skip("an older scikit-learn")
    ours, theirs = assert_the_same_search(
        Y,
        tight={"solver": "saga", "tol": 1e-12, "max_iter": 10_000, "random_state": 0},
        l1_ratios=[0.0, 0.2],
        scoring="neg_log_loss",
        use_legacy_attributes=is_legacy,
    )
    # With some seeds saga's first pass leaves all slopes at 0, and it stops there.
    assert theirs.n_iter_.min() > 1
    ours.save(tmp_path / "m.json")
    loaded = parerm.load(tmp_path / "m.json")
    assert_array_equal(loaded.l1_ratio_, theirs.l1_ratio_, strict=True)
    np.testing.assert_equal([loaded.scores_, loaded.C_], [ours.scores_, ours.C_])
    assert "the best of 3 on 5 folds" in str(loaded.summary())


def test_under_an_outer_roc_auc():
    ours, theirs = (
        cross_val_score(model, X, Y, cv=2, scoring="roc_auc")
        for model in (LogisticRegressionCV(), linear_model.LogisticRegressionCV(**EXACT))
    )
    assert_allclose(ours, theirs)


def test_pos_label_leaves_the_scores_alone():
    plain, swapped = (
        LogisticRegressionCV(Cs=CS, scoring="roc_auc", pos_label=label).fit(X, Y)
        for label in (1, 0)
    )
    assert_allclose(swapped.scores_[0], plain.scores_[1])


@pytest.mark.parametrize("cache", [True, False])
def test_lazy_rows_scored_on_a_sample(cache, anywhere, monkeypatch):
    table = make_table(20_000)
    model = LogisticRegressionCV(Cs=[1e-5, 1.0], cv=3, scoring="roc_auc", cache=cache)
    on_all = model.fit(dd.from_pandas(table, npartitions=4), "y").scores_[1]
    expected = LogisticRegression().fit(table, "y").decision_function(table)
    assert on_all[:, 1].mean() == pytest.approx(roc_auc_score(table.y, expected), abs=0.002)
    monkeypatch.setattr(cross_validation, "_MOST_PREDICTIONS", 20_000)
    on_half = model.fit(dd.from_pandas(table, npartitions=4), "y").scores_[1]
    assert 0 < np.abs(on_half - on_all).max() < 0.03
    assert model.C_ == [1.0]
    assert_allclose(model.decision_function(table), expected, atol=1e-3)


@pytest.mark.parametrize("kind", [LogisticRegressionCV, parerm.GLMCV])
@pytest.mark.parametrize("cv", [KFold(3), list(KFold(3).split(X))])
def test_a_search_with_given_splits_can_be_saved(kind, cv, tmp_path):
    model = kind(cv=cv).fit(X, Y)
    model.save(tmp_path / "model.json")
    loaded = parerm.load(tmp_path / "model.json")
    assert loaded.cv == 3
    assert_array_equal(loaded.coef_, model.coef_)


def test_any_score_finds_the_fits_target():
    table = make_table()
    model = LogisticRegressionCV(Cs=CS, scoring="roc_auc", formula="y ~ size + colour").fit(table)
    assert model.score(table) == roc_auc_score(table.y, model.decision_function(table))


def test_lasso_paths_are_each_folds_optimum():
    # saga is no reference where all slopes are 0: it stops before its intercept has converged.
    Cs, cv = [0.001, 0.05, 10.0], KFold(3)
    model = LogisticRegressionCV(Cs=Cs, cv=cv, l1_ratios=[1], tol=1e-8, use_legacy_attributes=False)
    paths = model.fit(X, Y).coefs_paths_[:, 0, :, 0]
    assert not paths[:, 0, :-1].any()
    for path, (train, _) in zip(paths, cv.split(X), strict=True):
        design = np.column_stack([X[train], np.ones(len(train))])
        for C, coef in zip(Cs, path, strict=True):
            score = design.T @ (Y[train] - 1 / (1 + np.exp(-design @ coef)))
            bound = np.r_[np.full(X.shape[1], 1 / C), 0]
            expected = np.where(coef == 0, score.clip(-bound, bound), np.sign(coef) * bound)
            assert_allclose(score, expected, atol=1e-6)
