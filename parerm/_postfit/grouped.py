"""One sweep over new rows, whose sums are kept apart by group."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from parerm._columns import Labels, level_name, sort_levels
from parerm._data.batch import Batch
from parerm._data.chunks import UnevenPiecesError, pair
from parerm._data.clusters import clusterings
from parerm._data.inputs import FileInput, open_input, reusable
from parerm._data.loading import reader_for
from parerm._data.source import GROUP_ROLE, Source
from parerm._engine.meter import Meter
from parerm._engine.tasks import Task, add_up
from parerm._engine.threads import single_blas_thread
from parerm._postfit.prediction import Predictor, fitted_weights
from parerm._text import counted
from parerm._typing import Array

NO_ROWS = "There are no complete rows with a weight above 0."
MOST_GROUPS = 100_000
# 512 MB, of which a task of the tree of sums holds several.
MOST_SUMS = 2**26


def open_rows(
    predictor: Predictor,
    X: Any,
    arguments: Mapping[str, Any],
    by: Any = None,
    *,
    every_row: bool = False,
) -> Source:
    """New rows with their groups. The fit's columns stand in for the target and the weights."""
    fitted, arguments = predictor.fitted, dict(arguments)
    X = reusable(X)
    if "y" in arguments and arguments["y"] is None:
        arguments["y"] = fitted.named.get("y")
        if fitted.target is None:
            raise ValueError("The fit was given its target as values, so pass y (--target).")
    if arguments["sample_weight"] is None:
        arguments["sample_weight"] = fitted_weights(fitted, X)
    return predictor.open(X, arguments | group_arguments(X, by), every_row=every_row)


def group_arguments(X: Any, by: Any) -> dict[str, Any]:
    """``by`` with a role for each of its columns."""
    each = _groupings(X, by)
    return {GROUP_ROLE + (f" {k + 1}" if k else ""): given for k, given in enumerate(each)}


def _groupings(X: Any, by: Any) -> list[Any]:
    """Each as a column's name or as a vector."""
    if by is None or isinstance(by, str):
        return [] if by is None else [by]
    if not (isinstance(by, list | tuple | pd.Index) and all(isinstance(name, str) for name in by)):
        return clusterings(open_input(X), by)
    # Text may be the rows' labels, unless all of it names columns.
    table = open_input(X)
    is_distinct = len(set(by)) == len(by) and not isinstance(by, pd.Index)
    are_names = not len(by) or (table.is_table and (is_distinct or set(by) <= set(table.columns)))
    return list(dict.fromkeys(by)) if are_names else [by]


def group_roles(source: Source) -> list[str]:
    return _as_given([*source.roles.named, *source.vectors])


def _as_given(roles: Iterable[str]) -> list[str]:
    """The roles of the groupings, in the order of ``by``, which may mix names and vectors."""
    return sorted((r for r in roles if r.startswith(GROUP_ROLE)), key=lambda r: (len(r), r))


def sweep(source: Source, task: Task) -> Any:
    """The sum of the task's results on the chunks. Each is read, used and freed in one step."""

    def total(*, trust: bool) -> Any:
        with single_blas_thread(), Meter() as meter:
            runner = reader_for(source, meter)
            chunks, _ = pair(source, runner, trust=trust)
            if not chunks:
                raise ValueError(NO_ROWS)
            return add_up([runner.defer(task, chunk) for chunk in chunks], runner)

    # Measuring the pieces takes a read, which is needed only if they turn out not to match.
    with suppress(UnevenPiecesError):
        return total(trust=True)
    return total(trust=False)


def groups_of(batch: Batch) -> tuple[Array, dict[tuple[str, ...], tuple[Any, ...]]]:
    """Each row's group, and the groups' labels under their names, as types drift between files."""
    given = [batch.vectors[role] for role in _as_given(batch.vectors)]
    if not given:
        return np.zeros(len(batch), dtype=np.uint8), {(): ()}
    columns = [v if isinstance(v, Labels) else Labels.of(v) for v in given]
    codes = np.zeros(len(batch), dtype=np.intp)
    for column in columns:
        codes = pd.factorize(codes * len(column.values) + column.codes)[0]
    rows = np.empty(codes.max(initial=-1) + 1, dtype=np.intp)
    check_size(len(rows), 1)
    rows[codes] = np.arange(len(batch))
    labels = [tuple(c.values[c.codes[row]] for c in columns) for row in rows]
    names = [tuple(map(level_name, label)) for label in labels]
    groups = dict(zip(names, labels, strict=True))
    position = {name: k for k, name in enumerate(groups)}
    return np.array([position[name] for name in names], dtype=np.intp)[codes], groups


