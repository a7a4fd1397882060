"""Do the intervals cover on a table like mine, and with which standard errors?

Usage: python examples/check_coverage.py [--rows M] [--replicates R] [--plot FILE]
"""

from __future__ import annotations

import argparse

import numpy as np
import pandas as pd

import parerm


def make_sales(n_rows: int) -> pd.DataFrame:
    """Simulated house sales. Large houses vary most in price, as they do in life."""
    rng = np.random.default_rng(0)
    area = rng.lognormal(4.6, 0.35, n_rows)
    district = rng.choice(["centre", "north", "south"], n_rows)
    price = area * (3.0 + (district == "centre")) + area**2 / 200 * rng.standard_normal(n_rows)
    return pd.DataFrame({"area": area, "district": district, "price": price})


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000)
    parser.add_argument("--replicates", type=int, default=400)
    parser.add_argument("--shards", type=int, nargs="+", default=[1, 8, 64])
    parser.add_argument("--plot", help="where to draw the study of the sandwich")
    arguments = parser.parse_args(argv)

    sales = make_sales(arguments.rows)
    for cov_type, n_shards in (("model", [1]), ("HC0", arguments.shards)):
        study = parerm.coverage(
            parerm.GLM(cov_type=cov_type),
            sales,
            "price",
            n_shards=n_shards,
            n_replicates=arguments.replicates,
        )
        print(f"{study}\n")
        print(study.terms.loc[("refine", n_shards[0]), ["truth", "coverage"]].round(3), end="\n\n")
    if arguments.plot:
        study.plot(arguments.plot)


if __name__ == "__main__":
    main()
