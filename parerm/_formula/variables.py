"""A formula's variables (columns, expressions, scalings and splines), and the plan of them."""

from __future__ import annotations

import ast
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias, TypeGuard

import numpy as np

from parerm._columns import Kind, level_name
from parerm._expression import FUNCTIONS, Expression, Token, bits_of
from parerm._formula.tokens import (
    arguments,
    call_end,
    constant,
    function_of,
    refusal,
    spelled,
    tokenize,
)
from parerm._typing import Array

_BOUNDS = ("lower_bound", "upper_bound")
_BASIS_ARGUMENTS = {
    "bs": ("x", "df", "knots", "degree", "include_intercept", *_BOUNDS, "extrapolation"),
    "ns": ("x", "df", "knots", *_BOUNDS),
    "cr": ("x", "df", "knots", *_BOUNDS),
    "poly": ("x", "degree", "raw"),
}
_MOST_DEGREE = 20
_MOST_KNOTS = 200

VariableKind: TypeAlias = Literal["number", "boolean", "factor", "offset"]

_FACTORS = ("C", "factor", "as.factor")
_SCALINGS = {
    "center": ("x",),
    "scale": ("x", "center", "scale", "ddof"),
    "standardize": ("x", "center", "rescale", "ddof"),
}
_OUTERMOST = (*_FACTORS, "offset", *_BASIS_ARGUMENTS)
_ALLOWED = ", ".join(sorted({*FUNCTIONS, *_SCALINGS, *_OUTERMOST} - {"isna", "notna"}))
_HINTS = {
    "Q": "Put the column's name in `backticks`.",
    "cbind": "Give the share of successes as the target, and the trials as the weights.",
    "relevel": "Choose a baseline with C(x, Treatment('a')).",
}
_NEED_ALL_ROWS = frozenset(
    "cc cs cumsum cut diff lag max mean median min qcut quantile rank sd shift std sum te var".split()  # noqa: E501, SIM905
)


