"""Numbers and frames as text."""

import io

import numpy as np
import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from parerm._columns import level_name
from parerm._text import printable


def format_number(value: object) -> str:
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if isinstance(value, int | np.integer):
        return f"{value:,}"
    if isinstance(value, float | np.floating):
        return "" if np.isnan(value) else f"{value:#.5g}".rstrip(".")
    return "" if value is None else printable(value)


def format_label(value: object) -> str:
    """A class, a group or a value of ``at`` is a name: 2013 is not 2,013, nor is True "yes"."""
    if isinstance(value, float) and not value.is_integer():
        return f"{value:.12g}"
    if isinstance(value, pd.Timestamp):
        return str(value).removesuffix(" 00:00:00")
    return printable(level_name(value))


def format_p_value(value: float) -> str:
    """No approximation holds far out in the tail, so smaller values are not told apart."""
    return "" if np.isnan(value) else "<0.0001" if value < 1e-4 else f"{value:.4f}"


def formatted(frame: pd.DataFrame) -> pd.DataFrame:
    """Each cell as it is printed."""
    text = frame.astype(object).map(format_number)
    if "p_value" in frame.columns:
        text["p_value"] = frame["p_value"].map(format_p_value)
    return text


def as_text(frame: pd.DataFrame) -> str:
    """A frame as aligned text. Names stay text, and no cell is ever cut short."""
    return aligned(formatted(frame))


def aligned(text: pd.DataFrame) -> str:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for name in text.index.names:
        table.add_column(Text(printable(name)), no_wrap=True)
    for name in text.columns:
        table.add_column(Text(printable(name)), justify="right", no_wrap=True)
    depth = text.index.nlevels
    for row in text.reset_index(allow_duplicates=True).itertuples(index=False):
        cells = [*map(format_label, row[:depth]), *map(format_number, row[depth:])]
        table.add_row(*map(Text, cells))
    output = io.StringIO()
    Console(file=output, width=100_000, color_system=None, force_jupyter=False).print(table)
    header, rule, *body = (line.rstrip() for line in output.getvalue().splitlines())
    return "\n".join([header, rule.replace("─", "-"), *body])
