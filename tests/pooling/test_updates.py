import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone

import parerm
from parerm import GLM, GLMCV, LinearRegression, LogisticRegression, Ridge
from tests.pooling.sites import distance, errors, make_site, pool, rounds
from tests.support import make_rows, pooled

DRIFTS = pytest.mark.filterwarnings("ignore:The model may have drifted")


def added(estimator, tables, **roles):
    model = clone(estimator).fit(tables[0], "y", **roles)
    for table in tables[1:]:
        model.partial_fit(table)
    return model


def alike(family, count=5, n_rows=10_000):
    return [make_site(k, family, n_rows, unlike=0) for k in range(count)]


def test_least_squares_with_new_levels_is_that_of_statsmodels():
    tables = [make_site(k, "gaussian") for k in range(5)]
    model = added(LinearRegression(cov_type="model"), tables)
    expected = smf.ols("y ~ age + dose + ward + smokes", pool(tables)).fit()
    names = ["Intercept", "age", "dose", *(f"ward[T.{w}]" for w in "bcde"), "smokes[T.True]"]
    assert_allclose(model.coef_table()["estimate"], expected.params[names], rtol=1e-9)
    assert_allclose(errors(model), expected.bse[names], rtol=1e-9)
    assert_allclose([model.report_.deviance, model.report_.n_rows], [expected.ssr, 12_800])
    assert model.report_.distance < 1e-6


@pytest.mark.parametrize(
    "estimator",
    [
        Ridge(alpha=300.0),
        GLM(alpha=0.1),
        GLM(fit_intercept=False),
        GLM(formula="~ ward * age + I(age**2)"),
        GLM(method="average", n_shards=2, shuffle=True),
    ],
)
@pytest.mark.filterwarnings("ignore:The coefficients are exact")
def test_every_least_squares_model_is_exact(estimator):
    tables = [make_site(k, "gaussian") for k in range(5)]
    exact = clone(estimator).set_params(method="refine").fit(pool(tables), "y")
    model = added(estimator, tables)
    assert_allclose(model.coef_, exact.coef_, rtol=1e-8)
    assert_allclose(errors(model), errors(exact), rtol=0.03)


@pytest.mark.parametrize(
    ("estimator", "family"),
    [
        (GLM("binomial"), "binomial"),
        (LogisticRegression(C=0.01), "binomial"),
        (GLM("poisson", cov_type="model"), "poisson"),
        (GLM("gamma", cov_type="HC1"), "gamma"),
        (GLM("multinomial"), "multinomial"),
        (LogisticRegression(), "multinomial"),
        (GLM("huber"), "gaussian"),
    ],
)
@DRIFTS
def test_batches_of_one_population_end_at_the_pooled_fit_with_its_errors(estimator, family):
    tables = alike(family)
    model, exact = added(estimator, tables), clone(estimator).fit(pool(tables), "y")
    assert distance(model, exact) < max(model.report_.distance, 0.1) < 0.5
    assert_allclose(errors(model), errors(exact), rtol=0.02)


@pytest.mark.parametrize("family", ["binomial", "poisson", "gamma", "multinomial"])
@pytest.mark.parametrize(("unlike", "n_rows"), [(0, 300), (0.3, 5000), (1, 2000), (2, 20_000)])
def test_the_drift_is_estimated_and_warned_of(family, unlike, n_rows):
    tables = [make_site(k, family, n_rows, unlike) for k in range(5)]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = added(GLM(family), tables)
    drift = distance(model, GLM(family).fit(pool(tables), "y"))
    assert 0.8 * drift < model.report_.distance < 12 * drift
    assert drift <= 0.1 or "warm_start" in str(caught[-1].message)


@DRIFTS
def test_the_drift_of_a_rare_level_is_seen():
    tables = alike("poisson", 2, 50_000)
    for table, mean in zip(tables, (1.0, 3.0), strict=True):
        table.loc[:39, "ward"] = "z"
        table.loc[:39, "y"] = np.random.default_rng(0).poisson(mean, 40)
    model = added(GLM("poisson"), tables)
    drift = distance(model, GLM("poisson").fit(pool(tables), "y"))
    assert 0.5 < drift < model.report_.distance < 5 * drift


@DRIFTS
def test_a_refit_from_the_updated_model_has_no_drift():
    tables = [make_site(k) for k in range(5)]
    model = added(GLM("binomial"), tables).set_params(warm_start=True).fit(pool(tables), "y")
    assert model.report_.doubt is None
    assert distance(model, GLM("binomial").fit(pool(tables), "y")) < 0.01


@DRIFTS
def test_a_saved_model_takes_files_as_the_one_in_memory_takes_frames(tmp_path, anywhere):
    tables = [make_site(k) for k in range(4)]
    GLM("binomial", cache=False).fit(tables[0], "y").save(tmp_path / "model.json")
    for table in tables[1:]:
        table.assign(unused="a")[["unused", *table.columns[::-1]]].to_csv(
            tmp_path / "day.csv", index=False
        )
        model = parerm.load(tmp_path / "model.json").partial_fit(parerm.read(tmp_path / "day.csv"))
        model.save(tmp_path / "model.json")
    expected = added(GLM("binomial"), tables)
    assert distance(model, expected) < 0.01
    assert_allclose(model.report_.distance, expected.report_.distance, rtol=0.05)


