"""The peak memory of a fit from a query, a dataset or a stream, at two sizes.

Run: python -m benchmarks.queries [ROWS ROWS]. Each fit has a process of its own.
"""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

SOURCES = ("polars", "duckdb", "dataset", "reader")
N_COLUMNS, FILE_ROWS = 10, 1_000_000


def write(folder: Path, n_rows: int) -> None:
    for k in range(len(list(folder.iterdir())), n_rows // FILE_ROWS):
        values = np.random.default_rng(k).integers(100, size=(N_COLUMNS, FILE_ROWS)) / 10
        table = pa.table(dict(zip(["y", *(f"x{j}" for j in range(9))], values, strict=True)))
        pq.write_table(table, folder / f"{k}.parquet", row_group_size=125_000)


def opened(source: str, folder: str):
    if source == "polars":
        import polars

        return polars.scan_parquet(folder)
    if source == "duckdb":
        import duckdb

        return duckdb.connect().read_parquet(f"{folder}/*.parquet")
    if source == "dataset":
        from pyarrow import dataset

        return dataset.dataset(folder)
    paths = sorted(Path(folder).iterdir())
    batches = (batch for path in paths for batch in pq.ParquetFile(path).iter_batches())
    return pa.RecordBatchReader.from_batches(pq.read_schema(paths[0]), batches)


def measure(source: str, folder: str) -> None:
    from parerm import GLM

    rows, start = opened(source, folder), time.process_time()
    model = GLM(cache=False).fit(rows, "y")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    seconds = time.process_time() - start
    print(f"{source:8} {model.report_.n_rows:>12,} rows {peak:6.0f} MB {seconds:5.1f} s of CPU")


def main(*sizes: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for n_rows in map(int, sizes or (4_000_000, 16_000_000)):
            write(Path(folder), n_rows)
            for source in SOURCES:
                subprocess.run([sys.executable, "-m", __spec__.name, source, folder], check=True)


if __name__ == "__main__":
    (measure if set(sys.argv[1:2]) & set(SOURCES) else main)(*sys.argv[1:])
