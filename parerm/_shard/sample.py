"""A reweighted random sample of a shard's rows, for the pilot fit."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from parerm._design import Codes, Dense, Design, Part
from parerm._random import stream
from parerm._shard.backends import Backend
from parerm._shard.folds import Folds
from parerm._shard.leverage import Picks
from parerm._shard.moments import Moments
from parerm._shard.rows import Shard
from parerm._typing import Array

# Vectors of this length stay in the cache.
_RUN_ROWS = 65_536


@dataclass(frozen=True)
class Draw:
    """How to sample: in equal parts by weight, by the target's rarity and by the row's norm.

    Taking every n-th row would miss rare labels, levels and columns.

    Attributes
    ----------
    size : the expected number of rows from all shards
    dense_norms : whether the dense columns count in the norm, which costs a sweep
    folds : those to record for the sampled rows
    """

    size: float
    moments: Moments
    dense_norms: bool
    seed: int
    backend: Backend
    folds: Folds | None = None


def draw_rows(shard: Shard, draw: Draw) -> Shard:
    shard = shard if draw.folds is None else draw.folds.assigned(shard)
    picks = pick_rows(shard, draw)
    return shard.take(picks.rows).drawn_with(picks.chances)


def pick_rows(shard: Shard, draw: Draw) -> Picks:
    parts = [p for p in shard.design.parts if draw.dense_norms or not isinstance(p, Dense)]
    norms = _row_norms(shard, parts, draw.moments, draw.backend) if parts else None
    random = stream(draw.seed, "pilot", shard.position)
    picks, chances = [np.empty(0, dtype=np.intp)], [np.empty(0)]
    for start in range(0, len(shard), _RUN_ROWS):
        run = slice(start, start + _RUN_ROWS)
        y = shard.target[run]
        weights, own_norms = (None if v is None else v[run] for v in (shard.weights, norms))
        # Rows are first thinned by a bound on their chances, so that few need one of their own.
        bound = _greatest_chance(y, weights, own_norms, draw)
        rows = _thinned(random, len(y), bound)
        weights, own_norms = (None if v is None else v[rows] for v in (weights, own_norms))
        chance = _chances(y[rows], weights, own_norms, draw)
        picked = np.flatnonzero(bound * random.random(len(chance)) < chance)
        picks.append(start + rows[picked])
        chances.append(chance[picked])
    return Picks(np.concatenate(picks), np.minimum(np.concatenate(chances), 1.0))


def _thinned(random: np.random.Generator, n_rows: int, chance: float) -> Array:
    """The rows that each come up with this chance."""
    if chance == 1:
        return np.arange(n_rows)
    count = random.binomial(n_rows, chance)
    return np.sort(random.choice(n_rows, count, replace=False, shuffle=False))


def _greatest_chance(y: Array, weights: Array | None, norms: Array | None, draw: Draw) -> float:
    """A bound on the rows' chances, or 1 where thinning by it would save nothing."""
    ends = np.array([y.min(), y.max()])
    if draw.moments.target.mean.ndim:
        ends = np.flatnonzero(draw.moments.target.mean)
    weights, norms = (None if v is None else v.max() for v in (weights, norms))
    bound = _chances(ends, weights, norms, draw).max()
    return float(bound) if 0 < bound < 0.1 else 1.0


def _chances(y: Array, weights: Array | None, norms: Array | None, draw: Draw) -> Array:
    target = draw.moments.target
    scores = []
    if target.mean.ndim:
        scores.append(1.0 / (len(target.mean) * target.mean.take(y.astype(np.intp))))
    elif target.variance > 0:
        scores.append(np.square(y - target.mean) / target.variance)
    if norms is not None:
        scores.append(norms)
    chance = np.ones(len(y))
    for score in scores:
        chance += score
    chance *= draw.size / (len(scores) + 1) / draw.moments.weight
    if weights is not None:
        chance *= weights
    return chance


def _row_norms(shard: Shard, parts: list[Part], moments: Moments, backend: Backend) -> Array:
    """Each row's squared standardised norm, scaled to a mean of 1 over all rows."""
    centre = np.where(moments.is_dense, moments.terms.mean, 0.0)
    square = np.square(moments.terms.rms(centre))
    inverse = np.divide(1.0, square, out=np.zeros_like(square), where=square > 0)
    inverse[0] = 0.0
    total = sum(int(np.count_nonzero(inverse[part.terms])) for part in parts)
    for part in parts:
        # A rare baseline matters as much as any other rare level.
        baseline = 1.0 - moments.terms.mean[part.terms].sum() if isinstance(part, Codes) else 0.0
        if baseline > 1e-12:
            inverse[0] += 1.0 / baseline
            inverse[part.terms] -= 1.0 / baseline
            total += 1
    chosen = Shard(Design(len(shard), shard.design.n_terms, tuple(parts)), shard.target)
    scratch = chosen.design.scratch()
    blocks = backend.moment_blocks(chosen, centre)
    norms = [block.design.square_matvec(inverse, scratch) for block in blocks]
    return np.asarray(np.maximum(np.concatenate([np.empty(0), *norms]) / max(total, 1), 0.0))


def represents(sample: Shard, moments: Moments) -> bool:
    """Whether many rows of the sample carry each dense column's variance, and all of it."""
    if sample.design.dense is None:
        return True
    dense = Shard(
        replace(sample.design, parts=(sample.design.dense,)), sample.target, sample.weights
    )
    second, fourth = np.zeros((2, sample.design.n_terms))
    scratch, weight = dense.design.scratch(), sample.weight
    with np.errstate(over="ignore", invalid="ignore"):
        for block in dense.blocks(moments.terms.mean, to_copy=True):
            shares, squares = block.shares(weight), block.design.squared(scratch)
            second += squares.rmatvec(shares)
            fourth += squares.squared(scratch).rmatvec(shares**2)
        varies = moments.is_dense & (moments.terms.variance > 0)
        ratio = second[varies] / moments.terms.variance[varies]
        n_carrying = second[varies] ** 2 / fourth[varies]
    return bool(((ratio > 0.75) & (ratio < 1.33) & (n_carrying > 0.02 * len(sample))).all())
