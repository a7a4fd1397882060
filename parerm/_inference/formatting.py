"""Numbers and frames as text."""

import io

import numpy as np
import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from parerm._text import printable


def format_number(value: object) -> str:
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if isinstance(value, int | np.integer):
        return f"{value:,}"
    if isinstance(value, float | np.floating):
        return "" if np.isnan(value) else f"{value:#.5g}".rstrip(".")
    return "" if value is None else printable(value)


def as_text(frame: pd.DataFrame) -> str:
    """A frame as aligned text. Names stay text, and no cell is ever cut short."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for name in frame.index.names:
        table.add_column(Text(printable(name)), no_wrap=True)
    for name in frame.columns:
        table.add_column(Text(printable(name)), justify="right", no_wrap=True)
    for row in frame.reset_index().itertuples(index=False):
        table.add_row(*(Text(format_number(cell)) for cell in row))
    output = io.StringIO()
    Console(file=output, width=100_000, color_system=None, force_jupyter=False).print(table)
    return "\n".join(line.rstrip() for line in output.getvalue().replace("─", "-").splitlines())
