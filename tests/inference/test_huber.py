"""Huber's default delta follows the residuals' scale."""

import json

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from click.testing import CliRunner
from numpy.testing import assert_allclose

import parerm
from parerm import GLM, GLMCV
from parerm._cli import main
from parerm.losses import Huber


def rows(n=500, seed=0, unit=1.0):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame({"x": rng.normal(size=n), "firm": rng.integers(0, 25, n)})
    noise = rng.normal(size=n) * np.where(rng.random(n) < 0.1, 20.0, 1.0)
    return data.assign(y=unit * (3.0 + data["x"] + noise))


@pytest.mark.parametrize("formula", ["y ~ x", "y ~ x | firm"])
def test_the_fit_is_statsmodels_rlm(formula):
    data = rows(unit=1000.0)
    model = GLM("huber", formula=formula, tol=1e-7).fit(data)
    theirs = sm.RLM.from_formula(formula.replace("| firm", "+ C(firm)"), data).fit(
        tol=1e-12, maxiter=500
    )
    assert_allclose(model.family_.delta, 1.345 * theirs.scale, rtol=1e-5)
    assert_allclose(model.coef_, theirs.params["x"], rtol=1e-5)


@pytest.mark.parametrize(
    "model",
    [
        GLM("huber", formula="y ~ x"),
        GLM("huber", formula="y ~ x | firm"),
        GLM("huber", formula="y ~ x", method="average", n_shards=2),
        GLMCV("huber", formula="y ~ x", alphas=[1.0, 0.01]),
    ],
)
@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_the_targets_units_do_not_matter(model, unit):
    plain, scaled = (model.fit(rows(unit=own)).coef_table() for own in (1.0, unit))
    assert_allclose(
        scaled[["estimate", "ci_lower"]], unit * plain[["estimate", "ci_lower"]], rtol=1e-3
    )


def test_intervals_cover():
    model = GLM("huber", formula="y ~ x")
    found = pd.DataFrame(
        model.fit(rows(seed=k, unit=1000.0)).coef_table().loc["x"] for k in range(200)
    )
    assert 0.92 <= ((found["ci_lower"] < 1000) & (found["ci_upper"] > 1000)).mean() <= 0.99


def test_frequency_weights_count_as_their_rows():
    data = rows().assign(n=lambda d: 1 + 3 * (d["y"].abs() > 4))
    counted = GLM("huber", formula="y ~ x", weight_type="frequency").fit(data, sample_weight="n")
    repeated = GLM("huber", formula="y ~ x").fit(data.loc[data.index.repeat(data["n"])])
    assert_allclose(counted.family_.delta, repeated.family_.delta, rtol=1e-3)


@pytest.mark.filterwarnings("ignore::parerm.StandardErrorWarning")
def test_targets_that_mostly_tie_or_fit_exactly_have_a_delta():
    data = rows()
    tied = GLM("huber").fit(data[["x"]], data["y"].where(data["firm"] < 5, 0.0))
    assert 0.1 < tied.family_.delta < 10
    assert_allclose(GLM("huber", cov_type=None).fit(data[["x"]], 2 * data["x"]).coef_, 2)


def test_files_take_few_reads(tmp_path, anywhere):
    data = rows(300_000, unit=1000.0)
    data.to_parquet(tmp_path / "rows.parquet", row_group_size=20_000)
    model = GLM("huber", formula="y ~ x", cache=False).fit(parerm.read(tmp_path / "rows.parquet"))
    theirs = sm.RLM.from_formula("y ~ x", data).fit()
    assert model.report_.data_reads <= 3
    assert_allclose(model.family_.delta, 1.345 * theirs.scale, rtol=0.03)
    assert abs(model.coef_[0] - theirs.params["x"]) < 0.1 * theirs.bse["x"]


@pytest.mark.parametrize("family", ["huber", Huber()])
def test_updates_keep_the_delta_and_refits_estimate_it_again(family, tmp_path):
    GLM(family, formula="y ~ x").fit(rows(4000)).save(tmp_path / "model.json")
    model = parerm.load(tmp_path / "model.json")
    first = model.family_
    assert model.partial_fit(rows(400, seed=1)).family_ == first
    assert_allclose(model.fit(rows(4000, unit=10.0)).family_.delta, 10 * first.delta, rtol=1e-6)


def test_shares_need_a_number():
    with pytest.raises(ValueError, match="Give all sites one number"):
        GLM("huber", formula="y ~ x").share(rows())


def test_an_earlier_file_keeps_its_delta(tmp_path):
    GLM(Huber(1.345), formula="y ~ x").fit(rows()).save(path := tmp_path / "model.json")
    document = json.loads(path.read_text()) | {"version": 2}
    del document["checksum"]
    document["estimator"]["parameters"]["family"] = "huber"
    path.write_text(json.dumps(document))
    assert parerm.load(path).fit(rows(unit=2.0)).family_ == Huber(1.345)


def test_the_studies_hold_one_delta():
    model, data = GLM("huber", formula="y ~ x"), rows(2000, unit=1000.0)
    table = parerm.compare(model, data, n_shards=[2]).table
    assert (table["distance"] < 0.5).all()
    study = parerm.coverage(model, data, n_shards=[2], n_replicates=60, n_rows=500)
    assert study.table.held.all()


@pytest.mark.parametrize(("flag", "delta"), [("auto", "auto"), ("2", 2.0)])
def test_the_flag(flag, delta, tmp_path):
    rows().to_csv(tmp_path / "rows.csv", index=False)
    flags = [
        "--family",
        "huber",
        "--delta",
        flag,
        "--formula",
        "y ~ x",
        "--output",
        str(tmp_path / "m.json"),
    ]
    assert not CliRunner().invoke(main, ["fit", str(tmp_path / "rows.csv"), *flags]).exit_code
    assert parerm.load(tmp_path / "m.json").family == Huber(delta)


def test_an_update_does_not_know_the_null_deviance():
    X = np.random.default_rng(0).normal(size=(4000, 2))
    model = GLM("huber").partial_fit(X[::2, :1], X[::2, 1]).partial_fit(X[1::2, :1], X[1::2, 1])
    assert np.isnan(model.report_.null_deviance)
    assert "null" not in dict(model.summary().facts)["Deviance"]
