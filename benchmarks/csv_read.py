"""Time loading every piece of a CSV file against pyarrow's own reader, on the same threads.

python benchmarks/csv_read.py [MEGABYTES]
"""

import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from parerm._files import read

N_THREADS = 2
FORMS = {
    "clean": ({}, {}),
    "quoted text": ({"quoting": 2}, {}),
    "decimal comma": ({"sep": ";", "decimal": ","}, {"delimiter": ";", "decimal_point": ","}),
}


def write(path: Path, megabytes: int, **form: object) -> None:
    rng, n_rows = np.random.default_rng(0), 20_000
    frame = pd.DataFrame(rng.normal(size=(n_rows, 18)).round(6)).add_prefix("x")
    frame["level"] = rng.choice([f"level {i}" for i in range(20)], n_rows)
    frame["y"] = rng.integers(0, 2, n_rows)
    header, rows = frame.to_csv(index=False, **form).encode().split(b"\n", 1)
    with path.open("wb") as file:
        file.write(header + b"\n")
        for _ in range(max(megabytes * 10**6 // len(rows), 1)):
            file.write(rows)


def with_parerm(path: Path) -> int:
    table = read(path)
    with ThreadPoolExecutor(N_THREADS) as pool:
        return sum(
            map(len, list(pool.map(lambda piece: piece.load(), table._pieces(table.columns))))
        )


def with_pyarrow(path: Path, delimiter: str = ",", decimal_point: str = ".") -> int:
    return pyarrow.csv.read_csv(
        path,
        parse_options=pyarrow.csv.ParseOptions(delimiter=delimiter),
        convert_options=pyarrow.csv.ConvertOptions(decimal_point=decimal_point),
    ).num_rows


def best_of_three(reader: Callable[..., int], path: Path, **dialect: str) -> tuple[float, int]:
    runs = []
    for _ in range(3):
        start = time.perf_counter()
        n_rows = reader(path, **dialect)
        runs.append((time.perf_counter() - start, n_rows))
    return min(runs)


def main(megabytes: int) -> None:
    pa.set_cpu_count(N_THREADS)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "data.csv")
        for name, (form, dialect) in FORMS.items():
            write(path, megabytes, **form)
            ours, n_rows = best_of_three(with_parerm, path)
            theirs, expected = best_of_three(with_pyarrow, path, **dialect)
            assert n_rows == expected
            print(
                f"{name:14} parerm {ours:.2f} s, pyarrow {theirs:.2f} s, ratio {ours / theirs:.2f}"
            )


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 500)
