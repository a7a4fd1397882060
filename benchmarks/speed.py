"""Time parerm beside scikit-learn, glum, skglm and dask-ml, at equal accuracy.

Usage: python -m benchmarks.speed [--only WORD ...] [--write]

``--write`` puts the rows that were run into docs/speed.md, and redraws its chart.
"""

from __future__ import annotations

import argparse
import time
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from benchmarks import harness, publish
from benchmarks.cases import CASES, Case
from benchmarks.publish import Row


def one_read(X: Any) -> tuple[float, int]:
    """The seconds that one product with X takes, which no fit can beat, and X's bytes."""
    if isinstance(X, pd.DataFrame):
        X = np.column_stack([getattr(column.array, "codes", column) for _, column in X.items()])
    vector, seconds = np.ones(X.shape[1], dtype=X.dtype), []
    for _ in range(5):
        started = time.perf_counter()
        _ = X @ vector
        seconds.append(time.perf_counter() - started)
    return min(seconds), X.nbytes if isinstance(X, np.ndarray) else X.data.nbytes + X.indices.nbytes


def run(name: str, case: Case) -> list[Row]:
    ours = [
        harness.fastest("parerm", {setting: fit}, judge, case.limit)
        for setting, (fit, judge) in case.ours.items()
    ]
    peers, limit = [], case.limit
    for peer, settings in case.peers.items():
        peers.append(harness.fastest(peer, settings, case.ours[""][1], limit))
        if peers[-1].is_accurate:
            # A peer that needs longer than this cannot be the fastest. The rest is for imports.
            limit = min(limit, peers[-1].seconds + 1.0)
    print(f"\n{name}")
    harness.print_table(ours, peers)
    best = min((p for p in peers if p.is_accurate), key=lambda p: p.seconds, default=None)
    floor, n_bytes = one_read(case.X)
    return [
        Row(
            f"{name}, {timing.setting}" if timing.setting else name,
            timing,
            best,
            timing.seconds / floor,
            harness.apart(partial(harness.peak_bytes, fit)) / n_bytes,
            case.limit,
        )
        for timing, (fit, _) in zip(ours, case.ours.values(), strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", metavar="WORD", help="workloads whose name has one")
    parser.add_argument("--write", action="store_true")
    arguments = parser.parse_args()
    print(harness.describe_machine("scikit-learn", "glum", "skglm", "dask-ml"))
    rows = []
    for name, build in CASES.items():
        if not arguments.only or any(word in name for word in arguments.only):
            rows += run(name, build())
            if arguments.write:
                publish.write(rows)
    print("", *publish.HEADER, *map(str, rows), sep="\n")


if __name__ == "__main__":
    main()
