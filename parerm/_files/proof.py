"""Whether a condition holds for none, some or all of a file's rows, without reading them.

Each part of the condition gets the outcomes that it may have on some row. When in doubt, an
outcome is possible. Values that are the same on every row go through the rows' own evaluation.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, timedelta
from functools import reduce
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from parerm._columns import Kind, is_numeral, level_name
from parerm._expression import (
    FUNCTIONS,
    ISO_DATE,
    LOCAL_DATE,
    Evaluation,
    Expression,
    Refusal,
    as_dates,
    as_operand,
    constants_of,
)
from parerm._files.file_source import Keeps
from parerm._files.layout import EXACT_INTEGERS
from parerm._files.statistics import LAST_CHARACTER, MICROSECOND, Bounds, as_time, microseconds

Mask: TypeAlias = NDArray[np.bool_]

# The rows of an array of outcomes. A result is missing because a column's value is, and otherwise
# undefined, as log(-1) is. That is an error, which skipping the rows would hide.
_FALSE, _MISSING, _UNDEFINED, _TRUE = range(4)
_NEGATED = [_TRUE, _MISSING, _UNDEFINED, _FALSE]
_MIRRORED: dict[type, type] = {ast.Lt: ast.Gt, ast.LtE: ast.GtE, ast.Gt: ast.Lt, ast.GtE: ast.LtE}
_DAY = timedelta(days=1) // MICROSECOND
_SINGLE = np.finfo(np.float32)
# Other characters compose to these: the Kelvin sign, the Greek question mark and the varia.
_OTHER_SPELLING = re.compile(r"[^\0-\x7f]|[K;`]")


class Constant(NamedTuple):
    """A partition's value, as it is written."""

    value: str | None


@dataclass(frozen=True)
class Known:
    """One column, in each of some files or row groups. ``zone`` is the clock of its times."""

    kind: Kind | None
    parts: Sequence[Constant | Bounds]
    zone: str | None = None


def verdicts(condition: Expression, known: Mapping[str, Known], n_parts: int) -> list[Keeps]:
    columns = [known[name] for name in condition.columns]
    with np.errstate(all="ignore"):
        may_be = _Proof(columns, n_parts).outcomes(condition._tree)
    keeps_none = ~(may_be[_TRUE] | may_be[_UNDEFINED])
    keeps_all = ~(may_be[_FALSE] | may_be[_MISSING] | may_be[_UNDEFINED])
    return [
        "none" if none else "all" if every else "some"
        for none, every in zip(keeps_none.tolist(), keeps_all.tolist(), strict=True)
    ]


def _both(a: Mask, b: Mask) -> Mask:
    """Of two outcomes, `and` gives the earlier."""
    a_or_later, b_or_later = (np.logical_or.accumulate(m[::-1])[::-1] for m in (a, b))
    return (a & b_or_later) | (b & a_or_later)


