"""Time parerm beside its peers on rows in memory, at equal accuracy.

Usage: python -m benchmarks.speed [--quick] [--only WORD ...] [--variants [NAME ...]]
       [--variants-only] [--write]

``--quick`` leaves out the variants, and ends within ten minutes. adelie runs if ADELIE_PYTHON names
a Python that has it. ``--write`` puts the figures into docs/benchmarks.md, and redraws its chart.
"""

from __future__ import annotations

import argparse
from functools import partial
from itertools import product

from benchmarks import harness, publish
from benchmarks.cases import CASES, DENSE, Case, varied
from benchmarks.publish import Row
from benchmarks.workloads import VARIANTS


def run(name: str, case: Case) -> list[Row]:
    memory = [harness.apart(partial(harness.peak_bytes, fit)) for fit, _ in case.ours.values()]
    ours = [
        harness.fastest("parerm", {setting: fit}, judge, case.limit)
        for setting, (fit, judge) in case.ours.items()
    ]
    peers, limit = [], case.limit
    for peer, runs in case.outside.items():
        if (timing := harness.first_accurate(peer, runs(limit), case.ours[""][1])) is not None:
            peers.append(timing)
            limit = min(limit, timing.seconds + 1.0) if timing.is_accurate else limit
    for peer, settings in case.peers.items():
        peers.append(harness.fastest(peer, settings, case.ours[""][1], limit))
        if peers[-1].is_accurate:
            # A peer that needs longer than this cannot be the fastest. The rest is for imports.
            limit = min(limit, peers[-1].seconds + 1.0)
    print(f"\n{name}")
    harness.print_table(ours, peers)
    best = min((p for p in peers if p.is_accurate), key=lambda p: p.seconds, default=None)
    floor, n_bytes = harness.one_read(case.X)
    return [
        Row(
            f"{name}, {timing.setting}" if timing.setting else name,
            timing,
            best,
            timing.seconds / floor,
            peak / n_bytes,
            case.limit,
        )
        for timing, peak in zip(ours, memory, strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", metavar="WORD", help="workloads whose name has one")
    parser.add_argument("--variants", nargs="*", choices=VARIANTS, default=VARIANTS)
    parser.add_argument("--quick", action="store_const", const=(), dest="variants")
    parser.add_argument("--variants-only", action="store_true")
    parser.add_argument("--write", action="store_true")
    arguments = parser.parse_args()
    print(
        harness.describe_machine("scikit-learn", "scikit-learn-intelex", "glum", "skglm", "dask-ml")
    )
    names = [n for n in CASES if not arguments.only or any(word in n for word in arguments.only)]
    rows = []
    for name in [] if arguments.variants_only else names:
        rows += run(name, CASES[name]())
        if arguments.write:
            publish.write(rows)
    print("", *publish.HEADER, *map(str, rows), sep="\n")
    for name, variant in product([n for n in names if n in DENSE], arguments.variants):
        (row,) = run(f"{name}, {variant}", varied(name, variant))
        if arguments.write:
            publish.write_variant(name, variant, row)


if __name__ == "__main__":
    main()
