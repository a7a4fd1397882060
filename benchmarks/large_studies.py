"""Both studies on 3,000,000 x 44 of Parquet (1.1 GB), on two workers of 1 GB.

Usage: python -m benchmarks.large_studies FOLDER
"""

from __future__ import annotations

import argparse
import os
import time
from functools import partial
from pathlib import Path

import parerm
from benchmarks import clusters
from benchmarks.many_clusters import N_FEATURES, write_files


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    write_files(folder)
    rows = parerm.read(folder, columns=[*(f"x{j}" for j in range(N_FEATURES)), "y"])
    for study in (parerm.compare, partial(parerm.coverage, n_replicates=20)):
        with clusters.two_workers("1GB") as client:
            workers, started = client.run(os.getpid), time.perf_counter()
            print(study(parerm.GLM("binomial"), rows, "y"))
            seconds = time.perf_counter() - started
            assert client.run(os.getpid) == workers, "a worker died"
            peak = max(client.run(clusters.peak_megabytes).values())
        print(f"{seconds:.0f} s, and at most {peak:.0f} MB on a worker.\n")


if __name__ == "__main__":
    main()
