"""The pilot's draw takes each row with the chance that it records."""

import numpy as np
import pytest

from parerm._design import Dense, Design
from parerm._shard.model import choose_backend
from parerm._shard.moments import measure
from parerm._shard.rows import Shard
from parerm._shard.sample import Draw, pick_rows


@pytest.mark.parametrize("size", [3000, 100_000])
@pytest.mark.parametrize("n_outputs", [1, 3])
def test_reweighted_rows_count_each_kind_of_row(size, n_outputs):
    rng, n_rows = np.random.default_rng(0), 500_000
    y, weights = rng.choice([0.0, 1, 2], n_rows, p=[0.6, 0.3, 0.1]), rng.choice([1.0, 2], n_rows)
    design = Design(n_rows, 2, (Dense(rng.random((n_rows, 1)), np.ones(1, int)),))
    shard = Shard(design, y, weights)
    draw = Draw(size, measure(shard, None, n_outputs), True, 0, choose_backend(1))
    picks, kinds = pick_rows(shard, draw), (2 * y + weights - 1).astype(int)
    counts = np.bincount(kinds[picks.rows], 1 / picks.chances)
    variances = np.bincount(kinds[picks.rows], (1 - picks.chances) / picks.chances**2)
    assert (np.abs(counts - np.bincount(kinds)) < 3.5 * np.sqrt(variances)).all()
    assert len(np.unique(picks.rows)) == len(picks.rows) == pytest.approx(size, rel=0.06)
