"""Decide the levels, baselines and classes from the census, and refuse what cannot be meant."""

import math
import statistics
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from itertools import filterfalse, islice
from numbers import Real
from typing import Any, Literal, TypeAlias, cast

import numpy as np
import pyarrow.compute as pc

from parerm._columns import (
    MISSING,
    RARE,
    Ranked,
    is_numeral,
    level_name,
    lookalikes,
    names_in_arrow,
    sort_levels,
    sorted_names,
)
from parerm._data.census import MOST_CLASSES, Census
from parerm._data.crosses import Cross, united_cross
from parerm._data.extent import Extent
from parerm._data.formula_schema import FormulaSchema
from parerm._data.inputs import order_of_vector
from parerm._data.schema import INTERCEPT, Buckets, Factor, Filling, Schema
from parerm._data.source import Roles, Source
from parerm._data.tallies import Tallying
from parerm._data.uniting import AT_ONE_MODEL, extended, gaps_in, merged, warn_of_lookalikes
from parerm._formula.algebra import Block, full_rank_blocks
from parerm._formula.tokens import refusal
from parerm._formula.variables import FormulaPlan, Value, Variable
from parerm._packed import Packed, followed_by, packed, taken
from parerm._text import counted, listed, quoted, unknown_column
from parerm._warnings import warn

MOST_LEVELS = 1_000_000
# Text with more levels than this is checked for being numbers or an identifier.
_FEW_LEVELS = 50

NOT_FITTED_WITH_INDICATORS = (
    'The model was not fitted with missing="indicator" (--missing indicator), so it has nothing to '
    'put in the place of a missing value. Fit it so, or use "drop".'
)

# What a model accepts: any number of labels, perhaps in order, or else two labels or proportions.
Accepts: TypeAlias = Literal["labels", "ordered labels", "two labels"]


@dataclass(frozen=True)
class Coding:
    """The user's choices about factors and classes.

    Attributes
    ----------
    asked_factors : the factors that the user named, which are not checked for being identifiers
    positive : the label, or the name, of the class to put last
    unpenalised : the columns, or the formula's terms, that the penalty leaves alone
    earlier : a model's schema, to which these rows can only add levels
    is_partial : whether other rows will join these, and may bring the baseline that was asked for
    min_frequency : the fewest rows of a level, or of a combination, that has its own term
    recoded : makes the coding that the shards get, from the one that is decided
    class_order : of ordered labels, if the user has given it
    """

    asked_factors: frozenset[str] = frozenset()
    reference: Mapping[Any, Any] = field(default_factory=dict)
    drop_first: bool | Literal["auto"] = "auto"
    is_penalised: bool = False
    fit_intercept: bool = True
    positive: Any = None
    accepts: Accepts = "two labels"
    unpenalised: frozenset[str] = frozenset()
    earlier: Schema | None = None
    is_partial: bool = False
    recoded: Callable[[Schema], Schema] | None = None
    min_frequency: int | None = None
    class_order: tuple[Any, ...] = ()

    @property
    def drops_baselines(self) -> bool:
        return not self.is_penalised if self.drop_first == "auto" else self.drop_first


def tallying_for(roles: Roles, coding: Coding, by_weight: bool) -> Tallying:
    """What the census must count for ``decide_schema``."""
    plan, wanted = roles.formula, list[tuple[str, ...]]()
    if coding.min_frequency:
        factors = roles.of_variables().factors - {*(plan.hashes if plan else ())}
        wanted += zip(sorted(factors))
    if plan is not None:
        wanted += map(plan.factors_in, _crossed_terms(plan, coding))
    return Tallying(tuple(dict.fromkeys(wanted)), by_weight, roles.keeps_missing)


def _crossed_terms(plan: FormulaPlan, coding: Coding) -> list[tuple[str, ...]]:
    """The interactions of factors whose penalty leaves the empty combinations at 0."""
    if not coding.is_penalised or coding.drops_baselines:
        return []
    crossed = (term for term in plan.terms if len(plan.factors_in(term)) > 1)
    return [term for term in crossed if ":".join(term) not in coding.unpenalised]


