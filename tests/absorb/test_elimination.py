"""Solving in the effects' Hessian once a fit has ended."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from parerm import GLM
from parerm._absorb import absorbed_fit
from tests.absorb.panels import make_panel


@pytest.mark.parametrize(("family", "target"), [("gaussian", "y"), ("poisson", "count")])
def test_the_effects_are_solved_for_at_the_final_curvatures(monkeypatch, family, target):
    fits, normalised, table = [], absorbed_fit.normalised, make_panel()
    monkeypatch.setattr(absorbed_fit, "normalised", lambda *a: fits.append(a[1]) or normalised(*a))
    model = GLM(family, formula=f"{target} ~ x + z | worker + year", cov_type="HC0").fit(table)
    weights = model.predict(table) if family == "poisson" else np.ones(len(table))
    dummies = np.hstack([np.eye(40)[table.worker], np.eye(25)[table.year - 2000]])
    right = dummies.T @ np.random.default_rng(0).normal(size=(len(table), 6))
    hessian, fit = (dummies.T * weights) @ dummies, fits[0]
    expected = dummies @ np.linalg.pinv(hessian, 1e-10) @ right
    assert_allclose(dummies @ fit.solve_effects(right), expected, atol=1e-8)
    assert_allclose(np.sort(fit.cell_weights), np.sort(weights))
