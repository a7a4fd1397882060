"""Each family against R 4.2.2 (glm, nnet and sandwich 3.0-2), statsmodels and scikit-learn."""

import re

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from sklearn import linear_model

from examples.squared_hinge import SquaredHinge
from parerm import (
    GLM,
    CollinearityWarning,
    LogisticRegression,
    PredictionWarning,
    SeparationWarning,
    StandardErrorWarning,
    losses,
)
from tests.support import coefficients, make_rows, make_table

# fmt: off
FROM_R = {
    "binomial": {
        "data": ("anes96", "vote"),
        "features": "popul TVnews selfLR ClinLR DoleLR PID age educ income",
        "coef": [-2.215852282, -4.011511718e-05, 0.01734383805, 0.5898264154, -0.8684650399,
            -0.4342613643, 1.026372683, 0.002218304607, 0.04405776303, 0.02237818226],
        "model": [1.0479147, 0.0001196236079, 0.05114191944, 0.1165182011, 0.1148112506,
            0.1052419001, 0.08027185898, 0.008577956121, 0.08899295307, 0.02410354442],
        "HC0": [1.124799774, 0.0001675344841, 0.04990443219, 0.1294995266, 0.1233643095,
            0.1073179747, 0.08596014297, 0.008209455194, 0.09089495631, 0.02204220831],
        "HC3": [1.163607222, 0.0001820060616, 0.05149149375, 0.1340810587, 0.1270504944,
            0.1111982549, 0.08794655596, 0.008464795144, 0.09340839976, 0.02277169796],
        "log_likelihood": -212.428543158343,
    },
    "poisson": {
        "data": ("randhie", "mdvis"),
        "features": "lncoins idp lpi fmde physlm disea hlthg hlthf hlthp",
        "coef": [0.7003528786, -0.05253511535, -0.2470867941, 0.0352902017, -0.03457750672,
            0.2717139788, 0.03394147448, -0.0126350344, 0.05405632989, 0.2061151184],
        "model": [0.01116266713, 0.002883989198, 0.0106172519, 0.001828336844, 0.001612848526,
            0.01223913844, 0.0005647649744, 0.009250611226, 0.01530987068, 0.02627928272],
        "HC0": [0.02855270525, 0.007204999144, 0.02683527895, 0.00460687485, 0.004137110725,
            0.03307210139, 0.001576941688, 0.02242421851, 0.04247833652, 0.07700817682],
        "HC3": [0.02860681713, 0.007212270343, 0.02686151529, 0.004612696293, 0.004141180109,
            0.03311610654, 0.001583251013, 0.0224371598, 0.04253595306, 0.07745211032],
        "log_likelihood": -62419.5885644489,
    },
    "multinomial": {
        "data": ("anes96", "PID"),
        "features": "popul selfLR age educ income",
        "coef": [-0.3745570994, -7.221001547e-05, 0.2977284591, -0.02524582894, 0.08351748722,
            0.005474238509, -2.38235247, -0.0004415092388, 0.3911178721, -0.0232090833,
            0.1778370293, 0.04975522239, -4.05409291, 0.0001350973067, 0.5717445098, -0.01377785078,
            -0.02303060369, 0.06069216724, -7.823008498, -8.332548714e-05, 1.276854991,
            -0.008629317824, 0.1968154088, 0.08567241367, -7.20907916, -0.0002205044399,
            1.343940754, -0.01826097745, 0.2136304553, 0.08197525893, -12.30394444, -0.000361242224,
            2.068673961, -0.01042609616, 0.3176919418, 0.1102799953],
        "model": [0.6153896936, 8.326720958e-05, 0.09366865287, 0.006538808517, 0.07318616293,
            0.01758247884, 0.7569768596, 0.000224485496, 0.1082718121, 0.007916298709,
            0.08519337507, 0.02218593436, 1.137084157, 9.664303425e-05, 0.1581706609, 0.01122818328,
            0.1278399332, 0.03398938028, 0.9492618699, 0.0001139709253, 0.1283991281,
            0.008403317964, 0.09387805106, 0.02611287717, 0.8355273065, 0.0001278586662,
            0.1167918988, 0.007616316396, 0.08472386842, 0.02283029226, 1.053214517,
            0.0001781845919, 0.1430867929, 0.008119034184, 0.09088388362, 0.02515520824],
        "HC0": [0.5763966805, 7.797275246e-05, 0.09952259231, 0.006119111892, 0.07325842292,
            0.0167267649, 0.7595948223, 0.0001933120764, 0.1090418122, 0.008476831573,
            0.08593893718, 0.02329337519, 1.321883719, 0.0001031690806, 0.1608156831, 0.01006305034,
            0.1262125834, 0.03971524421, 1.030357323, 0.0001196380205, 0.1370683097, 0.008528916023,
            0.09620408377, 0.02621548816, 0.8401546286, 0.0001226750836, 0.1245246884,
            0.007834739562, 0.08109472344, 0.02171064741, 1.210322212, 0.0002149681032, 0.17389101,
            0.008264409909, 0.08760096776, 0.02586143591],
        "log_likelihood": -1461.16863695724,
    },
}
# fmt: on


