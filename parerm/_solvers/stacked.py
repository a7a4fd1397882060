"""The minimisers of many small problems at once.

A problem of a few hundred rows spends its fit in Python's calls. So a stack of them takes Newton
steps together, with no line search. One that is less than plainly solved is left to the usual fit.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
from scipy.linalg import lapack

from parerm._memory import reused_array
from parerm._shard.model import Backend
from parerm._solvers.newton import Iterate, descend
from parerm._solvers.problem import Goal
from parerm._typing import Array
from parerm.losses import Loss
from parerm.losses._family import family_of

# The share of a column's curvature that must be its own.
_LEAST_PIVOT = 1e-5
# A step that would move a predictor by more is shortened, unless the loss is least squares.
_MOST_CHANGE = 8.0


@dataclass(frozen=True, kw_only=True)
class Stack:
    """Arrays have a first axis for the problem. Short ones are filled up with rows of no weight.

    Attributes
    ----------
    columns : of shape (n_problems, n_coefficients, n_rows)
    shares : of each problem's weight
    least_curvatures : for each coefficient, below which its rows count as having gone flat
    """

    loss: Loss
    backend: Backend
    columns: Array
    target: Array
    shares: Array
    offset: Array | None
    ridge: Array
    least_curvatures: Array

    def take(self, problems: Array) -> Stack:
        arrays: Any = {
            n: taken(v, problems) for n, v in vars(self).items() if isinstance(v, np.ndarray)
        }
        return replace(self, **arrays)

    def predictor(self, theta: Array) -> Array:
        eta = (theta[:, None] @ self.columns)[:, 0]
        return np.asarray(eta if self.offset is None else eta + self.offset)

    def derivatives(self, eta: Array) -> Sequence[Array]:
        """Each row's loss, and its first and second derivatives."""
        rows = self.backend.derivatives(self.loss, self.target.ravel(), eta.ravel(), order=2)
        return [own.reshape(eta.shape) for own in rows]

    def gradients(self, first: Array, theta: Array) -> Array:
        sums = self.columns @ (self.shares * first)[..., None]
        return np.asarray(sums[..., 0] + self.ridge * theta)

    def hessians(self, second: Array) -> Array:
        grams = scaled(self.columns, self.shares * second) @ self.columns.mT
        diagonals(grams)[...] += self.ridge
        return np.asarray(grams)


def taken(values: Array, problems: Array) -> Array:
    out = reused_array((len(problems), *values.shape[1:]), values.dtype)
    return values.take(problems, axis=0, out=out, mode="clip")


def scaled(columns: Array, by: Array) -> Array:
    """With each row times its number."""
    return np.multiply(columns, by[:, None], out=reused_array(columns.shape, columns.dtype))


def mixed(matrices: Array, columns: Array) -> Array:
    """``matrices @ columns``, for square matrices."""
    return np.asarray(np.matmul(matrices, columns, out=reused_array(columns.shape)))


def squared(columns: Array) -> Array:
    return np.square(columns, out=reused_array(columns.shape))


def diagonals(matrices: Array) -> Array:
    return np.asarray(np.einsum("kjj->kj", matrices))


def roots_of(matrices: Array, least: Array | float = 0.0) -> tuple[Array, Array]:
    """Cholesky's upper triangles, and a mask of those far from singular. Others are identities."""
    identity = np.eye(matrices.shape[1])
    try:
        roots = np.linalg.cholesky(matrices).mT
    except np.linalg.LinAlgError:
        roots = np.array([upper * (not failed) for upper, failed in map(lapack.dpotrf, matrices)])
    pivots = np.square(diagonals(roots))
    is_sound = (pivots > np.maximum(_LEAST_PIVOT * diagonals(matrices), least)).all(axis=1)
    is_sound &= np.isfinite(roots).all(axis=(1, 2))
    roots[~is_sound] = identity
    return roots, np.asarray(is_sound)


def minimise(
    stack: Stack, start: Array, last_change: float, most_steps: int
) -> tuple[Array, Array]:
    """The minimisers, and the steps to each, or 0 where those do not lead straight to one.

    A problem is solved once a step changes no predictor by over ``last_change``. The next would be
    of the order of its square, while a separated problem's steps never shrink.
    """
    here = _Steps(
        goal=Goal(tol=0.0, max_iter=most_steps, is_quiet=True),
        stack=stack,
        problems=np.arange(len(start)),
        is_open=np.ones(len(start), dtype=bool),
        eta=stack.predictor(start),
        last_change=last_change,
        thetas=start.copy(),
        n_steps=np.zeros(len(start), dtype=int),
    )
    with np.errstate(all="ignore"):
        end = cast(_Steps, descend(here).end)
    return end.thetas, end.n_steps


@dataclass(frozen=True, kw_only=True)
class _Steps(Iterate):
    """``stack`` has only some ``problems``, since those that have ended are dropped on the way."""

    most_trials = 1

    stack: Stack
    problems: Array
    is_open: Array
    eta: Array
    last_change: float
    thetas: Array
    n_steps: Array
    n_taken: int = 0

    @property
    def distance(self) -> float:
        return np.inf if self.is_open.any() else 0.0

    def trial(self, length: float) -> _Steps:
        stack, problems = self.stack, self.problems
        _, first, second = stack.derivatives(self.eta)
        hessians = stack.hessians(second)
        is_open = self.is_open & roots_of(hessians, stack.least_curvatures)[1]
        gradients = stack.gradients(first, self.thetas[problems])
        hessians[~is_open], gradients[~is_open] = np.eye(hessians.shape[1]), 0.0
        steps = np.linalg.solve(hessians, gradients[..., None]).mT
        changes = (steps @ stack.columns)[:, 0]
        sizes = np.maximum(changes.max(axis=1), -changes.min(axis=1))
        is_solved = is_open & (sizes <= self.last_change)
        if family_of(stack.loss).is_quadratic:
            is_solved = is_open
        elif family_of(stack.loss).is_likelihood and (sizes > _MOST_CHANGE).any():
            lengths = _MOST_CHANGE / np.maximum(sizes, _MOST_CHANGE)[:, None]
            steps, changes = steps * lengths[..., None], changes * lengths
        thetas, n_steps = self.thetas.copy(), self.n_steps.copy()
        thetas[problems] -= steps[:, 0]
        n_steps[problems[is_solved]] = self.n_taken + 1
        is_open, eta = is_open & ~is_solved, self.eta - changes
        here = replace(self, thetas=thetas, n_steps=n_steps, n_taken=self.n_taken + 1)
        if is_open.mean() > 0.7:
            return replace(here, is_open=is_open, eta=eta)
        kept = {"problems": problems, "is_open": is_open, "eta": eta}
        return replace(
            here,
            stack=stack.take(np.flatnonzero(is_open)),
            **{n: v[is_open] for n, v in kept.items()},
        )

    def accepts(self, trial: _Steps) -> bool:
        return True

    def updated(self, trial: _Steps) -> _Steps:
        return trial
