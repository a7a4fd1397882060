"""Bread, meat and the distance, from the sums.

With H the Hessian and M the covariance of the mean gradient, the estimate's covariance is
H^-1 M H^-1, and a point with gradient g lies sqrt(g' M^-1 g) standard errors from the
minimiser. All of it is computed in whitened coordinates, where H is the identity.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import linalg
from scipy.linalg import lapack

from parerm._cached import cached_property
from parerm._design import Basis
from parerm._typing import Array

# The largest variance inflation factor. Rounding errors in a variance grow with its square.
_MOST_INFLATION = 1e5
# M is singular along a level with one row, or a separated term; this much of H stands in.
MEAT_RIDGE = 1e-8
_JITTERS, _SMALLER_JITTERS = (0.0, *np.logspace(-13, 3, 9)), np.logspace(-14, 2, 9)
_NOT_CONVEX = "The loss's second derivative is negative or not finite on these rows."


@dataclass(frozen=True)
class Bread:
    """The inverse root T of a Gram matrix that was formed in a basis: T' gram T = I.

    Attributes
    ----------
    root : T, upper triangular
    ill_conditioned : the nearly collinear columns, which ``orthogonalised_basis`` replaces
    """

    basis: Basis
    root: Array
    ill_conditioned: Array

    @classmethod
    def of(cls, gram: Array, basis: Basis) -> Bread:
        """Factorise a matrix on the basis's free coefficients, with a positive diagonal."""
        scale = 1.0 / np.sqrt(gram.diagonal())
        unit = gram * scale * scale[:, None]
        for jitter in _JITTERS:
            root = _inverse_root(unit, jitter)
            if root is not None:
                ill_conditioned = np.einsum("ij,ij->j", root, root) > _MOST_INFLATION
                if jitter or not ill_conditioned.any():
                    return cls(basis, root * scale[:, None], ill_conditioned)
        raise ValueError(_NOT_CONVEX)

    @cached_property
    def whitener(self) -> Array:
        """The change in the coefficients for a unit change in each whitened coordinate."""
        return self.basis.expand(self.root)

    def to_coefficients(self, whitened: Array) -> Array:
        return np.asarray(np.dot(self.whitener, whitened))

    def to_whitened(self, gradient: Array) -> Array:
        return np.asarray(np.dot(gradient, self.whitener))

    def from_coefficients(self, step: Array) -> Array:
        free = self.basis.free
        return np.asarray(linalg.solve_triangular(self.whitener[free], step[free]))

    def around(self, meat: Array) -> Array:
        return covariance_root(meat, self.whitener)

    def whiten(self, gradient: Array) -> Array:
        """A gradient that was formed in the basis, in whitened coordinates."""
        return np.asarray(gradient[self.basis.free] @ self.root)

    def orthogonalised_basis(self) -> Basis:
        columns = np.flatnonzero(self.ill_conditioned)
        if not len(columns):
            return self.basis
        return self.basis.replacing(columns, self.root[:, columns] / self.root[columns, columns])


@dataclass(frozen=True)
class Border:
    """A loss's extra parameters, beside the whitened coefficients.

    Attributes
    ----------
    values, units : as in ``Extra``
    cross : their columns of H, in the coefficients' rows
    curvature : their own block of H, less what the coefficients explain of it
    meat, mean_gradient : M and the rows' mean gradient, with these parameters last
    """

    values: Array
    units: Array
    cross: Array
    curvature: Array
    meat: Array
    mean_gradient: Array

    @property
    def hessian(self) -> Array:
        own = self.curvature + self.cross.T @ self.cross
        return np.block([[np.eye(len(self.cross)), self.cross], [self.cross.T, own]])

    @property
    def is_convex(self) -> bool:
        return bool(np.isfinite(self.curvature).all()) and not lapack.dpotrf(self.curvature)[1]

    def marginal(self, meat: Array) -> tuple[Array, Array | None]:
        """The coefficients' whitened covariance, and these parameters' errors if they have any."""
        size = len(self.cross)
        if not self.is_convex:
            return meat[:size, :size], None
        own = np.linalg.solve(self.curvature, np.hstack([-self.cross.T, np.eye(len(self.units))]))
        others = np.eye(size, len(meat)) - self.cross @ own
        variances = (own @ meat @ own.T).diagonal()
        errors = self.units * np.sqrt(variances) if (variances > 0).all() else None
        return others @ meat @ others.T, errors


def factorise(matrix: Array) -> Array:
    """Cholesky's upper triangle, after adding the least to the diagonal that rounding requires."""
    diagonal = np.abs(matrix.diagonal())
    for jitter in _SMALLER_JITTERS:
        upper, failed = lapack.dpotrf(matrix + np.diag(jitter * diagonal + 1e-300))
        if not failed and np.isfinite(upper.diagonal()).all():
            return np.asarray(upper)
    raise ValueError(_NOT_CONVEX)


def _inverse_root(unit: Array, jitter: float) -> Array | None:
    if not len(unit):
        return unit
    upper, failed = lapack.dpotrf(unit + jitter * np.eye(len(unit)) if jitter else unit)
    if failed or not np.isfinite(upper.diagonal()).all():
        return None
    return np.asarray(lapack.dtrtri(upper, overwrite_c=1)[0])


