"""CSV and TSV files: their layout from a sample of each, and reading their rows.

pyarrow converts a clean block in one go. Only when it refuses are the rows tidied, or the numbers
read as text and converted here.
"""

import contextlib
import itertools
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

import numpy as np
import pyarrow as pa
import pyarrow.csv

from parerm._columns import Kind
from parerm._files import blocks, cells
from parerm._files.blocks import MAX_ROW_BYTES, Block, Syntax, line_end
from parerm._files.cells import Missing, Numerals, guess_columns, stripped
from parerm._files.encoding import Encoding
from parerm._files.excel import ERROR_CELLS
from parerm._files.file_source import FileSource
from parerm._files.header import UNDER_HEADER, Header, find_header
from parerm._files.layout import Column, FileLayout, Segment, option, repeated_name
from parerm._files.read_options import Options
from parerm._text import counted, listed, quoted

_CODED_BYTES = pa.dictionary(pa.int32(), pa.binary())
_PARSER_BLOCK_BYTES = 1 << 20

# From 32 MB up, the C library maps fresh pages for every read, which is slow.
PIECE_BYTES = 16 << 20
# A process must unpack all that lies before its piece, so small gzip files stay whole.
_MOST_WHOLE_PIECES = 2
_HEAD_BYTES = 512 << 10
_WINDOW_BYTES = 32 << 10
_N_WINDOWS = 4
FILES_SAMPLED = 8
_CONTROL = re.compile(rb"[\x02-\x08\x0e-\x19]")
_MARKUP = re.compile(rb'(?i)[\xef\xbb\xbf \r\n]*(?:\{\s*"|\[\s*\{|<!doc|<\?xml|<html)')
_SOME_ENCODINGS = "cp1252, cp1250, cp1251, gbk or shift_jis"
_DELIMITER_NAMES = {b",": "comma", b";": "semicolon", b"\t": "tab", b"|": "pipe", b" ": "space"}


@dataclass(frozen=True)
class Dialect:
    """All that is needed to read a file's rows."""

    encoding: Encoding
    syntax: Syntax
    numerals: Numerals
    missing: cells.Missing
    positions: Mapping[str, int]
    width: int
    data_start: int
    skip_footer: int | None
    is_padded: bool
    irregular: frozenset[str]
    guessed_text: frozenset[str]
    currencies: Mapping[str, str] = field(default_factory=dict)

    def parse(self, data: bytes, types: Mapping[int, pa.DataType]) -> pa.Table:
        """The columns at these positions, as pyarrow reads them."""
        named = {str(position): type_ for position, type_ in types.items()}
        if not data or (data.isspace() and not data.strip(b"\r\n")):
            return pa.schema(named).empty_table()
        parsing = pyarrow.csv.ParseOptions(
            delimiter=self.syntax.delimiter.decode(),
            quote_char=self.syntax.quote.decode() or False,
            newlines_in_values=self.syntax.has_quotes(data),
        )
        converting = pyarrow.csv.ConvertOptions(
            column_types=named,
            include_columns=list(named),
            null_values=self.missing.in_numbers,
            decimal_point=self.numerals.decimal or ".",
        )
        reading = pyarrow.csv.ReadOptions(
            use_threads=False,  # the pieces are read in parallel already
            block_size=max(_PARSER_BLOCK_BYTES, 1024 * self.width),
            column_names=[str(position) for position in range(self.width)],
        )
        try:
            return pyarrow.csv.read_csv(pa.BufferReader(data), reading, parsing, converting)
        except pa.ArrowInvalid as error:
            if "straddl" not in str(error):
                raise
        reading.block_size = len(data) + 1  # a row is longer than a block
        return pyarrow.csv.read_csv(pa.BufferReader(data), reading, parsing, converting)


