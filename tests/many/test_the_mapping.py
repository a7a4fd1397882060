"""The keys, failures, warnings, predictions and files of many models, and the command."""

import io
import json
import pickle
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from click.testing import CliRunner
from scipy import sparse
from sklearn.model_selection import KFold

import parerm
from parerm import GLM, GLMCV, LogisticRegression, PredictionWarning, SeparationWarning, fit_many
from parerm._cli import main
from tests.many.shops import assert_same_model, quietly, shops

TABLE = shops(n_shops=3)
SMALL = TABLE[["shop", "x", "kind", "amount", "size"]]


def test_the_keys_and_the_features():
    estimator, both = GLM(), ["size", "amount"]
    by_target = fit_many(estimator, SMALL.drop(columns="shop"), targets=both)
    assert list(by_target) == both
    assert not hasattr(estimator, "coef_")
    assert_same_model(by_target["size"], GLM().fit(SMALL[["x", "kind", "size"]], "size"))
    by_both = fit_many(estimator, SMALL, targets=both, by="shop")
    assert list(by_both)[2:4] == [("size", "s2"), ("amount", "s0")]
    assert list(by_both["amount", "s1"].feature_names_in_) == ["x", "kind"]
    assert by_both.coef_table().index.names == ["target", "shop", "term"]
    crossed = fit_many(GLM(formula="~ ."), SMALL, targets=both, by=["kind", "shop"])
    assert crossed["size", ("b", "s2")].coef_table().index.tolist() == ["intercept", "x"]
    assert ("size", ("a", "s2")) not in crossed
    assert "size" not in crossed
    assert repr(crossed) == "<16 models by target, kind, shop>"


def test_a_group_is_one_label_however_it_is_stored():
    labels = np.array([3, 3.0, "3", 10, "10"], dtype=object)[np.arange(len(SMALL)) % 5]
    models = fit_many(GLM(), SMALL[["x"]], SMALL["amount"], by=labels)
    assert [model.report_.n_rows for model in (models[3], models["10"])] == [360, 240]
    assert models[3.0] is models["3"]
    declared = SMALL.astype({"kind": pd.CategoricalDtype(list("cba"))})
    assert list(fit_many(GLM(formula="amount ~ x"), declared, by="kind")) == list("cba")
    models = fit_many(GLM(formula="amount ~ kind"), declared, by="shop")
    assert models["s0"].coef_table().index.tolist() == ["intercept", "kind[b]", "kind[a]"]


@pytest.mark.parametrize("convert", [pa.table, pl.from_pandas, lambda t: pl.from_pandas(t).lazy()])
def test_other_tables(convert):
    expected = fit_many(GLM(), SMALL, targets=["amount", "size"], by="shop")
    models = fit_many(GLM(), convert(SMALL), targets=["amount", "size"], by="shop")
    pd.testing.assert_frame_equal(models.coef_table(), expected.coef_table())
    np.testing.assert_allclose(np.asarray(models.predict(convert(SMALL))), expected.predict(SMALL))


def test_a_sparse_matrix_and_a_splitter():
    X, is_own = TABLE[["x", "z"]].to_numpy(), TABLE["shop"] == "s1"
    models = fit_many(GLM(), sparse.csc_array(X), TABLE["amount"], by=TABLE["shop"])
    np.testing.assert_allclose(
        models["s1"].coef_, GLM().fit(X[is_own], TABLE["amount"][is_own]).coef_
    )
    with pytest.raises(ValueError, match="pass by="):
        models.predict(X)
    np.testing.assert_allclose(
        models.predict(X, by=TABLE["shop"])[is_own], models["s1"].predict(X[is_own])
    )
    estimator = GLMCV(formula="amount ~ x", alphas=3, cv=KFold(3))
    models = fit_many(estimator, TABLE, by="shop")
    pd.testing.assert_frame_equal(
        models["s1"].cv_results_, estimator.fit(TABLE[is_own]).cv_results_
    )