@dataclass(frozen=True)
class Sandwich:
    """The bread, and the whitened meat: a matrix, or a multiple of the identity in its place.

    Attributes
    ----------
    data_shares : how much of each coordinate's curvature is the data's, and not the penalty's.
        Its variance shrinks with that share, and so must the ridge.
    expected : the variance of a whitened coordinate if all rows were alike
    """

    bread: Bread
    meat: Array | float
    data_shares: Array | float = 1.0
    expected: float = np.inf
    ridge: float = MEAT_RIDGE

    @classmethod
    def of(
        cls, bread: Bread, meat: Array, data_shares: Array, expected: float, ridge: float
    ) -> Sandwich:
        whitened = bread.root.T @ bread.basis.restrict(meat) @ bread.root
        return cls(bread, whitened, np.maximum(data_shares, 1e-100), expected, ridge)

    @property
    def has_meat(self) -> bool:
        return isinstance(self.meat, np.ndarray)

    @cached_property
    def dispersion(self) -> float:
        """The mean variance of a whitened coordinate that the penalty leaves alone."""
        if not isinstance(self.meat, np.ndarray):
            return self.meat
        mean = float(self.meat.trace() / np.sum(self.data_shares)) if len(self.meat) else 0.0
        # One direction without curvature has a huge variance, which must not set the ridge.
        return min(mean, 100.0 * self.expected)

    def _shifted(self, shift: float) -> Array:
        assert isinstance(self.meat, np.ndarray)
        identity = np.eye(len(self.meat))
        return np.asarray(self.meat / self.dispersion + shift * self.data_shares * identity)

    @cached_property
    def _ridged_root(self) -> Array:
        ridged = self._shifted(self.ridge)
        # Along a direction without variance, rounding can leave M below 0.
        np.fill_diagonal(ridged, np.abs(ridged.diagonal()))
        return factorise(ridged)

    @property
    def meat_whitener(self) -> Array:
        """W such that the length of W' g is the distance."""
        inverse = linalg.solve_triangular(self._ridged_root, self.bread.whitener.T, "T")
        return np.asarray(inverse.T / np.sqrt(self.dispersion))

    def distance(self, whitened: Array) -> float:
        """The length, in standard errors, of a whitened gradient or step."""
        if not whitened.any():
            return 0.0
        if not (self.dispersion > 0 and np.isfinite(self.dispersion)):
            return np.inf
        if self.has_meat:
            whitened = lapack.dtrtrs(self._ridged_root, whitened, trans=1)[0]
        return float(np.sqrt(np.dot(whitened, whitened) / self.dispersion))

    def share_of_meat(self, diagonal: Array) -> float:
        """A bound on this diagonal matrix over M, in any direction. It is in the basis."""
        lengths = np.sqrt(diagonal[self.bread.basis.free])
        if not lengths.any():
            return 0.0
        if not self.dispersion > 0:
            return np.inf
        whitened = linalg.solve_triangular(self._ridged_root, self.bread.root.T * lengths, "T")
        return float(np.square(whitened).sum() / self.dispersion)

    def gradient_distance(self, gradient: Array) -> float:
        """How far from the minimiser a point with this gradient lies."""
        return self.distance(self.bread.to_whitened(gradient))

    def step_length(self, step: Array) -> float:
        """The length of a change in the coefficients, in standard errors."""
        return self.distance(self.bread.from_coefficients(step))

    def is_nonsingular(self) -> bool:
        """Whether neither M nor H is near singular, so that no ridge or floor is at work."""
        if not (isinstance(self.meat, np.ndarray) and self.dispersion > 0):
            return False
        has_curvature = self.meat.diagonal().max(initial=0.0) <= 1e7 * self.expected
        return bool(has_curvature) and not lapack.dpotrf(self._shifted(-10.0 * MEAT_RIDGE))[1]


def unit_rows(matrix: Array) -> tuple[Array, Array]:
    """The rows scaled to length 1, and their lengths, even where their squares would underflow."""
    largest = np.abs(matrix).max(axis=1, initial=0.0)
    scaled = matrix / np.where(largest > 0, largest, 1.0)[:, None]
    lengths = np.linalg.norm(scaled, axis=1)
    scaled /= np.maximum(lengths, 1.0)[:, None]
    return scaled, largest * lengths


def covariance_root(meat: Array, whitener: Array) -> Array:
    """L with L L' = H^-1 M H^-1, from the whitened M. A root keeps contrasts accurate."""
    if not len(meat):
        return whitener
    # On a unit diagonal, no variance is lost for being small beside the others.
    scale = np.sqrt(np.maximum(meat.diagonal(), 0.0))
    inverse = np.divide(1.0, scale, out=np.zeros_like(scale), where=scale > 0)
    lower, order, rank, _ = lapack.dpstrf(meat * inverse * inverse[:, None], lower=1)
    return np.asarray((whitener * scale)[:, order - 1] @ np.tril(lower)[:, :rank])


def net_errors(errors: Array, negative: Array) -> Array:
    """Each error less the variance in its row of a negative root, or NaN if none is left."""
    taken = unit_rows(negative)[1]
    with np.errstate(divide="ignore", invalid="ignore"):
        left = np.where(taken > 0, 1.0 - np.square(taken / errors), 1.0)
    return np.asarray(errors * np.sqrt(np.where(left > 1e-12, left, np.nan)))
