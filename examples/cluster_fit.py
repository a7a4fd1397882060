"""Fit logistic and ridge models on a Dask cluster, by plain averaging and by the default.

Usage: python examples/cluster_fit.py [SCHEDULER_ADDRESS]

Without an address, it starts two worker processes on this machine.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import dask.array as da
import numpy as np
from distributed import Client, LocalCluster

from parerm import LogisticRegression, Ridge

SLOPES = np.array([1.0, -0.5, 0.25, 0.0])


def fit_models(n_rows: int = 200_000, n_shards: int = 8) -> None:
    # The workers generate the rows, which never pass through this process.
    rng = da.random.default_rng(0)
    chunk = n_rows // n_shards
    X = rng.standard_normal((n_rows, len(SLOPES)), chunks=(chunk, -1))
    latent = X @ SLOPES + rng.logistic(size=n_rows, chunks=chunk)

    for model, y in ((LogisticRegression(C=1.0), latent > 0), (Ridge(alpha=1.0), latent)):
        for method in ("average", "refine"):
            report = model.set_params(method=method).fit(X, y).report_
            print(
                f"{type(model).__name__}, {method}: slopes {model.coef_.ravel().round(3)}, "
                f"{report.distance:.1g} standard errors from the pooled fit"
            )
        print(model.coef_table().round(4), end="\n\n")


@contextmanager
def connected(address: str | None) -> Iterator[Client]:
    """A client of the scheduler at this address, or of two new workers on this machine."""
    with ExitStack() as stack:
        cluster = address or stack.enter_context(
            LocalCluster(
                n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
            )
        )
        yield stack.enter_context(Client(cluster))


def main(address: str | None = None) -> None:
    with connected(address):
        fit_models()


if __name__ == "__main__":
    main(*sys.argv[1:])
