"""Small models that are solved in stacks, and made into fitted models when they are asked for.

All that needs the rows is done in the stack, and so are the numbers of the table. What is left for
each model is ``finish``, from its sums.
"""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from parerm._covariance.automatic import AMPLE, AdjustedInfluence
from parerm._covariance.effective_counts import FEW_CELLS, FEWEST_ROWS
from parerm._covariance.stacked_errors import Adjusted, Sandwiches, adjust
from parerm._data.census import Census
from parerm._data.penalty_names import check_terms, term_factors
from parerm._data.schema import Schema
from parerm._data.source import Source
from parerm._design import Basis, Codes, Dense, Design
from parerm._engine.meter import Meter
from parerm._fitting.finishing import Origin, Outcome, finish
from parerm._fitting.modelling import objective_of
from parerm._fitting.settings import Settings, Strength
from parerm._fitting.unpenalised import STEP_TOL
from parerm._memory import reused_array
from parerm._results.fitted import Fitted, RunningSums, Unpenalised
from parerm._sandwich import Bread, Sandwich
from parerm._shard.model import choose_backend
from parerm._shard.moments import PROBE_ROWS, Moments, Spread, TargetSums, target_sums
from parerm._shard.rows import Shard
from parerm._shard.sums import RowMeans
from parerm._solvers.objective import closed_form
from parerm._solvers.problem import Solution
from parerm._solvers.route import is_small_size
from parerm._solvers.stacked import Stack, minimise, squared
from parerm._solvers.sufficient import SufficientStatistics, indicators
from parerm._typing import Array
from parerm._warnings import Note
from parerm.losses import Loss
from parerm.losses._counts import is_to_estimate
from parerm.losses._family import family_of
from parerm.losses._ordinal import is_ordinal

# A stack's columns, and the few arrays like them, should stay in the processor's cache.
_STACK_CELLS = 200_000
# The C library maps a longer vector afresh each time.
_STACK_ROWS = 16_000
_MOST_STEPS = 14
# Of a predictor in the last step. The next would be of the order of its square.
_LAST_CHANGE = 1e-5
# In standard errors: as near as the ordinary fit polishes, but for rounding.
_POLISHED = 1e-7
_MOST_REFITS = 4


def can_stack(settings: Settings) -> bool:
    """Whether a small fit with these settings takes Newton steps to the end, on all its rows."""
    family = family_of(settings.loss)
    is_special = (
        settings.has_lasso
        or settings.bounds
        or settings.varies_alpha
        or settings.absorb
        or settings.is_frequency
        or settings.class_weight is not None
        or settings.n_shards is not None
        or is_to_estimate(settings.loss)
        or is_ordinal(settings.loss)
    )
    is_plain = settings.method == "refine" and settings.cov_type in ("auto", None)
    is_free = settings.max_iter >= 2 * _MOST_STEPS and settings.tol >= _POLISHED
    return family.is_built_in and family.is_likelihood and is_plain and is_free and not is_special


@dataclass(frozen=True)
class Member:
    """One group's model. Its rows are a run of a shard that other groups may share."""

    group: int
    source: Source
    schema: Schema
    loss: Loss
    census: Census
    notes: tuple[Note, ...]
    shard: Shard
    start: int
    n_rows: int


@dataclass(frozen=True, kw_only=True)
class _Measures:
    """The parts of each fit's ``Moments``. ``terms`` and ``centre`` have the intercept."""

    n_rows: Array
    weight: Array
    n_effective: Array
    least_weight: Array
    terms: Spread
    target: Spread
    offset: Spread
    centre: Array
    row_cost: Array
    is_dense: Array
    is_single: Array
    targets: list[TargetSums]

    def moments(self, k: int, backend: str) -> Moments:
        spreads = (self.terms, self.target, self.offset)
        terms, target, offset = (Spread(s.mean[k, ...], s.variance[k, ...]) for s in spreads)
        return Moments(
            int(self.n_rows[k]),
            float(self.weight[k]),
            float(self.n_effective[k]),
            terms,
            target,
            offset,
            self.centre[k],
            float(self.row_cost[k]),
            self.is_dense[k],
            self.is_single[k],
            self.targets[k],
            float(self.least_weight[k]),
            frozenset([backend]),
        )

    @property
    def is_indicator(self) -> Array:
        # It goes by the terms' spread alone, of any shape.
        return indicators(self)  # type: ignore[arg-type]