@pytest.mark.parametrize("n_shards", [1, 3, 16])
@pytest.mark.parametrize("family", FROM_R)
def test_equals_r(family, n_shards):
    case = FROM_R[family]
    name, target = case["data"]
    table = getattr(sm.datasets, name).load_pandas().data[[*case["features"].split(), target]]
    for cov_type in sorted(case.keys() & {"model", "HC0", "HC3"}):
        model = GLM(family, n_shards=n_shards, tol=1e-8, cov_type=cov_type).fit(table, target)
        assert_allclose(model.coef_table().estimate, case["coef"], rtol=1e-6)
        assert_allclose(model.coef_table().std_error, case[cov_type], rtol=1e-6)
    assert model.report_.log_likelihood == pytest.approx(case["log_likelihood"], rel=1e-12)


@pytest.mark.parametrize("n_shards", [1, 3])
def test_longley_has_nists_certified_digits(n_shards):
    data = sm.datasets.longley.load_pandas()
    table = GLM(n_shards=n_shards, cov_type="model").fit(data.exog, data.endog).coef_table()
    assert_allclose(table.estimate.iloc[:2], [-3482258.63459582, 15.0618722713733], rtol=1e-11)
    assert_allclose(table.std_error.iloc[:2], [890420.383607373, 84.9149257747669], rtol=1e-10)


LOG, FAMILIES = sm.families.links.Log(), sm.families
PAIRS = {
    "gaussian": (losses.Gaussian(), FAMILIES.Gaussian()),
    "logit": (losses.Binomial(), FAMILIES.Binomial()),
    "probit": (losses.Probit(), FAMILIES.Binomial(FAMILIES.links.Probit())),
    "poisson": (losses.Poisson(), FAMILIES.Poisson()),
    "negative binomial": (losses.NegativeBinomial(0.6), FAMILIES.NegativeBinomial(alpha=0.6)),
    "gamma": (losses.Gamma(), FAMILIES.Gamma(LOG)),
    "tweedie": (losses.Tweedie(1.4), FAMILIES.Tweedie(LOG, var_power=1.4)),
}


def target_for(name, signal, rng):
    if name in ("logit", "probit"):
        return signal
    counts, amounts = rng.poisson(1 + 2 * signal), rng.gamma(3, 1 + signal)
    return {"gaussian": amounts, "gamma": amounts, "tweedie": counts * amounts}.get(name, counts)


@pytest.mark.parametrize(("n_rows", "has_offset"), [(500, False), (500, True), (45_000, False)])
@pytest.mark.parametrize("name", PAIRS)
def test_equals_statsmodels(name, n_rows, has_offset):
    (loss, family), rng = PAIRS[name], np.random.default_rng(1)
    X, signal = make_rows(n_rows, 16 if n_rows > 500 else 3)
    y, offset = target_for(name, signal, rng), rng.normal(size=n_rows) / 4 if has_offset else None
    design = sm.add_constant(X)
    full, null = (sm.GLM(y, x, family, offset=offset) for x in (design, design[:, :1]))
    expected = full.fit(tol=1e-13, tol_criterion="params")
    bread = np.linalg.inv(full.hessian(expected.params, scale=1, observed=True))
    scores = full.score_obs(expected.params, scale=1)

    model = GLM(loss, n_shards=3, tol=1e-7, cov_type="HC0").fit(X, y, offset=offset)
    report = model.report_
    assert_allclose(coefficients(model), expected.params, rtol=1e-5, atol=1e-8)
    assert_allclose(np.diag(model.covariance_), np.diag(bread @ scores.T @ scores @ bread), 1e-6)
    assert report.deviance == pytest.approx(expected.deviance, rel=1e-9)
    assert report.null_deviance == pytest.approx(null.fit(tol=1e-13).deviance, rel=1e-9)
    assert report.dispersion == pytest.approx(expected.scale, rel=1e-7)
    assert model.score(X, y, offset=offset) == pytest.approx(
        1 - report.deviance / report.null_deviance
    )
    if name == "tweedie":
        assert report.log_likelihood is report.aic is None
        return
    # R takes the likelihood's scale from the deviance, and counts it as a parameter.
    has_scale = name in ("gaussian", "gamma")
    likelihood = full.loglike(expected.params, scale=expected.deviance / n_rows if has_scale else 1)
    assert report.log_likelihood == pytest.approx(likelihood, rel=1e-9)
    assert report.aic == pytest.approx(2 * (design.shape[1] + has_scale - likelihood), rel=1e-9)


