"""Sums that were taken at other coefficients give no wrong errors, and no small distance."""

import numpy as np
import pandas as pd
import pytest

import parerm
from parerm import GLM, AveragingWarning, StandardErrorWarning


def site(seed, slope=1.0, rare=0.0, values=(1, 2), base=0.0, n=20_000):
    """The column ``rare`` differs from its base on 100 rows."""
    rng = np.random.default_rng(seed)
    x, spikes = rng.normal(size=n), rng.uniform(*values, size=n) * (np.arange(n) < 100)
    eta = slope * x + rare * spikes
    columns = {"y": eta + rng.normal(size=n), "count": rng.poisson(np.exp(eta))}
    return pd.DataFrame({"x": x, "rare": base + spikes, **columns})


def errors(model):
    return model.coef_table()["std_error"]


ESTIMATOR = {"formula": "y ~ x + rare", "cov_type": "HC0"}
UNLIKE = [
    ({"slope": 2.5}, {"slope": -0.5}),
    ({"rare": 1.0}, {"rare": -1.0}),
    ({"rare": 1.0, "values": (-2, 2)}, {"rare": -1.0, "values": (-2, 2)}),
    ({"rare": 1.0, "base": 50.0}, {"rare": -1.0, "base": 50.0}),
]


@pytest.mark.parametrize("designs", UNLIKE)
def test_unlike_sites_get_their_errors_in_the_second_round(designs, tmp_path):
    sites, estimator = [site(k, **design) for k, design in enumerate(designs)], GLM(**ESTIMATOR)
    pooled = GLM(**ESTIMATOR).fit(pd.concat(sites))
    estimator.share(sites[0]).save(tmp_path / "share.json")
    with pytest.warns(AveragingWarning, match="errors are missing"):
        first = parerm.combine([tmp_path / "share.json", estimator.share(sites[1])])
    assert not first.report_.converged
    np.testing.assert_allclose(first.coef_, pooled.coef_)
    np.testing.assert_allclose(errors(first).fillna(errors(pooled)), errors(pooled), rtol=0.05)
    second = parerm.combine([estimator.share(rows, at=first) for rows in sites])
    assert second.report_.converged
    np.testing.assert_allclose(errors(second), errors(pooled))


@pytest.mark.parametrize("designs", UNLIKE)
def test_an_update_withholds_the_errors_that_it_has_left_behind(designs):
    old, new = (site(k, **design) for k, design in enumerate(designs))
    pooled = errors(GLM(**ESTIMATOR).fit(pd.concat([old, new])))
    with pytest.warns(StandardErrorWarning, match="warm_start=True"):
        model = GLM(**ESTIMATOR).fit(old).partial_fit(new)
    np.testing.assert_allclose(errors(model).fillna(pooled), pooled, rtol=0.05)
    assert np.isnan(errors(model)["x"]) == ("slope" in designs[0])


def test_alike_rows_keep_their_errors():
    sites = [site(0), site(1)]
    pooled = errors(GLM(**ESTIMATOR).fit(pd.concat(sites)))
    combined = parerm.combine([GLM(**ESTIMATOR).share(rows) for rows in sites])
    for model in (combined, GLM(**ESTIMATOR).fit(sites[0]).partial_fit(sites[1])):
        assert model.report_.converged
        np.testing.assert_allclose(errors(model), pooled, rtol=0.02)


@pytest.mark.parametrize("cov_type", ["auto", "model"])
@pytest.mark.parametrize("design", [{}, {"values": (-2, 2)}, {"base": 50.0}])
def test_the_drift_of_a_column_that_few_rows_decide_is_not_understated(design, cov_type):
    old, new = (site(k, 0.2, rare, n=200_000, **design) for k, rare in enumerate((0.5, -0.5)))
    pooled = GLM("poisson", formula="count ~ x + rare", cov_type="HC0").fit(pd.concat([old, new]))
    with pytest.warns(AveragingWarning, match="drifted"):
        model = (
            GLM("poisson", formula="count ~ x + rare", cov_type=cov_type).fit(old).partial_fit(new)
        )
    gap = (model.coef_table() - pooled.coef_table())["estimate"]
    distance = np.sqrt(gap @ np.linalg.solve(pooled.covariance_, gap))
    assert 0.1 < distance < model.report_.distance < 20 * distance
