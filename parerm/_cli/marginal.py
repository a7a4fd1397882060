"""``parerm effects``: marginal effects and average predictions of a saved model."""

import csv
from typing import Any

import click

from parerm._cli import options
from parerm._cli.reading import open_files, read_options
from parerm._cli.saved import load_predictor, model_and_files, row_options
from parerm._cli.session import note, session
from parerm._text import counted, quoted


def _values(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> Any:
    at: dict[str, list[str]] = {}
    for text in given:
        column, sign, values = text.partition("=")
        if not sign or "\n" in values or "\r" in values:
            raise click.BadParameter(f"expected COLUMN=A,B, found {text!r}.")
        at.setdefault(column, []).extend(next(csv.reader([values], skipinitialspace=True)))
    return at or None


@click.command(cls=options.Command)
@model_and_files
# The name "columns" is taken by parerm.read, which gets the flags that match its parameters.
@options.names("--columns", "The columns whose effects to give [all].", "effects_of")
@click.option("--predictions", is_flag=True, help="Give average predictions in place of effects.")
@click.option(
    "--at",
    metavar="COLUMN=A,B",
    multiple=True,
    callback=_values,
    help="Average predictions with every row given each value. May be repeated.",
)
@options.names("--by", "Average within the groups of these columns.")
@click.option("--weights", metavar="COLUMN", help="The rows' weights [the fit's column, if there].")
@row_options
@options.level_option
@options.format_option
@options.plot_option
@options.cluster_options
@read_options
def effects(model: str, files: tuple[str, ...], **flags: Any) -> None:
    """Say how the predicted mean changes with each column, on average over some rows.

    \b
    Examples:
      parerm effects model.json flights.parquet --columns distance,carrier --by origin
      parerm effects model.json flights.parquet --at hour=6,12,18 --plot hours.png
    """
    from parerm._cli.output import check_plot, print_table, wrote_figure
    from parerm._estimators.presenting import plot_intervals
    from parerm._postfit.margins import average_prediction, marginal_effects

    are_predictions = flags["predictions"] or flags["at"] is not None
    if are_predictions and flags["effects_of"] is not None:
        raise click.UsageError("--columns is for effects, and not for --predictions or --at.")
    with session(flags["workers"], flags["scheduler"]):
        predictor, table = load_predictor(model, flags), open_files(files, flags)
        check_plot(flags["plot"])
        rows = {"sample_weight": flags["weights"], "offset": flags["offset"]}
        average = average_prediction if are_predictions else marginal_effects
        asked = flags["at"] if are_predictions else flags["effects_of"]
        result = average(predictor, table, asked, flags["by"], rows, flags["level"])
        facts, classes = result.attrs, predictor.fitted.schema.classes or ()
        mean = "the probability of each class" if predictor.fitted.n_outputs > 1 else "the mean"
        if classes and predictor.fitted.n_outputs == 1:
            mean = f"the probability of {quoted(classes[1])}"
        weights = flags["weights"] or predictor.fitted.named.get("sample_weight")
        note(
            f"{facts['estimand']}s {'of' if are_predictions else 'on'} {mean}, over "
            + counted(facts["n_rows"], "row")
            + (f" weighted by {quoted(weights)}" if weights in table.columns else "")
            + (f" ({facts['n_dropped']:,} dropped as incomplete)." if facts["n_dropped"] else ".")
        )
        print_table(result, flags["output_format"])
        if flags["plot"] is not None:
            plot_intervals(result, flags["plot"])
            wrote_figure(flags["plot"])
