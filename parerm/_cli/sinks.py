"""Where predictions go, a table at a time."""

import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import PurePath
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from parerm._atomic import replacing
from parerm._cli.output import escape_cell
from parerm._text import printable

_LINES_AT_ONCE = 65_536
# A quick first test: whatever `escape_cell` would change matches this.
_MAY_NEED_ESCAPING = r"^ *[-=+@]|[^ -~]"


class CsvSink:
    """Not pyarrow's writer, which makes a lone null a blank line that readers skip."""

    is_typed = False

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._has_header = file, False

    def write(self, table: pa.Table) -> None:
        if not self._has_header:
            self._write_lines([pa.array([name]) for name in table.column_names])
            self._has_header = True
        for batch in table.to_batches(_LINES_AT_ONCE):
            self._write_lines(batch.columns)

    def _write_lines(self, columns: list[pa.Array]) -> None:
        cells = [_cells(column).fill_null('""' * (len(columns) == 1)) for column in columns]
        lines = pc.binary_join_element_wise(*cells, ",")
        if len(lines):
            text = pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), "\n")
            self._file.write(text[0].as_buffer())
            self._file.write(b"\n")

    def close(self) -> None:
        self._file.flush()


def _cells(column: pa.Array) -> pa.Array:
    text = column.cast(pa.string())
    if column.type != pa.string():
        return text
    is_suspect = pc.match_substring_regex(text, _MAY_NEED_ESCAPING).fill_null(False)
    if is_suspect.true_count:
        escaped = pa.array([escape_cell(cell) for cell in text.filter(is_suspect).to_pylist()])
        text = pc.replace_with_mask(text, is_suspect, escaped)
    # Semicolons too: where they are the delimiter, a spreadsheet would start a new one there.
    needs_quotes = pc.match_substring_regex(text, '[,;"]')
    quoted = pc.binary_join_element_wise('"', pc.replace_substring(text, '"', '""'), '"', "")
    return pc.if_else(needs_quotes, quoted, text)


class ParquetSink:
    is_typed = True

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._writer: Any = None

    def write(self, table: pa.Table) -> None:
        if self._writer is None:
            self._writer = pq.ParquetWriter(self._file, table.schema)
        schema = pa.schema(
            field.with_type(_common_type(field.type, type_))
            for field, type_ in zip(self._writer.schema, table.schema.types, strict=True)
        )
        if schema != self._writer.schema:
            self._widen(schema)
        if table.num_rows:
            self._writer.write_table(table.cast(schema))

    def _widen(self, schema: pa.Schema) -> None:
        """Write the earlier rows again: a kept column's first fraction or word came late."""
        self._writer.close()
        with tempfile.TemporaryFile() as earlier:
            self._file.seek(0)
            shutil.copyfileobj(self._file, earlier)
            self._file.seek(0)
            self._file.truncate()
            self._writer = pq.ParquetWriter(self._file, schema)
            reader = pq.ParquetFile(earlier)
            for group in range(reader.num_row_groups):
                self._writer.write_table(reader.read_row_group(group).cast(schema))

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()


def _common_type(first: pa.DataType, second: pa.DataType) -> pa.DataType:
    schemas = [pa.schema([("", type_)]) for type_ in (first, second)]
    try:
        return pa.unify_schemas(schemas, promote_options="permissive").types[0]
    except pa.ArrowException:
        return pa.string()


@contextmanager
def open_sink(path: str | None) -> Iterator[CsvSink | ParquetSink]:
    if path in (None, "-"):
        with closing(CsvSink(sys.stdout.buffer)) as stream:
            yield stream
        return
    assert path is not None
    suffix = PurePath(path).suffix.lower()
    if suffix not in ("", ".csv", ".parquet", ".parq", ".pq"):
        raise ValueError(f"--output {printable(path)}: the name must end in .csv or .parquet.")
    with replacing(path) as file:
        sink = CsvSink(file) if suffix in ("", ".csv") else ParquetSink(file)
        with closing(sink):
            yield sink
