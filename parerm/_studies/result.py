"""A study's result as text, HTML and figures. matplotlib is imported only for a figure."""

from __future__ import annotations

import html
import os
import textwrap
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import cycle
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from parerm._reporting.formatting import as_text
from parerm._text import printable
from parerm._typing import Array

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_WIDTH = 100

COVERAGES = {
    "mean": "Mean over the coefficients",
    "worst": "Worst coefficient",
    "along_truth": "Along the true slopes",
    "joint": "Joint ellipsoid",
}
# Okabe and Ito's colours, which the colour-blind can tell apart.
_COLOURS = {"average": "#D55E00", "debiased": "#CC79A7", "refine": "#0072B2", "admm": "#009E73"}
_RHO_COLOURS = ("#E69F00", "#56B4E9", "#000000", "#999999", "#882255")
# Good methods lie on top of each other, so the larger markers are hollow.
_METHOD_MARKERS: dict[str, dict[str, Any]] = {
    "average": {"marker": "o", "markersize": 4},
    "debiased": {"marker": "D", "markersize": 9, "fillstyle": "none"},
    "refine": {"marker": "s", "markersize": 3},
    "admm": {"marker": "o", "markersize": 7, "fillstyle": "none"},
}
_SHARD_MARKERS = "os^Dvp<>"
_DASHES = ("-", "--", ":", "-.")
_MOST_QUANTILES = 150
_PANELS_A_ROW = 4
_LINE_POINTS = 9
_LETTER_WIDTH = 0.023  # as a fraction of a panel's


class _Label(NamedTuple):
    text: str
    method: str
    n_shards: int
    is_left: bool  # of its mark
    line: int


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


def text_table(table: pd.DataFrame, cells: dict[str, Callable[..., str]]) -> pd.DataFrame:
    """A row of text for each method and K, from a function of the row for each heading."""
    rows = list(table.itertuples())
    columns = {heading: [cell(row) for row in rows] for heading, cell in cells.items()}
    index = pd.MultiIndex.from_frame(table[["method", "n_shards"]], names=["method", "K"])
    return pd.DataFrame(columns, index=index)


def shown(value: float, form: str) -> str:
    return "" if pd.isna(value) else format(value, form)


def method_names(runs: pd.DataFrame) -> pd.Series[str]:
    """With ADMM's rho, where that is fixed."""
    if "admm_rho" not in runs:
        return runs["method"]
    rhos = runs["admm_rho"].map(lambda rho: f", rho = {rho:g}" if rho > 0 else "")
    return runs["method"].astype(object) + rhos.astype(object)


def draw_comparison(figure: Figure, paths: pd.DataFrame, fits: pd.DataFrame, tol: float) -> None:
    figure.set_size_inches(13.0, 7.6)
    above, below = figure.subplots(2, 3)
    # A fit that is exact to rounding would otherwise squeeze the rest into a corner.
    floor, n_repeats = tol / 1000, fits["repeat"].nunique()
    is_cut = (paths["distance"] < floor).any()
    paths, fits = (
        own.assign(name=method_names(own), distance=own["distance"].clip(lower=floor))
        for own in (paths, fits)
    )
    fixed = dict.fromkeys(name for name in fits["name"] if name not in _COLOURS)
    colours = _COLOURS | dict(zip(fixed, cycle(_RHO_COLOURS)))
    _draw_paths(above, paths[paths["repeat"] == 0], colours)
    _draw_fits(below, fits[fits["distance"].notna()], colours)
    for axes in (*above, below[0]):
        axes.axhline(tol, color="0.3", linewidth=0.8, label=f"tol = {tol:g}")
    for axes in (above[0], below[0]):
        axes.set_ylabel("Distance from the pooled fit, in standard errors")
    notes = ["Above, a marker is a finished fit, with its standard errors."]
    if n_repeats > 1:
        notes += [f"Paths are of the first repeat, and bands span all {n_repeats:,}."]
    notes += [f"Distances below {floor:g} are drawn at {floor:g}."] * bool(is_cut)
    figure.suptitle(" ".join(notes), size="medium")
    figure.legend(handles=above[0].get_lines(), loc="outside right center", frameon=False)


