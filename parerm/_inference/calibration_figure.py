"""The figure of a calibration."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from parerm._inference.drawing import COLOURS, LITERAL, label_of
from parerm._inference.formatting import format_number

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_PANELS_A_ROW = 3
_MOST_LABELS = 40


def draw_calibration(
    figure: Figure, table: pd.DataFrame, quantity: str, by: str | None, level: float
) -> None:
    panels = {"": table}
    if table.index.names[0] == "class" and table.index.nlevels > 1:
        parts = table.groupby(level=0, sort=False)
        panels = {f"Class {label_of(c)}": part.droplevel(0) for c, part in parts}
    n_columns = min(len(panels), _PANELS_A_ROW)
    n_rows = -(-len(panels) // n_columns)
    scale = 1.0 if len(panels) == 1 else 0.75
    figure.set_size_inches(scale * n_columns * (5.4 if by is None else 7.0), scale * n_rows * 5.0)
    for place, (title, part) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(n_rows, n_columns, place)
        axes.set_title(title, size="medium", **LITERAL)
        if by is None:
            x = part["predicted"].to_numpy()
            axes.axline((x[0], x[0]), slope=1, color="0.3", lw=0.8, ls="--", label="Predicted")
            axes.set(xlabel=f"Predicted {quantity}", ylabel=f"Observed {quantity}")
        else:
            x = _place_groups(axes, part)
            axes.plot(x, part["predicted"], "x", color=COLOURS[1], label="Predicted", zorder=3)
            axes.set_xlabel(label_of(by), **LITERAL)
            axes.set_ylabel(quantity.capitalize())
        axes.vlines(x, part["ci_lower"], part["ci_upper"], color=COLOURS[0], linewidth=1.2)
        label = f"Observed, with {100 * level:g}% interval"
        axes.plot(x, part["observed"], "o", color=COLOURS[0], markersize=4, label=label)
    handles = figure.axes[0].get_lines()
    figure.legend(handles=handles, loc="outside lower center", ncols=2, frameon=False)


def _place_groups(axes: Axes, table: pd.DataFrame) -> np.ndarray:
    """Numbers lie where their values put them. Labels are spread evenly, and so are bins."""
    keys = list(table.index)
    if "lowest" in table:  # one far value would move the middle of its bin away from all the rest
        ends = table[["lowest", "highest"]].map(format_number)
        keys = list(ends["lowest"] + " to " + ends["highest"])
    elif table.index.dtype.kind in "fiu":
        axes.locator_params(axis="x", integer=table.index.dtype.kind != "f")
        return table.index.to_numpy()
    places, step = np.arange(len(table)), -(-len(table) // _MOST_LABELS)
    labels = [label_of(key) for key in keys[::step]]
    is_crowded = len(labels) * max(map(len, labels)) > 50
    axes.set_xticks(places[::step], labels, rotation=90 if is_crowded else 0, **LITERAL)
    axes.set_xlim(-0.5, len(table) - 0.5)
    return places
