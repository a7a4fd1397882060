"""``parerm.combine``: one model from the shares of several sites."""

from __future__ import annotations

import operator
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from parerm._data.coding import united
from parerm._data.schema import Schema
from parerm._data.uniting import parts_of, with_every_level
from parerm._engine.meter import Meter
from parerm._engine.threads import single_blas_thread
from parerm._estimators.agreement import refuse_disagreement
from parerm._estimators.restore import restored
from parerm._fitting.finishing import warn_of_caveats
from parerm._fitting.measuring import objective_of
from parerm._fitting.settings import Settings
from parerm._memory import count_bytes
from parerm._pooling import pooling
from parerm._pooling.site_sums import Share
from parerm._results.fitted import NEXT_ROUND, Fitted, Ledger, groups_of, term_names
from parerm._results.share import SiteSums
from parerm._solvers.digest import Digest
from parerm._solvers.drift import Travel, indicators
from parerm._solvers.meeting import meet
from parerm._solvers.objective import Objective
from parerm._solvers.problem import Solution
from parerm._storage.shares import opened_share
from parerm._text import counted, listed, printable
from parerm._typing import Array
from parerm._warnings import AveragingWarning, warn
from parerm.losses import Loss


def combine(shares: Iterable[Any], *, family: Loss | None = None) -> Any:
    """Make one model of the shares that several sites have made with ``estimator.share``.

    Shares at the sites' own fits give a first model, whose distance from the pooled fit is not
    known. Until ``report_.converged``, have every site share again ``at`` the last model, and
    combine those. Least squares has its exact coefficients after the first round.

    Parameters
    ----------
    shares : list of shares, or of the paths that they were saved to
        One from each site, all of one model and one round.
    family : parerm.losses.Loss, optional
        The loss, if it is your own and the shares are files. They have only its name.

    Returns
    -------
    estimator
        Fitted, of the class and with the parameters that made the first share.

    Examples
    --------
    >>> from parerm import LinearRegression, combine
    >>> north = [[0.0], [1.0], [2.0]] * 9, [1.0, 3.5, 5.0] * 9
    >>> south = [[1.0], [2.0], [3.0]] * 9, [2.5, 5.0, 7.0] * 9
    >>> shares = [LinearRegression(cov_type="model").share(*rows) for rows in (north, south)]
    >>> combine(shares).coef_.round(2)
    array([2.])
    """
    if isinstance(shares, str | os.PathLike | Share):
        shares = [shares]
    named = [_opened(share, k, family) for k, share in enumerate(shares)]
    if not named:
        raise ValueError("There are no shares to combine.")
    name, first = named[0]
    try:
        estimator = restored(first._estimator)
    except ValueError as error:
        raise ValueError(f"{name}: the share is damaged: {error}.") from None
    settings = estimator._settings()
    if cause := pooling.obstacle(settings):
        raise ValueError(f"{name}: the share is damaged: {cause}.")
    refuse_disagreement([(name, share._estimator, share._sums) for name, share in named])
    with single_blas_thread(), Meter() as meter:
        fitted = _combined(settings, [share._sums for _, share in named], meter)
    return estimator._set_fitted(fitted, fitted.report.rounds)


def _opened(share: Any, position: int, family: Loss | None) -> tuple[str, Share]:
    if isinstance(share, Share):
        return f"share {position + 1}", share
    if not isinstance(share, str | os.PathLike):
        raise TypeError(
            f"Give what estimator.share returns, or its file's path, not a {type(share).__name__}."
        )
    return printable(share), Share(*opened_share(share, family))


