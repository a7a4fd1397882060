"""One column as numbers, or as labels.

Two values are one label if ``level_name`` gives them one name. Factors, classes, absorbed levels,
clusters, groups and filters all go by that.
"""

from __future__ import annotations

import contextlib
import numbers
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Any, Literal, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.api import types

from parerm._memory import as_reused
from parerm._packed import Packed, as_arrow, followed_by, one_array, packed, taken
from parerm._text import quoted
from parerm._typing import Array, Rows

Kind: TypeAlias = Literal["number", "boolean", "text", "date", "other"]
Locate: TypeAlias = Callable[[int], str]

# Each term costs time and memory, whether or not a row has it. So a small file, or a short formula,
# may not ask for more than this many, unless it has a row for each thousand.
MOST_TERMS_FOR_FEW_ROWS = 2_000_000
MOST_TERMS_A_ROW = 1_000

# The levels that stand for no label, and for all those with too few rows.
MISSING, RARE = "(missing)", "(rare)"

_TIME = re.compile(
    r"(\d{4}-\d\d-\d\d[T ]\d\d:\d\d(?::\d\d)?)(?:\.(\d+))? ?(?:UTC|(Z|[-+]\d\d(?::?\d\d)*))?",
    re.ASCII,
)
_LONG_FRACTION = re.compile(r"-?\d+\.\d{6,}(?:e-\d+)?", re.ASCII)
# Any other ASCII text is its own name.
_MAY_BE_RENAMED = rf"^(?:{_TIME.pattern}|{_LONG_FRACTION.pattern})$"
_SHORTEST_RENAMED = 12
_LARGEST, _LEAST = str(2**63 - 1), str(-(2**63))

_KIND_OF_CONTENT: dict[str, Kind] = {
    **dict.fromkeys(("integer", "floating", "mixed-integer-float", "decimal", "empty"), "number"),
    **dict.fromkeys(("string", "bytes", "categorical"), "text"),
    **dict.fromkeys(("datetime", "datetime64", "date", "time", "timedelta", "period"), "date"),
    "timedelta64": "date",
    "boolean": "boolean",
    # Numbers with a stray word: converting them finds the word.
    **dict.fromkeys(("mixed", "mixed-integer"), "number"),
}


def kind_of(column: pd.Series[Any], *, has_rows: bool = True) -> Kind:
    dtype = column.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        return "text"
    if types.is_object_dtype(dtype):
        return _KIND_OF_CONTENT.get(types.infer_dtype(column), "other") if has_rows else "text"
    if types.is_bool_dtype(dtype):
        return "boolean"
    if types.is_numeric_dtype(dtype):
        return "other" if dtype.kind == "c" else "number"
    if dtype.kind in "mM" or isinstance(dtype, pd.PeriodDtype):
        return "date"
    is_dictionary = isinstance(dtype, pd.ArrowDtype) and str(dtype).startswith("dictionary")
    return "text" if is_dictionary or types.is_string_dtype(dtype) else "other"


def empty_frame(kinds: Mapping[str, Kind]) -> pd.DataFrame:
    """A frame with no rows, whose columns are of these kinds."""
    dtypes = {"number": "float64", "boolean": "boolean", "other": "complex128"}
    return pd.DataFrame({n: pd.Series(dtype=dtypes.get(k, "category")) for n, k in kinds.items()})


def as_numbers(column: Any, name: str, locate: Locate) -> Array:
    """The column as a NumPy array of numbers, with NaN where a value is missing."""
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "fiub":
        return np.asarray(column)
    column = pd.Series(column)
    kind = kind_of(column)
    if kind in ("date", "other"):
        found = "Complex data not supported" if column.dtype.kind == "c" else column.dtype
        raise ValueError(f"{name} must hold real numbers ({found}). Convert it first.")
    if kind == "text" or types.is_object_dtype(column.dtype):
        _refuse_words(column, name, locate)
    single = getattr(column.dtype, "numpy_dtype", None) == np.float32
    return np.asarray(column.to_numpy(np.float32 if single else np.float64, na_value=np.nan))


