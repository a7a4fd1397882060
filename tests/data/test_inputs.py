import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from parerm import GLM, LinearRegression, LogisticRegression
from tests.support import coefficients, dummies, make_rows, make_table, peak_bytes, pooled


def test_every_container_gives_the_same_named_coefficients(anywhere):
    X, noise = make_rows(1000, 4, "gaussian")
    y = 100.0 + X @ [1.0, -2.0, 3.0, -4.0] + noise
    frame = pd.DataFrame(X, columns=["x0", "x1", "x2", "x3"])
    lazy = dd.from_pandas(frame.assign(y=y), npartitions=3)
    expected = pooled(X, y, "gaussian")
    for features, target in [
        (X, y),
        (np.asfortranarray(X), y.tolist()),
        (np.repeat(X, 2, axis=1)[:, ::2], da.from_array(y, chunks=400)),
        (da.from_array(X, chunks=(300, 3)), da.from_array(y, chunks=170)),
        (da.from_array(X, chunks=(300, 4)), y),
        (frame, pd.Series(y, index=range(1000, 0, -1))),
        (lazy, "y"),
        (lazy[list(frame)], lazy.y),
        (lazy[list(frame)], lazy.y.repartition(npartitions=2)),
        (lazy[list(frame)].to_dask_array(), lazy.y.to_dask_array()),
    ]:
        table = LinearRegression(cov_type="HC0").fit(features, target).coef_table()
        assert list(table.index) == ["intercept", "x0", "x1", "x2", "x3"]
        assert_allclose(table.iloc[:, :2], np.c_[expected.coef, expected.errors], rtol=1e-9)


@pytest.mark.parametrize(
    ("labels", "sign"),
    [((0, 1), 1), ((-1, 1), 1), ((False, True), 1), (("no", "yes"), 1), (("b", "a"), -1)],
)
def test_labels_of_any_type(labels, sign):
    X, y = make_rows()
    for wrap in (np.asarray, pd.Series, pd.Categorical, lambda v: pd.Series(v).convert_dtypes()):
        model = LogisticRegression(np.inf).fit(X, wrap(np.array(labels)[y.astype(int)]))
        assert model.classes_.tolist() == sorted(labels)
        assert_allclose(coefficients(model), sign * pooled(X, y).coef, rtol=1e-9)


@pytest.mark.parametrize("n_shards", [None, 1, 7])
def test_a_filtered_frame_with_empty_and_unequal_partitions(n_shards, anywhere):
    table = make_table().sort_values("size", ignore_index=True)
    lazy = dd.from_pandas(table, npartitions=10).query("(size < 3 or size > 6) and count > 0")
    rows = lazy.compute()
    assert 0 in lazy.map_partitions(len).compute().tolist()
    model = GLM("binomial", n_shards=n_shards).fit(lazy, "y")
    assert model.report_.n_rows == len(rows)
    assert pooled(dummies(rows), rows.y).distance(model) < 1e-8


@pytest.mark.parametrize("reordered", [False, True])
def test_x_and_y_from_one_parquet_frame_stay_paired(tmp_path, reordered, anywhere):
    table = make_table()
    dd.from_pandas(table, npartitions=12).to_parquet(tmp_path, write_index=False)
    lazy = dd.read_parquet(tmp_path)
    lazy = lazy.shuffle("count") if reordered else lazy
    model = GLM("binomial").fit(lazy.drop(columns="y"), lazy.y)
    assert pooled(dummies(table), table.y).distance(model) < 1e-8


def test_a_target_in_another_row_order_is_refused():
    lazy = dd.from_pandas(make_table(), npartitions=3)
    with pytest.raises(ValueError, match="different orders"):
        GLM().fit(lazy[["size"]], lazy.y.map_partitions(lambda y: y.sample(frac=1, random_state=0)))