def decide_schema(source: Source, census: Census, coding: Coding) -> Schema:
    _check_rows(census, source.table.where)
    if coding.earlier is None:
        schema = _from_census(source, census, coding)
    else:
        _refuse_other_levels(coding.earlier, source.roles, coding)
        # A site cannot tell which levels are rare among the rows of all, so it adds none.
        least = math.inf if coding.is_partial and coding.min_frequency else coding.min_frequency
        schema = extended(coding.earlier, source, census, least or 0)
        _refuse_other_coding(schema, source.roles, coding)
    return schema if coding.recoded is None else coding.recoded(schema)


def _refuse_other_levels(earlier: Schema, roles: Roles, coding: Coding) -> None:
    pooled = {f.is_pooled for f in earlier.factors.values() if not f.is_hashed}
    if pooled - {bool(coding.min_frequency)}:
        raise ValueError("min_frequency is not what the model was fitted with. Set it back.")
    if roles.keeps_missing and earlier.filling is None:
        raise ValueError(NOT_FITTED_WITH_INDICATORS)


def _refuse_other_coding(schema: Schema, roles: Roles, coding: Coding) -> None:
    """An earlier model's coding is kept, so parameters that ask for another are refused."""
    baselines = {n: f.baseline for n, f in schema.factors.items() if f.baseline is not None}
    if isinstance(schema, FormulaSchema):
        reference = _formula_reference(schema.plan, coding)
        is_alike = _formula_blocks(schema.plan, coding) == schema.blocks
    else:
        reference = _reference(roles, coding)
        factors = [name for name in schema.features if name in schema.factors]
        is_alike = _reduced_factors(factors, coding) == set(baselines)
    if not is_alike:
        raise ValueError(
            "The model gives other levels a term than these parameters ask for. Use the penalty "
            "that it was fitted with, or set drop_first (--drop-first) to what it did."
        )
    for name, level in reference.items():
        if level_name(baselines.get(name, level)) != level:
            raise ValueError(
                f"reference asks for the baseline {quoted(level)} of column {quoted(name)}, and "
                f"the model's is {quoted(baselines[name])}. Use the one that it was fitted with."
            )
    if (classes := schema.classes) and classes != decide_classes(
        classes, roles.describe("y"), coding.accepts, coding.positive, classes
    ):
        raise ValueError(
            f"The model's positive class is {quoted(level_name(classes[-1]))}, and these "
            "parameters make it the other. Use the pos_label (--positive) that it was fitted with."
        )


def united(schemas: Sequence[Schema], reference: Mapping[Any, Any] | None) -> Schema:
    """With the levels of all. Given a ``reference``, the baselines are chosen anew."""
    first, coding = schemas[0], Coding(reference=reference or {})
    if isinstance(first, FormulaSchema):
        chosen = _formula_reference(first.plan, coding)
    else:
        chosen = {str(column): level_name(level) for column, level in coding.reference.items()}
    factors = {}
    for name, factor in first.factors.items():
        if factor.is_hashed:
            factors[name] = factor
            continue
        # The longest list of levels decides their order.
        orders = sorted((schema.factors[name].levels for schema in schemas), key=len, reverse=True)
        levels, baseline = merged(name, orders), factor.baseline
        if reference is not None and baseline is not None:
            baseline = _baseline(name, levels, chosen, is_reduced=True)
        factors[name] = replace(factor, levels=levels, baseline=baseline)
    schema = replace(first, factors=factors)
    if first.filling is not None:
        fillings = [own.filling for own in schemas if own.filling is not None]
        # They differ only if no site has a missing number, and then serve predictions alone.
        means = {n: statistics.mean(f.means[n] for f in fillings) for n in first.filling.means}
        schema = replace(schema, filling=Filling(means))
        schema = schema.with_indicators({name for own in fillings for name in own.indicators})
    if not isinstance(schema, FormulaSchema):
        return schema
    crosses = {}
    for term in schema.crosses:
        alike = [
            (cross, own.factors)
            for own in cast(Sequence[FormulaSchema], schemas)
            for other, cross in own.crosses.items()
            if set(other) == set(term)
        ]
        names = [cross.names(own) for cross, own in alike]
        crosses[term] = united_cross(names, factors, any(cross.has_rare for cross, _ in alike))
    return replace(schema, crosses=crosses)


