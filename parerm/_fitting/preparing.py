"""From a source to shards that are loaded and measured, with the objective on them.

Of uncached input, the first sweep is meant to be the only read. A pilot of a few pieces gives a
guess at the terms, and a point near the minimiser. Every piece is then counted, measured and
expanded there. Rows with a level that the pilot never saw are set aside, and added on the driver
once all levels are known.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from parerm._absorb.absorbed_fit import AbsorbedProblem
from parerm._absorb.levels import Spec
from parerm._absorb.panel import Recipe, rows_of
from parerm._absorb.panel_loading import Loaded, load_panels
from parerm._absorb.panel_newton import Nests, first_sweep
from parerm._covariance.cov_types import COV_TYPES
from parerm._data import penalty_names
from parerm._data.batch import Batch
from parerm._data.census import Census
from parerm._data.coding import Coding, decide_schema
from parerm._data.loading import Dataset, load
from parerm._data.penalty_names import check_terms, term_factors
from parerm._data.schema import Schema
from parerm._data.source import (
    Source,
    warn_of_merged_labels,
)
from parerm._data.split import Layout
from parerm._data.survey import EvenDraw, Examined, Findings, Survey
from parerm._engine.meter import Meter
from parerm._engine.shards import Engine
from parerm._fitting import refusals
from parerm._fitting.defaults import default_cluster_factor
from parerm._fitting.huber_scale import with_estimated_delta
from parerm._fitting.opening import Call, open_source
from parerm._fitting.settings import Settings
from parerm._shard.moments import Moments, measure
from parerm._shard.rows import Shard, Weighting, class_totals
from parerm._solvers.first_read import Examination, FirstRead, measure_and_sample
from parerm._solvers.objective import Objective
from parerm._solvers.problem import Problem, Solution
from parerm._solvers.route import FINEST_JUDGED_TOL, MOST_DENSE_TERMS, PilotPlan, plan_pilot
from parerm._text import listed, quoted
from parerm._typing import Array
from parerm._warnings import silence
from parerm.losses import Loss, NegativeBinomial, Poisson
from parerm.losses._continuous import USUAL_DELTA, has_auto_delta, with_delta
from parerm.losses._counts import is_to_estimate
from parerm.losses._family import family_of


@dataclass(frozen=True)
class Prepared:
    """Shards that are loaded and measured, with the objective on them."""

    source: Source
    dataset: Dataset
    problem: Problem
    alpha: float
    is_shuffled: bool

    def at(self, solution: Solution) -> Prepared:
        """With the loss at any extra parameters that the solution has estimated."""
        if solution.objective is None:
            return self
        return replace(self, problem=replace(self.problem, objective=solution.objective))


def prepare(settings: Settings, call: Call, meter: Meter, *, is_one_fit: bool = False) -> Prepared:
    """``is_one_fit`` says that the shards will serve no other fit or test."""
    source, coding = open_source(settings, call)
    warn_of_merged_labels(source)
    shuffle = settings.shuffle
    if shuffle == "auto":
        shuffle = settings.averages and not source.is_lazy
    layout = Layout(settings.n_shards, shuffle, settings.seed, settings.averages, settings.cache)
    layout = replace(layout, may_read_once=is_one_fit and _may_read_once(settings))
    if settings.absorb:
        problem = absorbed_problem(settings, source, coding, layout, meter)
        dataset = Dataset(problem.engine, problem.loaded.schema, problem.loaded.census)
        alpha = settings.strength.alpha(problem.objective.moments.weight)
        return Prepared(source, dataset, _with_scale(settings, problem), alpha, shuffle)
    dataset, first = load(
        source, coding, layout, meter, partial(survey_pieces, settings, source, coding)
    )
    return set_up(settings, source, dataset, shuffle, first)


def set_up(
    settings: Settings,
    source: Source,
    dataset: Dataset,
    shuffle: bool,
    first: tuple[Weighting | None, FirstRead] | None = None,
) -> Prepared:
    """Set the objective on shards that are loaded, after a first round if they have had none."""
    weighting, read = first or measure_shards(settings, source, dataset.engine, dataset.schema)
    refusals.check_moments(read.moments, source, dataset.schema)
    penalty_names.check_terms(dataset.schema, settings.penalty_factor)
    refusals.check_memory(read.moments, dataset.engine.n_shards)
    centre = None if read.reading is None else read.reading.sums.centre
    moments = with_precision(read.moments, dataset.schema, dataset.census)
    objective = objective_of(settings, dataset.schema, moments, centre)
    refusals.check_start(objective, source)
    engine = dataset.engine if weighting is None else dataset.engine.through(weighting)
    problem = _with_scale(settings, read.added_to(Problem.pooled(objective, engine)))
    refusals.check_unpenalised(settings, problem, dataset.schema)
    return Prepared(source, dataset, problem, settings.strength.alpha(read.moments.weight), shuffle)


def _with_scale(settings: Settings, problem: Problem) -> Problem:
    return with_estimated_delta(problem, settings.tol) if has_auto_delta(settings.loss) else problem


def with_precision(moments: Moments, schema: Schema, census: Census) -> Moments:
    """A column that came in single precision keeps that rounding in a matrix of doubles."""
    if not census.single:
        return moments
    return replace(moments, is_single=moments.is_single | schema.proportional_to(census.single))


def _first_loss(settings: Settings, schema: Schema) -> Loss:
    """A dispersion is estimated from Poisson's fit, on the same shards. Any delta measures them."""
    if has_auto_delta(settings.loss):
        return with_delta(settings.loss, USUAL_DELTA)
    return Poisson() if is_to_estimate(settings.loss) else settings.loss_for(schema.classes)


