"""Where a coverage study's rows come from, and the truth that its intervals should cover."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from parerm._checks import choice
from parerm._data.batch import Batch
from parerm._data.census import count_batch
from parerm._data.clusters import chosen_clusters, clusterings, keys_of_clusterings
from parerm._data.coding import Coding, decide_schema
from parerm._data.inputs import open_input
from parerm._data.loading import Dataset, load, reader_for
from parerm._data.schema import INTERCEPT
from parerm._data.source import Source, warn_of_merged_labels
from parerm._data.split import Layout
from parerm._data.survey import EvenDraw, Examined, Survey
from parerm._engine.meter import Meter
from parerm._engine.runners import InlineRunner, count_threads
from parerm._engine.shards import Engine
from parerm._estimators.parameters import choose_loss
from parerm._fitting.defaults import choose_errors
from parerm._fitting.opening import Call, open_source
from parerm._fitting.preparing import Prepared, prepare, set_up
from parerm._fitting.settings import Settings
from parerm._memory import count_bytes
from parerm._random import stream
from parerm._results import diagnoses
from parerm._results.caveats import FEWEST_CLUSTERS
from parerm._results.coefficients import coefficient_table, covariance_table
from parerm._shard.rows import Shard
from parerm._studies.builtin import BUILT_IN, BuiltIn
from parerm._studies.plan import PooledFit, at_alpha
from parerm._text import counted, listed
from parerm._typing import Array
from parerm.losses import Binomial, Hinge, Loss, Quantile
from parerm.losses._family import family_of

_USUAL_ROWS = 20_000
_ROWS_FOR_THE_SCHEMA = 200

# Each thread holds the population or a share of it, a replicate, and that replicate's shards.
_COPIES = 5
_SAMPLE_BYTES = 48e6
_TOO_FEW_CLUSTERS = (
    "The table does not fit in memory, and a sample that does has too few whole clusters to stand "
    "for it. Give fewer columns or rows (--features, --where), or workers with more memory."
)


@dataclass(frozen=True)
class Truth:
    """What the intervals should cover.

    Attributes
    ----------
    coef : the population's minimiser, for the terms that it determines
    covariance : Sigma / m, the covariance that the theory gives the estimate
    positions : where those terms are in a fit's table of coefficients
    """

    coef: pd.Series[float]
    covariance: pd.DataFrame
    positions: list[int]

    @property
    def is_slope(self) -> Array:
        return np.asarray(self.coef.index.get_level_values("term") != INTERCEPT)


@dataclass(frozen=True)
class Population:
    """Where replicates are drawn from.

    Attributes
    ----------
    source, dataset : all that a fit knows of its input, apart from the rows
    alpha : the estimator's penalty on ``n_rows`` rows, on the scale of the mean loss
    loss : with Huber's delta as the population has it
    """

    description: str
    rows: BuiltIn | TableRows
    n_rows: int
    source: Source
    dataset: Dataset
    alpha: float
    truth: Truth
    cov_type: str
    loss: Loss

    def __sizeof__(self) -> int:
        return count_bytes(self.rows)

    @classmethod
    def of(
        cls,
        description: str,
        rows: BuiltIn | TableRows,
        n_rows: int,
        prepared: Prepared,
        truth: Truth,
        settings: Settings,
    ) -> Population:
        # Without the user's input, which must not travel with every task.
        vectors = dict.fromkeys(prepared.source.vectors)
        source = replace(prepared.source, table=open_input(np.empty((0, 1))), vectors=vectors)
        dataset = replace(prepared.dataset, engine=Engine([], InlineRunner(), Meter()))
        return cls(
            description,
            rows,
            n_rows,
            source,
            dataset,
            prepared.alpha,
            truth,
            str(settings.cov_type),
            prepared.problem.objective.model.loss,
        )


def _with_intervals(settings: Settings, has_clusters: bool) -> Settings:
    """The settings with their covariance named, so that a model without one is refused."""
    if settings.cov_type is None or settings.has_lasso:
        cause = "an L1 penalty" if settings.has_lasso else "cov_type=None"
        raise ValueError(f"With {cause} there are no intervals to check.")
    errors = choose_errors(replace(settings, is_theorem=True), 0, int(has_clusters))
    return replace(settings, cov_type=errors.cov_type)


def built_in(
    settings: Settings, name: str | None, n_rows: int | None, n_features: int | None
) -> Population:
    name = (
        _default_population(settings)
        if name is None
        else choice("population", name, list(BUILT_IN))
    )
    if settings.penalty_factor:
        raise ValueError(
            "A built-in population's truth is known for an even penalty only. Leave out "
            "penalty_factor (--penalty-factor), or pass a table."
        )
    kind, n_rows = BUILT_IN[name], n_rows or _USUAL_ROWS
    rows = kind(n_features or kind.usual_features)
    settings = _with_intervals(settings, has_clusters=rows.clusters(n_rows) is not None)
    settings = at_alpha(settings, settings.strength.alpha(n_rows))
    X, y = rows.sample(stream(0, "schema"), _ROWS_FOR_THE_SCHEMA)
    _refuse_mismatch(settings, name, rows, y)
    with Meter() as meter:
        prepared = prepare(settings, Call.of(X, y, clusters=rows.clusters(len(y))), meter)
    coef, sigma = rows.truth(
        prepared.problem.objective.model.loss, prepared.alpha, settings.fit_intercept, n_rows
    )
    terms = pd.Index(prepared.dataset.schema.terms[-len(coef) :], name="term")
    covariance = pd.DataFrame(sigma / n_rows, terms, terms)
    truth = Truth(pd.Series(coef, terms), covariance, list(range(len(coef))))
    return Population.of(f"the {name} population", rows, n_rows, prepared, truth, settings)


def _default_population(settings: Settings) -> str:
    if isinstance(settings.loss, Binomial | Hinge):
        return "logistic"
    if isinstance(settings.loss, Quantile):
        return "heteroscedastic"
    for name, kind in BUILT_IN.items():
        if choose_loss(kind.family, None) == settings.loss:
            return name
    raise ValueError(
        f"No built-in population goes with a {type(settings.loss).__name__} loss by default. "
        f"Pass a table, or name a population (--population): {listed(BUILT_IN)}."
    )


def _refuse_mismatch(settings: Settings, name: str, rows: BuiltIn, target: Array) -> None:
    loss = settings.loss
    lacks_labels = family_of(loss).takes_labels and rows.family != "binomial"
    if lacks_labels or family_of(loss).has_output_per_class or not loss.is_valid(target).all():
        raise ValueError(
            f"A {type(loss).__name__} loss cannot take the target of the {name} population. Use "
            f'the "{rows.family}" family, or pass a table.'
        )
    if settings.formula or settings.categorical or settings.reference or settings.class_weight:
        raise ValueError(
            "A built-in population has unweighted rows and number columns only, so formula, "
            "categorical, reference and class_weight do not apply. Leave them out, or pass a table."
        )


def from_table(settings: Settings, call: Call, n_rows: int | None, meter: Meter) -> Population:
    """The table as a population, whose minimiser is exactly its pooled fit."""
    settings = _with_intervals(settings, call.arguments.get("clusters") is not None)
    if len(clusterings(open_input(call.X), call.arguments.get("clusters"))) > 1:
        raise ValueError(
            "A table that is clustered in several ways has no independent units to draw. Give one "
            'clustering, or study the built-in "two-way" population (--population).'
        )
    source, coding = open_source(settings, call)
    if source.is_lazy:
        drawn = _draw_population(source, coding, n_rows, settings.seed, meter)
        loaded = set_up(settings, source, drawn.dataset, shuffle=False)
        table, n_read = drawn.rows, drawn.n_read
    else:
        loaded, n_read = prepare(settings, call, meter), None
        table = Shard.stack(loaded.dataset.engine.gather("collecting", Shard.with_weight))
    rows = TableRows.of(table, settings.is_frequency)
    if n_read and rows.sizes is not None and len(rows.sizes) < FEWEST_CLUSTERS:
        raise ValueError(_TOO_FEW_CLUSTERS)
    n_rows = n_rows or round(rows.n_rows)
    fraction = rows.fraction(n_rows)

    alpha = settings.strength.alpha(fraction * loaded.problem.objective.moments.weight)
    settings = settings.with_delta_of(loaded.problem.objective.model.loss)
    exact = _with_intervals(
        replace(at_alpha(settings, alpha), cov_type="auto"), rows.sizes is not None
    )
    dataset = replace(loaded.dataset, engine=Engine.local(table))
    reference = PooledFit.fit(exact, set_up(exact, loaded.source, dataset, shuffle=False))
    truth = _pooled_truth(reference, fraction)
    description = f"a table of {counted(round(rows.n_rows), 'row')}"
    if rows.sizes is not None:
        description += f" in {len(rows.sizes):,} clusters, drawn whole"
    if n_read:
        description += f" (a random sample, in one read, of {n_read:,} that do not fit in memory)"
    return Population.of(description, rows, n_rows, reference.prepared, truth, settings)


def _pooled_truth(reference: PooledFit, fraction: float) -> Truth:
    fitted, objective = reference.fitted, reference.prepared.problem.objective
    if message := diagnoses.separation(fitted):
        raise ValueError(f"The table has no finite minimiser for intervals to cover. {message}")
    reference.warn_of_diagnoses()
    coef = coefficient_table(fitted, 0.95, exponentiate=False)["estimate"]
    positions = np.flatnonzero(coef.notna()).tolist()
    if not positions or reference.is_perfect():
        raise ValueError("The model fits the table perfectly, so there are no intervals to check.")
    covariance = covariance_table(fitted).iloc[positions, positions] / fraction
    if n_clusters := fitted.report.n_clusters:
        # The table is the whole population, so the correction for a small sample is undone.
        n = objective.moments.targets.n_observations
        covariance *= (1 - 1 / n_clusters) * (n - reference.solution.n_fitted(objective)) / (n - 1)
    return Truth(coef.iloc[positions], covariance, positions)


@dataclass(frozen=True)
class TableRows:
    """A table as a population: its rows or clusters are drawn with replacement, in order.

    Attributes
    ----------
    members, sizes : with clusters, the rows cluster by cluster, and how many each cluster has
    """

    table: Shard
    is_frequency: bool
    members: Array | None = None
    sizes: Array | None = None

    @classmethod
    def of(cls, table: Shard, is_frequency: bool) -> TableRows:
        if table.clusters is None:
            return cls(table, is_frequency)
        _, sizes = np.unique(table.clusters, return_counts=True)
        return cls(table, is_frequency, np.argsort(table.clusters, kind="stable"), sizes)

    @property
    def n_rows(self) -> float:
        """Counting a row as often as a frequency weight says."""
        return self.table.weight if self.is_frequency else len(self.table)

    def fraction(self, n_rows: int) -> float:
        """The units of a draw over those of the table. Whole clusters give about ``n_rows``."""
        if self.sizes is None:
            return n_rows / self.n_rows
        return max(round(len(self.sizes) * n_rows / self.n_rows), 2) / len(self.sizes)

    def draw(self, rng: np.random.Generator, n_rows: int) -> Shard:
        table = self.table
        if self.members is not None and self.sizes is not None:
            return self._draw_clusters(rng, self.members, self.sizes, self.fraction(n_rows))
        if self.is_frequency:
            counts = rng.multinomial(n_rows, table.shares(table.weight))
            return replace(table, weights=counts.astype(np.float64)).with_weight()
        return table.take(np.sort(rng.integers(len(table), size=n_rows)))

    def _draw_clusters(
        self, rng: np.random.Generator, members: Array, sizes: Array, fraction: float
    ) -> Shard:
        drawn = rng.integers(len(sizes), size=round(fraction * len(sizes)))
        # Each draw is a cluster of its own, or a cluster drawn twice would count as one.
        label = np.repeat(np.arange(len(drawn)), sizes[drawn])
        before_end = np.cumsum(sizes[drawn])[label] - np.arange(len(label))
        rows = members[np.cumsum(sizes)[drawn][label] - before_end]
        order = np.argsort(rows, kind="stable")
        return replace(self.table.take(rows[order]), clusters=label[order].astype(np.uint64))


@dataclass(frozen=True)
class _Drawn:
    """``dataset`` has the rows as one shard. ``n_read`` is None unless they are a sample."""

    dataset: Dataset
    rows: Shard
    n_read: int | None


def _draw_population(
    source: Source, coding: Coding, n_rows: int | None, seed: int, meter: Meter
) -> _Drawn:
    """All rows of lazy input in one read, or a sample of at least ``n_rows`` that fits."""

    def draw(survey: Survey) -> tuple[Dataset, _Drawn]:
        chance = _sampling_probability(source, survey, n_rows, meter)
        found = survey.read(_UnitDraw(chance, seed))
        batches, census = [batch for batch, _ in found.sample], found.census
        if chance < 1 and census.n_rows and not batches:
            raise ValueError(_TOO_FEW_CLUSTERS)
        if chance < 1 and batches:
            # A level that was not drawn is none of the population's.
            first, *others = (count_batch(b, source.roles.target_is_labels) for b in batches)
            own = sum(others, first)
            census = replace(census, levels=own.levels, classes=own.classes)
            census = replace(census, tallies=own.tallies, presence=own.presence)
        schema = decide_schema(source, census, coding)
        rows = Shard.stack([schema.shard(batch) for batch in batches]).with_weight()
        dataset = Dataset(Engine.local(rows), schema, census)
        return dataset, _Drawn(dataset, rows, census.n_rows if chance < 1 else None)

    warn_of_merged_labels(source)
    _, drawn = load(source, coding, Layout(None, False, seed, False, cache=False), meter, draw)
    assert drawn is not None
    return drawn


def _sampling_probability(
    source: Source, survey: Survey, n_rows: int | None, meter: Meter
) -> float:
    """The probability of keeping a row or cluster, from the size of a few pieces."""
    n_held = survey.hold_pilot().n_rows
    size = survey.examine_pilot(_count_batch_bytes).sums / survey.pilot_fraction
    if not n_held:  # a filter may have emptied them
        size = source.table.estimate_bytes(source.column_names) or 0
    can_hold = reader_for(source, meter).can_cache
    if size <= _SAMPLE_BYTES or can_hold(_COPIES * count_threads() * size):
        return 1.0
    asked = (n_rows or 0) * survey.pilot_fraction / n_held if n_held else 0.0
    if asked * size > _SAMPLE_BYTES and not can_hold(_COPIES * count_threads() * asked * size / 2):
        raise ValueError(
            f"A replicate of {n_rows:,} rows takes {asked * size / 1e9:.2g} GB, and each thread "
            "would hold several. Lower n_rows (--rows), or use workers with more memory."
        )
    return float(min(max(_SAMPLE_BYTES / size, asked), 1.0))


def _count_batch_bytes(batch: Batch, _: int) -> Examined:
    return Examined(np.empty(0, np.intp), np.empty(0), count_bytes(batch))


@dataclass(frozen=True)
class _UnitDraw:
    """Rows, or whole clusters if there are any."""

    chance: float
    seed: int

    def __call__(self, batch: Batch, position: int) -> Examined:
        if (keys := keys_of_clusterings(batch.vectors)) is None or self.chance == 1:
            return EvenDraw(self.chance, self.seed)(batch, position)
        rows = np.flatnonzero(chosen_clusters(keys, self.chance, self.seed, "population"))
        return Examined(rows, np.full(len(rows), self.chance))
