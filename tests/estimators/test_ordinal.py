"""Ordered classes, beside R's ordinal, statsmodels, and sums that are written out in full."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.api as sm
from click.testing import CliRunner
from numpy.testing import assert_allclose
from scipy import special
from statsmodels.miscmodels.ordinal_model import OrderedModel
from statsmodels.tools.numdiff import approx_fprime

import parerm
from parerm import GLM, GLMCV
from parerm._cli import main

LEVELS = ["poor", "fair", "good", "best"]
CDF = {"logit": special.expit, "probit": special.ndtr}
both_links = pytest.mark.parametrize("link", CDF)
# R's ordinal::clm of PID ~ age + educ + income: slopes, their errors, thresholds, log-likelihood.
CLM = {
    "logit": (
        [0.001134201125, 0.047511084833, 0.057229055617],
        [0.003578809172, 0.038779580858, 0.010328659206],
        [-0.15069110748, 0.80005146329, 1.28108510488, 1.44422428004, 1.87582878783, 2.73025397371],
        -1728.9033874,
    ),
    "probit": (
        [0.000340825019, 0.029872070858, 0.034115802840],
        [0.002123464925, 0.023345685383, 0.006225940869],
        [-0.11235398041, 0.45728500260, 0.75555196231, 0.85694867241, 1.12313791830, 1.62791311477],
        -1729.0996736,
    ),
}


def draw(n_rows=600, seed=0):
    """The slopes are 0.8, -0.5 and 0.6, and the thresholds 3, 4.2 and 5.5."""
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame({"x": rng.normal(5, 1, n_rows), "z": rng.normal(size=n_rows)})
    rows["g"] = rng.choice(["a", "b"], n_rows)
    latent = columns(rows) @ [0.8, -0.5, 0.6] + rng.logistic(size=n_rows)
    return rows.assign(y=np.searchsorted([3.0, 4.2, 5.5], latent))


def columns(rows):
    return np.column_stack([rows.x, rows.z, rows.g == "b"])


def chances(theta, X, link="logit", offset=0.0):
    thresholds, slopes = np.split(theta, [len(theta) - X.shape[1]])
    below = CDF[link](thresholds - (X @ slopes + offset)[:, None])
    return np.diff(below, axis=1, prepend=0.0, append=1.0)


def losses(theta, rows, link="logit", offset=0.0):
    return -np.log(chances(theta, columns(rows), link, offset)[np.arange(len(rows)), rows.y])


def slopes_of(function, theta, step=1e-5):
    return approx_fprime(theta, function, step, centered=True)


def estimates(model):
    return np.r_[model.thresholds_, model.coef_]


def assert_same_fit(model, expected, within=0.02):
    found, table = model.coef_table(), expected.coef_table()
    assert model.report_.converged
    assert_allclose((found.estimate - table.estimate) / table.std_error, 0, atol=within)
    assert_allclose(found.std_error, table.std_error, rtol=within)
    assert_allclose(model.report_.null_deviance, expected.report_.null_deviance, rtol=1e-6)


ROWS = draw()
PLAIN = GLM("ordinal").fit(ROWS, "y")
TEXT = ROWS.assign(y=np.take(LEVELS, ROWS.y))


@both_links
def test_agrees_with_r_and_statsmodels(link):
    votes = sm.datasets.anes96.load_pandas().data
    X, y = votes[["age", "educ", "income"]], votes["PID"]
    model = GLM("ordinal", link=link, cov_type="model").fit(X, y)
    slopes, errors, thresholds, log_likelihood = CLM[link]
    assert_allclose(model.coef_, slopes, rtol=1e-5)
    assert_allclose(model.thresholds_, thresholds, rtol=1e-5)
    assert_allclose(model.coef_table().std_error[X.columns], errors, rtol=1e-5)
    assert_allclose(model.report_.log_likelihood, log_likelihood)
    assert_allclose(model.report_.aic, 18 - 2 * log_likelihood)
    peer = OrderedModel(y, X, distr=link)
    theirs = np.r_[slopes, thresholds[0], np.log(np.diff(thresholds))]
    assert_allclose(model.predict(X), peer.predict(theirs), atol=1e-6)
    assert_allclose(model.report_.null_deviance, -2 * peer.loglike(peer.start_params))
    assert model.coef_table().index[:2].tolist() == ["0|1", "1|2"]


@both_links
@pytest.mark.parametrize("is_clustered", [False, True])
def test_the_sandwich_with_weights_and_an_offset(link, is_clustered):
    rng = np.random.default_rng(1)
    weights, offset, clusters = rng.uniform(1, 3, 600), rng.normal(0, 0.3, 600), np.arange(600) % 40
    model = GLM("ordinal", link=link, cov_type="cluster" if is_clustered else "HC0", n_shards=3)
    model.fit(ROWS, "y", weights, offset=offset, clusters=clusters if is_clustered else None)

    def scores(theta):
        return slopes_of(lambda t: weights * losses(t, ROWS, link, offset), theta)

    own = scores(estimates(model))
    bread = np.linalg.inv(slopes_of(lambda t: scores(t).sum(axis=0), estimates(model), 1e-4))
    assert_allclose(bread @ own.sum(axis=0), 0, atol=1e-6)
    if is_clustered:
        own = pd.DataFrame(own).groupby(clusters).sum().to_numpy() * np.sqrt(40 / 39 * 599 / 594)
    assert_allclose(model.covariance_, bread @ own.T @ own @ bread, rtol=1e-3, atol=1e-7)
    null = GLM("ordinal", link=link, formula="y ~ 1").fit(ROWS, None, weights, offset=offset)
    assert_allclose(model.report_.null_deviance, null.report_.deviance)
    explained = 1 - model.report_.deviance / null.report_.deviance
    assert_allclose(model.score(ROWS, "y", weights, offset=offset), explained)


def test_frequency_weights_repeat_rows():
    counts = np.arange(600) % 3 + 1
    repeated = GLM("ordinal").fit(ROWS.loc[ROWS.index.repeat(counts)], "y")
    model = GLM("ordinal", weight_type="frequency").fit(ROWS, "y", counts)
    assert_allclose(model.coef_table(), repeated.coef_table(), rtol=1e-6, atol=1e-12)


@both_links
@pytest.mark.parametrize("clusters", [None, np.arange(600) // 30])
def test_two_classes_give_the_binomial_fit(link, clusters):
    rows = ROWS.assign(y=ROWS.y > 1)
    model, binomial = (
        GLM(family, link=link).fit(rows, "y", clusters=clusters)
        for family in ("ordinal", "binomial")
    )
    assert_allclose(estimates(model), np.r_[-binomial.intercept_, binomial.coef_], rtol=1e-7)
    kept = ["std_error", "df"]
    assert_allclose(model.coef_table()[kept], binomial.coef_table()[kept], rtol=1e-6)
    assert_allclose(model.predict(rows)[:, 1], binomial.predict(rows))


def test_default_intervals_cover():
    truth, covered = [3.0, 4.2, 5.5, 0.8, -0.5, 0.6], []
    for seed in range(150):
        table = GLM("ordinal").fit(draw(80, seed), "y").coef_table()
        covered.append((table.ci_lower < truth) & (truth < table.ci_upper))
    assert 0.93 <= np.mean(covered) <= 0.98


@pytest.mark.parametrize("cov_type", ["auto", "named"])
@pytest.mark.parametrize("clusters", [None, np.arange(600) // 10])
def test_a_class_of_one_row_leaves_the_other_errors_alone(cov_type, clusters):
    if cov_type == "named":
        cov_type = "HC3" if clusters is None else "CR2"
    usual, rare = (
        GLM("ordinal", cov_type=cov_type).fit(rows, "y", clusters=clusters).coef_table().std_error
        for rows in (ROWS, ROWS.assign(y=np.r_[ROWS.y[0] - 0.5, ROWS.y[1:]]))
    )
    assert_allclose(rare[-3:], usual[-3:], rtol=0.01)


def test_every_declared_order_is_followed(tmp_path):
    declared = ["awful", *LEVELS]  # no row has the first
    frame = TEXT.assign(y=pd.Categorical(TEXT.y, declared, ordered=True))
    frame.to_parquet(tmp_path / "rows.parquet")
    polars = pl.from_pandas(TEXT).with_columns(pl.col("y").cast(pl.Enum(declared)))
    X = frame.drop(columns="y")
    for arguments in [
        (frame, "y"),
        (X, frame.y),
        (X, frame.y.array),
        (polars, "y"),
        (polars.lazy(), "y"),
        (X, polars["y"]),
        (pa.Table.from_pandas(frame), "y"),
        (parerm.read(tmp_path / "rows.parquet"), "y"),
    ]:
        model = GLM("ordinal").fit(*arguments)
        assert model.classes_.tolist() == LEVELS
        assert_allclose(estimates(model), estimates(PLAIN))
    reverse = GLM("ordinal", class_order=LEVELS[::-1]).fit(frame, "y")
    assert_allclose(reverse.coef_, -PLAIN.coef_)
    halves = GLM("ordinal").fit(ROWS.assign(y=ROWS.y / 2 + 9), "y")
    assert halves.classes_.tolist() == [9, 9.5, 10, 10.5]


def test_text_without_an_order_is_refused(tmp_path):
    unordered = TEXT.astype({"y": "category"})
    unordered.to_parquet(path := tmp_path / "rows.parquet")
    for rows in (TEXT, unordered, pl.from_pandas(TEXT), parerm.read(path)):
        with pytest.raises(ValueError, match=r"declares none.*class_order"):
            GLM("ordinal").fit(rows, "y")


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (GLM("ordinal", class_order=LEVELS[1:]), '"poor", which are not in the order'),
        (GLM("ordinal", class_order=LEVELS * 2), "each label once"),
        (GLM("multinomial", class_order=LEVELS), "needs the ordinal family"),
        (GLM("ordinal", fit_intercept=False), "thresholds are its intercepts"),
        (GLM("ordinal", pos_label="best"), "no positive class"),
    ],
)
def test_bad_parameters_are_refused(model, message):
    with pytest.raises(ValueError, match=message):
        model.fit(TEXT, "y")


@both_links
def test_effects_and_predictions_by_class(link):
    model, X = GLM("ordinal", link=link).fit(ROWS, "y"), columns(ROWS)

    def mean(theta, X):
        return chances(theta, X, link).mean(axis=0)

    def effects(theta):
        steps = [(mean(theta, X + h) - mean(theta, X - h)) / 2e-4 for h in 1e-4 * np.eye(3)[:2]]
        at_a = X * [1, 1, 0]
        return np.column_stack(
            [*steps, mean(theta, at_a + np.eye(3)[2]) - mean(theta, at_a)]
        ).ravel()

    for table, function in [
        (model.marginal_effects(ROWS), effects),
        (model.average_prediction(ROWS), lambda theta: mean(theta, X)),
    ]:
        jacobian = slopes_of(function, estimates(model), 1e-4)
        variances = np.diag(jacobian @ model.covariance_.to_numpy() @ jacobian.T)
        assert_allclose(table.estimate, function(estimates(model)), atol=1e-8)
        assert_allclose(table.std_error, np.sqrt(variances), rtol=1e-4)


def test_what_else_follows_a_fit():
    assert PLAIN.wald_test().terms == ("x", "z", "g[b]")
    assert_allclose(PLAIN.anova().statistic, PLAIN.coef_table().z[3:] ** 2)
    without = GLM("ordinal").fit(ROWS.drop(columns="z"), "y").report_.deviance
    assert_allclose(PLAIN.anova(ROWS, test="lr").statistic["z"], without - PLAIN.report_.deviance)
    assert_allclose(PLAIN.residuals(ROWS), np.eye(4)[ROWS.y] - PLAIN.predict(ROWS))
    assert_allclose(np.sum(PLAIN.residuals(ROWS, kind="deviance") ** 2), PLAIN.report_.deviance)
    assert len(PLAIN.calibration(ROWS, n_bins=3).table) == 12
    assert_allclose(PLAIN.weights_table().weight[:5], estimates(PLAIN)[:5])
    some = ROWS[ROWS.y != 1]
    entropy = special.entr(some.y.value_counts(normalize=True)).sum()
    assert_allclose(PLAIN.score(some), 1 - losses(estimates(PLAIN), some).mean() / entropy)


@pytest.mark.parametrize("l1_ratio", [0.0, 0.5, 1.0])
def test_a_penalty_spares_the_thresholds(l1_ratio):
    model = GLM("ordinal", alpha=0.06, l1_ratio=l1_ratio, drop_first=True, tol=1e-6).fit(ROWS, "y")
    gradient, slopes = slopes_of(lambda t: losses(t, ROWS).mean(), estimates(model)), model.coef_
    assert_allclose(gradient[:3], 0, atol=1e-7)
    rest, is_zero = gradient[3:] + 0.06 * (1 - l1_ratio) * slopes, slopes == 0
    assert_allclose(rest[~is_zero], -0.06 * l1_ratio * np.sign(slopes[~is_zero]), atol=1e-7)
    assert (np.abs(rest[is_zero]) <= 0.06 * l1_ratio).all()
    assert_allclose(model.path(ROWS, "y", alphas=[0.1, 0.06]).iloc[1], estimates(model), atol=1e-5)
    if not l1_ratio:
        assert_allclose(model.coef_table().unpenalised, estimates(PLAIN), rtol=1e-5)


def test_cross_validation_scores_the_held_out_rows():
    folds = [(np.arange(300), np.arange(300, 600)), (np.arange(300, 600), np.arange(300))]
    model = GLMCV("ordinal", alphas=[0.5, 0.01], cv=folds, drop_first=True, tol=1e-5).fit(ROWS, "y")
    for alpha, found in model.cv_results_.mean_loss.items():
        fits = [
            GLM("ordinal", alpha=alpha, drop_first=True).fit(ROWS.iloc[a], "y") for a, _ in folds
        ]
        held = [losses(estimates(f), ROWS.iloc[b]) for f, (_, b) in zip(fits, folds, strict=True)]
        assert_allclose(found, np.mean(held), rtol=1e-6)
    with pytest.raises(ValueError, match="Merge rare classes"):
        GLMCV("ordinal", alphas=2).fit(ROWS.assign(y=np.r_[1.5, ROWS.y[1:]]), "y")


@pytest.mark.parametrize(("method", "rho"), [("refine", "auto"), ("admm", "auto"), ("admm", 0.2)])
def test_shards_may_lack_classes(method, rho):
    model = GLM("ordinal", method=method, admm_rho=rho, n_shards=5, shuffle=False, max_iter=500)
    rows = ROWS.assign(x=ROWS.x - 4).sort_values("y")
    assert_same_fit(model.fit(rows, "y"), GLM("ordinal").fit(rows, "y"))


@pytest.mark.parametrize(("is_sorted", "most_reads"), [(False, 2), (True, 3)])
def test_files_take_few_reads(anywhere, tmp_path, is_sorted, most_reads):
    rows = draw(150_000).assign(shift=lambda t: t.z**2 / 9)
    rows = rows.sort_values("y") if is_sorted else rows
    for k in range(10):
        rows.iloc[k * 15_000 : (k + 1) * 15_000].to_parquet(tmp_path / f"{k}.parquet", index=False)
    model = GLM("ordinal", cache=False).fit(parerm.read(tmp_path), "y", offset="shift")
    assert model.report_.data_reads <= most_reads
    assert_same_fit(model, GLM("ordinal", tol=1e-5).fit(rows, "y", offset="shift"))


def test_collinear_columns_are_dropped_and_thresholds_never():
    rows = ROWS.assign(is_a=1.0 * (ROWS.g == "a"), one=1.0)
    with pytest.warns(parerm.CollinearityWarning, match='"is_a".*"one"'):
        model = GLM("ordinal").fit(rows, "y")
    assert_allclose(estimates(model), [*estimates(PLAIN), 0, 0])
    assert_allclose(model.predict(rows), PLAIN.predict(ROWS))
    nearly = GLM("ordinal").fit(ROWS.assign(z=ROWS.x + 1e-5 * ROWS.z), "y")
    assert_allclose(nearly.coef_table().z["z"], PLAIN.coef_table().z["z"], rtol=1e-6)


@both_links
def test_separation_is_diagnosed(link):
    rows = ROWS.assign(g=ROWS.g.mask((ROWS.y == 3) & (ROWS.index < 80), "c"))
    with pytest.warns(parerm.SeparationWarning, match=r'1 term cannot be estimated: "g\[c\]"'):
        model = GLM("ordinal", link=link).fit(rows, "y")
    rest = GLM("ordinal", link=link).fit(rows[rows.g != "c"], "y")
    assert_allclose(estimates(model)[:-1], estimates(rest), rtol=1e-5)
    with pytest.warns(parerm.SeparationWarning, match="Complete separation"):
        GLM("ordinal", link=link).fit(ROWS[["x"]], np.searchsorted([4, 5, 6], ROWS.x))


def test_many_models_may_have_other_classes():
    rows = TEXT.assign(y=pd.Categorical(TEXT.y, LEVELS, ordered=True))
    rows = rows[(rows.g == "a") | (rows.y != "fair")]
    many = parerm.fit_many(GLM("ordinal"), rows, "y", by="g")
    found, own = many.predict(rows), rows[rows.g == "b"].drop(columns="g")
    assert found.columns.tolist() == LEVELS
    expected = np.insert(GLM("ordinal").fit(own, "y").predict(own), 1, 0.0, axis=1)
    assert_allclose(found.loc[own.index], expected)


def test_the_commands_and_a_saved_model(tmp_path):
    rows, saved, out = (str(tmp_path / name) for name in ("rows.csv", "model.json", "out.csv"))
    TEXT.to_csv(rows, index=False)

    def run(*words):
        result = CliRunner().invoke(main, words)
        assert result.exit_code == 0, result.output
        return result.output

    flags = ["--family", "ordinal", "--class-order", ",".join(LEVELS), "--output", saved]
    assert "poor < fair < good < best" in run("fit", rows, "--target", "y", *flags)
    model = parerm.load(saved)
    assert_allclose(model.coef_table(), PLAIN.coef_table(), rtol=1e-6)
    assert_allclose(model.predict(TEXT), PLAIN.predict(ROWS), rtol=1e-6)
    run("predict", saved, rows, "--output", out)
    assert_allclose(pd.read_csv(out), PLAIN.predict(ROWS), rtol=1e-6)
    assert "accuracy" in run("score", saved, rows).lower()
    assert "each class" in run("effects", saved, rows)
