"""One model from the shares of several sites, if those agree."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import chain, combinations
from typing import Any

import numpy as np

from parerm._data.coding import united
from parerm._data.formula_schema import FormulaSchema
from parerm._data.schema import Schema
from parerm._data.uniting import (
    parts_of,
    refuse_other_kinds,
    refuse_other_truth_values,
    with_every_level,
)
from parerm._engine.meter import Meter
from parerm._engine.threads import single_blas_thread
from parerm._fitting.finishing import Origin, finish, warn_of_caveats
from parerm._fitting.modelling import objective_of
from parerm._fitting.new_files import RepeatWarning
from parerm._fitting.settings import Settings
from parerm._fitting.unpenalised import with_unpenalised
from parerm._memory import count_bytes
from parerm._pooling import pooling, repeats
from parerm._results.fitted import NEXT_ROUND, Fitted, RunningSums, SiteSums, groups_of, term_names
from parerm._shard.sums import take_terms, term_positions
from parerm._solvers.objective import Objective
from parerm._solvers.problem import Solution
from parerm._solvers.sufficient import (
    PredictorShift,
    SufficientStatistics,
    combined_step,
    indicators,
    stale_directions,
)
from parerm._storage.sections import write_loss
from parerm._text import counted, listed, printable
from parerm._typing import Array
from parerm._warnings import warn

_MOST_SHOWN = 200
_SETTINGS = (
    "fit_intercept",
    "reference",
    "drop_first",
    "class_weight",
    "penalty_factor",
    "cov_type",
    "use_t",
)
_REMEDIES = {
    "the classes": "If a site lacks a class, have all pass as at= (--at) the model of one that has "
    "all.",
    "the numbering of LIBSVM files": "Give every site the same n_features (--n-features) and "
    "zero_based (--zero-based).",
}


@dataclass(frozen=True)
class Site:
    """A share, under the name that messages give it, and the estimator that made it."""

    name: str
    class_name: str
    settings: Settings
    sums: SiteSums


def refuse_disagreement(sites: Sequence[Site]) -> None:
    name, sums, ours = sites[0].name, sites[0].sums, _model_of(sites[0])
    for site in sites[1:]:
        other, their_sums, theirs = site.name, site.sums, _model_of(site)
        for fact in (fact for fact in ours if ours[fact] != theirs[fact]):
            one, another = (printable(repr(m[fact]))[:_MOST_SHOWN] for m in (ours, theirs))
            remedy = _REMEDIES.get(fact, "Every site must fit the same model.")
            raise ValueError(
                f"The shares are of different models. They differ in {fact}: {name} has {one}, and "
                f"{other} has {another}. {remedy}"
            )
        refuse_other_kinds(list(sums.schema.factors), list(their_sums.schema.factors), name, other)
        _refuse_other_terms(name, sums.schema, other, their_sums.schema)
        _refuse_other_round(name, sums, other, their_sums)


def _check_repeats(sites: Sequence[Site]) -> None:
    batches = [repeats.batch_of(site.sums.sufficient.moments) for site in sites]
    files = [{file.identity: file.where for file in site.sums.files} for site in sites]
    doubts = []
    for j, k in combinations(range(len(sites)), 2):
        one, other, pair = sites[j], sites[k], f"{sites[j].name} and in {sites[k].name}"
        first, second = one.sums.sufficient, other.sums.sufficient
        is_alike = repeats.are_alike(batches[j], batches[k])
        is_alike = is_alike and repeats.are_equal(first.loss, second.loss, first)
        filters = {own[file] for file in files[j].keys() & files[k] for own in (files[j], files[k])}
        is_same = first is second or one.name == other.name or None in filters
        if is_same or (is_alike and not repeats.may_be_chance(first.moments)):
            raise ValueError(
                f"The same rows are given twice, in {pair}. Give one share from each site."
            )
        if filters:
            doubts.append(
                f"Filtered rows of one file are in {pair}. Any that both filters keep count twice, "
                "so check that there are none."
            )
        elif is_alike:
            doubts.append(
                f"The same sums are in {pair}. With so few distinct values that may be chance, so "
                "both were taken. If they are the same rows, they now count twice."
            )
    if doubts:
        warn(doubts[0], RepeatWarning)


def differing_settings(ours: Settings, theirs: Settings) -> list[str]:
    one, another = _of_settings(ours), _of_settings(theirs)
    return [fact for fact in one if one[fact] != another[fact]]


def _of_settings(settings: Settings) -> dict[str, Any]:
    """All that decides the pooled fit and its errors, and nothing of how a site runs."""
    loss = write_loss(settings.loss)
    return {
        "the family": " ".join([loss.name, *(f"{k}={v}" for k, v in loss.parameters.items())]),
        "the formula": settings.formula and "".join(settings.formula.text.split()),
        "the penalty": settings.strength.value,
        "frequency weights": settings.is_frequency,
        "min_frequency": settings.min_frequency,
        "indicators of missing values": settings.keeps_missing,
        **{name: getattr(settings, name) for name in _SETTINGS},
    }


def _model_of(site: Site) -> dict[str, Any]:
    sums, schema = site.sums, site.sums.schema
    return {
        "the estimator": site.class_name,
        **_of_settings(site.settings),
        "the numbering of LIBSVM files": sums.numbering,
        "the features": sorted(schema.features),
        "the columns of the target, weights and offset": dict(sums.named),
        "having an offset": sums.has_offset,
        "the classes": schema.classes,
    }


def _refuse_other_terms(name: str, ours: Schema, other: str, theirs: Schema) -> None:
    ours, theirs = with_every_level(ours), with_every_level(theirs)
    if not (isinstance(ours, FormulaSchema) and isinstance(theirs, FormulaSchema)):
        return
    refuse_other_truth_values(ours.plan, theirs.plan, name, other)
    one, another = ({*map(frozenset, chain(*schema.blocks))} for schema in (ours, theirs))
    if one != another:
        raise ValueError(
            f"The formula makes other terms in {name} than in {other}, because its dot follows the "
            "order of their columns. Write the columns out."
        )


def _refuse_other_round(name: str, sums: SiteSums, other: str, theirs: SiteSums) -> None:
    def made(site: SiteSums) -> str:
        if site.shared_point is None:
            return "at the site's own fit"
        return (
            f"in round {site.shared_point.round}, at the model {site.shared_point.fingerprint[:8]}"
        )

    if (sums.shared_point and sums.shared_point.fingerprint) != (
        theirs.shared_point and theirs.shared_point.fingerprint
    ):
        raise ValueError(
            f"The shares are of different rounds: {name} was made {made(sums)}, and {other} "
            f"{made(theirs)}. Every site must pass the same model as at= (--at), or none."
        )


def combined(named: Sequence[Site]) -> Fitted:
    refuse_disagreement(named)
    _check_repeats(named)
    with single_blas_thread(), Meter() as meter:
        return _combined(named[0].settings, [site.sums for site in named], meter)


def _combined(settings: Settings, sites: Sequence[SiteSums], meter: Meter) -> Fitted:
    first, shared_point = sites[0], sites[0].shared_point
    # A model that the sites met at has chosen the baselines, and they stay.
    schema = united([site.schema for site in sites], None if shared_point else settings.reference)
    pooling.refuse_too_many(schema.n_terms * first.sufficient.n_outputs)
    terms = parts_of(schema)
    parts = [s.sufficient.in_terms(parts_of(with_every_level(s.schema)), terms) for s in sites]
    moments = reduce(operator.add, (sufficient.moments for sufficient in parts))
    centre = np.where(
        (np.arange(schema.n_terms) > 0) & settings.fit_intercept, moments.terms.mean, 0.0
    )
    objective = objective_of(settings, schema, moments, centre)
    if not objective.has_finite_start:
        raise ValueError("The sites' rows lack a class or have one target, so there is no fit.")
    point, last_distance = None, None
    if shared_point is not None:
        point = shared_point.theta(schema.terms, objective)
        last_distance = (
            shared_point.last_distance if shared_point.n_rows == moments.n_rows else None
        )
    solution, distance = combined_step(objective, parts, settings.tol, point, last_distance)
    doubt = _doubt(solution, objective, schema, point, distance, last_distance)
    meter.rounds = 1 if shared_point is None else shared_point.round
    meter.bytes_sent = count_bytes([site.sufficient for site in sites])
    of_sites = [
        take_terms(np.array(s.peaks), term_positions(parts_of(with_every_level(s.schema)), terms))
        for s in sites
        if s.peaks
    ]
    peaks = pooling.pooled_peaks(moments, [part.moments for part in parts], of_sites)
    counts = pooling.rows_of_levels(objective, schema, peaks)
    sufficient = SufficientStatistics.of_solution(objective, solution)
    assert sufficient is not None
    groups, no_step = groups_of(schema), np.zeros(len(counts))
    still = PredictorShift.none(len(counts), len(groups) * sufficient.n_outputs)
    moved = (still.after(own, groups, objective, solution.theta, no_step) for own in parts)
    shift, stale = sum(moved, still), None
    if pooling.keeps_residuals(settings):
        stale = stale_directions(shift, sufficient, groups, peaks)
    if stale is not None:
        solution = replace(solution, converged=False)
        doubt = (
            "Another round is needed: the coefficients are exact, but the sites' residuals were "
            f"summed too far from them, so standard errors are missing. To go on, {NEXT_ROUND}."
        )
    outcome = pooling.outcome_of_sums(
        settings,
        objective,
        solution,
        counts,
        schema=schema,
        origin=Origin.united(sites),
        meter=meter,
        method="combine",
        route=("sums at one model" if shared_point else "sums at the own fit of each site")
        + "; a Newton step",
        n_shards=len(sites),
        doubt=doubt,
        running_sums=RunningSums(
            sufficient,
            shift,
            tuple(repeats.batch_of_site(part, objective) for part in parts),
            distance,
            tuple(file for site in sites for file in site.files),
        ),
        stale=stale,
    )
    fitted = with_unpenalised(settings, finish(settings, outcome), objective, solution)
    if shared_point is not None and shared_point.n_rows not in (None, moments.n_rows):
        warn(
            f"These shares have {counted(moments.n_rows, 'row')}, and the last round's had "
            f"{shared_point.n_rows:,}. If a site is missing, so are its rows from the model."
        )
    if "sample_weight" not in first.named:
        pooling.warn_of_missing_weights(settings, [sufficient.moments for sufficient in parts])
    warn_of_caveats(settings, fitted, meter.rounds)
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
