"""X beside values whose rows may come in another order."""

import dask.dataframe as dd
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

from parerm import GLM

N = 600
RNG = np.random.default_rng(0)
ROWS = pd.DataFrame({"id": np.arange(N), "x": RNG.normal(size=N), "w": 1.0})
ROWS["y"] = 2 * ROWS.x + 0.1 * RNG.normal(size=N)
SLOPE = np.polyfit(ROWS.x, ROWS.y, 1)[0]
REFUSAL = "cannot be paired by position.*name the column"


def lazy(rows=ROWS, **options):
    return dd.from_pandas(rows, npartitions=4, **options)


def joined(broadcast=False):
    targets = dd.from_pandas(ROWS[["id", "y", "w"]], npartitions=3)
    return lazy(ROWS[["id", "x"]]).merge(targets, on="id", broadcast=broadcast)


def slope(X, y, **options):
    return GLM(**options).fit(X, y).coef_[0]


MOVED = {
    "join": joined,
    "shuffle": lambda: lazy().shuffle("id"),
    "sort": lambda: lazy().sort_values("w"),
    "index": lambda: lazy().set_index("w"),
    "groups": lambda: lazy().groupby("id").sum(split_out=2),
}


@pytest.mark.parametrize("make", MOVED.values(), ids=MOVED)
def test_columns_of_one_dask_frame_are_paired_but_arrays_of_it_are_refused(make, anywhere):
    frame = make()
    assert slope(frame[["x"]], frame.y) == pytest.approx(SLOPE)
    assert slope(frame[["x"]], frame.y, cache=False) == pytest.approx(SLOPE)
    with pytest.raises(ValueError, match=REFUSAL):
        slope(frame[["x"]].to_dask_array(lengths=True), frame.y.to_dask_array(lengths=True))


@pytest.mark.parametrize("role", ["sample_weight", "offset", "clusters"])
def test_every_argument_is_checked(role):
    frame = joined()
    with pytest.raises(ValueError, match=f'X and {role} cannot be paired.*{role}="name"'):
        GLM().fit(frame[["x", "y"]], "y", **{role: (frame.id + 1).to_dask_array()})


def test_a_side_that_is_in_memory_shares_no_shuffle():
    frame, model = joined(), GLM().fit(ROWS[["x"]], ROWS.y)
    for X, y in [
        (frame[["x"]], ROWS.y.to_numpy()),
        (ROWS[["x"]], frame.y.to_dask_array()),
        (frame[["x"]].persist(), frame.y.persist()),
    ]:
        with pytest.raises(ValueError, match=REFUSAL):
            model.score(X, y)


@pytest.mark.parametrize("cache", [True, False])
def test_a_frame_sorted_after_y_was_taken(cache):
    frame = lazy()
    moved = frame.sort_values("x")[["x"]]
    with pytest.raises(ValueError, match=REFUSAL):
        slope(moved.reset_index(drop=True), frame.y.to_dask_array(), cache=cache)
    with pytest.raises(ValueError, match=REFUSAL):
        slope(moved, frame.y, cache=cache)


@pytest.mark.parametrize("cache", [True, False])
def test_labels_show_rows_that_moved_between_partitions(cache):
    shuffled = ROWS.sample(frac=1, random_state=0)
    with pytest.warns(UserWarning, match="same index labels in different orders"):
        slope(lazy(shuffled[["x"]]), shuffled.y, cache=cache)  # from_pandas sorts by the index
    with pytest.raises(ValueError, match="same index labels in different orders"):
        slope(lazy(shuffled[["x"]], sort=False), lazy().y, cache=cache)
    kept = lazy(shuffled[["x"]], sort=False)
    assert slope(kept, shuffled.y, cache=cache) == pytest.approx(SLOPE)
    renamed = shuffled.y.set_axis([f"row {k:03}" for k in range(N)])
    assert slope(kept, lazy(renamed), cache=cache) == pytest.approx(SLOPE)


def test_steps_that_repeat_their_order_are_quiet():
    for frame in [
        joined().persist(),
        joined(broadcast=True),
        lazy(ROWS[["id", "x"]]).merge(ROWS[["id", "y"]], on="id"),
        lazy().sample(frac=1, random_state=0),
    ]:
        X, y = frame[["x"]].to_dask_array(lengths=True), frame.y.to_dask_array(lengths=True)
        order = RNG.permutation(N)
        assert slope(X[order], y[order]) == pytest.approx(SLOPE)
        model = GLM().fit(X, y)
        assert np.abs(model.predict(X).compute() - y.compute()).max() < 0.5


def test_predictions_of_a_join_say_how_to_carry_keys_along():
    frame, model = joined(), GLM().fit(ROWS[["x"]], ROWS.y)
    for predict in (model.predict, model.mean_interval):
        with pytest.warns(UserWarning, match="may not line up.*keys along"):
            predict(frame)
    carried = frame.map_partitions(lambda rows: rows.assign(p=model.predict(rows))).compute()
    assert_allclose(carried.p, carried.y, atol=0.5)
    frame = frame.persist()
    assert_allclose(model.predict(frame).compute(), frame.y.compute(), atol=0.5)


@pytest.mark.parametrize(
    "make",
    [
        lambda: pl.from_pandas(ROWS).lazy().group_by("id").agg(pl.col("x", "y").sum()),
        lambda: duckdb.connect().from_df(ROWS).aggregate("id, sum(x) as x, sum(y) as y"),
    ],
    ids=["polars", "duckdb"],
)
@pytest.mark.filterwarnings("ignore:A column-vector")
def test_a_query_is_paired_only_with_its_own_named_columns(make):
    query, model = make(), GLM().fit(ROWS[["x"]], ROWS.y)
    for X, y in [
        (query.select("x"), query.select("y")),
        (query.select("x"), ROWS.y.to_numpy()),
        (ROWS[["x"]], query.select("y")),
    ]:
        with pytest.raises(ValueError, match=r'cannot be paired by position.*y="name"'):
            slope(X, y)
    with pytest.raises(ValueError, match='sample_weight="name"'):
        GLM().fit(query.select("x", "y"), "y", ROWS.w)
    assert slope(query.select("x", "y"), "y") == pytest.approx(SLOPE)
    predictions = model.predict(query)
    assert_allclose(np.sort(predictions), np.sort(model.predict(ROWS)))
