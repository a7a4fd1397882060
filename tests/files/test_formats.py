"""JSON lines, Feather, ORC, Stata and Excel files, as their programs and their users save them."""

import datetime as dt
import gzip
import json
import struct
import subprocess
import sys
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.orc
import pytest
import xlwt
from click.testing import CliRunner
from numpy.testing import assert_allclose

from parerm import GLM, read
from parerm._cli import main
from parerm._files import columnar, delimited, json_lines, stata

RNG = np.random.default_rng(0)
ROWS = pd.DataFrame({"x": RNG.normal(size=90).round(9), "n": RNG.poisson(3, 90)})
ROWS["g"] = RNG.choice(["north", "süd", "west"], 90)
ROWS["y"] = (ROWS.x + (ROWS.g == "west") + RNG.normal(size=90)).round(9)


def in_batches(open_writer):
    def save(rows, path):
        table = pa.Table.from_pandas(rows)
        with open_writer(str(path), table.schema) as writer:
            writer.write_table(table, 20)

    return save


def as_xls(rows, path):
    sheet = (book := xlwt.Workbook()).add_sheet("rows")
    for i, row in enumerate([list(rows), *rows.to_numpy().tolist()]):
        for j, value in enumerate(row):
            sheet.write(i, j, value)
    book.save(path)


SAVERS = {
    "a.jsonl": lambda rows, path: rows.to_json(path, orient="records", lines=True),
    "a.json.gz": lambda rows, path: rows.to_json(path, orient="records", lines=True),
    "a.feather": lambda rows, path: rows.to_feather(path, chunksize=20),
    "polars.arrow": lambda r, p: pl.from_pandas(r).cast({"g": pl.Categorical}).write_ipc(p),
    "views.arrow": lambda rows, path: pl.from_pandas(rows).write_ipc(path),
    "stream.arrow": in_batches(pa.ipc.new_stream),
    "codes.arrows": lambda r, p: in_batches(pa.ipc.new_stream)(r.astype({"g": "category"}), p),
    "a.orc": lambda r, p: pyarrow.orc.write_table(pa.table(r), p, stripe_size=1, batch_size=20),
    "old.dta": lambda rows, path: rows.to_stata(path, write_index=False),
    "a.dta": lambda rows, path: rows.to_stata(path, write_index=False, version=118),
    "a.dta.gz": lambda rows, path: rows.to_stata(path, write_index=False, version=117),
    "a.xlsx": lambda rows, path: rows.to_excel(path, index=False),
    "a.xls": as_xls,
}
IN_PIECES = ["a.jsonl", "a.json.gz", "a.feather", "stream.arrow", "a.orc", "a.dta", "old.dta"]


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(delimited, "PIECE_BYTES", 1000)
    monkeypatch.setattr(stata, "_PIECE_CELLS", 100)
    for module in (columnar, stata):
        monkeypatch.setattr(module, "PIECE_BYTES", 800)


@pytest.mark.parametrize("name", SAVERS)
def test_each_format_gives_the_fit_of_its_rows(tmp_path, small_pieces, name):
    (path := tmp_path / "k=1" / name).parent.mkdir()
    SAVERS[name](ROWS, path)
    (tmp_path / "README.md").write_text("About these files.")
    table = read(path)
    assert table.kinds == {"x": "number", "n": "number", "g": "text", "y": "number"}
    assert (len(table._pieces(["x"])) > 2) == (name in IN_PIECES)
    pd.testing.assert_frame_equal(
        GLM().fit(table, "y").coef_table(), GLM().fit(ROWS, "y").coef_table()
    )
    flags = ["--formula", "y ~ x + g", "--where", "k == 1 and n > 1", "--format", "csv"]
    printed = CliRunner().invoke(main, ["fit", str(tmp_path), *flags]).stdout.splitlines()[2:]
    expected = GLM(formula="y ~ x + g").fit(ROWS.query("n > 1")).coef_
    assert_allclose([float(line.split(",")[1]) for line in printed], expected)