def _draw_paths(panels: Sequence[Axes], paths: pd.DataFrame, colours: Mapping[str, str]) -> None:
    counts = sorted(set(paths["n_shards"]))
    clock = {"seconds_on_link": "Seconds on the link"} if "seconds_on_link" in paths else None
    costs = {"rounds": "Rounds", **(clock or {"seconds": "Seconds"}), "bytes_sent": "Bytes sent"}
    for axes, (cost, label) in zip(panels, costs.items(), strict=True):
        for _, run in paths.groupby(["name", "n_shards"], sort=False):
            name, count = run["name"].iloc[0], run["n_shards"].iloc[0]
            place = counts.index(count)
            axes.plot(
                run[cost],
                run["distance"],
                label=f"{name}, K = {count:,}",
                color=colours[name],
                linestyle=_DASHES[place % len(_DASHES)],
                linewidth=1.4,
                marker=_SHARD_MARKERS[place % len(_SHARD_MARKERS)],
                markevery=[-1],
            )
        axes.sharey(panels[0])
        axes.set(xlabel=label, yscale="log")
        if cost == "bytes_sent":
            axes.set_xscale("log")
            # Under about a decade the minor ticks get labels too, which run into each other.
            axes.tick_params(axis="x", which="minor", labelrotation=45, labelsize="small")
        else:
            axes.set_xlim(left=0)
    panels[0].locator_params(axis="x", integer=True)


def _draw_fits(panels: Sequence[Axes], fits: pd.DataFrame, colours: Mapping[str, str]) -> None:
    counts = sorted(set(fits["n_shards"]))
    labels = {
        "distance": "",
        "solver_rounds": "The solver's rounds",
        "solver_bytes": "The solver's bytes",
    }
    for axes, (column, label) in zip(panels, labels.items(), strict=True):
        for name, own in fits.groupby("name", sort=False):
            by_count, colour = own.groupby("n_shards")[column], colours[str(name)]
            mean, band = by_count.mean(), (by_count.min(), by_count.max())
            axes.plot(mean, color=colour, label=name, **_METHOD_MARKERS[own["method"].iloc[0]])
            axes.fill_between(mean.index, *band, color=colour, alpha=0.2, linewidth=0)
            axes.vlines(mean.index, *band, color=colour, alpha=0.4, linewidth=1)
        axes.set(xlabel="Shards, K", ylabel=label, xscale="log", yscale="log")
        axes.set_xticks(counts, [f"{count:,}" for count in counts])
        axes.set_xticks([], minor=True)


