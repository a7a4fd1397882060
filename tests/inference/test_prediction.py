import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special
from sklearn import metrics

from parerm import GLM, LogisticRegression, Ridge
from tests.support import coefficients, dummies, make_rows, make_table


@pytest.fixture(scope="module")
def table():
    return make_table()


def test_columns_are_found_by_name(table):
    model = GLM("binomial").fit(table, "y")
    expected = special.expit(model.intercept_ + dummies(table) @ model.coef_)
    assert_allclose(model.predict(table[table.columns[::-1]].assign(extra="a")), expected)
    with pytest.raises(ValueError, match=r'lacks.*"count"'):
        model.predict(table.drop(columns="count"))
    with pytest.raises(ValueError, match=r'"size": expected a number'):
        model.predict(table.assign(size="large"))


def test_an_array_after_a_frame_is_matched_by_position_with_a_warning(table):
    model = Ridge().fit(table[["size", "count"]], table.y)
    with pytest.warns(UserWarning, match="by position"):
        assert_array_equal(model.predict(table[["size", "count"]].values), model.predict(table))


@pytest.mark.parametrize("method", ["predict", "predict_proba", "decision_function"])
def test_predictions_are_lazy_on_lazy_input(table, method, anywhere):
    X, y = make_rows()
    filtered = dd.from_pandas(table, npartitions=4).query("count > 2")
    cases = [
        (X, y, da.from_array(X, chunks=(300, 3)), X),
        (table, "y", filtered, filtered.compute()),
    ]
    for features, target, lazy, rows in cases:
        predict = getattr(LogisticRegression().fit(features, target), method)
        with dask.config.set(scheduler=lambda *_, **__: pytest.fail("computed too early")):
            result = predict(lazy)
        assert isinstance(result, da.Array)
        assert result.dtype == predict(rows).dtype
        assert_allclose(result.compute(), predict(rows), rtol=1e-12)


def test_an_unseen_level_is_an_error_unless_the_user_opts_out(table):
    model = GLM("binomial").fit(table, "y")
    with pytest.raises(ValueError, match=r'"colour".*"mauve".*handle_unknown'):
        model.predict(table.assign(colour="mauve"))
    model.set_params(handle_unknown="baseline")
    assert_array_equal(
        model.predict(table.assign(colour="mauve")), model.predict(table.assign(colour="blue"))
    )


@pytest.mark.parametrize("column", ["colour", "size"])
def test_an_incomplete_row_is_an_error_or_a_missing_prediction(table, column):
    model, rows = LogisticRegression().fit(table, "y"), table[:3].copy()
    complete = model.predict_proba(rows)
    rows.loc[1, column] = None
    with pytest.raises(ValueError, match=f'Row 1, column "{column}".*missing'):
        model.predict(rows)
    model.set_params(missing="drop")
    complete[1] = np.nan
    assert_allclose(model.predict_proba(rows), complete)
    assert model.predict(rows)[1] is None


def test_an_offset_is_never_silently_left_out(table):
    named = GLM("binomial").fit(table, "y", offset="size")
    assert named.predict(table).sum() == pytest.approx(table.y.sum())
    with pytest.raises(ValueError, match=r'offset.*no column "size"'):
        named.predict(table.drop(columns="size"))

    rest = table.drop(columns="size")
    given = GLM("binomial").fit(rest, "y", offset=table["size"])
    assert_allclose(given.predict(rest, offset=table["size"]), named.predict(table))
    with pytest.raises(ValueError, match="fitted with an offset"):
        given.predict(rest)


@pytest.mark.parametrize("lazy", [False, True])
def test_scores_equal_independent_ones(table, lazy):
    X, y = make_rows(family="gaussian")
    weights = np.random.default_rng(0).random(len(y))
    ridge = Ridge().fit(X, y)
    found = ridge.score(da.from_array(X, chunks=(700, 4)) if lazy else X, y, weights)
    assert found == pytest.approx(metrics.r2_score(y, ridge.predict(X), sample_weight=weights))

    rows = dd.from_pandas(table, npartitions=3) if lazy else table
    classifier = LogisticRegression().fit(table, "y")
    assert classifier.score(rows) == metrics.accuracy_score(table.y, classifier.predict(table))

    design, family = sm.add_constant(dummies(table)), sm.families.Binomial()
    offset = table["count"].to_numpy() / 4
    full, null = (
        sm.GLM(table.y.to_numpy(), columns, family, offset=offset).fit()
        for columns in (design, design[:, :1])
    )
    model = GLM("binomial").fit(rows, "y", offset=offset)
    assert_allclose(coefficients(model), full.params, rtol=1e-7)
    assert model.score(rows, offset=offset) == pytest.approx(1 - full.deviance / null.deviance)


def test_a_frame_after_an_array_is_matched_by_name_or_with_a_warning():
    X, y = make_rows(50, 2)
    model, frame = Ridge().fit(X, y), pd.DataFrame({"id": 7, "x1": X[:, 1], "x0": X[:, 0]})
    assert_allclose(model.predict(frame), model.predict(X))
    with pytest.warns(UserWarning, match='"id", "x0" are matched by position'):
        model.predict(frame[["id", "x0"]])
