"""Steps of a recipe, and what it takes to run them."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import dask


class Task:
    """``function(*inputs, *arguments)``, waiting for its inputs.

    Not a dataclass, tuple or partial: Dask would take those apart and hash what is in them.
    """

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._function, self._arguments = function, arguments

    def __call__(self, *inputs: Any) -> Any:
        return self._function(*inputs, *self._arguments)

    @property
    def name(self) -> str:
        """What Dask's dashboard calls it."""
        if self._arguments and isinstance(self._arguments[0], Task):
            return self._arguments[0].name
        return getattr(self._function, "__name__", "task").strip("_")


def defer(task: Task, *inputs: Any) -> Any:
    """The task as a ``dask.delayed`` value, under a key of its own."""
    key = f"parerm-{task.name}-{uuid.uuid4().hex}"
    return dask.delayed(task, name=key, traverse=False)(*inputs, dask_key_name=key)


class Runner(Protocol):
    """Runs tasks. A reference stands for a value that may lie on a worker, or not exist yet."""

    def defer(self, task: Task, *inputs: Any) -> Any:
        """A reference to the result of the task on the referenced inputs."""

    def place(self, items: Sequence[Any]) -> list[Any]:
        """References to values that are in this process's memory."""

    def keep(self, references: Sequence[Any], watched: Sequence[Any] = ()) -> list[Any]:
        """References to the same values, computed once and held."""

    def compute(self, references: Sequence[Any], watched: Sequence[Any] = ()) -> list[Any]:
        """The values. Each watched reference moves the progress bar when it is done."""
