"""Whether two lazy objects can be trusted to give their rows in the same order.

A join, a shuffle or a grouping promises no order, and runs once for each selection that is taken
from it. No library says whether an object has such a step, so its plan is searched for them.
"""

import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from dask.core import get_dependencies

from parerm._data.arrow import is_polars
from parerm._warnings import warn

_DASK_SHUFFLES = {"diskshuffle", "taskshuffle", "simpleshuffle", "p2pshuffle", "hashjoinp2p"}
# These give the same order each time, as long as the partitions are the same.
_DASK_REPEATABLE = {"broadcastjoin": "a join", "sample": "a sample"}
_POLARS_UNORDERED = {
    r"^\w+ JOIN\b": "a join",
    r"^(AGGREGATE|UNIQUE)\b(?!\[maintain_order: true)|\.unique\(\)": "a grouping",
    r"\.(shuffle|sample)\w*\(": "a shuffle",
}
_POLARS_SORT = r"^SORT BY.*|\.(sort|sort_by|reverse)\(.*?\)"
_POLARS_COLUMN = r'col\("(.*?)"\)'
_DUCKDB_UNORDERED = {"JOIN": "a join", "GROUP.BY|WINDOW": "a grouping", "SAMPLE": "a sample"}


@dataclass(frozen=True)
class Reordering:
    """A step that moves rows. Objects whose steps are equal have moved their rows alike."""

    what: str
    identity: object
    is_repeatable: bool

    @classmethod
    def unique(cls, what: str) -> "Reordering":
        """A step that no other object shares."""
        return cls(what, object(), is_repeatable=False)


Steps = frozenset[Reordering]


def reorderings(item: Any) -> Steps:
    """The steps of a lazy object that move rows. An object in memory has none."""
    if is_polars(item, "LazyFrame"):
        return _of_polars(item.explain(optimized=False))
    if hasattr(type(item), "__dask_graph__"):
        return _of_dask(item)
    duckdb = sys.modules.get("duckdb")
    if duckdb is not None and isinstance(item, duckdb.DuckDBPyRelation):
        plan = item.explain().upper()
        found = (what for sign, what in _DUCKDB_UNORDERED.items() if re.search(rf"{sign}\b", plan))
        return frozenset(map(Reordering.unique, found))
    return frozenset()


def _of_dask(collection: Any) -> Steps:
    graph, steps = collection.__dask_graph__(), set()
    for name, key in {key[0] if isinstance(key, tuple) else key: key for key in graph}.items():
        words = set(str(name).split("-"))
        # A persisted join has lost its tasks, and only its name tells of them.
        is_persisted_join = "blockwisemerge" in words and not get_dependencies(graph, key)
        if words & _DASK_SHUFFLES or is_persisted_join:
            # Tasks of one name run once in a graph, so all that use them see one order.
            steps.add(Reordering("a join, sort or shuffle", name, is_repeatable=is_persisted_join))
        for word in words & _DASK_REPEATABLE.keys():
            steps.add(Reordering(_DASK_REPEATABLE[word], collection.npartitions, True))
    return frozenset(steps)


def _of_polars(plan: str) -> Steps:
    """The plan lists the last step first."""
    steps: set[Reordering] = set()
    sorted_by: set[str] = set()
    lines = [line.strip() for line in plan.splitlines()]
    for line, below in zip(lines, [*lines[1:], ""], strict=True):
        if sort := re.search(_POLARS_SORT, line):
            steps.add(Reordering("a sort", sort[0], is_repeatable=True))
            sorted_by = sorted_by or set(re.findall(_POLARS_COLUMN, sort[0]))
        if line.startswith("AGGREGATE"):
            keys = set(re.findall(_POLARS_COLUMN, below.rpartition(" BY ")[2]))
            if keys and keys <= sorted_by:
                break  # each group is one row, so sorting by all its keys leaves no ties
        for pattern, what in _POLARS_UNORDERED.items():
            if re.search(pattern, line):
                steps.add(Reordering.unique(what))
    return frozenset(steps)


def warn_of_unknown_pairing(features: Steps, vectors: Mapping[str, Steps]) -> None:
    differing = {role: steps ^ features for role, steps in vectors.items() if steps != features}
    if not differing:
        return
    roles = " and ".join(differing)
    cause = min(step.what for steps in differing.values() for step in steps)
    role = next(iter(differing))
    warn(
        f"The rows of X and {roles} may be paired wrongly. They are paired by position, but "
        f"{cause} moves rows, and is not shared by them. Pass one table that holds all the "
        f'columns as X, and name the column, as in {role}="name".'
    )


def warn_of_unknown_order(features: Steps) -> None:
    """For results with a row for each row of X, which the user will pair with other columns."""
    if causes := [step.what for step in features if not step.is_repeatable]:
        warn(
            f"X comes from {min(causes)}, which may give its rows in another order each time, so "
            "these results may not line up with its columns. Carry the keys along: fix the order "
            "first (X = X.persist() in Dask, X = X.collect() in Polars), or predict within "
            "X.map_partitions(lambda rows: rows.assign(prediction=model.predict(rows)))."
        )
