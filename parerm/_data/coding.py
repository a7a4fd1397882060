"""Decide the schema from the census, and refuse what cannot have been meant."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from parerm._columns import is_numeral, level_name, lookalikes, sort_levels
from parerm._data.census import Census
from parerm._data.classes import Accepts, decide_classes
from parerm._data.schema import INTERCEPT, Factor, Schema
from parerm._data.source import Source
from parerm._text import counted, listed, quoted, unknown_column
from parerm._warnings import warn

MOST_LEVELS = 1_000_000
# A column of text with more levels than this is looked at before it is taken for a factor.
_FEW_LEVELS = 50


@dataclass(frozen=True)
class Coding:
    """The user's choices about factors and classes.

    Attributes
    ----------
    asked_factors : the factors that the user named, which are never second-guessed
    positive : the name of the class to put last
    """

    asked_factors: frozenset[str] = frozenset()
    reference: Mapping[Any, Any] = field(default_factory=dict)
    drop_first: bool | Literal["auto"] = "auto"
    is_penalised: bool = False
    fit_intercept: bool = True
    positive: str | None = None
    accepts: Accepts = "two labels"


def decide_schema(source: Source, census: Census, coding: Coding) -> Schema:
    if source.roles.formula is not None:
        return source.roles.formula.decide_schema(source, census, coding)
    _check_rows(census)
    roles = source.roles
    reference = {str(column): level_name(level) for column, level in coding.reference.items()}
    for column in reference:
        if column not in roles.factors:
            raise _not_a_factor(column, roles.features)
    factors: dict[str, Factor] = {}
    for name, values in census.levels.items():
        order = source.table.level_order(name)
        if order is None and name not in coding.asked_factors:
            _refuse_accidental_factor(name, values, census.n_rows)
        levels = _ordered_levels(name, values, order)
        is_first = not factors
        factors[name] = Factor(levels, _baseline(name, levels, reference, coding, is_first))
    classes = None
    if roles.target_is_labels:
        classes = decide_classes(
            census.classes, roles.describe("y"), coding.accepts, coding.positive
        )
    schema = Schema(roles.features, factors, source.table.has_names, classes)
    if source.table.is_table:
        refuse_repeated_terms(schema.terms[not coding.fit_intercept :])
    return schema


def _check_rows(census: Census) -> None:
    worst = Counter(census.missing_by_column).most_common(10)
    counts = ", ".join(f"{quoted(name)}: {count:,}" for name, count in worst)
    if not census.n_rows and census.n_dropped:
        raise ValueError(
            f"No rows are left: all {census.n_dropped:,} have a missing value ({counts}). "
            "Leave out the emptiest columns."
        )
    if not census.n_rows:
        raise ValueError("The data has no rows (0 samples), so there is nothing to fit.")
    share = census.n_dropped / (census.n_rows + census.n_dropped)
    if share > 0.1:
        warn(
            f"Dropped {counted(census.n_dropped, 'row')} ({share:.1%}) with missing values "
            f"({counts}). The fit describes the complete rows only."
        )


def _not_a_factor(column: str, features: Sequence[str]) -> ValueError:
    if column not in features:
        return unknown_column(column, features, "a key of reference")
    return ValueError(
        f"reference names column {quoted(column)}, which holds numbers and is no factor. "
        "Name it in categorical= (--categorical) too."
    )


def _refuse_accidental_factor(name: str, values: Sequence[Any], n_rows: int) -> None:
    if len(values) <= _FEW_LEVELS:
        return
    remedy = "If it really is a factor, name it in categorical= (--categorical)."
    words = [value for value in values if not is_numeral(value)]
    if len(words) <= 0.1 * len(values):
        besides = f", besides {listed(words)}" if words else ""
        raise ValueError(
            f"Column {quoted(name)} holds {len(values) - len(words):,} different numbers as "
            f"text{besides}. Convert it to numbers. {remedy}"
        )
    if len(values) > 0.5 * n_rows:
        raise ValueError(
            f"Column {quoted(name)} has {len(values):,} different values in {n_rows:,} rows, "
            f"like an identifier. Leave it out (--exclude). {remedy}"
        )


def _ordered_levels(
    name: str, values: Sequence[Any], order: Sequence[Any] | None
) -> tuple[str, ...]:
    if len(values) > MOST_LEVELS:
        raise ValueError(
            f"Column {quoted(name)} has {len(values):,} levels, and a factor may have "
            f"{MOST_LEVELS:,}. Group its rare levels, or leave it out."
        )
    present = dict.fromkeys(map(level_name, sort_levels(values)))
    declared = [level for level in map(level_name, order or ()) if level in present]
    levels = tuple(dict.fromkeys([*declared, *present]))
    twins = lookalikes(levels)
    if twins:
        warn(
            f"Column {quoted(name)} has levels that differ only in case or spaces: "
            f"{listed(twins)}. Each is fitted as a level of its own."
        )
    return levels


def _baseline(
    name: str, levels: Sequence[str], reference: Mapping[str, str], coding: Coding, is_first: bool
) -> str | None:
    chosen = reference.get(name, levels[0])
    if chosen not in levels:
        raise ValueError(
            f"reference asks for the level {quoted(chosen)} of column {quoted(name)}, which no "
            f"row has. Its levels are {listed(levels)}."
        )
    drop = coding.drop_first
    if drop == "auto":
        # As in R, the first factor stands in for a missing intercept.
        drop = not coding.is_penalised and (coding.fit_intercept or not is_first)
    if not drop and name in reference:
        warn_of_idle_reference(name)
    return chosen if drop else None


def warn_of_idle_reference(name: str) -> None:
    warn(
        f"reference has no effect on column {quoted(name)}, because every level keeps its "
        "term in this model. Pass drop_first=True (--drop-first) to drop the baseline."
    )


def refuse_repeated_terms(terms: Sequence[str]) -> None:
    repeated = [term for term, count in Counter(terms).items() if count > 1]
    if repeated:
        hint = " or pass fit_intercept=False" if INTERCEPT in repeated else ""
        raise ValueError(f"Two terms would be named {listed(repeated)}. Rename the column{hint}.")
