"""The scores of clusters whose rows lie in many shards.

A shard adds up its rows' scores by cluster where that makes them smaller. Small clusters have few
rows in any one shard, and factors leave their sums mostly 0. Those rows travel as they are, and
are added up where their clusters meet.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pyarrow as pa

from parerm._design import Design
from parerm._memory import as_reused, count_bytes, looked_up, reused_array
from parerm._shard.cluster_sums import crossings_of, summing
from parerm._shard.model import Model
from parerm._shard.rows import Shard, Spillable, by_row
from parerm._shard.thresholds import PairedDesign
from parerm._typing import Array, Rows
from parerm.losses._family import family_of

_MOST_TABLE_CELLS = 4_000_000
# Keys are hashes, so those whose first bits are 0 are a fair sample of the clusters.
_SAMPLED_BITS = 5
# Each byte with its bits in reverse, less those that no exchange deals by in one stage.
_REVERSED = np.packbits(np.unpackbits(np.arange(256, dtype=np.uint8)), bitorder="little") >> 3


@dataclass(frozen=True, kw_only=True)
class ScoreRows:
    """Parts of the scores of some clusters. A key may come up many times.

    A row's score is its centred ``design`` times each of its ``residuals``, and then its ``plain``
    columns. A sum of rows has plain columns alone.

    Attributes
    ----------
    crossing : the clusterings whose intersection the keys stand for, as a mask of bits
    shares : of the total weight, for each row or for all
    is_noise : whether they add nothing, and only show how far a sample's rows may be off
    """

    keys: Array
    crossing: int
    shares: Array | float
    design: Design | None = None
    residuals: Array | None = None
    plain: Array | None = None
    is_noise: bool = False

    @property
    def width(self) -> int:
        own = 0 if self.plain is None else self.plain.shape[1]
        if self.design is None or self.residuals is None:
            return own
        return int(own + self.design.n_terms * self.residuals.shape[1])

    def take(self, rows: Rows) -> ScoreRows:
        return replace(
            self,
            keys=self.keys[rows],
            shares=self.shares[rows] if isinstance(self.shares, np.ndarray) else self.shares,
            design=self.design and self.design.take(rows),
            residuals=None if self.residuals is None else _rows_of(self.residuals, rows),
            plain=None if self.plain is None else _rows_of(self.plain, rows),
        )

    def add_to(self, table: Array, groups: Array, centre: Array | None = None) -> None:
        """Add each row to its group's, and its share to the last column."""
        if self.design is not None and self.residuals is not None:
            q, n_terms = self.residuals.shape[1], self.design.n_terms
            for output, residuals in enumerate(self.residuals.T):
                places = q * np.arange(n_terms) + output
                shares = 0.0 if output else self.shares
                self.design.add_by_group(residuals, groups, shares, table, places, centre)
        else:
            table[:, -1] += np.bincount(groups, np.asarray(self.shares), len(table))
        if self.plain is not None:
            sums = summing(groups, len(table), np.ones(len(groups))) @ self.plain
            table[:, -1 - sums.shape[1] : -1] += sums


@dataclass(frozen=True)
class ScoreTable:
    """Whole clusters of one crossing: a row for each, with its score and then its share.

    Attributes
    ----------
    noise : rows like those, each with the position of its cluster
    """

    crossing: int
    keys: Array
    values: Array
    noise: list[tuple[Array, Array]]


