"""Repeats, fixed rhos and the kinds of round in a comparison."""

import json

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose

from parerm import GLM, compare
from parerm._cli import main
from tests.support import make_rows

X, Y = make_rows(1200, 2)


@pytest.fixture(scope="module")
def study():
    model = GLM("binomial", max_iter=8)
    return compare(model, X, Y, n_shards=[2, 6], n_repeats=3, admm_rho=[0.1, 1], holdout=0)


def test_the_table_has_the_mean_and_the_spread_of_the_repeats(study):
    assert (len(study.table), len(study.repeats)) == (10, 30)
    (row,) = study.table.query("method == 'average' and n_shards == 6").itertuples()
    own = study.repeats.query("method == 'average' and n_shards == 6").distance
    assert own.nunique() == 3
    assert_allclose([row.distance, row.distance_sd], [np.mean(own), np.std(own, ddof=1)])
    assert "means of 3 repeats" in str(study).replace("\n", " ")
    assert "admm, rho = 0.1" in str(study)


def test_a_fixed_rho_is_that_estimators_own_fit():
    table = compare(GLM("binomial", tol=0.2), X, Y, methods="admm", n_shards=3, admm_rho=0.01).table
    assert_allclose(table.admm_rho, [np.nan, 0.01])
    for rho, n_iter in zip(["auto", 0.01], table.n_iter, strict=True):
        model = GLM("binomial", tol=0.2, method="admm", n_shards=3, admm_rho=rho)
        assert model.fit(X, Y).n_iter_ == n_iter


@pytest.mark.parametrize("family", ["binomial", "hinge"])
def test_an_average_takes_one_round_and_admm_one_for_each_iteration(family):
    model = GLM(family, max_iter=5)
    table = compare(model, X, Y, n_shards=3, admm_rho=0.1, holdout=0).table
    assert (
        table.loading_rounds + table.solver_rounds + table.checking_rounds == table.rounds
    ).all()
    _, average, _, textbook = table.itertuples()
    assert (average.loading_rounds, average.solver_rounds) == (1, 1)
    assert 0 <= textbook.solver_rounds - textbook.n_iter <= 1
    assert 0 < average.solver_bytes < average.bytes_sent


def test_rows_that_are_not_to_be_shuffled_give_no_spread():
    model = GLM("binomial", shuffle=False)
    table = compare(model, X, Y, methods="average", n_shards=3, n_repeats=2, holdout=0).table
    assert table.distance_sd[0] < 0.01 < table.distance[0]


def test_a_failure_says_in_how_many_repeats():
    y = np.arange(len(Y)) < 3
    table = compare(GLM("binomial"), X, y, methods="average", n_shards=8, n_repeats=2).table
    assert table.failure[0].startswith("In 2 of 2 repeats: ")
    assert not table.converged[0]


def test_the_figure_has_the_means_against_k(study):
    lines = {line.get_label(): line.get_xydata() for line in study.plot().axes[4].get_lines()}
    expected = study.table.query("admm_rho == 1")[["n_shards", "solver_rounds"]]
    assert_allclose(lines["admm, rho = 1"], expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_repeats": 0}, "n_repeats"),
        ({"admm_rho": [1, -1]}, "admm_rho"),
        ({"admm_rho": 1, "methods": "refine"}, 'needs "admm"'),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        compare(GLM("binomial"), X, Y, **options)


def test_the_command_takes_both(tmp_path):
    pd.DataFrame({"x": X[:, 0], "y": Y}).to_csv(path := tmp_path / "rows.csv", index=False)
    flags = "--target y --methods admm --shards 2 --n-repeats 2 --admm-rho 0.5,2 --max-iter 5"
    flags += " --format json"
    found = json.loads(CliRunner().invoke(main, ["compare", str(path), *flags.split()]).stdout)
    assert [run["admm_rho"] for run in found["results"]] == [None, 0.5, 2]
    assert len(found["repeats"]) == 6
