"""Exports of surveys, instruments, ledgers and other programs."""

import sqlite3

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset
import pytest
import scipy.io

from parerm import GLM, read

FRAME = pd.DataFrame({"x": np.arange(40) / 4, "y": np.arange(40) % 7})
ANSWERS = "".join(f"R_{k},{('Agree', 'No')[k % 2]},{'abc'[k % 3]},{k % 5}\n" for k in range(40))
QUESTIONS = 'Response ID,"Do you agree,\non the whole?",Which letter do you like?,How many?\n'
IDS = ",".join(f'"{{""ImportId"":""QID{k}""}}"' for k in range(4)) + "\n"


def without_last_column(text):
    return pd.read_csv(pa.BufferReader(text.encode())).iloc[:, :-1].to_csv(index=False)


@pytest.mark.parametrize(
    ("text", "n_lines"),
    [
        ("id,q1,q2,q3\n" + QUESTIONS + IDS + ANSWERS, 4),
        (without_last_column("id,q1,q2,q3\n" + QUESTIONS + IDS + ANSWERS), 4),
        ("id,q1,q2,q3\n,,-,kg\n" + ANSWERS, 2),
        ("x,y\nm/s,°C\n" + FRAME.to_csv(index=False, header=False), 2),
        (
            "Logger 7\n\nx;y\n[kg];[kg]\nAvg;Max\n"
            + FRAME.to_csv(sep=";", index=False, header=False),
            5,
        ),
    ],
    ids=["survey", "survey of words", "one unit", "units", "title and two rows"],
)
def test_further_rows_of_a_header(write, load, text, n_lines):
    path = write(text)
    with pytest.raises(ValueError, match=f"header seems to go on.*skip_rows={n_lines} "):
        read(path)
    width = len(text.splitlines()[-1].replace(";", ",").split(","))
    assert len(load(path, skip_rows=n_lines, names=list("abcd"[:width]))["a"]) == 40


def test_a_first_row_of_data_is_no_header(write, load):
    rows = FRAME.to_csv(index=False, header=False)
    assert load(write(f"x,y\nlost,lost\n{rows}"), na_values="lost")["x"][:2] == [None, 0]
    assert load(write(f"x,y\n1.5,lost\n{rows}"), ["x"])["x"][:2] == [1.5, 0]
    assert (
        len(
            load(write(f"id,q1,q2,q3\nR,Neither agree nor disagree,a,lost\n{ANSWERS}"), ["q1"])[
                "q1"
            ]
        )
        == 41
    )
    with pytest.raises(ValueError, match=r'row 2, column "y".*na_values.*skip_rows='):
        load(write(f"x,y\n1.5,lost\n{rows}"))


@pytest.mark.parametrize(
    "comments",
    [
        "# one\n# and two\n",
        "# run 7\n#\n# made by me, today; really\n\n",
        "#a b\n#c d\n#e f\n",
        "# a, b, c\n" * 300,
        "Station 7, north\nHourly means of the year\n",
    ],
    ids=range(5),
)
def test_comments_above_aligned_columns(write, load, comments):
    assert load(write(comments + FRAME.to_string(index=False))) == FRAME.to_dict("list")


def test_the_header_that_numpy_writes(tmp_path, load):
    np.savetxt(tmp_path / "a.txt", FRAME, fmt="%8.2f", header="Run 7, as measured\nx y")
    assert load(tmp_path / "a.txt") == FRAME.to_dict("list")


@pytest.mark.parametrize(
    ("cells", "amounts"),
    [
        (["$16,185.00", "($4,533.75)", "$0.50", "12"], [16185, -4533.75, 0.5, 12]),
        ([" $ (4,533.75)", " $ -   ", "-$5.00", "$-6", ""], [-4533.75, 0, -5, -6, None]),
        (["$950", "$1,234", "($2,000)"], [950, 1234, -2000]),
        (["1.234,50 €", "-3,00\u00a0€", "(7,25 €)"], [1234.5, -3, -7.25]),
        (["R$ 1.234,50", "R$ 2,00"], [1234.5, 2]),
        (["£5", "£6"], [5, 6]),
        (["1.200,50-", "3,00"], [-1200.5, 3]),
        (["1,200.00", "(300.50)"], [1200, -300.5]),
    ],
)
def test_amounts(write, load, cells, amounts):
    assert load(write("k\tv\n" + "".join(f"a\t{cell}\n" for cell in cells)))["v"] == amounts


