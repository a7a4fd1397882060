import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.feature_selection import SelectFromModel
from sklearn.metrics import get_scorer
from sklearn.model_selection import StratifiedKFold

import parerm
from parerm import GLM, GLMCV, LogisticRegression
from tests.support import coefficients, dummies, make_table, peak_bytes, pooled

TABLE = make_table(600)
X = TABLE.drop(columns="y")


def reloaded(model, tmp_path):
    model.save(tmp_path / "model.json")
    return parerm.load(tmp_path / "model.json")


@pytest.mark.parametrize("labels", [["a", "b"], [0, 1], [False, True], [-1.0, 1.0]])
@pytest.mark.parametrize("model", [GLM("binomial"), LogisticRegression(np.inf)], ids=repr)
def test_pos_label(model, labels, tmp_path):
    y = np.array(labels)[TABLE.y]
    model = reloaded(
        model.set_params(pos_label=y.min() if y.dtype.kind != "U" else "a").fit(X, y), tmp_path
    )
    assert model.classes_.tolist() == labels[::-1]
    assert_allclose(coefficients(model), pooled(dummies(TABLE), 1 - TABLE.y).coef, rtol=1e-7)


@pytest.mark.parametrize("scorer", ["roc_auc", "neg_log_loss"])
def test_scorers_do_not_swap_the_classes(scorer):
    score = get_scorer(scorer)
    plain = score(LogisticRegression().fit(X, TABLE.y), X, TABLE.y)
    assert score(LogisticRegression(pos_label=1).fit(X, TABLE.y), X, TABLE.y) == plain
    swapped = score(LogisticRegression(pos_label=0).fit(X, TABLE.y), X, TABLE.y)
    assert swapped == pytest.approx(plain)


@pytest.mark.parametrize(
    ("model", "y", "message"),
    [
        (GLM(pos_label=1), "y", "needs the binomial family"),
        (GLM("binomial", pos_label=2), "y", "not among the labels.*pos_label"),
        (LogisticRegression(pos_label="red"), "colour", "one of two classes"),
    ],
)
def test_a_pos_label_without_meaning(model, y, message):
    with pytest.raises(ValueError, match=message):
        model.fit(TABLE, y)


@pytest.mark.parametrize("by_name", [True, False])
def test_exposure(by_name, tmp_path):
    years, y = 1.0 + np.arange(600) % 5, TABLE["count"]
    table = TABLE[["size"]].assign(years=years) if by_name else TABLE[["size"]]
    exposure = "years" if by_name else years
    expected = sm.GLM(
        y, sm.add_constant(table["size"]), sm.families.Poisson(), exposure=years
    ).fit()
    model = reloaded(GLM("poisson").fit(table, y, exposure=exposure), tmp_path)
    assert_allclose(model.predict(table, exposure=exposure), expected.mu, rtol=1e-7)
    rates = model.mean_interval(table, exposure=np.ones(600))["mean"]
    assert_allclose(rates, expected.mu / years, rtol=1e-7)
    explained = 1 - expected.deviance / expected.null_deviance
    assert model.score(table, y, exposure=exposure) == pytest.approx(explained, rel=1e-4)
    path = GLM("poisson").path(table, y, exposure=exposure, alphas=[1e-9])
    assert_allclose(path.iloc[0], expected.params, atol=1e-3)
    with pytest.raises(ValueError, match="exposure="):
        model.predict(table[["size"]])
    with pytest.raises(ValueError, match="not both"):
        model.predict(table, offset=years, exposure=years)
    with pytest.raises(ValueError, match="must be above 0"):
        model.predict(table, exposure=years - 1)
    with pytest.raises(ValueError, match="log link"):
        GLM().fit(table, y).predict(table, exposure=years)


@pytest.mark.parametrize("options", [{}, {"cache": False}, {"n_shards": 3}], ids=str)
@pytest.mark.parametrize("is_lazy", [False, True])
@pytest.mark.parametrize("terms", ["colour + size", "scale(size) * colour", "bs(size, knots=[5])"])
def test_rows_of_weight_zero_have_no_say(terms, is_lazy, options):
    is_out = (TABLE.index < 160) | (TABLE.index % 7 == 0)
    table = TABLE.assign(w=~is_out * (1 + TABLE["count"]), size=TABLE["size"].clip(2, 8))
    table.loc[is_out, ["colour", "size"]] = ["amber", 999.0]
    model = GLM(formula=f"y ~ {terms}", **options)
    expected = model.fit(table[~is_out], sample_weight="w").coef_table()
    score = model.score(table[~is_out], sample_weight="w")
    rows = dd.from_pandas(table, npartitions=4) if is_lazy else table
    pd.testing.assert_frame_equal(model.fit(rows, sample_weight="w").coef_table(), expected)
    assert model.score(rows, sample_weight="w") == pytest.approx(score)
    with pytest.raises(ValueError, match="All sample weights are zero"):
        model.fit(table[is_out], sample_weight="w")


