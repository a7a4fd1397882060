"""The workloads of the speed benchmark, each with parerm's fit and its peers' settings."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
from dask_ml import linear_model as dask_ml
from glum import GeneralizedLinearRegressor as Glum
from scipy import sparse
from skglm import SparseLogisticRegression
from sklearn import linear_model
from sklearnex import linear_model as intelex

from benchmarks import adelie_peer, harness, judges, workloads
from benchmarks.harness import Array, Fit, Judge, coefficients, fitted
from parerm import GLM, LogisticRegression, Ridge

Ladder = dict[str, Fit]
TOLS = (1e-2, 1e-3, 1e-4, 1e-5, 1e-6, 1e-7, 1e-8, 1e-10)


@dataclass(frozen=True)
class Case:
    """One workload.

    Attributes
    ----------
    ours : parerm's fits by name, the default's being empty, each with the judge of its accuracy
    peers : each peer's settings, from loose to tight; the likeliest to win comes first
    limit : the seconds allowed for one fit
    outside : peers in other environments, which take a limit and time their own settings
    """

    X: Any
    ours: dict[str, tuple[Fit, Judge]]
    peers: dict[str, Ladder] = field(default_factory=dict)
    limit: float = 30.0
    outside: dict[str, Callable[[float], Iterator[tuple[str, float, Array]]]] = field(
        default_factory=dict
    )


def ladder(make: Callable[[float], Any], X: Any, y: Any, loosest: float = 1e-2) -> Ladder:
    return {f"tol={tol:g}": partial(fitted, make(tol), X, y) for tol in TOLS if tol <= loosest}


def scikit_learn(X: Any, y: Array, C: float, *solvers: str) -> dict[str, Ladder]:
    def make(solver: str, tol: float) -> Any:
        return linear_model.LogisticRegression(C=C, solver=solver, tol=tol, max_iter=10_000)

    loosest = {"newton-cholesky": 1e-2, "newton-cg": 1e-4, "lbfgs": 1e-4}
    return {f"scikit-learn {s}": ladder(partial(make, s), X, y, loosest[s]) for s in solvers}


def by_intelex(X: Any, y: Array, C: float = 1e12) -> dict[str, Ladder]:
    def make(solver: str, tol: float) -> Any:
        return intelex.LogisticRegression(C=C, solver=solver, tol=tol, max_iter=10_000)

    solvers = ("newton-cg", "lbfgs")
    return {f"scikit-learn-intelex {s}": ladder(partial(make, s), X, y, 1e-4) for s in solvers}


def glum(X: Any, y: Array, family: str, alpha: float = 0.0, **options: Any) -> dict[str, Ladder]:
    def make(tol: float) -> Any:
        return Glum(family=family, alpha=alpha, l1_ratio=0, gradient_tol=tol, **options)

    return {"glum": ladder(make, X, y)}


def _default(model: Any, X: Any, y: Array) -> dict[str, tuple[Fit, Judge]]:
    return {"": (partial(fitted, model, X, y), judges.by_errors(model, X, y))}


def _logistic(X: Array, y: Array) -> Case:
    peers = scikit_learn(X, y, np.inf, "newton-cholesky", "lbfgs") | glum(X, y, "binomial")
    return Case(X, _default(GLM("binomial", cov_type=None), X, y), peers | by_intelex(X, y))


def tall(variant: str = "") -> Case:
    return _logistic(*workloads.logistic(10_000_000, 10, variant))


def headline(variant: str = "") -> Case:
    X, y = workloads.logistic(1_000_000, 100, variant)
    if variant:
        return _logistic(X, y)
    reference, errors = judges.exact_fit(X, y)
    halves = [judges.exact_fit(X[rows], y[rows])[0] for rows in (np.s_[:500_000], np.s_[500_000:])]
    average = GLM("binomial", cov_type=None, method="average", n_shards=2, shuffle=False)
    ours = {
        name: (partial(fitted, model, X, y), harness.in_standard_errors(goal, errors))
        for name, model, goal in (
            ("", GLM("binomial", cov_type=None), reference),
            ("averaged on two shards", average, np.mean(halves, axis=0)),
        )
    }
    peers = scikit_learn(X, y, np.inf, "newton-cholesky", "newton-cg", "lbfgs")
    lazy = da.from_array(X, (500_000, -1), name=False), da.from_array(y, 500_000)

    def dask(solver: str, tol: float) -> Any:
        return dask_ml.LogisticRegression(solver=solver, C=1e12, tol=tol, max_iter=1000)

    peers |= {f"dask-ml {s}": ladder(partial(dask, s), *lazy) for s in ("newton", "lbfgs")}
    return Case(X, ours, peers | glum(X, y, "binomial") | by_intelex(X, y))


def with_sandwich(variant: str = "") -> Case:
    X, y = workloads.logistic(1_000_000, 100, variant)

    def robust(tol: float) -> Array:
        model = Glum(family="binomial", alpha=0, gradient_tol=tol, robust=True)
        return coefficients(model.fit(X, y, store_covariance_matrix=True))

    settings = {f"tol={tol:g}": partial(robust, tol) for tol in TOLS}
    # glum's covariance raises an error on float32.
    peers = {} if X.dtype == np.float32 else {"glum": settings}
    return Case(X, _default(GLM("binomial"), X, y), peers)


def ridge(variant: str = "") -> Case:
    X, y = workloads.ridge(1_000_000, 100, variant)
    libraries = {"scikit-learn-intelex": intelex, "scikit-learn": linear_model}
    peers = {
        name: {"cholesky": partial(fitted, each.Ridge(), X, y)} for name, each in libraries.items()
    }
    return Case(X, _default(Ridge(cov_type=None), X, y), peers | glum(X, y, "normal", 1 / len(y)))


def flights() -> Case:
    X, y = workloads.flights()
    # The coding is done for scikit-learn beforehand, free of charge.
    coded = sparse.csr_array(pd.get_dummies(X, drop_first=True).to_numpy(np.float64))
    peers = glum(X, y, "binomial", 1 / len(y), drop_first=True)
    peers |= scikit_learn(coded, y, 1.0, "newton-cholesky")
    return Case(X, _default(LogisticRegression(drop_first=True, cov_type=None), X, y), peers)


def wide() -> Case:
    X, y = workloads.sparse_logistic(500_000, 100_000)
    model = LogisticRegression(cov_type=None)
    judge = judges.by_objective(X, y, 1.0, 0.0, judges.tight_coefficients(model, X, y))

    def make(solver: str, tol: float) -> Any:
        return linear_model.LogisticRegression(solver=solver, tol=tol, max_iter=10_000)

    peers = {
        f"scikit-learn {s}": ladder(partial(make, s), X, y, 1e-4) for s in ("newton-cg", "lbfgs")
    }
    return Case(X, {"": (partial(fitted, model, X, y), judge)}, peers, limit=90.0)


def poisson(variant: str = "") -> Case:
    X, y = workloads.poisson(1_000_000, 100, variant)

    def make(tol: float) -> Any:
        return linear_model.PoissonRegressor(alpha=0, solver="newton-cholesky", tol=tol)

    peers = {"scikit-learn newton-cholesky": ladder(make, X, y)} | glum(X, y, "poisson")
    return Case(X, _default(GLM("poisson", cov_type=None), X, y), peers)


def multinomial(variant: str = "") -> Case:
    X, y = workloads.multinomial(500_000, 50, 5, variant)
    peers = scikit_learn(X, y, 1.0, "newton-cholesky", "newton-cg", "lbfgs") | by_intelex(X, y, 1.0)
    return Case(X, _default(LogisticRegression(cov_type=None), X, y), peers)


def lasso_path(variant: str = "") -> Case:
    X, y = workloads.few_effects(500_000, 200, variant)
    alphas = np.abs((y - y.mean()) @ X).max() / len(y) * np.geomspace(0.99, 1e-3, 50)

    def ours(tol: float = 0.01) -> Array:
        return GLM("binomial", l1_ratio=1.0, tol=tol).path(X, y, alphas=alphas).to_numpy()

    def by_glum(tol: float) -> Array:
        options = {"alpha": alphas.tolist(), "alpha_search": True, "gradient_tol": tol}
        model = Glum(family="binomial", l1_ratio=1.0, **options).fit(X, y)
        return np.column_stack([model.intercept_path_, model.coef_path_])

    def by_skglm(tol: float) -> Array:
        model = SparseLogisticRegression(tol=tol, warm_start=True)
        return np.array([fitted(model.set_params(alpha=a), by_column, y) for a in alphas])

    by_column = np.asfortranarray(X)
    judge = judges.by_objective(X, y, 0.0, len(y) * alphas, harness.apart(partial(ours, 1e-3)))
    peers = {
        name: {f"tol={tol:g}": partial(solve, tol) for tol in tols}
        for name, solve, tols in (("glum", by_glum, TOLS[1:]), ("skglm", by_skglm, TOLS[3:]))
    }
    return Case(
        X,
        {"": (ours, judge)},
        peers,
        120.0,
        {"adelie": partial(adelie_peer.time_path, X, y, alphas)},
    )


def tiny() -> Case:
    X, y = workloads.logistic(1000, 10)
    peers = scikit_learn(X, y, 1.0, "newton-cholesky", "lbfgs")
    return Case(X, _default(LogisticRegression(cov_type=None), X, y), peers)


# Each of these also takes the name of a variant.
DENSE: dict[str, Callable[..., Case]] = {
    "logistic, 1,000,000 x 100": headline,
    "logistic with the sandwich": with_sandwich,
    "logistic, 10,000,000 x 10": tall,
    "ridge, 1,000,000 x 100": ridge,
    "Poisson, 1,000,000 x 100": poisson,
    "multinomial, 500,000 x 50, 5 classes": multinomial,
    "lasso path, 500,000 x 200, 50 alphas": lasso_path,
}
CASES: dict[str, Callable[..., Case]] = DENSE | {
    "flights, 152 terms": flights,
    "sparse logistic, 500,000 x 100,000": wide,
    "logistic, 1,000 x 10": tiny,
}


def varied(workload: str, variant: str) -> Case:
    case = DENSE[workload](variant)
    if variant != "float32":
        return case
    # In single precision a peer may never be accurate, so it also gets a copy, free of charge.
    widened = DENSE[workload]("float32, widened").peers
    return replace(case, peers={f"{p}, in float64": s for p, s in widened.items()} | case.peers)
