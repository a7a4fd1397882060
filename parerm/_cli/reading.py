"""The flags of ``parerm.read``, and the files that they open."""

from __future__ import annotations

import inspect
import json
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import click

from parerm._cli.options import group, names
from parerm._cli.session import note
from parerm._text import printable

if TYPE_CHECKING:
    from parerm._files import FileTable


def _as_object(_: click.Context, __: click.Parameter, text: str | None) -> Any:
    try:
        value = None if text is None else json.loads(text)
    except ValueError:
        value = text
    if not isinstance(value, dict | None):
        raise click.BadParameter("expected a JSON object, such as '{\"anon\": true}'.")
    return value


def _all_of(_: click.Context, __: click.Parameter, conditions: tuple[str, ...]) -> str | None:
    if len(conditions) > 1:
        return " and ".join(f"({condition})" for condition in conditions)
    return conditions[0] if conditions else None


read_options = group(
    click.option(
        "--where",
        metavar="CONDITION",
        multiple=True,
        callback=_all_of,
        help='The rows to use, as in "month <= 6". If it is repeated, all must hold.',
    ),
    click.option(
        "--input-format",
        "format",
        type=click.Choice(["csv", "parquet", "libsvm"]),
        help="The files' format [detected].",
    ),
    click.option("--delimiter", metavar="SIGN", help='Between cells; or "tab" [detected].'),
    click.option("--quote", metavar="SIGN", help='Around cells; or "none" [detected].'),
    click.option("--decimal", metavar="SIGN", help="The decimal mark [detected]."),
    click.option("--thousands", metavar="SIGN", help='Inside numbers; or "none" [detected].'),
    click.option("--encoding", metavar="NAME", help="The text's encoding [detected]."),
    click.option("--skip-rows", type=int, metavar="N", help="Lines above the header [detected]."),
    click.option("--skip-footer", type=int, metavar="N", help="Rows to leave out at each end."),
    names("--names", "The columns of files that have no header."),
    click.option(
        "--na-values",
        metavar="TEXT",
        multiple=True,
        help="Another spelling of a missing value. May be repeated.",
    ),
    click.option(
        "--default-na/--no-default-na", default=None, help="Take NA and its like as missing [yes]."
    ),
    names("--text", "Columns to read as text, whatever they look like."),
    click.option(
        "--zero-based/--no-zero-based", default=None, help="LIBSVM indices count from 0 [detected]."
    ),
    click.option(
        "--storage-options", metavar="JSON", callback=_as_object, help="Passed to fsspec."
    ),
    click.option("--n-features", type=int, metavar="N", help="The width of LIBSVM files."),
)


def open_files(files: Sequence[str], flags: Mapping[str, Any]) -> FileTable:
    """Open the files, and say what was detected."""
    from parerm._files import read

    given = {name: flags.get(name) for name in inspect.signature(read).parameters}
    table = read(list(files), **{k: v for k, v in given.items() if v is not None and v != ()})
    for line in table.notes:
        note(line)
    if given["where"] is not None:
        note(f"Where:    {given['where']}")
    return table


def refuse_overwriting(output: str | None, table: Any, *others: str) -> None:
    inputs = [*table._paths, *others]
    if output is None or not os.path.isfile(output):
        return
    if any(os.path.isfile(path) and os.path.samefile(path, output) for path in inputs):
        raise ValueError(f"--output {printable(output)} is an input too. Choose another name.")
