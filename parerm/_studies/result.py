"""What the results of both studies share."""

from __future__ import annotations

import html
import os
import textwrap
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import pandas as pd

from parerm._reporting.formatting import as_text
from parerm._text import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_WIDTH = 100


class Result(ABC):
    """Prints as text, and shows as HTML in a notebook."""

    table: pd.DataFrame

    @abstractmethod
    def plot(self, path: str | os.PathLike[str] | None = None) -> Figure:
        """Draw the study's figure, and save it to ``path`` if given."""

    @abstractmethod
    def _details(self) -> dict[str, Any]:
        """What the JSON has beside the table."""

    @abstractmethod
    def _remarks(self) -> Iterable[str]:
        """The closing paragraphs, which no reader of the table should miss."""

    @abstractmethod
    def _sections(self) -> Iterable[str | pd.DataFrame]:
        """Paragraphs, and tables whose cells are text."""

    def __str__(self) -> str:
        return "\n\n".join(
            textwrap.fill(printable(section), _WIDTH, break_on_hyphens=False)
            if isinstance(section, str)
            else as_text(section)
            for section in (*self._sections(), *self._remarks())
        )

    __repr__ = __str__

    def _repr_html_(self) -> str:
        body = "".join(
            f"<p>{html.escape(section)}</p>" if isinstance(section, str) else section.to_html()
            for section in (*self._sections(), *self._remarks())
        )
        return f"<div class='tex2jax_ignore mathjax_ignore'>{body}</div>"


def spelled(table: pd.DataFrame, cells: dict[str, Callable[..., str]]) -> pd.DataFrame:
    """A row of text for each method and K, from a function of the row for each heading."""
    rows = list(table.itertuples())
    columns = {heading: [cell(row) for row in rows] for heading, cell in cells.items()}
    index = pd.MultiIndex.from_frame(table[["method", "n_shards"]], names=["method", "K"])
    return pd.DataFrame(columns, index=index)


def shown(value: float, form: str) -> str:
    return "" if pd.isna(value) else format(value, form)
