"""Recognise rows that come a second time, from their sums."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from parerm._results.fitted import Batch
from parerm._shard.moments import Moments
from parerm._solvers.problem import Problem
from parerm._solvers.sufficient import SufficientStatistics
from parerm._typing import Array

# Of each column's size. Storing it in float32 changes it by a sixteenth of that at the most.
_PRECISION = 1e-6
# A mean loss is a small difference of such columns.
_PRECISION_OF_LOSS = 1e-4
# Fewer rows may well have the moments of as many others.
_FEWEST_RECOGNISED = 20
_NO_COINCIDENCE = 1e-6


class RepeatWarning(UserWarning):
    """New rows look like earlier ones."""


def batch_of(moments: Moments, coef: Array | None = None, loss: float = 0.0) -> Batch:
    """The same however the rows are ordered, cut or stored, and whatever levels others have."""
    mean, rms = _columns(moments)
    marks = np.log(rms).sum() + math.log(moments.weight), (mean / rms).sum()
    point = None if coef is None else tuple(coef.tolist())
    return Batch(moments.n_rows, (float(marks[0]), float(marks[1])), point, float(loss))


def _columns(moments: Moments) -> tuple[Array, Array]:
    """The mean and the root mean square of each term and target that is not always 0."""
    mean = np.append(moments.terms.mean, moments.target.mean)
    rms = np.append(moments.terms.rms(), moments.target.rms())
    return mean[rms > 0], rms[rms > 0]


def are_alike(one: Batch, another: Batch) -> bool:
    is_near = np.allclose(one.marks, another.marks, rtol=0.0, atol=_PRECISION)
    return one.n_rows == another.n_rows and is_near


def are_equal(loss: float, other: float, like: SufficientStatistics) -> bool:
    """But for the rounding in rows like these."""
    size = max(like.means.size, _PRECISION * float(like.moments.target.variance.max()))
    return abs(loss - other) <= _PRECISION_OF_LOSS * size


def earlier_copy(
    rows: Problem, added: Moments, old: SufficientStatistics, batches: Sequence[Batch | str]
) -> Batch | str | None:
    """The batch that the new rows, of which ``added`` has the moments, look like."""
    own, digest, objective = batch_of(added), _digest(added), rows.objective
    for batch in batches:
        if isinstance(batch, str):
            if batch == digest:
                return batch
        elif are_alike(own, batch):
            if batch.coef is None:
                return batch
            # A design that is run again can have the same moments, with other outcomes.
            coef = np.reshape(batch.coef, (-1, objective.model.n_outputs))
            theta = np.asarray(objective.starting_from(coef).warm)
            loss = rows.with_weight(added.weight).evaluate(theta).loss
            if added.n_rows >= _FEWEST_RECOGNISED and are_equal(loss, batch.loss, old):
                return batch
    return None


def widened(batch: Batch | str, positions: Array, size: int) -> Batch | str:
    """For a model that has gained levels."""
    if isinstance(batch, str) or batch.coef is None or len(batch.coef) == size:
        return batch
    coef = np.zeros(size)
    coef[positions] = batch.coef
    return replace(batch, coef=tuple(coef.tolist()))


def may_be_chance(moments: Moments) -> bool:
    """Whether as many other rows could well have these moments, as a few counts can."""
    mean, rms = _columns(moments)
    errors = np.sqrt((rms**2 - mean**2).clip(min=0.0) / moments.n_rows)
    totals = mean * moments.weight
    is_whole = np.isclose(totals, totals.round(), rtol=1e-12, atol=1e-6)
    steps = np.maximum(np.where(is_whole, 1.0 / moments.weight, 0.0), _PRECISION * rms)
    # A column of 0 and 1 has one moment to agree in, and others have two.
    n_moments = np.where(np.isclose(mean, rms**2), 1, 2)
    return bool(np.prod((steps / np.maximum(errors, steps)) ** n_moments) > _NO_COINCIDENCE)


def _digest(moments: Moments) -> str:
    """What model files of format 2 hold of a batch."""
    terms = moments.terms.rms()[moments.terms.variance > 0]
    spreads = np.concatenate([terms, np.ravel(moments.target.rms()), [moments.weight]])
    text = " ".join(f"{value:.8g}" for value in np.sort(spreads))
    return hashlib.sha256(f"{moments.n_rows} {text}".encode()).hexdigest()[:16]
