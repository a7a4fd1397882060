"""Check that every fit on hard data is within tol of an independent solver's, or warns.

Usage: python -m benchmarks.differential [--fits N] [--first SEED] [--pieces] [--processes N]

With --pieces, the fits are uncached, and one piece is unlike those that the pilot sees.
"""

from __future__ import annotations

import argparse
import multiprocessing
import re
import sys
from multiprocessing.pool import Pool

import pandas as pd
from threadpoolctl import threadpool_limits

from tests.hard_cases import Case, Outcome, judge
from tests.missed_pieces import Pieces, Verdict, judge_pieces

LIMIT = 1.0
_PILOTS = 8


def run(seed: int) -> Outcome:
    with threadpool_limits(1):
        try:
            return judge(Case.drawn(seed))
        except Exception as error:
            return Outcome(Case.drawn(seed), float("inf"), repr(error))


def run_pieces(seed: int) -> list[Verdict]:
    with threadpool_limits(1):
        try:
            return judge_pieces(Pieces.drawn(seed), _PILOTS)
        except Exception as error:
            return [Verdict(Pieces.drawn(seed), 0, float("inf"), complaint=repr(error))]


def check_pieces(pool: Pool, first: int, n_fits: int) -> bool:
    rows = []
    for verdicts in pool.imap_unordered(run_pieces, range(first, first + n_fits // _PILOTS)):
        for verdict in verdicts:
            if verdict.gap is None or verdict.gap > LIMIT:
                print(verdict, flush=True)
            rows.append(vars(verdict) | {"oddity": verdict.case.oddity})
    table = pd.DataFrame(rows).eval("one_read = reads == 1")
    print(f"{len(table)} fits, of which {table['gap'].isna().sum()} warned. Gaps are in tol.")
    sums = {"reads": "size", "one_read": "mean", "gap": "max", "errors_off": "max"}
    print(table.groupby("oddity").agg(sums).rename(columns={"reads": "fits"}))
    return bool((table["gap"] > LIMIT).any())


def check_hard_cases(pool: Pool, first: int, n_fits: int) -> bool:
    rows = []
    for outcome in pool.imap_unordered(run, range(first, first + n_fits)):
        if outcome.gap is None or outcome.gap > LIMIT:
            print(outcome, flush=True)
        kind = re.split("[:(]", outcome.complaint)[0] or "quiet"
        rows.append({"method": outcome.case.method, "outcome": kind, "gap": outcome.gap})
    table = pd.DataFrame(rows)
    print(pd.crosstab(table["outcome"], table["method"], margins=True))
    print("The largest gaps without a warning, in units of tol:")
    print(table.groupby("method")["gap"].max().to_string())
    return bool((table["gap"] > LIMIT).any())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fits", type=int, default=2000)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--pieces", action="store_true")
    parser.add_argument("--processes", type=int)
    arguments = parser.parse_args()
    check = check_pieces if arguments.pieces else check_hard_cases
    with multiprocessing.get_context("spawn").Pool(arguments.processes) as pool:
        sys.exit(check(pool, arguments.first, arguments.fits))


if __name__ == "__main__":
    main()
