"""Effects, predictions, files, commands and refusals."""

import json

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose, assert_array_equal

import parerm
from parerm import GLM, GLMCV, LinearRegression, LogisticRegression, PredictionWarning
from parerm._absorb import panel_loading
from parerm._cli import main
from tests.absorb.panels import SLOPES, make_panel, with_dummies

PANEL = make_panel()
FORMULA = "y ~ x + z | worker + firm"
MODEL = GLM(formula=FORMULA, cov_type="HC0").fit(PANEL)
EXPECTED = with_dummies(PANEL, PANEL.y, ["worker", "firm"])


def test_effects_add_up_to_the_fit():
    effects = MODEL.effects_
    assert list(effects) == ["worker", "firm"]
    assert effects["firm"].index.tolist() == sorted(set(PANEL.firm))
    parts = [PANEL[name].map(effects[name]) for name in effects]
    assert_allclose([part.mean() for part in parts], 0, atol=1e-12)
    assert_allclose(MODEL.intercept_ + PANEL[SLOPES] @ MODEL.coef_ + sum(parts), EXPECTED.eta)
    assert not hasattr(GLM(formula="y ~ x").fit(PANEL), "effects_")
    assert MODEL.wald_test().df_denominator == 1000 - EXPECTED.rank


def test_an_unseen_level():
    rows = PANEL[:3].assign(firm=["new", *PANEL.firm[1:3]])
    with pytest.raises(ValueError, match='"firm" has levels that the fit did not see: "new"'):
        MODEL.predict(rows)
    model = GLM(formula=FORMULA, handle_unknown="baseline").fit(PANEL)
    without = EXPECTED.eta[:3] - [model.effects_["firm"][PANEL.firm[0]], 0, 0]
    assert_allclose(model.predict(rows), without)
    with pytest.raises(ValueError, match=r'lacks columns.*"firm"'):
        MODEL.predict(PANEL.drop(columns="firm"))


@pytest.mark.parametrize("factor", ["day", "day^firm"])
def test_a_day_is_one_level_however_it_is_stored(factor, tmp_path):
    midnights = PANEL.assign(day=pd.Timestamp("2020-01-01") + pd.to_timedelta(PANEL.year % 3, "D"))
    dates = midnights.assign(day=midnights.day.dt.date)
    dates.to_parquet(tmp_path / "rows.parquet")
    midnights.to_csv(tmp_path / "rows.csv", index=False)
    files = [parerm.read(tmp_path / name) for name in ("rows.parquet", "rows.csv")]
    mixed = pd.concat([dates[:500], midnights[500:].astype({"day": object})])
    model = GLM(formula=f"y ~ x + z | {factor}", handle_unknown="baseline")
    expected = model.fit(dates).predict(dates)
    for rows in (midnights, mixed, *files):
        model.fit(rows).save(tmp_path / "model.json")
        loaded = parerm.load(tmp_path / "model.json")
        for new in (dates, midnights, *files):
            assert_allclose(np.asarray(loaded.predict(new)), expected)


def test_the_extreme_whole_numbers_are_the_same_as_text():
    table = PANEL.assign(firm=np.array([-(2**63), 0, 2**63 - 1])[PANEL.year % 3])
    model = GLM(formula=FORMULA).fit(table)
    assert_array_equal(model.predict(table.astype({"firm": str})), model.predict(table))


def test_dropped_levels_and_missing_values():
    table = pd.concat([PANEL[:2].assign(worker=[99, np.nan]), PANEL], ignore_index=True)
    with pytest.raises(ValueError, match='column "worker": the value is missing'):
        GLM(formula=FORMULA).fit(table)
    model = LinearRegression(formula=FORMULA, missing="drop").fit(table)
    assert (model.report_.missing_by_column, model.report_.n_singletons) == ({"worker": 1}, 1)
    assert 99 not in model.effects_["worker"]
    with pytest.warns(PredictionWarning, match="1 row, which have a level that the fit dropped"):
        assert_allclose(model.predict(table), [np.nan, np.nan, *EXPECTED.eta])
    with pytest.warns(PredictionWarning, match="lazy rows"):
        lazy = model.predict(dd.from_pandas(table, npartitions=3))
    assert_allclose(lazy.compute(), [np.nan, np.nan, *EXPECTED.eta])
    with pytest.warns(PredictionWarning, match="leaves out 1 row"):
        score = model.score(table)
    assert score == pytest.approx(1 - np.var(PANEL.y - EXPECTED.eta) / np.var(PANEL.y))


