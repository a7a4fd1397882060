"""Groups of flags that several commands take."""

import json
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import click

from parerm._estimators.declaration import Pairs, declared, number_or
from parerm._estimators.parameters import GLMCVParameters, GLMParameters
from parerm.losses import _BUILT_IN
from parerm.losses._family import family_of

Decorator: TypeAlias = Callable[[Any], Any]

_PARAMETERS = declared(GLMParameters) | declared(GLMCVParameters)
# These say how one run is made, and may differ from those of a saved model.
OWN_PARAMETERS = ("n_shards", "cache", "progress", "random_state", "max_iter")
# The parameters of losses, such as power, each with the loss that has it.
LOSS_FLAGS = {name: kind for kind in _BUILT_IN for name in family_of(kind()).parameter_help}


class Command(click.Command):
    """Refuses a repeated flag, of which click would keep only the last, and ends on Ctrl-C."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for flag, count in Counter(given).items():
            if count > 1 and not (flag.multiple or flag.is_eager or ctx.resilient_parsing):
                name = "/".join([*flag.opts[:1], *flag.secondary_opts[:1]])
                raise click.UsageError(f"{name} is given {count} times. Give it once.", ctx)
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            # As shells report it. click's own status is 1, which means "did not converge".
            click.echo("Interrupted.", err=True)
            ctx.exit(130)


def is_given(name: str) -> bool:
    """Whether the user typed this flag of the running command."""
    source = click.get_current_context().get_parameter_source(name)
    return source is not click.core.ParameterSource.DEFAULT


def group(*options: Decorator) -> Decorator:
    def apply(command: Any) -> Any:
        for option in reversed(options):
            command = option(command)
        return command

    return apply


def names(flag: str, help: str, *aliases: str) -> Decorator:
    """A flag that takes comma-separated names, and may be repeated."""

    def split(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> Any:
        if not values:
            return None
        return tuple(name.strip() for value in values for name in value.split(",") if name.strip())

    return click.option(flag, *aliases, metavar="A,B", multiple=True, callback=split, help=help)


def _pairs(read: Pairs, _: click.Context, flag: click.Parameter, values: tuple[str, ...]) -> Any:
    if read.takes_one and len(values) == 1 and "=" not in values[0]:
        return _read(read.value, _, flag, values[0])
    for value in values:
        if "=" not in value and read.takes_one:
            raise click.BadParameter(
                f"give one number for all terms, or each as TERM=X: {value!r}."
            )
        if "=" not in value:
            raise click.BadParameter(f"expected {flag.metavar}, found {value!r}.")
    pairs = [value.split("=", 1) for value in values]
    if read.value is not str:  # a term's name may hold the sign, and a number cannot
        pairs = [value.rsplit("=", 1) for value in values]
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise click.BadParameter(f"{key!r} is given {count} times. Give it once.")
    return {key: _read(read.value, _, flag, text) for key, text in pairs} or None


def _read(read: Callable[[str], Any], _: click.Context, __: click.Parameter, text: Any) -> Any:
    try:
        return None if text is None else read(text)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


def parameter_flag(name: str, help: str | None = None) -> Decorator:
    """The flag of an estimator's parameter. Its value is None where the default is to stand."""
    parameter = _PARAMETERS[name]
    read, words = parameter.values.read, parameter.flags or (name.replace("_", "-"),)
    flags = [f"--{word}/--no-{word}" if read is bool else f"--{word}" for word in words]
    default = parameter.flag_default or parameter.default
    default = ("no", "yes")[default] if isinstance(default, bool) else default
    doc = parameter.doc.replace("``", "")
    doc = doc if default is None else f"{doc.removesuffix('.')} [{default}]."
    help = help or parameter.help or doc
    option = partial(click.option, *flags, name, metavar=parameter.metavar, help=help)
    if read is list:
        return names(flags[0], help, *flags[1:], name)
    if isinstance(read, Pairs):
        return option(
            multiple=True, callback=partial(_pairs, read), help=f"{help} May be repeated."
        )
    if read in (bool, int, float):
        return option(type=read, default=parameter.flag_default)
    if isinstance(read, dict):
        option, read = partial(option, type=click.Choice(list(read))), read.get
    return option(callback=partial(_read, read), default=parameter.flag_default)


def model_options(*, without: tuple[str, ...] = ()) -> Decorator:
    """A flag for each parameter of GLM, of GLMCV and of the built-in losses."""
    flags: list[Any] = [
        parameter_flag(name) for name in _PARAMETERS if name not in (*without, "warm_start")
    ]
    for name, kind in LOSS_FLAGS.items():
        family, default = family_of(kind()), getattr(kind, name)
        default = default if isinstance(default, str) else f"{default:g}"
        help = f"Of the {family.name} family, {family.parameter_help[name]} [{default}]."
        read = partial(_read, number_or(family.to_estimate))
        how: Any = {"callback": read, "metavar": "X"} if family.to_estimate else {"type": float}
        flags.append(click.option(f"--{name.replace('_', '-')}", help=help, **how))
    return group(*flags)


