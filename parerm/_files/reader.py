"""`read`: from paths to a lazy table."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, TypeVar

from parerm._checks import whole_number
from parerm._expression import Expression
from parerm._files import libsvm
from parerm._files.delimited import inspect_delimited, refuse_unmatched
from parerm._files.file_source import FileSource
from parerm._files.layout import FileLayout
from parerm._files.listing import SUFFIX_FORMATS, LeftOut, Listing, list_files, suffix_of, unpack
from parerm._files.parquet import ParquetFile, inspect_parquet
from parerm._files.partitions import folder_values, with_partitions
from parerm._files.read_options import FORMATS, Options, checked_options, strings
from parerm._files.snapshot import Request
from parerm._files.statistics import Footer
from parerm._files.table import FileTable, SparseTable, merged_schema
from parerm._text import counted, listed, quoted
from parerm._warnings import silence, warn

_Path = str | os.PathLike[str]
_Format = Literal["csv", "parquet", "libsvm", "jsonl", "feather", "orc", "stata", "excel"]
S = TypeVar("S")
T = TypeVar("T")

# What the formats start with, other than Parquet and plain text.
_MAGICS = {
    "excel": rb"\xd0\xcf\x11\xe0|PK\x03\x04",
    "feather": rb"ARROW1|\xff{4}..\0\0",
    "orc": rb"ORC.{0,200}[\0-\x08]",
    "stata": rb"<stata_dta>|[\x66-\x73][\x01\x02]\x01",
    "jsonl": rb'(?:\xef\xbb\xbf|\xff\xfe)?[\s\0]*\{[\s\0]*["}]',
}
# Those whose options say how to read their values.
_OF_CELLS = ("csv", "jsonl", "excel", "stata")
# What each other format starts with, and a way to convert it.
_OTHER_FORMATS = {
    rb"FEA1.{0,200}\0": ("a Feather file of the retired version 1", "pandas.read_feather"),
    rb"Obj\x01": ("an Avro file", "polars.read_avro"),
    rb"SQLite format": ("an SQLite database", "pandas.read_sql"),
    rb".{8}DUCK.{2}\0": ("a DuckDB database", "DuckDB's COPY ... TO"),
    rb"\0\x01\0\0Standard (Jet|ACE)": ("an Access database", "Access's export"),
    rb"\$FL[23]@": ("an SPSS file", "pandas.read_spss"),
    rb"\0{12}\xc2\xea\x81\x60|HEADER RECORD\*{7}": ("a SAS file", "pandas.read_sas"),
    rb"RD[XA][23]\n|X\n\0\0\0": ("an R data file", "R's write.csv"),
    rb"MATLAB \d\.\d MAT": ("a MATLAB file", "scipy.io.loadmat"),
    rb"\x89HDF": ("an HDF5 file", "pandas.read_hdf"),
    rb"CDF[\x01\x02\x05]": ("a NetCDF file", "xarray.open_dataset"),
    rb"\x93NUMPY": ("a NumPy array", "numpy.load"),
    rb"\x80[\x02-\x05][\x95c\]}(]": ("a pickle", "the program that wrote it"),
    rb"%PDF-": ("a PDF document", "the program that wrote it"),
    rb"7z\xbc\xaf|Rar!\x1a|.{257}ustar[\0 ][0 ]": ("a 7z, RAR or tar archive", "an unpacker"),
    rb"version https://git-lfs": ("a Git LFS pointer to the data", "git lfs pull"),
}
_START_BYTES = 16 << 10
_N_THREADS = 8  # for waiting on remote files
_MOST_NOTES = 5
_LARGE_STREAM_BYTES = 1 << 30


def read(
    paths: _Path | Iterable[_Path],
    columns: str | Iterable[str] | None = None,
    where: str | None = None,
    *,
    format: _Format | None = None,
    storage_options: Mapping[str, Any] | None = None,
    delimiter: str | None = None,
    quote: str | None = None,
    decimal: str | None = None,
    thousands: str | None = None,
    encoding: str | None = None,
    skip_rows: int | None = None,
    skip_footer: int | None = None,
    names: Iterable[str] | None = None,
    na_values: str | float | Iterable[str | float] | None = None,
    default_na: bool = True,
    text: str | Iterable[str] | None = None,
    n_features: int | None = None,
    zero_based: bool | None = None,
    sheet: str | None = None,
    version: int | str | None = None,
) -> FileTable:
    """Open files, or a Delta Lake or Iceberg table, as one lazy table.

    Only samples and metadata are read now, but LIBSVM files, Arrow streams and workbooks are
    scanned. Settings left at None are detected, and the table's `notes` say what was found.
    Whatever is left out or guessed, and could change a result, also raises a warning.

    Parameters
    ----------
    paths : path or list of paths
        Files, folders, globs or fsspec URLs. Files may be compressed or zipped. A Delta Lake table
        is given by its folder, and an Iceberg table also by a metadata file or a pyiceberg Table.
    columns : list of str, optional
        The columns to offer. By default, all.
    where : str, optional
        Keep the rows on which this condition is true, such as ``"month <= 6 and origin == 'JFK'"``.
        Partitions, files and row groups that it rules out are not read.
    format : {"csv", "parquet", "libsvm", "jsonl", "feather", "orc", "stata", "excel"}, optional
        "csv" stands for any delimited text, and "feather" for any Arrow file or stream.
    storage_options : dict, optional
        Passed to the fsspec file system.
    delimiter, quote : str, optional
        One character each. ``"tab"``, ``"space"`` and ``quote="none"`` are understood.
    decimal, thousands : str, optional
        The marks inside numbers. ``thousands="none"`` allows no separators.
    encoding : str, optional
        Any of Python's text encodings.
    skip_rows, skip_footer : int, optional
        The number of lines above the header, and of rows to leave out at each file's end.
    names : list of str, optional
        The column names of files that have no header.
    na_values : list of str or numbers, optional
        More spellings of a missing value.
    default_na : bool, default True
        Whether the usual spellings, such as NA, are missing. An empty cell always is.
    text : list of str, optional
        Columns to read as text, whatever they look like.
    n_features : int, optional
        The width of LIBSVM files. By default, the least that holds them.
    zero_based : bool, optional
        Whether LIBSVM indices count from 0. By default, only if some file uses that index.
    sheet : str, optional
        The name of a workbook's sheet. By default, its only visible one that holds anything.
    version : int or str, optional
        A Delta Lake table's version, or an Iceberg table's snapshot id, tag or branch. By default,
        the latest.

    Returns
    -------
    FileTable

    Examples
    --------
    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = pathlib.Path(folder, "sales.csv").write_text("shop;price\\nA;1,50\\nB;2,25\\n")
    ...     table = read(folder, where="price > 2")
    >>> table.kinds
    {'shop': 'text', 'price': 'number'}
    >>> table.notes
    ('sales.csv: semicolon-separated UTF-8, decimal comma.',)
    """
    return read_like(locals(), (), {})


def read_like(
    arguments: Mapping[str, Any], na_values: Sequence[str], earlier: Mapping[str, Any]
) -> FileTable:
    """`read` with these arguments, and with the options of earlier files, as in `Options.like`."""
    options = checked_options(arguments)
    format, columns, where = (arguments.get(name) for name in ("format", "columns", "where"))
    if format is not None and format not in FORMATS:
        raise ValueError(f"format must be one of {listed(FORMATS)}, not {format!r}.")
    chosen = None if columns is None else tuple(dict.fromkeys(strings("columns", columns)))
    if chosen == ():
        raise ValueError("columns is empty. Name some columns, or leave it out for all of them.")
    condition = None if where is None else Expression(where, "where")
    request = Request(
        _version(arguments.get("version")), condition.columns if condition else (), chosen or ()
    )
    paths, rules_out = _as_paths(arguments["paths"]), partial(_ruled_out, condition, options.text)
    listing = list_files(paths, arguments.get("storage_options"), request, rules_out)
    if request.version is not None and not listing.snapshots:
        raise ValueError(
            "version (--table-version) applies only to the folder of a Delta Lake or Iceberg "
            "table. Leave it out."
        )
    like = options.like(na_values, earlier)
    listing, files, left_out, layouts = _opened(listing, format, condition, options, like, set())
    passed_over = listed(file.name for file in left_out)
    notes = [f"Left out as empty or not data: {passed_over}."] if left_out else []
    _warn_of_listing(listing, left_out)
    if not layouts:
        return _sparse_table(files, chosen, condition, options, notes)
    return _table(listing, files, layouts, chosen, condition, notes, like)


def _ruled_out(condition: Expression | None, text: Sequence[str], paths: list[str]) -> set[str]:
    if condition is None:
        return set()
    from parerm._files import skipping

    return skipping.by_folders(paths, condition, text)


def _version(given: Any) -> int | str | None:
    """Text stays text, since digits may be an Iceberg table's tag."""
    return given if given is None or isinstance(given, str) else whole_number("version", given, 0)


