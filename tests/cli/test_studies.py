import io
import json
import sys

import pandas as pd
import pytest
from click.testing import CliRunner
from distributed import LocalCluster
from numpy.testing import assert_allclose

import parerm
from parerm import GLM
from parerm._cli import main
from tests.support import make_table

MODEL = "--target y --family binomial"
TINY = "--rows 400 --n-features 2 --replicates 5 --shards 1,2"


@pytest.fixture
def path(tmp_path):
    make_table(800).to_parquet(tmp_path / "rows.parquet")
    return tmp_path / "rows.parquet"


def run(line, status=0):
    result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
    assert result.exit_code == status, result.stderr
    return result


def test_compare_as_json_is_the_function(path):
    document = json.loads(run(f"compare {path} {MODEL} --shards 2,3 --format json").stdout)
    found = pd.DataFrame(document["results"])
    expected = parerm.compare(GLM("binomial"), parerm.read(path), "y", n_shards=[2, 3])
    same = ["method", "n_shards", "rounds", "bytes_sent", "distance", "held_out_loss"]
    assert found[same].to_numpy().tolist() == expected.table[same].to_numpy().tolist()
    assert (found.seconds > 0).all()
    assert len(document["paths"]) == len(expected.paths)


def test_compare_as_a_table_with_a_figure_and_a_bar(path, tmp_path):
    flags = f"--method average --methods admm --shards 2 --plot {tmp_path}/f.svg --progress"
    result = run(f"compare {path} {MODEL} {flags}")
    assert [line.split()[0] for line in result.stdout.splitlines()[5:7]] == ["average", "admm"]
    assert "2/2" in result.stderr
    assert "admm, K = 2" in (tmp_path / "f.svg").read_text()


def test_a_failure_is_null_in_json_and_explained_on_standard_error(tmp_path):
    make_table(800).sort_values("y").to_csv(tmp_path / "sorted.csv", index=False)
    result = run(f"compare {tmp_path}/sorted.csv {MODEL} --method average --shards 4 --format json")
    assert json.loads(result.stdout)["results"][0]["distance"] is None
    assert "one label only" in result.stderr


def test_coverage_needs_no_file(tmp_path):
    result = run(f"coverage {TINY} --plot {tmp_path}/f.png --progress")
    assert "the logistic population, 3 terms" in " ".join(result.stdout.split())
    assert result.stdout.splitlines()[-1].startswith("The largest K at which plain averaging held")
    assert "5/5" in result.stderr
    assert (tmp_path / "f.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("flags", "population", "alpha"),
    [
        ("--population ridge", "ridge", 0.1),
        ("--population ridge --alpha 0", "ridge", 0.0),
        ("--family gaussian --alpha 0.5", "ridge", 0.5),
        ("--family poisson", "overdispersed", 0.0),
        ("--population heteroscedastic --cov-type model", "heteroscedastic", 0.0),
    ],
)
def test_a_population_brings_its_model(flags, population, alpha):
    document = json.loads(run(f"coverage {TINY} {flags} --format json").stdout)
    assert (document["population"], document["alpha"]) == (f"the {population} population", alpha)
    assert {"coverage_mean", "coverage_worst", "mse_ratio"} <= document["results"][0].keys()


def test_both_studies_take_a_formula_and_a_filter(path, cluster):
    formula, rows = "y~colour*center(size)+offset(count/10)", make_table(800).query("size > 2")
    model = GLM("binomial", formula=formula, n_shards=2).fit(rows)
    flags = f"{path} --formula {formula} --family binomial --where size>2 --shards 2 --format json"
    flags += f" --scheduler {cluster.scheduler_address}"
    compared = json.loads(run(f"compare {flags} --methods refine,admm").stdout)
    assert (compared["n_rows"], compared["n_terms"]) == (len(rows), 6)
    assert all(result["distance"] <= 0.01 for result in compared["results"])
    terms = pd.DataFrame(json.loads(run(f"coverage {flags} --replicates 4").stdout)["terms"])
    assert_allclose(terms.truth[:6], model.coef_table().estimate, rtol=1e-6)
    assert terms.coverage.mean() > 0.8


def test_a_long_study_starts_its_own_workers(monkeypatch):
    started, enter = [], LocalCluster.__enter__
    monkeypatch.setattr(LocalCluster, "__enter__", lambda own: started.append(own) or enter(own))
    monkeypatch.setattr("dask.system.CPU_COUNT", 2)
    monkeypatch.setattr("parerm._cli.studies._REPLICATES_FOR_PROCESSES", 5)
    assert "in 5 replicates" in run(f"coverage {TINY}").stdout
    assert len(started) == 1


def test_coverage_of_a_file_on_a_cluster_as_csv(path, cluster):
    flags = (
        f"--replicates 6 --shards 2 --level 0.8 --seed 4 --scheduler {cluster.scheduler_address}"
    )
    result = run(f"coverage {path} {MODEL} {flags} --format csv")
    shape = {"n_replicates": 6, "n_shards": 2, "level": 0.8}
    expected = parerm.coverage(GLM("binomial", random_state=4), make_table(800), "y", **shape).table
    found = pd.read_csv(io.StringIO(result.stdout))
    assert_allclose(found.iloc[:, 1:].astype(float), expected.iloc[:, 1:].astype(float), atol=1e-6)
    assert "averaging held" in result.stderr


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("compare {path} --target y --shards 4,x", "whole numbers such as 4,16"),
        ("compare {path} --target y --methods sgd", "method must be one of"),
        ("compare {path} --target y --holdout 2", "share below 1"),
        ("coverage --target y", "--target goes with a file"),
        ("coverage --formula y~x0", "formula"),
        ("coverage --where x0>1", "--where goes with a file"),
        ("compare {path} --target y --alpha cv", "one fixed penalty"),
        ("coverage --exclude a", "--exclude goes with a file"),
        ("coverage {path} --target y --population ridge", "not both"),
        ("coverage --population nope", "population must be one of"),
        ("coverage --cov-type none", "no intervals"),
        # These are said before the file is missed.
        ("coverage absent.csv --plot figure.txt", "End it in .png"),
        ("compare absent.csv --plot nowhere/figure.png", "no folder nowhere"),
    ],
)
def test_bad_input(path, line, message):
    result = run(line.format(path=path), status=2)
    assert message in result.stderr
    assert not result.stdout


@pytest.mark.parametrize("command", ["compare", "coverage"])
def test_missing_matplotlib_is_reported_before_any_work(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.backend_bases", None)
    assert "pip install matplotlib" in run(f"{command} absent.csv --plot f.png", 2).stderr
