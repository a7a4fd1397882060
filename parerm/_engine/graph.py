"""From references to a Dask graph, and to results that stay lazy.

``dask.delayed`` costs half a millisecond a task, which is a third of a sweep over cached rows.
"""

import uuid
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
from dask import task_spec
from dask.highlevelgraph import HighLevelGraph

from parerm._engine.tasks import Deferred, Held, Task, ancestry
from parerm._typing import Array

_FEWEST_TASKS = 64
_TASKS_PER_WORKER = 16

# The callable, and the arguments before the inputs, by which Dask is to run a task.
Bind = Callable[[Task], tuple[Any, ...]]


def build_graph(
    references: Sequence[Any], bind: Bind = lambda task: (task,), n_workers: int = 1
) -> tuple[Mapping[Any, Any], list[Any]]:
    """The graph, and a key for each reference that no other graph has.

    A chain of steps becomes one task, so that rows are read, used and freed in one place.
    So does a branch of a tree of sums, while enough tasks are left for the workers: the scheduler's
    time then grows with them, and not with the pieces. Neither changes a bit of the result.
    """
    outputs = [r if isinstance(r, Deferred) else Deferred(Task(_hold), r) for r in references]
    outputs = _folded(outputs, fewest_tasks(n_workers))
    everything = list(ancestry(outputs))
    steps = [item for item in everything if isinstance(item, Deferred)]
    inlined = _inlined(steps, outputs)
    token = uuid.uuid4().hex
    keys = {
        id(step): (f"parerm-{step.task.name}-{token}", position)
        for position, step in enumerate(steps)
        if id(step) not in inlined
    }

    layer = {keys[id(step)]: _call(step, keys, bind) for step in steps if id(step) in keys}
    partitions = [item for item in everything if not isinstance(item, Deferred | Held)]
    return _joined(layer, partitions, token), [keys[id(output)] for output in outputs]


def fewest_tasks(n_workers: int) -> int:
    """Enough to keep them all busy to the end."""
    return max(_FEWEST_TASKS, _TASKS_PER_WORKER * n_workers)


def _call(step: Deferred, keys: Mapping[int, Any], bind: Bind) -> Any:
    arguments = (_argument(item, keys, bind) for item in step.inputs)
    return task_spec.Task(keys.get(id(step)), *bind(step.task), *arguments)


def _argument(item: Any, keys: Mapping[int, Any], bind: Bind) -> Any:
    if isinstance(item, Held):
        return item.handle
    if not isinstance(item, Deferred):
        return task_spec.TaskRef(item.key)
    return task_spec.TaskRef(keys[id(item)]) if id(item) in keys else _call(item, keys, bind)


def _hold(value: Any) -> Any:
    return value


def _uses(steps: Sequence[Deferred], outputs: Sequence[Deferred]) -> Counter[int]:
    return Counter(map(id, chain(outputs, *(step.inputs for step in steps))))


def _inlined(steps: Sequence[Deferred], outputs: Sequence[Deferred]) -> set[int]:
    """The steps that one other step uses, and which are all that it waits for."""
    uses = _uses(steps, outputs)
    awaited = ([item for item in step.inputs if isinstance(item, Deferred)] for step in steps)
    return {id(items[0]) for items in awaited if len(items) == 1 and uses[id(items[0])] == 1}


def _folded(outputs: list[Deferred], fewest: int) -> list[Deferred]:
    """The same results, with each low branch of their trees of sums as one opaque step."""
    steps = [item for item in ancestry(outputs) if isinstance(item, Deferred)]
    if not any(step.n_peers or step.reads_alone for step in steps):
        return outputs
    uses = _uses(steps, outputs)
    folded: dict[int, Deferred] = {}

    def is_self_contained(item: Any) -> bool:
        """Whether it needs nothing that lies on some worker, or that another task needs too."""
        is_own = isinstance(item, Deferred) and uses[id(item)] == 1
        return is_own and all(map(is_self_contained, item.inputs))

    def fold(item: Any) -> Any:
        if isinstance(item, Deferred) and id(item) not in folded:
            is_low = item.n_peers >= fewest and all(map(is_self_contained, item.inputs))
            if is_low or (item.reads_alone and _is_read_from_files(item)):
                folded[id(item)] = Deferred(Task(_fold, item))
            else:
                folded[id(item)] = Deferred(item.task, *map(fold, item.inputs))
        return folded.get(id(item), item)

    outputs = [fold(output) for output in outputs]
    folded.clear()  # fold is in a cycle with itself, and would keep held rows alive
    return outputs


def _is_read_from_files(step: Deferred) -> bool:
    return all(isinstance(item, Deferred) for item in ancestry([step]))


def _fold(step: Deferred) -> Any:
    return step.task(*map(_fold, step.inputs))


def _joined(layer: dict[Any, Any], partitions: Sequence[Any], token: str) -> Any:
    if not partitions:
        return layer
    # The partitions of a collection share one graph, which must not be merged once for each.
    distinct = {id(partition.__dask_graph__()): partition for partition in partitions}
    return HighLevelGraph.from_collections(f"parerm-{token}", layer, list(distinct.values()))


def concatenate_lazily(pieces: Sequence[Any], lengths: Sequence[int] | None, example: Array) -> Any:
    """One Dask array from references to pieces whose rows are like those of ``example``."""
    import dask.array as da

    graph, keys = build_graph(pieces)
    name, rest = f"parerm-rows-{uuid.uuid4().hex}", example.shape[1:]
    blocks = ((name, position, *[0] * len(rest)) for position in range(len(keys)))
    aliases = {block: task_spec.Alias(block, key) for block, key in zip(blocks, keys, strict=True)}
    sizes = (np.nan,) * len(pieces) if lengths is None else tuple(lengths)
    chunks = (sizes, *((size,) for size in rest))
    return da.Array({**dict(graph.items()), **aliases}, name, chunks, meta=example[:0])


def as_lazy_frame(array: Any, columns: Sequence[str]) -> Any:
    import dask.dataframe as dd

    return dd.from_dask_array(array, columns=list(columns))