def objective_of(
    settings: Settings, schema: Schema, moments: Moments, centre: Array | None = None
) -> Objective:
    alpha, loss = settings.strength.alpha(moments.weight), _first_loss(settings, schema)
    l1_ratio, factors = settings.strength.l1_ratio, term_factors(schema, settings.penalty_factor)
    objective = Objective.of(
        loss, moments, alpha, settings.fit_intercept, settings.seed, l1_ratio, centre, factors
    )
    earlier = settings.earlier
    if earlier is None or earlier.schema.classes != schema.classes:
        return objective
    if is_to_estimate(settings.loss) and isinstance(earlier.loss, NegativeBinomial):
        objective = replace(objective, warm_loss=earlier.loss)
    elif earlier.loss != loss:
        return objective
    # A separated term's value is arbitrary, and a new term has none.
    coef = np.where(earlier.estimates.undetermined, 0.0, earlier.estimates.coef)
    known = dict(zip(earlier.schema.terms, coef.reshape(-1, earlier.n_outputs), strict=True))
    zeros = np.zeros(earlier.n_outputs)
    return objective.starting_from(np.array([known.get(term, zeros) for term in schema.terms]))


def checked_loss(settings: Settings, source: Source, schema: Schema) -> tuple[Loss, int]:
    """The loss and its number of outputs, unless the model is refused."""
    loss = _first_loss(settings, schema)
    n_outputs = len(schema.classes or ()) if family_of(loss).has_output_per_class else 1
    in_formula = source.roles.formula is not None and bool(source.roles.formula.inputs("offset"))
    has_offset = source.has_offset or in_formula
    refusals.check_size(settings, schema, n_outputs, source.has("clusters"), has_offset)
    return loss, n_outputs


def measure_shards(
    settings: Settings, source: Source, engine: Engine, schema: Schema
) -> tuple[Weighting | None, FirstRead]:
    """The moments of shards that are ready, and where reads are dear a sample too."""
    loss, n_outputs = checked_loss(settings, source, schema)
    weighting = choose_weighting(settings, engine, schema)
    engine = engine if weighting is None else engine.through(weighting)
    # Cross-validation draws its own sample, which records the folds.
    if engine.is_cached or settings.varies_alpha:
        return weighting, FirstRead(engine.total("measuring", measure, loss, n_outputs))
    arguments = (engine.n_shards, loss, n_outputs, settings.seed)
    return weighting, engine.total("measuring", measure_and_sample, *arguments)