def _opened(
    whole: Listing,
    format: str | None,
    condition: Expression | None,
    given: Options,
    options: Options,
    doubted: set[str],
) -> tuple[Listing, list["_File"], list[LeftOut], list[FileLayout]]:
    """The files that may have rows to give, and unless they are LIBSVM their layouts."""
    listing = whole
    if condition is not None:
        from parerm._files import skipping

        listing = skipping.before_opening(whole, condition, options.text, doubted)
    try:
        for source in listing.sources if listing.refusals else ():
            if source.path in listing.refusals:
                raise ValueError(listing.refusals[source.path])
        files, left_out = _find_files(listing, format, options.sheet)
    except ValueError as error:
        if listing.sources[0].keeps != "none" or condition is None:
            raise
        raise ValueError(
            f"The data has no rows, since {quoted(condition.text)} rules out every file."
        ) from error
    unopened = (SUFFIX_FORMATS.get(suffix_of(source.path), "csv") for source in listing.skipped)
    given.refuse_unused({*(file.format for file in files), *unopened})
    is_sparse = any(file.format == "libsvm" for file in files)
    layouts = [] if is_sparse else _layouts(files, options, listing)
    is_judged = bool(listing.skipped) or any(source.keeps != "some" for source in listing.sources)
    if condition is not None and is_judged:
        found = skipping.contradicted(layouts, listing, condition, options.text)
        if more := (set(condition.columns) if is_sparse else found) - doubted:
            return _opened(whole, format, condition, given, options, doubted | more)
    return listing, files, left_out, layouts


