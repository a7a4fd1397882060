"""Several fits that share their rounds, so that all of them cost the reads of one."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from greenlet import getcurrent, greenlet

from parerm._engine.shards import Engine
from parerm._shard.rows import Shard
from parerm._shard.sums import Several


@dataclass(frozen=True)
class Sweep:
    """``function(view(shard), *arguments)``, to be added over the shards."""

    label: str
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    view: Callable[[Shard], Shard] | None = None

    def __call__(self, shard: Shard) -> Any:
        return self.function(shard if self.view is None else self.view(shard), *self.arguments)

    def run(self, engine: Engine) -> Any:
        viewed = engine if self.view is None else engine.through(self.view)
        return viewed.total(self.label, self.function, *self.arguments)


# A fit, which is given the function to call with each sweep that it needs.
Fit: TypeAlias = Callable[[Callable[[Sweep], Any]], Any]


def sweep_all(shard: Shard, sweeps: Sequence[Sweep]) -> Several:
    return Several([sweep(shard) for sweep in sweeps])


def in_one_round(engine: Engine, sweeps: dict[int, Sweep]) -> list[Any]:
    listed = list(sweeps.values())
    return engine.total(listed[0].label, sweep_all, listed).items


def interleave(fits: Sequence[Fit], answer: Callable[[dict[int, Sweep]], list[Any]]) -> list[Any]:
    """The fits' results. Each runs until it needs a sweep, and ``answer`` then serves them all.

    It gets the sweeps by the positions of their fits, and returns the totals in the same order.
    """
    runs = [greenlet(fit) for fit in fits]
    for run in runs:
        run.gr_context = contextvars.copy_context()
    results: dict[int, Any] = {}
    replies = dict.fromkeys(range(len(runs)), getcurrent().switch)
    try:
        while True:
            yielded = {k: runs[k].switch(reply) for k, reply in replies.items()}
            results |= {k: value for k, value in yielded.items() if runs[k].dead}
            sweeps = {k: value for k, value in yielded.items() if not runs[k].dead}
            if not sweeps:
                return [results[k] for k in range(len(runs))]
            replies = dict(zip(sweeps, answer(sweeps), strict=True))
    finally:
        # A suspended greenlet is never collected, and would hold on to the shards.
        for run in runs:
            run.throw()
