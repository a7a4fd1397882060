"""Linear maps W from whitened coordinates to coefficients, with W' H W near the identity."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
from scipy import sparse
from scipy.linalg import blas

from parerm._typing import Array

# In a factor's own Hessian. It keeps rounding error out of the directions that nothing curves.
_LEAST_RIDGE = 1e-9
_MOST_SECANTS = 20
# Long vectors get fewer secants, since each takes four passes over memory in a step.
_FEWEST_SECANTS = 8
_MOST_SECANT_CELLS = 2_000_000


class Metric(Protocol):
    def to_coefficients(self, whitened: Array) -> Array:
        """W times a step."""

    def to_whitened(self, gradient: Array) -> Array:
        """W' times a gradient."""


def precondition(metric: Metric, gradient: Array) -> Array:
    """W W' times a gradient: about the inverse Hessian times it."""
    return metric.to_coefficients(metric.to_whitened(gradient))


@dataclass(frozen=True)
class MatrixMetric:
    whitener: Array

    def to_coefficients(self, whitened: Array) -> Array:
        return np.asarray(np.dot(self.whitener, whitened))

    def to_whitened(self, gradient: Array) -> Array:
        return np.asarray(np.dot(gradient, self.whitener))


@dataclass(frozen=True)
class DiagonalMetric:
    scale: Array | float

    def to_coefficients(self, whitened: Array) -> Array:
        return np.multiply(self.scale, whitened)

    to_whitened = to_coefficients


@dataclass(frozen=True)
class BlockMetric:
    """Whitens a few terms exactly, and scales what is left of each other term without them.

    Attributes
    ----------
    block : those few terms
    roots : for each output, the inverse root of their Hessian
    regressions : the other terms' regressions on them, of shape (n_outputs, n_terms, n_block)
    scale : of shape (n_terms, n_outputs), and 0 in the block
    """

    block: Array
    roots: Array
    regressions: Array
    scale: Array

    def residual(self, gradient: Array) -> Array:
        """The gradient, by term and output, once the block has been minimised over."""
        by_term = gradient.reshape(self.scale.shape)
        pairs = zip(self.regressions, by_term[self.block].T, strict=True)
        explained = [
            own[:, 0] * first if len(first) == 1 else np.dot(own, first) for own, first in pairs
        ]
        by_output = explained[0][:, None] if len(explained) == 1 else np.transpose(explained)
        return np.asarray(by_term - by_output)

    def of_block(self, gradient: Array) -> Array:
        """The block's part of ``to_whitened``."""
        own = gradient.reshape(self.scale.shape)[self.block]
        return np.asarray(np.einsum("okl,ko->lo", self.roots, own))

    def with_block(self, step: Array, whitened: Array) -> Array:
        """A step of the other terms, by term and output, and the block's own that goes with it."""
        own = np.einsum("okl,lo->ko", self.roots, whitened)
        step[self.block] = own - (step.T[:, None] @ self.regressions)[:, 0].T
        return np.asarray(step.ravel())

    def to_whitened(self, gradient: Array) -> Array:
        whitened = self.scale * self.residual(gradient)
        whitened[self.block] = self.of_block(gradient)
        return np.asarray(whitened.ravel())

    def to_coefficients(self, whitened: Array) -> Array:
        by_term = whitened.reshape(self.scale.shape)
        return self.with_block(self.scale * by_term, by_term[self.block])


@dataclass(frozen=True)
class Nesting:
    """A factor whose level all but decides another's, as an ad decides its campaign.

    Attributes
    ----------
    child, parent : positions among the factors
    shares : sparse. Each level of the child has a column, with the share of its rows that its
        likeliest parent has.
    """

    child: int
    parent: int
    shares: Any


@dataclass(frozen=True)
class _Pivots:
    """A factor's levels, once the factors below them along one nesting are eliminated.

    Attributes
    ----------
    scale : one over the root of what is left of each level's curvature, with the ridge
    taken : how much of a change in the levels above it each level takes back
    is_main : whether these stand for the factor in its own parents. Others are further directions.
    """

    factor: int
    nesting: Nesting | None
    scale: Array
    taken: Array
    is_main: bool