def test_all_formats_in_one_table_on_a_cluster(tmp_path, client):
    paths = []
    for k, (name, save) in enumerate(SAVERS.items()):
        save(ROWS[k :: len(SAVERS)].reset_index(drop=True), tmp_path / name)
        paths.append(tmp_path / name)
    assert_allclose(GLM().fit(read(paths), "y").coef_, GLM().fit(ROWS, "y").coef_)


@pytest.mark.parametrize("name", [*IN_PIECES, "codes.arrows", "a.xlsx"])
def test_an_error_gives_the_row(tmp_path, small_pieces, name):
    SAVERS[name](ROWS.assign(x=ROWS.x.mask(ROWS.index == 77)), tmp_path / name)
    with pytest.raises(ValueError, match=f"{name}, row {79 if 'xls' in name else 78},"):
        GLM().fit(read(tmp_path / name), "y")


@pytest.mark.parametrize("name", SAVERS)
def test_a_file_that_is_cut_short_is_named(tmp_path, name):
    SAVERS[name](ROWS, path := tmp_path / name)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(ValueError, match=name):
        GLM().fit(read(path), "y")


def test_feather_keeps_types_and_the_order_of_levels(tmp_path, load):
    order, path = ["low", "mid", "high"], tmp_path / "a.feather"
    rows = pd.DataFrame(
        {"g": pd.Categorical(["mid", None, "low"], order), "b": [True, None, False]}
    )
    rows["t"], rows["c"] = pd.date_range("2024", periods=3, tz="CET"), pd.Categorical([0.5, 1, 2])
    rows.to_feather(path)
    assert read(path).levels == {"g": tuple(order)}
    found = load(path, ["g", "b", "c"], where="t < '2024-01-03'")
    assert found == {"g": ["mid", None], "b": [True, None], "c": [0.5, 1]}
    pl.DataFrame({"g": pl.Series(["mid"], dtype=pl.Enum(order))}).write_ipc(path)
    assert read(path).levels == {"g": tuple(order)}


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def test_json_whose_keys_and_types_vary(write, load):
    text = lines(
        {"x": 1, "code": "A3", "user": {"age": 30, "geo": {"c": "NA"}}, "tags": [1], "ok": True},
        {"code": 7, "x": "2.5", "user": None, "tags": [], "price": "1.50", "zip": "02134"},
        {"x": None, "user": {"age": "n/a"}, "code": "B", "ok": False, "id": 2**60 + 1},
        {"x": float("nan"), "code": "", "user": {"age": 31.5}, "id": 2**60},
    )
    expected = {
        "x": [1, 2.5, None, None],
        "code": ["A3", "7", "B", None],
        "user.age": [30, None, None, 31.5],
        "user.geo.c": ["NA", None, None, None],
        "ok": [True, None, False, None],
        "price": [None, 1.5, None, None],
        "zip": [None, "02134", None, None],
    }
    windows = "\ufeff" + text.replace("\n", "\r\n\r\n")
    for content in (text, windows, windows.encode("utf-16-le"), gzip.compress(text.encode())):
        path = write(content, "events.json")
        assert load(path, list(expected)) == expected
    assert read(path).kinds["tags"] == "other"
    assert load(path, ["id"], text="id")["id"] == [None, None, str(2**60 + 1), str(2**60)]
    with pytest.warns(UserWarning, match='"n": its whole numbers are in quotes.*--text'):
        assert load(path := write(lines({"n": "12"}), "a.jsonl")) == {"n": [12]}
    assert load(path, text="n") == {"n": ["12"]}


def test_clean_json_with_objects_and_with_a_key_that_a_file_lacks(write, load):
    write(lines({"x": 1, "u": {"a": "p"}, "odd": 1}, {"x": -9, "u": None, "odd": {}}), "a.jsonl")
    folder = write(lines({"x": 3, "new": 1}, {"x": 4, "u": {"a": "q"}}), "b.jsonl").parent
    assert load(folder, ["x", "u.a", "new"], na_values=-9) == {
        "x": [1, None, 3, 4],
        "u.a": ["p", None, None, "q"],
        "new": [None, None, 1, None],
    }


