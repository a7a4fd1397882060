"""Absorbed factors: against pyfixest at equal accuracy, and at a size that it cannot hold.

Usage: python -m benchmarks.panels peers [--millions 1 10] [--panels random rotation]
                                         [--families gaussian poisson] [--limit SECONDS]
       python -m benchmarks.panels large FOLDER [--millions 100] [--families gaussian] [--cache]

Each worker has ten years, and there is a firm for every 230 rows. Firms are dealt at random, or in
rotation, so that only neighbours share workers. There are two slopes, clustered by worker. A fit is
accurate if its slopes are within 0.01 standard errors of the answer, and its errors within 1%.
pyfixest gets the loosest tolerance that is accurate, with each of its two solvers.

"large" writes Parquet files to FOLDER and leaves them there. For every million rows there are
50,000 workers and 2,000 firms, and any row may be of any of them.
"""

from __future__ import annotations

import argparse
import importlib
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks import clusters, harness
from benchmarks.harness import Array
from parerm import GLM, read

TARGETS = {"gaussian": "wage", "poisson": "visits"}
SLOPES = {"gaussian": np.array([1.0, 0.05]), "poisson": np.array([0.3, 0.015])}
FILE_ROWS = 1_000_000


def formula(family: str) -> str:
    return f"{TARGETS[family]} ~ x1 + x2 | worker + firm + year"


def rows_of(levels: dict[str, Any], sizes: dict[str, int], seed: int) -> pd.DataFrame:
    rng, of_effects = np.random.default_rng([1, seed]), np.random.default_rng(0)
    x1 = rng.standard_normal(len(levels["year"]))
    eta = np.column_stack([x1, x1**2]) @ SLOPES["gaussian"]
    for name, codes in levels.items():
        eta += of_effects.standard_normal(sizes[name])[codes]
    targets = {
        "wage": eta + rng.standard_normal(len(eta)),
        "visits": rng.poisson(np.exp(0.3 * eta)),
    }
    return pd.DataFrame({**targets, "x1": x1, "x2": x1**2, **levels})


