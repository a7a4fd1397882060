"""How many rows lie behind each level, class and rare column."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from parerm._design import Codes
from parerm._shard.rows import Shard
from parerm._shard.sums import Sums
from parerm._typing import Array


@dataclass(frozen=True)
class LevelCounts(Sums):
    """Rows, each counted as often as a frequency weight says.

    Attributes
    ----------
    not_zero, ones : those on which each term is not 0, and is 1
    classes : those of each class
    """

    n_rows: float
    not_zero: Array
    ones: Array
    classes: Array


def count_levels(shard: Shard, n_classes: int) -> LevelCounts:
    not_zero, ones = np.zeros((2, shard.design.n_terms))
    for block in shard.blocks():
        repeats = np.ones(len(block)) if block.repeats is None else block.repeats
        for part in block.design.parts:
            if isinstance(part, Codes):
                counts = [part.rmatvec(repeats)] * 2
            else:
                counts = [(part.values != 0).T @ repeats, (part.values == 1).T @ repeats]
            not_zero[part.terms] += counts[0]
            ones[part.terms] += counts[1]
    codes = shard.target.astype(np.intp) if n_classes else np.empty(0, np.intp)
    classes = np.bincount(codes, shard.repeats if n_classes else None, n_classes)
    n_rows = len(shard) if shard.repeats is None else float(shard.repeats.sum())
    return LevelCounts(n_rows, not_zero, ones, classes)
