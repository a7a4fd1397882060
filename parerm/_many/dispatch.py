"""Which models are fitted where.

The groups are counted first. A small group's rows are brought together, and its models are fitted
on the worker that has them. Large groups stay in their pieces, and their fits share each read.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise, product
from typing import Any

import numpy as np

from parerm._columns import level_name
from parerm._data.chunks import Chunk, pair
from parerm._data.loading import reader_for
from parerm._data.source import Roles, Source
from parerm._engine.exchange import exchange
from parerm._engine.lockstep import Lockstep
from parerm._engine.meter import Meter, metered
from parerm._engine.runners import choose_runner
from parerm._engine.spilling import Spilling
from parerm._engine.tasks import Task, add_up
from parerm._engine.threads import single_blas_thread
from parerm._fitting.new_files import files_read
from parerm._fitting.opening import Call
from parerm._many.group_rows import Grouping, GroupRows, Numbers, count_groups
from parerm._many.members import Attempt, Job, open_job
from parerm._many.naming import Keys
from parerm._many.small_groups import Found, fit_groups
from parerm._postfit.grouped import Grouped, group_names, sweep
from parerm._sharing import sharing
from parerm._text import counted
from parerm._typing import Array
from parerm._warnings import silence, warn

# A group of up to this size is fitted whole by one task.
MOST_GROUP_BYTES = 100e6
# More rows than this wait on the disk while they are brought together, unless cache=True.
MOST_HELD_BYTES = 256e6
# Each fit in a read keeps a sample of up to 64 MB on the driver.
_MOST_AT_ONCE = 64
# Of rows in memory, a task gets about this many, or this many groups.
_TASK_ROWS, _TASK_GROUPS = 65_536, 128
# A larger group in memory has a fit in shards, which keeps all threads busy by itself.
_MOST_TASK_ROWS = 1_000_000


def fit_each(
    estimator: Any, call: Call, targets: Sequence[Any], by: Any, are_listed: bool
) -> tuple[Keys, Found]:
    """``are_listed`` says that the targets stand in place of ``y``. The keys have none of them."""
    job, source, of_groups = open_job(estimator, call, targets, by, are_listed)
    names = group_names(of_groups, ())
    with single_blas_thread(), metered(job.settings.progress) as meter:
        chunks = pair(source, reader_for(source, meter))[0]
        if not names:
            return Keys(None, (), [()]), _fit_targets(job, source, chunks, meter)
        meter.start_round("counting", 0)
        grouping = None if source.is_lazy else Grouping.of(chunks[0], of_groups.roles)
        task = Task(count_groups, of_groups.roles)
        counts: Grouped = grouping.counts if grouping else sweep(of_groups, task)
        if counts.n_dropped:
            warn(f"Dropped {counted(counts.n_dropped, 'row')} whose group is missing.")
        if not counts.sums.any():
            raise ValueError("The data has no rows with a group, so there is nothing to fit.")
        labels, sums = counts.in_order(of_groups, None)
        groups = _Groups(job, source, chunks, of_groups.roles, labels, sums[:, 0], meter)
        by = [(name, name in of_groups.roles.named.values()) for name in names]
        return Keys(None, by, labels), groups.in_memory(grouping) if grouping else groups.lazily()


def _fit_targets(job: Job, source: Source, chunks: Sequence[Any], meter: Meter) -> Found:
    if not source.is_lazy:
        return _one_by_one(job, chunks[0], 0, meter)
    found = _in_lockstep(job, source, chunks, [None], meter)
    # Unlike a group's model, these have all the rows of the files, as partial_fit must know.
    with silence() as notes:
        for attempt in found.values():
            fitted = getattr(attempt.model, "_fitted", None)
            if fitted is not None and (sums := fitted.running_sums) is not None:
                sums = replace(sums, files=files_read(source, sums.witnesses[0]))
                attempt.model._fitted = replace(fitted, running_sums=sums)
    for note in dict.fromkeys(notes):
        warn(*note)
    return dict(found)


def _one_by_one(job: Job, chunk: Chunk, group: int, meter: Meter) -> Found:
    meter.start_round("fitting", len(job.targets))
    found = Found()
    with sharing():
        for target in range(len(job.targets)):
            found[target, group] = job.fit_chunk(chunk, target)
            meter.task_done()
    return found


def _in_lockstep(
    job: Job, source: Source, pieces: Sequence[Any], groups: Sequence[int | None], meter: Meter
) -> dict[tuple[int, int], Attempt]:
    """Each piece is a chunk, or with groups a chunk for each."""
    runner = choose_runner(meter)

    def fit(group: int | None, target: int) -> Attempt:
        task = Task(_own_chunk, job, group, target)
        chunks = [runner.defer(task, piece) for piece in pieces]
        return job.fit(job.lazy_call_on(chunks, target, source))

    models = list(product(groups, range(len(job.targets))))
    found: dict[tuple[int, int], Attempt] = {}
    for start in range(0, len(models), _MOST_AT_ONCE):
        wave = models[start : start + _MOST_AT_ONCE]
        fits = [partial(fit, *model) for model in wave]
        attempts = Lockstep(pieces, runner, meter).run(fits, min(len(job.targets), len(wave)))
        found |= {(t, g or 0): attempt for (g, t), attempt in zip(wave, attempts, strict=True)}
    return found


def _own_chunk(piece: Any, job: Job, group: int | None, target: int) -> Chunk:
    return job.own_chunk(piece if group is None else piece[group], target)


@dataclass(frozen=True)
class _Groups:
    job: Job
    source: Source
    chunks: Sequence[Any]
    roles: Roles  # of the labels
    labels: list[tuple[Any, ...]]
    n_rows: Array
    meter: Meter

    def lazily(self) -> Found:
        source = self.source
        n_bytes = self.n_rows * 8.0 * (len(source.column_names) + len(source.vectors))
        if source.table.numbering is not None:  # sparse rows
            n_bytes = self.n_rows * (source.table.estimate_bytes(source.table.columns) or 0.0)
            n_bytes /= self.n_rows.sum()
        is_large = n_bytes > MOST_GROUP_BYTES
        found: Found = {}
        if not is_large.all():
            found |= self._exchanged(np.flatnonzero(~is_large), n_bytes[~is_large].sum())
        if large := np.flatnonzero(is_large).tolist():
            runner = choose_runner(self.meter)
            task = Task(_chunks_by_group, *self._sorting(large))
            pieces = [runner.defer(task, chunk) for chunk in self.chunks]
            found |= _in_lockstep(self.job, source, pieces, large, self.meter)
        return found

    def _sorting(self, groups: Any) -> tuple[Roles, Numbers, list[str]]:
        numbers = {tuple(map(level_name, self.labels[k])): int(k) for k in groups}
        source = self.source
        own = replace(source.roles, named=_without(source.roles.named, self.roles.named))
        return self.roles, numbers, replace(source, roles=own).column_names

    def _exchanged(self, groups: Array, n_bytes: float) -> Found:
        runner, cache = choose_runner(self.meter), self.job.settings.cache
        is_held = cache is True or (cache == "auto" and n_bytes <= MOST_HELD_BYTES)
        if not (runner.can_spill or is_held):
            runner = Spilling(runner, self.meter)
        task = Task(_rows_to_exchange, *self._sorting(groups))
        leaves = [runner.defer(task, chunk) for chunk in self.chunks]
        self.meter.start_round("reading", len(leaves))
        buckets = exchange(leaves, lambda share: share * n_bytes, runner, self.meter).references
        self.meter.start_round("fitting", len(buckets))
        task = Task(fit_groups, self.job, None)
        return dict(add_up([runner.defer(task, bucket) for bucket in buckets], runner).found)

    def in_memory(self, grouping: Grouping) -> Found:
        (chunk,), found, parts = self.chunks, Found(), []
        _, numbers, columns = self._sorting(range(len(self.labels)))
        rows = GroupRows.of(chunk, grouping.numbered(numbers), columns)
        for start, stop in pairwise(_cuts(self.n_rows.astype(int).tolist())):
            part = rows.take(slice(start, stop))
            if len(part) > _MOST_TASK_ROWS:
                group = int(part.groups[0])
                found |= _one_by_one(self.job, part.chunk(chunk.locate), group, self.meter)
            else:
                parts.append(part)
        if parts:
            runner = choose_runner(self.meter, single_task=len(parts) == 1)
            self.meter.start_round("fitting", len(parts))
            task = Task(fit_groups, self.job, chunk.locate)
            found |= add_up(
                [runner.defer(task, part) for part in runner.place(parts)], runner
            ).found
        return found


def _cuts(n_rows: list[int]) -> list[int]:
    """Where each task's rows start, and then the end. A larger group has one to itself."""
    cuts, n_groups = [0], 0
    for stop, own in zip(accumulate(n_rows), n_rows, strict=True):
        if n_groups and (n_groups == _TASK_GROUPS or stop - cuts[-1] > _TASK_ROWS):
            cuts.append(stop - own)
            n_groups = 0
        n_groups += 1
    return [*cuts, sum(n_rows)]


def _without(named: Any, others: Any) -> dict[str, str]:
    return {role: name for role, name in named.items() if role not in others}


def _sorted_rows(chunk: Chunk, roles: Roles, numbers: Numbers, columns: list[str]) -> GroupRows:
    return GroupRows.of(chunk, Grouping.of(chunk, roles).numbered(numbers), columns)


def _rows_to_exchange(chunk: Chunk, *sorting: Any) -> GroupRows:
    return replace(_sorted_rows(chunk, *sorting), places=None)


def _chunks_by_group(
    chunk: Chunk, roles: Roles, numbers: Numbers, columns: list[str]
) -> dict[int, Chunk]:
    rows = _sorted_rows(chunk, roles, numbers, columns)
    chunks = dict.fromkeys(numbers.values(), rows.take(np.arange(0)).chunk(None))
    # Copies, since a group that is kept must not hold on to the others' rows.
    for start, stop in pairwise(rows.bounds.tolist()):
        chunks[int(rows.groups[start])] = rows.take(np.arange(start, stop)).chunk(chunk.locate)
    return chunks
