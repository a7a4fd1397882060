"""The lazy tables that `read` returns, and one schema for all their files."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from itertools import groupby
from typing import Any, ClassVar

from parerm._columns import Kind, Ranked, empty_frame, most_terms
from parerm._expression import Expression
from parerm._files.cells import HOLDS_DATES
from parerm._files.delimited import DelimitedFile
from parerm._files.file_source import FileSource
from parerm._files.layout import Column, FileLayout, Piece, Remainder, Segment, grouped, option
from parerm._files.libsvm import LABEL, SparsePiece, SparseRows, width_needed
from parerm._files.read_options import Options
from parerm._text import counted, listed, quoted, unknown_column

# Numbers come first, so that words in a few files are an error and never make a factor.
_PRECEDENCE: tuple[Kind, ...] = ("number", "boolean", "text", "date", "other")

UTC_NAMES = {"UTC", "Etc/UTC", "+00:00"}
_UNNAMED = re.compile(r"Unnamed: \d+(\.\d+)?|__index_level_\d+__|__null_dask_index__|\.\.\.1")


@dataclass(frozen=True)
class TableSchema:
    kinds: dict[str, Kind] = field(default_factory=dict)
    levels: dict[str, tuple[str, ...]] = field(default_factory=dict)
    problems: dict[str, str] = field(default_factory=dict)  # raised only if the column is used
    forced_text: frozenset[str] = frozenset()
    doubts: dict[str, str] = field(default_factory=dict)  # guesses that could change a result
    in_utc: set[str] = field(default_factory=set)  # times whose zones differ between files


def merged_schema(files: Sequence[FileLayout], forced_text: Collection[str]) -> TableSchema:
    """Columns are matched by name, and come in the order in which they are first met."""
    distinct: list[FileLayout] = []
    for file in files:
        if not distinct or file.columns != distinct[-1].columns:
            distinct.append(file)
    schema = TableSchema(forced_text=frozenset(forced_text))
    for name in dict.fromkeys(name for file in distinct for name in file.columns):
        views = [(file.source.name, file.columns.get(name)) for file in distinct]
        present = [(file, column) for file, column in views if column is not None]
        stored = {column.kind: file for file, column in present if not column.is_guess}
        seen = stored.keys() - {None} or {column.kind for _, column in present}
        kind = next((kind for kind in _PRECEDENCE if kind in seen), _PRECEDENCE[0])
        schema.kinds[name] = "text" if name in forced_text and "other" not in seen else kind
        if problem := _problem(name, views, stored, name in forced_text):
            schema.problems[name] = problem
        orders = {column.levels for _, column in present if column.levels or not column.is_guess}
        if len(orders) == 1 and (order := orders.pop()):
            schema.levels[name] = order
        elif len(orders) > 1 and any(column.is_ordered for _, column in present):
            if order := _covering_order(orders):
                schema.levels[name] = order
            else:
                schema.doubts[name] = (
                    f"Column {quoted(name)}: the files do not agree on the order of its levels. "
                    "They are sorted, so choose the baseline with reference= (--reference)."
                )
        if name in schema.levels and any(column.is_ordered for _, column in present):
            schema.levels[name] = Ranked(schema.levels[name])
        if kind == "date" and name not in forced_text:
            _note_other_clocks(schema, name, [view for view in present if view[1].kind == "date"])
        for place, column in reversed(present):
            if column.doubt and name not in forced_text:
                schema.doubts[name] = f"{place}, column {quoted(name)}: {column.doubt}"
    for name in forced_text:
        if name not in schema.kinds:
            raise unknown_column(name, schema.kinds, option("text"))
    return schema


def _note_other_clocks(schema: TableSchema, name: str, views: list[tuple[str, Column]]) -> None:
    """Where files store times in ways that may give one day two labels."""
    local = [(file, column.local_date) for file, column in views if column.local_date]
    if 0 < len(local) < len(views):
        other = next(file for file, column in views if not column.local_date)
        schema.problems[name] = (
            f"{local[0][0]}, column {quoted(name)}: dates such as {quoted(local[0][1])} cannot be "
            f"matched with those of {other}. Write them in ISO form, as in 2024-01-31."
        )
    zones = {column.zone: file for file, column in views}
    if len(zones) > 1:
        schema.in_utc.add(name)
    if None in zones and (zone := min(filter(None, zones.keys() - UTC_NAMES), default=None)):
        schema.doubts[name] = (
            f"Column {quoted(name)} has the time zone {zone} in {zones[zone]}. In {zones[None]} it "
            "has none, and is taken as UTC. If those are local times, save them with their zone."
        )


def _covering_order(orders: Collection[tuple[str, ...] | None]) -> tuple[str, ...] | None:
    """The order of which each file has a part, if one file has it all."""
    longest = max((order or () for order in orders), key=len)
    for order in orders:
        if order is None or tuple(filter(set(order).__contains__, longest)) != order:
            return None
    return longest


def _problem(
    name: str, views: list[tuple[str, Column | None]], stored: dict[Kind | None, str], as_text: bool
) -> str | None:
    for file, column in views:
        if column is None:
            other = next(file for file, column in views if column is not None)
            return (
                f"{file}: there is no column {quoted(name)}, though {other} has one. Leave out "
                "the column or the file."
            )
        if column.problem:
            return f"{file}: {column.problem}"
    if as_text and "other" in stored:
        return f"{stored['other']}: column {quoted(name)} has a type that cannot be read as text."
    if len(stored) > 1 and stored.keys() != {"number", "boolean"} and not as_text:
        (first, one_file), (second, another), *_ = stored.items()
        return (
            f"Column {quoted(name)} is of kind {first} in {one_file} but {second} in {another}. "
            f"Store it alike in all files, or pass {option('text', quoted(name))}."
        )
    return None


@dataclass(frozen=True, repr=False, eq=False)
class FileTable:
    """Files as one table. It holds no rows, and is made by `read`.

    Attributes
    ----------
    columns : tuple of str
    kinds : mapping
        Each column's kind: "number", "boolean", "text", "date" or "other".
    levels : mapping
        The order of a text column's levels, where all files store the same one.
    notes : tuple of str
        What was detected, and anything that was ambiguous.
    is_sparse : bool
        Whether the files are LIBSVM.
    zero_based : bool or None
        Whether LIBSVM indices count from 0.
    n_bytes : int
        An estimate of the size once decompressed.
    """

    notes: tuple[str, ...]
    n_bytes: int
    _paths: tuple[str, ...]
    _chosen: tuple[str, ...] | None
    _where: Expression | None
    _files: tuple[FileLayout, ...] = ()
    _stored_schema: TableSchema | None = None
    _options: Options | None = None  # None if no file is delimited text
    _reopen: Callable[[Options], FileTable] | None = None
    zero_based: bool | None = None
    _table_format: str | None = None  # such as Delta Lake
    _skipped: tuple[FileSource, ...] = ()  # by the filter. Some may be among the files too.
    _outer: frozenset[str] = frozenset()  # keys of folders above the paths: columns if asked for
    # By file, the filters whose rows a model already has. A filter of None has kept them all.
    _taken: Mapping[FileSource, tuple[str | None, ...]] = field(default_factory=dict)
    _ids: frozenset[str] = frozenset()  # the columns that only tell labels apart

    is_sparse: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if self._chosen is not None:
            self._check(self._chosen, self._schema.kinds, "columns")
        if self._where is not None:
            self._check(self._where.columns, self._schema.kinds, "where")
            kinds = {name: self._schema.kinds[name] for name in self._where.columns}
            # Trying the condition on no rows finds mistakes of type before any data is read.
            self._where.holds(empty_frame(kinds))

    @property
    def _schema(self) -> TableSchema:
        return self._stored_schema or TableSchema()

    @cached_property
    def kinds(self) -> Mapping[str, Kind]:
        kinds = self._schema.kinds
        if self._chosen is not None:
            return {name: kinds[name] for name in self._chosen}
        return {n: k for n, k in kinds.items() if n not in self._outer} if self._outer else kinds

    @cached_property
    def columns(self) -> tuple[str, ...]:
        return tuple(self.kinds)

    @property
    def levels(self) -> Mapping[str, tuple[str, ...]]:
        return {name: order for name, order in self._schema.levels.items() if name in self.kinds}

    @cached_property
    def _candidates(self) -> tuple[str, ...]:
        """The columns that hold data, which a saved row index does not."""
        if self._chosen is not None or self.is_sparse:
            return self.columns
        return tuple(name for name in self.columns if not _UNNAMED.fullmatch(name))

    def _unsuitable(self, columns: Sequence[str]) -> dict[str, str]:
        """Of these columns, those that look like dates, identifiers or an index, and why."""
        found = {}
        if self._files:
            largest = max(self._files, key=lambda f: (f.source.keeps != "none", f.n_bytes))
            found = largest.unsuitable([name for name in columns if name in largest.columns])
        for name in columns:
            if name not in self.kinds:
                raise unknown_column(name, self.columns, "a feature")
            if _UNNAMED.fullmatch(name):
                found[name] = "it has no name, as with a saved row index"
            elif self.kinds[name] == "date":
                found[name] = HOLDS_DATES
            elif self.kinds[name] == "other":
                found[name] = "it holds neither numbers nor text"
        return {name: found[name] for name in columns if name in found}

    def _pieces(self, columns: Sequence[str]) -> list[Piece]:
        """Recipes for these columns, in row order. Their borders depend only on the files."""
        names = tuple(dict.fromkeys(columns))
        self._check(names, self.kinds, "a column to read")
        pieces, alike = [], (frozenset(self._schema.in_utc), self._ids)
        get = self._taken.get
        for taken, segments in groupby(
            self._segments(), lambda s: get(s.source, ()) if self._taken else ()
        ):
            if None in taken:
                continue
            earlier = tuple(Expression(str(text), "the model's where") for text in taken)
            where = Remainder(self._where, earlier) if earlier else self._where
            self._check(filtered := where.columns if where else (), self._schema.kinds, "where")
            kinds = {name: self._schema.kinds[name] for name in (*names, *filtered)}
            runs = grouped(segments, lambda segment: segment.fill)
            if earlier or where is None:
                pieces += [Piece(run, names, kinds, where, *alike) for run in runs]
                continue
            own = {name: kinds[name] for name in names}
            pieces += [
                Piece(run, names, own, None, *alike)
                if all(segment.source.keeps == "all" for segment in run)
                else Piece(run, names, kinds, where, *alike)
                for run in runs
            ]
        return pieces

    @property
    def _sources(self) -> list[FileSource]:
        """Those with rows to give."""
        sources = dict.fromkeys(self._sources_with_rows())
        return [source for source in sources if None not in self._taken.get(source, ())]

    def _sources_with_rows(self) -> list[FileSource]:
        return [f.source for f in self._files if f.source.keeps != "none" and f.has_rows]

    def _segments(self) -> Sequence[Segment]:
        live = (file for file in self._files if file.source.keeps != "none")
        return [segment for file in live for segment in file.segments()]

    @property
    def _read_options(self) -> dict[str, Any]:
        """How the files write their values: as the user said, and any decimal mark they show."""
        if self._options is None:
            return {}
        dialects = (file.dialect for file in self._files if isinstance(file, DelimitedFile))
        shown = {(d.numerals.decimal, d.syntax.delimiter) for d in dialects if d.numerals.decimal}
        if len(shown) != 1:
            return self._options.of_values
        mark, delimiter = shown.pop()
        return self._options.of_values | {"shown_decimal": mark, "delimiter": delimiter.decode()}

    def _like(self, na_values: Sequence[str], earlier: Mapping[str, Any]) -> FileTable:
        """Read as earlier files were, which had these missing codes and ``_read_options``."""
        if self._options is None or self._reopen is None:
            return self
        options = self._options.like(na_values, earlier)
        table = self if options == self._options else self._reopen(options)

        def with_mark(file: FileLayout) -> FileLayout:
            if not isinstance(file, DelimitedFile) or "shown_decimal" not in earlier:
                return file
            is_alike = file.dialect.syntax.delimiter.decode() == earlier.get("delimiter")
            is_alike |= file.dialect.width == 1
            return file.with_decimal(earlier["shown_decimal"]) if is_alike else file

        return replace(table, _files=tuple(map(with_mark, table._files)))

    def _with_outer_keys(self) -> FileTable:
        return replace(self, _outer=frozenset())

    def _with_bare_rows(self) -> FileTable:
        """With a row of missing values for each row of bare delimiters, as predictions need."""
        return replace(self, _files=tuple(file.with_bare_rows() for file in self._files))

    def _with_ids(self, levels: Collection[str], clusters: Collection[str]) -> FileTable:
        if self._taken:
            return self
        filtered = self._where.columns if self._where else ()
        plain = frozenset(clusters).difference(levels, filtered)
        files = tuple(file.with_ids(plain) for file in self._files) if plain else self._files
        return replace(self, _files=files, _ids=plain.union(levels).difference(filtered))

    def _with_text(self, columns: Sequence[str]) -> FileTable:
        """With these columns read as text too."""
        text = {*self._schema.forced_text, *columns}
        return replace(self, _stored_schema=merged_schema(self._files, text))

    def _check(self, names: Sequence[str], known: Mapping[str, Kind], role: str) -> None:
        for name in names:
            if name not in known:
                raise unknown_column(name, known, role)
            if role != "columns" and name in self._schema.problems:
                raise ValueError(self._schema.problems[name])

    def __getstate__(self) -> dict[str, Any]:
        """Without what is cached, which for wide files is most of the size."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def __repr__(self) -> str:
        size = f"{self.n_bytes / 1e6:,.1f} MB" if self.n_bytes > 1e5 else f"{self.n_bytes:,} bytes"
        lines = [f"FileTable: {counted(len(self._paths), 'file')}, about {size}"]
        for kind in Counter(self.kinds.values()):
            lines.append(f"{kind}: {listed(n for n in self.columns if self.kinds[n] == kind)}")
        if self._where is not None:
            lines.append(f"where: {quoted(self._where.text)}")
        return "\n  ".join([*lines, *self.notes])


