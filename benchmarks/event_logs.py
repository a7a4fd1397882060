"""Logistic fits of a partitioned event log, beside decoding its columns and beside two peers.

Usage: python -m benchmarks.event_logs FOLDER [--rows 8000000] [--peers]

The files are written to FOLDER and left there. Each line runs in a new process. fixest needs an
Rscript on the PATH that has it and arrow.
"""

from __future__ import annotations

import argparse
import io
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import clusters, harness

N_DAYS, N_TARGETS, N_USERS, N_STORES = 16, 10, 1_000_000, 2_000
NUMBERS = [f"x{j}" for j in range(8)]
LEVELS = {
    "device": ["desktop", "mobile"],
    "country": [f"c{k:02}" for k in range(30)],
    "plan": ["free", "team", "pro"],
}
FEATURES = [*NUMBERS, *LEVELS]


def write_log(folder: Path, n_rows: int) -> Path:
    """Snappy Parquet with a folder for each day. Users and stores have effects of their own."""
    log, rng = folder / f"log-{n_rows}", np.random.default_rng(0)
    slopes = rng.normal(scale=0.3, size=(len(NUMBERS), N_TARGETS))
    effects = {
        name: rng.normal(scale=0.3, size=(len(own), N_TARGETS)) for name, own in LEVELS.items()
    }
    of_users, of_stores = rng.normal(scale=0.5, size=N_USERS), rng.normal(scale=0.1, size=N_STORES)
    for day in range(N_DAYS):
        if (path := log / f"day={day + 1}" / "part-0.parquet").exists():
            continue
        rng, size = np.random.default_rng([1, day]), n_rows // N_DAYS
        X = rng.normal(size=(len(NUMBERS), size))
        user, store = rng.integers(N_USERS, size=size), rng.integers(N_STORES, size=size)
        columns = dict(zip(NUMBERS, X, strict=True)) | {"user": user, "store": store}
        eta = X.T @ slopes + (of_users[user] + of_stores[store] - 1.0)[:, None]
        for name, levels in LEVELS.items():
            shares = 1.0 / np.arange(1, len(levels) + 1)
            codes = rng.choice(len(levels), size, p=shares / shares.sum())
            columns[name] = pa.array(levels).take(codes)
            eta += effects[name][codes]
        for k, own in enumerate(eta.T):
            columns[f"y{k}"] = (own > rng.logistic(size=size)).astype(np.int8)
            columns[f"m{k}"] = (own + rng.normal(size=size)).astype(np.float32)
        path.parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table(columns), path, compression="snappy")
    return log


def decode(path: Path) -> None:
    pq.ParquetFile(path, read_dictionary=list(LEVELS)).read([*FEATURES, "y0"], use_threads=False)


def decoding(log: Path, client: Any) -> None:
    paths = sorted(log.glob("*/*.parquet"))
    if client is not None:
        client.gather(client.map(decode, paths, pure=False))
        return
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(decode, paths))


def by_parerm(log: Path, _: Any, by: str | None, where: str | None = None, **settings: Any) -> Any:
    from parerm import GLM, read

    rows = read(log, [*FEATURES, "y0", *filter(None, [by])], where)
    model = GLM("binomial", **settings).fit(rows, "y0", clusters=by)
    return model.coef_table()[["estimate", "std_error"]].to_numpy(), model.report_.data_reads


def by_glum(log: Path, _: Any, by: str | None) -> Any:
    from glum import GeneralizedLinearRegressor

    rows = pq.read_table(log, columns=[*FEATURES, "y0", "user"], read_dictionary=list(LEVELS))
    rows = rows.to_pandas(self_destruct=True)
    X = rows[FEATURES].assign(
        **{name: rows[name].cat.set_categories(sorted(own)) for name, own in LEVELS.items()}
    )
    model = GeneralizedLinearRegressor(
        family="binomial", alpha=0, drop_first=True, gradient_tol=1e-6, robust=True
    )
    groups = pd.factorize(rows[by])[0] if by else None
    model.fit(X, rows.y0, store_covariance_matrix=True, clusters=groups)
    return np.c_[harness.coefficients(model), np.sqrt(np.diag(model.covariance_matrix_))], 1


