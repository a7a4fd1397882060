"""The first read of uncached input, which is meant to be the only one.

A pilot of a few pieces gives a guess at the terms, and a point near the minimiser. Every piece is
then counted, measured and expanded there. Rows with a level that the pilot never saw are set aside,
and added on the driver once all levels are known.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from parerm._covariance.cov_types import COV_TYPES
from parerm._data.batch import Batch
from parerm._data.coding import Coding, decide_schema
from parerm._data.loading import Dataset
from parerm._data.schema import Schema
from parerm._data.source import (
    Source,
)
from parerm._data.survey import EvenDraw, Examined, Findings, Survey
from parerm._fitting import refusals
from parerm._fitting.modelling import (
    checked_loss,
    choose_weighting,
    objective_of,
    with_precision,
)
from parerm._fitting.settings import Settings
from parerm._shard.moments import measure
from parerm._shard.rows import Shard, Weighting
from parerm._solvers.first_read import Examination, FirstRead
from parerm._solvers.route import FINEST_JUDGED_TOL, MOST_DENSE_TERMS, PilotPlan, plan_pilot
from parerm._typing import Array
from parerm._warnings import silence
from parerm.losses._continuous import has_auto_delta
from parerm.losses._counts import is_to_estimate
from parerm.losses._family import family_of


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
    if family_of(settings.loss).has_kink:
        return from_sample(plan.large_sample)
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
    is_proximal = (settings.has_lasso or settings.bounds) and not family_of(settings.loss).has_kink
    return settings.method == "refine" and not (is_proximal or is_open)


def may_read_once(settings: Settings) -> bool:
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
        has_scores = (
            settings.cov_type is not None and may_read_once(settings) and not schema.is_ordered
        )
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
