"""Delimited text as rows and cells, and as blocks of whole rows that can be read in parallel.

The grammar is pyarrow's: a quote opens only at the start of a cell, and is doubled inside one.
Spaces may come before the opening quote too, once `tidied` has removed them for pyarrow.

A gzip file cannot be unpacked from the middle. So each process keeps the decompressor's state, of
about 40 KB, at each border that it passes, and goes on from the nearest.
"""

import re
import threading
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import IO, Any, Self

import numpy as np
import pyarrow as pa

from parerm._files.cells import matching
from parerm._files.encoding import Encoding
from parerm._files.file_source import FileSource
from parerm._files.layout import option

MAX_ROW_BYTES = 8 << 20
MAX_QUOTED_BYTES = 1 << 20  # binds only on a cell with line ends, at the border of two pieces

_END = rb"(?:\r\n|\r|\n|\Z)"

NO_QUOTES = option("quote", '"none"')
_STREAM_BYTES = 16 << 20
_REACH = MAX_QUOTED_BYTES + MAX_ROW_BYTES

_FEED_BYTES = 1 << 18
_GZIP = 16 + zlib.MAX_WBITS
_FILES_REMEMBERED = 16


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


@dataclass(frozen=True)
class Block:
    offset: int  # in the decompressed file, as `Encoding.chunks` gives it
    data: bytes
    is_last: bool


def can_split(source: FileSource, encoding: Encoding) -> bool:
    return source.compression is None and source.sheet is None and encoding.is_bytewise


def row_too_long(source: FileSource) -> ValueError:
    return source.error(
        f"a row is longer than the limit of {MAX_ROW_BYTES >> 20} MB. Check that it is delimited "
        f"text. If a quote is never closed, mend it or pass {NO_QUOTES}."
    )


def _row_start(source: FileSource, file: IO[bytes], syntax: Syntax, offset: int) -> int:
    def ahead(reach: int) -> bytes:
        file.seek(offset)
        return file.read(reach)

    return offset + _to_row_start(source, syntax, ahead)[0]


def _to_row_start(
    source: FileSource, syntax: Syntax, ahead: Callable[[int], bytes]
) -> tuple[int, bool]:
    """The bytes from a border to the start of a row, and whether that is the file's end.

    The pieces on both sides find the same one. ``ahead`` gives some bytes from the border on.
    """
    for reach in (MAX_QUOTED_BYTES + (1 << 16), _REACH):
        window = ahead(reach)
        if (start := syntax.first_row_start(window)) is not None:
            return start, False
        if len(window) < reach:
            return len(window), True
    raise row_too_long(source)


def block_between(
    source: FileSource, syntax: Syntax, data_start: int, start: int, stop: int
) -> Block:
    with source.open() as file:
        if start > data_start:
            start = _row_start(source, file, syntax, start)
        if stop < source.size:
            stop = _row_start(source, file, syntax, stop)
        file.seek(start)
        return Block(start, file.read(max(stop - start, 0)), start < stop == source.size)


def gzip_block(source: FileSource, syntax: Syntax, data_start: int, step: int, index: int) -> Block:
    """As ``block_between``, with a border after every ``step`` packed bytes."""
    own = _GzipRange(source, step, index)

    def ahead(reach: int) -> bytes:
        return own.data[:reach] + (own.after(reach - size) if reach > size else b"")

    size, start = len(own.data), data_start - own.offset
    if start < 0:
        start, _ = _to_row_start(source, syntax, ahead)
    if own.offset + size > data_start:
        more, is_end = _to_row_start(source, syntax, own.after)
    else:  # the range ends above the first row
        more, is_end = 0, False
    data = (own.data + own.after(more))[start:] if more else own.data[start:]
    return Block(own.offset + start, data, is_end and bool(data))


def stream_blocks(
    source: FileSource, encoding: Encoding, syntax: Syntax, data_start: int
) -> Iterator[Block]:
    offset, pending = data_start, b""
    to_skip = data_start
    with source.open() as file:
        for chunk in encoding.chunks(source, file, _STREAM_BYTES):
            pending += chunk[to_skip:]
            to_skip = max(to_skip - len(chunk), 0)
            if len(pending) > 2 * _REACH:
                cut = syntax.first_row_start(pending[-_REACH:])
                if cut is None:
                    raise row_too_long(source)
                cut += len(pending) - _REACH
                yield Block(offset, pending[:cut], is_last=False)
                offset, pending = offset + cut, pending[cut:]
    yield Block(offset, pending, is_last=True)