FIXEST = """
suppressMessages({library(fixest); library(arrow)})
given <- commandArgs(TRUE)
features <- given[-(1:2)]
rows <- as.data.frame(Scanner$create(open_dataset(given[1]), c(features, "y0", "user"))$ToTable())
errors <- if (given[2] == "none") "hetero" else reformulate(given[2])
fit <- feglm(reformulate(features, "y0"), rows, "logit", vcov = errors, nthreads = 2)
write.table(coeftable(fit)[, 1:2], row.names = FALSE, col.names = FALSE)
"""


def by_fixest(log: Path, _: Any, by: str | None) -> Any:
    command = ["Rscript", "-e", FIXEST.strip().replace("\n", "; "), log, by or "none", *FEATURES]
    return np.loadtxt(io.BytesIO(subprocess.check_output(command))), 1


def timed(work: Callable[..., Any], log: Path, on_workers: bool, n_runs: int) -> tuple[Any, ...]:
    """The seconds of the first run and of the best, the result, and the largest process's MB."""
    with clusters.two_workers() if on_workers else nullcontext() as client:
        seconds = []
        for _ in range(n_runs):
            started = time.perf_counter()
            result = work(log, client)
            seconds.append(time.perf_counter() - started)
        peaks = client.run(clusters.peak_megabytes).values() if client else ()
    return seconds[0], min(seconds), result, max(peaks, default=clusters.peak_megabytes())


def in_new_process(*arguments: Any) -> tuple[Any, ...]:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(timed, *arguments).result()


STATSMODELS = """
import sys, pandas as pd, statsmodels.api as sm
rows = pd.read_csv(sys.argv[1])
print(sm.Logit(rows.pop("y"), sm.add_constant(rows)).fit(disp=0, cov_type="HC0").summary())
"""


def small_file(folder: Path) -> None:
    rng, path = np.random.default_rng(0), folder / "small.csv"
    pd.DataFrame({"x": rng.normal(size=60), "y": rng.integers(2, size=60)}).to_csv(
        path, index=False
    )
    ours = [sys.executable, "-m", "parerm", "fit", path, "--target", "y", "--family", "binomial"]

    def seconds(command: list[Any]) -> float:
        started = time.perf_counter()
        subprocess.run(command, capture_output=True, check=True)
        return time.perf_counter() - started

    runs = [(seconds(ours), seconds([sys.executable, "-c", STATSMODELS, path])) for _ in range(5)]
    own, theirs = np.min(runs, axis=0)
    print(
        f"\nparerm fit of 60 rows: {own:.2f} s, {own / theirs:.2f} of statsmodels' {theirs:.2f} s."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", type=int, default=8_000_000)
    parser.add_argument("--peers", action="store_true", help="they take minutes")
    arguments = parser.parse_args()
    log = write_log(arguments.folder, arguments.rows)
    clusters.into_page_cache(list(log.glob("*/*.parquet")))
    ways = (None, "user", "store")
    exact = {by: by_parerm(log, None, by, tol=1e-5, cache=True)[0] for by in ways}
    print(harness.describe_machine("distributed", "pyarrow"))
    print("\n| | Seconds | First run | Times decoding | Reads | Gap | Errors off by | Peak MB |")
    print("| --- " + "| ---: " * 7 + "|")

    def show(name: str, work: Any, truth: Any, on_workers: bool, n_runs: int = 4) -> None:
        first, best, result, peak = in_new_process(work, log, on_workers, n_runs)
        floor, accuracy = floors.setdefault(on_workers, best), "| |"
        if truth is not None:
            gap, off = (np.abs(result[0] - truth) / truth[:, 1:]).max(axis=0)
            accuracy = f"{result[1]} | {gap:.4f} | {off:.2%}"
        cells = f"{best:.2f} | {first:.2f} | {best / floor:.1f} | {accuracy} | {peak:.0f}"
        print(f"| {name}, {'two workers' if on_workers else 'threads'} | {cells} |", flush=True)

    floors: dict[bool, float] = {}
    for on_workers in (False, True):
        show("decoding", decoding, None, on_workers)
        for by in ways:
            show(f"by {by}" if by else "default", partial(by_parerm, by=by), exact[by], on_workers)
        show("one day", partial(by_parerm, by=None, where="day == 3"), None, on_workers)
    peers = {"glum": by_glum} | ({"fixest": by_fixest} if shutil.which("Rscript") else {})
    for name, peer in peers.items() if arguments.peers else ():
        for by in ways[:2]:
            show(name + f" by {by}" * bool(by), partial(peer, by=by), exact[by], False, 1)
    small_file(arguments.folder)


if __name__ == "__main__":
    main()