@dataclass(frozen=True)
class BasisCall:
    """A call of one of ``_BASIS_ARGUMENTS``. A bound of None is that of all rows.

    ``n_quantiles`` is the number of knots that ``df=`` leaves to the rows' quantiles.
    """

    text: str
    function: str
    degree: int
    knots: tuple[float, ...] = ()
    lower: float | None = None
    upper: float | None = None
    spans_intercept: bool = False
    extrapolation: str = "raise"
    n_quantiles: int = 0

    @classmethod
    def checked(cls, text: str, function: str, given: Mapping[str, Any]) -> BasisCall:
        degree = given.get("degree", 1 if function == "poly" else 3)
        if type(degree) is not int or not 1 <= degree <= _MOST_DEGREE:
            raise refusal(text, f"degree must be a whole number from 1 to {_MOST_DEGREE}.")
        if function == "poly":
            if given.get("raw") is not True:
                raise refusal(
                    text,
                    "poly's orthogonal columns cannot be made exact across shards in one read. "
                    "poly(scale(x), 2, raw=True) gives the same predictions.",
                )
            return cls(text, function, degree)
        knots = given.get("knots", ())
        knots = knots if isinstance(knots, list | tuple) else [knots]
        bounds = [given.get(name) for name in _BOUNDS]
        if not all(map(_is_finite, [*knots, *(bound for bound in bounds if bound is not None)])):
            raise refusal(text, "knots and bounds must be numbers, as in knots=[10, 20].")
        if len(set(knots)) < len(knots) or len(knots) > _MOST_KNOTS:
            raise refusal(text, f"the knots must differ, and there may be {_MOST_KNOTS} at most.")
        spans_intercept = given.get("include_intercept", function == "cr")
        if not isinstance(spans_intercept, bool):
            raise refusal(text, "include_intercept must be True or False.")
        extrapolation = given.get("extrapolation", "raise" if function == "bs" else "extend")
        if extrapolation not in ("raise", "clip", "extend"):
            raise refusal(text, "extrapolation must be 'raise', 'clip' or 'extend'.")
        lower, upper = (None if bound is None else float(bound) for bound in bounds)
        inner = tuple(sorted(map(float, knots)))
        basis = cls(text, function, degree, inner, lower, upper, spans_intercept, extrapolation)
        df, least = given.get("df"), basis.width
        if df is None or (df == least and not isinstance(df, bool)):
            return basis
        if knots:
            raise refusal(text, f"these knots make df={least}. Give df= or knots=, not both.")
        if type(df) is not int or not least <= df <= least + _MOST_KNOTS:
            raise refusal(text, f"df must be a whole number from {least} to {least + _MOST_KNOTS}.")
        return replace(basis, n_quantiles=df - least)

    @property
    def width(self) -> int:
        least = self.degree if self.function in ("bs", "poly") else 1
        return least + len(self.knots) + self.n_quantiles + self.spans_intercept

    @property
    def needs_range(self) -> bool:
        return self.function != "poly" and (
            None in (self.lower, self.upper) or self.n_quantiles > 0
        )

    def bounds(self, lowest: float, highest: float) -> tuple[float, float]:
        """The outer knots, for rows with this range."""
        lower = lowest if self.lower is None else self.lower
        upper = highest if self.upper is None else self.upper
        if not (np.diff([lower, *self.knots, upper]) > 0).all():
            raise refusal(
                self.text,
                f"the knots must lie strictly between the bounds, which are {lower:g} and "
                f"{upper:g}. Move them, or give lower_bound= and upper_bound=.",
            )
        return lower, upper

    def placed(self, constants: tuple[float, ...]) -> BasisCall:
        """With its knots, from the two bounds and then the quantiles."""
        if not self.n_quantiles:
            return self
        lower, upper, *knots = constants
        if not (np.diff([lower, *knots, upper]) > 0).all():
            raise refusal(
                self.text,
                f"so many values are tied that its knots, at {', '.join(f'{k:g}' for k in knots)}, "
                f"meet each other or a bound, {lower:g} and {upper:g}. Lower df, or give knots=.",
            )
        return replace(self, knots=tuple(knots), n_quantiles=0)

    def columns(self, x: Array, constants: tuple[float, ...]) -> Array:
        """Of shape (n_rows, width)."""
        if self.function == "poly":
            return np.power(x[:, None], np.arange(1, self.degree + 1))
        if self.n_quantiles:
            return self.placed(constants).columns(x, constants[:2])
        lower, upper = self.bounds(*(constants or (np.nan, np.nan)))
        inside = np.clip(x, lower, upper)
        if self.extrapolation == "raise" and (inside != x).any():
            raise refusal(
                self.text,
                f"the value {x[inside != x][0]:.15g} is outside its bounds, {lower:.15g} to "
                f"{upper:.15g}. Fit with a wider lower_bound= and upper_bound=, with "
                "extrapolation='clip' or 'extend', or with ns, which goes on in a straight line.",
            )
        spline = self.spline(lower, upper)
        if self.function == "bs":
            return np.asarray(spline(inside if self.extrapolation == "clip" else x))
        values, beyond = np.asarray(spline(inside)), np.flatnonzero(inside != x)
        values[beyond] += (x - inside)[beyond, None] * spline(inside[beyond], 1)
        return values

    def spline(self, lower: float, upper: float) -> Any:
        """A function of x and of the order of a derivative, once the knots are placed."""
        from scipy.interpolate import BSpline, CubicSpline

        if self.function == "cr":
            knots = [lower, *self.knots, upper]
            return CubicSpline(knots, np.eye(len(knots)), bc_type="natural")
        order = self.degree + 1
        knots = [*[lower] * order, *self.knots, *[upper] * order]
        chosen = np.eye(len(knots) - order)[:, int(not self.spans_intercept) :]
        spline = BSpline(knots, chosen, self.degree)
        if self.function == "bs":
            return spline
        # As in R: the combinations that have no curvature at the bounds.
        straight = np.linalg.qr(spline([lower, upper], 2).T, mode="complete").Q[:, 2:]
        return BSpline(knots, chosen @ straight, self.degree)


def _is_finite(value: object) -> TypeGuard[float]:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    return is_number and abs(value) <= sys.float_info.max  # type: ignore[arg-type]


@dataclass(frozen=True)
class Value:
    """A value that needs only its own row: a column, or an expression with this text."""

    name: str
    expression: Expression | None = None

    @property
    def columns(self) -> tuple[str, ...]:
        return (self.name,) if self.expression is None else self.expression.columns


