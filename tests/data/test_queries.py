"""Queries, datasets and streams: collected if they are small, and otherwise spooled."""

import datetime as dt
import os
import pickle
import tempfile
from decimal import Decimal

import dask
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

from parerm import GLM, GLMCV, Ridge, compare, fit_many
from parerm._data import inputs, queries

RNG = np.random.default_rng(0)
ROWS = pd.DataFrame({"x.1": RNG.normal(size=3000), "user": RNG.integers(60, size=3000)})
ROWS["g"] = np.sort(RNG.choice(["a", "b", "c"], 3000))[::-1]
ROWS["y"] = ROWS["x.1"] + (ROWS.g == "b") + RNG.normal(size=3000)
TABLE = pa.table(ROWS).replace_schema_metadata()
FORMULA = "y ~ `x.1` + g"


class OneShot:
    """Another library's stream, which gives its rows away once."""

    def __init__(self, table):
        self._readers = [table.to_reader(400)]

    def __arrow_c_stream__(self, requested_schema=None):
        return self._readers.pop().__arrow_c_stream__(requested_schema)


SOURCES = {
    "polars": lambda table: pl.from_arrow(table).lazy(),
    "duckdb": lambda table: duckdb.connect().from_arrow(table),
    "dataset": lambda table: ds.InMemoryDataset(table.to_batches(700), table.schema),
    "scanner": lambda table: ds.Scanner.from_batches(table.to_reader(700)),
    "reader": lambda table: table.to_reader(700),
    "other": OneShot,
}


@pytest.fixture
def spools(monkeypatch):
    """Make every source large. Gives the files of the spools."""
    monkeypatch.setattr(inputs, "_MOST_COLLECTED_BYTES", 1000)
    monkeypatch.setattr(queries, "PIECE_BYTES", 20_000)
    files, make = [], tempfile.TemporaryFile
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **o: files.append(make(**o)) or files[-1])
    return files


