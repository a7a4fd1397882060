"""Labels, expressions, splines and links as SQL, with the values that they have in Python."""

from __future__ import annotations

import ast
import math
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from parerm._columns import MISSING, RARE, Kind, are_text, is_numeral, level_name
from parerm._export.dialects import Dialect, Unwritable, balanced, number
from parerm._expression import CONDITIONALS, DATE_PARTS, ISO_DATE, as_dates, bits_of, constants_of
from parerm._formula.variables import BasisCall, Value
from parerm._hashing import PRIME
from parerm._text import quoted
from parerm._typing import Array

_NAME_OF_TIME = re.compile(r"\d{4}-\d\d-\d\d( \d\d:\d\d:\d\d(\.\d+)?)?")
_SIGNS: dict[type, str] = {
    **{ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/"},
    **{ast.Eq: "=", ast.NotEq: "<>", ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">="},
}
# Some databases raise an error where exp leaves the range of doubles.
_EXP = "CASE WHEN {0} < -7e2 THEN 0e0 WHEN {0} > 709e0 THEN EXP(709e0) ELSE EXP({0}) END"
_FUNCTIONS = {
    **{name: f"{name.upper()}({{0}})" for name in "abs ceil cos floor sin sqrt tan tanh".split()},  # noqa: SIM905
    "exp": _EXP,
    "expm1": f"{_EXP} - 1e0",
    "log": "LN({0})",
    "log1p": "LN(1e0 + {0})",
    "sign": "CAST(SIGN({0}) AS DOUBLE)",
    # LEAST and GREATEST pass over NULL in some databases.
    "minimum": "CASE WHEN {0} <= {1} THEN {0} WHEN {0} > {1} THEN {1} END",
    "maximum": "CASE WHEN {0} >= {1} THEN {0} WHEN {0} < {1} THEN {1} END",
}
_CHOICE = "CASE WHEN {0} THEN {1} WHEN NOT {0} THEN {2} END"


class Sql(NamedTuple):
    """A column is as the table stores it. Anything else is a double, a condition or a name."""

    text: str
    kind: Kind
    is_column: bool = False
    constant: str | float | None = None
    is_whole: bool = False


@dataclass(frozen=True)
class Translator:
    """``stand_ins`` has the SQL of those names in an expression that are no columns."""

    sql: Dialect
    column: Callable[[str], str]
    kinds: Mapping[str, Kind]
    stand_ins: Mapping[str, str] = field(default_factory=dict)

    def of(self, value: Value) -> Sql:
        if value.expression is None:
            return self._named(value.name)
        return self._node(value.expression._tree, value.expression.columns)

    def _named(self, name: str) -> Sql:
        if name in self.stand_ins:
            return Sql(self.stand_ins[name], "number")
        return Sql(self.column(name), self.kinds.get(name, "number"), is_column=True)

    def number(self, value: Sql) -> str:
        if value.is_column:
            return self.sql.call(
                "boolean as number" if value.kind == "boolean" else "number", value.text
            )
        return (
            self.sql.fill(_CHOICE, value.text, "1e0", "0e0")
            if value.kind == "boolean"
            else value.text
        )

    def condition(self, value: Sql) -> str:
        return f"({self.number(value)} <> 0e0)" if value.is_column else value.text

    def time(self, value: Sql) -> str:
        if not isinstance(value.constant, str):
            return self.sql.call("time", value.text)
        time = as_dates(value.constant)
        time = time if time.tz is None else time.tz_convert("UTC").tz_localize(None)
        return self.sql.call("time", self.sql.text(time.isoformat(" ")))

    def name(self, value: Sql, levels: Sequence[str] | None = None) -> str:
        """The label's ``level_name``. Known levels show which kinds of label need to be named."""
        sql, text = self.sql, value.text
        if value.kind == "boolean" and not value.is_column:
            return sql.fill(_CHOICE, text, "'True'", "'False'")
        if value.kind == "text" and not value.is_column:
            return text
        if levels is None:
            return self._any_name(value)
        labels = [level for level in levels if level not in (MISSING, RARE)]
        if not labels:
            return self._any_name(value)
        if set(labels) <= {"True", "False"}:
            return self._name_of_boolean(text)
        # No number is named 2.10 or 9.0, so such labels are text.
        if all(is_numeral(label) for label in labels) and not are_text(labels):
            return self._name_of_number(value, labels)
        name = sql.call("name of text", text)
        if sql.sees_types and any(map(is_numeral, labels)):
            name = sql.call("name of number", text, name)  # this table may hold 7 as 7.0
        if not (times := [label for label in labels if _NAME_OF_TIME.fullmatch(label)]):
            return name
        finest = max(len(time.partition(".")[2]) for time in times)
        if not sql.has("name of time") or finest > (3 if sql.name == "sqlite" else 6):
            raise Unwritable(
                f"a sure way to spell a time as a level, such as {quoted(max(times, key=len))}"
            )
        is_time = sql.fill("{0} LIKE '____-__-__%'", name)
        of_time = sql.call("name of time", name, self.time(value))
        return sql.fill("CASE WHEN {0} THEN {1} ELSE {2} END", is_time, of_time, name)

    def _name_of_boolean(self, text: str) -> str:
        return self.sql.fill(
            "CASE WHEN CAST({0} AS TEXT) IN ('true', '1', '1.0') THEN 'True' "
            "WHEN CAST({0} AS TEXT) IN ('false', '0', '0.0') THEN 'False' "
            "ELSE CAST({0} AS TEXT) END",
            text,
        )

    def _name_of_number(self, value: Sql, labels: Sequence[str]) -> str:
        sql = self.sql
        if value.is_whole:
            return sql.fill("CAST(CAST({0} AS BIGINT) AS TEXT)", value.text)
        name = sql.call("name of number", value.text, sql.fill("CAST({0} AS TEXT)", value.text))
        if value.kind == "text":  # where an unseen 2.10 is not the level 2.1
            return name
        # Databases print fractions each in its own way, so those are found by their values.
        cases = [
            f" WHEN {number(stored)} THEN {sql.text(label)}"
            for label in labels
            if not label.lstrip("-").isdecimal() and level_name(float(label)) == label
            for stored in {float(label), float(np.float32(np.clip(float(label), -1e38, 1e38)))}
            if level_name(stored) == label
        ]
        if not cases:
            return name
        fraction = self.number(value)
        if value.is_column and sql.sees_types:  # the text 2.10 is not the level 2.1
            is_fraction = sql.call("is fraction", value.text)
            fraction = sql.fill("CASE WHEN {0} THEN {1} END", is_fraction, fraction)
        return f"CASE {fraction}{''.join(cases)} ELSE {name} END"

    def _any_name(self, value: Sql) -> str:
        """DuckDB can ask for a column's type. Elsewhere it must be of the kind that was fitted."""
        sql, text = self.sql, value.text
        name = sql.call("name of text", text)
        if not value.is_column:
            return self._name_of_number(value, ())
        if sql.has("is time"):
            of_time = sql.call("name of time", name, self.time(value))
            others = sql.fill(
                "CASE WHEN {0} THEN {1} WHEN {2} THEN {3} ELSE {4} END",
                *(sql.call("is boolean", text), self._name_of_boolean(text)),
                *(sql.call("is time", name), of_time, name),
            )
            return sql.call("name of number", text, others)
        if value.kind == "date":
            return sql.call("name of time", name, self.time(value))
        if value.kind == "boolean":
            return self._name_of_boolean(text)
        return self._name_of_number(value, ()) if value.kind == "number" else name

    def spellings(self, name: str) -> list[str]:
        """Where the database cannot compose accents, a label may also come without that."""
        if self.sql.normalises or name.isascii():
            return [name]
        return list(dict.fromkeys([name, unicodedata.normalize("NFD", name)]))

    def _node(self, node: ast.expr, columns: Sequence[str]) -> Sql:
        def of(inner: ast.expr) -> Sql:
            return self._node(inner, columns)

        match node:
            case ast.Constant(bool() | int() | float() | str() as value):
                return self._constant(value)
            case ast.Name(name):
                return self._named(columns[int(name[1:])])
            case ast.BinOp(left, op, right):
                return Sql(
                    self._arithmetic(op, self.number(of(left)), self.number(of(right))), "number"
                )
            case ast.UnaryOp(ast.Not(), operand):
                return Sql(f"(NOT {self.condition(of(operand))})", "boolean")
            case ast.UnaryOp(op, operand):
                inner, sign = of(operand), -1 if isinstance(op, ast.USub) else 1
                if isinstance(inner.constant, int | float):
                    return self._constant(sign * inner.constant)
                return Sql(f"({'-' * (sign < 0)}{self.number(inner)})", "number")
            case ast.BoolOp(op, values):
                word = " AND " if isinstance(op, ast.And) else " OR "
                return Sql(balanced(word, [self.condition(of(v)) for v in values]), "boolean")
            case ast.Compare(left, [ast.In() | ast.NotIn() as op], [choices]):
                own = of(left)
                tests = [self._compared(own, "=", self._constant(c)) for c in constants_of(choices)]
                found = balanced(" OR ", tests or [f"({own.text} <> {own.text})"])
                return Sql(found if isinstance(op, ast.In) else f"(NOT {found})", "boolean")
            case ast.Compare(left, ops, others):
                pairs = zip(pairwise(map(of, [left, *others])), ops, strict=True)
                tests = [self._compared(a, _SIGNS[type(op)], b) for (a, b), op in pairs]
                return Sql(balanced(" AND ", tests), "boolean")
            case ast.Call(ast.Name("hash")):
                return Sql(
                    self.sql.fill("CAST({0} AS DOUBLE)", self.bucket(node, columns)), "number"
                )
            case ast.Call(ast.Name(name), arguments):
                return self._call(name, [*map(of, arguments)])
        raise AssertionError("an Expression has no other node")

    def bucket(self, call: ast.expr, columns: Sequence[str]) -> str:
        assert isinstance(call, ast.Call)
        sql, state = self.sql, ""
        for argument in call.args:
            name = f"COALESCE({self.name(self._node(argument, columns))}, {sql.text(MISSING)})"
            word = sql.call("MD5", name, "1")
            state = sql.fill(
                "{0} % {1}", f"(({state} + 1) * {word})" if state else word, str(PRIME)
            )
        return sql.fill("{0} % {1}", state, str(2 ** bits_of(call)))

    def _constant(self, value: float | str) -> Sql:
        if isinstance(value, bool):
            return Sql("(1 = 1)" if value else "(1 = 0)", "boolean")
        if isinstance(value, str):
            return Sql(self.sql.text(level_name(value)), "text", constant=value)
        if not math.isfinite(value):
            raise Unwritable("an infinite constant")
        return Sql(number(value), "number", constant=value)

    def _arithmetic(self, op: ast.operator, a: str, b: str) -> str:
        if type(op) in _SIGNS:
            return f"({a} {_SIGNS[type(op)]} {b})"
        if isinstance(op, ast.Pow):
            return self.sql.fill("POWER({0}, {1})", a, b)
        # Python's remainder has the divisor's sign.
        template = "CASE WHEN {0} <> 0e0 AND ({0} < 0e0) <> ({1} < 0e0) THEN {0} + {1} ELSE {0} END"
        rest = self.sql.fill(template, self.sql.call("remainder", a, b), b)
        return rest if isinstance(op, ast.Mod) else f"FLOOR(({a} - {rest}) / {b} + 5e-1)"

    def _compared(self, a: Sql, sign: str, b: Sql) -> str:
        if a.kind in ("number", "boolean"):
            return f"({self._beside(a, b)} {sign} {self._beside(b, a)})"
        constants = [side.constant for side in (a, b) if isinstance(side.constant, str)]
        has_date = any(len(text) >= 10 and ISO_DATE.fullmatch(text) for text in constants)
        if sign not in ("=", "<>") or has_date or "date" in (a.kind, b.kind):
            return f"({self.time(a)} {sign} {self.time(b)})"
        a, b = (b, a) if a.constant is not None else (a, b)
        left, right = (
            self.sql.call("name of text", s.text) if s.is_column else s.text for s in (a, b)
        )
        if isinstance(b.constant, str):
            right = ", ".join(map(self.sql.text, self.spellings(level_name(b.constant))))
        return f"({left} {'IN' if sign == '=' else 'NOT IN'} ({right}))"

    def _beside(self, value: Sql, other: Sql) -> str:
        """A side of a comparison. As doubles, long codes would merge and float32's digits show."""
        is_long = any(
            isinstance(c, int) and 2**53 <= abs(c) < 2**63 for c in (value.constant, other.constant)
        )
        if is_long and (value.is_column or other.is_column):
            return value.text if value.is_column else f"({value.constant})"
        is_fraction = isinstance(other.constant, float) and not other.constant.is_integer()
        if is_fraction and value[1:3] == ("number", True) and self.sql.has("number as written"):
            return self.sql.call("number as written", value.text)
        return self.number(value)

    def _call(self, name: str, arguments: list[Sql]) -> Sql:
        sql, first = self.sql, arguments[0]
        if name == "I":
            return first
        if name == "sample":
            word = sql.call("MD5", self.name(first), "9")
            return Sql(f"({word} < {arguments[1].text} * {number(2**32)})", "boolean")
        if name == "quarter":
            return Sql(f"FLOOR(({sql.call('month', self.time(first))} + 2e0) / 3e0)", "number")
        if name in DATE_PARTS:
            return Sql(sql.call(name, self.time(first)), "number", is_whole=True)
        if name in CONDITIONALS:
            _, *branches = arguments
            kinds = {branch.kind for branch in branches}
            if kinds & {"text", "date"}:
                texts = [
                    sql.call("name of text", b.text) if b.is_column else b.text for b in branches
                ]
                return Sql(sql.fill(_CHOICE, self.condition(first), *texts), "text")
            if kinds == {"boolean"}:
                return Sql(sql.fill(_CHOICE, *map(self.condition, arguments)), "boolean")
            return Sql(
                sql.fill(_CHOICE, self.condition(first), *map(self.number, branches)), "number"
            )
        numbers = [*map(self.number, arguments)]
        text = (
            sql.fill(_FUNCTIONS[name], *numbers) if name in _FUNCTIONS else sql.call(name, *numbers)
        )
        return Sql(text, "number")

    def basis(self, basis: BasisCall, x: str, constants: tuple[float, ...], column: int) -> str:
        """One of its columns, as a polynomial between each two knots."""
        if basis.function == "poly":
            return self.sql.fill("POWER({0}, {1})", x, str(column + 1))
        knots, pieces = _pieces(basis, constants)
        lower, upper = number(knots[0]), number(knots[-1])
        middles = [knots[0], *((a + b) / 2 for a, b in pairwise(knots)), knots[-1]]
        values = [
            _polynomial(own[:, column], f"({x} - {number(middle)})")
            for own, middle in zip(pieces, middles, strict=True)
        ]
        if basis.extrapolation == "raise":
            values[0] = values[-1] = "NULL"
        tests = [f"< {lower}", *(f"< {number(knot)}" for knot in knots[1:-1])]
        tests += [f"<= {upper}", "IS NOT NULL"]
        # A B-spline is 0 on most pieces, and a run of those needs one case.
        cases = zip(tests, values, [*values[1:], ""], strict=True)
        kept = (f" WHEN {x} {test} THEN {own}" for test, own, later in cases if own != later)
        return f"CASE{''.join(kept)} END"

    def mean(self, link: str, eta: str) -> str:
        """The inverse link."""
        sql = self.sql
        if link == "identity":
            return eta
        if link == "log":
            return sql.fill(_EXP, eta)
        if link == "logit":
            return sql.fill(
                "CASE WHEN {0} < -7e2 THEN 0e0 WHEN {0} > 7e2 THEN 1e0 "
                "ELSE 1e0 / (1e0 + EXP(-{0})) END",
                eta,
            )
        if link == "cloglog":
            # A series, where the difference from 1 would lose the digits.
            series = _polynomial(np.array([0, 1, -1 / 2, 1 / 6, -1 / 24]), "EXP({0})")
            return sql.fill(
                "CASE WHEN {0} < -1e2 THEN " + _EXP + " WHEN {0} < -8e0 THEN " + series + " "
                "WHEN {0} > 6e0 THEN 1e0 ELSE 1e0 - EXP(-EXP({0})) END",
                eta,
            )
        if link != "probit":
            raise Unwritable("its inverse")
        t = "(3e0 / (3e0 + ABS({0})))"
        exponent = _polynomial(_log_tail(), f"(2e0 * {t} - 1e0)")
        return sql.fill(
            "CASE WHEN {0} < -37e0 THEN 0e0 WHEN {0} > 9e0 THEN 1e0 ELSE "
            "CASE WHEN {0} > 0e0 THEN 1e0 ELSE 0e0 END + CASE WHEN {0} > 0e0 THEN -1e0 ELSE 1e0 END"
            f" * {t} * EXP({exponent} - {{0}} * {{0}} / 2e0) END",
            eta,
        )


@cache
def _log_tail() -> Array:
    """Databases lack the normal distribution. Its tail at x is t exp(P(2 t - 1) - x^2 / 2) to 14
    digits, with t = 3 / (3 + x) and this polynomial P.
    """

    def exact(u: Any) -> Any:
        t = (u + 1) / 2
        return np.asarray(np.log(special.erfcx((3 / t - 3) / math.sqrt(2)) / (2 * t)))

    chebyshev = np.polynomial.chebyshev
    return np.asarray(chebyshev.cheb2poly(chebyshev.chebinterpolate(exact, 22)))


def _polynomial(coefficients: Array, x: str) -> str:
    """By Horner's rule, from the coefficients in rising order."""
    *lower, highest = np.trim_zeros(coefficients, "b").tolist() or [0.0]
    text = number(highest)
    for coefficient in reversed(lower):
        text = f"({text} * {x} + {number(coefficient)})"
    return text


@lru_cache(maxsize=16)
def _pieces(basis: BasisCall, constants: tuple[float, ...]) -> tuple[list[float], list[Array]]:
    """The knots, and Taylor coefficients at the lower bound, each middle and the upper bound."""
    basis = basis.placed(constants)
    lower, upper = basis.bounds(*(constants[:2] or (np.nan, np.nan)))
    spline, knots = basis.spline(lower, upper), [lower, *basis.knots, upper]

    def taylor(x: float, degree: int) -> Array:
        return np.array([spline(x, k) / math.factorial(k) for k in range(degree + 1)])

    beyond = 0 if basis.extrapolation != "extend" else basis.degree if basis.function == "bs" else 1
    inside = [taylor((a + b) / 2, basis.degree) for a, b in pairwise(knots)]
    return knots, [taylor(lower, beyond), *inside, taylor(upper, beyond)]
