"""What a fit has cost so far, and the bar and the log that show it."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, Self, TypeVar

from rich import progress
from rich.console import Console

from parerm._typing import Array

T = TypeVar("T")

_MOST_WATCHED = 500
_LOG = logging.getLogger("parerm")


class Meter:
    """Counts rounds, reads and bytes as they happen.

    Attributes
    ----------
    name : of the work, if the user asked for it and it is no side calculation
    span : the annotations that put its tasks in one span, once it has run on a cluster
    partial_reads : the share of the input that was read besides, as by a pilot
    checking_rounds, checking_bytes : those that only measured a point, and moved none
    at_close : what to undo when the work ends, well or badly, such as data on the workers
    """

    def __init__(self, bar: progress.Progress | None = None, name: str | None = None) -> None:
        self.name, self._status = name, ""
        self.span: dict[str, Any] = {}
        self.rounds = 0
        self.data_reads = 0
        self.partial_reads = 0.0
        self.bytes_sent = 0
        self.checking_rounds = self.checking_bytes = 0
        self._started = time.perf_counter()
        self.at_close = ExitStack()
        self._bar = bar
        if bar is not None:
            self._task = bar.add_task("Starting", total=None, status="")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.at_close.close()

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._started

    @property
    def reads(self) -> float:
        return self.data_reads + self.partial_reads

    @contextmanager
    def checking(self) -> Iterator[None]:
        rounds, n_bytes = self.rounds - self.checking_rounds, self.bytes_sent - self.checking_bytes
        yield
        self.checking_rounds, self.checking_bytes = self.rounds - rounds, self.bytes_sent - n_bytes

    def to_watch(self, tasks: Sequence[T]) -> Sequence[T]:
        """Those that move the bar. A watched task cannot be folded into another, so few are."""
        return () if self._bar is None else tasks[:: len(tasks) // _MOST_WATCHED + 1]

    def start_round(self, label: str, n_tasks: int) -> None:
        self.rounds += 1
        if self.name is not None:
            facts = self.seconds, self.bytes_sent / 1e6, self._status and f", {self._status}"
            _LOG.info("Round %d: %s (%.2f s, %.1f MB sent%s)", self.rounds, label, *facts)
        self.show(f"Round {self.rounds}: {label}", len(self.to_watch(range(n_tasks))))

    def show(self, description: str, n_tasks: int) -> None:
        if self._bar is not None:
            self._bar.update(self._task, description=description, total=n_tasks, completed=0)

    def task_done(self) -> None:
        if self._bar is not None:
            self._bar.advance(self._task)

    def reached(self, theta: Array, distance: float) -> None:
        """Note the latest point, and how far the solver takes it to be from the pooled fit."""
        self._status = f"distance {distance:.2g}"
        if self._bar is not None:
            self._bar.update(self._task, status=self._status)


@contextmanager
def metered(show: bool, name: str = "fit") -> Iterator[Meter]:
    """For work that the user asked for. Its rounds are logged, and its tasks form one span."""
    with _bar() if show else nullcontext() as bar, Meter(bar, name) as meter:
        yield meter


def _bar() -> progress.Progress:
    columns = (
        progress.TextColumn("{task.description:<26}"),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.fields[status]}"),
    )
    console = Console(stderr=True)
    # Where the bar cannot redraw itself, its last state is left as one line.
    redraws = console.is_terminal or console.is_jupyter
    return progress.Progress(*columns, console=console, transient=redraws, redirect_stdout=False)
