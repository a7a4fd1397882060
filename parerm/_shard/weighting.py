"""What the rows' weights mean."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from parerm._shard.rows import Shard
from parerm._typing import Array


@dataclass(frozen=True)
class Weighting:
    """A view of a shard, with frequency weights as repeats and class weights multiplied in."""

    is_frequency: bool
    by_class: Array | None = None

    def __call__(self, shard: Shard) -> Shard:
        if self.is_frequency:
            shard = replace(shard, repeats=shard.weights)
        if self.by_class is None:
            return shard
        weights = self.by_class.take(shard.target.astype(np.intp))
        if shard.weights is not None:
            weights *= shard.weights
        return replace(shard, weights=weights).with_weight()


def class_totals(shard: Shard, n_classes: int) -> Array:
    return np.bincount(shard.target.astype(np.intp), shard.weights, n_classes).astype(np.float64)