def _reopened(
    listing: Listing,
    formats: Sequence[tuple[FileSource, str]],
    chosen: tuple[str, ...] | None,
    condition: Expression | None,
    options: Options,
) -> FileTable:
    files = _for_each(lambda pair: _identified(*pair), formats)
    with silence():  # the first opening has warned
        layouts = _layouts(files, options, listing)
        return _table(listing, files, layouts, chosen, condition, [], options)


def _table(
    listing: Listing,
    files: list["_File"],
    layouts: list[FileLayout],
    chosen: tuple[str, ...] | None,
    condition: Expression | None,
    notes: list[str],
    options: Options,
) -> FileTable:
    layouts, outer = with_partitions(layouts, listing)
    paths = tuple(source.path for source in (*(f.source for f in layouts), *listing.skipped))
    schema, skipped = merged_schema(layouts, options.text), list(listing.skipped)
    if condition is not None:
        from parerm._files import skipping

        layouts = skipping.by_footers(layouts, condition, schema)
        notes = skipping.describe(layouts, skipped) + notes
        skipped += [layout.source for layout in layouts if layout.source.keeps == "none"]
        layouts, schema = skipping.without_conflicts(layouts, schema)
        # A folder's name is Unicode, whatever the encoding of its files.
        keys = {key for layout in layouts for key in layout.source.partition}
        is_of_cells = not keys.issuperset(condition.columns)
        refuse_unmatched(layouts, condition.texts if is_of_cells else (), search=True)
    refuse_unmatched(layouts, options.na_values, search=False)
    has_text = any(file.format in _OF_CELLS for file in files)
    formats = [(file.source, file.format) for file in files]
    used = set(chosen or schema.kinds)
    needed = used.union(condition.columns if condition else ())
    _warn_of_guesses(layouts, {name: why for name, why in schema.doubts.items() if name in needed})
    notes = _detection_notes(layouts, used - set(options.text)) + notes
    return FileTable(
        notes=tuple(notes),
        n_bytes=sum(layout.n_bytes for layout in layouts if layout.source.keeps != "none"),
        _paths=paths,
        _chosen=chosen,
        _where=condition,
        _files=tuple(layouts),
        _stored_schema=schema,
        _options=options if has_text else None,
        _reopen=partial(_reopened, listing, formats, chosen, condition) if has_text else None,
        _table_format=next((snapshot.format for snapshot in listing.snapshots.values()), None),
        _outer=outer.difference(options.text),
        _skipped=tuple(skipped),
    )


