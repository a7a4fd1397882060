import errno
import io
import itertools
import json
import os
import pty
import re
import subprocess
import sys

import pandas as pd
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose

import parerm
from parerm import GLM
from parerm._cli import main
from tests.support import dummies, make_table, pooled


@pytest.fixture(scope="module")
def table():
    return make_table().replace({"y": {0: "no", 1: "yes"}}).astype({"y": str})


@pytest.fixture
def path(table, tmp_path):
    table.to_parquet(tmp_path / "rows.parquet")
    return tmp_path / "rows.parquet"


def fit(path, flags):
    return CliRunner().invoke(main, ["fit", str(path), *flags.split()], catch_exceptions=False)


def estimates(result):
    assert result.exit_code == 0, result.stderr
    return pd.DataFrame(json.loads(result.stdout)["terms"]).set_index("term").astype(float)


BINOMIAL = "--target y --family binomial --format json"


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_files_with_every_type_of_column(table, tmp_path, suffix):
    for k, part in enumerate((table[:600], table[600:])):
        getattr(part, f"to_{suffix}")(tmp_path / f"part-{k}.{suffix}", index=False)
    flags = f"{tmp_path}/part-1.{suffix} {BINOMIAL} --shards 3 --cov-type HC0"
    result = fit(tmp_path / f"part-0.{suffix}", flags)
    expected = pooled(dummies(table), table.y == "yes")
    assert_allclose(estimates(result).estimate, expected.coef, rtol=1e-8)
    assert_allclose(estimates(result).std_error, expected.errors, rtol=1e-8)
    assert json.loads(result.stdout)["report"]["n_shards"] == 3
    assert "Numbers:  size, count, flag\nFactors:  colour" in result.stderr


@pytest.mark.parametrize("is_all_full", [False, True])
def test_a_fit_that_cannot_be_saved_is_not_lost(tmp_path, monkeypatch, is_all_full):
    def full(_):
        if is_all_full or next(attempts) == 0:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    attempts = itertools.count()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "fsync", full)
    (tmp_path / "d.csv").write_text("x,y\n" + "0,1\n1,4\n0,3\n1,6\n" * 10)
    result = CliRunner().invoke(main, ["fit", "d.csv", "--target", "y", "--output", "m.json"])
    assert result.exit_code == 2
    assert re.search(r"x +3.0000", result.stdout)
    assert "could not be saved to m.json: No space left" in result.stderr
    rescued = re.findall(r"saved to (\S+) instead", result.stderr)
    assert [parerm.load(path).coef_[0] for path in rescued] == pytest.approx(
        [3] * (not is_all_full)
    )


def test_flags_reach_the_estimator(table, path):
    flags = "--features colour,flag --weights count --offset size --alpha 0.01 --drop-first"
    flags += " --reference colour=red --categorical flag --level 0.8 --exponentiate --no-intercept"
    model = GLM("binomial", alpha=0.01, drop_first=True, reference={"colour": "red"})
    model.set_params(categorical=["flag"], fit_intercept=False)
    expected = model.fit(table, "y", "count", offset="size").coef_table(0.8, exponentiate=True)
    pd.testing.assert_frame_equal(estimates(fit(path, f"{BINOMIAL} {flags}")), expected)


def test_every_parameter_has_a_flag():
    flags = {option.name for option in main.commands["fit"].params}
    assert set(GLM().get_params()) <= flags


def test_the_positive_class_may_be_chosen(path):
    usual, flipped = (estimates(fit(path, f"{BINOMIAL} {f}")) for f in ("", "--positive no"))
    assert_allclose(flipped.estimate, -usual.estimate)


def test_the_three_formats_agree(path):
    expected = estimates(fit(path, BINOMIAL))
    as_csv = fit(path, BINOMIAL.replace("json", "csv")).stdout
    assert_allclose(pd.read_csv(io.StringIO(as_csv), index_col="term"), expected)
    line = next(
        x for x in fit(path, BINOMIAL.replace("json", "table")).stdout.splitlines() if "[red]" in x
    )
    printed = pd.Series(line.split()[1:], expected.columns)
    assert expected.loc["colour[red]", "p_value"] < 1e-4
    assert printed.pop("p_value") == "<0.0001"
    assert_allclose(printed.astype(float), expected.loc["colour[red]", printed.index], rtol=1e-4)
    assert estimates(fit(path, f"{BINOMIAL} --cov-type none")).std_error.isna().all()


def test_incomplete_rows_are_dropped_and_counted(table, path):
    table.assign(size=table["size"].mask(table.index < 3)).to_parquet(path)
    assert json.loads(fit(path, BINOMIAL).stdout)["report"]["missing_by_column"] == {"size": 3}
    assert fit(path, f"{BINOMIAL} --missing raise").exit_code == 2


