"""``parerm score`` and ``predict``: a saved model on new rows."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import click

from parerm._cli import options
from parerm._cli.reading import open_files, read_options, refuse_overwriting
from parerm._cli.session import note, session
from parerm._text import counted, quoted

if TYPE_CHECKING:
    from parerm._postfit.prediction import Predictor

model_and_files = options.group(
    click.argument("model", metavar="MODEL.json"),
    click.argument("files", metavar="FILE...", nargs=-1, required=True),
)
row_options = options.group(
    click.option("--offset", metavar="COLUMN", help="The offset [the fit's column]."),
    click.option("--exposure", metavar="COLUMN", help="The exposure [the fit's column]."),
    options.parameter_flag("missing", "Pass over an incomplete row, or raise [drop]."),
    options.parameter_flag("handle_unknown", "What to do about an unseen level [as saved]."),
)


@click.command(cls=options.Command)
@model_and_files
@click.option("--target", metavar="COLUMN", help="The observed values [the fit's target].")
@click.option("--weights", metavar="COLUMN", help="The rows' weights [the fit's column, if there].")
@options.names("--by", "Give observed and predicted means for the groups of these columns.")
@click.option("--n-bins", type=int, metavar="N", help="Give them by quantile, in N bins [10].")
@row_options
@options.level_option
@options.format_option
@options.plot_option
@options.cluster_options
@read_options
def score(model: str, files: tuple[str, ...], **flags: Any) -> None:
    """Say how well a saved model predicts the rows of some files.

    \b
    Example:
      parerm score model.json flights.parquet --where "month > 9" --by origin --plot origins.png
    """
    from parerm._cli.scoring import print_score

    with session(flags["workers"], flags["scheduler"]):
        print_score(load_predictor(model, flags), open_files(files, flags), flags)


@click.command(cls=options.Command)
@model_and_files
@options.names("--keep", "Columns to copy to the output, such as keys.")
@click.option("--output", metavar="FILE", help="A .csv or .parquet file [CSV on standard output].")
@click.option("--intervals", is_flag=True, help="Add each mean's confidence interval.")
@options.level_option
@row_options
@options.cluster_options
@read_options
def predict(model: str, files: tuple[str, ...], **flags: Any) -> None:
    """Write the predicted mean, or the probabilities, for every row in order.

    \b
    Example:
      parerm predict model.json flights.parquet --keep flight,day --output predictions.parquet
    """
    from parerm._cli.sinks import open_sink
    from parerm._cli.streaming import predicted_tables

    level = flags["level"] if flags["intervals"] else None
    if level is None and options.is_given("level"):
        raise click.UsageError("--level needs --intervals.")
    with session(flags["workers"], flags["scheduler"]), ExitStack() as stack:
        predictor, table = load_predictor(model, flags), open_files(files, flags)
        refuse_overwriting(flags["output"], table, model)
        sink = stack.enter_context(open_sink(flags["output"]))
        n_rows = n_incomplete = 0
        undetermined: list[int] = []
        predictor = replace(predictor, on_undetermined=undetermined.append)
        keep = tuple(dict.fromkeys(flags["keep"] or ()))
        for rows in predicted_tables(predictor, table, flags["offset"], keep, sink.is_typed, level):
            sink.write(rows)
            n_rows += rows.num_rows
            n_incomplete += rows.columns[len(keep)].null_count
        predictor.warn_of_undetermined(sum(undetermined))
    classes = predictor.fitted.schema.classes or ()
    if len(classes) == 2:
        note(f"The probability is that of the class {quoted(classes[1])}.")
    effects, cause = predictor.fitted.effects, "a missing value"
    if effects is not None and effects.has_dropped_levels:
        cause += " or a dropped level"
    empty = f", {n_incomplete:,} of them empty for {cause}" if n_incomplete else ""
    note(f"Wrote {counted(n_rows, 'row')}{empty}.")


def load_predictor(path: str, flags: dict[str, Any]) -> Predictor:
    from parerm._estimators.for_commands import predictor_of
    from parerm._estimators.restore import load

    model = load(path)
    model.set_params(**{k: flags[k] for k in ("missing", "handle_unknown") if flags[k] is not None})
    if not model.report_.converged:
        note("Warning: this model's fit did not converge.")
    predictor = predictor_of(model)
    fitted = predictor.fitted
    right, wrong = ("exposure", "offset") if "exposure" in fitted.named else ("offset", "exposure")
    if flags[wrong] is not None:
        raise ValueError(f"The model was fitted without --{wrong}. Did you mean --{right}?")
    if flags["exposure"] is None:
        return predictor
    named = {**fitted.named, "exposure": flags["exposure"]}
    return replace(predictor, fitted=replace(fitted, named=named))
