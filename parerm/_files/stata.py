"""Stata files, through ``pyreadstat``, which can start at any row and says which labels apply.

A column whose values all have labels is a factor, with its levels in the order of their codes.
"""

from __future__ import annotations

import io
import itertools
import math
import re
import threading
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from parerm._columns import Kind, level_name
from parerm._files.cells import HOLDS_DATES, Missing
from parerm._files.columnar import SAMPLE_ROWS, PlannedFile, columns_of, seekable, with_content
from parerm._files.file_source import FileSource
from parerm._files.layout import Column, Segment, as_levels, option, rows_only
from parerm._files.parquet import PIECE_BYTES, converted
from parerm._files.read_options import Options
from parerm._text import listed, printable

# The library makes a Python object of each value that it reads.
_PIECE_CELLS = 2_000_000
_N_WINDOWS = 4
_TYPES = {"string": pa.string(), "float": pa.float32(), "double": pa.float64()}
# Milliseconds and days since 1960. Longer periods stay the numbers that Stata counts them by.
_TIME_FORMAT, _DATE_FORMAT, _PERIOD_FORMAT = r"%-?t[cC]", r"%-?t?d", r"%-?t[bhmqw]"
_DAY_MILLISECONDS, _DAYS_TO_1970 = 86_400_000, 3653
_one_at_a_time = threading.Lock()  # the library keeps the open file in a global


def _read_dta(source: FileSource, encoding: str | None, **choices: Any) -> tuple[Any, Any]:
    try:
        import pyreadstat
    except ImportError:
        raise source.error(
            "this is a Stata file. Install the extra parerm[stata], or run: pip install pyreadstat"
        ) from None
    with seekable(source) as file, _one_at_a_time:
        buffered = io.BufferedReader(file, 1 << 20)
        try:
            return pyreadstat.read_dta(
                buffered,
                output_format="dict",
                disable_datetime_conversion=True,
                encoding=encoding,
                **choices,
            )
        except UnicodeDecodeError:
            raise source.error(f"its text is garbled. Name it with {option('encoding')}.") from None
        except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError) as error:
            if "encoding" in str(error):
                raise source.error(f"{printable(error)}. Set {option('encoding')}.") from None
            raise OSError(str(error)) from None
        finally:
            buffered.detach()


def _typed(values: Any, name: str, about: Any, missing: Missing) -> pa.Array:
    """Stata's missing codes, from . to .z, come as None. An empty text is missing too."""
    column = pa.array(values, _TYPES.get(about.readstat_variable_types[name], pa.int64()))
    if column.type == pa.string():
        return pc.if_else(missing.among_text(column), None, column)
    format = about.original_variable_types.get(name) or ""
    if re.match(f"{_TIME_FORMAT}|{_DATE_FORMAT}", format):
        counts = pc.floor(column.cast(pa.float64()))
        counts = (
            counts if re.match(_TIME_FORMAT, format) else pc.multiply(counts, _DAY_MILLISECONDS)
        )
        since_1970 = pc.subtract(counts, _DAYS_TO_1970 * _DAY_MILLISECONDS)
        return since_1970.cast(pa.int64()).cast(pa.timestamp("ms"))
    labels = _labels(name, about)
    codes = [*missing.codes("."), *(c for c, label in labels.items() if label in missing.extra)]
    if not codes:
        return column
    exact = pa.array(codes, pa.float32() if column.type == pa.float32() else pa.float64())
    return pc.if_else(pc.is_in(column.cast(exact.type), exact), None, column)


def _labels(name: str, about: Any) -> dict[int, str]:
    """In the order of their codes, and without those of the missing codes."""
    labels = about.variable_value_labels.get(name, {})
    return dict(sorted((c, text) for c, text in labels.items() if not isinstance(c, str) and text))


def _level_names(labels: Mapping[int, str]) -> dict[str, str]:
    """By the code as text. Codes that share a label stay apart."""
    counts = Counter(labels.values())
    return {level_name(c): f"{t} ({c})" if counts[t] > 1 else t for c, t in labels.items()}


