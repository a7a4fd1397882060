"""From a source to shards that are loaded and measured, with the objective on them."""

from __future__ import annotations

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
from parerm._data.coding import Coding
from parerm._data.loading import Dataset, load
from parerm._data.penalty_names import check_terms, term_factors
from parerm._data.schema import Schema
from parerm._data.source import (
    Source,
    warn_of_merged_labels,
)
from parerm._data.split import Layout
from parerm._engine.meter import Meter
from parerm._engine.shards import Engine
from parerm._fitting import refusals
from parerm._fitting.defaults import default_cluster_factor
from parerm._fitting.huber_scale import with_estimated_delta
from parerm._fitting.modelling import (
    checked_loss,
    choose_weighting,
    first_loss,
    objective_of,
    with_precision,
)
from parerm._fitting.opening import Call, open_source
from parerm._fitting.settings import Settings
from parerm._fitting.surveying import may_read_once, survey_pieces
from parerm._shard.moments import measure
from parerm._shard.rows import Weighting
from parerm._solvers.checkpoint import Checkpoint
from parerm._solvers.first_read import FirstRead, measure_and_sample
from parerm._solvers.objective import Objective
from parerm._solvers.problem import Problem, Solution
from parerm._solvers.route import MOST_DENSE_TERMS, is_worth_renumbering
from parerm._solvers.trimming import Trimmed
from parerm._text import quoted
from parerm._typing import Array
from parerm.losses._continuous import has_auto_delta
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
    checkpoint: Checkpoint | None = None
    trimmed: Trimmed | None = None

    @property
    def to_solve(self) -> Problem:
        """Without any terms that were trimmed."""
        return self.problem if self.trimmed is None else self.trimmed.problem(self.problem)

    def at(self, solution: Solution) -> Prepared:
        """With the loss at any extra parameters that the solution has estimated."""
        if solution.objective is None:
            return self
        return replace(self, problem=replace(self.problem, objective=solution.objective))


def prepare(
    settings: Settings, call: Call, meter: Meter, *, is_one_fit: bool = False, trims: bool = True
) -> Prepared:
    """``is_one_fit`` says that the shards will serve no other fit or test."""
    source, coding = open_source(settings, call)
    warn_of_merged_labels(source)
    shuffle = settings.shuffle
    if shuffle == "auto":
        shuffle = settings.averages and not source.is_lazy
    layout = Layout(settings.n_shards, shuffle, settings.seed, settings.averages, settings.cache)
    layout = replace(layout, may_read_once=is_one_fit and may_read_once(settings))
    if settings.absorb:
        problem = absorbed_problem(settings, source, coding, layout, meter)
        dataset = Dataset(problem.engine, problem.loaded.schema, problem.loaded.census)
        alpha = settings.strength.alpha(problem.objective.moments.weight)
        return Prepared(source, dataset, _with_scale(settings, problem), alpha, shuffle)
    dataset, first = load(
        source, coding, layout, meter, partial(survey_pieces, settings, source, coding)
    )
    return set_up(settings, source, dataset, shuffle, first, trims=trims)


def set_up(
    settings: Settings,
    source: Source,
    dataset: Dataset,
    shuffle: bool,
    first: tuple[Weighting | None, FirstRead] | None = None,
    *,
    trims: bool = True,
) -> Prepared:
    """Set the objective on shards that are loaded, after a first round if they have had none.

    Without ``trims``, the points that the meter is shown have every term.
    """
    trimmed = _trimmed(settings, source, dataset) if trims and first is None else None
    measured = dataset.engine if trimmed is None else trimmed.engine
    weighting, read = first or measure_shards(settings, source, measured, dataset.schema)
    if trimmed is not None:
        read = replace(read, moments=trimmed.all_moments(read.moments))
        if weighting is not None:
            trimmed = replace(trimmed, engine=trimmed.engine.through(weighting))
    refusals.check_moments(read.moments, source, dataset.schema)
    penalty_names.check_terms(dataset.schema, settings.penalty_factor)
    settings.bounds.check_terms(dataset.schema)
    refusals.check_memory(read.moments, dataset.engine.n_shards)
    centre = None if read.reading is None else read.reading.sums.centre
    moments = with_precision(read.moments, dataset.schema, dataset.census)
    objective = objective_of(settings, dataset.schema, moments, centre)
    refusals.check_start(objective, source)
    engine = dataset.engine if weighting is None else dataset.engine.through(weighting)
    problem = _with_scale(settings, read.added_to(Problem.pooled(objective, engine)))
    refusals.check_unpenalised(settings, problem, dataset.schema)
    alpha = settings.strength.alpha(read.moments.weight)
    return Prepared(source, dataset, problem, alpha, shuffle, trimmed=trimmed)


def _trimmed(settings: Settings, source: Source, dataset: Dataset) -> Trimmed | None:
    schema, is_plain = dataset.schema, not is_to_estimate(settings.loss)
    if not (is_plain and settings.method == "refine" and dataset.engine.is_cached):
        return None
    if not is_worth_renumbering(max(schema.n_listed_terms, MOST_DENSE_TERMS), schema.n_terms):
        return None
    checked_loss(settings, source, schema)  # a refusal should not wait for a round
    return Trimmed.of(dataset.engine)


def _with_scale(settings: Settings, problem: Problem) -> Problem:
    return with_estimated_delta(problem, settings.tol) if has_auto_delta(settings.loss) else problem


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
    loss = first_loss(settings, schema)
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
