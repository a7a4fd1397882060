"""Files with a JSON object on each line. They are cut into blocks as delimited text is.

The keys of nested objects are columns named outer.inner, and an absent key is a missing value.
pyarrow converts a clean block in one go. Only when it refuses are the lines parsed one by one.
"""

from __future__ import annotations

import codecs
import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import islice
from typing import Any, ClassVar, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from parerm._columns import Kind, spelling
from parerm._files import cells
from parerm._files.blocks import Block, Syntax, stream_blocks
from parerm._files.cells import Missing, Numerals, guess_columns
from parerm._files.delimited import (
    FILES_SAMPLED,
    DelimitedFile,
    DelimitedRows,
    Dialect,
    head_of,
    windows_of,
)
from parerm._files.file_source import FileSource
from parerm._files.layout import Column, option, repeated_name, rows_only
from parerm._files.listing import SUFFIX_FORMATS, suffix_of
from parerm._files.read_options import Options
from parerm._text import printable, quoted

Path: TypeAlias = tuple[str, ...]

_LINES = Syntax(b"\t", quote=b"")
_NUMERALS = Numerals(".", "", trusts_point=True, is_fixed=True)
_TYPES = {"number": pa.float64(), "boolean": pa.bool_()}
_MOST_COLUMNS = 10_000
_SEARCHED_BYTES = 16 << 20
_LINES_FOR_A_KEY = 100
_HAS_VALUE = rb" *+: *+(?!null)"
_KEY = re.compile(rb'("[^"\\\n]*+(?:\\.[^"\\\n]*+)*+") *+:')
# BigQuery writes all its integers so.
_QUOTED = (
    "its whole numbers are in quotes, and are read as numbers. If they are codes, name the column "
    f"in {option('text')}."
)
_ONE_A_LINE = (
    "Each line must be one JSON object, as pandas' to_json(orient='records', lines=True) and "
    "jq -c '.[]' write them."
)


@dataclass(frozen=True)
class JsonDialect(Dialect):
    paths: Mapping[str, Path] = field(default_factory=dict)  # the keys that lead to each column


class _BadLine(Exception):
    """With the line's offset, and what is wrong with it."""


def _objects(data: bytes, dialect: Dialect) -> Iterator[dict[str, Any]]:
    for offset, line in _LINES.rows(data):
        try:
            found = json.loads(dialect.encoding.decode(line))
        except UnicodeDecodeError:
            raise _BadLine(offset, f"it is not UTF-8. Set {option('encoding')}.") from None
        except (ValueError, RecursionError) as error:
            why = printable(getattr(error, "msg", error))[:100]
            raise _BadLine(offset, f"it is not JSON ({why}). {_ONE_A_LINE}") from None
        if not isinstance(found, dict):
            raise _BadLine(offset, f"it is JSON, but no object. {_ONE_A_LINE}")
        yield found


def _value_at(record: Any, path: Path) -> Any:
    for key in path:
        record = record.get(key) if isinstance(record, dict) else None
    return record


def _as_cells(values: Iterable[Any]) -> pa.Array:
    """As a CSV file would have them."""
    texts = (
        value if value is None or isinstance(value, str)
        else None if value != value
        else spelling(value) if isinstance(value, float) and abs(value) < 2**53
        else json.dumps(value)
        for value in values
    )  # fmt: skip
    # JSON can spell half of a surrogate pair, which UTF-8 cannot.
    return pa.array([(text or "").encode(errors="replace") for text in texts]).cast(pa.string())


