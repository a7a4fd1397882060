"""Models, tables and scores as text, JSON and CSV."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping
from dataclasses import asdict
from itertools import chain
from typing import TYPE_CHECKING, Any

import click
import pandas as pd

from parerm._cli.session import note
from parerm._estimators.base import ShardedEstimator
from parerm._estimators.for_commands import as_many, failure_lines
from parerm._reporting.formatting import as_text
from parerm._text import printable

if TYPE_CHECKING:
    from parerm._estimators.many_models import ManyModels

_NEGATIVE = re.compile(r"-[0-9.,]+([eE][-+]?[0-9]+)?")
# Semicolons too: a spreadsheet that splits on them would start a new cell there.
NEEDS_QUOTES = '[,;"]'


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
    def as_cell(value: Any) -> str:
        if type(value) is float:
            return "" if math.isnan(value) else str(value)
        text = "" if pd.isna(value) else str(escape_cell(value))
        return '"{}"'.format(text.replace('"', '""')) if re.search(NEEDS_QUOTES, text) else text

    rows: Any = chain([frame.columns], frame.itertuples(index=False, name=None))
    click.echo("\n".join(",".join(map(as_cell, row)) for row in rows))


def print_model(model: Any, flags: Mapping[str, Any]) -> None:
    asked = {name: flags[name] for name in ("level", "exponentiate", "of")}
    if (many := as_many(model)) is not None:
        _print_many(many, flags["output_format"], asked)
    elif flags["output_format"] == "table":
        click.echo(model.summary(**asked))
    elif flags["output_format"] == "csv":
        print_csv(model.coef_table(**asked).reset_index())
    else:
        print_json(_document(model, model.coef_table(**asked).reset_index()))


def _print_many(models: ManyModels, output_format: str, asked: Mapping[str, Any]) -> None:
    if output_format == "json":
        each = [
            {"key": key, **_document(model, model.coef_table(**asked).reset_index())}
            for key, model in models.items()
        ]
        failures = [{"key": key, "reason": reason} for key, reason in models.failures.items()]
        print_json({"models": each, "failures": failures})
        return
    print_table(models.coef_table(**asked), output_format)
    for line in failure_lines(models):
        note(line)


def print_models(models: Mapping[str, ShardedEstimator], flags: Mapping[str, Any]) -> None:
    from parerm._estimators.presenting import model_table

    output_format = flags["output_format"]
    level, exponentiate = flags["level"], flags["exponentiate"]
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
    """With the index as columns. A user's column may have the name of a statistic, such as z."""
    names = [f"column {name}" if name in table.columns else name for name in table.index.names]
    return table.rename_axis(names).reset_index()


def check_plot(path: str | None) -> None:
    """Refuse a figure that cannot be saved, before any rows are read."""
    from parerm._reporting.drawing import check_target

    if path is not None:
        check_target(path)


def wrote_figure(path: str) -> None:
    note(f"Wrote the figure to {path}.")


def _document(model: ShardedEstimator, table: pd.DataFrame) -> dict[str, Any]:
    return {"terms": table.to_dict("records"), "report": asdict(model.report_)}
