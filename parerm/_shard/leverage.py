"""A sample of the rows on which a quadratic expansion is likeliest to be wrong."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from parerm._memory import reused_array
from parerm._random import stream
from parerm._shard.backends import Backend
from parerm._shard.model import Model
from parerm._shard.rows import Shard
from parerm._shard.sums import RowMeans, own_curvatures
from parerm._typing import Array

# A row's leverage is estimated along this many random directions, so no extreme row can hide.
_N_PROBES = 8
_EVEN_SHARE = 0.15
# A shard unlike those that set the chances may give this many times its share of the sample.
_MOST_EXCESS = 4.0


@dataclass(frozen=True)
class Picks:
    """Some rows by position, with their chances.

    Attributes
    ----------
    most_leverage : the greatest among the rows that were not certain to be picked
    """

    rows: Array
    chances: Array
    most_leverage: float = 0.0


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
            whitener = whitener @ (mixing / np.sqrt(_N_PROBES))
        assert rows.chances is not None
        boost = 1.0 / rows.chances
        draw = cls(np.column_stack([theta, whitener]), means, size / boost.sum(), seed)
        sampler = Sampler(draw, model, len(rows))
        with np.errstate(over="ignore", invalid="ignore"):
            for block in model.backend.gram_blocks(rows, model.centre):
                eta = sampler.predictor(block, model.backend)
                _, slopes, curvatures = model.derivatives(block.target, eta, order=2)
                sampler.note(block, slopes, own_curvatures(curvatures))
        terms = np.fmin(sampler.terms * rows.chances, 1e100)
        rate, wanted = 1.0 / (float(boost @ terms) or 1.0), min(size, 0.9 * boost.sum())
        for _ in range(8):
            rate *= wanted / (float(boost @ np.minimum(rate * terms, 1.0)) or wanted)
        return replace(draw, rate=(1.0 - _EVEN_SHARE) * rate)

    def most_rows(self, n_rows: int) -> float:
        return _MOST_EXCESS * self.share * n_rows + 20.0


class Sampler:
    """One shard's draw. It is shown the centred blocks in order, and then picks from them all."""

    def __init__(self, draw: LeverageDraw, model: Model, n_rows: int) -> None:
        self._draw, self._n_outputs = draw, model.n_outputs
        self.probes = model.by_term(draw.probes)
        self.terms, self._leverages = reused_array((2, n_rows))
        self._rows = slice(0, 0)
        # A row's size is its curvature, plus this much of its slope, plus the least size.
        self.least_size = 0.25 * draw.means.curvature
        self.slope_factor = self.least_size / (np.sqrt(draw.means.slope_square) or 1.0)

    def next_rows(self, count: int) -> tuple[Array, Array]:
        """Where to write the next block's terms and leverages."""
        self._rows = slice(self._rows.stop, self._rows.stop + count)
        return self.terms[self._rows], self._leverages[self._rows]

    def predictor(self, block: Shard, backend: Backend) -> Array:
        _, leverages = self.next_rows(len(block))
        eta, leverages[:] = backend.probe(block.design, self.probes, self._n_outputs)
        return eta if block.offset is None else eta + block.offset

    def note(self, block: Shard, slopes: Array, curvatures: Array) -> None:
        leverages = self._leverages[self._rows]
        sizes = np.abs(slopes)
        sizes *= self.slope_factor
        sizes += curvatures + self.least_size
        terms = np.sqrt(leverages, out=self.terms[self._rows])
        terms *= leverages * (sizes if sizes.ndim == 1 else sizes.mean(axis=1))
        if block.weights is not None:
            terms *= block.weights

    def picks(self, position: int) -> Picks:
        draw, n_rows = self._draw, len(self.terms)
        if draw.share >= 1:
            return Picks(np.arange(n_rows), np.ones(n_rows))
        rate, (chances, lots) = draw.rate, reused_array((2, n_rows))
        for _ in range(8):
            with np.errstate(over="ignore", invalid="ignore"):
                np.multiply(self.terms, rate, out=chances)
            chances += _EVEN_SHARE * draw.share
            # A term that is not finite gives a chance of 1.
            if (expected := np.fmin(chances, 1.0, out=chances).sum()) <= draw.most_rows(n_rows):
                break
            rate *= 0.5 * draw.most_rows(n_rows) / expected
        rows = np.flatnonzero(stream(draw.seed, "leverage", position).random(out=lots) < chances)
        self._leverages[rows[chances[rows] == 1]] = 0.0
        return Picks(rows, chances[rows], float(self._leverages.max(initial=0.0)))