@dataclass(frozen=True)
class Scaling:
    """A call of center or scale, for which an expression has the column ``stand_in``."""

    stand_in: str
    argument: Value
    centres: bool
    scales: bool
    ddof: float


@dataclass(frozen=True)
class Variable:
    """``basis(value)``, where the value may use the stand-ins of the scalings.

    Attributes
    ----------
    text : as it was written, or None for a column
    kind : None until the table's columns decide it
    bits : of a factor that is a hash
    """

    text: str | None
    name: str
    value: Value
    kind: VariableKind | None = None
    scalings: tuple[Scaling, ...] = ()
    basis: BasisCall | None = None
    baseline: str | None = None
    bits: int | None = None

    @classmethod
    def of_column(cls, name: str) -> Variable:
        return cls(None, name, Value(name))

    @property
    def inputs(self) -> list[Value]:
        """The values that a batch stores, from which this is computed after the census."""
        if not self.scalings:
            return [self.value]
        stand_ins = {scaling.stand_in for scaling in self.scalings}
        others = [Value(name) for name in self.value.columns if name not in stand_ins]
        return [scaling.argument for scaling in self.scalings] + others

    @property
    def measured(self) -> list[str]:
        """The inputs whose spread over all rows is needed."""
        if self.basis is not None and self.basis.needs_range:
            return [self.value.name]
        return [scaling.argument.name for scaling in self.scalings]

    @property
    def spans_intercept(self) -> bool:
        """Whether the columns of its full coding add up to 1."""
        if self.basis is not None:
            return self.basis.spans_intercept
        return self.kind in ("factor", "boolean")


def parse_variable(text: str) -> Variable:
    tokens = tokenize(text)
    function = function_of(tokens)
    if function in _FACTORS:
        given = arguments(tokens, ("x", "contrasts"))
        value = parse_value(given["x"], f"inside {function}")
        baseline = _baseline(text, given["contrasts"]) if "contrasts" in given else None
        return Variable(text, value.name, value, "factor", baseline=baseline)
    if function == "hash":
        value = parse_value(tokens, "inside hash")
        assert value.expression is not None
        call = value.expression._tree
        assert isinstance(call, ast.Call)
        return Variable(text, text, value, "factor", bits=bits_of(call))
    if function == "offset":
        value = parse_value(arguments(tokens, ("x",))["x"], "in an offset")
        return Variable(text, text, value, "offset")
    if function in _BASIS_ARGUMENTS:
        given = arguments(tokens, _BASIS_ARGUMENTS[function])
        value, scalings = _with_scalings(given.pop("x"))
        basis = BasisCall.checked(text, function, {k: constant(v) for k, v in given.items()})
        if scalings and basis.n_quantiles:
            raise refusal(text, "with df=, center and scale change nothing. Leave them out.")
        if scalings and basis.needs_range:
            raise refusal(text, "a spline of center or scale needs lower_bound= and upper_bound=.")
        return Variable(text, text, value, "number", scalings, basis)
    value, scalings = _with_scalings(tokens)
    if value.expression is None:
        return Variable.of_column(value.name)
    return Variable(text, text, value, None, scalings)


def parse_value(tokens: Sequence[Token], place: str) -> Value:
    if len(tokens) == 1 and (name := tokens[0]["name"] or tokens[0]["backticked"]):
        return Value(name)
    text = spelled(tokens)
    for token in tokens:
        if token["call"]:
            _check_function(text, token[0], place)
    # R's sign for a power, which has the same precedence.
    expression = Expression(spelled(tokens, {"^": "**"}), "part of the formula")
    if not expression.columns:
        raise refusal(text, "it uses no column. Put a name with spaces or signs in `backticks`.")
    return Value(text, expression)


