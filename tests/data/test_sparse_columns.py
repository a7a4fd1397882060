import io
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import linear_model
from sklearn.datasets import dump_svmlight_file

import parerm
from parerm import GLM, LogisticRegression
from parerm._cli import main
from tests.support import coefficients


@pytest.fixture
def rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    X = rng.normal(size=(400, 6)).round(3) * (rng.random((400, 6)) < 0.4)
    y = np.where(X @ rng.normal(size=6) + rng.logistic(size=400) > 0, 1, -1)
    dump_svmlight_file(X, y, "train", zero_based=False)
    return X, y


def test_the_penalised_fit_is_scikit_learns(rows, anywhere):
    model = LogisticRegression(n_shards=2).fit(parerm.read("train"))
    expected = linear_model.LogisticRegression(solver="newton-cholesky", tol=1e-12).fit(*rows)
    assert_allclose(coefficients(model), coefficients(expected), atol=1e-8)
    assert model.score(parerm.read("train")) == pytest.approx(expected.score(*rows))
    assert_array_equal(model.predict(sparse.csr_array(rows[0])), expected.predict(rows[0]))


@pytest.mark.parametrize("zero_based", [False, True])
def test_a_new_file_that_lacks_the_first_and_last_features(rows, zero_based):
    X, y = rows
    dump_svmlight_file(X, y, "train", zero_based=zero_based)
    new = X * [0, 1, 1, 1, 1, 0]
    dump_svmlight_file(new, y, "test", zero_based=zero_based)
    for command in (
        "fit train --family binomial --output m.json",
        "predict m.json test --keep label",
    ):
        result = CliRunner().invoke(main, command.split(), catch_exceptions=False)
    found, model = pd.read_csv(io.StringIO(result.stdout)), GLM("binomial").fit(X, y)
    assert_allclose(found.probability, model.predict(new), rtol=1e-8)
    assert_array_equal(found.label, y)
    predicted = model.predict(parerm.read("test", zero_based=zero_based)).compute()
    assert_allclose(predicted, model.predict(new))


def test_a_new_file_with_an_unseen_feature(rows):
    X, y = rows
    model = GLM("binomial").fit(parerm.read("train"), "label")
    dump_svmlight_file(np.column_stack([X, y]), y, "test", zero_based=False)
    with pytest.raises(ValueError, match="use the index 7, but the model was fitted on 6"):
        model.predict(parerm.read("test"))
    model.set_params(handle_unknown="baseline")
    assert_allclose(model.predict(parerm.read("test")).compute(), model.predict(X))


@pytest.mark.parametrize(
    ("parameters", "arguments"),
    [
        ({}, {"y": "x2", "offset": "x4"}),
        ({"categorical": ["label"], "cache": False}, {"y": "x0"}),
        ({"formula": "label ~ x3 * x1"}, {}),
    ],
)
def test_any_column_may_have_any_role(rows, parameters, arguments):
    frame = pd.DataFrame(rows[0]).add_prefix("x")
    frame.insert(0, "label", rows[1])
    found = GLM(**parameters).fit(parerm.read("train", where="x5 >= 0"), **arguments)
    expected = GLM(**parameters).fit(frame[frame.x5 >= 0], **arguments)
    pd.testing.assert_frame_equal(found.coef_table(), expected.coef_table(), rtol=1e-7)


def test_a_wide_file_stays_sparse_and_its_model_small(tmp_path):
    rng, shape = np.random.default_rng(0), (2000, 200_000)
    X = sparse.csr_matrix(sparse.random_array(shape, density=5e-5, rng=rng))
    data, path = str(tmp_path / "wide.svm"), tmp_path / "model.json"
    dump_svmlight_file(X, rng.integers(2, size=2000), data, zero_based=False)
    table = parerm.read(data, n_features=shape[1])
    tracemalloc.start()
    model = LogisticRegression().fit(table)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * shape[0] * shape[1] / 10
    model.save(path)
    assert path.stat().st_size < 10 * shape[1]
    assert_array_equal(parerm.load(path).predict_proba(X), model.predict_proba(X))
    with pytest.raises(ValueError, match="would make LIBSVM files dense"):
        GLM(formula="label ~ .").fit(table)
