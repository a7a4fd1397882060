"""Add rows to a fitted model, without the rows that it has."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from parerm._data.schema import Schema
from parerm._data.witnesses import is_coarser
from parerm._engine.meter import metered
from parerm._engine.threads import single_blas_thread
from parerm._fitting.finishing import Origin, finish, warn_of_caveats
from parerm._fitting.modelling import objective_of
from parerm._fitting.new_files import RepeatWarning, files_read, without_files
from parerm._fitting.opening import Call, open_like
from parerm._fitting.settings import Settings
from parerm._fitting.steps import fit_model
from parerm._fitting.unpenalised import with_unpenalised
from parerm._pooling import pooling, repeats
from parerm._results.diagnoses import ASSIGNED
from parerm._results.fitted import REFIT, Batch, Fitted, RunningSums, groups_of
from parerm._results.report import UNRECORDED_ROUTE
from parerm._shard.moments import Moments
from parerm._solvers.objective import Objective
from parerm._solvers.problem import Goal, Problem, Solution
from parerm._solvers.rank import moved_by
from parerm._solvers.refine import refine
from parerm._solvers.route import Route, Steps, is_small
from parerm._solvers.sufficient import (
    PredictorShift,
    SufficientStatistics,
    estimate_drift,
    stale_directions,
    with_statistics,
)
from parerm._text import counted, listed
from parerm._typing import Array
from parerm._warnings import warn
from parerm.losses._family import family_of

# Drift only grows, so the advice comes well before the intervals suffer.
_MOST_DRIFT = 0.1


def add_rows(
    settings: Settings, earlier: Fitted | None, call: Call, owner: str
) -> tuple[Fitted, int]:
    if earlier is None:
        return fit_model(replace(settings, keeps_sums=True), call)
    running_sums = _running_sums_of(earlier)
    settings = replace(settings.with_delta_of(earlier.loss), earlier=earlier)
    with single_blas_thread(), metered(settings.progress, "update") as meter:
        source, coding = open_like(earlier, settings, call)
        if not source.table.is_table and (width := len(source.roles.features)) != len(
            earlier.schema.features
        ):
            raise ValueError(
                f"X has {width} features, but {owner} is expecting {len(earlier.schema.features)} "
                "features as input."
            )
        new, known = without_files(source, running_sums.files)
        has_sites = any(isinstance(b, Batch) and b.is_shared for b in running_sums.batches)
        if new is None:
            _pass_over(f"the rows of {listed(file.name for file in known.taken)}", has_sites)
            return earlier, 0
        source = replace(new, roles=replace(new.roles, sought=b"".join(running_sums.witnesses)))
        dataset, added, peaks = pooling.load_rows(settings, source, coding, meter)
        if settings.varies_alpha:
            # The strength that cross-validation chose on the first rows stays.
            chosen = earlier.alpha / replace(settings.strength, value=1.0).alpha(
                running_sums.sufficient.moments.weight
            )
            settings = replace(settings, strength=replace(settings.strength, value=chosen))
        schema = dataset.schema
        old = running_sums.sufficient.in_terms(earlier.schema.terms, schema.terms)
        objective = _objective(settings, schema, added, old)
        rows = Problem.pooled(objective, dataset.engine)
        problem = with_statistics(rows, [old])
        positions = _positions(earlier, schema)
        before, was_separated = np.zeros((2, len(objective.free)))
        before[positions] = earlier.estimates.coef
        was_separated[positions] = earlier.estimates.separated
        batches = [repeats.widened(b, positions, len(before)) for b in running_sums.batches]
        # The loss of all rows is exact only if they came at once, or for least squares.
        is_exact = not batches or family_of(objective.model.loss).is_quadratic
        whole = repeats.batch_of(old.moments, before if is_exact else None, old.loss)
        whole = replace(whole, is_shared=has_sites)
        copy = repeats.earlier_copy(rows, added, old, [*batches, whole])
        n_found, is_sure = repeats.count_old(running_sums.witnesses, dataset.census)
        if copy is not None and (is_sure or _is_no_chance(added, n_found)):
            _pass_over(f"these {added.n_rows:,} rows", isinstance(copy, Batch) and copy.is_shared)
            return earlier, 0
        is_rounded = is_coarser(dataset.census.witnesses, b"".join(running_sums.witnesses[-1:]))
        repeats.refuse_overlap(known, n_found, is_sure, is_rounded)
        if known.shared:
            warn(
                f"A site has shared some rows of {listed(known.shared)}. If where= (--where) keeps "
                "any of those, they now count twice.",
                RepeatWarning,
            )
        solution = _still_separated(objective, _solve(settings, problem), before, was_separated > 0)

        sufficient = SufficientStatistics.of_solution(objective, solution)
        assert sufficient is not None
        groups, step = groups_of(schema), objective.model.uncentred(solution.theta) - before
        shift = running_sums.shift or PredictorShift.none(
            len(positions), len(groups) * earlier.n_outputs
        )
        shift = shift.widened(positions, len(before))
        shift = shift.after(old, groups, objective, solution.theta, step)
        # The rows that were predicted perfectly left no curvature, and now they would have some.
        if ((was_separated > 0) & ~solution.separated).any():
            shift = replace(shift, second=math.inf)
        of_old = _earlier_peaks(earlier, positions, old)
        peaks = pooling.pooled_peaks(objective.moments, [old.moments, added], [of_old, peaks])
        drift = estimate_drift(shift, problem, solution, sufficient, groups, peaks)
    counts = np.minimum(
        pooling.rows_of_levels(objective, schema, peaks),
        _grown_counts(earlier, positions, old, objective),
    )
    solution = replace(solution, distance=solution.distance + drift, distance_is_estimate=drift > 0)
    origin = Origin.united([earlier, Origin.of(source, dataset.census)])
    old_loss, _ = old.centred_at(objective.model.centre).at(solution.theta)
    loss = (objective.moments.weight * solution.loss - old.moments.weight * old_loss) / added.weight
    batches = [*(batches or [whole]), repeats.batch_of(added, before + step, loss)]
    files = (*running_sums.files, *files_read(source, dataset.census.witnesses))
    witnesses = (*running_sums.witnesses, dataset.census.witnesses)
    outcome = pooling.outcome_of_sums(
        settings,
        objective,
        solution,
        counts,
        schema=schema,
        origin=replace(origin, read_options=source.table.read_options or earlier.read_options),
        meter=meter,
        method="update",
        route=f"the sums of {counted(earlier.report.n_rows, 'earlier row')}; Newton steps",
        n_shards=dataset.engine.n_shards,
        doubt=_drift_warning(drift),
        running_sums=RunningSums(sufficient, shift, tuple(batches), None, files, witnesses),
        stale=stale_directions(shift, sufficient, groups, peaks)
        if pooling.keeps_residuals(settings)
        else None,
    )
    fitted = replace(finish(settings, outcome), selection=earlier.selection, search=earlier.search)
    fitted = with_unpenalised(settings, fitted, objective, solution)
    if "sample_weight" not in earlier.named:
        pooling.warn_of_missing_weights(settings, [old.moments, added])
    warn_of_caveats(settings, fitted, solution.n_iter)
    return fitted, solution.n_iter


def _is_no_chance(added: Moments, n_witnesses: int) -> bool:
    """That these rows have the sums of an earlier batch."""
    may_be_chance, are_few = repeats.may_be_chance(added), added.n_rows < repeats.FEWEST_RECOGNISED
    if not may_be_chance and (n_witnesses or not are_few):
        return True
    if not (may_be_chance and are_few):  # which happens all the time
        warn(
            f"These {added.n_rows:,} rows have the same sums as some that the model has. With so "
            "few distinct values that may be chance, so they were added. If they are the same "
            "rows, they now count twice.",
            RepeatWarning,
        )
    return False


def _pass_over(rows: str, are_shared: bool) -> None:
    """Further passes are usual in scikit-learn, but a site's rows come again only by mistake."""
    if are_shared:
        raise ValueError(
            f"The model already has {rows}, so they would count twice. Give each row once."
        )
    warn(
        f"The model already has {rows}, and they would count twice. It stays as it was: one pass "
        "is enough.",
        repeats.AnotherPassWarning,
    )