def test_weighted_least_squares_has_the_likelihood_of_lm():
    X, y = make_rows(200, 3, "gaussian")
    weights = np.random.default_rng(1).lognormal(size=200)
    expected, model = sm.WLS(y, sm.add_constant(X), weights).fit(), GLM(cov_type="model")
    assert model.fit(X, y, weights).report_.log_likelihood == pytest.approx(expected.llf)
    assert_allclose(model.covariance_, expected.cov_params())


def test_proportions_with_trials_as_weights():
    rng = np.random.default_rng(0)
    X, trials = rng.normal(size=(80, 2)), rng.integers(1, 30, 80)
    successes = rng.binomial(trials, 1 / (1 + np.exp(-X[:, 0])))
    outcomes = np.c_[successes, trials - successes]
    expected = sm.GLM(outcomes, sm.add_constant(X), FAMILIES.Binomial()).fit(tol=1e-13)
    model = GLM("binomial", cov_type="model", n_shards=3).fit(X, successes / trials, trials)
    assert_allclose(model.coef_table().iloc[:, :2], np.c_[expected.params, expected.bse], 1e-7)
    report = model.report_
    assert_allclose([report.aic, report.deviance], [expected.aic, expected.deviance], 1e-9)
    assert not hasattr(model, "classes_")


def test_a_rate_model_predicts_the_observed_total():
    table = make_table().assign(exposure=lambda t: np.log(1 + t.y + t.index % 5))
    model = GLM("poisson", n_shards=3).fit(table, "count", offset="exposure")
    assert model.predict(table).sum() == pytest.approx(table["count"].sum(), rel=1e-12)


def test_a_perfect_poisson_fit_has_deviance_0():
    x = np.arange(12.0)[:, None]
    report = GLM("poisson").fit(x, 2 ** x[:, 0]).report_
    assert (report.deviance, report.converged) == (0, True)


@pytest.mark.parametrize("delta", [0.05, 1.345, 1e6])
def test_huber_zeroes_its_clipped_residuals(delta):
    X, y = make_rows(3000, 4, "gaussian")
    y[::20] += 500
    model = GLM(losses.Huber(delta), n_shards=3, cov_type="HC0").fit(X, y)
    residuals, design = y - model.predict(X), sm.add_constant(X)
    scores = design * np.clip(residuals, -delta, delta)[:, None]
    assert_allclose(scores.mean(axis=0) / scores.std(axis=0), 0, atol=1e-10)
    bread = np.linalg.inv(design.T * (abs(residuals) <= delta) @ design)
    assert_allclose(model.covariance_, bread @ scores.T @ scores @ bread, rtol=1e-6)


@pytest.mark.parametrize("C", [0.1, 1e4, np.inf])
@pytest.mark.parametrize("n_rows", [600, 60_000])
def test_multinomial_equals_scikit_learn_with_a_class_in_one_shard(n_rows, C):
    X, y = make_rows(n_rows, 8)
    y = np.where(np.arange(n_rows) < n_rows // 10, "rare", np.where(y, "a", "b"))
    options = {"C": C, "class_weight": "balanced"}
    theirs = linear_model.LogisticRegression(**options, solver="newton-cholesky", tol=1e-13)
    ours = LogisticRegression(**options, n_shards=4, tol=1e-7).fit(X, y)
    assert_allclose(coefficients(ours), coefficients(theirs.fit(X, y)), atol=1e-6)
    # At the minimum the scores sum to 0, which scikit-learn misses by 6e-6 under a weak penalty.
    scores = theirs.decision_function(X)
    assert_allclose(ours.decision_function(X), scores - scores.mean(axis=1)[:, None], atol=1e-6)
    assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), atol=1e-7)
    assert ours.score(X, y) == theirs.score(X, y)
    assert_allclose(ours.coef_table().estimate["rare"][1:], ours.coef_[2] - ours.coef_[0])
    with pytest.raises(ValueError, match='no row of the class "rare"'):
        ours.set_params(method="average", shuffle=False).fit(X, y)


@pytest.mark.parametrize("name", ["probit", "poisson", "negative binomial", "tweedie"])
def test_diagnoses_hold_for_every_loss(name):
    table = make_table()
    table["y"] = target_for(name, table.y.to_numpy(), np.random.default_rng(1))
    table.loc[:9, ["colour", "y"]] = ["violet", 0]
    model = GLM(PAIRS[name][0], n_shards=3)
    expected = model.fit(table[10:], "y").coef_table()
    with (
        pytest.warns(SeparationWarning, match=r'1 term cannot be estimated: "colour\[violet\]"'),
        pytest.warns(CollinearityWarning, match='"twice"'),
    ):
        found = model.fit(table.assign(twice=2 * table["size"]), "y").coef_table()
    assert_allclose(found.dropna().iloc[:, :2], expected.iloc[:, :2], rtol=1e-6)


