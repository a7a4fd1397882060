"""Check that every fit on hard data is within tol of an independent solver's, or warns.

Usage: python -m benchmarks.differential [--fits N] [--first SEED]
"""

from __future__ import annotations

import argparse
import multiprocessing
import re
import sys

import pandas as pd
from threadpoolctl import threadpool_limits

from tests.hard_cases import Case, Outcome, judge

LIMIT = 1.5


def run(seed: int) -> Outcome:
    with threadpool_limits(1):
        try:
            return judge(Case.drawn(seed))
        except Exception as error:
            return Outcome(Case.drawn(seed), float("inf"), repr(error))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fits", type=int, default=2000)
    parser.add_argument("--first", type=int, default=0)
    arguments = parser.parse_args()
    rows = []
    with multiprocessing.get_context("spawn").Pool() as pool:
        seeds = range(arguments.first, arguments.first + arguments.fits)
        for outcome in pool.imap_unordered(run, seeds):
            if outcome.gap is None or outcome.gap > LIMIT:
                print(outcome, flush=True)
            kind = re.split("[:(]", outcome.complaint)[0] or "quiet"
            rows.append({"method": outcome.case.method, "outcome": kind, "gap": outcome.gap})
    table = pd.DataFrame(rows)
    print(pd.crosstab(table["outcome"], table["method"], margins=True))
    print("The largest gaps without a warning, in units of tol:")
    print(table.groupby("method")["gap"].max().to_string())
    sys.exit(bool((table["gap"] > LIMIT).any()))


if __name__ == "__main__":
    main()
