"""The covariance of some terms of a model that is too wide for all of it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from parerm._cached import cached_property
from parerm._covariance.influence import Influence
from parerm._data.schema import INTERCEPT, Schema
from parerm._engine.shards import Engine
from parerm._lazy import sklearn_exceptions
from parerm._shard.model import Model
from parerm._solvers.newton_cg import MOST_PRODUCTS, inverse_columns
from parerm._solvers.problem import Problem, Solution
from parerm._text import listed, quoted
from parerm._typing import Array
from parerm._warnings import CollinearityWarning, warn


def chosen_terms(schema: Schema, names: Sequence[str], fit_intercept: bool) -> Array:
    """A mask of the terms that these names stand for: each is a term, or a factor."""
    positions = {term: j for j, term in enumerate(schema.terms)} if names else {}
    if not fit_intercept:
        positions.pop(INTERCEPT, None)
    is_chosen = np.zeros(schema.n_terms, dtype=bool)
    for name in names:
        if not (terms := [name] if name in positions else schema.members(name)):
            raise ValueError(
                f"errors_for names {quoted(name)}, which is no term or factor of the model. The "
                f"terms are {listed(positions)}."
            )
        is_chosen[[positions[term] for term in terms]] = True
    return is_chosen


@dataclass(frozen=True, kw_only=True)
class WideInfluence(Influence):
    """On the chosen terms alone, from their columns of the inverse Hessian.

    Attributes
    ----------
    covered : a mask of the coefficients whose columns were found
    inverse : those columns, for the coefficients that the table lists
    """

    problem: Problem
    covered: Array
    inverse: Array

    @property
    def engine(self) -> Engine:
        return self.problem.engine

    @property
    def has_error(self) -> Array:
        return self.covered

    @cached_property
    def _positions(self) -> Array:
        return np.flatnonzero(_listed(self.covered, self.objective.model))

    @cached_property
    def contrasts(self) -> Array:
        """R, with R' R equal to the listed coefficients' block of the inverse Hessian."""
        model, positions = self.objective.model, self._positions
        columns, q = model.uncentred(self.inverse), model.n_outputs
        block = columns[positions] - (q > 1) * columns[positions - positions % q]
        scale = np.sqrt(block.diagonal())
        values, vectors = np.linalg.eigh(0.5 * (block + block.T) / scale / scale[:, None])
        return np.asarray((scale[:, None] * vectors * np.sqrt(np.maximum(values, 1e-15))).T)

    @cached_property
    def directions(self) -> Array:
        return np.asarray(np.linalg.solve(self.contrasts.T, self.inverse.T).T)

    @cached_property
    def whitener(self) -> Array:
        whitener = np.zeros(self.inverse.shape)
        whitener[self._positions] = self.contrasts.T
        return whitener

    def effective_counts(self, cluster_counts: tuple[int, ...]) -> Array:
        n, counts = (
            self.objective.moments.targets.n_observations,
            np.full(len(self.covered), np.inf),
        )
        most = n - self.n_fitted if self.objective.penalty.unpenalised.all() else n
        counts[self._positions] = self._summed_counts(cluster_counts, most)
        return counts


def _listed(has_error: Array, model: Model) -> Array:
    """The table's rows among these. With several outputs, each is a difference from the first."""
    return np.asarray(
        has_error & (np.arange(len(has_error)) % model.n_outputs >= (model.n_outputs > 1))
    )


def inverse_of_chosen(
    problem: Problem, solution: Solution, schema: Schema, is_chosen: Array, tol: float
) -> tuple[Array, Array]:
    """A mask of the coefficients that get an error, and the listed ones' columns of the inverse."""
    model, q = problem.objective.model, problem.objective.model.n_outputs
    has_error = np.repeat(is_chosen, q)
    positions = np.flatnonzero(_listed(has_error, model))
    contrasts = np.zeros((len(model.centre), q, len(positions)))
    contrasts[positions // q, positions % q, np.arange(len(positions))] = 1.0
    contrasts[positions // q, 0, np.arange(len(positions))] -= q > 1
    contrasts -= model.centre[:, None, None] * contrasts[0]
    found = inverse_columns(problem, solution.theta, contrasts.reshape(-1, len(positions)), tol)

    def leave_out(fails: Array) -> str:
        has_error.reshape(-1, q)[positions[fails] // q] = False
        return listed(schema.terms[j] for j in np.unique(positions[fails] // q))

    if names := leave_out(found.is_unbounded):
        warn(
            f"The terms {names} are collinear with others or separated, so their estimates are "
            "arbitrary and have no standard errors. Leave them out, or add a penalty.",
            CollinearityWarning,
        )
    if names := leave_out(found.is_unfinished):
        warn(
            f"The standard errors of {names} were not reached in {MOST_PRODUCTS:,} rounds, and are "
            "left out. Absorb the large factors (absorb=), or raise the penalty.",
            sklearn_exceptions.ConvergenceWarning,
        )
    return has_error, found.columns[:, has_error[positions]]
