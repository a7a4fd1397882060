"""The data sets that the benchmarks fit."""

from __future__ import annotations

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse, special

from examples.flights import load_flights

Array = NDArray[np.float64]

VARIANTS = ("unit-scale", "sorted", "rare-event", "heavy-tailed", "float32", "column-major")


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


def logistic(n_rows: int, n_columns: int, variant: str = "") -> tuple[Array, Array]:
    X, eta = _columns(n_rows, n_columns, variant)
    return _stored(X, _events(eta, variant), variant)


def ridge(n_rows: int, n_columns: int, variant: str = "") -> tuple[Array, Array]:
    X, eta = _columns(n_rows, n_columns, variant)
    y = _events(eta, variant) if variant == "rare-event" else eta + _noise().standard_normal(n_rows)
    return _stored(X, y, variant)


def poisson(n_rows: int, n_columns: int, variant: str = "") -> tuple[Array, Array]:
    X, eta = _columns(n_rows, n_columns, variant)
    if variant == "heavy-tailed":
        eta /= 8  # so that the largest mean can be drawn from
    mean = np.exp(eta / 2 - (5.0 if variant == "rare-event" else 0.0))
    return _stored(X, _noise().poisson(mean).astype(np.float64), variant)


def multinomial(
    n_rows: int, n_columns: int, n_classes: int, variant: str = ""
) -> tuple[Array, Array]:
    (X, _), rng = _columns(n_rows, n_columns, variant), _noise()
    slopes = rng.standard_normal((n_columns, n_classes)) / np.sqrt(n_columns)
    slopes /= X.std(axis=0)[:, None]
    scores = X @ slopes - X.mean(axis=0) @ slopes + rng.gumbel(size=(n_rows, n_classes))
    if variant == "rare-event":
        scores[:, -1] -= 4.0
    return _stored(X, scores.argmax(axis=1).astype(np.float64), variant)


def few_effects(n_rows: int, n_columns: int, variant: str = "") -> tuple[Array, Array]:
    """Standardised correlated columns, a tenth of which affect a binary target."""
    X, _ = _columns(n_rows, n_columns, variant)
    X -= X.mean(axis=0)
    X /= X.std(axis=0)
    rng = _noise()
    slopes = np.where(np.arange(n_columns) % 10 == 0, rng.normal(0, 0.35, n_columns), 0.0)
    return _stored(X, _events(X @ slopes, variant, rng), variant)


def _noise() -> np.random.Generator:
    return np.random.default_rng([0, 1])


def _columns(n_rows: int, n_columns: int, variant: str) -> tuple[Array, Array]:
    X, eta = correlated_columns(n_rows, n_columns)
    if variant == "heavy-tailed":
        # Each row becomes multivariate t, on three degrees of freedom.
        stretch, means = np.random.default_rng(1).chisquare(3, n_rows) ** -0.5, X.mean(axis=0)
        X, eta = (X - means) * stretch[:, None] + means, eta * stretch
    return X, eta


def _events(eta: Array, variant: str, rng: np.random.Generator | None = None) -> Array:
    chance = special.expit(eta - (6.0 if variant == "rare-event" else 0.5))
    return ((rng or _noise()).random(len(eta)) < chance).astype(np.float64)


def _stored(X: Array, y: Array, variant: str) -> tuple[Array, Array]:
    if variant == "unit-scale":
        X = (X - X.mean(axis=0)) / X.std(axis=0)
    if variant == "sorted":
        X, y = X[np.argsort(y, kind="stable")], np.sort(y)
    if variant == "float32, widened":
        X = X.astype(np.float32)
    dtype = np.float32 if variant == "float32" else np.float64
    return np.asarray(X, dtype, order="F" if variant == "column-major" else "C"), y


def sparse_logistic(
    n_rows: int, n_columns: int, per_row: int = 30, seed: int = 0
) -> tuple[sparse.csr_array, Array]:
    """Counts of ``per_row`` draws a row, from columns whose frequencies fall as 1 / rank."""
    rng = np.random.default_rng(seed)
    chances = 1.0 / np.arange(1, n_columns + 1)
    columns = rng.choice(n_columns, n_rows * per_row, p=chances / chances.sum()).astype(np.int32)
    starts = np.arange(n_rows + 1, dtype=np.int32) * per_row
    X = sparse.csr_array((np.ones(len(columns)), columns, starts), (n_rows, n_columns))
    X.sum_duplicates()
    eta = X @ rng.normal(0, 0.3, n_columns)
    return X, (rng.random(n_rows) < special.expit(eta - eta.mean())).astype(np.float64)


def flights() -> tuple[pd.DataFrame, Array]:
    """Three numbers and five factors of the flights that arrived, and whether they were late."""
    table = load_flights().dropna(subset="late")
    factors = ["carrier", "origin", "dest", "month", "hour"]
    types = dict.fromkeys(["distance", "day", "minute"], "float64") | dict.fromkeys(
        factors, "category"
    )
    return table[list(types)].astype(types), table["late"].to_numpy(np.float64)
