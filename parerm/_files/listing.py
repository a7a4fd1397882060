"""Paths, folders, globs and zip files into an ordered list of the files that hold the table."""

import os
import posixpath
import re
import zipfile
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import IO, Any, TypeAlias

from fsspec.implementations.local import LocalFileSystem

from parerm._files import lakehouse
from parerm._files.file_source import (
    FEWEST_TELLING_ROWS,
    FileSource,
    digest,
    version_of,
)
from parerm._files.snapshot import ICEBERG, Request, Snapshot
from parerm._files.store import (
    StoreError,
    UnreachableError,
    connect,
    is_web,
    unsigned,
    without_login,
)
from parerm._text import listed, printable, quoted

# Of some paths, those whose folders show that the filter keeps none of their rows.
RulesOut: TypeAlias = Callable[[list[str]], set[str]]

_SKIPPABLE_FRAME = rb"[\x50-\x5f]\x2a\x4d\x18"  # as pzstd writes first
_COMPRESSIONS = {
    "gzip": rb"\x1f\x8b",
    "zstd": rb"\x28\xb5\x2f\xfd|" + _SKIPPABLE_FRAME,
    "xz": rb"\xfd7zXZ\x00",
    "lz4": rb"\x04\x22\x4d\x18",
    "bz2": rb"BZh[1-9]1AY",
    "zip": rb"PK\x03\x04|PK\x05\x06",
}
_USUAL_COMPRESSION = 4

