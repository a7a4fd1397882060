"""Cells of text into numbers, booleans and levels, and a column's kind from a sample of them.

Numbers may be written as 1234.5, 1,234.5, 1.234,5 or 1 234,5, and amounts as $5 or ($5).
"""

from __future__ import annotations

import contextlib
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from parerm._columns import Kind
from parerm._files.layout import EXACT_INTEGERS, Column, option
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
_TRUE = ("true", "t", "wahr", "vrai", "verdadero")
_FALSE = ("false", "f", "falsch", "faux", "falso")
_PADDING = " \t\r\n\0\u00a0\u2009\u200b\u202f\u3000\ufeff"
_MOST_NUMERALS_IN_TEXT = 100

_TIME = r"[0-9]{1,2}:[0-9]{2}(?::[0-9]{2}(?:[.,][0-9]+)?)? ?(?i:[ap]m|z|utc|[-+][0-9:]{2,5})?"
_MONTH = r"(?i:jan|feb|m[aä]r|apr|ma[iy]|jun|jul|aug|sep|o[ck]t|nov|de[cz])[a-z]*\.?"
_DAY = "|".join(
    [
        r"[12][0-9]{3}[-/.][01]?[0-9][-/.][0-3]?[0-9]",
        r"[0-3]?[0-9][-/.][0-3]?[0-9][-/.](?:[12][0-9])?[0-9]{2}",
        rf"[0-3]?[0-9]\.?[- ]?{_MONTH}[- ,]*[0-9]{{2,4}}",
        rf"{_MONTH} [0-3]?[0-9],? [0-9]{{4}}",
    ]
)
_DATE = f"(?:{_DAY})(?:(?:T|,? ){_TIME})?|{_TIME}"
_COMPACT_DATE = "(?:19|20)[0-9]{2}(?:0[1-9]|1[0-2])(?:[0-2][0-9]|3[01])"
_IDENTIFIER_NAME = re.compile(r"(?i:(?:^|[\W_])(?:id|uuid|rowid|rownames)$|^id[\W_])|[a-z]I[dD]$")
_DATE_NAME = re.compile(r"(?i:(?:^|[\W_])date(?:$|[\W_]))|[a-z]Date$")
_FEWEST_TO_JUDGE = 10
_MOST_MEASURED_LEVELS = 30

HOLDS_DATES = "it holds dates or times"
_NA_AS_CODE = (
    '"NA" is read as missing, but stands among two-letter codes. If it is one, as for Namibia, '
    "pass --no-default-na (default_na=False in Python); if not, --na-values NA (na_values=)."
)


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
_INTEGER = "[-+]?[0-9]+"
_CURRENCY = r"(?:US|[ACR])?\$|\p{Sc}"
_GAP = "[ \u00a0\u202f]*"
_BRACKETED = rf"\({_GAP}(?:{NUMERAL}){_GAP}\)"
_PRICE = (
    f"(?:{_CURRENCY}){_GAP}(?:{NUMERAL}|{_BRACKETED}|-)"
    f"|(?:{NUMERAL}|{_BRACKETED}|-){_GAP}(?:{_CURRENCY})"
)
_AMOUNT = rf"{_SIGN}(?:{_PRICE})|\((?:{_PRICE})\)|{_BRACKETED}|[0-9][0-9.,]*[.,][0-9]+-"
# Not read, as 5% may mean 5 or 0.05; but not levels of a factor either.
_WITH_UNIT = f"(?:{NUMERAL})(?:{_GAP}%|-)"
_ALL_BRACKETED = (
    "its numbers are all in brackets, and are read as negative. If they are labels, name the "
    f"column in {option('text')}."
)


@dataclass(frozen=True)
class Numerals:
    decimal: str | None  # None: no cell has shown it yet
    thousands: str | None  # None: any of the usual marks
    trusts_point: bool  # whether 1.234, with nothing else to go by, is a fraction
    is_fixed: bool = False  # by the format, which then takes no option for the marks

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
        return _is_in(cells, self.in_text)

    def among_numbers(self, cells: pa.Array) -> NDArray[np.bool_]:
        return _is_in(pc.utf8_lower(cells), [cell.lower() for cell in self.in_numbers])


def _is_in(cells: pa.Array, spellings: list[str] | tuple[str, ...]) -> NDArray[np.bool_]:
    return np.asarray(pc.is_in(cells, pa.array(spellings, pa.string())))


