"""Models, tables and scores as text, JSON and CSV."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import asdict
from itertools import chain
from typing import Any

import click
import pandas as pd

from parerm._cli.options import is_given
from parerm._cli.session import note
from parerm._estimators.base import ShardedEstimator
from parerm._estimators.for_commands import as_many, failure_lines
from parerm._estimators.many_models import ManyModels
from parerm._estimators.presenting import model_table
from parerm._files import FileTable
from parerm._files.libsvm import LABEL
from parerm._postfit.calibration import Calibration, calibrate
from parerm._postfit.prediction import Predictor, fitted_weights
from parerm._postfit.scores import assess
from parerm._reporting.drawing import check_target
from parerm._reporting.formatting import as_text, format_number
from parerm._text import counted, printable, quoted

_NEGATIVE = re.compile(r"-[0-9.,]+([eE][-+]?[0-9]+)?")
# Semicolons too: a spreadsheet that splits on them would start a new cell there.
NEEDS_QUOTES = '[,;"]'

_SCORE_LABELS = {
    "n_rows": "Rows",
    "n_dropped": "Dropped as incomplete",
    "mean_loss": "Mean loss",
    "null_loss": "Null model's mean loss",
    "deviance_explained": "Deviance explained",
    "predicted_mean": "Predicted mean",
    "observed_mean": "Observed mean",
    "accuracy": "Accuracy",
    "auc": "AUC",
}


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
    if path is not None:
        check_target(path)


def wrote_figure(path: str) -> None:
    note(f"Wrote the figure to {path}.")


def _document(model: ShardedEstimator, table: pd.DataFrame) -> dict[str, Any]:
    return {"terms": table.to_dict("records"), "report": asdict(model.report_)}


def print_score(predictor: Predictor, table: FileTable, flags: Mapping[str, Any]) -> None:
    fitted = predictor.fitted
    target = flags["target"]
    if target is None and fitted.target is None and table.is_sparse:
        target = LABEL
    if target is None and fitted.target is None:
        raise ValueError("The model's target was given as values. Name its column with --target.")
    weights = flags["weights"]
    if weights is None and (column := fitted.named.get("sample_weight")) is not None:
        weights = column if column in table.columns else None
        used = "Weighted by" if weights else "Not weighted, as the files have no column"
        note(f"{used} {quoted(column)}.")
        predictor = predictor.without_weights()
    weights = weights or fitted_weights(predictor.fitted, table)
    check_plot(flags["plot"])
    calibration = _calibration(predictor, table, target, weights, flags)
    if calibration is not None and flags["output_format"] == "csv":
        print_csv(flattened(calibration.table))
    else:
        scores = assess(predictor, table, target, weights, flags["offset"])
        _print_scores(scores, calibration, flags["output_format"])
    if calibration is not None and flags["plot"] is not None:
        calibration.plot(flags["plot"])
        wrote_figure(flags["plot"])


def _calibration(
    predictor: Predictor, table: FileTable, target: Any, weights: Any, flags: Mapping[str, Any]
) -> Calibration | None:
    if all(flags[name] is None for name in ("by", "n_bins", "plot")):
        if is_given("level"):
            raise click.UsageError("--level needs --by, --n-bins or --plot.")
        return None
    rows = {"y": target, "sample_weight": weights, "offset": flags["offset"]}
    n_bins = 10 if flags["n_bins"] is None else flags["n_bins"]
    calibration = calibrate(predictor, table, rows, flags["by"], n_bins, flags["level"])
    if calibration.n_dropped:  # which may be more than the scores drop, since --by needs a value
        note(f"The calibration leaves out {counted(calibration.n_dropped, 'incomplete row')}.")
    if flags["n_bins"] is not None and "lowest" not in calibration.table:
        note(
            "Warning: --n-bins has no effect, and each value has a row. --by is cut into bins "
            "only if it is one column, of many fractions."
        )
    return calibration


def _print_scores(
    scores: dict[str, Any], calibration: Calibration | None, output_format: str
) -> None:
    if output_format == "json":
        if calibration is not None:
            scores = {**scores, "calibration": flattened(calibration.table).to_dict("records")}
        print_json(scores)
        return
    flat: dict[str, tuple[str, Any]] = {}
    for key, score in scores.items():
        if isinstance(score, dict):
            flat |= {
                f"{key}[{c}]": (f"{_SCORE_LABELS[key]} of {quoted(c)}", v) for c, v in score.items()
            }
        else:
            flat[key] = _SCORE_LABELS[key], score
    if output_format == "csv":
        print_csv(pd.DataFrame([{key: score for key, (_, score) in flat.items()}]))
        return
    width = max(len(label) for label, _ in flat.values()) + 1
    for label, score in flat.values():
        click.echo(f"{label + ':':<{width}} {format_number(score) or 'undefined on these rows'}")
    if calibration is not None:
        click.echo(f"\n{calibration}")
