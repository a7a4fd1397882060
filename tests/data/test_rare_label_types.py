"""Labels of types that few tables have."""

import uuid
from datetime import time

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from parerm import GLM, read

IDS = [uuid.UUID(int=2**127 + 255 * k) for k in range(3)]
MONTHS = pd.period_range("2024-01", periods=3, freq="M")


def rows_with(labels, n_copies=30):
    x, y = np.random.default_rng(0).normal(size=(2, n_copies * len(labels)))
    return pa.table({"x": x, "y": y, "g": pa.concat_arrays([labels] * n_copies)})


@pytest.mark.filterwarnings("ignore::parerm.StandardErrorWarning")
@pytest.mark.parametrize(
    ("one", "another", "n_labels"),
    [
        (pa.array([time(9), time(10, 30), time(11)]), ["09:00:00", "10:30:00", "11:00:00"], 3),
        (pa.array([1, 2, 3], pa.duration("s")), pa.array([1000, 2000, 3000], pa.duration("ms")), 3),
        (pa.array([1, 2, 3], pa.duration("s")), pa.array([1, 2, 3], pa.duration("ms")), 6),
        (pa.array(MONTHS), list(map(str, MONTHS)), 3),
        (pa.array([own.bytes for own in IDS], pa.uuid()), list(map(str, IDS)), 3),
    ],
    ids=["times", "durations", "other durations", "periods", "UUIDs"],
)
def test_two_files(one, another, n_labels, tmp_path):
    paths = [tmp_path / "a.parquet", tmp_path / "b.parquet"]
    pq.write_table(rows_with(one), paths[0])
    if isinstance(another, list):
        paths[1] = tmp_path / "b.csv"
        rows_with(pa.array(another)).to_pandas().to_csv(paths[1], index=False)
    else:
        pq.write_table(rows_with(another), paths[1])
    model = GLM(formula="y ~ x").fit(read(paths), clusters="g")
    assert model.report_.n_clusters == n_labels


def test_a_binary_fraction_is_not_taken_for_a_widened_float32(tmp_path):
    pq.write_table(
        rows_with(pa.array([1000000.125, 1000000.1, 123456.125])), tmp_path / "a.parquet"
    )
    terms = GLM(formula="y ~ 0 + C(g)").fit(read(tmp_path)).coef_table().index
    assert list(terms) == ["g[123456.125]", "g[1000000.1]", "g[1000000.125]"]
    above = read(tmp_path, where="g > 1000000.11")
    assert GLM(formula="y ~ x").fit(above).report_.n_rows == 30
