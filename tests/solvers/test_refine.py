import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special
from sklearn.exceptions import ConvergenceWarning

from parerm import GLM, LinearRegression, Ridge, StandardErrorWarning
from tests.support import coefficients, make_rows, pooled


@pytest.mark.parametrize("seed", range(24))
def test_neither_split_nor_row_order_changes_the_answer(seed):
    rng = np.random.default_rng(seed)
    family = ("binomial", "gaussian")[seed % 3 == 0]
    n_rows = (400, 3000, 150_000)[seed // 8]
    X, y = make_rows(n_rows, rng.integers(2, 9) + 4 * (n_rows > 3000), family, seed)
    weights = rng.lognormal(size=n_rows) if seed % 2 else np.ones(n_rows)
    offset, alpha = rng.normal(size=n_rows) / 2, rng.choice([0.0, 0.01])
    expected = pooled(X, y, family, weights, offset, alpha)
    for order in (np.arange(n_rows), np.argsort(y), np.argsort(X[:, 0])):
        model = GLM(
            family,
            alpha=alpha,
            n_shards=int(rng.integers(1, 12)),
            random_state=seed,
            cov_type="HC0",
        )
        model.fit(X[order], y[order], weights[order], offset=offset[order])
        assert model.report_.converged
        assert expected.distance(model) <= 0.01
        assert_allclose(model.coef_table().std_error, expected.errors, rtol=1e-3)


@pytest.mark.parametrize("n_rows", [500, 300_000])
@pytest.mark.parametrize("family", ["binomial", "gaussian"])
def test_columns_of_any_scale_or_mean(family, n_rows):
    X, y = make_rows(n_rows, 4, family)
    X = X * [1e-9, 1e9, 1.0, 1.0] + [0.0, 0.0, 1e9, -1e6]
    model, expected = GLM(family, n_shards=3, cov_type="HC0").fit(X, y), pooled(X, y, family)
    table = model.coef_table()
    assert (abs(table.estimate - expected.coef) <= 0.01 * expected.errors).all()
    assert_allclose(table.std_error, expected.errors, rtol=1e-3)


@pytest.mark.parametrize("cov_type", ["HC0", None])
@pytest.mark.parametrize("oddity", ["rare column", "rare label", "heavy tails"])
def test_pilot_copes_with_uneven_data_in_few_rounds(oddity, cov_type):
    X, y = make_rows(200_000, 8, intercept=-6.5 if oddity == "rare label" else -0.3)
    rng = np.random.default_rng(1)
    if oddity == "rare column":
        X[:, 0] = np.arange(len(y)) >= len(y) - 25
    if oddity == "heavy tails":
        X[:, :3] = rng.standard_t(1.5, (len(y), 3))
    model = GLM("binomial", n_shards=4, cov_type=cov_type).fit(X, y)
    assert pooled(X, y).distance(model) <= 0.01
    assert model.report_.distance_is_estimate == (cov_type is None)
    assert model.report_.rounds <= 15


def test_pilot_does_not_reuse_the_stream_that_made_the_data():
    X, _ = make_rows(200_000, 8)
    for seed in (0, [0, 1]):
        y = np.random.default_rng(seed).random(len(X)) < special.expit(X[:, 4] - X[:, 4].mean())
        assert GLM("binomial", n_shards=1, cov_type=None).fit(X, y).report_.rounds <= 10


def test_a_tight_tolerance_is_reached_on_large_data():
    X, y = make_rows(200_000, 8)
    model = GLM("binomial", tol=1e-8, n_shards=3).fit(X, y)
    assert model.report_.distance <= 1e-8
    assert pooled(X, y).distance(model) <= 1e-8


def test_a_penalty_that_dwarfs_a_column_leaves_its_error_right():
    X, y = make_rows(200_000, 8)
    X[:, 2] *= 1e-9
    model, expected = GLM("binomial", alpha=0.01).fit(X, y), pooled(X, y, alpha=0.01)
    assert_allclose(model.coef_table().std_error, expected.errors, rtol=1e-3)
    assert expected.distance(model) <= 0.01


@pytest.mark.parametrize("n_rows", [1000, 200_000])
def test_a_limit_of_two_updates_warns(n_rows):
    X, y = make_rows(n_rows, 8)
    with pytest.warns(ConvergenceWarning, match="after 2 updates.*max_iter"):
        model = GLM("binomial", max_iter=2, tol=1e-6).fit(X, y)
    assert not model.report_.converged
    assert model.n_iter_ == 2
    assert model.report_.distance == pytest.approx(pooled(X, y).distance(model), rel=0.1)


@pytest.mark.parametrize("method", ["refine", "average"])
@pytest.mark.parametrize("tol", [1e-12, 1e-30])
def test_no_false_alarm_at_rounding_level(method, tol):
    X, y = make_rows(100, 2)
    model = GLM("binomial", alpha=0.1, n_shards=5, tol=tol, method=method, shuffle=False)
    assert model.fit(X[:20].tolist() * 5, y[:20].tolist() * 5).report_.converged
    assert GLM("binomial", n_shards=5, tol=tol).fit(X, y).report_.converged


def test_predictors_of_800_neither_overflow_nor_mislead():
    X, y = make_rows(500, 2)
    offset = np.zeros(500)
    offset[:20] = np.where(y[:20] == 1, 800.0, -800.0)
    offset[20] = 800.0 - 1600.0 * y[20]
    model = GLM("binomial").fit(X, y, offset=offset)
    assert pooled(X, y, offset=offset).distance(model) < 1e-8
    assert np.isfinite(model.score(X, y, offset=offset))


@pytest.mark.parametrize("shift", [-800.0, 40.0])
def test_a_start_where_every_row_is_saturated(shift):
    X, y = make_rows(500, 2)
    group = np.arange(500) % 2
    plain = GLM("binomial").fit(np.column_stack([X, group]), y)
    shifted = GLM("binomial").fit(np.column_stack([X, group]), y, offset=shift * group)
    assert_allclose(coefficients(shifted), coefficients(plain) - [0, 0, 0, shift], atol=1e-8)


def test_more_shards_than_rows():
    X, y = make_rows(12, 2, "gaussian")
    with pytest.warns(StandardErrorWarning, match="too few rows"):
        model = LinearRegression(n_shards=40, cov_type="HC0").fit(X, y)
    assert pooled(X, y, "gaussian").distance(model) < 1e-8
    assert model.report_.n_shards == 12


def test_a_perfect_fit_converges():
    X, _ = make_rows(300, 3)
    model = LinearRegression(n_shards=3).fit(X, 7.0 + X @ [1.0, -2.0, 3.0])
    assert model.report_.converged
    assert model.report_.distance == 0
    assert_allclose(coefficients(model), [7, 1, -2, 3], rtol=1e-12)


def test_a_huge_penalty_spares_the_intercept():
    X, y = make_rows(500, 3, "gaussian", intercept=50.0)
    model = Ridge(alpha=1e14, n_shards=4).fit(X, y)
    assert_allclose(coefficients(model), [y.mean(), 0, 0, 0], atol=1e-7)


@pytest.mark.parametrize("family", ["gaussian", "binomial"])
def test_ill_conditioned_columns_keep_the_accuracy_of_qr(family):
    X, y = make_rows(2000, 3, family)
    year = np.random.default_rng(0).uniform(1950, 2020, 2000)
    X = np.column_stack([X, year, year**2, year**3, X[:, 0] + 1e-6 * np.sin(year)])
    table, expected = (
        GLM(family, n_shards=3, cov_type="HC0").fit(X, y).coef_table(),
        pooled(X, y, family),
    )
    assert (abs(table.estimate - expected.coef) <= 1e-6 * expected.errors).all()
    assert_allclose(table.std_error, expected.errors, rtol=1e-6)


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_the_scale_of_sampling_weights_does_not_matter(scale):
    X, y = make_rows()
    weights = np.random.default_rng(0).lognormal(size=len(y))
    tables = [GLM("binomial", alpha=0.01).fit(X, y, weights * s).coef_table() for s in (1, scale)]
    assert_allclose(*tables, rtol=1e-9)


def test_rounding_is_no_excuse_for_stopping_far_off():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2_000_000, 1))
    with pytest.warns(ConvergenceWarning, match="huge mean"):
        model = GLM(cov_type="HC0").fit(X, 1e13 + X[:, 0] + rng.normal(size=len(X)))
    assert model.n_iter_ < 10
