import numpy as np
import pytest
from numpy.testing import assert_allclose

from parerm import GLM, Ridge, losses
from parerm._engine.meter import Meter
from parerm._fitting.opening import Call
from parerm._studies.builtin import BUILT_IN
from parerm._studies.populations import built_in, from_table
from tests.support import coefficients, make_rows, pooled


@pytest.mark.parametrize("name", ["logistic", "overdispersed"])
def test_a_right_mean_gives_the_generating_coefficients(name):
    kind = BUILT_IN[name]
    truth = built_in(GLM(kind.family)._settings(), name, None, None).truth
    assert_allclose(truth.coef, [-0.5, *[kind.norm / np.sqrt(19)] * 19], rtol=1e-8)


def test_ridge_in_closed_form():
    truth = built_in(Ridge(alpha=250)._settings(), None, 1000, 4).truth
    slopes, missed = np.full(4, 1 / 1.25), np.full(4, 1 - 1 / 1.25)
    noise = 1 + missed @ missed
    assert_allclose(truth.coef, [-0.5, *slopes], rtol=1e-9)
    sigma = (noise * np.eye(4) + np.outer(missed, missed)) / 1.25**2
    assert_allclose(1000 * truth.covariance.iloc[1:, 1:], sigma, rtol=1e-9)
    assert_allclose(1000 * truth.covariance.iloc[0], [noise, 0, 0, 0, 0], atol=1e-9)


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("logistic", GLM("binomial", alpha=0.05)),
        ("logistic", GLM("binomial", link="probit", fit_intercept=False)),
        ("logistic", GLM()),
        ("heteroscedastic", GLM(alpha=0.3)),
        ("heteroscedastic", GLM(losses.Huber(1.345))),
        ("overdispersed", GLM("poisson")),
        ("clustered", GLM(alpha=0.3)),
    ],
    ids=str,
)
def test_the_quadrature_against_a_fit_on_many_rows(name, model):
    n_rows = 400_000
    population = built_in(model._settings(), name, n_rows, 3)
    rows = population.rows.draw(np.random.default_rng(0), n_rows)
    model.fit(rows.design.dense.values, rows.target, clusters=rows.clusters)
    truth, covariance = population.truth.coef, population.truth.covariance.to_numpy()
    errors = np.sqrt(covariance.diagonal())
    assert np.abs((coefficients(model)[-len(truth) :] - truth) / errors).max() < 3.5
    assert np.abs((model.covariance_ - covariance) / np.outer(errors, errors)).max(axis=None) < 0.05


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("name", ["two-way", "few-clusters"])
def test_the_covariance_of_grouped_rows_against_their_gradients(name, fit_intercept):
    model = GLM(alpha=3.0, fit_intercept=fit_intercept)
    population = built_in(model._settings(), name, 150, 2)
    rng, truth, gradients = np.random.default_rng(0), population.truth, []
    for _ in range(4000):
        X, y = population.rows.sample(rng, 150)
        design = np.column_stack([np.ones(150), X])[:, -len(truth.coef) :]
        gradients.append(design.T @ (design @ truth.coef.to_numpy() - y) / 150)
    curvatures = np.array([1.0, 4.0, 4.0])[-len(truth.coef) :]
    found = np.cov(np.transpose(gradients / curvatures))
    assert_allclose(found.diagonal(), np.diag(truth.covariance), rtol=0.08)


def test_grouped_rows_that_cannot_be_studied():
    with pytest.raises(ValueError, match='"gaussian" family only'):
        built_in(GLM("huber")._settings(), "two-way", None, None)
    X, y = make_rows(100, family="gaussian")
    call = Call(X, {"y": y, "clusters": np.arange(200).reshape(100, 2) % 7})
    with pytest.raises(ValueError, match="no independent units"):
        from_table(GLM()._settings(), call, None, Meter())


def test_a_table_is_fitted_at_the_alpha_of_a_replicate():
    X, y = make_rows(1000, family="gaussian")
    weights = np.random.default_rng(0).uniform(1, 5, 1000)
    call = Call(X, {"y": y, "sample_weight": weights})
    population = from_table(Ridge(alpha=300.0)._settings(), call, 250, Meter())
    expected = pooled(X, y, "gaussian", weights, alpha=300 / (250 * weights.mean()))
    assert_allclose(population.truth.coef, expected.coef, rtol=1e-8)
    assert_allclose(population.truth.covariance, 4 * expected.covariance, rtol=1e-7)


def test_rows_are_drawn_whole_and_with_replacement():
    X, y = make_rows(500, family="gaussian")
    call = Call(X, {"y": y, "sample_weight": y**2, "offset": X[:, 0] * y})
    population = from_table(GLM()._settings(), call, None, Meter())
    rows = population.rows.draw(np.random.default_rng(0), population.n_rows)
    assert len(rows) == 500
    assert len(set(rows.target)) == pytest.approx(500 * (1 - np.exp(-1)), abs=25)
    assert_allclose(rows.weights, rows.target**2)
    assert_allclose(rows.offset, rows.design.dense.values[:, 0] * rows.target)


def test_clusters_are_drawn_whole_and_each_draw_is_a_new_one():
    X, _ = make_rows(600, 1)
    clusters = np.random.default_rng(0).integers(40, size=600)
    call = Call(X, {"y": np.arange(600.0), "clusters": [f"c{k}" for k in clusters]})
    population = from_table(GLM()._settings(), call, 300, Meter())
    rows = population.rows.draw(np.random.default_rng(0), 300)
    drawn = [rows.target[rows.clusters == label].astype(int) for label in set(rows.clusters)]
    assert len(drawn) == 20 > len({clusters[members[0]] for members in drawn})
    for members in drawn:
        assert members.tolist() == np.flatnonzero(clusters == clusters[members[0]]).tolist()

    design = np.column_stack([np.ones(600), X])
    inverse = np.linalg.pinv(design)
    influence = inverse.T * (np.arange(600) - design @ population.truth.coef.to_numpy())[:, None]
    sums = np.eye(40)[clusters].T @ influence
    assert_allclose(population.truth.covariance, 2 * sums.T @ sums, rtol=1e-7)


def test_frequency_weights_are_the_population_of_the_repeated_rows():
    X, y = make_rows(200, 2)
    counts = np.random.default_rng(0).integers(0, 30, 200)
    settings = GLM("binomial", weight_type="frequency")._settings()
    population = from_table(settings, Call(X, {"y": y, "sample_weight": counts}), None, Meter())
    expected = pooled(X.repeat(counts, axis=0), y.repeat(counts))
    assert_allclose(population.truth.covariance, expected.covariance, rtol=1e-7)
    rows = population.rows.draw(np.random.default_rng(0), 10**7)
    assert (population.n_rows, rows.weight) == (counts.sum(), 10**7)
    assert_allclose(rows.weights / 10**7, counts[counts > 0] / counts.sum(), rtol=0.08)
