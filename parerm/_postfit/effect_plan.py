"""What an effect or an average prediction asks of the rows, decided before any is read."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from parerm._columns import is_numeral, level_name
from parerm._data.differentiation import is_smooth_in, jumps_in
from parerm._data.formula_schema import FormulaSchema
from parerm._data.schema import Factor, Schema
from parerm._formula.variables import Variable, columns_of
from parerm._text import listed, quoted, unknown_column
from parerm._typing import Array
from parerm._warnings import warn

_MOST_COMBINATIONS = 10_000
_COMPARE = "Compare values with average_prediction(at=) (--at)."


@dataclass(frozen=True)
class Scenario:
    """The mean, with some values given to every row.

    Attributes
    ----------
    cleared, entries : terms that are the same in every row, and those of them that are not 0.
        Columns that act alone are set this way, which needs no new design.
    offset : in place of the rows' own
    columns, variables : values from which a formula's terms are made anew
    """

    cleared: tuple[Array, ...] = ()
    entries: Mapping[int, float] = field(default_factory=dict)
    offset: float | None = None
    columns: Mapping[str, Any] = field(default_factory=dict)
    variables: Mapping[str, Any] = field(default_factory=dict)

    def __or__(self, other: Scenario) -> Scenario:
        return Scenario(
            self.cleared + other.cleared,
            {**self.entries, **other.entries},
            other.offset if self.offset is None else self.offset,
            {**self.columns, **other.columns},
            {**self.variables, **other.variables},
        )


@dataclass(frozen=True)
class Derivative:
    """The mean's derivative in a column, or without one in the linear predictor.

    Attributes
    ----------
    term : the column's own, if it is one term and enters no other
    offset_role : "offset" or "exposure", if the column is that too
    output : which of the linear predictors, if there is no column
    """

    column: str | None = None
    term: int | None = None
    offset_role: str | None = None
    output: int = 0


@dataclass(frozen=True)
class Effect:
    """A row of the result: one average over the rows, or the difference of two.

    Attributes
    ----------
    average, baseline : positions among the plan's averages
    term : of a column that is one term. If the average is a derivative without a column, it is the
        first of one for each output, and the term's coefficients multiply them.
    column : the one whose effect it is, unless it is a prediction
    """

    label: tuple[Any, ...]
    average: int
    baseline: int | None = None
    term: int | None = None
    column: str | None = None


class Planner:
    """Collects the averages that a sweep must form, and the effects that are made of them."""

    def __init__(
        self,
        schema: Schema,
        n_outputs: int,
        booleans: set[str],
        offsets: Mapping[str, str],
        absorbed: set[str],
    ) -> None:
        self.averages: list[Scenario | Derivative] = []
        self.effects: list[Effect] = []
        self._schema, self._n_outputs = schema, n_outputs
        self._booleans, self._offsets, self._absorbed = booleans, offsets, absorbed
        self._formula = schema if isinstance(schema, FormulaSchema) else None
        self._steps: set[str] = set()
        self._binary: set[str] = set()
        self._shares_derivatives = False
        self._users: dict[str, list[Variable]] = {name: [] for name in schema.features}
        for variable in self._formula.plan.variables.values() if self._formula else ():
            for name in columns_of(variable.inputs):
                self._users[name].append(variable)

    def add_predictions(self, at: Any) -> list[str]:
        """One for each combination of the values. Returns the names of their columns."""
        if not isinstance(at, Mapping | None):
            raise TypeError('at must be a dict of columns and values, as {"plan": ["a", "b"]} is.')
        choices = {}
        for key, given in (at or {}).items():
            name = self._column(key, "a key of at")
            if name in choices:
                raise ValueError(f"at names column {quoted(name)} twice.")
            values = [self._checked(name, value) for value in _one_or_many(given)]
            if not values:
                raise ValueError(f"at has no value for column {quoted(name)}.")
            choices[name] = list(dict.fromkeys(values))
        if (count := math.prod(map(len, choices.values()))) > _MOST_COMBINATIONS:
            raise ValueError(
                f"at makes {count:,} combinations, and the limit is {_MOST_COMBINATIONS:,}."
            )
        for combination in itertools.product(*choices.values()):
            scenario = Scenario()
            for name, value in zip(choices, combination, strict=True):
                scenario |= self._scenario(name, value)
            self.effects.append(Effect(combination, self._add(scenario)))
        return list(choices)

    def add_effects(self, columns: Any, binary: Collection[str], *, is_linear: bool) -> None:
        """``binary`` columns change from 0 to 1. In a linear model, so does a term's derivative."""
        if columns is None:
            names = [
                name
                for name, users in self._users.items()
                if name not in self._absorbed
                and (not users or any(variable.kind != "offset" for variable in users))
            ]
        else:
            each = _one_or_many(columns)
            names = list(dict.fromkeys(self._column(c, "one of columns") for c in each))
        self._binary = {
            name
            for name in set(names).intersection(binary)
            if not (is_linear and self._is_plain(name))
        }
        plain = (name for name in names if name not in self._binary)
        self._shares_derivatives = sum(map(self._is_plain, plain)) >= self._n_outputs
        stepped = [name for name in names if not self._add_effect(name)]
        if stepped:
            problem = (
                f"The formula uses {listed(stepped)} only in steps, which have no derivative and "
                "cannot be taken one at a time"
            )
            if columns is not None or not self.effects:
                raise ValueError(f"{problem}. {_COMPARE}")
            warn(f"{problem}, so the table leaves that out. {_COMPARE}")
        if not self.effects:
            raise ValueError("There is no effect to give: no column has a term or a second level.")

    def _add(self, average: Scenario | Derivative) -> int:
        self.averages.append(average)
        return len(self.averages) - 1

    @cached_property
    def _shared_derivative(self) -> int:
        """One average for each output serves all the columns that are one term each."""
        first = len(self.averages)
        self.averages += [Derivative(output=output) for output in range(self._n_outputs)]
        return first

    def _is_plain(self, name: str) -> bool:
        is_number = name not in self._schema.factors and name not in self._booleans
        return is_number and name not in self._offsets and self._own_term(name) is not None

    def _column(self, given: Any, role: str) -> str:
        name, features = str(given), self._schema.features
        if name in self._absorbed:
            raise ValueError(
                f"Column {quoted(name)} is absorbed, so it cannot be {role}. Average within its "
                "levels with by= (--by), or make it an ordinary term."
            )
        if name in self._users or name in self._offsets:
            return name
        is_position = type(given) is int or isinstance(given, np.integer)
        if is_position and not self._schema.has_names and 0 <= given < len(features):
            return features[int(given)]
        raise unknown_column(given, features, f"{role}, among those of the model")

    def _add_effect(self, name: str) -> bool:
        users = self._users.get(name, [])
        if name not in self._users:
            derivative = Derivative(name, offset_role=self._offsets[name])
            self.effects.append(Effect((name,), self._add(derivative), column=name))
        elif (factor := self._schema.factors.get(name)) or name in self._booleans:
            self._add_changes(name, {v: self._scenario(name, v) for v in _baseline_first(factor)})
        elif name in self._binary and not (users and self._is_lone_step(users[0])):
            zero, one = (self._add(self._scenario(name, value)) for value in (0, 1))
            self.effects.append(Effect((name,), one, zero, column=name))
        elif (term := self._own_term(name)) is not None and name not in self._offsets:
            average = (
                self._shared_derivative
                if self._shares_derivatives
                else self._add(Derivative(name, term))
            )
            self.effects.append(Effect((name,), average, term=term, column=name))
        elif self._formula is None or any(is_smooth_in(variable, name) for variable in users):
            if jumping := [variable.name for variable in users if jumps_in(variable, name)]:
                warn(
                    f"The effect of {quoted(name)} is a derivative, and leaves out any jumps of "
                    f"{listed(jumping)}. {_COMPARE}"
                )
            derivative = Derivative(name, term, self._offsets.get(name))
            self.effects.append(Effect((name,), self._add(derivative), term=term, column=name))
        elif self._is_lone_step(users[0]):
            if (step := users[0].name) not in self._steps:
                self._steps.add(step)
                levels = _baseline_first(self._schema.factors.get(step))
                self._add_changes(step, {v: Scenario(variables={step: v}) for v in levels})
        else:
            return False
        return True

    def _add_changes(self, name: str, scenarios: Mapping[Any, Scenario]) -> None:
        (_, baseline), *others = [(level, self._add(s)) for level, s in scenarios.items()]
        self.effects += [
            Effect((f"{name}[{level}]",), k, baseline, column=name) for level, k in others
        ]

    def _is_lone_step(self, variable: Variable) -> bool:
        """Whether it is a condition or a factor that can change while all else stays."""
        is_alone = all(
            len(self._users[name]) == 1 and name not in self._offsets
            for name in columns_of(variable.inputs)
        )
        return is_alone and variable.kind in ("factor", "boolean") and not variable.bits

    @cached_property
    def _terms_by_column(self) -> dict[str, Array]:
        features = self._schema.features
        return dict(zip(features, self._schema.terms_of_each(features), strict=True))

    def _own_terms(self, name: str) -> Array | None:
        """The column's terms, if it stands as it is and in no interaction."""
        if self._formula is None:
            return self._terms_by_column[name]
        variable, *others = self._users[name]
        is_bare = variable.name == name and variable.value.expression is None and not others
        is_alone = [term for term in self._formula.plan.terms if name in term] == [(name,)]
        return self._formula.terms_of(name) if is_bare and is_alone else None

    def _own_term(self, name: str) -> int | None:
        terms = self._own_terms(name)
        return int(terms[0]) if terms is not None and len(terms) == 1 else None

    def _scenario(self, name: str, value: Any) -> Scenario:
        role = self._offsets.get(name)
        if self._formula is not None and (role or self._own_terms(name) is None):
            return Scenario(columns={name: value})
        offset = None if role is None else math.log(value) if role == "exposure" else float(value)
        if name not in self._users:
            return Scenario(offset=offset)
        terms, factor = self._own_terms(name), self._schema.factors.get(name)
        assert terms is not None
        if factor is not None:
            k, is_full = factor.position(value), len(terms) == len(factor.levels)
            skipped = len(terms) if is_full else factor.position(factor.baseline)
            entries = {} if k in (-1, skipped) else {int(terms[k - (k > skipped)]): 1.0}
        elif len(terms) == 2:  # a boolean that stands in for the intercept
            entries = {int(terms[int(value)]): 1.0}
        else:
            entries = {int(terms[0]): float(value)}
        if name in (indicators := self._schema.indicators):  # no row lacks it any more
            terms = np.append(
                terms, self._schema.n_terms - len(indicators) + indicators.index(name)
            )
        return Scenario((terms,), entries, offset)

    def _checked(self, name: str, value: Any) -> Any:
        """A value of ``at``. Text is read as the column's kind, as a command gives it."""
        value = value.item() if isinstance(value, np.number | np.bool_ | np.str_) else value
        value = pd.Timestamp(value) if isinstance(value, np.datetime64) else value
        wrong = f"at gives column {quoted(name)} the value {quoted(value)}"
        if (factor := self._schema.factors.get(name)) is not None:
            if factor.position(value) < 0:
                raise ValueError(f"{wrong}, but its levels are {listed(factor.levels)}.")
            return value
        if name in self._booleans:
            if level_name(value).lower() not in ("false", "true", "0", "1"):
                raise ValueError(f"{wrong}, but it holds True and False.")
            return level_name(value).lower() in ("true", "1")
        if self._formula and self._formula.plan.kinds.get(name) in ("text", "date"):
            if value is None or value != value:
                raise ValueError(f"{wrong}, which is missing.")
            return value
        if isinstance(value, str) and is_numeral(value):
            value = int(value) if value.lstrip("-").isdecimal() else float(value)
        if not isinstance(value, Real) or not math.isfinite(value):
            raise ValueError(f"{wrong}, where a finite number is needed.")
        if self._offsets.get(name) == "exposure" and value <= 0:
            raise ValueError(f"{wrong}, but an exposure must be above 0.")
        return value


def _one_or_many(given: Any) -> Iterable[Any]:
    given = given[()] if isinstance(given, np.ndarray) else given  # which opens a 0-d array
    return given if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def _baseline_first(factor: Factor | None) -> list[Any]:
    """The levels of a factor, or else of a boolean."""
    if factor is None:
        return [False, True]
    return list(factor.levels) if factor.baseline is None else [factor.baseline, *factor.coded]
