"""Each row's residual, lazy where the rows are."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from parerm._checks import choice
from parerm._data.batch import Batch, clean
from parerm._data.chunks import Chunk
from parerm._data.source import Roles
from parerm._postfit.grouped import open_rows
from parerm._postfit.prediction import Predictor
from parerm._shard.rows import by_row
from parerm._typing import Array
from parerm.losses import Loss
from parerm.losses._family import family_of


def residuals(predictor: Predictor, X: Any, rows: Mapping[str, Any], kind: str) -> Any:
    loss = predictor.fitted.loss
    kind = choice("kind", kind, ("response", "pearson", "deviance"))
    if kind != "response" and not family_of(loss).is_likelihood:
        raise ValueError(
            f'kind="{kind}" needs a likelihood, and the loss {type(loss).__name__} is none. '
            'Use kind="response".'
        )
    if kind == "response":  # which has no use for weights, so none need be found
        predictor = predictor.without_weights()
    source = open_rows(predictor, X, rows, every_row=True)
    example = np.zeros((1, *_row_shape(predictor, kind)))
    return predictor.for_each_row(source, _residuals_of_chunk, kind, lambda: example)


def _row_shape(predictor: Predictor, kind: str) -> tuple[int, ...]:
    n_means = predictor.fitted.n_means
    return () if kind == "deviance" or n_means == 1 else (n_means,)


def observed(predictor: Predictor, batch: Batch) -> Array:
    """The target as a mean predicts it: with a mean for each class, an indicator of each class."""
    if family_of(predictor.fitted.loss).gives_margin:
        raise ValueError(
            "This model predicts a margin and no probability, so it has no residuals or "
            'calibration. For those, fit the family "binomial" or "multinomial".'
        )
    y, q = predictor.fitted.schema.target(batch.vectors["y"]), predictor.fitted.n_means
    return y if q == 1 else (y[:, None] == np.arange(q)).astype(np.float64)


def _residuals_of_chunk(chunk: Chunk, roles: Roles, predictor: Predictor, kind: str) -> Array:
    batch = clean(chunk, roles)
    places = np.arange(len(batch)) if batch.complete is None else np.flatnonzero(batch.complete)
    result = np.full((len(batch) + batch.n_dropped, *_row_shape(predictor, kind)), np.nan)
    if kind != "response":
        # A row of weight 0 may have a level that the fit never saw.
        result[places] = 0.0
        places, batch = places[batch.weighted_rows], batch.take(batch.weighted_rows)
    if not len(batch):
        return result
    eta, y, loss = predictor.predict(batch), observed(predictor, batch), predictor.fitted.loss
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        if kind == "response":
            result[places] = y - loss.mean(eta)
        else:
            scaled = _pearson(loss, y, eta) if kind == "pearson" else _deviance(loss, y, eta)
            weights = batch.vectors.get("sample_weight")
            result[places] = scaled if weights is None else by_row(np.sqrt(weights), scaled)
    return result


def _pearson(loss: Loss, y: Array, eta: Array) -> Array:
    if y.ndim == 2:
        gap, variance = y - loss.mean(eta), loss.mean(eta)
    else:
        # The score over the root of its variance is the same number, for any link.
        gap = -loss.gradient(y, eta)
        if family_of(loss).takes_labels:  # this form stays accurate where the mean rounds to 1
            variance = -loss.gradient(np.zeros_like(y), eta) * loss.gradient(np.ones_like(y), eta)
        else:
            variance = loss.hessian(loss.mean(eta), eta)
    return np.where(gap == 0, 0.0, gap / np.sqrt(np.abs(variance)))


def _deviance(loss: Loss, y: Array, eta: Array) -> Array:
    if y.ndim == 2:
        return np.sqrt(2.0 * loss.value(y.argmax(axis=1), eta))
    excess = np.maximum(loss.value(y, eta) - family_of(loss).lowest_value(y), 0.0)
    return np.asarray(np.copysign(np.sqrt(2.0 * excess), -loss.gradient(y, eta)))
