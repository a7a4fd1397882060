"""Time parerm alone on the workloads, in several checkouts, to show what a change costs.

Usage: python -m benchmarks.slowdown CHECKOUT... [--only REGEX]

Each checkout needs its compiled loops. It gets a process of its own, and they take turns, so that
changes in the machine's load reach all alike. A figure is the best of several runs.
"""

import argparse
import multiprocessing
import re
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd

_SECONDS_EACH = 3.0


def workloads(folder: Path) -> dict[str, Callable[[], Callable[[], Any]]]:
    """Each makes its data, and returns what is to be timed."""
    from benchmarks import panels
    from benchmarks.workloads import (
        few_effects,
        flights,
        logistic,
        multinomial,
        poisson,
        ridge,
        sparse_logistic,
    )
    from parerm import GLM, LogisticRegression, Ridge, read

    def fit(model: Any, make: Callable[..., Any], *shape: Any, **roles: Any) -> Any:
        return lambda: partial(model.fit, *make(*shape), **roles)

    def files() -> tuple[Any, str]:
        for k in range(0 if (folder / "0.parquet").exists() else 8):
            X, y = logistic(1_000_000, 20)
            table = pd.DataFrame(X).add_prefix("x").assign(y=y)
            table.to_parquet(folder / f"{k}.parquet", compression=None, use_dictionary=False)
        return read(folder), "y"

    def panel(family: str) -> Any:
        model = GLM(family, formula=panels.formula(family))
        return fit(model, lambda: [panels.panel(1_000_000, "random")], clusters="worker")

    def path() -> Any:
        return partial(GLM("binomial", l1_ratio=1.0).path, *few_effects(200_000, 200))

    def effects() -> Any:
        X, y = logistic(1_000_000, 20)
        return partial(GLM("binomial").fit(X, y).marginal_effects, X)

    bare, large = {"cov_type": None}, (1_000_000, 100)
    stores = np.random.default_rng(0).integers(2000, size=1_000_000)
    return {
        "logistic, 1,000,000 x 100": fit(GLM("binomial", **bare), logistic, *large),
        "the same with errors": fit(GLM("binomial"), logistic, *large),
        "LogisticRegression(), the same": fit(LogisticRegression(), logistic, *large),
        "logistic, 10,000,000 x 10, with errors": fit(GLM("binomial"), logistic, 10_000_000, 10),
        "clustered, 1,000,000 x 20": fit(GLM("binomial"), logistic, 10**6, 20, clusters=stores),
        "ridge, 1,000,000 x 100": fit(Ridge(**bare), ridge, *large),
        "Poisson, 1,000,000 x 100": fit(GLM("poisson", **bare), poisson, *large),
        "multinomial": fit(LogisticRegression(**bare), multinomial, 500_000, 50, 5),
        "lasso path, 200,000 x 200": path,
        "flights": fit(LogisticRegression(drop_first=True, **bare), flights),
        "flights with errors": fit(LogisticRegression(drop_first=True), flights),
        "sparse logistic": fit(LogisticRegression(**bare), sparse_logistic, 500_000, 100_000),
        "sparse lasso": fit(LogisticRegression(l1_ratio=1.0), sparse_logistic, 100_000, 20_000),
        "1,000 x 10": fit(LogisticRegression(**bare), logistic, 1000, 10),
        "1,000 x 10 with errors": fit(GLM("binomial"), logistic, 1000, 10),
        "1,000 x 10, LogisticRegression()": fit(LogisticRegression(), logistic, 1000, 10),
        "1,000 x 10, least squares": fit(GLM(), ridge, 1000, 10),
        "1,000 x 10, Ridge()": fit(Ridge(), ridge, 1000, 10),
        "1,000 x 10, Huber": fit(GLM("huber"), ridge, 1000, 10),
        "ADMM, 100,000 x 100": fit(
            GLM("binomial", method="admm", n_shards=16, **bare), logistic, 100_000, 100
        ),
        "Parquet, 8,000,000 x 20, uncached": fit(GLM("binomial", cache=False), files),
        "panel, least squares": panel("gaussian"),
        "panel, Poisson": panel("poisson"),
        "marginal effects": effects,
    }


def serve(checkout: str, folder: Path, pipe: Any) -> None:
    """Gets a workload's name to prepare it, and then nothing for each run."""
    sys.path.insert(0, checkout)
    sys.path.append(str(Path(__file__).parent.parent))
    warnings.simplefilter("ignore")
    known = workloads(folder)
    pipe.send(list(known))
    with suppress(EOFError):  # the parent has ended
        while True:
            if name := pipe.recv():
                run = known[name]()
            started = time.perf_counter()
            run()
            pipe.send(time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkouts", nargs="+")
    parser.add_argument("--only", default="")
    flags, context, pipes = parser.parse_args(), multiprocessing.get_context("spawn"), []

    def timed(pipe: Any, name: str = "") -> float:
        pipe.send(name)
        return float(pipe.recv())

    with TemporaryDirectory() as folder:
        for checkout in flags.checkouts:
            ours, theirs = context.Pipe()
            context.Process(
                target=serve, args=(checkout, Path(folder), theirs), daemon=True
            ).start()
            pipes.append(ours)
            names = ours.recv()
        for name in filter(partial(re.search, flags.only), names):
            first = min(timed(pipe, name) for pipe in pipes)
            n_runs = min(max(round(_SECONDS_EACH / first), 3), 100)
            best = np.min([[timed(pipe) for pipe in pipes] for _ in range(n_runs)], axis=0)
            cells = (f"{seconds:8.4f} s ({seconds / best[0]:.2f})" for seconds in best)
            print(f"{name:<42}", *cells, flush=True)


if __name__ == "__main__":
    main()
