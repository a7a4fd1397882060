"""How often a 5% test rejects a true hypothesis, beside the term's effective count.

Run: python -m benchmarks.thin_terms
"""

import warnings
from collections.abc import Iterator

import numpy as np
import pandas as pd

from parerm import GLM, StandardErrorWarning

N_REPLICATES = 400


def designs(rng: np.random.Generator) -> Iterator[tuple[str, np.ndarray, np.ndarray | None]]:
    """A name, the column to test, and the clusters."""
    for k in (1, 2, 3, 5, 6, 10, 30):
        yield f"A dummy for {k} of 300 rows", np.arange(300) < k, None
    yield "A normal column, 100 rows", rng.normal(size=100), None
    clusters = np.arange(600) // 6
    for k in (1, 2, 3, 5, 6, 10, 30):
        yield f"A dummy for {k} of 100 clusters", clusters < k, clusters
    for count in (4, 12, 19, 20, 50):
        clusters = np.arange(6 * count) // 6
        yield (
            f"A normal value for each of {count} clusters",
            rng.normal(size=count)[clusters],
            clusters,
        )


def main() -> None:
    records = []
    for seed in range(N_REPLICATES):
        rng = np.random.default_rng(seed)
        for name, x, clusters in designs(rng):
            y = rng.normal(size=len(x))
            if clusters is not None:
                y += rng.normal(size=len(x))[clusters]
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", StandardErrorWarning)
                p_value = GLM().fit(x[:, None], y, clusters=clusters).coef_table().p_value["x0"]
            records.append({"design": name, "rejected": p_value < 0.05, "warned": bool(caught)})
    print((100 * pd.DataFrame(records).groupby("design", sort=False).mean()).round(1).to_string())


if __name__ == "__main__":
    main()
