"""Numbers and tables as text, Markdown, LaTeX or HTML. No cell is ever taken for markup."""

import html
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from rich.cells import cell_len

from parerm._columns import level_name
from parerm._text import printable

# Besides the signs of markup, what would make a link of a name.
_MARKDOWN_SIGNS = re.compile(r"[\\`*_\[\]<>|~$&#!^{}@]|:(?=//)|(?<=www)\.")
_LATEX_SIGNS = str.maketrans(
    {sign: f"\\{sign}" for sign in "&%$#_{}"}
    # At the start of a row, these would be read as arguments of the line break before it.
    | {sign: f"{{{sign}}}" for sign in "[]*"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        '"': r"\texttt{\char34}",
    }
)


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
    for name in frame.columns.intersection(["df", "df_denominator"]):
        text[name] = [format_number(round(df) if 1e5 <= df < np.inf else df) for df in frame[name]]
    return text


def as_text(frame: pd.DataFrame) -> str:
    """A frame as aligned text. Names stay text, and no cell is ever cut short."""
    return aligned(formatted(frame))


def aligned(text: pd.DataFrame) -> str:
    """Labels to the left and figures to the right, where a wide character takes two places."""
    depth, columns = text.index.nlevels, []
    flat = text.reset_index(allow_duplicates=True)
    for k, name in enumerate([*text.index.names, *text.columns]):
        cells = [
            printable(name),
            *map(format_label if k < depth else format_number, flat.iloc[:, k]),
        ]
        lengths = [*map(cell_len, cells)]
        width = max(lengths)
        pads = (" " * (width - length) for length in lengths)
        pairs = zip(cells, pads, strict=True)
        columns.append([cell + pad if k < depth else pad + cell for cell, pad in pairs])
    header, *body = map("  ".join, zip(*columns, strict=True))
    return "\n".join(map(str.rstrip, [header, "-" * cell_len(header), *body]))


@dataclass(frozen=True)
class TextTable:
    """Rows whose first cell is a label, in sections, with notes below."""

    header: Sequence[str]
    sections: Sequence[Sequence[Sequence[str]]]
    notes: Sequence[str]

    def escaped(self, escape: Callable[[str], str]) -> "TextTable":
        def each(cells: Sequence[str]) -> list[str]:
            return [escape(printable(cell)) for cell in cells]

        sections = [[each(row) for row in section] for section in self.sections]
        return TextTable(each(self.header), sections, each(self.notes))


def _text(table: TextTable) -> str:
    table = table.escaped(str)
    rows = [row for section in table.sections for row in section]
    index = pd.Index([row[0] for row in rows], name=table.header[0])
    frame = pd.DataFrame([row[1:] for row in rows], index=index, columns=list(table.header[1:]))
    header, rule, *body = aligned(frame).split("\n")
    lines = [header]
    for section in table.sections:
        lines += [rule, *body[: len(section)]]
        body = body[len(section) :]
    return "\n".join([*lines, "", *table.notes])


def _markdown(table: TextTable) -> str:
    table = table.escaped(lambda cell: _MARKDOWN_SIGNS.sub(r"\\\g<0>", cell))
    rule = [":---", *["---:"] * (len(table.header) - 1)]
    rows = [table.header, rule, *(row for section in table.sections for row in section)]
    return "\n\n".join(["\n".join(f"| {' | '.join(row)} |" for row in rows), *table.notes])


def _latex(table: TextTable) -> str:
    table = table.escaped(lambda cell: re.sub("-(?=-)", "-{}", cell.translate(_LATEX_SIGNS)))
    lines = [rf"\begin{{tabular}}{{l{'r' * (len(table.header) - 1)}}}", r"\hline"]
    for section in ([table.header], *table.sections):
        lines += [*(rf"{' & '.join(row)} \\" for row in section), r"\hline"]
    notes = [rf"\par\noindent{{\footnotesize {note}}}" for note in table.notes]
    return "\n".join([*lines, r"\end{tabular}", *notes])


def _html(table: TextTable) -> str:
    def row(cells: Sequence[str], tag: str) -> str:
        rest = "".join(f"<{tag} style='text-align:right'>{cell}</{tag}>" for cell in cells[1:])
        return f"<tr><th style='text-align:left'>{cells[0]}</th>{rest}</tr>"

    table = table.escaped(html.escape)
    parts = ["<table>", f"<thead>{row(table.header, 'th')}</thead>"]
    for section in table.sections:
        parts += ["<tbody>", *(row(cells, "td") for cells in section), "</tbody>"]
    return without_mathematics(
        "\n".join([*parts, "</table>", *map("<p>{}</p>".format, table.notes)])
    )


def without_mathematics(content: str) -> str:
    """HTML in which notebooks do not read a name between dollar signs as mathematics."""
    return f"<div class='tex2jax_ignore mathjax_ignore'>{content}</div>"


WRITERS = {"text": _text, "markdown": _markdown, "latex": _latex, "html": _html}
