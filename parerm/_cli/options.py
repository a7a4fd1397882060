"""Groups of flags that several commands take."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])


def group(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    def apply(command: F) -> F:
        for option in reversed(options):
            command = option(command)
        return command

    return apply


def names(flag: str, help: str, *aliases: str) -> Callable[[F], F]:
    """A flag that takes comma-separated names, and may be repeated."""

    def split(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> Any:
        if not values:
            return None
        return tuple(name.strip() for value in values for name in value.split(",") if name.strip())

    return click.option(flag, *aliases, metavar="A,B", multiple=True, callback=split, help=help)


def number_or(word: str) -> Callable[[str], float | str]:
    def convert(text: str) -> float | str:
        try:
            return text if text == word else float(text)
        except ValueError:
            raise click.BadParameter(f"expected a number or {word}, found {text!r}.") from None

    return convert


def _pairs(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> dict[str, str] | None:
    pairs = [value.partition("=") for value in values]
    for column, equals, _level in pairs:
        if not equals:
            raise click.BadParameter(f"expected COLUMN=LEVEL, found {column!r}.")
    return {column: level for column, _equals, level in pairs} or None


column_options = group(
    click.option("--target", metavar="COLUMN", help="The column to predict."),
    click.option("--positive", metavar="LABEL", help="The positive class [the last when sorted]."),
    names("--features", "The columns to use [all that have no other role]."),
    names("--exclude", "Columns not to use."),
    click.option("--weights", metavar="COLUMN", help="The rows' weights."),
    click.option("--offset", metavar="COLUMN", help="A fixed addition to the linear predictor."),
    click.option("--exposure", metavar="COLUMN", help="An offset of this column's logarithm."),
    click.option("--clusters", metavar="COLUMN", help="Groups of rows that are not independent."),
)

_CACHE = {"auto": "auto", "always": True, "never": False}

# Each of these is passed to GLM under its own name, unless it is left at None.
model_options = group(
    click.option(
        "--formula", metavar="F", help='In place of --target and --features: "y ~ a * b".'
    ),
    click.option(
        "--family",
        metavar="NAME",
        help="gaussian (the default), binomial, multinomial, poisson, negative_binomial, gamma, "
        "tweedie or huber.",
    ),
    click.option("--power", type=float, help="Of the tweedie family, from 1 to 2 [1.5]."),
    click.option("--dispersion", type=float, help="Of the negative_binomial family [1]."),
    click.option("--delta", type=float, help="Of the huber family, in the target's units [1.345]."),
    click.option("--link", metavar="NAME", help="The link [the family's usual one]."),
    click.option(
        "--alpha",
        type=number_or("cv"),
        metavar="A",
        help="The penalty, beside the mean loss, or cv to choose it by cross-validation [0].",
    ),
    click.option("--l1-ratio", type=float, help="The share of the penalty that is L1 [0]."),
    click.option(
        "--weight-type",
        type=click.Choice(["sampling", "frequency"]),
        help="What the weights mean [sampling].",
    ),
    click.option(
        "--admm-rho",
        type=number_or("auto"),
        metavar="RHO",
        help="A number gives textbook ADMM [auto].",
    ),
    click.option(
        "--intercept/--no-intercept",
        "--fit-intercept/--no-fit-intercept",
        "fit_intercept",
        default=None,
        help="Fit an intercept [yes].",
    ),
    names("--categorical", "Number columns to treat as factors."),
    click.option(
        "--reference",
        metavar="COLUMN=LEVEL",
        multiple=True,
        callback=_pairs,
        help="A factor's baseline [its first level]. May be repeated.",
    ),
    click.option(
        "--drop-first/--no-drop-first",
        default=None,
        help="Give baselines no term [only without a penalty].",
    ),
    click.option(
        "--missing",
        type=click.Choice(["drop", "raise"]),
        default="drop",
        help="What to do about incomplete rows [drop].",
    ),
    click.option(
        "--handle-unknown",
        type=click.Choice(["error", "baseline"]),
        help="What predictions do about an unseen level [error].",
    ),
    click.option(
        "--cov-type", metavar="TYPE", help="auto, HC0 to HC3, cluster, model or none [auto]."
    ),
    click.option("--shuffle/--no-shuffle", default=None, help="Deal rows to shards at random."),
    click.option(
        "--cache",
        type=click.Choice(list(_CACHE)),
        callback=lambda _context, _option, word: _CACHE.get(word),
        help="Hold the rows in memory, or read them in every round [auto: if they fit].",
    ),
    click.option("--seed", "--random-state", "random_state", type=int, help="The seed [0]."),
    click.option("--tol", type=float, help="The distance to reach, in standard errors [0.01]."),
    click.option("--max-iter", type=int, help="The limit on global updates [100]."),
)


def _alphas(_: click.Context, __: click.Parameter, text: str | None) -> int | list[float] | None:
    if text is None:
        return None
    try:
        return int(text) if text.isdigit() else [float(part) for part in text.split(",")]
    except ValueError:
        raise click.BadParameter(
            f"expected a count or a list of numbers, found {text!r}."
        ) from None


cv_options = group(
    click.option("--cv", type=int, metavar="FOLDS", help="With --alpha cv: the folds [5]."),
    click.option(
        "--alphas", callback=_alphas, metavar="N|A,B", help="With --alpha cv: what to try [50]."
    ),
)

cluster_options = group(
    click.option(
        "--workers",
        type=click.IntRange(min=1),
        metavar="N",
        help="Start N worker processes on this machine [threads].",
    ),
    click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster."),
)

run_options = group(
    cluster_options,
    click.option(
        "--progress/--no-progress", default=None, help="Show a progress bar [on a terminal]."
    ),
)

format_option = click.option(
    "--format",
    "output_format",
    type=click.Choice(["table", "json", "csv"]),
    default="table",
    help="How to print the result [table].",
)

level_option = click.option(
    "--level",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    metavar="L",
    default=0.95,
    help="The coverage of the intervals [0.95].",
)

table_options = group(
    format_option,
    level_option,
    click.option("--exponentiate", is_flag=True, help="Show exp of the estimates, as odds ratios."),
)
