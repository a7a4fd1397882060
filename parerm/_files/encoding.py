"""Text encodings, which charset-normalizer detects.

Files in UTF-8 or a one-byte encoding are parsed as bytes, and only the distinct cells of the
columns in use are decoded: such files can be split, and a bad byte elsewhere does no harm. Others
are turned into UTF-8 as they are read.
"""

from __future__ import annotations

import codecs
import contextlib
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

import charset_normalizer
import pyarrow as pa
import pyarrow.compute as pc

from parerm._files.file_source import FileSource
from parerm._files.layout import option

_BYTEWISE = ("utf-8", "ascii", "cp125", "iso8859", "cp437", "cp85", "mac-", "koi8")
_NARROW = ["utf_8", "cp1252"]
_WITH_MARK = ["utf_16", "utf_32"]
_WITHOUT_MARK = ["utf_16_le", "utf_16_be"]
# Bytes up to a point that lies inside no UTF-16 or UTF-32 character.
_WHOLE_CHARACTERS = re.compile(rb"(?s)(?:(?:....)*[^\xd8-\xdb]{4})?")
# Accented Latin letters, signs and typographic punctuation, as UTF-8 writes them.
_UTF8_LETTER = r"[\xc2\xc3][\x80-\xbf]|\xe2[\x80\x82][\x80-\xbf]"


def _detect(data: bytes, candidates: list[str]) -> list[str]:
    """The candidates that fit the bytes, likeliest first."""
    # No threshold: the library's is made for prose, and rejects tables of symbols and codes.
    matches = charset_normalizer.from_bytes(
        data, cp_isolation=candidates, threshold=math.inf, preemptive_behaviour=False
    )
    return [codecs.lookup(match.encoding).name for match in matches]


@dataclass(frozen=True)
class Encoding:
    name: str | None  # None: bytewise, but no bytes have shown which encoding yet
    is_detected: bool = True  # rather than named by the user

    @classmethod
    def of_start(cls, start: bytes) -> Encoding:
        """UTF-16 or UTF-32 if the first bytes show it, or else undecided."""
        start = b"".join(_WHOLE_CHARACTERS.findall(start)[:1])
        # Almost any bytes decode as UTF-16, but a table in it has many zero bytes.
        unmarked = _WITHOUT_MARK if start.count(0) > len(start) / 8 else []
        found = _detect(start, _NARROW + _WITH_MARK + unmarked)
        return cls(found[0] if found and not found[0].startswith(_BYTEWISE) else None)

    def learned(self, data: bytes) -> Encoding:
        """With the encoding that these whole lines or cells show, if it was undecided."""
        if self.name or data.isascii():
            return self
        found = _detect(data, _NARROW)
        # Where both fit it is UTF-8, though the library can rank "Â£5" above "£5".
        return Encoding("utf-8" if "utf-8" in found else next(iter(found), None))

    @property
    def is_bytewise(self) -> bool:
        return self.name is None or self.name.startswith(_BYTEWISE)

    @property
    def label(self) -> str:
        return "Windows-1252" if self == Encoding("cp1252") else (self.name or "utf-8").upper()

    def chunks(self, source: FileSource, file: IO[bytes], size: int) -> Iterator[bytes]:
        """The file as bytes in which delimiters, quotes and line ends are ASCII."""
        chunks = iter(lambda: file.read(size), b"")
        if not self.is_bytewise:
            chunks = (text.encode() for text in codecs.iterdecode(chunks, str(self.name)))
        try:
            yield from chunks
        except UnicodeError as error:
            raise source.error(
                f"it is cut short, or is not {self.name} text. Name its encoding with "
                f"{option('encoding')}."
            ) from error

    @property
    def _cell_codec(self) -> str:
        return self.name if self.name and self.is_bytewise else "utf-8"

    def decode(self, cell: bytes, errors: str = "strict") -> str:
        return cell.decode(self._cell_codec, errors)

    def decode_all(self, cells: pa.Array, errors: str = "strict") -> pa.Array:
        """Raises UnicodeDecodeError for a cell that is in another encoding."""
        if pc.string_is_ascii(cells.view(pa.string())).false_count == 0:
            return cells.view(pa.string())
        as_list = pa.ListArray.from_arrays([0, len(cells)], cells)
        encoding = self if self.name else self.learned(pc.binary_join(as_list, b"\n")[0].as_py())
        if errors == "strict" and encoding == Encoding("cp1252"):
            for cell in cells.filter(pc.match_substring_regex(cells, _UTF8_LETTER)).to_pylist():
                if "utf-8" in _detect(cell, _NARROW):  # the file mixes the two
                    raise UnicodeDecodeError(encoding.label, cell, 0, len(cell), "it is UTF-8")
        if encoding._cell_codec == "utf-8":
            with contextlib.suppress(pa.ArrowInvalid):  # Python finds the cell at fault
                return cells.cast(pa.string())
        distinct = cells.dictionary_encode()
        texts = [encoding.decode(cell, errors) for cell in distinct.dictionary.to_pylist()]
        return pa.array(texts, pa.string()).take(distinct.indices)
