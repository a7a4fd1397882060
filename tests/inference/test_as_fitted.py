"""A model knows its columns, its target's order, and how its rows were given."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from click.testing import CliRunner
from scipy import special, stats
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.metrics import get_scorer, r2_score
from sklearn.pipeline import make_pipeline

import parerm
from parerm import GLM, LinearRegression, LogisticRegression
from parerm._cli import main


@pytest.fixture(scope="module")
def rows():
    rng, n = np.random.default_rng(0), 3000
    rows = pd.DataFrame({"x": rng.normal(size=n), "treated": (rng.random(n) < 0.2).astype(int)})
    rows["ok"] = (-3 + 2 * rows.treated + 0.5 * rows.x + rng.logistic(size=n) > 0).astype(int)
    rows["y"] = rows.x * (3 * rows.treated - 1) + rng.normal(size=n)
    rows["w"] = 1.0 + 9.0 * rows.treated
    return rows.assign(state=rng.integers(25, size=n), year=rng.integers(4, size=n))


def reloaded(model, folder):
    model.save(folder / "model.json")
    return parerm.load(folder / "model.json")


def change(model, rows):
    return (model.predict(rows.assign(treated=1)) - model.predict(rows.assign(treated=0))).mean()


@pytest.mark.parametrize("dtype", ["int64", "float32"])
@pytest.mark.parametrize(
    "terms", ["treated + x", "x + x:treated", "scale(treated) + x", "treated * x | state"]
)
def test_a_column_of_0_and_1_changes_from_one_to_the_other(rows, terms, dtype, tmp_path):
    rows = rows.astype({"treated": dtype})
    model = reloaded(GLM("poisson", formula=f"ok ~ {terms}").fit(rows), tmp_path)
    found = model.marginal_effects(rows).loc["treated", "estimate"]
    assert found == pytest.approx(change(model, rows))


def test_it_has_a_boolean_s_effect_and_error_from_any_input(rows):
    X, y = rows[["x", "treated"]], rows.ok
    truth = X.astype({"treated": bool})
    expected = GLM("binomial").fit(truth, y).marginal_effects(truth).to_numpy()
    for given in (X, X.to_numpy()):
        found = GLM("binomial").fit(given, y).marginal_effects(given)
        np.testing.assert_allclose(found, expected, rtol=1e-6)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("terms", ["treated + x", "x + x:treated"])
def test_all_the_fit_s_rows_decide_whether_a_column_is_binary(rows, terms, tmp_path):
    estimator = GLM("poisson", formula=f"ok ~ {terms}")
    first, second = rows[:1500], rows[1500:]
    estimator.share(first).save(tmp_path / "share.json")
    lazy = clone(estimator).set_params(cache=False).fit(dd.from_pandas(rows, 3))
    combined = parerm.combine([tmp_path / "share.json", estimator.share(second)])
    for model in (lazy, combined, clone(estimator).fit(first).partial_fit(second)):
        found = model.marginal_effects(rows, "treated")["estimate"].item()
        assert found == pytest.approx(change(model, rows))
    model = clone(estimator).fit(first).partial_fit(second.assign(treated=2 * second.treated))
    step = model.predict(rows.assign(treated=rows.treated + 1e-6)) - model.predict(rows)
    found = model.marginal_effects(rows, "treated")["estimate"].item()
    assert found == pytest.approx(1e6 * step.mean(), rel=1e-4)


def test_named_weights_are_used_again_by_score(rows):
    for kind in (GLM, LinearRegression):
        model = kind(formula="y ~ x").fit(rows, sample_weight="w")
        expected = r2_score(rows.y, model.predict(rows), sample_weight=rows.w)
        assert model.score(rows) == pytest.approx(expected)


def test_weights_that_were_values_must_be_given_again(rows, tmp_path):
    model = reloaded(GLM(formula="y ~ x * treated").fit(rows, sample_weight=rows.w), tmp_path)
    calls = [model.marginal_effects, model.average_prediction, model.calibration, model.score]
    calls += [model.partial_fit, lambda X: model.residuals(X, kind="pearson")]
    for call in [*calls, lambda X: model.share(X, at=model)]:
        with pytest.raises(ValueError, match="sample_weight="):
            call(rows)
    slopes = model.coef_[0] + model.coef_[2] * rows.treated
    found = model.marginal_effects(rows, "x", sample_weight=rows.w)["estimate"].item()
    assert found == pytest.approx(np.average(slopes, weights=rows.w))
    np.testing.assert_allclose(model.residuals(rows), rows.y - model.predict(rows))


def test_scikit_learn_s_way_to_score_stays_unweighted(rows):
    X, y = rows[["x"]], rows.y
    model = LinearRegression().fit(X, y, sample_weight=rows.w)
    assert model.score(X, y) == pytest.approx(r2_score(y, model.predict(X)))


def test_missing_codes_are_remembered(rows, tmp_path):
    clean = rows[["x", "y"]].assign(x=rows.x.mask(rows.index % 50 == 0))
    old, new, saved = (str(tmp_path / name) for name in ("old.csv", "new.csv", "model.json"))
    clean[:1500].fillna(-999).to_csv(old, index=False)
    clean[1500:].fillna(-999).to_csv(new, index=False)
    run = CliRunner().invoke
    run(main, ["fit", old, "--target", "y", "--na-values=-999", "--output", saved])
    model = parerm.load(saved)
    predicted = model.predict(parerm.read(new)).compute()
    np.testing.assert_allclose(predicted, model.predict(clean[1500:]))
    assert model.score(parerm.read(new)) == pytest.approx(model.score(clean[1500:]))
    assert model.share(parerm.read(new), at=model).n_rows == 1470
    assert "30 of them empty" in run(main, ["predict", saved, new]).output
    assert run(main, ["update", saved, new]).exit_code in (0, 1)
    pooled = GLM().fit(clean.dropna(), "y")
    np.testing.assert_allclose(parerm.load(saved).coef_, pooled.coef_)


@pytest.mark.parametrize(
    ("old", "options", "new"),
    [
        ("{0}.000,{1}", {"thousands": "."}, "x,y\n1.500,1\n"),
        ("{0}000,0;{1}", {}, "x;y\n1.500;1\n"),
        ("{0}000,0;{1}", {}, "x\n1.500\n"),
        ("{0}000,0;{1}", {}, "x,y\n1500.0,1\n"),
    ],
)
def test_the_number_format_is_remembered(old, options, new, tmp_path):
    lines = [old.format(k % 7 + 1, k % 7 + k % 2) for k in range(42)]
    (tmp_path / "old.csv").write_text("\n".join(["x;y" if ";" in old else "x,y", *lines]))
    (tmp_path / "new.csv").write_text(new)
    model = reloaded(GLM().fit(parerm.read(tmp_path / "old.csv", **options), "y"), tmp_path)
    assert model.predict(parerm.read(tmp_path / "new.csv")).compute() == pytest.approx([1.0])


@pytest.mark.parametrize("encoding", ["cp1251", "utf-8", "utf-16"])
def test_the_encoding_is_remembered_unless_a_file_is_unicode(encoding, tmp_path):
    cities = pd.DataFrame({"город": ["Омск", "Тверь"] * 20, "y": [1, 5, 3, 7] * 10})
    cities.to_csv(tmp_path / "old.csv", index=False, encoding="cp1251")
    cities[:2].to_csv(tmp_path / "new.csv", index=False, encoding=encoding)
    model = reloaded(GLM().fit(parerm.read(tmp_path / "old.csv", encoding="cp1251"), "y"), tmp_path)
    assert model.predict(parerm.read(tmp_path / "new.csv")).compute() == pytest.approx([2, 6])


def declared(rows, ordered=True):
    return pd.Series(pd.Categorical.from_codes(rows.ok, ["low", "high"], ordered=ordered))


@pytest.mark.filterwarnings("ignore::parerm.AveragingWarning")
def test_the_declared_second_level_is_positive(rows, tmp_path):
    X, y = rows[["x"]], declared(rows)
    expected, table = GLM("binomial").fit(X, rows.ok).coef_, X.assign(y=declared(rows, False))
    table.to_parquet(tmp_path / "rows.parquet")
    enum = pl.Series(y.tolist(), dtype=pl.Enum(["low", "high"]))
    calls = [(X, given) for given in (y, table.y, y.array, pa.array(y), enum)]
    calls += [(t, "y") for t in (table, dd.from_pandas(table, 2), parerm.read(tmp_path))]
    for call in calls:
        model = GLM("binomial").fit(*call)
        assert model.classes_.tolist() == ["low", "high"]
        np.testing.assert_allclose(model.coef_, expected, rtol=1e-3)
    later = table.assign(x=table.x + 1e-2).astype({"y": str})
    assert model.partial_fit(later).classes_.tolist() == ["low", "high"]
    assert GLM("binomial", pos_label="low").fit(X, y).classes_.tolist() == ["high", "low"]
    assert y[0] == "low"
    assert GLM("binomial").fit(X, pa.array(y.tolist())).classes_.tolist() == ["high", "low"]


@pytest.mark.parametrize("scoring", ["roc_auc", "neg_log_loss", "accuracy"])
def test_scorers_follow_a_declared_order(rows, scoring):
    X, y, scorer = rows[["x", "treated"]], declared(rows), get_scorer(scoring)
    expected = scorer(LogisticRegression().fit(X, rows.ok), X, rows.ok)
    for model in (LogisticRegression(), make_pipeline(LogisticRegression())):
        assert scorer(model.fit(X, y), X, y) == pytest.approx(expected)
        assert model.classes_.tolist() == ["low", "high"]
        assert model.predict_proba(X)[:, 1].mean() == pytest.approx(rows.ok.mean())


def test_scikit_learn_calibrates_a_declared_order(rows):
    X, y = rows[["x", "treated"]], declared(rows)
    found, expected = (
        CalibratedClassifierCV(LogisticRegression(), cv=2).fit(X, labels).predict_proba(X)
        for labels in (y, y.astype(str))
    )
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_a_sum_as_the_target_must_be_spelt_out(rows):
    with pytest.raises(ValueError, match=r"I\(y \+ w\)"):
        GLM(formula="y + w ~ x").fit(rows)
    for target, values in {"I(y + w)": rows.y + rows.w, "y + 1": rows.y + 1}.items():
        model = GLM(formula=f"{target} ~ x").fit(rows)
        np.testing.assert_allclose(model.coef_, np.polyfit(rows.x, values, 1)[0])


def test_an_absorbed_column_may_be_called_a_factor(rows):
    plain = GLM(formula="y ~ x | state + year^treated").fit(rows).coef_table()
    called = GLM(formula="y ~ x | C(state) + factor(year)^treated").fit(rows).coef_table()
    pd.testing.assert_frame_equal(called, plain)


@pytest.mark.parametrize("absorbed", ["", "| state", "| state^year"])
@pytest.mark.parametrize("others", [[], ["state"]])
def test_clusters_may_be_combinations(rows, absorbed, others, tmp_path):
    rows = rows.assign(year=rows.year.mask(rows.index < 5), state=rows.state.astype(str))
    estimator = GLM("poisson", formula=f"ok ~ x {absorbed}", cov_type="cluster", missing="drop")
    joined = rows.assign(pair=rows.state.astype(int) * 10 + rows.year)
    expected = clone(estimator).fit(joined, clusters=["pair", *others])
    model = reloaded(estimator.fit(rows, clusters=["state:year", *others]), tmp_path)
    pd.testing.assert_frame_equal(model.coef_table(), expected.coef_table())
    pd.testing.assert_frame_equal(model.marginal_effects(rows), expected.marginal_effects(joined))


def test_the_command_takes_combinations_as_clusters(rows, tmp_path):
    rows.to_csv(path := str(tmp_path / "rows.csv"), index=False)
    arguments = ["fit", path, "--formula", "y ~ x", "--clusters", "state:year"]
    assert "100 clusters" in CliRunner().invoke(main, arguments).output


@pytest.mark.parametrize("family", ["binomial", "poisson"])
def test_an_average_prediction_s_interval_is_on_the_link_s_scale(rows, family):
    model = GLM(family, formula="ok ~ x").fit(rows[:150])
    found = model.average_prediction(rows, at={"x": -4.0})[["ci_lower", "ci_upper"]]
    expected = model.mean_interval(pd.DataFrame({"x": [-4.0]}))[["ci_lower", "ci_upper"]]
    np.testing.assert_allclose(found, expected, rtol=1e-3)


def test_each_class_s_interval_is_on_the_logit_scale(rows):
    model = GLM("multinomial", formula="year ~ x").fit(rows[:100])
    found = model.average_prediction(rows, at={"x": 9.0})
    middle = (special.logit(found.ci_lower) + special.logit(found.ci_upper)) / 2
    np.testing.assert_allclose(special.expit(middle), found.estimate)


def test_calibration_covers_rare_counts():
    rng, groups = np.random.default_rng(0), np.arange(60_000) // 30
    X = rng.normal(size=(len(groups), 1))
    means = np.exp(-2.5 + 0.3 * X[:, 0])
    y = rng.poisson(means)
    table = GLM("poisson").fit(X, y).calibration(X, y, by=groups).table
    truth = means.reshape(-1, 30).mean(axis=1)
    assert (table.ci_lower >= 0).all()
    assert 0.92 < ((table.ci_lower <= truth) & (truth <= table.ci_upper)).mean() < 0.99
    assert table.ci_upper[table.observed == 0].iloc[0] == pytest.approx(stats.expon.isf(0.025) / 30)