def draw_coverage(
    figure: Figure,
    table: pd.DataFrame,
    standardised: Mapping[tuple[str, int], Array],
    level: float,
    title: str,
    n_replicates: int,
) -> None:
    counts = sorted(set(table["n_shards"]))
    n_rows = 1 + -(-len(counts) // _PANELS_A_ROW)
    labels = _failure_labels(table, n_replicates)
    room = _LINE_POINTS * max((label.line + 1 for label in labels), default=0)
    figure.set_size_inches(11.5, 0.6 + 2.9 * n_rows + room / 72)
    figure.suptitle(title)
    grid = figure.subplots(n_rows, _PANELS_A_ROW).ravel()
    above, below = grid[:_PANELS_A_ROW], grid[_PANELS_A_ROW:]
    for axes, (kind, heading) in zip(above, COVERAGES.items(), strict=True):
        axes.sharey(above[0])
        _draw_against_k(axes, table, f"coverage_{kind}", level)
        _draw_failures(axes, table, f"coverage_{kind}", n_replicates)
        _draw_labels(axes, labels)
        axes.set_title(heading, size="medium", pad=6 + room)
        axes.set_xticks(counts, [f"{count:,}" for count in counts])
    above[0].set_ylabel("Coverage, % (band: 2 Monte Carlo errors)", size="small")
    for axes, count in zip(below, counts, strict=False):
        _draw_quantiles(axes, {m: z for (m, k), z in standardised.items() if k == count})
        axes.set_title(f"Q-Q plot, K = {count:,}", size="medium")
    for axes in below[::_PANELS_A_ROW]:
        axes.set_ylabel("Standardised errors", size="small")
    for axes in below[len(counts) :]:
        axes.remove()
    figure.legend(handles=above[0].get_lines(), loc="outside lower center", ncols=5, frameon=False)


def _draw_against_k(axes: Axes, table: pd.DataFrame, column: str, level: float) -> None:
    for _, runs in table.groupby("method", sort=False):
        method, counts = runs["method"].iloc[0], runs["n_shards"]
        share, reach = 100 * runs[column], 200 * runs[f"{column}_error"]
        band = ((share - reach).clip(lower=0), (share + reach).clip(upper=100))
        colour, marker = _COLOURS[method], _METHOD_MARKERS[method]
        axes.plot(counts, share, color=colour, label=method, **marker)
        axes.fill_between(counts, *band, color=colour, alpha=0.2, linewidth=0)
        # A band needs two points, so a lone one would have none.
        axes.vlines(counts, *band, color=colour, alpha=0.4, linewidth=1)
    axes.axhline(100 * level, color="0.3", linewidth=0.8, linestyle="--", label="theory")
    axes.set_xscale("log")
    axes.minorticks_off()
    axes.set_xlabel("Shards, K")


def _draw_failures(axes: Axes, table: pd.DataFrame, column: str, n_replicates: int) -> None:
    """Coverage among the fits that succeeded says nothing of a method that often fails."""
    failed = table[table["n_failed"] > 0]
    for method, runs in failed.groupby("method", sort=False):
        counts, colour = runs["n_shards"], _COLOURS[str(method)]
        shares = 100 * runs[column].fillna(0.0) * (1 - runs["n_failed"] / n_replicates)
        axes.plot(counts, shares, "x", color=colour, label=f"{method}, with failures as misses")


def _failure_labels(table: pd.DataFrame, n_replicates: int) -> list[_Label]:
    """Each is beside a mark at its K, on the lowest line that has room."""
    logs = table["n_shards"].map(np.log)
    places = (logs - logs.min()) / (logs.max() - logs.min()) if logs.nunique() > 1 else 0.5
    failed: Any = table.assign(place=places)[table["n_failed"] > 0]
    labels, ends = [], list[float]()
    for run in failed.sort_values("n_shards", kind="stable").itertuples():
        text, is_left = f"{run.n_failed:,} of {n_replicates:,} failed", run.place > 0.5
        width = (len(text) + 4) * _LETTER_WIDTH
        start = run.place - width * is_left
        line = next((k for k, end in enumerate(ends) if end <= start), len(ends))
        ends[line : line + 1] = [start + width]
        labels.append(_Label(text, run.method, run.n_shards, is_left, line))
    return labels


def _draw_labels(axes: Axes, labels: Iterable[_Label]) -> None:
    """Above the panel, where no curve can run through them."""
    from matplotlib.transforms import ScaledTranslation

    for text, method, count, is_left, line in labels:
        height, colour = _LINE_POINTS * (line + 0.7), _COLOURS[method]
        shift = ScaledTranslation(0, height / 72, axes.figure.dpi_scale_trans)
        above = axes.get_xaxis_transform() + shift
        axes.scatter(count, 1, 10, colour, marker="v", transform=above, clip_on=False)
        axes.annotate(
            text,
            (count, 1),
            (-5 if is_left else 5, height),
            ("data", "axes fraction"),
            "offset points",
            ha="right" if is_left else "left",
            va="center",
            color=colour,
            size=7,
        )


def _draw_quantiles(axes: Axes, errors: Mapping[str, Array]) -> None:
    for method, values in errors.items():
        normal = special.ndtri((np.arange(len(values)) + 0.5) / max(len(values), 1))
        # Thinned evenly along the axis, which keeps all of the tails.
        _, shown = np.unique(np.round(normal * _MOST_QUANTILES / 8), return_index=True)
        axes.plot(normal[shown], np.sort(values)[shown], ".", color=_COLOURS[method], markersize=3)
    axes.axline((0, 0), slope=1, color="0.3", linewidth=0.8, linestyle="--")
    axes.set_xlabel("Standard normal quantiles")
