"""How often a quantile's default 95% intervals cover, where the noise's spread is unequal.

Usage: python -m benchmarks.quantile_coverage [--replicates 1000] [--rows 200 1000]
"""

from __future__ import annotations

import argparse
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from scipy import stats

from parerm import GLM, StandardErrorWarning
from parerm.losses import Quantile

LEVELS = (0.1, 0.5, 0.9)


@dataclass(frozen=True)
class Design:
    """The noise's spread is a function of the first column, and its quantile is 0."""

    first: Any
    spread: Callable[[Any], Any]
    noise: Any = stats.norm
    n_others: int = 1
    n_clusters: int = 0

    def draw(self, rng: np.random.Generator, n_rows: int, level: float) -> tuple[Any, Any, Any]:
        x, clusters = self.first.rvs(size=n_rows, random_state=rng), None
        noise = self.noise.rvs(size=n_rows, random_state=rng)
        if self.n_clusters:
            clusters = np.arange(n_rows) % self.n_clusters
            shared = rng.normal(size=self.n_clusters)[clusters]
            x, noise = x[clusters], np.sqrt(0.3) * shared + np.sqrt(0.7) * noise
        X = np.column_stack([x, rng.normal(size=(n_rows, self.n_others))])
        return X, 1.0 + X.sum(axis=1) + self.spread(x) * (noise - self.noise.ppf(level)), clusters


DESIGNS = {
    "linear spread": Design(stats.uniform(0, 2), lambda x: 0.5 + x),
    "six terms": Design(stats.uniform(0, 3), lambda x: 0.5 + x, n_others=4),
    "two spreads": Design(stats.bernoulli(0.3), lambda x: 1.0 + 3.0 * x),
    "spread in both tails": Design(stats.norm, lambda x: 0.5 + np.abs(x)),
    "exponential spread": Design(stats.norm, lambda x: np.exp(0.5 * x)),
    "heavy tails": Design(stats.expon, lambda x: 1.0 + x, stats.t(3)),
    "skewed noise": Design(stats.uniform(0, 2), lambda x: 1.0 + x, stats.expon),
    "clustered": Design(stats.uniform(0, 2), lambda x: 1.0 + 0.5 * x, n_clusters=40),
}


def covered(design: Design, n_rows: int, level: float, n_replicates: int) -> Any:
    """For each replicate and term: 1 or 0, or NaN if there is no interval."""
    rng, hits = np.random.default_rng(0), []
    for _ in range(n_replicates):
        X, y, clusters = design.draw(rng, n_rows, level)
        with warnings.catch_warnings(action="ignore", category=StandardErrorWarning):
            table = GLM(Quantile(level)).fit(X, y, clusters=clusters).coef_table()
        is_hit = (table.ci_lower <= 1) & (table.ci_upper >= 1)
        hits.append(is_hit.where(table.std_error.notna()).astype(float))
    return np.array(hits)


def line(sizes: list[int], n_replicates: int, name: str) -> str:
    runs = [covered(DESIGNS[name], n, level, n_replicates) for n in sizes for level in LEVELS]
    shares = [100 * np.nanmean(hits, axis=0) for hits in runs]
    cells = [f"{own.min():.0f} to {own.max():.0f}" for own in shares]
    withheld = max(np.isnan(hits).mean() for hits in runs)
    return f"| {name} | {' | '.join(cells)} | {withheld:.1%} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicates", type=int, default=1000)
    parser.add_argument("--rows", type=int, nargs="+", default=[200, 1000])
    arguments = parser.parse_args()
    names = [f"{n:,} rows, {level}" for n in arguments.rows for level in LEVELS]
    print(f"| Design | {' | '.join(names)} | Withheld |\n| --- |" + " ---: |" * (len(names) + 1))
    with ProcessPoolExecutor() as pool:
        for text in pool.map(partial(line, arguments.rows, arguments.replicates), DESIGNS):
            print(text, flush=True)


if __name__ == "__main__":
    main()
