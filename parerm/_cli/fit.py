"""The commands that make a model: ``fit``, and ``share``, ``combine`` and ``update``."""

import os
import secrets
import shlex
import tempfile
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import click

from parerm._atomic import check_writable, local_path, replacing
from parerm._cli import options
from parerm._cli.session import note, session, wants_progress
from parerm._text import counted

_SAVING_FAULTS = (OSError, ValueError, TypeError, MemoryError)
_NOT_FOR_SHARES = (
    "checkpoint",
    "method",
    "admm_rho",
    "shuffle",
    "cv",
    "alphas",
    "absorb",
    "errors_for",
    "lower_bounds",
    "upper_bounds",
    "max_iter",
)


@click.command(cls=options.Command)
@options.files_argument
@options.column_options
@click.option(
    "--by", metavar="A,B", multiple=True, help="Fit a model for each group of these columns."
)
@options.model_options()
@click.option(
    "--forward-split",
    metavar="COLUMN",
    help="With --alpha cv: validate each fold on the period after its rows, by these times.",
)
@options.cluster_options
@options.table_options
@click.option("--output", "--save", "output", metavar="MODEL.json", help="Save the model.")
@click.option(
    "--start",
    "warm_start",
    metavar="MODEL.json",
    help="Start from this saved model. The answer is the same.",
)
@options.read_options
def fit(files: tuple[str, ...], **flags: Any) -> None:
    """Fit a generalised linear model to files, such as Parquet, CSV or Excel.

    With --target A,B or --by, it fits a model for each target and group, which share their reads.

    Exits with 1 if a fit did not converge or a group failed, and with 2 on bad input.

    \b
    Example:
      parerm fit flights.parquet --target late --family binomial --features distance,carrier
    """
    from parerm._cli.job import build_call, build_estimator, refuse_overwriting, split_columns
    from parerm._estimators.for_commands import are_all_fitted, fit_call, start_from

    with session(flags["workers"], flags["scheduler"]):
        start = flags.pop("warm_start")
        model: Any = build_estimator({**flags, "progress": wants_progress(flags["progress"])})
        if start is not None:
            from parerm._estimators.restore import load_one

            start_from(model, load_one(start))
        call, output = build_call(model, files, flags), flags["output"]
        refuse_overwriting(output, call.X)
        check_writable(output)
        if isinstance(call.arguments["y"], list) or flags["by"]:
            if start is not None:
                raise ValueError(
                    "--start is for one model, so leave it out with --by or several targets."
                )
            from parerm._estimators import many_models

            model = many_models.fit_call(
                model, call, None, split_columns(call.X, flags["by"]) or None
            )
            is_done = are_all_fitted(model)
        else:
            fit_call(model, call)
            is_done = model.report_.converged
        _save_and_print(model, output, flags)
    if not is_done:
        raise click.exceptions.Exit(1)


def _save_and_print(model: Any, output: str | None, flags: Mapping[str, Any]) -> None:
    """A fit may have taken hours, so one that cannot be saved is kept elsewhere, and printed."""
    from parerm._cli.output import print_model

    failure = None
    if output is not None:
        try:
            model.save(output)
            note(f"Saved the model to {output}.")
        except _SAVING_FAULTS as error:
            reason = str(getattr(error, "strerror", None) or error).rstrip(".")
            failure = f"The model could not be saved to {output}: {reason}. {_rescued(model)}"
    print_model(model, flags)
    if failure is not None:
        raise OSError(failure)


def _rescued(model: Any) -> str:
    name = f"parerm-model-{secrets.token_hex(4)}.json"
    for folder in (os.getcwd, tempfile.gettempdir):
        with suppress(*_SAVING_FAULTS):
            model.save(path := os.path.join(folder(), name))
            return f"It was saved to {path} instead."
    return "Only its table, above, is left."


@click.command(cls=options.Command)
@options.files_argument
@click.option("--output", metavar="SHARE.json", required=True, help="Where to write the share.")
@click.option(
    "--at",
    metavar="MODEL.json",
    help="Take the sums at this model, from the last round. It gives the model's flags too.",
)
@click.option(
    "--min-count",
    type=click.IntRange(min=0),
    default=5,
    metavar="N",
    help="Refuse if the sums pick out a group of fewer rows [5].",
)
@click.option(
    "--min-rows-per-term",
    type=click.FloatRange(min=0),
    default=3.0,
    metavar="N",
    help="Refuse if there are fewer rows for each term [3].",
)
@options.column_options
@options.model_options(without=_NOT_FOR_SHARES)
@options.cluster_options
@options.read_options
def share(files: tuple[str, ...], **flags: Any) -> None:
    """Write the sums of one site's rows, for parerm combine. They hold no rows.

    \b
    Example:
      parerm share visits.csv --target readmitted --family binomial --output north.json
      parerm share visits.csv --at model.json --output north.json
    """
    from parerm._cli import job
    from parerm._estimators.for_commands import share_and_write
    from parerm._estimators.restore import load_one

    with session(flags["workers"], flags["scheduler"]):
        flags["progress"] = wants_progress(flags["progress"])
        if flags["at"] is None:
            at, estimator = None, job.build_estimator(flags)
            call = job.build_call(estimator, files, flags)
        else:
            at = estimator = load_one(flags["at"])
            job.refuse_other_model(at, flags)
            call = job.call_for_saved(at, files, flags)
            at.set_params(**_own_parameters(flags))
        call = replace(call, listed=tuple(flags["features"] or ()))
        job.refuse_overwriting(flags["output"], call.X, *filter(None, [flags["at"]]))
        with replacing(flags["output"]) as file:
            limits = (flags["min_count"], flags["min_rows_per_term"])
            made = share_and_write(estimator, call, at, limits, file)
    rows = counted(made.n_rows, "row")
    note(f"Wrote the sums of {rows}, for round {made.round}, to {flags['output']}.")