def _check_function(text: str, function: str, place: str) -> None:
    short = function.removeprefix("np.")
    if short in ("isna", "notna"):
        problem = (
            f"incomplete rows are dropped before any transform, so {short} is constant. To keep "
            'them, pass missing="indicator".'
        )
    elif short in FUNCTIONS or function in ("and", "or", "not", "in"):
        return
    elif function in _SCALINGS:
        problem = (
            f"{function} needs all rows, so {place} it cannot be made exact across shards. "
            "Write out its constants, as in I((x - 5) / 2)."
        )
    elif function in _HINTS:
        problem = f"{function} is not allowed. {_HINTS[function]}"
    elif function in _OUTERMOST:
        problem = f"{function} makes terms, so it cannot stand {place}."
    elif short.rpartition(".")[2] in _NEED_ALL_ROWS:
        problem = (
            f"{function} depends on other rows, and cannot be made exact across shards. Use "
            "center, scale or a spline, or add the column to the data."
        )
    else:
        problem = f"{function} is not allowed. The functions are {_ALLOWED}."
    raise refusal(text, problem)


def _with_scalings(tokens: Sequence[Token]) -> tuple[Value, tuple[Scaling, ...]]:
    """The value, with a stand-in for each call of center or scale."""
    scalings: list[Scaling] = []
    pieces, position = [], 0
    while position < len(tokens):
        end = call_end(tokens, position) if tokens[position][0] in _SCALINGS else None
        if end is None:
            pieces.append(tokens[position][0])
        else:
            scalings.append(_scaling(tokens[position:end]))
            pieces.append(f"`{scalings[-1].stand_in}`")
        position = end or position + 1
    if not scalings:
        return parse_value(tokens, "inside another function"), ()
    inner = parse_value(tokenize(f"({' '.join(pieces)})"), "inside another function")
    return Value(spelled(tokens), inner.expression), tuple(scalings)


def _scaling(call: Sequence[Token]) -> Scaling:
    function, text = call[0][0], spelled(call)
    given = arguments(call, _SCALINGS[function])
    argument = parse_value(given.pop("x"), f"inside {function}")
    options = {name: constant(tokens) for name, tokens in given.items()}
    centres = options.get("center", True)
    scales = options.get("scale", options.get("rescale", function != "center"))
    ddof = options.get("ddof", int(function == "scale"))
    if not (isinstance(centres, bool) and isinstance(scales, bool) and ddof in (0, 1)):
        raise refusal(
            text,
            "center and scale must be True or False, and ddof 0 or 1. Write out other "
            "constants, as in I((x - 5) / 2).",
        )
    return Scaling(text.replace("`", "'"), argument, centres, scales, ddof)


def refuse_positional_baseline(variable: Variable) -> None:
    """R's contr.treatment counts levels, where parerm names them."""
    if variable.baseline is None or variable.text is None:
        return
    contrasts = arguments(tokenize(variable.text), ("x", "contrasts"))["contrasts"]
    if contrasts[0][0] != "contr.treatment":
        return
    if not isinstance(constant(arguments(contrasts, ("base",))["base"]), str | bool):
        raise refusal(
            variable.text,
            "in R a number in contr.treatment counts levels or gives a position, and names no "
            "level. Name the baseline itself, as in C(x, Treatment('a')) or C(x, Treatment(2)).",
        )


def _baseline(text: str, contrasts: Sequence[Token]) -> str | None:
    keyword = {"Treatment": "reference", "contr.treatment": "base"}.get(contrasts[0][0])
    if keyword is None or (len(contrasts) > 1 and function_of(contrasts) is None):
        raise refusal(text, "the only coding is against a baseline, as in C(x, Treatment('a')).")
    if len(contrasts) <= 3:
        return None
    return level_name(constant(arguments(contrasts, (keyword,))[keyword]))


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
    def hashes(self) -> dict[str, int]:
        """The number of levels of each factor that is a hash."""
        return {name: 2**v.bits for name, v in self.variables.items() if v.bits}

    @property
    def label_columns(self) -> set[str]:
        """Those that are only factors or hashed, and so take part in no comparison."""
        values = [*self.inputs("number", "boolean", "offset").values(), self.response]
        values += [value for value in self.inputs("factor").values() if value.expression]
        operands = (v.expression.operands if v.expression else v.columns for v in values if v)
        return set(self.columns).difference(*operands)

    def factors_in(self, term: Sequence[str]) -> tuple[str, ...]:
        return tuple(name for name in term if self.variables[name].kind == "factor")

    @property
    def texts(self) -> list[str]:
        """The constants that columns of text are compared with."""
        values = [self.response, *(value for v in self.variables.values() for value in v.inputs)]
        return [text for v in values if v and v.expression for text in v.expression.texts]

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
