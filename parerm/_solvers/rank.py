"""Find the columns that are linear combinations of earlier ones."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from parerm._design import Basis
from parerm._sandwich import Bread
from parerm._shard.expansion import Expansion, Request
from parerm._solvers.objective import Objective
from parerm._solvers.problem import Problem
from parerm._typing import Array

# R's lm drops a column when less than this share of its norm is left without the earlier ones.
_ALIAS_TOLERANCE = 1e-7
_MOST_SWEEPS = 12


@dataclass(frozen=True)
class Rank:
    """What a Gram matrix says of the unpenalised coefficients.

    Attributes
    ----------
    basis : coordinates for the coefficients that are left
    sums : the last sweep's sums, in that basis, with the Gram matrix for a Hessian
    aliased : the coefficients that were dropped, as a mask
    null_directions : a column for each of them, along which no row's predictor changes
    """

    basis: Basis
    sums: Expansion
    aliased: Array
    null_directions: Array

    @property
    def unit_directions(self) -> Array:
        """The null directions, each of which moves one aliased coefficient only."""
        return np.linalg.solve(self.null_directions[self.aliased].T, self.null_directions.T).T

    def without_aliased(self, theta: Array) -> Array:
        """The same predictor, with the aliased coefficients at 0."""
        amounts = np.linalg.solve(self.null_directions[self.aliased], theta[self.aliased])
        return np.where(self.aliased, 0.0, theta - self.null_directions @ amounts)

    def bread(self, objective: Objective, curvature: float) -> Bread:
        """The bread that F would have if every row's loss had this curvature."""
        assert self.sums.hessian is not None
        hessian = self.basis.add_diagonal(curvature * self.sums.hessian, objective.penalty.ridge)
        return Bread.of(hessian, self.basis)


def find_rank(problem: Problem, theta: Array, flat_below: float = 0.0) -> Rank:
    """Judge the rank on the rows that are not flat at ``theta``: by default, on all."""
    objective = problem.objective
    basis = Basis.identity(objective.free)
    request = Request(basis=basis, hessian="gram", meat=False, flat_below=flat_below)
    plain = problem.expand(theta, request)
    judged = objective.free & objective.penalty.unpenalised
    bread, sums, aliased = _resolve(problem, theta, request, plain, judged)
    null_directions = bread.whitener[:, aliased[judged]]
    if aliased.any():
        # Later columns may have been combined with the dropped ones, so start afresh.
        bread, sums, _ = _resolve(problem, theta, request, plain, judged & ~aliased)
    basis = replace(bread.basis, free=objective.free & ~aliased)
    return Rank(basis, sums, aliased, null_directions)


def _resolve(
    problem: Problem, theta: Array, request: Request, sums: Expansion, judged: Array
) -> tuple[Bread, Expansion, Array]:
    """Sweep until the Gram matrix shows how much of each column is its own."""
    basis = Basis.identity(judged)
    for _ in range(_MOST_SWEEPS):
        assert sums.hessian is not None
        least = _least_square(problem.objective, basis, sums)
        # The shift keeps a column of pure rounding error from explaining later ones.
        gram = basis.restrict(sums.hessian) + np.diag(1e-4 * least)
        bread = Bread.of(gram, basis)
        if not bread.ill_conditioned.any():
            aliased = np.zeros_like(judged)
            aliased[judged] = bread.root.diagonal() ** -2.0 <= least
            return bread, sums, aliased
        basis = bread.orthogonalised_basis()
        sums = problem.expand(theta, replace(request, basis=basis))
    raise ValueError(
        "The columns are too close to collinear to tell which of them matter. "
        "Add a penalty, or leave some out."
    )


def _least_square(objective: Objective, basis: Basis, sums: Expansion) -> Array:
    """The mean square below which what is left of a free column counts as nothing."""
    assert sums.plain_diagonal is not None
    rounding = np.repeat(objective.moments.rounding, objective.model.n_outputs)
    rounding[basis.replaced] = rounding @ np.abs(basis.directions)
    least = _ALIAS_TOLERANCE**2 * sums.plain_diagonal + rounding**2
    return np.where(least > 0, least, 1.0)[basis.free]


def moved_by(objective: Objective, directions: Array) -> Array:
    """The coefficients, in the user's coordinates, that some of these directions change."""
    q, sizes = objective.model.n_outputs, objective.term_sizes[:, None]
    effects = np.abs(directions) * sizes
    noise = 1e-7 * effects.max(axis=0, initial=0.0)
    moved = effects > noise
    cleaned = np.where(moved, directions, 0.0)
    centre = np.repeat(np.abs(objective.model.centre), q)
    cancelled = 1e-10 * (centre @ np.abs(cleaned))
    first = slice(objective.model.n_constants)
    moved[first] = np.abs(objective.model.uncentred(cleaned)[first]) > noise + cancelled
    return np.asarray(moved.any(axis=1))
