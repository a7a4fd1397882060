"""LIBSVM files: a label and index:value pairs on each line."""

import bisect
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy import sparse

from parerm._columns import Kind
from parerm._files.file_source import FileSource
from parerm._files.layout import Piece, Segment, option, rows_only
from parerm._lazy import sklearn_datasets
from parerm._memory import count_bytes
from parerm._text import quoted
from parerm._typing import Array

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
    pending = b""
    with source.open() as file:
        while chunk := file.read(PIECE_BYTES):
            pending += chunk
            if end := pending.rfind(b"\n") + 1:
                yield pending[:end]
                pending = pending[end:]
    if pending:
        yield pending


@dataclass(frozen=True)
class Numbering:
    """How LIBSVM files number their features. A later file may not show it by itself."""

    n_features: int
    zero_based: bool


@dataclass(frozen=True)
class SparseColumns:
    """Rows with named columns that stay sparse."""

    matrix: Any
    labels: Array
    index: Any  # each row's position in its piece
    names: tuple[str, ...] | None = None  # of the matrix's columns; None if it has all, from x0 on

    def __sizeof__(self) -> int:
        return count_bytes(self)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.matrix.shape)

    def dense(self, names: Sequence[str]) -> dict[str, Array]:
        features = [name for name in names if name != LABEL]
        values = self.matrix[:, self._positions(features)].toarray(order="F")
        columns = dict(zip(features, values.T, strict=True))
        return {name: self.labels if name == LABEL else columns[name] for name in names}

    def __getitem__(self, name: str) -> Array:
        return self.labels if name == LABEL else self.dense([name])[name]

    def select(self, names: Sequence[str]) -> Any:
        """These columns, in the order in which they were asked of the files."""
        if LABEL not in names:
            is_all = len(names) == self.shape[1]
            return self.matrix if is_all else self.matrix[:, self._positions(names)]
        labels = sparse.csr_array(self.labels[:, None])
        return sparse.hstack([self.matrix, labels], format="csr")[:, self._positions(names)]

    def _positions(self, names: Sequence[str]) -> list[int]:
        """The label comes after the matrix's columns."""
        if self.names is None:
            return [self.shape[1] if name == LABEL else int(name[1:]) for name in names]
        position = {name: j for j, name in enumerate([*self.names, LABEL])}
        return [position[name] for name in names]


@dataclass(frozen=True)
class SparseRows(Segment):
    """The lines between two offsets of the decompressed file."""

    start: int
    stop: int
    first_line: int
    n_rows: int
    lowest_is_zero: bool
    highest_index: int
    zero_based: bool = False  # these two are the table's, and are set once all files are scanned
    width: int = 0

    def parse(self) -> SparseColumns:
        with self.source.unchanged():
            data = self._bytes()
            try:
                return self._parsed(data)
            except (ValueError, OverflowError):
                raise self._first_bad_line(data) from None

    def _read(self, kinds: Mapping[str, Kind]) -> pa.Table:
        if not kinds:
            return rows_only(self.n_rows)
        if list(kinds) != [LABEL]:
            return pa.table(self.parse().dense(list(kinds)))
        labels = []  # parsing the features too takes ten times as long
        for line, text in _rows(self._bytes()):
            try:
                labels.append(float(text.split(maxsplit=1)[0]))
            except ValueError:
                raise _bad_line(self._place(line), text) from None
        return pa.table({LABEL: labels})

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

    def _parsed(self, data: bytes) -> SparseColumns:
        matrix, labels = sklearn_datasets.load_svmlight_file(
            io.BytesIO(data), n_features=max(self.width, 1), zero_based=self.zero_based
        )
        indices, starts = (part.astype(np.int32) for part in (matrix.indices, matrix.indptr))
        matrix = sparse.csr_array((matrix.data, indices, starts), shape=(len(labels), self.width))
        return SparseColumns(matrix, labels, range(len(labels)))

    def _first_bad_line(self, data: bytes) -> ValueError:
        rows = list(_rows(data))

        def fails(last: int) -> bool:
            try:
                self._parsed(b"\n".join(text for _, text in rows[: last + 1]))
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
        stop, fill = offset + len(data), len(data) / PIECE_BYTES
        segments.append(
            SparseRows(source, fill, offset, stop, first_line, n_rows, has_zero, highest)
        )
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

    segments: tuple[SparseRows, ...]
    has_all_features: bool = False

    def load_sparse(self) -> SparseColumns:
        """The labels and the piece's features, in the rows that `where` selects."""
        parts = [segment.parse() for segment in self.segments]
        matrices, labels = [p.matrix for p in parts], np.concatenate([p.labels for p in parts])
        matrix = matrices[0] if len(parts) == 1 else sparse.vstack(matrices, format="csr")
        rows, names = SparseColumns(matrix, labels, range(len(labels))), None
        if not self.has_all_features:
            names = tuple(name for name in self.columns if name != LABEL)
            matrix = matrix[:, rows._positions(names)]
        if self.where is None:
            return replace(rows, matrix=matrix, names=names)
        frame = pd.DataFrame(rows.dense(self.where.columns), index=rows.index)
        index = np.flatnonzero(self.where.holds(frame, self.locate))
        return SparseColumns(matrix[index], labels[index], index, names)
