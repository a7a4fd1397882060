"""Figures of intervals and of calibration. matplotlib is imported only when one is asked for."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from parerm._atomic import replacing
from parerm._reporting.formatting import format_label, format_number

if TYPE_CHECKING:
    from matplotlib.figure import Figure
if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# For text with users' names in it, where matplotlib would take what is between two $ for maths.
LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}
# Okabe and Ito's, which the colour-blind can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_MARKERS = "os^Dvp<>"
_PANELS_A_ROW = 3
_MOST_LABELS = 40


def label_of(key: object) -> str:
    """A label of an index, of one level or of several."""
    return ", ".join(map(format_label, key)) if isinstance(key, tuple) else format_label(key)


def check_target(path: str | os.PathLike[str] | None) -> None:
    """Raise now whatever would keep a figure from being drawn, or saved there."""
    try:
        from matplotlib.backend_bases import FigureCanvasBase
    except ImportError:
        raise ImportError(
            "Figures need matplotlib, which is not installed. Run: pip install matplotlib"
        ) from None
    if path is None:
        return
    target, formats = Path(path), FigureCanvasBase.get_supported_filetypes()
    if target.suffix.lower().lstrip(".") not in formats:
        raise ValueError(f"Cannot tell the format of {target}. End it in .png, .svg or .pdf.")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {target}: there is no folder {target.parent}.")
    if target.is_dir() or not os.access(target if target.exists() else target.parent, os.W_OK):
        raise PermissionError(f"Cannot write {target}. Choose another place.")


def render(path: str | os.PathLike[str] | None, draw: Callable[..., None], *data: Any) -> Figure:
    check_target(path)
    if path is None:
        from matplotlib import pyplot

        # Only a figure that pyplot knows of appears in a notebook, or on show().
        figure = pyplot.figure(layout="constrained")
    else:
        from matplotlib.figure import Figure

        figure = Figure(layout="constrained")
    draw(figure, *data)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25, linewidth=0.5)
    if path is not None:
        with replacing(path) as file:
            figure.savefig(file, format=Path(path).suffix[1:].lower(), dpi=110)
    return figure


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