_START_BYTES = 4096
_TELLING_BYTES = 16 << 10
_FEW_BYTES = 200
_ALL_FILES = re.compile(r"^\*+(\.\w+)*$")
_PACKED = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz|lz4|zip)$", re.IGNORECASE)
# The suffixes that settle a file's format.
SUFFIX_FORMATS = {
    **dict.fromkeys([".parquet", ".parq", ".pq"], "parquet"),
    **dict.fromkeys([".libsvm", ".svm", ".svmlight"], "libsvm"),
    **dict.fromkeys([".jsonl", ".ndjson"], "jsonl"),
    **dict.fromkeys([".feather", ".arrow", ".arrows", ".ipc"], "feather"),
    ".orc": "orc",
}
_TEXT_SUFFIXES = (".txt", ".dat", ".data")
# A folder's data is the first of these that it has. The others probably describe or copy that.
_SUFFIX_RANKS = (
    (".parquet", ".parq", ".pq", ".libsvm", ".svm", ".svmlight", ".csv", ".tsv", ".tab", ".psv"),
    (".jsonl", ".ndjson", ".feather", ".arrow", ".arrows", ".ipc", ".orc", ".dta"),
    _TEXT_SUFFIXES,
    (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"),
)
_TABLE_SUFFIXES = {suffix for rank in _SUFFIX_RANKS for suffix in rank} - {*_TEXT_SUFFIXES}
_NEVER_DATA = re.compile(
    r"(?i)\.(md|rst|pdf|docx?|html?|png|jpe?g|svg|py|r|rmd|ipynb|sh|sql|ya?ml|toml|ini|cfg|log"
    r"|crc|md5|sha\d*|names|bib)$"
)
_DESCRIPTION = re.compile(r"(?i)(readme|licen[cs]e)(?![a-z])")


@dataclass(frozen=True)
class LeftOut:
    name: str
    may_be_data: bool


@dataclass
class Listing:
    """What some paths stand for.

    Attributes
    ----------
    root : the deepest folder that holds all that the paths name
    snapshots : by the path of a file, the table that it is a current part of
    refusals : by the path of such a file, why it cannot be read
    skipped : the files that the filter rules out, which are never opened
    doubts : warnings for the user
    """

    request: Request
    rules_out: RulesOut
    sources: list[FileSource] = field(default_factory=list)
    root: str = ""
    left_out: list[LeftOut] = field(default_factory=list)
    snapshots: dict[str, Snapshot] = field(default_factory=dict)
    doubts: list[str] = field(default_factory=list)
    refusals: dict[str, str] = field(default_factory=dict)
    skipped: list[FileSource] = field(default_factory=list)


def list_files(
    paths: Sequence[str],
    storage_options: Mapping[str, Any] | None,
    request: Request,
    rules_out: RulesOut,
) -> Listing:
    """The files come in the order given."""
    found: list[FileSource] = []
    listing, roots = Listing(request, rules_out), []
    named: dict[tuple[str, str], list[str]] = defaultdict(list)
    stores = {}
    for given in paths:
        try:
            filesystem, path = connect(given, storage_options or {})
            root, files = _expand(filesystem, path, unsigned(given), listing)
        except UnreachableError:
            raise
        except (OSError, ImportError) as error:
            message = f"Cannot read {quoted(unsigned(given))}: {printable(error)}"
            raise UnreachableError(message) from None
        found += _sources(filesystem, root if _is_iceberg_metadata(path) else path, files)
        roots.append(root)
        if path in files and not is_web(path):
            stores[str(filesystem.protocol)] = filesystem
            folder = _real(filesystem, root)
            named[str(filesystem.protocol), folder].append(folder + path[len(root) :])
    _refuse_repeated(found)
    listing.doubts += _doubts_of_named_files(named, stores)
    listing.root = posixpath.commonpath([rooted(root) for root in roots])
    names = _short_names([source.path for source in found])
    listing.sources = [replace(s, name=name) for s, name in zip(found, names, strict=True)]
    return listing


def _refuse_repeated(sources: Sequence[FileSource]) -> None:
    alike = Counter((unsigned(source.path), source.size) for source in sources)
    counts = Counter[tuple[str, ...]]()
    for source in sources:
        place: tuple[str, ...] = place_of(source.filesystem, source.path)
        # A query may be a signature, or may choose the file. Only the contents tell which.
        if alike[unsigned(source.path), source.size] > 1 and is_web(source.path):
            named = replace(source, name=printable(unsigned(source.path)))
            if content := unpack(named)[0][0].content:
                place = content, unsigned(source.path)
        counts[place] += 1
    if twice := [unsigned(place[1]) for place, count in counts.items() if count > 1]:
        raise ValueError(
            f"The paths name {listed(twice)} more than once, which would count its rows twice. "
            "Give each file once."
        )


def _sources(filesystem: Any, given: str, files: Mapping[str, Any]) -> Iterator[FileSource]:
    scope = cache(lambda path: digest(place_of(filesystem, path.rstrip("/"))))
    search = () if given in files else (scope(given),)
    is_whole = bool(search) and not re.search(r"[*?\[]", _ALL_FILES.sub("", given.split("/")[-1]))
    for path, info in files.items():
        found_in, size = (*search, scope(posixpath.dirname(unsigned(path)))), info["size"]
        source = FileSource(filesystem, path, "", size, version_of(info), n_bytes=size)
        yield replace(source, found_in=found_in, searched=found_in if is_whole else search)


def place_of(filesystem: Any, path: str) -> tuple[str, str]:
    """The same for any links and spellings that lead to one file or folder."""
    return str(filesystem.protocol), without_login(_real(filesystem, path))


def _real(filesystem: Any, path: str) -> str:
    return os.path.realpath(path) if isinstance(filesystem, LocalFileSystem) else path


def rooted(path: str) -> str:
    """One form for the paths of all file systems, to compare their folders."""
    return posixpath.normpath("/" + unsigned(path).lstrip("/"))


def _short_names(paths: list[str]) -> list[str]:
    """The paths without the folders that they all share."""
    paths = [rooted(path) for path in paths]
    shared = len(posixpath.commonpath([posixpath.dirname(path) for path in paths]))
    return [printable(path[shared:].lstrip("/")) for path in paths]


def _doubts_of_named_files(
    by_folder: Mapping[tuple[str, str], list[str]], stores: Mapping[str, Any]
) -> list[str]:
    by_table: dict[tuple[Any, str, str], list[str]] = defaultdict(list)
    for (protocol, folder), paths in by_folder.items():
        if _may_be_of_a_table(paths):
            for root, format in lakehouse.tables_around(stores[protocol], [folder]).items():
                by_table[stores[protocol], root, format] += paths
    doubts = (lakehouse.doubt_of_named_files(*table, paths) for table, paths in by_table.items())
    return [doubt for doubt in doubts if doubt]


def _expand(filesystem: Any, path: str, shown: str, listing: Listing) -> tuple[str, dict[str, Any]]:
    """The deepest folder before any wildcard, and the path's files in order."""
    filesystem.invalidate_cache()
    wildcard = re.search(r"[*?\[]", unsigned(path))
    try:
        info = filesystem.info(path)
    except OSError as error:
        if not (wildcard or isinstance(error, FileNotFoundError)):
            raise
        info = None
    if info and _is_iceberg_metadata(path):
        root = posixpath.dirname(posixpath.dirname(path))
        snapshot = lakehouse.read_snapshot(filesystem, root, ICEBERG, listing.request, path)
        present = _walk(filesystem, f"{root}/data")  # which spares a request for each file
        files = _logged_files(filesystem, root, snapshot, snapshot.files, present, listing)
    elif info and not _is_folder(filesystem, path, info):
        root, files = posixpath.dirname(unsigned(path)), {path: _file_info(filesystem, path, info)}
    elif info or not wildcard:
        root = path.rstrip("/")  # a partition of a Delta table need have no folder
        files = _table_files(filesystem, root, root, {root: info} if info else {}, listing)
        if not (info or files):
            raise UnreachableError(f"There is no file or folder {quoted(shown)}. Check the path.")
    else:
        fixed = path.rfind("/", 0, wildcard.start()) + 1
        # Otherwise a page of links that fails to load is passed over, and its files with it.
        strict = {"on_error": "raise"} if is_web(path) else {}
        root, matches = path[:fixed].rstrip("/"), filesystem.glob(path, detail=True, **strict)
        if not _is_hidden(path[fixed:]):
            hidden = {name for name in matches if _is_hidden(name[fixed:])}
            listing.left_out += _hidden_tables(sorted(name[fixed:] for name in hidden))
            matches = {name: info for name, info in matches.items() if name not in hidden}
        files = _table_files(filesystem, root, path.rstrip("/"), matches, listing)
    if not files:
        raise ValueError(f"{quoted(shown)} holds or matches no data files. Check the path.")
    for name, info in files.items():
        if info["type"] != "file" or info["size"] is None:
            raise ValueError(
                f"{quoted(unsigned(name))} is a stream, and the data must be read more than once. "
                "Save it to a file first."
            )
    return root, files


def _table_files(
    filesystem: Any, root: str, pattern: str, matches: Mapping[str, Any], listing: Listing
) -> dict[str, Any]:
    """The files among the matches, and the data in the folders among them."""
    walks = {n: _walk(filesystem, n) for n, i in matches.items() if _is_folder(filesystem, n, i)}
    files = {n: _file_info(filesystem, n, info) for n, info in matches.items() if n not in walks}
    everything = files | {name: info for walk in walks.values() for name, info in walk.items()}
    tables = lakehouse.tables_among(everything)
    if not is_web(root) and _may_be_of_a_table(everything):
        folders = {root, *walks, *map(posixpath.dirname, files)}
        if above := re.match(r"(.*?)/[^/]*=", pattern[len(root) :]):
            folders.update(filesystem.glob(root + above[1]) if above[1] else ())
        tables = lakehouse.tables_around(filesystem, folders) | tables
    snapshots = lakehouse.snapshots(filesystem, tables, listing.request)
    managed = tuple(f"{table}/" for table in tables)
    for folder, walk in walks.items():
        names = [name for name in walk if not name.startswith(managed)]
        hidden = {name for name in names if _is_hidden(name[len(folder) :])}
        visible = [name for name in names if name not in hidden]
        data, others = _data_among(visible, partial(_read_start, filesystem), listing.rules_out)
        listing.left_out += others + _hidden_tables(sorted(name[len(folder) :] for name in hidden))
        files |= {name: walk[name] for name in data}
    chosen = sorted((name for name in files if not name.startswith(managed)), key=_natural_order)
    found = {name: _file_info(filesystem, name, everything[name]) for name in chosen}
    for table, snapshot in snapshots.items():
        names = lakehouse.selected(snapshot, table, pattern, is_glob=pattern != root)
        found |= _logged_files(filesystem, table, snapshot, names, everything, listing)
    return _without_superseded_behind_links(filesystem, found, listing)


def _without_superseded_behind_links(
    filesystem: Any, files: Mapping[str, Any], listing: Listing
) -> dict[str, Any]:
    """A link to a partition hides the table around it. Files found so get their real paths."""
    plain = [n for n in files if n not in listing.snapshots and _may_be_of_a_table([n])]
    real = {folder: _real(filesystem, folder) for folder in set(map(posixpath.dirname, plain))}
    linked = {folder: target for folder, target in real.items() if folder != target}
    around = lakehouse.tables_around(filesystem, linked.values())
    tables = lakehouse.snapshots(filesystem, around, listing.request)
    current = {}
    for name, info in files.items():
        folder, base = posixpath.split(name)
        path = f"{linked[folder]}/{base}" if folder in linked else ""
        snapshot = next((s for root, s in tables.items() if path.startswith(f"{root}/")), None)
        if snapshot is None:
            current[name] = info
        elif snapshot.format == ICEBERG:
            raise ValueError(
                f"{quoted(folder)} is a link into an {ICEBERG} table. Give the table's folder."
            )
        elif path in snapshot.files:
            current[path], listing.snapshots[path] = info, snapshot
    return current


def _may_be_of_a_table(names: Collection[str]) -> bool:
    """Tables with a log hold no text, so plain text files are spared the search for one."""
    return not names or any(suffix_of(name) not in (".csv", ".tsv", ".txt") for name in names)


def _is_iceberg_metadata(path: str) -> bool:
    return path.endswith(".metadata.json") and not re.search(r"[*?\[]", path)


def _logged_files(
    filesystem: Any,
    table: str,
    snapshot: Snapshot,
    names: Iterable[str],
    present: Mapping[str, Any],
    listing: Listing,
) -> dict[str, Any]:
    """The details of these files of a table, which are entered in the listing."""
    found = {}
    for name in names:
        listing.snapshots[name] = snapshot
        if name in snapshot.refusals:
            listing.refusals[name] = snapshot.refusals[name]
        if name in present:
            found[name] = _file_info(filesystem, name, present[name])
            continue
        # It lies elsewhere, or was written after the folder was listed.
        filesystem.invalidate_cache()
        try:
            found[name] = filesystem.info(name)
        except FileNotFoundError:
            found[name] = {"type": "file", "size": 0}
            old = "" if listing.request.version is None else ", or choose a later version"
            listing.refusals[name] = (
                f"The {snapshot.format} table {quoted(table)} lists the file "
                f"{quoted(name.removeprefix(f'{table}/'))}, which is not in its folder. Restore "
                f"it{old}."
            )
    return found


def _is_folder(filesystem: Any, name: str, info: Any) -> bool:
    return bool(info["type"] == "directory" or (info.get("islink") and filesystem.isdir(name)))


def _walk(filesystem: Any, folder: str) -> dict[str, Any]:
    files: dict[str, Any] = {}
    for name, info in filesystem.find(folder, detail=True).items():
        is_link = info.get("islink") and not _is_hidden(name[len(folder) :])
        if is_link and filesystem.isdir(name):
            files |= _walk(filesystem, name)
        elif not name.endswith("/"):
            files[name] = info
    return files


def _read_start(filesystem: Any, name: str) -> bytes:
    if not filesystem.isfile(name) or not filesystem.size(name):  # a pipe would never answer
        return b""
    return bytes(filesystem.cat_file(name, start=0, end=_START_BYTES))


def _file_info(filesystem: Any, name: str, info: Any) -> Any:
    """The file's own details: a listing has those of a link to it, and no size over HTTP."""
    return filesystem.info(name) if info.get("islink") or info["size"] is None else info


def _natural_order(path: str) -> tuple[list[int | str], str]:
    """So that part-2 comes before part-10."""
    parts = re.split(r"([0-9]+)", path)
    return [int(part) if i % 2 else part for i, part in enumerate(parts)], path


def unpack(source: FileSource) -> tuple[list[FileSource], list[LeftOut]]:
    """The file with its compression known, or a zip file's data and its other members."""
    with source.open() as file:
        start = file.read(_TELLING_BYTES)
        compression = next((c for c, mark in _COMPRESSIONS.items() if re.match(mark, start)), None)
        if re.match(_SKIPPABLE_FRAME, start) and source.name.endswith(".lz4"):
            compression = "lz4"
        if compression != "zip":
            n_bytes = source.size * (_USUAL_COMPRESSION if compression else 1)
            source = replace(source, compression=compression, n_bytes=n_bytes)
            return [replace(source, content=_content(source, file, start))], []
        with zipfile.ZipFile(file) as archive:
            sizes = {i.filename: i.file_size for i in archive.infolist() if not i.is_dir()}
            checksums = {i.filename: i.CRC for i in archive.infolist()}
    if "[Content_Types].xml" in sizes or "mimetype" in sizes:  # a workbook, or a document
        return [source], []
    for format in lakehouse.tables_among(f"/{name}" for name in sizes).values():
        raise source.error(f"it holds a table of {format}. Unpack the zip file first.")

    def read_start(member: str) -> bytes:
        with replace(source, compression="zip", member=member).open() as file:
            return file.read(_START_BYTES)

    members, left_out = _data_among([name for name in sizes if not _is_hidden(name)], read_start)
    if not members:
        raise source.error("the zip file holds no data files.")
    return [
        replace(
            source,
            compression="zip",
            member=member,
            n_bytes=sizes[member],
            content=digest(checksums[member], sizes[member]) if sizes[member] > _FEW_BYTES else "",
            name=f"{source.name}/{printable(member)}" if len(members) > 1 else source.name,
        )
        for member in sorted(members, key=_natural_order)
    ], left_out + _hidden_tables(filter(_is_hidden, sizes))


def _content(source: FileSource, file: IO[bytes], start: bytes) -> str:
    end, is_text = b"", not (source.compression or start.startswith((b"PAR1", b"ARROW1", b"ORC")))
    if len(set(start.splitlines())) <= FEWEST_TELLING_ROWS if is_text else len(start) <= _FEW_BYTES:
        return ""
    if source.size > len(start) and not start.startswith(b"PAR1"):  # whose footer is added later
        with suppress(ValueError, StoreError):  # a server may send a file only from its start
            file.seek(source.size - _START_BYTES)
            end = file.read(_START_BYTES)
    return digest(source.size, start, end)


def suffix_of(path: str) -> str:
    """The lower-case suffix under that of any compression."""
    return posixpath.splitext(_PACKED.sub("", unsigned(path)))[1].lower()


def _is_hidden(path: str) -> bool:
    """Such as _SUCCESS, .part-0.crc, __MACOSX and Excel's lock files, but not _year=2024."""
    return any(part.startswith((".", "_", "~$")) and "=" not in part for part in path.split("/"))


def _hidden_tables(paths: Iterable[str]) -> list[LeftOut]:
    """The hidden paths that may be data, such as _2024.csv, unlike a tool's temporary files."""
    bookkeeping = re.compile(r"(^|/)([._][^/=]*/|\._|~\$)")
    return [
        LeftOut(path.lstrip("/"), may_be_data=True)
        for path in paths
        if suffix_of(path) in _TABLE_SUFFIXES and not bookkeeping.search(path)
    ]


def _data_among(
    names: list[str], read_start: Callable[[str], bytes], rules_out: RulesOut = lambda _: set()
) -> tuple[list[str], list[LeftOut]]:
    """The table's files and the others. ``read_start`` is asked where a name does not tell."""
    data = candidates = [name for name in names if not _is_description(name)]
    unopened = cache(lambda: rules_out(names))
    for suffixes in _SUFFIX_RANKS:
        if known := [name for name in candidates if suffix_of(name) in suffixes or _is_zip(name)]:
            bare = [name for name in candidates if not suffix_of(name) and not _is_zip(name)]
            data = known + (_unnamed_parts(bare, known, read_start, unopened()) if bare else [])
            break
    _refuse_copies(data)
    others = [name for name in sorted(set(names) - set(data)) if name not in unopened()]
    return data, [LeftOut(posixpath.basename(n), _may_be_data(n, read_start)) for n in others]


def _is_description(path: str) -> bool:
    found = _DESCRIPTION.match(posixpath.basename(path))
    return bool(found and (found[0].lower() == "readme" or suffix_of(path) not in _TABLE_SUFFIXES))


def _is_zip(name: str) -> bool:
    """Such as sales.zip, whose name does not say what it holds."""
    return bool(_PACKED.search(name)) and not suffix_of(name)


def _unnamed_parts(
    bare: list[str], known: list[str], read_start: Callable[[str], bytes], unopened: set[str]
) -> list[str]:
    """Files with no suffix, as Hive and Athena write, that are Parquet or have a known header."""
    header = cache(lambda: read_start(min(known, key=unopened.__contains__)).splitlines()[:1])

    def is_part(start: bytes) -> bool:
        return start.startswith(b"PAR1") or (bool(start) and start.splitlines()[:1] == header())

    return [name for name in bare if name in unopened or is_part(read_start(name))]


def _refuse_copies(names: list[str]) -> None:
    stems: dict[str, str] = {}
    for name in sorted(names):
        stem = _PACKED.sub("", name)
        stem = posixpath.splitext(stem)[0] if suffix_of(name) in _TABLE_SUFFIXES else stem
        if stems.setdefault(stem, name) != name:
            raise ValueError(
                f"{quoted(unsigned(stems[stem]))} and {quoted(unsigned(name))} seem to be the same "
                "table in two forms, which would count its rows twice. Name the files to read, or "
                "use a glob."
            )


def _may_be_data(name: str, read_start: Callable[[str], bytes]) -> bool:
    if _NEVER_DATA.search(name) or (_is_description(name) and suffix_of(name) in ("", ".txt")):
        return False
    start = read_start(name)
    if name.lower().endswith(".json"):  # records, and not one object of settings
        return bool(re.match(rb"\s*(\[|\{.*\}\s*\n\s*\{)", start))
    if suffix_of(name) not in ("", *_TEXT_SUFFIXES) or b"\0" in start:
        return bool(start)
    # Prose has few digits, and no delimiter as often on every line.
    lines = [line for line in start.splitlines() if line.strip()][:10]
    counts = ({line.count(delimiter) for line in lines} for delimiter in b",;\t|")
    has_columns = len(lines) > 1 and any(len(found) == 1 and 0 not in found for found in counts)
    return has_columns or len(re.findall(rb"[0-9]", start)) > 0.2 * len(start)
