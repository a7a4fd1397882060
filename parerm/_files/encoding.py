"""Text encodings, which charset-normalizer detects.

Files in UTF-8 or a one-byte encoding are parsed as bytes, and only the distinct cells of the
columns in use are decoded: such files can be split, and a bad byte elsewhere does no harm. Others
are turned into UTF-8 as they are read.
"""

from __future__ import annotations

import codecs
import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import IO

import charset_normalizer
import pyarrow as pa
import pyarrow.compute as pc

from parerm._files.file_source import FileSource
from parerm._files.layout import option

# In order of preference: UTF-8 text is often valid Windows-1252 too, and the reverse is very rare.
_CANDIDATES = ["utf_32", "utf_16", "utf_8", "cp1252"]
_BYTEWISE = ("utf-8", "ascii", "cp125", "iso8859", "cp437", "cp85", "mac-", "koi8")
# Accented Latin letters, signs and typographic punctuation, as UTF-8 writes them.
_UTF8_LETTER = r"[\xc2\xc3][\x80-\xbf]|\xe2[\x80\x82][\x80-\xbf]"
# What other alphabets look like in Windows-1252: words of accents alone, and signs for letters.
_NOT_WESTERN = (
    r"^[^A-Za-z]*[\xc0-\xff]{2}[^A-Za-z]*$|[\x81-\x84\x86-\x94\x98-\x9f\xa1\xa2\xa4-\xff]{4}"
    r"|[a-z]{2}[\xb3\xb9\xbf][a-z]|\xa3[\xe0-\xff]"
)


@dataclass(frozen=True)
class Encoding:
    name: str
    is_detected: bool = True  # rather than named by the user

    @classmethod
    def detect(cls, start: bytes, is_whole: bool) -> Encoding:
        """From a file's first bytes. If none fits, it is UTF-8, and reading finds the bad cell."""
        if not is_whole:
            # Cut where no candidate can be inside a character.
            ends = range(len(start) // 4 * 4, 0, -4)
            safe = (k for k in ends if start[k - 1] < 0x80 and not 0xD8 <= start[k - 2] <= 0xDB)
            start = start[: next(safe, 0)]
        # No threshold: the library's is made for prose, and rejects tables of symbols and codes.
        matches = charset_normalizer.from_bytes(
            start, cp_isolation=_CANDIDATES, threshold=math.inf, preemptive_behaviour=False
        )
        name = min((match.encoding for match in matches), key=_CANDIDATES.index, default="utf_8")
        return cls(codecs.lookup(name).name)

    @classmethod
    def like(cls, usual: str, start: bytes, is_whole: bool) -> Encoding:
        """That of earlier files, unless this one shows that it is in Unicode."""
        has_mark = start.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        try:
            codecs.getincrementaldecoder("utf-8")().decode(start, is_whole)
            is_utf8 = b"\0" not in start and not (start.isascii() and "a".encode(usual) == b"a")
        except UnicodeDecodeError:
            is_utf8 = False
        return cls.detect(start, is_whole) if has_mark or is_utf8 else cls(usual, is_detected=False)

    @property
    def is_bytewise(self) -> bool:
        return self.name.startswith(_BYTEWISE)

    @property
    def is_guess(self) -> bool:
        """Unicode shows in the bytes, but nearly any bytes are valid Windows-1252."""
        return self == Encoding("cp1252")

    @property
    def label(self) -> str:
        return "Windows-1252" if self.is_guess else self.name.upper()

    def can_write(self, text: str) -> bool:
        return text.encode(self.name, "ignore").decode(self.name) == text

    def is_garbled(self, text: str) -> bool:
        """Of text that was decoded with bad bytes replaced."""
        if text.isascii() or not self.is_guess:
            return "\ufffd" in text and self.is_detected
        cell = pa.array([text.encode(self.name, "replace")])
        return "\ufffd" in text or pc.match_substring_regex(cell, _NOT_WESTERN)[0].as_py()

    def chunks(
        self, source: FileSource, file: IO[bytes], size: int, start: bytes = b""
    ) -> Iterator[bytes]:
        """The file, after any ``start`` already read, with delimiters and line ends in ASCII."""
        chunks = chain([start] if start else [], iter(lambda: file.read(size), b""))
        try:
            if self.is_bytewise:
                yield from chunks
            else:
                yield from (text.encode() for text in codecs.iterdecode(chunks, self.name))
        except UnicodeError as error:
            raise source.error(
                f"it is cut short, or is not {self.name} text. Name its encoding with "
                f"{option('encoding')}."
            ) from error

    def decode(self, cell: bytes, errors: str = "strict") -> str:
        return cell.decode(self.name if self.is_bytewise else "utf-8", errors)

    def decode_all(self, cells: pa.Array, errors: str = "strict") -> pa.Array:
        """Raises UnicodeDecodeError for a cell that is in another encoding."""
        if pc.string_is_ascii(cells.view(pa.string())).false_count == 0:
            return cells.view(pa.string())
        if errors == "strict" and self.is_guess:
            for cell in cells.filter(pc.match_substring_regex(cells, _NOT_WESTERN))[:1].to_pylist():
                raise UnicodeDecodeError(self.label, cell, 0, len(cell), "it is not Western")
            # Windows-1252 would decode a UTF-8 cell without an error, and garble it.
            for cell in cells.filter(pc.match_substring_regex(cells, _UTF8_LETTER)).to_pylist():
                if cell.decode(errors="ignore").encode() == cell:
                    raise UnicodeDecodeError(self.label, cell, 0, len(cell), "it is UTF-8")
        if self.name == "utf-8" or not self.is_bytewise:
            with contextlib.suppress(pa.ArrowInvalid):  # Python finds the cell at fault
                return cells.cast(pa.string())
        distinct = cells.dictionary_encode()
        texts = [self.decode(cell, errors) for cell in distinct.dictionary.to_pylist()]
        return pa.array(texts, pa.string()).take(distinct.indices)
