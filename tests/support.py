"""Generated data, and an independent fit to compare with."""

import tracemalloc
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import linalg, special


def make_rows(n_rows=2000, n_columns=4, family="binomial", seed=0, intercept=-0.3):
    """Correlated columns of mixed scale and non-zero mean, with a target."""
    rng = np.random.default_rng(seed)
    positions = np.arange(n_columns)
    correlation = 0.6 ** np.abs(positions[:, None] - positions)
    standard = rng.standard_normal((n_rows, n_columns)) @ np.linalg.cholesky(correlation).T
    eta = intercept + standard @ rng.normal(size=n_columns) / np.sqrt(n_columns)
    X = (standard + rng.normal(size=n_columns)) * np.logspace(-1, 1, n_columns)
    if family == "binomial":
        return X, (rng.random(n_rows) < special.expit(eta)).astype(float)
    return X, eta + rng.standard_normal(n_rows) * (1 + 0.5 * np.abs(standard[:, 0]))


def make_table(n_rows=1500, seed=0):
    """A frame with a number, an integer, a boolean, a factor and a binary target."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "size": rng.normal(5, 2, n_rows),
            "colour": rng.choice(["red", "green", "blue"], n_rows),
            "count": rng.poisson(3, n_rows),
            "flag": rng.random(n_rows) < 0.4,
        }
    )
    eta = 0.4 * (table["size"] - 5) + 0.8 * (table.colour == "red") - 0.5 * table.flag
    return table.assign(y=(rng.random(n_rows) < special.expit(eta)).astype(int))


def dummies(table):
    """The design of ``make_table``, coded by hand."""
    colours = [table.colour == "green", table.colour == "red"]
    return np.column_stack([table["size"], *colours, table["count"], table.flag]).astype(float)


@dataclass
class Pooled:
    coef: np.ndarray
    covariance: np.ndarray

    @property
    def errors(self):
        return np.sqrt(np.diag(self.covariance))

    def distance(self, model):
        """The longest way, in standard errors, that any contrast of the model is off."""
        gap = (coefficients(model) - self.coef) / self.errors
        correlation = self.covariance / np.outer(self.errors, self.errors)
        return float(np.sqrt(gap @ np.linalg.solve(correlation, gap)))


def coefficients(model):
    return np.concatenate([np.ravel(model.intercept_), np.ravel(model.coef_)])


def pooled(X, y, family="binomial", weights=None, offset=0.0, alpha=0.0):
    """Newton's method with step halving on an orthonormalised design, and the HC0 sandwich."""
    X, y = np.asarray(X, dtype=float), np.asarray(y, dtype=float)
    w = np.ones(len(y)) if weights is None else np.asarray(weights, dtype=float)
    w = w / w.sum()
    means = X.mean(axis=0)
    centred = np.column_stack([np.ones(len(y)), X - means])
    penalty_rows = np.sqrt(alpha * len(y)) * np.eye(centred.shape[1])[1:]
    R = np.linalg.qr(np.vstack([centred, penalty_rows]), mode="r")
    back = linalg.solve_triangular(R, np.eye(len(R)))
    Q = centred @ back
    back[0] -= means @ back[1:]
    ridge = alpha * back[1:].T @ back[1:]

    def derivatives(z):
        eta = Q @ z + offset
        if family == "gaussian":
            loss, slope, bend = (eta - y) ** 2 / 2, eta - y, np.ones(len(y))
        else:
            loss, slope = np.logaddexp(0, eta) - y * eta, special.expit(eta) - y
            bend = special.expit(eta) * special.expit(-eta)
        return w @ loss + z @ ridge @ z / 2, slope, (Q.T * (w * bend)) @ Q + ridge

    z = np.zeros(len(R))
    for _ in range(200):
        value, slope, hessian = derivatives(z)
        step = np.linalg.solve(hessian, Q.T @ (w * slope) + ridge @ z)
        while derivatives(z - step)[0] > value + 1e-13 * abs(value):
            step /= 2
        z -= step
        if np.linalg.norm(step) <= 1e-11 * (1 + np.linalg.norm(z)):
            break
    else:
        raise AssertionError("the reference fit did not converge")
    _, slope, hessian = derivatives(z)
    scores = Q * slope[:, None]
    influence = (w[:, None] * (scores - w @ scores)) @ np.linalg.inv(hessian) @ back.T
    return Pooled(back @ z, influence.T @ influence)


def peak_bytes(fit):
    tracemalloc.start()
    try:
        fit()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def click_log(n_rows: int, seed: int = 0) -> pd.DataFrame:
    """Text ids, of which a few are frequent. An ad decides its campaign, advertiser and price."""
    rng = np.random.default_rng(seed)

    def draw(n_levels, size):
        chances = np.arange(1.0, n_levels + 1) ** -0.9
        return rng.choice(n_levels, size, p=chances / chances.sum())

    codes = {"user": draw(n_rows // 3, n_rows), "ad": draw(2000, n_rows), "slot": draw(3, n_rows)}
    codes["campaign"] = draw(200, 2000)[codes["ad"]]
    codes["advertiser"] = draw(20, 200)[codes["campaign"]]
    eta = sum(rng.normal(0, 0.4, own.max() + 1)[own] for own in codes.values())
    return pd.DataFrame(
        {name: np.char.add(name[0], own.astype(str)) for name, own in codes.items()}
    ).assign(
        price=rng.lognormal(size=2000)[codes["ad"]],
        click=eta - eta.mean() - 1 > rng.logistic(size=n_rows),
    )
