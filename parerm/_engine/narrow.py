"""Rounds in which each shard is sent, and sends back, only the terms that its rows have."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from parerm._design import as_doubles
from parerm._engine.shards import Engine
from parerm._engine.tasks import Task, sum_of
from parerm._memory import filled_array
from parerm._shard.model import Model
from parerm._shard.rows import Shard
from parerm._typing import Array


@dataclass(frozen=True)
class NarrowShards:
    """``terms`` lists each shard's own, in order."""

    engine: Engine
    terms: list[Array]

    @classmethod
    def of(cls, engine: Engine, shared: Array) -> NarrowShards:
        """Every shard keeps the ``shared`` terms."""
        task = Task(_narrowed, shared)
        narrow = engine.regrouped(lambda shards, runner: [runner.defer(task, s) for s in shards])
        terms = engine.unviewed().gather("own terms", _own_terms, shared)
        return cls(narrow, [own.astype(np.intp) for own in terms])

    def total(self, label: str, function: Callable[..., Any], model: Model, *arguments: Any) -> Any:
        """The sum of ``function(shard, model, *arguments)``, added in the shards' order.

        An argument that is an array of floats has rows for each term, and one of integers lists
        shared terms. The result is such an array of floats, or has them in the fields that name a
        ``term_axis``.
        """
        n_terms, centred = len(model.centre), np.flatnonzero(model.centre != 0)
        each = [[_cut(a, own, n_terms) for a in (centred, *arguments)] for own in self.terms]
        bare = replace(model, centre=model.centre[centred])
        parts = self.engine.gather(label, _with_centre, function, bare, each=each)
        if isinstance(parts[0], np.ndarray):
            return self._added(parts, n_terms, 0)
        totals: dict[str, Any] = {}
        for field in fields(parts[0]):
            values, axis = [getattr(p, field.name) for p in parts], field.metadata.get("term_axis")
            if values[0] is None:
                totals[field.name] = None
            else:
                totals[field.name] = (
                    sum_of(*values) if axis is None else self._added(values, n_terms, axis)
                )
        return type(parts[0])(**totals)

    def _added(self, parts: Sequence[Array], n_terms: int, axis: int) -> Array:
        shape = list(parts[0].shape)
        shape[axis] = shape[axis] // len(self.terms[0]) * n_terms
        total = np.zeros(shape)
        tables = total.reshape(*shape[:axis], n_terms, -1)
        # A trial step may overflow some shards, and the solver then rejects it.
        with np.errstate(over="ignore", invalid="ignore"):
            for part, own in zip(parts, self.terms, strict=True):
                if total.size == n_terms:  # several times faster
                    # It is far slower for a type that has been through pickle.
                    np.add.at(total.ravel(), own, as_doubles(part).view(np.float64).ravel())
                else:
                    tables[..., own, :] += part.reshape(*shape[:axis], len(own), -1)
        return total


def total_without_centre(
    engine: Engine, label: str, function: Callable[..., Any], model: Model, *arguments: Any
) -> Any:
    """For shards that have all terms. They are spared the centre's zeros, a third of a round."""
    centred = np.flatnonzero(model.centre != 0)
    bare = replace(model, centre=model.centre[centred])
    return engine.total(label, _with_centre, [centred, *arguments], function, bare)


def _own_terms(shard: Shard, shared: Array) -> Array:
    return shard.design.used_terms(shared).astype(np.int32)


def _narrowed(shard: Shard, shared: Array) -> Shard:
    return shard.with_design(shard.design.narrowed(shard.design.used_terms(shared)))


def _cut(argument: Any, own: Array, n_terms: int) -> Any:
    if not isinstance(argument, np.ndarray):
        return argument
    if argument.dtype.kind == "i":
        return np.searchsorted(own, argument)
    rows = argument.reshape(n_terms, -1) if len(argument) > n_terms else argument
    return rows.take(own, axis=0).reshape(-1, *argument.shape[1:])


def _with_centre(shard: Shard, own: list[Any], function: Callable[..., Any], model: Model) -> Any:
    centre, (centred, *arguments) = filled_array((shard.design.n_terms,)), own
    centre[centred] = model.centre
    return function(shard, replace(model, centre=centre), *arguments)
