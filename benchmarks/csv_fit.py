"""Time a whole logistic fit of a CSV file, standard errors included, against pyarrow's parse.

python -m benchmarks.csv_fit [--megabytes 2000] [--file PATH] [--repeats 3] [--whole]

Both sides use every core and read from the page cache. pyarrow parses blocks and throws them away:
where fresh memory is dear, one read_csv of the whole file would mostly time page faults. The fit
may take twice as long.
"""

from __future__ import annotations

import argparse
import itertools
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
from scipy import special

from parerm import GLM, read

TARGET_RATIO = 2.0
N_NUMBERS, N_LEVELS, BLOCK_ROWS = 18, 20, 100_000


def write(path: Path, megabytes: int) -> None:
    """Correlated numbers of mixed scale, a text factor and a target. No row is repeated."""
    rng, positions = np.random.default_rng(0), np.arange(N_NUMBERS)
    mixing = np.linalg.cholesky(0.7 ** np.abs(positions[:, None] - positions)).T
    slopes, effects = rng.normal(0, 0.3, N_NUMBERS), rng.normal(0, 0.5, N_LEVELS)
    scales, means = np.logspace(-1, 1, N_NUMBERS), rng.normal(0, 2, N_NUMBERS)
    levels = pa.array([f"level {k}" for k in range(N_LEVELS)])
    options = pyarrow.csv.WriteOptions(include_header=False, quoting_style="none")
    names = [*(f"x{j}" for j in positions), "level", "y"]
    with path.open("wb") as file:
        file.write(f"{','.join(names)}\n".encode())
        while file.tell() < megabytes * 10**6:
            standard = rng.standard_normal((BLOCK_ROWS, N_NUMBERS)) @ mixing
            codes = rng.integers(N_LEVELS, size=BLOCK_ROWS)
            y = rng.random(BLOCK_ROWS) < special.expit(standard @ slopes + effects[codes])
            numbers = (standard * scales + means).round(6)
            block = pa.table([*numbers.T, levels.take(codes), y.astype(np.int8)], names=names)
            pyarrow.csv.write_csv(block, file, options)


def parse_whole(path: Path) -> int:
    return pyarrow.csv.read_csv(path).num_rows


def parse_and_discard(path: Path) -> int:
    borders = []
    with path.open("rb") as file:
        while file.readline():
            borders.append(file.tell())
            file.seek(32 << 20, 1)
    borders.append(path.stat().st_size)
    options = pyarrow.csv.ReadOptions(use_threads=False, autogenerate_column_names=True)

    def parse(span: tuple[int, int]) -> int:
        with pa.OSFile(str(path)) as file:
            block = file.get_stream(span[0], span[1] - span[0])
            return pyarrow.csv.read_csv(block, options).num_rows if span[1] > span[0] else 0

    with ThreadPoolExecutor(pa.cpu_count()) as pool:
        return sum(pool.map(parse, itertools.pairwise(borders)))


def fit(path: Path) -> int:
    report = GLM("binomial").fit(read(path), "y").report_
    assert report.converged
    return report.n_rows


def compare(path: Path, repeats: int, with_whole: bool) -> float:
    names = {
        parse_and_discard: "pyarrow, blocks discarded",
        fit: "parerm, whole fit",
        parse_whole: "pyarrow, read_csv",
    }
    # In turns, so that a busy spell of the machine slows both sides.
    runs = [parse_and_discard, fit] * repeats + [parse_whole] * repeats * with_whole
    seconds, counts = defaultdict(list), set()
    for run in runs:
        start = time.perf_counter()
        counts.add(run(path))
        seconds[run].append(time.perf_counter() - start)
    for run, times in seconds.items():
        print(f"{names[run]:26} {min(times):.2f} s  (all: {', '.join(f'{t:.2f}' for t in times)})")
    (n_rows,) = counts
    ratio = min(seconds.pop(fit)) / min(map(min, seconds.values()))
    print(f"{path.stat().st_size / 1e9:.2f} GB, {n_rows:,} rows, {pa.cpu_count()} cores")
    print(f"The fit takes {ratio:.2f} times as long as the fastest parse.")
    return ratio


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=2000)
    parser.add_argument("--file", type=Path, help="keep the data here, and use it if it exists")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--whole", action="store_true", help="also time one read_csv of it all")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = arguments.file or Path(folder, "rows.csv")
        if not path.exists():
            write(path, arguments.megabytes)
        sys.exit(compare(path, arguments.repeats, arguments.whole) > TARGET_RATIO)


if __name__ == "__main__":
    main()