def _own_parameters(flags: Mapping[str, Any]) -> dict[str, Any]:
    return {name: flags[name] for name in options.OWN_PARAMETERS if flags.get(name) is not None}


@click.command(cls=options.Command)
@click.argument("shares", metavar="SHARE.json...", nargs=-1, required=True)
@click.option("--output", metavar="MODEL.json", help="Save the model. Another round needs it.")
@options.table_options
def combine(shares: tuple[str, ...], **flags: Any) -> None:
    """Make one model of the sites' shares, and say whether another round is needed.

    Exits with 1 if it is, and with 2 on bad input.

    \b
    Example:
      parerm combine north.json south.json --output model.json
    """
    from parerm._estimators import restore
    from parerm._estimators.for_commands import has_approximate_errors

    with session():
        output = flags["output"]
        if output and any(local_path(output).resolve() == local_path(s).resolve() for s in shares):
            raise ValueError(f"--output {output} would overwrite a share. Choose another name.")
        model = restore.combine(shares)
        _save_and_print(model, output, flags)
    if is_done := model.report_.converged:
        note("The coefficients are the pooled fit's, and need no further round.")
        if not has_approximate_errors(model):
            return
    saved = shlex.quote(output or "model.json")
    first = "" if output else f"Run this again with --output {saved}. "
    lead = (
        "The standard errors are approximate, and one more round makes them exact."
        if is_done
        else "Another round is needed."
    )
    note(f"{lead} {first}Send {saved} to each site, which runs:")
    note(f"  parerm share FILE... --at {saved} --output SHARE.json")
    if not is_done:
        raise click.exceptions.Exit(1)


@click.command(cls=options.Command)
@options.model_argument
@options.files_argument
@click.option("--output", metavar="MODEL.json", help="Where to save the model [in its own place].")
@options.saved_column_options
@options.group(
    *(options.parameter_flag(name) for name in options.OWN_PARAMETERS if name != "random_state")
)
@options.cluster_options
@options.table_options
@options.read_options
def update(model: str, files: tuple[str, ...], **flags: Any) -> None:
    """Add the rows of some files to a saved model, without its earlier rows.

    Exits with 1 if it saved a fit that did not converge, and with 2 if it saved nothing.

    \b
    Example:
      parerm update model.json february.parquet
    """
    from parerm._cli.job import call_for_saved, refuse_overwriting
    from parerm._estimators.for_commands import add_call
    from parerm._estimators.restore import load_one
    from parerm._fitting.new_files import RepeatWarning
    from parerm._pooling.repeats import AnotherPassWarning

    with session(flags["workers"], flags["scheduler"]):
        estimator, output = load_one(model), flags["output"] or model
        before = estimator.report_.n_rows
        call, flags["progress"] = (
            call_for_saved(estimator, files, flags),
            wants_progress(flags["progress"]),
        )
        refuse_overwriting(output, call.X)
        check_writable(output)
        # Rows cannot be taken out again, and this may be the only copy of the model.
        is_in_place = flags["output"] is None
        warnings.simplefilter("error", AnotherPassWarning)
        if is_in_place:
            warnings.simplefilter("error", RepeatWarning)
        cause = None
        try:
            add_call(estimator, call, _own_parameters(flags))
        except AnotherPassWarning as warning:
            raise ValueError(str(warning)) from None
        except RepeatWarning:
            cause = "it seems to have these rows"
        if cause or (is_in_place and not estimator.report_.converged):
            raise ValueError(
                f"{model} stays as it was, because {cause or 'the fit did not converge'}. To save "
                "the result anyway, pass --output."
            )
        note(f"Added {counted(estimator.report_.n_rows - before, 'row')} to {before:,}.")
        _save_and_print(estimator, output, flags)
    if not estimator.report_.converged:
        raise click.exceptions.Exit(1)