def survey_pieces(
    settings: Settings, source: Source, coding: Coding, survey: Survey
) -> tuple[Dataset, tuple[Weighting | None, FirstRead] | None]:
    """One read, or two if the pilot's terms prove wrong."""
    census = survey.hold_pilot()
    n_rows, features = census.n_rows / survey.pilot_fraction, source.roles.features
    # Balanced weights need the classes' totals before any sum can be formed.
    can_guess, guess, schema = settings.class_weight != "balanced", None, None
    # The fault may lie in the pilot alone, which may have one class. If not, it comes up again.
    with suppress(ValueError), silence():
        schema = decide_schema(source, census, coding)
    width = schema.n_terms if schema else len(features) + sum(map(len, census.levels.values()))
    plan = plan_pilot(n_rows, width, min(len(features), 1000))
    if not (schema and plan.may_suffice and len(census.classes) <= 2):
        survey.give_way_to_caching()
    with suppress(ValueError), silence():
        if can_guess and schema:
            guess = _first_guess(settings, source, schema, survey, plan, census.n_rows)
    even = EvenDraw(plan.large_sample / max(n_rows, 1), settings.seed)
    guess, found = guess.read(survey, even) if guess else (None, survey.read(even))
    schema = decide_schema(source, found.census, coding)
    first = None if guess is None else guess.completed(schema, found)
    if first is None and can_guess:
        guess = _Guess.of(settings, source, schema, found, survey.n_pieces)
        guess, again = guess.read(survey, None)
        first = guess.completed(schema, again)
    dataset = Dataset(survey.engine(schema, found.census), schema, found.census)
    return dataset, None if guess is None or first is None else (guess.weighting, first)


def _first_guess(
    settings: Settings,
    source: Source,
    schema: Schema,
    survey: Survey,
    plan: PilotPlan,
    n_held: int,
) -> _Guess:
    """From a small sample and the sums of some pieces, or failing that from a large sample."""

    def from_sample(size: float) -> _Guess:
        found = survey.sample_pilot(size / max(n_held, 1))
        survey.count_classes_if_uneven(schema, found)
        return _Guess.of(settings, source, schema, found, survey.n_pieces, survey.class_factors())

    if not _expands(settings):
        return from_sample(0.0)
    if plan.small_sample and (guess := from_sample(plan.small_sample)).examination.pilot:
        weighting = _balanced(guess.weighting, survey.class_factors(plan.share))
        of_pilot = replace(guess, weighting=weighting, otherwise=EvenDraw(0.0, 0))
        if (better := of_pilot.corrected(survey.examine_pilot(of_pilot, plan.share))) is not None:
            return replace(guess, examination=better)
    return from_sample(plan.large_sample)


def _balanced(weighting: Weighting | None, class_factors: Array | None) -> Weighting | None:
    if class_factors is None:
        return weighting
    weighting = weighting or Weighting(is_frequency=False)
    own = 1.0 if weighting.by_class is None else weighting.by_class
    return replace(weighting, by_class=own * class_factors)


def _expands(settings: Settings) -> bool:
    is_open = settings.varies_alpha or has_auto_delta(settings.loss)
    return settings.method == "refine" and not (settings.has_lasso or is_open)


def _may_read_once(settings: Settings) -> bool:
    """Whether the fit and its errors may come from the first read."""
    kind = COV_TYPES.get(settings.cov_type or "")
    has_sweeps = is_to_estimate(settings.loss) or (kind is not None and kind.leverage_power > 0)
    is_plain = not has_sweeps and settings.class_weight != "balanced"
    return _expands(settings) and is_plain and settings.tol >= FINEST_JUDGED_TOL


