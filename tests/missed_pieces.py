"""Seeded uncached fits of large pieces, one of which is unlike those that the pilot sees."""

import warnings
from dataclasses import dataclass
from unittest.mock import patch

import dask.dataframe as dd
import numpy as np
import pandas as pd
from scipy import linalg, special

from parerm import GLM, StandardErrorWarning, losses
from parerm._solvers import corrected
from tests.newton import derivatives

FAMILIES = ("gaussian", "binomial", "poisson", "gamma", "tweedie", "multinomial")
ODDITIES = ("none", "weights", "exposures", "slopes", "spread", "rare level")


@dataclass(frozen=True)
class Pieces:
    """A rare level has rows in every piece. In the odd piece, its effect is greater by ``shift``.

    Attributes
    ----------
    oddity : what else is special of that piece's other rows, by the factor ``size``
    kept : the share of rows that a read keeps, where it is to be as low as in larger data
    """

    seed: int = 0
    family: str = "gamma"
    oddity: str = "weights"
    size: float = 1e7
    shift: float = 1.5
    n_pieces: int = 8
    piece_rows: int = 100_000
    n_columns: int = 2
    n_rare: int = 1000
    n_odd_rare: int = 100
    kept: float | None = None

    @classmethod
    def drawn(cls, seed):
        rng = np.random.default_rng([seed, 2])

        def pick(*options, p=None):
            return options[rng.choice(len(options), p=p)]

        family = pick(*FAMILIES)
        n_pieces, piece_rows, n_columns = pick(
            (8, 100_000, 2), (24, 40_000, 4), (8, 100_000, 30), (8, 1_400_000, 1),
            p=[0.55, 0.35, 0.07, 0.03],
        )  # fmt: skip
        oddity = pick(*ODDITIES, p=[0.1, 0.35, 0.2, 0.1, 0.1, 0.15])
        has_exposure = family in ("poisson", "gamma", "tweedie")
        return cls(
            seed,
            family,
            oddity="weights" if oddity == "exposures" and not has_exposure else oddity,
            size=10 ** rng.uniform(0.5, 8) if rng.random() < 0.85 else 10 ** -rng.uniform(1, 8),
            shift=pick(0.0, 0.1, 0.5, 1.5),
            n_pieces=n_pieces,
            piece_rows=piece_rows,
            n_columns=min(n_columns, 10) if family == "multinomial" else n_columns,
            n_rare=pick(300, 1000, 10_000),
            n_odd_rare=pick(20, 100, 2000),
            kept=pick(None, 0.01) if piece_rows < 1e6 and n_columns < 30 else None,
        )

    def table(self):
        rng, n = np.random.default_rng([self.seed, 0]), self.n_pieces * self.piece_rows
        X, level = rng.normal(size=(n, self.n_columns)), rng.integers(0, 2, n)
        first = rng.integers(self.n_pieces) * self.piece_rows
        odd = np.arange(first, first + self.piece_rows)
        level[rng.choice(n, self.n_rare, replace=False)] = 2
        level[odd[level[odd] == 2]] = 0
        rare, others = np.split(rng.permutation(odd), [self.n_odd_rare])
        level[rare] = 2
        eta = X @ rng.normal(0, 0.6 / np.sqrt(self.n_columns), self.n_columns) + 0.3 * level
        eta[rare] += self.shift
        weights, offset = np.ones(n), np.zeros(n)
        if self.oddity == "weights":
            weights[others] = self.size
        elif self.oddity == "exposures":
            offset[others] = np.log(self.size)
        elif self.oddity == "slopes":
            eta[others] += 0.05 * np.log10(self.size) * X[others, 0]
        elif self.oddity == "spread":
            X[others, 0] *= self.size**0.5
        elif self.oddity == "rare level":
            weights[rare] = self.size**0.25
        table = pd.DataFrame(X).add_prefix("x")
        y = _target(self.family, rng, eta + offset)
        return table.assign(level=pd.Categorical(level), y=y, w=weights, shift=offset)

    def fit(self, table, random_state):
        """The model, and the first warning that says it is no fit."""
        family = losses.Tweedie(1.5) if self.family == "tweedie" else self.family
        model = GLM(family, cache=False, cov_type="HC0", random_state=random_state)
        roles = {"sample_weight": "w"} | ({"offset": "shift"} if self.oddity == "exposures" else {})
        table = table if "offset" in roles else table.drop(columns="shift")
        size = (lambda n, *_: self.kept * n) if self.kept else corrected.leverage_sample_size
        with (
            warnings.catch_warnings(record=True) as caught,
            patch.object(corrected, "leverage_sample_size", size),
        ):
            warnings.simplefilter("always")
            warnings.simplefilter("ignore", StandardErrorWarning)
            model.fit(dd.from_pandas(table, npartitions=self.n_pieces, sort=False), "y", **roles)
        return model, str(caught[0].message) if caught else ""


