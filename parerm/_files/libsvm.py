"""LIBSVM files: a label and index:value pairs on each line."""

from __future__ import annotations

import bisect
import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse
from sklearn.datasets import load_svmlight_file

from parerm._files.file_source import FileSource
from parerm._files.layout import option
from parerm._files.piece import Piece
from parerm._text import quoted

PIECE_BYTES = 16 << 20
MAX_FEATURES = 10_000_000
LABEL = "label"
_BOM = b"\xef\xbb\xbf"
_LINE = re.compile(rb"[-+.0-9][-+.,0-9eE]*(?:[ \t]+qid:\d+)?(?:[ \t]+\d+:[-+.\w]+)*")


def looks_like_libsvm(start: bytes) -> bool:
    for _, line in _rows(start):
        found = _LINE.match(line)
        if found and b":" in found[0]:
            return len(line) - found.end() < 12  # the bytes may end in the middle of a pair
        if not found or found.end() < len(line):
            break
    return False


def _rows(data: bytes) -> Iterator[tuple[int, bytes]]:
    """Each line that holds a row, without its comment, and its number from 0."""
    for number, line in enumerate(data.removeprefix(_BOM).split(b"\n")):
        if text := line.partition(b"#")[0].strip():
            yield number, text


def _blocks(source: FileSource) -> Iterator[bytes]:
    held = b""
    with source.open() as file:
        while chunk := file.read(PIECE_BYTES):
            held += chunk
            if end := held.rfind(b"\n") + 1:
                yield held[:end]
                held = held[end:]
    if held:
        yield held


@dataclass(frozen=True)
class SparseRows:
    """The lines between two offsets of the decompressed file."""

    source: FileSource
    start: int
    stop: int
    first_line: int
    n_rows: int
    lowest_is_zero: bool
    highest_index: int

    @property
    def fill(self) -> float:
        return (self.stop - self.start) / PIECE_BYTES

    def read(self, zero_based: bool, width: int) -> tuple[sparse.csr_array, NDArray[np.float64]]:
        with self.source.unchanged():
            data = self._bytes()
            try:
                return _parse(data, zero_based, width)
            except (ValueError, OverflowError):
                raise self._first_fault(data, zero_based, width) from None

    def labels(self) -> NDArray[np.float64]:
        """Without parsing the features, which takes ten times as long."""
        labels = []
        with self.source.unchanged():
            for line, text in _rows(self._bytes()):
                try:
                    labels.append(float(text.split(maxsplit=1)[0]))
                except ValueError:
                    raise _bad_line(self._place(line), text) from None
        return np.array(labels)

    def locate(self, position: int) -> str:
        return self._place(list(_rows(self._bytes()))[position][0])

    def _place(self, line: int) -> str:
        return f"{self.source.name}, row {self.first_line + line + 1:,}"

    def _bytes(self) -> bytes:
        with self.source.open() as file:
            if self.source.compression is None:
                file.seek(self.start)
            else:
                for offset in range(0, self.start, PIECE_BYTES):
                    file.read(min(PIECE_BYTES, self.start - offset))
            return file.read(self.stop - self.start).removeprefix(_BOM)

    def _first_fault(self, data: bytes, zero_based: bool, width: int) -> ValueError:
        rows = list(_rows(data))

        def fails(last: int) -> bool:
            try:
                _parse(b"\n".join(text for _, text in rows[: last + 1]), zero_based, width)
            except (ValueError, OverflowError):
                return True
            return False

        line, text = rows[bisect.bisect_left(range(len(rows) - 1), True, key=fails)]
        return _bad_line(self._place(line), text)


def _bad_line(place: str, text: bytes) -> ValueError:
    return ValueError(
        f"{place}: expected one label and then index:value pairs with rising indices, found "
        f"{quoted(text[:80].decode(errors='replace'))}. Mend the row."
    )


def _parse(
    data: bytes, zero_based: bool, width: int
) -> tuple[sparse.csr_array, NDArray[np.float64]]:
    matrix, labels = load_svmlight_file(
        io.BytesIO(data), n_features=max(width, 1), zero_based=zero_based
    )
    indices, starts = (part.astype(np.int32) for part in (matrix.indices, matrix.indptr))
    return sparse.csr_array((matrix.data, indices, starts), shape=(len(labels), width)), labels