@dataclass(frozen=True, kw_only=True)
class _Ends:
    """Where the fits ended. ``means`` has the fields of ``RowMeans``, and the rest is of terms."""

    theta: Array
    remainder: Array
    root: Array
    meat: Array
    distance: Array
    loss: Array
    means: Array
    adjusted: Adjusted | None
    coef: Array
    covariance: Array
    is_plain: Array

    @property
    def numbers(self) -> Array:
        """Each term's estimate, error and degrees of freedom."""
        errors = np.sqrt(np.einsum("gjj->gj", self.covariance))
        df = np.full_like(errors, np.nan) if self.adjusted is None else self.adjusted.df.clip(min=1)
        return np.stack([self.coef, errors, df], axis=1)


@dataclass(frozen=True, kw_only=True)
class _Unpenalised:
    """``undoing`` removes a fit's penalty in one step. Others have a place among the ``refits``."""

    undoing: Array
    places: Array
    refits: _Ends | None
    numbers: Array
    is_plain: Array


@dataclass(frozen=True, kw_only=True)
class _Solved:
    measures: _Measures
    ends: _Ends
    numbers: Array
    null_loss: Array | None
    n_steps: Array
    unpenalised: _Unpenalised | None
    backend: str
    seconds: float


@dataclass(frozen=True)
class Stacked:
    """One fit of a stack."""

    group: int
    schema: Schema
    loss: Loss
    origin: Origin
    notes: tuple[Note, ...]
    solved: _Solved
    place: int

    @property
    def numbers(self) -> Array:
        """For each listed term the estimate, its error, and its degrees of freedom."""
        return np.asarray(self.solved.numbers[self.place])

    @property
    def unpenalised_numbers(self) -> Array | None:
        found = self.solved.unpenalised
        return None if found is None else np.asarray(found.numbers[self.place])

    def fitted(self, settings: Settings) -> tuple[Fitted, int]:
        """The model, and the number of its updates."""
        solved, k = self.solved, self.place
        fitted, found = self._finished(settings, solved.ends, k), solved.unpenalised
        if found is None:
            return fitted, int(solved.n_steps[k])
        if found.refits is not None and found.places[k] >= 0:
            bare = replace(settings, strength=Strength(0.0, on_sum=False))
            tested = self._finished(bare, found.refits, found.places[k])
        else:
            own, first = fitted.estimates, int(not settings.fit_intercept)
            undoing = np.eye(len(own.coef))
            undoing[first:, first:] = found.undoing[k]
            assert own.covariance_root is not None
            moved = replace(
                own, coef=undoing @ own.coef, covariance_root=undoing @ own.covariance_root
            )
            tested = replace(fitted, estimates=moved)
        unpenalised = Unpenalised(
            estimates=tested.estimates,
            cov_type=tested.cov_type,
            dispersion=tested.report.dispersion,
        )
        return replace(fitted, unpenalised=unpenalised), int(solved.n_steps[k])

    def _finished(self, settings: Settings, ends: _Ends, j: int) -> Fitted:
        """``j`` is this fit's place among the ends."""
        solved, k, first = self.solved, self.place, int(not settings.fit_intercept)
        moments = solved.measures.moments(k, solved.backend)
        objective = objective_of(settings, self.schema, moments, solved.measures.centre[k])
        *means, n_flat = ends.means[j].tolist()
        own, none = RowMeans(*means), np.zeros(len(objective.free), dtype=bool)
        bread = Bread(Basis.identity(objective.free), ends.root[j], none[first:])
        expected = own.dispersion / moments.n_effective
        null_loss = closed_form(objective) if solved.null_loss is None else solved.null_loss[k]
        solution = Solution(
            theta=np.append(np.zeros(first), ends.theta[j]),
            loss=float(ends.loss[j]),
            n_iter=int(solved.n_steps[k]),
            converged=True,
            distance=float(ends.distance[j]),
            distance_is_estimate=False,
            remainder=np.append(np.zeros(first), ends.remainder[j]),
            aliased=none,
            separated=none,
            sandwich=Sandwich(bread, ends.meat[j], 1.0, expected, objective.meat_ridge),
            pearson=own.pearson,
            means=own,
            n_flat=int(n_flat),
            null_loss=None if null_loss is None else float(null_loss),
        )
        adjusted, meter = ends.adjusted, Meter()
        meter.data_reads, meter.rounds = 1, solution.n_iter + 2
        sufficient = (
            None if adjusted is None else SufficientStatistics.of_solution(objective, solution)
        )
        fitted = finish(
            settings,
            Outcome(
                schema=self.schema,
                origin=self.origin,
                objective=objective,
                solution=solution,
                alpha=settings.strength.alpha(moments.weight),
                influence=lambda: AdjustedInfluence(
                    objective=objective,
                    solution=solution,
                    found=adjusted.found(j),  # type: ignore[union-attr]
                ),
                meter=meter,
                method=settings.method,
                route=f"null model start; Newton steps in a stack; {solved.backend} back end",
                n_shards=1,
                running_sums=None
                if sufficient is None
                else RunningSums(sufficient, witnesses=(b"",)),
            ),
        )
        return replace(fitted, report=replace(fitted.report, seconds=solved.seconds))


