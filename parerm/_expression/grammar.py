"""What an expression may say, and its text as a checked tree."""

import ast
import operator
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from parerm._expression.lexer import Refusal, Token, lex
from parerm._text import printable, quoted

MAX_DEPTH = 200

MATH: dict[str, Callable[[Any], Any]] = {
    name: getattr(np, name)
    for name in "abs ceil cos exp expm1 floor log log10 log1p log2 sign sin sqrt tan tanh".split()  # noqa: SIM905
}
PAIRWISE: dict[str, Callable[[Any, Any], Any]] = {"minimum": np.minimum, "maximum": np.maximum}
_N_ARGUMENTS = dict.fromkeys([*MATH, "isna", "notna", "I"], 1) | dict.fromkeys(PAIRWISE, 2)
FUNCTIONS = frozenset(_N_ARGUMENTS)

ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.FloorDiv: np.floor_divide,
    ast.Mod: np.mod,
    ast.Pow: np.power,
}
COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}

# Python binds & and | tighter than comparisons, which nobody who writes a > 1 & b < 2 means.
_LOGIC = {"&": "and", "&&": "and", "|": "or", "||": "or", "~": "not"}
_HINTS = {
    "=": "Test equality with ==.",
    "^": "Write a power with **.",
    "!": "Negate with not.",
    "%in%": "Write x in [1, 2].",
}


def parse(text: str) -> tuple[ast.expr, tuple[str, ...]]:
    """The tree, in which the i-th column is named c<i>, and the columns."""
    columns: dict[str, int] = {}
    source = " ".join(_as_python(token, columns) for token in lex(text))
    try:
        tree = ast.parse(source, mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise Refusal(
            "it is not well formed, or is nested too deeply. Put text and dates in quotes, and "
            "column names with spaces or signs in `backticks`."
        ) from None
    _check(tree, 0)
    return tree, tuple(columns)


def _as_python(token: Token, columns: dict[str, int]) -> str:
    """Columns get stand-ins, as Python refuses `class` as a name and respells `µ`."""
    name = token["name"]
    if token.lastgroup is None:
        hint = _HINTS.get(token[0], "Put a column name that holds it in `backticks`.")
        raise Refusal(f"{printable(token[0])} is not allowed there. {hint}")
    if token["text"]:
        return repr(re.sub(r"""\\([\\'"])""", r"\1", token[0][1:-1]))
    if name in ("and", "or", "not", "in"):
        return token[0]
    if name == "is":
        raise Refusal("test for a missing value with isna(x) or notna(x).")
    if name in ("True", "TRUE", "true", "False", "FALSE", "false"):
        return token[0].capitalize()
    if token["call"]:
        function = name.removeprefix("np.")
        if function not in FUNCTIONS:
            raise Refusal(f"{quoted(name)} is none of {', '.join(sorted(FUNCTIONS))}.")
        return function
    if column := name or token["backticked"]:
        return f"c{columns.setdefault(column, len(columns))}"
    return _LOGIC.get(token[0], token[0])


def _check(node: ast.expr, depth: int) -> None:
    if depth > MAX_DEPTH:
        raise Refusal(f"it is nested more deeply than the limit of {MAX_DEPTH} operations.")
    parts: list[ast.expr]
    match node:
        case ast.Constant(value=int() as whole) if whole.bit_length() > 1000:
            raise Refusal("a number in it is too large.")
        case ast.Name() | ast.Constant(value=str() | int() | float()):
            parts = []
        case ast.BinOp(left, op, right) if type(op) in ARITHMETIC:
            parts = [left, right]
        case ast.UnaryOp(ast.UAdd() | ast.USub() | ast.Not(), operand):
            parts = [operand]
        case ast.BoolOp(_, values):
            parts = values
        case ast.Compare(left, [ast.In() | ast.NotIn()], [choices]):
            constants_of(choices)
            parts = [left]
        case ast.Compare(left, ops, others) if all(type(op) in COMPARISONS for op in ops):
            parts = [left, *others]
        case ast.Call(ast.Name(name), parts, []) if name in FUNCTIONS:
            if len(parts) != _N_ARGUMENTS[name]:
                raise Refusal(f"{name} takes {_N_ARGUMENTS[name]}, not {len(parts)} arguments.")
        case _:
            raise Refusal(
                "only columns, constants, arithmetic, comparisons, and, or, not, in [...] and the "
                "listed functions are allowed."
            )
    for part in parts:
        _check(part, depth + 1)


def constants_of(node: ast.expr) -> list[Any]:
    constants: list[Any] = []
    for item in node.elts if isinstance(node, ast.List | ast.Tuple) else [node]:
        match item:
            case ast.Constant(value=str() | int() | float()):
                constants.append(item.value)
            case ast.UnaryOp(ast.USub(), ast.Constant(value=int() | float() as size)):
                constants.append(-size)
            case _:
                raise Refusal("in needs a list of constants, such as [1, 2] or ['a', 'b'].")
        _check(item, 0)
    return constants
