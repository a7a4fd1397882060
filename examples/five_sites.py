"""Five hospitals fit one model. Each runs in a process of its own, and they exchange only files.

Usage: python examples/five_sites.py [--rows M] [--family binomial|gaussian]
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import parerm

# Each hospital's share of the rows, mean age, wards, and a risk that no column explains.
HOSPITALS = {
    "north": (0.30, 48, ["cardiac", "general", "surgery"], -0.4),
    "east": (0.05, 71, ["general", "geriatric"], 0.5),
    "south": (0.35, 55, ["cardiac", "general", "oncology", "surgery"], 0.0),
    "west": (0.10, 39, ["general", "surgery"], -0.6),
    "centre": (0.20, 62, ["cardiac", "oncology"], 0.3),
}
FORMULA = "outcome ~ age + log(days) + ward"
MOST_ROUNDS = 6


def make_visits(name: str, n_rows: int, family: str) -> pd.DataFrame:
    """One hospital's simulated visits."""
    share, mean_age, wards, own_risk = HOSPITALS[name]
    rng, count = np.random.default_rng(list(HOSPITALS).index(name)), round(share * n_rows)
    age, days = rng.normal(mean_age, 12, count), 1 + rng.poisson(mean_age / 15, count)
    ward = rng.choice(wards, count)
    risk = own_risk - 3.5 + 0.03 * age + 0.5 * np.log(days) + 0.7 * (ward == "oncology")
    outcome = risk + rng.logistic(size=count)
    outcome = outcome > 0 if family == "binomial" else outcome
    return pd.DataFrame({"age": age, "days": days, "ward": ward, "outcome": outcome})


def run(folder: Path, *arguments: str) -> int:
    """The command's status: 0, or 1 if another round is needed."""
    command = [sys.executable, "-m", "parerm", *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if done.returncode > 1:
        raise SystemExit(done.stderr)
    return done.returncode


def describe(model: parerm.GLM, pooled: parerm.GLM) -> str:
    ours, theirs = model.coef_table(), pooled.coef_table()
    gap = (ours["estimate"] - theirs["estimate"]).to_numpy()
    distance = np.sqrt(gap @ np.linalg.solve(pooled.covariance_, gap))
    error = (ours["std_error"] / theirs["std_error"] - 1).abs().max()
    return f"distance {distance:.2g}, errors off by {error:.2g}"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--family", choices=["binomial", "gaussian"], default="binomial")
    arguments = parser.parse_args(argv)

    visits = {name: make_visits(name, arguments.rows, arguments.family) for name in HOSPITALS}
    # Only to check the result. Real sites could not do this.
    pooled = parerm.GLM(arguments.family, formula=FORMULA, tol=1e-8).fit(pd.concat(visits.values()))
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        for name, table in visits.items():
            (folder / name).mkdir()
            table.to_csv(folder / name / "visits.csv", index=False)
        flags = ["--formula", FORMULA, "--family", arguments.family]
        for number in range(1, MOST_ROUNDS + 1):
            for name in HOSPITALS:
                run(folder / name, "share", "visits.csv", *flags, "--output", f"../{name}.json")
            shares = [f"{name}.json" for name in HOSPITALS]
            goes_on = run(folder, "combine", *shares, "--output", "model.json")
            size = max((folder / share).stat().st_size for share in shares)
            result = describe(parerm.load(folder / "model.json"), pooled)
            print(f"Round {number}: {result}; shares of up to {size:,} bytes")
            if not goes_on:
                break
            flags = ["--at", "../model.json"]


if __name__ == "__main__":
    main()