def fit_stacks(settings: Settings, members: Sequence[Member]) -> Iterator[Stacked]:
    """Of those members that are small, and plainly solved."""
    origins: dict[Any, Origin] = {}
    for stack in _in_stacks(settings, members):
        with np.errstate(all="ignore"):
            solved, is_plain = _solve(settings, stack)
        for place in np.flatnonzero(is_plain).tolist():
            own = stack[place]
            key = own.group if own.census.n_dropped else own.census.binary
            if key not in origins:
                origins[key] = Origin.of(own.source, own.census)
            yield Stacked(own.group, own.schema, own.loss, origins[key], own.notes, solved, place)


def _in_stacks(settings: Settings, members: Sequence[Member]) -> Iterator[list[Member]]:
    """With the same number of terms, and about the same number of rows."""
    by_size = defaultdict(list)
    for member in members:
        n_rows, size = member.n_rows, member.schema.n_terms
        # On more rows, the ordinary fit takes its leverages from a sample, or stops at tol.
        is_whole = 2 * size < n_rows <= max(2 * FEWEST_ROWS, FEW_CELLS / size)
        if is_whole and is_small_size(n_rows, member.shard.design.row_cost, size):
            by_size[size].append(member)
    for size, alike in by_size.items():
        stack: list[Member] = []
        for member in sorted(alike, key=lambda member: member.n_rows):
            is_full = (len(stack) + 1) * member.n_rows > min(_STACK_CELLS / size, _STACK_ROWS)
            if stack and (is_full or member.n_rows > 2 * stack[0].n_rows + 50):
                yield stack
                stack = []
            stack.append(member)
        yield stack


def _solve(settings: Settings, members: list[Member]) -> tuple[_Solved, Array]:
    """With a mask of the fits that are plain."""
    started, family = time.perf_counter(), family_of(members[0].loss)
    stack, measures, is_plain = _stacked(settings, members)
    start = np.zeros(stack.ridge.shape)
    if settings.fit_intercept:
        start[:, 0] = family.link.function(measures.target.mean) - measures.offset.mean
    theta, n_steps = minimise(stack, start, _LAST_CHANGE, _MOST_STEPS)
    here = Sandwiches.at(stack, theta)
    ends = _ends(settings, stack, here, measures, slice(None))
    is_plain &= (n_steps > 0) & ends.is_plain & (ends.distance <= _POLISHED)
    null_loss = None
    if stack.offset is not None or not (family.is_affine_in_target or family.is_quadratic):
        null_loss = _null_loss(stack, start, settings.fit_intercept)
        is_plain &= np.isfinite(null_loss)
    unpenalised = None
    if ends.adjusted is not None and stack.ridge.any():
        unpenalised = _without_penalty(settings, stack, here, measures, ends, is_plain)
        is_plain &= unpenalised.is_plain
    solved = _Solved(
        measures=measures,
        ends=ends,
        numbers=ends.numbers,
        null_loss=null_loss,
        n_steps=n_steps,
        unpenalised=unpenalised,
        backend=stack.backend.name,
        seconds=(time.perf_counter() - started) / len(members),
    )
    return solved, is_plain


