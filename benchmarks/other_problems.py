"""Quantiles, support vector machines and ordered classes beside their peers, errors included.

Usage: python -m benchmarks.other_problems [--only WORD ...] [--write] [--files FOLDER]

R's peers need an Rscript on the PATH that has quantreg and ordinal. ``--write`` puts the figures
into the table and the chart of docs/benchmarks.md. ``--files`` fits a quantile to 20,000,000 rows
of Parquet instead, which it writes to FOLDER and leaves there.
"""

from __future__ import annotations

import argparse
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from sklearn import svm
from statsmodels.miscmodels.ordinal_model import OrderedModel

from benchmarks import clusters, harness, publish, workloads
from benchmarks.harness import Array, Fit, Judge, fitted
from parerm import GLM, read
from parerm.losses import Quantile

Runs = Iterator[tuple[str, float, Array]]


@dataclass(frozen=True)
class Case:
    """``outside`` has the peers that time themselves."""

    X: Array
    ours: Fit
    judge: Judge
    peers: dict[str, dict[str, Fit]] = field(default_factory=dict)
    outside: dict[str, Callable[[], Runs]] = field(default_factory=dict)
    limit: float = 60.0


def in_r(setting: str, library: str, call: str, X: Array, y: Array, n_runs: int = 2) -> Runs:
    """``call`` takes X and y, and gives the coefficients. Only it is timed."""
    with tempfile.TemporaryDirectory() as folder:
        np.c_[X, y].T.tofile(path := Path(folder, "rows"))
        script = (
            f"suppressMessages(library({library})); set.seed(1); "
            f'rows <- matrix(readBin("{path}", "double", {X.size + len(y)}), {len(y)}); '
            f"X <- rows[, 1:{X.shape[1]}]; y <- rows[, {X.shape[1] + 1}]; "
            f"seconds <- replicate({n_runs}, system.time(found <<- {call})[[3]]); "
            "cat(format(c(min(seconds), found), digits = 17))"
        )
        seconds, *found = map(float, subprocess.check_output(["Rscript", "-e", script]).split())
    yield setting, seconds, np.array(found)


def by_errors(model: GLM, X: Array, y: Array) -> Judge:
    table = harness.apart(lambda: model.fit(X, y).coef_table())
    return harness.in_standard_errors(table.estimate.to_numpy(), table.std_error.to_numpy())


def with_noise(eta: Array, seed: int) -> Array:
    return eta + np.exp(eta / 5.0) * np.random.default_rng([1, seed]).standard_normal(len(eta))


def quantile() -> Case:
    X, eta = workloads.correlated_columns(2_000_000, 16)
    y, model = with_noise(eta, 0), GLM(Quantile(0.9))
    call = "suppressWarnings(rq.fit.pfn(cbind(1, X), y, 0.9))$coefficients"
    peer = partial(in_r, "pfn", "quantreg", call, X, y)
    return Case(X, partial(fitted, model, X, y), by_errors(model, X, y), outside={"quantreg": peer})


def support_vectors(loss: str) -> Case:
    """LIBLINEAR penalises the intercept, and is slow where columns have other scales."""
    X, y = workloads.logistic(1_000_000, 15, "unit-scale")
    model = GLM(loss, alpha=1.0 / len(y))
    settings = {
        f"tol={tol:g}": partial(fitted, svm.LinearSVC(loss=loss, tol=tol, max_iter=100_000), X, y)
        for tol in (1e-2, 1e-3, 1e-4, 1e-5, 1e-6)
    }
    return Case(X, partial(fitted, model, X, y), by_errors(model, X, y), {"scikit-learn": settings})


