"""Clustered errors on 2,000,000 clusters, from 3,000,000 x 44 uncached, on two workers of 1 GB.

Usage: python -m benchmarks.many_clusters FOLDER
"""

from __future__ import annotations

import argparse
import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import clusters
from parerm import GLM, read

N_FILES, FILE_ROWS, N_FEATURES, N_CLUSTERS = 6, 500_000, 42, 2_000_000


def write_files(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    repeated = rng.integers(N_CLUSTERS, size=N_FILES * FILE_ROWS - N_CLUSTERS)
    for k, labels in enumerate(np.split(rng.permutation(np.r_[:N_CLUSTERS, repeated]), N_FILES)):
        if not (path := folder / f"{k}.parquet").exists():
            columns = rng.standard_normal((N_FEATURES, FILE_ROWS))
            y = columns.sum(axis=0) / 6 > rng.logistic(size=FILE_ROWS)
            named = {f"x{j}": column for j, column in enumerate(columns)}
            table = pa.table({**named, "y": 1.0 * y, "id": labels})
            pq.write_table(table, path, 100_000, use_dictionary=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    write_files(folder)
    features = [f"x{j}" for j in range(N_FEATURES)]
    for by in (None, "id"):
        with clusters.two_workers("1GB") as client:
            workers, rows = client.run(os.getpid), read(folder, columns=[*features, "y", "id"])
            model = GLM("binomial", formula=f"y ~ {' + '.join(features)}", cache=False)
            report = model.fit(rows, clusters=by).report_
            assert client.run(os.getpid) == workers, "a worker died"
            peak = max(client.run(clusters.peak_megabytes).values())
        print(
            f"{report.n_clusters or 0:,} clusters: {report.data_reads} reads, "
            f"{report.seconds:.0f} s, and at most {peak:.0f} MB on a worker."
        )


if __name__ == "__main__":
    main()
