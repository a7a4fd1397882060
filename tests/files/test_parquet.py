import datetime
import decimal
import weakref

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal

from parerm._data.batch import clean
from parerm._data.chunks import Chunk
from parerm._data.source import Roles
from parerm._files import parquet, read
from parerm._memory import side_by_side


def test_types(tmp_path):
    columns = {
        "f32": pa.array([1.5, None], pa.float32()),
        "i8": pa.array([1, 2], pa.int8()),
        "gap": pa.array([1, None], pa.uint16()),
        "money": [decimal.Decimal("0.10"), decimal.Decimal("19.99")],
        "flag": [True, False],
        "maybe": [True, None],
        "text": pa.array(["b", None], pa.large_string()),
        "day": [datetime.date(2024, 1, 31), None],
        "list": [[1], [2, 3]],
    }
    pq.write_table(pa.table(columns), tmp_path / "data")
    table = read(tmp_path / "data")
    assert list(table.kinds.values()) == [
        *["number"] * 4,
        *["boolean"] * 2,
        "text",
        "date",
        "other",
    ]
    assert list(table._unsuitable(table.columns)) == ["day", "list"]
    frame = table._pieces(table.columns)[0].load()
    dtypes = ["float32", "int64", "float64", "float64", "bool", "boolean", "category"]
    assert list(map(str, frame.dtypes[:7])) == dtypes
    assert frame.money.tolist() == [0.1, 19.99]
    assert frame.day[0] == pd.Timestamp("2024-01-31")


def test_schemas_that_drift(tmp_path, load):
    day = pd.Timestamp("2024-01-31")
    first = {"x": [1], "t": [np.nan], "b": [None], "d": [day.date()], "old": [1], "k": [1]}
    second = {"k": ["a"], "d": [day.as_unit("ns")], "b": [True], "t": ["u"], "x": [2.5]}
    pd.DataFrame(first).to_parquet(tmp_path / "1.parquet")
    pd.DataFrame(second).to_parquet(tmp_path / "2.parquet")
    expected = {"x": [1, 2.5], "t": [None, "u"], "b": [None, True], "d": [day, day]}
    assert load(tmp_path, list(expected)) == expected
    assert load(tmp_path, ["k"], text="k") == {"k": ["1", "a"]}
    with pytest.raises(
        ValueError, match=r'2\.parquet: there is no column "old", though 1\.parquet'
    ):
        load(tmp_path, ["old"])
    with pytest.raises(ValueError, match=r"number in 1\.parquet but text in 2\.parquet"):
        load(tmp_path, ["k"])


def test_whole_floats_read_as_text_match_the_integers(tmp_path, load):
    pd.DataFrame({"k": [1, 2]}).to_parquet(tmp_path / "1.parquet")
    pd.DataFrame({"k": [10**15, np.nan]}).to_parquet(tmp_path / "2.parquet")
    assert load(tmp_path, text="k") == {"k": ["1", "2", "1000000000000000", None]}


def test_hive_partitions(tmp_path, load):
    frame = pd.DataFrame({"x": [1, 2, 3], "month": [2, 10, 10], "city": ["a/b c", "d", None]})
    pq.write_to_dataset(pa.table(frame), tmp_path / "set", partition_cols=["month", "city"])
    (tmp_path / "set" / "_SUCCESS").touch()
    found = load(tmp_path / "set")
    assert set(zip(*found.values(), strict=True)) == {(1, 2, "a/b c"), (2, 10, "d"), (3, 10, None)}
    assert load(tmp_path / "set", ["month"]) == {"month": [2, 10, 10]}
    assert load(f"{tmp_path}/set/*/*/*.parquet", ["x"], where="month < 5") == {"x": [1]}


def test_levels_keep_an_order_that_all_files_agree_on(tmp_path):
    def write(name, value, order):
        pd.DataFrame({"size": pd.Categorical([value], order)}).to_parquet(tmp_path / name)

    write("1.parquet", "mid", ["low", "mid", "high"])
    write("2.parquet", "high", ["low", "mid", "high"])
    assert read(tmp_path).levels == {"size": ("low", "mid", "high")}
    loaded = read(tmp_path)._pieces(["size"])[0].load()["size"]
    assert loaded.tolist() == loaded.cat.categories.tolist() == ["mid", "high"]
    write("3.parquet", "low", ["high", "low"])
    assert read(tmp_path).levels == {}


