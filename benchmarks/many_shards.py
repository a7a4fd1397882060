"""Peak memory with 2,000 shards and 500 terms, whose matrices would take 8 GB together.

Usage: python -m benchmarks.many_shards [--shards K]
"""

from __future__ import annotations

import argparse

import dask.array as da
import numpy as np

from benchmarks import clusters
from parerm import GLM

N_COLUMNS, SHARD_ROWS = 499, 100


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shards", type=int, default=2_000)
    n_rows = parser.parse_args().shards * SHARD_ROWS
    rng = da.random.default_rng(0)
    rows = rng.standard_normal((n_rows, N_COLUMNS + 1), chunks=(SHARD_ROWS, -1))
    X = rows[:, 1:]
    y = rows.map_blocks(lambda r: r[:, 0] + r[:, 1:].mean(axis=1), drop_axis=1, meta=np.empty(0))
    with clusters.two_workers("4GB") as client:
        before = clusters.peak_megabytes()
        report = GLM().fit(X, y).report_
        workers = max(client.run(clusters.peak_megabytes).values())
    assert report.converged
    print(
        f"{report.n_shards:,} shards: {report.seconds:.0f} s, {report.rounds} rounds, and "
        f"{report.bytes_sent / 1e9:.1f} GB of sums. Peak memory of the driver, with the scheduler: "
        f"{clusters.peak_megabytes():.0f} MB ({before:.0f} MB before the fit). Of a worker: "
        f"{workers:.0f} MB, with its half of {X.nbytes / 1e6:.0f} MB of rows."
    )


if __name__ == "__main__":
    main()
