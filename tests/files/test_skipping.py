"""A filter skips files and row groups, and keeps the rows that filtering each of them would."""

import datetime as dt
import random
from collections import Counter
from dataclasses import replace
from decimal import Decimal

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner
from deltalake import DeltaTable, write_deltalake
from numpy.testing import assert_allclose

from parerm import GLM, read
from parerm._cli import main
from parerm._expression import Expression
from parerm._files import listing
from parerm._files.file_source import FileSource

NAN, LONG = float("nan"), "p" * 70
# Around the end of summer time in New York, when 01:30 came twice.
TIMES = [
    dt.datetime(2024, 11, 3, 4, 59, 59, 999_400, dt.UTC) + dt.timedelta(microseconds=step)
    for step in (0, 300, 600, 1800 * 10**6, 3600 * 10**6 + 600, 5400 * 10**6, 9 * 10**11)
]
CLOCKS = ["2024-11-03 04:59:59.9996", "2024-11-03 05:00", "2024-11-03 01:30", "2024-11-03 01:00"]
DAYS = ["2023-12-31", "2024-01-01", "2024-01-02", "2024-02-01"]
# Each column's type, its values in their stored order, and constants to compare it with.
COLUMNS = {
    "i": (pa.int32(), [-2, 0, 1, 2, 2**24 + 1], [-2, 0, 0.5, 1, 2, 2**24, 2**24 + 1, 10**30]),
    "big": (pa.int64(), [2**53 - 1, 2**53, 2**53 + 1, 2**62], [2**53, 2**53 + 1, 2.0**53, 2**62]),
    "u": (pa.uint32(), [0, 7, 2**31, 2**32 - 1], [-1, 7, 2**31, 2**32 - 1]),
    "f": (
        pa.float64(),
        [-np.inf, -0.0, 0.1, 0.1000000001, float(np.float32(0.1)), 2.0, np.inf, NAN],
        [0, 0.1, 0.1000000005, 2, "1e999", "1 / 10"],
    ),
    "s": (pa.float32(), [-1.0, 0.1, 0.7, 3e10, NAN], [0.1, 0.7, 0.69999999, 3e10, -1]),
    "d": (
        pa.decimal128(9, 2),
        [Decimal(v) for v in ("-1.00", "0.10", "0.29", "3")],
        [0.1, 0.29, 3],
    ),
    "b": (pa.bool_(), [False, True], ["true", "false", 1]),
    "w": (
        pa.string(),
        ["", "0.1", "0.10000000149011612", "UK", "U\u212a", "e\u0301", "f", LONG, LONG + "z", "é"],
        [repr(text) for text in ("", "0.1", "UK", "é", "f", "g", LONG, LONG + "z")],
    ),
    "iso": (
        pa.string(),
        [DAYS[0], "2023-12-31T23:00:00-01:00", DAYS[1], "2024-01-02 00:00:00", "2024-03-01"],
        [repr(day) for day in DAYS],
    ),
    "day": (
        pa.date32(),
        [dt.date.fromisoformat(day) for day in DAYS],
        [repr(day) for day in (*DAYS, "2024-01-01 12:00", "2024-01")],
    ),
    "t": (pa.timestamp("us", "UTC"), TIMES, [repr(t) for t in (*CLOCKS, "2024-11-03T01:00-04:00")]),
    "ny": (pa.timestamp("ns", "America/New_York"), TIMES, [repr(clock) for clock in CLOCKS]),
}
KEYS = {
    "k": (pa.int64(), [1, 2, 10], [1, 2, 2.5, 10]),
    "c": (pa.string(), ["a", "b c"], ["'a'", "'b c'", "'z'"]),
    "on": (pa.date32(), COLUMNS["day"][1][:3], [repr(day) for day in DAYS]),
}
ORDERS = ["<", "<=", ">", ">=", "==", "!="]


def some_rows(rng, columns, first):
    """A few rows, each of whose columns has a narrow range and perhaps gaps."""
    n_rows, arrays = rng.randint(1, 3), {}
    for name, (type_, values, _) in columns.items():
        start = rng.randrange(len(values))
        pool = values[start : start + rng.randint(1, 3)]
        pool = rng.choice([pool] * 5 + [[*pool, None], [None]]) if name != "big" else pool
        arrays[name] = pa.array(rng.choices(pool, k=n_rows), type_)
    return pa.table({"row": range(first, first + n_rows), **arrays})


