"""parerm's ADMM beside dask-ml's, on the same shards and to the same distance.

Usage: python -m benchmarks.admm [--rows M] [--columns D] [--shards K] [--limit SECONDS]

The distance is from the pooled logistic fit, in standard errors, and is measured here in plain
NumPy at no cost to either. dask-ml's own stopping rule is switched off. It runs once with its
defaults, and then with over-relaxation and values of rho on the scale of a shard's curvature.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import dask.array as da
import numpy as np
from dask_glm.regularizers import L2
from dask_ml.linear_model import LogisticRegression
from scipy import special
from threadpoolctl import threadpool_limits

from benchmarks import harness, workloads
from benchmarks.harness import ACCURACY, Array, coefficients
from benchmarks.judges import exact_fit
from parerm import GLM

Distance = Callable[[Array], float]


@dataclass(frozen=True)
class Run:
    iterations: int
    seconds: float
    distance: float


def distance_from_pooled_fit(X: Array, y: Array) -> Distance:
    def residuals(coef: Array) -> Array:
        return special.expit(X @ coef[1:] + coef[0]) - y

    scores = np.column_stack([np.ones(len(y)), X]) * residuals(exact_fit(X, y)[0])[:, None]
    meat = scores.T @ scores

    def distance(coef: Array) -> float:
        residual = residuals(coef)
        gradient = np.r_[residual.sum(), residual @ X]
        return float(np.sqrt(gradient @ np.linalg.solve(meat, gradient)))

    return distance


def run_parerm(X: Array, y: Array, n_shards: int, distance: Distance) -> Run:
    model = GLM("binomial", method="admm", n_shards=n_shards, cov_type=None, tol=ACCURACY)
    started = time.perf_counter()
    model.fit(X, y)
    return Run(model.n_iter_, time.perf_counter() - started, distance(coefficients(model)))


class Watcher(L2):
    """No penalty at all. dask-ml calls it once an iteration, which shows the consensus."""

    def __init__(self, distance: Distance, limit: float) -> None:
        self._distance, self._limit = distance, limit
        self._resumed = time.perf_counter()
        self.run = Run(0, 0.0, np.inf)

    def proximal_operator(self, beta: Array, t: float) -> Array:
        seconds = self.run.seconds + time.perf_counter() - self._resumed
        self.run = Run(self.run.iterations + 1, seconds, self._distance(beta))
        if self.run.distance <= ACCURACY or seconds >= self._limit:
            raise StopIteration
        self._resumed = time.perf_counter()
        return beta


def run_dask_ml(
    X: Array, y: Array, n_shards: int, distance: Distance, limit: float, **tuning: float
) -> Run:
    # dask-ml would standardise the columns itself. Done here, its consensus can be read.
    mean, spread = X.mean(axis=0), X.std(axis=0)
    design = np.column_stack([np.ones(len(y)), (X - mean) / spread])
    rows = -(-len(y) // n_shards)
    lazy = da.from_array(design, (rows, -1), name=False).persist(), da.from_array(y, rows)

    def unscaled(beta: Array) -> float:
        slopes = beta[1:] / spread
        return distance(np.r_[beta[0] - mean @ slopes, slopes])

    watcher = Watcher(unscaled, limit)
    options = {"regularizer": watcher, "normalize": False, "abstol": 0, "reltol": 0, **tuning}
    model = LogisticRegression(fit_intercept=False, max_iter=10**6, solver_kwargs=options)
    # Tasks that run side by side are fastest with one BLAS thread each.
    with threadpool_limits(1), suppress(StopIteration):
        model.fit(*lazy)
    return watcher.run


def print_row(name: str, setting: str, run: Run) -> None:
    verdict = "yes" if run.distance <= ACCURACY else "no"
    figures = f"{run.iterations} | {run.seconds:.3g} | {run.distance:.2g} | {verdict}"
    print(f"| {name} | {setting} | {figures} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--columns", type=int, default=100)
    parser.add_argument("--shards", type=int, default=16)
    parser.add_argument("--limit", type=float, default=30.0, help="seconds for a dask-ml run")
    parser.add_argument("--rho", type=float, nargs="*", default=[0.03, 0.1], help="for each row")
    arguments = parser.parse_args()
    X, y = workloads.logistic(arguments.rows, arguments.columns)
    shared = (X, y, arguments.shards, distance_from_pooled_fit(X, y))

    print(harness.describe_machine("dask-ml", "dask-glm"))
    print(f"\n| Library | Setting | Iterations | Seconds | Distance | Reached {ACCURACY:g} |")
    print("| --- | --- | --- | --- | --- | --- |")
    print_row("parerm", "default", run_parerm(*shared))
    print_row("dask-ml", "default: rho = 1", run_dask_ml(*shared, arguments.limit))
    for share in arguments.rho:
        rho = share * len(y) / arguments.shards
        run = run_dask_ml(*shared, arguments.limit, rho=rho, over_relax=1.6)
        print_row("dask-ml", f"rho = {rho:g}, over_relax = 1.6", run)


if __name__ == "__main__":
    main()
