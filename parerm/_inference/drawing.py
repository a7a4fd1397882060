"""What all figures share. matplotlib is imported only when one is asked for."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from parerm._atomic import replacing
from parerm._inference.formatting import format_label

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# For text with users' names in it, where matplotlib would take what is between two $ for maths.
LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}
# Okabe and Ito's, which the colour-blind can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")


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
