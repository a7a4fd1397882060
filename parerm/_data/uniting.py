"""One coding for rows that were read at different times, or in different places."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

from parerm._columns import MISSING, RARE, is_numeral, level_name, lookalikes
from parerm._data.census import Census
from parerm._data.crosses import united_cross
from parerm._data.formula_schema import FormulaSchema
from parerm._data.schema import Factor, Schema
from parerm._data.source import Source
from parerm._formula.variables import FormulaPlan
from parerm._text import listed, quoted
from parerm._warnings import warn

AT_ONE_MODEL = (
    "For this site to take part, have every site pass another's fitted model as at= (--at)."
)


def in_the_order_of(schema: Schema, source: Source) -> Source:
    """With the model's order of a formula's terms. A dot takes it from the table's columns."""
    plan = source.roles.formula
    if plan is None or not isinstance(schema, FormulaSchema):
        return source
    own = schema.plan
    if _meaning(own) != _meaning(plan):
        return source
    plan = replace(plan, variables={n: plan.variables[n] for n in own.variables}, terms=own.terms)
    return replace(source, roles=replace(source.roles, features=plan.features, formula=plan))


def gaps_in(schema: Schema, census: Census) -> list[str]:
    """The numbers that some row lacks."""
    assert census.presence is not None
    return list(compress(schema.number_names, census.presence.has_gaps))


def extended(schema: Schema, source: Source, census: Census, least: float) -> Schema:
    """A model's schema with the levels of new rows. Its baselines and constants stay.

    A new level or combination needs ``least`` of these rows for a term of its own.
    """
    plan, features = source.roles.formula, source.roles.features
    if features != schema.features and (plan is None or set(features) != set(schema.features)):
        raise ValueError(
            f"The rows have the features {listed(features)}, and the model has "
            f"{listed(schema.features)}."
        )
    refuse_other_kinds(list(schema.factors), list(census.levels), "the model's rows", "these")
    own = schema.plan if isinstance(schema, FormulaSchema) else None
    refuse_other_truth_values(own, plan, "the model's rows", "these")
    if (own and _meaning(own)) != (plan and _meaning(plan)):
        raise ValueError(
            "The formula has other terms, or another target, than the model has. Keep it as it was."
        )
    factors = {name: _with_levels(name, f, census, least) for name, f in schema.factors.items()}
    earlier, schema = schema, replace(schema, factors=factors)
    if census.presence is not None:
        schema = schema.with_indicators(gaps_in(schema, census))
    if not isinstance(schema, FormulaSchema):
        return schema
    crosses = dict(schema.crosses)
    for term, cross in schema.crosses.items():
        # There is no tally under other parameters, which the caller refuses.
        for names in (names for names in census.tallies if set(names) == set(cross.factors)):
            kept, has_rare = census.tallies[names].split(least)
            parts = [cross.names(earlier.factors), dict(zip(names, kept, strict=True))]
            crosses[term] = united_cross(parts, factors, cross.has_rare)
            if has_rare and not cross.has_rare:
                every = dict(zip(names, census.tallies[names].split(0)[0], strict=True))
                has_others = united_cross([parts[0], every], factors, False) != crosses[term]
                crosses[term] = replace(crosses[term], has_rare=has_others)
    return replace(schema, crosses=crosses)


def _with_levels(name: str, factor: Factor, census: Census, least: float) -> Factor:
    if factor.is_hashed:
        return factor
    found = [*map(factor.level_of, census.levels[name])]
    if factor.is_pooled:
        kept = {*census.tallies[name,].split(least)[0][0].to_pylist(), *factor.levels}
        found = [level if level in kept else RARE for level in found]
    return replace(factor, levels=merged(name, [factor.levels, found]))


def _meaning(plan: FormulaPlan) -> object:
    kinds = {name: variable.kind for name, variable in plan.variables.items()}
    return set(map(frozenset, plan.terms)), kinds, plan.response and plan.response.name