def condition(rng, columns, depth=0):
    if depth < 2 and rng.random() < 0.45:
        a, b = (condition(rng, columns, depth + 1) for _ in "ab")
        return rng.choice([f"({a}) and ({b})", f"({a}) or ({b})", f"not ({a})"])
    name = rng.choice(list(columns))
    a, b = rng.choices(columns[name][2], k=2)
    test = rng.choice(ORDERS[4:] if name in ("w", "c") else ORDERS)
    forms = [f"{name} {test} {a}"] * 3 + [f"{a} {test} {name}", f"isna({name})", f"notna({name})"]
    if "/" not in f"{a}{b}":
        forms += [f"{name} in [{a}, {b}]", f"{name} not in [{a}, {b}]"]
    if name not in ("w", "c"):
        forms.append(f"{a} <= {name} < {b}")
    special = {"b": ["b"], "k": ["k % 2 == 0", "k > i", "log(k - 2) > 0"], "i": ["sqrt(i) < 2"]}
    return rng.choice(forms + special.get(name, []))


def kept_rows(table):
    try:
        return sorted(row for piece in table._pieces(["row"]) for row in piece.load()["row"])
    except ValueError as error:
        assert "has no value" in str(error)  # noqa: PT017
        return "undefined"


def as_parquet(rng, folder):
    first = 0
    for number in range(5):
        keys = {name: rng.choice([*values, None]) for name, (_, values, _) in KEYS.items()}
        parts = (f"{k}={'__HIVE_DEFAULT_PARTITION__' if v is None else v}" for k, v in keys.items())
        (path := folder.joinpath(*parts, f"{number}.parquet")).parent.mkdir(0o700, True, True)
        groups = [some_rows(rng, COLUMNS, first + 3 * k) for k in range(rng.randint(1, 4))]
        with pq.ParquetWriter(path, groups[0].schema, write_statistics=number != 4) as writer:
            for group in groups:
                writer.write_table(group)
        first += 12
    return COLUMNS | KEYS


def as_delta(rng, folder):
    columns = {name: own for name, own in COLUMNS.items() if name not in ("u", "ny")} | KEYS
    for k in range(4):
        write_deltalake(folder, some_rows(rng, columns, 3 * k), mode="append", partition_by=[*KEYS])
    return columns


def as_iceberg(rng, folder):
    from pyiceberg import transforms as by
    from pyiceberg.catalog.sql import SqlCatalog

    columns = {name: own for name, own in COLUMNS.items() if name not in ("u", "ny")} | KEYS
    groups = [some_rows(rng, columns, 3 * k) for k in range(4)]
    catalog = SqlCatalog("c", uri="sqlite://", warehouse=folder.as_uri())
    catalog.create_namespace("n")
    # Without statistics, only the hidden partitions tell.
    bare = {f"write.metadata.metrics.column.{name}": "none" for name in ("t", "day", "i", "w")}
    table = catalog.create_table("n.t", groups[0].schema, properties=rng.choice([bare, {}]))
    with table.update_spec() as spec:
        spec.add_identity("k").add_identity("on").add_field("t", by.HourTransform())
        spec.add_field("day", rng.choice([by.MonthTransform(), by.YearTransform()]))
        spec.add_field("i", rng.choice([by.BucketTransform(3), by.TruncateTransform(2)]))
        spec.add_field("w", rng.choice([by.BucketTransform(3), by.TruncateTransform(1)]))
    for group in groups:
        table.append(group)
    catalog.close()
    return columns


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("write", [as_parquet, as_delta, as_iceberg])
def test_skipping_keeps_the_rows_that_filtering_does(tmp_path, write, seed):
    rng = random.Random(seed)
    columns = write(rng, tmp_path)
    whole, verdicts = read(tmp_path), Counter()
    for _ in range(60 if write is as_parquet else 25):
        where = condition(rng, columns)
        table = read(tmp_path, where=where)
        assert kept_rows(table) == kept_rows(replace(whole, _where=Expression(where))), where
        verdicts.update(
            [*(file.source.keeps for file in table._files), *["none"] * len(table._skipped)]
        )
    assert min(verdicts["none"], verdicts["all"]) > 10


@pytest.fixture
def opened(monkeypatch):
    """The names of the files that are opened."""
    names, open_raw = set(), FileSource._open_raw
    monkeypatch.setattr(FileSource, "_open_raw", lambda s: names.add(s.name) or open_raw(s))
    return names