def _stacked(settings: Settings, members: list[Member]) -> tuple[Stack, _Measures, Array]:
    """With a mask of the fits whose columns vary, and are of a size that can be squared."""
    first, loss = members[0], members[0].loss
    n_rows = np.array([member.n_rows for member in members])
    shape, size = (len(members), n_rows.max()), first.schema.n_terms
    columns, (target, weights, offset) = (
        reused_array((shape[0], size, shape[1])),
        np.zeros((3, *shape)),
    )
    is_dense, is_single = np.zeros((2, shape[0], size), dtype=bool)
    factors, row_cost = np.empty((shape[0], size)), np.empty(shape[0])
    sharing = defaultdict(list)
    for k, member in enumerate(members):
        sharing[id(member.shard)].append(k)
    for own in sharing.values():
        shard, schema = members[own[0]].shard, members[own[0]].schema
        starts = np.array([members[k].start for k in own])[:, None]
        rows = shard.take((starts + np.minimum(np.arange(shape[1]), n_rows[own, None] - 1)).ravel())
        columns[own] = _transposed(rows.design).reshape(size, len(own), -1).swapaxes(0, 1)
        for stacked, given in (target, rows.target), (weights, rows.weights), (offset, rows.offset):
            stacked[own] = stacked is weights if given is None else given.reshape(len(own), -1)
        for part in shard.design.parts:
            cells = np.array(own)[:, None], part.terms
            is_dense[cells] = isinstance(part, Dense)
            is_single[cells] = part.values.dtype == np.float32
        is_single[own] |= schema.proportional_to(first.census.single)
        factors[own], row_cost[own] = _penalty_factors(schema, settings), shard.design.row_cost
    least_weight = weights.min(axis=1)
    weights *= np.arange(shape[1]) < n_rows[:, None]
    weight = weights.sum(axis=1)
    shares = weights / weight[:, None]

    typical = _typical(columns, n_rows) * is_dense
    columns -= typical[..., None]
    shifted = (columns @ shares[..., None])[..., 0]
    variance = ((squared(columns) @ shares[..., None])[..., 0] - np.square(shifted)).clip(min=0)
    shifted[:, 0], variance[:, 0] = 1.0, 0.0
    terms, spread = Spread(typical + shifted, variance), np.sqrt(variance)
    centre = (
        typical.clip(terms.mean - spread, terms.mean + spread) * is_dense * settings.fit_intercept
    )
    if (centre != typical).any():
        columns += (typical - centre)[..., None]
    measures = _Measures(
        n_rows=n_rows,
        weight=weight,
        n_effective=1.0 / np.vecdot(shares, shares),
        least_weight=least_weight,
        terms=terms,
        target=_spread(target, shares),
        offset=_spread(offset, shares),
        centre=centre,
        row_cost=row_cost,
        is_dense=is_dense,
        is_single=is_single,
        targets=[_target_sums(member) for member in members],
    )
    free = slice(int(not settings.fit_intercept), None)
    alpha = settings.strength.value / (weight[:, None] if settings.strength.on_sum else 1.0)
    ridge = (alpha * factors)[:, free]
    mean = measures.target.mean
    curvature = loss.hessian(mean, family_of(loss).link.function(mean))[:, None]
    stack = Stack(
        loss=loss,
        backend=choose_backend(1),
        columns=columns[:, free],
        target=target,
        shares=shares,
        offset=None if first.shard.offset is None else offset,
        ridge=ridge,
        least_curvatures=1e-6 * curvature * np.square(terms.rms(centre))[:, free],
    )
    # A hundredth of a column's spread may be its own, and that must be far above its rounding.
    rms, least = terms.rms(), np.where(is_single, 1e-3, 1e-9)
    is_sized = (rms > 1e-100) & (rms < 1e100) & (spread > least * rms)
    is_plain = is_sized[:, 1:].all(axis=1) & np.isfinite(factors).all(axis=1)
    is_plain &= (measures.target.variance > 1e-200) & (measures.target.variance < 1e200)
    return stack, measures, is_plain & (least_weight > 1e-8 * weight / n_rows)


