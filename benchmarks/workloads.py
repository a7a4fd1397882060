"""The data sets that the benchmarks fit."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray
from scipy import special

Array = NDArray[np.float64]


def correlated_columns(n_rows: int, n_columns: int, seed: int = 0) -> tuple[Array, Array]:
    """Columns with correlation 0.7^|i-j|, scales from 0.1 to 10 and non-zero means.

    Also returns a linear predictor on them, with mean 0 and a standard deviation of 1.5.
    """
    rng = np.random.default_rng(seed)
    positions = np.arange(n_columns)
    correlation = 0.7 ** np.abs(positions[:, None] - positions)
    mixing = np.linalg.cholesky(correlation).T
    slopes = rng.standard_normal(n_columns)
    slopes *= 1.5 / np.sqrt(slopes @ correlation @ slopes)
    scales = rng.permutation(np.logspace(-1, 1, n_columns))
    means = rng.normal(0, 2, n_columns)
    X, eta = np.empty((n_rows, n_columns)), np.empty(n_rows)
    for start in range(0, n_rows, 50_000):
        rows = slice(start, start + 50_000)
        standard = rng.standard_normal(X[rows].shape) @ mixing
        X[rows], eta[rows] = standard * scales + means, standard @ slopes
    return X, eta


def logistic(n_rows: int, n_columns: int, seed: int = 0) -> tuple[Array, Array]:
    X, eta = correlated_columns(n_rows, n_columns, seed)
    chance = np.random.default_rng([seed, 1]).random(n_rows)
    return X, (chance < special.expit(eta - 0.5)).astype(np.float64)