def test_partitions_that_number_their_levels_differently():
    table = make_table()
    orders = (["red", "green", "blue"], ["blue", "unused", "red", "green"])
    parts = [
        part.astype({"colour": pd.CategoricalDtype(order)})
        for part, order in zip((table[:700], table[700:]), orders, strict=True)
    ]
    lazy = dd.from_delayed([dask.delayed(part) for part in parts], parts[0][:0], verify_meta=False)
    lazy = lazy.assign(colour=lazy.colour.cat.as_unknown())
    assert pooled(dummies(table), table.y).distance(GLM("binomial").fit(lazy, "y")) < 1e-8


def test_levels_are_sorted_or_in_their_declared_order():
    table = make_table()[["colour", "count", "y"]].assign(count=[2, 10, 1.0] * 500)
    table["colour"] = pd.Categorical(table.colour, ["red", "unused", "blue", "green"])
    expected = ["intercept", "colour[blue]", "colour[green]", "count[1]", "count[10]"]
    model = GLM(categorical=["count"], reference={"count": 2})
    for rows in (table, dd.from_pandas(table, npartitions=2)):
        assert list(model.fit(rows, "y").coef_table().index) == expected
    model = GLM(categorical=[0], alpha=1.0).fit(table[["count"]].to_numpy(), table.y)
    assert list(model.coef_table().index) == ["intercept", "x0[1]", "x0[2]", "x0[10]"]


def test_levels_that_look_alike_are_shown():
    table = make_table()
    table.loc[:9, "colour"] = "Red "
    with pytest.warns(UserWarning, match='case or spaces: "Red ", "red"'):
        GLM().fit(table, "y")


@pytest.mark.parametrize("lazy", [False, True])
def test_incomplete_rows_are_dropped_before_levels_are_collected(lazy):
    table = make_table().astype({"count": "Int64", "flag": "boolean", "y": "Int64"})
    table.loc[0, "colour"] = "amber"
    table.loc[[0, 1], "size"] = table.loc[[1, 2], "count"] = table.loc[3, "colour"] = None
    table.loc[4, "flag"] = table.loc[5, "y"] = None
    rows = dd.from_pandas(table, npartitions=3) if lazy else table
    model = GLM("binomial", missing="drop").fit(rows, "y")
    assert (model.report_.n_rows, model.report_.n_dropped) == (1494, 6)
    assert model.report_.missing_by_column == {
        "size": 2,
        "count": 2,
        "colour": 1,
        "flag": 1,
        "y": 1,
    }
    complete = make_table()[6:]
    assert pooled(dummies(complete), complete.y).distance(model) < 1e-8


def test_dropping_over_a_tenth_of_the_rows_warns():
    table = make_table()
    table.loc[:299, "size"] = np.nan
    with pytest.warns(UserWarning, match=r'300 rows \(20.0%\).*"size": 300'):
        GLM(missing="drop").fit(table, "y")


def test_rows_of_weight_zero_have_no_say():
    X, y = make_rows()
    model = GLM("binomial", n_shards=4, cov_type="HC0").fit(X, y, np.arange(2000) >= 600)
    assert model.report_.n_rows == 1400
    assert_allclose(model.covariance_, pooled(X[600:], y[600:]).covariance, rtol=1e-9)


@pytest.mark.parametrize("options", [{}, {"method": "average", "shuffle": False}])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_a_fit_makes_no_copy_of_x(options, dtype):
    X, y = make_rows(600_000, 40)
    X = X.astype(dtype)
    GLM("binomial", n_shards=2, **options).fit(X.copy(), y)  # its imports are no copy of X
    model = GLM("binomial", n_shards=2, **options)
    assert peak_bytes(lambda: model.fit(X, y)) < 0.25 * X.size * 8


def test_a_factor_of_2000_levels_is_never_made_dense():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"level": rng.integers(2000, size=100_000), "y": rng.normal(size=100_000)})
    model = LinearRegression(categorical=["level"], fit_intercept=False, n_shards=1)
    assert peak_bytes(lambda: model.fit(table, "y")) < 0.25 * 100_000 * 2000 * 8
    assert_allclose(model.coef_, table.groupby("level").y.mean(), atol=1e-12)


def test_a_series_in_another_order_is_not_paired_silently():
    table = make_table()
    with pytest.warns(UserWarning, match="different orders.*by position"):
        GLM().fit(table[["size"]].sort_values("size"), table.y)
