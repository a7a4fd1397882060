"""Decide a formula's levels, constants and columns from the census."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from parerm._columns import level_name
from parerm._data.census import Census
from parerm._data.coding import Coding, decide_schema, refuse_repeated_terms, warn_of_idle_reference
from parerm._data.extent import Extent
from parerm._data.formula_plan import FormulaPlan
from parerm._data.formula_schema import MOST_COLUMNS, FormulaSchema
from parerm._data.inputs import Input, Stream
from parerm._data.source import Source
from parerm._formula.algebra import full_rank_blocks
from parerm._formula.tokens import refusal
from parerm._formula.variables import Variable
from parerm._text import listed, quoted


class _Variables(Input):
    """The table as a batch holds it, in which a factor has its column's order of levels."""

    # Its own terms are not the model's, so nothing is to be said about their names.
    is_table = False

    def __init__(self, plan: FormulaPlan, table: Input) -> None:
        self._factors, self._table, self.has_names = plan.inputs("factor"), table, table.has_names

    def level_order(self, name: str) -> Sequence[Any] | None:
        value = self._factors[name]
        return self._table.level_order(value.name) if value.expression is None else None

    def stream(self, names: Sequence[str], *, is_paired: bool) -> Stream:
        raise AssertionError("only asked about levels")


def decide_formula_schema(
    plan: FormulaPlan, source: Source, census: Census, coding: Coding
) -> FormulaSchema:
    reference = _baselines(plan, coding.reference)
    inner = Source(_Variables(plan, source.table), plan.batch_roles(source.roles), source.vectors)
    plain = decide_schema(inner, census, replace(coding, reference=reference, drop_first=True))
    drops = not coding.is_penalised if coding.drop_first == "auto" else coding.drop_first
    spans = {
        name: drops if variable.kind == "factor" else variable.spans_intercept
        for name, variable in plan.variables.items()
    }
    blocks = full_rank_blocks(plan.terms, spans, coding.fit_intercept or coding.drop_first is True)
    reduced = {name for term in blocks for block in term for name, less in block if less}
    for name in reference.keys() - reduced:
        warn_of_idle_reference(name)
    factors = {
        name: factor if name in reduced else replace(factor, baseline=None)
        for name, factor in plain.factors.items()
    }
    shared = {field.name: getattr(plain, field.name) for field in fields(plain)}
    schema = FormulaSchema(
        **{**shared, "features": plan.features, "factors": factors},
        plan=plan,
        blocks=tuple(map(tuple, blocks)),
        constants={
            name: _constants(variable, census.extents)
            for name, variable in plan.variables.items()
            if variable.measured
        },
    )
    if schema.n_terms > MOST_COLUMNS:
        raise refusal(
            plan.text,
            f"its levels make {schema.n_terms:,} terms, and the limit is {MOST_COLUMNS:,}. Leave "
            "out an interaction, or group rare levels.",
        )
    refuse_repeated_terms(schema.terms[not coding.fit_intercept :])
    return schema


def _baselines(plan: FormulaPlan, reference: Mapping[Any, Any]) -> dict[str, str]:
    factors = [variable for variable in plan.variables.values() if variable.kind == "factor"]
    names = {key: v.name for v in factors for key in (v.value.name, v.text, v.name)}
    chosen = {v.name: v.baseline for v in factors if v.baseline is not None}
    for column, level in reference.items():
        if str(column) not in names:
            others = f" Its factors are {listed(v.name for v in factors)}." if factors else ""
            raise ValueError(
                f"reference names {quoted(column)}, which is no factor of the formula.{others}"
            )
        if chosen.setdefault(names[str(column)], level_name(level)) != level_name(level):
            raise ValueError(f"reference and the formula give {quoted(column)} two baselines.")
    return chosen


def _constants(variable: Variable, extents: Mapping[str, Extent]) -> tuple[float, ...]:
    """A spline's bounds, or else the shift and the divisor of each scaling."""
    if variable.basis is not None and variable.basis.needs_range:
        extent = extents[variable.value.name]
        return variable.basis.bounds(extent.lowest, extent.highest)
    constants: list[float] = []
    for scaling in variable.scalings:
        extent = extents[scaling.argument.name]
        shift, divisor = extent.mean if scaling.centres else 0.0, 1.0
        if scaling.scales:
            squares = extent.squares + extent.count * (extent.mean - shift) * (extent.mean - shift)
            count = extent.count - scaling.ddof
            divisor = math.sqrt(squares / count) if count > 0 else 0.0
        if not (math.isfinite(shift) and 0 < divisor < math.inf):
            name = quoted(scaling.argument.name)
            raise refusal(variable.name, f"{name} is constant, or too large to be squared.")
        constants += [shift, divisor]
    return tuple(constants)