def check_size(n_groups: int, width: int) -> None:
    if n_groups > MOST_GROUPS:
        raise ValueError(
            f"by makes over {MOST_GROUPS:,} groups. Group by a column with fewer different values."
        )
    if n_groups * width > MOST_SUMS:
        raise ValueError(
            f"That takes {width:,} sums for each of {counted(n_groups, 'group')}, and the limit is "
            f"{MOST_SUMS:,} in all. Ask for fewer columns, values or groups at a time."
        )


@dataclass(frozen=True)
class Grouped:
    """A row of sums for each group, whose first is the number of rows."""

    groups: dict[tuple[str, ...], tuple[Any, ...]]
    sums: Array
    n_dropped: int

    def __add__(self, other: Grouped) -> Grouped:
        groups = self.groups | other.groups
        check_size(len(groups), self.sums.shape[1])
        position = {name: k for k, name in enumerate(groups)}
        sums = np.zeros((len(groups), self.sums.shape[1]))
        sums[: len(self.sums)] = self.sums
        sums[[position[name] for name in other.groups]] += other.sums
        return Grouped(groups, sums, self.n_dropped + other.n_dropped)

    def __sizeof__(self) -> int:
        return self.sums.nbytes

    def in_order(
        self, source: Source, predictor: Predictor | None
    ) -> tuple[list[tuple[Any, ...]], Array]:
        """The labels and sums of the groups that have rows, in the order of their levels."""
        present = np.flatnonzero(self.sums[:, 0])
        if not len(present):
            raise ValueError(NO_ROWS)
        labels = list(self.groups.values())
        ranks, shown = [present], []
        for k, role in enumerate(group_roles(source)):
            values = [labels[row][k] for row in present]
            declared = _declared_order(source, predictor, role)
            order = dict.fromkeys(map(level_name, [*declared, *sort_levels(values)]))
            rank = {name: place for place, name in enumerate(order)}
            ranks.insert(1, np.array([rank[level_name(value)] for value in values]))
            shown.append(whole_if_all_are(values))
        rows = np.lexsort(ranks)
        return [tuple(column[row] for column in shown) for row in rows], self.sums[present[rows]]


def whole_if_all_are(values: list[Any]) -> list[Any]:
    """A missing value turns a piece's integers into floats, which must not show in the labels."""
    are_numbers = all(type(value) in (int, float) for value in values)
    if are_numbers and all(v == int(v) for v in values):
        return list(map(int, values))
    return [float(level_name(v)) if type(v) is float else v for v in values]  # float32's 0.1 is 0.1


def _declared_order(source: Source, predictor: Predictor | None, role: str) -> Sequence[Any]:
    if (column := source.roles.named.get(role)) is None:
        dtype = source.vectors[role].dtype
        return list(dtype.categories) if isinstance(dtype, pd.CategoricalDtype) else ()
    if predictor is not None and column in predictor.fitted.schema.factors:
        return predictor.fitted.schema.factors[column].levels
    # A Dask frame might have to be read for it.
    is_free = not source.is_lazy or isinstance(source.table, FileInput)
    return (source.table.level_order(column) if is_free else None) or ()


def group_names(source: Source, taken: Sequence[str]) -> list[str]:
    """What the groups' levels of an index are called, beside levels with the taken names."""
    names = [source.roles.named.get(role, role) for role in group_roles(source)]
    return [f"by {name}" if name in taken else name for name in names]


def index_of(labels: Sequence[tuple[Any, ...]], names: Sequence[str]) -> pd.Index[Any]:
    if not names:
        return pd.Index(["all"], name="rows")
    if len(names) == 1:
        index: pd.Index[Any] = pd.Index([label for (label,) in labels], tupleize_cols=False)
        return index.rename(names[0])
    # Levels in the order of the rows, so that pandas takes the index for sorted where it can.
    columns = [pd.Index(list(column), tupleize_cols=False) for column in zip(*labels, strict=True)]
    codes, levels = zip(*(column.factorize() for column in columns), strict=True)
    return pd.MultiIndex(levels=list(levels), codes=list(codes), names=list(names))
