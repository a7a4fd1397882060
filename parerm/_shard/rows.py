"""Design, target, weights, offset and clusters of the same rows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from parerm._design import Design
from parerm._memory import count_bytes, filled_array, room_like
from parerm._typing import Array, Rows


class Spillable:
    """Without this size, Dask takes an object for 56 bytes and never spills it."""

    def __sizeof__(self) -> int:
        return count_bytes(self)


@dataclass(frozen=True)
class Shard(Spillable):
    """Rows ready for the solvers.

    ``repeats`` is the number of identical rows that each row stands for, under frequency
    weights or in a reweighted sample; its weight is their total. In a sample, ``chances`` has the
    chance with which each row was drawn. ``origins`` can follow the rows' places in a larger table,
    and ``position`` is the shard's among all, which seeds its random draws.
    """

    design: Design
    target: Array
    weights: Array | None = None
    offset: Array | None = None
    repeats: Array | None = None
    clusters: Array | None = None
    folds: Array | None = None
    chances: Array | None = None
    origins: Array | None = None
    position: int = 0

    def __len__(self) -> int:
        return self.design.n_rows

    @property
    def weight(self) -> float:
        return float(len(self) if self.weights is None else self.weights.sum())

    def _vectors(self) -> list[Any]:
        return list(vars(self).values())[1:-1]

    def with_design(self, design: Design) -> Shard:
        return replace(self, design=design)

    def take(self, rows: Rows) -> Shard:
        vectors: list[Any] = [None if v is None else v[rows] for v in self._vectors()]
        vectors.append(self.position)
        return Shard(self.design.take(rows), *vectors)

    def with_weight(self) -> Shard:
        """Without the rows of weight 0: they add nothing, and their loss might overflow."""
        if self.weights is None or self.weights.all():
            return self
        return self.take(np.flatnonzero(self.weights))

    def drawn_with(self, chances: Array) -> Shard:
        """These rows as a sample, in which each stands for one over its chance."""
        weights, repeats = (
            1.0 / chances if v is None else v / chances for v in (self.weights, self.repeats)
        )
        return replace(self, weights=weights, repeats=repeats, chances=chances)

    def subsample(self, rows: Array, chances: Array) -> Shard:
        """Some rows that were drawn with these chances, also from what is a sample already."""
        drawn = self.take(rows).drawn_with(chances)
        return (
            drawn if self.chances is None else replace(drawn, chances=chances * self.chances[rows])
        )

    @staticmethod
    def stack(shards: Sequence[Shard]) -> Shard:
        if len(shards) == 1:
            return shards[0]
        columns = zip(*(shard._vectors() for shard in shards), strict=True)
        vectors: list[Any] = [None if same[0] is None else np.concatenate(same) for same in columns]
        return Shard(Design.stack([shard.design for shard in shards]), *vectors)

    def blocks(self, centre: Array | None = None, *, to_copy: bool = False) -> Iterator[Shard]:
        """Cache-sized runs of rows, centred. Each is valid only until the next is taken."""
        size = self.design.copied_block_rows if to_copy else self.design.block_rows
        scratch = self.design.scratch()
        for start in range(0, len(self), size):
            block = self if len(self) <= size else self.take(slice(start, start + size))
            yield block.with_design(block.design.ready(centre, scratch))

    def runs(self, size: int, centre: Array | None = None) -> Iterator[Shard]:
        """The blocks, cut to at most ``size`` rows."""
        for block in self.blocks(centre):
            for start in range(0, len(block), size):
                yield block.take(slice(start, start + size))

    def predictor(self, coef: Array) -> Array:
        eta = self.design.matvec(coef)
        if self.offset is not None:
            eta += self.offset
        return eta

    def shares(self, total_weight: float) -> Array:
        """Each row's part of the total weight."""
        if self.weights is None:
            return filled_array((len(self),), 1.0 / total_weight)
        return np.divide(self.weights, total_weight, out=room_like(self.weights))

    def meat_shares(self, total_weight: float) -> Array:
        """Each row's weight in the variance of a weighted mean."""
        shares = self.shares(total_weight)
        return np.multiply(
            shares, shares if self.repeats is None else shares / self.repeats, shares
        )


def by_row(weights: Array, values: Array) -> Array:
    """``values`` with each row scaled by its weight."""
    return np.multiply(values, weights.reshape(-1, *[1] * (values.ndim - 1)), room_like(values))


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