def _from_census(source: Source, census: Census, coding: Coding) -> Schema:
    roles, plan, has_names = source.roles, source.roles.formula, source.table.has_names
    reference = _reference(roles, coding) if plan is None else _formula_reference(plan, coding)
    source.table.refuse_unmatched([*reference.values(), str(coding.positive)])
    blocks = () if plan is None else _formula_blocks(plan, coding)
    if plan is None:
        reduced = _reduced_factors(list(census.levels), coding)
    else:
        reduced = {
            name for term in blocks for block in term for name, is_reduced in block if is_reduced
        }
    factors, hashes = {}, {} if plan is None else plan.hashes
    for name in census.levels:
        if name in hashes:
            if name in reference:
                raise ValueError(f"reference names {quoted(name)}, whose levels mean nothing.")
            factors[name] = Factor(Buckets(hashes[name]), "0" if name in reduced else None)
            continue
        levels = _levels_of(name, source, census, coding)
        if coding.is_partial and reference.get(name, levels[0]) not in levels:
            del reference[name]
        baseline = _baseline(name, levels, reference, name in reduced)
        factors[name] = Factor(levels, baseline, is_pooled=bool(coding.min_frequency))
    classes, is_ordered = None, coding.accepts == "ordered labels"
    if is_ordered:
        order = Ranked(coding.class_order) or _order_of_target(source)
        classes = _ordered_classes(census.classes, roles.describe("y"), order)
    elif roles.target_is_labels:
        target = roles.describe("y")
        try:
            is_pair = len(set(map(level_name, census.classes))) == 2
            order = _order_of_target(source) if is_pair else ()
            classes = decide_classes(census.classes, target, coding.accepts, coding.positive, order)
        except ValueError as error:
            if coding.is_partial and len(census.classes) == 1:
                raise ValueError(f"{error} {AT_ONE_MODEL}") from None
            raise
    if plan is None:
        schema = Schema(roles.features, factors, has_names, classes, is_ordered=is_ordered)
    else:
        constants = {
            n: _constants(v, census.extents) for n, v in plan.variables.items() if v.measured
        }
        schema = FormulaSchema(
            plan.features,
            factors,
            has_names,
            classes,
            is_ordered=is_ordered,
            plan=plan,
            blocks=blocks,
            constants=constants,
            crosses={
                term: _cross(plan.factors_in(term), factors, census, coding)
                for term in _crossed_terms(plan, coding)
            },
        )
        schema.refuse_too_large(census.n_rows)
    if census.presence is not None:
        means = dict(zip(schema.number_names, census.presence.means.tolist(), strict=True))
        schema = replace(schema, filling=Filling(means)).with_indicators(gaps_in(schema, census))
    if source.table.is_table:
        _refuse_repeated_terms(schema.unsure_terms[not coding.fit_intercept :])
    return schema


def _levels_of(name: str, source: Source, census: Census, coding: Coding) -> Sequence[str]:
    """In order, with the missing and then the rare one last, where neither is the baseline."""
    values, order = census.levels[name], _declared_order(source, name)
    last = [MISSING] if source.roles.keeps_missing and MISSING in values else []
    if last:
        values = packed([value for value in values if value != MISSING])
    if order is None and name not in coding.asked_factors:
        _refuse_accidental_factor(name, values, math.inf if coding.min_frequency else census.n_rows)
    if coding.min_frequency:
        (names,), has_rare = census.tallies[name,].split(coding.min_frequency)
        kept = Packed(names.combine_chunks())
        if RARE in kept:
            raise ValueError(
                f"Column {quoted(name)} has the label {quoted(RARE)}, which min_frequency gives to "
                "the levels that it pools. Rename it."
            )
        values = taken(values, np.flatnonzero(pc.is_in(names_in_arrow(values), kept.array)))
        last = [level for level in last if level in kept] + [RARE] * has_rare
    return followed_by(_ordered_levels(name, values, order), last)


