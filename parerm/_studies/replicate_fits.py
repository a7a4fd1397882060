"""The fits of one replicate's rows, which share whatever does not depend on the shards."""

from __future__ import annotations

import operator
from dataclasses import dataclass, replace
from functools import cached_property, reduce

from parerm._data.split import Layout, split_in_memory
from parerm._engine.meter import Meter
from parerm._engine.runners import InlineRunner
from parerm._engine.shards import Engine
from parerm._fitting.finishing import conclude
from parerm._fitting.preparing import Prepared, set_up
from parerm._fitting.settings import Settings
from parerm._fitting.solving import doubt_of_average, solve
from parerm._results.fitted import Fitted
from parerm._shard.rows import Shard
from parerm._solvers.debiased import contribution_of, debiased_mean
from parerm._solvers.local import Round
from parerm._solvers.problem import Solution
from parerm._studies.plan import at_alpha
from parerm._studies.populations import Population
from parerm._studies.small_shards import fit_together

# Any fit this near is the pooled fit, for all that a study can tell.
POOLED_TOL = 0.01


@dataclass(frozen=True)
class ReplicateFits:
    """Each fit takes the steps of one on rows in memory, but in this task."""

    rows: Shard
    population: Population
    base: Settings
    seed: int

    def fit(self, settings: Settings) -> Fitted:
        settings = self._own(settings)
        if settings.method == "refine":
            prepared = self._whole
            is_pooled = settings == self._pooled_settings
            return conclude(
                settings, prepared, self._pooled if is_pooled else solve(settings, prepared)
            )
        shuffle = settings.averages if settings.shuffle == "auto" else settings.shuffle
        layout = Layout(settings.n_shards, shuffle, self.seed, settings.averages)
        shards = split_in_memory(self.rows, layout)
        if len(shards) != settings.n_shards:
            raise ValueError(f"Only {len(self.rows):,} rows were drawn, fewer than the shards.")
        if (mean := self._mean_of_small(settings, shards)) is None:
            prepared = self._set_up(settings, shards, shuffle)
            solution = solve(settings, prepared)
        else:
            # What is left to do are sums over all rows, which are the same however they are cut.
            prepared = replace(self._whole, is_shuffled=True)
            solution = solve(settings, prepared, lambda *_: mean)
        doubt = doubt_of_average(settings, replace(prepared, is_shuffled=True), solution)
        return conclude(settings, prepared, solution, doubt)

    def _own(self, settings: Settings) -> Settings:
        # Steps past tol are free in one small fit, but not in thousands.
        settings = replace(at_alpha(settings, self.population.alpha), may_polish=False)
        n_shards = None if settings.method == "refine" else settings.n_shards
        return replace(settings, seed=self.seed, n_shards=n_shards)

    def _set_up(self, settings: Settings, shards: list[Shard], shuffle: bool) -> Prepared:
        dataset = replace(self.population.dataset, engine=Engine(shards, InlineRunner(), Meter()))
        return set_up(settings, self.population.source, dataset, shuffle)

    @cached_property
    def _pooled_settings(self) -> Settings:
        return self._own(self.base)

    @cached_property
    def _whole(self) -> Prepared:
        return self._set_up(self._pooled_settings, [self.rows.with_weight()], shuffle=False)

    @cached_property
    def _pooled(self) -> Solution:
        return solve(self._pooled_settings, self._whole)

    def _mean_of_small(self, settings: Settings, shards: list[Shard]) -> Round | None:
        if not settings.averages or settings.class_weight is not None:
            return None
        objective = self._whole.problem.objective
        if (fits := fit_together(shards, objective, self._pooled.theta)) is None:
            return None
        if settings.method == "average":
            return Round.of(fits)
        parts = (contribution_of(s, objective, fit) for s, fit in zip(shards, fits, strict=True))
        return debiased_mean(reduce(operator.add, parts), objective)
