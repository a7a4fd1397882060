"""Generated panels, and their fit with a dummy for every level."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.testing import assert_allclose
from scipy import linalg, special

from parerm._estimators.parameters import choose_loss

SLOPES = ["x", "z"]


def with_targets(levels, seed=0):
    """Slopes that go with the effects, and a target for each kind of loss."""
    rng, table = np.random.default_rng(seed), pd.DataFrame(levels)
    n_rows = len(table)
    effects = sum(rng.normal(size=n_rows)[pd.factorize(table[name])[0]] for name in table)
    x, z = 0.5 * effects + rng.normal(size=n_rows), rng.normal(3, 2, n_rows)
    eta = 0.3 * effects + 0.4 * x - 0.1 * (z - 3)
    return table.assign(
        x=x,
        z=z,
        y=eta + rng.normal(size=n_rows) * (1 + np.abs(x)) / 2,
        count=rng.poisson(np.exp(eta + 1)),
        size=rng.gamma(3, np.exp(eta) / 3),
        event=np.where(rng.random(n_rows) < special.expit(eta), "yes", "no"),
        w=rng.integers(1, 4, n_rows).astype(float),
        shift=rng.normal(0, 0.3, n_rows),
        region=rng.integers(30, size=n_rows),
    )


def make_panel(n_workers=40, n_years=25, n_firms=12):
    rng, rows = np.random.default_rng(1), np.arange(n_workers * n_years)
    firms = [f"firm {k}" for k in rng.integers(n_firms, size=len(rows))]
    return with_targets({"worker": rows // n_years, "firm": firms, "year": 2000 + rows % n_years})


@dataclass
class WithDummies:
    """``scores`` has each row's influence on the slopes."""

    slopes: np.ndarray
    eta: np.ndarray
    scores: np.ndarray
    bread: np.ndarray
    leverages: np.ndarray
    rank: int

    def errors(self, clusters=None):
        scores = pd.DataFrame(self.scores)
        scores = scores if clusters is None else scores.groupby(np.asarray(clusters)).sum()
        return np.sqrt(np.square(scores).sum()).to_numpy()

    def check(self, model, errors=None, rtol=1e-6):
        table = model.coef_table().dropna()
        assert model.report_.converged
        assert_allclose(table.estimate, self.slopes, rtol=rtol)
        assert_allclose(table.std_error, self.errors() if errors is None else errors, rtol=rtol)


def with_dummies(table, y, factors, family="gaussian", w=1.0, offset=0.0, alpha=0.0, slopes=SLOPES):
    """Newton's method on the slopes and an orthonormal basis of the dummies."""
    loss, y, k = choose_loss(family, None), np.asarray(y, dtype=float), len(slopes)
    w, offset = np.broadcast_to(w, y.shape), np.asarray(offset)
    dummies = pd.get_dummies(table[factors].astype(str)).to_numpy(dtype=float)
    X = np.column_stack([table[slopes], linalg.orth(dummies)])
    ridge, coef = alpha * w.sum() * (np.arange(X.shape[1]) < k), np.zeros(X.shape[1])

    def objective(coef):
        with np.errstate(over="ignore", invalid="ignore"):
            return w @ loss.value(y, X @ coef + offset) + ridge @ coef**2 / 2

    for _ in range(100):
        eta = X @ coef + offset
        gradients, curvatures = w * loss.gradient(y, eta), w * loss.hessian(y, eta)
        inverse = np.linalg.inv((X.T * curvatures) @ X + np.diag(ridge))
        step = inverse @ (gradients @ X + ridge * coef)
        if np.abs(step).max() < 1e-10:
            break
        while not objective(coef - step) <= objective(coef) + 1e-9:
            step /= 2
        coef -= step
    else:
        raise AssertionError("the reference fit did not converge")
    scores = (X * gradients[:, None] + np.outer(w / w.sum(), ridge * coef)) @ inverse[:, :k]
    leverages = curvatures * np.einsum("ij,ij->i", X @ inverse, X)
    return WithDummies(coef[:k], eta, scores, inverse[:k, :k], leverages, X.shape[1])
