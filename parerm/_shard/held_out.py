"""What each fold's classifiers make of the rows that they did not see."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from parerm._random import stream
from parerm._shard.folds import Folds
from parerm._shard.model import Model
from parerm._shard.rows import Shard
from parerm._shard.sums import Sums
from parerm._shard.weighting import Weighting
from parerm._typing import Array

_CELLS_AT_ONCE = 500_000


@dataclass(frozen=True)
class Predictions:
    """Rows of one fold. ``eta`` is of shape (n_rows, n_candidates, n_outputs)."""

    fold: int
    eta: Array
    target: Array
    weights: Array


@dataclass(frozen=True)
class HeldOut(Sums):
    """Weighted sums by fold and candidate, with the predictions of any rows that were drawn."""

    weight: Array
    loss: Array
    correct: Array
    drawn: tuple[Predictions, ...]


def held_out(
    shard: Shard, model: Model, thetas: Array, folds: Folds, by_class: Array | None, chance: float
) -> HeldOut:
    """``thetas`` is by fold and candidate. The class weights ``by_class`` do not count here."""
    shard, (n_folds, n_fits, _), q = folds.assigned(shard), thetas.shape, model.n_outputs
    if by_class is not None:
        shard = Weighting(False, 1.0 / np.where(by_class > 0, by_class, 1.0))(shard)
    weight, (loss, correct), drawn = np.zeros(n_folds), np.zeros((2, n_folds, n_fits)), []
    rng = stream(folds.seed, "held out", shard.position)
    for fold, own in enumerate(thetas):
        coef = np.stack([model.sweep_coef(theta) for theta in own], axis=1)
        coef = coef.reshape(shard.design.n_terms, -1)
        rows = replace(shard.take(np.flatnonzero(shard.folds == fold)), folds=None)
        for run in rows.runs(max(_CELLS_AT_ONCE // (n_fits * q), 64), model.sweep_centre):
            eta, weights = run.design.matvec(coef).reshape(len(run), n_fits, q), run.shares(1.0)
            if run.offset is not None:
                eta += run.offset[:, None, None]
            flat = eta.ravel() if q == 1 else eta.reshape(-1, q)
            values = model.loss.value(np.repeat(run.target, n_fits), flat)
            labels = eta[..., 0] > 0 if q == 1 else eta.argmax(axis=2)
            weight[fold] += weights.sum()
            loss[fold] += weights @ values.reshape(len(run), n_fits)
            correct[fold] += weights @ (labels == run.target[:, None])
            if (kept := rng.random(len(run)) < chance).any():
                drawn.append(Predictions(fold, eta[kept], run.target[kept], weights[kept]))
    return HeldOut(weight, loss, correct, tuple(drawn))
