"""Absorbed binomial models are freed of the incidental parameter bias."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from click.testing import CliRunner
from numpy.testing import assert_allclose
from scipy import optimize, special, stats
from statsmodels.discrete.conditional_models import ConditionalLogit

import parerm
from parerm import GLM, LogisticRegression
from parerm._cli import main

MEANS = {"logit": special.expit, "probit": special.ndtr}
FORMULA = "y ~ x + z | unit"


def panel(sizes, seed=0, n_units=500, link="logit", slope=1.0):
    rng = np.random.default_rng(seed)
    counts = rng.choice(np.atleast_1d(sizes), n_units)
    unit, effects = np.repeat(np.arange(n_units), counts), rng.normal(size=n_units)
    data = pd.DataFrame({"unit": unit, "z": rng.normal(size=len(unit))})
    data["year"], data["x"] = data.groupby("unit").cumcount(), rng.normal(size=len(unit))
    data["x"] += 0.5 * effects[unit]
    data["chance"] = MEANS[link](slope * data["x"] + effects[unit])
    return data.assign(y=1 * (rng.random(len(unit)) < data["chance"]))


def informative(data):
    return data[data.groupby("unit")["y"].transform("nunique") > 1]


@pytest.mark.parametrize("sizes", [2, 3, (2, 5, 12), 25])
def test_a_logit_with_one_factor_is_the_conditional_one(sizes):
    data = informative(panel(sizes, n_units=80))
    model = GLM("binomial", formula=FORMULA, n_shards=3, tol=1e-7).fit(
        data.sample(frac=1, random_state=0)
    )
    theirs = ConditionalLogit(data["y"], data[["x", "z"]], groups=data["unit"])
    assert_allclose(model.coef_, theirs.fit(method="newton", disp=0).params, atol=1e-5)
    assert model.report_.bias_correction == "conditional"
    # The effects are solved at those slopes.
    assert_allclose((data["y"] - model.predict(data)).groupby(data["unit"]).sum(), 0, atol=1e-4)


def test_the_probit_is_the_root_of_the_corrected_score():
    data = informative(panel(6, n_units=30, link="probit", slope=0.6))
    dummies, family = (
        pd.get_dummies(data["unit"], dtype=float),
        sm.families.Binomial(sm.families.links.Probit()),
    )

    def corrected_score(slope):
        fit = sm.GLM(data["y"], dummies, family, offset=slope * data["x"]).fit(tol=1e-12)
        eta = special.ndtri(fit.mu)
        factor, density = stats.norm.pdf(eta) / (fit.mu * (1 - fit.mu)), stats.norm.pdf(eta)
        score = factor * (data["y"] - fit.mu)
        curvature = score * (score + eta)
        x = data["x"] - dummies @ ((data["x"] * curvature) @ dummies / (curvature @ dummies))
        bias = (factor * density * eta * x) @ dummies / ((factor * density) @ dummies) / 2
        return score @ x - bias.sum() * (1 + 1 / 6)

    model = GLM("binomial", link="probit", formula="y ~ x | unit").fit(data)
    assert_allclose(model.coef_, optimize.brentq(corrected_score, 0.1, 1.5), rtol=1e-4)


@pytest.mark.filterwarnings("ignore:.*incidental parameter")
def test_none_gives_the_fit_with_dummies_and_a_warning(tmp_path):
    data = informative(panel(4, n_units=60))
    with pytest.warns(UserWarning, match="incidental parameter"):
        model = GLM("binomial", formula=FORMULA, bias_correction=None).fit(data)
    theirs = sm.Logit.from_formula("y ~ x + z + C(unit)", data).fit(disp=0)
    assert_allclose(model.coef_, theirs.params[["x", "z"]])
    data.to_csv(path := tmp_path / "rows.csv", index=False)
    flags = ["--family", "binomial", "--formula", FORMULA, "--output", str(tmp_path / "model.json")]
    assert (
        not CliRunner()
        .invoke(main, ["fit", str(path), *flags, "--bias-correction", "none"])
        .exit_code
    )
    assert_allclose(parerm.load(tmp_path / "model.json").coef_, model.coef_, rtol=1e-4)


@pytest.mark.parametrize("link", ["logit", "cloglog"])
def test_trials_and_frequency_weights_count_as_their_rows(link):
    data = panel(6, n_units=100).assign(x=lambda d: d["x"].round().clip(-1, 1))
    settings = {"link": link, "formula": "y ~ x | unit"}
    whole = GLM("binomial", **settings).fit(data)
    shares = data.groupby(["unit", "x"], as_index=False).agg(y=("y", "mean"), n=("y", "size"))
    shares = shares[shares.groupby("unit")["x"].transform("size") > 1]
    trials = GLM("binomial", **settings).fit(shares, sample_weight="n")
    counts = data.groupby(["unit", "x", "y"], as_index=False).size()
    counted = GLM("binomial", weight_type="frequency", **settings).fit(counts, sample_weight="size")
    assert_allclose([trials.coef_, counted.coef_], [whole.coef_] * 2, rtol=1e-4)


def test_fractions_without_noise_have_no_bias_to_remove():
    model = GLM("binomial", formula="chance ~ x | unit", cov_type=None).fit(panel(4))
    assert_allclose(model.coef_, 1.0, rtol=1e-6)


@pytest.mark.parametrize(
    ("sizes", "link", "factors", "is_weighted"),
    [
        (2, "logit", "unit", False),
        (4, "logit", "unit", False),
        (4, "probit", "unit", False),
        (4, "logit", "unit + year", False),
        (6, "logit", "unit", True),
    ],
)
def test_intervals_cover(sizes, link, factors, is_weighted):
    model, covered = GLM("binomial", link=link, formula=f"y ~ x | {factors}"), []
    for seed in range(150):
        data = panel(sizes, seed, link=link)
        weights = np.exp(0.3 * data["z"]) if is_weighted else None
        row = model.fit(data, sample_weight=weights).coef_table().loc["x"]
        covered.append(row["ci_lower"] < 1 < row["ci_upper"])
    assert 0.92 <= np.mean(covered) <= 0.99


@pytest.mark.parametrize("link", ["logit", "probit"])
def test_many_short_levels_from_files(link, tmp_path, anywhere):
    panel(4, n_units=20_000, link=link).sample(frac=1, random_state=0).to_parquet(
        tmp_path / "rows.parquet", row_group_size=20_000
    )
    model = GLM("binomial", link=link, formula=FORMULA, cache=False)
    row = model.fit(parerm.read(tmp_path / "rows.parquet")).coef_table().loc["x"]
    assert row["ci_lower"] < 1 < row["ci_upper"] < 1.2


def test_a_negligible_bias_costs_no_round():
    data = panel(8000, n_units=10)
    model = GLM("binomial", formula=FORMULA).fit(data)
    plain = GLM("binomial", formula=FORMULA, bias_correction=None).fit(data)
    assert model.report_.bias_correction == "negligible"
    assert model.report_.rounds == plain.report_.rounds


def test_pairs_without_a_conditional_likelihood_are_refused():
    with pytest.raises(ValueError, match="bias_correction=None"):
        GLM("binomial", link="probit", formula=FORMULA).fit(panel(2))


def test_a_ridge_fit_tests_the_corrected_slopes():
    data = panel(4)
    plain = GLM("binomial", formula=FORMULA).fit(data).coef_table()
    table = LogisticRegression(C=0.01, formula=FORMULA).fit(data).coef_table()
    assert_allclose(table["unpenalised"], plain["estimate"], atol=1e-4)


def test_refits_follow_a_saved_model(tmp_path):
    data = panel(2)
    GLM("binomial", formula=FORMULA).fit(data).save(tmp_path / "model.json")
    model, kept = parerm.load(tmp_path / "model.json"), informative(data)
    fits = [ConditionalLogit(kept["y"], kept[c], groups=kept["unit"]) for c in (["x", "z"], ["x"])]
    larger, smaller = (fit.fit(method="newton", disp=0).llf for fit in fits)
    statistic = model.anova(data, test="lr").loc["z", "statistic"]
    assert_allclose(statistic, 2 * (larger - smaller), rtol=1e-4)
    with pytest.warns(parerm.StandardErrorWarning, match="about 2 rows"):
        assert model.marginal_effects(data)["ci_lower"].isna().all()


def test_marginal_effects_are_those_of_the_plain_fit_whose_biases_cancel(tmp_path):
    data = panel(4, n_units=3000)
    GLM("binomial", formula=FORMULA).fit(data).save(tmp_path / "model.json")
    row = parerm.load(tmp_path / "model.json").marginal_effects(data).loc["x"]
    assert row["ci_lower"] < (data["chance"] * (1 - data["chance"])).mean() < row["ci_upper"]
