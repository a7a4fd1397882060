"""``parerm fit``."""

from __future__ import annotations

from typing import Any

import click

from parerm._cli import options
from parerm._cli.session import session, wants_progress


@click.command()
@click.argument("files", metavar="FILE...", nargs=-1, required=True)
@options.column_options
@options.model_options
@options.cv_options
@click.option("--method", metavar="NAME", help="refine (the default), average or admm.")
@click.option(
    "--shards", "--n-shards", "n_shards", type=int, metavar="K", help="[from the files' sizes]"
)
@options.run_options
@options.table_options
def fit(files: tuple[str, ...], **flags: Any) -> None:
    """Fit a generalised linear model to Parquet or CSV files.

    Exits with 1 if the fit did not converge, and with 2 on bad input.

    \b
    Example:
      parerm fit flights.parquet --target late --family binomial --features distance,carrier
    """
    from parerm._cli.job import build_call, build_estimator
    from parerm._cli.output import print_model

    with session(flags["workers"], flags["scheduler"]):
        model = build_estimator({**flags, "progress": wants_progress(flags["progress"])})
        model._fit(build_call(model, files, flags))
        print_model(model, flags["output_format"], flags["level"], flags["exponentiate"])
    if not model.report_.converged:
        raise click.exceptions.Exit(1)
