"""The coefficients by column and level."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from parerm._absorb.effects import FactorEffects
from parerm._columns import MISSING, RARE, level_names
from parerm._data.formula_schema import FormulaSchema, Placed
from parerm._data.schema import Factor, Schema
from parerm._packed import taken
from parerm._results.fitted import Fitted
from parerm._typing import Array

# In the level of several factors, this stands before each colon in a label, and before itself.
ESCAPE = "\\"


@dataclass(frozen=True)
class Column:
    """A product of numbers, times a weight that depends on the level of some factors.

    Attributes
    ----------
    numbers : each variable, with which of the columns of its full coding
    levels : those that are listed, or None without factors
    terms : of each level, or -1 if it has none. The one term, without factors.
    rare : the term of every level that is not listed, or -1
    is_grid : whether its factors' rare levels are to be pooled one by one, before they are joined
    """

    name: str
    terms: Array
    numbers: tuple[tuple[str, int], ...] = ()
    factors: tuple[str, ...] = ()
    levels: Sequence[str] | None = None
    rare: int = -1
    is_grid: bool = False

    def weights(self, coef: Array) -> Array:
        return np.where(self.terms < 0, 0.0, coef[self.terms])


def joint_levels(labels: Sequence[Sequence[str]]) -> list[str]:
    """One text for each combination, which no other combination has."""
    if len(labels) == 1:
        return list(labels[0])
    escaped = (
        [label.replace(ESCAPE, 2 * ESCAPE).replace(":", f"{ESCAPE}:") for label in own]
        for own in labels
    )
    return list(map(":".join, zip(*escaped, strict=True)))


def absorbed_levels(factor: FactorEffects) -> list[str]:
    return joint_levels([level_names(own.astype(object)).tolist() for own in factor.levels.columns])


def columns_of(schema: Schema, is_used: Array) -> list[Column]:
    """All but the intercept and the indicators. A hash lists only the terms that are used."""
    if isinstance(schema, FormulaSchema):
        columns = [c for placed in schema.placed() for c in _of_block(schema, placed, is_used)]
    else:
        columns = [
            _of_factor(name, name, schema.factors[name], terms)
            if name in schema.factors
            else Column(name, terms, ((name, 0),))
            for name, terms in zip(
                schema.features, schema.terms_of_each(schema.features), strict=True
            )
        ]
    # A factor that is only in interactions needs a list too, to tell which levels are unseen.
    listed = {column.factors for column in columns}
    return columns + [
        Column(name, np.full(len(factor.levels), -1), (), (name,), factor.levels)
        for name, factor in schema.factors.items()
        if (name,) not in listed and not factor.is_hashed
    ]


def _of_factor(
    name: str, own: str, factor: Factor, terms: Array, numbers: tuple[tuple[str, int], ...] = ()
) -> Column:
    if len(terms) < len(factor.levels):
        terms = np.insert(terms, factor.position(factor.baseline), -1)
    rare = int(terms[factor.rare]) if factor.rare >= 0 else -1
    return Column(name, terms, numbers, (own,), factor.levels, rare)


def _of_block(schema: FormulaSchema, placed: Placed, is_used: Array) -> Iterator[Column]:
    factors = tuple(name for name, _ in placed.block if name in schema.factors)
    reduced, terms = dict(placed.block), np.arange(placed.terms.start, placed.terms.stop)
    labels = {name: schema.labels(name, r) for name, r in placed.block if name not in factors}
    places = schema.places(placed) if len(terms) else dict.fromkeys(reduced, terms)
    for chosen in itertools.product(*(range(len(own)) for own in labels.values())):
        picked = dict(zip(labels, chosen, strict=True))
        name = ":".join(labels[n][picked[n]] if n in picked else n for n in reduced)
        numbers = tuple((n, k + reduced[n]) for n, k in picked.items())
        rows = np.all([np.ones(len(terms), bool), *(places[n] == k for n, k in picked.items())], 0)
        has_hash = any(schema.factors[own].is_hashed for own in factors)
        if not factors:
            yield Column(name, terms[rows], numbers)
        elif len(factors) == 1 and not has_hash:
            yield _of_factor(name, factors[0], schema.factors[factors[0]], terms[rows], numbers)
        else:
            rare = int(terms[rows][-1]) if placed.cross and placed.cross.has_rare else -1
            rows &= is_used[terms] | (rare >= 0) | (not has_hash)
            levels = [_levels(schema.factors[f], places[f][rows], reduced[f]) for f in factors]
            is_grid = placed.cross is None
            yield Column(name, terms[rows], numbers, factors, joint_levels(levels), rare, is_grid)


def _levels(factor: Factor, places: Array, is_reduced: bool) -> list[str]:
    if is_reduced:
        places = places + (places >= factor.position(factor.baseline))
    levels = zip(taken(factor.levels, places.clip(min=0)), places.tolist(), strict=True)
    return [level if k >= 0 else RARE for level, k in levels]


def weights_table(fitted: Fitted) -> pd.DataFrame:
    schema, coef = fitted.schema, fitted.centred.reshape(fitted.schema.n_terms, -1)
    first = schema.n_terms - len(schema.indicators)
    columns = [
        *(Column(name, np.array([j])) for j, name in enumerate(schema.constant_terms)),
        *columns_of(schema, np.asarray(coef.any(axis=1))),
        *(
            Column(n, np.array([j]), levels=[MISSING])
            for j, n in enumerate(schema.indicators, first)
        ),
    ][schema.is_ordered :]  # whose thresholds stand in for the intercept
    tables = []
    for k, own in enumerate(coef.T):
        parts = [
            (c.name, [None] if c.levels is None else c.levels, c.weights(own)) for c in columns
        ]
        for factor in fitted.effects.factors if fitted.effects else ():
            parts.append((factor.name, absorbed_levels(factor), factor.values))
        table = pd.DataFrame(
            {
                "column": [name for name, levels, _ in parts for _ in range(len(levels))],
                "level": pd.array([v for _, levels, _ in parts for v in levels], dtype="string"),
                "weight": np.concatenate([weights for _, _, weights in parts]),
            }
        )
        if fitted.n_outputs > 1:
            assert schema.classes is not None
            table.insert(0, "class", schema.classes[k])
        tables.append(table)
    return pd.concat(tables, ignore_index=True)
