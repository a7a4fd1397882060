"""Trees of sums. Their shape depends on the number of terms alone, and so do a total's bits."""

import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from parerm._engine.tasks import Deferred, Runner, Task

FAN_IN = 8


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
