"""LinearSVC against LIBLINEAR, whose intercept is all but free under a large scaling."""

import json

import duckdb
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import datasets, svm
from sklearn.multiclass import OneVsRestClassifier

import parerm
from parerm import GLM, LinearSVC, read
from parerm._cli import main
from tests.support import make_rows

pytestmark = pytest.mark.filterwarnings("ignore::parerm.StandardErrorWarning")
IRIS = datasets.load_iris(as_frame=True)
FLOWERS, SPECIES = IRIS.data, IRIS.target_names[IRIS.target]


def liblinear(**options):
    return svm.LinearSVC(dual=False, tol=1e-12, intercept_scaling=1e3, max_iter=10**6, **options)


@pytest.mark.parametrize("penalty", ["l2", "l1"])
def test_the_squared_hinge_has_liblinears_objective(penalty):
    X, y = make_rows(500)
    weights = np.random.default_rng(0).uniform(size=500)
    options = {"penalty": penalty, "C": 0.02, "class_weight": {0: 1, 1: 3}}
    options["fit_intercept"] = penalty == "l2"  # or LIBLINEAR does not converge
    ours = LinearSVC(**options).fit(X, y, weights)
    theirs = liblinear(**options).set_params(tol=1e-9).fit(X, y, weights)
    assert_allclose(ours.decision_function(X), theirs.decision_function(X), atol=1e-3)
    assert_array_equal(ours.coef_ == 0, theirs.coef_ == 0)


@pytest.mark.parametrize("class_weight", [None, {"setosa": 1, "versicolor": 3, "virginica": 0.5}])
def test_each_of_many_classes_is_fitted_against_the_rest(class_weight):
    ours, theirs = (
        kind(class_weight=class_weight).fit(FLOWERS, SPECIES) for kind in (LinearSVC, liblinear)
    )
    assert_allclose(ours.decision_function(FLOWERS), theirs.decision_function(FLOWERS), atol=1e-3)
    assert_array_equal(ours.predict(FLOWERS), theirs.predict(FLOWERS))
    assert ours.score(FLOWERS, SPECIES) == pytest.approx(theirs.score(FLOWERS, SPECIES))
    assert ours.coef_table().index.get_level_values(0).unique().tolist() == list(ours.classes_)


def test_the_hinge_of_many_classes_from_files_is_libsvms_and_is_saved(tmp_path):
    FLOWERS.assign(species=SPECIES).to_csv(tmp_path / "iris.csv", index=False)
    model = LinearSVC(loss="hinge", cache=False).fit(read(tmp_path / "iris.csv"), "species")
    theirs = OneVsRestClassifier(svm.SVC(kernel="linear", tol=1e-9)).fit(FLOWERS, SPECIES)
    assert_allclose(model.coef_, np.vstack([m.coef_ for m in theirs.estimators_]), atol=1e-4)
    model.save(tmp_path / "model.json")
    loaded = parerm.load(tmp_path / "model.json")
    assert_array_equal(loaded.decision_function(FLOWERS), model.decision_function(FLOWERS))
    assert_array_equal(loaded.predict(read(tmp_path / "iris.csv")), model.predict(FLOWERS))


def test_wide_sparse_rows_take_the_squared_hinge_but_not_the_hinge():
    X = sparse.random_array((3000, 5000), density=0.004, format="csr", rng=0)
    y = X @ np.random.default_rng(0).normal(size=5000) > 0
    ours, theirs = LinearSVC().fit(X, y), liblinear().fit(X, y)
    assert_allclose(ours.decision_function(X), theirs.decision_function(X), atol=5e-3)
    with pytest.raises(ValueError, match=r"4,096 terms.*squared hinge"):
        LinearSVC(loss="hinge").fit(X, y)


@pytest.mark.parametrize("family", ["hinge", "squared_hinge"])
def test_a_margin_is_never_shown_as_a_probability(family, tmp_path):
    X, y = make_rows(300)
    rows = pd.DataFrame(X).add_prefix("x").assign(y=y)
    model = GLM(family).fit(rows, "y")
    found = duckdb.from_df(rows).query("rows", model.to_sql("rows")).df()
    assert_allclose(found.prediction, model.predict(rows))
    with pytest.raises(ValueError, match="margin and no probability"):
        model.calibration(rows)
    rows.to_csv(path := tmp_path / "rows.csv", index=False)
    model.save(saved := tmp_path / "model.json")
    for command in ("predict", "effects"):
        output = CliRunner().invoke(main, [command, str(saved), str(path)]).output
        assert "margin " in output
        assert "probability" not in output


@pytest.mark.parametrize(
    "method", ["marginal_effects", "average_prediction", "calibration", "residuals"]
)
def test_the_margins_of_many_classes_are_never_taken_for_a_softmax(method):
    rows = FLOWERS.assign(species=SPECIES)
    with pytest.raises(ValueError, match="own model, in estimators_"):
        getattr(LinearSVC().fit(rows, "species"), method)(rows)


def test_the_commands_predict_and_score_many_classes(tmp_path):
    rows = FLOWERS.assign(species=SPECIES)
    model = LinearSVC().fit(rows, "species")
    rows.to_csv(path := tmp_path / "iris.csv", index=False)
    model.save(saved := tmp_path / "model.json")

    def run(command, *flags):
        return CliRunner().invoke(main, [command, str(saved), str(path), *flags])

    run("predict", "--output", str(tmp_path / "margins.csv"))
    margins = pd.read_csv(tmp_path / "margins.csv")
    assert list(margins) == [f"margin[{label}]" for label in model.classes_]
    assert_allclose(margins, model.decision_function(rows))
    accuracy = pytest.approx(np.mean(model.predict(rows) == SPECIES))
    scores = json.loads(run("score", "--format", "json").stdout)
    assert scores == {"n_rows": 150, "n_dropped": 0, "accuracy": accuracy}
    assert "margin and no probability" in run("score", "--n-bins", "3").output
    for refused in run("effects"), run("predict", "--intervals"):
        assert "estimators_[k].save" in refused.output


def test_each_group_can_have_many_classes(tmp_path):
    rows = FLOWERS.assign(species=SPECIES, half=np.arange(150) % 2)
    rows = rows[(rows.half == 0) | (rows.species != "setosa")]
    rows.to_csv(tmp_path / "iris.csv", index=False)
    models = parerm.fit_many(LinearSVC(), rows, "species", by="half")
    table, labels = models.coef_table(), models.predict(read(tmp_path / "iris.csv"))
    for half, own in rows.groupby("half"):
        alone = LinearSVC().fit(own[FLOWERS.columns], own.species)
        assert_allclose(table.estimate[half], alone.coef_table().estimate, atol=1e-6)
        assert_array_equal(
            np.asarray(labels)[rows.half == half], alone.predict(own[FLOWERS.columns])
        )
    with pytest.raises(ValueError, match="one by one"):
        models.save(tmp_path / "models.json")
