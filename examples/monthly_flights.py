"""Add New York's flights of 2013 to a saved model month by month, and watch its drift.

Usage: python examples/monthly_flights.py FLIGHTS.parquet [--formula F] [--family NAME]

examples/flights.py writes the file.
"""

from __future__ import annotations

import argparse
import tempfile
import warnings
from pathlib import Path

import numpy as np

import parerm


def distance(model: parerm.GLM, pooled: parerm.GLM) -> float:
    gap = (model.coef_table()["estimate"] - pooled.coef_table()["estimate"]).to_numpy()
    return float(np.sqrt(gap @ np.linalg.solve(pooled.covariance_, gap)))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--formula", default="late ~ hour + distance + origin")
    parser.add_argument("--family", default="binomial")
    arguments = parser.parse_args(argv)

    def flights(where: str) -> object:
        return parerm.read(arguments.file, where=where)

    def estimator() -> parerm.GLM:
        return parerm.GLM(arguments.family, formula=arguments.formula, missing="drop")

    print("month      rows  estimated drift  true drift  warned")
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore", parerm.AveragingWarning)  # it is printed below
        path = Path(folder, "model.json")
        estimator().fit(flights("month == 1")).save(path)
        for month in range(2, 13):
            model = parerm.load(path).partial_fit(flights(f"month == {month}"))
            model.save(path)
            # Only to check the estimate: this reads the earlier months again.
            pooled, report = estimator().fit(flights(f"month <= {month}")), model.report_
            print(
                f"{month:5}{report.n_rows:10,}{report.distance:17.2g}"
                f"{distance(model, pooled):12.2g}{'yes' if report.doubt else 'no':>8}"
            )
    if model.report_.doubt:
        print(model.report_.doubt)
        model.set_params(warm_start=True).fit(flights("month <= 12"))
        print(f"After that refit, the distance is {distance(model, pooled):.2g}.")


if __name__ == "__main__":
    main()
