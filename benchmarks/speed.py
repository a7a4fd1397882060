"""Logistic regression on 1,000,000 x 100, beside scikit-learn, glum and dask-ml.

Usage: python -m benchmarks.speed [--rows M] [--limit SECONDS]

The error is that of the worst coefficient, in standard errors from the pooled fit, and must be
at most 0.01. For plain averaging it is measured from the mean of the shards' exact minimisers.
"""

from __future__ import annotations

import argparse
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from dask_ml import linear_model as dask_ml
from glum import GeneralizedLinearRegressor
from scipy import special
from sklearn import linear_model

from benchmarks import harness, workloads
from benchmarks.harness import Array, coefficients
from parerm import GLM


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


def fitted(model: Any, X: Any, y: Any) -> Array:
    return coefficients(model.fit(X, y))


def glum_with_covariance(tol: float, X: Array, y: Array) -> Array:
    model = GeneralizedLinearRegressor(family="binomial", alpha=0, gradient_tol=tol, robust=True)
    return coefficients(model.fit(X, y, store_covariance_matrix=True))


def peers(X: Array, y: Array) -> dict[str, dict[str, harness.Fit]]:
    """Each peer's settings, from loose to tight."""
    tols = (1e-2, 1e-3, 1e-4, 1e-5, 1e-6, 1e-8)
    lazy = da.from_array(X, (len(X) // 2, -1), name=False), da.from_array(y, len(X) // 2)

    def ladder(make: Any, data: tuple[Any, Any], steps: tuple[float, ...]) -> dict[str, Any]:
        return {f"tol={tol:g}": partial(fitted, make(tol), *data) for tol in steps}

    def scikit_learn(solver: str, tol: float) -> Any:
        return linear_model.LogisticRegression(C=np.inf, solver=solver, tol=tol, max_iter=10_000)

    def glum(tol: float) -> Any:
        return GeneralizedLinearRegressor(family="binomial", alpha=0, gradient_tol=tol)

    def dask(solver: str, tol: float) -> Any:
        return dask_ml.LogisticRegression(solver=solver, C=1e12, tol=tol, max_iter=1000)

    return {
        "scikit-learn newton-cholesky": ladder(
            partial(scikit_learn, "newton-cholesky"), (X, y), tols
        ),
        "scikit-learn newton-cg": ladder(partial(scikit_learn, "newton-cg"), (X, y), tols[2:]),
        "scikit-learn lbfgs": ladder(partial(scikit_learn, "lbfgs"), (X, y), tols[2:]),
        "glum": ladder(glum, (X, y), tols[1:]),
        "dask-ml newton": ladder(partial(dask, "newton"), lazy, tols[:4]),
        "dask-ml lbfgs": ladder(partial(dask, "lbfgs"), lazy, tols[2:]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--limit", type=float, default=15.0, help="seconds allowed for one fit")
    arguments = parser.parse_args()
    X, y = workloads.logistic(arguments.rows, 100)
    print(harness.describe_machine("scikit-learn", "glum", "dask-ml"))

    reference, errors = exact_fit(X, y)
    halves = [exact_fit(X[rows], y[rows])[0] for rows in np.array_split(np.arange(len(y)), 2)]
    judge = harness.in_standard_errors(reference, errors)
    judge_average = harness.in_standard_errors(np.mean(halves, axis=0), errors)
    fastest = partial(harness.fastest, limit=arguments.limit)

    average = GLM("binomial", cov_type=None, method="average", n_shards=2, shuffle=False)
    fits = {
        "default": partial(fitted, GLM("binomial", cov_type=None), X, y),
        "average, two shards": partial(fitted, average, X, y),
        "with the sandwich": partial(fitted, GLM("binomial"), X, y),
    }
    plain, averaged, robust = (
        fastest("parerm", {setting: fit}, own_judge)
        for (setting, fit), own_judge in zip(
            fits.items(), (judge, judge_average, judge), strict=True
        )
    )
    others = [fastest(name, settings, judge) for name, settings in peers(X, y).items()]
    harness.print_table([plain, averaged], others)

    ladder = {
        f"tol={tol:g}": partial(glum_with_covariance, tol, X, y) for tol in (1e-3, 1e-4, 1e-6)
    }
    harness.print_table([robust], [fastest("glum, robust covariance", ladder, judge)])
    print()
    for setting, fit in fits.items():
        print(f"Extra peak memory, {setting}: {harness.peak_bytes(fit) / X.nbytes:.1%} of X")


if __name__ == "__main__":
    main()
