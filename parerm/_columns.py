"""One column as numbers, or as labels."""

from __future__ import annotations

import numbers
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
import pandas as pd
from pandas.api import types

from parerm._text import quoted
from parerm._typing import Array, Rows

Kind: TypeAlias = Literal["number", "boolean", "text", "date", "other"]
Locate: TypeAlias = Callable[[int], str]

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
    """A column of levels: each row's position in ``values``, or -1 where it is missing."""

    codes: Array
    values: list[Any]

    @classmethod
    def of(cls, column: Any) -> Labels:
        if isinstance(column.dtype, pd.CategoricalDtype):
            categorical = pd.Categorical(column)
            return cls(categorical.codes, categorical.categories.tolist())
        codes, values = pd.factorize(column)
        return cls(codes.astype(code_type(len(values))), values.tolist())

    def take(self, rows: Rows) -> Labels:
        return Labels(self.codes[rows], self.values)

    def present(self) -> list[Any]:
        """The values that some row has. No row may be missing."""
        seen = np.zeros(len(self.values), dtype=bool)
        seen[self.codes] = True
        return [self.values[k] for k in np.flatnonzero(seen)]


def code_type(n_levels: int) -> np.dtype[Any]:
    """The narrowest signed integer for this many levels."""
    return np.min_scalar_type(-n_levels - 1)


def level_name(value: Any) -> str:
    """The text by which a level is known, the same for 3 and 3.0: types drift between files."""
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return str(int(value))
    return str(value)


def sort_levels(values: Iterable[Any]) -> list[Any]:
    values = list(values)
    try:
        return sorted(values)
    except TypeError:
        return sorted(values, key=level_name)


def lookalikes(names: Sequence[str]) -> list[str]:
    """The names that differ from another only in case or spaces."""
    groups = defaultdict(list)
    for name in names:
        groups["".join(name.split()).casefold()].append(name)
    return [name for group in groups.values() if len(group) > 1 for name in group]
