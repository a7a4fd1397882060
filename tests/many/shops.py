"""A table of shops, and what it takes to compare a model with a fit of its own."""

import warnings
from dataclasses import asdict

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

# What differs with the way to the same fit.
COSTS = {
    "rounds",
    "data_reads",
    "bytes_sent",
    "bytes_read",
    "seconds",
    "route",
    "n_shards",
    "distance",
}


def shops(n_shops=6, n_rows=None, seed=0):
    """Every third shop lacks a level."""
    rng = np.random.default_rng(seed)
    n = n_rows or 200 * n_shops
    shop, (x, z) = rng.integers(n_shops, size=n), rng.normal(size=(2, n))
    kind = np.where(shop % 3 == 2, rng.choice(list("bc"), n), rng.choice(list("abc"), n))
    eta = 0.2 * shop - 0.5 + 0.7 * x - 0.3 * z + 0.4 * (kind == "b")
    trials, chance = rng.integers(1, 6, n), 1 / (1 + np.exp(-eta))
    return pd.DataFrame(
        {
            "shop": np.char.add("s", shop.astype(str)),
            "x": x,
            "z": z + 3,
            "kind": kind,
            "buyer": rng.integers(25, size=n),
            "w": rng.uniform(0.5, 2, n),
            "o": rng.normal(scale=0.2, size=n),
            "trials": trials,
            "amount": eta + rng.normal(size=n) * (1 + (x > 0)),
            "size": rng.gamma(2.0, np.exp(eta)),
            "count": rng.poisson(np.exp(eta) * rng.gamma(3.0, 1 / 3, n)),
            "sold": (rng.random(n) < chance).astype(int),
            "answer": np.where(rng.random(n) < chance, "yes", "no"),
            "share": rng.binomial(trials, chance) / trials,
            "choice": np.where(rng.random(n) < chance, "bus", rng.choice(["car", "foot"], n)),
        }
    )


def quietly(function, *arguments, **keywords):
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return function(*arguments, **keywords)


def own_fit(estimator, rows, target, **roles):
    """The model, or the reason why there is none."""
    try:
        return quietly(clone(estimator).fit, rows, target, **roles)
    except ValueError as error:
        return str(error)


def assert_same_model(model, own, rtol=1e-6):
    assert type(model) is type(own)
    assert repr(model) == repr(own)
    pd.testing.assert_frame_equal(model.coef_table(), own.coef_table(), rtol=rtol, atol=1e-9)
    for name, value in asdict(own.report_).items():
        expected = (
            pytest.approx(value, rel=rtol, nan_ok=True) if isinstance(value, float) else value
        )
        assert name in COSTS or getattr(model.report_, name) == expected, name
    mine, theirs = model._fitted, own._fitted
    for name in ("schema", "cov_type", "named", "binary", "has_weights", "has_offset", "is_exact"):
        assert getattr(mine, name) == getattr(theirs, name), name
    if theirs.cov_type is not None:
        pd.testing.assert_frame_equal(
            model.covariance_, own.covariance_, rtol=10 * rtol, atol=1e-12
        )
        if own.coef_table()["p_value"].notna().all():
            pd.testing.assert_frame_equal(model.anova(), own.anova(), rtol=10 * rtol, atol=1e-12)
