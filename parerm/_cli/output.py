"""Results as JSON and CSV."""

import json
import re
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import click
import pandas as pd

from parerm._cli.session import note
from parerm._estimators.base import ShardedEstimator
from parerm._estimators.presenting import model_table
from parerm._reporting.drawing import check_target
from parerm._reporting.formatting import as_text
from parerm._text import printable

_NEGATIVE = re.compile(r"-[0-9.,]+([eE][-+]?[0-9]+)?")


def print_json(document: Any) -> None:
    """With null in place of NaN and infinity, which JSON lacks."""
    finite = json.loads(json.dumps(document, default=str), parse_constant=lambda _: None)
    click.echo(json.dumps(finite, indent=2))


def escape_cell(cell: Any) -> Any:
    """Text that neither a spreadsheet nor a terminal will act on."""
    if not isinstance(cell, str):
        return cell
    is_formula = cell.lstrip().startswith(("=", "+", "-", "@")) and not _NEGATIVE.fullmatch(cell)
    return "'" * is_formula + printable(cell)


def print_csv(frame: pd.DataFrame) -> None:
    click.echo(frame.map(escape_cell).to_csv(index=False, lineterminator="\n"), nl=False)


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
        print_json(_document(model, table))


def print_models(
    models: Mapping[str, ShardedEstimator], output_format: str, level: float, exponentiate: bool
) -> None:
    if output_format not in ("csv", "json"):
        markup = "text" if output_format == "table" else output_format
        click.echo(model_table(models, format=markup, level=level, exponentiate=exponentiate))
        return
    tables = {name: m.coef_table(level, exponentiate).reset_index() for name, m in models.items()}
    if output_format == "csv":
        print_csv(pd.concat(tables, names=["model"]).reset_index("model"))
    else:
        print_json({"models": {name: _document(models[name], t) for name, t in tables.items()}})


def print_table(table: pd.DataFrame, output_format: str) -> None:
    if output_format == "table":
        click.echo(as_text(table))
    elif output_format == "csv":
        print_csv(flattened(table))
    else:
        print_json({"terms": flattened(table).to_dict("records")})


def flattened(table: pd.DataFrame) -> pd.DataFrame:
    """With the index as columns. A user's column may have the name of a figure, such as z."""
    names = [f"column {name}" if name in table.columns else name for name in table.index.names]
    return table.rename_axis(names).reset_index()


def check_plot(path: str | None) -> None:
    """Refuse a figure that cannot be saved, before any rows are read."""
    if path is not None:
        check_target(path)


def wrote_figure(path: str) -> None:
    note(f"Wrote the figure to {path}.")


def _document(model: ShardedEstimator, table: pd.DataFrame) -> dict[str, Any]:
    return {"terms": table.to_dict("records"), "report": asdict(model.report_)}
