"""How well a fitted model predicts some rows: loss, accuracy and ranking."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from operator import getitem
from typing import Any

import numpy as np

from parerm._columns import level_name
from parerm._data.batch import clean
from parerm._data.chunks import Chunk, pair
from parerm._data.inputs import reusable
from parerm._data.loading import reader_for
from parerm._data.source import Roles
from parerm._design import Dense, Design
from parerm._engine.meter import Meter
from parerm._engine.shards import Engine
from parerm._engine.tasks import Task
from parerm._engine.threads import single_blas_thread
from parerm._postfit.prediction import Predictor, fitted_weights
from parerm._results.fitted import Fitted, likeliest
from parerm._shard.moments import measure
from parerm._shard.rows import Shard, class_totals
from parerm._shard.sums import Sums
from parerm._solvers.objective import Objective
from parerm._solvers.submodels import null_loss
from parerm._typing import Array
from parerm.losses import Loss
from parerm.losses._family import family_of
from parerm.losses._ordinal import is_ordinal, with_thresholds

_NO_ROWS = "There are no complete rows with a weight above 0 to score."
# Past this, scores are rounded, so that the memory for ranking them stays bounded.
MOST_RANKED_ROWS = 10_000_000
_ROUNDED_BITS = 16


@dataclass(frozen=True)
class Scores:
    """Weighted means over the rows.

    Attributes
    ----------
    null_loss : the loss of the best constant on these rows, beside their offset
    lowest_loss : the loss of a model that fits every row exactly
    """

    n_rows: int
    loss: float
    null_loss: float
    lowest_loss: float
    accuracy: float
    squared_error: float
    target_variance: float

    @property
    def deviance_explained(self) -> float:
        return _explained(self.loss - self.lowest_loss, self.null_loss - self.lowest_loss)

    @property
    def r_squared(self) -> float:
        return _explained(self.squared_error, self.target_variance)


def _explained(left: float, total: float) -> float:
    # With nothing to explain, scikit-learn's convention: 1 for a perfect fit, or else 0.
    return 1.0 - left / total if total > 0 else float(left <= 0)


@dataclass(frozen=True)
class _Totals(Sums):
    loss: float
    lowest_loss: float
    correct: float
    squared_error: float


def scored_rows(
    predictor: Predictor,
    X: Any,
    y: Any,
    sample_weight: Any,
    offset: Any,
    meter: Meter,
    exposure: Any = None,
) -> tuple[Engine, int]:
    """Shards whose only column is the model's linear predictor, and the rows dropped."""
    X = reusable(X)
    if sample_weight is None:
        # scikit-learn scores with values of y, and takes no weights to mean equal ones.
        is_as_in_sklearn = y is not None and not isinstance(y, str)
        sample_weight = fitted_weights(predictor.fitted, X, allow_equal=is_as_in_sklearn)
    y = predictor.fitted.named.get("y") if y is None else y
    if y is None and predictor.fitted.target is None:
        raise ValueError("Scoring requires y to be passed, but the target y is None.")
    arguments = {"y": y, "sample_weight": sample_weight, "offset": offset, "exposure": exposure}
    source = predictor.open(X, arguments)
    runner = reader_for(source, meter)
    task = Task(_scored_shard, source.roles, predictor)
    scored = runner.keep([runner.defer(task, chunk) for chunk in pair(source, runner)[0]])
    if not scored:
        raise ValueError(_NO_ROWS)
    shards, dropped = ([runner.defer(Task(getitem, k), both) for both in scored] for k in (0, 1))
    n_incomplete, n_without_effect = np.sum(runner.compute(dropped), axis=0).tolist()
    predictor.warn_of_left_out("The score", n_without_effect)
    return Engine(shards, runner, meter), n_incomplete


def score(
    predictor: Predictor, X: Any, y: Any, sample_weight: Any, offset: Any, exposure: Any = None
) -> Scores:
    with single_blas_thread(), Meter() as meter:
        engine, _ = scored_rows(predictor, X, y, sample_weight, offset, meter, exposure)
        return scores_of(engine, predictor.fitted)


