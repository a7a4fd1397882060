"""Batches as some other number of batches. Levels are coded afterwards, for each shard."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse

from parerm._columns import Labels
from parerm._data.batch import Batch
from parerm._data.chunks import overlaps
from parerm._data.split import Layout, dealt_rows, even_sizes
from parerm._engine.tasks import Runner, Task
from parerm._typing import Array


def recut(
    batches: Sequence[Any], lengths: Sequence[int], layout: Layout, runner: Runner
) -> list[Any]:
    """References to the new batches, from references to some with these numbers of rows."""
    n_shards = min(layout.n_shards or len(batches), sum(lengths))
    if layout.shuffle:
        starts = np.cumsum([0, *lengths]).tolist()
        hands = [
            runner.defer(Task(_deal, n_shards, starts[k], layout.seed, k), batch)
            for k, batch in enumerate(batches)
        ]
        picks = (Task(operator.getitem, k) for k in range(n_shards))
        groups = [[runner.defer(pick, hand) for hand in hands] for pick in picks]
    else:
        groups = [
            [runner.defer(Task(Batch.take, rows), batches[k]) for k, rows in run]
            for run in overlaps(lengths, even_sizes(sum(lengths), n_shards))
        ]
    return [runner.defer(Task(_stacked), *group) for group in groups]


def _deal(batch: Batch, n_shards: int, start: int, seed: int, position: int) -> list[Batch]:
    return [batch.take(rows) for rows in dealt_rows(len(batch), n_shards, start, seed, position)]


def _stacked(*batches: Batch) -> Batch:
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
    )


def _vector(parts: list[Any]) -> Array | Labels:
    # Large whole numbers would merge if they were made floats, to go with another piece's.
    if any(isinstance(part, Labels) for part in parts) or len({p.dtype for p in parts}) > 1:
        return _labels([part if isinstance(part, Labels) else Labels.of(part) for part in parts])
    return np.concatenate(parts)


def _labels(parts: list[Labels]) -> Labels:
    positions: dict[Any, int] = {}
    codes = [
        np.array([positions.setdefault(v, len(positions)) for v in part.values]).take(part.codes)
        for part in parts
    ]
    return Labels(np.concatenate(codes), list(positions))
