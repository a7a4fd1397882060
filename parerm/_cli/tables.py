"""``parerm summary`` and ``anova``: the tables of saved models."""

from collections import Counter
from pathlib import Path
from typing import Any

import click

from parerm._cli import options
from parerm._cli.reading import open_files, read_options
from parerm._cli.session import session


@click.command(cls=options.Command)
@click.argument("models", metavar="MODEL.json...", nargs=-1, required=True)
@options.format_flag("markdown", "latex", "html")
@options.level_option
@options.exponentiate_option
@options.plot_option
def summary(
    models: tuple[str, ...], output_format: str, level: float, exponentiate: bool, plot: str | None
) -> None:
    """Print a saved model's coefficients and report, or several models side by side.

    \b
    Example:
      parerm summary small.json large.json --format latex
    """
    from parerm._cli.output import check_plot, print_model, print_models, wrote_figure
    from parerm._estimators.presenting import plot_intervals
    from parerm._estimators.restore import load

    with session():
        check_plot(plot)
        stems = Counter(Path(path).stem for path in set(models))
        named = {Path(p).stem if stems[Path(p).stem] == 1 else p: load(p) for p in models}
        if len(models) == 1 and output_format in options.FORMATS:
            print_model(next(iter(named.values())), output_format, level, exponentiate)
        else:
            print_models(named, output_format, level, exponentiate)
        if plot is not None:
            plot_intervals(named, plot, level=level, exponentiate=exponentiate)
            wrote_figure(plot)


@click.command(cls=options.Command)
@click.argument("model", metavar="MODEL.json")
@click.argument("files", metavar="[FILE...]", nargs=-1)
@click.option(
    "--test",
    type=click.Choice(["wald", "lr"]),
    help="Wald tests, or likelihood-ratio tests, which refit [lr if there are files].",
)
@click.option("--target", metavar="COLUMN", help="The observed values [the fit's target].")
@click.option("--weights", metavar="COLUMN", help="The rows' weights [the fit's column].")
@click.option("--offset", metavar="COLUMN", help="The offset [the fit's column].")
@click.option("--exposure", metavar="COLUMN", help="The exposure [the fit's column].")
@options.format_option
@options.cluster_options
@read_options
def anova(model: str, files: tuple[str, ...], **flags: Any) -> None:
    """Test each term of a saved model. With the files that it was fitted on, by refitting.

    \b
    Example:
      parerm anova model.json flights.parquet --where "month <= 9"
    """
    from parerm._cli.output import print_table
    from parerm._cli.session import note
    from parerm._estimators.restore import load

    test = flags["test"] or ("lr" if files else "wald")
    with session(flags["workers"], flags["scheduler"]):
        estimator = load(model)
        if not estimator.report_.converged:
            note("Warning: this model's fit did not converge.")
        table = estimator.anova(
            open_files(files, flags) if files and test == "lr" else None,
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