def refuse_other_truth_values(
    ours: FormulaPlan | None, theirs: FormulaPlan | None, here: str, there: str
) -> None:
    """A formula codes them as a factor of two levels, and 0 and 1 as a number."""
    if ours is None or theirs is None:
        return
    for name in sorted(ours.variables.keys() & theirs.variables.keys()):
        is_ours, is_theirs = (plan.variables[name].kind == "boolean" for plan in (ours, theirs))
        if is_ours != is_theirs:
            first, second = (here, there) if is_ours else (there, here)
            raise ValueError(
                f"Column {quoted(name)} holds True and False in {first}, and numbers in {second}. "
                "In a formula it needs one type everywhere."
            )


def refuse_other_kinds(ours: Sequence[str], theirs: Sequence[str], here: str, there: str) -> None:
    for name in sorted(set(ours) ^ set(theirs)):
        first, second = (here, there) if name in ours else (there, here)
        raise ValueError(
            f"Column {quoted(name)} is a factor in {first}, and holds numbers in {second}. Give it "
            "one type everywhere: to make it a factor, name it in categorical= (--categorical)."
        )


def merged(name: str, orders: Sequence[Sequence[str]]) -> tuple[str, ...]:
    """All levels: sorted if the first list is, and else in the order of their appearance."""
    last = [level for level in (MISSING, RARE) if any(level in order for order in orders)]
    if last:
        return (*merged(name, [[v for v in own if v not in last] for own in orders]), *last)
    levels = list(dict.fromkeys(level for order in orders for level in order))
    if len(levels) > len(orders[0]):
        _refuse_two_spellings(name, levels, orders)
        warn_of_lookalikes(name, levels, n_known=len(lookalikes(orders[0])))
    if respelt := _respelt(levels, orders):
        warn(
            f"Column {quoted(name)} has levels that are one number, spelt otherwise in some rows "
            f"than in others: {listed(respelt)}. Each is fitted as a level of its own. If they are "
            "the same, read the column as text everywhere (text=, --text), and start again."
        )
    keys: list[Any] = [float, str] if all(map(is_numeral, levels)) else [str]
    for key in keys:
        if sorted(orders[0], key=key) == list(orders[0]):
            return tuple(sorted(levels, key=key))
    return tuple(levels)


def _refuse_two_spellings(
    name: str, levels: Sequence[str], orders: Sequence[Sequence[str]]
) -> None:
    """Shares of format 1 name their levels as the rows spelt them."""
    first: dict[str, str] = {}
    for level in levels:
        other = first.setdefault(level_name(level), level)
        if other != level and not any(level in own and other in own for own in orders):
            raise ValueError(
                f"Column {quoted(name)} has one level under two names, {listed([other, level])}. "
                "Make the shares again, with this version of parerm at every site."
            )


def warn_of_lookalikes(name: str, levels: Sequence[str], n_known: int = 0) -> None:
    """Unless they are only the ``n_known`` that an earlier fit has warned of."""
    if len(similar := lookalikes(levels)) > n_known:
        warn(
            f"Column {quoted(name)} has levels that differ only in case or spaces: "
            f"{listed(similar)}. Each is fitted as a level of its own."
        )


def _respelt(levels: Sequence[str], orders: Sequence[Sequence[str]]) -> list[str]:
    """Codes such as 01 are 1 where they were read as numbers."""
    by_value = defaultdict(list)
    for level in filter(is_numeral, levels):
        by_value[float(level)].append(level)
    lists = [set(order) for order in orders]
    # Spellings that the same rows have side by side are meant to differ.
    return [
        level
        for value, spellings in by_value.items()
        if level_name(value) in spellings and not any(own >= set(spellings) for own in lists)
        for level in spellings
    ]


def parts_of(schema: Schema) -> list[frozenset[str]]:
    """What each term is the product of, which is the same for a:b and b:a."""
    parts = schema.parts if isinstance(schema, FormulaSchema) else zip(schema.terms)
    return list(map(frozenset, parts))


def with_every_level(schema: Schema) -> Schema:
    """The schema without baselines, whose terms include those of any choice of baselines."""
    factors = {name: replace(factor, baseline=None) for name, factor in schema.factors.items()}
    if not isinstance(schema, FormulaSchema):
        return replace(schema, factors=factors)
    blocks = tuple(
        tuple(
            tuple((name, is_reduced and name not in factors) for name, is_reduced in block)
            for block in term
        )
        for term in schema.blocks
    )
    return replace(schema, factors=factors, blocks=blocks)
