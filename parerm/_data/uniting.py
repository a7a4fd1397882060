"""One coding for rows that were read at different times, or in different places."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from parerm._columns import is_numeral, level_name, lookalikes
from parerm._data.census import Census
from parerm._data.formula_plan import FormulaPlan
from parerm._data.formula_schema import FormulaSchema
from parerm._data.schema import Factor, Schema
from parerm._data.source import Source
from parerm._text import listed, quoted
from parerm._warnings import warn


def extended(schema: Schema, source: Source, census: Census) -> Schema:
    """A model's schema with the levels of new rows. Its baselines and constants stay."""
    plan, features = source.roles.formula, source.roles.features
    if features != schema.features:
        raise ValueError(
            f"The rows have the features {listed(features)}, and the model has "
            f"{listed(schema.features)}."
        )
    refuse_other_kinds(list(schema.factors), list(census.levels), "the model's rows", "these")
    own = schema.plan if isinstance(schema, FormulaSchema) else None
    if (own and _meaning(own)) != (plan and _meaning(plan)):
        raise ValueError(
            "The formula has other terms on these rows than the model has. Keep the formula, and "
            "the types of its columns, as they were."
        )
    factors = {
        name: replace(f, levels=merged(name, [f.levels, [*map(level_name, census.levels[name])]]))
        for name, f in schema.factors.items()
    }
    return replace(schema, factors=factors)


def _meaning(plan: FormulaPlan) -> object:
    return plan.terms, {name: variable.kind for name, variable in plan.variables.items()}


def refuse_other_kinds(ours: Sequence[str], theirs: Sequence[str], here: str, there: str) -> None:
    for name in sorted(set(ours) ^ set(theirs)):
        first, second = (here, there) if name in ours else (there, here)
        raise ValueError(
            f"Column {quoted(name)} is a factor in {first}, and holds numbers in {second}. Give it "
            "one type everywhere: to make it a factor, name it in categorical= (--categorical)."
        )


def merged(name: str, orders: Sequence[Sequence[str]]) -> tuple[str, ...]:
    """All levels: sorted if the first list is, and else in the order of their appearance."""
    levels = list(dict.fromkeys(level for order in orders for level in order))
    if len(levels) > len(orders[0]) and len(similar := lookalikes(levels)) > len(
        lookalikes(orders[0])
    ):
        warn(
            f"Column {quoted(name)} has levels that differ only in case or spaces: "
            f"{listed(similar)}. Each is fitted as a level of its own."
        )
    keys: list[Any] = [float, str] if all(map(is_numeral, levels)) else [str]
    for key in keys:
        if sorted(orders[0], key=key) == list(orders[0]):
            return tuple(sorted(levels, key=key))
    return tuple(levels)


def with_every_level(schema: Schema) -> Schema:
    """Without baselines. Its terms then hold, by name, those of any choice of baselines."""
    factors = {name: Factor(factor.levels, None) for name, factor in schema.factors.items()}
    if not isinstance(schema, FormulaSchema):
        return replace(schema, factors=factors)
    blocks = tuple(
        tuple(tuple((name, less and name not in factors) for name, less in block) for block in term)
        for term in schema.blocks
    )
    return replace(schema, factors=factors, blocks=blocks)
