"""Logistic regression on 1,000,000 x 100, already on two workers, beside dask-ml and Spark.

Usage: python -m benchmarks.distributed_peers [--rows M] [--limit SECONDS]

Spark needs Java. The error is that of the worst coefficient, in standard errors from the pooled
fit, and must be at most 0.01. Each peer's tolerance is tightened until it is. A fit is stopped
at the limit, which shows only that it is slower than that.
"""

from __future__ import annotations

import argparse
import os
import signal
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from dask_ml import linear_model as dask_ml
from distributed import Client
from pyspark.ml.classification import LogisticRegression
from pyspark.ml.functions import array_to_vector
from pyspark.sql import SparkSession

from benchmarks import clusters, harness, workloads
from benchmarks.harness import Array, Fit, Judge, Timing, fitted
from benchmarks.judges import exact_fit
from parerm import GLM

_N_RUNS = 5


class _OutOfTime(BaseException):
    """No library's own handler catches this."""


def fastest(name: str, settings: dict[str, Fit], judge: Judge, limit: float) -> Timing:
    """As ``harness.fastest``, but in this process, since a fork has no cluster."""

    def stop(*_: Any) -> None:
        raise _OutOfTime

    def run(setting: str) -> Timing:
        started = time.perf_counter()
        signal.setitimer(signal.ITIMER_REAL, limit)
        try:
            found = settings[setting]()
            signal.setitimer(signal.ITIMER_REAL, 0)
        except _OutOfTime:
            return Timing(name, f"{setting}, over {limit:g} s", np.inf, np.inf)
        return Timing(name, setting, time.perf_counter() - started, judge(found))

    signal.signal(signal.SIGALRM, stop)
    for setting in settings:
        timing = run(setting)
        print(timing, file=sys.stderr)
        if timing.is_accurate:
            # The first run may have paid for imports and compilation.
            again = [run(setting) for _ in range(_N_RUNS - 1)]
            return min(timing, *again, key=lambda timing: timing.seconds)
        if timing.seconds > limit:
            break
    return timing


def on_workers(client: Client, rows: Array) -> Any:
    """A Dask array with one half on each worker."""
    blocks = [
        da.from_delayed(client.scatter(half, workers=[worker], hash=False), half.shape, float)
        for half, worker in zip(np.array_split(rows, 2), sorted(client.nthreads()), strict=True)
    ]
    return da.concatenate(blocks).persist()


def time_on_dask(X: Array, y: Array, judge: Judge, limit: float) -> list[Timing]:
    with clusters.two_workers() as client:
        lazy = on_workers(client, X), on_workers(client, y)
        timings = []
        for setting, cov_type in (("no covariance", None), ("with the sandwich", "auto")):
            fit = partial(fitted, GLM("binomial", cov_type=cov_type), *lazy)
            timings.append(fastest("parerm", {setting: fit}, judge, limit))
        # ADMM comes last, because its long tasks go on after it is stopped.
        ladders = {"newton": (1e-2, 1e-3, 1e-4), "lbfgs": (1e-4, 1e-8), "admm": (1e-4,)}
        for solver, tols in ladders.items():
            model = partial(dask_ml.LogisticRegression, solver=solver, C=1e12, max_iter=1000)
            settings = {f"tol={tol:g}": partial(fitted, model(tol=tol), *lazy) for tol in tols}
            timings.append(fastest(f"dask-ml {solver}", settings, judge, limit))
    return timings


@contextmanager
def spark_frame(X: Array, y: Array) -> Iterator[Any]:
    """The rows, cached in two partitions of a local Spark that listens on loopback only."""
    os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
    settings = {
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.driver.memory": "6g",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.log.level": "ERROR",
    }
    builder = SparkSession.builder.master("local[2]").config(map=settings)
    with tempfile.TemporaryDirectory() as folder, builder.getOrCreate() as spark:
        rows = pa.FixedSizeListArray.from_arrays(X.ravel(), X.shape[1])
        table = pa.table({"row": rows, "label": y})
        pq.write_table(table, f"{folder}/rows.parquet", 50_000, use_dictionary=False)
        frame = spark.read.parquet(folder).select(array_to_vector("row").alias("features"), "label")
        frame = frame.coalesce(2).cache()
        frame.count()
        yield frame


def fit_spark(frame: Any, tol: float) -> Array:
    model = LogisticRegression(regParam=0.0, tol=tol, maxIter=1000).fit(frame)
    return np.r_[model.intercept, model.coefficients.toArray()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--limit", type=float, default=30.0, help="seconds allowed for one fit")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    X, y = workloads.logistic(arguments.rows, 100)
    judge = harness.in_standard_errors(*exact_fit(X, y))
    print(harness.describe_machine("distributed", "dask-ml", "pyspark"))
    timings = time_on_dask(X, y, judge, arguments.limit)
    with spark_frame(X, y) as frame:
        settings = {f"tol={tol:g}": partial(fit_spark, frame, tol) for tol in (1e-5, 1e-6, 1e-8)}
        timings.append(fastest("Spark MLlib", settings, judge, 2 * arguments.limit))
    harness.print_table(timings[:2], timings[2:])


if __name__ == "__main__":
    main()