def _cross(
    names: tuple[str, ...], factors: Mapping[str, Factor], census: Census, coding: Coding
) -> Cross:
    kept, has_rare = census.tallies[names].split(coding.min_frequency or 0)
    return Cross.of(dict(zip(names, kept, strict=True)), factors, has_rare)


def _check_rows(census: Census, where: str | None) -> None:
    worst = Counter(census.missing_by_column).most_common(10)
    counts = ", ".join(f"{quoted(name)}: {count:,}" for name, count in worst)
    if not census.n_rows and census.n_dropped:
        raise ValueError(
            f"No rows are left: all {census.n_dropped:,} have a missing value ({counts}). "
            "Leave out the emptiest columns."
        )
    if not census.n_rows and where:
        raise ValueError(
            f"The data has no rows for which {quoted(where)} holds, so there is nothing to fit."
        )
    if not census.n_rows:
        raise ValueError("The data has no rows (0 samples), so there is nothing to fit.")
    if census.presence is not None and all(census.levels.values()):
        for name in (name for name, extent in census.extents.items() if not extent.count):
            raise ValueError(
                f"{quoted(name)} is missing on every row, so it has no scale or range."
            )
    if not all([*census.levels.values(), *(extent.count for extent in census.extents.values())]):
        raise ValueError("All sample weights are zero: at least one must be above zero.")
    fraction = census.n_dropped / (census.n_rows + census.n_dropped)
    if fraction > 0.1:
        warn(
            f"Dropped {counted(census.n_dropped, 'row')} ({fraction:.1%}) with missing values "
            f"({counts}). The fit describes the complete rows only."
        )


def _reference(roles: Roles, coding: Coding) -> dict[str, str]:
    """The baseline that the user chose, by factor."""
    reference = {str(column): level_name(level) for column, level in coding.reference.items()}
    for column in reference:
        if column not in roles.features:
            raise unknown_column(column, roles.features, "a key of reference")
        if column not in roles.factors:
            raise ValueError(
                f"reference names column {quoted(column)}, which holds numbers and is no factor. "
                "Name it in categorical= (--categorical) too."
            )
    return reference


def _formula_reference(plan: FormulaPlan, coding: Coding) -> dict[str, str]:
    factors = [variable for variable in plan.variables.values() if variable.kind == "factor"]
    names = {key: v.name for v in factors for key in (v.value.name, v.text, v.name)}
    chosen = {v.name: v.baseline for v in factors if v.baseline is not None}
    for column, level in coding.reference.items():
        if str(column) not in names:
            others = f" Its factors are {listed(v.name for v in factors)}." if factors else ""
            raise ValueError(
                f"reference names {quoted(column)}, which is no factor of the formula.{others}"
            )
        if chosen.setdefault(names[str(column)], level_name(level)) != level_name(level):
            raise ValueError(f"reference and the formula give {quoted(column)} two baselines.")
    return chosen


def _reduced_factors(names: Sequence[str], coding: Coding) -> set[str]:
    """The factors whose baseline gets no term."""
    if not coding.drops_baselines:
        names = [n for n in names if n in coding.unpenalised and coding.drop_first == "auto"]
    # As in R, the first factor stands in for a missing intercept.
    return set(names if coding.fit_intercept or coding.drop_first is True else names[1:])


def _formula_blocks(plan: FormulaPlan, coding: Coding) -> tuple[tuple[Block, ...], ...]:
    def coded(terms: Sequence[tuple[str, ...]], drops: bool) -> dict[tuple[str, ...], list[Block]]:
        spans = {
            name: drops if variable.kind == "factor" else variable.spans_intercept
            for name, variable in plan.variables.items()
        }
        blocks = full_rank_blocks(terms, spans, coding.fit_intercept or coding.drop_first is True)
        return dict(zip(terms, blocks, strict=True))

    blocks = coded(plan.terms, coding.drops_baselines)
    if coding.drop_first == "auto" and coding.unpenalised:
        # No penalty identifies these terms, so they need full rank among themselves.
        blocks |= coded([t for t in plan.terms if ":".join(t) in coding.unpenalised], True)
    return tuple(map(tuple, blocks.values()))