def _warn_of_listing(listing: Listing, left_out: Sequence[LeftOut]) -> None:
    if suspects := [file.name for file in left_out if file.may_be_data]:
        warn(
            f"Left out {counted(len(suspects), 'file')} that may be data: {listed(suspects)}. To "
            "choose the files yourself, give their paths or a glob such as folder/*.csv."
        )
    for doubt in listing.doubts:
        warn(doubt)


def _warn_of_guesses(layouts: Sequence[FileLayout], by_column: Mapping[str, str]) -> None:
    names = defaultdict(list)
    for layout in layouts:
        for doubt in layout.doubts:
            names[doubt].append(layout.source.name)
    of_files = [f"{_first_of(files)}: {doubt}" for doubt, files in names.items()]
    for doubt in [*of_files[:_MOST_NOTES], *by_column.values()]:
        warn(doubt)


@dataclass(frozen=True)
class _File:
    source: FileSource
    format: str
    start: bytes


def _as_paths(paths: Any) -> list[str]:
    is_many = isinstance(paths, Iterable) and not isinstance(paths, str | bytes)
    is_table_or_stream = hasattr(paths, "columns") or hasattr(paths, "read")
    items = list(paths) if is_many and not is_table_or_stream else [paths]
    items = [getattr(item, "metadata_location", item) for item in items]  # of a pyiceberg Table
    for item in items:
        if not isinstance(item, str | os.PathLike):
            raise TypeError(f"read takes a path or a list of paths, not {type(item).__name__}.")
    if not items or "" in items:
        raise ValueError("No path was given. Name a file, a folder or a glob.")
    return [os.fspath(item) for item in items]


def _for_each(function: Callable[[S], T], sources: Sequence[S]) -> list[T]:
    with ThreadPoolExecutor(_N_THREADS) as pool:
        return list(pool.map(function, sources))


def _find_files(
    listing: Listing, format: str | None, sheet: str | None
) -> tuple[list[_File], list[LeftOut]]:
    unpacked = _for_each(unpack, listing.sources)
    left_out = listing.left_out + [file for _, others in unpacked for file in others]
    members = [member for found, _ in unpacked for member in found]
    files = _for_each(lambda source: _identified(source, format, sheet), members)
    empty = [LeftOut(file.source.name, may_be_data=False) for file in files if not file.start]
    if len(empty) == len(files):
        raise files[0].source.error("the file is empty.")
    return [file for file in files if file.start], left_out + empty


def _identified(source: FileSource, format: str | None, sheet: str | None = None) -> _File:
    with source.open() as file:
        start = file.read(_START_BYTES)
    if start.startswith(b"PAR1") and b"\0" in start:
        format = format or "parquet"
    known = (name for name, magic in _MAGICS.items() if re.match(magic, start, re.DOTALL))
    format = format or next(known, None)
    if format == "excel" and source.sheet is None:
        return _identified(source.with_sheet(sheet), format)
    format = format or SUFFIX_FORMATS.get(suffix_of(source.member or source.path))
    for magic, (name, tool) in _OTHER_FORMATS.items():
        if re.match(magic, start, re.DOTALL):
            raise source.error(
                f"this is {name}. Give the table as CSV or Parquet, by way of {tool}."
            )
    if format in ("parquet", "feather", "orc") and not start:
        raise source.error(
            "the file is empty, as after a failed write. Restore it or leave it out."
        )
    return _File(source, format or ("libsvm" if libsvm.looks_like_libsvm(start) else "csv"), start)


def _inspect_stored(listing: Listing, source: FileSource) -> ParquetFile:
    """With as much of the footer as a filter or an Iceberg table needs."""
    names, snapshot = listing.request.bounded, listing.snapshots.get(source.path)
    if snapshot is None or snapshot.field_ids is None:
        return inspect_parquet(source, partial(Footer.of, names=names, ids=()) if names else None)
    ids = {snapshot.field_ids[name] for name in names if name in snapshot.field_ids}
    return inspect_parquet(source, partial(Footer.of, names=names, ids=ids))


