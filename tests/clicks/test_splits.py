"""Validation by time and by any splitter, against a fit of each fold's own rows."""

import numpy as np
import pandas as pd
import pytest
from sklearn import linear_model, model_selection

import parerm
from tests.clicks.logs import as_files, logs

ALPHAS = [0.1, 0.001]


def held_out_losses(X, y, splits):
    """Squared errors over 2, pooled over the folds."""
    errors = [
        np.concatenate(
            [
                linear_model.Ridge(alpha * len(train), tol=1e-10)
                .fit(X[train], y[train])
                .predict(X[test])
                - y[test]
                for train, test in splits
            ]
        )
        for alpha in ALPHAS
    ]
    return np.square(errors).mean(axis=1) / 2


def test_forward_splits_are_time_series_splits_of_the_sorted_rows():
    times = np.random.default_rng(0).permutation(103) - 50.0
    found = parerm.ForwardSplit("t", 4).split(pd.DataFrame({"t": times}))
    expected = model_selection.TimeSeriesSplit(4).split(times)
    for own, theirs in zip(found, expected, strict=True):
        assert [sorted(times[rows] + 50) for rows in own] == [rows.tolist() for rows in theirs]


def test_ties_stay_together_and_no_period_is_empty():
    days = pd.DataFrame({"day": ["2024-01-01"] * 90 + ["2024-01-02", "2024-01-03"] * 2})
    sizes = [tuple(map(len, pair)) for pair in parerm.ForwardSplit("day", 2).split(days)]
    assert sizes == [(90, 2), (92, 2)]
    with pytest.raises(ValueError, match="3 different values, and 3 forward splits need 4"):
        list(parerm.ForwardSplit("day", 3).split(days))
    with pytest.raises(ValueError, match="in order"):
        list(parerm.ForwardSplit("day").split(days.assign(day="Monday")))


@pytest.mark.parametrize("way", ["frame", "files", "uncached", "csv"])
def test_forward_validation(way, tmp_path):
    frame, cv = logs(1200), parerm.ForwardSplit("time", 3)
    X = pd.get_dummies(frame[["user", "site", "price"]]).to_numpy(float)
    expected = held_out_losses(X, frame["clicked"].to_numpy(), list(cv.split(frame)))
    frame.to_csv(tmp_path / "logs.csv", index=False)
    path = tmp_path / "logs.csv" if way == "csv" else as_files(frame, tmp_path / "logs", 3)
    model = parerm.GLMCV(cv=cv, alphas=ALPHAS, tol=1e-6, cov_type=None, cache=way != "uncached")
    model.fit(frame if way == "frame" else parerm.read(path), "clicked")
    np.testing.assert_allclose(model.cv_results_["mean_loss"], expected, rtol=1e-6)
    model.save(tmp_path / "model.json")
    loaded = parerm.load(tmp_path / "model.json")
    assert loaded.cv == cv
    np.testing.assert_array_equal(loaded.predict(frame.drop(columns="time")), model.predict(frame))


def test_a_wide_model_and_a_model_for_each_group():
    frame, cv = logs(1200), parerm.ForwardSplit("time", 2)
    options = {"cv": cv, "alphas": ALPHAS, "tol": 1e-6, "cov_type": None}
    model = parerm.GLMCV(formula="clicked ~ hash(user, bits=13)", **options).fit(frame)
    X = pd.get_dummies(frame["user"]).to_numpy(float)
    expected = held_out_losses(X, frame["clicked"].to_numpy(), list(cv.split(frame)))
    np.testing.assert_allclose(model.cv_results_["mean_loss"], expected, rtol=1e-6)
    frame["half"] = frame.index % 2
    models = parerm.fit_many(parerm.GLMCV(**options), frame, "clicked", by="half")
    own = parerm.GLMCV(**options).fit(frame[frame["half"] == 1].drop(columns="half"), "clicked")
    pd.testing.assert_frame_equal(models[1].cv_results_, own.cv_results_)


@pytest.mark.parametrize(
    "cv",
    [
        model_selection.TimeSeriesSplit(3, gap=5, max_train_size=150),
        model_selection.StratifiedShuffleSplit(3, test_size=0.2, train_size=0.5, random_state=0),
        model_selection.RepeatedKFold(n_splits=2, n_repeats=2, random_state=0),
        model_selection.LeavePGroupsOut(2),
        model_selection.PredefinedSplit(np.repeat([-1, 0], 200)),
        [(np.arange(600) % 250, np.arange(200, 400))],
    ],
    ids=lambda cv: type(cv).__name__,
)
def test_any_splitter_gives_scikit_learns_scores(cv, tmp_path):
    rng = np.random.default_rng(0)
    X, groups = rng.normal(size=(400, 3)), np.arange(400) % 4
    y = (X[:, 0] + rng.logistic(size=400) > 0).astype(int)
    groups = groups if "Groups" in type(cv).__name__ else None
    splits = cv if isinstance(cv, list) else list(cv.split(X, y, groups))
    options = {"cv": cv, "tol": 1e-7, "cov_type": None}
    model = parerm.LogisticRegressionCV(Cs=[0.01, 1.0], scoring="neg_log_loss", **options)
    expected = [
        model_selection.cross_val_score(
            linear_model.LogisticRegression(C=C, solver="newton-cholesky", tol=1e-10),
            X,
            y,
            cv=splits,
            scoring="neg_log_loss",
        )
        for C in (0.01, 1.0)
    ]
    np.testing.assert_allclose(model.fit(X, y, clusters=groups).scores_[1].T, expected, rtol=1e-6)
    model = parerm.GLMCV(alphas=ALPHAS, **options).fit(X, y, clusters=groups)
    model.save(tmp_path / "model.json")
    found = parerm.load(tmp_path / "model.json").cv_results_["mean_loss"]
    np.testing.assert_allclose(found, held_out_losses(X, y, splits), rtol=1e-6)


def test_mistakes():
    frame = logs(100).drop(columns="time")
    for cv, message in [
        (model_selection.GroupKFold(2), "as clusters="),
        ([([0, 1], [100])], "the position 100"),
        ([([0, 1], [])], "positions of training and test rows"),
        (parerm.ForwardSplit("day"), "ForwardSplit"),
    ]:
        with pytest.raises(ValueError, match=message):
            parerm.GLMCV(cv=cv).fit(frame, "clicked")


def test_a_wide_fold_leaves_the_levels_that_it_lacks_at_0():
    """Or else its distance, in their standard errors of 0, would never reach tol."""
    frame, cv = logs(2000, n_users=900), parerm.ForwardSplit("time", 2)
    formula = "clicked ~ user * site + hash(user, site, bits=12)"
    model = parerm.LogisticRegressionCV(formula=formula, cv=cv, Cs=[0.1], cov_type=None).fit(frame)
    first = frame.iloc[next(cv.split(frame))[0]]
    coef = pd.Series(model.coefs_paths_[1][0, 0, :-1], model.coef_table().index[1:])
    absent = [f"user[{user}]" for user in set(frame["user"]) - set(first["user"])]
    assert len(absent) > 50
    assert not coef[absent].any()
