"""A ridge logistic model of a click log with twelve text ids, from partitioned Parquet.

Usage: python -m benchmarks.click_logs FOLDER [--rows 3000000] [--C 1] [--independent] [--peers]
       python -m benchmarks.click_logs FOLDER --hashed

The files are written to FOLDER and left there. Each line runs in a new process. --peers adds
scikit-learn's newton-cg at equal objective, and LIBLINEAR and any installed Vowpal Wabbit at equal
held-out loss, or those that it names. They take minutes. --hashed instead fits ten times the rows,
with hashed terms, on two workers of 2 GB.
"""

from __future__ import annotations

import argparse
import importlib.util
import pickle
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from benchmarks import clusters, harness

N_DAYS = 10
# For each id: its possible levels beside 3,000,000 rows, the power by which their frequencies
# fall, and the id that decides it on all rows or on a share of them.
IDS = {
    "user": (400_000, 0.9, None, 0.0),
    "city": (20_000, 1.0, "user", 0.9),
    "country": (100, 1.2, "city", 1.0),
    "device": (3_000, 1.1, "user", 0.8),
    "ad": (150_000, 1.0, None, 0.0),
    "campaign": (10_000, 0.7, "ad", 1.0),
    "advertiser": (1_000, 0.8, "campaign", 1.0),
    "page": (150_000, 1.05, None, 0.0),
    "site": (8_000, 1.0, "page", 1.0),
    "topic": (30, 0.8, "site", 1.0),
    "slot": (6, 1.0, "page", 0.5),
    "hour": (24, 0.3, None, 0.0),
}


def write_log(folder: Path, n_rows: int, is_nested: bool = True) -> Path:
    """A folder for each day, and beside the log a further day to hold out."""
    log = folder / f"clicks-{n_rows}-{'nested' if is_nested else 'independent'}"
    if held_out(log).exists():
        return log
    rng, size = np.random.default_rng(0), n_rows // N_DAYS
    sizes = {
        name: n if n <= 100 else max(int(n * min(n_rows / 3e6, 1.0)), 100)
        for name, (n, *_) in IDS.items()
    }

    def draw(name: str, count: int) -> np.ndarray:
        totals = np.cumsum(np.arange(1.0, sizes[name] + 1) ** -IDS[name][1])
        return totals.searchsorted(totals[-1] * rng.random(count))

    labels = {n: pa.array([f"{k:010x}" for k in rng.choice(2**40, sizes[n], False)]) for n in IDS}
    effects = {name: rng.normal(scale=0.3, size=sizes[name]) for name in IDS}
    follows = {name: draw(name, sizes[by]) for name, (_, _, by, _) in IDS.items() if by}
    for day in range(1, N_DAYS + 2):
        codes: dict[str, np.ndarray] = {}
        for name, (_, _, by, share) in IDS.items():
            codes[name] = draw(name, size)
            if by and is_nested:
                is_decided = rng.random(size) < share
                codes[name] = np.where(is_decided, follows[name][codes[by]], codes[name])
        eta = sum(effects[name][own] for name, own in codes.items())
        clicks = eta - eta.mean() - 2.0 > rng.logistic(size=size)
        columns = {name: labels[name].take(own) for name, own in codes.items()}
        path = held_out(log) if day > N_DAYS else log / f"day={day}" / "part-0.parquet"
        path.parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table(columns | {"click": clicks.astype(np.int8)}), path)
    return log


def held_out(log: Path) -> Path:
    return log.with_name(f"{log.name}-held-out.parquet")


# A peer's objective, on the scale of the summed loss, may be this far above ours.
OBJECTIVE_GAP = 0.01
# And its held-out loss this share.
HELD_OUT_GAP = 1e-3
# Past this many times our seconds, a peer is given no tighter setting.
LONGEST = 12
HASHED_BITS = {"user": 19, "ad": 18, "page": 18}
# Nine in ten of these buckets stay empty.
SPARSE_BITS = {"user": 22, "ad": 20, "page": 20}


def judged(log: Path, C: float, margins: Callable[[pa.Table], Any], coef: Any) -> dict[str, float]:
    """The summed objective, and the mean loss of the held-out day."""

    def losses(rows: pa.Table) -> Any:
        return np.logaddexp(0.0, (1 - 2 * rows["click"].to_numpy()) * margins(rows))

    objective = losses(pq.read_table(log)).sum() + 0.5 * np.square(coef).sum() / C
    return {"objective": objective, "held out": losses(pq.read_table(held_out(log))).mean()}


def formula_of(bits: dict[str, int]) -> str:
    return "click ~ " + " + ".join(f"hash({n}, bits={bits[n]})" if n in bits else n for n in IDS)