@dataclass(frozen=True)
class _Proof:
    columns: Sequence[Known]
    n_parts: int

    def outcomes(self, node: ast.expr) -> Mask:
        match node:
            case ast.UnaryOp(ast.Not(), operand):
                return self.outcomes(operand)[_NEGATED]
            case ast.BoolOp(ast.And(), values):
                return reduce(_both, map(self.outcomes, values))
            case ast.BoolOp(_, values):
                return reduce(_both, (self.outcomes(value)[_NEGATED] for value in values))[_NEGATED]
            case ast.Compare(left, ops, others) if len(ops) > 1:
                pairs = zip([left, *others], ops, others, strict=False)
                return reduce(_both, (self.outcomes(ast.Compare(a, [o], [b])) for a, o, b in pairs))
        may_be = np.ones((4, self.n_parts), dtype=bool)
        may_be[_UNDEFINED] = any(isinstance(part, ast.BinOp | ast.Call) for part in ast.walk(node))
        # A mistake of type proves nothing, and is reported when the table or its rows are read.
        with suppress(Refusal):
            self._by_bounds(node, may_be)
        with suppress(Refusal):
            self._by_constants(node, may_be)
        return may_be

    def _by_constants(self, node: ast.expr, may_be: Mask) -> None:
        used = {position: self.columns[position] for position in _positions(node)}
        rows: Sequence[int] = range(self.n_parts)
        for column in used.values():
            rows = [row for row in rows if isinstance(column.parts[row], Constant)]
        if not rows:
            return
        inputs: list[Any] = [None] * len(self.columns)
        has_gap = np.zeros(len(rows), dtype=bool)
        for position, column in used.items():
            inputs[position] = _operand([column.parts[row][0] for row in rows], column.kind)
            has_gap |= pd.isna(inputs[position])
        evaluation = Evaluation(inputs, len(rows))
        truth = evaluation.truth(evaluation.of(node))
        outcome = np.where(truth.to_numpy(dtype=bool, na_value=False), _TRUE, _FALSE)
        outcome = np.where(truth.isna(), np.where(has_gap, _MISSING, _UNDEFINED), outcome)
        may_be[:, rows] = outcome == np.arange(4)[:, None]

    def _by_bounds(self, node: ast.expr, may_be: Mask) -> None:
        test: type
        match node:
            case ast.Name(name) if self.columns[int(name[1:])].kind == "boolean":
                test, constants = ast.Eq, [True]
            case ast.Call(ast.Name("isna" | "notna" as function), [ast.Name(name)]):
                is_missing, has_value = _presence(self._bounds(name))
                may_be[[_MISSING, _UNDEFINED]] = False
                order = [_TRUE, _FALSE] if function == "isna" else [_FALSE, _TRUE]
                may_be[order] = is_missing, has_value
                return
            case ast.Compare(ast.Name(name), [ast.In() | ast.NotIn() as op], [choices]):
                test = ast.Eq if isinstance(op, ast.In) else ast.NotEq
                constants = constants_of(choices)
            case ast.Compare(ast.Name(name), [op], [other]) if not _positions(other):
                test, constants = type(op), [Evaluation([], 1).of(other)]
            case ast.Compare(other, [op], [ast.Name(name)]) if not _positions(other):
                test, constants = _MIRRORED.get(type(op), type(op)), [Evaluation([], 1).of(other)]
            case _:
                return
        if not all(isinstance(c, str | int | float) and c == c for c in constants):
            return
        column, bounds = self.columns[int(name[1:])], self._bounds(name)
        is_missing, has_value = _presence(bounds)
        may_be[_MISSING], may_be[_UNDEFINED] = is_missing, False
        may_be[[_FALSE, _TRUE]] = has_value
        rows = [row for row, own in enumerate(bounds) if own.low is not None or own.bucket]
        if rows and constants:
            holds, fails = _compared(column, [bounds[row] for row in rows], test, constants)
            may_be[_TRUE, rows] &= holds
            may_be[_FALSE, rows] &= fails

    def _bounds(self, name: str) -> list[Bounds]:
        unknown = Bounds()
        return [p if isinstance(p, Bounds) else unknown for p in self.columns[int(name[1:])].parts]


def _positions(node: ast.expr) -> set[int]:
    names = (part.id for part in ast.walk(node) if isinstance(part, ast.Name))
    return {int(name[1:]) for name in names if name not in FUNCTIONS}


def _presence(bounds: Sequence[Bounds]) -> tuple[Mask, Mask]:
    is_missing = np.array([own.may_be_missing for own in bounds], dtype=bool)
    return is_missing, np.array([own.may_have_values for own in bounds], dtype=bool)


def _operand(values: list[str | None], kind: Kind | None) -> Any:
    """Partitions' values, as their rows would have them."""
    if kind == "boolean":
        return pd.array([None if v is None else v.lower() == "true" for v in values], "boolean")
    if kind != "number":
        return as_operand("", pd.Series(values, dtype=object).astype("category"))
    wholes = [int(v) for v in values if v is not None and v.lstrip("-").isdigit()]
    largest = max(map(abs, wholes), default=0)
    if len(wholes) == len(values) and largest < 2**63:
        return np.array(wholes, dtype=np.int64)
    if largest >= EXACT_INTEGERS:
        raise Refusal("as floats, large codes would merge.")
    return np.array([np.nan if v is None else float(v) for v in values])


