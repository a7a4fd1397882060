"""Time contenders side by side, at equal accuracy."""

from __future__ import annotations

import multiprocessing
import os
import platform
import time
import tracemalloc
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

Array = NDArray[np.float64]
# A fit returns its coefficients, the intercept first; a judge says how far off they are.
Fit = Callable[[], Array]
Judge = Callable[[Array], float]

ACCURACY = 0.01


@dataclass(frozen=True)
class Timing:
    name: str
    setting: str
    seconds: float
    error: float

    @property
    def is_accurate(self) -> bool:
        return self.error <= ACCURACY


def coefficients(model: Any) -> Array:
    """The intercept, then the slopes. With several classes, differences from the first."""
    rows = np.column_stack([np.ravel(model.intercept_), np.atleast_2d(model.coef_)])
    return rows[0] if len(rows) == 1 else (rows[1:] - rows[0]).ravel()


def fitted(model: Any, X: Any, y: Any) -> Array:
    return coefficients(model.fit(X, y))


def apart(work: Callable[[], Any]) -> Any:
    """The result of work done in a fork. Threads that it starts would hang any later fork."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    child = context.Process(target=lambda: theirs.send(work()))
    child.start()
    theirs.close()
    result = ours.recv()
    child.join()
    return result


def in_standard_errors(reference: Array, errors: Array) -> Judge:
    return lambda found: float(np.max(np.abs(found - reference) / errors))


def fastest(name: str, settings: dict[str, Fit], judge: Judge, limit: float) -> Timing:
    """The first setting that is accurate, of settings that go from loose to tight.

    If none is, the last one that finished within ``limit`` seconds, if any did.
    """
    timing = Timing(name, f"over {limit:.3g} s", np.inf, np.inf)
    for setting, fit in settings.items():
        result = _run_apart(fit, judge, limit)
        if result is None:
            break
        timing = Timing(name, setting, *result)
        if timing.is_accurate:
            break
    return timing


def first_accurate(
    name: str, runs: Iterable[tuple[str, float, Array]], judge: Judge
) -> Timing | None:
    """As ``fastest``, for a peer that times itself."""
    timing = None
    for setting, seconds, found in runs:
        if (timing := Timing(name, setting, seconds, judge(found))).is_accurate:
            break
    return timing


def _run_apart(fit: Fit, judge: Judge, limit: float) -> tuple[float, float] | None:
    """Time a fit in a fork of this process, which shares the data and can be stopped."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    child = context.Process(target=_report_runs, args=(fit, judge, theirs))
    child.start()
    theirs.close()
    runs = []
    try:
        while ours.poll(limit) and (run := ours.recv()) is not None:
            runs.append(run)
    finally:
        child.kill()
        child.join()
    return min(runs, default=None)


def _report_runs(fit: Fit, judge: Judge, pipe: Connection) -> None:
    """Up to seven runs of an accurate fit: the first may pay for imports and cold caches."""
    warnings.simplefilter("ignore")
    spent = 0.0
    for _ in range(7):
        started = time.perf_counter()
        found = fit()
        seconds, error = time.perf_counter() - started, judge(found)
        pipe.send((seconds, error))
        spent += seconds
        if not error <= ACCURACY or spent > 5.0:
            break
    pipe.send(None)


def peak_bytes(fit: Fit) -> int:
    """The most memory that NumPy and Python held at once for a fit, apart from its imports."""
    fit()
    tracemalloc.start()
    fit()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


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


def print_table(ours: Sequence[Timing], peers: Sequence[Timing]) -> None:
    best = min((peer.seconds for peer in peers if peer.is_accurate), default=np.nan)
    print("\n| Library | Setting | Seconds | Error | Speed against the fastest peer |")
    print("| --- | --- | --- | --- | --- |")
    for row in [*ours, *peers]:
        ratio = f"{best / row.seconds:.1f}x" if np.isfinite(best) else "no peer was accurate"
        speed = ratio if row.is_accurate else "not accurate in time"
        figures = f"{row.seconds:.3g} | {row.error:.2g}" if np.isfinite(row.seconds) else " | "
        print(f"| {row.name} | {row.setting} | {figures} | {speed} |", flush=True)


def describe_machine(*packages: str) -> str:
    versions = ", ".join(f"{name} {version(name)}" for name in ("numpy", *packages))
    return f"{os.cpu_count()} cores, {platform.machine()}; {versions}"