@dataclass(frozen=True)
class _Guess:
    """What each piece does in the read. One that does not fit is sampled ``otherwise``.

    Attributes
    ----------
    n_clusterings : of those whose scores the read is to sum
    """

    schema: Schema
    weighting: Weighting | None
    examination: Examination
    n_clusterings: int
    otherwise: EvenDraw | None = None

    @classmethod
    def of(
        cls,
        settings: Settings,
        source: Source,
        schema: Schema,
        found: Findings,
        n_pieces: int,
        class_factors: Array | None = None,
    ) -> _Guess:
        loss, n_outputs = checked_loss(settings, source, schema)
        weighting = choose_weighting(settings, None, schema)
        examination = Examination(
            loss, n_outputs, n_pieces, settings.seed, not settings.varies_alpha
        )
        is_narrow = schema.n_terms * n_outputs <= MOST_DENSE_TERMS
        if _expands(settings) and is_narrow and found.sample:
            rows = _coded(schema, _balanced(weighting, class_factors), found.sample)
            with suppress(ValueError), np.errstate(all="ignore"):
                moments = with_precision(measure(rows, loss, n_outputs), schema, found.census)
                refusals.check_moments(moments, source, schema)
                refusals.check_memory(moments, n_pieces)
                examination = examination.anchored(objective_of(settings, schema, moments), rows)
        has_scores = settings.cov_type is not None and _may_read_once(settings)
        return cls(schema, weighting, examination, source.n_clusterings * has_scores)

    def read(self, survey: Survey, otherwise: EvenDraw | None) -> tuple[_Guess, Findings]:
        """The guess as it was read, and what that found."""
        own, most_bytes = self.examination, None
        if self.n_clusterings:
            own, most_bytes = own.with_scores(self.n_clusterings, survey.pilot_fraction or 1.0)
        guess = replace(self, examination=own, otherwise=otherwise)
        return guess, survey.read(guess, most_bytes)

    def __call__(self, batch: Batch, position: int) -> Examined:
        is_new = self.schema.has_new_levels(batch)
        aside, known = np.flatnonzero(is_new), None
        if len(aside) or not isinstance(batch.weighted_rows, slice):
            weighted = np.arange(len(batch))[batch.weighted_rows]
            known = weighted[~is_new[weighted]]
        if self.otherwise is not None and len(aside) > self.examination.most_aside(len(batch)):
            return self.otherwise(batch, position)
        try:
            shard = self.schema.shard(batch if known is None else batch.take(known))
        except ValueError:  # a new class, or a value outside a spline's range
            if self.otherwise is None:
                raise
            return self.otherwise(batch, position)
        shard = replace(shard, origins=known, position=position)
        if self.weighting is not None:
            # A class weight of 0 drops rows.
            origins = np.arange(len(batch)) if known is None else known
            shard = self.weighting(replace(shard, origins=origins))
        picks, sums, scores = self.examination.examine(shard)
        rows = np.append(picks.rows if shard.origins is None else shard.origins[picks.rows], aside)
        return Examined(rows, np.append(picks.chances, np.ones(len(aside))), sums, scores)

    def corrected(self, found: Findings) -> Examination | None:
        """Anchored at the minimiser of the rows that were examined, less those of new levels."""
        if found.sums is None or not found.sample:
            return None
        known = (np.flatnonzero(~self.schema.has_new_levels(batch)) for batch, _ in found.sample)
        sample = [(b.take(rows), p[rows]) for (b, p), rows in zip(found.sample, known, strict=True)]
        return self.examination.corrected(found.sums, _coded(self.schema, self.weighting, sample))

    def completed(self, schema: Schema, found: Findings) -> FirstRead | None:
        """The read in the terms of all rows, or None if those do not merely add to the guess's."""
        if found.sums is None:
            return None
        sample = _coded(schema, self.weighting, found.sample) if found.sample else None
        if schema == self.schema:
            return self.examination.completed(found.sums, sample, found.scores)
        if not schema.extends(self.schema) or sample is None:
            return None
        new = [
            batch.take(np.flatnonzero(self.schema.has_new_levels(batch)))
            for batch, _ in found.sample
        ]
        aside = _coded(schema, self.weighting, [(batch, np.ones(len(batch))) for batch in new])
        names = (self.schema.terms, schema.terms)
        return self.examination.widened(found.sums, sample, aside, *names, found.scores)


def _coded(
    schema: Schema, weighting: Weighting | None, sample: Sequence[tuple[Batch, Array]]
) -> Shard:
    """The rows as one reweighted sample."""
    weighted = ((batch.take(batch.weighted_rows), p[batch.weighted_rows]) for batch, p in sample)
    rows = Shard.stack([replace(schema.shard(batch), chances=p) for batch, p in weighted])
    rows = rows if weighting is None else weighting(rows)
    assert rows.chances is not None
    return rows.drawn_with(rows.chances)


def choose_weighting(settings: Settings, engine: Engine | None, schema: Schema) -> Weighting | None:
    """The view that the solvers take of each shard, or None if they take it as it is."""
    given = settings.class_weight
    if given is None or schema.classes is None:
        return Weighting(is_frequency=True) if settings.is_frequency else None
    if given == "balanced":
        assert engine is not None
        totals = engine.total("weighing classes", class_totals, len(schema.classes))
        by_class = np.divide(totals.mean(), totals, out=np.zeros_like(totals), where=totals > 0)
        return Weighting(settings.is_frequency, by_class)
    unknown = [label for label in given if label not in schema.classes]
    # A fold may lack a class, so a spare label is suspect only while some class has no weight.
    if unknown and any(label not in given for label in schema.classes):
        raise ValueError(
            f"class_weight names {listed(map(repr, unknown))}, but the classes are "
            f"{listed(map(repr, schema.classes))}."
        )
    return Weighting(settings.is_frequency, np.array([given.get(c, 1.0) for c in schema.classes]))


