"""Read some rows of a delimited file.

pyarrow converts a clean block in one go. Only when it refuses are the rows tidied, or the numbers
read as text and converted here.
"""

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import pyarrow as pa
import pyarrow.csv

from parerm._columns import Kind
from parerm._files import blocks, cells
from parerm._files.blocks import Block
from parerm._files.csv_syntax import Syntax
from parerm._files.encoding import Encoding
from parerm._files.layout import Segment, option
from parerm._files.numerals import Numerals
from parerm._text import counted, quoted

_CODED_BYTES = pa.dictionary(pa.int32(), pa.binary())
_PARSER_BLOCK_BYTES = 1 << 20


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
                raise ValueError(f"{place}, column {quoted(name)}: {bad.problem}") from None
            except UnicodeDecodeError as error:
                codec = self.dialect.encoding.name or error.encoding
                place = self._place(block, max(block.data.find(error.object), 0))
                raise ValueError(
                    f"{place}, column {quoted(name)}: the cell is not {codec} text. Name the "
                    f"file's encoding with {option('encoding')}, or save all of it in one."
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
                raw = cells.to_numbers(name, text, dialect.numerals, dialect.missing)
            return cells.narrowed(raw, dialect.missing.codes(dialect.numerals.decimal))
        levels = dialect.encoding.decode_all(raw.dictionary)
        if kind == "boolean":
            return cells.to_booleans(name, levels, raw.indices, dialect.missing)
        column = cells.to_levels(levels, raw.indices, dialect.missing)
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
