"""HC2 to CR3 for several outputs and beside an estimated dispersion."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import linalg

import parerm
from parerm import GLM
from parerm.losses import NegativeBinomial
from tests.textbook import adjusted

RNG = np.random.default_rng(0)
X = RNG.normal(size=(150, 2))
DESIGN, GROUPS = sm.add_constant(X), np.sqrt(np.arange(150) * 2).astype(int)
KINDS = [("HC2", 0.5), ("HC3", 1.0), ("CR2", 0.5), ("CR3", 1.0)]


def groups_for(cov_type):
    return (GROUPS, GROUPS) if cov_type.startswith("CR") else (None, np.arange(len(X)))


@pytest.mark.parametrize(("cov_type", "power"), KINDS)
def test_multinomial(cov_type, power, tmp_path):
    noise = np.random.default_rng(1).gumbel(size=(len(X), 3))
    y = (np.column_stack([0 * X[:, 0], X]) + noise).argmax(axis=1)
    p = sm.MNLogit(y, DESIGN).fit(tol=1e-13, disp=0).predict()[:, 1:]
    roots = [np.linalg.cholesky(np.diag(row) - np.outer(row, row)) for row in p]
    design = np.vstack([np.kron(root.T, x) for root, x in zip(roots, DESIGN, strict=True)])
    residuals = np.linalg.solve(linalg.block_diag(*roots), (np.eye(3)[y][:, 1:] - p).ravel())
    clusters, labels = groups_for(cov_type)
    errors, df = adjusted(design, residuals, np.repeat(labels, 2), np.eye(6), power)

    model = GLM("multinomial", cov_type=cov_type, n_shards=3).fit(X, y, clusters=clusters)
    table = model.coef_table()
    assert_allclose(table.std_error, errors, rtol=1e-7)
    if cov_type == "CR2":
        assert_allclose(table.df, df, rtol=1e-7)
        assert model.marginal_effects(X).df.min() >= df.min() - 1e-6
    model.save(tmp_path / "model.json")
    pd.testing.assert_frame_equal(parerm.load(tmp_path / "model.json").coef_table(), table)


@pytest.mark.parametrize(("cov_type", "power"), KINDS)
def test_an_estimated_dispersion(cov_type, power):
    """The coefficients' scores are adjusted for their leverage, and the dispersion's are not."""
    y = np.random.default_rng(2).negative_binomial(2, 2 / (2 + np.exp(1 + X[:, 0] / 2)))
    likelihood = sm.NegativeBinomial(y, DESIGN)
    fit = likelihood.fit(start_params=likelihood.fit(disp=0).params, method="newton", disp=0)
    mean, dispersion = fit.predict(), fit.params[-1]
    curvature = mean * (1 + dispersion * y) / (1 + dispersion * mean) ** 2
    scores, hessian = likelihood.score_obs(fit.params), DESIGN.T * curvature @ DESIGN
    clusters, labels = groups_for(cov_type)
    sums = pd.DataFrame(scores).groupby(labels).sum().to_numpy(copy=True)
    for own, label in zip(sums, np.unique(labels), strict=True):
        part = DESIGN.T * (curvature * (labels == label)) @ DESIGN
        left = np.eye(3) - part @ np.linalg.inv(hessian)
        own[:3] = linalg.fractional_matrix_power(left, -power).real @ own[:3]
    errors = np.linalg.norm(sums @ np.linalg.inv(likelihood.hessian(fit.params)), axis=0)

    model = GLM(NegativeBinomial("estimate"), cov_type=cov_type).fit(X, y, clusters=clusters)
    assert_allclose(model.coef_table().std_error, errors[:3], rtol=1e-5)
    assert model.report_.dispersion_std_error == pytest.approx(errors[3], rel=1e-5)
