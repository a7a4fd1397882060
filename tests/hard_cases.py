"""Seeded fits on hard data, each measured against an independent solver."""

import warnings
from dataclasses import dataclass, replace
from unittest.mock import patch

import dask.dataframe as dd
import numpy as np
import pandas as pd
from scipy import sparse, special

from parerm import GLM, StandardErrorWarning, losses
from parerm._fitting import surveying
from parerm._solvers.route import PilotPlan, plan_pilot
from tests.newton import Reference

FAMILIES = ("gaussian", "binomial", "poisson", "gamma", "tweedie", "huber", "multinomial")
FLAWS = (
    "none",
    "heavy tails",
    "outlier in X",
    "outlier in y",
    "rare levels",
    "nearly equal columns",
    "wide",
)


@dataclass(frozen=True)
class Case:
    seed: int = 0
    family: str = "binomial"
    flaw: str = "none"
    n_rows: int = 2000
    weight_spread: float = 0.0  # the standard deviation of the weights' logarithm
    alpha: float = 0.0
    l1_ratio: float = 0.0
    cache: bool = True
    cov_type: str | None = "auto"
    method: str = "refine"
    n_shards: int = 3
    tol: float = 0.01

    @classmethod
    def drawn(cls, seed):
        rng = np.random.default_rng([seed, 1])

        def pick(*options, p=None):
            return options[rng.choice(len(options), p=p)]

        case = cls(
            seed,
            family=pick(*FAMILIES),
            flaw=pick(*FLAWS, p=[0.1, 0.2, 0.2, 0.12, 0.14, 0.14, 0.1]),
            n_rows=pick(2000, 12_000, 120_000, 300_000, p=[0.4, 0.3, 0.2, 0.1]),
            weight_spread=pick(0.0, 1.0, 4.0),
            alpha=pick(0.0, 1e-6, 1e-3),
            l1_ratio=pick(0.0, 0.5, 1.0, p=[0.6, 0.15, 0.25]),
            cache=pick(True, False),
            cov_type=pick("auto", None),
            method=pick("refine", "admm", "average", p=[0.7, 0.2, 0.1]),
            n_shards=pick(1, 3, 16),
            tol=pick(0.01, 0.1, 1e-4, p=[0.7, 0.15, 0.15]),
        )
        if case.flaw == "wide":
            family = "binomial" if case.family == "multinomial" else case.family
            case = replace(case, family=family, alpha=case.alpha / 10 or 1e-5, n_rows=20_000)
            case = replace(case, n_shards=min(case.n_shards, 3))
        case = replace(case, l1_ratio=case.l1_ratio * bool(case.alpha))
        cannot_average = case.l1_ratio or case.flaw in ("wide", "rare levels")
        return (
            replace(case, method="refine") if case.method == "average" and cannot_average else case
        )

    def rows(self):
        """The table, the target and the weights."""
        rng, n = np.random.default_rng([self.seed, 0]), self.n_rows
        X = rng.normal(size=(n, 8))
        if self.flaw == "heavy tails":
            X = np.exp(2.5 * X) if rng.random() < 0.5 else rng.standard_t(1.5, X.shape)
        eta = X @ rng.normal(0, 0.3, 8)
        table = pd.DataFrame(X).add_prefix("x")
        if self.flaw == "outlier in X":
            table.iloc[rng.integers(n), 0] = rng.choice([-1, 1]) * 10 ** rng.uniform(2, 10)
        if self.flaw == "nearly equal columns":
            table["x1"] = table["x0"] + 10 ** rng.uniform(-5, -2) * table["x1"]
        if self.flaw in ("nearly equal columns", "wide"):
            table["x2"] = year = rng.integers(1990, 2025, n).astype(float)
            table["x3"] = year**2
            eta += ((year - 2007) / 20) ** 2
        if self.flaw in ("rare levels", "wide"):
            codes = rng.permutation(n) % (4200 if self.flaw == "wide" else 3)
            if self.flaw == "rare levels":
                codes[rng.choice(n, 40, replace=False)] = np.repeat([3, 4], [15, 25])
            table["level"] = pd.Categorical(codes)
            eta += rng.normal(0, 0.5, codes.max() + 1)[codes]
        if self.flaw == "nested factors":
            codes = np.minimum(rng.zipf(1.4, n), 80) - 1
            table["level"], table["parent"] = pd.Categorical(codes), pd.Categorical(codes % 7)
            table["x0"] = rng.normal(size=80)[codes]
            eta += rng.normal(0, 0.5, 80)[codes]
        y = self._target(rng, np.clip(eta, -4, 4))
        if self.flaw == "outlier in y" and self.family not in ("binomial", "multinomial"):
            y[rng.integers(n)] = np.round(10 ** rng.uniform(3, 8))
        weights = np.exp(self.weight_spread * rng.normal(size=n)) if self.weight_spread else None
        return table, y, weights

    def _target(self, rng, eta):
        n = len(eta)
        if self.family == "multinomial":
            return np.argmax(np.outer(eta, [0, 1, -0.5]) + rng.gumbel(size=(n, 3)), axis=1)
        return {
            "gaussian": lambda: eta + rng.normal(size=n),
            "huber": lambda: eta + rng.standard_t(3, n),
            "binomial": lambda: 1.0 * (rng.random(n) < special.expit(eta)),
            "poisson": lambda: 1.0 * rng.poisson(np.exp(eta)),
            "gamma": lambda: np.exp(eta) * rng.gamma(2, 0.5, n),
            "tweedie": lambda: rng.poisson(np.exp(eta)) * rng.gamma(2, 0.5, n),
        }[self.family]()

    def estimator(self):
        names = ("alpha", "l1_ratio", "cache", "cov_type", "method", "n_shards", "tol")
        given = {"tweedie": losses.Tweedie(1.5), "huber": losses.Huber(1.345)}
        family = given.get(self.family, self.family)
        options = {name: getattr(self, name) for name in names}
        return GLM(family, **options, shuffle=False, random_state=self.seed)


