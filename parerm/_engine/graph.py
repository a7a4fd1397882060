"""From references to a Dask graph, and to results that stay lazy.

``dask.delayed`` costs half a millisecond a task, which is a third of a sweep over cached rows.
"""

import uuid
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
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
    everything = list(ancestry(outputs))
    steps = [item for item in everything if isinstance(item, Deferred)]
    inlined = _inlined(steps, outputs, max(_FEWEST_TASKS, _TASKS_PER_WORKER * n_workers))
    token = uuid.uuid4().hex
    keys = {
        id(step): (f"parerm-{step.task.name}-{token}", position)
        for position, step in enumerate(steps)
        if id(step) not in inlined
    }

    layer = {keys[id(step)]: _call(step, keys, bind) for step in steps if id(step) in keys}
    partitions = [item for item in everything if not isinstance(item, Deferred | Held)]
    return _joined(layer, partitions, token), [keys[id(output)] for output in outputs]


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


def _inlined(steps: Sequence[Deferred], outputs: Sequence[Deferred], fewest_tasks: int) -> set[int]:
    """The steps with one user, which waits for nothing else or is a branch to be folded."""
    uses = Counter(id(item) for step in steps for item in step.inputs)
    uses.update(map(id, outputs))

    def is_self_contained(item: Any) -> bool:
        """Whether it needs nothing that lies on some worker, or that another task needs too."""
        is_own = isinstance(item, Deferred) and uses[id(item)] == 1
        return is_own and all(map(is_self_contained, item.inputs))

    inlined = set()
    for step in steps:
        awaited = [item for item in step.inputs if isinstance(item, Deferred)]
        if len(awaited) == 1 and uses[id(awaited[0])] == 1:
            inlined.add(id(awaited[0]))
        elif step.n_peers >= fewest_tasks:
            inlined.update(id(item) for item in awaited if is_self_contained(item))
    return inlined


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
