"""Whether two lazy objects can be trusted to give their rows in the same order.

A join, a shuffle or a grouping promises no order, and runs once for each selection that is taken
from it. A Dask graph is searched for such steps, and other queries are assumed to have one.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from dask.core import get_dependencies

from parerm._data.arrow import is_polars
from parerm._data.queries import is_relation
from parerm._warnings import warn

_DASK_SHUFFLES = {"diskshuffle", "taskshuffle", "simpleshuffle", "p2pshuffle", "hashjoinp2p"}
# These give the same order each time, as long as the partitions are the same.
_DASK_REPEATABLE = {"broadcastjoin": "a join", "sample": "a sample"}


@dataclass(frozen=True)
class Reordering:
    """A step that moves rows. Objects whose steps are equal have moved their rows alike."""

    what: str
    identity: object
    is_repeatable: bool


Steps = frozenset[Reordering]


# Polars and DuckDB have no public way to ask whether a query keeps its rows in one order.
_QUERY = Reordering("a Polars LazyFrame or a DuckDB relation", None, is_repeatable=False)


def reorderings(item: Any) -> Steps:
    """The steps of a lazy object that may move rows. An object in memory has none."""
    if is_polars(item, "LazyFrame") or is_relation(item):
        return frozenset([_QUERY])
    return _of_dask(item) if hasattr(type(item), "__dask_graph__") else frozenset()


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


def check_pairing(features: Steps, vectors: Mapping[str, Steps]) -> None:
    """Refuse values whose rows may come in another order than those of X."""
    for role, steps in vectors.items():
        # Two queries do not share an order, even if they are one.
        if causes := (features ^ steps) | ({_QUERY} & features):
            raise ValueError(
                f"X and {role} cannot be paired by position, because "
                f"{min(step.what for step in causes)} may give their rows in different orders. "
                "Pass one table that holds all the columns as X, and name the column, as in "
                f'{role}="name".'
            )


def warn_of_unknown_order(features: Steps) -> None:
    """For results with a row for each row of X, which the user will pair with other columns.

    Most queries keep their order, and we cannot tell which, so they draw no warning.
    """
    if causes := [step.what for step in features - {_QUERY} if not step.is_repeatable]:
        warn(
            f"X comes from {min(causes)}, which may give its rows in another order each time, so "
            "these results may not line up with its columns. Carry the keys along: fix the order "
            "first (X = X.persist()), or predict within "
            "X.map_partitions(lambda rows: rows.assign(prediction=model.predict(rows)))."
        )
