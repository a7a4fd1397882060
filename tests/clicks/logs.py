"""Small click logs, and their coding by other means."""

import hashlib

import numpy as np
import pandas as pd
from scipy import special
from sklearn.linear_model import LogisticRegression


def bucket(*names, bits=18):
    """The manual's definition."""
    state = 0
    for name in names:
        state = (state + 1) * int(hashlib.md5(name.encode()).hexdigest()[:8], 16) % (2**31 - 1)
    return state % 2**bits


def logs(n_rows=3000, n_users=60, seed=0, gaps=False):
    rng = np.random.default_rng(seed)
    user, site = rng.zipf(1.4, n_rows) % n_users, rng.zipf(1.6, n_rows) % 12
    price = rng.lognormal(3, 0.4, n_rows)
    eta = np.sin(user) + np.cos(site + user) / 2 - np.log(price) / 3
    frame = pd.DataFrame(
        {
            "user": [f"u{k}" for k in user],
            "site": [f"s{k}" for k in site],
            "price": price,
            "time": pd.Timestamp("2024-02-25") + pd.to_timedelta(rng.integers(0, 288, n_rows), "h"),
            "clicked": (rng.random(n_rows) < special.expit(eta)).astype(int),
        }
    )
    for name in ("user", "price") if gaps else ():
        frame[name] = frame[name].mask(rng.random(n_rows) < 0.1)
    return frame


def pooled(labels, least):
    return labels.where(labels.map(labels.value_counts()) >= least, "(rare)")


def reference(numbers, factors, y, C=1.0):
    """scikit-learn's probabilities on the rows, with a column for each label."""
    X = pd.concat([*numbers, *(pd.get_dummies(f) for f in factors)], axis=1).to_numpy(float)
    model = LogisticRegression(C=C, solver="newton-cholesky", tol=1e-12).fit(X, y)
    return model.predict_proba(X)[:, 1], X.shape[1]


def as_files(frame, folder, count=10):
    folder.mkdir(exist_ok=True)
    for k, rows in enumerate(np.array_split(np.arange(len(frame)), count)):
        frame.iloc[rows].to_parquet(folder / f"{k:02}.parquet", index=False)
    return folder
