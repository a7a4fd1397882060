"""Results as JSON and CSV."""

from __future__ import annotations

import json
import math
import re
from dataclasses import asdict
from typing import Any

import click
import pandas as pd

from parerm._estimators.base import ShardedEstimator
from parerm._text import printable

_NEGATIVE = re.compile(r"-[0-9.,]+([eE][-+]?[0-9]+)?")


def print_json(document: Any) -> None:
    click.echo(json.dumps(_plain(document), indent=2, allow_nan=False))


def _plain(item: Any) -> Any:
    """The same, with null where there is no number."""
    if isinstance(item, dict):
        return {key: _plain(value) for key, value in item.items()}
    if isinstance(item, list | tuple):
        return [_plain(value) for value in item]
    return None if isinstance(item, float) and not math.isfinite(item) else item


def inert(cell: Any) -> Any:
    """Text that neither a spreadsheet nor a terminal will act on."""
    if not isinstance(cell, str):
        return cell
    is_formula = cell.lstrip().startswith(("=", "+", "-", "@")) and not _NEGATIVE.fullmatch(cell)
    return "'" * is_formula + printable(cell)


def print_csv(frame: pd.DataFrame) -> None:
    click.echo(frame.map(inert).to_csv(index=False, lineterminator="\n"), nl=False)


def print_model(
    model: ShardedEstimator, output_format: str, level: float, exponentiate: bool
) -> None:
    if output_format == "table":
        click.echo(model.summary(level, exponentiate))
        return
    table = model.coef_table(level, exponentiate).reset_index()
    if output_format == "csv":
        print_csv(table)
    else:
        print_json({"terms": table.to_dict("records"), "report": asdict(model.report_)})
