"""Arithmetic and conditions on columns. The text is data: it is parsed, never run."""

from __future__ import annotations

import ast
import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from parerm._expression.evaluation import Evaluation, as_operand
from parerm._expression.grammar import parse
from parerm._expression.lexer import Refusal, cannot_use
from parerm._text import unknown_column


@dataclass(frozen=True)
class Expression:
    """A checked expression. `role` says in errors where the text came from.

    A comparison with a missing value is missing, and `and`, `or` and `not` follow three-valued
    logic, as in R and SQL.

    Examples
    --------
    >>> late = Expression("delay > 15 and `flight type` in ['A', 'B']")
    >>> late.columns
    ('delay', 'flight type')
    >>> late.evaluate(pd.DataFrame({"delay": [20, 3, None], "flight type": "A"})).tolist()
    [True, False, <NA>]
    """

    text: str
    role: str = "the expression"
    columns: tuple[str, ...] = field(init=False, repr=False, compare=False)
    _tree: ast.expr = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if not isinstance(self.text, str):
            raise TypeError(f"Give {self.role} as text, not as {type(self.text).__name__}.")
        try:
            tree, columns = parse(self.text)
        except Refusal as refusal:
            self._fail(refusal)
        object.__setattr__(self, "_tree", tree)
        object.__setattr__(self, "columns", columns)

    def __reduce__(self) -> tuple[Any, ...]:
        return Expression, (self.text, self.role)

    def evaluate(
        self, frame: pd.DataFrame, locate: Callable[[Any], str] = "row {}".format
    ) -> pd.Series[Any]:
        """The value on each row: numbers with NaN, pandas "boolean", categories or dates.

        A value that is undefined on a complete row, such as log(-1), is an error, so that the row
        is not dropped as missing. `locate` describes a row, given its index label.
        """
        for name in self.columns:
            if name not in frame.columns:
                raise unknown_column(name, frame.columns, self.role)
        try:
            inputs = [as_operand(name, frame[name]) for name in self.columns]
            with np.errstate(all="ignore"):
                value = Evaluation(inputs, len(frame)).of(self._tree)
        except Refusal as refusal:
            self._fail(refusal)
        result: pd.Series[Any] = pd.Series(value, index=frame.index, name=self.text)
        undefined = result.isna().to_numpy()
        if undefined.any():
            undefined = functools.reduce(operator.and_, map(pd.notna, inputs), undefined)
            if undefined.any():
                self._fail(
                    f"it has no value at {locate(frame.index[undefined][0])}, as with the "
                    "logarithm of a negative number or 0 / 0. Leave such rows out, as in "
                    "x > 0 and log(x) < 3."
                )
        return result

    def holds(
        self, frame: pd.DataFrame, locate: Callable[[Any], str] = "row {}".format
    ) -> NDArray[np.bool_]:
        """The rows on which the condition is true: neither false nor missing."""
        result = self.evaluate(frame, locate)
        if not pd.api.types.is_bool_dtype(result.dtype):
            self._fail("it is not true or false. Compare it with something, as in x > 0.")
        return result.to_numpy(dtype=np.bool_, na_value=False)

    def _fail(self, problem: object) -> NoReturn:
        raise cannot_use(self.text, f"as {self.role}", problem) from None
