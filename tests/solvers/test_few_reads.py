"""Every kind of model, uncached, against the same model cached and tightly converged."""

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse, special
from sklearn import linear_model
from sklearn.base import clone

from parerm import GLM, GLMCV, LogisticRegression, losses

N_ROWS = 48_000


def rng(purpose):
    """A generator of its own for each, so that no case depends on which others there are."""
    return np.random.default_rng(list(purpose.encode()))


X = rng("X").normal(1, [1, 0.1, 10], (N_ROWS, 3))
OFFSET = rng("offset").normal(0, 0.5, N_ROWS)
ETA = (X - 1) @ [0.5, 3, -0.02] + OFFSET
BINARY = rng("binary").random(N_ROWS) < special.expit(ETA)
COUNTS = rng("counts").poisson(np.exp(ETA))
CLASSES = np.argmax(np.outer(ETA, [0, 1, -1]) + rng("classes").gumbel(size=(N_ROWS, 3)), axis=1)
WHOLE = rng("whole").integers(0, 4, N_ROWS)
SHIFTED = {"offset": OFFSET}

# The model, its target, its other arguments, and the most reads that it may take.
CASES = {
    "logit": (GLM("binomial"), BINARY, SHIFTED, 1),
    "probit": (GLM("binomial", link="probit"), BINARY, SHIFTED, 1),
    "proportions": (GLM("binomial"), rng("shares").binomial(5, special.expit(ETA)) / 5, {}, 1),
    "no intercept": (GLM("binomial", fit_intercept=False), BINARY, SHIFTED, 1),
    "no covariance": (GLM("binomial", cov_type=None), BINARY, {}, 1),
    "least squares": (GLM(), ETA + rng("noise").normal(size=N_ROWS), SHIFTED, 1),
    "huber": (GLM(losses.Huber(1.345)), ETA + rng("tails").standard_t(3, N_ROWS), {}, 1),
    "poisson": (GLM("poisson"), COUNTS, SHIFTED, 1),
    "negative binomial": (GLM("negative_binomial"), COUNTS, SHIFTED, 1),
    "gamma": (GLM("gamma"), rng("amounts").gamma(2, np.exp(ETA) / 2), SHIFTED, 1),
    "tweedie": (GLM(losses.Tweedie(power=1.5)), COUNTS, SHIFTED, 1),
    "multinomial": (GLM("multinomial"), CLASSES, {}, 1),
    "penalised multinomial": (LogisticRegression(C=0.01), CLASSES, {}, 1),
    "frequencies": (GLM("poisson", weight_type="frequency"), COUNTS, {"sample_weight": WHOLE}, 1),
    "balanced": (LogisticRegression(class_weight="balanced"), BINARY, {}, 4),
    "clusters": (GLM("binomial"), BINARY, {"clusters": np.arange(N_ROWS) % 500}, 2),
    "HC3": (GLM("binomial", cov_type="HC3"), BINARY, {}, 2),
    "average": (GLM("binomial", method="average"), BINARY, {}, 3),
    "admm": (GLM("binomial", method="admm"), BINARY, SHIFTED, np.inf),
    "lasso": (GLM("binomial", alpha=0.02, l1_ratio=1.0), BINARY, SHIFTED, np.inf),
    "cross-validated": (GLMCV("binomial", alphas=[1.0, 1e-4], cv=2), BINARY, {}, np.inf),
}


@pytest.mark.parametrize("case", CASES)
def test_every_model_is_the_cached_one(case):
    model, y, arguments, most_reads = CASES[case]
    lazy = da.from_array(X, chunks=(12_000, 3))
    ours = clone(model).set_params(cache=False).fit(lazy, y, **arguments)
    cached = clone(model).set_params(cache=True, tol=1e-4).fit(lazy, y, **arguments)
    assert ours.report_.data_reads <= most_reads
    table, expected = ours.coef_table(), cached.coef_table()
    errors = expected.std_error
    if cached.cov_type is None or getattr(cached, "l1_ratio", 0):
        # These have no errors of their own, so take those of the plain fit.
        errors = GLM("binomial").fit(X, y, **arguments).coef_table().std_error
    else:
        assert_allclose(table.std_error, errors, rtol=1e-3, equal_nan=False)
    assert ((table.estimate - expected.estimate).abs() <= 0.01 * errors).all()
    assert_allclose(table.estimate, expected.estimate, rtol=1e-2, atol=1e-4)
    assert ours.report_.null_deviance == pytest.approx(cached.report_.null_deviance, rel=1e-10)


@pytest.mark.parametrize(("n_columns", "most_reads"), [(30, 3), (5_000, 20)])
def test_sparse_rows_narrow_and_wide(n_columns, most_reads):
    rows = sparse.random_array((30_000, n_columns), density=3 / n_columns, format="csr", rng=0)
    slopes = rng("slopes").normal(size=n_columns)
    y = rng("labels").random(30_000) < special.expit(rows @ slopes)
    expected = linear_model.LogisticRegression(solver="newton-cg", tol=1e-12).fit(rows, y)
    model = LogisticRegression(n_shards=3, cache=False).fit(rows, y)
    assert_allclose(model.coef_, expected.coef_, atol=5e-3)
    assert 1 < model.report_.data_reads <= most_reads
