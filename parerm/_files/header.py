"""Find the delimiter and the header in the first bytes of a delimited file."""

from __future__ import annotations

import codecs
import itertools
import re
from collections import Counter
from dataclasses import dataclass

from parerm._files.blocks import Syntax
from parerm._files.cells import NUMERAL, Missing, are_numbers, normalized
from parerm._files.encoding import Encoding
from parerm._files.file_source import FileSource
from parerm._files.layout import option
from parerm._files.read_options import Options
from parerm._text import counted, listed

MAX_COLUMNS = 100_000
_DELIMITERS = (b"\t", b";", b"|", b",")  # on a tie, the one that is rarer inside cells wins
_ROWS_EXAMINED = 200
_COLUMNS_EXAMINED = 50
_CELLS_EXAMINED = 4 * MAX_COLUMNS
_MOST_HEADER_ROWS = 5
_FEWEST_ROWS_TO_A_LEVEL = 4
_COMMENTS = re.compile(rb"(?:([#%][^\r\n]*+)[\r\n]++)++(?=.)")
UNDER_HEADER = (
    f"delete it, or skip all the header's lines with {option('skip_rows')} and give "
    f"{option('names')}."
)
_is_numeral = re.compile(NUMERAL).fullmatch
_ALIGNED = re.compile(r"(?:^| )[-+.0-9]+  +[-+.0-9]+(?: |$)")
_NA = frozenset(Missing((), defaults=True).in_numbers)


@dataclass(frozen=True)
class Header:
    syntax: Syntax
    names: tuple[str, ...]  # one for each cell of a row; empty where the file gives none
    data_start: int  # in bytes
    n_titles: int  # lines passed over above the header, as skip_rows would count them
    skipped_row: tuple[str, ...] = ()  # one of them that looks like a row of the table


@dataclass(frozen=True)
class _Row:
    start: int
    end: int
    cells: list[str]