def _refuse_words(column: pd.Series[Any], name: str, locate: Locate) -> None:
    values = column.to_numpy(dtype=object)
    present = np.flatnonzero(pd.notna(values))
    words = [row for row in present if not isinstance(values[row], numbers.Number | np.bool_)]
    if not words:
        return
    row = next((row for row in words if not is_numeral(values[row])), words[0])
    found = (
        f"the text {quoted(values[row])}" if isinstance(values[row], str) else quoted(values[row])
    )
    raise ValueError(
        f"{locate(int(row))}, {name}: expected a number, found {found}. "
        "Convert the column to numbers, with NaN for a missing value."
    )


def is_numeral(value: object) -> bool:
    try:
        float(str(value))
    except ValueError:
        return False
    return True


@dataclass(frozen=True)
class Labels:
    """A column of levels: each row's position in ``values``, or -1 where it is missing.

    A hash's values are a range, which is the same in every piece and may be far too long to list.
    """

    codes: Array
    values: Sequence[Any]

    @classmethod
    def of(cls, column: Any) -> Labels:
        if isinstance(column.dtype, pd.CategoricalDtype):
            categorical = pd.Categorical(column)
            return cls(categorical.codes, packed(categorical.categories))
        if (coded := _as_coded_text(column)) is not None:
            labels = packed(coded.dictionary.cast(pa.large_string()))
            return cls(np.asarray(coded.indices.fill_null(-1), code_type(len(labels))), labels)
        if column.dtype == object or getattr(column.dtype, "storage", None) == "python":
            # Unless there is a None, pandas 2 ends each text at a NUL or a stray surrogate.
            codes, values = pd.factorize(np.append(np.asarray(column, object), np.array([None])))
            codes = codes[:-1]
        else:
            codes, values = pd.factorize(column)
        if values.dtype.kind in "mM":  # NumPy would list nanoseconds as integers
            values = pd.Index(values)
        return cls(codes.astype(code_type(len(values))), packed(values))

    def take(self, rows: Rows) -> Labels:
        return Labels(self.codes[rows], self.values)

    def filled(self) -> Labels:
        """With a level for the rows that have none."""
        if self.codes.min(initial=0) >= 0:
            return self
        codes = self.codes.astype(code_type(len(self.values) + 1))
        codes[codes < 0] = len(self.values)
        return Labels(codes, followed_by(self.values, [MISSING]))

    def compact(self) -> Labels:
        """Without the values that no row has. No row may be missing."""
        codes, used = pd.factorize(self.codes)
        return Labels(codes.astype(self.codes.dtype), taken(self.values, used))

    def present(self) -> Sequence[Any]:
        """The values that some row has. No row may be missing."""
        is_used = used_codes(self.codes, len(self.values))
        return self.values if is_used.all() else taken(self.values, np.flatnonzero(is_used))


class Ranked(tuple[Any, ...]):
    """Levels that are declared to run from low to high, and are not merely listed."""

    __slots__ = ()


def _as_coded_text(column: Any) -> pa.DictionaryArray | None:
    """Of text that Arrow holds. pandas would take the labels out one by one."""
    if not isinstance(column.dtype, pd.ArrowDtype):
        return None
    type_ = column.dtype.pyarrow_dtype
    if getattr(type_, "value_type", type_) not in (pa.string(), pa.large_string()):
        return None
    coded = one_array(column).dictionary_encode()
    is_plain = pa.types.is_signed_integer(coded.indices.type) and not coded.dictionary.null_count
    return coded if is_plain else coded.dictionary_decode().dictionary_encode()


def used_codes(codes: Array, n_levels: int) -> Array:
    """A mask of the levels that some row has. The first rows mostly have them all."""
    used, start, stop = np.zeros(n_levels + 1, dtype=bool), 0, 4096 + 8 * n_levels
    while start < len(codes) and not used[:-1].all():
        # NumPy is slow to index by narrow codes, and takes fresh memory to widen them.
        used[as_reused(codes[start:stop], np.intp)] = True
        start, stop = stop, 8 * stop
    return used[:-1]


def most_terms(n_rows: int) -> int:
    return max(MOST_TERMS_FOR_FEW_ROWS, MOST_TERMS_A_ROW * n_rows)


def code_type(n_levels: int) -> np.dtype[Any]:
    """The narrowest signed integer for this many levels."""
    return np.min_scalar_type(-n_levels - 1)


