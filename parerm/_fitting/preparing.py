"""From a source to shards that are loaded and measured, with the objective on them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

from parerm._data import penalty_names
from parerm._data.loading import Dataset, load
from parerm._data.source import (
    Source,
    warn_of_merged_labels,
)
from parerm._data.split import Layout
from parerm._engine.meter import Meter
from parerm._fitting import refusals
from parerm._fitting.absorbing import absorbed_problem
from parerm._fitting.measuring import measure_shards, objective_of, survey_pieces
from parerm._fitting.opening import Call, open_source, warn_of_ordered_labels
from parerm._fitting.settings import Settings
from parerm._shard.rows import Weighting
from parerm._solvers.first_read import FirstRead
from parerm._solvers.problem import Problem, Solution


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


def prepare(settings: Settings, call: Call, meter: Meter) -> Prepared:
    source, coding = open_source(settings, call)
    warn_of_merged_labels(source)
    shuffle = settings.shuffle
    if shuffle == "auto":
        shuffle = settings.averages and not source.is_lazy
    layout = Layout(settings.n_shards, shuffle, settings.seed, settings.averages, settings.cache)
    if settings.absorb:
        problem = absorbed_problem(settings, source, coding, layout, meter)
        dataset = Dataset(problem.engine, problem.loaded.schema, problem.loaded.census)
        alpha = settings.strength.alpha(problem.objective.moments.weight)
        return Prepared(source, dataset, problem, alpha, shuffle)
    dataset, first = load(
        source, coding, layout, meter, partial(survey_pieces, settings, source, coding)
    )
    warn_of_ordered_labels(settings, source, dataset.schema)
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
    objective = objective_of(settings, dataset.schema, read.moments, centre)
    refusals.check_start(objective, source)
    engine = dataset.engine if weighting is None else dataset.engine.through(weighting)
    problem = read.added_to(Problem.pooled(objective, engine))
    refusals.check_unpenalised(settings, problem, dataset.schema)
    return Prepared(source, dataset, problem, settings.strength.alpha(read.moments.weight), shuffle)
