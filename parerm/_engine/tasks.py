"""Steps of a recipe, what it takes to run them, and trees of sums.

A tree's shape depends on the number of terms alone, and so do the bits of its total.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Any, Protocol

import numpy as np

FAN_IN = 8


class Task:
    """``function(*inputs, *arguments)``, waiting for its inputs.

    Not a dataclass, tuple or partial: Dask would take those apart and hash what is in them.
    """

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self.function, self.arguments = function, arguments

    def __call__(self, *inputs: Any) -> Any:
        return self.function(*inputs, *self.arguments)

    @property
    def name(self) -> str:
        """What Dask's dashboard calls it."""
        if self.arguments and isinstance(self.arguments[0], Task):
            return self.arguments[0].name
        return getattr(self.function, "__name__", "task").strip("_").replace("_", "-")


class Deferred:
    """The result of a task on other references, computed anew whenever it is asked for.

    A branch of a tree of sums has ``n_peers``: the number of branches at its height. A step that
    ``reads_alone`` reads its inputs in its own task, even those that another step reads too.
    """

    __slots__ = ("inputs", "n_peers", "reads_alone", "task")

    def __init__(self, task: Task, *inputs: Any) -> None:
        self.task, self.inputs, self.n_peers, self.reads_alone = task, inputs, 0, False


class Held:
    """A value in memory: ``handle`` is the value itself, or a future if it lies on a worker."""

    def __init__(self, handle: Any) -> None:
        self.handle = handle


def ancestry(references: Sequence[Any]) -> Iterator[Any]:
    """These references and all that they are computed from, each once."""
    seen: set[int] = set()
    stack = list(reversed(references))
    while stack:
        reference = stack.pop()
        if id(reference) not in seen:
            seen.add(id(reference))
            yield reference
            if isinstance(reference, Deferred):
                stack += reversed(reference.inputs)


class CacheFullError(Exception):
    """The values that were to be kept would take too much memory."""


class Runner(Protocol):
    """Runs tasks. A reference stands for a value that may lie on a worker, or not exist yet.

    On Dask it is a ``Deferred``, a ``Held``, or a delayed partition of the user's collection.
    """

    can_spill: bool  # whether what is kept goes to disk once memory runs short

    def defer(self, task: Task, *inputs: Any) -> Any:
        """A reference to the result of the task on the referenced inputs."""

    def place(self, items: Sequence[Any]) -> list[Any]:
        """References to values that are in this process's memory."""

    def keep(
        self, references: Sequence[Any], watched: Sequence[Any] = (), *, if_it_fits: bool = False
    ) -> list[Any]:
        """References to the same values, computed once and held.

        With ``if_it_fits``, raises ``CacheFullError`` as soon as the first of them show that all
        would not fit.
        """

    def compute(self, references: Sequence[Any], watched: Sequence[Any] = ()) -> list[Any]:
        """The values. Each watched reference moves the progress bar when it is done."""

    def can_cache(self, n_bytes: float) -> bool:
        """Whether this much may be kept, leaving enough memory to work in."""


def tree_level(task: Task, below: Sequence[Any], runner: Runner) -> list[Any]:
    """References to the task's results on consecutive groups."""
    level = [runner.defer(task, *below[k : k + FAN_IN]) for k in range(0, len(below), FAN_IN)]
    for branch in level:
        if isinstance(branch, Deferred):
            branch.n_peers = len(level)
    return level


def partial_sums(terms: Sequence[Any], runner: Runner) -> list[Any]:
    """References to the few sums at the top of the tree, which the driver is to add."""
    level = list(terms)
    while len(level) > FAN_IN:
        level = tree_level(Task(sum_of), level, runner)
    return level


def add_up(terms: Sequence[Any], runner: Runner) -> Any:
    """The sum of the referenced values."""
    return sum_of(*runner.compute(partial_sums(terms, runner), terms))


def sum_of(*terms: Any) -> Any:
    # A trial step may overflow some shards, and the solver then rejects it.
    with np.errstate(over="ignore", invalid="ignore"):
        return reduce(operator.add, terms)
