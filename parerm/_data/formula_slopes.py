"""How a formula's variables change with one column of the table."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from parerm._columns import as_numbers
from parerm._data.formula_schema import FormulaSchema
from parerm._expression import Expression
from parerm._expression.differentiation import derivative, jumping_columns, smooth_columns
from parerm._formula.bases import BasisCall
from parerm._formula.variables import Value, Variable
from parerm._text import quoted
from parerm._typing import Array

# As a share of the gap between knots. It balances truncation and rounding, at about 1e-10.
_SPLINE_STEP = 1e-5


def is_smooth_in(variable: Variable, column: str) -> bool:
    """Whether the variable's derivative in the column need not be 0."""
    if variable.kind in ("factor", "boolean"):
        return False
    scaled = (s.stand_in for s in variable.scalings if column in _found(s.argument, smooth_columns))
    return bool({column, *scaled} & _found(variable.value, smooth_columns))


def jumps_in(variable: Variable, column: str) -> bool:
    """Whether the variable may jump as the column changes."""
    if variable.kind in ("factor", "boolean"):
        return any(column in value.columns for value in variable.inputs)
    inner = [s for s in variable.scalings if column in s.argument.columns]
    values = [variable.value, *(scaling.argument for scaling in inner)]
    jumping = (jumping_columns(v.expression) for v in values if v.expression is not None)
    return any(names & {column, *(scaling.stand_in for scaling in inner)} for names in jumping)


def _found(value: Value, search: Callable[[Expression], set[str]]) -> set[str]:
    return {value.name} if value.expression is None else search(value.expression)


def slopes_of(
    schema: FormulaSchema, variable: Variable, table: pd.DataFrame, column: str
) -> list[Array]:
    """The derivative of each of the variable's columns, on complete rows."""
    constants = schema.constants.get(variable.name, ())
    operands = {
        name: as_numbers(table[name], f"column {quoted(name)}", str)
        if schema.plan.kinds[name] == "number"
        else table[name]
        for value in variable.inputs
        for name in value.columns
    }
    frame = pd.DataFrame(operands, index=table.index, copy=False)
    rates: dict[str, Any] = {column: 1.0}
    for k, scaling in enumerate(variable.scalings):
        shift, divisor = constants[2 * k : 2 * k + 2]
        rates[scaling.stand_in] = _rate(scaling.argument, frame, {column: 1.0}) / divisor
        frame[scaling.stand_in] = (_value(scaling.argument, frame) - shift) / divisor
    slopes = _rate(variable.value, frame, rates)[:, None]
    if variable.basis is not None:
        x, own = _value(variable.value, frame), () if variable.scalings else constants
        with np.errstate(invalid="ignore", over="ignore"):
            slopes = slopes * _basis_slopes(variable.basis, x, own)
    if not np.isfinite(slopes).all():
        raise ValueError(
            f"{variable.name} has no finite derivative in {quoted(column)} on some rows, as a "
            "square root has none at 0. Leave those rows or that column out, or compare its values "
            "with average_prediction(at=) (--at)."
        )
    return list(slopes.T)


def _value(value: Value, frame: pd.DataFrame) -> Array:
    column = frame[value.name] if value.expression is None else value.expression.evaluate(frame)
    return np.asarray(column, dtype=np.float64)


def _rate(value: Value, frame: pd.DataFrame, rates: dict[str, Any]) -> Array:
    if value.expression is None:
        return np.full(len(frame), rates.get(value.name, 0.0))
    return np.full(len(frame), derivative(value.expression, frame, rates))


def _basis_slopes(basis: BasisCall, x: Array, constants: tuple[float, ...]) -> Array:
    if basis.function == "poly":
        powers = np.arange(basis.degree)
        return np.asarray((powers + 1) * np.power(x[:, None], powers))
    given = [bound for bound in (basis.lower, basis.upper) if bound is not None]
    knots = np.unique([*given, *basis.knots, *constants])
    gaps = np.pad(np.diff(knots), 2, mode="edge")
    # A step may cross a knot, so it must suit the pieces on both sides too.
    least = np.minimum(gaps[1:-1], np.minimum(gaps[:-2], gaps[2:]))
    beyond = np.abs(x - np.clip(x, knots[0], knots[-1]))
    step = np.maximum(
        _SPLINE_STEP * (least[np.searchsorted(knots, x)] + beyond), np.spacing(abs(x))
    )
    above, below, extended = x + step, x - step, replace(basis, extrapolation="extend")
    slopes = extended.columns(above, constants) - extended.columns(below, constants)
    slopes /= (above - below)[:, None]
    if basis.extrapolation == "clip":
        slopes[beyond > 0] = 0.0
    return slopes
