"""Arguments in, text out. Heavy imports wait until a command runs."""

import click

from parerm._cli.fit import combine, fit, share, update
from parerm._cli.saved import anova, effects, export, predict, score, summary
from parerm._cli.studies import compare, coverage
from parerm._version import __version__


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, prog_name="parerm")
def main() -> None:
    """Fit convex models on sharded data, with standard errors that can be trusted."""


for command in (
    fit,
    predict,
    score,
    summary,
    anova,
    effects,
    export,
    update,
    share,
    combine,
    compare,
    coverage,
):
    main.add_command(command)
