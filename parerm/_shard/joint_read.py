"""One read of a shard for several targets: each one's expansion, and its sample.

Their fits meet here, each from its own sweep. The sums are those of the loop for one target, but
the columns are loaded and multiplied once for all, and no factor is looked up for any row.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from parerm._design import Compiled, as_doubles, padded_probes
from parerm._design.cell_order import CellOrder
from parerm._kernels import LOSS_CODES
from parerm._memory import reused_array
from parerm._shard.expansion import Request
from parerm._shard.model import Model
from parerm._shard.rows import Shard
from parerm._shard.sample import Sampler
from parerm._sharing import is_sharing, once, together
from parerm._typing import Array
from parerm.losses._family import family_of

# Fewer do not repay the sorting of the rows.
_FEWEST_TARGETS = 3

# The loop's totals, the Hessian and the meat, and two products with residuals.
LoopSums = tuple[Array, list[Array], Array]


@dataclass(frozen=True)
class _Target:
    values: Array
    flat_below: float
    sampler: Sampler


def read_jointly(
    shard: Shard, model: Model, request: Request, sampler: Sampler, mean_weight: float
) -> LoopSums | None:
    """The sampler gets its picks. None if this target is to have a sweep of its own."""
    if not is_sharing() or request.hessian == "gram" or not request.meat or sampler.takes_all:
        return None
    common = shard.design.parts, shard.weights, shard.repeats, shard.offset
    purpose = model.loss, model.centre.tobytes(), sampler.kind, shard.position
    own = _Target(shard.target, request.flat_below, sampler)
    sums = together(purpose, common, own, partial(_read, shard, model, mean_weight))
    return sums if sums is None or request.hessian else (sums[0], sums[1][1:], sums[2])


def _read(
    shard: Shard, model: Model, mean_weight: float, targets: Sequence[_Target]
) -> Sequence[LoopSums | None]:
    cells, design, count, first = None, shard.design, len(targets), targets[0].sampler
    if count >= _FEWEST_TARGETS:
        cells = once("cell order", design.parts, lambda: CellOrder.of(design))
    if cells is None:
        return [None] * count
    y = reused_array((count, len(shard)))
    for row, target in zip(y, targets, strict=True):
        row[cells.places] = target.values
    given = shard.weights, shard.repeats, shard.offset, first.lots(shard.position)
    vectors = [None if vector is None else cells.arranged(vector) for vector in given]

    probes = np.stack([padded_probes(target.sampler.probes) for target in targets], axis=1)
    by_cell = cells.coefficients(probes.reshape(design.n_terms, -1)).reshape(
        len(cells), -1, count, 9
    )
    by_cell = by_cell.swapaxes(1, 2)
    # Each target's probes by column, and then its coefficients again, side by side.
    by_cell = np.concatenate([by_cell.reshape(len(cells), count, -1), by_cell[..., 0]], axis=2)
    plans, shown = [], None
    for target, own in zip(targets, probes[..., 1:].swapaxes(0, 1), strict=True):
        # Least squares measures all targets' leverages alike.
        is_own = shown is None or (abs(own - shown) > 1e-9 * abs(own).max(axis=1)[:, None]).any()
        shown = own if is_own else shown
        plans.append([target.flat_below, *target.sampler.rule, is_own])

    size, capacity = len(cells.dense.terms) + 1, 2 * int(max(t.sampler.most_rows for t in targets))
    n_grams = count + (1 if family_of(model.loss).is_quadratic else count)
    grams, products = (
        np.empty((len(cells), n_grams, size * (size + 1) // 2)),
        np.empty((len(cells), count, 2, size)),
    )
    totals, n_picked = np.empty((count, 9)), np.zeros(count, np.int64)
    picked, chances = np.empty((count, capacity), np.int64), np.empty((count, capacity))
    gradients = None if first.gradients is None else reused_array(y.shape)
    Compiled.of(cells.dense, model.centre).expand_targets(
        *map(as_doubles, (by_cell, plans, [1.0 / mean_weight])),
        y,
        *vectors,
        cells.bounds,
        *(gradients, totals, grams, products, n_picked, picked, chances),
        LOSS_CODES[family_of(model.loss).compiled_as],
    )

    matrices, found = cells.matrices(grams), list[LoopSums | None]()
    for k, target in enumerate(targets):
        sampler, (*_, expected, leverage) = target.sampler, totals[k]
        # A piece that would give too many rows has its chances lowered, by the usual sweep.
        if expected > sampler.most_rows or n_picked[k] > capacity:
            found.append(None)
            continue
        rows = cells.rows[picked[k, : n_picked[k]]]
        order = np.argsort(rows)
        sampler.settle(rows[order], chances[k, order], float(leverage))
        if gradients is not None and sampler.gradients is not None:
            gradients[k].take(cells.places, out=sampler.gradients[:, 0], mode="clip")
        hessian, meat = matrices[min(count + k, n_grams - 1)].copy(), matrices[k].copy()
        found.append((totals[k, :7], [hessian, meat], cells.vectors(products[:, k])))
    return found