def are_text(levels: Iterable[str]) -> bool:
    """Whether some level is not the name that a number or a truth value would have."""
    return not all(
        level in ("False", "True")
        or (
            is_numeral(level)
            and level == spelling(int(level) if level.isdecimal() else float(level))
        )
        for level in levels
        if level not in (MISSING, RARE)
    )


def spelling(value: Any) -> str:
    """The value as it is stored, by which models of formats 1 and 2 name their levels."""
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return str(int(value))
    return str(value)


def level_name(value: Any) -> str:
    """The text by which a label is known, however it was stored.

    Examples
    --------
    >>> [level_name(value) for value in (3.0, Decimal("3.00"), np.float32(0.1).item())]
    ['3', '3', '0.1']
    >>> level_name("2024-03-01T09:00+09:00"), level_name(pd.Timestamp("2024-03-01"))
    ('2024-03-01', '2024-03-01')
    """
    if isinstance(value, str):
        return _name_of_text(str(value))
    if isinstance(value, Decimal) and value.is_finite():
        if value == value.to_integral_value():
            return str(int(value))
        is_float = Decimal(str(float(value))) == value
        return level_name(float(value)) if is_float else f"{value:f}".rstrip("0")
    if isinstance(value, float | np.floating):
        return spelling(_as_written(float(value)))
    if isinstance(value, timedelta | np.timedelta64):
        return str(pd.Timedelta(value))
    if isinstance(value, bytes):
        with contextlib.suppress(UnicodeDecodeError):
            return _name_of_text(value.decode())
    return _name_of_text(str(value))


def _name_of_text(text: str) -> str:
    if not text.isascii():
        return unicodedata.normalize("NFC", text)
    if len(text) < _SHORTEST_RENAMED or text[0] > "9":
        return text
    if text[4::3] == "-- ::" and len(text) == 19:  # the usual time, which needs no parsing
        return text.removesuffix(" 00:00:00")
    if time := _TIME.fullmatch(text):
        with contextlib.suppress(ValueError, OverflowError):
            local = datetime.fromisoformat(time[1] + (time[3] or ""))
            utc = str(local.replace(tzinfo=None) - (local.utcoffset() or timedelta()))
            fraction = (time[2] or "").rstrip("0")
            return f"{utc}.{fraction}" if fraction else utc.removesuffix(" 00:00:00")
    if _LONG_FRACTION.fullmatch(text) and str(float(text)) == text:
        return level_name(float(text))
    return text


def _as_written(number: float) -> float:
    """0.1 for float32's 0.1. It goes by the value, since any library may have widened the type."""
    if number.is_integer() or not abs(number) < 2**24 or float(np.float32(number)) != number:
        return number
    shortest = float(np.format_float_scientific(np.float32(number)))
    # 1000000.125 was written as it is, though float32 would also store 1000000.1 so.
    is_written = _n_digits(shortest) > 6 and _n_digits(number) < _n_digits(shortest) + 4
    return number if is_written else shortest


def _n_digits(number: float) -> int:
    return len(Decimal(repr(number)).as_tuple().digits)


def as_written(values: Array) -> Array:
    """Floats as float64, where they are equal if their names are."""
    values = values.astype(np.float64)
    with np.errstate(over="ignore"):
        is_single = (values.astype(np.float32) == values) & (values != np.rint(values))
    codes, distinct = pd.factorize(values[is_single])
    values[is_single] = np.array([_as_written(number) for number in distinct.tolist()]).take(codes)
    return values


def level_names(labels: Array) -> Array:
    """``level_name`` of each object in an array, without a call for each plain text."""
    if types.infer_dtype(labels) != "string":
        return np.array([level_name(label) for label in labels], dtype=object)
    rows = _may_be_renamed(pa.array(labels, pa.large_string()))
    if not rows.any():
        return labels
    names = labels.copy()
    names[rows] = [level_name(label) for label in labels[rows]]
    return names


def names_of_text(text: pa.LargeStringArray) -> pa.LargeStringArray:
    """As ``level_names``, without a Python object for each. No value may be missing."""
    if not (rows := _may_be_renamed(text)).any():
        return text
    names = [level_name(label) for label in text.filter(rows).to_pylist()]
    return pc.replace_with_mask(text, pa.array(rows), pa.array(names, text.type))