def test_a_rare_key_is_found_in_a_small_file_or_if_it_is_named(write, load, monkeypatch):
    records = [{"x": k, "pad": "p" * 200, "late": None} for k in range(6000)]
    records[3100] |= {"rare": 2.5, "late": "word"}
    path = write(lines(*records), "a.jsonl")
    assert [read(path).kinds[name] for name in ("rare", "late")] == ["number", "text"]
    monkeypatch.setattr(json_lines, "_SEARCHED_BYTES", 1000)
    assert read(path).notes == ("a.jsonl: JSON lines, with the keys of a sample.",)
    assert load(path, ["x"], where="rare > 0") == {"x": [3100]}


def test_a_named_key_is_found_though_another_object_has_it_too(write, load):
    records = [{"id": k, "pad": "p" * 200, "user": {"age": 1}} for k in range(6000)]
    records[3100] |= {"user": {"id": 7}, "age": 2}
    path = write(lines(*records), "a.jsonl")
    for where in ("user.id == 7", "age == 2"):
        assert load(path, ["id"], where=where) == {"id": [3100]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lines({"x": 1}, {"x": 2}, {"x": "many"}), 'row 3, column "x": expected a number'),
        (lines({"x": 1}, {"x": {"y": 2}}), 'row 2, column "x": expected one value'),
        (lines({"x": 1}, {"x": 2}) + '\n{"x": 3', "row 4: it is not JSON"),
        (lines({"x": 1}, [2]), "row 2: it is JSON, but no object"),
        (json.dumps([{"x": 1}]), "one object on each line"),
        (json.dumps({"x": 1, "y": 2}, indent=1), "Each line must be one JSON object"),
        (ROWS.to_json(), "one JSON document"),
    ],
    ids=range(7),
)
def test_bad_json_is_named(write, load, content, message):
    with pytest.raises(ValueError, match=message):
        load(write(content, "a.json"), ["x"])


def test_stata_labels_missing_codes_and_dates(tmp_path, load):
    path = tmp_path / "a.dta"
    rows = pd.DataFrame({"level": np.int8([2, 1, 3]), "age": np.int16([30, 99, 41])})
    rows["w"], rows["note"] = np.float32([0.1, 12345.5, 0.3]), ["a", "", "NA"]
    rows["day"] = rows["month"] = rows["at"] = pd.to_datetime(["1959-12-31", None, "2024-03-01"])
    labels = {"level": {1: "low", 2: "high", 3: "high", 9: "unused"}, "age": {99: "Refused"}}
    dates = {"day": "td", "month": "tm", "at": "tc"}
    rows.to_stata(path, write_index=False, value_labels=labels, convert_dates=dates, version=118)
    extended = bytes.fromhex("0008007f")  # .a
    path.write_bytes(path.read_bytes().replace(struct.pack("<f", 12345.5), extended))
    with pytest.warns(UserWarning, match='"age".*"99 Refused".*--na-values'):
        assert load(path, ["age"]) == {"age": [30, 99, 41]}
    found = load(path, na_values="Refused")
    assert found["level"] == ["high (2)", "low", "high (3)"]
    assert (found["age"], found["note"]) == ([30, None, 41], ["a", None, "NA"])
    assert found["w"] == [np.float32(0.1), None, np.float32(0.3)]
    assert found["day"] == found["at"] == [dt.datetime(1959, 12, 31), None, dt.datetime(2024, 3, 1)]
    table = read(path, na_values=99)
    assert table.levels == {"level": ("low", "high (2)", "high (3)", "unused")}
    assert list(table._unsuitable(table.columns)) == ["day", "month", "at"]
    assert load(path, ["age"], text="age") == {"age": ["30", "Refused", "41"]}


def workbook(path, **sheets):
    book = openpyxl.Workbook()  # whose first sheet stays empty
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return book


