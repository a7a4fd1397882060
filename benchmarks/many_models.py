"""Ten targets beside one, and 2,000 groups beside a loop of fits, on threads and on two workers."""

from __future__ import annotations

import argparse
import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import dask
import numpy as np
import pandas as pd

from benchmarks import clusters, harness
from benchmarks.event_logs import FEATURES, N_STORES, N_TARGETS, write_log
from parerm import GLM, fit_many, read

FAMILIES = {"binomial": "y", "gaussian": "m"}
# A store of 500 rows has a country with one row or one outcome, and so takes the ordinary fit.
GROUP_FEATURES = [name for name in FEATURES if name != "country"]
GROUP_ROWS = 500
# The loop is timed on this many groups, and scaled up.
N_LOOPED = 60


def timed(work: Callable[[], Any], repeats: int) -> tuple[float, Any]:
    best = np.inf
    for _ in range(repeats):
        started = time.perf_counter()
        result = work()
        best = min(best, time.perf_counter() - started)
    return best, result


def targets(log: Path, family: str) -> str:
    names = [f"{FAMILIES[family]}{k}" for k in range(N_TARGETS)]

    def many() -> Any:
        models = fit_many(GLM(family), read(log, columns=[*FEATURES, *names]), targets=names)
        return models, models.coef_table()

    def one() -> Any:
        return GLM(family).fit(read(log, columns=[*FEATURES, names[-1]]), names[-1]).coef_table()

    (of_one, own), (of_all, (models, table)) = timed(one, 2), timed(many, 3)
    np.testing.assert_allclose(table.loc[names[-1]], own, rtol=1e-4, atol=1e-9)
    reads = max(model.report_.data_reads for model in models.values())
    return f"{of_one:.2f} | {of_all:.2f} | {of_all / of_one:.1f} times one | {reads}"


def groups(log: Path, family: str, *, from_files: bool) -> str:
    target = f"{FAMILIES[family]}0"
    columns = [*GROUP_FEATURES, target, "store"]
    rows = pd.read_parquet(log, columns=columns)
    X = read(log, columns=columns) if from_files else rows
    of_all, table = timed(lambda: fit_many(GLM(family), X, target, by="store").coef_table(), 2)
    some = [own.drop(columns="store") for _, own in rows[rows["store"] < N_LOOPED].groupby("store")]

    def loop() -> Any:
        # On a cluster, so small a fit would wait for its rounds.
        with dask.config.set(scheduler="threads"):
            return pd.concat([GLM(family).fit(own, target).coef_table() for own in some])

    of_some, own = timed(loop, 1)
    np.testing.assert_allclose(table[: len(own)], own, rtol=1e-5, atol=1e-9)
    of_loop = of_some * N_STORES / N_LOOPED
    reads = "1, and 1 of the stores" if from_files else "in memory"
    return f"{of_loop:.1f} | {of_all:.2f} | {of_loop / of_all:.0f} times faster | {reads}"


def measure(large: Path, small: Path, on_workers: bool, part: str) -> list[str]:
    """In a process of its own, whose peak of memory is that of this part."""
    work: dict[str, Callable[[str], str]] = {"10 targets": lambda family: targets(large, family)}
    if part == "groups":
        work = {
            "2,000 groups, files": lambda family: groups(small, family, from_files=True),
            "2,000 groups, frame": lambda family: groups(small, family, from_files=False),
        }
    lines = []
    with clusters.two_workers("3GB") if on_workers else nullcontext() as client:
        for name, run in work.items():
            for family in FAMILIES:
                figures = run(family)
                peaks = client.run(clusters.peak_megabytes).values() if client else ()
                worker = f"{max(peaks):.0f}" if peaks else ""
                where = "2 workers" if on_workers else "threads"
                memory = f"{clusters.peak_megabytes():.0f} | {worker}"
                lines.append(f"| {name} | {family} | {where} | {figures} | {memory} |")
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", type=int, default=8_000_000, help="for the targets")
    arguments = parser.parse_args()
    logs = [write_log(arguments.folder, n) for n in (arguments.rows, N_STORES * GROUP_ROWS)]
    print(harness.describe_machine("distributed", "pyarrow"))
    print(
        "\n| Models | Family | On | One target or the loop, s | fit_many, s | Ratio | Reads "
        "| Driver's peak, MB | Worker's peak, MB |"
    )
    print("| --- " * 9 + "|")
    for part in ("targets", "groups"):
        for on_workers in (False, True):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                lines = process.submit(measure, *logs, on_workers, part).result()
            print("\n".join(lines), flush=True)


if __name__ == "__main__":
    main()
