"""The layout of CSV and TSV files, from a sample of each."""

import contextlib
import itertools
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa

from parerm._files import blocks
from parerm._files.cells import Missing, stripped
from parerm._files.csv_syntax import MAX_ROW_BYTES, line_end
from parerm._files.delimited_rows import DelimitedRows, Dialect
from parerm._files.encoding import Encoding
from parerm._files.file_source import FileSource
from parerm._files.guess import guess
from parerm._files.header import Header, find_header
from parerm._files.layout import Column, FileLayout, option, repeated_name
from parerm._files.numerals import Numerals
from parerm._files.read_options import Options
from parerm._text import counted, listed, quoted

# From 32 MB up, the C library maps fresh pages for every read, which is slow.
PIECE_BYTES = 16 << 20
# A process must unpack all that lies before its piece, so small gzip files stay whole.
_MOST_WHOLE_PIECES = 2
_HEAD_BYTES = 256 << 10
_WINDOW_BYTES = 32 << 10
_N_WINDOWS = 4
_FILES_SAMPLED = 8
_CONTROL = re.compile(rb"[\x02-\x08\x0e-\x19]")
_MARKUP = re.compile(rb'(?i)[\xef\xbb\xbf \r\n]*(?:\{"|\[\{|<!doc|<\?xml|<html)')
_DELIMITER_NAMES = {b",": "comma", b";": "semicolon", b"\t": "tab", b"|": "pipe", b" ": "space"}


