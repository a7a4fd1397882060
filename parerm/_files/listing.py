"""Paths, folders and globs into an ordered list of files."""

import posixpath
import re
import zipfile
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import fsspec

from parerm._files.file_source import FileSource, version_of
from parerm._text import listed, printable, quoted

_COMPRESSIONS = {
    "gzip": rb"\x1f\x8b",
    "zstd": rb"\x28\xb5\x2f\xfd",
    "xz": rb"\xfd7zXZ\x00",
    "lz4": rb"\x04\x22\x4d\x18",
    "bz2": rb"BZh[1-9]1AY",
    "zip": rb"PK\x03\x04|PK\x05\x06",
}
_USUAL_COMPRESSION = 4
_PACKED = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz|lz4|zip)$", re.IGNORECASE)
# In order of preference: next to CSV files, a .txt file is probably their description.
_DATA_SUFFIXES = (
    (".parquet", ".parq", ".pq", ".csv", ".tsv", ".tab", ".psv", ".libsvm", ".svm", ".svmlight"),
    (".txt", ".dat", ".data"),
)


def suffix_of(path: str) -> str:
    """The lower-case suffix under that of any compression."""
    return posixpath.splitext(_PACKED.sub("", path))[1].lower()


def list_files(
    paths: Sequence[str], storage_options: Mapping[str, Any] | None
) -> tuple[list[FileSource], list[str]]:
    """The files in the order given, and the names of those in folders that are not data."""
    found: list[tuple[Any, str, Mapping[str, Any]]] = []
    passed_over: list[str] = []
    for given in paths:
        try:
            filesystem, path = fsspec.url_to_fs(given, **(storage_options or {}))
            files = _expand(filesystem, path, given, passed_over)
        except (OSError, ImportError) as error:
            raise ValueError(f"Cannot read {quoted(given)}: {printable(error)}") from error
        found += [(filesystem, name, files[name]) for name in sorted(files, key=_natural_order)]
    counts = Counter((str(filesystem.protocol), path) for filesystem, path, _ in found)
    if twice := [path for (_, path), count in counts.items() if count > 1]:
        raise ValueError(
            f"The paths name {listed(twice)} more than once, which would count its rows twice. "
            "Give each file once."
        )
    names = _short_names([path for _, path, _ in found])
    return [
        FileSource(filesystem, path, name, info["size"], version_of(info), n_bytes=info["size"])
        for (filesystem, path, info), name in zip(found, names, strict=True)
    ], passed_over


def _short_names(paths: list[str]) -> list[str]:
    """The paths without the folders that they all share."""
    paths = ["/" + path.lstrip("/") for path in paths]
    shared = len(posixpath.commonpath([posixpath.dirname(path) for path in paths]))
    return [printable(path[shared:].lstrip("/")) for path in paths]


def _expand(filesystem: Any, path: str, given: str, passed_over: list[str]) -> dict[str, Any]:
    filesystem.invalidate_cache()
    if filesystem.exists(path):
        matches = {path: filesystem.info(path)}
    elif wildcard := re.search(r"[*?\[]", path):
        fixed = path.rfind("/", 0, wildcard.start()) + 1
        named_hidden = _is_hidden(path[fixed:])
        matches = {
            name: info
            for name, info in filesystem.glob(path, detail=True).items()
            if named_hidden or not _is_hidden(name[fixed:])
        }
    else:
        raise ValueError(f"There is no file or folder {quoted(given)}. Check the path.")
    files: dict[str, Any] = {}
    for name, info in matches.items():
        if info["type"] == "directory" or (info.get("islink") and filesystem.isdir(name)):
            inside = _walk(filesystem, name)
            files |= {n: inside[n] for n in _data_among(list(inside), passed_over)}
        else:
            files[name] = _of_target(filesystem, name, info)
    if not files:
        raise ValueError(f"{quoted(given)} holds or matches no data files. Check the path.")
    for name, info in files.items():
        if info["type"] != "file" or info["size"] is None:
            raise ValueError(
                f"{quoted(name)} is a stream, and the data must be read more than once. Save it "
                "to a file first."
            )
    return files


def _walk(filesystem: Any, folder: str) -> dict[str, Any]:
    files: dict[str, Any] = {}
    for name, info in filesystem.find(folder, detail=True).items():
        if _is_hidden(name[len(folder) :]) or name.endswith("/"):
            continue
        if info.get("islink") and filesystem.isdir(name):
            files |= _walk(filesystem, name)
        else:
            files[name] = _of_target(filesystem, name, info)
    return files


def _of_target(filesystem: Any, name: str, info: Any) -> Any:
    """A listing describes a link itself, and over HTTP gives no sizes."""
    return filesystem.info(name) if info.get("islink") or info["size"] is None else info


def _is_hidden(path: str) -> bool:
    """Such as _SUCCESS, .part-0.crc, __MACOSX and Excel's lock files, but not _year=2024."""
    return any(part.startswith((".", "_", "~$")) and "=" not in part for part in path.split("/"))


def _data_among(names: list[str], passed_over: list[str]) -> list[str]:
    data = [name for name in names if not re.search(r"(?i)(^|/)(readme|licen[cs]e)[^/]*$", name)]
    for suffixes in _DATA_SUFFIXES:
        if known := [name for name in data if suffix_of(name) in suffixes or _is_archive(name)]:
            data = known
            break
    stems: dict[str, str] = {}
    for name in sorted(data):
        stem = _PACKED.sub("", name)
        stem = posixpath.splitext(stem)[0] if suffix_of(name) in _DATA_SUFFIXES[0] else stem
        if stems.setdefault(stem, name) != name:
            raise ValueError(
                f"{quoted(stems[stem])} and {quoted(name)} seem to be the same table in two forms, "
                "which would count its rows twice. Name the files to read, or use a glob."
            )
    passed_over += sorted(posixpath.basename(name) for name in set(names) - set(data))
    return data


def _is_archive(name: str) -> bool:
    """Such as sales.zip, whose name does not say what it holds."""
    return bool(_PACKED.search(name)) and not suffix_of(name)


def _natural_order(path: str) -> tuple[list[int | str], str]:
    """So that part-2 comes before part-10."""
    parts = re.split(r"([0-9]+)", path)
    return [int(part) if i % 2 else part for i, part in enumerate(parts)], path


def unpack(source: FileSource) -> tuple[list[FileSource], list[str]]:
    """The file with its compression known, or a zip file's data and its other members' names."""
    with source.open() as file:
        start = file.read(8)
        compression = next((c for c, mark in _COMPRESSIONS.items() if re.match(mark, start)), None)
        if compression != "zip":
            n_bytes = source.size * (_USUAL_COMPRESSION if compression else 1)
            return [replace(source, compression=compression, n_bytes=n_bytes)], []
        with zipfile.ZipFile(file) as archive:
            sizes = {info.filename: info.file_size for info in archive.infolist()}
    names = [name for name in sizes if not name.endswith("/") and not _is_hidden(name)]
    if "[Content_Types].xml" in names or "mimetype" in names:
        raise source.error("this is a spreadsheet or a document. Save the sheet as CSV.")
    passed_over: list[str] = []
    members = sorted(_data_among(names, passed_over), key=_natural_order)
    if not members:
        raise source.error("the zip file holds no data files.")
    return [
        replace(
            source,
            compression="zip",
            member=member,
            n_bytes=sizes[member],
            name=f"{source.name}/{printable(member)}" if len(members) > 1 else source.name,
        )
        for member in members
    ], passed_over
