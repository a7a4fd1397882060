"""Nothing that is typed is ignored, and no row of the input is."""

import json
import os
import signal
import subprocess
import sys

import pytest
from click.testing import CliRunner

import parerm
from parerm._cli import main
from parerm._files import delimited

FIT = "fit rows.csv --formula y~x --cov-type none"


@pytest.fixture(autouse=True)
def rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.csv").write_text("x,y\n" + "".join(f"{k},{k * k}\n" for k in range(20)))


def run(command, *more):
    return CliRunner().invoke(main, [*command.split(), *more])


def test_repeated_filters_all_apply_and_are_shown():
    result = run(f"{FIT} --format json", "--where", "x < 3 or x > 14", "--where", "x > 0")
    assert json.loads(result.stdout)["report"]["n_rows"] == 7
    assert "Where:    (x < 3 or x > 14) and (x > 0)" in result.stderr


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"{FIT} --weights x --weights y", "--weights is given 2 times. Give it once"),
        (f"{FIT} --alpha 1 --alpha=2", "--alpha is given 2 times"),
        (f"{FIT} --default-na --no-default-na", "--default-na/--no-default-na is given 2 times"),
        (f"{FIT} --reference x=1 --reference x=2", "'x' is given 2 times"),
        ("predict m.json rows.csv --output a.csv --output b.csv", "--output is given 2 times"),
        ("compare rows.csv --target x --target y", "--target is given 2 times"),
    ],
)
def test_other_repeated_flags_are_refused(command, message):
    result = run(command)
    assert result.exit_code == 2
    assert message in result.stderr


def test_predict_writes_a_row_for_a_row_of_bare_delimiters(tmp_path):
    run(f"{FIT} --output m.json")
    (tmp_path / "new.csv").write_text('k,x,y\n,,\na,1,0\n\n , \n"","",""\nb,2,0\n,,')
    lines = run("predict m.json new.csv --keep k").stdout.splitlines()[1:]
    assert [line[0] for line in lines] == [",", "a", ",", ",", "b", ","]
    model, table = parerm.load("m.json"), parerm.read("new.csv")
    assert len(model.predict(table).compute()) == 6
    assert model.set_params(missing="raise").fit(parerm.read("new.csv")).report_.n_rows == 2


def test_predict_on_a_cluster_gives_the_same_rows(cluster, monkeypatch):
    monkeypatch.setattr(delimited, "PIECE_BYTES", 12)
    run(f"{FIT} --output m.json")
    here = run("predict m.json rows.csv --keep x").stdout
    assert len(here.splitlines()) == 21
    there = run(f"predict m.json rows.csv --keep x --scheduler {cluster.scheduler_address}")
    assert there.stdout == here


@pytest.mark.skipif(sys.platform == "win32", reason="it has no process groups")
def test_ctrl_c_under_workers_gives_one_line_and_status_130(tmp_path):
    os.mkfifo(tmp_path / "m.json")
    command = [sys.executable, "-m", "parerm", "score", "m.json", "rows.csv", "--workers", "2"]
    process = subprocess.Popen(
        command,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    with open(tmp_path / "m.json", "w"):  # which waits until the workers are up
        os.killpg(process.pid, signal.SIGINT)
        _, errors = process.communicate(timeout=60)
    assert (process.returncode, errors) == (130, "Interrupted.\n")
