"""The commands that show, apply or export a saved model."""

import csv
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from parerm._atomic import replacing
from parerm._cli import options
from parerm._cli.session import note, session
from parerm._text import counted, quoted
from parerm.losses._family import family_of

_row_options = options.group(
    click.option("--offset", metavar="COLUMN", help="The offset [the fit's column]."),
    click.option("--exposure", metavar="COLUMN", help="The exposure [the fit's column]."),
    options.parameter_flag(
        "missing", "drop, raise or indicator [indicator if fitted so, else drop]."
    ),
    options.parameter_flag("handle_unknown", "What to do about an unseen level [as saved]."),
)


@click.command(cls=options.Command)
@click.argument("models", metavar="MODEL.json...", nargs=-1, required=True)
@options.format_flag("markdown", "latex", "html")
@options.level_option
@options.exponentiate_option
@options.of_option
@options.plot_option
def summary(models: tuple[str, ...], **flags: Any) -> None:
    """Print a saved model's coefficients and report, or several models side by side.

    \b
    Example:
      parerm summary small.json large.json --format latex
    """
    from parerm._cli.output import check_plot, print_model, print_models, wrote_figure
    from parerm._estimators.presenting import plot_intervals
    from parerm._estimators.restore import load, load_one

    with session():
        check_plot(plot := flags["plot"])
        is_plain = len(models) == 1 and flags["output_format"] in options.FORMATS
        if flags["of"] == "penalised" and (plot is not None or not is_plain):
            raise click.UsageError("--of penalised is for one model's table, without --plot.")
        stems = Counter(Path(path).stem for path in set(models))
        opened = load if is_plain and plot is None else load_one
        named = {Path(p).stem if stems[Path(p).stem] == 1 else p: opened(p) for p in models}
        if is_plain:
            print_model(next(iter(named.values())), flags)
        else:
            print_models(named, flags)
        if plot is not None:
            plot_intervals(named, plot, level=flags["level"], exponentiate=flags["exponentiate"])
            wrote_figure(plot)


@click.command(cls=options.Command)
@options.model_argument
@click.argument("files", metavar="[FILE...]", nargs=-1)
@click.option(
    "--test",
    type=click.Choice(["wald", "lr"]),
    help="Wald tests, or likelihood-ratio tests, which refit [lr if there are files].",
)
@options.saved_column_options
@options.format_option
@options.cluster_options
@options.read_options
def anova(model: str, files: tuple[str, ...], **flags: Any) -> None:
    """Test each term of a saved model. With the files that it was fitted on, by refitting.

    \b
    Example:
      parerm anova model.json flights.parquet --where "month <= 9"
    """
    from parerm._cli.job import call_for_saved, load_model
    from parerm._cli.output import print_table

    test = flags["test"] or ("lr" if files else "wald")
    with session(flags["workers"], flags["scheduler"]):
        estimator = load_model(model)
        table = estimator.anova(
            call_for_saved(estimator, files, flags).X if files and test == "lr" else None,
            flags["target"],
            test=test,
            sample_weight=flags["weights"],
            offset=flags["offset"],
            exposure=flags["exposure"],
        )
        kind = "Likelihood-ratio" if test == "lr" else "Wald"
        statistic = "F" if "df_denominator" in table else "chi-square"
        note(f"{kind} tests ({statistic}) of each term, after all that do not contain it.")
        print_table(table, flags["output_format"])


@click.command(cls=options.Command)
@options.model_argument
@options.files_argument
@click.option("--target", metavar="COLUMN", help="The observed values [the fit's target].")
@click.option("--weights", metavar="COLUMN", help="The rows' weights [the fit's column, if there].")
@options.names("--by", "Give observed and predicted means for the groups of these columns.")
@click.option("--n-bins", type=int, metavar="N", help="Give them by quantile, in N bins [10].")
@_row_options
@options.level_option
@options.format_option
@options.plot_option
@options.cluster_options
@options.read_options
def score(model: str, files: tuple[str, ...], **flags: Any) -> None:
    """Say how well a saved model predicts the rows of some files.

    \b
    Example:
      parerm score model.json flights.parquet --where "month > 9" --by origin --plot origins.png
    """
    from parerm._cli.job import load_predictor, open_files
    from parerm._cli.scoring import print_score

    with session(flags["workers"], flags["scheduler"]):
        predictor = load_predictor(model, flags, or_classes=True)
        print_score(predictor, open_files(files, flags, predictor.fitted), flags)