@pytest.mark.parametrize("source", SOURCES)
def test_a_small_source_gives_the_bits_of_its_table(source, monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", None)
    model = GLM(formula=FORMULA).fit(SOURCES[source](TABLE), clusters=["user"])
    expected = GLM(formula=FORMULA).fit(TABLE, clusters="user")
    assert_frame_equal(model.coef_table(), expected.coef_table(), check_exact=True)
    assert model.score(SOURCES[source](TABLE)) == expected.score(TABLE)
    assert model.predict(SOURCES[source](TABLE[:0])).shape == (0,)


@pytest.mark.parametrize("source", SOURCES)
def test_a_large_source_gives_the_results_of_its_table(source, spools):
    def rows():
        return SOURCES[source](TABLE)

    expected = GLM(formula=FORMULA).fit(ROWS, clusters="user")
    for cache in ("auto", False):
        model = GLM(formula=FORMULA, cache=cache).fit(rows(), clusters="user")
        assert model.report_.n_shards > 3
        assert_frame_equal(model.coef_table(), expected.coef_table())
    predictions = model.predict(rows())
    assert isinstance(predictions, np.ndarray)
    assert_allclose(predictions, expected.predict(ROWS))
    assert model.score(rows()) == pytest.approx(expected.score(ROWS))
    assert_frame_equal(model.marginal_effects(rows()), expected.marginal_effects(ROWS))
    assert [file.closed for file in spools] == [True] * 5


def test_other_uses_of_a_large_stream(spools):
    model = GLM(formula=FORMULA, cov_type="model").fit(ROWS)
    assert_allclose(model.residuals(OneShot(TABLE)), model.residuals(ROWS))
    assert_frame_equal(model.mean_interval(OneShot(TABLE)), model.mean_interval(ROWS))
    assert_frame_equal(model.anova(OneShot(TABLE), test="lr"), model.anova(ROWS, test="lr"))
    first = GLM(formula=FORMULA, cov_type="model").fit(ROWS[::2])
    assert_allclose(
        first.partial_fit(OneShot(TABLE.take(np.arange(1, 3000, 2)))).coef_, model.coef_
    )
    absorbed = GLM(formula=FORMULA, absorb="user")
    assert_allclose(absorbed.fit(OneShot(TABLE)).coef_, absorbed.fit(ROWS).coef_)
    paired = GLM().fit(OneShot(TABLE.select(["x.1", "g"])), ROWS.y.to_numpy())
    assert_allclose(paired.coef_, model.coef_)


def test_many_models_and_studies_read_a_stream_once(spools):
    def both(function):
        return function(OneShot(TABLE)), function(ROWS)

    found, expected = both(lambda X: fit_many(GLM(formula="y ~ `x.1`"), X, by="g"))
    assert_frame_equal(found.coef_table(), expected.coef_table())
    assert_allclose(*both(found.predict))
    ridge = Ridge().fit(OneShot(TABLE), ["y", "user"])
    assert_allclose(*both(ridge.predict))
    assert_allclose(*both(lambda X: ridge.score(X, ["y", "user"])))
    assert GLMCV(formula=FORMULA, alphas=[1e-4, 10]).fit(OneShot(TABLE)).alpha_ == 1e-4
    compare(GLM(formula=FORMULA), OneShot(TABLE), methods=["refine", "admm"], n_shards=2)
    assert len(spools) == 7


@pytest.mark.parametrize("cache", ["auto", False])
def test_workers_are_sent_the_rows_of_a_file_that_has_no_name(spools, client, tmp_path, cache):
    expected, seen = GLM(formula=FORMULA).fit(ROWS), []

    def batches():
        yield from TABLE.to_batches(500)
        seen.extend([os.listdir(tmp_path), spools[0].tell() > 0])

    with dask.config.set({"temporary-directory": str(tmp_path)}):
        reader = pa.RecordBatchReader.from_batches(TABLE.schema, batches())
        model = GLM(formula=FORMULA, cache=cache).fit(reader)
    assert seen == [[], True]
    assert_frame_equal(model.coef_table(), expected.coef_table())
    assert_allclose(model.predict(SOURCES["duckdb"](TABLE)), expected.predict(ROWS))
    assert model.score(SOURCES["polars"](TABLE)) == pytest.approx(expected.score(ROWS))
    assert all(file.closed for file in spools)


def test_a_stream_is_never_held_whole(monkeypatch):
    monkeypatch.setattr(inputs, "_MOST_COLLECTED_BYTES", 1 << 20)
    monkeypatch.setattr(queries, "PIECE_BYTES", 1 << 19)
    before, peaks = pa.total_allocated_bytes(), []

    def batches():
        for seed in range(100):  # 32 MB, which Arrow allocates
            peaks.append(pa.total_allocated_bytes() - before)
            x = pa.compute.random(20_000, initializer=seed)
            yield pa.record_batch({"x": x, "y": pa.compute.multiply(x, x)})

    schema = pa.schema({"x": "float64", "y": "float64"})
    reader = pa.RecordBatchReader.from_batches(schema, batches())
    assert GLM(cache=False).fit(reader, "y").coef_ == pytest.approx([1], abs=0.01)
    assert max(peaks) < 3 << 20


@pytest.mark.parametrize("source", ["polars", "duckdb", "dataset"])
def test_only_the_columns_in_use_are_fetched(source, spools):
    table = inputs.open_input(SOURCES[source](TABLE))
    assert not spools
    piece = table.stream(["y"], is_paired=False).pieces[0]
    assert pickle.loads(pickle.dumps(piece)).table().column_names == ["y"]


@pytest.mark.parametrize("source", ["polars", "duckdb", "reader"])
def test_labels_are_those_of_the_table(source, spools):
    order, k = ["c", "a", "b"], np.arange(3000)
    extra = {
        "level": pa.array(pd.Categorical(ROWS.g, order, ordered=True)),
        "price": [Decimal(int(i % 2) if i < 2000 else "0.10") for i in k],
        "code": pa.array(2**60 + k % 2, mask=k == 2999),
        "day": [dt.date(2024, 1, 1 + i % 7) for i in k],
    }
    table = pa.table({**extra, "y": ROWS.y})
    model = GLM(categorical=["price", "code", "day"], missing="drop", alpha=0.1, cov_type=None)
    make = SOURCES[source]
    if source == "polars":
        make = lambda t: pl.from_arrow(t).cast({"level": pl.Enum(order)}).lazy()  # noqa: E731
    whole = make(table).collect() if source == "polars" else pa.table(make(table))
    expected = model.fit(whole, "y").coef_table()
    assert_frame_equal(model.fit(make(table), "y").coef_table(), expected)
    assert len(spools) == 1


def test_slices_of_string_views_are_spooled_without_their_tables_text(spools):
    words = pa.array([f"a rather long label {k % 3}" for k in range(3000)], pa.string_view())
    table = inputs.open_input(pa.table({"w": words}).to_reader(100))
    pieces = table.stream(["w"], is_paired=False).pieces
    assert [w for piece in pieces for w in piece.table()["w"].to_pylist()] == words.to_pylist()
    assert spools[0].tell() < 50 * 3000


def test_errors_name_the_row_and_leave_no_file(spools, tmp_path):
    gappy = pa.table(ROWS.assign(y=ROWS.y.mask(ROWS.index == 2500)))
    with pytest.raises(ValueError, match='Row 2,500, column "y"'):
        GLM().fit(gappy.to_reader(700), "y")

    def broken():
        yield from TABLE.to_batches(700)
        raise ConnectionError("the database went away")

    with pytest.raises(ConnectionError, match="went away"):
        GLM().fit(pa.RecordBatchReader.from_batches(TABLE.schema, broken()), "y")
    assert spools[-1].closed
    with pytest.raises(pl.exceptions.InvalidOperationError):
        GLM().fit(SOURCES["polars"](TABLE).with_columns(pl.col("g").cast(int)), "y")
    absent = dask.config.set({"temporary-directory": str(tmp_path / "absent")})
    with absent, pytest.raises(OSError, match=r"absent.*TMPDIR"):
        GLM().fit(TABLE.to_reader(700), "y")


def test_a_reader_that_an_earlier_call_has_read_is_refused():
    reader = TABLE.to_reader(400)
    with pytest.raises(ValueError, match="no column"):
        GLM(formula="y ~ typo").fit(reader)
    model = GLM(formula=FORMULA).fit(reader)
    assert model.report_.n_rows == len(ROWS)
    for call in (model.predict, GLM(formula=FORMULA).fit):
        with pytest.raises(ValueError, match="earlier call has read from this Arrow reader"):
            call(reader)