def _layouts(files: list[_File], options: Options, listing: Listing) -> list[FileLayout]:
    formats = {file.format for file in files}
    found = {
        format: iter(_inspected([f for f in files if f.format == format], options, listing))
        for format in sorted(formats)
    }
    layouts = [next(found[file.format]) for file in files]
    if not any(layout.columns for layout in layouts):
        raise files[0].source.error("the file is empty.")
    return [layout for layout in layouts if layout.columns]


def _inspected(files: list[_File], options: Options, listing: Listing) -> Sequence[FileLayout]:
    """Of files that have one format. The rarer ones' modules are imported only if needed."""
    sources, starts = [file.source for file in files], [file.start for file in files]
    match files[0].format:
        case "csv":
            return inspect_delimited(sources, starts, options)
        case "excel":
            # A cell with a comma is text, and the sheet does not show whether 1,100 is 1.1.
            as_csv = replace(options, delimiter=",", quote='"', encoding="utf-8", thousands="")
            return inspect_delimited(sources, starts, replace(as_csv, decimal="."))
        case "jsonl":
            from parerm._files.json_lines import inspect_json

            keys = {key for source in listing.sources for key in folder_values(source.path, ())}
            wanted = {*listing.request.bounded, *listing.request.chosen, *options.text}
            return inspect_json(sources, options, wanted - keys)
        case "stata":
            from parerm._files.stata import inspect_stata

            return [inspect_stata(source, options) for source in sources]
        case "feather" | "orc":
            from parerm._files.columnar import inspect_columnar

            return _for_each(lambda file: inspect_columnar(file.source, file.start), files)
    stored = _for_each(partial(_inspect_stored, listing), sources)
    for i, file in enumerate(stored):
        if i and file.columns == (last := stored[i - 1]).columns:  # one copy keeps the table small
            stored[i] = replace(file, columns=last.columns, strings=last.strings)
    return stored


def _first_of(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1:,} more"


def _detection_notes(layouts: Sequence[FileLayout], columns: set[str]) -> list[str]:
    common = Counter(layout.description for layout in layouts).most_common(_MOST_NOTES)
    notes = [
        f"{_first_of([f.source.name for f in layouts if f.description == found])}: {found}."
        for found, _ in common
    ]
    if rest := len(layouts) - sum(count for _, count in common):
        notes.append(f"{counted(rest, 'more file')} in other forms.")
    remarks = {
        name: f"{layout.source.name}, column {quoted(name)}: {remark}"
        for layout in reversed(layouts)
        for name, remark in layout.remarks.items()
        if name in columns
    }
    notes += list(remarks.values())[:_MOST_NOTES]
    notes += [
        f"{layout.source.name} cannot be split, so one thread reads it and holds the columns in "
        "use. Unpack it as UTF-8, or divide it, to read it in parallel."
        for layout in layouts
        if layout.n_bytes > _LARGE_STREAM_BYTES and len(layout.segments()) == 1
    ][:1]
    return notes


def _sparse_table(
    files: list[_File],
    chosen: tuple[str, ...] | None,
    condition: Expression | None,
    options: Options,
    notes: list[str],
) -> SparseTable:
    if other := next((file for file in files if file.format != "libsvm"), None):
        raise other.source.error(
            "it is not LIBSVM as the other files are. Read one kind at a time."
        )
    rows = [segment for file in files for segment in libsvm.scan(file.source)]
    zero_based = options.zero_based
    if zero_based is None:
        zero_based = any(segment.lowest_is_zero for segment in rows)
    width = libsvm.width_needed(rows, zero_based, options.n_features)
    detected = (
        f"{_first_of([f.source.name for f in files])}: LIBSVM, {counted(width, 'feature')}, index "
        f"{0 if zero_based else 1} is x0."
    )
    return SparseTable(
        (detected, *notes),
        sum(segment.stop - segment.start for segment in rows),
        tuple(file.source.path for file in files),
        chosen,
        condition,
        _rows=tuple(rows),
        _width=width,
        zero_based=zero_based,
        _is_base_given=options.zero_based is not None,
    )