def by_year(folder, suffix="parquet", years=(2022, 2023, 2024)):
    """Only the last two years have z."""
    frames = []
    for year in years:
        rng = np.random.default_rng(year)
        frame = pd.DataFrame({"x": rng.normal(size=40), "z": rng.normal(size=40)})
        frame["y"] = frame.x - frame.z + rng.normal(size=40)
        (path := folder / f"year={year}" / f"rows.{suffix}").parent.mkdir(parents=True)
        getattr(frame.drop(columns="z" if year == 2022 else []), f"to_{suffix}")(path, index=False)
        frames.append(frame.assign(year=year))
    return pd.concat(frames)


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_a_partition_that_is_ruled_out_is_never_opened(tmp_path, opened, suffix, anywhere):
    rows = by_year(tmp_path, suffix).query("year > 2022 and z < 1")
    table = read(tmp_path, where="year > 2022 and z < 1")
    model = GLM(formula="y ~ x + z + C(year)").fit(table)
    assert opened == {f"year={year}/rows.{suffix}" for year in (2023, 2024)}
    assert table.notes[-1] == "The filter rules out 1 of 3 files."
    expected = GLM(formula="y ~ x + z + C(year)").fit(rows)
    pd.testing.assert_frame_equal(model.coef_table(), expected.coef_table())
    assert_allclose(model.predict(table).compute(), expected.predict(rows))
    with pytest.raises(ValueError, match=r'year=2022.*no column "z"'):
        GLM().fit(read(tmp_path, where="year != 2023"), "y")


def test_files_whose_names_do_not_tell_are_not_sniffed_either(write, load, monkeypatch):
    for name in ("k=1/a.csv", "k=1/000000_0", "k=1/a.bak", "k=2/b.csv", "k=2/000000_0"):
        folder = write(f"x,y\n{len(name)},0\n", name).parents[1]
    sniffed, read_start = set(), listing._read_start
    monkeypatch.setattr(listing, "_read_start", lambda f, n: sniffed.add(n) or read_start(f, n))
    assert load(folder, ["x"], where="k == 2") == {"x": [12, 9]}
    assert {name.split("/")[-2] for name in sniffed} == {"k=2"}


def test_the_command_skips_too_and_overwrites_no_skipped_file(tmp_path):
    by_year(tmp_path, "csv")
    (old := tmp_path / "year=2022" / "rows.csv").write_bytes(b"PAR1\0 broken")
    command = ["fit", str(tmp_path), "--formula", "y ~ x + z", "--where", "year == 2024"]
    result = CliRunner().invoke(main, command)
    assert (result.exit_code, "rules out 2 of 3 files" in result.output) == (0, True)
    assert "is an input too" in CliRunner().invoke(main, [*command, "--output", str(old)]).output


def test_a_key_has_the_kind_that_all_partitions_give_it(write, load):
    for key in ("01", "2", "A3"):
        folder = write("x\n1\n", f"shop={key}/a.csv").parents[1]
    assert load(folder, where="shop == '01'") == {"x": [1], "shop": ["01"]}
    with pytest.raises(ValueError, match="compares text with numbers"):
        read(folder, where="shop == 1")
    assert load(f"{folder}/shop=[02]*", where="shop == '01'", text="shop")["shop"] == ["01"]


def test_a_filter_that_holds_for_a_whole_file_is_not_evaluated(tmp_path):
    by_year(tmp_path)
    table = read(tmp_path, where="year >= 2023")
    assert [(p.where, list(p.kinds)) for p in table._pieces(["x"])] == [(None, ["x"])]
    assert read(tmp_path, where="year >= 2023 and x > 0")._pieces(["x"])[0].where


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
@pytest.mark.parametrize("where", ["year > 2030", "year > 2022 and x > 100"])
def test_a_filter_that_rules_out_everything(tmp_path, suffix, where):
    model = GLM(formula="y ~ x").fit(by_year(tmp_path, suffix))
    table = read(tmp_path, where=where)
    assert table.columns == ("x", "z", "y", "year")
    for cache in (True, False):
        with pytest.raises(ValueError, match=f'no rows for which "{where}" holds'):
            GLM(cache=cache).fit(table, "y")
    assert model.predict(table).compute().shape == (0,)