def test_a_report_with_titles_merged_cells_dates_and_a_total(tmp_path, load):
    day, path = dt.datetime(2024, 1, 31), tmp_path / "a.xlsx"
    rows = [["Sales, 2024"], [], [None, "shop", "day", "unit\nprice", "open"]]
    rows += [[None, "A, Inc", day, 1.125, True], [None, None, day.replace(hour=9), "2", False]]
    rows += [
        [],
        [None, 7, day, "#N/A", True],
        [None, "B", day, 4, True],
        [None, "Total", None, 7.125],
    ]
    book = workbook(path, sales=rows, lookup=[["a"], [1]])
    book["lookup"].sheet_state = "hidden"
    book["sales"].merge_cells("B4:B5")
    book.save(path)
    with pytest.raises(ValueError, match=r"row 9: .* total.*skip-footer"):
        load(path)
    assert load(path, skip_footer=1) == {
        "shop": ["A, Inc", "A, Inc", "7", "B"],
        "day": ["2024-01-31", "2024-01-31 09:00:00", "2024-01-31", "2024-01-31"],
        "unit price": [1.125, 2, None, 4],
        "open": [True, False, True, True],
    }
    assert read(path, skip_footer=1).notes[0].startswith('a.xlsx: sheet "sales", 2 rows skipped')


def test_sheets_and_error_cells(tmp_path, load):
    path, good = tmp_path / "a.xlsx", [["x", "g"], *([k, "ab"[k % 2]] for k in range(9))]
    workbook(path, first=good, second=[*good, ["#DIV/0!", "#REF!"]])
    with pytest.raises(ValueError, match=r'sheets "first", "second".*--sheet'):
        read(path)
    with pytest.raises(ValueError, match='no sheet "third"'):
        read(path, sheet="third")
    assert load(path, sheet="first")["x"] == list(range(9))
    for name, cell in (("x", "#DIV/0!"), ("g", "#REF!")):
        with pytest.raises(ValueError, match=f'row 11, column "{name}".*--na-values "{cell}"'):
            load(path, [name], sheet="second")
        assert load(path, [name], sheet="second", na_values=cell)[name][-1] is None
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.write(path, "a.xlsx")
    assert load(tmp_path / "a.zip", sheet="first") == load(path, sheet="first")


@pytest.mark.parametrize("cell", ["1,100", "1,100 €", "0,05"])
def test_a_number_that_a_sheet_has_as_text_with_a_comma_is_refused(tmp_path, load, cell):
    workbook(path := tmp_path / "a.xlsx", only=[["x", "y"], [1.5, 1], [2.5, 2], [cell, 3]])
    with pytest.raises(ValueError, match=r'row 4, column "x".*Store it as a number'):
        load(path)


def test_an_update_tells_a_workbooks_sheets_apart(tmp_path):
    halves = [[list(ROWS), *ROWS[k::2].to_numpy().tolist()] for k in (0, 1)]
    workbook(path := tmp_path / "a.xlsx", first=halves[0], second=halves[1])
    model = GLM(cov_type="model").fit(read(path, sheet="first"), "y")
    assert_allclose(model.partial_fit(read(path, sheet="second")).coef_, GLM().fit(ROWS, "y").coef_)


@pytest.mark.parametrize(
    ("name", "module", "extra"),
    [("a.xlsx", "python_calamine", "excel"), ("a.dta", "pyreadstat", "stata")],
)
def test_a_missing_library_is_named(tmp_path, monkeypatch, name, module, extra):
    SAVERS[name](ROWS[:3], tmp_path / name)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ValueError, match=rf"parerm\[{extra}\]"):
        read(tmp_path / name)


def test_no_formats_library_is_imported_for_another(write):
    heavy = {"pyiceberg", "python_calamine", "pyreadstat", "pyarrow.orc", "pyarrow.json", "polars"}
    script = f"import parerm, sys; parerm.read(sys.argv[1]); print({heavy} & {{*sys.modules}})"
    assert subprocess.check_output([sys.executable, "-c", script, write("x\n1\n")]) == b"set()\n"