@pytest.mark.parametrize(
    ("estimator", "arguments", "message"),
    [
        (GLM(), {"y": "amount"}, "needs targets=, by= or both"),
        (GLM(), {"y": "amount", "targets": ["size"]}, "not both"),
        (GLM(), {"targets": ["size", "amont"]}, 'Did you mean "amount"'),
        (GLM(), {"targets": ["size", "size"]}, "twice"),
        (GLM(), {"targets": []}, "names of columns"),
        (GLM(), {"y": "amount", "by": "shopp"}, 'Did you mean "shop"'),
        (GLM(), {"y": "amount", "by": "amount"}, "cannot be a target"),
        (GLM(), {"y": "amount", "by": "shop", "weights": "x"}, 'no "weights"'),
        (GLM(), {"y": "amount", "by": "shop", "offset": "nothing"}, "no column"),
        (GLM(formula="size ~ x"), {"targets": ["amount"]}, "must have none"),
        (GLM(tol=-1), {"y": "amount", "by": "shop"}, "tol"),
        (GLM(reference={"knd": "a"}), {"y": "amount", "by": "shop"}, "knd"),
        (GLMCV(cv=[([0], [1])]), {"y": "amount", "by": "shop"}, "list of splits"),
        (KFold(), {"y": "amount", "by": "shop"}, "parerm estimator"),
    ],
)
def test_a_mistake_in_the_call_is_raised(estimator, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fit_many(estimator, SMALL, **arguments)


def test_failures_and_warnings_name_their_models_once():
    table = shops(n_shops=30, n_rows=1800)[["shop", "x", "sold"]]
    number = table["shop"].str[1:].astype(int)
    table["sold"] = np.select([number < 2, number < 12], [1, table["x"] > 0], table.index % 2)
    with warnings.catch_warnings(record=True, action="always") as caught:
        models = fit_many(GLM("binomial"), table, "sold", by="shop")
    separation, failure = caught
    assert separation.category is SeparationWarning
    assert separation.filename == __file__
    assert str(separation.message).startswith('For shop "s10": ')
    assert str(separation.message).endswith('shop "s5" and 4 more.')
    assert str(failure.message).startswith('2 of 30 models could not be fitted. For shop "s0"')
    assert list(models.failures) == ["s0", "s1"]
    assert len(models) == 28
    with pytest.raises(KeyError, match="one class only"):
        models["s1"]
    with pytest.warns(PredictionWarning) as caught:
        assert (np.isnan(models.predict(table)) == (number < 2)).all()
    assert f"{(number < 2).sum()} rows" in str(caught[-1].message)


def test_missing_values():
    table = SMALL.assign(size=SMALL["size"].mask(SMALL.index % 15 == 0))
    models = fit_many(GLM(), table, targets=["amount", "size"], by="shop")
    assert sum(model.report_.n_dropped for model in models.values()) == 40
    assert sum(models["amount", shop].report_.n_rows for shop in ("s0", "s1", "s2")) == 600
    table.loc[77, "x"] = np.nan
    models = quietly(fit_many, GLM(formula="amount ~ x"), table, by="shop")
    assert list(models.failures) == [table.loc[77, "shop"]]
    assert 'Row 77, column "x"' in models.failures[table.loc[77, "shop"]]
    table.loc[5, "shop"] = None
    with pytest.raises(ValueError, match='Row 5, column "shop"'):
        fit_many(GLM(formula="amount ~ kind"), table, by="shop")
    with pytest.warns(UserWarning, match="1 row whose group is missing"):
        models = fit_many(GLM(formula="amount ~ kind", missing="drop"), table, by="shop")
    assert sum(model.report_.n_rows for model in models.values()) == 599


def test_each_row_is_predicted_by_its_groups_models():
    models = fit_many(
        GLM("poisson", formula="~ x + kind"),
        TABLE,
        targets=["count", "trials"],
        by="shop",
        exposure="w",
    )
    new = TABLE[::-3]
    predicted = models.predict(new)
    for (target, shop), model in models.items():
        rows = new[new["shop"] == shop]
        np.testing.assert_allclose(predicted.loc[rows.index, target], model.predict(rows))
    rates = models.predict(new, exposure=np.ones(len(new)))
    np.testing.assert_allclose(rates.mul(new["w"], axis=0), predicted)
    with pytest.raises(
        ValueError, match='For target "count" in shop "s2": Column "kind" has levels'
    ):
        models.predict(new.assign(kind="a"))


def test_groups_with_different_classes():
    table = TABLE[(TABLE["shop"] != "s1") | (TABLE["choice"] != "car")][["shop", "x", "choice"]]
    models = fit_many(LogisticRegression(), table, "choice", by="shop")
    rows = table[table["shop"] == "s1"]
    assert list(models["s1"].classes_) == ["bus", "foot"]
    assert models.coef_table().loc["s1"].index.tolist() == [("foot", "intercept"), ("foot", "x")]
    chances = models.predict_proba(table)
    assert list(chances) == ["bus", "car", "foot"]
    np.testing.assert_allclose(
        chances.loc[rows.index, ["bus", "foot"]], models["s1"].predict_proba(rows)
    )
    np.testing.assert_allclose(chances.sum(axis=1), 1.0)
    assert list(models.predict(table)) == list(chances.idxmax(axis=1))


def test_saving_and_loading(tmp_path):
    table = TABLE.assign(
        day=pd.to_datetime("2024-03-01") + pd.to_timedelta(TABLE["buyer"] % 2, "D")
    )
    table["count"] *= table["shop"] != "s0"
    estimator = GLM("poisson", formula="~ x + kind", alpha=0.001, drop_first=True)
    models = quietly(fit_many, estimator, table, targets=["count", "trials"], by=["shop", "day"])
    unpickled = pickle.loads(pickle.dumps(models))
    models.save(path := tmp_path / "models.json")
    for again in (parerm.load(path), unpickled):
        assert (list(again), again.failures) == (list(models), models.failures)
        pd.testing.assert_frame_equal(again.coef_table(), models.coef_table(), rtol=1e-10)
        pd.testing.assert_frame_equal(quietly(again.predict, table), quietly(models.predict, table))
    assert len(models.failures) == 2
    path.write_text(path.read_text().replace('["s1"', '["s9"'))
    with pytest.raises(ValueError, match="checksum"):
        parerm.load(path)


def run(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)))


