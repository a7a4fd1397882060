"""Models with very many terms or classes."""

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

from parerm import GLM, LinearRegression


@pytest.mark.parametrize("model", [LinearRegression(), GLM("poisson")])
def test_a_wide_model_with_more_terms_than_rows_is_refused(model):
    with pytest.raises(ValueError, match="more terms than rows: 5,001 without a penalty, on 20"):
        model.fit(np.random.default_rng(0).normal(size=(20, 5000)), np.arange(20))


@pytest.mark.parametrize("cache", [True, False])
def test_many_classes_equal_statsmodels(cache):
    rng = np.random.default_rng(0)
    columns = rng.normal(1, [1, 10], (4000, 2))
    y = np.argmax(columns @ rng.normal(0, 0.1, (2, 9)) + rng.gumbel(size=(4000, 9)), axis=1)
    table = GLM("multinomial", cov_type="HC0", cache=cache, tol=1e-6).fit(columns, y).coef_table()
    expected = sm.MNLogit(y, sm.add_constant(columns)).fit(disp=0, cov_type="HC0")
    assert_allclose(table["estimate"], expected.params.T.ravel(), atol=1e-6)
    assert_allclose(table["std_error"], expected.bse.T.ravel(), rtol=1e-5)
