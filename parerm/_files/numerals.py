"""Numbers as people write them: 1234.5, 1,234.5, 1.234,5 or 1 234,5."""

from __future__ import annotations

import re
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

_SPACES = " '\u00a0\u2009\u202f\u2019"
_MINUS = "\u2212"
_SIGN = f"[-+{_MINUS}]?"
_OTHER_MARK = {".": ",", ",": "."}
_AMBIGUOUS = _SIGN + "[1-9][0-9]{{0,2}}[{}][0-9]{{3}}"
_MOST_AMBIGUOUS_PER_CELL = 4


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
