"""Validation on later rows than those of the fit."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from parerm._checks import whole_number
from parerm._columns import as_numbers, kind_of
from parerm._data.extent import Histogram
from parerm._expression import Refusal, as_dates, as_operand
from parerm._text import counted, quoted
from parerm._typing import Array


@dataclass(frozen=True)
class ForwardSplit:
    """For ``cv=``: each fold is validated on the period after its training rows.

    The rows are cut into ``n_splits + 1`` periods of about as many rows each, by a column's values
    and in whatever order they lie. Rows with the same value stay together. Fold k is fitted to the
    first k periods, and validated on the next. It works on files too.

    Parameters
    ----------
    column : str
        Of dates, times or numbers. It is then no feature, unless a formula names it.
    n_splits : int, default=5

    Examples
    --------
    >>> import pandas as pd
    >>> days = pd.DataFrame({"day": [3, 1, 2, 2]})
    >>> [(train.tolist(), test.tolist()) for train, test in ForwardSplit("day", 2).split(days)]
    [([1], [2, 3]), ([1, 2, 3], [0])]
    """

    column: str
    n_splits: int = 5

    def __post_init__(self) -> None:
        if not isinstance(self.column, str):
            raise TypeError(f"ForwardSplit takes the name of a column, not {self.column!r}.")
        object.__setattr__(self, "n_splits", whole_number("n_splits", self.n_splits, 1))

    def get_n_splits(self, X: Any = None, y: Any = None, groups: Any = None) -> int:
        """The number of folds."""
        return self.n_splits

    def split(self, X: Any, y: Any = None, groups: Any = None) -> Iterator[tuple[Array, Array]]:
        """Each fold's training and validation rows, by position, for a table in memory."""
        times = as_times(pd.Series(X[self.column]), f"column {quoted(self.column)}")
        starts = self._starts(Histogram.of(times[~np.isnan(times)], None))
        for start, stop in zip(starts, [*starts[1:], np.inf], strict=True):
            yield np.flatnonzero(times < start), np.flatnonzero((times >= start) & (times < stop))

    def _starts(self, times: Histogram) -> Array:
        """The first time of each period but the first."""
        order, count = np.argsort(times.lowest), self.n_splits
        if len(order) <= count:
            raise ValueError(
                f"Column {quoted(self.column)} has {counted(len(order), 'different value')}, and "
                f"{counted(count, 'forward split')} need {count + 1:,}. Lower n_splits (--cv)."
            )
        counts = times.counts[order]
        before, n_rows, chosen = counts.cumsum() - counts, counts.sum(), [0]
        for n_left in range(count, 0, -1):
            # As TimeSeriesSplit does, give the first period the remainder.
            nearest = int(np.abs(before - (n_rows - n_left * (n_rows // (count + 1)))).argmin())
            chosen.append(min(max(nearest, chosen[-1] + 1), len(order) - n_left))
        return np.asarray(times.lowest[order][chosen[1:]])


def as_times(column: pd.Series[Any], description: str) -> Array:
    """Numbers as they are, and dates as microseconds since 1970. A missing one is NaN."""
    if kind_of(column) not in ("text", "date"):
        return np.ascontiguousarray(as_numbers(column, description, "Row {}".format), np.float64)
    try:
        values = as_operand("", column)
        if isinstance(values, np.ndarray):  # categories that are numbers
            return values.astype(np.float64)
        dates = pd.DatetimeIndex(as_dates(values)).as_unit("us")
    except Refusal:
        raise ValueError(
            f"ForwardSplit cannot put {description} in order. It needs numbers, dates, or text in "
            "ISO form, such as '2024-01-31'."
        ) from None
    return np.where(dates.isna(), np.nan, dates.to_numpy("datetime64[us]").view(np.int64))
