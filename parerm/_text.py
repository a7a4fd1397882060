"""Wording shared by errors and warnings."""

import difflib
import heapq
from collections.abc import Iterable
from itertools import pairwise

_MOST_LISTED = 10
_MOST_COMPARED = 200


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
    near = _nearest(str(name), known)
    hint = f"Did you mean {quoted(near)}?" if near else f"The columns are {listed(known)}."
    if not (str(name).isascii() or all(map(str.isascii, known))):
        hint += " If a file's names are garbled, pass --encoding (encoding= in Python)."
    return ValueError(f"There is no column {quoted(name)} (given as {role}). {hint}")


def _nearest(name: str, known: list[str]) -> str | None:
    """In any case. difflib is slow, so it sees only those that share most pairs of letters."""
    name = name.casefold()
    pairs = set(pairwise(f" {name} "))

    def difference(column: str) -> int:
        return len(pairs.symmetric_difference(pairwise(f" {column.casefold()} ")))

    likely = {c.casefold(): c for c in heapq.nsmallest(_MOST_COMPARED, known, key=difference)}
    return next((likely[c] for c in difflib.get_close_matches(name, likely, n=1)), None)