@pytest.mark.parametrize("kind", [np.asarray, sparse.csr_array])
def test_arrays_with_weights_and_offsets_one_row_at_a_time(kind):
    X, y = make_rows(130, family="gaussian")
    rng = np.random.default_rng(0)
    w, offset, model = rng.uniform(0.5, 2, 130), rng.normal(size=130), GLM(cov_type=None)
    for rows in [slice(100), *(slice(k, k + 1) for k in range(100, 130))]:
        model.partial_fit(kind(X[rows]), y[rows], sample_weight=w[rows], offset=offset[rows])
    assert pooled(X, y, "gaussian", w, offset).distance(model) < 1e-8


@DRIFTS
def test_a_day_may_have_one_class_and_a_level_that_sorts_first():
    first, day = make_site(1), make_site(0)
    calm = day[(day.y == 0) & (day.ward != "a")].head(10)
    model = added(GLM("binomial"), [first, calm, day])
    exact = GLM("binomial", reference={"ward": "b"}).fit(pool([first, calm, day]), "y")
    assert distance(model, exact) < model.report_.distance


def test_an_aliased_term_is_estimated_once_new_rows_determine_it():
    tables = [make_site(k, "gaussian").assign(year=2020.0 + k) for k in range(3)]
    with pytest.warns(parerm.CollinearityWarning, match="year"):
        model = GLM(cov_type="model").fit(tables[0][:1000], "y")
    with pytest.warns(parerm.CollinearityWarning, match="year"):
        model.partial_fit(tables[0][1000:])
    model.partial_fit(pool(tables[1:]))
    assert distance(model, GLM().fit(pool(tables), "y")) < 1e-7


def test_a_separated_level_stays_so_until_new_rows_contradict_it():
    first, without, same, contrary = alike("binomial", 4)
    for table, y in ((first, 0), (same, 0), (contrary, [0, 1] * 10)):
        table.loc[:19, "ward"], table.loc[:19, "y"] = "z", y
    with pytest.warns(parerm.SeparationWarning):
        model = GLM("binomial").fit(first, "y")
    for table in (without, same):
        with pytest.warns(parerm.SeparationWarning, match=r"1 term.*ward\[z\]"):
            model.partial_fit(table)
        assert model.coef_[4] < -10
    with pytest.warns(parerm.AveragingWarning, match="unknown distance.*warm_start"):
        model.partial_fit(contrary)


def test_a_new_level_with_few_rows_is_warned_of():
    first, day = alike("gaussian", 2)
    day.loc[:2, "ward"] = "z"
    with pytest.warns(parerm.StandardErrorWarning, match=r"ward\[z\]. \(3.0\)"):
        added(GLM(cov_type="HC0"), [first, day])


def test_a_sandwich_whose_earlier_residuals_have_changed_much_is_withheld():
    first, day = alike("gaussian", 2)
    with pytest.warns(parerm.StandardErrorWarning, match="coefficients are exact"):
        model = added(GLM(), [first, day.assign(y=day.y + day.dose)])
    assert model.coef_table()["std_error"].isna().all()


@DRIFTS
def test_combined_shares_and_a_cross_validated_model_take_more_rows():
    tables = alike("binomial", 3)
    model = rounds(GLM("binomial"), tables[:2], 2, y="y").partial_fit(tables[2])
    assert distance(model, GLM("binomial").fit(pool(tables), "y")) < 0.1
    model = added(GLMCV("binomial", alphas=[0.01, 0.001], cv=2), tables)
    assert distance(model, GLM("binomial", alpha=model.alpha_).fit(pool(tables), "y")) < 0.1


@pytest.mark.parametrize(
    ("change", "arguments", "cause"),
    [
        (lambda t: t.drop(columns="dose"), {}, "lacks columns.*dose"),
        (lambda t: t.assign(ward=1.5), {}, "ward. is a factor"),
        (lambda t: t.assign(dose="high"), {}, "dose. is a factor"),
        (lambda t: t.assign(y=2), {}, "labels.*2"),
        (lambda t: t.assign(dose=np.inf), {}, "dose"),
        (lambda t: t.head(0), {}, "no rows"),
        (lambda t: t, {"offset": "dose"}, "without an offset"),
        (lambda t: t, {"clusters": "ward"}, "cluster"),
        (lambda t: t, {"classes": [0, 1, 2]}, "classes has"),
    ],
)
@DRIFTS
def test_bad_rows_are_refused_and_leave_the_model_as_it_was(change, arguments, cause):
    model = GLM("binomial").fit(make_site(0), "y")
    before = model.coef_.copy()
    with pytest.raises(ValueError, match=cause):
        model.partial_fit(change(make_site(2)), **arguments)
    assert_array_equal(model.coef_, before)
    assert model.report_.n_rows == 3000


