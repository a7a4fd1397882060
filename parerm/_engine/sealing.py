"""Tasks as bytes, which only a worker with the same parerm opens.

Dask unpickles a graph on the scheduler, and each task as part of a worker's messages. A module
that is missing there takes the worker down. Sealed, the fault is an error of that one task.
"""

import operator
import pickle
import pkgutil
from collections.abc import Mapping
from typing import Any

import cloudpickle
from dask import task_spec

from parerm import _version
from parerm._engine.tasks import Task
from parerm._text import printable

VERSION_NAME = "parerm:__version__"
_MOST_NAMED = 5


class Sealer:
    """Binds the tasks of one graph. What they share is pickled once."""

    def __init__(self) -> None:
        self._sealed: dict[int, bytes | tuple[Any, ...]] = {}
        self._opener = task_spec.Task(None, pkgutil.resolve_name, f"{__name__}:run_sealed")

    def __call__(self, task: Task) -> tuple[Any, ...]:
        return operator.call, self._opener, _version.__version__, self._seal(task)

    def _seal(self, item: Any) -> bytes | tuple[Any, ...]:
        if id(item) not in self._sealed:
            self._sealed[id(item)] = (
                tuple(map(self._seal, (item.function, *item.arguments)))
                if isinstance(item, Task)
                else cloudpickle.dumps(item)
            )
        return self._sealed[id(item)]


def run_sealed(version: str, sealed: Any, *inputs: Any) -> Any:
    """Other versions call this by name, so neither its place nor its first argument may change."""
    if version != _version.__version__:
        raise mismatch({"a worker": _version.__version__}, version)
    return _opened(sealed)(*inputs)


def _opened(sealed: Any) -> Any:
    return Task(*map(_opened, sealed)) if isinstance(sealed, tuple) else pickle.loads(sealed)


def mismatch(found: Mapping[str, Any], version: str) -> ImportError:
    """The error for workers that have another version, or raised an error in place of one."""
    faults = [
        f"{worker} has parerm {printable(own)}"
        if isinstance(own, str)
        else f"{worker} cannot import parerm ({printable(own)})"
        for worker, own in found.items()
    ]
    rest = len(faults) - _MOST_NAMED
    more = f", and {rest:,} more differ" if rest > 0 else ""
    return ImportError(
        f"This program runs parerm {version}, but {'; '.join(faults[:_MOST_NAMED])}{more}. "
        f"Install parerm=={version} on every worker, and restart them."
    )
