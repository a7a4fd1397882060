"""Loss, calibration and ranking of a model on some rows, from one read."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from parerm._columns import level_name
from parerm._engine.meter import Meter
from parerm._engine.shards import Engine
from parerm._engine.threads import single_blas_thread
from parerm._inference.prediction import Predictor
from parerm._inference.scores import scored_predictor, scored_rows, scores_of
from parerm._shard.rows import Shard
from parerm._shard.sums import Sums
from parerm._typing import Array
from parerm.losses import Loss

# Past this, scores are rounded, so that the memory for ranking them stays bounded.
MOST_RANKED_ROWS = 10_000_000
_ROUNDED_BITS = 16


@dataclass(frozen=True)
class _Means(Sums):
    weight: float
    eta: Array
    predicted: Array
    observed: Array


@dataclass(frozen=True)
class _Ranks:
    """The distinct scores in rising order, with each class's weight at each."""

    scores: Array
    negative: Array
    positive: Array

    @classmethod
    def of(cls, scores: Array, negative: Array, positive: Array) -> _Ranks:
        # The stable sort merges runs that are sorted already in linear time.
        order = np.argsort(scores, kind="stable")
        scores = scores[order]
        starts = np.flatnonzero(np.diff(scores, prepend=-np.inf))
        return cls(
            scores[starts], *(np.add.reduceat(w[order], starts) for w in (negative, positive))
        )

    def __add__(self, other: _Ranks) -> _Ranks:
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return _Ranks.of(*map(np.concatenate, pairs))


def assess(predictor: Predictor, X: Any, y: Any, sample_weight: Any, offset: Any) -> dict[str, Any]:
    """Weighted figures by name. With several classes, a mean is a dict by class."""
    loss, classes = predictor.fitted.loss, predictor.fitted.schema.classes or ()
    with single_blas_thread(), Meter() as meter:
        engine, n_dropped = scored_rows(predictor, X, y, sample_weight, offset, meter)
        scores = scores_of(engine, predictor.fitted)
        sums = engine.total("scoring", _means, loss)
        figures: dict[str, Any] = {
            "n_rows": scores.n_rows,
            "n_dropped": n_dropped,
            "mean_loss": scores.loss,
            "null_loss": scores.null_loss,
            "deviance_explained": scores.deviance_explained,
        }
        for key, total in (("predicted_mean", sums.predicted), ("observed_mean", sums.observed)):
            mean = (total / sums.weight).tolist()
            by_class = isinstance(mean, list)
            figures[key] = (
                dict(zip(map(level_name, classes), mean, strict=True)) if by_class else mean
            )
        if predictor.fitted.n_outputs > 1:
            figures["accuracy"] = scores.accuracy
        if len(classes) == 2:
            is_large = scores.n_rows > MOST_RANKED_ROWS
            figures["auc"] = _auc(engine, float(sums.eta / sums.weight) if is_large else None)
    return figures


def _means(shard: Shard, loss: Loss) -> _Means:
    eta, weights = scored_predictor(shard), shard.shares(1.0)
    predicted, observed = loss.mean(eta), shard.target
    if predicted.ndim == 2:
        observed = observed[:, None] == np.arange(predicted.shape[1])
    columns = (_one_score(eta), predicted, observed)
    return _Means(shard.weight, *(np.asarray(weights @ v) for v in columns))


def _one_score(eta: Array) -> Array:
    """A multinomial model of two classes has two outputs, whose difference is the log odds."""
    return eta if eta.ndim == 1 else np.asarray(eta[:, -1] - eta[:, 0])


def _auc(engine: Engine, rounded_about: float | None) -> float:
    """The chance that a positive row outranks a negative one. A tie counts half."""
    ranks = engine.total("ranking", _ranks, rounded_about)
    negative, positive = ranks.negative.sum(), ranks.positive.sum()
    if not (negative and positive):
        return np.nan
    below = (np.cumsum(ranks.negative) - ranks.negative / 2) / negative
    return float(np.dot(below, ranks.positive / positive))


def _ranks(shard: Shard, rounded_about: float | None) -> _Ranks:
    scores, weights = _one_score(scored_predictor(shard)), shard.shares(1.0)
    if rounded_about is not None:
        fraction, exponent = np.frexp(scores - rounded_about)
        scores = np.ldexp(np.rint(fraction * 2**_ROUNDED_BITS), exponent)
    return _Ranks.of(scores, weights * (1 - shard.target), weights * shard.target)
