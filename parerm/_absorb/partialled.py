"""A panel as an ordinary shard of partialled-out terms, for the covariances that need leverages."""

from dataclasses import replace

import numpy as np

from parerm._absorb.panel import Panel
from parerm._absorb.panel_sums import columns_by_block
from parerm._data.clusters import cluster_keys
from parerm._design import Dense, Design
from parerm._shard.meats import MeatSums
from parerm._shard.rows import Shard
from parerm._typing import Array
from parerm.losses import Loss


def partialled_shard(
    panel: Panel, table: Array, coef: Array, slopes: Array, cluster_factor: int | None
) -> Shard:
    """Its offset is such that these slopes give the fit's own predictor.

    The table's last column has the levels' numbers, and belongs to no column of ``coef``.
    """
    blocks = [columns for _, _, columns in columns_by_block(panel, table[:, :-1], coef)]
    columns, rows = np.hstack([np.empty((len(coef), 0)), *blocks]), panel.rows
    design = Design(len(rows), len(coef), (Dense(columns[1:].T, np.arange(1, len(coef))),))
    clusters = rows.clusters
    if cluster_factor is not None:
        clusters = cluster_keys(table[:, -1]).take(panel.codes[cluster_factor])
    return replace(rows, design=design, offset=columns[0] - slopes @ columns[1:], clusters=clusters)


def leverage_meat_of(
    panel: Panel, table: Array, coef: Array, loss: Loss, penalty_gradient: Array, power: float
) -> MeatSums:
    """With one factor. The columns are the predictor, the whitened slopes, and one over the
    curvature of the row's level."""
    outer, n_pinned = np.zeros((len(penalty_gradient),) * 2), 0
    for _, rows, columns in columns_by_block(panel, table, coef):
        eta, whitened, of_level = columns[0], columns[1:-1], columns[-1]
        weights, repeats = rows.shares(1.0), 1.0 if rows.repeats is None else rows.repeats
        curvatures = weights / repeats * loss.hessian(rows.target, eta)
        left = 1.0 - curvatures * (np.square(whitened).sum(axis=0) + of_level)
        is_pinned = left < 1e-9
        scores = whitened * loss.gradient(rows.target, eta) + penalty_gradient[:, None]
        scores *= np.sqrt(rows.meat_shares(1.0)) / np.where(is_pinned, np.inf, left) ** power
        outer += np.dot(scores, scores.T)
        n_pinned += int(is_pinned.sum())
    return MeatSums(outer, n_pinned)
