"""``parerm compare`` and ``parerm coverage``."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from parerm._checks import choice
from parerm._cli import options
from parerm._cli.session import note, session, wants_progress
from parerm._engine.connection import count_cores
from parerm._estimators.parameters import COMPARED_METHODS

if TYPE_CHECKING:
    from parerm._estimators.regressors import FamilyModel
    from parerm._studies.plan import StudyPlan
    from parerm._studies.result import Result

_REPLICATES_FOR_PROCESSES = 100


def _parse_numbers(kind: type, expected: str, *context: Any) -> list[Any] | None:
    values = context[-1]
    try:
        texts = [text for value in values for text in value.split(",")]
        return [kind(text) for text in texts if (kind, text) != (float, "auto")] or None
    except ValueError:
        raise click.BadParameter(f"expected {expected}, found {','.join(values)!r}.") from None


def _study_options(methods: str, shards: str, *own: str) -> options.Decorator:
    """``own`` are the parameters for which the command has a flag of its own."""
    unused = (
        "checkpoint",
        "method",
        "n_shards",
        "cv",
        "alphas",
        "absorb",
        "errors_for",
        "lower_bounds",
        "upper_bounds",
    )
    return options.group(
        options.column_options,
        options.model_options(without=(*unused, *own)),
        options.names("--methods", f"The methods to run [{methods}].", "--method"),
        click.option(
            "--shards",
            "--n-shards",
            metavar="K,K",
            multiple=True,
            callback=partial(_parse_numbers, int, "whole numbers such as 4,16"),
            help=f"The numbers of shards [{shards}].",
        ),
        options.cluster_options,
        options.format_option,
        options.plot_option,
        options.read_options,
    )


@click.command(cls=options.Command)
@options.files_argument
@_study_options(",".join(COMPARED_METHODS), "4,16", "admm_rho")
@click.option(
    "--repeats",
    "--n-repeats",
    type=int,
    default=1,
    metavar="R",
    help="Repeat each fit on so many shuffles, and give the spread [1].",
)
@click.option(
    "--admm-rho",
    "rhos",
    metavar="RHO,RHO",
    multiple=True,
    callback=partial(_parse_numbers, float, "numbers such as 0.1,1"),
    help="Run textbook ADMM with these too, beside the automatic one.",
)
@click.option(
    "--holdout",
    type=float,
    default=0.2,
    metavar="SHARE",
    help="The share of rows that a second fit is scored on; 0 for none [0.2].",
)
@click.option("--delay", type=float, metavar="SECONDS", help="Give times with this round trip too.")
@click.option("--bandwidth", type=float, metavar="BYTES", help="And at so many bytes a second.")
def compare(files: tuple[str, ...], **flags: Any) -> None:
    """Compare the methods' cost and accuracy on your files.

    \b
    Example:
      parerm compare flights.parquet --target late --family binomial --features distance,hour
    """
    from parerm._cli.job import build_call
    from parerm._studies import comparison

    with session(flags["workers"], flags["scheduler"]):
        estimator, plan = _plan(
            flags, flags["methods"] or COMPARED_METHODS, comparison.USUAL_SHARDS
        )
        call = build_call(estimator, files, flags)
        asked = (flags[name] for name in ("repeats", "holdout", "delay", "bandwidth"))
        _print_result(comparison.run_comparison(plan.with_rhos(flags["rhos"]), call, *asked), flags)


@click.command(cls=options.Command)
@click.argument("files", metavar="[FILE...]", nargs=-1)
@click.option(
    "--population",
    metavar="NAME",
    help="In place of files: logistic, ridge, heteroscedastic, overdispersed, clustered, two-way "
    "or few-clusters [the family's, or logistic]. --n-features sets its columns [usually 19].",
)
@click.option(
    "--rows", "--n-rows", type=int, metavar="M", help="A replicate's rows [the files', or 20,000]."
)
@click.option("--replicates", "--n-replicates", type=int, default=400, metavar="R", help="[400]")
@click.option(
    "--default-errors", is_flag=True, help="Check a fit's default errors, not the plain sandwich."
)
@options.level_option
@_study_options("average,refine", "1,4,16,64")
def coverage(files: tuple[str, ...], **flags: Any) -> None:
    """Check by simulation that the intervals cover.

    Replicates are drawn with replacement from the files' rows, whose pooled fit is the truth, or
    else from a built-in population. Of files too large for memory, one read draws a sample.
    Replicates run faster with --workers than on threads, so 100 or more
    from a built-in population get a worker for each core.

    \b
    Example:
      parerm coverage --rows 5000 --shards 1,4,16 --replicates 100 --plot coverage.png
    """
    from parerm._cli.job import build_call
    from parerm._studies.coverage import USUAL_METHODS, USUAL_SHARDS, Experiment, run_coverage

    sizes = (flags["rows"], None if files else flags["n_features"], flags["replicates"])
    experiment = Experiment(flags["population"], *sizes, flags["level"], flags["default_errors"])
    with session(flags["workers"] or _usual_workers(files, flags), flags["scheduler"]):
        experiment.check(has_table=bool(files))
        if not files:
            flags = _for_built_in(flags)
        estimator, plan = _plan(flags, flags["methods"] or USUAL_METHODS, USUAL_SHARDS)
        call = build_call(estimator, files, flags) if files else None
        _print_result(run_coverage(plan, call, experiment), flags)


def _usual_workers(files: Sequence[str], flags: Mapping[str, Any]) -> int | None:
    """Small fits hold the GIL, so use processes, unless each would have to copy a table."""
    n_cores = count_cores()
    is_worth_it = not files and flags["replicates"] >= _REPLICATES_FOR_PROCESSES and n_cores > 1
    return n_cores if is_worth_it and not flags["scheduler"] else None


def _for_built_in(flags: dict[str, Any]) -> dict[str, Any]:
    """The flags with the population's own model, where they name no other."""
    from parerm._studies.builtin import BUILT_IN

    for parameter in options.read_options(
        options.column_options(click.Command("for-files"))
    ).params:
        if parameter.name != "n_features" and flags[parameter.name or ""] not in (None, ()):
            raise ValueError(f"{parameter.opts[0]} goes with a file, but none was given.")
    if flags["population"] is None and flags["family"] is not None:
        return flags
    kind = BUILT_IN[choice("population", flags["population"] or "logistic", list(BUILT_IN))]
    alpha = kind.alpha if flags["alpha"] is None else flags["alpha"]
    return {**flags, "family": flags["family"] or kind.family, "alpha": alpha}


def _plan(
    flags: Mapping[str, Any], methods: Any, usual_shards: Sequence[int]
) -> tuple[FamilyModel, StudyPlan]:
    from parerm._cli.job import build_estimator
    from parerm._cli.output import check_plot
    from parerm._studies.plan import StudyPlan

    check_plot(flags["plot"])
    # Only ADMM accepts --admm-rho. The plan gives each run its own method later.
    own = {"method": "admm", "progress": wants_progress(flags["progress"])}
    estimator = build_estimator({**flags, **own})
    return estimator, StudyPlan.checked(estimator, methods, flags["shards"], usual_shards)


def _print_result(result: Result, flags: Mapping[str, Any]) -> None:
    from parerm._cli.output import print_csv, print_json, wrote_figure

    if flags["output_format"] == "table":
        click.echo(result)
    else:
        if flags["output_format"] == "csv":
            print_csv(result.table)
        else:
            print_json({"results": result.table.to_dict("records"), **result._details()})
        for remark in result._remarks():
            note(remark)
    if flags["plot"] is not None:
        result.plot(flags["plot"])
        wrote_figure(flags["plot"])
