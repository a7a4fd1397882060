"""All marginal effects of a logit with 20 columns, with their errors.

Usage: python -m benchmarks.effects [--rows 1000000]
       python -m benchmarks.effects --files FOLDER [--millions 10 30 100]

The first times them in memory, beside statsmodels' get_margeff. Neither fit is timed. The second
reads Parquet files on two workers of 1.5 GB each. The files are those of benchmarks.large: they are
written to FOLDER and left there. Each size gets new workers, so each peak belongs to its own row.
"""

from __future__ import annotations

import argparse
import re
import time
from pathlib import Path

import numpy as np
from scipy import special

from benchmarks import clusters, harness
from parerm import GLM, read

MOST_SECONDS = 1800.0


def in_memory(n_rows: int) -> None:
    import statsmodels.api as sm

    rng = np.random.default_rng(0)
    X = rng.standard_normal((n_rows, clusters.N_COLUMNS))
    slopes = 0.4 * np.cos(np.arange(clusters.N_COLUMNS))
    y = (rng.random(n_rows) < special.expit(X @ slopes - 0.5)).astype(float)
    model = harness.apart(lambda: GLM("binomial").fit(X, y))
    design = sm.add_constant(X)
    peer = sm.Logit(y, design).fit(disp=0, cov_type="HC0")

    # The closed form, at statsmodels' fit.
    coef, chance = peer.params, peer.predict()
    density = chance * (1 - chance)
    jacobian = np.outer(coef, density * (1 - 2 * chance) @ design / n_rows)
    jacobian = (jacobian + density.mean() * np.eye(len(coef)))[1:]
    errors = np.sqrt(np.diag(jacobian @ peer.cov_params() @ jacobian.T))
    judge = harness.in_standard_errors(np.r_[density.mean() * coef[1:], errors], np.tile(errors, 2))

    def ours() -> harness.Array:
        table = model.marginal_effects(X)
        return np.r_[table.estimate, table.std_error]

    def theirs() -> harness.Array:
        effects = peer.get_margeff()
        return np.r_[effects.margeff, effects.margeff_se]

    print(f"{n_rows:,} x {clusters.N_COLUMNS}. {harness.describe_machine('statsmodels')}")
    harness.print_table(
        [harness.fastest("parerm", {"marginal_effects": ours}, judge, MOST_SECONDS)],
        [harness.fastest("statsmodels", {"get_margeff": theirs}, judge, MOST_SECONDS)],
    )


def bytes_read() -> int:
    """All that this process has read from files. Needs Linux."""
    return int(re.findall(r"rchar: (\d+)", Path("/proc/self/io").read_text())[0])


def from_files(model: GLM, paths: list[Path]) -> str:
    with clusters.two_workers("1.5GB") as client:
        model.marginal_effects(read(paths[:2]))  # so that the workers' imports are not timed
        clusters.into_page_cache(paths)
        before, started = sum(client.run(bytes_read).values()), time.perf_counter()
        table = model.marginal_effects(read(paths))
        seconds = time.perf_counter() - started
        n_bytes = sum(client.run(bytes_read).values()) - before
        worker = max(client.run(clusters.peak_megabytes).values())
    assert np.isfinite(table.std_error).all()
    reads = n_bytes / sum(path.stat().st_size for path in paths)
    return (
        f"| {table.attrs['n_rows']:,} | {reads:.2f} | {seconds:.1f} | {worker:.0f} "
        f"| {clusters.peak_megabytes():.0f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--files", type=Path, metavar="FOLDER")
    parser.add_argument("--millions", type=int, nargs="+", default=[10, 30, 100])
    arguments = parser.parse_args()
    if arguments.files is None:
        in_memory(arguments.rows)
        return
    paths = clusters.write_files(arguments.files, max(arguments.millions))
    with clusters.two_workers("1.5GB"):
        model = GLM("binomial").fit(read(paths[:1]), "y")
    print(harness.describe_machine("distributed", "pyarrow"))
    print("\n| Rows | Bytes read, over the files' size | Seconds | Worker, MB | Driver, MB |")
    print("| --- " * 5 + "|")
    for millions in sorted(arguments.millions):
        print(from_files(model, paths[:millions]), flush=True)


if __name__ == "__main__":
    main()