def test_amounts_that_are_not_guessed_at(write, load, tmp_path):
    for cells, problem in [
        (["$5", "$6", "€7"], r'row 4.*"€7", but other amounts are in \$'),
        (["1,659 €", "1,702 €"], "may be 1659 or a fraction"),
        (["$5", "$6", "5$5"], 'found "5[$]5"'),
        (["(-5)", "$6"], r'found "\(-5\)"'),
    ]:
        with pytest.raises(ValueError, match=problem):
            load(write("k\tv\n" + "".join(f"a\t{cell}\n" for cell in cells)))
    with pytest.warns(UserWarning, match="all in brackets"):
        read(write("k,v\na,(1)\nb,(2)\n"))
    write("k,v\na,$5\n")
    write("k,v\na,£5\n", "more.csv")
    with pytest.raises(ValueError, match=r'more.csv, row 2.*"£5"'):
        load(tmp_path)
    assert load(tmp_path, text="v")["v"] == ["$5", "£5"]


@pytest.mark.parametrize(
    ("typed", "meant"), [("store", "STORE"), ("UNIT_PRICE", "Unit price"), ("colum77", "column77")]
)
def test_the_likely_column_is_named(typed, meant):
    columns = [*(f"column{k}" for k in range(1000)), "stove", "STORE", "Unit price"]
    with pytest.raises(ValueError, match=f'Did you mean "{meant}"'):
        GLM().fit(pd.DataFrame(np.eye(2, len(columns)), columns=columns), typed)


def duckdb_file(path):
    with duckdb.connect(str(path)) as connection:
        connection.from_df(FRAME).create("rows")


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("pickle", FRAME.to_pickle),
        ("DuckDB", duckdb_file),
        ("MATLAB", lambda path: scipy.io.savemat(path, FRAME.to_dict("list"))),
    ],
)
def test_other_formats_are_named(tmp_path, name, save):
    save(tmp_path / "rows.bin")
    with pytest.raises(ValueError, match=f"this is an? {name}.*CSV or Parquet"):
        read(tmp_path / "rows.bin")


@pytest.mark.parametrize(
    ("make", "remedy"),
    [
        (lambda: sqlite3.connect(":memory:").execute("select 1"), "cursor.*read_sql"),
        (lambda: duckdb.connect().execute("select 1"), "cursor.*read_sql"),
        (FRAME.itertuples, "Collect its rows"),
        (lambda: FRAME.to_dict("records"), "pandas.DataFrame"),
    ],
)
def test_sources_of_rows_that_are_no_tables(make, remedy):
    with pytest.raises(TypeError, match=remedy):
        GLM().fit(make(), "y")


@pytest.mark.parametrize("second", ["Gender,Region,Satisfied", ",Response,Response"])
def test_a_second_header_of_short_words(write, second):
    rows = "".join(
        f"{'MF'[i % 2]},{['North', 'South'][i % 3 > 0]},{i % 5 > 2}y\n" for i in range(40)
    )
    with pytest.raises(ValueError, match="skip_rows=2"):
        read(write(f"Q1,Q2,Q3\n{second}\n{rows}"))


def test_rare_levels_beside_a_number_are_data(write, load):
    rows = "".join(f"{['US', 'FR'][i % 2]},{['ok', 'no'][i % 3 > 1]},{i}\n" for i in range(40))
    path = write(f"country,status,y\nUnited Kingdom,Pending review,3\n{rows}")
    assert len(load(path)["y"]) == 41


def test_euros_with_a_point_before_three_digits_are_ambiguous(write, load):
    path = write("price,n\n€1.234,1\n€750,2\n€2.500,3\n")
    with pytest.raises(ValueError, match="decimal"):
        load(path)
    assert load(path, thousands=".")["price"] == [1234, 750, 2500]


def test_comments_after_a_percent_sign(write, load):
    rows = "".join(f"{i}  {i}.5  3\n" for i in range(40))
    assert load(write(f"% first line\n% more text is here\nx  y  z\n{rows}"))["y"][:2] == [0.5, 1.5]
