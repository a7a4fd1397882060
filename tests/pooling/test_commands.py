import json
import re
import shlex

import pytest
import statsmodels.formula.api as smf
from click.testing import CliRunner
from numpy.testing import assert_allclose

import parerm
from examples import five_sites, monthly_flights
from examples.flights import load_flights
from parerm import GLM
from parerm._cli import main
from tests.pooling.sites import distance, make_site, pool

pytestmark = pytest.mark.filterwarnings("default")
MODEL = "--target y --family poisson --exposure years"


@pytest.fixture(autouse=True)
def tables(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tables = [make_site(k, "poisson").assign(years=1.0 + k) for k in range(3)]
    for k, table in enumerate(tables):
        table.to_csv(f"{k}.csv", index=False)
    return tables


def run(line, status=0):
    result = CliRunner().invoke(main, shlex.split(line))
    assert result.exit_code == status, result.stderr
    return result


def first_round():
    for k in range(3):
        run(f"share {k}.csv {MODEL} --output {k}.json")
    return run("combine 0.json 1.json 2.json --output 'our model.json'", 1)


def test_the_command_that_combine_prints_leads_to_the_pooled_fit(tables):
    command = re.search(r"^  parerm (.*)$", first_round().stderr, re.MULTILINE)[1]
    for _ in range(5):
        for k in range(3):
            run(command.replace("FILE...", f"{k}.csv").replace("SHARE", str(k)))
        line = "combine 0.json 1.json 2.json --output 'our model.json' --format json"
        if not (result := CliRunner().invoke(main, shlex.split(line))).exit_code:
            break
    assert "no further round" in result.stderr
    assert json.loads(result.stdout)["report"]["converged"]
    exact = GLM("poisson").fit(pool(tables), "y", exposure="years")
    assert distance(parerm.load("our model.json"), exact) < 0.01


def test_least_squares_offers_the_round_that_makes_its_errors_exact(tables):
    def first(flags=""):
        for k in range(3):
            run(f"share {k}.csv --formula 'y ~ age' {flags} --output {k}.json")
        return run(line).stderr

    line = "combine 0.json 1.json 2.json --output model.json"
    assert "approximate" not in first("--cov-type model")
    said = first("--cov-type HC0")
    assert "one more round makes them exact" in said
    exact = smf.ols("y ~ age", pool(tables)).fit(cov_type="HC0").bse.to_numpy()
    assert parerm.load("model.json").coef_table()["std_error"].to_numpy() != pytest.approx(exact)
    command = re.search(r"^  parerm (.*)$", said, re.MULTILINE)[1]
    for k in range(3):
        run(command.replace("FILE...", f"{k}.csv").replace("SHARE", str(k)))
    assert "approximate" not in run(line).stderr
    assert_allclose(parerm.load("model.json").coef_table()["std_error"], exact, rtol=1e-9)


def test_the_first_rounds_flags_may_be_repeated_but_not_changed():
    first_round()
    line = "share 0.csv --at 'our model.json' --output 0.json"
    run(f"{line} {MODEL} --categorical ward --missing drop --tol 0.01")
    for flags, cause in [
        ("--alpha 1", "penalty"),
        ("--family gamma", "family"),
        ("--features age", "features"),
        ("--exclude age", "exclude"),
        ("--categorical years", "categorical"),
        ("--missing raise", "missing"),
    ]:
        assert cause in run(f"{line} {flags}", 2).stderr


def test_a_refusal_writes_nothing_and_overwrites_nothing(tmp_path):
    first_round()
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for line, cause in [
        (f"share 0.csv {MODEL} --min-count 2000 --output 0.json", "fewer than 2000 rows"),
        (f"share 0.csv {MODEL} --output 0.csv", "overwrite|input"),
        ("share 0.csv --at 'our model.json' --output 'our model.json'", "overwrite|input"),
        ("combine 0.json 0.json --output new.json", "twice"),
        ("combine 0.json 1.json --output 1.json", "overwrite"),
        ("combine 0.csv", "no parerm share"),
        ("update 'our model.json' 1.csv --target other", "other"),
        ("update 0.json 1.csv", "no parerm model"),
    ]:
        assert re.search(cause, run(line, 2).stderr)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_update_saves_in_place_or_elsewhere_and_keeps_the_parameters(tables):
    run("fit 0.csv --target y --weights years --cov-type model --output model.json")
    parameters = parerm.load("model.json").get_params()
    assert "Added 800 rows to 3,000" in run("update model.json 1.csv --shards 3").stderr
    run("update model.json 2.csv --output later.json")
    assert parerm.load("model.json").report_.n_rows == 3800
    model, exact = parerm.load("later.json"), GLM(cov_type="model").fit(pool(tables), "y", "years")
    assert_allclose(model.coef_table(), exact.coef_table(), rtol=1e-7)
    assert model.get_params() == parameters


def test_another_positive_class_than_the_models_is_refused():
    make_site(0).to_csv("0.csv", index=False)
    run("fit 0.csv --target y --family binomial --output model.json")
    run("share 0.csv --at model.json --positive 1 --output 0.json")
    assert "positive" in run("share 0.csv --at model.json --positive 0 --output 0.json", 2).stderr


def test_a_doubtful_update_does_not_replace_the_model(tmp_path):
    run(f"fit 0.csv {MODEL} --output model.json")
    run("update model.json 1.csv")
    before = (tmp_path / "model.json").read_bytes()
    update = "update model.json 2.csv --max-iter 1"
    assert re.search("stays as it was.*converge", run(update, 2).stderr)
    run(f"{update} --output other.json", 1)
    assert (tmp_path / "model.json").read_bytes() == before


def figures(output):
    return [
        [float(x) for x in pair]
        for pair in re.findall(r"distance (\S+), errors off by (\S+);", output)
    ]


def test_five_sites_in_their_own_processes_need_three_rounds_at_the_most(capsys):
    five_sites.main(["--rows", "20000"])
    rounds = figures(capsys.readouterr().out)
    assert len(rounds) <= 3
    assert rounds[0][0] > 0.01 > rounds[-1][0]
    assert rounds[-1][1] < 1e-3


def test_five_sites_have_exact_least_squares_after_one(capsys):
    five_sites.main(["--rows", "20000", "--family", "gaussian"])
    ((gap, _),) = figures(capsys.readouterr().out)
    assert gap < 1e-8


def test_the_flights_by_month_stay_near_the_pooled_fit_or_say_so(capsys):
    load_flights()[["month", "late", "hour", "distance", "origin"]].to_parquet("flights.parquet")
    monthly_flights.main(["flights.parquet"])
    lines = capsys.readouterr().out.splitlines()
    months = [line.split() for line in lines[1:12]]
    assert months[-1][:2] == ["12", "327,346"]
    for _, _, estimated, true, warned in months:
        assert float(true) <= 0.1 or warned == "yes"
        assert float(true) < 1.25 * float(estimated) < 10 * float(true)
    assert float(lines[-1].split()[-1].rstrip(".")) < 0.02