@dataclass(frozen=True)
class FactorMetric:
    """Adds to a ``BlockMetric`` the directions that only the ridge curves, which a diagonal misses.

    A factor's terms add up to the intercept, and a parent's level is the sum of its children. So
    each factor is solved exactly beside the block, and children are eliminated from their parents.
    W has more columns than rows.

    Attributes
    ----------
    beside_block : for each factor and output, W's further columns, one for each term of the block
    """

    base: BlockMetric
    factors: Sequence[slice]
    pivots: Sequence[_Pivots]
    beside_block: Sequence[Array]

    @classmethod
    def of(
        cls,
        base: BlockMetric,
        factors: Sequence[slice],
        nestings: Sequence[Nesting],
        columns: Array,
        diagonal: Array,
        ridge: Array,
    ) -> FactorMetric:
        """``columns`` and ``diagonal`` are the loss's Hessian's, as in ``BlockSums``."""
        pivots, beside_block, explained = [], [], list[Array]()
        has_rows = np.asarray(columns[:, :, 0].any(axis=0))
        nestings = [_among(nesting, factors, has_rows) for nesting in nestings]
        for position, terms in enumerate(factors):
            is_moving, own = base.scale[terms] > 0, diagonal[terms]
            own_ridge = ridge[terms] + _LEAST_RIDGE * own
            inverse = is_moving / (own + own_ridge)
            beside_block.append(_beside_block(base, columns[:, terms], inverse))
            below: list[Nesting | None] = [n for n in nestings if n.parent == position]
            for k, nesting in enumerate(below or [None]):
                left = own
                if nesting is not None:
                    shares = nesting.shares
                    covered = shares @ diagonal[factors[nesting.child]]
                    lost = shares.power(2) @ explained[nesting.child]
                    left = np.maximum(np.maximum(own, covered) - lost, 0.0)
                    inverse = is_moving / (left + own_ridge)
                pivots.append(_Pivots(position, nesting, np.sqrt(inverse), left * inverse, not k))
                if not k:
                    explained.append(own - left + left * left * inverse)
        return cls(base, factors, pivots, beside_block)

    def to_whitened(self, gradient: Array) -> Array:
        base, residual = self.base, self.base.residual(gradient)
        whitened, further, passed = base.scale * residual, [], list[Array]()
        for pivots in self.pivots:
            terms, nesting = self.factors[pivots.factor], pivots.nesting
            below = None if nesting is None else nesting.shares @ passed[nesting.child]
            left = residual[terms] if below is None else residual[terms] - below
            if pivots.is_main:
                np.multiply(pivots.scale, left, out=whitened[terms])
                passed.append(pivots.taken * left if below is None else pivots.taken * left + below)
            else:
                further.append(pivots.scale * left)
        for terms, columns in zip(self.factors, self.beside_block, strict=True):
            further.append(residual[terms].T[:, None] @ columns)
        whitened[base.block] = base.of_block(gradient)
        return np.concatenate([part.ravel() for part in (whitened, *further)])

    def to_coefficients(self, whitened: Array) -> Array:
        base, end = self.base, len(whitened)
        by_term = whitened[: base.scale.size].reshape(base.scale.shape)
        step = base.scale * by_term
        for terms, columns in zip(self.factors[::-1], self.beside_block[::-1], strict=True):
            q, _, width = columns.shape
            amounts, end = whitened[end - q * width : end].reshape(q, width), end - q * width
            np.einsum("olk,ok->lo", columns, amounts, out=step[terms])
        above: dict[int, Array] = {}
        for pivots in reversed(self.pivots):
            terms, nesting = self.factors[pivots.factor], pivots.nesting
            if pivots.is_main:
                own, signal = pivots.scale * by_term[terms], above.pop(pivots.factor, None)
            else:
                start, signal = end - pivots.scale.size, None
                own, end = pivots.scale * whitened[start:end].reshape(pivots.scale.shape), start
            if signal is not None:
                own -= pivots.taken * signal
            step[terms] += own
            if nesting is not None:
                passed = nesting.shares.T @ (own if signal is None else own + signal)
                above[nesting.child] = passed + above.get(nesting.child, 0.0)
        return base.with_block(step, by_term[base.block])


