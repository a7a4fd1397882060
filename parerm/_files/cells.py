"""Cells of text into numbers, booleans and levels.

Numbers may be written as 1234.5, 1,234.5, 1.234,5 or 1 234,5.
"""

from __future__ import annotations

import contextlib
import re
import unicodedata
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from parerm._files.layout import EXACT_INTEGERS, option
from parerm._text import quoted

_SPACES = " '\u00a0\u2009\u202f\u2019"
_MINUS = "\u2212"
_SIGN = f"[-+{_MINUS}]?"
_OTHER_MARK = {".": ",", ",": "."}
_AMBIGUOUS = _SIGN + "[1-9][0-9]{{0,2}}[{}][0-9]{{3}}"
_MOST_AMBIGUOUS_PER_CELL = 4

_MISSING = ("NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "\\N")
# These can be levels of a factor, but among numbers and booleans they must mean missing.
_MISSING_NUMBER = ("None", "missing", "n.a.", "#NV", ".", "..", "?", "-", "--", "\u2013", "\u2014")
TRUE = ("true", "t", "wahr", "vrai", "verdadero")
FALSE = ("false", "f", "falsch", "faux", "falso")
PADDING = " \t\r\n\0\u00a0\u2009\u200b\u202f\u3000\ufeff"
_MOST_NUMERALS_IN_TEXT = 100


def matching(cells: pa.Array, pattern: str) -> NDArray[np.bool_]:
    """The cells that match in full. Arrow's engine takes linear time and releases the GIL."""
    return np.asarray(pc.match_substring_regex(cells, f"^(?:{pattern})$").fill_null(False))


def _pattern(decimal: str, thousands: str | None) -> str:
    plain = rf"(?:[0-9]+[{decimal}]?[0-9]*|[{decimal}][0-9]+)(?:[eE][-+]?[0-9]+)?"
    forms = [plain, "(?i:inf|infinity|nan)"]
    for mark in _OTHER_MARK[decimal] + _SPACES if thousands is None else thousands:
        mark = re.escape(mark) if mark.isascii() and mark != " " else mark
        groups = f"[1-9][0-9]{{0,2}}(?:{mark}[0-9]{{3}})+"
        if mark == ",":
            groups += "|[1-9][0-9]?(?:,[0-9]{2})+,[0-9]{3}"  # lakhs and crores
        forms.append(f"(?:{groups})(?:[{decimal}][0-9]*)?")
    return f"{_SIGN}(?:{'|'.join(forms)})"


NUMERAL = f"{_pattern('.', None)}|{_pattern(',', None)}"
INTEGER = "[-+]?[0-9]+"
# Not read, as 5% may mean 5 or 0.05 and currencies may be mixed; but not levels of a factor either.
WITH_UNIT = (
    f"{_SIGN}[$€£¥₹][ \u00a0]?(?:{NUMERAL})|(?:{NUMERAL})[ \u00a0]?[%$€£¥₹]"
    rf"|\([$€£¥₹]?(?:{NUMERAL})\)|(?:{NUMERAL})-"
)


@dataclass(frozen=True)
class Numerals:
    decimal: str | None  # None: no cell has shown it yet
    thousands: str | None  # None: any of the usual marks
    trusts_point: bool  # whether 1.234, with nothing else to go by, is a fraction

    def evidence(self, cells: pa.Array) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """The cells that are numbers only with a decimal point, and only with a decimal comma."""
        point = matching(cells, _pattern(".", self.thousands))
        comma = matching(cells, _pattern(",", self.thousands))
        return point & ~comma, comma & ~point

    def learned(self, cells: pa.Array) -> Numerals:
        """With the decimal mark that most of these cells show, if any does."""
        if self.decimal is not None:
            return self
        point, comma = (int(shows.sum()) for shows in self.evidence(cells))
        decimal = "," if comma > point else "."
        # One mistyped 1,75 must not turn a column of 1.752 and 1.803 into thousands.
        n_ambiguous = matching(cells, _AMBIGUOUS.format(_OTHER_MARK[decimal])).sum()
        is_shown = max(point, comma) > n_ambiguous / _MOST_AMBIGUOUS_PER_CELL
        return Numerals(decimal if is_shown else None, self.thousands, self.trusts_point)

    def ambiguous(self, cells: pa.Array) -> NDArray[np.bool_]:
        if self.decimal is not None:
            return np.zeros(len(cells), dtype=bool)
        return matching(cells, _AMBIGUOUS.format("," if self.trusts_point else ",."))

    def valid(self, cells: pa.Array) -> NDArray[np.bool_]:
        return matching(cells, _pattern(self.decimal or ".", self.thousands))

    def plain(self, cells: pa.Array) -> pa.Array:
        """Valid cells in the form that Arrow casts."""
        decimal = self.decimal or "."
        marks = _OTHER_MARK[decimal] + _SPACES if self.thousands is None else self.thousands
        is_ascii = pc.all(pc.string_is_ascii(cells)).as_py()
        for old, new in (*((mark, "") for mark in marks), (",", "."), (_MINUS, "-")):
            if old.isascii() or not is_ascii:
                cells = pc.replace_substring(cells, old, new)
        return pc.utf8_ltrim(cells, "+")


class BadCell(Exception):
    """A cell that cannot be read. The caller adds its file and row to the message."""

    def __init__(self, position: int, problem: str) -> None:
        super().__init__(problem)
        self.position = position
        self.problem = problem


@dataclass(frozen=True)
class Missing:
    """The spellings of a missing value."""

    extra: tuple[str, ...]
    defaults: bool

    @cached_property
    def in_text(self) -> list[str]:
        return ["", *(cell.strip() for cell in self.extra), *(_MISSING if self.defaults else ())]

    @cached_property
    def in_numbers(self) -> list[str]:
        return [*self.in_text, *(_MISSING_NUMBER if self.defaults else ())]

    def codes(self, decimal: str | None) -> list[float]:
        """Those that are numbers, so that -999 matches -999.0 too."""
        codes = []
        for cell in self.extra:
            with contextlib.suppress(ValueError):
                codes.append(float(cell.replace(decimal or ".", ".")))
        return codes

    def among_text(self, cells: pa.Array) -> NDArray[np.bool_]:
        return is_in(cells, self.in_text)

    def among_numbers(self, cells: pa.Array) -> NDArray[np.bool_]:
        return is_in(pc.utf8_lower(cells), [cell.lower() for cell in self.in_numbers])


def is_in(cells: pa.Array, spellings: list[str] | tuple[str, ...]) -> NDArray[np.bool_]:
    return np.asarray(pc.is_in(cells, pa.array(spellings, pa.string())))


def stripped(cells: pa.Array) -> pa.Array:
    return pc.utf8_trim(cells, PADDING)


def normalized(text: str) -> str:
    """One spelling for text that looks the same: macOS stores accents apart from their letters."""
    return unicodedata.normalize("NFC", text).replace("\u00a0", " ").strip(PADDING)


def _without(cells: pa.Array, is_missing: NDArray[np.bool_]) -> pa.Array:
    return pc.if_else(pa.array(is_missing), None, cells)


def _shown(cell: pa.Scalar) -> str:
    text = cell.as_py()
    return quoted(text if len(text) <= 60 else f"{text[:60]}...")


def _as_text(name: str) -> str:
    return f"{option('text', quoted(name))} to read the column as text"


def to_numbers(name: str, cells: pa.Array, numerals: Numerals, missing: Missing) -> pa.Array:
    cells = stripped(cells)
    is_missing = missing.among_numbers(cells)
    cells = _without(cells, is_missing)
    if numerals.decimal == "." or (numerals.decimal is None and numerals.trusts_point):
        with contextlib.suppress(pa.ArrowInvalid):
            return _cast(cells)
    numerals = numerals.learned(cells)
    ambiguous = numerals.ambiguous(cells)
    if ambiguous.any():
        position = int(ambiguous.argmax())
        raise BadCell(position, ambiguity(cells[position].as_py()))
    bad = ~(is_missing | numerals.valid(cells))
    if bad.any():
        position = int(bad.argmax())
        raise BadCell(position, _why_no_number(name, cells[position : position + 1], numerals))
    return _cast(numerals.plain(cells))


def _cast(cells: pa.Array) -> pa.Array:
    floats = cells.cast(pa.float64())
    if may_have_lost_digits(floats) and matching(cells.drop_null(), INTEGER).all():
        with contextlib.suppress(pa.ArrowInvalid):
            return pc.utf8_ltrim(cells, "+").cast(pa.int64())
    return floats


def may_have_lost_digits(numbers: pa.Array) -> bool:
    if numbers.type != pa.float64():
        return False
    values = numbers.to_numpy(zero_copy_only=False)
    size = max(np.fmax.reduce(values, initial=0), -np.fmin.reduce(values, initial=0))
    return bool(EXACT_INTEGERS <= size <= 2.0**63)


def ambiguity(cell: str) -> str:
    mark = "," if "," in cell else "."
    return (
        f"{quoted(cell)} may be {cell.replace(mark, '')} or a fraction. Pass "
        f"{option('decimal', quoted(mark))} if it is a fraction, else "
        f"{option('thousands', quoted(mark))}."
    )


def _why_no_number(name: str, cell: pa.Array, numerals: Numerals) -> str:
    found = f"expected a number, found {_shown(cell[0])}"
    if cell[0].as_py() == name:
        return f"{found}: the header again. Remove that row, or give the joined files one by one."
    if matching(cell, NUMERAL)[0]:
        return (
            f"{found}, but the decimal mark here is {quoted(numerals.decimal or '.')}. Write all "
            f"numbers one way, set {option('decimal')} and {option('thousands')}, or pass "
            f"{_as_text(name)}."
        )
    if matching(cell, WITH_UNIT)[0]:
        return f"{found}. Save the column as plain numbers, or pass {_as_text(name)}."
    return (
        f"{found}. Pass {option('na_values', _shown(cell[0]))} to treat it as missing, or "
        f"{_as_text(name)}."
    )


def narrowed(numbers: pa.Array, codes: list[float]) -> pa.Array:
    """With missing-value codes blanked, and as integers if every value is one."""
    values: NDArray[Any] = numbers.to_numpy(zero_copy_only=False)
    if codes:
        numbers = _without(numbers, np.isin(values, codes))
    if numbers.type == pa.int64() or numbers.null_count:
        return numbers
    for part in (values[:16], values):  # most columns of fractions show it at once
        if not ((np.abs(part) < EXACT_INTEGERS) & (part == np.rint(part))).all():
            return numbers
    return pa.array(values.astype(np.int64))


def to_booleans(name: str, levels: pa.Array, codes: pa.Array, missing: Missing) -> pa.Array:
    levels = stripped(levels)
    lower, is_missing = pc.utf8_lower(levels), missing.among_numbers(levels)
    true = is_in(lower, (*TRUE, "yes", "1"))
    bad = ~(is_missing | true | is_in(lower, (*FALSE, "no", "0")))
    if bad.any():
        position = int(bad[np.asarray(codes)].argmax())
        found = _shown(levels[codes[position].as_py()])
        raise BadCell(
            position,
            f"expected true or false, found {found}. Pass {option('na_values', found)} to treat "
            f"it as missing, or {_as_text(name)}.",
        )
    return _without(pa.array(true), is_missing).take(codes)


def to_levels(levels: pa.Array, codes: pa.Array, missing: Missing) -> pa.DictionaryArray:
    levels = stripped(levels)
    if (is_ascii := pc.string_is_ascii(levels)).false_count:
        others = [normalized(level) for level in levels.filter(pc.invert(is_ascii)).to_pylist()]
        levels = pc.replace_with_mask(levels, pc.invert(is_ascii), pa.array(others))
    merged = _without(levels, missing.among_text(levels)).dictionary_encode()
    return pa.DictionaryArray.from_arrays(merged.indices.take(codes), merged.dictionary)


def refuse_numbers_as_levels(name: str, column: pa.DictionaryArray) -> None:
    """Catch a column of numbers that passed for text, since its sample held only a stray word."""
    levels = column.dictionary
    if len(levels) <= _MOST_NUMERALS_IN_TEXT:
        return
    is_numeral = matching(levels, NUMERAL)
    if 0.9 < is_numeral.mean() < 1:
        word = int(is_numeral.argmin())
        position = pc.index(column.indices, word).as_py()
        problem = _why_no_number(name, levels[word : word + 1], Numerals(None, None, True))
        raise BadCell(position, problem)
    if is_numeral.all():
        raise BadCell(
            pc.index(column.indices, 0).as_py(),
            f"the column holds numbers here and words elsewhere. Pass those words to "
            f"{option('na_values')} to treat them as missing, or {_as_text(name)}.",
        )