def test_row_groups_are_skipped_and_rows_keep_their_numbers(tmp_path):
    rng, path = np.random.default_rng(0), tmp_path / "d.parquet"
    rows = pd.DataFrame({"g": np.arange(4000) // 500, "x": rng.normal(size=4000)})
    rows["y"] = rows.x + rng.normal(size=4000)
    rows.loc[3210, "x"] = np.inf
    rows.to_parquet(path, row_group_size=500)
    table = read(path, ["x", "y"], where="g in [1, 3]")
    assert [segment.groups for segment in table._segments()] == [(1, 3)]
    model, whole = GLM().fit(table, "y"), GLM().fit(read(path, ["x", "y"], "g + 0 in [1, 3]"), "y")
    assert_allclose(model.coef_, whole.coef_)
    assert model.report_.bytes_read < 0.3 * whole.report_.bytes_read
    with pytest.raises(ValueError, match=r"d\.parquet, row 3,211\b"):
        GLM().fit(read(path, ["x", "y"], where="g in [1, 3, 4, 6]"), "y")


def test_a_file_that_its_footer_rules_out_may_lack_a_column(tmp_path, load):
    pq.write_table(pa.table({"day": [1, 2], "code": [5, 6]}), tmp_path / "a.parquet")
    pq.write_table(
        pa.table({"day": [3, 4], "code": ["x", "y"], "z": [0, 1]}), tmp_path / "b.parquet"
    )
    assert load(tmp_path, where="day > 2 and z > 0") == {"day": [4], "code": ["y"], "z": [1]}


def test_statistics_of_numbers_say_nothing_of_their_text(tmp_path, load):
    pq.write_table(pa.table({"n": [9, 10, 100]}), path := tmp_path / "a.parquet")
    assert load(path, where="n == '100'", text="n") == {"n": ["100"]}


def test_files_in_several_zones_are_filtered_in_utc(tmp_path, load):
    for name, zone, day in (("a", "Asia/Tokyo", 1), ("b", "America/New_York", 9)):
        times = pa.array([dt.datetime(2024, 1, day, 2, tzinfo=dt.UTC)], pa.timestamp("us", zone))
        pq.write_table(pa.table({"t": times, name: [day]}), tmp_path / f"{name}.parquet")
    assert len(load(tmp_path, ["t"], where="t >= '2024-01-09'")["t"]) == 1


@pytest.mark.parametrize("writer", ["polars", "duckdb"])
def test_partitions_as_other_programs_write_them(tmp_path, load, opened, writer):
    days = [dt.date(2024, 1, day) for day in (1, 2, 2, 3)]
    rows = pl.DataFrame({"day": days, "g": ["a", "b", "c", "b"], "x": range(4)})
    if writer == "polars":  # whose files hold the keys too
        rows.write_parquet(tmp_path / "t", partition_by=["day", "g"])
    else:
        duckdb.connect().execute(
            f"COPY rows TO '{tmp_path}/t' (FORMAT parquet, PARTITION_BY (day, g))"
        )
    assert load(tmp_path / "t", ["x"], where="day == '2024-01-02' and g != 'c'") == {"x": [1]}
    assert len(opened) == 1


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_a_column_counts_before_a_folder_of_its_name(tmp_path, load, suffix):
    for hour in (1, 2):
        (path := tmp_path / f"hour={hour}" / f"a.{suffix}").parent.mkdir()
        getattr(pd.DataFrame({"hour": [hour, hour + 0.5]}), f"to_{suffix}")(path, index=False)
    assert load(tmp_path, where="hour > 1") == {"hour": [1.5, 2, 2.5]}
    assert load(tmp_path, where="hour <= 2") == {"hour": [1, 1.5, 2]}
    assert load(tmp_path, where="hour == 1.5") == {"hour": [1.5]}


def test_a_delta_log_rules_out_files_that_are_then_not_needed(tmp_path, load, opened):
    for day in range(3):
        times = [dt.datetime(2024, 1, day + 1, 0, 0, 0, micro, dt.UTC) for micro in (0, 900)]
        write_deltalake(tmp_path, pa.table({"t": times, "x": [day, day]}), mode="append")
    for name in pa.table(DeltaTable(tmp_path, version=0).get_add_actions())["path"].to_pylist():
        (tmp_path / name).unlink()
    assert load(tmp_path, ["x"], where="t > '2024-01-03 00:00:00.0005'") == {"x": [2]}
    assert len(opened) == 1


def test_an_update_adds_the_partitions_that_the_fit_skipped(tmp_path):
    rows = by_year(tmp_path, years=(2023, 2024, 2025))
    model = GLM(formula="y ~ x + z", cov_type="model").fit(read(tmp_path, where="year == 2023"))
    model.partial_fit(read(tmp_path, where="year == 2024"))
    with pytest.warns(UserWarning, match="year=2023"):
        model.partial_fit(read(tmp_path, where="year < 2024"))
    model.partial_fit(read(tmp_path))
    assert model.report_.n_rows == 120
    assert_allclose(model.coef_, GLM(formula="y ~ x + z").fit(rows).coef_)
