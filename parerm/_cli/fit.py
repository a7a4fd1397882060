"""The commands that make a model: ``fit``, and ``share``, ``combine`` and ``update``."""

from __future__ import annotations

import shlex
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import click

from parerm._atomic import local_path, replacing
from parerm._cli import options
from parerm._cli.reading import open_files, read_options, refuse_overwriting
from parerm._cli.session import note, session, wants_progress
from parerm._text import counted

if TYPE_CHECKING:
    from parerm._estimators.base import ShardedEstimator
    from parerm._fitting.opening import Call

_OF_NO_USE = ("method", "admm_rho", "shuffle", "cv", "alphas", "absorb", "errors_for", "max_iter")
# How a site runs is its own affair. All else is the model's.
_OWN = ("n_shards", "cache", "progress", "random_state", "max_iter")
# Flags that sites need not agree on, but that a model given as --at settles too.
_SETTLED = ("missing", "handle_unknown", "tol")
_ROLES = {"y": "target", "sample_weight": "weights", "offset": "offset", "exposure": "exposure"}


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


@click.command(cls=options.Command)
@click.argument("files", metavar="FILE...", nargs=-1, required=True)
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
    help="Refuse if a level or class has fewer rows [5].",
)
@click.option(
    "--min-rows-per-term",
    type=click.FloatRange(min=0),
    default=3.0,
    metavar="N",
    help="Refuse if there are fewer rows for each term [3].",
)
@options.column_options
@options.model_options(without=_OF_NO_USE)
@options.cluster_options
@read_options
def share(files: tuple[str, ...], **flags: Any) -> None:
    """Write the sums of one site's rows, for parerm combine. They hold no rows.

    \b
    Example:
      parerm share visits.csv --target readmitted --family binomial --output north.json
      parerm share visits.csv --at model.json --output north.json
    """
    from parerm._cli.job import build_call, build_estimator
    from parerm._estimators.for_commands import share_and_write
    from parerm._estimators.restore import load

    with session(flags["workers"], flags["scheduler"]):
        flags["progress"] = wants_progress(flags["progress"])
        if flags["at"] is None:
            at, estimator = None, build_estimator(flags)
            call = build_call(estimator, files, flags)
        else:
            at = estimator = load(flags["at"])
            _refuse_other_model(at, flags)
            call = _call_for(files, flags)
            at.set_params(**_own(flags))
        refuse_overwriting(flags["output"], call.X, *filter(None, [flags["at"]]))
        with replacing(flags["output"]) as file:
            limits = (flags["min_count"], flags["min_rows_per_term"])
            made = share_and_write(estimator, call, at, limits, file)
    rows = counted(made.n_rows, "row")
    note(f"Wrote the sums of {rows}, for round {made.round}, to {flags['output']}.")


def _refuse_other_model(at: ShardedEstimator, flags: Mapping[str, Any]) -> None:
    """The first round's flags may be repeated, but must then say what the model does."""
    from parerm._cli.job import build_estimator
    from parerm._estimators.agreement import differing_settings
    from parerm._estimators.for_commands import schema_of, settings_of

    context, saved = click.get_current_context(), at.get_params()
    typed = {
        name: value
        for name, value in flags.items()
        if context.get_parameter_source(name) is click.core.ParameterSource.COMMANDLINE
    }
    if {"family", "link"} & typed.keys():
        saved |= {"family": None, "link": None}
    if type(at).__name__ != "GLM":
        differing = [
            name for name in typed if name in build_estimator({}).get_params() and name not in _OWN
        ]
    else:
        known = {name: value for name, value in saved.items() if name != "cov_type"}
        asked = build_estimator({**known, "cov_type": str(at.cov_type), **typed})
        differing = differing_settings(settings_of(at), settings_of(asked))
        # The share itself refuses a positive class other than the model's.
        at.set_params(pos_label=asked.pos_label)
        differing += [name for name in _SETTLED if name in typed and typed[name] != saved[name]]
    schema = schema_of(at)
    if flags["features"] and set(flags["features"]) != set(schema.features):
        differing.append("features")
    if set(flags["exclude"] or ()) & set(schema.features):
        differing.append("exclude")
    if set(flags["categorical"] or ()) - set(schema.factors):
        differing.append("categorical")
    if differing:
        raise ValueError(
            f"The flags differ from the model in {', '.join(differing)}. With --at the model says "
            "what to fit, so leave them out."
        )


def _own(flags: Mapping[str, Any]) -> dict[str, Any]:
    return {name: flags[name] for name in _OWN if flags.get(name) is not None}


def _call_for(files: Sequence[str], flags: Mapping[str, Any]) -> Call:
    from parerm._fitting.opening import Call

    arguments = {role: flags[flag] for role, flag in _ROLES.items()}
    return Call(open_files(files, flags), {**arguments, "clusters": flags.get("clusters") or None})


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
    from parerm._cli.output import print_model
    from parerm._estimators import combining
    from parerm._estimators.for_commands import has_approximate_errors

    with session():
        output = flags["output"]
        if output and any(local_path(output).resolve() == local_path(s).resolve() for s in shares):
            raise ValueError(f"--output {output} would overwrite a share. Choose another name.")
        model = combining.combine(shares)
        if output is not None:
            model.save(output)
            note(f"Saved the model to {output}.")
        print_model(model, flags["output_format"], flags["level"], flags["exponentiate"])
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
@click.argument("model", metavar="MODEL.json")
@click.argument("files", metavar="FILE...", nargs=-1, required=True)
@click.option("--output", metavar="MODEL.json", help="Where to save the model [in its own place].")
@click.option("--target", metavar="COLUMN", help="The column to predict [the fit's].")
@click.option("--weights", metavar="COLUMN", help="The rows' weights [the fit's column].")
@click.option("--offset", metavar="COLUMN", help="The offset [the fit's column].")
@click.option("--exposure", metavar="COLUMN", help="The exposure [the fit's column].")
@options.group(*(options.parameter_flag(name) for name in _OWN if name != "random_state"))
@options.cluster_options
@options.table_options
@read_options
def update(model: str, files: tuple[str, ...], **flags: Any) -> None:
    """Add the rows of some files to a saved model, without its earlier rows.

    Exits with 1 if it saved a fit that did not converge, and with 2 if it saved nothing.

    \b
    Example:
      parerm update model.json february.parquet
    """
    from parerm._cli.output import print_model
    from parerm._estimators.for_commands import update_and_write
    from parerm._estimators.restore import load

    with session(flags["workers"], flags["scheduler"]):
        estimator, output = load(model), flags["output"] or model
        before = estimator.report_.n_rows
        call, flags["progress"] = _call_for(files, flags), wants_progress(flags["progress"])
        refuse_overwriting(output, call.X)
        with replacing(output) as file:
            is_repeat = update_and_write(estimator, call, _own(flags), file)
            # Rows cannot be taken out again, and this may be the only copy of the model.
            if flags["output"] is None and (is_repeat or not estimator.report_.converged):
                cause = "it seems to have these rows" if is_repeat else "the fit did not converge"
                raise ValueError(
                    f"{model} stays as it was, because {cause}. To save the result anyway, pass "
                    "--output."
                )
        added = counted(estimator.report_.n_rows - before, "row")
        note(f"Added {added} to {before:,}, and saved the model to {output}.")
        print_model(estimator, flags["output_format"], flags["level"], flags["exponentiate"])
    if not estimator.report_.converged:
        raise click.exceptions.Exit(1)
