"""Files as pyarrow, pandas, Polars, DuckDB and deltalake leave them."""

import datetime
import functools
import http.server
import json
import shutil
import subprocess
import sys
import threading
import traceback

import dask.dataframe as dd
import duckdb
import fsspec
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake

from parerm import GLM, read

X = np.arange(6.0)


def parquet(path, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path)
    return path


@pytest.fixture
def delta(tmp_path):
    """A table whose first version had the opposite slope."""
    path = tmp_path / "lake" / "t"
    for sign, mode in ((-2, "error"), (2, "overwrite")):
        rows = pa.table({"x": X, "y": sign * X, "k": ["01", "1", "a b/c"] * 2})
        write_deltalake(path, rows, mode=mode, partition_by=["k"])
    return path


def rows_of(columns):
    return sorted(zip(*columns.values(), strict=True), key=lambda row: row[0])


def test_a_delta_table_gives_its_current_rows(delta, load):
    def check():
        expected = pa.table(DeltaTable(delta).scan()).to_pydict()
        for path in (delta, f"{delta}/", delta.parent, f"{delta}/*/*.parquet", f"{delta}/*"):
            found = load(path)
            assert (list(found), rows_of(found)) == (list(expected), rows_of(expected))

    check()
    assert GLM(formula="y ~ x", cov_type=None).fit(read(delta)).coef_ == pytest.approx([2])
    assert load(delta / "k=01")["y"] == [0, 6]
    more = pa.table({"x": [7.0, 8.0], "y": [14.0, 16.0], "k": ["1", None], "new": [1, 2]})
    write_deltalake(delta, more, mode="append", schema_mode="merge")
    check()
    DeltaTable(delta).optimize.compact()
    DeltaTable(delta).create_checkpoint()
    DeltaTable(delta).delete("x = 3")
    check()


def test_a_delta_table_on_another_file_system(delta, load):
    DeltaTable(delta).create_checkpoint()
    DeltaTable(delta).delete("x = 3")
    memory = fsspec.filesystem("memory")
    memory.put(str(delta), "/remote-delta", recursive=True)
    try:
        assert rows_of(load("memory://remote-delta")) == rows_of(load(delta))
    finally:
        memory.rm("/remote-delta", recursive=True)


def test_a_delta_table_in_a_folder_with_signs_in_its_name(delta, load):
    assert rows_of(load(shutil.copytree(delta, delta.parent / "a b=c"))) == rows_of(load(delta))


