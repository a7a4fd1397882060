"""Take up a fit's own rows again, for the errors of averages that depend on absorbed effects.

A model holds no covariance of its effects, which would take a number for each pair of levels.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from parerm._covariance.absorbed import AbsorbedInfluence
from parerm._covariance.averages import errors_of_averages
from parerm._data.clusters import CLUSTER_ROLES, names_columns
from parerm._data.inputs import open_input
from parerm._engine.meter import metered
from parerm._engine.threads import single_blas_thread
from parerm._fitting.finishing import influence_of
from parerm._fitting.opening import Call
from parerm._fitting.refitting import OtherRowsError, refit
from parerm._fitting.settings import Settings, Strength
from parerm._results.fitted import Fitted
from parerm._sandwich import covariance_root, unit_rows
from parerm._text import listed, quoted
from parerm._typing import Array

# Averages share a round, and each adds a column for every level.
_MOST_AT_ONCE, _MOST_CELLS = 200, 2**24


@dataclass(frozen=True)
class AbsorbedErrors:
    """``order`` has the fitted model's position of each level, as the refit numbers them."""

    fitted: Fitted
    influence: AbsorbedInfluence
    order: Array

    def __call__(self, of_terms: Array, of_levels: Array, *, are_predictions: bool) -> Array:
        """The standard errors, from gradients with a row for each average."""
        step, parts = max(min(_MOST_AT_ONCE, _MOST_CELLS // len(self.order)), 1), []
        kind = (str(self.fitted.cov_type), self.fitted.report.dispersion)
        for run in (slice(start, start + step) for start in range(0, len(of_terms), step)):
            gradients = (of_terms[run].T, np.ascontiguousarray(of_levels[run, self.order].T))
            parts.append(
                errors_of_averages(
                    self.influence, *gradients, *kind, are_predictions=are_predictions
                )
            )
        return np.concatenate(parts)


@contextmanager
def absorbed_errors(
    fitted: Fitted, settings: Settings, X: Any, rows: Mapping[str, Any]
) -> Iterator[AbsorbedErrors]:
    """Raises ``OtherRowsError`` unless X and ``rows`` hold all that the fit was given."""
    rows = {"y": None, "clusters": None, **rows}
    _check_roles(fitted, X, rows)
    if settings.strength.value and not fitted.alpha and settings.drop_first == "auto":
        settings = replace(settings, drop_first=False)  # as the penalty had coded the factors
    strength = Strength(fitted.alpha, on_sum=False)
    cov_type = "auto" if fitted.has_default_errors else fitted.cov_type
    settings = replace(settings, cov_type=cov_type, strength=strength)
    # Weights that the call gives may be meant for the average alone.
    given = None if "sample_weight" in fitted.named else rows["sample_weight"]
    with single_blas_thread(), metered(settings.progress, "diagnostics") as meter:
        for weights in [given] if given is None or fitted.is_frequency else [given, None]:
            call = Call.of(X, **{**rows, "sample_weight": weights})
            try:
                prepared, solution, _ = refit(fitted, settings, call, meter)
                break
            except ValueError as error:
                if weights is None or fitted.is_frequency:
                    is_named = isinstance(error, OtherRowsError)
                    raise error if is_named else OtherRowsError("they cannot be fitted") from error
        influence = influence_of(settings, prepared, solution)
        assert isinstance(influence, AbsorbedInfluence)
        _check_estimate(fitted, influence, settings.tol)
        yield AbsorbedErrors(fitted, influence, _order(fitted, influence))


def _check_roles(fitted: Fitted, X: Any, rows: Mapping[str, Any]) -> None:
    if fitted.target is None and rows["y"] is None:
        raise OtherRowsError("y is missing")
    ways = (
        () if rows["clusters"] is not None else CLUSTER_ROLES[: len(fitted.report.cluster_counts)]
    )
    ways = () if fitted.clustered_by else ways
    if any(role not in fitted.named for role in ways):
        raise OtherRowsError("clusters is missing")
    roles = ["sample_weight", *ways, *["y"] * (rows["y"] is None)]
    needed = [fitted.named[role] for role in roles if role in fitted.named]
    if absent := [name for name in needed if not names_columns(name, open_input(X).columns)]:
        raise OtherRowsError(f"X lacks {listed(absent)}")


def _check_estimate(fitted: Fitted, influence: AbsorbedInfluence, tol: float) -> None:
    """A column that was shifted or scaled leaves the deviance as it was, but not the estimate."""
    estimates, end, moments = fitted.estimates, influence.fit.end, influence.objective.moments
    counts = influence.cluster_meat.n_clusters if influence.n_ways else None
    if fitted.report.cluster_counts != (() if counts is None else tuple(counts)):
        raise OtherRowsError("their clusters differ from the fit's")
    if estimates.separated.any() or (fitted.effects and fitted.effects.n_diverging):
        is_compared = ~estimates.undetermined & (np.arange(len(estimates.coef)) > 0)
    else:
        is_compared = ~estimates.undetermined
    # Each fit may stop tol standard errors short, by the rows' own sandwich.
    meat = influence.row_meat.outer
    errors = unit_rows(covariance_root(meat, influence.whitener))[1]
    of_mean = (
        np.sqrt(end.totals.gradient_squares)
        / end.curvatures[: influence.panels.graph.n_first].sum()
    )
    errors[0] = of_mean + errors @ moments.terms.rms()
    slack = 5.0 * max(tol, fitted.report.distance) * errors + 1e-9 * np.abs(estimates.coef)
    if (differ := is_compared & (np.abs(influence.solution.theta - estimates.coef) > slack)).any():
        term = fitted.schema.terms[np.flatnonzero(differ)[-1]]
        raise OtherRowsError(f"they give another estimate of {quoted(term)}")


def _order(fitted: Fitted, influence: AbsorbedInfluence) -> Array:
    assert fitted.effects is not None
    order, start = np.empty(influence.panels.graph.bounds[-1], np.intp), 0
    pairs = zip(fitted.effects.factors, influence.solution.estimate.effects.factors, strict=True)
    for position, (saved, found) in enumerate(pairs):
        is_fitted, keys = ~np.isnan(saved.values), found.levels.keys[~np.isnan(found.values)]
        if not np.array_equal(saved.levels.keys[is_fitted], keys):
            raise OtherRowsError(f"the levels of {quoted(saved.name)} differ from the fit's")
        order[influence.panels.levels(position)] = start + np.flatnonzero(is_fitted)
        start += len(is_fitted)
    return order