def _compared(
    column: Known, bounds: Sequence[Bounds], test: type, constants: list[Any]
) -> tuple[Mask, Mask]:
    """Where the test may hold for some value, and where it may fail."""
    is_equality = test in (ast.Eq, ast.NotEq)
    are_texts = {isinstance(constant, str) for constant in constants}
    if are_texts != {column.kind in ("text", "date")} or column.kind in ("other", None):
        raise Refusal("it compares text with numbers.")
    spans: list[tuple[Any, Any]]
    ends: list[tuple[Any, Any]] = [(own.low, own.high) for own in bounds]
    if column.kind == "text" and is_equality and not any(map(_is_date, constants)):
        spans = [span for constant in constants for span in _spellings(constant)]
        ends = [("", LAST_CHARACTER) if low is None else (low, high) for low, high in ends]
    else:
        if column.kind == "text":
            ends = [_times_between(*own) for own in ends]
            spans = [_instants(constant, "UTC") for constant in constants]
        elif column.kind == "date":
            spans = [_instants(constant, column.zone) for constant in constants]
        else:
            spans = [_numbers_like(constant) for constant in constants]
        ends = [(-np.inf, np.inf) if low is None else (low, high) for low, high in ends]
    dtype = object if isinstance(spans[0][0], str) else np.float64
    lows, highs = np.array(ends, dtype=dtype).T
    firsts, lasts = np.array(sorted(spans), dtype=dtype).T
    if not is_equality:
        holds, fails = (
            (lows < lasts[0], highs >= firsts[0])
            if test in (ast.Lt, ast.GtE)
            else (lows <= lasts[0], highs > firsts[0])
        )
        return (holds, fails) if test in (ast.Lt, ast.LtE) else (fails, holds)
    n_begun = np.searchsorted(firsts, highs, side="right")
    equals = (n_begun > 0) & (np.maximum.accumulate(lasts)[n_begun - 1] >= lows)
    exact = {first for first, last in spans if first == last}
    differs = np.array([low != high or low not in exact for low, high in ends])
    if len(exact) == len(spans) and column.kind != "date":
        equals &= _in_buckets(bounds, exact)
    return (equals, differs) if test is ast.Eq else (differs, equals)


def _in_buckets(bounds: Sequence[Bounds], values: set[Any]) -> Mask:
    functions = {own.bucket[0] for own in bounds if own.bucket}
    if not functions or any(isinstance(v, float) and not v.is_integer() for v in values):
        return np.ones(len(bounds), dtype=bool)
    stored = [value if isinstance(value, str) else int(value) for value in values]
    found = {function: set(map(function, stored)) for function in functions}
    return np.array([not own.bucket or own.bucket[1] in found[own.bucket[0]] for own in bounds])


def _numbers_like(constant: float) -> tuple[float, float]:
    """The range of the numbers that may compare as equal to it, or on its wrong side."""
    number = float(constant)
    if abs(number) >= EXACT_INTEGERS:  # the bounds have been rounded
        return float(np.nextafter(number, -np.inf)), float(np.nextafter(number, np.inf))
    if number.is_integer() or abs(number) >= 2**24:
        return number, number
    # float32's 0.1 equals 0.1.
    slack = 2 * (abs(number) * float(_SINGLE.eps) + float(_SINGLE.smallest_subnormal))
    return number - slack, number + slack


def _instants(constant: str, zone: str | None) -> tuple[float, float]:
    """As ``_numbers_like``, for a time that is read on this clock unless it has its own."""
    time = as_dates(constant)
    if time.tz is not None and zone is None:
        raise Refusal("it compares a time that has a zone with a column that has none.")
    try:
        count, offsets = microseconds(time), [0]
        if time.tz is None and zone not in (None, "UTC"):
            # Around a change of the clocks, a time has two instants or none.
            near = (pd.Timestamp(as_time(count + k * _DAY)).tz_convert(zone) for k in (-1, 1))
            offsets = [(own.utcoffset() or timedelta()) // MICROSECOND for own in near]
    except (OverflowError, ValueError, KeyError, NotImplementedError):
        raise Refusal("its year or its zone is unknown to Python.") from None
    last = count - min(offsets) + bool(time.nanosecond)
    return _numbers_like(count - max(offsets))[0], _numbers_like(last)[1]


def _is_date(text: str) -> bool:
    return bool(LOCAL_DATE.match(text.replace("T", " ")))


def _times_between(low: str | None, high: str | None) -> tuple[float | None, float | None]:
    """Of ISO dates that are stored as text. Those between the ends may have times and zones."""
    if low is None or high is None or not (ISO_DATE.match(low) and ISO_DATE.match(high)):
        return None, None
    try:
        first, last = (float(microseconds(date.fromisoformat(end[:10]))) for end in (low, high))
    except ValueError:
        return None, None
    return (first, last) if low == high and len(low) == 10 else (first - _DAY, last + 2 * _DAY)


def _spellings(constant: str) -> list[tuple[str, str]]:
    """The ranges of the texts that may be the same label."""
    name = level_name(constant)
    if is_numeral(name) and not name.lstrip("-").isalnum():  # a fraction may be a float32's
        return [("", LAST_CHARACTER)]
    if (found := _OTHER_SPELLING.search(name)) is None:
        return [(name, name)]
    start = name[: found.start()]
    if name.isascii():
        others = (name[: own.start()] for own in _OTHER_SPELLING.finditer(name))
        return [(name, name), *((f"{own}\u037e", f"{own}\u212b") for own in others)]
    start = re.split("[K;`]", start)[0]
    return [(start, start + LAST_CHARACTER)]
