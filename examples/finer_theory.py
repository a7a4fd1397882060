"""Check two finer claims of the theory by simulation, on logistic regression.

Usage: python examples/finer_theory.py [--rows M ...] [--pairs N] [--fits N] ...

With s(z) the gradient of row z's loss at the truth, H the Hessian and C the covariance of s:

1. Fixing one of the m rows at z shifts the estimate's mean by -H^-1 s(z) / (m - 1).
2. No loss in [0, 1] has an expected gap above sqrt(d / 2m), not even the worst one.
"""

from __future__ import annotations

import argparse
from dataclasses import dataclass

import numpy as np
from scipy import special

from parerm import GLM, bounds


@dataclass(frozen=True)
class Population:
    """Standard normal columns. The model is right, so C equals H."""

    truth: np.ndarray

    @classmethod
    def of(cls, n_terms: int) -> Population:
        return cls(np.r_[-0.5, np.full(n_terms - 1, 2 / np.sqrt(n_terms - 1))])

    def draw(self, rng: np.random.Generator, n_rows: int) -> tuple[np.ndarray, np.ndarray]:
        """Rows that start with the constant 1, and their labels."""
        X = rng.standard_normal((n_rows, len(self.truth)))
        X[:, 0] = 1.0
        return X, (rng.random(n_rows) < special.expit(X @ self.truth)).astype(float)

    def gradients(self, X: np.ndarray, y: np.ndarray) -> np.ndarray:
        return X * (special.expit(X @ self.truth) - y)[:, None]

    def hessian(self, rng: np.random.Generator) -> np.ndarray:
        X, _ = self.draw(rng, 400_000)
        chance = special.expit(X @ self.truth)
        return (X.T * (chance * (1 - chance))) @ X / len(X)


def fit(X: np.ndarray, y: np.ndarray) -> np.ndarray:
    model = GLM("binomial", tol=1e-6).fit(X[:, 1:], y)
    return np.r_[model.intercept_, model.coef_]


def mean_and_error(values: list[float]) -> tuple[float, float]:
    return float(np.mean(values)), float(np.std(values, ddof=1) / np.sqrt(len(values)))


def shift_ratio(n_rows: int, n_pairs: int, n_terms: int = 3) -> tuple[float, float]:
    """The observed shift over the predicted one, and its Monte Carlo error.

    The shift is as small as the estimate's own bias, and far smaller than its noise. Both cancel
    between two fits that differ in one row only.
    """
    population, rng = Population.of(n_terms), np.random.default_rng(0)
    row, label = np.ones((1, n_terms)), np.zeros(1)  # a label that the model finds unlikely
    hessian = population.hessian(rng)
    predicted = -np.linalg.solve(hessian, population.gradients(row, label)[0]) / (n_rows - 1)
    ratios = []
    for _ in range(n_pairs):
        X, y = population.draw(rng, n_rows)
        shift = fit(np.r_[row, X[1:]], np.r_[label, y[1:]]) - fit(X, y)
        # The replaced row's own pull has a mean of exactly 0, so taking it out only removes noise.
        shift -= np.linalg.solve(hessian, population.gradients(X[:1], y[:1])[0]) / (n_rows - 1)
        ratios.append(shift @ hessian @ predicted / (predicted @ hessian @ predicted))
    return mean_and_error(ratios)


def worst_gap(n_rows: int, n_terms: int, n_fits: int) -> tuple[float, float]:
    """The worst bounded loss's training mean less its mean on fresh rows, and the error.

    That loss is 1 where the estimate is likelier with the row in the training set than without:
    where -s' C^-1 H (estimate - truth) > s' C^-1 s / 2m.
    """
    population, rng = Population.of(n_terms), np.random.default_rng(1)
    hessian = meat = population.hessian(rng)

    def mean_loss(X: np.ndarray, y: np.ndarray, error: np.ndarray) -> float:
        gradients = population.gradients(X, y)
        pulls = np.linalg.solve(meat, gradients.T).T
        return np.mean(-pulls @ hessian @ error > (pulls * gradients).sum(axis=1) / (2 * n_rows))

    gaps = []
    for _ in range(n_fits):
        training, fresh = population.draw(rng, n_rows), population.draw(rng, 5 * n_rows)
        error = fit(*training) - population.truth
        gaps.append(mean_loss(*training, error) - mean_loss(*fresh, error))
    return mean_and_error(gaps)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100, 400, 1600])
    parser.add_argument("--pairs", type=int, default=500, help="paired fits at each size")
    parser.add_argument("--capacity-rows", type=int, default=2000)
    parser.add_argument("--terms", type=int, default=20, help="d, for the capacity")
    parser.add_argument("--fits", type=int, default=300, help="fits for the capacity")
    arguments = parser.parse_args(argv)

    print("The shift from one fixed row, observed over predicted:")
    for n_rows in arguments.rows:
        ratio, error = shift_ratio(n_rows, arguments.pairs)
        print(f"  m = {n_rows}: {ratio:.3f} +- {error:.3f}")
    d, m = arguments.terms, arguments.capacity_rows
    gap, error = worst_gap(m, d, arguments.fits)
    print(f"The gap of the worst bounded loss at d = {d}, m = {m}:")
    print(f"  measured: {gap:.4f} +- {error:.4f}")
    print(f"  bound: {bounds.smooth_erm_capacity(d, m):.4f}")


if __name__ == "__main__":
    main()
