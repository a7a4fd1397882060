"""Sums over the target alone, from which a fit's statistics are measured."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from parerm._shard.rows import Shard
from parerm._shard.sums import Sums
from parerm._typing import Array
from parerm.losses import Loss, Poisson
from parerm.losses._derivatives import check_derivatives
from parerm.losses._family import family_of

_CHECKED_ROWS = 64


@dataclass(frozen=True)
class TargetSums(Sums):
    """Weighted sums that need no coefficients.

    Attributes
    ----------
    lowest, constant : as in ``FitTotals``
    exposure, target_offset : the weighted sums of ``exp(offset)`` and ``y * offset``, which give
        a Poisson null model without another read; NaN for other losses
    """

    n_observations: float = 0.0
    lowest: float = 0.0
    constant: float = 0.0
    exposure: float = 0.0
    target_offset: float = 0.0


def target_sums(shard: Shard, loss: Loss) -> TargetSums:
    if not len(shard):
        return TargetSums()
    y, weights, repeats = shard.target, shard.weights, shard.repeats
    if not family_of(loss).is_built_in:
        check_derivatives(loss, y[:: max(len(y) // _CHECKED_ROWS, 1)])

    def total(values: Array | float, by: Array | None) -> float:
        values = np.broadcast_to(values, y.shape)
        return float(values.sum() if by is None else np.dot(by, values))

    n_observations = float(len(y) if repeats is None else repeats.sum())
    # Labels can be fitted exactly, and their likelihood has no constant.
    if family_of(loss).takes_labels and (y == y.astype(np.int16)).all():
        return TargetSums(n_observations, exposure=np.nan)
    prior = 1.0 if weights is None else weights if repeats is None else weights / repeats
    exposure = target_offset = np.nan
    if type(loss) is Poisson and shard.offset is not None:
        exposure = total(np.exp(shard.offset), weights)
        target_offset = total(y * shard.offset, weights)
    lowest, constant = (
        total(family_of(loss).lowest_value(y), weights),
        family_of(loss).constants(y, prior),
    )
    return TargetSums(n_observations, lowest, total(constant, repeats), exposure, target_offset)
