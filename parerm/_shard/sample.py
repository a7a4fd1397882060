"""Reweighted random samples of a shard's rows.

One is for the pilot fit. The other has the rows on which a quadratic is likeliest to be wrong.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from parerm._design import Codes, Dense, Design, Part
from parerm._memory import reused_array
from parerm._random import stream
from parerm._shard.folds import Folds
from parerm._shard.model import Backend, Model
from parerm._shard.moments import Moments
from parerm._shard.rows import Shard
from parerm._shard.sums import RowMeans, own_curvatures
from parerm._typing import Array

# Vectors of this length stay in the cache.
_RUN_ROWS = 65_536
# A row's leverage is estimated along this many random directions, so no extreme row can hide.
_N_PROBES = 8
_EVEN_SHARE = 0.15
# A shard unlike those that set the chances may give this many times its share of the sample.
_MOST_EXCESS = 4.0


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
    if draw.moments.by_class is not None:
        ends = np.flatnonzero(draw.moments.by_class)
    weights, norms = (None if v is None else v.max() for v in (weights, norms))
    bound = _chances(ends, weights, norms, draw).max()
    return float(bound) if 0 < bound < 0.1 else 1.0


def _chances(y: Array, weights: Array | None, norms: Array | None, draw: Draw) -> Array:
    target = draw.moments.target
    scores = []
    if (shares := draw.moments.by_class) is not None:
        scores.append(1.0 / (len(shares) * shares.take(y.astype(np.intp))))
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


@dataclass(frozen=True)
class Extremes:
    """The greatest values among the rows that were not certain to be drawn."""

    leverage: float = 0.0
    term_per_chance: float = 0.0

    def __add__(self, other: Extremes) -> Extremes:
        return Extremes(*map(max, vars(self).values(), vars(other).values()))


@dataclass(frozen=True)
class Picks:
    """Some rows by position, with their chances."""

    rows: Array
    chances: Array
    extremes: Extremes = Extremes()


def _size_rule(means: RowMeans) -> tuple[float, float]:
    """A row's size is its curvature, plus the first number times its gradient, plus the second."""
    least = 0.25 * means.curvature
    return least / (np.sqrt(means.slope_square) or 1.0), least


def row_sizes(gradients: Array, curvatures: Array, means: RowMeans) -> Array:
    gradient_factor, least_size = _size_rule(means)
    sizes = np.abs(gradients)
    sizes *= gradient_factor
    sizes += curvatures + least_size
    return np.asarray(sizes if sizes.ndim == 1 else sizes.mean(axis=1))


@dataclass(frozen=True)
class LeverageDraw:
    """Chances that follow a row's third-order term: curvature times leverage to the power 1.5.

    A flat row, or one with a large gradient, counts as having some curvature. So the rows of
    greatest norm, weight and gradient are certain.

    Attributes
    ----------
    probes : ``theta``, and then the directions along which leverage is measured, as columns
    share : of all rows, to be drawn
    rate : the chance for each unit of that term
    """

    probes: Array
    means: RowMeans
    share: float
    seed: int
    rate: float = 1.0

    @classmethod
    def tuned(
        cls,
        model: Model,
        theta: Array,
        whitener: Array,
        means: RowMeans,
        rows: Shard,
        size: float,
        seed: int,
    ) -> Self:
        """For about ``size`` rows, judging by a reweighted sample of all."""
        if (width := whitener.shape[1]) > _N_PROBES:
            mixing = stream(seed, "probes").standard_normal((width, _N_PROBES))
            # A rare level lies close to one axis, so each axis keeps its length.
            whitener = whitener @ (mixing / np.linalg.norm(mixing, axis=1, keepdims=True))
        assert rows.chances is not None
        boost = 1.0 / rows.chances
        draw = cls(np.column_stack([theta, whitener]), means, size / boost.sum(), seed)
        if draw.share >= 1:
            return draw
        sampler = Sampler(draw, model, len(rows))
        with np.errstate(over="ignore", invalid="ignore"):
            for block in map(model.paired, model.backend.gram_blocks(rows, model.centre)):
                eta = sampler.predictor(block, model.backend)
                _, gradients, curvatures = model.derivatives(block.target, eta, order=2)
                sampler.note(block, gradients, own_curvatures(curvatures))
        terms = np.fmin(sampler.terms * rows.chances, 1e100)
        rate, wanted = 1.0 / (float(boost @ terms) or 1.0), min(size, 0.9 * boost.sum())
        for _ in range(8):
            rate *= wanted / (float(boost @ np.minimum(rate * terms, 1.0)) or wanted)
        return replace(draw, rate=(1.0 - _EVEN_SHARE) * rate)

    def most_rows(self, n_rows: int) -> float:
        return _MOST_EXCESS * self.share * n_rows + 20.0


