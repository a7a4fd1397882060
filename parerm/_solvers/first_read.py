"""What each shard sums in the first read of uncached rows, and what the driver makes of it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from parerm._engine.exchange import MostBytes
from parerm._engine.shards import Engine
from parerm._memory import NOT_SENT
from parerm._random import stream
from parerm._shard.cluster_scores import ClusterScores, cluster_scores, scores_of
from parerm._shard.cluster_sums import effective_clusters, most_cluster_bytes
from parerm._shard.expansion import Expansion
from parerm._shard.grams import expand
from parerm._shard.model import choose_backend
from parerm._shard.moments import Moments, measure
from parerm._shard.rows import Shard, Spillable
from parerm._shard.sample import Draw, Extremes, Picks, pick_rows
from parerm._shard.screening import Screen
from parerm._shard.sums import term_positions
from parerm._solvers.corrected import Anchor, CorrectedCurvature, undrawn_by
from parerm._solvers.exact import ExactCurvature
from parerm._solvers.kinked import ScreenedReading, first_screen, undrawn_by_screen
from parerm._solvers.objective import Objective, lacks_intercept
from parerm._solvers.problem import Goal, Problem, Reading, ReadScores, Undrawn
from parerm._solvers.refine import fit_pilot, fit_ridged, suits
from parerm._solvers.route import (
    MOST_FACTOR_FOR_CLUSTERS,
    factor_for_clusters,
    first_read_sample_size,
)
from parerm._solvers.sampled import sample_problem
from parerm._solvers.submodels import NullAnchor, NullScreen
from parerm.losses import Loss
from parerm.losses._family import family_of


@dataclass(frozen=True)
class FirstRead(Spillable):
    """The moments of all rows, and whatever else the same read gave.

    Attributes
    ----------
    reading, null_reading : the expansions of the model and of the null model
    """

    moments: Moments
    samples: tuple[Shard, ...] = ()
    reading: Reading | None = None
    null_reading: Reading | None = None
    scores: ReadScores | None = None

    def __add__(self, other: FirstRead) -> FirstRead:
        return FirstRead(self.moments + other.moments, self.samples + other.samples)

    def added_to(self, problem: Problem) -> Problem:
        """The problem, with what this read knows of it."""
        sample = Shard.stack(self.samples) if sum(map(len, self.samples)) else None
        problem = replace(problem, reading=self.reading, null_reading=self.null_reading)
        return replace(problem, sample=sample, read_scores=self.scores)


def measure_and_sample(
    shard: Shard, n_shards: int, loss: Loss, n_outputs: int, seed: int
) -> FirstRead:
    picks, sums, _ = Examination(loss, n_outputs, n_shards, seed, draws=True).examine(shard)
    return FirstRead(sums.moments, (shard.take(picks.rows).drawn_with(picks.chances),))


@dataclass(frozen=True)
class _Sums:
    moments: Moments
    own: Expansion | None = None
    null: Any = None  # as the null model's anchor reads it
    extremes: Extremes = Extremes()

    def __add__(self, other: _Sums) -> _Sums:
        return _Sums(
            self.moments + other.moments,
            self.own + other.own if self.own and other.own else None,
            self.null + other.null if self.null and other.null else None,
            self.extremes + other.extremes,
        )


@dataclass(frozen=True)
class _Pilot:
    """``objective`` is that of all rows, and ``problem`` has the sample's ``rows`` alone.

    Attributes
    ----------
    n_rows : those whose minimiser the anchor is
    """

    objective: Objective
    problem: Problem
    rows: Shard
    n_rows: int


@dataclass(frozen=True)
class Examination:
    """The work on each shard. Without an anchor it is measured, and sampled if ``draws``.

    Attributes
    ----------
    by_cluster : whether it also gives its part of each cluster's score at the anchor
    sample_factor : how many times as many rows it draws for those scores as the fit needs
    undrawn : how the anchor's draw measures rows. It stays on the driver.
    pilot : the sample whose fit gave the anchor. It stays there too.
    """

    loss: Loss
    n_outputs: int
    n_shards: int
    seed: int
    draws: bool
    anchor: Anchor | Screen | None = None
    null: NullAnchor | NullScreen | None = None
    by_cluster: bool = False
    sample_factor: float = 1.0
    undrawn: Undrawn | None = field(default=None, metadata=NOT_SENT)
    start: str = "pilot"
    pilot: _Pilot | None = field(default=None, metadata=NOT_SENT)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"undrawn": None, "pilot": None}

    def anchored(self, objective: Objective, rows: Shard) -> Examination:
        """With the fit of a reweighted sample as the point at which to expand."""
        if not objective.has_finite_start or lacks_intercept(objective, rows.target):
            return self
        if family_of(self.loss).has_kink:
            if (screen := first_screen(objective, rows)) is None:
                return self
            null = NullScreen.of(objective, rows)
            return replace(self, anchor=screen, undrawn=undrawn_by_screen(screen), null=null)
        sample = sample_problem(objective, rows, use_threads=True)
        pilot = fit_pilot(sample) or fit_ridged(sample)
        is_warm = objective.warm is not None and suits(pilot, objective.warm)
        fitted = _Pilot(objective, sample, rows, len(rows))
        known = replace(self, pilot=fitted, null=NullAnchor.of(sample))
        return known._near(pilot, is_warm)

    def corrected(self, sums: _Sums, sample: Shard) -> Examination | None:
        """Anchored at the minimiser of the rows that gave these sums, if they clearly have one."""
        assert self.pilot is not None
        moments, warm = sums.moments, self.pilot.objective.warm
        with np.errstate(all="ignore"):
            reading = self.completed(sums, sample).reading
            if reading is None or not np.isfinite(moments.terms.variance).all():
                return None
            engine = Engine.local(sample)
            problem = Problem(self.pilot.objective, engine, moments.n_rows, moments.n_effective)
            goal = Goal(tol=1.0, max_iter=1, is_quiet=True)
            end = CorrectedCurvature.after(
                reading, problem.with_weight(moments.weight), goal
            ).proposal
            if end is None:
                return None
            # Chance alone puts the minimiser of some rows about this far from that of all.
            usual = np.sqrt(2.0 * (len(end.whitened) + 5))
            is_warm = warm is not None and end.sandwich.step_length(warm - end.point.theta) <= usual
            return replace(self, pilot=replace(self.pilot, n_rows=moments.n_rows))._near(
                end, is_warm
            )

    def with_scores(self, n_ways: int, covered: float) -> tuple[Examination, MostBytes | None]:
        """Also summing by cluster, unless those sums are sure to be too rough, with their size.

        ``covered`` is the share of the pieces that the pilot's sample is from.
        """
        if self.pilot is None or not isinstance(self.anchor, Anchor):
            return self, None
        rows, draw, size = self.pilot.rows, self.anchor.draw, len(self.anchor.theta)
        assert rows.chances is not None
        n_rows = float(np.sum(1.0 / rows.chances))
        shape = (n_rows, self.pilot.n_rows, draw.share * n_rows, size, effective_clusters(rows))
        factor = factor_for_clusters(*shape)
        # Other pieces may have other clusters.
        if factor * covered > MOST_FACTOR_FOR_CLUSTERS:
            return self, None
        factor = min(factor, MOST_FACTOR_FOR_CLUSTERS)
        draw = replace(draw, share=factor * draw.share, rate=factor * draw.rate)
        own = replace(
            self, anchor=replace(self.anchor, draw=draw), by_cluster=True, sample_factor=factor
        )
        return own, most_cluster_bytes(rows, n_rows, n_ways, size, covered)

    def _near(self, guide: ExactCurvature, is_warm: bool) -> Examination:
        assert self.pilot is not None
        warm = self.pilot.objective.warm
        theta = warm if warm is not None and is_warm else guide.point.theta
        return replace(
            self,
            anchor=Anchor.near(guide, self.pilot.problem, theta, self.pilot.rows),
            undrawn=undrawn_by(guide),
            start="warm" if is_warm else "pilot",
        )

    def most_aside(self, n_rows: int) -> float:
        """How many of a shard's rows may be sent to the driver for having a new level."""
        if isinstance(self.anchor, Screen):
            return self.anchor.most_rows(n_rows)
        return 0.0 if self.anchor is None else self.anchor.draw.most_rows(n_rows)

    @property
    def _scores_in_floats(self) -> bool:
        """Not if most rows are kept, since the result then counts as exact."""
        if not isinstance(self.anchor, Anchor):
            return False
        return self.anchor.draw.share < 0.2 and not len(self.anchor.request.basis.replaced)

    def examine(self, shard: Shard) -> tuple[Picks, _Sums, ClusterScores | None]:
        moments = measure(shard, self.loss, self.n_outputs)
        # Values that are too large to fit are refused as soon as the driver sees their moments.
        with np.errstate(all="ignore"):
            if self.anchor is not None:
                if isinstance(self.anchor, Screen):
                    (own, picks, _), gradients = self.anchor.read(shard), None
                else:
                    own, picks, gradients = self.anchor.read(shard, self.by_cluster)
                null = None if self.null is None else self.null.read(shard)
                scores = None
                if gradients is not None:
                    model, in_floats = self.anchor.model, self._scores_in_floats
                    scores = scores_of(shard, model, gradients, in_floats=in_floats)
                return picks, _Sums(moments, own, null, picks.extremes), scores
            n_rows = self.n_shards * len(shard)
            n_coefficients = shard.design.n_terms * self.n_outputs
            size = first_read_sample_size(n_rows, n_coefficients, moments.row_cost) * self.draws
            if not size or not n_rows:
                return Picks(np.empty(0, dtype=np.intp), np.empty(0)), _Sums(moments), None
            # The shard's own moments set the chances, since those of all rows are not known yet.
            size = np.inf if size >= n_rows else size / self.n_shards
            draw = Draw(size, moments, True, self.seed, choose_backend(1))
            return pick_rows(shard, draw), _Sums(moments), None

    def completed(self, sums: _Sums, sample: Shard | None, parts: Sequence[Any] = ()) -> FirstRead:
        """``parts`` are references to the clusters' scores."""
        if self.anchor is None or self.undrawn is None or sums.own is None or sample is None:
            return FirstRead(sums.moments, () if sample is None else (sample,))
        whole, sample = sample, self._thinned(sample)
        first = FirstRead(sums.moments, (sample,))
        factor = self.anchor.model.total_weight / (sums.moments.weight or 1.0)
        lowered = self.sample_factor * sums.extremes.term_per_chance
        undrawn = replace(self.undrawn, extremes=replace(sums.extremes, term_per_chance=lowered))
        reading = Reading(
            sums.own.scaled(factor), self.anchor.request.basis, sample, undrawn, self.start
        )
        if isinstance(self.anchor, Screen):
            reading = ScreenedReading(**vars(reading), loss=self.anchor.loss)
        null = None
        if self.null is not None and sums.null is not None:
            null = self.null.reading(sums.null.scaled(factor), sample)
        scores = ReadScores(
            model=self.anchor.model,
            theta=sums.own.point,
            sample=whole,
            parts=parts,
            in_floats=self._scores_in_floats,
        )
        return replace(first, reading=reading, null_reading=null, scores=scores if parts else None)

    def _thinned(self, sample: Shard) -> Shard:
        """Back to the size that the fit needs. The certain rows stay."""
        if self.sample_factor == 1 or sample.chances is None:
            return sample
        chances = np.where(sample.chances < 1, 1.0 / self.sample_factor, 1.0)
        rows = np.flatnonzero(stream(self.seed, "thinning").random(len(sample)) < chances)
        return sample.subsample(rows, chances[rows])

    def widened(
        self,
        sums: _Sums,
        sample: Shard,
        aside: Shard,
        names: Sequence[str],
        all_names: Sequence[str],
        parts: Sequence[Any],
    ) -> FirstRead:
        """As ``completed``, with the rows of new terms added. Those terms start at 0."""
        assert self.anchor is not None
        assert self.undrawn is not None
        assert sums.own is not None
        taken, terms = term_positions(names, all_names), term_positions(all_names, names)
        own = sums.own.in_terms(taken)
        coefficients = (terms[:, None] * self.n_outputs + np.arange(self.n_outputs)).ravel()
        model, basis = replace(self.anchor.model, centre=own.centre), self.anchor.request.basis
        # A new term's coefficients are free or pinned as the last term's are.
        free = np.tile(basis.free[-self.n_outputs :] | (self.n_outputs == 1), len(all_names))
        request = replace(self.anchor.request, basis=basis.widened(coefficients, free))
        root = np.zeros((len(self.undrawn.root), len(free)))
        root[:, coefficients] = self.undrawn.root
        moments = measure(aside, self.loss, self.n_outputs)
        null = None if self.null is None else self.null.read(aside)
        added = _Sums(moments, expand(aside, model, own.point, request), null)
        earlier = sums.moments.in_terms(taken)
        earlier = replace(earlier, is_dense=moments.is_dense, is_single=moments.is_single)
        total = replace(sums, moments=earlier, own=own) + added
        anchor = replace(self.anchor, model=model, request=request)
        undrawn = replace(self.undrawn, root=root)
        first = replace(self, anchor=anchor, undrawn=undrawn).completed(total, sample, parts)
        if first.scores is None:
            return first
        of_aside = cluster_scores(aside, model, own.point, has_extra=False)
        return replace(first, scores=replace(first.scores, places=coefficients, aside=of_aside))
