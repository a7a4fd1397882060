"""A formula bound to a table's columns."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from parerm._columns import Kind
from parerm._formula.variables import Value, Variable


@dataclass(frozen=True)
class FormulaPlan:
    """The variables and terms, before any rows are read.

    Attributes
    ----------
    response : the target, where it is an expression and is wanted
    variables : by name, offsets among them, each with its kind
    terms : the variables of each term
    kinds : of the columns used, when the model was fitted
    weights_repeat_rows : whether center and scale count a row as often as its weight says
    """

    text: str
    response: Value | None
    variables: Mapping[str, Variable]
    terms: tuple[tuple[str, ...], ...]
    kinds: Mapping[str, Kind]
    weights_repeat_rows: bool = field(default=False, compare=False)

    def inputs(self, *kinds: str) -> dict[str, Value]:
        """What the variables of these kinds need of a row. A factor goes by its own name."""
        return {
            variable.name if variable.kind == "factor" else value.name: value
            for variable in self.variables.values()
            if variable.kind in kinds
            for value in variable.inputs
        }

    @property
    def features(self) -> tuple[str, ...]:
        """The columns that a prediction needs."""
        return columns_of(value for v in self.variables.values() for value in v.inputs)

    @property
    def columns(self) -> tuple[str, ...]:
        target = () if self.response is None else self.response.columns
        return tuple(dict.fromkeys([*self.features, *target]))


def columns_of(values: Iterable[Value]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for value in values for name in value.columns))