@pytest.mark.parametrize("target", ["y", "colour"])
def test_assigned_coefficients_are_followed(target, tmp_path):
    rows = TABLE[["size", "count"]]
    model = LogisticRegression().fit(rows, TABLE[target])
    model.intercept_ = model.intercept_ - 2
    model.coef_[0, 1] = 0.5
    expected = np.squeeze(rows.to_numpy() @ model.coef_.T + model.intercept_)
    for each in (model, reloaded(model, tmp_path)):
        assert_allclose(each.decision_function(rows), expected)
        assert_array_equal(each.coef_, model.coef_)
        for method in (each.coef_table, each.summary, each.wald_test):
            with pytest.raises(ValueError, match="changed after the fit"):
                method()
        assert not hasattr(each, "covariance_")
    model.coef_ = np.zeros(7)
    with pytest.raises(ValueError, match="keep their shapes"):
        model.predict(rows)
    assert model.fit(rows, TABLE[target]).coef_table().std_error.notna().all()


@pytest.mark.parametrize("target", ["y", "I(y > 0)"])
@pytest.mark.parametrize("form", [pd.DataFrame, pl.from_pandas])
def test_stratified_folds_of_a_formulas_target(target, form):
    model = GLMCV("binomial", formula=f"{target} ~ size + colour", alphas=3, cv=StratifiedKFold(2))
    found = model.fit(form(TABLE)).cv_results_
    splits = list(StratifiedKFold(2).split(X, TABLE.y))
    pd.testing.assert_frame_equal(found, model.set_params(cv=splits).fit(TABLE).cv_results_)


@pytest.mark.parametrize("model", [GLM("binomial"), LogisticRegression(drop_first=True)], ids=repr)
def test_selecting_among_text_columns(model):
    selector = SelectFromModel(model, max_features=2, threshold=-np.inf).fit(X, TABLE.y)
    assert selector.get_feature_names_out().tolist() == ["colour", "flag"]
    assert_array_equal(selector.transform(X), X[["colour", "flag"]])
    assert selector.estimator_.coef_.size > X.shape[1]


def test_selecting_by_a_formula_is_refused():
    with pytest.raises(ValueError, match="cannot select columns"):
        SelectFromModel(GLM(formula="~ flag + size")).fit(X, TABLE.y).get_support()


def test_a_path_refuses_a_covariance():
    with pytest.raises(ValueError, match='no standard errors, so cov_type="HC3"'):
        GLM(cov_type="HC3").path(TABLE, "y")


@pytest.mark.parametrize(
    "options", [{}, {"cache": False}, {"method": "average"}, {"method": "admm"}]
)
@pytest.mark.parametrize(("family", "power"), [("gamma", 2), ("tweedie", 1.5)])
def test_the_dispersion_without_a_covariance(family, power, options):
    rng = np.random.default_rng(0)
    rows, weights = rng.normal(size=(100_000, 10)), rng.uniform(1, 2, 100_000)
    y = rng.gamma(2, np.exp(0.3 * rows[:, 0]))
    model = GLM(family, cov_type=None, n_shards=2, **options).fit(rows, y, weights)
    mean = model.predict(rows)
    expected = weights @ ((y - mean) ** 2 / mean**power) / 99_989
    # One read gives it at the pilot's point, and a sample carries it to the estimate.
    assert model.report_.dispersion == pytest.approx(
        expected, rel=1e-4 if "cache" in options else 1e-9
    )


def test_a_model_too_large_for_memory_is_refused(monkeypatch):
    monkeypatch.setattr("parerm._fitting.refusals.machine_memory", lambda: 16e9)
    rows = np.random.default_rng(0).normal(size=(30_000, 3))
    with pytest.raises(
        ValueError, match=r"4 terms and 1,000 classes needs about \d+.*16.0 GB. Merge"
    ):
        LogisticRegression().fit(rows, np.arange(30_000) % 1000)


def test_many_classes_are_swept_in_small_blocks(monkeypatch):
    monkeypatch.setattr("parerm._shard.model._MOST_CURVATURE_CELLS", 1)
    rows, y = np.random.default_rng(0).normal(size=(6000, 1)), np.arange(6000) % 20
    model = GLM("multinomial", n_shards=1)
    assert peak_bytes(lambda: model.fit(rows, y)) < 1.5 * 6000 * 20 * 20 * 8
    assert_allclose(model.predict(rows).sum(axis=0), 300, rtol=1e-3)
