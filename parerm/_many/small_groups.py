"""The models of some groups whose rows are all at hand.

Groups that have the same levels are coded together, and those with as many terms are solved in
stacks. Whatever is not plain about a group or a model sends it through the ordinary fit.
"""

from __future__ import annotations

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np
import pandas as pd

from parerm._columns import Labels, Locate, as_numbers
from parerm._data.batch import Batch, clean
from parerm._data.census import Census
from parerm._data.chunks import Chunk
from parerm._data.coding import Coding, decide_schema
from parerm._data.source import Source
from parerm._engine.runners import InlineRunner, running_on
from parerm._fitting.modelling import checked_loss
from parerm._fitting.opening import open_source
from parerm._fitting.settings import Settings
from parerm._many.group_rows import GroupRows
from parerm._many.members import Attempt, Job
from parerm._many.stacks import Member, Stacked, can_stack, fit_stacks
from parerm._typing import Array
from parerm._warnings import silence

# By the numbers of a model's target and group.
Found = dict[tuple[int, int], Attempt | Stacked]
# Of the table that says which group has which level.
_MOST_CELLS = 2**24


@dataclass(frozen=True)
class Fits:
    """No plain collection, whose items Dask would pickle apart, each with its whole stack."""

    found: Found

    def __add__(self, other: Fits) -> Fits:
        return Fits(self.found | other.found)


def fit_groups(rows: GroupRows, job: Job, locate: Locate | None) -> Fits:
    """``locate`` is that of the rows' places."""
    rows, settings, found = rows.in_order(), job.settings, Found()
    with running_on(InlineRunner()):
        for target in range(len(job.targets)) if can_stack(settings) else ():
            members = _members(job, settings, target, rows)
            found |= {(target, own.group): own for own in fit_stacks(settings, members)}
        n_stacked = np.bincount(
            [group for _, group in found], minlength=rows.groups.max(initial=0) + 1
        )
        for group, own in rows.each(n_stacked < len(job.targets)):
            chunk = own.chunk(locate)
            for target in range(len(job.targets)):
                if (target, group) not in found:
                    found[target, group] = job.fit_chunk(chunk, target)
    return Fits(found)