@click.command(cls=options.Command)
@options.model_argument
@options.files_argument
@options.names("--keep", "Columns to copy to the output, such as keys.")
@click.option("--output", metavar="FILE", help="A .csv or .parquet file [CSV on standard output].")
@click.option("--intervals", is_flag=True, help="Add each mean's confidence interval.")
@options.level_option
@_row_options
@options.cluster_options
@options.read_options
def predict(model: str, files: tuple[str, ...], **flags: Any) -> None:
    """Write the predicted mean, the probabilities or the margins, for every row in order.

    \b
    Example:
      parerm predict model.json flights.parquet --keep flight,day --output predictions.parquet
    """
    from parerm._cli.job import load_predictor, open_files, refuse_overwriting
    from parerm._cli.streaming import open_sink, predicted_tables

    level = flags["level"] if flags["intervals"] else None
    if level is None and options.is_given("level"):
        raise click.UsageError("--level needs --intervals.")
    with session(flags["workers"], flags["scheduler"]), ExitStack() as stack:
        predictor = load_predictor(model, flags, or_classes=level is None)
        table = open_files(files, flags, predictor.fitted)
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
    is_margin = family_of(predictor.fitted.loss).gives_margin
    if len(classes) == 2:
        lead = "A margin above 0 favours" if is_margin else "The probability is that of"
        note(f"{lead} the class {quoted(classes[1])}.")
    elif is_margin:
        note("The predicted class is the one with the largest margin.")
    effects, cause = predictor.fitted.effects, "a missing value"
    if effects is not None and effects.has_dropped_levels:
        cause += " or a dropped level"
    if predictor.fitted.estimates.alias_probes is not None and not predictor.keeps_arbitrary:
        cause += ", or as the fit does not determine them"
    empty = f", {n_incomplete:,} of them empty for {cause}" if n_incomplete else ""
    note(f"Wrote {counted(n_rows, 'row')}{empty}.")


