"""Wording shared by errors and warnings."""

import difflib
from collections.abc import Iterable

_MOST_LISTED = 10


def printable(text: object) -> str:
    """The text with control characters spelled out, so that no terminal acts on them."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def quoted(name: object) -> str:
    return f'"{printable(name)}"'


def listed(names: Iterable[object]) -> str:
    """The first ten names, quoted, and a count of the rest."""
    names = list(names)
    shown = ", ".join(quoted(name) for name in names[:_MOST_LISTED])
    rest = len(names) - _MOST_LISTED
    return f"{shown} and {rest:,} more" if rest > 0 else shown


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def unknown_column(name: object, columns: Iterable[object], role: str) -> ValueError:
    """The error for a name that is no column, with the nearest one that is."""
    known = [str(column) for column in columns]
    near = difflib.get_close_matches(str(name), known, n=1)
    hint = f"Did you mean {quoted(near[0])}?" if near else f"The columns are {listed(known)}."
    return ValueError(f"There is no column {quoted(name)} (given as {role}). {hint}")