def _members(job: Job, settings: Settings, target: int, rows: GroupRows) -> list[Member]:
    """Those groups whose rows are valid, and can be coded together with others'."""
    chunk = job.own_chunk(rows.chunk(None), target)
    try:
        with silence():
            source, coding = open_source(settings, job.call_on(chunk, target))
        plan = source.roles.formula
        # A scale or a spline takes its constants from the group's own rows.
        if source.has("clusters") or (plan and any(v.measured for v in plan.variables.values())):
            return []
        # So do rare levels, combinations and the means that fill gaps.
        tallying = source.roles.tallying
        if tallying.factors or tallying.means or (plan and plan.hashes):
            return []
        batch = clean(chunk, source.roles)
    except ValueError:
        if len(bounds := rows.bounds) < 8:
            return []
        halves = slice(middle := bounds[len(bounds) // 2]), slice(middle, None)
        return [m for half in halves for m in _members(job, settings, target, rows.take(half))]
    bounds = rows.bounds
    given = np.repeat(np.arange(len(bounds) - 1), np.diff(bounds))
    groups = _Groups(
        settings, source, coding, chunk, batch, given, rows.groups[bounds[:-1]].tolist()
    )
    return groups.members()


@dataclass(frozen=True)
class _Groups:
    """``given`` has the position among ``numbers`` of each row of the chunk."""

    settings: Settings
    source: Source
    coding: Coding
    chunk: Chunk
    batch: Batch
    given: Array
    numbers: list[int]

    def members(self) -> list[Member]:
        batch, count = self.batch, len(self.numbers)
        positions = self.given if batch.complete is None else self.given[batch.complete]
        weighted = batch.weighted_rows
        columns = [
            (labels.take(weighted), positions[weighted]) for labels in batch.factors.values()
        ]
        if self.source.roles.target_is_labels:
            columns.append((_classes(batch.vectors["y"]), positions))
        if count * sum(len(labels.values) for labels, _ in columns) > _MOST_CELLS:
            return []
        present = [_presence(labels, own, count) for labels, own in columns]
        lengths = np.bincount(positions[weighted], minlength=count)
        censuses = self._censuses(positions)
        alike = defaultdict(list)
        patterns = np.hstack([np.zeros((count, 1), dtype=bool), *present])
        for k in np.flatnonzero(lengths).tolist() if censuses else ():
            # A warning of dropped rows has the group's own counts.
            is_apart = 10 * censuses[k].n_dropped > censuses[k].n_rows
            alike[patterns[k].tobytes(), is_apart and k + 1].append(k)
        rows, starts = np.arange(len(batch))[weighted], np.cumsum(lengths) - lengths
        found = []
        for own in alike.values():
            values = [
                list(compress(c.values, p[own[0]]))
                for (c, _), p in zip(columns, present, strict=True)
            ]
            classes = values.pop() if self.source.roles.target_is_labels else []
            levels = dict(zip(batch.factors, values, strict=True))
            # Whether a factor is taken for an identifier depends on the number of rows.
            fewest = min((censuses[k] for k in own), key=lambda census: census.n_rows)
            with suppress(ValueError), silence() as notes:
                census = replace(fewest, levels=levels, classes=classes)
                schema = decide_schema(self.source, census, self.coding)
                loss, n_outputs = checked_loss(self.settings, self.source, schema)
                chosen = np.concatenate([rows[starts[k] : starts[k] + lengths[k]] for k in own])
                shard = schema.shard(batch if len(chosen) == len(batch) else batch.take(chosen))
                members = [
                    Member(
                        self.numbers[k],
                        self.source,
                        schema,
                        loss,
                        censuses[k],
                        tuple(notes),
                        shard,
                        stop - n,
                        n,
                    )
                    for k, n, stop in zip(
                        own, lengths[own].tolist(), np.cumsum(lengths[own]).tolist(), strict=True
                    )
                ]
                if n_outputs == 1:
                    found.extend(members)
        return found

    def _censuses(self, positions: Array) -> list[Census]:
        """Without levels and classes. There are none if the missing values cannot be told apart."""
        batch, count = self.batch, len(self.numbers)
        n_rows = np.bincount(positions, minlength=count)
        n_dropped = np.bincount(self.given, minlength=count) - n_rows
        missing = {}
        for name, total in batch.missing_by_column.items():
            missing[name] = np.bincount(self.given[self._is_missing(name)], minlength=count)
            if missing[name].sum() != total:
                return []
        plan, binary = self.source.roles.formula, {}
        for name in () if plan is None else plan.features:
            if plan is not None and plan.kinds[name] == "number" and (name,) not in plan.terms:
                values = as_numbers(self.chunk.features[name], name, str)
                values = values if batch.complete is None else values[batch.complete]
                binary[name] = (
                    np.bincount(positions[(values != 0) & (values != 1)], minlength=count) == 0
                )
        return [
            Census(
                own,
                n_dropped=dropped,
                missing_by_column={name: int(n[k]) for name, n in missing.items() if n[k]},
                binary=frozenset(name for name, is_binary in binary.items() if is_binary[k]),
                single=batch.single,
            )
            for k, (own, dropped) in enumerate(
                zip(n_rows.tolist(), n_dropped.tolist(), strict=True)
            )
        ]

    def _is_missing(self, name: str) -> Array:
        features, table = self.chunk.features, self.source.table
        if name in self.chunk.vectors:
            return np.asarray(pd.isna(self.chunk.vectors[name]))
        if isinstance(features, pd.DataFrame):
            return np.asarray(features[name].isna())
        if isinstance(features, np.ndarray):
            return np.asarray(pd.isna(features[:, table.columns.index(name)]))
        return np.zeros(len(self.given), dtype=bool)


def _classes(target: Array | Labels) -> Labels:
    """Proportions have no classes, whatever their values are."""
    if isinstance(target, Labels):
        return target
    is_float = target.dtype.kind == "f"
    return Labels.of(np.where((target > 0) & (target < 1), 0.5, target) if is_float else target)


def _presence(labels: Labels, groups: Array, n_groups: int) -> Array:
    present = np.zeros((n_groups, len(labels.values)), dtype=bool)
    present.ravel()[groups * len(labels.values) + labels.codes] = True
    return present
