"""How far a contender's coefficients are from the minimiser."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
from scipy import special
from sklearn.base import clone

from benchmarks import harness
from benchmarks.harness import Array, Judge, coefficients
from parerm import StandardErrorWarning


def exact_fit(X: Array, y: Array) -> tuple[Array, Array]:
    """The minimiser and its HC0 errors, by Newton's method in plain NumPy."""
    design = np.column_stack([np.ones(len(y)), X])
    coef = np.zeros(design.shape[1])
    for _ in range(8):
        mean = special.expit(design @ coef)
        scaled = design * np.sqrt(mean * (1 - mean))[:, None]
        bread = np.linalg.inv(scaled.T @ scaled)
        step = bread @ ((mean - y) @ design)
        coef -= step
    scaled = design * (mean - y)[:, None]
    errors = np.sqrt(np.diag(bread @ (scaled.T @ scaled) @ bread))
    assert np.abs(step / errors).max() < 1e-6, "the reference fit did not converge"
    return coef, errors


def by_errors(model: Any, X: Any, y: Array) -> Judge:
    """The worst coefficient's gap to a tight fit, in standard errors.

    The tight fit is parerm's own, and a peer that comes within the accuracy confirms it.
    """
    tight = clone(model).set_params(tol=1e-7, cov_type="HC0", method="refine", n_shards=None)
    warnings.simplefilter("ignore", StandardErrorWarning)  # the flights have a level with one row
    table = harness.apart(lambda: tight.fit(X, y).coef_table())
    return harness.in_standard_errors(table["estimate"].to_numpy(), table["std_error"].to_numpy())


def by_objective(X: Any, y: Array, ridge: float, lasso: Array | float, best: Array) -> Judge:
    """How far the summed logistic objective is above that at ``best``: on a path, at worst."""

    def objective(coef: Array) -> Array:
        coef = np.atleast_2d(coef)
        etas = (X @ row[1:] + row[0] for row in coef)
        loss = [np.sum(np.logaddexp(0, eta) - y * eta) for eta in etas]
        slopes = coef[:, 1:]
        return loss + ridge * np.square(slopes).sum(axis=1) / 2 + lasso * np.abs(slopes).sum(axis=1)

    lowest = objective(best)
    return lambda found: float(np.max(objective(found) - lowest))


def tight_coefficients(model: Any, X: Any, y: Array) -> Array:
    return harness.apart(lambda: coefficients(clone(model).set_params(tol=1e-4).fit(X, y)))