@dataclass(frozen=True)
class ClusterScores(Spillable):
    """What the shards exchange."""

    blocks: tuple[ScoreRows, ...] = ()

    @property
    def keys(self) -> Array:
        return _keys_of(self.blocks)

    def take(self, rows: Array) -> ClusterScores:
        """``rows`` must be sorted."""
        starts = np.cumsum([0, *(len(block.keys) for block in self.blocks)])
        each = np.split(rows, np.searchsorted(rows, starts[1:-1]))
        blocks = []
        for block, own, start in zip(self.blocks, each, starts, strict=False):
            if len(own) and own[-1] - own[0] == len(own) - 1:
                blocks.append(block.take(slice(own[0] - start, own[-1] + 1 - start)))
            elif len(own):
                blocks.append(block.take(own - start))
        return ClusterScores(tuple(blocks))

    def merged(self, *others: ClusterScores) -> ClusterScores:
        kinds: dict[tuple[int, int, bool], list[ScoreRows]] = {}
        for block in (block for part in (self, *others) for block in part.blocks):
            kinds.setdefault((block.crossing, block.width, block.is_noise), []).append(block)
        return ClusterScores(tuple(b for alike in kinds.values() for b in _smallest(alike)))

    def tables(self, places: Array | None, width: int) -> Iterator[ScoreTable]:
        """Of bounded size. Rows that are narrower than ``width`` go to these places."""
        for crossing in sorted({block.crossing for block in self.blocks}):
            blocks = [block for block in self.blocks if block.crossing == crossing]
            keys, groups = _numbered(blocks)
            step = max(_MOST_TABLE_CELLS // (width + 1), 1)
            for start in range(0, len(keys), step):
                own = keys[start : start + step]
                values, noise = _zeros(len(own), width), []
                narrow = None if places is None else _zeros(len(own), len(places))
                for block, numbers in zip(blocks, groups, strict=True):
                    if len(own) < len(keys):
                        rows = np.flatnonzero((numbers >= start) & (numbers < start + step))
                        block, numbers = block.take(rows), numbers[rows] - start
                    if block.is_noise:
                        noise.append((numbers, _spelt_out(block)))
                    elif narrow is not None and block.width < width:
                        block.add_to(narrow, numbers)
                    else:
                        block.add_to(values, numbers)
                if places is not None:
                    values[:, np.append(places, width)] += narrow
                yield ScoreTable(crossing, own, values, noise)


def _rows_of(matrix: Array, rows: Rows) -> Array:
    return matrix[rows] if isinstance(rows, slice) else matrix.take(rows, axis=0)


def _keys_of(blocks: Sequence[ScoreRows]) -> Array:
    if len(blocks) == 1:
        return blocks[0].keys
    return np.concatenate([np.empty(0, np.uint64), *(block.keys for block in blocks)])


def _numbered(blocks: Sequence[ScoreRows]) -> tuple[Array, list[Array]]:
    """The distinct keys, and for each block its rows' positions among them."""
    coded = pa.chunked_array([block.keys for block in blocks], pa.uint64()).dictionary_encode()
    groups = np.concatenate(
        [own.indices for own in coded.chunks], out=reused_array((len(coded),), np.int32)
    )
    stops = np.cumsum([len(block.keys) for block in blocks[:-1]], dtype=int)
    return np.asarray(coded.chunks[-1].dictionary), np.split(groups, stops)


def _zeros(n_rows: int, width: int) -> Array:
    table = reused_array((n_rows, width + 1))
    table.fill(0.0)
    return table


def _spelt_out(block: ScoreRows) -> Array:
    table = _zeros(len(block.keys), block.width)
    block.add_to(table, np.arange(len(table)))
    return table


def _count_clusters(keys: Sequence[Array]) -> int:
    """Roughly."""
    sampled = [own[own < np.uint64(2 ** (64 - _SAMPLED_BITS))] for own in keys]
    return len(pd.unique(np.concatenate(sampled))) << _SAMPLED_BITS


def _sums_are_smaller(keys: Sequence[Array], width: int, n_bytes: float) -> bool:
    return 8 * (width + 2) * _count_clusters(keys) < 0.75 * n_bytes


def _summed(blocks: Sequence[ScoreRows], centre: Array | None = None) -> ScoreRows:
    keys, groups = _numbered(blocks)
    table = np.zeros((len(keys), blocks[0].width + 1))
    for block, own in zip(blocks, groups, strict=True):
        block.add_to(table, own, centre)
    shares, plain = table[:, -1].copy(), table[:, :-1].copy()
    return ScoreRows(keys=keys, crossing=blocks[0].crossing, shares=shares, plain=plain)


def _smallest(alike: list[ScoreRows]) -> list[ScoreRows]:
    if len(alike) == 1 or alike[0].is_noise:
        return alike
    keys = [block.keys for block in alike]
    return (
        [_summed(alike)] if _sums_are_smaller(keys, alike[0].width, count_bytes(alike)) else alike
    )


def scores_of(
    shard: Shard,
    model: Model,
    gradients: Array,
    extra: Array | None = None,
    *,
    in_floats: bool = False,
) -> ClusterScores:
    """From the loss's derivatives in each row's predictor, and in any extra parameters.

    With ``in_floats``, dense columns that travel are rounded to single precision.
    """
    assert shard.clusters is not None
    if not len(shard):
        return ClusterScores()
    shares = 1.0 / model.total_weight if shard.weights is None else shard.shares(model.total_weight)
    by, gradients = np.reshape(shares, (-1, 1)), gradients.reshape(len(shard), -1)
    residuals = np.multiply(by, gradients, out=reused_array(gradients.shape))
    plain = None if extra is None else by * extra
    dtype = np.dtype(np.float32 if in_floats else np.float64)
    row_bytes = 8 + dtype.itemsize * shard.design.row_cost + 8 * model.n_outputs
    blocks = []
    for crossing, keys in crossings_of(shard.clusters):
        rows = ScoreRows(
            keys=np.ascontiguousarray(keys),
            crossing=crossing,
            shares=shares,
            design=shard.design,
            residuals=residuals,
            plain=plain,
        )
        if _sums_are_smaller([rows.keys], rows.width, row_bytes * len(shard)):
            blocks.append(_summed([rows], model.centre))
        else:
            # An exchange deals keys by their lowest bits, and in this order it needs no copy.
            order = np.argsort(looked_up(_REVERSED, as_reused(rows.keys, np.uint8)), kind="stable")
            design = shard.design.centred(model.centre, dtype, order)
            blocks.append(replace(replace(rows, design=None).take(order), design=design))
    return ClusterScores(tuple(blocks))


def gradients_at(shard: Shard, model: Model, theta: Array, has_extra: bool = False) -> list[Array]:
    """Each row's derivatives of the loss in its predictor, and if asked in the extra parameters."""
    extra, coef = family_of(model.loss).extra if has_extra else None, model.sweep_coef(theta)
    own, more = [np.empty((0, 2) if model.n_thresholds else (0, *coef.shape[1:]))], []
    for block in map(model.paired, model.backend.moment_blocks(shard, model.sweep_centre)):
        eta = block.predictor(coef)
        own.append(model.derivatives(block.target, eta, order=1)[1])
        if extra is not None:
            more.append(extra.derivatives(block.target, eta)[0])
    return [np.concatenate(parts) for parts in (own, more) if parts]


def cluster_scores(shard: Shard, model: Model, theta: Array, has_extra: bool) -> ClusterScores:
    gradients, *extra = gradients_at(shard, model, theta, has_extra)
    if not isinstance(design := model.paired(shard).design, PairedDesign):
        return scores_of(shard, model, gradients, *extra)
    # A cluster's key may come up many times, so the thresholds' parts are rows of their own.
    blocks = scores_of(shard, model, gradients.sum(axis=1)).blocks
    for part, own in zip(design.dummies, gradients.T, strict=True):
        rows = shard.with_design(Design(len(shard), design.n_terms, (part,)))
        parts = scores_of(rows, model, -own).blocks
        blocks += tuple(replace(block, shares=0.0 * block.shares) for block in parts)
    return ClusterScores(blocks)


def moved_scores(
    sample: Shard, model: Model, start: Array, end: Array, rounding: float, most_noise_rows: int
) -> ClusterScores:
    """A reweighted sample's estimate of how the scores change between two points, and its noise.

    ``rounding`` is the relative error of the scores at the start.
    """
    assert sample.chances is not None
    assert sample.clusters is not None
    changes = gradients_at(sample, model, end)[0] - gradients_at(sample, model, start)[0]
    residuals = by_row(sample.shares(model.total_weight), changes).reshape(len(sample), -1)
    design, stride = sample.design.centred(model.centre), -(-len(sample) // most_noise_rows)
    variances = np.where(sample.chances < 1, 0.0, rounding**2)
    variances[::stride] += stride * (1.0 - sample.chances[::stride])
    noisy, blocks = np.flatnonzero(variances), []
    for crossing, keys in crossings_of(sample.clusters):
        own = ScoreRows(
            keys=keys, crossing=crossing, shares=0.0, design=design, residuals=residuals
        )
        scaled = by_row(np.sqrt(variances[noisy]), residuals[noisy])
        blocks += [own, replace(own.take(noisy), residuals=scaled, is_noise=True)]
    return ClusterScores(tuple(blocks))
