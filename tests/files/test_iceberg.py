"""Iceberg tables in a local catalog, and the versions of those and of Delta tables."""

import datetime as dt
import shutil
import sys

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner
from deltalake import DeltaTable, write_deltalake
from pyiceberg import transforms, types
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.manifest import DataFile, DataFileContent, FileFormat
from pyiceberg.typedef import Record

from parerm import GLM, read
from parerm._cli import main

X = np.arange(6.0)
TIMES = [dt.datetime(2024, 1, 1 + k // 2, 23) for k in range(6)]


def rows(slope):
    return pa.table({"x": X, "y": slope * X, "k": ["01", "1", "a b/c"] * 2, "t": TIMES})


@pytest.fixture
def catalog(tmp_path):
    catalog = SqlCatalog("local", uri="sqlite://", warehouse=(tmp_path / "lake").as_uri())
    catalog.create_namespace("db")
    yield catalog
    catalog.close()


@pytest.fixture
def table(catalog):
    """One whose first version had the opposite slope."""
    table = catalog.create_table("db.t", rows(0).schema)
    with table.update_spec() as spec:
        spec.add_identity("k").add_field("t", transforms.DayTransform())
    table.append(rows(-2))
    table.overwrite(rows(2))
    return table


def folder(table):
    return table.location().removeprefix("file://")


def records(columns):
    return sorted(zip(*columns.values(), strict=True), key=lambda row: row[0]), list(columns)


def test_a_table_gives_its_current_rows_however_it_is_named(table, tmp_path, load):
    table.delete("x == 3")
    expected = records(table.scan().to_arrow().to_pydict())
    for path in (table, table.metadata_location, folder(table), table.location(), tmp_path):
        assert records(load(path)) == expected
    shutil.move(folder(table), tmp_path / "moved")
    assert records(load(tmp_path / "moved")) == expected
    (memory := fsspec.filesystem("memory")).put(str(tmp_path / "moved"), "/iceberg", recursive=True)
    try:
        assert records(load("memory://iceberg")) == expected
    finally:
        memory.rm("/iceberg", recursive=True)


def test_a_fit_on_a_cluster_and_an_update(table, client):
    table.overwrite(rows(X))
    model = GLM(formula="y ~ x", cov_type="model").fit(read(table))
    assert model.coef_ == pytest.approx([5])
    table.append(rows(4).set_column(0, "x", pa.array(X + 0.5)))
    assert model.partial_fit(read(table)).report_.n_rows == 12
    with pytest.raises(ValueError, match="because Apache Iceberg may give"):
        GLM().fit(read(table, "x"), np.ones(12))


def test_columns_go_by_their_ids(catalog, load):
    first = pa.table({"a": pa.array([1], "int32"), "b": [10], "c": ["old"]})
    table = catalog.create_table("db.t", first.schema)
    table.append(first)
    for old, new in (("a", "z"), ("b", "a"), ("z", "b")):
        table.update_schema().rename_column(old, new).commit()
    table.update_schema().delete_column("c").update_column("b", types.LongType()).commit()
    table.update_schema().add_column("c", types.StringType()).commit()
    table.append(pa.table({"b": [2], "a": [20], "c": ["new"]}))
    assert load(table) == {"b": [1, 2], "a": [10, 20], "c": [None, "new"]}
    assert load(table, where="a == 10 and b < 2 and isna(c)")["b"] == [1]
    assert load(table, version=table.snapshots()[0].snapshot_id) == first.to_pydict()


def test_files_without_ids_go_by_the_tables_mapping(catalog, tmp_path, load):
    pq.write_table(own := pa.table({"a": [1, 2]}), path := tmp_path / "outside.parquet")
    table = catalog.create_table("db.t", own.schema)
    table.add_files([path.as_uri()])
    table.update_schema().rename_column("a", "b").commit()
    assert load(table, where="b > 1") == {"b": [2]}


@pytest.mark.parametrize(
    ("transform", "where", "kept"),
    [
        (("t", transforms.DayTransform()), "t >= '2024-01-03'", [4, 5]),
        (("k", transforms.BucketTransform(64)), "k == '1'", [1, 4]),
        (("k", transforms.TruncateTransform(1)), "k in ['01']", [0, 3]),
    ],
)
def test_hidden_partitions_are_skipped_without_statistics(catalog, load, transform, where, kept):
    bare = {"write.metadata.metrics.default": "none"}
    table = catalog.create_table("db.t", rows(1).schema, properties=bare)
    table.update_spec().add_field(*transform).commit()
    table.append(rows(1))
    for task in table.scan().plan_files():
        path = task.file.file_path.removeprefix("file://")
        if pq.ParquetFile(path).read()["x"].to_pylist() != kept:
            open(path, "wb").close()
    assert load(table, where=where)["x"] == kept


def test_versions_of_an_iceberg_table(table, load):
    first = table.snapshots()[0].snapshot_id
    table.manage_snapshots().create_tag(first, "audit").commit()
    table.manage_snapshots().create_tag(first, "20240131").commit()
    for version in (first, str(first), "audit", "20240131"):
        assert sorted(load(table, version=version)["y"]) == sorted(-2 * X)
    flags = ["--formula", "y ~ x", "--cov-type", "none", "--format", "csv"]
    result = CliRunner().invoke(main, ["fit", folder(table), *flags, "--table-version", str(first)])
    assert float(result.stdout.splitlines()[2].split(",")[1]) == pytest.approx(-2)
    with pytest.raises(ValueError, match=f'no version "1".*"audit".*"{first}"'):
        read(table, version=1)


def test_versions_of_a_delta_table(tmp_path, load):
    for slope in (-2, 2, 3):
        write_deltalake(tmp_path, rows(slope), mode="overwrite")
    DeltaTable(tmp_path).create_checkpoint()
    (memory := fsspec.filesystem("memory")).put(str(tmp_path), "/versions", recursive=True)
    try:
        for path in (tmp_path, "memory://versions"):
            assert [load(path, version=k)["y"][1] for k in (0, 1, None)] == [-2, 2, 3]
    finally:
        memory.rm("/versions", recursive=True)
    for version, message in ((3, "latest is 2"), ("main", "are numbers"), (-1, "version must be")):
        with pytest.raises(ValueError, match=message):
            read(tmp_path, version=version)
    DeltaTable(tmp_path).vacuum(0, dry_run=False, enforce_retention_duration=False)
    with pytest.raises(ValueError, match=r"not in its folder.*later version"):
        read(tmp_path, version=0)
    with pytest.raises(ValueError, match="applies only to the folder of a Delta"):
        read(next(tmp_path.glob("*.parquet")), version=2)


@pytest.mark.parametrize(
    ("content", "format", "named"),
    [
        (DataFileContent.POSITION_DELETES, FileFormat.PARQUET, "row deletes .position"),
        (DataFileContent.EQUALITY_DELETES, FileFormat.PARQUET, "row deletes .equality"),
        (DataFileContent.DATA, FileFormat.AVRO, "AVRO data files"),
    ],
)
def test_what_cannot_be_honoured_is_refused_where_it_matters(table, load, content, format, named):
    sizes = {"record_count": 1, "file_size_in_bytes": 1, "file_path": f"{table.location()}/data/d"}
    file = DataFile.from_args(
        content=content, file_format=format, partition=Record("1", 19723), **sizes
    )
    file.spec_id = table.spec().spec_id
    with table.transaction() as change, change.update_snapshot().fast_append() as append:
        append.append_data_file(file)
    open(f"{folder(table)}/data/d", "wb").close()
    with pytest.raises(ValueError, match=f"Iceberg table .* uses {named}"):
        read(table)
    assert sorted(load(table, where="k != '1'")["x"]) == [0, 2, 3, 5]


def test_tables_that_cannot_be_told_or_read(catalog, table, monkeypatch, load):
    with pytest.raises(ValueError, match=r"part of the Apache Iceberg table.*--where"):
        read(f"{folder(table)}/data/k=1")
    catalog.drop_table("db.t")
    again = catalog.create_table("db.t", rows(0).schema)
    with pytest.raises(ValueError, match="holds no rows"):
        read(again)
    again.append(rows(1))
    with pytest.raises(ValueError, match="which of its metadata files is current"):
        read(folder(again))
    assert load(again)["y"] == list(X)
    monkeypatch.delitem(sys.modules, "parerm._files.iceberg")
    monkeypatch.delattr("parerm._files.iceberg")
    monkeypatch.setitem(sys.modules, "pyiceberg", None)
    with pytest.raises(ValueError, match=r"parerm\[iceberg\]"):
        read(again)


def test_the_command_takes_a_delta_tables_version(tmp_path):
    for slope in (2, 3):
        write_deltalake(tmp_path, pa.table({"x": X, "y": slope * X}), mode="overwrite")
    flags = ["--formula", "y ~ x", "--cov-type", "none", "--format", "csv", "--table-version", "0"]
    result = CliRunner().invoke(main, ["fit", str(tmp_path), *flags])
    assert float(result.stdout.splitlines()[2].split(",")[1]) == pytest.approx(2)