def test_a_forked_child_reads_a_delta_table_after_its_parent(delta):
    script = f"""
import multiprocessing, parerm
def count(_=None): return len(parerm.read({str(delta)!r}).columns)
first = count()
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(first, pool.apply_async(count).get(30))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "3 3\n"


def test_files_of_a_delta_table_by_name(delta, load):
    assert sorted(load(DeltaTable(delta).file_uris())["y"]) == list(2 * X)
    with pytest.warns(UserWarning, match="Delta Lake table.*replaced or deleted"):
        read(sorted(delta.glob("k=*/*.parquet")))
    with pytest.warns(UserWarning, match="paired wrongly"):
        GLM(cov_type=None).fit(read(delta, "x"), 2 * X)


def test_delta_tables_that_cannot_be_read(delta, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "deltalake", None)
        with pytest.raises(ValueError, match=r"Delta Lake.*parerm\[delta\]"):
            read(delta)
    shutil.rmtree(delta / "k=1")
    with pytest.raises(ValueError, match=r"k=1/.*not in its folder"):
        read(delta)
    (delta / "_delta_log" / f"{1:020}.json").write_text("{broken")
    with pytest.raises(ValueError, match="Cannot read the log of the Delta Lake table"):
        read(delta)


def test_deletion_vectors_are_refused_once_they_delete(tmp_path, load):
    settings = {"delta.enableDeletionVectors": "true"}
    write_deltalake(tmp_path, pa.table({"x": np.arange(40)}), configuration=settings)
    assert load(tmp_path) == {"x": list(range(40))}
    actions = map(json.loads, (tmp_path / "_delta_log" / f"{0:020}.json").read_text().splitlines())
    add = next(action["add"] for action in actions if "add" in action)
    vector = {"storageType": "u", "pathOrInlineDv": "0" * 20, "sizeInBytes": 34, "cardinality": 1}
    remove = {"path": add["path"], "dataChange": True}
    lines = [{"remove": remove}, {"add": add | {"deletionVector": vector | {"offset": 1}}}]
    (tmp_path / "_delta_log" / f"{1:020}.json").write_text("\n".join(map(json.dumps, lines)))
    with pytest.raises(ValueError, match="uses deletion vectors"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("format", "mark"),
    [("Iceberg", "metadata/v1.metadata.json"), ("Hudi", ".hoodie/hoodie.properties")],
)
def test_iceberg_and_hudi_are_refused_by_name(tmp_path, write, format, mark):
    folder = tmp_path / "t" / ("data" if format == "Iceberg" else "") / "k=1"
    file = parquet(folder / "a.parquet", x=X)
    write("{}", f"t/{mark}")
    for path in (tmp_path, tmp_path / "t", folder, f"{tmp_path}/**/*.parquet"):
        with pytest.raises(ValueError, match=f"Apache {format} table"):
            read(path)
    with pytest.warns(UserWarning, match=f"belong to the {format} table"):
        read(file)


def test_data_files_are_known_by_more_than_their_names(tmp_path, write, load):
    parquet(tmp_path / "p" / "000000_0", x=[1])
    parquet(tmp_path / "p" / "a.parquet", x=[2])
    for k, name in enumerate(["000000_0", "license.csv", "licensed.csv", "unlicensed.csv"]):
        write(f"x,y\n{k},0\n", f"c/{name}")
    for name in ("LICENSE", "README.md", "notes.txt", "_SUCCESS", "metadata.json"):
        write("Some words, and more.\nAnd a second line.\n", f"c/{name}")
    assert load(tmp_path / "p") == {"x": [1, 2]}
    assert load(tmp_path / "c")["x"] == [0, 1, 2, 3]


@pytest.mark.parametrize("name", ["b.txt", "b.csv.bak", "b.jsonl", "_b.csv", "b", "readme.csv"])
def test_a_file_left_out_that_may_be_data(write, load, name):
    folder = write("x,y\n1,2\n", "a.csv").parent
    write("u,v\n3,4\n", name)
    with pytest.warns(UserWarning, match=f'may be data: "{name}"'):
        assert load(folder)["x"] == [1]
    assert load(f"{folder}/a*")["x"] == [1]


def test_partitions_are_the_folders_under_the_path_as_in_pyarrow(tmp_path, load):
    root = tmp_path / "seed=3"
    files = [parquet(root / f"k={k}" / "sub" / "d.parquet", x=[k]) for k in (1, 2)]
    expected = pyarrow.dataset.dataset(root, partitioning="hive").to_table().to_pydict()
    assert expected == {"x": [1, 2], "k": [1, 2]}
    for paths in (root, files, f"{root}/*/*/*.parquet", [root / "k=1", root / "k=2"]):
        assert load(paths) == expected
    assert load(files[0]) == load(root / "k=1") == {"x": [1]}
    assert load(files[0], columns=["x", "seed"], where="k == 1") == {"x": [1], "seed": [3]}


def test_a_model_finds_its_columns_in_the_folders_above_a_path(tmp_path):
    for k in (1, 2):
        parquet(tmp_path / f"k={k}" / "d.parquet", x=X, y=X + 10 * k)
    model = GLM(cov_type=None).fit(read(tmp_path), "y")
    assert model.predict(read(tmp_path / "k=2")).compute() == pytest.approx(X + 20)


def test_partition_values_that_merge(tmp_path, load):
    for k in ("01", "1"):
        parquet(tmp_path / f"k={k}" / "d.parquet", x=[0])
    with pytest.warns(UserWarning, match='"k".*"01", "1".*--text'):
        read(tmp_path)
    assert load(tmp_path, text="k")["k"] == ["01", "1"]


def test_a_signature_is_shown_nowhere(tmp_path, write, load):
    parquet(tmp_path / "d.parquet", x=X)
    write("PAR1\0 and no more", "bad.parquet")

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            if "Range" not in self.headers:
                return super().do_GET()
            data = (tmp_path / self.path[1:].partition("?")[0]).read_bytes()
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            self.send_response(206)
            self.send_header("Content-Range", f"bytes {first}-{last}/{len(data)}")
            self.end_headers()
            return self.wfile.write(data[first : last + 1])

    handler = functools.partial(Handler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/{{}}.parquet?sig=SECRET/k=SECRET/SECRET"
        try:
            assert load(url.format("d")) == {"x": list(X)}
            assert read(url.format("d")).notes == ("d.parquet: Parquet.",)
            for name in ("bad", "absent"):
                with pytest.raises(ValueError, match=rf"{name}\.parquet") as caught:
                    read(url.format(name))
                assert "SECRET" not in "".join(traceback.format_exception(caught.value))
        finally:
            server.shutdown()


def test_int96_times_beyond_nanoseconds(tmp_path, load):
    times = [datetime.datetime(1, 1, 1), datetime.datetime(2020, 1, 1, 3)]
    times.append(datetime.datetime(9999, 12, 31))
    table, path = pa.table({"t": times, "x": [1, 2, 3]}), tmp_path / "d.parquet"
    pq.write_table(table, path, use_deprecated_int96_timestamps=True, store_schema=False)
    assert load(path)["t"] == times
    assert load(path, "x", where="t > '2024-01-01'") == {"x": [3]}
    assert load(path, "x", where="t < '9999-12-31'") == {"x": [1, 2]}


def test_a_named_pandas_index_is_no_feature_by_default(tmp_path):
    path = tmp_path / "d.parquet"
    pd.DataFrame({"row": [5, 1, 4, 9, 2, 7], "x": X, "y": X**2}).set_index("row").to_parquet(path)
    for table in (read(path), pq.read_table(path)):
        with pytest.raises(ValueError, match=r'"row" \(it was the index of a pandas frame'):
            GLM(cov_type=None).fit(table, "y")
    assert len(GLM(cov_type=None).fit(read(path, ["row", "x", "y"]), "y").coef_) == 2


def test_the_declared_order_of_levels(tmp_path):
    order, path = ["low", "mid", "high"], tmp_path / "d.parquet"
    rows = pd.DataFrame({"g": pd.Categorical(["mid", "high", "low"] * 2, order, True), "y": X})

    def terms(table):
        return list(GLM(cov_type=None).fit(table, "y").coef_table().index[1:])

    dd.from_pandas(rows, npartitions=3).to_parquet(tmp_path / "dask", write_index=False)
    pl.from_pandas(rows).cast({"g": pl.Enum(order)}).write_parquet(path)
    for table in (dd.read_parquet(tmp_path / "dask"), read(tmp_path / "dask"), read(path)):
        assert terms(table) == ["g[mid]", "g[high]"]
    part = rows[:2].assign(g=rows.g[:2].cat.remove_unused_categories())
    part.to_parquet(tmp_path / "dask" / "more.parquet")
    assert terms(read(tmp_path / "dask")) == ["g[mid]", "g[high]"]
    rows.to_parquet(path, use_dictionary=False)
    with pytest.warns(UserWarning, match='"g".*declared to have an order.*reference='):
        assert terms(read(path)) == ["g[low]", "g[mid]"]


def test_delta_encoded_text(tmp_path, load):
    words, path = [f"word {k}" for k in range(300)], tmp_path / "d.parquet"
    table = pa.table({"w": words})
    for encoding in ("DELTA_BYTE_ARRAY", "DELTA_LENGTH_BYTE_ARRAY"):
        pq.write_table(table, path, use_dictionary=False, column_encoding=encoding)
        assert load(path) == {"w": words}
    duckdb.connect().execute(f"COPY (FROM \"table\") TO '{path}' (PARQUET_VERSION V2)")
    assert load(path) == {"w": words}


def test_an_unused_polars_int128_column(tmp_path, load):
    wide, path = pl.Series([1, 2**100], dtype=pl.Int128), tmp_path / "d.parquet"
    pl.DataFrame({"x": [1.5, 2.5], "wide": wide, "g": ["a", "b"]}).write_parquet(path)
    assert load(path, ["x", "g"]) == {"x": [1.5, 2.5], "g": ["a", "b"]}
    assert read(path).kinds["wide"] == "other"
