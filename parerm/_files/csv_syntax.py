"""Where the rows and cells of delimited text begin and end.

The grammar is pyarrow's: a quote opens only at the start of a cell, and is doubled inside one.
Spaces may come before the opening quote too, once `tidied` has removed them for pyarrow.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from parerm._files.cells import matching

MAX_ROW_BYTES = 8 << 20
MAX_QUOTED_BYTES = 1 << 20  # binds only on a cell with line ends, at the border of two pieces

_END = rb"(?:\r\n|\r|\n|\Z)"


@dataclass(frozen=True)
class Syntax:
    """A delimiter (a space stands for any run of spaces and tabs) and a quote (empty for none).

    A row of bare delimiters is a blank line, unless ``bare_row`` is there to stand in for it.
    """

    delimiter: bytes
    quote: bytes = b'"'
    bare_row: bytes = b""

    def _pattern(self, template: bytes) -> bytes:
        """D stands for the delimiter, Q for the quote and P for padding."""
        parts = {
            b"D": rb"\x%02x" % self.delimiter[0],
            b"Q": rb"\x%02x" % (self.quote or b"\x01")[0],  # for none, a byte that text lacks
            b"P": b"" if self.delimiter == b" " else b" *",
        }
        return re.sub(rb"[DQP]", lambda letter: parts[letter[0]], template)

    @cached_property
    def _cell(self) -> re.Pattern[bytes]:
        return re.compile(self._pattern(rb"(?:PQ((?:[^Q]++|QQ)*+)(?:Q|\Z))?+([^D\r\n]*+)"))

    @cached_property
    def _row(self) -> re.Pattern[bytes]:
        cell = rb"(?:PQ(?:[^Q]++|QQ)*+(?:Q|\Z))?+[^D\r\n]*+"
        return re.compile(self._pattern(rb"%s(?:D%s)*+" % (cell, cell)) + _END)

    @cached_property
    def _blank(self) -> re.Pattern[bytes]:
        # A lone "" is how a missing value is written in a file of one column.
        return re.compile(self._pattern(rb"(?:D(?:QQ)?|QQ(?=D)|[ \t\x1a])*+") + _END)

    def rows(self, data: bytes) -> Iterator[tuple[int, bytes]]:
        """The offset and the bytes of each row that is not blank."""
        for row in self._row.finditer(data):
            if not self._blank.fullmatch(row[0]):
                yield row.start(), row[0]
            elif self.bare_row and self.delimiter in row[0]:
                yield row.start(), self.bare_row

    def cells(self, row: bytes) -> list[bytes]:
        row = self._tidied_row(row).rstrip(b"\r\n")
        if not self.has_quotes(row):
            return row.split(self.delimiter)
        cells, position = [], 0
        while position <= len(row) and (cell := self._cell.match(row, position)):
            cells.append((cell[1] or b"").replace(2 * self.quote, self.quote) + cell[2])
            position = cell.end() + 1
        return cells

    def has_quotes(self, data: bytes) -> bool:
        return bool(self.quote) and self.quote in data

    def has_blank_row(self, data: bytes) -> bool:
        """Whether a line holds only delimiters and spaces. pyarrow skips only empty lines."""
        line = rb"(?![\r\n]|\Z)" + self._blank.pattern
        return bool(re.match(line, data) or re.search(line_end(data) + line, data))

    def is_padded(self, data: bytes) -> bool:
        """Whether pyarrow needs the rows tidied."""
        padded_quote = self._pattern(rb"(?:^|[D\n]) +Q")
        return self.delimiter == b" " or bool(
            self.has_quotes(data) and re.search(padded_quote, data)
        )

    def pads_quote(self, cells: pa.Array) -> bool:
        """Whether pyarrow has left the quotes on one of these cells."""
        return bool(matching(cells, self._pattern(rb" +Q(?s:.*)").decode()).any())

    def tidied(self, data: bytes) -> bytes:
        """The rows without blank ones, and without padding that hides a quote."""
        return b"".join(self._tidied_row(row) for _, row in self.rows(data))

    @cached_property
    def _padding(self) -> re.Pattern[bytes]:
        quoted = rb"Q(?:[^Q]++|QQ)*+Q"
        if self.delimiter == b" ":
            return re.compile(self._pattern(rb"((?<![^ ])%s)|^ +| +(?=[ \r\n]|\Z)" % quoted))
        return re.compile(self._pattern(rb"(?<![^D]) *+(%s)" % quoted))

    @cached_property
    def _tabs(self) -> re.Pattern[bytes]:
        return re.compile(self._pattern(rb"((?<![^ \t])Q(?:[^Q]++|QQ)*+Q)|\t"))

    def _tidied_row(self, row: bytes) -> bytes:
        if self.delimiter == b" " and b"\t" in row:
            row = self._tabs.sub(lambda found: found[1] or b" ", row)
        if self.delimiter == b" " or (self.quote and b" " + self.quote in row):
            return self._padding.sub(rb"\1", row)
        return row

    def first_row_start(self, data: bytes) -> int | None:
        """The start of a row in bytes that begin anywhere, perhaps inside a quoted cell.

        An odd run of quotes after an ordinary character cannot open a cell, so what follows it is
        outside quotes; before an ordinary character, it cannot close one. With neither in reach,
        the end of the reach is taken to be outside quotes. If that is wrong, the rows before the
        border end in an open quote, which `unclosed_quote` catches.
        """
        position = 0
        if self.quote and data.find(self.quote, 0, MAX_QUOTED_BYTES) >= 0:
            closing = re.compile(self._pattern(rb"[^DQ\r\n ]PQ(?:QQ)*+(?!Q)"))
            opening = re.compile(self._pattern(rb"[D\r\n](?=PQ(?:QQ)*+P[^DQ\r\n ])"))
            if found := closing.search(data, 0, MAX_QUOTED_BYTES):
                position = found.end()
            elif found := opening.search(data, 0, MAX_QUOTED_BYTES):
                return self._row_end(data, found.end())
            elif data.count(self.quote, 0, MAX_QUOTED_BYTES) % 2:
                position = data.rfind(self.quote, 0, MAX_QUOTED_BYTES) + 1
        if (cell_end := re.compile(self._pattern(rb"[D\r\n]")).search(data, position)) is None:
            return None
        return self._row_end(data, cell_end.start())

    def _row_end(self, data: bytes, cell_start: int) -> int | None:
        row = self._row.match(data, cell_start)
        return row.end() if row and row.end() < len(data) else None

    def unclosed_quote(self, data: bytes, n_rows: int) -> int | None:
        """The offset of a row whose stray quote would swallow the rows after it."""
        if not self.has_quotes(data):
            return None
        newline = line_end(data)
        last_line = data.rfind(newline, 0, len(data) - 1) + 1
        one_line_each = count_byte(data, newline) + (not data.endswith(newline)) == n_rows
        start = last_line if one_line_each else 0
        cell = rb"P(?:Q(?:[^Q]|QQ)*Q *|Q(?:[^Q\r\n]|QQ)*Q[^DQ\r\n][^D\r\n]*|[^DQ\r\n ][^D\r\n]*|)"
        if self.delimiter == b" ":
            cell = cell.replace(b"Q *", b"Q")
        well_formed = self._pattern(rb"(?:%s[D\r\n])*%s" % (cell, cell)).decode()
        if matching(pa.array([data[start:]], pa.large_binary()), well_formed)[0]:
            return None
        offsets, rows = zip(*self.rows(data[start:]), strict=True)
        return start + int(
            offsets[matching(pa.array(rows, pa.large_binary()), well_formed).argmin()]
        )


def line_end(data: bytes) -> bytes:
    return b"\n" if b"\n" in data or b"\r" not in data else b"\r"


def count_byte(data: bytes, byte: bytes) -> int:
    """As `bytes.count`, but several times faster and without the GIL."""
    values, step = np.frombuffer(data, np.uint8), 1 << 18
    return sum(
        int(np.count_nonzero(values[i : i + step] == byte[0])) for i in range(0, len(data), step)
    )