def test_the_command(tmp_path):
    SMALL.to_csv(file := tmp_path / "shops.csv", index=False)
    fit = ("fit", file, "--target", "amount,size", "--by", "shop")
    result = run(*fit, "--format", "csv", "--save", saved := tmp_path / "models.json")
    assert result.exit_code == 0, result.stderr
    assert "Target:   amount, size" in result.stderr
    assert "Factors:  kind\n" in result.stderr
    expected = fit_many(GLM(), SMALL, targets=["amount", "size"], by="shop").coef_table()
    printed = pd.read_csv(io.StringIO(result.stdout), index_col=[0, 1, 2])
    pd.testing.assert_frame_equal(printed, expected)
    assert run(*fit).stdout == run("summary", saved).stdout
    document = json.loads(run("summary", saved, "--format", "json").stdout)
    assert document["models"][3]["key"] == ["size", "s0"]
    assert document["models"][3]["report"]["n_rows"] == (SMALL["shop"] == "s0").sum()
    for command in ("predict", "score", "anova", "effects", "update"):
        result = run(
            command, saved, file, *["--output", tmp_path / "p.csv"] * (command == "predict")
        )
        assert result.exit_code == 2
        assert "it holds 6 models" in result.stderr


@pytest.mark.filterwarnings("default")
def test_the_command_with_a_comma_in_a_name_and_a_failure(tmp_path):
    table = TABLE[["shop", "x"]].assign(**{"sold, net": TABLE["sold"] * (TABLE["shop"] != "s1")})
    table.to_csv(file := tmp_path / "shops.csv", index=False)
    fit = ("fit", file, "--target", "sold, net", "--family", "binomial")
    assert run(*fit, "--exclude", "shop").exit_code == 0
    assert "names a column twice" in run("fit", file, "--target", "x,x").stderr
    result = run(*fit, "--by", "shop")
    assert result.exit_code == 1
    assert 'No model for shop "s1"' in result.stderr
    assert "s2" in result.stdout
