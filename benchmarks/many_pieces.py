"""The scheduler's CPU time for one read of very many pieces.

Usage: python -m benchmarks.many_pieces FOLDER [--pieces 30000] [--clusters]

Each piece is a row group of 100 rows, so that little but the overhead is left.
"""

from __future__ import annotations

import argparse
import time
from pathlib import Path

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


def waiting_rate(client: Client, seconds: float = 5.0) -> float:
    """The scheduler's share of a core while a fit only waits, for heartbeats and polls."""
    with Meter() as meter:
        runner = choose_runner(meter)
        runner.compute([runner.defer(Task(int))])
        before = client.run_on_scheduler(time.thread_time)
        runner.compute([runner.defer(Task(time.sleep, seconds))])
        return (client.run_on_scheduler(time.thread_time) - before) / seconds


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
        # The scheduler shares its thread with the client's messages, which are counted too.
        rows = read(paths, columns=["x", "y", *["group"] * arguments.clusters])
        model, waiting = GLM("binomial", cache=False), waiting_rate(client)
        small = clusters.peak_megabytes()
        before, own = client.run_on_scheduler(time.thread_time), time.thread_time()
        report = model.fit(rows, "y", clusters="group" if arguments.clusters else None).report_
        own = time.thread_time() - own
        seconds = client.run_on_scheduler(time.thread_time) - before
    print(
        f"{report.n_shards:,} pieces, {report.data_reads} reads: {report.seconds:.0f} s, with "
        f"{seconds:.1f} s of the scheduler's CPU, of which waiting alone would take "
        f"{waiting * report.seconds:.1f} s, and {own:.1f} s of the driver's. The two grew by "
        f"{clusters.peak_megabytes() - small:.0f} MB."
    )


if __name__ == "__main__":
    main()
