"""What the cluster benchmarks share: workers, their memory, and rows in Parquet files."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from distributed import Client, LocalCluster
from scipy import special

N_COLUMNS = 20
FILE_ROWS = 1_000_000
_POSITIONS = np.arange(N_COLUMNS)
_SCALES = np.logspace(-1, 1, N_COLUMNS)
# The intercept, and then the slopes.
TRUTH = np.r_[-0.5, 0.4 * np.cos(_POSITIONS) / _SCALES]


@contextmanager
def two_workers(memory_limit: str = "auto") -> Iterator[Client]:
    """Two single-thread worker processes, on loopback."""
    cluster = LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        memory_limit=memory_limit,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        silence_logs=logging.ERROR,
    )
    with cluster, Client(cluster) as client:
        yield client


def peak_megabytes() -> float:
    """The most memory that this process has had resident. Needs Linux."""
    status = Path("/proc/self/status").read_text()
    return int(re.findall(r"VmHWM:\s+(\d+) kB", status)[0]) * 1024 / 1e6


def into_page_cache(paths: list[Path]) -> None:
    """So that the disk is not what is timed."""
    for path in paths:
        with path.open("rb") as file:
            while file.read(1 << 20):
                pass


def write_files(folder: Path, n_files: int) -> list[Path]:
    """Files of a million rows of a logistic model. Those that exist are left as they are."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"part-{k}.parquet" for k in range(n_files)]
    # In other processes, so that this one's peak memory is that of the fit.
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        list(pool.map(_write_file, paths, range(n_files)))
    return paths


def _write_file(path: Path, seed: int) -> None:
    if path.exists():
        return
    rng = np.random.default_rng(seed)
    columns = rng.standard_normal((N_COLUMNS, FILE_ROWS))
    for j in _POSITIONS[1:]:
        columns[j] = 0.7 * columns[j - 1] + np.sqrt(1 - 0.7**2) * columns[j]
    columns *= _SCALES[:, None]
    y = rng.random(FILE_ROWS) < special.expit(TRUTH[0] + TRUTH[1:] @ columns)
    write_table(pa.table({**{f"x{j}": column for j, column in enumerate(columns)}, "y": y}), path)


def write_table(table: pa.Table, path: Path) -> None:
    partial = path.with_suffix(".partial")
    pq.write_table(table, partial, 125_000, use_dictionary=False, compression="none")
    partial.rename(path)
