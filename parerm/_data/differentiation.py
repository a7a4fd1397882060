"""Derivatives of a formula's variables in one column: by the chain rule, and through bases."""

import ast
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from parerm._columns import as_numbers
from parerm._data.formula_schema import FormulaSchema
from parerm._expression import CONDITIONALS, Evaluation, Expression, as_operand
from parerm._formula.variables import BasisCall, Value, Variable
from parerm._text import quoted
from parerm._typing import Array

# As a fraction of the knots' spacing. It balances truncation and rounding, at about 1e-10.
_SPLINE_STEP = 1e-5

# The functions that are not here are constant between their jumps.
_DERIVATIVES: dict[str, Callable[[Any], Any]] = {
    "I": np.ones_like,
    "abs": np.sign,
    "cos": lambda x: -np.sin(x),
    "exp": np.exp,
    "expm1": np.exp,
    "log": lambda x: 1.0 / x,
    "log10": lambda x: 1.0 / (x * np.log(10.0)),
    "log1p": lambda x: 1.0 / (1.0 + x),
    "log2": lambda x: 1.0 / (x * np.log(2.0)),
    "sin": np.cos,
    "sqrt": lambda x: 0.5 / np.sqrt(x),
    "tan": lambda x: np.cos(x) ** -2.0,
    "tanh": lambda x: np.cosh(x) ** -2.0,
}
# In the left operand, and in the right. At a tie, each side of a kink counts half.
_PARTIALS: dict[object, tuple[Callable[[Any, Any], Any], Callable[[Any, Any], Any]]] = {
    ast.Add: (lambda a, b: 1.0, lambda a, b: 1.0),
    ast.Sub: (lambda a, b: 1.0, lambda a, b: -1.0),
    ast.Mult: (lambda a, b: b, lambda a, b: a),
    ast.Div: (lambda a, b: 1.0 / b, lambda a, b: -a / b / b),
    ast.Mod: (lambda a, b: 1.0, lambda a, b: -np.floor_divide(a, b)),
    ast.Pow: (
        lambda a, b: np.where(b == 0, 0.0, b * a ** (b - 1.0)),
        lambda a, b: np.where(a == 0, 0.0, a**b * np.log(a)),
    ),
    "maximum": (lambda a, b: np.heaviside(a - b, 0.5), lambda a, b: np.heaviside(b - a, 0.5)),
    "minimum": (lambda a, b: np.heaviside(b - a, 0.5), lambda a, b: np.heaviside(a - b, 0.5)),
}


def is_smooth_in(variable: Variable, column: str) -> bool:
    """Whether the variable's derivative in the column need not be 0."""
    if variable.kind in ("factor", "boolean"):
        return False
    scaled = (
        s.stand_in
        for s in variable.scalings
        if column in _columns_found(s.argument, _smooth_columns)
    )
    return bool({column, *scaled} & _columns_found(variable.value, _smooth_columns))


def jumps_in(variable: Variable, column: str) -> bool:
    """Whether the variable may jump as the column changes."""
    if variable.kind in ("factor", "boolean"):
        return any(column in value.columns for value in variable.inputs)
    inner = [s for s in variable.scalings if column in s.argument.columns]
    values = [variable.value, *(scaling.argument for scaling in inner)]
    jumping = (_jumping_columns(v.expression) for v in values if v.expression is not None)
    return any(names & {column, *(scaling.stand_in for scaling in inner)} for names in jumping)


def _columns_found(value: Value, search: Callable[[Expression], set[str]]) -> set[str]:
    return {value.name} if value.expression is None else search(value.expression)


