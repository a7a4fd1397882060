"""What surrounds every command: errors, warnings and the cluster."""

import gc
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import click

from parerm._engine.connection import connected
from parerm._text import printable


class BadInput(click.ClickException):
    exit_code = 2


def note(message: str) -> None:
    click.echo(printable(message), err=True)


def wants_progress(flag: bool | None) -> bool:
    return sys.stderr.isatty() if flag is None else flag


@contextmanager
def session(workers: int | None = None, scheduler: str | None = None) -> Iterator[None]:
    """Run a command on the chosen workers, with plain lines in place of tracebacks."""
    if workers and scheduler:
        raise click.UsageError("Give --workers or --scheduler, not both.")

    if not gc.isenabled():  # as it is while the command's modules are imported
        gc.freeze()
        gc.enable()

    def show(message: Warning | str, *_: Any, **__: Any) -> None:
        note(f"Warning: {message}")

    with warnings.catch_warnings(), ExitStack() as stack:
        warnings.showwarning = show
        try:
            if workers or scheduler:
                stack.enter_context(connected(workers, scheduler))
            yield
        except BrokenPipeError:
            raise
        except (ValueError, TypeError, OSError, ImportError) as error:
            raise BadInput(printable(" ".join(str(error).splitlines()))) from None
        except MemoryError as error:
            raise BadInput(f"Out of memory. {error}") from None
