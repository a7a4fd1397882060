"""Steps of a recipe, what it takes to run them, and trees of sums.

Terms are added in pairs, so the bits of a total depend on their number alone, and not on how many
of them one task adds.
"""

import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, reduce
from typing import Any, Protocol

import numpy as np

from parerm._memory import count_bytes

FAN_IN = 8
# Dask warns of a graph of 10 MB. What all tasks share is sent as data well before that.
MOST_BYTES_IN_A_GRAPH = 2e6


class Task:
    """``function(*inputs, *arguments)``, waiting for its inputs.

    Not a dataclass, tuple or partial: Dask would take those apart and hash what is in them.
    """

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self.function, self.arguments = function, arguments

    def __call__(self, *inputs: Any) -> Any:
        return self.function(*inputs, *self.arguments)

    @property
    def nbytes(self) -> int:
        return count_bytes((getattr(self.function, "__self__", None), *self.arguments))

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


class Later(Sequence[Any]):
    """References that ``make`` lists whenever one is asked for, which may be never."""

    def __init__(self, length: int, make: Callable[[], list[Any]]) -> None:
        self._length, self._make = length, make

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, position: Any) -> Any:
        return self._make()[position]


class Each(Sequence[Any]):
    """References to the results of the same steps on each of some items, such as a file's pieces.

    A sum over very many needs no reference to each: see ``branches``.
    """

    def __init__(
        self,
        items: Sequence[Any],
        steps: tuple[Task, ...],
        make: Callable[[int], Any] | None = None,
    ) -> None:
        self.items, self.steps = items, steps
        self._make = cache(make or (lambda k: Deferred(Task(steps[0].function, items[k]))))

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, position: Any) -> Any:
        chosen = range(len(self))[position]
        return self._make(chosen) if isinstance(chosen, int) else list(map(self._make, chosen))


def on_each(task: Task, references: Sequence[Any], runner: "Runner") -> Sequence[Any]:
    if placed := _shared(task, runner)[1]:
        return [runner.defer(Task(_apply), reference, *placed) for reference in references]
    if not isinstance(references, Each):
        return [runner.defer(task, reference) for reference in references]
    steps = (*references.steps, task)
    return Each(references.items, steps, lambda k: runner.defer(task, references[k]))


def _shared(task: Task, runner: "Runner") -> tuple[Sequence[Task], Sequence[Any]]:
    """The task as a step's first argument, or else, if it is large, as its last input."""
    return ([task], []) if task.nbytes <= MOST_BYTES_IN_A_GRAPH else ([], runner.place([task]))


def _apply(value: Any, task: Task) -> Any:
    return task(value)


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


def branches(
    task: Task,
    references: Sequence[Any],
    positions: Sequence[int],
    held: Mapping[int, Any],
    size: int,
    runner: Runner,
) -> list[Any]:
    """A level of the tree of sums over ``task(value, position)``, for some of the references.

    ``held`` stands in for those that it has. A branch has ``size`` leaves, which must be a power of
    two, and its worker plans their steps. So the driver makes no reference to any leaf.
    """
    given, placed = _shared(task, runner)
    if not isinstance(references, Each) or size < FAN_IN:
        values = (held.get(k) or references[k] for k in positions)
        pairs = zip(positions, values, strict=True)
        return [runner.defer(Task(_leaf, *given, k), value, *placed) for k, value in pairs]
    level, steps = [], references.steps
    for start in range(0, len(positions), size):
        own = positions[start : start + size]
        at_hand = [k for k in own if k in held]
        plan = (_Items([references.items[k] for k in own]), own, at_hand)
        branch = Task(_branch, *given, steps, plan)
        level.append(runner.defer(branch, *(held[k] for k in at_hand), *placed))
    return level


class _Items:
    """Of importable classes, which plain pickle writes three times as fast as cloudpickle."""

    def __init__(self, items: list[Any]) -> None:
        self.items = items

    def __getstate__(self) -> bytes:
        return pickle.dumps(self.items, pickle.HIGHEST_PROTOCOL)

    def __setstate__(self, state: bytes) -> None:
        self.items = pickle.loads(state)


def _leaf(value: Any, task: Task, position: int) -> Any:
    return task(value, position)


def _branch(*arguments: Any) -> Any:
    *values, task, steps, (own, positions, at_hand) = arguments
    held = dict(zip(at_hand, values, strict=True))

    def term(item: Any, position: int) -> Any:
        if position in held:
            return task(held[position], position)
        return task(reduce(lambda value, step: step(value), steps, item), position)

    return _in_pairs(map(term, own.items, positions))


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
    return _in_pairs(terms)


def _in_pairs(terms: Iterable[Any]) -> Any:
    """Their sum. Only one partial sum is held for each height of the tree."""
    partial: list[Any] = []
    for count, term in enumerate(terms, 1):
        partial.append(term)
        while count % 2 == 0:
            _add_last_two(partial)
            count //= 2
    while len(partial) > 1:
        _add_last_two(partial)
    return partial[0]


def _add_last_two(terms: list[Any]) -> None:
    # A trial step may overflow some shards, and the solver then rejects it.
    with np.errstate(over="ignore", invalid="ignore"):
        terms[-2:] = [terms[-2] + terms[-1]]
