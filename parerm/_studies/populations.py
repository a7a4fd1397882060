"""Where a coverage study's rows come from, and the truth that its intervals should cover."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import pandas as pd

from parerm._data.inputs import open_input
from parerm._data.schema import INTERCEPT
from parerm._data.source import Source
from parerm._engine.loading import Dataset
from parerm._engine.meter import Meter
from parerm._engine.runners import InlineRunner
from parerm._engine.shards import Engine
from parerm._estimators.families import choose_loss
from parerm._estimators.fitting import Call, Prepared, pose, prepare
from parerm._estimators.settings import Settings, Strength, choice
from parerm._inference import diagnoses
from parerm._inference.table import coefficient_table, covariance_table
from parerm._memory import count_bytes
from parerm._random import stream
from parerm._shard.rows import Shard
from parerm._studies.builtin import BUILT_IN, BuiltIn
from parerm._studies.quadrature import minimiser_and_sandwich
from parerm._studies.yardstick import Yardstick
from parerm._text import counted, listed
from parerm._typing import Array

_USUAL_ROWS = 20_000
_USUAL_FEATURES = 19
_ROWS_FOR_THE_SCHEMA = 200


class Rows(Protocol):
    def draw(self, rng: np.random.Generator, n_rows: int) -> Shard: ...


@dataclass(frozen=True)
class Truth:
    """Attributes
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
    """Attributes
    ----------
    source, dataset : all that a fit knows of its input, apart from the rows
    alpha : the estimator's penalty on ``n_rows`` rows, on the scale of the mean loss
    """

    description: str
    rows: Rows
    n_rows: int
    source: Source
    dataset: Dataset
    alpha: float
    truth: Truth
    cov_type: str = "HC0"

    def __sizeof__(self) -> int:
        return count_bytes(self.rows)

    @classmethod
    def of(
        cls, description: str, rows: Rows, n_rows: int, prepared: Prepared, truth: Truth
    ) -> Population:
        # Without the user's input, which must not travel with every task.
        source = replace(prepared.source, table=open_input(np.empty((0, 1))), vectors={})
        dataset = replace(prepared.dataset, engine=Engine([], InlineRunner(), Meter()))
        return cls(description, rows, n_rows, source, dataset, prepared.alpha, truth)


def built_in(
    settings: Settings, name: str | None, n_rows: int | None, n_features: int | None
) -> Population:
    name = _suited_to(settings) if name is None else choice("population", name, list(BUILT_IN))
    rows, n_rows = BUILT_IN[name](n_features or _USUAL_FEATURES), n_rows or _USUAL_ROWS
    _refuse_mismatch(settings, name, rows)
    settings = _at_weight(settings, n_rows)
    X, y = rows.sample(stream(0, "schema"), _ROWS_FOR_THE_SCHEMA)
    with Meter() as meter:
        prepared = prepare(settings, Call(X, {"y": y}), meter)
    model = (settings.loss, prepared.alpha, settings.fit_intercept)
    coef, sigma = minimiser_and_sandwich(rows.nodes(), rows.direction, *model, rows.cluster_size)
    terms = pd.Index(prepared.dataset.schema.terms[-len(coef) :], name="term")
    covariance = pd.DataFrame(sigma / n_rows, terms, terms)
    truth = Truth(pd.Series(coef, terms), covariance, list(range(len(coef))))
    return Population.of(f"the {name} population", rows, n_rows, prepared, truth)


def _suited_to(settings: Settings) -> str:
    if settings.loss._takes_labels:
        return "logistic"
    for name, kind in BUILT_IN.items():
        if choose_loss(kind.family, None) == settings.loss:
            return name
    raise ValueError(
        f"No built-in population goes with a {type(settings.loss).__name__} loss by default. "
        f"Pass a table, or name a population (--population): {listed(BUILT_IN)}."
    )


def _refuse_mismatch(settings: Settings, name: str, rows: BuiltIn) -> None:
    if settings.loss._takes_labels and rows.family != "binomial":
        raise ValueError(
            f'The target of the {name} population is no label. Use the "{rows.family}" family, '
            'or the "logistic" population.'
        )
    if settings.categorical or settings.reference:
        raise ValueError(
            "A built-in population has number columns only, so categorical and reference do not "
            "apply. Leave them out, or pass a table."
        )


def _at_weight(settings: Settings, total_weight: float) -> Settings:
    """The settings with the penalty fixed at what it comes to on rows of this weight."""
    return replace(settings, strength=Strength(settings.strength.alpha(total_weight), on_sum=False))


@dataclass(frozen=True)
class TableRows:
    """Rows drawn with replacement, and left in the table's order."""

    table: Shard

    def draw(self, rng: np.random.Generator, n_rows: int) -> Shard:
        return self.table.take(np.sort(rng.integers(len(self.table), size=n_rows)))


def from_table(settings: Settings, call: Call, n_rows: int | None, meter: Meter) -> Population:
    """The table as a population, whose minimiser is exactly its pooled fit."""
    loaded = prepare(settings, call, meter)
    table = Shard.stack(loaded.dataset.engine.gather("collecting", Shard.with_weight))
    n_rows = n_rows or len(table)
    share = n_rows / len(table)
    settings = replace(_at_weight(settings, share * table.weight), cov_type="HC0")
    yardstick = Yardstick.fit(settings, pose(settings, loaded.source, loaded.dataset, False))
    if message := diagnoses.separation(yardstick.fitted):
        raise ValueError(f"The table has no finite minimiser for intervals to cover. {message}")
    yardstick.warn_of_flaws()
    pooled = coefficient_table(yardstick.fitted, 0.95, exponentiate=False)
    positions = np.flatnonzero(pooled["estimate"].notna()).tolist()
    covariance = covariance_table(yardstick.fitted).iloc[positions, positions] / share
    if not positions or yardstick.is_perfect():
        raise ValueError("The model fits the table perfectly, so there are no intervals to check.")
    truth = Truth(pooled["estimate"].iloc[positions], covariance, positions)
    description = f"a table of {counted(len(table), 'row')}"
    return Population.of(description, TableRows(table), n_rows, yardstick.prepared, truth)