def names_in_arrow(labels: Sequence[Any]) -> pa.LargeStringArray:
    """``level_name`` of each, without a Python call for plain text and whole numbers."""
    if (array := as_arrow(labels)) is None:
        values = as_labels(labels)
        array = pa.array(values if values.dtype == np.int64 else level_names(values))
        return array.cast(pa.large_string())
    return array.cast(pa.large_string()) if array.type == pa.int64() else names_of_text(array)


def _may_be_renamed(text: pa.LargeStringArray) -> Array:
    rows = ~np.asarray(pc.string_is_ascii(text))
    # A pattern is slow to match, so it is tried only on what starts as a time or a number does.
    is_long = pc.greater_equal(pc.binary_length(text), _SHORTEST_RENAMED)
    is_suspect = np.asarray(pc.and_(is_long, pc.less(text, ":")))
    matches = pc.match_substring_regex(text.filter(is_suspect), _MAY_BE_RENAMED)
    rows[is_suspect] |= np.asarray(matches)
    return rows


def are_whole(values: Array) -> bool:
    """Whether int64 holds all of these exactly."""
    if values.dtype.kind == "f":
        return bool(((values == np.rint(values)) & (np.abs(values) < np.float64(2**63))).all())
    return values.dtype.kind == "i" or (values.dtype.kind == "u" and values.max(initial=0) < 2**63)


def as_labels(values: Sequence[Any]) -> Array:
    """An array of int64 if all values are whole numbers, and otherwise of objects."""
    if isinstance(values, Packed):
        return np.array(values.array)
    labels = np.fromiter(values, dtype=object, count=len(values))
    kind = types.infer_dtype(labels)
    is_whole = kind == "integer" or (kind == "floating" and not (labels % 1).any())
    if kind == "empty" or (is_whole and -(2**63) <= labels.min() <= labels.max() < 2**63):
        return labels.astype(np.int64)
    return labels


def keys_of_names(names: Array) -> Array:
    """An int64 for each. Whole numbers are their own, and others are hashed.

    Among ten million hashed names, the chance that any two collide is 3 in a million.
    """
    keys = np.asarray(pd.util.hash_array(names, categorize=False)).view(np.int64)
    return with_whole_numbers(keys, pa.array(names, pa.large_string()))


def with_whole_numbers(keys: Array, text: pa.LargeStringArray) -> Array:
    """The keys, with its number in place of each text's that spells one."""
    digits = pc.ascii_ltrim(text, "-")
    rows = np.flatnonzero(pc.ascii_is_decimal(digits))
    text, digits = text.take(rows), digits.take(rows)
    fits = pc.or_(pc.less(pc.binary_length(digits), len(_LARGEST)), pc.less_equal(digits, _LARGEST))
    fits = pc.or_(fits, pc.equal(text, _LEAST))
    is_whole = pc.and_(pc.match_substring_regex(text, r"^(0|-?[1-9][0-9]{0,18})$"), fits)
    keys[rows[np.asarray(is_whole)]] = text.filter(is_whole).cast(pa.int64()).to_numpy()
    return keys


def sort_levels(values: Iterable[Any]) -> list[Any]:
    values = list(values)
    try:
        return sorted(values)
    except TypeError:
        return sorted(values, key=level_name)


def sorted_names(values: Sequence[Any]) -> Sequence[str]:
    """The distinct names of the labels, in the labels' order."""
    if not isinstance(values := packed(values), Packed):
        named = (level_name(value) if isinstance(value, str) else value for value in values)
        return list(dict.fromkeys(map(level_name, sort_levels(named))))
    labels = values.array if values.type == pa.int64() else names_of_text(values.array)
    # Arrow sorts by UTF-8's bytes, which is Python's order too.
    return packed(pc.run_end_encode(labels.sort()).values.cast(pa.large_string()))


def lookalikes(names: Sequence[str]) -> list[str]:
    """Of distinct names, those that differ from another only in case or spaces."""
    whole = "".join(names)
    if whole.split() == [whole] and whole.casefold() == whole:
        return []
    keys = ["".join(name.split()).casefold() for name in names]
    groups = defaultdict(list)
    for key, name in zip(keys, names, strict=True) if len(set(keys)) < len(keys) else ():
        groups[key].append(name)
    return [name for group in groups.values() if len(group) > 1 for name in group]