def _combined(settings: Settings, sites: Sequence[SiteSums], meter: Meter) -> Fitted:
    first, meeting = sites[0], sites[0].meeting
    # A model that the sites met at has chosen the baselines, and they stay.
    schema = united([site.schema for site in sites], None if meeting else settings.reference)
    pooling.refuse_too_many(schema.n_terms * first.digest.n_outputs)
    terms = parts_of(schema)
    digests = [s.digest.in_terms(parts_of(with_every_level(s.schema)), terms) for s in sites]
    moments = reduce(operator.add, (digest.moments for digest in digests))
    centre = np.where(
        (np.arange(schema.n_terms) > 0) & settings.fit_intercept, moments.terms.mean, 0.0
    )
    objective = objective_of(settings, schema, moments, centre)
    if not objective.has_finite_start:
        raise ValueError("The sites' rows lack a class or have one target, so there is no fit.")
    point, last_distance = None, None
    if meeting is not None:
        point = meeting.theta(schema.terms, objective)
        last_distance = meeting.last_distance if meeting.n_rows == moments.n_rows else None
    solution, distance = meet(objective, digests, settings.tol, point, last_distance)
    doubt = _doubt(solution, objective, schema, point, distance, last_distance)
    n_rounds = 1 if meeting is None else meeting.round
    facts = {
        "method": "combine",
        "route": f"sums at {'one model' if meeting else 'the own fit of each site'}; a Newton step",
        "n_dropped": sum(site.n_dropped for site in sites),
        "missing_by_column": dict(
            sum((Counter(s.missing_by_column) for s in sites), Counter[str]())
        ),
        "n_shards": len(sites),
        "rounds": n_rounds,
        "data_reads": 0,
        "bytes_sent": count_bytes([site.digest for site in sites]),
        "seconds": meter.seconds,
        "doubt": doubt,
    }
    counts = pooling.rows_of_levels(objective, schema)
    estimates, report, cov_type = pooling.results_of(settings, objective, solution, counts, facts)
    digest = Digest.of_solution(objective, solution)
    assert digest is not None
    groups, no_step = groups_of(schema), np.zeros(len(counts))
    still = Travel.none(len(counts), len(groups) * digest.n_outputs)
    moved = (still.after(own, groups, objective, solution.theta, no_step) for own in digests)
    fitted = Fitted(
        schema,
        first.loss,
        estimates,
        report,
        settings.strength.alpha(moments.weight),
        settings.fit_intercept,
        cov_type,
        first.named,
        has_offset=first.has_offset,
        is_frequency=settings.is_frequency,
        numbering=first.numbering,
        na_values=first.na_values,
        penalty_factor=settings.penalty_factor,
        ledger=Ledger(digest, sum(moved, still), last_distance=distance),
    )
    if meeting is not None and meeting.n_rows not in (None, moments.n_rows):
        warn(
            f"These shares have {counted(moments.n_rows, 'row')}, and the last round's had "
            f"{meeting.n_rows:,}. If a site is missing, so are its rows from the model."
        )
    if "sample_weight" not in first.named:
        pooling.warn_of_missing_weights(settings, [digest.moments for digest in digests])
    # That the rounds are not over is said below, with its own remedy.
    warn_of_caveats(settings, replace(fitted, report=replace(report, converged=True)), n_rounds)
    if doubt:
        warn(doubt, AveragingWarning)
    return fitted


def _doubt(
    solution: Solution,
    objective: Objective,
    schema: Schema,
    point: Array | None,
    distance: float | None,
    last_distance: float | None,
) -> str | None:
    if solution.converged:
        return None
    if point is None or distance is None:
        return (
            "Another round is needed: after the first, the distance from the pooled fit is not "
            f"known, and the intervals may not cover. To go on, {NEXT_ROUND}."
        )
    lead = (
        f"Another round is needed: the model that the sites were given lay {distance:.3g} standard "
        f"errors from the pooled fit, and this one is a step nearer. To go on, {NEXT_ROUND}."
    )
    # A separated term moves by about 1 in every round, and keeps the distance at 1 or more.
    sizes = np.where(indicators(objective.moments), 1.0, np.sqrt(objective.moments.terms.variance))
    moving = np.abs(solution.theta - point) * np.repeat(sizes, objective.model.n_outputs) > 0.3
    if last_distance and distance > 0.5 * last_distance and objective.may_separate and moving.any():
        return (
            f"{lead} But some terms keep moving, as separated ones do for ever: "
            f"{listed(term_names(schema, moving))}. If they are, merge rare levels or add a "
            "penalty, and start again."
        )
    return lead