def _target(family, rng, eta):
    n = len(eta)
    if family == "multinomial":
        return np.argmax(np.outer(eta, [0, 1, -0.5, 0.3]) + rng.gumbel(size=(n, 4)), axis=1)
    if family == "gaussian":
        return eta + rng.normal(size=n)
    if family == "binomial":
        return 1.0 * (rng.random(n) < special.expit(eta))
    mean = np.exp(eta) if family == "gamma" else rng.poisson(np.exp(eta))
    return 1.0 * mean if family == "poisson" else mean * rng.gamma(2, 0.5, n)


def coefficients(model):
    """A row for each term, and a column for each class but the first."""
    coef = np.vstack([np.ravel(model.intercept_), np.atleast_2d(model.coef_).T])
    return coef if coef.shape[1] == 1 else coef[:, 1:] - coef[:, :1]


class Pooled:
    """The minimiser and its sandwich, by Newton's method on all rows from a start near it."""

    def __init__(self, family, table, start):
        level = table["level"].cat.codes.to_numpy()
        Z = np.column_stack([np.ones(len(table)), table.filter(regex="^x"), level == 1, level == 2])
        y, w, offset = (table[name].to_numpy() for name in ("y", "w", "shift"))
        self.coef, (_, q) = start.copy(), start.shape
        for _ in range(30):
            eta = Z @ self.coef + offset[:, None]
            first, second = derivatives(family, y, np.pad(eta, ((0, 0), (q > 1, 0))))
            first, second = w[:, None] * first[:, -q:], w[:, None, None] * second[:, -q:, -q:]
            hessian, meat = _gram(Z, second), _gram(Z, first[:, :, None] * first[:, None])
            scale = hessian.diagonal() ** -0.5
            bread = scale * np.linalg.inv(scale * hessian * scale[:, None]) * scale[:, None]
            step, covariance = bread @ (Z.T @ first).ravel(), bread @ meat @ bread
            self.errors = np.sqrt(covariance.diagonal())
            self._root = np.linalg.cholesky(covariance / self.errors / self.errors[:, None])
            self.coef = self.coef - step.reshape(start.shape)
            # What this step leaves is its square times a small number.
            if self._length(step) < 0.02:
                return
        raise AssertionError("the reference fit did not converge")

    def _length(self, step):
        return np.linalg.norm(linalg.solve_triangular(self._root, step / self.errors, lower=True))

    def distance(self, model):
        """In the standard errors of the contrast that is furthest off."""
        return float(self._length((coefficients(model) - self.coef).ravel()))

    def error_of_errors(self, model):
        found = model.coef_table()["std_error"]
        found = found.to_numpy().reshape(self.coef.shape[::-1]).T
        return float(np.abs(found.ravel() / self.errors - 1).max())


def _gram(Z, weights):
    q = weights.shape[1]
    gram = np.empty((Z.shape[1], q) * 2)
    for a, b in zip(*np.triu_indices(q), strict=True):
        gram[:, a, :, b] = gram[:, b, :, a] = Z.T @ (Z * weights[:, a, b, None])
    return gram.reshape(q * Z.shape[1], -1)


@dataclass(frozen=True)
class Verdict:
    """``gap`` is in units of tol. It and ``errors_off`` are None for a fit that warned."""

    case: Pieces
    reads: int
    gap: float | None = None
    errors_off: float | None = None
    complaint: str = ""


def judge_pieces(case, n_pilots):
    """Each ``random_state`` gives the pilot other pieces."""
    table, pooled, verdicts = case.table(), None, []
    for random_state in range(n_pilots):
        model, complaint = case.fit(table, random_state)
        if complaint:
            verdicts.append(Verdict(case, model.report_.data_reads, complaint=complaint))
            continue
        assert model.report_.converged
        pooled = pooled or Pooled(case.family, table, coefficients(model))
        gap, errors_off = pooled.distance(model) / model.tol, pooled.error_of_errors(model)
        verdicts.append(Verdict(case, model.report_.data_reads, gap, errors_off))
    return verdicts
