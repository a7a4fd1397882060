"""What surrounds every command: errors, warnings and the cluster."""

from __future__ import annotations

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import click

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

    def show(message: Warning | str, *_: Any, **__: Any) -> None:
        note(f"Warning: {message}")

    with warnings.catch_warnings(), ExitStack() as stack:
        warnings.showwarning = show
        try:
            if workers or scheduler:
                stack.enter_context(_client(workers, scheduler))
            yield
        except BrokenPipeError:
            raise
        except (ValueError, TypeError, OSError, ImportError) as error:
            raise BadInput(printable(" ".join(str(error).splitlines()))) from None
        except MemoryError as error:
            raise BadInput(f"Out of memory. {error}") from None


@contextmanager
def _client(workers: int | None, scheduler: str | None) -> Iterator[None]:
    import dask
    from distributed import Client, LocalCluster

    with ExitStack() as stack:
        address: Any = scheduler
        if workers:
            cluster = LocalCluster(
                n_workers=workers,
                threads_per_worker=1,
                host="127.0.0.1",
                dashboard_address="127.0.0.1:0",
                silence_logs=logging.CRITICAL,
            )
            address = stack.enter_context(cluster)
        # Dask's default is long to wait for a mistyped address; a user's own setting stands.
        timeout = dask.config.get("distributed.comm.timeouts.connect")
        try:
            stack.enter_context(Client(address, timeout=5 if timeout == "30s" else timeout))
        except (OSError, RuntimeError) as error:
            raise OSError(
                f"No Dask scheduler answered at {scheduler} ({error.__cause__ or error}). Check "
                "the address, that `dask scheduler` runs there, and any TLS settings."
            ) from None
        yield
