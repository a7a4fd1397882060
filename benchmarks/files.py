"""A logistic fit with its sandwich from Parquet, beside decoding alone and beside glum.

Usage: python -m benchmarks.files FOLDER [--millions 20]

The files are written to FOLDER and left there. Each contender runs in a new process, and is timed
both from within and as that whole process. Those that take seconds get the best of three.
"""

from __future__ import annotations

import argparse
import re
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from benchmarks import clusters, harness

# The seconds within the process, the estimates, their errors, and the bytes that it read.
Result = tuple[float, Any, Any, float]


def bytes_read_so_far() -> int:
    """The operating system's count for this process. Needs Linux."""
    return int(re.findall(r"rchar: (\d+)", Path("/proc/self/io").read_text())[0])


def decode(path: Path) -> None:
    file = pq.ParquetFile(path)
    for group in range(file.num_row_groups):
        file.read_row_group(group, use_threads=False)


def decoding(paths: list[Path]) -> Result:
    with clusters.two_workers() as client:
        client.gather(client.map(decode, paths[:2], pure=False))
        started = time.perf_counter()
        client.gather(client.map(decode, paths, pure=False))
        return time.perf_counter() - started, None, None, np.nan


def on_threads(paths: list[Path]) -> Result:
    from parerm import GLM, read

    started, before = time.perf_counter(), bytes_read_so_far()
    table = GLM("binomial", cache=False).fit(read(paths), "y").coef_table()
    seconds = time.perf_counter() - started
    return seconds, table.estimate, table.std_error, bytes_read_so_far() - before


def on_workers(paths: list[Path]) -> Result:
    with clusters.two_workers() as client:
        on_threads([paths[0], paths[-1]])  # so that the workers' imports are not timed
        before = sum(client.run(bytes_read_so_far).values())
        seconds, estimates, errors, own = on_threads(paths)
        return (
            seconds,
            estimates,
            errors,
            own + sum(client.run(bytes_read_so_far).values()) - before,
        )


def by_glum(tol: float, paths: list[Path]) -> Result:
    from glum import GeneralizedLinearRegressor

    started = time.perf_counter()
    rows = pq.read_table(paths).to_pandas(self_destruct=True)
    y = rows.pop("y").to_numpy(np.float64)
    model = GeneralizedLinearRegressor(family="binomial", alpha=0, gradient_tol=tol, robust=True)
    model.fit(rows.to_numpy(), y, store_covariance_matrix=True)
    errors = np.sqrt(np.diag(model.covariance_matrix_))
    return time.perf_counter() - started, harness.coefficients(model), errors, np.nan


def exactly(paths: list[Path]) -> Result:
    from parerm import GLM, read

    table = GLM("binomial", tol=1e-6, cache=False).fit(read(paths), "y").coef_table()
    return np.nan, table.estimate, table.std_error, np.nan


def sorted_by_label(paths: list[Path]) -> list[Path]:
    """The same rows in other files, with every failure before the first success."""
    copies = []
    for label, path in product((False, True), paths):
        copies.append(copy := path.parent / "sorted" / f"{label:d}-{path.name}")
        if not copy.exists():
            copy.parent.mkdir(exist_ok=True)
            clusters.write_table(pq.read_table(path, filters=[("y", "=", label)]), copy)
    return copies


def in_new_process(run: Callable[[list[Path]], Result], paths: list[Path]) -> tuple[float, Result]:
    started = time.perf_counter()
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        result = pool.submit(run, paths).result()
    return time.perf_counter() - started, result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--millions", type=int, default=20)
    arguments = parser.parse_args()
    paths = clusters.write_files(arguments.folder, arguments.millions)
    size = sum(path.stat().st_size for path in paths)
    _, (_, truth, errors, _) = in_new_process(exactly, paths)
    print(harness.describe_machine("distributed", "pyarrow", "glum"))
    print("\n| | Seconds | Whole process | Gap, in errors | Errors off by | Bytes over size |")
    print("| --- " + "| ---: " * 5 + "|")

    def show(
        name: str, run: Callable[[list[Path]], Result], files: list[Path], n_runs: int
    ) -> float:
        clusters.into_page_cache(files)
        runs = (in_new_process(run, files) for _ in range(n_runs))
        whole, (seconds, estimates, own_errors, n_bytes) = min(runs, key=lambda r: r[1][0])
        gap, accuracy = np.nan, "|"
        if estimates is not None:
            gap = np.max(np.abs(estimates - truth) / errors)
            accuracy = f"{gap:.1g} | {np.max(np.abs(own_errors / errors - 1)):.1g}"
        share = f"{n_bytes / size:.2f}" if np.isfinite(n_bytes) else ""
        cells = f"{seconds:.2f} | {whole:.1f} | {accuracy} | {share}"
        print(f"| {name} | {cells} |", flush=True)
        return gap

    show("decoding alone, two workers", decoding, paths, 3)
    show("parerm, two workers", on_workers, paths, 3)
    show("parerm, threads", on_threads, paths, 3)
    show("parerm, two workers, sorted by the label", on_workers, sorted_by_label(paths), 3)
    for tol in (1e-4, 1e-5, 1e-6, 1e-7):
        if (
            show(f"pyarrow and glum, tol={tol:g}", partial(by_glum, tol), paths, 1)
            <= harness.ACCURACY
        ):
            break


if __name__ == "__main__":
    main()
