"""Estimates with their intervals, one under another."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from parerm._inference.drawing import COLOURS, LITERAL, label_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MARKERS = "os^Dvp<>"


def draw_intervals(
    figure: Figure, tables: Mapping[str, pd.DataFrame], heading: str, no_effect: float | None
) -> None:
    """``no_effect`` is where the dashed line goes: 0, or 1 for ratios, on a log axis."""
    from matplotlib import ticker

    keys = list(dict.fromkeys(key for table in tables.values() for key in table.index))
    place, labels = {key: k for k, key in enumerate(keys)}, [label_of(key) for key in keys]
    row_height = 0.14 + 0.11 * len(tables)
    figure.set_size_inches(5.5 + 0.08 * max(map(len, labels)), 1.3 + row_height * len(keys))
    axes, handles = figure.add_subplot(), []
    for k, table in enumerate(tables.values()):
        y = np.array([place[key] for key in table.index]) + 0.7 * ((k + 0.5) / len(tables) - 0.5)
        colour, marker = COLOURS[k % len(COLOURS)], _MARKERS[k % len(_MARKERS)]
        axes.hlines(y, table["ci_lower"], table["ci_upper"], color=colour, linewidth=1.4)
        handles += axes.plot(table["estimate"], y, marker, color=colour, markersize=4)
        for row in y[table["estimate"].isna().to_numpy()]:
            across = axes.get_yaxis_transform()
            axes.text(0.01, row, "no estimate", transform=across, va="center", c=colour, size=8)
    if no_effect is not None:
        axes.axvline(no_effect, color="0.3", linewidth=0.8, linestyle="--")
    if no_effect == 1:
        axes.set_xscale("log")
        low, high = axes.get_xlim()
        steps = (1, 2, 5) if high / low < 1000 else (1,)
        is_narrow = high / low < 8
        locator = ticker.MaxNLocator(6) if is_narrow else ticker.LogLocator(subs=steps)
        axes.xaxis.set(major_locator=locator, major_formatter="{x:g}")
        axes.minorticks_off()
    axes.set_yticks(range(len(keys)), labels, **LITERAL)
    axes.set_ylim(len(keys) - 0.5, -0.5)
    axes.set_xlabel(heading, **LITERAL)
    names = tuple(next(iter(tables.values())).index.names)
    if names not in (("term",), ("rows",), (None,)):
        axes.set_ylabel(label_of(names), **LITERAL)
    if len(tables) > 1:
        # Named afterwards, since matplotlib may leave out a label that starts with "_".
        blank, n_columns = ["-"] * len(tables), min(len(tables), 4)
        legend = figure.legend(
            handles, blank, loc="outside upper center", ncols=n_columns, frameon=False
        )
        for text, name in zip(legend.get_texts(), tables, strict=True):
            text.set(text=label_of(name), **LITERAL)
