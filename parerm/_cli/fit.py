"""``parerm fit``."""

from contextlib import nullcontext
from typing import Any

import click

from parerm._atomic import replacing
from parerm._cli import options
from parerm._cli.reading import read_options, refuse_overwriting
from parerm._cli.session import note, session, wants_progress


@click.command(cls=options.Command)
@click.argument("files", metavar="FILE...", nargs=-1, required=True)
@options.column_options
@options.model_options()
@options.cluster_options
@options.table_options
@click.option("--output", metavar="MODEL.json", help="Save the model.")
@click.option(
    "--start",
    "warm_start",
    metavar="MODEL.json",
    help="Start from this saved model. The answer is the same.",
)
@read_options
def fit(files: tuple[str, ...], **flags: Any) -> None:
    """Fit a generalised linear model to Parquet, CSV or LIBSVM files.

    Exits with 1 if the fit did not converge, and with 2 on bad input.

    \b
    Example:
      parerm fit flights.parquet --target late --family binomial --features distance,carrier
    """
    from parerm._cli.job import build_call, build_estimator
    from parerm._cli.output import print_model
    from parerm._estimators.for_commands import fit_and_write, start_from
    from parerm._estimators.restore import load

    with session(flags["workers"], flags["scheduler"]):
        start = flags.pop("warm_start")
        model = build_estimator({**flags, "progress": wants_progress(flags["progress"])})
        if start is not None:
            start_from(model, load(start))
        call, output = build_call(model, files, flags), flags["output"]
        refuse_overwriting(output, call.X)
        # Opened first, so that a path that cannot be written does not cost a whole fit.
        with nullcontext() if output is None else replacing(output) as file:
            fit_and_write(model, call, file)
        if output is not None:
            note(f"Saved the model to {output}.")
        print_model(model, flags["output_format"], flags["level"], flags["exponentiate"])
    if not model.report_.converged:
        raise click.exceptions.Exit(1)
