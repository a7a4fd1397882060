"""Sums over the target alone, from which a fit's statistics are measured."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from parerm._shard.rows import Shard
from parerm._shard.sums import Sums
from parerm._typing import Array
from parerm.losses import Loss, Poisson

_CHECKED_ROWS = 64


@dataclass(frozen=True)
class TargetSums(Sums):
    """Attributes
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
    if not loss._is_built_in:
        check_derivatives(loss, y[:: max(len(y) // _CHECKED_ROWS, 1)])

    def total(values: Array | float, by: Array | None) -> float:
        values = np.broadcast_to(values, y.shape)
        return float(values.sum() if by is None else np.dot(by, values))

    n_observations = len(y) if repeats is None else float(repeats.sum())
    # Labels can be fitted exactly, and their likelihood has no constant.
    if loss._takes_labels and (y == np.rint(y)).all():
        return TargetSums(n_observations, exposure=np.nan)
    prior = 1.0 if weights is None else weights if repeats is None else weights / repeats
    exposure = target_offset = np.nan
    if type(loss) is Poisson and shard.offset is not None:
        exposure = total(np.exp(shard.offset), weights)
        target_offset = total(y * shard.offset, weights)
    lowest, constant = total(loss._lowest_value(y), weights), loss._constants(y, prior)
    return TargetSums(n_observations, lowest, total(constant, repeats), exposure, target_offset)


def check_derivatives(loss: Loss, y: Array) -> None:
    """Refuse a user's loss whose derivatives are not those of its value, or that is not convex."""
    name, step = type(loss).__name__, 1e-5
    wiggle = 2.0 * np.sin(1.0 + np.arange(len(y)))
    # Both near 0, as a link would put it, and near the target, as a residual would.
    y, eta = np.tile(y, 2), np.concatenate([wiggle, np.clip(y, -30.0, 30.0) + wiggle])
    if loss._has_output_per_class:
        return
    for method, source in (("gradient", "value"), ("hessian", "gradient")):
        given = getattr(loss, method)(y, eta)
        above, below = (getattr(loss, source)(y, eta + shift) for shift in (step, -step))
        for what, result in ((method, given), (source, above)):
            if np.shape(result) != y.shape:
                raise ValueError(f"{name}.{what} must return an array with one entry a row.")
        slope = (above - below) / (2.0 * step)
        allowed = 1e-3 * np.abs(slope) + 1e-9 * (np.abs(above) + np.abs(below)) + 1e-12
        wrong = np.flatnonzero(np.abs(given - slope) > allowed)
        # One row may sit on a kink.
        if len(wrong) > 1:
            row = wrong[0]
            raise ValueError(
                f"{name}.{method} is not the derivative of {name}.{source} in eta: at y={y[row]:g} "
                f"and eta={eta[row]:g} it gives {given[row]:g}, and the slope is {slope[row]:g}."
            )
    if (given < -1e-12).any():
        raise ValueError(f"{name} is not convex: its hessian is negative for some eta.")