def test_multinomial_diagnoses():
    table = make_table().assign(twice=lambda t: 2 * t["size"])
    table["never_red"] = (table.colour != "red") & (table.index < 60)
    with pytest.warns(SeparationWarning, match="never_red"), pytest.warns(CollinearityWarning):
        errors = GLM("multinomial", n_shards=3).fit(table, "colour").coef_table().std_error
    expected = [("green", "twice"), ("red", "twice"), ("red", "never_red")]
    assert errors.index[errors.isna()].tolist() == expected


def test_a_level_with_one_count_or_tiny_rates_is_no_separation():
    table = make_table()
    table.loc[0, ["colour", "count"]] = ["violet", 4]
    with pytest.warns(StandardErrorWarning, match="violet"):
        plain = GLM("poisson").fit(table, "count")
    with pytest.warns(StandardErrorWarning, match="violet"):
        tiny = GLM("poisson").fit(table.drop(columns="count"), table["count"] * 1e-14)
    assert_allclose(tiny.coef_, plain.coef_, atol=1e-10)
    assert plain.predict(table[:1]) == pytest.approx(4)


@pytest.mark.parametrize("options", [{}, {"cache": False}, {"method": "admm"}])
@pytest.mark.parametrize("n_rows", [2000, 100_000])
def test_a_huber_term_without_curvature_is_named_and_spoils_no_other(n_rows, options):
    X, y = make_rows(n_rows, 10, "gaussian")
    y[:2], pair = [-100.0, 100.0], np.arange(n_rows) < 2
    with pytest.warns(SeparationWarning, match='no curvature.*1 term: "x10"'):
        model = GLM("huber", n_shards=2, **options).fit(np.c_[X, pair], y)
    assert model.coef_table().std_error.isna().tolist() == [False] * 11 + [True]
    with pytest.warns(PredictionWarning, match="of 2 rows"):
        residuals = y - model.predict(np.c_[X, pair])
    scores = sm.add_constant(X) * residuals.clip(-model.family_.delta, model.family_.delta)[:, None]
    total = scores.sum(axis=0)
    assert total @ np.linalg.solve(scores.T @ scores, total) <= 0.01**2


@pytest.mark.parametrize("n_shards", [1, 4])
def test_admm_fits_a_huber_term_that_starts_without_curvature(n_shards):
    X, y = make_rows(2000, 2, "gaussian")
    X, y[0] = np.c_[X, np.arange(2000) == 0], 10.0
    with pytest.warns(StandardErrorWarning, match='"x2"'):
        found = GLM("huber", method="admm", n_shards=n_shards).fit(X, y)
    assert found.predict(X[:1]) == pytest.approx(10.0, abs=1e-3)
    assert_allclose(
        coefficients(found), coefficients(GLM("huber", cov_type=None).fit(X, y)), atol=0.01
    )


@pytest.mark.filterwarnings("ignore::parerm.SeparationWarning")
def test_a_huber_delta_in_the_wrong_units_is_not_silent():
    X, y = make_rows(2000, 3, "gaussian")
    with pytest.warns(StandardErrorWarning) as caught:
        GLM(losses.Huber(1.345)).fit(X, 5e4 * y)
    assert re.search("curvature on only.*delta", str(caught[0].message))


@pytest.mark.parametrize("cache", [True, False])
@pytest.mark.parametrize("seed", range(4))
def test_a_users_hinge_is_diagnosed_even_on_its_kink(seed, cache):
    X, y = make_rows(2000, 10, seed=seed)
    y[:5], dummy = 1.0, np.arange(2000) < 5
    with pytest.warns(SeparationWarning, match='1 term: "x10"'):
        GLM(SquaredHinge(), cache=cache).fit(np.c_[X, dummy], 2 * y - 1)


@pytest.mark.parametrize("power", [1.01, 1.99])
def test_tweedie_separation_near_the_ends_of_its_range(power):
    X, y = make_rows(500, 2)
    y, dummy = np.where(np.arange(500) < 5, 0.0, 1.0 + y), np.arange(500) < 5
    with pytest.warns(SeparationWarning, match='"x2"'):
        GLM(losses.Tweedie(power)).fit(np.c_[X, dummy], y)


def test_the_deviance_at_power_2_is_free_of_the_targets_units():
    X, y = make_rows(300, 2)
    deviances = [GLM(losses.Tweedie(2)).fit(X, (1 + y) * s).report_.deviance for s in (1, 1e15)]
    assert deviances[1] == pytest.approx(deviances[0], rel=1e-10)
