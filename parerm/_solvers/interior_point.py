"""Mehrotra's interior point method, for a quadratic plus kinked terms.

A term with the gap e adds ``weight * max(side - level) * e`` over sides from 0 to 1. The method
writes e as ``above - below``, and splits the weight as ``high + low`` with the side
``high / weight``. It then takes both ``above * low`` and ``below * high`` to 0.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.linalg import lapack

from parerm._sandwich import factorise
from parerm._shard.columns import Columns
from parerm._typing import Array

_MOST_STEPS = 200
_TO_BOUNDARY = 0.9995
# The barrier at which to stop, beside the usual gap there and at the start.
_FINE, _FINEST = 1e-11, 1e-15
# What may be left of the gradient, beside the size of its terms.
_FEASIBLE = 1e-10
_PROBED_ROWS = 200
# A step this short has met kinks that the barrier has become too weak to see past.
_BLOCKED = 0.3


@dataclass(frozen=True)
class Kinks:
    """Kinked terms, with their gaps at a step of 0."""

    gaps: Array
    levels: Array
    weights: Array

    def __add__(self, other: Kinks) -> Kinks:
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return Kinks(*map(np.concatenate, pairs))

    def change(self, moves: Array) -> float:
        """Of their sum. Taken term by term, so that a huge gap costs the others no digits."""
        gaps, levels = self.gaps, self.levels
        crossed = np.abs(gaps + moves) * ((gaps > 0) != (gaps + moves > 0))
        return float(np.dot(self.weights, ((gaps > 0) - levels) * moves + crossed))


@dataclass(frozen=True)
class Optimum:
    """A step in the basis's coordinates.

    Attributes
    ----------
    change, noise : of the objective, and how far that may be from its least
    sides : of the rows, which are 0 or 1 unless a row is at its kink
    is_tied : the terms whose gaps it all but closes: the rows', and then the coefficients'
    """

    step: Array
    change: float
    noise: float
    sides: Array
    is_tied: Array
    is_solved: bool


@dataclass(frozen=True, kw_only=True)
class Program:
    """Minimise ``gradient' s + s' hessian s / 2`` plus the kinked terms, over steps s.

    Attributes
    ----------
    of_rows : a term for each row of the columns
    of_coefficients : terms whose gaps move with one coefficient each, times its size
    positions, sizes : those coefficients, and the usual size of each one's column
    scales : likewise, of each coordinate's column
    """

    columns: Columns
    gradient: Array
    hessian: Array
    of_rows: Kinks
    of_coefficients: Kinks
    positions: Array
    sizes: Array
    scales: Array

    def solve(self) -> Optimum:
        kinks, n_rows = self.of_rows + self.of_coefficients, len(self.of_rows.gaps)
        path = _CentralPath(self, kinks)
        is_solved, sides = path.follow(), path.high[:n_rows] / self.of_rows.weights
        return Optimum(
            path.step, self.change(path.step), path.noise, sides, path.is_tied, is_solved
        )

    def change(self, step: Array) -> float:
        smooth = np.dot(self.gradient + 0.5 * self.hessian @ step, step)
        return float(smooth) + (self.of_rows + self.of_coefficients).change(self.times(step))

    def closer(self, is_tied: Array) -> Callable[[Array], Array]:
        """From all terms' gaps, the shortest step that closes those of the tied ones."""
        weights = is_tied.astype(np.float64)
        values, vectors = np.linalg.eigh(self.gram(weights) / np.outer(self.scales, self.scales))
        is_fixed = values > 1e-12 * values.max(initial=0.0)
        root = vectors[:, is_fixed] / np.sqrt(values[is_fixed]) / self.scales[:, None]
        return lambda gaps: -root @ (self.transposed(weights * gaps) @ root)

    def times(self, step: Array) -> Array:
        own = self.columns.basis.expand(step)[self.positions] * self.sizes
        return np.concatenate([self.columns.times(step), own])

    def transposed(self, values: Array) -> Array:
        basis, n_rows = self.columns.basis, len(self.of_rows.gaps)
        own = basis.project(self._by_coefficient(values[n_rows:] * self.sizes))[basis.free]
        return np.asarray(self.columns.transposed(values[:n_rows]) + own)

    def gram(self, weights: Array) -> Array:
        n_rows = len(self.of_rows.gaps)
        own = self._by_coefficient(weights[n_rows:] * self.sizes**2)
        return self.columns.gram(weights[:n_rows], own)

    def _by_coefficient(self, values: Array) -> Array:
        return np.bincount(self.positions, values, len(self.columns.basis.free)).astype(np.float64)