@pytest.mark.filterwarnings("default")
def test_a_fit_that_did_not_converge_prints_its_result_and_exits_with_1(path):
    result = fit(path, f"{BINOMIAL} --max-iter 1")
    assert result.exit_code == 1
    assert json.loads(result.stdout)["report"]["converged"] is False
    assert "Warning: The fit did not converge" in result.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--family binomial", "--target"),
        ("--target yy", 'Did you mean "y"?'),
        ("--target y", "--family binomial"),
        ("--target colour --family binomial", '"blue", "green", "red"'),
        ("--target size --positive 1", "--positive"),
        (f"{BINOMIAL} --positive maybe", '"maybe" is not among'),
        (f"{BINOMIAL} --features size,y", "cannot be a feature"),
        (f"{BINOMIAL} --exclude sise", 'Did you mean "size"?'),
        (f"{BINOMIAL} --features size --exclude flag", "not both"),
        (f"{BINOMIAL} --reference colour", "COLUMN=LEVEL"),
        (f"{BINOMIAL} --method best", "method must be one of"),
        (f"{BINOMIAL} --workers 2 --scheduler tcp://127.0.0.1:1", "not both"),
        (f"absent.parquet {BINOMIAL}", "absent.parquet"),
    ],
)
def test_bad_input_exits_with_2(path, flags, message):
    result = fit(path, flags)
    assert result.exit_code == 2
    assert message in result.stderr
    assert not result.stdout


def test_workers_and_a_scheduler_give_the_threads_answer(path, cluster):
    expected = estimates(fit(path, f"{BINOMIAL} --shards 3"))
    for where in ("--workers 2", f"--scheduler {cluster.scheduler_address}"):
        assert estimates(fit(path, f"{BINOMIAL} --shards 3 {where}")).equals(expected)


def test_a_terminal_gets_a_progress_bar(path):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "parerm", "fit", str(path), *BINOMIAL.split()]
    environment = {**os.environ, "TERM": "xterm"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=theirs, env=environment) as run:
        shown = b""
        while b"Round" not in shown and run.poll() is None:
            shown += os.read(ours, 4096)
        assert json.loads(run.stdout.read())["report"]["converged"]
    os.close(theirs)
    os.close(ours)
    assert b"Round" in shown


def test_help_needs_neither_dask_nor_scikit_learn():
    command = [sys.executable, "-X", "importtime", "-m", "parerm", "fit", "--help"]
    run = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert "--target" in run.stdout
    assert "click" in imported
    assert not imported & {"dask", "sklearn", "numpy", "pandas"}


def test_a_small_fit_needs_no_scikit_learn_and_saves_an_ordinary_model(path, tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "parerm", "fit", path, "--target", "y"]
    command += ["--family", "binomial", "--output", tmp_path / "model.json"]
    run = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert "pandas" in imported
    slow = ("sklearn", "scipy.stats", "scipy.optimize", "distributed")
    assert not [name for name in imported if name.startswith(slow)]
    assert type(parerm.load(tmp_path / "model.json")) is GLM


def test_a_saved_row_index_is_left_out(table, path, tmp_path):
    table.to_csv(tmp_path / "indexed.csv")
    expected = estimates(fit(path, BINOMIAL))
    assert_allclose(estimates(fit(tmp_path / "indexed.csv", BINOMIAL)), expected, rtol=1e-8)
    for model in (GLM("binomial"), GLM("binomial", formula="~ .")):
        found = model.fit(parerm.read(tmp_path / "indexed.csv"), "y").coef_table()
        assert_allclose(found.estimate, expected.estimate, rtol=1e-8)


@pytest.mark.filterwarnings("default")
@pytest.mark.parametrize("flag", ["--categorical k", "--clusters k"])
def test_codes_that_read_as_one_number_are_not_merged_silently(table, tmp_path, flag):
    table.assign(k=["1.1", "1.10", "2", "2.0", "3"] * 300).to_csv(tmp_path / "k.csv", index=False)
    assert 'some of "1.1", "1.10" the same' in fit(tmp_path / "k.csv", f"{BINOMIAL} {flag}").stderr
    assert "the same label" not in fit(tmp_path / "k.csv", f"{BINOMIAL} {flag} --text k").stderr


def test_a_rate_model_takes_its_exposure_under_another_name(table, path, tmp_path):
    table.assign(years=1.0 + table.index % 4).to_parquet(path)
    model, renamed = str(tmp_path / "model.json"), str(tmp_path / "renamed.parquet")
    fit(
        path, f"--target count --family poisson --features colour --exposure years --output {model}"
    )
    pd.read_parquet(path).rename(columns={"years": "time"}).to_parquet(renamed)

    def predict(*flags):
        return CliRunner().invoke(main, ["predict", model, renamed, *flags])

    predicted = pd.read_csv(io.StringIO(predict("--exposure", "time").stdout)).prediction
    assert predicted.sum() == pytest.approx(table["count"].sum())
    assert "--exposure" in predict().stderr
    assert "Did you mean --exposure" in predict("--offset", "time").stderr