def _parse_at(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> Any:
    at: dict[str, list[str]] = {}
    for text in given:
        column, sign, values = text.partition("=")
        if not sign or "\n" in values or "\r" in values:
            raise click.BadParameter(f"expected COLUMN=A,B, found {text!r}.")
        at.setdefault(column, []).extend(next(csv.reader([values], skipinitialspace=True)))
    return at or None


@click.command(cls=options.Command)
@options.model_argument
@options.files_argument
# The name "columns" is taken by parerm.read, which gets the flags that match its parameters.
@options.names("--columns", "The columns whose effects to give [all].", "effects_of")
@click.option("--predictions", is_flag=True, help="Give average predictions in place of effects.")
@click.option(
    "--at",
    metavar="COLUMN=A,B",
    multiple=True,
    callback=_parse_at,
    help="Average predictions with every row given each value. May be repeated.",
)
@options.names("--by", "Average within the groups of these columns.")
@click.option("--weights", metavar="COLUMN", help="The rows' weights [the fit's column, if there].")
@_row_options
@options.level_option
@options.format_option
@options.plot_option
@options.cluster_options
@options.read_options
def effects(model: str, files: tuple[str, ...], **flags: Any) -> None:
    """Say how the predicted mean changes with each column, on average over some rows.

    \b
    Examples:
      parerm effects model.json flights.parquet --columns distance,carrier --by origin
      parerm effects model.json flights.parquet --at hour=6,12,18 --plot hours.png
    """
    from parerm._cli.job import load_predictor, open_files
    from parerm._cli.output import check_plot, print_table, wrote_figure
    from parerm._estimators.presenting import plot_intervals
    from parerm._postfit.margins import average_prediction, marginal_effects

    are_predictions = flags["predictions"] or flags["at"] is not None
    if are_predictions and flags["effects_of"] is not None:
        raise click.UsageError("--columns is for effects, and not for --predictions or --at.")
    with session(flags["workers"], flags["scheduler"]):
        predictor = load_predictor(model, flags)
        table = open_files(files, flags, predictor.fitted)
        check_plot(flags["plot"])
        rows = {"sample_weight": flags["weights"], "offset": flags["offset"]}
        average = average_prediction if are_predictions else marginal_effects
        asked = flags["at"] if are_predictions else flags["effects_of"]
        result = average(predictor, table, asked, flags["by"], rows, flags["level"])
        facts, classes = result.attrs, predictor.fitted.schema.classes or ()
        family = family_of(predictor.fitted.loss)
        mean = "the quantile" if family.name == "quantile" else "the mean"
        if predictor.fitted.n_means > 1:
            mean = "the probability of each class"
        elif classes:
            mean = (
                f"the {'margin' if family.gives_margin else 'probability'} of {quoted(classes[1])}"
            )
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


@click.command(cls=options.Command)
@options.model_argument
@click.option(
    "--dialect",
    metavar="NAME",
    default="duckdb",
    help="duckdb, sqlite, postgres, bigquery, snowflake, spark, databricks or trino [duckdb].",
)
@click.option("--table", metavar="NAME", default="data", help="The table of rows to score [data].")
@click.option("--name", metavar="NAME", default="prediction", help="The new column [prediction].")
@click.option("--output", metavar="FILE", help="Where to write the query [standard output].")
@click.option(
    "--weights-table",
    metavar="FILE",
    help="In place of a query, write each column, level and weight to a .parquet or .csv file, or "
    "with - to standard output.",
)
@click.option(
    "--join", metavar="NAME", help="Read the levels from this table, where that file is stored."
)
@options.parameter_flag("missing", "drop, raise or indicator [indicator if fitted so, else drop].")
@options.parameter_flag("handle_unknown", "What to do about an unseen level [as saved].")
def export(model: str, **flags: Any) -> None:
    """Write a query that gives a table's columns and each row's prediction.

    \b
    Examples:
      parerm export model.json --dialect sqlite --table impressions --output score.sql
      parerm export model.json --weights-table weights.parquet
    """
    import pyarrow as pa

    from parerm._cli.job import load_predictor, refuse_overwriting
    from parerm._cli.streaming import open_sink
    from parerm._export.scoring_query import to_sql
    from parerm._export.weights import weights_table

    output, stored = flags["output"], flags["weights_table"]
    of_query = ("dialect", "table", "name", "output", "join")
    if stored is not None and any(map(options.is_given, of_query)):
        raise click.UsageError("--weights-table writes no query. Ask for that in another run.")
    with session():
        predictor = load_predictor(model, {**flags, "offset": None, "exposure": None})
        refuse_overwriting(output or stored, None, model)
        if stored is not None:
            weights = weights_table(predictor.fitted)
            rows = pa.Table.from_pandas(weights, preserve_index=False).replace_schema_metadata()
            types = [pa.string() if t == pa.large_string() else t for t in rows.schema.types]
            with open_sink(stored) as sink:
                sink.write(rows.cast(pa.schema(zip(rows.column_names, types, strict=True))))
            note(f"Wrote {counted(len(weights), 'weight')}.")
            return
        query = to_sql(predictor, flags["table"], flags["dialect"], flags["name"], flags["join"])
        if output in (None, "-"):
            click.echo(f"{query}\n".encode(), nl=False)
            return
        with replacing(output) as file:
            file.write(f"{query}\n".encode())
        note(f"Wrote the query to {output}.")