def stripped(cells: pa.Array) -> pa.Array:
    return pc.utf8_trim(cells, _PADDING)


def normalized(text: str) -> str:
    """One spelling for text that looks the same: macOS stores accents apart from their letters."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", text).replace("\u00a0", " ")
    return text.strip(_PADDING)


def _without(cells: pa.Array, is_missing: NDArray[np.bool_]) -> pa.Array:
    return pc.if_else(pa.array(is_missing), None, cells)


def _shown(cell: pa.Scalar) -> str:
    text = cell.as_py()
    return quoted(text if len(text) <= 60 else f"{text[:60]}...")


def _as_text(name: str) -> str:
    return f"{option('text', quoted(name))} to read the column as text"


def are_numbers(cells: Sequence[str]) -> NDArray[np.bool_]:
    """Whether each is written as one, perhaps with a currency or a per cent sign."""
    bare, _ = _bare_amounts(pa.array(cells, pa.string()), None)
    return matching(bare, f"{NUMERAL}|{_WITH_UNIT}")


def _bare_amounts(cells: pa.Array, decimal: str | None) -> tuple[pa.Array, pa.Array | None]:
    """With -5 for ($5) or 5.00-, and 0 for an accountant's $ -. Then each cell's currency."""
    if not pc.match_substring_regex(cells, r"[(\p{Sc}]|[0-9]-$").true_count:
        return cells, None
    is_amount, bare = pa.array(matching(cells, _AMOUNT)), cells
    steps = [
        (f"{_GAP}(?:{_CURRENCY}){_GAP}", ""),
        ("^-$", "0"),
        ("^(.+)-$", r"-\1"),
        (rf"^\({_GAP}(.*?){_GAP}\)$", r"-\1"),
    ]
    if decimal is None:  # $1,234 is no fraction, though 1,234 € may be
        steps.insert(0, (rf"^([-(]?[$£¥₹]{_GAP}[-(]?[0-9]{{1,3}},[0-9]{{3}})(\)?)$", r"\1.\2"))
    for pattern, replacement in steps:
        bare = pc.replace_substring_regex(bare, pattern, replacement)
    signs = pc.struct_field(pc.extract_regex(cells, f"(?P<sign>{_CURRENCY})"), "sign")
    return pc.if_else(is_amount, bare, cells), pc.if_else(is_amount, signs, None)


def to_numbers(
    name: str, cells: pa.Array, numerals: Numerals, missing: Missing, currency: str | None
) -> pa.Array:
    cells = stripped(cells)
    is_missing = missing.among_numbers(cells)
    cells = _without(cells, is_missing)
    if numerals.decimal == "." or (numerals.decimal is None and numerals.trusts_point):
        with contextlib.suppress(pa.ArrowInvalid):
            return _cast(name, cells)
    written, (cells, signs) = cells, _bare_amounts(cells, numerals.decimal)
    if (
        signs is not None
        and (row := pc.index(pc.not_equal(signs, currency or ""), True).as_py()) >= 0
    ):
        others = f"in {currency}" if currency else "plain numbers"
        raise BadCell(
            row,
            f"found {_shown(written[row])}, but other amounts are {others}. Write them all in one "
            f"currency, or pass {_as_text(name)}.",
        )
    numerals = numerals.learned(cells)
    ambiguous = numerals.ambiguous(cells)
    if ambiguous.any():
        position = int(ambiguous.argmax())
        raise BadCell(position, _ambiguity(cells[position].as_py()))
    bad = ~(is_missing | numerals.valid(cells))
    if bad.any():
        position = int(bad.argmax())
        raise BadCell(position, _why_no_number(name, written[position : position + 1], numerals))
    return _cast(name, numerals.plain(cells))


def _cast(name: str, cells: pa.Array) -> pa.Array:
    floats = cells.cast(pa.float64())
    if not (may_have_lost_digits(floats) and matching(cells.drop_null(), _INTEGER).all()):
        return floats
    with contextlib.suppress(pa.ArrowInvalid):
        return pc.utf8_ltrim(cells, "+").cast(pa.int64())
    row = int(np.nanargmax(np.abs(floats.to_numpy(zero_copy_only=False))))
    raise BadCell(
        row,
        f"found {_shown(cells[row])}, and different integers above 2**63 would be rounded to the "
        f"same number. If they are identifiers, pass {_as_text(name)}. If they are amounts, end "
        "them in .0.",
    )


def may_have_lost_digits(numbers: pa.Array) -> bool:
    if numbers.type != pa.float64():
        return False
    values = numbers.to_numpy(zero_copy_only=False)
    size = max(np.fmax.reduce(values, initial=0), -np.fmin.reduce(values, initial=0))
    return bool(EXACT_INTEGERS <= size <= 2.0**64)


def _ambiguity(cell: str) -> str:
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
    if matching(cell, f"{NUMERAL}|{_AMOUNT}")[0]:
        if numerals.is_fixed:
            return f"{found}, which is text. Store it as a number, or pass {_as_text(name)}."
        return (
            f"{found}, but the decimal mark here is {quoted(numerals.decimal or '.')}. Write all "
            f"numbers one way, set {option('decimal')} and {option('thousands')}, or pass "
            f"{_as_text(name)}."
        )
    if matching(cell, _WITH_UNIT)[0]:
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
    true = _is_in(lower, (*_TRUE, "yes", "1"))
    bad = ~(is_missing | true | _is_in(lower, (*_FALSE, "no", "0")))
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


def refuse_levels(column: pa.DictionaryArray, levels: Sequence[str], why: str) -> None:
    if (is_bad := _is_in(column.dictionary, tuple(levels))).any():
        code = int(is_bad.argmax())
        found = _shown(column.dictionary[code])
        raise BadCell(
            pc.index(column.indices, code).as_py(),
            f"found {found}, so {why}. Mend it, or pass {option('na_values', found)} to treat it "
            "as missing.",
        )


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


@dataclass(frozen=True)
class Guess:
    columns: dict[str, Column]
    numerals: Numerals
    irregular: frozenset[str]  # columns of numbers that pyarrow cannot convert by itself
    ambiguous: dict[str, str]
    missing_seen: list[str]  # the spellings of a missing value that were seen
    long_codes: frozenset[str]  # columns of whole numbers too long for int64, which are text
    currencies: dict[str, str]


def guess_columns(
    names: Sequence[str], cells: pa.Array, numerals: Numerals, missing: Missing
) -> Guess:
    """`cells` holds the stripped sample, column after column, so that each test runs once."""
    n_rows = len(cells) // max(len(names), 1)

    def by_column(mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
        return mask.reshape(len(names), n_rows)

    def select(mask: NDArray[np.bool_]) -> pa.Array:
        return cells.filter(pa.array(mask.ravel()))

    present = by_column(~missing.among_numbers(cells))
    written, (cells, signs) = cells, _bare_amounts(cells, numerals.decimal)
    is_amount = by_column(np.asarray(pc.not_equal(written, cells)))
    numeral = by_column(matching(cells, f"{NUMERAL}|{_WITH_UNIT}")) & present
    integer = by_column(matching(cells, _INTEGER))
    columns, long_codes = {}, set()
    for j, name in enumerate(names):
        is_whole = integer[j][present[j]].all()
        if not is_whole and numeral[j][present[j]].all():
            columns[name] = Column("number")
            continue
        values = cells[j * n_rows : (j + 1) * n_rows].filter(pa.array(present[j]))
        kind = _kind(values, numeral[j][present[j]], bool(is_whole))
        doubt = None
        if kind == "text" and is_whole:
            long_codes.add(name)
        elif kind == "text" and "NA" in missing.in_text and "NA" not in missing.extra:
            has_na = _is_in(cells[j * n_rows : (j + 1) * n_rows], ["NA"]).any()
            doubt = _NA_AS_CODE if has_na and matching(values, "[A-Z]{2}").all() else None
        columns[name] = Column(kind, unsuitable=why_unsuitable(name, values, kind), doubt=doubt)
        if kind == "date":
            columns[name] = _with_clock(columns[name], values)

    is_number = np.array([c.kind == "number" for c in columns.values()], dtype=bool)[:, None]
    shows_mark = by_column(np.logical_or(*numerals.evidence(cells))).any(axis=1, keepdims=True)
    numerals = numerals.learned(select(is_number & shows_mark & present & ~integer))
    is_ambiguous = by_column(numerals.ambiguous(cells)) & is_number
    plain = by_column(matching(cells, f"[-+0-9eE{numerals.decimal or '.'}]*")) & ~is_ambiguous
    in_text = by_column(missing.among_text(cells))
    irregular = (is_number & present & (is_amount | ~plain)).any(axis=1)
    currencies = {}
    for j in np.flatnonzero((is_number & is_amount).any(axis=1)).tolist():
        assert signs is not None
        if own := Counter(signs[j * n_rows : (j + 1) * n_rows].drop_null().to_pylist()):
            currencies[names[j]] = own.most_common(1)[0][0]
            amounts = cells[j * n_rows : (j + 1) * n_rows]
            # Most who write euros set thousands apart by a point.
            doubtful = amounts.filter(pa.array(matching(amounts, _AMBIGUOUS.format("."))))
            if "€" in own and numerals.decimal is None and len(doubtful):
                problem = _ambiguity(doubtful[0].as_py())
                columns[names[j]] = replace(columns[names[j]], problem=problem)
        elif is_amount[j][present[j]].all():
            columns[names[j]] = replace(columns[names[j]], doubt=_ALL_BRACKETED)
    ambiguous = {
        names[j]: _ambiguity(cells[j * n_rows + int(is_ambiguous[j].argmax())].as_py())
        for j in np.flatnonzero(is_ambiguous.any(axis=1)).tolist()
    }
    missing_seen = set(select(in_text | (is_number & ~present)).unique().to_pylist()) - {""}
    irregular_names = frozenset(compress(names, irregular))
    return Guess(
        columns,
        numerals,
        irregular_names,
        ambiguous,
        sorted(missing_seen),
        frozenset(long_codes),
        currencies,
    )


def _with_clock(column: Column, dates: pa.Array) -> Column:
    if matching(dates, "[0-9]{4}-[0-9]{2}-[0-9]{2}(?:[T ][0-9]{2}:[-+:.0-9 ZUTC]+)?").mean() < 0.5:
        return replace(column, local_date=dates[0].as_py())
    has_offsets = matching(dates, ".{16,}(?:Z|UTC|[-+][0-9:]+)").any()
    return replace(column, zone="UTC") if has_offsets else column


def _kind(values: pa.Array, is_numeral: NDArray[np.bool_], is_whole: bool) -> Kind | None:
    if len(values) == 0:
        return None
    if is_whole:
        lengths = np.asarray(pc.utf8_length(values))
        if np.median(lengths) < 18:
            return "number"
        is_past_int64 = lengths.max() > 20 or any(abs(int(v)) >= 2**63 for v in values.to_pylist())
        return "text" if is_past_int64 else "number"
    numbers = pc.count_distinct(values.filter(pa.array(is_numeral))).as_py()
    words = values.filter(pa.array(~is_numeral))
    lower = pc.utf8_lower(words)
    true, false = _is_in(lower, _TRUE), _is_in(lower, _FALSE)
    # Alone, T and F may be any code; true and false are booleans even beside a stray word.
    spelled_out = np.asarray(pc.utf8_length(lower)) > 1
    if 2 * ((true | false) & spelled_out).sum() > len(values) and (
        pc.count_distinct(lower).as_py() <= 3
    ):
        return "boolean"
    if true.any() and false.any() and true.sum() + false.sum() == len(values):
        return "boolean"
    if numbers >= pc.count_distinct(words).as_py() or is_numeral.mean() > 0.9:
        return "number"
    return "date" if matching(values, _DATE).mean() > 0.5 else "text"


def why_unsuitable(name: str, values: pa.Array, kind: Kind | None) -> str | None:
    """`values` is a sample of text or whole numbers, as strings, with none missing."""
    if len(values) == 0 or kind == "boolean":
        return None
    if kind == "number":
        if _IDENTIFIER_NAME.search(name):
            return "its name and its whole numbers suggest an identifier"
        lengths = np.asarray(pc.utf8_length(values))
        if (lengths == 8).all() and matching(values, _COMPACT_DATE).all():
            return "its numbers look like dates, such as 20240131"
        if _DATE_NAME.search(name) and matching(values, "[2-5][0-9]{4}").all():
            return "its name and its numbers suggest a spreadsheet's dates"
        if lengths.min() > 4 and matching(values, "0[0-9]+").any():
            return "its numbers have leading zeros, as codes do"
        return None
    if kind == "date" or matching(values, _DATE).all():
        return HOLDS_DATES
    levels = values.unique()
    if (
        len(levels) > _MOST_MEASURED_LEVELS
        and matching(levels, rf"(?:{NUMERAL}) [^0-9]{{1,8}}").all()
    ):
        return f"it holds numbers with a unit, such as {quoted(levels[0].as_py())}"
    if len(values) >= _FEWEST_TO_JUDGE and len(levels) >= 0.9 * len(values):
        return "nearly every row has its own value, as with an identifier"
    return None
