"""The argument ``clusters``, which may hold several clusterings, as one argument for each."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from parerm._data import arrow
from parerm._data.clusters import CLUSTER_ROLES
from parerm._data.inputs import Input, is_dask
from parerm._text import listed


def with_each_clustering(table: Input, arguments: Mapping[str, Any]) -> dict[str, Any]:
    ways = clusterings(table, arguments.get("clusters"))
    if len(ways) > len(CLUSTER_ROLES):
        raise ValueError(
            f"clusters has {len(ways):,} columns, and at most {len(CLUSTER_ROLES)} clusterings "
            "can be crossed. It needs a row for each row of X, and a column for each clustering."
        )
    return {**arguments, **dict(zip(CLUSTER_ROLES, ways, strict=False))}


def clusterings(table: Input, given: Any) -> list[Any]:
    """Each as a column's name or as a vector."""
    if given is None or isinstance(given, str):
        return [] if given is None else [given]
    if isinstance(given, list | tuple | pd.Index) and _are_names(table, list(given[:100])):
        if len(set(given)) < len(given):
            raise ValueError(f"clusters names a column twice: {listed(given)}.")
        return list(given)
    if arrow.is_arrow_table(given):
        given = arrow.as_frame(given)
    if isinstance(given, list | tuple) and _are_columns(given):
        return list(given)
    if isinstance(given, list | tuple) and given and np.ndim(given[0]) == 1:
        given = pd.DataFrame(list(given))  # which lets each column keep its own type
    if getattr(given, "ndim", 1) != 2 or not given.shape[1] > 1:
        return [given]
    is_frame = isinstance(given, pd.DataFrame) or is_dask(given, "dataframe", "DataFrame")
    return [(given.iloc if is_frame else given)[:, way] for way in range(given.shape[1])]


def _are_columns(values: Sequence[Any]) -> bool:
    """A list of vectors may also hold each row's labels, which are few."""
    return len(values) <= 2 * len(CLUSTER_ROLES) and any(map(_is_long_vector, values))


def _is_long_vector(value: Any) -> bool:
    if is_dask(value, "dataframe", "Series") or is_dask(value, "array", "Array"):
        return True
    return pd.api.types.is_list_like(value) and len(value) > len(CLUSTER_ROLES)


def _are_names(table: Input, values: list[Any]) -> bool:
    """A list of text may also be the rows' own labels."""
    is_text = all(isinstance(value, str) for value in values)
    if not (table.is_table and is_text and 0 < len(values) <= 2 * len(CLUSTER_ROLES)):
        return False
    if table.is_lazy:
        return any(value in table.columns for value in values)
    return table.stream(table.columns[:1], is_paired=False).lengths != [len(values)]
