"""Files as pyarrow, pandas, Polars, DuckDB and deltalake leave them."""

import datetime
import json
import shutil
import subprocess
import sys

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
from parerm._files import lakehouse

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
    with pytest.raises(ValueError, match="cannot be paired"):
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


def add_to_log(table, file, path, **partition):
    version = len(list((table / "_delta_log").glob("*.json")))
    add = {"path": path, "partitionValues": partition, "size": file.stat().st_size}
    add |= {"modificationTime": 2 * 10**12, "dataChange": True}
    (table / "_delta_log" / f"{version:020}.json").write_text(json.dumps({"add": add}))


@pytest.mark.parametrize("folder", ["t/ab", "t", "t/year=2023", "elsewhere"])
def test_a_partition_has_the_files_that_the_log_gives_it(tmp_path, load, folder):
    table = tmp_path / "t"
    write_deltalake(table, pa.table({"x": [1, 2], "year": [2023, 2024]}), partition_by="year")
    for x, year in ((3, "2024"), (4, "2025")):
        file = parquet(tmp_path / folder / f"{x}.parquet", x=[x])
        path = file.as_uri() if folder == "elsewhere" else str(file.relative_to(table))
        add_to_log(table, file, path, year=year)
    for path, expected in {
        "t": [1, 2, 3, 4],
        "t/*/*.parquet": [1, 2, 3, 4],
        "**/*.parquet": [1, 2, 3, 4],
        "t/year=2023": [1],
        "t/year=2024": [2, 3],
        "t/year=2025": [4],
        "t/year=202[45]/*.parquet": [2, 3, 4],
        "*/year=2025/*": [4],
    }.items():
        if not (folder == "elsewhere" and path.startswith("**")):
            assert sorted(load(f"{tmp_path}/{path}")["x"]) == expected, path


def test_partitions_of_any_type_are_found_by_their_folders(tmp_path, load):
    keys = [["a b:c", "%"], [1.0, 2.5], [True, None], pd.to_datetime(["2024-01-01", "2024-02-01"])]
    for k, values in enumerate(keys):
        rows = pd.DataFrame({"x": [1, 2], "k": values})
        write_deltalake(tmp_path / str(k), rows, partition_by="k")
        assert sorted(load(f, ["x"])["x"] for f in tmp_path.glob(f"{k}/k=*")) == [[1], [2]]


@pytest.mark.parametrize("path", ["", "/*.parquet"])
def test_a_table_that_is_compacted_while_it_is_listed(tmp_path, load, monkeypatch, path):
    for x in range(4):
        write_deltalake(tmp_path, pa.table({"x": [x]}), mode="append")
    snapshots = lakehouse.snapshots

    def compacted_first(*arguments):
        DeltaTable(tmp_path).optimize.compact()
        return snapshots(*arguments)

    monkeypatch.setattr(lakehouse, "snapshots", compacted_first)
    assert sorted(load(f"{tmp_path}{path}")["x"]) == [0, 1, 2, 3]


def test_the_log_names_a_column_in_any_case(tmp_path, load):
    write_deltalake(tmp_path, pa.table({"x": [1.5], "Ward": ["a"]}))
    add_to_log(tmp_path, parquet(tmp_path / "b.parquet", X=[2.5], ward=["b"]), "b.parquet")
    assert load(tmp_path) == {"x": [1.5, 2.5], "Ward": ["a", "b"]}
    assert load(tmp_path, ["Ward"], where="x > 2") == {"Ward": ["b"]}


@pytest.mark.parametrize("mark", [".hoodie/timeline", "2024/01/.hoodie_partition_metadata"])
def test_hudi_partitions_in_the_default_layout(tmp_path, write, mark):
    parquet(tmp_path / "t/2024/01/a.parquet", x=X)
    write("", f"t/{mark}")
    for path in ("t/2024/01", "t/2024", "t/2024/01/*.parquet", "*/*/*/*.parquet", "**/*.parquet"):
        with pytest.raises(ValueError, match="Apache Hudi table"):
            read(f"{tmp_path}/{path}")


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


def test_a_link_to_a_partition_hides_no_table(tmp_path, load):
    for mode, x in (("error", [0, 0]), ("overwrite", [1, 2])):
        rows = pd.DataFrame({"x": x, "k": [1, 2]})
        write_deltalake(tmp_path / "delta", rows, mode=mode, partition_by="k")
    (tmp_path / "links").mkdir()
    (link := tmp_path / "links/current").symlink_to(tmp_path / "delta/k=2")
    for path in (link, link / "*.parquet", link.parent, link.parent / "c*"):
        assert load(path) == {"x": [2], "k": [2]}
    with pytest.warns(UserWarning, match="since replaced"):
        read(list(link.iterdir()))
    for folder in ("data/k=1", "metadata"):
        (tmp_path / "iceberg" / folder).mkdir(parents=True)
    (tmp_path / "iceberg/metadata/v1.metadata.json").write_text("{}")
    rows.to_parquet(tmp_path / "iceberg/data/k=1/a.parquet")
    (tmp_path / "other").symlink_to(tmp_path / "iceberg/data/k=1")
    with pytest.raises(ValueError, match="Apache Iceberg"):
        read(tmp_path / "other")