column_options = group(
    click.option("--target", metavar="COLUMN", help="The column to predict."),
    names("--features", "The columns to use [all that have no other role]."),
    names("--exclude", "Columns not to use."),
    click.option(
        "--weights",
        metavar="COLUMN",
        help='The rows\' weights: a column, or a call such as "where(clicked == 1, 1, 10)".',
    ),
    click.option("--offset", metavar="COLUMN", help="A fixed addition to the linear predictor."),
    click.option("--exposure", metavar="COLUMN", help="An offset of this column's logarithm."),
    click.option(
        "--clusters",
        metavar="A,B",
        multiple=True,
        help="Groups of rows that are not independent. Several columns cluster in several ways.",
    ),
)

files_argument = click.argument("files", metavar="FILE...", nargs=-1, required=True)
model_argument = click.argument("model", metavar="MODEL.json")


# For the rows that a saved model is fitted on again.
saved_column_options = group(
    click.option("--target", metavar="COLUMN", help="The observed values [the fit's target]."),
    click.option("--weights", metavar="COLUMN", help="The rows' weights [the fit's column]."),
    click.option("--offset", metavar="COLUMN", help="The offset [the fit's column]."),
    click.option("--exposure", metavar="COLUMN", help="The exposure [the fit's column]."),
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

FORMATS = ("table", "json", "csv")


def format_flag(*others: str) -> Decorator:
    return click.option(
        "--format",
        "output_format",
        type=click.Choice([*FORMATS, *others]),
        default="table",
        help="How to print the result [table].",
    )


format_option = format_flag()


level_option = click.option(
    "--level",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    metavar="L",
    default=0.95,
    help="The coverage of the intervals [0.95].",
)

exponentiate_option = click.option(
    "--exponentiate", is_flag=True, help="Show exp of the estimates, as odds ratios."
)

of_option = click.option(
    "--of",
    type=click.Choice(["unpenalised", "penalised"]),
    default="unpenalised",
    help="The coefficients that a ridge fit's tests and intervals are of [unpenalised].",
)

table_options = group(format_option, level_option, exponentiate_option, of_option)

plot_option = click.option("--plot", metavar="FILE", help="Draw the figure, as .png, .svg or .pdf.")


def _as_object(_: click.Context, __: click.Parameter, text: str | None) -> Any:
    try:
        value = None if text is None else json.loads(text)
    except ValueError:
        value = text
    if not isinstance(value, dict | None):
        raise click.BadParameter("expected a JSON object, such as '{\"anon\": true}'.")
    return value


def _all_of(_: click.Context, __: click.Parameter, conditions: tuple[str, ...]) -> str | None:
    if len(conditions) > 1:
        return " and ".join(f"({condition})" for condition in conditions)
    return conditions[0] if conditions else None


read_options = group(
    click.option(
        "--where",
        metavar="CONDITION",
        multiple=True,
        callback=_all_of,
        help='The rows to use, as in "month <= 6". If it is repeated, all must hold.',
    ),
    click.option(
        "--input-format",
        "format",
        type=click.Choice(
            ["csv", "parquet", "libsvm", "jsonl", "feather", "orc", "stata", "excel"]
        ),
        help="The files' format [detected].",
    ),
    click.option("--delimiter", metavar="SIGN", help='Between cells; or "tab" [detected].'),
    click.option("--quote", metavar="SIGN", help='Around cells; or "none" [detected].'),
    click.option("--decimal", metavar="SIGN", help="The decimal mark [detected]."),
    click.option("--thousands", metavar="SIGN", help='Inside numbers; or "none" [detected].'),
    click.option("--encoding", metavar="NAME", help="The text's encoding [detected]."),
    click.option("--skip-rows", type=int, metavar="N", help="Lines above the header [detected]."),
    click.option("--skip-footer", type=int, metavar="N", help="Rows to leave out at each end."),
    names("--names", "The columns of files that have no header."),
    click.option(
        "--na-values",
        metavar="TEXT",
        multiple=True,
        help="Another spelling of a missing value. May be repeated.",
    ),
    click.option(
        "--default-na/--no-default-na", default=None, help="Take NA and its like as missing [yes]."
    ),
    names("--text", "Columns to read as text, whatever they look like."),
    click.option(
        "--zero-based/--no-zero-based", default=None, help="LIBSVM indices count from 0 [detected]."
    ),
    click.option(
        "--storage-options", metavar="JSON", callback=_as_object, help="Passed to fsspec."
    ),
    click.option("--sheet", metavar="NAME", help="Of a workbook [its only one]."),
    click.option(
        "--table-version",
        "--version",
        "version",
        metavar="VERSION",
        help="Of a Delta table, or an Iceberg table's snapshot id, tag or branch [the latest].",
    ),
    click.option("--n-features", type=int, metavar="N", help="The width of LIBSVM files."),
)
