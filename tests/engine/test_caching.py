import json
import sys
import tracemalloc
from collections import Counter
from pathlib import Path

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from distributed import Client
from numpy.testing import assert_allclose, assert_array_equal

from parerm import GLM, CollinearityWarning, LogisticRegression, SeparationWarning
from parerm._cli import main
from parerm._engine import capacity
from parerm._estimators.parameters import METHODS
from parerm._files import parquet, read
from tests.support import click_log, coefficients, dummies, make_rows, make_table, pooled


def counted_array(X, n_chunks, loads):
    def load(block, block_id):
        loads[block_id] += 1
        return block.copy()

    chunks = (-(-len(X) // n_chunks), *X.shape[1:])
    return da.from_array(X, chunks=chunks, name=False).map_blocks(load, meta=X[:0])


def counted_frame(table, n_parts, loads):
    def load(k):
        loads[k] += 1
        return table.iloc[k * len(table) // n_parts : (k + 1) * len(table) // n_parts].copy()

    parts = [dask.delayed(load, pure=False)(k) for k in range(n_parts)]
    return dd.from_delayed(parts, meta=table.iloc[:0], verify_meta=False)


@pytest.fixture
def as_files(tmp_path, monkeypatch):
    """Write a table to files that are a shard each, and count the reads of each column."""
    reads, read_rows = Counter(), parquet.ParquetRows.read

    def counted_read(self, kinds):
        reads.update((self.source.name, column) for column in kinds)
        return read_rows(self, kinds)

    monkeypatch.setattr(parquet.ParquetRows, "read", counted_read)
    monkeypatch.setattr(parquet, "PIECE_BYTES", 1)

    def write(table, n_files=6):
        for k, rows in enumerate(np.array_split(np.arange(len(table)), n_files)):
            table.iloc[rows].to_parquet(tmp_path / f"part-{k}.parquet", index=False)
        return read(tmp_path)

    write.reads_of = lambda column: {n for (_, name), n in reads.items() if name == column}
    return write


@pytest.mark.parametrize(
    ("family", "n_rows", "n_columns", "n_chunks"),
    [
        ("binomial", 3_000, 4, 3),
        ("binomial", 60_000, 12, 64),
        ("binomial", 150_000, 8, 5),
        ("gaussian", 3_000, 4, 3),
        ("gaussian", 60_000, 20, 12),
    ],
)
def test_two_reads_at_most_reach_the_pooled_fit(family, n_rows, n_columns, n_chunks):
    X, y = make_rows(n_rows, n_columns, family)
    loads = Counter()
    model = GLM(family, cache=False).fit(counted_array(X, n_chunks, loads), y)
    assert set(loads.values()) == {model.report_.data_reads}
    assert model.report_.data_reads <= 2
    expected = pooled(X, y, family)
    assert expected.distance(model) <= 0.01
    assert_allclose(model.coef_table().std_error, expected.errors, rtol=1e-3)


def test_one_read_with_weights_an_offset_and_a_penalty():
    X, y = make_rows(80_000, 6)
    rng = np.random.default_rng(1)
    weights, offset = rng.exponential(size=len(y)).round(1), rng.normal(0, 0.5, len(y))
    X[:, 2] += 1e8
    model = LogisticRegression(C=0.01, cache=False)
    model.fit(da.from_array(X, chunks=(9_000, 6)), y, weights, offset=offset)
    expected = pooled(X, y, weights=weights, offset=offset, alpha=100 / weights.sum())
    assert model.report_.data_reads == 1
    assert np.abs((coefficients(model) - expected.coef) / expected.errors).max() <= 0.01


@pytest.mark.parametrize("by", ["label", "feature"])
def test_sorted_rows_reach_the_pooled_fit(by):
    X, y = make_rows(100_000, 6, intercept=-3)
    order = np.argsort(y if by == "label" else X[:, 0], kind="stable")
    model = GLM("binomial", cache=False).fit(da.from_array(X[order], chunks=(6_000, 6)), y[order])
    assert pooled(X, y).distance(model) <= 0.01
    assert model.report_.data_reads <= 2


@pytest.mark.parametrize("n_shards", [None, 4])
def test_files_are_sorted_by_a_factor_need_no_scan(as_files, n_shards):
    table = make_table(60_000).sort_values("colour")
    model = GLM("binomial", cache=False, missing="drop", n_shards=n_shards)
    reads = model.fit(as_files(table), "y").report_.data_reads
    assert reads <= 2
    assert as_files.reads_of("size") == as_files.reads_of("colour") == {reads}
    # The colours differ in their rates, so the classes are counted first.
    assert as_files.reads_of("y") == {reads + 1}
    assert pooled(dummies(table), table.y).distance(model) <= 0.01


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("layout", [{}, {"n_shards": 4}, {"n_shards": 3, "shuffle": True}])
def test_every_method_gives_the_cached_answer(as_files, method, layout):
    table = make_table(6_000)
    table.loc[::50, "size"] = np.nan
    files = as_files(table)
    model = GLM("binomial", method=method, missing="drop", tol=1e-5, **layout)
    uncached = model.set_params(cache=False).fit(files, "y").coef_table()
    report = model.report_
    assert as_files.reads_of("size") == {report.data_reads}
    assert_allclose(uncached, model.set_params(cache=True).fit(files, "y").coef_table(), atol=1e-4)
    assert (report.n_rows, report.n_dropped) == (5_880, 120)
    assert report.missing_by_column == {"size": 120}
    assert (report.n_shards, model.report_.data_reads) == (model.report_.n_shards, 1)


@pytest.mark.parametrize(("column", "value"), [("colour", "amber"), ("y", 7)])
def test_a_value_seen_only_in_dropped_rows_is_no_level(as_files, column, value):
    table = make_table()
    table.loc[:9, ["size", column]] = [np.nan, value]
    model = GLM("binomial", cache=False, missing="drop").fit(as_files(table), "y")
    assert as_files.reads_of("size") == {model.report_.data_reads}
    assert pooled(dummies(table[10:]), table.y[10:]).distance(model) <= 0.01


def test_a_warning_about_dropped_rows_is_given_once(as_files):
    table = make_table()
    table.loc[:299, "colour"] = None
    with pytest.warns(UserWarning, match="Dropped 300 rows") as caught:
        model = GLM("binomial", cache=False, missing="drop").fit(as_files(table), "y")
    assert len(caught) == 1
    assert model.report_.n_shards == 5


@pytest.mark.parametrize(("value", "found"), [(np.nan, "missing"), (np.inf, "infinity")])
def test_a_bad_value_is_located(as_files, value, found):
    table = make_table()
    table.loc[1499, "size"] = value
    with pytest.raises(ValueError, match=f'part-5.parquet, row 250, column "size".*{found}'):
        GLM("binomial", cache=False).fit(as_files(table), "y")


def test_aliased_and_separated_terms_are_found():
    X, y = make_rows(50_000, 3)
    rare = np.zeros(len(y))
    rare[np.flatnonzero(y)[:5]] = 1
    X = np.c_[X, X[:, 0] + X[:, 1], rare]
    with pytest.warns(CollinearityWarning, match="x3"), pytest.warns(SeparationWarning, match="x4"):
        model = GLM("binomial", cache=False).fit(da.from_array(X, chunks=(9_000, 5)), y)
    expected = pooled(X[rare == 0, :3], y[rare == 0])
    assert np.abs((coefficients(model)[:4] - expected.coef) / expected.errors).max() <= 0.01


@pytest.mark.parametrize("is_aligned", [True, False])
def test_a_lazy_series_beside_a_lazy_frame(is_aligned):
    table, loads = make_table(6_000).drop(columns="colour"), Counter()
    frame = counted_frame(table, 4, loads)
    sizes = (1_500, 1_500, 1_500, 1_500) if is_aligned else (1_000, 2_000, 1_500, 1_500)
    y = da.from_array(table.y.to_numpy(), chunks=(sizes,))
    model = GLM("binomial", cache=False).fit(frame.drop(columns="y"), y)
    assert pooled(table.drop(columns="y"), table.y).distance(model) <= 0.01
    assert model.report_.data_reads <= (3 if is_aligned else 4)
    # Finding that the pieces do not match takes part of a read.
    assert 0 <= max(loads.values()) - model.report_.data_reads <= (not is_aligned)


def test_lazy_input_that_changes_between_reads_is_refused():
    X, y = make_rows()
    loads = Counter()

    def load(block, block_id):
        loads[block_id] += 1
        return block[::-1] if block_id[0] == 2 and loads[block_id] > 1 else block

    lazy = da.from_array(X, chunks=(500, 4)).map_blocks(load, meta=X[:0])
    with pytest.raises(ValueError, match="changed between two reads: shard 2"):
        GLM("binomial", cache=False, cov_type="HC3").fit(lazy, y)


def test_whole_rows_may_come_in_another_order():
    X, y = make_rows()
    rng = np.random.default_rng(0)
    lazy = da.from_array(np.c_[X, y], chunks=(500, 5)).map_blocks(rng.permutation, meta=X[:0])
    model = GLM("binomial", cache=False).fit(lazy[:, :4], lazy[:, 4])
    assert pooled(X, y).distance(model) <= 0.01


@pytest.mark.parametrize("kind", ["array", "frame", "files"])
def test_auto_caches_only_what_fits(kind, anywhere, monkeypatch, tmp_path):
    X, y = make_rows(20_000, 4)
    table = pd.DataFrame(X).add_prefix("x").assign(y=y)
    table.to_parquet(tmp_path / "rows.parquet")
    arguments = {
        "array": (da.from_array(X, chunks=(5_000, 4)), y),
        "frame": (dd.from_pandas(table, npartitions=4), "y"),
        "files": (read(tmp_path), "y"),
    }[kind]
    memory = capacity.machine_memory()
    if anywhere:
        memory = sum(w["memory_limit"] for w in anywhere.scheduler_info()["workers"].values())
    monkeypatch.setattr(capacity, "_ALWAYS_FITS", 0)
    for space, is_cached in [(2 * X.nbytes, True), (X.nbytes / 2, False)]:
        monkeypatch.setattr(capacity, "CACHE_SHARE", space / memory)
        model = GLM("binomial").fit(*arguments)
        assert ("sample-corrected" not in model.report_.route) == is_cached
        assert pooled(X, y).distance(model) <= 0.01


def peak_bytes(action):
    tracemalloc.start()
    try:
        with dask.config.set(num_workers=1):
            action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_memory_does_not_grow_with_the_rows():
    X, y = make_rows(40_000, 10)
    model = GLM("binomial", cache=False)

    def peaks(n_shards):
        rows = [dask.delayed(np.column_stack, pure=False)([X, y]) for _ in range(n_shards)]
        # Of unknown length, so that pairing them takes a read.
        lazy = da.concatenate([da.from_delayed(r, (np.nan, 11), float) for r in rows])
        features, target = lazy[:, :10], lazy[:, 10]
        return np.array(
            [
                peak_bytes(lambda: model.fit(features, target)),
                peak_bytes(lambda: model.predict(features, offset=target).mean().compute()),
            ]
        )

    assert (peaks(24) < peaks(4) + 2 * X.nbytes).all()


def test_rows_in_memory_take_the_route_with_few_rounds():
    X, y = make_rows(60_000, 5)
    model = GLM("binomial", cache=False).fit(X, y)
    assert model.report_.rounds == model.report_.data_reads <= 3
    assert pooled(X, y).distance(model) <= 0.01


def test_the_bits_do_not_depend_on_the_workers(cluster):
    X, y = make_rows(60_000, 5)
    lazy = da.from_array(X, chunks=(3_000, 5))
    with Client(cluster):
        on_cluster = GLM("binomial", cache=False).fit(lazy, y).coef_table()
    assert_array_equal(GLM("binomial", cache=False).fit(lazy, y).coef_table(), on_cluster)


@pytest.mark.parametrize(("word", "is_cached"), [("auto", 1), ("always", 1), ("never", 0)])
def test_the_flag(tmp_path, word, is_cached):
    make_table().to_csv(tmp_path / "rows.csv", index=False)
    flags = f"--target y --family binomial --format json --cache {word}".split()
    result = CliRunner().invoke(main, ["fit", str(tmp_path / "rows.csv"), *flags])
    assert ("sample-corrected" not in json.loads(result.stdout)["report"]["route"]) == is_cached


def test_a_wrong_value_is_refused():
    with pytest.raises(ValueError, match="cache must be one of"):
        GLM(cache="never").fit(*make_rows())


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("suffix", "cov_type"), [("parquet", "HC0"), ("parquet", "HC3"), ("csv", "HC0")]
)
def test_bytes_read_is_the_operating_systems_count(tmp_path, suffix, cov_type):
    X, y = make_rows(200_000, 8)
    table = pd.DataFrame(X).add_prefix("x").assign(y=y)
    getattr(table, f"to_{suffix}")(tmp_path / f"rows.{suffix}", index=False)
    files, model = (
        read(tmp_path),
        GLM("binomial", formula="y ~ x0 + x1", cache=False, cov_type=cov_type),
    )
    model.fit(files)  # its imports read files too

    def count():
        return int(Path("/proc/self/io").read_text().split()[1])

    before = count()
    assert model.fit(files).report_.bytes_read == pytest.approx(count() - before, rel=0.1)
    assert GLM("binomial").fit(X, y).report_.bytes_read is None


def test_auto_caches_labels_whose_codes_fit(monkeypatch, tmp_path):
    log = click_log(24_000).drop(columns="price")
    log.to_parquet(tmp_path / "log.parquet")
    monkeypatch.setattr(capacity, "_ALWAYS_FITS", 0)
    files = read(tmp_path, list(log))
    monkeypatch.setattr(capacity, "CACHE_SHARE", 0.5 * files.n_bytes / capacity.machine_memory())
    assert GLM("binomial", alpha=0.01).fit(files, "click").report_.data_reads == 1
