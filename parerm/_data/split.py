"""Cut the rows into K shards."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, Literal

import numpy as np
from scipy import sparse

from parerm._columns import Labels
from parerm._data.batch import Batch
from parerm._data.chunks import overlaps
from parerm._engine.runners import InlineRunner
from parerm._engine.tasks import Deferred, Runner, Task
from parerm._random import stream
from parerm._shard.rows import Shard
from parerm._typing import Array

# Evaluating a row's loss costs about as much as this many columns.
_LOSS_CELLS = 8
_MOST_SHARD_CELLS = 32_000_000


@dataclass(frozen=True)
class Layout:
    """How to split. ``for_averaging`` keeps the default K where plain averaging is sound.

    ``may_read_once`` says that the fit may need no sweep after its first read.
    """

    n_shards: int | None
    shuffle: bool
    seed: int
    for_averaging: bool
    cache: bool | Literal["auto"] = "auto"
    may_read_once: bool = False

    @property
    def recuts(self) -> bool:
        """Whether the shards of lazy input are other than its pieces."""
        return self.shuffle or self.n_shards is not None


def count_shards(rows: Shard, layout: Layout) -> int:
    """K for rows in memory. The default depends on their shape alone."""
    if layout.n_shards is not None:
        return min(layout.n_shards, len(rows))
    cells = len(rows) * (rows.design.row_cost + _LOSS_CELLS)
    # A power of two shares out evenly; the root balances a task's cost against its overhead.
    wanted = max(math.sqrt(cells / 1e6), cells / _MOST_SHARD_CELLS, 1.0)
    if layout.for_averaging:
        sound = max(0.5 * math.sqrt(len(rows)) / rows.design.n_terms, 1.0)
        wanted = min(max(wanted, 2.0), sound)
    return min(int(2 ** round(math.log2(wanted))), len(rows))


def split_in_memory(rows: Shard, layout: Layout) -> list[Shard]:
    n_shards = count_shards(rows, layout)
    layout = replace(layout, n_shards=n_shards, shuffle=layout.shuffle and n_shards > 1)
    return split_lazily([rows], [len(rows)], layout, InlineRunner())


def split_lazily(
    pieces: Sequence[Any], lengths: Sequence[int], layout: Layout, runner: Runner
) -> list[Any]:
    """References to the shards, from references to pieces with these numbers of rows.

    Pieces that are batches give batches, whose levels are coded afterwards for each shard.
    """
    pieces = [piece for piece, length in zip(pieces, lengths, strict=True) if length]
    lengths = [length for length in lengths if length]
    n_shards = min(layout.n_shards or len(pieces), sum(lengths))
    if layout.shuffle:
        starts = [0, *accumulate(lengths)]
        dealt = [
            runner.defer(Task(_deal, n_shards, starts[k], layout.seed, k), piece)
            for k, piece in enumerate(pieces)
        ]
        groups = [
            [runner.defer(Task(operator.getitem, k), parts) for parts in dealt]
            for k in range(n_shards)
        ]
    elif layout.n_shards is None:
        groups = [[piece] for piece in pieces]
    else:
        groups = [
            [runner.defer(Task(_take, rows), pieces[k]) for k, rows in run]
            for run in overlaps(lengths, _even_sizes(sum(lengths), n_shards))
        ]
    return [runner.defer(Task(_assemble, k), *group) for k, group in enumerate(groups)]


def read_apart(shards: Sequence[Any], n_pieces: int, layout: Layout) -> float:
    """Let each shard read its own pieces. Gives the share of them that is then read twice.

    Dask would read ahead on all workers and then move the pieces together. Where the rows do not
    fit in memory, it is safer to read twice the piece in which two shards meet.
    """
    if layout.shuffle or len(shards) >= n_pieces or not isinstance(shards[0], Deferred):
        return 0.0
    for shard in shards:
        shard.reads_alone = True
    return sum(len(shard.inputs) for shard in shards) / n_pieces - 1.0


def _even_sizes(n_rows: int, n_shards: int) -> list[int]:
    size, n_larger = divmod(n_rows, n_shards)
    return [size + (k < n_larger) for k in range(n_shards)]


def _take(piece: Shard | Batch, rows: slice) -> Shard | Batch:
    return piece.take(rows)


def _deal(piece: Shard | Batch, n_shards: int, start: int, seed: int, position: int) -> list[Any]:
    """Shuffle the rows and assign them to shards in turn, after ``start`` earlier rows."""
    order = stream(seed, "shuffle", position).permutation(len(piece))
    return [piece.take(np.sort(order[(k - start) % n_shards :: n_shards])) for k in range(n_shards)]


def _assemble(*arguments: Any) -> Shard | Batch:
    *pieces, position = arguments
    if isinstance(pieces[0], Batch):
        return stack_batches(*pieces)
    return replace(Shard.stack(pieces).with_weight(), position=position)


def stack_batches(*batches: Batch) -> Batch:
    first, *others = [batch for batch in batches if len(batch)] or batches[:1]
    if not others:
        return first
    parts = [first, *others]
    numbers = [part.numbers for part in parts]
    return Batch(
        sparse.vstack(numbers, format="csr")
        if sparse.issparse(first.numbers)
        else np.vstack(numbers),
        {name: _labels([part.factors[name] for part in parts]) for name in first.factors},
        {role: _vector([part.vectors[role] for part in parts]) for role in first.vectors},
        tallying=first.tallying,
    )


def _vector(parts: list[Any]) -> Array | Labels:
    # Large whole numbers would merge if they were made floats, to go with another piece's.
    if any(isinstance(part, Labels) for part in parts) or len({p.dtype for p in parts}) > 1:
        return _labels([part if isinstance(part, Labels) else Labels.of(part) for part in parts])
    return np.concatenate(parts)


def _labels(parts: list[Labels]) -> Labels:
    if isinstance(parts[0].values, range):
        return Labels(np.concatenate([part.codes for part in parts]), parts[0].values)
    positions: dict[Any, int] = {}
    codes = [
        np.array([positions.setdefault(v, len(positions)) for v in part.values]).take(part.codes)
        for part in parts
    ]
    return Labels(np.concatenate(codes), list(positions))
