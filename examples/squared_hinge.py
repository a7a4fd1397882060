"""Fit a loss of your own, the squared hinge of a linear SVM, on a Dask cluster.

Usage: python -m examples.squared_hinge [SCHEDULER_ADDRESS]

Without an address, it starts two worker processes on this machine. A class defined in the script
that you run travels to the workers by itself; one that you import must be installed on them.
"""

from __future__ import annotations

import sys

import dask.array as da
import numpy as np
from numpy.typing import NDArray

from examples.cluster_fit import connected
from parerm import GLM
from parerm.losses import Loss

Array = NDArray[np.float64]


class SquaredHinge(Loss):
    """``max(0, 1 - y * eta) ** 2``, for labels of -1 and 1."""

    def value(self, y: Array, eta: Array) -> Array:
        return np.maximum(1.0 - y * eta, 0.0) ** 2

    def gradient(self, y: Array, eta: Array) -> Array:
        return -2.0 * y * np.maximum(1.0 - y * eta, 0.0)

    def hessian(self, y: Array, eta: Array) -> Array:
        return 2.0 * (y * eta < 1.0)

    def is_valid(self, y: Array) -> NDArray[np.bool_]:
        return np.abs(y) == 1


def make_rows(n_rows: int = 100_000) -> tuple[da.Array, da.Array]:
    rng, chunk = da.random.default_rng(0), n_rows // 4
    X = rng.standard_normal((n_rows, 3), chunks=(chunk, -1))
    return X, da.sign(X @ np.array([1.0, -0.5, 0.0]) + rng.logistic(size=n_rows, chunks=chunk))


def main(address: str | None = None) -> GLM:
    with connected(address):
        model = GLM(SquaredHinge(), alpha=1e-3).fit(*make_rows())
    print(model.summary())
    return model


if __name__ == "__main__":
    main(*sys.argv[1:])