@dataclass(frozen=True)
class Outcome:
    """``gap`` is in units of tol, and None for a fit that warned or was refused."""

    case: Case
    gap: float | None = None
    complaint: str = ""
    route: str = ""


def design_of(table, has_penalty):
    """The columns that a fit makes of the table, coded by hand."""
    numbers = table.select_dtypes("number").to_numpy()
    if "level" not in table:
        return numbers
    parts = [numbers]
    for name in table.select_dtypes("category"):
        codes = table[name].cat.codes.to_numpy()
        dummies = sparse.csr_array((np.ones(len(codes)), (np.arange(len(codes)), codes)))
        parts.append(dummies[:, 0 if has_penalty else 1 :])
    design = sparse.hstack(parts, format="csr")
    return design if design.shape[1] > 100 else design.toarray()


def in_pieces(table):
    """Lazily, in enough pieces that a pilot sees few of the rows."""
    return dd.from_pandas(table, npartitions=24 if len(table) > 50_000 else 3, sort=False)


def judge(case, rows=None):
    table, y, weights = rows or case.rows()
    model = case.estimator()
    # Only larger data has its pilot corrected by further pieces, so every other case is made to.
    plan = (lambda *_: PilotPlan(3000, 0.2, 20_000, True)) if case.seed % 2 else plan_pilot
    with (
        warnings.catch_warnings(record=True) as caught,
        patch.object(surveying, "plan_pilot", plan),
    ):
        warnings.simplefilter("always")
        warnings.filterwarnings("ignore", "The average of|The loss has curvature on only")
        # That warning is about the errors, and leaves the estimates to be judged.
        warnings.simplefilter("ignore", StandardErrorWarning)
        try:
            is_lazy = not case.cache and len(table) > 5000
            model.fit(in_pieces(table) if is_lazy else table, y, weights)
        except ValueError as error:
            return Outcome(case, complaint=f"ValueError: {error}")
    route = model.report_.route
    if caught:
        return Outcome(case, None, f"{caught[0].category.__name__}: {caught[0].message}", route)
    assert model.report_.converged
    found = np.vstack([np.ravel(model.intercept_), np.atleast_2d(model.coef_).T])
    X, weights = design_of(table, case.alpha > 0), np.ones(len(y)) if weights is None else weights

    def reference(rows):
        penalty = (case.alpha, case.l1_ratio)
        return Reference(case.family, X[rows], y[rows], weights[rows], *penalty)

    pooled = reference(np.arange(len(y)))
    if case.method == "average":
        shards = np.array_split(np.arange(len(y)), case.n_shards)
        fits = [reference(rows).minimiser(0 * found) for rows in shards]
        truth = np.average(fits, axis=0, weights=[weights[rows].sum() for rows in shards])
    else:
        truth = pooled.minimiser(found)
    distance = pooled.distance(found, truth, table.select_dtypes("number").shape[1])
    return Outcome(case, distance / case.tol, "", route)
