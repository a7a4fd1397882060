import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

from parerm import GLM, LogisticRegression, Ridge
from tests.support import make_rows, make_table


def spoiled(column, value, row=1499):
    table = make_table().astype({"y": float}).assign(w=1.0, o=0.0)
    table.loc[row, column] = value
    return table


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("y", np.nan, "missing"),
        ("y", np.inf, "infinity"),
        ("size", np.nan, "missing"),
        ("size", -np.inf, "infinity"),
        ("colour", None, "missing"),
        ("w", np.nan, "missing"),
        ("w", -1.0, "negative weight"),
        ("o", np.inf, "infinity"),
    ],
)
def test_a_bad_value_in_the_last_shard_is_located(column, value, message, lazy):
    table = spoiled(column, value)
    place = "Partition 2, row 499" if lazy else "Row 1,499"
    rows = dd.from_pandas(table, npartitions=3) if lazy else table
    with pytest.raises(ValueError, match=f'{place}, column "{column}": .*{message}'):
        GLM("binomial", n_shards=4).fit(rows, "y", "w", offset="o")


def test_a_bad_value_in_an_array_is_located(anywhere):
    X, y = make_rows()
    X[1999, 2] = np.inf
    for features in (X, da.from_array(X, chunks=(1000, 2))):
        with pytest.raises(ValueError, match=r'999, column "x2": found infinity'):
            Ridge(missing="drop").fit(features, y)
        with pytest.raises(ValueError, match=r'999, column "x2": found infinity'):
            Ridge().fit(features, y)


def test_a_masked_value_is_missing():
    X, y = make_rows()
    with pytest.raises(ValueError, match="missing"):
        Ridge().fit(np.ma.masked_greater(X, X.max() - 1e-9), y)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (make_table().assign(y="a"), 'one class only, "a"'),
        (make_table().assign(y=["a", "b", "c"] * 500), 'has 3: "a", "b", "c"'),
        (make_table().assign(y=["no", "yes", "Yes "] * 500), "differ only in case or spaces"),
        (make_table()[:0], "no rows"),
        (make_table().assign(size=np.nan), 'No rows are left.*"size": 1,500'),
        (make_table().assign(day=pd.Timestamp("2020-01-01")), '"day" holds dates'),
        (make_table().assign(key=[f"k{k}" for k in range(1500)]), '"key".*identifier'),
        (make_table().assign(n=[*map(str, range(99)), "n/a"] * 15), 'as text, besides "n/a"'),
        (make_table().assign(n=[1.5] * 1499 + ["n/a"]), 'Row 1,499, column "n".*"n/a"'),
        (make_table().assign(intercept=1.0), 'named "intercept"'),
        (make_table().assign(size=1e200), '"size".*too large'),
        (make_table().rename(columns={"count": "size"}), 'several columns named "size"'),
        (make_table().rename(columns={"y": "yy"}), 'no column "y".*Did you mean "yy"'),
    ],
)
def test_a_bad_table(table, message):
    with pytest.raises(ValueError, match=message):
        GLM("binomial", missing="drop").fit(table, "y")


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("argument", ["y", "sample_weight", "offset"])
def test_mismatched_lengths(argument, lazy):
    X, y = make_rows()
    features = dd.from_pandas(pd.DataFrame(X), npartitions=3) if lazy else X
    with pytest.raises(ValueError, match=f"X has 2,000 rows, and {argument} has 1,999"):
        Ridge().fit(features, **{"y": y, argument: y[1:]})


def test_weights_must_leave_two_classes():
    X, y = make_rows()
    with pytest.raises(ValueError, match="one class only among the rows with a weight"):
        LogisticRegression().fit(X, y, y)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"family": "logistic"}, ValueError, "family must be one of.*'binomial'"),
        ({"link": "cloglog"}, ValueError, "link of the gaussian family"),
        ({"method": "newton"}, ValueError, "method must be one of"),
        ({"alpha": -1}, ValueError, "alpha"),
        ({"alpha": "1"}, TypeError, "alpha"),
        ({"n_shards": 0}, ValueError, "n_shards"),
        ({"n_shards": 2.5}, TypeError, "n_shards"),
        ({"tol": 0}, ValueError, "tol"),
        ({"tol": np.nan}, ValueError, "tol"),
        ({"max_iter": 0}, ValueError, "max_iter"),
        ({"cov_type": "robust"}, ValueError, "cov_type"),
        ({"shuffle": "yes"}, ValueError, "shuffle"),
        ({"fit_intercept": 1}, TypeError, "fit_intercept"),
        ({"missing": "ignore"}, ValueError, "missing"),
        ({"handle_unknown": "skip"}, ValueError, "handle_unknown"),
        ({"random_state": -1}, ValueError, "random_state"),
        ({"categorical": ["cont"]}, ValueError, 'no column "cont".*"count"'),
        ({"reference": {"color": "red"}}, ValueError, 'no column "color".*"colour"'),
        ({"reference": {"colour": "pink"}}, ValueError, 'level "pink".*"blue", "green", "red"'),
        ({"reference": {"count": 1}}, ValueError, "no factor"),
        ({"reference": "red"}, TypeError, "reference"),
    ],
)
def test_a_bad_option(options, error, message):
    with pytest.raises(error, match=message):
        GLM(**options).fit(make_table(), "y")


def test_a_baseline_that_has_no_effect_is_not_silent():
    with pytest.warns(UserWarning, match="drop_first=True"):
        LogisticRegression(reference={"colour": "red"}).fit(make_table(), "y")
