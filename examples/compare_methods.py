"""How do averaging, refine and ADMM compare, on shuffled rows and on sorted ones?

Usage: python examples/compare_methods.py [--rows M] [--shards K ...] [--plot FILE]
"""

from __future__ import annotations

import argparse

import numpy as np
import pandas as pd

import parerm

METHODS = ["refine", "average", "debiased", "admm"]


def make_loans(n_rows: int) -> pd.DataFrame:
    """Simulated loans, with correlated columns on different scales."""
    rng = np.random.default_rng(0)
    age = rng.uniform(20, 70, n_rows)
    income = np.exp(rng.normal(10 + 0.015 * age, 0.4))
    amount = income * rng.gamma(2.0, 0.2, n_rows)
    purpose = rng.choice(["car", "home", "study"], n_rows, p=[0.5, 0.3, 0.2])
    risk = 2.5 * amount / income - 0.03 * age - 0.6 * (purpose == "home") - 0.8
    columns = {"age": age, "income": income, "amount": amount, "purpose": purpose}
    return pd.DataFrame({**columns, "default": risk + rng.logistic(size=n_rows) > 0})


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=200_000)
    parser.add_argument("--shards", type=int, nargs="+", default=[4, 16])
    parser.add_argument("--plot", help="where to draw the study of the sorted rows")
    arguments = parser.parse_args(argv)

    loans = make_loans(arguments.rows)
    # Without shuffle=False, averaging would shuffle rows that are in memory.
    model = parerm.GLM("binomial", shuffle=False)
    for title, rows in (("Shuffled", loans), ("Sorted by income", loans.sort_values("income"))):
        study = parerm.compare(model, rows, "default", methods=METHODS, n_shards=arguments.shards)
        print(f"{title}: {study}\n")
    if arguments.plot:
        study.plot(arguments.plot)


if __name__ == "__main__":
    main()
