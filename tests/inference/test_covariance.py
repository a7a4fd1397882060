import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import sparse, special

from parerm import GLM, LogisticRegression, StandardErrorWarning
from tests.support import coefficients, dummies, make_rows, make_table, pooled


def test_hc0_to_hc3_with_a_row_of_high_leverage():
    rng = np.random.default_rng(0)
    x = np.r_[rng.normal(size=39), 6.0]
    y, weights = rng.poisson(np.exp(0.5 + 0.3 * x)), rng.uniform(0.5, 2, 40)
    design = sm.add_constant(x)
    mean = sm.GLM(y, design, sm.families.Poisson(), var_weights=weights).fit(tol=1e-14).mu
    bread = np.linalg.inv(design.T * (weights * mean) @ design)
    left = 1 - weights * mean * np.sum(design @ bread * design, axis=1)
    errors = []
    for name, factor in {"HC0": 1, "HC1": 40 / 38, "HC2": 1 / left, "HC3": left**-2}.items():
        meat = design.T * ((weights * (y - mean)) ** 2 * factor) @ design
        with pytest.warns(StandardErrorWarning, match='"x0".*an extreme value'):
            model = GLM("poisson", cov_type=name, n_shards=3).fit(x[:, None], y, weights)
        assert_allclose(model.covariance_, bread @ meat @ bread, rtol=1e-7)
        assert name in str(model.summary())
        errors.append(model.coef_table().std_error["x0"])
    assert (np.diff(errors) > 0).all()


@pytest.mark.parametrize("cov_type", ["HC1", "HC2", "HC3", "model"])
def test_least_squares_equals_statsmodels(cov_type):
    table = make_table(200).rename(columns={"y": "x"})
    y = np.random.default_rng(1).normal(size=200) * table["size"].to_numpy()
    design = sm.add_constant(np.c_[dummies(table), table.x])
    expected = sm.OLS(y, design).fit(cov_type=cov_type.replace("model", "nonrobust"))
    found = GLM(cov_type=cov_type, n_shards=3).fit(table, y).covariance_
    assert_allclose(found, expected.cov_params(), rtol=1e-8)


def test_a_row_of_leverage_one_is_not_silent():
    table = make_table()
    table.loc[0, "colour"] = "violet"
    with pytest.warns(StandardErrorWarning) as caught:
        model = GLM(cov_type="HC3").fit(table, "size")
    assert "1 row with a leverage of 1" in str(caught[0].message)
    assert '"colour[violet]" (1.0)' in str(caught[1].message)
    assert np.isfinite(model.covariance_).all(axis=None)


@pytest.mark.parametrize("cov_type", ["HC0", "HC1", "HC3", "model", "cluster"])
@pytest.mark.parametrize(("family", "alpha"), [("gaussian", 0), ("binomial", 0.1), ("poisson", 0)])
def test_frequency_weights_equal_repeated_rows(family, alpha, cov_type):
    X, y = make_rows(300, 3)
    counts = np.random.default_rng(1).integers(0, 5, 300)
    groups = np.arange(300) % 50 if cov_type == "cluster" else None
    model = GLM(family, alpha=alpha, cov_type=cov_type, n_shards=3)
    rows = np.arange(300).repeat(counts)
    model.fit(X[rows], y[rows], clusters=None if groups is None else groups[rows])
    table, report = model.coef_table(), model.report_
    model.set_params(weight_type="frequency").fit(X, y, counts, clusters=groups)
    assert_allclose(model.coef_table(), table, rtol=1e-7)
    for name in ("log_likelihood", "deviance", "null_deviance", "dispersion", "aic", "tic"):
        assert getattr(model.report_, name) == pytest.approx(getattr(report, name))


@pytest.mark.parametrize("labels", ["integers", "text", "drifting", "floats"])
def test_clusters_whose_rows_lie_in_any_shards(labels, anywhere):
    table = make_table()
    group = np.random.default_rng(1).integers(0, 120, len(table))
    expected = sm.Logit(table.y.to_numpy(), sm.add_constant(dummies(table)))
    expected = expected.fit(cov_type="cluster", cov_kwds={"groups": group}, disp=0, tol=1e-12)
    names = {"text": group.astype(str), "floats": group / 7}.get(labels, group)
    lazy = dd.from_pandas(table.assign(g=names), npartitions=5)
    if labels == "drifting":
        lazy = lazy.map_partitions(
            lambda part: part.astype({"g": float}) if part.index[0] else part, meta=lazy.head(0)
        )
    model = GLM("binomial", cov_type="cluster").fit(lazy, "y", clusters="g")
    assert_allclose(model.covariance_, expected.cov_params(), rtol=1e-7)
    assert model.report_.n_clusters == 120
    assert "clustered (120 clusters)" in str(model.summary())