def ordered_logit() -> Case:
    """Of five classes. All three give the thresholds and then the slopes, and form their errors."""
    X, eta = workloads.correlated_columns(1_000_000, 20)
    latent = eta + np.random.default_rng(1).logistic(size=len(eta))
    y, model = np.searchsorted([-2.0, -0.5, 0.5, 2.0], latent), GLM("ordinal")

    def ours() -> Array:
        return np.r_[model.fit(X, y).thresholds_, model.coef_]

    def by_statsmodels(method: str) -> Array:
        peer = OrderedModel(y, X, distr="logit")
        found = peer.fit(method=method, maxiter=1000, disp=False).params
        return np.r_[peer.transform_threshold_params(found)[1:-1], found[: X.shape[1]]]

    call = "coef(suppressWarnings(clm(factor(y) ~ X)))"
    clm = partial(in_r, "clm", "ordinal", call, X, y, 1)
    peers = {"statsmodels": {"bfgs": partial(by_statsmodels, "bfgs")}}
    judge = by_errors(GLM("ordinal", tol=1e-4), X, y)
    return Case(X, ours, judge, peers, {"ordinal": clm})


CASES: dict[str, Callable[[], Case]] = {
    "quantile 0.9, 2,000,000 x 16": quantile,
    "hinge, 1,000,000 x 15": partial(support_vectors, "hinge"),
    "squared hinge, 1,000,000 x 15": partial(support_vectors, "squared_hinge"),
    "ordered logit, 1,000,000 x 20": ordered_logit,
}


def run(name: str, case: Case) -> publish.Row:
    memory = harness.apart(partial(harness.peak_bytes, case.ours))
    ours = harness.fastest("parerm", {"": case.ours}, case.judge, case.limit)
    found = [harness.first_accurate(n, runs(), case.judge) for n, runs in case.outside.items()]
    found += [harness.fastest(n, own, case.judge, case.limit) for n, own in case.peers.items()]
    peers = [peer for peer in found if peer is not None]
    print(f"\n{name}")
    harness.print_table([ours], peers)
    best = min((p for p in peers if p.is_accurate), key=lambda p: p.seconds, default=None)
    floor, n_bytes = harness.one_read(case.X)
    return publish.Row(name, ours, best, ours.seconds / floor, memory / n_bytes, case.limit)


def decode(path: Path) -> None:
    file = pq.ParquetFile(path)
    for group in range(file.num_row_groups):
        file.read_row_group(group, use_threads=False)


def from_files(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"quantile-{k}.parquet" for k in range(20)]
    X, eta = workloads.correlated_columns(0 if paths[-1].exists() else 20_000_000, 16)
    for k, path in enumerate(paths if len(X) else ()):
        rows = slice(k * 1_000_000, (k + 1) * 1_000_000)
        columns = {f"x{j}": column for j, column in enumerate(X[rows].T)}
        clusters.write_table(pa.table({**columns, "y": with_noise(eta[rows], k)}), path)
    del X, eta
    clusters.into_page_cache(paths)
    with clusters.two_workers("1GB") as client:
        model, seconds = GLM(Quantile(0.9), cache=False), []
        for _ in range(3):
            started = time.perf_counter()
            client.gather(client.map(decode, paths, pure=False))
            decoded = time.perf_counter()
            model.fit(read(paths), "y")
            seconds.append((decoded - started, time.perf_counter() - decoded))
        peak = max(client.run(clusters.peak_megabytes).values())
    (floor, best), report = np.min(seconds, axis=0), model.report_
    assert report.converged
    print(
        f"{report.n_rows:,} rows: {best:.1f} s ({seconds[0][1]:.1f} s at first), "
        f"{best / floor:.1f} times decoding ({floor:.2f} s). Reads: {report.data_reads}. "
        f"A worker's peak: {peak:.0f} MB."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", metavar="WORD", help="workloads whose name has one")
    parser.add_argument("--write", action="store_true")
    parser.add_argument("--files", type=Path, metavar="FOLDER")
    arguments = parser.parse_args()
    print(harness.describe_machine("scikit-learn", "statsmodels"))
    if arguments.files:
        from_files(arguments.files)
        return
    names = [n for n in CASES if not arguments.only or any(word in n for word in arguments.only)]
    rows = [run(name, CASES[name]()) for name in names]
    print("", *publish.HEADER, *map(str, rows), sep="\n")
    if arguments.write:
        publish.write(rows)


if __name__ == "__main__":
    main()