def _declared_order(source: Source, factor: str) -> Sequence[Any] | None:
    plan = source.roles.formula
    value = Value(factor) if plan is None else plan.variables[factor].value
    return source.table.level_order(value.name) if value.expression is None else None


def _order_of_target(source: Source) -> Sequence[Any]:
    if "y" in source.roles.named:
        return source.table.level_order(source.roles.named["y"]) or ()
    return order_of_vector(source.vectors.get("y")) or ()


def _refuse_accidental_factor(name: str, values: Sequence[Any], n_rows: float) -> None:
    if len(values) <= _FEW_LEVELS:
        return
    remedy = "If it really is a factor, name it in categorical= (--categorical)."
    words = list(islice(filterfalse(is_numeral, values), len(values) // 10 + 1))
    if len(words) <= 0.1 * len(values):
        besides = f", besides {listed(words)}" if words else ""
        raise ValueError(
            f"Column {quoted(name)} holds {len(values) - len(words):,} different numbers as "
            f"text{besides}. Convert it to numbers. {remedy}"
        )
    if len(values) > 0.5 * n_rows:
        raise ValueError(
            f"Column {quoted(name)} has {len(values):,} different values in {n_rows:,} rows, "
            f"like an identifier. Leave it out (--exclude), or pool its rare levels with "
            f"min_frequency (--min-frequency). {remedy}"
        )


def _ordered_levels(name: str, values: Sequence[Any], order: Sequence[Any] | None) -> Sequence[str]:
    if len(values) > MOST_LEVELS:
        raise ValueError(
            f"Column {quoted(name)} has {len(values):,} levels, and a factor may have "
            f"{MOST_LEVELS:,}. Group its rare levels with min_frequency (--min-frequency), hash it "
            "in a formula, or leave it out."
        )
    levels = sorted_names(values)
    if order:
        present = set(levels)
        declared = [level for level in map(level_name, order) if level in present]
        levels = tuple(dict.fromkeys([*declared, *levels]))
    warn_of_lookalikes(name, levels)
    return levels


def _baseline(
    name: str, levels: Sequence[str], reference: Mapping[str, str], is_reduced: bool
) -> str | None:
    chosen = Factor(levels, None).level_of(reference[name]) if name in reference else levels[0]
    if chosen not in levels:
        raise ValueError(
            f"reference asks for the level {quoted(chosen)} of column {quoted(name)}, which no "
            f"row has{', or too few' * (RARE in levels)}. Its levels are {listed(levels)}."
        )
    if not is_reduced and name in reference:
        warn(
            f"reference has no effect on column {quoted(name)}, because every level keeps its "
            "term in this model. Pass drop_first=True (--drop-first) to drop the baseline."
        )
    return chosen if is_reduced else None


def _constants(variable: Variable, extents: Mapping[str, Extent]) -> tuple[float, ...]:
    """A spline's bounds and any quantiles, or else the shift and the divisor of each scaling."""
    if variable.basis is not None and variable.basis.needs_range:
        basis, extent = variable.basis, extents[variable.value.name]
        bounds, knots = basis.bounds(extent.lowest, extent.highest), []
        if basis.n_quantiles:
            assert extent.histogram is not None
            is_cr = basis.function == "cr"
            knots = extent.histogram.quantiles(
                basis.n_quantiles, *bounds, of_distinct=is_cr
            ).tolist()
        basis.placed((*bounds, *knots))  # refuses tied knots
        return (*bounds, *knots)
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


def _refuse_repeated_terms(terms: Sequence[str]) -> None:
    if len(set(terms)) < len(terms):
        repeated = [term for term, count in Counter(terms).items() if count > 1]
        hint = " or pass fit_intercept=False" if INTERCEPT in repeated else ""
        raise ValueError(f"Two terms would be named {listed(repeated)}. Rename the column{hint}.")


def decide_classes(
    values: Sequence[Any], description: str, accepts: Accepts, positive: Any, order: Sequence[Any]
) -> tuple[Any, ...] | None:
    """The classes in the order of their codes, or None for proportions.

    Of two, the later in a declared ``order`` is the positive one, unless ``positive`` names it.
    """
    classes = sort_levels({level_name(label): label for label in reversed(values)}.values())
    names = [level_name(label) for label in classes]
    count = f"over {MOST_CLASSES:,}" if len(classes) > MOST_CLASSES else f"{len(classes):,}"
    if any(isinstance(label, float) and not label.is_integer() for label in classes):
        if accepts == "labels":
            raise ValueError(
                f"Unknown label type: continuous. {description} has fractions, {listed(names)}, "
                "where classes are needed."
            )
        _check_proportions(classes, description, positive)
        return None
    if len(classes) == 1:
        raise ValueError(
            f"{description} has one class only, {listed(names)}, and at least two are needed."
        )
    similar = lookalikes(names)
    if len(classes) > 2 and accepts == "two labels":
        hint = f" Of these, {listed(similar)} differ only in case or spaces." if similar else ""
        raise ValueError(
            f"A binomial model needs two classes, but {description} has {count}: {listed(names)}."
            f'{hint} For more classes, use the family "multinomial" or "ordinal".'
        )
    if len(classes) > MOST_CLASSES:
        raise ValueError(f"{description} has {count} different labels, which is too many classes.")
    if similar:
        warn(f"The classes {listed(similar)} of {description} differ only in case or spaces.")
    if positive is not None and len(classes) > 2:
        raise ValueError(
            f"pos_label (--positive) chooses one of two classes, but {description} has {count}: "
            f"{listed(names)}. Leave it out."
        )
    if positive is not None:
        classes.append(classes.pop(_position_of(positive, classes, description)))
    elif len(classes) == 2 and [n for n in map(level_name, order) if n in names] == names[::-1]:
        classes.reverse()
    return tuple(classes)


def _ordered_classes(
    values: Sequence[Any], description: str, order: Sequence[Any]
) -> tuple[Any, ...]:
    """From the lowest. Text is never sorted, since "high" would come before "low"."""
    labels = {level_name(label): label for label in reversed(values)}
    if len(labels) == 1:
        raise ValueError(
            f"{description} has one class only, {listed(labels)}, and at least two are needed."
        )
    if len(labels) > MOST_CLASSES:
        raise ValueError(
            f"{description} has over {MOST_CLASSES:,} different values, which is too many classes. "
            "Group them, or use a family for numbers."
        )
    if isinstance(order, Ranked):
        names = dict.fromkeys(map(level_name, order))
        if unlisted := sorted(labels.keys() - names.keys()):
            raise ValueError(
                f"{description} has the labels {listed(unlisted)}, which are not in the order of "
                f"its classes, {listed(names)}. List them all in class_order (--class-order)."
            )
        return tuple(labels[name] for name in names if name in labels)
    if not all(isinstance(label, Real | Decimal) for label in labels.values()):
        raise ValueError(
            f"An ordinal model needs the order of the classes, and {description} declares none for "
            f"{listed(sorted(labels))}. List them from lowest to highest in class_order=[...] "
            "(--class-order A,B,C), or make the column an ordered categorical."
        )
    return tuple(sorted(labels.values()))


def _check_proportions(values: Sequence[Any], description: str, positive: Any) -> None:
    outside = [v for v in values if not (isinstance(v, int | float) and 0 <= v <= 1)]
    if outside:
        raise ValueError(
            f"A binomial model needs two classes, or proportions from 0 to 1, but {description} "
            f"has {listed(map(level_name, outside))}."
        )
    if positive is not None:
        raise ValueError(
            f"pos_label (--positive) names a class, but {description} holds proportions."
        )


def _position_of(given: Any, classes: Sequence[Any], description: str) -> int:
    if given in classes:
        return classes.index(given)
    positive = level_name(given)
    for position, label in enumerate(classes):
        if isinstance(label, bool):
            words = ("true", "t", "yes", "y", "1") if label else ("false", "f", "no", "n", "0")
            matches = positive.lower() in words
        elif isinstance(label, int | float):
            matches = is_numeral(positive) and float(positive) == label
        else:
            matches = positive == level_name(label)
        if matches:
            return position
    raise ValueError(
        f"The positive class {quoted(positive)} is not among the labels of {description}: "
        f"{listed(map(level_name, classes))}. Give one of them as pos_label (--positive)."
    )