@pytest.mark.parametrize("family", ["binomial", "multinomial"])
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_clusters_of_one_row_give_hc1(family, form):
    X, y = make_rows(600, 3)
    y = y + (family == "multinomial") * (np.arange(600) % 2)
    weights = np.random.default_rng(1).lognormal(size=600)
    model = GLM(family, alpha=0.05, n_shards=4, cov_type="cluster")
    clustered = model.fit(form(X), y, weights, clusters=np.arange(600)).covariance_
    expected = model.set_params(cov_type="HC1").fit(X, y, weights).covariance_
    assert_allclose(clustered, expected, rtol=1e-7)


def test_clusters_are_not_summed_on_the_driver():
    X, y = make_rows(100_000, 4, "gaussian")
    report = GLM(n_shards=4).fit(X, y, clusters=np.arange(100_000) % 40_000).report_
    assert report.n_clusters == 40_000
    assert report.bytes_sent < 40_000


@pytest.mark.parametrize(
    ("options", "clusters", "message"),
    [
        ({"cov_type": "cluster"}, None, "needs clusters="),
        ({"cov_type": None}, np.arange(2000), "affect only the covariance"),
        ({}, np.zeros(2000), "one cluster"),
        ({}, np.r_[np.nan, np.arange(1999)], "Row 0, clusters.*missing"),
        ({"family": "huber", "cov_type": "model"}, None, "needs a likelihood"),
        ({"weight_type": "frequency"}, None, "needs sample_weight="),
    ],
)
def test_refusals(options, clusters, message):
    with pytest.raises(ValueError, match=message):
        GLM(**options).fit(*make_rows(), clusters=clusters)


def test_the_summary_advises_on_few_rows_and_few_clusters():
    X, y = make_rows(64, 9, "gaussian")
    assert "too narrow" in str(GLM(cov_type="HC0").fit(X, y).summary())
    assert "only 30 clusters" in str(
        GLM(cov_type="cluster").fit(*make_rows(), clusters=np.arange(2000) % 30).summary()
    )
    assert "too narrow" not in str(GLM(cov_type="HC0").fit(*make_rows()).summary())
    assert "too narrow" not in str(GLM().fit(X, y).summary())


@pytest.mark.parametrize("class_weight", ["balanced", {1: 20.0}])
def test_class_weights_with_shards_that_have_no_positives(class_weight):
    X, y = make_rows(3000, 3, intercept=-5.0)
    X, y = X[np.argsort(y)], np.sort(y)
    ratio = 20.0 if class_weight != "balanced" else (1 - y.mean()) / y.mean()
    model = LogisticRegression(np.inf, class_weight=class_weight, n_shards=16, cov_type="HC0").fit(
        X, y
    )
    expected = pooled(X, y, weights=np.where(y, ratio, 1.0))
    assert_allclose(coefficients(model), expected.coef, rtol=1e-8)
    assert_allclose(model.covariance_, expected.covariance, rtol=1e-7)
    with pytest.raises(ValueError, match="class_weight names"):
        LogisticRegression(class_weight={"1": 2.0}, cov_type="HC0").fit(X, y)


@pytest.mark.parametrize("case", ["wrong logistic", "heteroscedastic ridge"])
def test_the_generalisation_gap_and_tic_predict_the_held_out_loss(case):
    rng = np.random.default_rng(0)
    model = GLM("binomial") if "logistic" in case else GLM(alpha=0.2)

    def draw(n_rows):
        X = rng.normal(size=(n_rows, 10))
        if "logistic" in case:
            return X, 1.0 * (rng.random(n_rows) < special.expit(X[:, 0] + X[:, 1] ** 2 - 1))
        return X, X[:, 0] + np.abs(X[:, 1]) * rng.normal(size=n_rows)

    def loss(coef, X, y):
        eta = coef[0] + X @ coef[1:]
        return np.mean(np.logaddexp(0, eta) - y * eta if "logistic" in case else (eta - y) ** 2 / 2)

    test = draw(100_000)
    best, records = coefficients(model.fit(*test)), []
    for _ in range(200):
        rows = rng.integers(100_000, size=800)
        train = test[0][rows], test[1][rows]
        coef, report = coefficients(model.fit(*train)), model.report_
        assert report.tic == pytest.approx(loss(coef, *train) + report.generalization_gap)
        # The same difference at the best coefficients has mean 0, and takes out most of the noise.
        luck = loss(best, *test) - loss(best, *train)
        records.append((loss(coef, *test) - loss(coef, *train) - luck, report.generalization_gap))
    observed, predicted = pd.DataFrame(records).mean()
    assert predicted == pytest.approx(observed, rel=0.1)


def test_clusters_that_the_model_absorbs_are_not_silent():
    table = make_table()[["colour", "size"]]
    with pytest.warns(UserWarning, match="no standard error for 3 terms"):
        GLM().fit(table, "size", clusters=table.colour)