@dataclass(frozen=True)
class StataRows(Segment):
    start: int
    stop: int
    missing: Missing
    encoding: str | None

    def _read(self, kinds: Mapping[str, Kind]) -> pa.Table:
        n_rows = self.stop - self.start
        if not kinds:
            return rows_only(n_rows)
        values, about = _read_dta(
            self.source, self.encoding, usecols=list(kinds), row_offset=self.start, row_limit=n_rows
        )
        columns = {}
        for name, kind in kinds.items():
            typed = pa.chunked_array([_typed(values.pop(name), name, about, self.missing)])
            if len(typed) != n_rows:
                raise self.source.error("it holds fewer rows than its header says. Restore it.")
            column = converted(self.source, name, kind, typed)
            if kind == "text" and (labels := _level_names(_labels(name, about))):
                codes = column.combine_chunks()
                names = [labels.get(code, code) for code in codes.dictionary.to_pylist()]
                column = as_levels(
                    pa.chunked_array([pa.array(names, "string").take(codes.indices)])
                )
            columns[name] = column
        return pa.table(columns)

    def locate(self, position: int) -> str:
        return f"{self.source.name}, row {self.start + position + 1:,}"


def inspect_stata(source: FileSource, options: Options) -> PlannedFile:
    missing, encoding = Missing(options.na_values, defaults=False), options.encoding
    _, about = _read_dta(source, encoding, metadataonly=True)
    names, n_rows = about.column_names, about.number_rows
    # Files are often sorted, so the sample is spread out.
    size = max(min(SAMPLE_ROWS, _PIECE_CELLS // max(len(names), 1)) // _N_WINDOWS, 1)
    starts = [k * (n_rows - size) // (_N_WINDOWS - 1) for k in range(_N_WINDOWS)]
    if is_all := n_rows <= _N_WINDOWS * size:
        starts, size = [0], n_rows
    windows = [_read_dta(source, encoding, row_offset=k, row_limit=size)[0] for k in starts]
    sample = pa.table(
        {n: _typed([v for own in windows for v in own[n]], n, about, missing) for n in names}
    )
    columns = {
        name: _with_meaning(column, sample[name], name, about, missing)
        for name, column in columns_of(sample, is_all).items()
    }
    # A compressed file is unpacked for each of its segments.
    n_parts = min(math.ceil(n_rows * len(names) / _PIECE_CELLS), n_rows)
    n_parts = min(n_parts, 1) if source.compression else n_parts
    borders = [n_rows * k // n_parts for k in range(n_parts + 1)] if n_parts else []
    planned = (
        StataRows(source, (b - a) * len(names) * 8 / PIECE_BYTES, a, b, missing, encoding)
        for a, b in itertools.pairwise(borders)
    )
    return PlannedFile(
        source=with_content(source, sample),
        columns=columns,
        n_bytes=8 * n_rows * len(names),
        description="Stata",
        planned=tuple(planned),
    )


def _with_meaning(
    column: Column, sample: pa.ChunkedArray, name: str, about: Any, missing: Missing
) -> Column:
    if re.match(_PERIOD_FORMAT, about.original_variable_types.get(name) or ""):
        return replace(column, unsuitable=HOLDS_DATES)
    labels = _labels(name, about) if column.kind == "number" else {}
    blanked = missing.codes(".")
    labels = {
        c: text for c, text in labels.items() if c not in blanked and text not in missing.extra
    }
    if not labels:
        return column
    if labels.keys() >= set(sample.drop_null().unique().to_pylist()):
        levels = tuple(_level_names(labels).values())
        return replace(column, kind="text", levels=levels, is_ordered=True, unsuitable=None)
    shown = listed(f"{code} {text}" for code, text in labels.items())
    doubt = (
        f"it is read as numbers, but some have labels: {shown}. If those stand for no value, pass "
        f"the labels to {option('na_values')}. For a factor, name the column in {option('text')}."
    )
    return replace(column, doubt=doubt)