@dataclass(frozen=True, kw_only=True)
class DelimitedFile(FileLayout):
    dialect: Dialect

    def with_bare_rows(self) -> Self:
        syntax, width = self.dialect.syntax, self.dialect.width
        if syntax.delimiter == b" " or width < 2:
            return self
        syntax = replace(syntax, bare_row=syntax.delimiter * (width - 1) + b"\n")
        return replace(self, dialect=replace(self.dialect, syntax=syntax))

    def segments(self) -> list[DelimitedRows]:
        source, start = self.source, self.dialect.data_start
        is_gzip = source.compression == "gzip" and self.dialect.encoding.is_bytewise
        if is_gzip and self.n_bytes > _MOST_WHOLE_PIECES * PIECE_BYTES:
            step = math.ceil(source.size / math.ceil(self.n_bytes / PIECE_BYTES))
            return [
                DelimitedRows(source, 1.0, self.dialect, a, a + step, gzip_step=step)
                for a in range(0, source.size, step)
            ]
        if not blocks.can_split(source, self.dialect.encoding):
            return [
                DelimitedRows(source, self.n_bytes / PIECE_BYTES, self.dialect, start, source.size)
            ]
        size = source.size - start
        n_parts = max(math.ceil(size / PIECE_BYTES), 1)
        borders = [start + size * part // n_parts for part in range(n_parts + 1)]
        return [
            DelimitedRows(source, (b - a) / PIECE_BYTES, self.dialect, a, b)
            for a, b in itertools.pairwise(borders)
        ]


def inspect_delimited(
    sources: Sequence[FileSource], starts: Sequence[bytes], options: Options
) -> list[DelimitedFile]:
    """Sample some of the files, and every file that does not begin as a sampled one does."""
    sampled = set(np.linspace(0, len(sources) - 1, _FILES_SAMPLED).round().astype(int).tolist())
    known: dict[bytes, DelimitedFile] = {}
    files = []
    for i, (source, start) in enumerate(zip(sources, starts, strict=True)):
        like = next((file for header, file in known.items() if start.startswith(header)), None)
        if like is not None and i not in sampled:
            files.append(_laid_out_like(like, source, start))
            continue
        file = _inspect(source, options)
        files.append(file)
        header = start[: file.dialect.data_start]
        has_rows = any(column.kind for column in file.columns.values())
        is_whole = len(header) == file.dialect.data_start and header.endswith(b"\n")
        if has_rows and file.dialect.encoding.is_bytewise and (is_whole or options.names):
            known[header] = file
            if len(known) > _FILES_SAMPLED:
                del known[next(iter(known))]
    return _with_shared_decimal(files)


def _laid_out_like(like: DelimitedFile, source: FileSource, start: bytes) -> DelimitedFile:
    """Files with the same header may still differ in their encoding."""
    is_whole = len(start) == source.size and not source.compression
    lines = start if is_whole else start[: start.rfind(line_end(start)) + 1]
    known = like.dialect.encoding
    encoding = Encoding(None).learned(lines) if known.is_detected else known
    return replace(
        like,
        source=source,
        dialect=replace(like.dialect, encoding=encoding),
        description=like.description.replace(known.label, encoding.label, 1),
        remarks={},
        n_bytes=source.n_bytes,
        is_encoding_open=not (encoding.name or (is_whole and lines.isascii())),
    )


def _with_shared_decimal(files: list[DelimitedFile]) -> list[DelimitedFile]:
    """A file that does not show its decimal mark takes that of the files like it."""
    shown = {(f.dialect.syntax, f.dialect.numerals.decimal) for f in files}
    for i, file in enumerate(files):
        marks = [mark for mark in ".," if (file.dialect.syntax, mark) in shown]
        if file.dialect.numerals.decimal is None and len(marks) == 1:
            numerals = replace(file.dialect.numerals, decimal=marks[0])
            files[i] = replace(file, dialect=replace(file.dialect, numerals=numerals), remarks={})
    return files


def _head(source: FileSource, options: Options) -> tuple[Encoding, bytes, bool]:
    """The encoding, the first whole lines, and whether they are all there is."""
    with source.open() as file:
        named = Encoding(options.encoding, is_detected=False)
        encoding = named if named.name else Encoding.of_start(file.read(512))
    head = b""
    with source.open() as file:
        for chunk in encoding.chunks(source, file, _HEAD_BYTES):
            head += chunk
            if len(_CONTROL.findall(head[:512])) > 2 or head[:512].count(0) > 200:
                raise source.error(
                    "it is not Parquet, delimited text or LIBSVM. If it is text, name its "
                    f"encoding with {option('encoding')}."
                )
            end = head.rfind(line_end(head)) + 1
            if len(head) - end > MAX_ROW_BYTES:
                raise blocks.row_too_long(source)
            n_lines = head.count(line_end(head)) - (options.skip_rows or 0)
            if len(head) > _HEAD_BYTES and (n_lines > 20 or (n_lines > 2 and end > MAX_ROW_BYTES)):
                return encoding.learned(head[:end]), head[:end], False
    return encoding.learned(head), head, True


def _inspect(source: FileSource, options: Options) -> DelimitedFile:
    encoding, head, is_all = _head(source, options)
    if _MARKUP.match(head):
        raise source.error("it is JSON, XML or HTML. Save the table as CSV or Parquet.")
    if is_all and options.skip_footer:
        head = blocks.without_footer(head, options.skip_footer)
    header = find_header(source, head, encoding, options)
    syntax = header.syntax
    names = _distinct_names(header.names)
    sample = head[header.data_start :]
    dialect = Dialect(
        encoding=encoding,
        syntax=syntax,
        numerals=Numerals(options.decimal, options.thousands, syntax.delimiter == b","),
        missing=Missing(options.na_values, options.default_na),
        positions={name: position for position, name in enumerate(names)},
        width=len(names),
        data_start=header.data_start,
        skip_footer=options.skip_footer,
        is_padded=syntax.is_padded(sample),
        irregular=frozenset(),
        guessed_text=frozenset(),
    )
    samples = [sample] if is_all else [sample, *_windows(source, dialect, len(head))]
    dialect = replace(dialect, encoding=encoding.learned(b"".join(samples)))
    found = guess(names, _sampled_cells(samples, dialect), dialect.numerals, dialect.missing)
    repeats = Counter(header.names)
    columns: dict[str, Column] = {}
    for given, name in zip(header.names, names, strict=True):
        if given and (problem := repeated_name(given, repeats[given])):
            columns.setdefault(given, replace(found.columns[name], problem=problem))
        elif given or found.columns[name].kind:  # no name and no values: a stray delimiter
            columns[name] = found.columns[name]
    text = frozenset(n for n in names if found.columns[n].kind == "text")
    text = text.difference(options.text, found.long_codes)
    dialect = replace(
        dialect, numerals=found.numerals, irregular=found.irregular, guessed_text=text
    )
    return DelimitedFile(
        source=source,
        columns=columns,
        n_bytes=source.n_bytes,
        description=_describe(header, dialect, found.gaps),
        remarks=found.ambiguous,
        doubts=_doubts(header),
        dialect=dialect,
        is_encoding_open=not (dialect.encoding.name or (is_all and head.isascii())),
    )


def _doubts(header: Header) -> tuple[str, ...]:
    if not header.skipped_row:
        return ()
    return (
        f"a line above the header was skipped, but looks like data: {listed(header.skipped_row)}. "
        f"Give the number of lines to skip with {option('skip_rows')}.",
    )


def _distinct_names(given: Sequence[str]) -> list[str]:
    names: dict[str, None] = {}
    for position, name in enumerate(given):
        name = name or f"Unnamed: {position}"
        while name in names:
            name += f" ({position})"
        names[name] = None
    return list(names)


def _windows(source: FileSource, dialect: Dialect, start: int) -> list[bytes]:
    """Rows from further on, since files are often sorted and columns may begin empty."""
    if not blocks.can_split(source, dialect.encoding):
        return []
    last = max(source.size - _WINDOW_BYTES, start)
    windows: list[bytes] = []
    with source.open() as file:
        for offset in sorted(
            {start + (last - start) * (i + 1) // _N_WINDOWS for i in range(_N_WINDOWS)}
        ):
            if not windows or offset >= file.tell():
                file.seek(offset)
                data = file.read(_WINDOW_BYTES)
                if file.tell() == source.size:
                    data = blocks.without_footer(data, dialect.skip_footer or 0)
                first = dialect.syntax.first_row_start(data) or len(data)
                windows.append(data[first : data.rfind(line_end(data)) + 1])
    return windows


def _sampled_cells(samples: list[bytes], dialect: Dialect) -> pa.Array:
    """The stripped cells, column after column. Malformed rows are reported when they are read."""
    syntax, types = dialect.syntax, dict.fromkeys(range(dialect.width), pa.binary())
    tables = []
    for data in samples if types else []:
        if not dialect.is_padded:
            with contextlib.suppress(pa.ArrowInvalid):
                tables.append(dialect.parse(data, types))
                continue
        rows = (row for _, row in syntax.rows(data) if len(syntax.cells(row)) == dialect.width)
        with contextlib.suppress(pa.ArrowInvalid):
            tables.append(dialect.parse(syntax.tidied(b"".join(rows)), types))
    chunks = [chunk for j in types for table in tables for chunk in table[j].chunks]
    cells = pa.chunked_array(chunks, pa.binary()).combine_chunks()
    return stripped(dialect.encoding.decode_all(cells, "replace"))


def _describe(header: Header, dialect: Dialect, gaps: Sequence[str]) -> str:
    delimiter = dialect.syntax.delimiter
    name = _DELIMITER_NAMES.get(delimiter) or quoted(delimiter.decode())
    parts = [f"{name}-separated {dialect.encoding.label}"]
    if dialect.numerals.decimal == ",":
        parts.append("decimal comma")
    if dialect.irregular and dialect.numerals.decimal:
        parts.append("thousands separators allowed")
    if header.n_titles:
        parts.append(f"{counted(header.n_titles, 'row')} skipped above the header")
    if gaps:
        parts.append(f"{listed(gaps)} read as missing")
    return ", ".join(parts)
