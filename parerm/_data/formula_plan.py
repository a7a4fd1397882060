"""A formula bound to a table's columns: the step from rows to a batch."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from parerm._columns import Kind, Locate, as_numbers, kind_of
from parerm._data.batch import Batch, clean
from parerm._data.chunks import Chunk
from parerm._data.extent import Extent
from parerm._data.source import Roles
from parerm._engine.tasks import Task
from parerm._formula.variables import Value, Variable
from parerm._text import quoted
from parerm._typing import Array

if TYPE_CHECKING:
    from parerm._data.census import Census
    from parerm._data.coding import Coding
    from parerm._data.schema import Schema
    from parerm._data.source import Source

_EMPTY_DTYPES = {"number": "float64", "boolean": "boolean"}


@dataclass(frozen=True)
class FormulaPlan:
    """Pure and picklable.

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

    def for_census(self) -> FormulaPlan:
        """Only the target, and the variables whose coding depends on all rows."""
        counted = {k: v for k, v in self.variables.items() if v.kind == "factor" or v.measured}
        return replace(self, variables=counted, terms=())

    def batch_roles(self, roles: Roles) -> Roles:
        """The roles of a batch's columns: the numbers, and then the factors."""
        factors = self.inputs("factor")
        features = (*self.inputs("number", "boolean"), *factors)
        named = {} if self.response is None else {"y": self.response.name}
        named = {**roles.named, **named}
        return replace(
            roles, features=features, factors=frozenset(factors), named=named, formula=None
        )

    def clean(self, chunk: Chunk, roles: Roles) -> Batch:
        """Drop the incomplete rows, and only then evaluate the variables."""
        table = _plain_columns(chunk.features, [*self.columns, *roles.named.values()])
        gappy = tuple(name for name in self.columns if _has_gaps(table[name]))
        not_numbers = frozenset(name for name in gappy if table[name].dtype.kind != "f")
        rows = clean(
            replace(chunk, features=table),
            replace(roles, features=gappy, factors=not_numbers, check_features=True, formula=None),
        )
        table, locate = _plain_columns(table, self.columns), chunk.locate
        if rows.kept is not None:
            table = table[rows.kept].reset_index(drop=True)
            locate = Task(_locate_kept, rows.kept, chunk.locate)
        if table.empty:
            table = self.example().reindex(table.index)
        inputs = self.inputs("number", "boolean") | self.inputs("factor")
        offsets = self.inputs("offset")
        target = {} if self.response is None else {self.response.name: self.response}
        values = {
            name: self._evaluate(value, table, locate)
            for name, value in (target | offsets | inputs).items()
        }
        derived = Chunk(pd.DataFrame(values, index=table.index, copy=False), {}, locate)
        named = {} if self.response is None else {"y": self.response.name}
        strict = replace(
            self.batch_roles(roles), named=named, drop_missing=False, check_features=True
        )
        batch = clean(derived, strict)
        vectors = {**rows.vectors, **batch.vectors}
        if offsets:
            parts = clean(derived, Roles(tuple(offsets))).numbers
            vectors["offset"] = parts.sum(axis=1, dtype=np.float64) + vectors.get("offset", 0.0)
        repeats = vectors.get("sample_weight") if self.weights_repeat_rows else None
        measured = {name for variable in self.variables.values() for name in variable.measured}
        extents = {
            name: Extent.of(batch.numbers[:, j], repeats)
            for j, name in enumerate(strict.features)
            if name in measured
        }
        return replace(
            rows, numbers=batch.numbers, factors=batch.factors, vectors=vectors, extents=extents
        )

    def decide_schema(self, source: Source, census: Census, coding: Coding) -> Schema:
        from parerm._data.formula_coding import decide_formula_schema

        return decide_formula_schema(self, source, census, coding)

    def example(self) -> pd.DataFrame:
        return example_of(self.kinds)

    def _evaluate(self, value: Value, table: pd.DataFrame, locate: Locate) -> pd.Series[Any]:
        if value.expression is None:
            return table[value.name]
        operands: dict[str, Any] = {name: table[name] for name in value.columns}
        for name, column in operands.items():
            is_doubtful = column.dtype == object or kind_of(column) != "number"
            if self.kinds[name] == "number" and is_doubtful:
                operands[name] = as_numbers(column, f"column {quoted(name)}", locate)
        frame = pd.DataFrame(operands, index=table.index, copy=False)
        result = value.expression.evaluate(frame, locate)
        return result.astype(bool) if result.dtype == "boolean" else result


def columns_of(values: Iterable[Value]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for value in values for name in value.columns))


def example_of(kinds: Mapping[str, Kind]) -> pd.DataFrame:
    """A frame with no rows, whose columns are of these kinds."""
    dtypes = {name: _EMPTY_DTYPES.get(kind, "category") for name, kind in kinds.items()}
    return pd.DataFrame({name: pd.Series(dtype=dtype) for name, dtype in dtypes.items()})


def _plain_columns(table: Any, names: Sequence[str]) -> pd.DataFrame:
    """These columns, with text for labels, rows numbered from 0, and none of them sparse."""
    if not isinstance(table, pd.DataFrame):
        return pd.DataFrame({name: table[name] for name in names}, index=range(table.shape[0]))
    # Column by column, since before pandas 3 each selection or relabelling copies them all.
    table = table.copy(deep=False)
    table.index, table.columns = pd.RangeIndex(len(table)), [str(label) for label in table.columns]
    columns = {
        name: np.asarray(column) if isinstance(column.dtype, pd.SparseDtype) else column
        for name, column in ((name, table[name]) for name in names)
    }
    return pd.DataFrame(columns, index=table.index, copy=False)


def _has_gaps(column: pd.Series[Any]) -> bool:
    if column.dtype.kind != "f":
        return bool(column.hasnans)
    # Nullable floats may hold NaN beside their missing values.
    return not np.isfinite(as_numbers(column, "", str)).all()


def _locate_kept(row: int, kept: Array, locate: Locate) -> str:
    return locate(int(np.flatnonzero(kept)[row]))
