"""Which of the files in a folder or a zip file are the table."""

import posixpath
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from parerm._files.urls import unsigned
from parerm._text import quoted

START_BYTES = 4096
_PACKED = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz|lz4|zip)$", re.IGNORECASE)
_TABLE_SUFFIXES = (
    *(".parquet", ".parq", ".pq", ".csv", ".tsv", ".tab", ".psv"),
    *(".libsvm", ".svm", ".svmlight"),
)
# Next to files of the kinds above, these are probably their description.
_TEXT_SUFFIXES = (".txt", ".dat", ".data")
_NEVER_DATA = re.compile(
    r"(?i)\.(md|rst|pdf|docx?|html?|png|jpe?g|svg|py|r|rmd|ipynb|sh|sql|ya?ml|toml|ini|cfg|log"
    r"|crc|md5|sha\d*|names|bib)$"
)
_DESCRIPTION = re.compile(r"(?i)(readme|licen[cs]e)(?![a-z])")


@dataclass(frozen=True)
class LeftOut:
    name: str
    may_be_data: bool


def suffix_of(path: str) -> str:
    """The lower-case suffix under that of any compression."""
    return posixpath.splitext(_PACKED.sub("", unsigned(path)))[1].lower()


def is_hidden(path: str) -> bool:
    """Such as _SUCCESS, .part-0.crc, __MACOSX and Excel's lock files, but not _year=2024."""
    return any(part.startswith((".", "_", "~$")) and "=" not in part for part in path.split("/"))


def hidden_tables(paths: Iterable[str]) -> list[LeftOut]:
    """Of hidden paths, those such as _2024.csv, which are no tool's copy or unfinished work."""
    bookkeeping = re.compile(r"(^|/)([._][^/=]*/|\._|~\$)")
    return [
        LeftOut(path.lstrip("/"), may_be_data=True)
        for path in paths
        if suffix_of(path) in _TABLE_SUFFIXES and not bookkeeping.search(path)
    ]


def data_among(
    names: list[str], read_start: Callable[[str], bytes]
) -> tuple[list[str], list[LeftOut]]:
    """The table's files and the others. ``read_start`` is asked where a name does not tell."""
    data = candidates = [name for name in names if not _is_description(name)]
    for suffixes in (_TABLE_SUFFIXES, _TEXT_SUFFIXES):
        if known := [name for name in candidates if suffix_of(name) in suffixes or _is_zip(name)]:
            data = known + _unnamed_parts(candidates, known[0], read_start)
            break
    _refuse_copies(data)
    others = sorted(set(names) - set(data))
    return data, [LeftOut(posixpath.basename(n), _may_be_data(n, read_start)) for n in others]


def _is_description(path: str) -> bool:
    found = _DESCRIPTION.match(posixpath.basename(path))
    return bool(found and (found[0].lower() == "readme" or suffix_of(path) not in _TABLE_SUFFIXES))


def _is_zip(name: str) -> bool:
    """Such as sales.zip, whose name does not say what it holds."""
    return bool(_PACKED.search(name)) and not suffix_of(name)


def _unnamed_parts(names: list[str], known: str, read_start: Callable[[str], bytes]) -> list[str]:
    """Files with no suffix, as Hive and Athena write, that are Parquet or have a known header."""
    bare = [name for name in names if not suffix_of(name) and not _is_zip(name)]
    header = read_start(known).splitlines()[:1] if bare else []
    starts = ((name, read_start(name)) for name in bare)
    return [n for n, s in starts if s.startswith(b"PAR1") or (s and s.splitlines()[:1] == header)]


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
