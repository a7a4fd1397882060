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

from benchmarks import clusters
from parerm import GLM, read
from parerm._files import parquet

GROUP_ROWS, FILE_GROUPS = 100, 10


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
        rows, model = read(paths), GLM("binomial", formula="y ~ x", cache=False)
        before, own = client.run_on_scheduler(time.thread_time), time.thread_time()
        report = model.fit(rows, clusters="group" if arguments.clusters else None).report_
        own = time.thread_time() - own
        seconds = client.run_on_scheduler(time.thread_time) - before
    print(
        f"{report.n_shards:,} pieces, {report.data_reads} reads: {report.seconds:.0f} s, with "
        f"{seconds:.1f} s of the scheduler's CPU and {own:.1f} s of the driver's. The two peak "
        f"at {clusters.peak_megabytes():.0f} MB."
    )


if __name__ == "__main__":
    main()
