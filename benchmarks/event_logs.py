"""Logistic fits of a partitioned event log, beside decoding its columns."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

N_DAYS, N_TARGETS, N_USERS, N_STORES = 16, 10, 1_000_000, 2_000
NUMBERS = [f"x{j}" for j in range(8)]
LEVELS = {
    "device": ["desktop", "mobile"],
    "country": [f"c{k:02}" for k in range(30)],
    "plan": ["free", "team", "pro"],
}
FEATURES = [*NUMBERS, *LEVELS]


def write_log(folder: Path, n_rows: int) -> Path:
    """Snappy Parquet with a folder for each day. Users and stores have effects of their own."""
    log, rng = folder / f"log-{n_rows}", np.random.default_rng(0)
    slopes = rng.normal(scale=0.3, size=(len(NUMBERS), N_TARGETS))
    effects = {
        name: rng.normal(scale=0.3, size=(len(own), N_TARGETS)) for name, own in LEVELS.items()
    }
    of_users, of_stores = rng.normal(scale=0.5, size=N_USERS), rng.normal(scale=0.1, size=N_STORES)
    for day in range(N_DAYS):
        if (path := log / f"day={day + 1}" / "part-0.parquet").exists():
            continue
        rng, size = np.random.default_rng([1, day]), n_rows // N_DAYS
        X = rng.normal(size=(len(NUMBERS), size))
        user, store = rng.integers(N_USERS, size=size), rng.integers(N_STORES, size=size)
        columns = dict(zip(NUMBERS, X, strict=True)) | {"user": user, "store": store}
        eta = X.T @ slopes + (of_users[user] + of_stores[store] - 1.0)[:, None]
        for name, levels in LEVELS.items():
            shares = 1.0 / np.arange(1, len(levels) + 1)
            codes = rng.choice(len(levels), size, p=shares / shares.sum())
            columns[name] = pa.array(levels).take(codes)
            eta += effects[name][codes]
        for k, own in enumerate(eta.T):
            columns[f"y{k}"] = (own > rng.logistic(size=size)).astype(np.int8)
            columns[f"m{k}"] = (own + rng.normal(size=size)).astype(np.float32)
        path.parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table(columns), path, compression="snappy")
    return log