@dataclass(frozen=True)
class DelimitedRows(Segment):
    """The rows that start between two offsets, give or take the rest of a row."""

    dialect: Dialect
    start: int
    stop: int
    block: Block | None = field(default=None, repr=False)  # the rows, if they are in memory
    gzip_step: int = 0  # if the offsets are in a gzip file, the bytes between its borders

    is_text = True

    def divided(self) -> Iterator[Self]:
        source, dialect = self.source, self.dialect
        if self.block is not None or self.gzip_step or blocks.can_split(source, dialect.encoding):
            yield self
            return
        with source.unchanged():
            stream = blocks.stream_blocks(source, dialect.encoding, dialect.syntax, self.start)
            yield from (replace(self, block=block) for block in stream)

    def locate(self, position: int) -> str:
        for block in (part._block() for part in self.divided()):
            for offset, _ in self.dialect.syntax.rows(block.data):
                if (position := position - 1) < 0:
                    return self._place(block, offset)
        raise IndexError("the position is past the last row")

    def _block(self) -> Block:
        dialect, step = self.dialect, self.gzip_step
        layout = (self.source, dialect.syntax, dialect.data_start)
        if step:
            block = blocks.gzip_block(*layout, step, self.start // step)
        else:
            block = self.block or blocks.block_between(*layout, self.start, self.stop)
        if block.is_last and dialect.skip_footer:
            return replace(block, data=blocks.without_footer(block.data, dialect.skip_footer))
        return block

    def _place(self, block: Block, offset: int) -> str:
        line = blocks.line_number(self.source, self.dialect.encoding, block.offset + offset)
        return f"{self.source.name}, row {line:,}"

    def _read(self, kinds: Mapping[str, Kind]) -> pa.Table:
        syntax, block = self.dialect.syntax, self._block()
        if block.is_last and self.dialect.skip_footer is None:
            self._refuse_total(block)
        is_tidy = self.dialect.is_padded
        data = syntax.tidied(block.data) if is_tidy else block.data
        raw = self._parse(data, kinds)
        if not is_tidy and (raw is None or self._hides_untidy_rows(data, raw)):
            data = syntax.tidied(data)
            raw = self._parse(data, kinds)
        if raw is None or syntax.unclosed_quote(data, raw.num_rows) is not None:
            raise self._malformed(block)
        columns = {}
        for (name, kind), column in zip(kinds.items(), raw.columns, strict=False):
            try:
                columns[name] = self._convert(name, kind, column.combine_chunks(), data)
            except cells.BadCell as bad:
                offset, _ = next(itertools.islice(syntax.rows(block.data), bad.position, None))
                place = self._place(block, offset)
                is_first = block.offset == self.dialect.data_start and not bad.position
                remedy = f" If the row is part of the header, {UNDER_HEADER}" if is_first else ""
                raise ValueError(f"{place}, column {quoted(name)}: {bad.problem}{remedy}") from None
            except UnicodeDecodeError as error:
                codec = self.dialect.encoding.name
                place = self._place(block, max(block.data.find(error.object), 0))
                raise ValueError(
                    f"{place}, column {quoted(name)}: the cell is not {codec} text. Name the "
                    f"file's encoding, such as {_SOME_ENCODINGS}, with {option('encoding')}, or "
                    "save all of it in one."
                ) from None
        return pa.table(columns) if kinds else raw.select([])

    def _parse(self, data: bytes, kinds: Mapping[str, Kind]) -> pa.Table | None:
        """None if some row has the wrong number of cells."""
        dialect, numerals = self.dialect, self.dialect.numerals
        # While 1.234 could mean either, pyarrow may only convert whole numbers.
        number = pa.float64() if numerals.decimal or numerals.trusts_point else pa.int64()
        for as_text in (dialect.irregular, kinds):
            types = {
                dialect.positions[name]: (
                    _CODED_BYTES if kind != "number" else pa.binary() if name in as_text else number
                )
                for name, kind in kinds.items()
            }
            with contextlib.suppress(pa.ArrowInvalid):
                return dialect.parse(data, types or {0: pa.binary()})
        return None

    def _hides_untidy_rows(self, data: bytes, raw: pa.Table) -> bool:
        """A row of bare delimiters and a padded quote both parse, but wrongly."""
        syntax = self.dialect.syntax
        if syntax.has_quotes(data):
            for column in raw.columns:
                is_coded = column.type == _CODED_BYTES
                texts = (chunk.dictionary if is_coded else chunk for chunk in column.chunks)
                if (is_coded or column.type == pa.binary()) and any(map(syntax.pads_quote, texts)):
                    return True
        numbers = (c for c in raw.columns if c.type in (pa.float64(), pa.int64()))
        return all(column.null_count for column in numbers) and syntax.has_blank_row(data)

    def _convert(self, name: str, kind: Kind, raw: pa.Array, data: bytes) -> pa.Array:
        dialect = self.dialect
        if kind == "number":
            if cells.may_have_lost_digits(raw):
                as_text = {dialect.positions[name]: pa.binary()}
                raw = dialect.parse(data, as_text)[0].combine_chunks()
            if raw.type == pa.binary():
                text = dialect.encoding.decode_all(raw)
                raw = cells.to_numbers(
                    name, text, dialect.numerals, dialect.missing, dialect.currencies.get(name)
                )
            return cells.narrowed(raw, dialect.missing.codes(dialect.numerals.decimal))
        levels = dialect.encoding.decode_all(raw.dictionary)
        if kind == "boolean":
            return cells.to_booleans(name, levels, raw.indices, dialect.missing)
        column = cells.to_levels(levels, raw.indices, dialect.missing)
        if self.source.sheet is not None:
            cells.refuse_levels(column, ERROR_CELLS, "the cell's formula has failed")
        if name in dialect.guessed_text:
            cells.refuse_numbers_as_levels(name, column)
        return column

    def _refuse_total(self, block: Block) -> None:
        if (offset := blocks.total_row(block.data)) is not None:
            raise ValueError(
                f"{self._place(block, offset)}: the last row looks like a total of the others. "
                f"Pass {option('skip_footer', '1')} to leave it out, or 0 to keep it."
            )

    def _malformed(self, block: Block) -> ValueError:
        syntax, width = self.dialect.syntax, self.dialect.width
        unclosed = syntax.unclosed_quote(block.data, -1)
        for offset, row in syntax.rows(block.data):
            if offset == unclosed:
                return ValueError(
                    f"{self._place(block, offset)}: a quote opens here and is not closed at the "
                    "end of a cell within 1 MB. Mend the row, or if quotes are ordinary "
                    f"characters in this file pass {blocks.NO_QUOTES}."
                )
            if (found := len(syntax.cells(row))) != width:
                text = self.dialect.encoding.decode(row[:80], "replace").strip()
                is_near_end = block.is_last and len(block.data) - offset < 2000
                remedy = (
                    f"leave out notes under the table with {option('skip_footer')}"
                    if is_near_end and found < width
                    else f"check {option('delimiter')} and {option('skip_rows')}"
                )
                return ValueError(
                    f"{self._place(block, offset)}: expected {counted(width, 'cell')}, found "
                    f"{found:,} in {quoted(text)}. Mend the row, or {remedy}."
                )
        return self.source.error("it cannot be parsed. Check that it is delimited text.")


@dataclass(frozen=True, kw_only=True)
class DelimitedFile(FileLayout):
    dialect: Dialect

    rows: ClassVar[type[DelimitedRows]] = DelimitedRows

    def with_bare_rows(self) -> Self:
        syntax, width = self.dialect.syntax, self.dialect.width
        if syntax.delimiter == b" " or width < 2:
            return self
        syntax = replace(syntax, bare_row=syntax.delimiter * (width - 1) + b"\n")
        return replace(self, dialect=replace(self.dialect, syntax=syntax))

    def with_decimal(self, mark: str) -> Self:
        """Unless the file shows its own."""
        if self.dialect.numerals.decimal is not None:
            return self
        numerals = replace(self.dialect.numerals, decimal=mark)
        return replace(self, dialect=replace(self.dialect, numerals=numerals), remarks={})

    def contains(self, text: str) -> bool:
        """Whether the longest word that is not ASCII occurs anywhere."""
        encoding, seen = self.dialect.encoding, b""
        word = max((word for word in re.split(r"[ \"']", text) if not word.isascii()), key=len)
        wanted = word.encode(encoding.name if encoding.is_bytewise else "utf-8", "replace")
        with self.source.open() as file:
            for chunk in encoding.chunks(self.source, file, _HEAD_BYTES):
                if wanted in (seen := seen[-len(wanted) :] + chunk):
                    return True
        return False

    def segments(self) -> list[DelimitedRows]:
        source, start = self.source, self.dialect.data_start
        is_gzip = source.compression == "gzip" and self.dialect.encoding.is_bytewise
        is_gzip &= source.sheet is None
        if is_gzip and self.n_bytes > _MOST_WHOLE_PIECES * PIECE_BYTES:
            step = math.ceil(source.size / math.ceil(self.n_bytes / PIECE_BYTES))
            return [
                self.rows(source, 1.0, self.dialect, a, a + step, gzip_step=step)
                for a in range(0, source.size, step)
            ]
        if not blocks.can_split(source, self.dialect.encoding):
            return [self.rows(source, self.n_bytes / PIECE_BYTES, self.dialect, start, source.size)]
        size = source.size - start
        n_parts = max(math.ceil(size / PIECE_BYTES), 1)
        borders = [start + size * part // n_parts for part in range(n_parts + 1)]
        return [
            self.rows(source, (b - a) / PIECE_BYTES, self.dialect, a, b)
            for a, b in itertools.pairwise(borders)
        ]


def inspect_delimited(
    sources: Sequence[FileSource], starts: Sequence[bytes], options: Options
) -> list[DelimitedFile]:
    """Sample some of the files, and every file that does not begin as a sampled one does."""
    sampled = set(np.linspace(0, len(sources) - 1, FILES_SAMPLED).round().astype(int).tolist())
    known: dict[tuple[bytes, Encoding], DelimitedFile] = {}
    files = []
    for i, (source, start) in enumerate(zip(sources, starts, strict=True)):
        alike = (
            file
            for (header, encoding), file in known.items()
            if start.startswith(header) and _has_encoding(source, start, encoding)
        )
        if i not in sampled and (like := next(alike, None)):
            files.append(replace(like, source=source, remarks={}, n_bytes=source.n_bytes))
            continue
        file = _inspect(source, options)
        files.append(file)
        header = start[: file.dialect.data_start]
        has_rows = any(column.kind for column in file.columns.values())
        is_whole = len(header) == file.dialect.data_start and header.endswith(b"\n")
        if has_rows and file.dialect.encoding.is_bytewise and (is_whole or options.names):
            known[header, file.dialect.encoding] = file
            if len(known) > FILES_SAMPLED:
                del known[next(iter(known))]
    return _with_shared_decimal(_with_one_currency(files))


def refuse_unmatched(files: Sequence[FileLayout], texts: Iterable[str], *, search: bool) -> None:
    """Where a text that the user gave would miss its rows, if an encoding was guessed wrongly.

    Without ``search``, only a text that the guess could never give is refused.
    """
    delimited = [file for file in files if isinstance(file, DelimitedFile)]
    guessed = next((file for file in delimited if file.dialect.encoding.is_guess), None)
    for text in (cells.normalized(text) for text in texts if not text.isascii()):
        if guessed and (
            not guessed.dialect.encoding.can_write(text)
            or (search and not any(file.contains(text) for file in delimited))
        ):
            raise guessed.source.error(
                f"it is not Unicode, and read as Windows-1252 it has no {quoted(text)}. Name its "
                f"encoding, such as {_SOME_ENCODINGS}, with {option('encoding')}."
            )


def _with_one_currency(files: list[DelimitedFile]) -> list[DelimitedFile]:
    """Reading then refuses an amount in another currency than the first file's."""
    first = {name: sign for f in reversed(files) for name, sign in f.dialect.currencies.items()}
    return (
        [replace(f, dialect=replace(f.dialect, currencies=first)) for f in files]
        if first
        else files
    )


def _has_encoding(source: FileSource, start: bytes, encoding: Encoding) -> bool:
    """Files with the same header may still differ in their encoding."""
    is_whole = len(start) == source.size and not source.compression
    return not encoding.is_detected or Encoding.detect(start, is_whole) == encoding


def _with_shared_decimal(files: list[DelimitedFile]) -> list[DelimitedFile]:
    """A file that does not show its decimal mark takes that of the files like it."""
    shown = {(f.dialect.syntax, f.dialect.numerals.decimal) for f in files}
    for i, file in enumerate(files):
        marks = [mark for mark in ".," if (file.dialect.syntax, mark) in shown]
        if len(marks) == 1:
            files[i] = file.with_decimal(marks[0])
    return files


def head_of(source: FileSource, options: Options) -> tuple[Encoding, bytes, bool]:
    """The encoding, the first whole lines, and whether they are all there is."""
    head = b""
    with source.open() as file:
        start = file.read(_HEAD_BYTES)
        if options.encoding:
            encoding = Encoding(options.encoding, is_detected=False)
        elif options.usual_encoding:
            encoding = Encoding.like(options.usual_encoding, start, len(start) < _HEAD_BYTES)
        else:
            encoding = Encoding.detect(start, is_whole=len(start) < _HEAD_BYTES)
        for chunk in encoding.chunks(source, file, _HEAD_BYTES // 2, start):
            head += chunk
            first = head[:512]
            if len(_CONTROL.findall(first)) > 2 or first.count(0) > 0.39 * len(first):
                raise source.error(
                    "it is not Parquet, delimited text or another format that parerm reads, or it "
                    f"is cut short. If it is text, name its encoding with {option('encoding')}."
                )
            end = head.rfind(line_end(head)) + 1
            if len(head) - end > MAX_ROW_BYTES:
                raise blocks.row_too_long(source)
            n_lines = head.count(line_end(head)) - (options.skip_rows or 0)
            has_enough = n_lines > 20 or (n_lines > 2 and end > MAX_ROW_BYTES)
            if len(head) > _HEAD_BYTES // 2 and has_enough:
                return encoding, head[:end], False
    return encoding, head, True


def _inspect(source: FileSource, options: Options) -> DelimitedFile:
    encoding, head, is_all = head_of(source, options)
    if _MARKUP.match(head):
        raise source.error(
            "it is JSON, XML or HTML. Save the table as CSV, as Parquet, or as JSON with one "
            "object on each line."
        )
    if is_all and options.skip_footer:
        head = blocks.without_footer(head, options.skip_footer)
    header = find_header(source, head, encoding, options)
    syntax = header.syntax
    names = _distinct_names(header.names)
    sample = head[header.data_start :]
    dialect = Dialect(
        encoding=encoding,
        syntax=syntax,
        numerals=Numerals(
            options.decimal, options.thousands, syntax.delimiter == b",", source.sheet is not None
        ),
        missing=Missing(options.na_values, options.default_na),
        positions={name: position for position, name in enumerate(names)},
        width=len(names),
        data_start=header.data_start,
        skip_footer=options.skip_footer,
        is_padded=syntax.is_padded(sample),
        irregular=frozenset(),
        guessed_text=frozenset(),
    )
    samples = [sample] if is_all else [sample, *windows_of(source, dialect, len(head))]
    found = guess_columns(
        names, _sampled_cells(samples, dialect), dialect.numerals, dialect.missing
    )
    repeats = Counter(header.names)
    columns: dict[str, Column] = {}
    for given, name in zip(header.names, names, strict=True):
        if given and (problem := repeated_name(given, repeats[given])):
            columns.setdefault(given, replace(found.columns[name], problem=problem))
        elif given or found.columns[name].kind:  # no name and no values: a stray delimiter
            columns[name] = found.columns[name]
        if encoding.is_garbled(given):
            problem = (
                f"the name {quoted(given)} is not {encoding.name} text. Name the file's encoding, "
                f"such as {_SOME_ENCODINGS}, with {option('encoding')}."
            )
            columns[given] = replace(found.columns[name], problem=problem)
    text = frozenset(n for n in names if found.columns[n].kind == "text")
    text = text.difference(options.text, found.long_codes)
    dialect = replace(
        dialect,
        numerals=found.numerals,
        irregular=found.irregular,
        guessed_text=text,
        currencies=found.currencies,
    )
    return DelimitedFile(
        source=source,
        columns=columns,
        n_bytes=source.n_bytes,
        description=_describe(source, header, dialect, found.missing_seen),
        remarks=found.ambiguous,
        doubts=_doubts(header),
        dialect=dialect,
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


def windows_of(source: FileSource, dialect: Dialect, start: int) -> list[bytes]:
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


def _describe(
    source: FileSource, header: Header, dialect: Dialect, missing_seen: Sequence[str]
) -> str:
    delimiter = dialect.syntax.delimiter
    name = _DELIMITER_NAMES.get(delimiter) or quoted(delimiter.decode())
    parts = [f"{name}-separated {dialect.encoding.label}"]
    if source.sheet is not None:
        parts = [f"sheet {quoted(source.sheet)}"]
    if dialect.numerals.decimal == ",":
        parts.append("decimal comma")
    if dialect.irregular and dialect.numerals.decimal:
        parts.append("thousands separators allowed")
    if header.n_titles:
        parts.append(f"{counted(header.n_titles, 'row')} skipped above the header")
    if missing_seen:
        parts.append(f"{listed(missing_seen)} read as missing")
    return ", ".join(parts)