def absorbed_problem(
    settings: Settings, source: Source, coding: Coding, layout: Layout, meter: Meter
) -> AbsorbedProblem:
    """The rows are read, dropped where they say nothing, and measured by the first sweep."""
    if any((target := source.roles.named.get("y")) in spec for spec in source.absorbed):
        raise ValueError(f"The target {quoted(target)} cannot be an absorbed factor too.")
    check = partial(refusals.check_absorbed_size, settings)
    weigh = partial(_weighting, settings, source)
    loaded = load_panels(source, coding, layout, _recipe(settings, source), meter, check, weigh)
    if not source.has("clusters"):
        n_levels = [own.is_fitted.sum() for own in loaded.factors]
        factor = default_cluster_factor(settings, source.absorbed, n_levels)
        loaded = replace(loaded, panels=replace(loaded.panels, cluster_factor=factor))
    schema, panels, specs = loaded.schema, loaded.panels, source.absorbed
    check_terms(schema, settings.penalty_factor)
    loss = _first_loss(settings, schema)
    first = first_sweep(loaded, loss, _warm_start(settings, loaded, specs), measures=True)
    moments, own = first.swept.moments, panels.cluster_factor
    assert moments is not None
    moments = with_precision(moments, schema, loaded.census)
    nests: Nests = {pair: clusters for pair, (clusters, _) in (first.swept.nests or {}).items()}
    if own is not None:
        nests[own, 0] = None
    refusals.check_moments(moments, source, schema)
    strength, factors = settings.strength, term_factors(schema, settings.penalty_factor)
    alpha = strength.alpha(moments.weight)
    objective = Objective.of(
        loss, moments, alpha, False, settings.seed, strength.l1_ratio, factors=factors
    )
    sizes, engine = (moments.n_rows, moments.n_effective), panels.shards.through(rows_of)
    return AbsorbedProblem(
        objective, engine, *sizes, loaded=loaded, specs=specs, nests=nests, first=[first]
    )


def _weighting(
    settings: Settings, source: Source, engine: Engine, schema: Schema
) -> Weighting | None:
    weighting = choose_weighting(settings, engine, schema)
    by_class = None if weighting is None else weighting.by_class
    # Panels cannot lose rows once their levels are coded. More classes are refused in any case.
    if by_class is not None and len(by_class) == 2 and not by_class.all():
        target = source.roles.describe("y")
        raise ValueError(f"{target} has one class only among the rows with a weight above 0.")
    return weighting


def _recipe(settings: Settings, source: Source) -> Recipe:
    columns = {c for role, c in source.roles.named.items() if role.startswith("clusters")}
    alike = (k for k, spec in enumerate(source.absorbed) if set(spec) == columns)
    kind = COV_TYPES.get(settings.cov_type or "")
    return Recipe(
        specs=source.absorbed,
        loss=settings.loss,
        is_frequency=settings.is_frequency,
        cluster_factor=next(alike, None) if source.n_clusterings == 1 else None,
        keeps_places=kind is not None and kind.meat == "leverages",
        may_reorder=source.is_lazy and not source.table.notices_changes,
    )


def _warm_start(
    settings: Settings, loaded: Loaded, specs: tuple[Spec, ...]
) -> tuple[Array, Array] | None:
    """An earlier model's coefficients and effects, if it has the same terms and factors."""
    earlier, panels = settings.earlier, loaded.panels
    if earlier is None or earlier.effects is None or family_of(settings.loss).is_quadratic:
        return None
    own = (settings.loss, loaded.schema.classes, loaded.schema.terms, specs)
    factors, schema = earlier.effects.factors, earlier.schema
    if own != (earlier.loss, schema.classes, schema.terms, tuple(f.spec for f in factors)):
        return None
    if earlier.estimates.separated.any() or earlier.effects.n_diverging:
        return None
    effects = np.zeros(panels.graph.bounds[-1])
    for position, (factor, found) in enumerate(zip(factors, loaded.factors, strict=True)):
        known, _ = factor.at(found.levels.keys[found.is_fitted], factor.values)
        effects[panels.levels(position)] = np.nan_to_num(known)
    return earlier.estimates.coef, effects
