"""A sample of the rows on which a quadratic expansion is likeliest to be wrong."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from parerm._random import stream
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
        terms = np.minimum(draw._terms(rows, model)[0] * rows.chances, 1e100)
        rate, wanted = 1.0 / (float(boost @ terms) or 1.0), min(size, 0.9 * boost.sum())
        for _ in range(8):
            rate *= wanted / (float(boost @ np.minimum(rate * terms, 1.0)) or wanted)
        return replace(draw, rate=(1.0 - _EVEN_SHARE) * rate)

    def _terms(self, shard: Shard, model: Model) -> Array:
        """Each row's third-order term, and below it its leverage."""
        q, means = model.n_outputs, self.means
        probes = self.probes if model.centre_rows else model.uncentred(self.probes)
        probes = model.by_term(probes)
        per_slope = means.curvature / (np.sqrt(means.slope_square) or 1.0)
        found, start = np.empty((2, len(shard))), 0
        with np.errstate(over="ignore", invalid="ignore"):
            for block in shard.runs(4096, model.sweep_centre):
                term, leverage = found[:, start : (start := start + len(block))]
                products = block.design.matvec(probes).reshape(len(block), q, -1)
                eta = products[:, :, 0].copy() if q > 1 else products[:, 0, 0].copy()
                if block.offset is not None:
                    eta += block.offset
                np.einsum("ijk,ijk->i", products[:, :, 1:], products[:, :, 1:], out=leverage)
                _, slopes, curvatures = model.derivatives(block.target, eta, order=2)
                sizes = own_curvatures(curvatures) + 0.25 * per_slope * np.abs(slopes)
                term[:] = (sizes if q == 1 else sizes.mean(axis=1)) + 0.25 * means.curvature
                term *= leverage * np.sqrt(leverage)
        if shard.weights is not None:
            found[0] *= shard.weights
        return np.nan_to_num(found, copy=False, nan=np.inf, posinf=np.inf)

    def most_rows(self, n_rows: int) -> float:
        return _MOST_EXCESS * self.share * n_rows + 20.0

    def pick(self, shard: Shard, position: int, model: Model) -> Picks:
        if self.share >= 1:
            return Picks(np.arange(len(shard)), np.ones(len(shard)))
        terms, leverages = self._terms(shard, model)
        rate, even = self.rate, _EVEN_SHARE * self.share
        for _ in range(8):
            chances = np.minimum(rate * terms + even, 1.0)
            if chances.sum() <= self.most_rows(len(shard)):
                break
            rate *= 0.5 * self.most_rows(len(shard)) / chances.sum()
        rows = np.flatnonzero(stream(self.seed, "leverage", position).random(len(shard)) < chances)
        return Picks(rows, chances[rows], float(leverages.max(where=chances < 1, initial=0.0)))
