import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

from parerm import GLM, PredictionWarning, SeparationWarning
from tests.support import dummies, make_table


@pytest.fixture(scope="module")
def fits():
    table = make_table()
    theirs = sm.GLM(table.y.to_numpy(), sm.add_constant(dummies(table)), sm.families.Binomial())
    return GLM("binomial", cov_type="HC0").fit(table, "y"), theirs.fit(cov_type="HC0", tol=1e-13)


EQUAL_COLOURS = {"colour[green]": 1, "colour[red]": -1}


@pytest.mark.parametrize(
    ("arguments", "matrix"),
    [
        ({}, np.eye(6)[1:]),
        ({"terms": "colour"}, np.eye(6)[2:4]),
        ({"terms": ["count", "colour[red]"], "value": [0.0, 0.7]}, np.eye(6)[[4, 3]]),
        ({"contrast": EQUAL_COLOURS}, [[0, 0, 1, -1, 0, 0]]),
        ({"contrast": pd.Series(EQUAL_COLOURS), "value": -0.5}, [[0, 0, 1, -1, 0, 0]]),
        ({"contrast": pd.DataFrame({"flag": [1, 0], "count": [0, 1]})}, np.eye(6)[[5, 4]]),
        ({"contrast": [0, 1, 0, 0, 0, 2]}, [[0, 1, 0, 0, 0, 2]]),
    ],
)
def test_equals_statsmodels(fits, arguments, matrix):
    ours, theirs = fits
    value = np.broadcast_to(arguments.get("value", 0.0), len(matrix))
    found = ours.wald_test(**arguments)
    expected = theirs.wald_test((np.array(matrix), value), scalar=True)
    assert found.df == len(matrix)
    assert_allclose([found.statistic, found.p_value], [expected.statistic, expected.pvalue], 1e-6)
    assert_allclose(found.estimate, matrix @ theirs.params)


def test_a_contrast_that_repeats_others_adds_nothing(fits):
    contrasts = [{"colour[green]": 1}, {"colour[red]": 1}, EQUAL_COLOURS]
    found, expected = fits[0].wald_test(contrast=contrasts), fits[0].wald_test("colour")
    assert (found.df, found.statistic) == (2, pytest.approx(expected.statistic))
    with pytest.raises(ValueError, match="contradict"):
        fits[0].wald_test(contrast=contrasts, value=1.0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"terms": "color"}, 'no term "color"'),
        ({"terms": "size", "contrast": EQUAL_COLOURS}, "not both"),
        ({"contrast": [1, -1]}, "each of the table's 6 rows"),
        ({"contrast": {"size": 0}}, "nothing to test"),
        ({"terms": "colour", "value": [1, 2, 3]}, "2 numbers"),
    ],
)
def test_refusals(fits, arguments, message):
    with pytest.raises(ValueError, match=message):
        fits[0].wald_test(**arguments)


def test_a_multinomial_term_is_tested_in_every_class():
    model = GLM("multinomial").fit(make_table(), "colour")
    assert model.wald_test("size").df == 2
    z = model.coef_table().z["red", "y"]
    assert model.wald_test(("red", "y")).statistic == pytest.approx(z**2)
    with pytest.raises(ValueError, match="multinomial"):
        model.mean_interval(make_table())


def test_the_mean_interval_equals_statsmodels(fits):
    ours, theirs = fits
    table = make_table(50, seed=1)
    expected = theirs.get_prediction(sm.add_constant(dummies(table))).summary_frame(alpha=0.1)
    expected = expected.drop(columns="mean_se")
    assert_allclose(ours.mean_interval(table, 0.9), expected, rtol=1e-7)
    lazy = ours.mean_interval(dd.from_pandas(table, npartitions=2), 0.9)
    assert_allclose(lazy.compute(), expected, rtol=1e-7)


def test_the_mean_interval_survives_a_huge_mean_and_follows_the_offset():
    table = make_table()[["size", "count"]]
    plain = GLM("poisson").fit(table, "count").mean_interval(table)
    moved, offset = table.assign(size=table["size"] + 1e9), np.full(len(table), np.log(2))
    model = GLM("poisson").fit(moved, "count")
    assert_allclose(model.mean_interval(moved, offset=offset), 2 * plain, rtol=1e-6)


def test_separated_terms_have_no_test_and_no_interval():
    table = make_table()
    table.loc[:4, ["colour", "y"]] = ["violet", 1]
    with pytest.warns(SeparationWarning):
        model = GLM("binomial").fit(table, "y")
    with pytest.warns(PredictionWarning, match="of 5 rows"):
        assert model.mean_interval(table).ci_lower.isna().tolist() == [True] * 5 + [False] * 1495
    with pytest.raises(ValueError, match="violet"):
        model.wald_test("colour[violet]")
