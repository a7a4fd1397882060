"""The errors of averages that depend on absorbed effects.

A model holds no covariance of its effects, which would take a number for each pair of levels.
So the fit's rows are taken up again, and each average's influence is summed like a slope's.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from parerm._covariance.absorbed import AbsorbedInfluence, AverageInfluence
from parerm._covariance.cov_types import COV_TYPES
from parerm._covariance.estimate import estimate_covariance
from parerm._data.clusters import CLUSTER_ROLES
from parerm._data.inputs import open_input
from parerm._engine.meter import metered
from parerm._engine.threads import single_blas_thread
from parerm._fitting.finishing import influence_of
from parerm._fitting.opening import Call
from parerm._fitting.refitting import OtherRowsError, refit
from parerm._fitting.settings import Settings
from parerm._results.fitted import Fitted
from parerm._sandwich import unit_rows
from parerm._text import listed
from parerm._typing import Array
from parerm._warnings import silence

# Averages share a round, and each adds a column for every level.
_MOST_AT_ONCE, _MOST_CELLS = 200, 2**24


@dataclass(frozen=True)
class AbsorbedErrors:
    """``order`` has the fitted model's position of each level, as the refit numbers them."""

    fitted: Fitted
    influence: AbsorbedInfluence
    order: Array

    def __call__(self, of_terms: Array, of_levels: Array) -> Array:
        """The standard errors, from gradients with a row for each average."""
        step = max(min(_MOST_AT_ONCE, _MOST_CELLS // len(self.order)), 1)
        runs = (slice(start, start + step) for start in range(0, len(of_terms), step))
        with silence():  # the fit has given these warnings
            return np.concatenate([self._of_few(of_terms[run], of_levels[run]) for run in runs])

    def _of_few(self, of_terms: Array, of_levels: Array) -> Array:
        cov_type, dispersion = str(self.fitted.cov_type), self.fitted.report.dispersion
        gradients = (of_terms.T, np.ascontiguousarray(of_levels[:, self.order].T))
        by_cluster = COV_TYPES[cov_type].needs_clusters
        seen, hidden = AverageInfluence.parts(self.influence, *gradients, by_cluster=by_cluster)
        parts = [(seen, cov_type), *([] if hidden is None else [(hidden, "HC1")])]
        roots: list[Any] = [
            estimate_covariance(part, kind, dispersion, use_t=False).root for part, kind in parts
        ]
        return unit_rows(np.hstack(roots))[1]


@contextmanager
def absorbed_errors(
    fitted: Fitted, settings: Settings, X: Any, rows: Mapping[str, Any]
) -> Iterator[AbsorbedErrors]:
    """Raises ``OtherRowsError`` unless X holds all that the fit was given."""
    _check_columns(fitted, X)
    settings = replace(settings, cov_type=fitted.cov_type)
    # Weights that the call gives may be meant for the average alone.
    given = None if "sample_weight" in fitted.named else rows["sample_weight"]
    with single_blas_thread(), metered(settings.progress) as meter:
        for weights in [given] if given is None or fitted.is_frequency else [given, None]:
            call = Call.of(X, None, **{**rows, "sample_weight": weights})
            try:
                prepared, solution, _ = refit(fitted, settings, call, meter)
                break
            except ValueError as error:
                if weights is None or fitted.is_frequency:
                    raise OtherRowsError(str(error).rstrip(".")) from None
        influence = influence_of(settings, prepared, solution)
        assert isinstance(influence, AbsorbedInfluence)
        yield AbsorbedErrors(fitted, influence, _order(fitted, influence))


def _check_columns(fitted: Fitted, X: Any) -> None:
    if fitted.target is None:
        raise OtherRowsError("the fit was given its target as values, and not as a column's name")
    n_named = sum(role in fitted.named for role in CLUSTER_ROLES)
    if n_named < len(fitted.report.cluster_counts):
        raise OtherRowsError("the fit was given its clusters as values, and not as a column's name")
    roles = ("y", "sample_weight", *CLUSTER_ROLES)
    needed = [fitted.named[role] for role in roles if role in fitted.named]
    if absent := [name for name in needed if name not in open_input(X).columns]:
        raise OtherRowsError(f"X lacks {listed(absent)}")


def _order(fitted: Fitted, influence: AbsorbedInfluence) -> Array:
    assert fitted.effects is not None
    order, start = np.empty(influence.panels.graph.bounds[-1], np.intp), 0
    pairs = zip(fitted.effects.factors, influence.solution.estimate.effects.factors, strict=True)
    for position, (saved, found) in enumerate(pairs):
        is_fitted = ~np.isnan(saved.values)
        if not np.array_equal(
            saved.levels.keys[is_fitted], found.levels.keys[~np.isnan(found.values)]
        ):
            raise OtherRowsError(f"the levels of {listed([saved.name])} differ from the fit's")
        order[influence.panels.levels(position)] = start + np.flatnonzero(is_fitted)
        start += len(is_fitted)
    return order