@dataclass(frozen=True, repr=False, eq=False)
class SparseTable(FileTable):
    _rows: tuple[SparseRows, ...] = ()
    _width: int = 0
    _is_base_given: bool = False
    _has_models_width: bool = False
    zero_based: bool = False

    is_sparse = True

    @cached_property
    def _schema(self) -> TableSchema:
        n_rows = sum(rows.n_rows for rows in self._rows)
        if self._width > most_terms(n_rows) and not self._has_models_width:
            raise max(self._rows, key=lambda rows: rows.highest_index).source.error(
                f"it would have {self._width:,} features, and the limit is {most_terms(n_rows):,} "
                f"for {counted(n_rows, 'row')}. Number the features consecutively."
            )
        return TableSchema(dict.fromkeys([LABEL, *(f"x{j}" for j in range(self._width))], "number"))

    def _sources_with_rows(self) -> list[FileSource]:
        return [rows.source for rows in self._rows]

    def _segments(self) -> Sequence[Segment]:
        return [replace(rows, zero_based=self.zero_based, width=self._width) for rows in self._rows]

    def _pieces(self, columns: Sequence[str]) -> list[Piece]:
        has_all = [name for name in columns if name != LABEL] == list(self._schema.kinds)[1:]
        pieces = super()._pieces([name for name in columns if name == LABEL or not has_all])
        return [SparsePiece(**vars(piece), has_all_features=has_all) for piece in pieces]

    def _with_width(self, n_features: int, zero_based: bool | None = None) -> FileTable:
        """With this number of features and, if given, its index base."""
        zero_based = self.zero_based if zero_based is None else zero_based
        width = width_needed(self._rows, zero_based, n_features)
        return replace(self, _width=width, zero_based=zero_based, _has_models_width=True)
