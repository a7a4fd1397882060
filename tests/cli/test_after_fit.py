"""``parerm effects``, ``score --by``, ``predict --intervals`` and ``--plot``."""

import csv
import io
import json
import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

from parerm import GLM
from parerm._cli import main
from tests.inference.test_effects import ROWS


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ROWS.assign(z=ROWS.k, time=ROWS.years).to_csv("rows.csv", index=False)
    model = GLM("poisson", formula="count ~ x * g + flag")
    model.fit(ROWS, sample_weight="w", exposure="years").save("m.json")
    return model


def run(command, status=0):
    result = CliRunner().invoke(main, shlex.split(command), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def table_of(command):
    return pd.read_csv(io.StringIO(run(command).stdout))


def test_effects_are_those_of_the_method(model, cluster):
    command = (
        "effects m.json rows.csv --columns x,g --by z --level 0.9 --exposure time --format csv"
    )
    expected = model.marginal_effects(ROWS, ["x", "g"], by="k", level=0.9)
    for where in ("", f"--scheduler {cluster.scheduler_address}"):
        found = table_of(f"{command} {where}").set_index(["column z", "term"])
        assert found.index.tolist() == expected.index.tolist()
        np.testing.assert_allclose(found, expected, rtol=1e-8)
    assert 'over 900 rows weighted by "w"' in run("effects m.json rows.csv").stderr


def test_average_predictions(model):
    result = run("effects m.json rows.csv --at x=2,3.5 --at flag=true --at g=c --format json")
    found = pd.DataFrame(json.loads(result.stdout)["terms"]).set_index(["x", "flag", "g"])
    expected = model.average_prediction(ROWS, at={"x": [2, 3.5], "flag": True, "g": "c"})
    pd.testing.assert_frame_equal(found, expected)
    found = table_of("effects m.json rows.csv --predictions --weights k --format csv")
    assert found.estimate.item() == pytest.approx(np.average(model.predict(ROWS), weights=ROWS.k))


def test_score_by_a_column(model):
    expected = model.calibration(ROWS, by="g").table
    figures = json.loads(run("score m.json rows.csv --by g --format json").stdout)
    pd.testing.assert_frame_equal(pd.DataFrame(figures.pop("calibration")).set_index("g"), expected)
    assert figures == json.loads(run("score m.json rows.csv --format json").stdout)
    assert table_of("score m.json rows.csv --n-bins 4 --format csv").bin.tolist() == [1, 2, 3, 4]


def test_predict_with_intervals(model):
    found = table_of("predict m.json rows.csv --keep g --intervals --level 0.8")
    assert found.columns.tolist() == ["g", "prediction", "ci_lower", "ci_upper"]
    np.testing.assert_allclose(found.iloc[:, 1:], model.mean_interval(ROWS, 0.8))


@pytest.mark.parametrize(
    "command",
    [
        "effects m.json rows.csv",
        "score m.json rows.csv",
        "score m.json rows.csv --by k",
        "summary m.json",
    ],
)
def test_plot_writes_a_figure_or_refuses_before_any_result(command):
    run(f"{command} --plot a.png")
    assert Path("a.png").read_bytes().startswith(b"\x89PNG")
    refused = run(f"{command} --plot absent/a.png", status=2)
    assert ("no folder" in refused.stderr, refused.stdout) == (True, "")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("effects m.json rows.csv --at x", "expected COLUMN=A,B"),
        ("effects m.json rows.csv --at x=many", "a finite number is needed"),
        ("effects m.json rows.csv --at x=1 --columns g", "--columns is for effects"),
        ("effects m.json rows.csv --where 'x > 9'", "no complete rows"),
        ("score m.json rows.csv --by absent", 'no column "absent"'),
        ("score m.json rows.csv --level 0.9", "--level needs"),
        ("predict m.json rows.csv --level 0.9", "--level needs --intervals"),
        ("predict classes.json rows.csv --intervals", "--intervals is for one mean a row"),
    ],
)
def test_bad_flags_are_named(command, message):
    GLM("multinomial", formula="pick ~ x").fit(ROWS).save("classes.json")
    assert message in run(command, status=2).stderr


def test_score_says_what_its_calibration_leaves_out_or_ignores():
    ROWS.assign(region=ROWS.g.where(ROWS.index >= 30)).to_csv("gaps.csv", index=False)
    assert "leaves out 30 incomplete rows" in run("score m.json gaps.csv --by region").stderr
    assert "--n-bins has no effect" in run("score m.json rows.csv --by k --n-bins 2").stderr
    notes = run("score m.json rows.csv --by u --n-bins 2").stderr
    assert "leaves out" not in notes
    assert "no effect" not in notes


@pytest.mark.parametrize("command", ["score", "effects --predictions"])
@pytest.mark.parametrize(
    ("values", "labels"),
    [
        (ROWS.k + 2012, ["2013", "2014", "2015"]),
        (ROWS.k / 100 + 1234.5, ["1234.51", "1234.52", "1234.53"]),
        (ROWS.flag, ["False", "True"]),
        (pd.to_datetime(ROWS.k, unit="D"), ["1970-01-02", "1970-01-03", "1970-01-04"]),
    ],
)
def test_groups_are_printed_by_their_names(command, values, labels):
    ROWS.assign(group=values).to_parquet("groups.parquet")
    lines = run(f"{command} m.json groups.parquet --by group").stdout.splitlines()
    assert [line.split("  ")[0] for line in lines[-len(labels) :]] == labels


@pytest.mark.parametrize("name", ["=g", "@g", "+g", "a;=g"])
def test_names_stay_text_in_every_csv(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    rows = {name: [name, "b"] * 20, "y": [name, name, "c", "c", "d"] * 8}
    pd.DataFrame(rows).to_parquet("d.parquet")
    fit = ["fit", "d.parquet", "--target", "y", "--family", "multinomial", "--output", "m.json"]
    for line in (
        [*fit, "--format", "csv"],
        ["effects", "m.json", "d.parquet", "--by", name, "--format", "csv"],
        ["score", "m.json", "d.parquet", "--by", name, "--format", "csv"],
        ["predict", "m.json", "d.parquet", "--keep", name],
    ):
        text = CliRunner().invoke(main, line).stdout
        assert "g" in text
        cells = [cell for row in csv.reader(io.StringIO(text)) for cell in row]
        assert not [cell for cell in cells if re.match(r"\s*[-+=@]g", cell)]
        assert ";" not in re.sub('"[^"]*"', "", text)