@dataclass(frozen=True)
class JsonRows(DelimitedRows):
    dialect: JsonDialect

    is_text = False

    def _read(self, kinds: Mapping[str, Kind]) -> pa.Table:
        block = self._block()
        if not kinds:
            return rows_only(sum(1 for _ in _LINES.rows(block.data)))
        with suppress(pa.ArrowException, ValueError):
            return self._at_once(block.data, kinds)
        paths = [self.dialect.paths[name] for name in kinds]
        try:
            rows = [[_value_at(r, p) for p in paths] for r in _objects(block.data, self.dialect)]
        except _BadLine as bad:
            raise ValueError(f"{self._place(block, bad.args[0])}: {bad.args[1]}") from None
        return pa.table(
            {
                name: self._one_by_one(name, kind, [row[j] for row in rows], block)
                for j, (name, kind) in enumerate(kinds.items())
            }
        )

    def _at_once(self, data: bytes, kinds: Mapping[str, Kind]) -> pa.Table:
        import pyarrow.json

        dialect = self.dialect
        is_utf8 = dialect.encoding.name == "utf-8" or not dialect.encoding.is_bytewise
        if not data[:100].lstrip().startswith(b"{") or not (is_utf8 or data.isascii()):
            raise ValueError("older versions of pyarrow crash on it, or garble it")
        types = {dialect.paths[name]: _TYPES.get(kind, pa.string()) for name, kind in kinds.items()}
        raw = pyarrow.json.read_json(
            pa.BufferReader(data),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1),
            pyarrow.json.ParseOptions(pa.schema(_nested(types)), False, "ignore"),
        )
        raw.validate(full=True)
        columns = {}
        for name, kind in kinds.items():
            first, *rest = dialect.paths[name]
            column = reduce(lambda own, key: pc.struct_field(own, [key]), rest, raw[first])
            column = column.combine_chunks()
            if kind == "number":
                if cells.may_have_lost_digits(column):
                    raise ValueError("floats may have merged its integers")
                column = pc.if_else(pc.is_nan(column), None, column)
                column = cells.narrowed(column, dialect.missing.codes("."))
            columns[name] = column if kind in _TYPES else self._levels(column.fill_null(""))
        return pa.table(columns)

    def _levels(self, texts: pa.Array) -> pa.Array:
        """JSON has null, so the text NA is no missing value unless the user says so."""
        coded, missing = texts.dictionary_encode(), Missing(self.dialect.missing.extra, False)
        return cells.to_levels(coded.dictionary, coded.indices, missing)

    def _one_by_one(self, name: str, kind: Kind, values: list[Any], block: Block) -> pa.Array:
        missing, texts = self.dialect.missing, _as_cells(values)
        try:
            nested = (k for k, value in enumerate(values) if isinstance(value, list | dict))
            if kind != "other" and (position := next(nested, None)) is not None:
                raise cells.BadCell(position, "expected one value, found a list or an object.")
            if kind == "number":
                numbers = cells.to_numbers(name, texts, _NUMERALS, missing, None)
                return cells.narrowed(numbers, missing.codes("."))
            if kind == "boolean":
                coded = texts.dictionary_encode()
                return cells.to_booleans(name, coded.dictionary, coded.indices, missing)
            return self._levels(texts)
        except cells.BadCell as bad:
            offset = [offset for offset, _ in _LINES.rows(block.data)][bad.position]
            place = self._place(block, offset)
            raise ValueError(f"{place}, column {quoted(name)}: {bad.problem}") from None


def _nested(types: Mapping[Path, pa.DataType]) -> list[pa.Field]:
    inner: dict[str, dict[Path, pa.DataType]] = defaultdict(dict)
    for (key, *rest), type_ in types.items():
        inner[key][tuple(rest)] = type_
    if any(() in own and len(own) > 1 for own in inner.values()):
        raise ValueError("a key holds both values and objects")
    return [
        pa.field(k, own[()] if () in own else pa.struct(_nested(own))) for k, own in inner.items()
    ]


@dataclass(frozen=True, kw_only=True)
class JsonFile(DelimitedFile):
    rows: ClassVar[type[DelimitedRows]] = JsonRows


def inspect_json(
    sources: Sequence[FileSource], options: Options, wanted: Collection[str]
) -> list[JsonFile]:
    """One set of columns for all the files. The ``wanted`` are sought until they are found."""
    sampled = set(np.linspace(0, len(sources) - 1, FILES_SAMPLED).round().astype(int).tolist())
    # JSON is Unicode, so Windows-1252 is never guessed.
    options = replace(options, usual_encoding="utf-8", skip_rows=None)
    missing, dialects = Missing(options.na_values, options.default_na), []
    numerals = Numerals(None, None, trusts_point=True)  # which show a model no decimal mark
    values: dict[Path, list[Any]] = defaultdict(list)
    for position, source in enumerate(sources):
        encoding, head, is_all = head_of(source, options)
        start = len(codecs.BOM_UTF8) * head.startswith(codecs.BOM_UTF8)
        dialect = JsonDialect(
            encoding, _LINES, numerals, missing, {}, 1, start, 0, False, frozenset(), frozenset()
        )
        dialects.append(dialect)
        if position in sampled:
            _sample(source, dialect, head, is_all, values)
    is_whole = _seek_keys(list(zip(sources, dialects, strict=True)), wanted, values)
    outer = {path[:k] for path in values for k in range(1, len(path))}
    columns: dict[str, Column] = {}
    paths: dict[str, Path] = {}
    for path, own in values.items():
        if own or path not in outer:  # an object that is sometimes null is no column
            name = ".".join(path)
            column = _column(name, own, missing)
            columns[name] = replace(column, problem=repeated_name(name, 1 + (name in paths)))
            paths[name] = path
    return [
        JsonFile(
            source=source,
            columns=columns,
            n_bytes=source.n_bytes,
            description="JSON lines" if is_whole else "JSON lines, with the keys of a sample",
            dialect=replace(dialect, paths=paths),
        )
        for source, dialect in zip(sources, dialects, strict=True)
    ]


