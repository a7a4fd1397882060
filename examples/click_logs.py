"""From raw click logs to a query that scores new impressions.

Usage: python examples/click_logs.py [--rows N] [--folder FOLDER]

It writes two weeks of made-up logs, fits the first 13 days on a tenth of the unclicked rows,
chooses the penalty by time, and scores the last day in DuckDB. It needs sqlglot and duckdb.
"""

from __future__ import annotations

import argparse
import tempfile
from collections.abc import Sequence
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
from scipy import special
from sklearn.metrics import roc_auc_score

import parerm

FORMULA = "clicked ~ site * ad + user + hash(user, ad, bits=16) + C(hour(time)) + log(price)"
LAST_DAY = "2024-03-14"


def write_logs(folder: Path, n_rows: int) -> None:
    """A CSV file for each day. A few ids are on most rows, and some values are missing."""
    rng = np.random.default_rng(0)
    site, ad, user = (rng.zipf(1.3, n_rows) % size for size in (200, 2_000, 50_000))
    seconds, price = rng.integers(0, 14 * 86_400, n_rows), rng.lognormal(0, 0.5, n_rows)
    eta = np.sin(site) / 2 + np.cos(ad) / 2 + np.sin(site * ad) / 3 + np.sin(7 * user) / 2
    eta += np.sin(2 * np.pi * seconds / 86_400) / 3 - np.log(price) / 2 - 3.5
    logs = pd.DataFrame(
        {
            "impression": np.arange(n_rows),
            "time": pd.Timestamp("2024-03-01") + pd.to_timedelta(seconds, "s"),
            "site": [f"site-{k}" for k in site],
            "ad": [f"ad-{k}" for k in ad],
            "user": pd.Series([f"user-{k}" for k in user]).mask(rng.random(n_rows) < 0.2),
            "price": pd.Series(price.round(2)).mask(rng.random(n_rows) < 0.05),
            "clicked": (rng.random(n_rows) < special.expit(eta)).astype(int),
        }
    )
    for day, rows in logs.groupby(logs["time"].dt.date):
        (folder / f"day={day}").mkdir(parents=True, exist_ok=True)
        rows.to_csv(folder / f"day={day}" / "part.csv", index=False)


def run(folder: Path, n_rows: int) -> None:
    write_logs(logs := folder / "logs", n_rows)
    sampled = f"day < '{LAST_DAY}' and (clicked == 1 or sample(impression, 0.1))"
    model = parerm.GLMCV(
        "binomial",
        formula=FORMULA,
        missing="indicator",
        min_frequency=5,
        cv=parerm.ForwardSplit("time", n_splits=3),
        alphas=[1e-2, 3e-3, 1e-3, 3e-4],
        cov_type=None,
    )
    # Each unclicked row that was kept stands for ten.
    model.fit(parerm.read(logs, where=sampled), sample_weight="where(clicked == 1, 1, 10)")
    print(f"Fitted {len(model.coef_):,} terms to {model.report_.n_rows:,} of {n_rows:,} rows.")
    print(model.cv_results_, end="\n\n")
    model.save(folder / "clicks.json")
    (folder / "score.sql").write_text(query := model.to_sql("impressions"), encoding="utf-8")

    with duckdb.connect() as database:
        database.read_csv(str(logs / f"day={LAST_DAY}" / "part.csv")).create("impressions")
        scored = database.execute(query).df()
    gap = np.abs(scored["prediction"] - model.predict(scored)).max()
    print(f"On {LAST_DAY}, in DuckDB:")
    print(f"  observed rate:  {scored['clicked'].mean():.4f}")
    print(f"  predicted rate: {scored['prediction'].mean():.4f}")
    print(f"  AUC:            {roc_auc_score(scored['clicked'], scored['prediction']):.3f}")
    print(f"  largest gap from predict: {gap:.1e}")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=300_000)
    parser.add_argument(
        "--folder", type=Path, help="where to keep the logs, the model and the query"
    )
    flags = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as scratch:
        run(flags.folder or Path(scratch), flags.rows)


if __name__ == "__main__":
    main()
