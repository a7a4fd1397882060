"""Exact derivatives of an expression, by the chain rule."""

import ast
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from parerm._expression import Expression
from parerm._expression.evaluation import Evaluation, as_operand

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


def derivative(expression: Expression, frame: pd.DataFrame, slopes: Mapping[str, Any]) -> Any:
    """The expression's rate of change, when these columns change at these rates."""
    evaluation = Evaluation([as_operand(n, frame[n]) for n in expression.columns], len(frame))

    def slope_of(node: ast.expr) -> Any:
        if isinstance(node, ast.Name):
            return slopes.get(expression.columns[int(node.id[1:])], 0.0)
        operands, partials = _rule(node)
        total: Any = 0.0
        for operand, partial in zip(operands, partials, strict=True):
            if np.any(inner := slope_of(operand)):
                values = [np.asarray(evaluation.of(each), dtype=np.float64) for each in operands]
                # An infinite partial does no harm on a row where its operand is constant.
                total = total + np.where(inner == 0, 0.0, partial(*values) * inner)
        return total

    with np.errstate(all="ignore"):
        return slope_of(expression._tree)


def smooth_columns(expression: Expression) -> set[str]:
    """The columns in which the derivative need not be 0."""

    def reached(node: ast.expr) -> Iterator[ast.expr]:
        yield node
        for operand in _rule(node)[0]:
            yield from reached(operand)

    return _columns(expression, list(reached(expression._tree)))


def jumping_columns(expression: Expression) -> set[str]:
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
        case ast.Call(ast.Name(name), operands) if name in _PARTIALS:
            return operands, _PARTIALS[name]
        case ast.Call(ast.Name(name), operands) if name in _DERIVATIVES:
            return operands, (_DERIVATIVES[name],)
    return [], ()
