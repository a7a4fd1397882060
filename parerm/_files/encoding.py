"""Text encodings.

Files in UTF-8 or a one-byte encoding are parsed as bytes, and only the distinct cells of the
columns in use are decoded: such files can be split, and a bad byte elsewhere does no harm. Others
are turned into UTF-8 as they are read.
"""

from __future__ import annotations

import codecs
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

import pyarrow as pa

from parerm._files.file_source import FileSource
from parerm._files.layout import option

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_BYTEWISE = ("utf-8", "ascii", "cp125", "iso8859", "cp437", "cp85", "mac-", "koi8")
# The five bytes that Windows-1252 leaves undefined stay control characters, as on Windows.
_WINDOWS_1252 = {b: bytes([b]).decode("cp1252", "ignore") or chr(b) for b in range(0x80, 0xA0)}


@dataclass(frozen=True)
class Encoding:
    name: str | None  # None: UTF-8, and Windows-1252 for a cell that is not valid UTF-8

    @classmethod
    def detect(cls, start: bytes) -> Encoding:
        for mark, name in _MARKS.items():
            if start.startswith(mark):
                return cls(name)
        even, odd = start[0:512:2].count(0), start[1:512:2].count(0)
        if max(even, odd) > len(start[:512]) / 8 > 4 * min(even, odd):
            return cls("utf-16-le" if odd > even else "utf-16-be")
        return cls(None)

    @property
    def is_bytewise(self) -> bool:
        return self.name is None or self.name.startswith(_BYTEWISE)

    def chunks(self, source: FileSource, file: IO[bytes], size: int) -> Iterator[bytes]:
        """The file as bytes in which delimiters, quotes and line ends are ASCII."""
        if self.is_bytewise:
            yield from iter(lambda: file.read(size), b"")
            return
        decoder = codecs.getincrementaldecoder(str(self.name))()
        try:
            while chunk := file.read(size):
                yield decoder.decode(chunk).encode()
            yield decoder.decode(b"", final=True).encode()
        except UnicodeError as error:
            raise source.error(
                f"it is cut short, or is not {self.name} text. Name its encoding with "
                f"{option('encoding')}."
            ) from error

    def decode(self, cell: bytes, errors: str = "strict") -> str:
        if self.name is not None and self.is_bytewise:
            return cell.decode(self.name, errors)
        try:
            return cell.decode()
        except UnicodeDecodeError:
            return cell.decode("latin-1").translate(_WINDOWS_1252)

    def decode_all(self, cells: pa.Array, errors: str = "strict") -> pa.Array:
        if self.name in (None, "utf-8") or not self.is_bytewise:
            try:
                return cells.cast(pa.string())
            except pa.ArrowInvalid:
                pass
        distinct = cells.dictionary_encode()
        texts = [self.decode(cell, errors) for cell in distinct.dictionary.to_pylist()]
        return pa.array(texts, pa.string()).take(distinct.indices)

    def describe(self, start: bytes) -> str:
        if self.name is not None:
            return self.name.upper()
        try:
            codecs.getincrementaldecoder("utf-8")().decode(start)
        except UnicodeDecodeError:
            return "Windows-1252"
        return "UTF-8"
