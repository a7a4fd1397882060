"""What ``parerm score`` prints."""

from collections.abc import Mapping
from typing import Any

import click
import pandas as pd

from parerm._cli.options import is_given
from parerm._cli.output import check_plot, flattened, print_csv, print_json, wrote_figure
from parerm._cli.session import note
from parerm._data.source import is_call
from parerm._files import FileTable
from parerm._files.libsvm import LABEL
from parerm._postfit.calibration import Calibration, calibrate
from parerm._postfit.prediction import Predictor, fitted_weights
from parerm._postfit.scores import assess
from parerm._reporting.formatting import format_number
from parerm._text import counted, quoted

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
        cause = "by the fit's own" if is_call(column) else "as the files have no column"
        used = "Weighted by" if weights else f"Not weighted{',' * (not is_call(column))} {cause}"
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