def last_line_start(data: bytes) -> int:
    """Where the last line that is not blank begins."""
    tail = data[-MAX_ROW_BYTES // 8 :]
    end = len(data) - len(tail) + len(tail.rstrip(b"\r\n\t ,;|\x1a"))
    return data.rfind(line_end(data), 0, end) + 1


def without_footer(data: bytes, n_rows: int) -> bytes:
    for _ in range(n_rows):
        if not (data := data[: last_line_start(data)]):
            break
    return data


def total_row(data: bytes) -> int | None:
    """The offset of a last row that sums up the others, unless Total is a level like any other."""
    start = last_line_start(data)
    label = rb'[\t ,;|"]*(?:grand )?(?:totals?|sum|summe|gesamt):?[ "]*[\t,;|]'
    if start and re.compile(label, re.IGNORECASE).match(data, start):
        earlier = re.compile(rb"(?:\A|[\r\n])" + label, re.IGNORECASE)
        return None if earlier.search(data, 0, start) else start
    return None


def line_number(source: FileSource, encoding: Encoding, offset: int) -> int:
    """The line, counted from 1 as in an editor, on which this offset lies."""
    line_feeds = returns = 0
    with source.open() as file:
        for chunk in encoding.chunks(source, file, 1 << 22):
            line_feeds += count_byte(chunk[:offset], b"\n")
            returns += count_byte(chunk[:offset], b"\r")
            if (offset := offset - len(chunk)) <= 0:
                break
    return 1 + (line_feeds or returns)


class _Cursor:
    """The state after ``packed`` bytes of the file, which have given ``unpacked`` bytes."""

    def __init__(self, packed: int = 0, unpacked: int = 0, state: Any = None) -> None:
        self.packed, self.unpacked, self._state = packed, unpacked, state  # None between members

    def copy(self) -> Self:
        return type(self)(self.packed, self.unpacked, self._state and self._state.copy())

    def advance(self, file: IO[bytes], stop: int, size: int) -> Iterator[bytes]:
        file.seek(self.packed)
        packed = file.read(stop - self.packed)  # at once, since a read may be a request
        if len(packed) < stop - self.packed:
            raise EOFError("it is shorter than its listed size")
        for start in range(0, len(packed), _FEED_BYTES):
            data = packed[start : start + _FEED_BYTES]
            self.packed += len(data)
            while data:
                self._state = self._state or zlib.decompressobj(_GZIP)
                chunk, data = self._state.decompress(data), self._state.unused_data
                self._state = None if self._state.eof else self._state
                self.unpacked += len(chunk)
                yield chunk
        if self.packed == size and self._state:
            raise EOFError("Truncated compressed stream")


class _Borders:
    def __init__(self) -> None:
        self.cursors, self.lock = [_Cursor()], threading.Lock()


@lru_cache(_FILES_REMEMBERED)
def _borders_of(*_file_and_step: object) -> _Borders:
    return _Borders()


class _GzipRange:
    """The ``index``-th run of ``step`` packed bytes.

    Attributes
    ----------
    offset : where ``data`` begins in the unpacked file
    """

    def __init__(self, source: FileSource, step: int, index: int) -> None:
        self._packed, size = replace(source, compression=None), source.size
        identity = (source.filesystem.protocol, source.path, size, source.version)
        borders = _borders_of(repr(identity), step)
        with self._packed.open() as file:
            while len(borders.cursors) <= index:
                with borders.lock:  # for one step only, as others may wait for a nearer border
                    if (count := len(borders.cursors)) <= index:
                        cursor = borders.cursors[-1].copy()
                        for _ in cursor.advance(file, count * step, size):
                            pass
                        borders.cursors.append(cursor)
            self._end = borders.cursors[index].copy()
            self.offset, self._after = self._end.unpacked, b""
            self.data = b"".join(self._end.advance(file, min((index + 1) * step, size), size))
        with borders.lock:
            if len(borders.cursors) == index + 1:
                borders.cursors.append(self._end.copy())

    def after(self, n_bytes: int) -> bytes:
        """This many bytes of what follows ``data``, or fewer at the end of the file."""
        end, size = self._end, self._packed.size
        while len(self._after) < n_bytes and end.packed < size:
            with self._packed.open() as file:
                stop = min(end.packed + _FEED_BYTES, size)
                self._after += b"".join(end.advance(file, stop, size))
        return self._after[:n_bytes]
