"""A table of text in Markdown, LaTeX or HTML, in which no cell is taken for markup."""

import html
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import pandas as pd

from parerm._inference.formatting import aligned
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