def by_parerm(
    log: Path,
    C: float,
    memory: str | None = None,
    *,
    is_warm: bool = False,
    n_days: int = N_DAYS,
    bits: dict[str, int] | None = None,
) -> dict[str, Any]:
    """``memory`` is each worker's, or None for threads. A warm fit goes on from the last."""
    from parerm import LogisticRegression, read

    saved, days = log.with_suffix(".pickle"), sorted(log.glob("*/*.parquet"))
    formula = formula_of(bits) if bits else None
    model = LogisticRegression(C, formula=formula, handle_unknown="ignore", warm_start=True)
    model = pickle.loads(saved.read_bytes()) if is_warm else model
    with clusters.two_workers(memory) if memory else nullcontext() as client:
        if client:
            client.run(importlib.import_module, "parerm._fitting.steps")
        started = time.perf_counter()
        rows = read(log if n_days == N_DAYS else days[:n_days], [*IDS, "click"])
        found = measured(started, model.fit(rows, None if bits else "click").report_, client)
    saved.write_bytes(pickle.dumps(model))
    if n_days < N_DAYS:
        return found
    margins = lambda rows: model.decision_function(rows.select(list(IDS)))  # noqa: E731
    return found | judged(log, C, margins, model.coef_) | {"terms": model.coef_.size}


def measured(started: float, report: Any = None, client: Any = None) -> dict[str, Any]:
    found = {"seconds": time.perf_counter() - started, "peak": clusters.peak_megabytes()}
    if client:
        found["peak"] = max(found["peak"], *client.run(clusters.peak_megabytes).values())
    if report:
        assert report.converged
        found |= {"rounds": report.rounds, "sent": report.bytes_sent / 1e6}
    return found


def by_scikit_learn(log: Path, C: float, solver: str, tol: float) -> dict[str, Any]:
    """Coded by Arrow, which is several times faster than by OneHotEncoder."""
    from scipy import sparse
    from sklearn.linear_model import LogisticRegression

    started, rows = time.perf_counter(), pq.read_table(log)
    coded = [rows[name].combine_chunks().dictionary_encode() for name in IDS]
    firsts = np.cumsum([0, *(len(own.dictionary) for own in coded)], dtype=np.int32)
    columns = np.column_stack([own.indices.to_numpy() for own in coded]) + firsts[:-1]
    starts = np.arange(0, columns.size + 1, len(IDS), dtype=np.int32)
    X = sparse.csr_array((np.ones(columns.size), columns.ravel(), starts))
    # LIBLINEAR penalises the intercept, which a large scale all but undoes.
    model = LogisticRegression(C=C, solver=solver, tol=tol, max_iter=10_000, intercept_scaling=10.0)
    with warnings.catch_warnings(action="ignore"):
        coef = model.fit(X, rows["click"].to_numpy()).coef_[0]
    found = measured(started)

    def margins(rows: pa.Table) -> Any:
        total = np.full(len(rows), model.intercept_[0])
        for name, own, first in zip(IDS, coded, firsts, strict=False):
            codes = pc.index_in(rows[name], own.dictionary).fill_null(-1).to_numpy()
            total += np.where(codes < 0, 0.0, coef[first + codes])
        return total

    return found | judged(log, C, margins, coef)


def by_vowpal_wabbit(log: Path, n_passes: int, rate: float) -> dict[str, Any]:
    """From its own text, which is written beforehand and not timed."""
    from vowpalwabbit import Workspace

    texts = [log.with_suffix(suffix) for suffix in (".vw", ".held-out-vw")]
    for text, source in zip(texts, (log, held_out(log)), strict=True):
        if not text.exists():
            rows = pq.read_table(source)
            labels = pc.if_else(pc.equal(rows["click"], 1), "1", "-1")
            cells = [part for name in IDS for part in (f"|{name}", rows[name])]
            lines = pc.binary_join_element_wise(labels, *cells, " ")
            text.write_text("\n".join(lines.to_pylist()) + "\n")
    weights, cache = log.with_suffix(".weights"), log.with_suffix(".cache")
    shared = ["--quiet", "--loss_function", "logistic"]
    learning = ["-b", "22", "-l", str(rate), "--passes", str(n_passes), "--holdout_off"]
    learning += ["-k", "--cache_file", str(cache)] * (n_passes > 1)
    started = time.perf_counter()
    Workspace(arg_list=[*shared, *learning, "-d", str(texts[0]), "-f", str(weights)]).finish()
    found, margins = measured(started), log.with_suffix(".margins")
    testing = ["-t", "-i", str(weights), "-d", str(texts[1]), "-p", str(margins)]
    Workspace(arg_list=[*shared, *testing]).finish()
    signs = 1 - 2 * pq.read_table(held_out(log))["click"].to_numpy()
    return found | {"held out": np.logaddexp(0.0, signs * np.loadtxt(margins)).mean()}