@pytest.mark.parametrize(("group_rows", "n_pieces"), [(1000, 4), (300, 6), (10, 4)])
def test_row_groups_are_split_or_joined(tmp_path, load, monkeypatch, group_rows, n_pieces):
    columns = {"row": list(range(1, 1001)), "t": [f"t{i % 7}" for i in range(1000)]}
    pq.write_table(pa.table(columns), tmp_path / "a.parquet", row_group_size=group_rows)
    size = read(tmp_path).n_bytes
    monkeypatch.setattr(parquet, "PIECE_BYTES", size * 0.27)
    monkeypatch.setattr(parquet, "LARGEST_PART_BYTES", size * 0.27)
    monkeypatch.setattr(parquet, "_BATCH_BYTES", 1111)
    assert load(tmp_path) == columns
    pieces = read(tmp_path)._pieces(["row"])
    assert len(pieces) == n_pieces
    for piece in pieces:
        assert piece.locate(3) == f"a.parquet, row {piece.load().row[3]}"


def test_an_index_and_identifiers_are_no_features(tmp_path):
    columns = {"user_id": range(20), "name": [f"n{i}" for i in range(20)], "x": range(20), "t": "a"}
    pd.DataFrame(columns, index=[i * i for i in range(20)]).to_parquet(tmp_path / "a.parquet")
    table = read(tmp_path)
    assert list(table._unsuitable(table.columns)) == ["user_id", "name", "__index_level_0__"]


def test_a_category_of_numbers_does_not_pass_for_a_number(tmp_path):
    pd.DataFrame({"month": pd.Categorical([1, 2]), "x": [1, 2]}).to_parquet(tmp_path / "a.parquet")
    assert list(read(tmp_path)._unsuitable(["month", "x"])) == ["month"]


def test_damage_names_the_file_and_spares_the_other_columns(tmp_path, load):
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table({"bad": np.arange(99.0), "good": np.arange(99.0)}), path)
    sound = path.read_bytes()
    path.write_bytes(sound[:4] + b"\xff" * 50 + sound[54:])
    assert load(path, ["good"]) == {"good": list(range(99))}
    with pytest.raises(ValueError, match=r"a\.parquet: cannot be read"):
        load(path)
    path.write_bytes(sound[:-9])
    with pytest.raises(ValueError, match=r"a\.parquet: cannot be read"):
        read(path)


def test_a_file_with_no_rows(tmp_path, load):
    pd.DataFrame({"x": pd.Series([], dtype=str)}).to_parquet(tmp_path / "1.parquet")
    assert load(tmp_path) == {"x": []}
    pd.DataFrame({"x": [1.5]}).to_parquet(tmp_path / "2.parquet")
    assert load(tmp_path) == {"x": [1.5]}


def test_long_columns_keep_their_values_and_floats_are_fitted_where_they_lie(tmp_path):
    rng, n_rows = np.random.default_rng(0), 40_000
    frame = pd.DataFrame(rng.normal(size=(n_rows, 6)), columns=["a", "a.b", "c", "d", "e", "gaps"])
    frame = frame.astype({"e": "float32"}).assign(k=rng.integers(0, 5, n_rows), empty=np.nan)
    frame.loc[::7, "gaps"] = np.nan
    frame.to_parquet(tmp_path / "a.parquet", row_group_size=9000)
    (piece,) = read(tmp_path)._pieces(list(frame))
    loaded = piece.load()
    assert_array_equal(loaded.astype(float), frame)
    for names in (["a", "a.b", "c"], ["a", "c"], ["d"], ["c", "a"], ["a", "c", "d"], ["a", "k"]):
        matrix = clean(Chunk(loaded, {}, str), Roles(tuple(names))).numbers
        assert_array_equal(matrix, frame[names])
        are_adjacent = names in (["a", "a.b", "c"], ["d"])
        assert np.shares_memory(matrix, loaded[names[0]].to_numpy()) == are_adjacent


def test_a_matrix_never_spans_memory_that_others_may_get():
    columns = sorted((np.full(100_000, 1.0 * k) for k in range(2)), key=lambda c: c.ctypes.data)
    assert side_by_side(columns) is None


def test_a_matrix_of_columns_keeps_them_alive():
    columns = list(np.arange(300_000.0).reshape(3, -1)[::2])
    expected, last = np.column_stack(columns), weakref.ref(columns[1])
    rows = side_by_side(columns)[5:]
    del columns
    assert last() is not None
    assert_array_equal(rows, expected[5:])
