"""A new process's first fit beside its later ones, on each back end.

Usage: python -m benchmarks.first_call
"""

from __future__ import annotations

import os
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

from benchmarks import harness, workloads
from parerm import GLM


def first_and_later(environment: dict[str, str]) -> tuple[float, float]:
    os.environ.update(environment)
    X, y = workloads.logistic(1_000_000, 100)
    seconds = []
    for _ in range(5):
        started = time.perf_counter()
        GLM("binomial", cov_type=None).fit(X, y)
        seconds.append(time.perf_counter() - started)
    return seconds[0], min(seconds[1:])


def main() -> None:
    print(harness.describe_machine())
    print("\n| A new process | First fit, s | Later fits, s |\n| --- | ---: | ---: |")
    for name, environment in (
        ("compiled loops", {}),
        ("NumPy, under `PARERM_BACKEND=numpy`", {"PARERM_BACKEND": "numpy"}),
    ):
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            first, later = pool.submit(first_and_later, environment).result()
        print(f"| {name} | {first:.2f} | {later:.2f} |", flush=True)


if __name__ == "__main__":
    main()
