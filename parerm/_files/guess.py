"""What a sample of each column says about its kind, and whether it holds codes or dates."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from parerm._columns import Kind
from parerm._files.cells import (
    FALSE,
    INTEGER,
    NUMERAL,
    TRUE,
    WITH_UNIT,
    Missing,
    Numerals,
    ambiguity,
    is_in,
    matching,
)
from parerm._files.layout import Column
from parerm._text import quoted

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


@dataclass(frozen=True)
class Guess:
    columns: dict[str, Column]
    numerals: Numerals
    irregular: frozenset[str]  # columns of numbers that pyarrow cannot convert by itself
    ambiguous: dict[str, str]
    missing_seen: list[str]  # the spellings of a missing value that were seen
    long_codes: frozenset[str]  # columns of whole numbers too long for int64, which are text


def guess(names: Sequence[str], cells: pa.Array, numerals: Numerals, missing: Missing) -> Guess:
    """`cells` holds the stripped sample, column after column, so that each test runs once."""
    n_rows = len(cells) // max(len(names), 1)

    def by_column(mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
        return mask.reshape(len(names), n_rows)

    def select(mask: NDArray[np.bool_]) -> pa.Array:
        return cells.filter(pa.array(mask.ravel()))

    present = by_column(~missing.among_numbers(cells))
    numeral = by_column(matching(cells, f"{NUMERAL}|{WITH_UNIT}")) & present
    integer = by_column(matching(cells, INTEGER))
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
            has_na = is_in(cells[j * n_rows : (j + 1) * n_rows], ["NA"]).any()
            doubt = _NA_AS_CODE if has_na and matching(values, "[A-Z]{2}").all() else None
        columns[name] = Column(kind, unsuitable=why_unsuitable(name, values, kind), doubt=doubt)

    is_number = np.array([c.kind == "number" for c in columns.values()], dtype=bool)[:, None]
    shows_mark = by_column(np.logical_or(*numerals.evidence(cells))).any(axis=1, keepdims=True)
    numerals = numerals.learned(select(is_number & shows_mark & present & ~integer))
    is_ambiguous = by_column(numerals.ambiguous(cells)) & is_number
    plain = by_column(matching(cells, f"[-+0-9eE{numerals.decimal or '.'}]*")) & ~is_ambiguous
    in_text = by_column(missing.among_text(cells))
    irregular = (is_number & present & ~plain).any(axis=1)
    ambiguous = {
        names[j]: ambiguity(cells[j * n_rows + int(is_ambiguous[j].argmax())].as_py())
        for j in np.flatnonzero(is_ambiguous.any(axis=1)).tolist()
    }
    missing_seen = set(select(in_text | (is_number & ~present)).unique().to_pylist()) - {""}
    irregular_names = frozenset(compress(names, irregular))
    return Guess(
        columns, numerals, irregular_names, ambiguous, sorted(missing_seen), frozenset(long_codes)
    )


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
    true, false = is_in(lower, TRUE), is_in(lower, FALSE)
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