def _running_sums_of(earlier: Fitted) -> RunningSums:
    if earlier.is_assigned:
        raise ValueError(ASSIGNED)
    if earlier.running_sums is not None:
        return earlier.running_sums
    pooling.refuse_too_many(len(earlier.estimates.coef))
    if earlier.report.route == UNRECORDED_ROUTE:
        cause = "it was saved in format version 1, which lacks the sums of its rows"
    elif earlier.cov_type is None:
        cause = "its fit had no covariance, and so never summed its rows' Hessian and meat"
    else:
        cause = "its fit did not keep the sums of its rows"
    raise ValueError(
        f"Rows cannot be added to this model, because {cause}. Once, {REFIT}, and leave cov_type "
        "at its default."
    )


def _objective(
    settings: Settings, schema: Schema, added: Moments, old: SufficientStatistics
) -> Objective:
    # Which columns can be centred follows from how the new rows are stored.
    typical = np.where(added.is_dense | (added.typical != 0), old.moments.terms.mean, 0.0)
    return objective_of(settings, schema, added + replace(old.moments, typical=typical))


def _solve(settings: Settings, problem: Problem) -> Solution:
    route = Route(steps=Steps.NEWTON, polish=is_small(problem) and problem.engine.is_cached)
    return refine(
        problem, route, Goal(tol=settings.tol, max_iter=settings.max_iter, needs_sandwich=True)
    )