def panel(n_rows: int, dealt: str) -> pd.DataFrame:
    rows, n_firms = np.arange(n_rows), round(n_rows / 230)
    at_random = np.random.default_rng(2).integers(n_firms, size=n_rows)
    firms = at_random if dealt == "random" else rows % n_firms
    levels = {"worker": rows // 10, "firm": firms, "year": rows % 10}
    return rows_of(levels, {"worker": n_rows // 10 + 1, "firm": n_firms, "year": 10}, 0)


def ours(rows: pd.DataFrame, family: str, tol: float = 0.01) -> Array:
    model = GLM(family, formula=formula(family), tol=tol).fit(rows, clusters="worker")
    assert model.report_.converged
    return model.coef_table()[["estimate", "std_error"]].to_numpy()


def theirs(rows: pd.DataFrame, family: str, solver: str, tol: float) -> Array:
    import pyfixest

    if solver == "MapDemeaner":
        demeaner = pyfixest.MapDemeaner(fixef_tol=tol, fixef_maxiter=100_000)
    else:
        demeaner = pyfixest.LsmrDemeaner(fixef_atol=tol, fixef_btol=tol)
    fit = pyfixest.feols if family == "gaussian" else partial(pyfixest.fepois, iwls_tol=tol)
    savings = {"lean": True, "copy_data": False, "store_data": False}
    model = fit(formula(family), rows, vcov={"CRV1": "worker"}, demeaner=demeaner, **savings)
    return np.column_stack([model.coef(), model.se()])


def compare(rows: pd.DataFrame, dealt: str, family: str, limit: float | None) -> None:
    answer = harness.apart(partial(ours, rows, family, 1e-6))

    def judge(found: Array) -> float:
        return float(np.max(np.abs(found - answer) / answer[:, 1:]))

    own = harness.fastest("parerm", {"default": partial(ours, rows, family)}, judge, 600.0)
    peers: list[harness.Timing] = []
    tols = (1e-2, 1e-3, 1e-4, 1e-6, 1e-8)[family == "poisson" :]
    for solver in ("LsmrDemeaner", "MapDemeaner")[:: -1 if dealt == "random" else 1]:
        settings = {f"{solver}, {t:g}": partial(theirs, rows, family, solver, t) for t in tols}
        # The second solver matters only if it beats the first.
        best = min((peer.seconds for peer in peers if peer.is_accurate), default=400.0)
        peers.append(harness.fastest("pyfixest", settings, judge, limit or 1.2 * best + 1.0))
    harness.print_table([own], peers)
    if limit and not any(np.isfinite(peer.seconds) for peer in peers):
        print(f"\nparerm is over {limit / own.seconds:.1f} times as fast as either.", flush=True)


def write_file(path: Path, seed: int, millions: int) -> None:
    if path.exists():
        return
    sizes = {"worker": 50_000 * millions, "firm": 2_000 * millions, "year": 20}
    rng = np.random.default_rng([3, seed])
    levels = {name: rng.integers(size, size=FILE_ROWS) for name, size in sizes.items()}
    unfinished = path.with_suffix(".partial")
    rows_of(levels, sizes, seed).to_parquet(unfinished, use_dictionary=False, index=False)
    unfinished.rename(path)


def fit_files(paths: list[Path], family: str, cache: bool) -> str:
    started = time.perf_counter()
    model = GLM(family, formula=formula(family), cache=cache).fit(read(paths), clusters="worker")
    seconds, report, table = time.perf_counter() - started, model.report_, model.coef_table()
    assert report.converged
    worst = np.max(np.abs(table.estimate - SLOPES[family]) / table.std_error)
    levels = report.absorbed_levels
    return (
        f"| {family} | {report.n_rows:,} | {levels['worker']:,} | {levels['firm']:,} "
        f"| {report.data_reads} | {seconds:.1f} | {clusters.peak_megabytes() / 1000:.1f} "
        f"| {report.distance:.1g} | {worst:.1f} |"
    )


def large(folder: Path, millions: int, family: str, cache: bool) -> str:
    (folder := folder / f"{millions}-million").mkdir(parents=True, exist_ok=True)
    paths = [folder / f"part-{k}.parquet" for k in range(millions)]
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        list(pool.map(partial(write_file, millions=millions), paths, range(millions)))
    # In a new process, whose peak of memory is all that the fit takes.
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(fit_files, paths, family, cache).result()


def main() -> None:
    raw = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=raw)
    parser.add_argument("mode", choices=["peers", "large"])
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--millions", type=int, nargs="+")
    parser.add_argument("--panels", nargs="+", choices=["random", "rotation"])
    parser.add_argument("--families", nargs="+", choices=list(TARGETS))
    parser.add_argument("--limit", type=float, help="the most seconds for a fit by pyfixest")
    parser.add_argument("--cache", action="store_true", help="hold the rows, and read them once")
    arguments = parser.parse_args()
    if arguments.mode == "large":
        if arguments.folder is None:
            parser.error("large needs a FOLDER for its files")
        print(harness.describe_machine("pyarrow"))
        print("\n| Family | Rows | Workers | Firms | Reads | Seconds | GB | Distance | Worst z |")
        print("| --- " * 9 + "|")
        for millions in arguments.millions or [100]:
            for family in arguments.families or ["gaussian"]:
                print(large(arguments.folder, millions, family, arguments.cache), flush=True)
        return
    # Once, and not in the timing of every fork.
    importlib.import_module("pyfixest.estimation")

    print(harness.describe_machine("pyfixest"))
    for millions in arguments.millions or [1, 10]:
        for dealt in arguments.panels or ["random", "rotation"]:
            rows = panel(millions * 1_000_000, dealt)
            for family in arguments.families or TARGETS:
                print(f"\n### {family}, {len(rows):,} rows, firms dealt: {dealt}")
                compare(rows, dealt, family, arguments.limit)


if __name__ == "__main__":
    main()
