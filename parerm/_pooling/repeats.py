"""Recognise rows that come a second time: a whole batch by its sums, and a part by witnesses."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import linalg, special

from parerm._data.census import Census
from parerm._data.witnesses import BITS_OF_A_RARE_TARGET, unpacked
from parerm._files.seen import REMEDY, Recognised
from parerm._fitting.new_files import RepeatWarning
from parerm._results.fitted import Batch
from parerm._shard.moments import Moments
from parerm._solvers.objective import Objective
from parerm._solvers.problem import Problem
from parerm._solvers.sufficient import SufficientStatistics
from parerm._typing import Array

# The relative change in a column that is still put down to storage. That of float32 is 6e-8.
_PRECISION = 1e-6
# The same for a mean loss, in which subtracting the fitted values magnifies the change.
_PRECISION_OF_LOSS = 1e-4
# Fewer rows may well have the moments of as many others.
FEWEST_RECOGNISED = 20
_NO_COINCIDENCE = 1e-6
# With fewer witnesses from a file, finding none says little.
_FEWEST_WITNESSES = 4


class AnotherPassWarning(RepeatWarning):
    """The model has all these rows, and stays as it was."""


def batch_of(moments: Moments, coef: Array | None = None, loss: float = 0.0) -> Batch:
    """The same however the rows are ordered, cut or stored, and whatever levels others have."""
    mean, rms = _columns(moments)
    sums = float(np.log(rms).sum() + math.log(moments.weight)), float((mean / rms).sum())
    return Batch(moments.n_rows, sums, None if coef is None else tuple(coef.tolist()), float(loss))


def batch_of_site(sums: SufficientStatistics, objective: Objective) -> Batch:
    """With a model that predicts as the one did at which the site took its sums."""
    axes, theta = sums.centred_at(objective.model.centre).axes, np.zeros(len(objective.free))
    theta[objective.free] = linalg.lstsq(
        axes[:, objective.free], sums.origin, lapack_driver="gelsy"
    )[0]
    batch = batch_of(sums.moments, objective.model.uncentred(theta), sums.loss)
    return replace(batch, is_shared=True)


def count_old(witnesses: Sequence[bytes], census: Census) -> tuple[int, bool]:
    """How many witnesses the new rows have, and whether that is too many for chance."""
    total, lowest, stop = 0, 1.0, 0
    for own in map(unpacked, filter(None, witnesses)):
        seen = census.sightings[:, stop : (stop := stop + len(own))]
        lengths = own["length"]
        found = [_matches(seen[:, lengths == n], census.n_rows) for n in set(lengths.tolist())]
        counts, chances = zip(*found, strict=True)
        total, lowest = total + min(counts), min(lowest, *chances)
    return total, lowest * max(len(witnesses), 1) < _NO_COINCIDENCE


def _matches(sightings: Array, n_rows: int) -> tuple[int, float]:
    """The number of witnesses that were found, and the chance of so many among other rows."""
    rows, features, chances = sightings
    n_found = int(np.count_nonzero(rows))
    # A design that is run again has the same features, and only some of the same targets.
    if n_found <= 10 * np.count_nonzero((rows == 0) & (features == 1)):
        return 0, 1.0
    # Few new rows may show no match among themselves even where matches are common. And in a
    # design that is run again, even a rare target recurs now and then.
    chance = min(chances.max() + max(2.0 / n_rows, 2.0**-BITS_OF_A_RARE_TARGET), 1.0)
    return n_found, float(special.bdtrc(n_found - 1, len(rows), chance)) if n_found > 2 else 1.0


def refuse_overlap(known: Recognised, n_found: int, is_sure: bool, is_rounded: bool) -> None:
    """Files that changed or went are no reason, if witnesses show that the rows are new."""
    for doubt, n_witnesses in known.doubts.items():
        if is_sure or is_rounded or n_witnesses < max(_FEWEST_WITNESSES, 4 * n_found):
            raise ValueError(
                f"{doubt}, so some could count twice. {REMEDY}, under names that the model has not "
                "seen, or fit all rows again."
            )
    if is_sure:
        raise ValueError(
            "The model already has some of these rows, so they would count twice. Give only "
            "the new rows, or fit all rows again."
        )


def _columns(moments: Moments) -> tuple[Array, Array]:
    """The mean and the root mean square of each term and target that is not always 0."""
    mean = np.append(moments.terms.mean, moments.target.mean)
    rms = np.append(moments.terms.rms(), moments.target.rms())
    return mean[rms > 0], rms[rms > 0]


def are_alike(one: Batch, another: Batch) -> bool:
    is_near = np.allclose(one.moments, another.moments, rtol=0.0, atol=_PRECISION)
    return one.n_rows == another.n_rows and is_near


def are_equal(loss: float, other: float, like: SufficientStatistics) -> bool:
    """Whether two mean losses of such rows differ by no more than storage could make them."""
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
            if are_equal(loss, batch.loss, old):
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