def derivatives_of(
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
    derivatives = _rate(variable.value, frame, rates)[:, None]
    if variable.basis is not None:
        x, own = _value(variable.value, frame), () if variable.scalings else constants
        with np.errstate(invalid="ignore", over="ignore"):
            derivatives = derivatives * _basis_derivatives(variable.basis, x, own)
    if not np.isfinite(derivatives).all():
        raise ValueError(
            f"{variable.name} has no finite derivative in {quoted(column)} on some rows, as a "
            "square root has none at 0, and a missing value none at all. Leave those rows or that "
            "column out, or compare its values with average_prediction(at=) (--at)."
        )
    return list(derivatives.T)


def _value(value: Value, frame: pd.DataFrame) -> Array:
    column = frame[value.name] if value.expression is None else value.expression.evaluate(frame)
    return np.asarray(column, dtype=np.float64)


def _rate(value: Value, frame: pd.DataFrame, rates: dict[str, Any]) -> Array:
    if value.expression is None:
        return np.full(len(frame), rates.get(value.name, 0.0))
    return np.full(len(frame), derivative(value.expression, frame, rates))


def _basis_derivatives(basis: BasisCall, x: Array, constants: tuple[float, ...]) -> Array:
    if basis.function == "poly":
        powers = np.arange(basis.degree)
        return np.asarray((powers + 1) * np.power(x[:, None], powers))
    given = [bound for bound in (basis.lower, basis.upper) if bound is not None]
    knots = np.unique([*given, *basis.knots, *constants])
    spacings = np.pad(np.diff(knots), 2, mode="edge")
    # A step may cross a knot, so it must suit the pieces on both sides too.
    least = np.minimum(spacings[1:-1], np.minimum(spacings[:-2], spacings[2:]))
    beyond = np.abs(x - np.clip(x, knots[0], knots[-1]))
    step = np.maximum(
        _SPLINE_STEP * (least[np.searchsorted(knots, x)] + beyond), np.spacing(abs(x))
    )
    above, below, extended = x + step, x - step, replace(basis, extrapolation="extend")
    derivatives = extended.columns(above, constants) - extended.columns(below, constants)
    derivatives /= (above - below)[:, None]
    if basis.extrapolation == "clip":
        derivatives[beyond > 0] = 0.0
    return derivatives


def derivative(expression: Expression, frame: pd.DataFrame, derivatives: Mapping[str, Any]) -> Any:
    """The expression's rate of change, when these columns change at these rates."""
    evaluation = Evaluation([as_operand(n, frame[n]) for n in expression.columns], len(frame))

    def derivative_of(node: ast.expr) -> Any:
        if isinstance(node, ast.Name):
            return derivatives.get(expression.columns[int(node.id[1:])], 0.0)
        if isinstance(node, ast.Call) and ast.unparse(node.func) in CONDITIONALS:
            condition, *branches = node.args
            return evaluation.choose(evaluation.of(condition), *map(derivative_of, branches))
        operands, partials = _rule(node)
        total: Any = 0.0
        for operand, partial in zip(operands, partials, strict=True):
            if np.any(inner := derivative_of(operand)):
                values = [np.asarray(evaluation.of(each), dtype=np.float64) for each in operands]
                # An infinite partial does no harm on a row where its operand is constant.
                total = total + np.where(inner == 0, 0.0, partial(*values) * inner)
        return total

    with np.errstate(all="ignore"):
        return derivative_of(expression._tree)


def _smooth_columns(expression: Expression) -> set[str]:
    """The columns in which the derivative need not be 0."""

    def reached(node: ast.expr) -> Iterator[ast.expr]:
        yield node
        for operand in _rule(node)[0]:
            yield from reached(operand)

    return _columns(expression, list(reached(expression._tree)))


def _jumping_columns(expression: Expression) -> set[str]:
    """The columns inside a comparison, a rounding or a remainder."""
    jumps = [
        node
        for node in ast.walk(expression._tree)
        if isinstance(node, ast.Compare | ast.BinOp | ast.Call)
        and (not _rule(node)[0] or isinstance(getattr(node, "op", None), ast.Mod))
    ]
    functions = {id(n.func) for n in ast.walk(expression._tree) if isinstance(n, ast.Call)}
    inside = [node for jump in jumps for node in ast.walk(jump) if id(node) not in functions]
    return _columns(expression, inside)


def _columns(expression: Expression, nodes: list[Any]) -> set[str]:
    return {expression.columns[int(node.id[1:])] for node in nodes if isinstance(node, ast.Name)}


def _rule(node: ast.expr) -> tuple[list[ast.expr], tuple[Callable[..., Any], ...]]:
    """The operands in which a node is differentiable, and its partial derivative in each."""
    match node:
        case ast.BinOp(left, op, right) if type(op) in _PARTIALS:
            return [left, right], _PARTIALS[type(op)]
        case ast.UnaryOp(ast.USub(), operand):
            return [operand], (lambda x: -1.0,)
        case ast.UnaryOp(ast.UAdd(), operand):
            return [operand], (lambda x: 1.0,)
        case ast.Call(ast.Name(name), [_, *branches]) if name in CONDITIONALS:
            return branches, ()
        case ast.Call(ast.Name(name), operands) if name in _PARTIALS:
            return operands, _PARTIALS[name]
        case ast.Call(ast.Name(name), operands) if name in _DERIVATIVES:
            return operands, (_DERIVATIVES[name],)
    return [], ()
