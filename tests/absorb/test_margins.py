"""Marginal effects and average predictions after absorbing, against the fit with dummies."""

import warnings

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from click.testing import CliRunner
from numpy.testing import assert_allclose

import parerm
from parerm import GLM, PredictionWarning, StandardErrorWarning
from parerm._cli import main
from tests.absorb.panels import make_panel, with_targets

PANEL = make_panel(n_workers=25, n_years=40, n_firms=6).assign(
    arm=lambda t: np.where(t.w > 1, "b", "a"), late=lambda t: t.year >= 2020
)
TARGETS = {"gaussian": "y", "poisson": "count", "gamma": "size", "binomial": "event"}
TERMS = "x * arm + I(z**2)"


def both(family, clusters=None, weights=None, cov_type="HC0"):
    formula, models = f"{TARGETS[family]} ~ {TERMS}", []
    for rest in (" | worker + firm", " + C(worker) + firm"):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "With .* rows for each absorbed effect")
            warnings.simplefilter("ignore", StandardErrorWarning)  # of the dummies
            model = GLM(family, formula=formula + rest, tol=1e-8, cov_type=cov_type)
            models.append(model.fit(PANEL, sample_weight=weights, clusters=clusters))
    return models


def assert_same(found, expected, columns=("estimate", "std_error")):
    assert list(found.index) == list(expected.index)
    assert_allclose(found[list(columns)], expected[list(columns)], rtol=1e-5)


@pytest.mark.parametrize("family", TARGETS)
@pytest.mark.parametrize(
    ("cov_type", "clusters"),
    [("HC1", None), ("HC3", None), ("cluster", "region"), ("CR2", "region"), ("CR3", "year")],
)
def test_they_equal_those_with_dummies(family, cov_type, clusters):
    absorbed, dummies = both(family, clusters, "w", cov_type=cov_type)
    for by in (None, "late"):
        effects = dummies.marginal_effects(PANEL, ["x", "arm", "z"], by=by)
        assert_same(absorbed.marginal_effects(PANEL, by=by), effects)
    for asked in ({}, {"at": {"x": [0, 1], "arm": "b"}}, {"by": "firm"}):
        assert_same(*(model.average_prediction(PANEL, **asked) for model in (absorbed, dummies)))


def test_model_based_errors():
    absorbed, dummies = both("gamma", cov_type="model")
    assert_same(*(model.average_prediction(PANEL, at={"x": 1}) for model in (absorbed, dummies)))


def test_against_statsmodels():
    theirs = smf.poisson("count ~ x + z + C(worker) + firm", PANEL).fit(cov_type="HC0", disp=0)
    expected = theirs.get_margeff().summary_frame().loc[["x", "z"]].iloc[:, :2]
    model = GLM("poisson", formula="count ~ x + z | worker + firm", cov_type="HC0").fit(PANEL)
    assert_allclose(model.marginal_effects(PANEL)[["estimate", "std_error"]], expected, rtol=1e-5)


def make_units(seed, spread, rho=0.0):
    """80 units by 30 years, whose noise has an SD of 2 and follows an AR(1) process."""
    rng, (unit, year) = np.random.default_rng(seed), np.divmod(np.arange(2400), 30)
    noise = 2 * rng.normal(size=(80, 30))
    for k in range(1, 30):
        noise[:, k] = rho * noise[:, k - 1] + np.sqrt(1 - rho**2) * noise[:, k]
    x, effects = rng.normal(size=2400), spread * rng.normal(size=80)[unit]
    return pd.DataFrame({"unit": unit, "year": year, "x": x, "y": x + effects + noise.ravel()})


