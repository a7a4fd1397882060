"""The scheduler's CPU time for one read of very many pieces.

Usage: python -m benchmarks.many_pieces FOLDER [--pieces 30000] [--clusters]

Each piece is a row group of 100 rows, so that little but the overhead is left.
"""

from __future__ import annotations

import argparse
import time
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from distributed import Client

from benchmarks import clusters
from parerm import GLM, read
from parerm._engine.meter import Meter
from parerm._engine.runners import choose_runner
from parerm._engine.tasks import Task
from parerm._files import parquet

GROUP_ROWS, FILE_GROUPS = 100, 10


def scheduler_seconds(client: Client) -> np.ndarray:
    """Its loop's CPU time, and its time taking in graphs, which is mostly off that loop."""

    def measure(dask_scheduler: Any) -> tuple[float, float]:
        return time.thread_time(), dask_scheduler.digests_total["update-graph-duration"]

    # The scheduler shares its thread with the client's messages, which are counted too.
    return np.array(client.run_on_scheduler(measure))


def seconds_a_task(client: Client, n_tasks: int = 2000) -> float:
    with Meter() as meter:
        runner, before = choose_runner(meter), scheduler_seconds(client)
        runner.compute([runner.defer(Task(int, k)) for k in range(n_tasks)])
        return (scheduler_seconds(client) - before)[0] / n_tasks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--pieces", type=int, default=30_000)
    parser.add_argument("--clusters", action="store_true", help="in 50 clusters")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    paths = [arguments.folder / f"{k}.parquet" for k in range(arguments.pieces // FILE_GROUPS)]
    for path in paths:
        x = rng.normal(size=GROUP_ROWS * FILE_GROUPS)
        y, group = x > rng.logistic(size=len(x)), rng.integers(50, size=len(x))
        pq.write_table(pa.table({"x": x, "y": y, "group": group}), path, GROUP_ROWS)
    parquet.PIECE_BYTES = 1
    with clusters.two_workers() as client:
        model, a_task = GLM("binomial", cache=False), seconds_a_task(client)

        def fit(files: list[Path]) -> tuple[Any, float]:
            rows = read(files, columns=["x", "y", *["group"] * arguments.clusters])
            started = time.thread_time()
            model.fit(rows, "y", clusters="group" if arguments.clusters else None)
            return model.report_, time.thread_time() - started

        # A fifth of the files shows what any fit costs, such as its pilot.
        few, of_few = fit(paths[: len(paths) // 5])
        memory, before = clusters.peak_megabytes(), scheduler_seconds(client)
        report, own = fit(paths)
        loop, graphs = scheduler_seconds(client) - before
    a_piece = (own - of_few) / (report.n_shards - few.n_shards)
    print(
        f"{report.n_shards:,} pieces, {report.data_reads} reads: {report.seconds:.0f} s.\n"
        f"The scheduler: {loop:.1f} s of its loop's CPU, {graphs:.1f} s taking in graphs, and "
        f"{1e3 * a_task:.1f} ms for a task.\n"
        f"The driver: {own:.1f} s of CPU, and {1e3 * a_piece:.3f} ms for each further piece. "
        f"The two grew by {clusters.peak_megabytes() - memory:.0f} MB."
    )


if __name__ == "__main__":
    main()