class Sampler:
    """One shard's draw. It is shown the centred blocks in order, and then picks from them all.

    Attributes
    ----------
    gradients : each row's derivative of the loss in its predictor, which clusters' scores need
    """

    def __init__(
        self, draw: LeverageDraw, model: Model, n_rows: int, keeps_gradients: bool = False
    ) -> None:
        self._draw, self._n_outputs = draw, model.n_predictors
        self.probes = model.by_term(draw.probes)
        self.terms, self._leverages = reused_array((2, n_rows))
        self.gradients = reused_array((n_rows, model.n_outputs)) if keeps_gradients else None
        self._rows = slice(0, 0)
        self._settled: Picks | None = None
        self.gradient_factor, self.least_size = _size_rule(draw.means)

    def next_rows(self, count: int) -> tuple[Array, Array, Array | None]:
        """Where to write the next block's terms, leverages and gradients."""
        self._rows = slice(self._rows.stop, self._rows.stop + count)
        gradients = None if self.gradients is None else self.gradients[self._rows]
        return self.terms[self._rows], self._leverages[self._rows], gradients

    def predictor(self, block: Shard, backend: Backend) -> Array:
        _, leverages, _ = self.next_rows(len(block))
        eta, leverages[:] = backend.probe(block.design, self.probes, self._n_outputs)
        return eta if block.offset is None else eta + block.offset

    def note(self, block: Shard, gradients: Array, curvatures: Array) -> None:
        leverages = self._leverages[self._rows]
        if self.gradients is not None:
            self.gradients[self._rows] = gradients.reshape(len(block), -1)
        terms = np.sqrt(leverages, out=self.terms[self._rows])
        terms *= leverages * row_sizes(gradients, curvatures, self._draw.means)
        if block.weights is not None:
            terms *= block.weights

    @property
    def takes_all(self) -> bool:
        return self._draw.share >= 1

    @property
    def most_rows(self) -> float:
        return self._draw.most_rows(len(self.terms))

    @property
    def kind(self) -> tuple[int, bool]:
        """Those of one kind draw the same lots, and keep the same."""
        return self._draw.seed, self.gradients is None

    @property
    def rule(self) -> tuple[float, ...]:
        """The numbers that give a row's size, and from its term its chance."""
        draw = self._draw
        return self.gradient_factor, self.least_size, draw.rate, _EVEN_SHARE * draw.share

    def lots(self, position: int) -> Array:
        random = stream(self._draw.seed, "leverage", position)
        return random.random(out=reused_array(self.terms.shape))

    def settle(self, rows: Array, chances: Array, leverage: float) -> None:
        """With picks that were made by its ``rule``, in place of being shown the rows."""
        extremes = Extremes(leverage, 1.0 / max(self._draw.rate, 1e-300))
        self._settled = Picks(
            rows, chances, extremes if len(rows) < len(self.terms) else Extremes()
        )

    def picks(self, position: int) -> Picks:
        if self._settled is not None:
            return self._settled
        draw, n_rows = self._draw, len(self.terms)
        if draw.share >= 1:
            return Picks(np.arange(n_rows), np.ones(n_rows))
        rate, chances = draw.rate, reused_array((n_rows,))
        for _ in range(8):
            with np.errstate(over="ignore", invalid="ignore"):
                np.multiply(self.terms, rate, out=chances)
            chances += _EVEN_SHARE * draw.share
            # A term that is not finite gives a chance of 1.
            if (expected := np.fmin(chances, 1.0, out=chances).sum()) <= draw.most_rows(n_rows):
                break
            rate *= 0.5 * draw.most_rows(n_rows) / expected
        rows = np.flatnonzero(self.lots(position) < chances)
        self._leverages[rows[chances[rows] == 1]] = 0.0
        # The cap may have lowered the rate, and the fit's certificate must know of that.
        extremes = Extremes(float(self._leverages.max(initial=0.0)), 1.0 / max(rate, 1e-300))
        return Picks(rows, chances[rows], extremes if len(rows) < n_rows else Extremes())
