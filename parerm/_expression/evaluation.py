"""The value of a checked tree on some columns."""

from __future__ import annotations

import ast
import functools
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from parerm._expression.grammar import ARITHMETIC, COMPARISONS, MATH, PAIRWISE, constants_of
from parerm._expression.lexer import Refusal
from parerm._text import quoted

_ISO_DATE = re.compile(r"\d{4}-\d\d(-\d\d([T ]\d\d:\d\d.*)?)?")
_LOCAL_DATE = re.compile(r"\d{1,4}[-/. ](\d\d?|[^\W\d]{3,9})[-/. ]\d{1,4}\b|\w{3,9} \d\d?, \d{4}")


def as_operand(name: str, column: pd.Series[Any]) -> Any:
    """A NumPy array of numbers, or a pandas array of booleans, dates or categories of text."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        if pd.api.types.infer_dtype(column.cat.categories) in ("string", "empty"):
            return column.array
        column = pd.Series(np.asarray(column))
    holds = pd.api.types.infer_dtype(column)
    if holds == "boolean":
        return column.astype("boolean").array
    if holds in ("integer", "floating", "mixed-integer-float", "decimal"):
        if isinstance(column.dtype, np.dtype) and column.dtype.kind in "iuf":
            return column.to_numpy()
        if holds == "integer" and not column.hasnans:
            return column.to_numpy(dtype=np.int64)
        return column.to_numpy(dtype=np.float64, na_value=np.nan)
    if holds in ("datetime64", "datetime", "date"):
        return pd.DatetimeIndex(column).array
    if holds in ("string", "empty"):
        return pd.Categorical(column)
    raise Refusal(f"column {quoted(name)} holds neither numbers, booleans, text nor dates.")


@dataclass(frozen=True)
class Evaluation:
    inputs: list[Any]
    n_rows: int

    def of(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return self.inputs[int(name[1:])]
            case ast.BinOp(left, op, right):
                a, b = _floats(self.of(left)), _floats(self.of(right))
                # NumPy gives 1 for NaN ** 0 and 1 ** NaN.
                return np.where(np.isnan(a) | np.isnan(b), np.nan, ARITHMETIC[type(op)](a, b))[()]
            case ast.UnaryOp(ast.Not(), operand):
                return ~self.truth(self.of(operand))
            case ast.UnaryOp(op, operand):
                value = self.of(operand)
                value = value if isinstance(value, int | float) else _floats(value)
                return -value if isinstance(op, ast.USub) else +value
            case ast.BoolOp(op, values):
                join = operator.and_ if isinstance(op, ast.And) else operator.or_
                return functools.reduce(join, (self.truth(self.of(value)) for value in values))
            case ast.Compare(left, [ast.In() | ast.NotIn() as op], [choices]):
                found = self.among(self.of(left), constants_of(choices))
                return found if isinstance(op, ast.In) else ~found
            case ast.Compare(left, ops, others):
                sides = [self.of(side) for side in (left, *others)]
                tests = (COMPARISONS[type(op)] for op in ops)
                return functools.reduce(operator.and_, map(self.compare, tests, sides, sides[1:]))
            case ast.Call(ast.Name(name), arguments):
                return self.call(name, [self.of(argument) for argument in arguments])
        raise AssertionError("_check lets no other node through")

    def call(self, name: str, arguments: list[Any]) -> Any:
        if name == "I":
            return arguments[0]
        if name in ("isna", "notna"):
            return self.booleans(pd.isna(arguments[0]) == (name == "isna"), False)
        return (MATH.get(name) or PAIRWISE[name])(*map(_floats, arguments))

    def booleans(self, values: Any, missing: Any) -> pd.arrays.BooleanArray:
        values, missing = (np.full(self.n_rows, part, dtype=bool) for part in (values, missing))
        return pd.arrays.BooleanArray(values, missing)

    def truth(self, value: Any) -> Any:
        if _kind(value) != "booleans":
            raise Refusal(f"and, or and not need conditions such as x > 0, not {_kind(value)}.")
        return self.booleans(value, False) if isinstance(value, bool) else value

    def compare(self, test: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
        missing = pd.isna(a) | pd.isna(b)
        a, b = _comparable(a, b, ordered=test not in (operator.eq, operator.ne))
        return self.booleans(test(a, b), missing)

    def among(self, value: Any, choices: list[Any]) -> Any:
        found: Any = False
        kinds = {_kind(choice) for choice in choices}
        if kinds == {_kind(value)} and not any(_ISO_DATE.fullmatch(str(c)) for c in choices):
            if isinstance(value, pd.Categorical):
                return self.booleans(value.isin(choices), value.isna())
            if isinstance(value, np.ndarray) and value.dtype == np.asarray(choices).dtype:
                return self.booleans(np.isin(value, choices), pd.isna(value))
        for choice in choices:
            found = found | operator.eq(*_comparable(value, choice, ordered=False))
        return self.booleans(found, pd.isna(value))


def _kind(value: Any) -> str:
    if isinstance(value, str | pd.Categorical):
        return "text"
    if isinstance(value, bool | pd.arrays.BooleanArray):
        return "booleans"
    return "dates" if isinstance(value, pd.arrays.DatetimeArray) else "numbers"


def _floats(value: Any) -> Any:
    """Arithmetic is in float64, where nothing wraps around and no power takes long."""
    if _kind(value) in ("text", "dates"):
        raise Refusal(f"arithmetic needs numbers, not {_kind(value)}.")
    if isinstance(value, pd.arrays.BooleanArray):
        return value.to_numpy(dtype=np.float64, na_value=np.nan)
    return np.asarray(value, dtype=np.float64)[()]


def _comparable(a: Any, b: Any, *, ordered: bool) -> tuple[Any, Any]:
    kinds = {_kind(a), _kind(b)}
    if kinds <= {"numbers", "booleans"}:
        a, b = (_floats(side) if _kind(side) == "booleans" else side for side in (a, b))
        return a, b
    if not kinds <= {"text", "dates"}:
        raise Refusal(
            f"it compares {_kind(a)} with {_kind(b)}. Put text and dates in quotes, and numbers, "
            "true and false not."
        )
    if kinds == {"text"} and not ordered and not _mean_dates(a, b):
        if isinstance(a, pd.Categorical) and isinstance(b, pd.Categorical):
            return a.codes, b.set_categories(a.categories).codes
        return a, b
    return _in_one_zone(_dates(a), _dates(b))


def _levels(text: Any) -> list[str]:
    return [text] if isinstance(text, str) else list(text.categories)


def _mean_dates(a: Any, b: Any) -> bool:
    """Whether both sides are dates and one is in ISO form, so that spelling must not decide."""
    firsts = [level for side in (a, b) for level in _levels(side)[:1]]
    is_iso = [len(text) >= 10 and bool(_ISO_DATE.fullmatch(text)) for text in firsts]
    return any(is_iso) and all(_LOCAL_DATE.match(text.replace("T", " ")) for text in firsts)


def _dates(value: Any) -> Any:
    if _kind(value) == "dates":
        return value
    levels = _levels(value)
    zoned = any(re.search(r":\d\d.*(Z|[+-]\d\d:?(\d\d)?)$", level) for level in levels)
    dates = pd.to_datetime(levels, format="ISO8601", errors="coerce", utc=zoned)
    for level, is_bad in zip(levels, dates.isna(), strict=True):
        if is_bad or not _ISO_DATE.fullmatch(level):
            raise Refusal(
                f"{quoted(level)} is not a date in ISO form, such as '2024-01-31'. Other text has "
                "no order: test it with ==, != or in."
            )
    return dates[0] if isinstance(value, str) else dates.array.take(value.codes, allow_fill=True)


def _in_one_zone(a: Any, b: Any) -> tuple[Any, Any]:
    """A constant without a time zone is read on the column's clock."""
    if (a.tz is None) == (b.tz is None):
        return a, b
    naive = a if a.tz is None else b
    if not isinstance(naive, pd.Timestamp) and not naive.isna().all():
        raise Refusal("it compares times that have a time zone with a column that has none.")
    return a.tz_localize(None), b.tz_localize(None)