@pytest.mark.parametrize(("spread", "rho"), [(3.0, 0.0), (0.0, 0.8)])
@pytest.mark.parametrize("cov_type", ["cluster", "CR2"])
@pytest.mark.parametrize("clusters", ["unit", "pair"])
def test_an_average_prediction_is_as_uncertain_as_without_absorbing(
    spread, rho, cov_type, clusters
):
    """With dummies its error is about 0, since the residuals of each cluster sum to that."""
    table = make_units(0, spread, rho).assign(pair=lambda t: t.unit // 2)
    found, expected = (
        GLM(formula=formula, cov_type=cov_type)
        .fit(table, clusters=clusters)
        .average_prediction(table, at={"x": 0})
        for formula in ("y ~ x | unit + year", "y ~ x")
    )
    assert found.std_error.item() == pytest.approx(expected.std_error.item(), rel=0.02)


def test_two_clusterings_that_each_hold_whole_levels():
    table = make_units(1, 0.0)
    model = GLM(formula="y ~ x | unit + year", cov_type="cluster")
    model.fit(table, clusters=["unit", "year"])
    errors = model.average_prediction(table, by="year").std_error
    assert errors.mean() == pytest.approx(2 / np.sqrt(80), rel=0.1)
    alone, among = (model.average_prediction(table, at={"x": x}) for x in ([0], [0, 1, 8]))
    assert_same(alone, among.head(1))


@pytest.mark.parametrize("cov_type", ["HC3", "CR2"])
def test_without_any_slope(cov_type):
    clusters = "region" if cov_type == "CR2" else None
    absorbed = GLM("poisson", formula="count ~ 1 | worker + firm", cov_type=cov_type)
    dummies = GLM("poisson", formula="count ~ C(worker) + firm", cov_type=cov_type)
    with warnings.catch_warnings(action="ignore", category=StandardErrorWarning):
        assert_same(
            *(
                m.fit(PANEL, clusters=clusters).average_prediction(PANEL)
                for m in (absorbed, dummies)
            )
        )


def test_a_target_and_clusters_that_were_given_as_values():
    X, roles = PANEL[["x", "z", "worker"]], {"y": PANEL["count"], "clusters": PANEL.region}
    model = GLM("poisson", absorb=["worker"], cov_type="cluster").fit(X, **roles)
    dummies = GLM("poisson", formula="count ~ x + z + C(worker)", cov_type="cluster")
    expected = dummies.fit(PANEL, clusters="region").marginal_effects(PANEL, "x")
    assert_same(model.marginal_effects(X, "x", **roles), expected)
    with pytest.warns(StandardErrorWarning, match="but y is missing"):
        model.marginal_effects(X)
    with pytest.warns(StandardErrorWarning, match="their clusters differ"):
        model.marginal_effects(X, y=roles["y"], clusters=PANEL.firm)


def test_a_saved_model_on_files_and_workers(anywhere, tmp_path):
    absorbed, dummies = both("poisson", cov_type="HC0")
    absorbed.save(tmp_path / "model.json")
    for k in range(3):
        PANEL.iloc[k::3].to_parquet(tmp_path / f"{k}.parquet")
    rows = parerm.read(str(tmp_path / "*.parquet"))
    found = parerm.load(tmp_path / "model.json").set_params(cache=False).marginal_effects(rows, "x")
    assert_same(found, dummies.marginal_effects(PANEL, "x"))


def test_the_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    PANEL.to_csv("panel.csv", index=False)
    fit = "fit panel.csv --family poisson --target count --features x,z --absorb worker"
    for command in (
        f"{fit} --cov-type HC0 --output m.json",
        "effects m.json panel.csv --format csv",
    ):
        result = CliRunner().invoke(main, command.split(), catch_exceptions=False)
        assert result.exit_code == 0, result.output
    found = [float(cell) for cell in result.stdout.splitlines()[1].split(",")[1:3]]
    dummies = GLM("poisson", formula="count ~ x + z + C(worker)", cov_type="HC0").fit(PANEL)
    assert_allclose(found, dummies.marginal_effects(PANEL, "x").iloc[0, :2], rtol=1e-5)


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        (PANEL.iloc[::2], "there are 500 rows, and the fit had 1,000"),
        (PANEL.drop(columns="count"), 'X lacks "count"'),
        (PANEL.assign(x=PANEL.x.to_numpy()[::-1]), "their deviance is"),
        (PANEL.assign(x=PANEL.x + 1), "another estimate"),
        (PANEL.assign(z=PANEL.z * 1.1), 'another estimate of "I'),
    ],
)
def test_other_rows_get_estimates_but_no_errors(rows, cause):
    absorbed, dummies = both("poisson")
    with pytest.warns(StandardErrorWarning, match=f"no intervals.*{cause}"):
        found = absorbed.marginal_effects(rows, "x")
    assert found.std_error.isna().all()
    assert_same(found, dummies.marginal_effects(rows, "x"), ["estimate"])


def test_linear_effects_need_no_rows_of_the_fit():
    absorbed, dummies = both("gaussian")
    rows = PANEL.drop(columns="y").head(50)
    assert_same(absorbed.marginal_effects(rows), dummies.marginal_effects(rows, ["x", "arm", "z"]))


def test_weights_for_the_average_alone():
    absorbed, dummies = both("poisson")
    assert_same(*(m.marginal_effects(PANEL, "x", sample_weight="w") for m in (absorbed, dummies)))


@pytest.mark.parametrize(
    ("family", "targets", "means"),
    [("poisson", [0] * 5, 0), ("binomial", ["no"] * 3 + ["yes"] * 2, 2)],
)
def test_levels_of_one_outcome_count_as_certain(family, targets, means, tmp_path):
    absorbed, dummies = both(family)
    certain = PANEL.head(5).assign(worker=[98] * 3 + [99] * 2, **{TARGETS[family]: targets})
    rows = pd.concat([certain, PANEL])
    with warnings.catch_warnings(action="ignore"):
        absorbed.fit(rows).save(tmp_path / "model.json")
    model, kept = parerm.load(tmp_path / "model.json"), len(PANEL) / len(rows)
    assert_same(model.marginal_effects(rows, "x"), dummies.marginal_effects(PANEL, "x") * kept)
    expected = dummies.average_prediction(PANEL) * kept
    expected["estimate"] += means / len(rows)
    assert_same(model.average_prediction(rows), expected)


def test_other_singletons_are_left_out():
    absorbed, dummies = both("poisson")
    rows = pd.concat([PANEL.head(3).assign(worker=[97, 98, 99], count=4), PANEL])
    absorbed.fit(rows)
    with pytest.warns(PredictionWarning, match="leaves out 3 rows"):
        found = absorbed.marginal_effects(rows, "x")
    assert_same(found, dummies.marginal_effects(PANEL, "x"))
    with pytest.warns(StandardErrorWarning, match="level without an effect"):
        found = absorbed.set_params(handle_unknown="baseline").average_prediction(rows)
    assert found.estimate.item() == pytest.approx(absorbed.predict(rows).mean())


def test_an_absorbed_column_has_no_effect_of_its_own():
    table = with_targets({"group": np.arange(300) % 3}).astype({"group": str})
    model = GLM(formula="y ~ x + x:group | group").fit(table)
    assert list(model.marginal_effects(table).index) == ["x"]
    with pytest.raises(ValueError, match='"group" is absorbed'):
        model.average_prediction(table, at={"group": "1"})