def hashed(log: Path, C: float) -> dict[str, Any]:
    from parerm import LogisticRegression, read

    model = LogisticRegression(C, formula=formula_of(HASHED_BITS), handle_unknown="ignore")
    with clusters.two_workers("2GB") as client:
        workers, started = set(client.nthreads()), time.perf_counter()
        found = measured(started, model.fit(read(log)).report_, client)
        assert workers == set(client.nthreads()), "a worker was restarted"
    rows = pq.read_table(held_out(log))
    margins = (1 - 2 * rows["click"].to_numpy()) * model.decision_function(rows)
    print(f"{model.coef_.size:,} terms, and {model.report_.data_reads} reads.")
    return found | {"held out": np.logaddexp(0.0, margins).mean()}


def in_new_process(work: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def show(name: str, found: dict[str, Any], ours: dict[str, Any]) -> None:
    found = found | {"ratio": found["seconds"] / ours["seconds"]}
    if "objective" in found:
        found["gap"] = found["objective"] - ours["objective"]
    formats = {"seconds": ".1f", "ratio": ".2f", "gap": ".2g", "held out": ".5f"}
    formats |= {"rounds": "d", "sent": ",.0f", "peak": ",.0f"}
    cells = (format(found[key], spec) if key in found else "" for key, spec in formats.items())
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def show_peers(log: Path, C: float, ours: dict[str, Any], solvers: list[str]) -> None:
    """Each at tighter settings in turn, until it is as good as ours."""
    enough = ours["held out"] * (1.0 + HELD_OUT_GAP)
    for solver in solvers:
        if solver == "vw":
            for n_passes, rate in [(1, 0.5), (1, 0.2), (3, 0.1), (10, 0.05)]:
                found = in_new_process(by_vowpal_wabbit, log, n_passes, rate)
                show(f"Vowpal Wabbit, {n_passes} x rate {rate}", found, ours)
                if found["held out"] <= enough:
                    break
            continue
        for tol in (1e-2, 1e-3, 1e-4) if solver == "liblinear" else (1e-5, 1e-6, 1e-7, 1e-8):
            show(
                f"{solver}, tol={tol:g}",
                found := in_new_process(by_scikit_learn, log, C, solver, tol),
                ours,
            )
            is_as_good = found["objective"] <= ours["objective"] + OBJECTIVE_GAP
            is_as_good = found["held out"] <= enough if solver == "liblinear" else is_as_good
            if is_as_good or found["seconds"] > LONGEST * ours["seconds"]:
                break


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", type=int, default=3_000_000)
    parser.add_argument("--C", type=float, default=1.0, help="about 0.1 predicts best")
    parser.add_argument("--independent", action="store_true", help="no id decides another")
    parser.add_argument("--peers", nargs="*", choices=["newton-cg", "lbfgs", "liblinear", "vw"])
    parser.add_argument("--hashed", action="store_true")
    arguments = parser.parse_args()
    n_rows, C = arguments.rows * (10 if arguments.hashed else 1), arguments.C
    log = in_new_process(write_log, arguments.folder, n_rows, not arguments.independent)
    clusters.into_page_cache(list(log.glob("*/*.parquet")))
    print(harness.describe_machine("distributed", "pyarrow", "scikit-learn"))
    ours = in_new_process(hashed if arguments.hashed else by_parerm, log, C)
    print(f"{n_rows:,} rows" + (f", {ours['terms']:,} terms" if "terms" in ours else ""))
    print(
        "\n| | Seconds | Times ours | Objective gap | Held-out loss | Rounds | MB sent | Peak MB |"
    )
    print("| --- " + "| ---: " * 7 + "|")
    show("hashed, two workers of 2 GB" if arguments.hashed else "threads", ours, ours)
    if arguments.hashed:
        return
    show("two workers", in_new_process(by_parerm, log, C, "auto"), ours)
    in_new_process(partial(by_parerm, n_days=N_DAYS - 1), log, C)
    for start in ("nine days' fit", "the answer itself"):
        show(
            f"threads, from {start}", in_new_process(partial(by_parerm, is_warm=True), log, C), ours
        )
    sparse = in_new_process(partial(by_parerm, bits=SPARSE_BITS), log, C)
    show(f"threads, hashed to {sparse['terms']:,} terms", sparse, ours)
    if arguments.peers is not None:
        has_vw = importlib.util.find_spec("vowpalwabbit") is not None
        show_peers(log, C, ours, arguments.peers or ["newton-cg", "liblinear", *["vw"] * has_vw])


if __name__ == "__main__":
    main()