def scan(source: FileSource) -> list[SparseRows]:
    """The file's segments and index range. Indices rise, so only each line's ends are parsed."""
    segments = []
    offset = first_line = 0
    for data in _blocks(source):
        highest, has_zero, n_rows = -1, False, 0
        for line, text in _rows(data):
            n_rows += 1
            if (colon := text.rfind(b":")) < 0:
                continue
            index = text[max(colon - 20, 0) : colon].split()[-1:]
            if index == [b"qid"]:
                continue
            if not (index and index[0].isdigit()):
                raise _bad_line(f"{source.name}, row {first_line + line + 1:,}", text)
            highest = max(highest, int(index[0]))
            has_zero = has_zero or b" 0:" in text[:80] or b"\t0:" in text[:80]
        if highest > MAX_FEATURES:
            raise source.error(
                f"it uses the index {highest:,}, and the limit is {MAX_FEATURES:,}. Number the "
                "features consecutively."
            )
        stop = offset + len(data)
        segments.append(SparseRows(source, offset, stop, first_line, n_rows, has_zero, highest))
        offset, first_line = stop, first_line + data.count(b"\n")
    return [segment for segment in segments if segment.n_rows]


def width_needed(segments: Sequence[SparseRows], zero_based: bool, width: int | None) -> int:
    for segment in segments:
        if segment.lowest_is_zero and not zero_based:
            raise segment.source.error(
                "it uses the index 0, but the features are numbered from 1. Number all files "
                f"alike, or fit with {option('zero_based')}."
            )
        if width is not None and segment.highest_index + zero_based > width:
            raise segment.source.error(
                f"it uses the index {segment.highest_index:,}, but there are only {width:,} "
                f"features. Fit with {option('n_features')} large enough for every file."
            )
    if width is not None and width > MAX_FEATURES:
        raise ValueError(f"{option('n_features')} must be at most {MAX_FEATURES:,}.")
    return max([width or 0, *(segment.highest_index + zero_based for segment in segments)])


@dataclass(frozen=True)
class SparsePiece(Piece):
    """With `has_all_features`, `columns` does not list them, so that the piece stays small."""

    rows: tuple[SparseRows, ...] = ()
    zero_based: bool = False
    width: int = 0
    has_all_features: bool = field(default=False, repr=False)

    def load_sparse(self) -> tuple[sparse.csr_array, NDArray[np.float64]]:
        """The features among the piece's columns, and the labels, in the rows that are kept."""
        matrix, labels, kept = self._read()
        if not self.has_all_features:
            matrix = matrix[:, [int(name[1:]) for name in self.columns if name != LABEL]]
        return (matrix, labels) if self.where is None else (matrix[kept], labels[kept])

    def load(self) -> pd.DataFrame:
        """The piece's columns, dense: for the labels and a few features."""
        if self.columns == (LABEL,) and not (self.has_all_features or self.where):
            return pd.DataFrame({LABEL: np.concatenate([rows.labels() for rows in self.rows])})
        matrix, labels, kept = self._read()
        features = [f"x{j}" for j in range(self.width)] if self.has_all_features else []
        frame = _dense(matrix, labels, [*self.columns, *features]).iloc[kept]
        return frame.reset_index(drop=True)

    def locate(self, position: int) -> str:
        """As a matrix has no index, the position is among the rows that `where` keeps."""
        return self._locate_row(position if self.where is None else int(self._read()[2][position]))

    def _locate_row(self, position: int) -> str:
        for segment in self.rows[:-1]:
            if position < segment.n_rows:
                return segment.locate(position)
            position -= segment.n_rows
        return self.rows[-1].locate(position)

    def _read(self) -> tuple[sparse.csr_array, NDArray[np.float64], NDArray[np.intp]]:
        matrices, parts = zip(
            *(r.read(self.zero_based, self.width) for r in self.rows), strict=True
        )
        matrix = matrices[0] if len(matrices) == 1 else sparse.vstack(matrices, format="csr")
        labels = np.concatenate(parts)
        if self.where is None:
            return matrix, labels, np.arange(len(labels))
        frame = _dense(matrix, labels, self.where.columns)
        return matrix, labels, np.flatnonzero(self.where.holds(frame, self._locate_row))


def _dense(
    matrix: sparse.csr_array, labels: NDArray[np.float64], names: Sequence[str]
) -> pd.DataFrame:
    features = [name for name in names if name != LABEL]
    values = matrix[:, [int(name[1:]) for name in features]].toarray()
    return pd.DataFrame(values, columns=features).assign(**{LABEL: labels})[list(names)]