class _CentralPath:
    """A light term has a lighter barrier, so that it is resolved almost as well as any."""

    def __init__(self, program: Program, kinks: Kinks) -> None:
        self._program, self._n_rows = program, len(program.of_rows.gaps)
        usual = program.of_rows.weights.mean() if self._n_rows else 1.0
        self._counts = np.sqrt(usual * np.minimum(kinks.weights, usual))
        self._weights, self._total = kinks.weights, 2.0 * self._counts.sum()
        self._constant = program.gradient - program.transposed(kinks.weights * kinks.levels)
        self._scale = _usual(np.abs(kinks.gaps[: self._n_rows])) or _usual(np.abs(kinks.gaps)) or 1
        self.step = np.zeros(len(program.gradient))
        self.above, self.below, self.low, self.high = self._centred(kinks.gaps, self._scale / 4.0)

    def _centred(self, gaps: Array, barrier: float) -> tuple[Array, Array, Array, Array]:
        """The path's ``above``, ``below``, ``low`` and ``high`` at these gaps."""
        barriers, sizes = barrier * self._counts, np.abs(gaps)
        smoothing = barriers / self._weights
        square = 4.0 * np.square(smoothing)
        smaller = smoothing + 0.5 * square / (np.sqrt(np.square(sizes) + square) + sizes)
        above, below = smaller + np.maximum(gaps, 0.0), smaller - np.minimum(gaps, 0.0)
        return above, below, barriers / above, barriers / below

    def _gradient(self, step: Array, high: Array) -> Array:
        program = self._program
        return np.asarray(self._constant + program.hessian @ step + program.transposed(high))

    @property
    def _barrier(self) -> float:
        return float((np.dot(self.above, self.low) + np.dot(self.below, self.high)) / self._total)

    @property
    def _usual_gap(self) -> float:
        probed = slice(0, self._n_rows, max(self._n_rows // _PROBED_ROWS, 1))
        return max(_usual(self.above[probed] + self.below[probed]), _FINEST / _FINE * self._scale)

    @property
    def noise(self) -> float:
        """In the objective."""
        return float(self._total * (self._barrier + _FINEST * self._scale))

    @property
    def is_tied(self) -> Array:
        inside = np.minimum(self.low, self.high) / self._counts
        return np.asarray(self.above + self.below < self._usual_gap * 1e-2 * inside)

    def follow(self) -> bool:
        """Whether it came to its end."""
        program, n_fine = self._program, 0
        if not len(self.step):
            return True
        most_left = _FEASIBLE * program.scales * max(program.of_rows.weights.sum(), 1e-3)
        for _ in range(_MOST_STEPS):
            left = self._gradient(self.step, self.high)
            if (barrier := self._barrier) <= _FINE * self._usual_gap:
                # Each further step only magnifies the rounding of the last.
                n_fine += 1
                is_feasible = bool((np.abs(left) <= most_left * 100.0**n_fine).all())
                if is_feasible or n_fine == 2:
                    return is_feasible
            self._advance(left, barrier)
        return False

    def _advance(self, left: Array, barrier: float) -> None:
        program, above, below, low, high = (
            self._program,
            self.above,
            self.below,
            self.low,
            self.high,
        )
        by_low, by_high = above / low, below / high
        curvatures = 1.0 / (by_low + by_high)
        upper = factorise(program.gram(curvatures) + program.hessian)

        def direction(of_above: Array, of_below: Array) -> tuple[Array, Array, Array, Array]:
            """The changes in the step, above, below and high, given those at a constant high."""
            shift = of_above - of_below
            step = lapack.dpotrs(upper, program.transposed(curvatures * shift) - left)[0]
            rise = program.times(step)
            rise -= shift
            rise *= curvatures
            return step, of_above + by_low * rise, of_below - by_high * rise, rise

        def lengths(up: Array, down: Array, rise: Array) -> tuple[float, float]:
            primal = max(-(up / above).min(), -(down / below).min())
            dual = max((rise / low).max(), -(rise / high).min())
            if program.hessian.any():
                primal = dual = max(primal, dual)
            return _TO_BOUNDARY / max(primal, _TO_BOUNDARY), _TO_BOUNDARY / max(dual, _TO_BOUNDARY)

        _, up, down, rise = direction(-above, -below)
        primal, dual = lengths(up, down, rise)
        reached = barrier * self._total + primal * (np.dot(up, low) + np.dot(down, high))
        reached += dual * (np.dot(below, rise) - np.dot(above, rise))
        reached += primal * dual * (np.dot(down, rise) - np.dot(up, rise))
        lower = barrier * max(reached / self._total / barrier, 0.0) ** 3
        # The second-order term is that of the whole step, and misleads if only a little is taken.
        aim, rise = lower * self._counts, min(2.0 * min(primal, dual), 1.0) * rise
        up, down = (aim + up * rise) / low - above, (aim - down * rise) / high - below
        step, up, down, rise = direction(up, down)
        primal, dual = lengths(up, down, rise)
        if min(primal, dual) < _BLOCKED:
            self._search(upper, max(lower, 0.5 * barrier))
            return
        self.step = self.step + primal * step
        above += primal * up
        below += primal * down
        rise *= dual
        high += rise
        low -= rise

    def _search(self, upper: Array, barrier: float) -> None:
        """Descend on the objective as this barrier smooths it, across any number of kinks."""
        program, gaps = self._program, self.above - self.below
        step = -lapack.dpotrs(upper, self._gradient(self.step, self._centred(gaps, barrier)[3]))[0]
        moves = program.times(step)

        def falls(length: float) -> bool:
            smooth = self._constant + program.hessian @ (self.step + length * step)
            high = self._centred(gaps + length * moves, barrier)[3]
            return bool(np.dot(smooth, step) + np.dot(high, moves) < 0)

        length = 1.0
        if falls(length):
            while length < 1e4 and falls(2.0 * length):
                length *= 2.0
        else:
            while not falls(length := 0.5 * length) and length > 1e-8:
                pass
        self.step = self.step + length * step
        self.above, self.below, self.low, self.high = self._centred(gaps + length * moves, barrier)


def _usual(sizes: Array) -> float:
    """A size that a few huge ones do not move, and that most must be 0 to make 0."""
    if not len(sizes := sizes[:: max(len(sizes) // _PROBED_ROWS, 1)]):
        return 0.0
    place = int(0.9 * (len(sizes) - 1))
    return float(np.partition(sizes, place)[place] or sizes.max())
