"""What a range of a gzip file's bytes unpacks to, so that one large file can be read in pieces.

Deflate cannot start in the middle. So each process keeps the decompressor's state, of about 40 KB,
at each border that it passes, and goes on from the nearest.
"""

import threading
import zlib
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import IO, Any, Self

from parerm._files.file_source import FileSource

_FEED_BYTES = 1 << 18
_GZIP = 16 + zlib.MAX_WBITS
_FILES_REMEMBERED = 16


class _Cursor:
    """The state after ``packed`` bytes of the file, which have given ``unpacked`` bytes."""

    def __init__(self, packed: int = 0, unpacked: int = 0, state: Any = None) -> None:
        self.packed, self.unpacked, self._state = packed, unpacked, state  # None between members

    def copy(self) -> Self:
        return type(self)(self.packed, self.unpacked, self._state and self._state.copy())

    def advance(self, file: IO[bytes], stop: int, size: int) -> Iterator[bytes]:
        file.seek(self.packed)
        packed = file.read(stop - self.packed)  # at once, since a read may be a request
        if len(packed) < stop - self.packed:
            raise EOFError("it is shorter than its listed size")
        for start in range(0, len(packed), _FEED_BYTES):
            data = packed[start : start + _FEED_BYTES]
            self.packed += len(data)
            while data:
                self._state = self._state or zlib.decompressobj(_GZIP)
                chunk, data = self._state.decompress(data), self._state.unused_data
                self._state = None if self._state.eof else self._state
                self.unpacked += len(chunk)
                yield chunk
        if self.packed == size and self._state:
            raise EOFError("Truncated compressed stream")


class _Borders:
    def __init__(self) -> None:
        self.cursors, self.lock = [_Cursor()], threading.Lock()


@lru_cache(_FILES_REMEMBERED)
def _borders_of(*_file_and_step: object) -> _Borders:
    return _Borders()


class GzipRange:
    """The ``index``-th run of ``step`` packed bytes.

    Attributes
    ----------
    offset : where ``data`` begins in the unpacked file
    """

    def __init__(self, source: FileSource, step: int, index: int) -> None:
        self._packed, size = replace(source, compression=None), source.size
        identity = (source.filesystem.protocol, source.path, size, source.version)
        borders = _borders_of(repr(identity), step)
        with self._packed.open() as file:
            while len(borders.cursors) <= index:
                with borders.lock:  # for one step only, as others may wait for a nearer border
                    if (count := len(borders.cursors)) <= index:
                        cursor = borders.cursors[-1].copy()
                        for _ in cursor.advance(file, count * step, size):
                            pass
                        borders.cursors.append(cursor)
            self._end = borders.cursors[index].copy()
            self.offset, self._after = self._end.unpacked, b""
            self.data = b"".join(self._end.advance(file, min((index + 1) * step, size), size))
        with borders.lock:
            if len(borders.cursors) == index + 1:
                borders.cursors.append(self._end.copy())

    def after(self, n_bytes: int) -> bytes:
        """This many bytes of what follows ``data``, or fewer at the end of the file."""
        end, size = self._end, self._packed.size
        while len(self._after) < n_bytes and end.packed < size:
            with self._packed.open() as file:
                stop = min(end.packed + _FEED_BYTES, size)
                self._after += b"".join(end.advance(file, stop, size))
        return self._after[:n_bytes]