def _among(nesting: Nesting, factors: Sequence[slice], has_rows: Array) -> Nesting:
    """Without the levels that a fold lacks. Their errors are 0, so they must stay at exactly 0."""
    shares = nesting.shares
    children = np.repeat(has_rows[factors[nesting.child]], np.diff(shares.indptr))
    if (is_kept := children & has_rows[factors[nesting.parent]][shares.indices]).all():
        return nesting
    cells = (shares.data * is_kept, shares.indices, shares.indptr)
    return replace(nesting, shares=sparse.csc_array(cells, shape=shares.shape))


def _beside_block(base: BlockMetric, columns: Array, inverse: Array) -> Array:
    """Woodbury's correction to the inverse of a factor's diagonal, as a root for each output."""
    whitened = times(columns, base.roots)
    solved = whitened * inverse.T[..., None]
    # What the factor leaves of the block's Hessian, which is the identity here.
    values, vectors = np.linalg.eigh(np.eye(whitened.shape[2]) - whitened.swapaxes(1, 2) @ solved)
    # Below 0, the terms were no factor after all.
    scales = (values > 0) / np.sqrt(np.maximum(values, _LEAST_RIDGE))
    return times(solved, vectors * scales[:, None])


def times(tall: Array, square: Array) -> Array:
    """The product of stacks of matrices. NumPy's own is slow for one column."""
    return np.asarray(tall * square if square.shape[-1] == 1 else tall @ square)


@dataclass(frozen=True)
class ClassMetric:
    """Keeps apart each term's shift of all classes, which no loss sees and only the ridge curves.

    ``scale`` whitens each term's shift, or is 0 where some class is pinned.
    """

    within: Metric
    scale: Array

    def _centred(self, vector: Array) -> Array:
        by_term = vector.reshape(len(self.scale), -1)
        means = np.dot(by_term, np.ones(by_term.shape[1]) / by_term.shape[1]) * (self.scale > 0)
        return np.asarray(by_term - means[:, None])

    def to_whitened(self, gradient: Array) -> Array:
        shifts = self.scale * np.einsum("to->t", gradient.reshape(len(self.scale), -1))
        return np.append(shifts, self.within.to_whitened(self._centred(gradient).ravel()))

    def to_coefficients(self, whitened: Array) -> Array:
        shifts, rest = np.split(whitened, [len(self.scale)])
        step = self._centred(self.within.to_coefficients(rest)) + (self.scale * shifts)[:, None]
        return np.asarray(step.ravel())


@dataclass(frozen=True)
class Secants:
    """The last few steps, each with the change in the gradient over it: the memory of L-BFGS.

    Attributes
    ----------
    pairs : a step, the change, and their inner product
    """

    pairs: tuple[tuple[Array, Array, float], ...] = ()

    def plus(self, step: Array, change: Array) -> Secants:
        most = min(max(_MOST_SECANT_CELLS // len(step), _FEWEST_SECANTS), _MOST_SECANTS)
        product = float(np.dot(step, change))
        return Secants((*self.pairs[1 - most :], (step, change, product))) if product > 0 else self

    def solve(self, gradient: Array, metric: Metric) -> Array:
        """The inverse Hessian times the gradient, by the two-loop recursion from W W'."""
        vector, amounts = gradient.copy(), []
        for step, change, product in reversed(self.pairs):
            amounts.append(np.dot(step, vector) / product)
            vector = blas.daxpy(change, vector, a=-amounts[-1])
        vector = precondition(metric, vector)
        for _, change, product in self.pairs[-1:]:
            whitened = metric.to_whitened(change)
            vector *= product / np.dot(whitened, whitened)
        for (step, change, product), amount in zip(self.pairs, reversed(amounts), strict=True):
            vector = blas.daxpy(step, vector, a=amount - np.dot(change, vector) / product)
        return vector