def _penalty_factors(schema: Schema, settings: Settings) -> Array | float:
    """NaN where they name a term that this model lacks, which its own fit refuses."""
    try:
        check_terms(schema, settings.penalty_factor)
    except ValueError:
        return np.nan
    return term_factors(schema, settings.penalty_factor)


def _transposed(design: Design) -> Array:
    columns = reused_array((design.n_terms, design.n_rows))
    columns[0] = 1.0
    for part in design.parts:
        if isinstance(part, Codes):
            columns[part.terms] = part.values == np.arange(1, len(part.terms) + 1)[:, None]
        else:
            columns[part.terms] = (
                part.values if isinstance(part, Dense) else part.values.toarray()
            ).T
    return columns


def _typical(columns: Array, n_rows: Array) -> Array:
    """The medians of the rows that ``measure`` probes."""
    places = np.arange(2 * PROBE_ROWS) * np.maximum(n_rows // PROBE_ROWS, 1)[:, None]
    is_row = places < n_rows[:, None]
    fits = np.arange(len(n_rows))
    probed = columns[fits[:, None], :, places * is_row]
    probed[~is_row] = np.inf
    return np.asarray(np.sort(probed.mT, axis=2)[fits, :, is_row.sum(axis=1) // 2])


def _spread(values: Array, shares: Array) -> Spread:
    # Measured from one of the values, so that a constant has a variance of exactly 0.
    gaps = values - values[:, :1]
    mean = np.vecdot(gaps, shares)
    return Spread(values[:, 0] + mean, np.vecdot(np.square(gaps - mean[:, None]), shares))


def _target_sums(member: Member) -> TargetSums:
    if member.schema.classes is not None:
        return TargetSums(float(member.n_rows), exposure=np.nan)
    shard = member.shard.with_design(Design(len(member.shard), 1, ()))
    return target_sums(shard.take(slice(member.start, member.start + member.n_rows)), member.loss)


def _ends(
    settings: Settings, stack: Stack, here: Sandwiches, measures: _Measures, fits: Array | slice
) -> _Ends:
    """``fits`` are the places of the stack's among the measures."""
    family, shares, y = family_of(stack.loss), stack.shares, stack.target
    n_rows, loss = measures.n_rows[fits], np.vecdot(shares, here.values)
    squares = family.pearson(y.ravel(), here.eta.ravel())
    pearson = loss * np.nan if squares is None else np.vecdot(shares, squares.reshape(y.shape))
    n_flat = np.zeros(len(y))
    if family.can_separate and (is_flat := np.maximum(abs(here.first), here.second) < 1e-7).any():
        n_flat = (is_flat & (shares > 0)).sum(axis=1)
    rows = (np.abs(here.values), np.square(here.first), here.second)
    means = np.column_stack([*(np.vecdot(shares, own) for own in rows), pearson, n_flat])
    # Nearly exact fits, and those that most rows do not curve, have their own diagnoses.
    lowest = np.array([sums.lowest for sums in measures.targets])[fits] / measures.weight[fits]
    size = np.square(measures.target.rms()[fits]) if family.link_name == "identity" else abs(lowest)
    is_plain = here.is_plain & (loss - lowest > 1e-10 * size) & (2 * n_flat < n_rows)
    uncentring = _uncentring(measures.centre[fits], settings.fit_intercept)
    whitener, adjusted = uncentring @ here.root, None
    if settings.cov_type is not None:
        is_sampling = not family.takes_labels or ~(y % 1).any(axis=1, keepdims=True)
        variances = np.where(
            is_sampling & (shares > 0), shares / shares.max(axis=1, keepdims=True), 1.0
        )
        counts = measures.terms.mean * measures.n_rows[:, None]
        has_rare = (measures.is_indicator & (counts < 0.9 * AMPLE))[fits].sum(axis=1) > 0
        adjusted = adjust(stack, here, whitener, n_rows, variances, has_rare)
        is_plain &= adjusted.is_plain
    return _Ends(
        theta=here.theta,
        remainder=here.remainder,
        root=here.root,
        meat=here.meat,
        distance=here.lengths(here.gradient),
        loss=loss,
        means=means,
        adjusted=adjusted,
        coef=(uncentring @ here.theta[..., None])[..., 0],
        covariance=whitener * np.nan
        if adjusted is None
        else whitener @ adjusted.meat @ whitener.mT,
        is_plain=is_plain,
    )


def _uncentring(centre: Array, has_intercept: bool) -> Array:
    matrices = np.tile(np.eye(centre.shape[1] - (not has_intercept)), (len(centre), 1, 1))
    if has_intercept:
        matrices[:, 0] -= centre
    return matrices


def _null_loss(stack: Stack, start: Array, has_intercept: bool) -> Array:
    """NaN where it was not found."""
    arrays = {n: getattr(stack, n)[:, :1] for n in ("columns", "ridge", "least_curvatures")}
    null, theta, n_steps = replace(stack, **arrays), start[:, :1], np.ones(len(start))
    if has_intercept:
        theta, n_steps = minimise(null, theta, _LAST_CHANGE, _MOST_STEPS)
    values = null.derivatives(null.predictor(theta))[0]
    return np.where(n_steps > 0, np.vecdot(stack.shares, values), np.nan)


def _without_penalty(
    settings: Settings,
    stack: Stack,
    here: Sandwiches,
    measures: _Measures,
    ends: _Ends,
    is_plain: Array,
) -> _Unpenalised:
    """As ``with_unpenalised``: one step where that is exact enough, and else a refit."""
    assert ends.adjusted is not None
    root, ridge, identity = here.root, stack.ridge, np.eye(stack.ridge.shape[1])
    of_penalty = np.where(is_plain[:, None, None], (root.mT * ridge[:, None]) @ root, 0.0)
    most = np.linalg.eigvalsh(of_penalty)[:, -1]
    # Where the penalty alone decides some direction, terms are aliased without it.
    is_plain = is_plain & (most < 0.99)
    of_penalty[~is_plain] = 0.0
    along = root @ np.linalg.solve(identity - of_penalty, root.mT * ridge[:, None])
    step = (along @ here.theta[..., None])[..., 0]
    sizes = np.abs(np.pad(step, ((0, 0), (int(not settings.fit_intercept), 0))))
    is_level = measures.is_indicator
    by_columns = np.linalg.norm(sizes * np.sqrt(measures.terms.variance) * ~is_level, axis=1)
    change = sizes[:, 0] + (sizes * is_level).max(axis=1) + 3.0 * by_columns
    if family_of(stack.loss).is_quadratic:
        relative = change / np.sqrt(ends.means[:, 1])
        error = relative * (relative + 10.0 / np.sqrt(measures.n_effective))
    else:
        error = change * np.maximum(1.0, here.lengths(here.gradient - here.mean_score) / 2.0)
    has_leverages = (ends.adjusted.df.min(axis=1) < AMPLE - 1) | (settings.use_t is False)
    error = np.maximum(error, has_leverages * most)

    undoing = identity + _uncentring(measures.centre, settings.fit_intercept) @ along
    moved = (undoing @ ends.coef[..., None])[..., 0], undoing @ ends.covariance @ undoing.mT
    numbers = replace(ends, coef=moved[0], covariance=moved[1]).numbers
    places, refits = np.full(len(step), -1), None
    if len(fits := np.flatnonzero(is_plain & ~(error <= STEP_TOL * settings.tol))):
        bare = replace(stack, ridge=np.zeros_like(ridge)).take(fits)
        there = Sandwiches.at(bare, (here.theta + (change < 2.0)[:, None] * step)[fits])
        for _ in range(_MOST_REFITS):
            if not (is_far := there.lengths(there.gradient) > settings.tol).any():
                break
            there = Sandwiches.at(bare, there.theta + is_far[:, None] * there.remainder)
        refits = _ends(settings, bare, there, measures, fits)
        places[fits], numbers[fits] = np.arange(len(fits)), refits.numbers
        is_plain[fits] = refits.is_plain & (refits.distance <= min(settings.tol, 0.5))
    return _Unpenalised(
        undoing=undoing, places=places, refits=refits, numbers=numbers, is_plain=is_plain
    )