def scores_of(engine: Engine, fitted: Fitted) -> Scores:
    moments = engine.total("scoring", measure, None, fitted.n_outputs)
    if not moments.n_rows:
        raise ValueError(_NO_ROWS)
    totals = engine.total("scoring", _totals, fitted.loss, moments.weight)
    if fitted.schema.is_ordered:
        null = _ordinal_null_loss(engine, fitted)
    else:
        null = null_loss(engine, Objective.of(fitted.loss, moments.of_intercept(), 0.0, True, 0))
    return Scores(
        moments.n_rows,
        totals.loss,
        totals.lowest_loss if null is None else null,
        totals.lowest_loss,
        totals.correct,
        totals.squared_error,
        float(moments.target.variance.sum()),
    )


def _ordinal_null_loss(engine: Engine, fitted: Fitted) -> float | None:
    """With thresholds between the classes that these rows have."""
    present = np.flatnonzero(engine.total("scoring", class_totals, fitted.n_means))
    if len(present) < 2:
        return None
    engine = engine.through(partial(_among_classes, present=present))
    loss = with_thresholds(fitted.loss, present[1:])
    return null_loss(
        engine, Objective.of(loss, engine.total("scoring", measure, loss), 0.0, True, 0)
    )


def _among_classes(shard: Shard, present: Array) -> Shard:
    target = np.searchsorted(present, shard.target).astype(np.float64)
    return replace(shard, design=Design(len(shard), len(present), ()), target=target)


def _scored_shard(chunk: Chunk, roles: Roles, predictor: Predictor) -> tuple[Shard, list[int]]:
    whole = clean(chunk, roles)
    batch = whole.take(whole.weighted_rows)
    if (is_left_out := predictor.has_no_prediction(batch)).any():
        batch = batch.take(np.flatnonzero(~is_left_out))
    q = predictor.fitted.n_outputs
    column = Dense(predictor.linear(batch).reshape(len(batch), q), np.arange(1, q + 1))
    rows = predictor.fitted.schema.shard(batch, predictor.allow_unseen)
    design = Design(len(batch), q + 1, (column,))
    return replace(rows, design=design), [whole.n_dropped, int(is_left_out.sum())]


def scored_predictor(shard: Shard) -> Array:
    picks = np.eye(shard.design.n_terms)[:, 1:]
    return shard.predictor(picks[:, 0] if picks.shape[1] == 1 else picks)


def _totals(shard: Shard, loss: Loss, total_weight: float) -> _Totals:
    eta, y = scored_predictor(shard), shard.target
    weights = np.ones(len(shard)) if shard.weights is None else shard.weights
    # R squared is for the identity link.
    errors = y - eta if family_of(loss).link_name == "identity" else np.full(len(y), np.nan)
    columns = (
        loss.value(y, eta),
        family_of(loss).lowest_value(y),
        likeliest(loss.mean(eta) if is_ordinal(loss) else eta) == y,
        errors**2,
    )
    return _Totals(*(float(np.dot(weights, column)) / total_weight for column in columns))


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
        figures: dict[str, Any] = {"n_rows": scores.n_rows, "n_dropped": n_dropped}
        gives_margin = family_of(loss).gives_margin
        # The models of each class against the rest have no loss in common.
        if not (gives_margin and predictor.fitted.n_outputs > 1):
            figures["mean_loss"], figures["null_loss"] = scores.loss, scores.null_loss
            figures["deviance_explained"] = scores.deviance_explained
        means = {"predicted_mean": sums.predicted, "observed_mean": sums.observed}
        gives_mean = not gives_margin and family_of(loss).name != "quantile"
        for key, total in means.items() if gives_mean else ():
            mean = (total / sums.weight).tolist()
            by_class = isinstance(mean, list)
            figures[key] = (
                dict(zip(map(level_name, classes), mean, strict=True)) if by_class else mean
            )
        if predictor.fitted.n_means > 1 or gives_margin:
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