def test_saving(tmp_path):
    table = PANEL.assign(era=PANEL.year // 10, half=PANEL.worker % 2)
    model = GLM("poisson", formula="count ~ x | worker + firm^era^half")
    model.fit(table, clusters="worker").save(path := tmp_path / "model.json")
    loaded = parerm.load(path)
    assert_array_equal(loaded.predict(table), model.predict(table))
    assert str(loaded.summary()) == str(model.summary())
    assert loaded.report_ == model.report_
    for name, effects in model.effects_.items():
        pd.testing.assert_series_equal(loaded.effects_[name], effects)
    with pytest.warns(PredictionWarning, match="two connected groups"):
        loaded.predict(table[:1].assign(half=1))


@pytest.mark.parametrize(
    ("damage", "place"),
    [
        (lambda d: d.update(absorbed=None), "absorbed must be"),
        (lambda d: d["absorbed"]["factors"][1]["levels"][0].pop(), "a label for each level"),
        (lambda d: d["absorbed"]["factors"][1].update(levels=[["a"] * 12]), "free of repeats"),
        (lambda d: d["absorbed"]["factors"][0].update(effects=""), "a number for each level"),
    ],
)
def test_a_damaged_file(damage, place, tmp_path):
    MODEL.save(path := tmp_path / "model.json")
    damage(document := json.loads(path.read_text()))
    path.write_text(json.dumps(document))
    with pytest.raises(ValueError, match=f"damaged.*{place}"):
        parerm.load(path)


def test_the_commands(tmp_path):
    def run(*arguments):
        result = CliRunner().invoke(main, list(map(str, arguments)))
        assert result.exit_code == 0, result.output
        return result

    # In the second file the firms' codes look like numbers.
    table = PANEL[[*SLOPES, "y", "worker"]].assign(firm="0" + PANEL.firm.str[5:])
    table["firm"] = table.firm.replace("00", "0A")
    table.to_csv(rows := tmp_path / "rows.csv", index=False)
    table[is_numeral := table.firm != "0A"].to_csv(new := tmp_path / "new.csv", index=False)
    flags = ["--target", "y", "--text", "firm", "--absorb", "worker,firm", "--format", "json"]
    result = run(
        "fit", rows, *flags, "--cov-type", "HC0", "--output", model := tmp_path / "model.json"
    )
    assert "Absorb:   worker, firm" in result.stderr
    document = json.loads(result.stdout)
    assert_allclose([term["std_error"] for term in document["terms"]], EXPECTED.errors())
    assert document["report"]["absorbed_levels"] == {"worker": 40, "firm": 12}
    predictions = run("predict", model, new).stdout.split()[1:]
    assert_allclose(np.array(predictions, float), EXPECTED.eta[is_numeral])
    scores = json.loads(run("score", model, rows, "--format", "json").stdout)
    assert scores["mean_loss"] == pytest.approx(np.mean((PANEL.y - EXPECTED.eta) ** 2) / 2)


@pytest.mark.filterwarnings("always::parerm.PredictionWarning")
def test_the_commands_name_pairs_and_dropped_levels(tmp_path):
    rows, model = str(tmp_path / "rows.csv"), str(tmp_path / "model.json")
    pd.concat([PANEL[:1].assign(year=1999), PANEL]).to_csv(rows, index=False)
    flags = ["--formula", "y ~ x | worker + firm^year", "--output", model]
    assert "Absorb:   worker, firm:year" in CliRunner().invoke(main, ["fit", rows, *flags]).stderr
    flags = ["--output", str(tmp_path / "predictions.csv")]
    assert "or a dropped level" in CliRunner().invoke(main, ["predict", model, rows, *flags]).stderr
    assert "--handle-unknown" in CliRunner().invoke(main, ["score", model, rows]).stderr


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (GLM(formula=FORMULA, method="average"), 'method="average" does not go with absorbed'),
        (GLM(formula=FORMULA, method="admm"), 'method="admm" does not go with absorbed'),
        (GLMCV(formula=FORMULA), "cross-validation does not go"),
        (GLM("multinomial", formula="firm ~ x | worker"), "multinomial model does not go"),
        (LogisticRegression(formula="firm ~ x | worker"), "the target has 12 classes"),
        (GLM(formula=FORMULA, absorb=["year"]), "not in both"),
        (GLM(formula="y ~ x", absorb=["workr"]), 'absorbed factor.*Did you mean "worker"'),
        (GLM(formula="y ~ x", absorb=["firm:year", "year^firm"]), "is a repeat"),
        (GLM(formula="y ~ x | y"), "cannot be an absorbed factor"),
        (GLM(formula="y ~ x | z"), "No rows are left.*1,000 rows had an absorbed level"),
        (GLM(formula="y ~ x | firm[z]"), "slopes that vary by level"),
        (GLM(formula="y ~ x | firm +"), "after the . come columns"),
        (GLM(formula="y ~ x | firm | year"), "may have one"),
        (GLM(formula="y ~ x + (1 | firm)"), "random effects are not supported"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_does_not_apply_is_refused(model, message):
    with pytest.raises(ValueError, match=message):
        model.fit(PANEL)


def test_other_refusals():
    with pytest.raises(ValueError, match="absorbed effects have none"):
        MODEL.mean_interval(PANEL)
    with pytest.raises(ValueError, match="absorb"):
        parerm.compare(MODEL, PANEL)
    with pytest.raises(TypeError, match="X must be a table"):
        GLM(absorb=["x0"]).fit(PANEL[SLOPES].to_numpy(), PANEL.y)
    with pytest.raises(TypeError, match="list of names"):
        GLM(absorb=[0]).fit(PANEL, "y")
    with pytest.raises(ValueError, match='column "x": found infinity'):
        GLM(absorb="firm").fit(PANEL[["x", "firm"]].replace(PANEL.x[5], np.inf), PANEL.y)
    with pytest.raises(ValueError, match="All sample weights are zero"):
        GLM(formula=FORMULA).fit(PANEL, sample_weight=np.zeros(1000))
    with pytest.raises(ValueError, match="no rows"):
        GLM(formula=FORMULA).fit(PANEL[:0])


def test_more_cells_than_the_driver_can_hold(monkeypatch):
    monkeypatch.setattr(panel_loading, "_WAVE_BYTES", 1000)
    model = GLM(formula=FORMULA, n_shards=70, cov_type="HC0").fit(PANEL)  # in three waves
    EXPECTED.check(model)
    monkeypatch.setattr(panel_loading, "machine_memory", lambda: 5000)
    with pytest.raises(ValueError, match="Start the fit from a larger machine"):
        model.fit(PANEL)
