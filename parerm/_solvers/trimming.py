"""Solving without the terms that no row has, such as most of a large hash's.

Their coefficients stay at the start, but each would cost the driver as much as any other.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from parerm._engine.shards import Engine
from parerm._engine.tasks import Runner, Task
from parerm._memory import count_bytes
from parerm._shard.moments import Moments
from parerm._shard.rows import Shard
from parerm._shard.sums import Sums
from parerm._solvers.objective import Objective
from parerm._solvers.problem import Problem, Solution
from parerm._solvers.route import MOST_DENSE_TERMS, is_worth_renumbering
from parerm._typing import Array


@dataclass(frozen=True)
class Trimmed:
    """``engine`` has the same shards with the terms of ``is_kept`` alone."""

    is_kept: Array
    engine: Engine

    @classmethod
    def of(cls, engine: Engine) -> Trimmed | None:
        """It takes a round, and a second copy of the codes. None where it would save too little."""
        usage = engine.unviewed().total("used terms", _usage)
        is_kept = usage.is_used.copy()  # a single shard's is its own
        # So that the same solver takes it, whose solution has nothing but vectors.
        is_kept[: MOST_DENSE_TERMS + 1] = True
        is_worthwhile = is_worth_renumbering(int(is_kept.sum()), len(is_kept))
        if not (is_worthwhile and engine.can_cache(2 * usage.n_bytes)):
            return None

        def narrowed(shards: list[Any], runner: Runner) -> list[Any]:
            (terms,) = runner.place([np.flatnonzero(is_kept)])
            return [runner.defer(Task(_narrowed), shard, terms) for shard in shards]

        return cls(is_kept, engine.regrouped(narrowed))

    def problem(self, whole: Problem) -> Problem:
        objective = whole.objective.in_terms(np.flatnonzero(self.is_kept))
        return replace(whole, objective=objective, engine=self.engine)

    def all_moments(self, moments: Moments) -> Moments:
        return moments.in_terms(np.where(self.is_kept, np.cumsum(self.is_kept) - 1, -1))

    def widened(self, values: Array, others: Array) -> Array:
        """Along the last axis, with ``others`` for all coefficients where it has none."""
        whole = np.array(np.broadcast_to(others, (*values.shape[:-1], len(others))))
        whole[..., self.is_kept.repeat(len(others) // len(self.is_kept))] = values
        return whole

    def solution(self, own: Solution, whole: Objective) -> Solution:
        size = len(whole.free)
        return replace(
            own,
            theta=self.widened(own.theta, whole.start),
            remainder=self.widened(own.remainder, np.zeros(size)),
            aliased=self.widened(own.aliased, np.zeros(size, dtype=bool)),
            separated=self.widened(own.separated, np.zeros(size, dtype=bool)),
        )


@dataclass(frozen=True)
class _Usage(Sums):
    is_used: Array
    n_bytes: int


def _usage(shard: Shard) -> _Usage:
    return _Usage(shard.design.is_used, count_bytes(shard.design))


def _narrowed(shard: Shard, terms: Array) -> Shard:
    return shard.with_design(shard.design.narrowed(terms))