def _sample(
    source: FileSource, dialect: Dialect, head: bytes, is_all: bool, values: dict[Path, list[Any]]
) -> None:
    """A bad line is reported when it is read, unless it shows the file to be other JSON."""
    windows = [] if is_all else windows_of(source, dialect, len(head))
    lines = [
        line for part in (head[dialect.data_start :], *windows) for _, line in _LINES.rows(part)
    ]
    try:
        first = [record for line in lines[:1] for record in _objects(line, dialect)]
    except _BadLine as bad:
        raise source.error(f"in its first line, {bad.args[1]}") from None
    is_alone = len(lines) == 1 and suffix_of(source.member or source.path) not in SUFFIX_FORMATS
    if is_alone and all(isinstance(value, list | dict) for value in first[0].values()):
        raise source.error(f"it is one JSON document. {_ONE_A_LINE}")
    _add_lines(source, dialect, lines, values)


def _add_lines(
    source: FileSource, dialect: Dialect, lines: Iterable[bytes], values: dict[Path, list[Any]]
) -> None:
    for line in lines:
        with suppress(_BadLine):
            for record in _objects(line, dialect):
                _collect(record, (), values)
        if len(values) > _MOST_COLUMNS:
            raise source.error(f"it has over {_MOST_COLUMNS:,} keys, the limit. {_ONE_A_LINE}")


def _seek_keys(
    files: Sequence[tuple[FileSource, Dialect]],
    wanted: Collection[str],
    values: dict[Path, list[Any]],
) -> bool:
    """Add lines with keys of which the sample has no value. Whether all lines were searched."""

    def is_found() -> bool:
        return {".".join(path) for path in values}.issuperset(wanted)

    n_bytes = 0
    for source, dialect in files:
        if n_bytes + source.n_bytes > _SEARCHED_BYTES and is_found():
            return False
        for block in stream_blocks(source, dialect.encoding, _LINES, dialect.data_start):
            filled = [path for path, own in values.items() if own]
            if (n_bytes := n_bytes + len(block.data)) > _SEARCHED_BYTES and is_found():
                return False
            known = {json.dumps(key, ensure_ascii=False).encode() for p in filled for key in p}
            for key in sorted(set(_KEY.findall(block.data)) - known):
                found = re.finditer(re.escape(key) + _HAS_VALUE, block.data)
                places = (own.start() for own in islice(found, _LINES_FOR_A_KEY))
                _add_lines(source, dialect, (_line_at(block.data, at) for at in places), values)
            # A known key may come up in another object, as id does in user.id.
            for name in set(wanted).difference(map(".".join, values)):
                keys = [json.dumps(key, ensure_ascii=False).encode() for key in name.split(".")]
                if known.issuperset(keys):
                    lines = (own for own in block.data.splitlines() if all(k in own for k in keys))
                    _add_named(source, dialect, lines, name, values)
    return True


def _add_named(
    source: FileSource,
    dialect: Dialect,
    lines: Iterable[bytes],
    name: str,
    values: dict[Path, list[Any]],
) -> None:
    def has_it(line: bytes) -> bool:
        with suppress(_BadLine):
            path = tuple(name.split("."))
            return any(_value_at(record, path) is not None for record in _objects(line, dialect))
        return False

    _add_lines(source, dialect, islice(filter(has_it, lines), _LINES_FOR_A_KEY), values)


def _line_at(data: bytes, offset: int) -> bytes:
    end = data.find(b"\n", offset)
    return data[data.rfind(b"\n", 0, offset) + 1 : end if end >= 0 else None]


def _collect(record: dict[str, Any], path: Path, values: dict[Path, list[Any]]) -> None:
    for key, value in record.items():
        if isinstance(value, dict):
            _collect(value, (*path, key), values)
        else:
            values[*path, key] += () if value is None else (value,)


def _column(name: str, values: list[Any], missing: Missing) -> Column:
    if any(isinstance(value, list) for value in values):
        return Column("other")
    texts = cells.stripped(_as_cells(values))
    column = guess_columns([name], texts, _NUMERALS, missing).columns[name]
    column = replace(column, doubt=None)
    if not values or not all(isinstance(value, str) for value in values):
        return column
    if column.kind is None or cells.matching(texts, "0[0-9]+").any():
        return replace(column, kind="text")
    has_fractions = cells.matching(texts, r"[-+]?[0-9]*[.eE][-+0-9eE]+").any()
    return (
        replace(column, doubt=_QUOTED) if column.kind == "number" and not has_fractions else column
    )
