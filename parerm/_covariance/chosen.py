"""The covariance of some terms of a model that is too wide for all of it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from parerm._covariance.clustered import checked_counts, repaired_root
from parerm._covariance.cov_types import COV_TYPES
from parerm._covariance.estimate import Covariance, check_residual_df, warn_of_few_curved_rows
from parerm._data.schema import INTERCEPT, Schema
from parerm._design import Basis
from parerm._sandwich import Bread
from parerm._shard.directions import scores_by_cluster, scores_by_row
from parerm._shard.meats import Whitening
from parerm._shard.model import Model
from parerm._shard.score_sums import ScoreTotals, bucket_totals, effective_counts_of
from parerm._solvers.inverse_columns import MOST_PRODUCTS, inverse_columns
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


def chosen_covariance(
    problem: Problem,
    solution: Solution,
    schema: Schema,
    is_chosen: Array,
    cov_type: str,
    dispersion: float | None,
    n_clusterings: int,
    *,
    use_t: bool,
    tol: float,
) -> Covariance:
    """Its root has zeros for all other terms, and ``has_error`` says which those are."""
    objective, model, kind = problem.objective, problem.objective.model, COV_TYPES[cov_type]
    n, n_fitted = objective.moments.targets.n_observations, solution.n_fitted(objective)
    check_residual_df(cov_type, n, n_fitted, use_t=use_t)
    warn_of_few_curved_rows(model.loss, problem.n_rows, solution.n_flat, n_fitted)
    has_error, inverse = _solved(problem, solution, schema, is_chosen, tol)
    is_listed = _listed(has_error, model)
    positions = np.flatnonzero(is_listed)
    # In the coordinates of this root, the bread is the identity.
    in_users_terms, q = model.uncentred(inverse), model.n_outputs
    root = _root(in_users_terms[positions] - (q > 1) * in_users_terms[positions - positions % q])
    directions = np.linalg.solve(root, inverse.T).T
    arguments = (model, solution.theta, directions, root.T)
    counts, meat, leverages = tuple[int, ...](), None, None
    centring = np.vstack(
        [np.eye(len(root)), objective.penalty.gradient(solution.theta) @ directions]
    )
    if n_clusterings:
        n_bytes = 8.0 * problem.n_rows * (2 * len(root) + 3) * (2**n_clusterings - 1)
        buckets = problem.engine.exchange(
            "clusters", lambda share: share * n_bytes, scores_by_cluster, *arguments
        )
        totals: ScoreTotals = buckets.total(bucket_totals, n_clusterings)
        counts = checked_counts(totals.counts.tolist())
    if kind.meat == "information":
        assert dispersion is not None
        information = np.eye(len(root)) - (directions.T * objective.penalty.ridge) @ directions
        meat = information * (dispersion / model.total_weight)
    else:
        if not kind.needs_clusters:
            totals = problem.engine.total("meat", scores_by_row, *arguments)
        meat, leverages = centring.T @ totals.meat @ centring, np.full(len(has_error), np.inf)
        most = n - n_fitted if objective.penalty.spared.all() else n
        leverages[positions] = effective_counts_of(totals.leverages, most)
    if kind.correction:
        meat = meat * kind.correction(n, n - n_fitted, min(counts, default=0))
    whitener = np.zeros(directions.shape)
    whitener[positions] = root
    repaired = None
    if kind.needs_clusters and n_clusterings > 1:
        uncentred = replace(model, centre=np.zeros(len(model.centre)))
        at = Whitening(uncentred, solution.theta, whitener, np.zeros(len(root)))
        repaired = repaired_root(meat, at, in_users_terms=model.n_outputs == 1)
    bread = Bread(Basis.identity(is_listed), root, np.zeros(0, dtype=bool))
    df = min(counts) - 1.0 if kind.needs_clusters else float(n - n_fitted)
    return Covariance(
        root=_centred(bread.around(meat) if repaired is None else repaired, model),
        gap=None,
        cluster_counts=counts,
        counts=leverages,
        df=np.full(len(has_error), df) if use_t else None,
        is_repaired=repaired is not None,
        has_error=has_error,
    )


def _listed(has_error: Array, model: Model) -> Array:
    """The table's rows among these. With several outputs, each is a difference from the first."""
    return np.asarray(
        has_error & (np.arange(len(has_error)) % model.n_outputs >= (model.n_outputs > 1))
    )


def _solved(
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
            ConvergenceWarning,
        )
    return has_error, found.columns[:, has_error[positions]]


def _root(block: Array) -> Array:
    """R with R R' equal to a block of the inverse Hessian."""
    scale = np.sqrt(block.diagonal())
    values, vectors = np.linalg.eigh(0.5 * (block + block.T) / scale / scale[:, None])
    return np.asarray(scale[:, None] * vectors * np.sqrt(np.maximum(values, 1e-15)))


def _centred(root: Array, model: Model) -> Array:
    by_term = root.reshape(len(model.centre), -1).copy()
    by_term[0] += model.centre @ by_term
    return by_term.reshape(root.shape)
