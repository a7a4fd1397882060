"""Which rows lie so near the loss's kink that a step might take them across it.

A step ``root @ u`` moves a row's predictor by at most ``|root' x| |u|``. So while ``|u| <= 1``, a
row that is further than ``|root' x|`` from its kink stays on one linear part of the loss.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import special

from parerm._design import Basis, Codes, Design
from parerm._memory import reused_array
from parerm._random import stream
from parerm._shard.expansion import Expansion, Request
from parerm._shard.grams import expand
from parerm._shard.model import Model
from parerm._shard.rows import Shard
from parerm._shard.sample import Extremes, Picks
from parerm._typing import Array
from parerm.losses._kinked import WithTies

_RUN_CELLS = 200_000
_FEWEST_RUN_ROWS = 256
_TINY = 1e-150
_WINDOWS = np.append(4.0 ** -np.arange(6), 0.0)


def sums_in(basis: Basis) -> Request:
    return Request(basis=basis, hessian=None)


@dataclass(frozen=True, kw_only=True)
class Screen:
    """One read: the loss's sums at ``theta``, the rows near the kink, and a sample of the others.

    Attributes
    ----------
    model : whose loss is a ``WithTies``
    root : as above. None keeps every row.
    window : rows this near the kink are kept too, since they show the density there
    share : of the other rows, to be drawn by weight and by ``|root' x|``
    typical : the mean of a row's weight times ``|root' x|**2``
    tie_root : where rows at the kink are too many to keep, one's chance is its weight times
        ``|tie_root' x|**2``
    tie_sides : coefficients whose logistic curve says how far such a row counts as above the kink
    most_share : of a shard's rows, that may be kept
    """

    model: Model
    theta: Array
    request: Request
    root: Array | None = None
    window: float = 0.0
    share: float = 1.0
    typical: float = 1.0
    tie_root: Array | None = None
    tie_sides: Array | None = None
    most_share: float = 1.0
    seed: int = 0

    @property
    def loss(self) -> WithTies:
        assert isinstance(self.model.loss, WithTies)
        return self.model.loss

    @property
    def basis(self) -> Basis:
        return self.request.basis

    def most_rows(self, n_rows: int) -> float:
        return self.most_share * n_rows + 20.0

    def read(self, shard: Shard) -> tuple[Expansion, Picks, Array]:
        """The last has two rows: what ``tie_sides`` adds to the gradient of the tied rows that are
        not kept, and that less the sample's estimate of it.
        """
        sums = expand(shard, self.model, self.theta, self.request)
        tilts = np.zeros((2, len(self.theta)))
        if self.root is None:
            return sums, Picks(np.arange(len(shard)), np.ones(len(shard))), tilts
        gaps, reaches = self._squares(shard, self.root)
        tied = np.flatnonzero(gaps <= max(self.loss.width, _TINY) ** 2)
        np.maximum(gaps, _TINY**2, out=gaps)
        with np.errstate(over="ignore"):
            chances = self._chances(shard, gaps, reaches, tied)
            lots = stream(self.seed, "screen", shard.position).random(out=reused_array(gaps.shape))
            rows = np.flatnonzero(lots < chances)
            nearness = np.divide(reaches, gaps, out=reaches)
        nearness[rows[chances[rows] == 1]] = 0.0
        if self.tie_sides is not None and len(tied):
            is_kept = lots[tied] < chances[tied]
            counts = np.column_stack([~is_kept, 1.0 - is_kept / chances[tied]])
            tilts = self._tilts(shard.take(tied), self.tie_sides, counts)
        extremes = Extremes(min(float(nearness.max(initial=0.0)), 1.0 / _TINY))
        return sums, Picks(rows, chances[rows], extremes), tilts

    def _squares(self, shard: Shard, root: Array) -> tuple[Array, Array]:
        """Of each row's gap, and of the most that a step can change it."""
        (gaps, reaches), start = reused_array((2, len(shard))), 0
        for rows in shard.runs(_run_rows(shard.design, self.basis), self.model.centre):
            own, start = slice(start, start + len(rows)), start + len(rows)
            np.square(self.loss.gaps(rows.target, rows.predictor(self.theta)), out=gaps[own])
            reaches[own] = squared_reaches(rows.design, root, self.basis)
        return gaps, reaches

    def _chances(self, shard: Shard, gaps: Array, reaches: Array, tied: Array) -> Array:
        """They fall with the fourth power of the gap. A shard with too many narrows the window."""
        sizes, chances, clipped = reused_array((3, len(shard)))
        np.multiply(reaches, 0.5 / self.typical, out=sizes)
        if shard.weights is not None:
            sizes *= shard.weights
        sizes += 0.5
        most = self.most_rows(len(shard))
        of_tied = _at_most(self._tie_chances(shard.take(tied), sizes[tied]), 0.5 * most)
        most -= of_tied.sum()
        for window in self.window * _WINDOWS:
            np.add(reaches, window**2, out=chances)
            chances /= gaps
            np.square(chances, out=chances)
            chances += np.multiply(sizes, self.share, out=clipped)
            chances[tied] = 0.0
            if np.fmin(chances, 1.0, out=clipped).sum() <= most:
                break
        else:
            # Within the screen they then fall with the gap, so that the nearest rows stay certain.
            chances = np.fmin(chances, np.fmin(chances**0.25, most))
            clipped = _at_most(chances * np.maximum(sizes, 1.0), most)
        clipped[tied] = of_tied
        return np.asarray(clipped)

    def _tie_chances(self, tied: Shard, sizes: Array) -> Array:
        if self.tie_root is None or not len(tied):
            return np.minimum(2.0 * sizes, 1e6)
        runs = tied.runs(_run_rows(tied.design, self.basis), self.model.centre)
        squares = [squared_reaches(rows.design, self.tie_root, self.basis) for rows in runs]
        return np.asarray(np.clip(np.concatenate(squares) * tied.shares(1.0), _TINY, 1e6))

    def _tilts(self, tied: Shard, sides: Array, counts: Array) -> Array:
        design = tied.design.centred(self.model.centre)
        tilts = tied.shares(self.model.total_weight) * (special.expit(design.matvec(sides)) - 0.5)
        return np.array([self.basis.project(design.rmatvec(own * tilts)) for own in counts.T])


def _at_most(chances: Array, most: float) -> Array:
    """Lowered alike, until no more than so many rows are expected."""
    while (expected := (clipped := np.fmin(chances, 1.0)).sum()) > most:
        chances = chances * (0.9 * most / expected)
    return np.asarray(clipped)


def _is_coded(design: Design, basis: Basis) -> bool:
    """Whether most terms are factors' zeros, and a Gram matrix's rounding does no harm."""
    are_codes = all(isinstance(part, Codes) for part in design.without_dense().parts)
    return are_codes and design.n_terms > 2 * design.row_cost + 1 and not len(basis.replaced)


def _run_rows(design: Design, basis: Basis) -> int:
    if _is_coded(design, basis):
        return max(design.block_rows, design.n_terms**2 // 20)
    return max(_RUN_CELLS // design.n_terms, _FEWEST_RUN_ROWS)


def squared_reaches(design: Design, root: Array, basis: Basis) -> Array:
    """``|root' x|**2`` of each centred row, or a little more."""
    if _is_coded(design, basis):
        return np.abs(design.quadratic(np.dot(root, root.T))) * (1.0 + 1e-6)
    moves = design.matvec(root)
    return np.asarray(np.einsum("ij,ij->i", moves, moves))
