"""A provisional census, from the label and factor columns alone.

It cannot know which rows lack a value in another column, so the first full read checks it.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from parerm._data.batch import clean
from parerm._data.census import Census, count_batch
from parerm._data.chunks import Chunk, pair
from parerm._data.source import Roles, Source
from parerm._engine.meter import Meter
from parerm._engine.shards import add_up
from parerm._engine.tasks import Runner, Task


def scan(source: Source, runner: Runner, meter: Meter, *, needs_lengths: bool) -> Census | None:
    """The census of those columns, or None where nothing short of a full read gives one."""
    roles, table = source.roles, source.table
    if roles.factors and not table.is_table:
        return None
    factors = tuple(name for name in roles.features if name in roles.factors)
    has_labels = roles.target_is_labels and "y" in roles.named
    named = {"y": roles.named["y"]} if "y" in roles.named else {}
    found = Census(n_rows=1)
    plan = None if roles.formula is None else roles.formula.for_census()
    if plan is not None:
        factors = plan.columns
        has_labels = has_labels or bool(plan.response and roles.target_is_labels)
    if factors or has_labels or (needs_lengths and named):
        if factors and "sample_weight" in roles.named:
            named["sample_weight"] = roles.named["sample_weight"]
        narrow = replace(
            roles, features=factors, named=named, target_is_labels=has_labels, formula=plan
        )
        chunks, _ = pair(replace(source, roles=narrow, vectors={}), runner)
        found = _count(chunks, narrow, runner, meter)
    if roles.target_is_labels and not has_labels:
        own = Roles((), target_is_labels=True, drop_missing=roles.drop_missing)
        labels = source.streams()[1]["y"]
        if labels.is_lazy:
            chunks = [runner.defer(Task(_as_chunk), piece) for piece in labels.pieces]
            counted = _count(chunks, own, runner, meter)
        else:
            counted = _count_chunk(_as_chunk(labels.pieces[0]), own)
        found = replace(found, classes=counted.classes, lengths=found.lengths or counted.lengths)
    return found


def _count(chunks: list[Any], roles: Roles, runner: Runner, meter: Meter) -> Census:
    meter.start_round("scanning", len(chunks))
    leaves = [runner.defer(Task(_count_chunk, roles), chunk) for chunk in chunks]
    total: Census = add_up(leaves, runner)
    return total


def _as_chunk(labels: Any) -> Chunk:
    return Chunk(np.empty((len(labels), 0)), {"y": labels}, str)


def _count_chunk(chunk: Chunk, roles: Roles) -> Census:
    return count_batch(clean(chunk, roles), roles.target_is_labels)