def test_models_without_the_sums_say_why():
    table = make_site(0)
    for model, cause in [
        (GLM(cov_type=None).fit(table, "y"), "no covariance"),
        (GLM(alpha=0.1, l1_ratio=1.0).fit(table, "y"), "L1"),
        (GLM().fit(table, "y", clusters=np.arange(3000) // 3), "cluster"),
        (GLM().fit(table, "y").set_params(family="poisson"), "family"),
    ]:
        with pytest.raises(ValueError, match=cause):
            model.partial_fit(table)


def test_a_version_1_model_says_what_it_lacks():
    paths = sorted((Path(__file__).parents[1] / "storage" / "version_1").glob("*.json"))
    model = next(m for m in map(parerm.load, paths) if m._fitted.cov_type == "HC0")
    with pytest.raises(ValueError, match=r"version 1.*warm_start"):
        model.partial_fit(pd.DataFrame({"y": [1]}))


def test_a_dot_takes_new_rows_with_their_columns_in_another_order():
    first, day = alike("gaussian", 2)
    model = GLM(formula="y ~ .^2", cov_type="model").fit(first).partial_fit(day[day.columns[::-1]])
    assert distance(model, GLM(formula="y ~ .^2").fit(pool([first, day]))) < 1e-7


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"formula": "sqrt(dose) ~ ward"}, "another target"),
        ({"formula": "dose ~ ward"}, "another target"),
        ({"alpha": 0.1}, "other levels a term"),
        ({"reference": {"ward": "c"}}, "baseline .c"),
    ],
)
def test_parameters_that_the_earlier_rows_cannot_follow_are_refused(tmp_path, change, cause):
    first, day = alike("gaussian", 2)
    GLM(formula="log(dose) ~ ward").fit(first).save(tmp_path / "model.json")
    assert parerm.load(tmp_path / "model.json").partial_fit(day).report_.converged
    with pytest.raises(ValueError, match=cause):
        parerm.load(tmp_path / "model.json").set_params(**change).partial_fit(day)


def test_weights_that_only_later_rows_have_are_warned_of():
    first, day = alike("gaussian", 2)
    model = GLM(cov_type="model").fit(first, "y")
    with pytest.warns(UserWarning, match="given weights, and others none"):
        model.partial_fit(day, sample_weight=day.dose.to_numpy())


def with_a_rare_level(level, draw):
    """Two days, between which only that level changes."""
    rng, days = np.random.default_rng(0), []
    for day in range(2):
        ward = rng.choice([level, "m", "n"], 20_000, p=[0.01, 0.5, 0.49])
        days.append(pd.DataFrame({"ward": ward, "y": draw(rng, day * (ward == level))}))
    return days


@pytest.mark.parametrize("level", ["a", "z"])
def test_the_drift_of_a_rare_level_is_seen_if_it_is_the_baseline_too(tmp_path, level):
    days = with_a_rare_level(level, lambda rng, moved: rng.poisson(np.exp(0.5 * moved)))
    GLM("poisson").fit(days[0], "y").save(tmp_path / "model.json")
    with pytest.warns(parerm.AveragingWarning, match="drifted"):
        model = parerm.load(tmp_path / "model.json").partial_fit(days[1])
    true = distance(model, GLM("poisson").fit(pool(days), "y"))
    assert 0.1 < true < model.report_.distance < 3 * true


@pytest.mark.parametrize("level", ["a", "z"])
@pytest.mark.parametrize("size", [1.0, 0.01])
@pytest.mark.filterwarnings("ignore::parerm.StandardErrorWarning")
def test_a_levels_stale_residuals_are_measured_against_its_own(level, size):
    days = with_a_rare_level(level, lambda rng, moved: rng.normal(2.0 * moved))
    days = [day.assign(y=day.y * np.where(day.ward == level, size, 1.0)) for day in days]
    with pytest.warns(parerm.AveragingWarning, match="coefficients are exact"):
        combined = parerm.combine([GLM().share(day, "y") for day in days])
    for model in (added(GLM(), days), combined):
        assert model.mean_interval(days[0][days[0].ward == level]).ci_lower.isna().any()


def test_libsvm_files_of_other_widths_get_a_remedy_that_works(tmp_path):
    rows = [f"{k % 7} 1:{k % 5 + 1} 2:{k % 3 + 1}" for k in range(60)]
    narrow, wide = tmp_path / "narrow.svm", tmp_path / "wide.svm"
    narrow.write_text("\n".join(rows))
    wide.write_text("\n".join(f"{row} 3:{k % 4 + 1}" for k, row in enumerate(rows)))
    estimator = GLM(alpha=0.1, cov_type="model")
    with pytest.raises(ValueError, match="--n-features"):
        parerm.combine([estimator.share(parerm.read(path)) for path in (narrow, wide)])
    with pytest.raises(ValueError, match="--n-features"):
        estimator.fit(parerm.read(narrow)).partial_fit(parerm.read(wide))
    shares = [estimator.share(parerm.read(path, n_features=3)) for path in (narrow, wide)]
    estimator.fit(parerm.read(narrow, n_features=3)).partial_fit(parerm.read(wide))
    assert_allclose(estimator.coef_, parerm.combine(shares).coef_)