@dataclass(frozen=True)
class _Split:
    """What the rows look like under one delimiter."""

    syntax: Syntax
    rows: list[_Row]
    width: int
    filled: list[int]  # the columns that hold something
    numeric: list[int]

    @classmethod
    def of(cls, data: bytes, syntax: Syntax, encoding: Encoding) -> _Split:
        rows: list[_Row] = []
        n_cells = 0
        for at, line in itertools.islice(syntax.rows(data), _ROWS_EXAMINED):
            cells = [normalized(encoding.decode(c, "replace")) for c in syntax.cells(line)]
            rows.append(_Row(at, at + len(line), cells))
            if (n_cells := n_cells + len(cells)) > _CELLS_EXAMINED:
                break
        # Titles come first and footnotes have one cell, so later and wider rows count for more.
        votes: Counter[int] = Counter()
        for i, row in enumerate(rows):
            votes[len(row.cells)] += (len(rows) + i) * (4 if len(row.cells) > 1 else 1)
        width = max(votes, key=votes.__getitem__, default=0)
        body = [row.cells for row in rows if len(row.cells) == width]
        body = body[len(body) // 2 :]
        filled, numeric = [], []
        for j in range(min(width, _COLUMNS_EXAMINED)):
            if values := [cells[j] for cells in body if cells[j] not in _NA]:
                filled.append(j)
                if 2 * sum(map(bool, map(_is_numeral, values))) > len(values):
                    numeric.append(j)
        return cls(syntax, rows, width, filled, numeric)

    def names(self, row: _Row) -> list[str] | None:
        """The row as a name for each column, if it has about the right number of cells."""
        cells = row.cells
        if self.syntax.delimiter == b" " and cells[0] == "#" and len(cells) == self.width + 1:
            return cells[1:]  # as numpy.savetxt writes them
        if len(cells) >= self.width:
            return None if any(cells[self.width :]) else cells[: self.width]
        if len(cells) != self.width - 1:
            return None
        ends_empty = not any(r.cells[-1] for r in self.rows if len(r.cells) == self.width)
        # Either every row ends in a delimiter, or R has written row names under no heading.
        return [*cells, ""] if ends_empty else ["", *cells]

    def is_data(self, names: list[str]) -> bool:
        cells = [names[j] for j in self.numeric if names[j] not in _NA]
        if not cells or not all(map(_is_numeral, cells)):
            return False
        counting = [name for name in names if name.isascii() and name.isdigit() and len(name) < 7]
        first = int(counting[0]) if counting else -1
        in_turn = counting == [str(first + i) for i in range(len(counting))]
        # pandas numbers its columns from 0, and wide tables are headed by years.
        return not (
            in_turn and len(counting) >= max(2, len(cells)) and (first == 0 or first > 1800)
        )

    def is_like_a_row(self, row: _Row) -> bool:
        """Whether it has a cell for each column, and numbers where the table has them."""
        is_full = len(row.cells) == self.width and all(row.cells[j] for j in self.filled)
        return is_full and self.width > 1 and self.is_data(row.cells)

    def has_aligned_numbers(self) -> bool:
        """Whether most rows have a cell of several numbers, set apart by runs of spaces."""
        aligned = [any(map(_ALIGNED.search, row.cells)) for row in self.rows]
        return 2 * sum(aligned) > len(aligned)

    def header(self) -> int | None:
        """The first row that can name the columns, unless it is a title with a better one below."""
        best = None
        for i, row in enumerate(self.rows):
            names = self.names(row)
            if names is None or 2 * sum(bool(names[j]) for j in self.filled) < len(self.filled):
                continue
            if best is not None and not self._is_better(names, self.rows[best]):
                break
            best = i
            is_complete = all(names[j] for j in self.filled if j) and len(row.cells) == self.width
            stands_apart = i + 1 < len(self.rows) and self.rows[i + 1].start > row.end
            is_remark = names[0].startswith("#") or names[0] == "%" or names[0].endswith(":")
            if is_complete and not (stands_apart or is_remark or self.is_data(names)):
                break
        return best

    def under_header(self, at: int, options: Options) -> list[_Row]:
        """The rows below the header that go on with it, such as units or a survey's questions."""
        rows = [row for row in self.rows[at + 1 :] if len(row.cells) == self.width]
        names = self.names(self.rows[at]) or []
        judged = [j for j in self.filled if names and names[j] not in options.text]
        missing = _NA.union(options.na_values)
        found: list[_Row] = []
        for k, row in enumerate(rows[: min(_MOST_HEADER_ROWS, len(rows) - 1)]):
            given = [j for j in judged if row.cells[j] not in missing]
            n_odd = n_usual = n_unmatched = 0
            for j in given:
                cell = row.cells[j]
                if _is_numeral(cell):
                    n_usual += 1
                    continue
                later = [other.cells[j] for other in rows[k + 1 :]]
                body = later[min(_MOST_HEADER_ROWS, len(later) // 2) :]
                if cell in body:
                    return found
                has_levels = len(set(body)) * _FEWEST_ROWS_TO_A_LEVEL <= len(body)
                if j in self.numeric:
                    is_word = not are_numbers([cell])[0]
                    n_odd, n_usual = n_odd + is_word, n_usual + (not is_word)
                else:
                    n_unmatched += has_levels
            # Beside a number, a rare level is just that.
            n_odd += 0 if n_usual else n_unmatched
            is_alone = sum(cell not in missing for cell in row.cells) == 1 < self.width
            if n_odd <= n_usual or (n_odd == 1 and not is_alone):
                break
            found.append(row)
        return found

    def _is_better(self, names: list[str], title: _Row) -> bool:
        if not self.numeric:
            return sum(map(bool, title.cells)) == 1 < sum(map(bool, names))
        return (
            all(names[j] not in _NA and not _is_numeral(names[j]) for j in self.numeric if j)
            and not self.is_data(names)
            and any(names[j] not in _NA for j in self.numeric)
        )

    def _has_no_word(self, row: _Row) -> bool:
        return all(row.cells[j] in _NA or _is_numeral(row.cells[j]) for j in self.numeric)

    def _is_title_of_wider_table(self, at: int) -> bool:
        """Whether the header has a title's padding or gap, and another delimiter splits better."""
        title, *body = self.rows[at : at + 21]
        stands_apart = bool(body) and body[0].start > title.end
        for delimiter in {d.decode() for d in _DELIMITERS if d != self.syntax.delimiter}:
            fewest = min(("".join(row.cells).count(delimiter) for row in body), default=0)
            if fewest >= self.width and (stands_apart or title.cells[-1].endswith(delimiter)):
                return True
        return False

    def score(self) -> tuple[float, ...]:
        """How much the rows look like a table, to compare delimiters: the greater the better."""
        at = self.header()
        if at is None or self.width < 2:
            return (False,)
        body = self.rows[at + 1 :]
        fits = [len(row.cells) == self.width for row in body]
        cells = [cell for row in body[:20] for cell in row.cells[:_COLUMNS_EXAMINED]]
        clean = [not re.search(r"[\t;|,]", cell) or bool(_is_numeral(cell)) for cell in cells]
        is_exact = len(self.rows[at].cells) == self.width
        texts = ["".join(row.cells) for row in body[:20]]
        # Only tabs count, since a column of tags may have a semicolon or a pipe on every row.
        hides_tabs = bool(texts) and all("\t" in text for text in texts)
        return (
            True,
            not self.is_data(self.names(self.rows[at]) or []),
            all(fits[:1]),
            sum(fits) >= 0.9 * len(fits) - 1,
            not hides_tabs,
            not self._is_title_of_wider_table(at),
            all(fits[:1]) and all(map(self._has_no_word, body[:1])),
            -at - 0.5 * (not is_exact),
            sum(clean) / max(len(clean), 1),
        )


def find_header(source: FileSource, start: bytes, encoding: Encoding, options: Options) -> Header:
    """`start` is the beginning of the file, in whole lines."""
    offset = len(codecs.BOM_UTF8) if start.startswith(codecs.BOM_UTF8) else 0
    delimiter = None if options.delimiter is None else options.delimiter.encode()
    if declared := re.compile(rb'(?i)"?sep=([\t -~])"?[,;\t]*(?:\r\n|\r|\n)').match(start, offset):
        delimiter = delimiter or declared[1]
        offset = offset if options.skip_rows else declared.end()
    lines = re.compile(rb"[^\r\n]*+(?:\r\n|\r|\n)").finditer(start, offset)
    for line in itertools.islice(lines, options.skip_rows or 0):
        offset = line.end()
    # Comments above columns that are set apart by spaces would be split into cells too.
    comments = _COMMENTS.match(start, offset) if options.skip_rows is None else None
    if comments and not any(d in start[comments.end() :] for d in _DELIMITERS):
        offset = comments.start(1)  # the last may be the header
    data = start[offset:]
    split = _best_split(data, delimiter, encoding, options)
    if split.width > MAX_COLUMNS:
        raise source.error(
            f"it has {split.width:,} columns, and the limit is {MAX_COLUMNS:,}. Save wide data "
            "as LIBSVM."
        )
    if options.names:
        if split.rows and split.width != len(options.names):
            raise source.error(
                f"its rows have {counted(split.width, 'cell')}, but {option('names')} gives "
                f"{counted(len(options.names), 'name')}."
            )
        return Header(split.syntax, options.names, offset, 0)
    if not split.rows:
        if options.skip_rows:
            raise source.error(f"{option('skip_rows')} leaves no row for the header.")
        return Header(split.syntax, (), offset, 0)
    at = (split.header() or 0) if options.skip_rows is None else 0
    row = split.rows[at]
    names = split.names(row) or row.cells
    if options.skip_rows is None and split.is_data(names):
        raise source.error(
            f"it seems to have no header, since it starts with {listed(names)}. Name the columns "
            f"with {option('names')}, or give the number of lines above the header, perhaps 0, "
            f"with {option('skip_rows')}."
        )
    if more := split.under_header(at, options):
        n_lines = len(start[: offset + more[-1].end].splitlines())
        raise source.error(
            f"its header seems to go on for {counted(len(more), 'more row')}, from "
            f"{listed(filter(None, more[0].cells))}. Delete what is no data, or pass "
            f"{option('skip_rows', str(n_lines))} with {option('names')}. If those are missing "
            f"values, pass them to {option('na_values')}."
        )
    n_lines = len(start[: offset + row.start].splitlines()) if at or comments else 0
    skipped = next((r.cells for r in split.rows[:at] if split.is_like_a_row(r)), ())
    return Header(split.syntax, tuple(names), offset + row.end, n_lines, tuple(skipped))


def _best_split(
    data: bytes, delimiter: bytes | None, encoding: Encoding, options: Options
) -> _Split:
    if options.quote is not None:
        quote = options.quote.encode()
    else:
        quote = b"'" if re.match(rb"'[^'\r\n]*'[,;\t|]'", data) else b'"'

    def split(delimiter: bytes) -> _Split:
        return _Split.of(data, Syntax(delimiter, quote), encoding)

    if delimiter is not None:
        return split(delimiter)
    lines = [encoding.decode(line, "replace").strip() for line in data[:4096].splitlines()[:20]]
    comments = _COMMENTS.match(data)
    present = [d for d in _DELIMITERS if d in data[comments.end() if comments else 0 :]]
    has_one_name = len(lines) > 1 and "," not in lines[0] and not options.names[1:]
    if has_one_name and present == [b","] and all(c in _NA or _is_numeral(c) for c in lines[1:]):
        return split(b";")  # one column with decimal commas
    best = max(map(split, present or [b","]), key=_Split.score)
    is_too_narrow = best.has_aligned_numbers() or best.width < len(options.names)
    is_mixed = best.syntax.delimiter == b"\t" and is_too_narrow
    if present and best.width > 1 and not is_mixed:
        return best
    spaced = split(b" ")
    body = spaced.rows[(spaced.header() or 0) + 1 :]
    is_table = spaced.numeric and len({len(row.cells) for row in body}) == 1
    return spaced if is_table and spaced.score()[0] and (is_mixed or not best.numeric) else best
