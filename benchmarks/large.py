"""Up to 100 million rows by 20 columns (16 GB of Parquet) on two workers of 1.5 GB each.

Usage: python -m benchmarks.large FOLDER [--millions 10 30 100]

The files are written to FOLDER and left there. Each size gets new workers, and sizes rise, so
each peak of memory belongs to its own row.
"""

from __future__ import annotations

import argparse
import time
from pathlib import Path

import numpy as np

from benchmarks import clusters, harness
from parerm import GLM, read


def run(paths: list[Path]) -> str:
    with clusters.two_workers("1.5GB") as client:
        # So that the workers' imports are not timed.
        GLM("binomial", cache=False).fit(read(paths[:1]), "y")
        clusters.into_page_cache(paths)
        started, idle = time.perf_counter(), sum(client.run(time.process_time).values())
        model = GLM("binomial").fit(read(paths), "y")
        fitted = time.perf_counter()
        cpu = sum(client.run(time.process_time).values()) - idle
        after_fit = max(client.run(clusters.peak_megabytes).values())
        model.predict(read(paths)).mean().compute()
        predicted = time.perf_counter()
        after_predict = max(client.run(clusters.peak_megabytes).values())
    report, table = model.report_, model.coef_table()
    assert report.converged
    worst = np.max(np.abs(table.estimate - clusters.TRUTH) / table.std_error)
    return (
        f"| {report.n_rows:,} | {report.n_shards} | {report.data_reads} | {fitted - started:.1f} "
        f"| {cpu:.1f} | {after_fit:.0f} | {predicted - fitted:.1f} | {after_predict:.0f} "
        f"| {clusters.peak_megabytes():.0f} | {report.distance:.1g} | {worst:.1f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--millions", type=int, nargs="+", default=[10, 30, 100])
    arguments = parser.parse_args()
    paths = clusters.write_files(arguments.folder, max(arguments.millions))
    print(harness.describe_machine("distributed", "pyarrow"))
    print(
        "\n| Rows | Shards | Reads | Fit, s | Workers' CPU, s | Worker, MB | Predict, s "
        "| Worker, MB | Driver, MB | Distance | Worst z against the truth |"
    )
    print("| --- " * 11 + "|")
    for millions in sorted(arguments.millions):
        print(run(paths[:millions]), flush=True)


if __name__ == "__main__":
    main()
