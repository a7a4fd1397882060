"""One file: its decompressed bytes, and whether it has changed."""

import hashlib
import io
import lzma
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import lru_cache
from typing import IO, Any, Literal, TypeAlias

import pyarrow as pa
from fsspec.implementations.local import LocalFileSystem

from parerm._files.excel import WorkbookError, sheet_as_csv
from parerm._files.store import Store, StoreError, UnreachableError, unsigned
from parerm._text import printable

Keeps: TypeAlias = Literal["none", "some", "all"]

_VERSION_KEYS = ("ETag", "etag", "generation", "mtime", "LastModified", "Last-Modified", "created")
FEWEST_TELLING_ROWS = 5
_DAMAGE = (OSError, EOFError, pa.ArrowException, zipfile.BadZipFile, zlib.error, lzma.LZMAError)


# A sheet is opened several times, and to parse it takes far longer than to fetch it.
_converted_sheet = lru_cache(4)(sheet_as_csv)


def digest(*facts: object) -> str:
    content = b"".join(f if isinstance(f, bytes) else ascii(f).encode() for f in facts)
    return hashlib.sha256(content).hexdigest()[:16]


def version_of(info: Mapping[str, Any]) -> str:
    """Whatever the file system offers that changes when the contents do."""
    version = next((info[key] for key in _VERSION_KEYS if info.get(key) is not None), "")
    # Some file systems give a time as a number in listings, and as a datetime for one file.
    # Some quote an ETag in only one of the two.
    return str(version.timestamp() if isinstance(version, datetime) else version).strip('"')


@dataclass(frozen=True)
class FileSource:
    """A file, or one member of a zip file.

    Attributes
    ----------
    content : a digest of its size and its ends, by which a copy is known. Empty if it has so few
        distinct rows that another file may well be the same.
    found_in : digests of its folder, and of the folder or glob that was given
    searched : those of them that were taken whole
    sheet : of a workbook, which then reads as the CSV file of that sheet
    keeps : which of its rows the table's filter keeps, as far as is known without reading them
    """

    filesystem: LocalFileSystem | Store = field(repr=False)
    path: str = field(repr=False)  # which may hold a URL's signature
    name: str  # the shortest path that tells it from the table's other files
    size: int
    version: str
    n_bytes: int  # once decompressed; an estimate, except in a zip file
    compression: str | None = None
    member: str | None = None
    partition: Mapping[str, str | None] = field(default_factory=dict, hash=False)  # from key=value/
    # The file's own name for each column that a table's log has renamed, or spells otherwise.
    spellings: Mapping[str, str] = field(default_factory=dict, hash=False)
    content: str = ""
    found_in: tuple[str, ...] = ()
    searched: tuple[str, ...] = ()
    sheet: str | None = None
    keeps: Keeps = "some"

    @property
    def is_local(self) -> bool:
        return isinstance(self.filesystem, LocalFileSystem)

    def error(self, problem: str) -> ValueError:
        return ValueError(f"{self.name}: {problem}")

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """The decompressed bytes. Whatever goes wrong in reading them names the file."""
        if self.sheet is not None:
            yield io.BytesIO(self._sheet(self.sheet)[1])
            return
        try:
            with ExitStack() as stack:
                yield self._decompressed(stack.enter_context(self._open_raw()), stack)
        except MemoryError:
            raise
        except StoreError as error:
            raise UnreachableError(f"{self.name}: {error}") from None
        except _DAMAGE as error:
            reason = printable(" ".join(str(error).split())[:200].rstrip("."))
            raise self.error(
                f"cannot be read ({reason}). If it is damaged or cut short, restore it or leave "
                "it out."
            ) from error

    def with_sheet(self, wanted: str | None) -> "FileSource":
        """A workbook's sheet of this name, or its only one."""
        name, rows = self._sheet(wanted or "")
        is_telling = len(set(rows[:1_000_000].splitlines())) > FEWEST_TELLING_ROWS
        return replace(self, sheet=name, n_bytes=len(rows), content=digest(rows) * is_telling)

    def _sheet(self, wanted: str) -> tuple[str, bytes]:
        with replace(self, sheet=None).open() as file:
            content = file.read()
        try:
            return _converted_sheet(content, wanted)
        except WorkbookError as error:
            raise self.error(str(error)) from None

    def _open_raw(self) -> Any:
        if self.is_local:
            return pa.OSFile(self.path)  # pyarrow then reads without the GIL
        # Decompressors ask for a little at a time; every other read is of a known range.
        cache = "none" if self.compression is None else "readahead"
        return self.filesystem.open(self.path, cache_type=cache, block_size=8 << 20)

    def _decompressed(self, raw: Any, stack: ExitStack) -> Any:
        if self.compression is None:
            return raw
        if self.compression == "xz":
            return stack.enter_context(lzma.open(raw))
        if self.compression == "zip":
            archive = stack.enter_context(zipfile.ZipFile(raw))
            try:
                return stack.enter_context(archive.open(str(self.member)))
            except RuntimeError as error:  # a password, or a method that Python lacks
                raise self.error(f"{printable(error)}. Unpack the zip file first.") from error
        return stack.enter_context(
            pa.input_stream(raw, compression=self.compression, buffer_size=1 << 20)
        )

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Refuse the outcome of a read, good or bad, if the file has changed under it."""
        try:
            yield
        except Exception:
            self._check_version()
            raise
        self._check_version()

    def _check_version(self) -> None:
        self.filesystem.invalidate_cache(self.path)
        try:
            info = self.filesystem.info(self.path)
        except FileNotFoundError:
            raise UnreachableError(
                f"{self.name}: {printable(unsigned(self.path))} is gone, or this machine cannot "
                "see it. On a cluster, every worker needs the files at the same path."
            ) from None
        except StoreError as error:
            raise UnreachableError(f"{self.name}: {error}") from None
        if (info["size"], version_of(info)) != (self.size, self.version):
            raise self.error(
                "the file has changed since it was first read. Run again once nothing writes to it."
            ) from None