def _positions(earlier: Fitted, schema: Schema) -> Array:
    """Where the earlier coefficients are among the new ones."""
    position, q = {term: j for j, term in enumerate(schema.terms)}, earlier.n_outputs
    return np.array([q * position[term] + k for term in earlier.schema.terms for k in range(q)])


def _still_separated(
    objective: Objective, solution: Solution, before: Array, was_separated: Array
) -> Solution:
    """A separated term that the new rows lack looks aliased. It keeps its mark and its value."""
    kept = solution.aliased & was_separated
    if not kept.any():
        return solution
    *others, of_aliased = solution.null_directions
    directions = of_aliased[:, kept[solution.aliased]]
    return replace(
        solution,
        theta=solution.theta + directions @ before[kept],
        aliased=solution.aliased & ~kept,
        null_directions=(*others, directions, of_aliased[:, ~kept[solution.aliased]]),
        separated=solution.separated | moved_by(objective, directions),
    )


def _earlier_peaks(earlier: Fitted, positions: Array, old: SufficientStatistics) -> Array:
    """From the rows that each error rested on, if those are known."""
    counts = np.full(old.axes.shape[1], np.inf)
    if earlier.estimates.effective_counts is not None:
        counts[positions] = earlier.estimates.effective_counts
    fewest = counts.reshape(-1, earlier.n_outputs).min(axis=1).clip(min=1.0)
    return np.asarray(old.moments.terms.variance * old.moments.n_effective / fewest)


def _grown_counts(
    earlier: Fitted, positions: Array, old: SufficientStatistics, objective: Objective
) -> Array:
    """The rows that each error rested on, grown as its column's sum of squares has."""
    counts = np.full(len(objective.free), np.inf)
    if earlier.estimates.effective_counts is not None:
        counts[positions] = earlier.estimates.effective_counts
    then, now = (m.weight * m.terms.variance for m in (old.moments, objective.moments))
    growth = np.divide(now, then, out=np.full_like(now, np.inf), where=then > 0)
    return np.asarray(np.where(counts > 0, counts, np.inf) * np.repeat(growth, earlier.n_outputs))


def _drift_warning(drift: float) -> str | None:
    if drift <= _MOST_DRIFT:
        return None
    size = f"about {drift:.2g} standard errors" if math.isfinite(drift) else "an unknown distance"
    return (
        f"The model may have drifted {size} from the pooled fit of all its rows, because its "
        f"coefficients have moved since the earlier ones were added. To remove that, {REFIT}."
    )
