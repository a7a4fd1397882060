"""Cells of text into numbers, booleans and levels."""

import contextlib
import unicodedata
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from parerm._files.layout import EXACT_INTEGERS, option
from parerm._files.numerals import INTEGER, NUMERAL, WITH_UNIT, Numerals, matching
from parerm._text import quoted

_MISSING = ("NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "\\N")
# These can be levels of a factor, but among numbers and booleans they can only mean a gap.
_MISSING_NUMBER = ("None", "missing", "n.a.", "#NV", ".", "..", "?", "-", "--", "\u2013", "\u2014")
TRUE = ("true", "t", "wahr", "vrai", "verdadero")
FALSE = ("false", "f", "falsch", "faux", "falso")
PADDING = " \t\r\n\0\u00a0\u2009\u200b\u202f\u3000\ufeff"
_MOST_NUMERALS_IN_TEXT = 100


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


def _without(cells: pa.Array, gaps: NDArray[np.bool_]) -> pa.Array:
    return pc.if_else(pa.array(gaps), None, cells)


def _shown(cell: pa.Scalar) -> str:
    text = cell.as_py()
    return quoted(text if len(text) <= 60 else f"{text[:60]}...")


def _as_text(name: str) -> str:
    return f"{option('text', quoted(name))} to read the column as text"


def to_numbers(name: str, cells: pa.Array, numerals: Numerals, missing: Missing) -> pa.Array:
    cells = stripped(cells)
    gaps = missing.among_numbers(cells)
    cells = _without(cells, gaps)
    if numerals.decimal == "." or (numerals.decimal is None and numerals.trusts_point):
        with contextlib.suppress(pa.ArrowInvalid):
            return _cast(cells)
    numerals = numerals.learned(cells)
    ambiguous = numerals.ambiguous(cells)
    if ambiguous.any():
        position = int(ambiguous.argmax())
        raise BadCell(position, ambiguity(cells[position].as_py()))
    bad = ~(gaps | numerals.valid(cells))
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
    lower, gaps = pc.utf8_lower(levels), missing.among_numbers(levels)
    true = is_in(lower, (*TRUE, "yes", "1"))
    bad = ~(gaps | true | is_in(lower, (*FALSE, "no", "0")))
    if bad.any():
        position = int(bad[np.asarray(codes)].argmax())
        found = _shown(levels[codes[position].as_py()])
        raise BadCell(
            position,
            f"expected true or false, found {found}. Pass {option('na_values', found)} to treat "
            f"it as missing, or {_as_text(name)}.",
        )
    return _without(pa.array(true), gaps).take(codes)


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
