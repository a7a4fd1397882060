"""The first sweep of a fit. Of uncached input, it is meant to be the only read.

A pilot of a few pieces gives a guess at the terms, and a point near the minimiser. Every piece is
then counted, measured and expanded there. Rows with a level that the pilot never saw are set
aside, and added on the driver once all levels are known.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from parerm._data.batch import Batch
from parerm._data.coding import Coding, decide_schema
from parerm._data.loading import Dataset
from parerm._data.penalty_names import term_factors
from parerm._data.schema import Schema
from parerm._data.source import (
    Source,
)
from parerm._data.survey import EvenDraw, Findings, Survey
from parerm._engine.shards import Engine
from parerm._fitting import refusals
from parerm._fitting.settings import Settings
from parerm._shard.moments import Moments, measure
from parerm._shard.rows import Shard, Weighting, class_totals
from parerm._solvers.first_read import Examination, FirstRead, measure_and_sample
from parerm._solvers.objective import Objective
from parerm._solvers.route import MOST_DENSE_TERMS, PilotPlan, plan_pilot
from parerm._text import listed
from parerm._typing import Array
from parerm._warnings import silence
from parerm.losses import Loss, NegativeBinomial, Poisson
from parerm.losses._counts import is_to_estimate
from parerm.losses._family import family_of


def _first_loss(settings: Settings, schema: Schema) -> Loss:
    """A dispersion is estimated from Poisson's fit, on the same shards."""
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
    n_rows, features = census.n_rows / survey.held_share, source.roles.features
    width = len(features) + sum(map(len, census.levels.values()))
    plan = plan_pilot(n_rows, width, min(len(features), 1000))
    # Balanced weights need the classes' totals before any sum can be formed.
    can_guess, guess = settings.class_weight != "balanced", None
    # The fault may lie in the pilot alone, which may have one class. If not, it comes up again.
    with suppress(ValueError), silence():
        if can_guess:
            schema = decide_schema(source, census, coding)
            guess = _first_guess(settings, source, schema, survey, plan, census.n_rows)
    even = EvenDraw(plan.large_sample / max(n_rows, 1), settings.seed)
    found = survey.read(replace(guess, otherwise=even) if guess else even)
    schema = decide_schema(source, found.census, coding)
    first = None if guess is None else guess.completed(schema, found)
    if first is None and can_guess:
        guess = _Guess.of(settings, source, schema, found, survey.n_pieces)
        first = guess.completed(schema, survey.read(guess))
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
        return _Guess.of(settings, source, schema, found, survey.n_pieces)

    if not _expands(settings):
        return from_sample(0.0)
    if plan.small_sample and (guess := from_sample(plan.small_sample)).examination.pilot:
        found = survey.examine_pilot(replace(guess, otherwise=EvenDraw(0.0, 0)), plan.share)
        if (better := guess.corrected(found)) is not None:
            return better
    return from_sample(plan.large_sample)


def _expands(settings: Settings) -> bool:
    return settings.method == "refine" and not (settings.has_lasso or settings.varies_alpha)


@dataclass(frozen=True)
class _Guess:
    """What each piece does in the read. One that does not fit is sampled ``otherwise``."""

    schema: Schema
    weighting: Weighting | None
    examination: Examination
    otherwise: EvenDraw | None = None

    @classmethod
    def of(
        cls, settings: Settings, source: Source, schema: Schema, found: Findings, n_pieces: int
    ) -> _Guess:
        loss, n_outputs = checked_loss(settings, source, schema)
        weighting = choose_weighting(settings, None, schema)
        examination = Examination(
            loss, n_outputs, n_pieces, settings.seed, not settings.varies_alpha
        )
        is_narrow = schema.n_terms * n_outputs <= MOST_DENSE_TERMS
        if _expands(settings) and is_narrow and found.sample:
            rows = _coded(schema, weighting, found.sample)
            with suppress(ValueError), np.errstate(all="ignore"):
                moments = measure(rows, loss, n_outputs)
                refusals.check_moments(moments, source, schema)
                refusals.check_memory(moments, n_pieces)
                examination = examination.anchored(objective_of(settings, schema, moments), rows)
        return cls(schema, weighting, examination)

    def __call__(self, batch: Batch, position: int) -> tuple[Array, Array, object]:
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
        picks, sums = self.examination.examine(shard)
        rows = np.append(picks.rows if shard.origins is None else shard.origins[picks.rows], aside)
        return rows, np.append(picks.chances, np.ones(len(aside))), sums

    def corrected(self, found: Findings) -> _Guess | None:
        """Anchored at the minimiser of the rows that were examined, less those of new levels."""
        if found.sums is None or not found.sample:
            return None
        known = (np.flatnonzero(~self.schema.has_new_levels(batch)) for batch, _ in found.sample)
        sample = [(b.take(rows), p[rows]) for (b, p), rows in zip(found.sample, known, strict=True)]
        better = self.examination.corrected(found.sums, _coded(self.schema, self.weighting, sample))
        return None if better is None else replace(self, examination=better)

    def completed(self, schema: Schema, found: Findings) -> FirstRead | None:
        """The read in the terms of all rows, or None if those do not merely add to the guess's."""
        if found.sums is None:
            return None
        sample = _coded(schema, self.weighting, found.sample) if found.sample else None
        if schema == self.schema:
            return self.examination.completed(found.sums, sample)
        if not schema.extends(self.schema) or sample is None:
            return None
        new = [
            batch.take(np.flatnonzero(self.schema.has_new_levels(batch)))
            for batch, _ in found.sample
        ]
        aside = _coded(schema, self.weighting, [(batch, np.ones(len(batch))) for batch in new])
        return self.examination.widened(found.sums, sample, aside, self.schema.terms, schema.terms)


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
