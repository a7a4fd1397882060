"""The argument ``clusters``: one role for each clustering, and its labels as hashed keys."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from parerm._columns import (
    Labels,
    are_whole,
    as_labels,
    level_names,
    names_of_text,
    with_whole_numbers,
)
from parerm._data import arrow
from parerm._data.inputs import Input, is_dask_vector, is_frame
from parerm._memory import as_reused, reused_array
from parerm._random import stream
from parerm._text import listed
from parerm._typing import Array

# The role of each clustering. Each subset of them needs its own sums, so they are limited.
CLUSTER_ROLES = ("clusters", *(f"clusters[{way}]" for way in range(1, 6)))
# Each further column of a clustering such as "state:year" has that one's role, this, and a number.
_PART = " part "
# The temporaries of a hash of this many rows stay in the cache.
_RUN_ROWS = 32_768
_PROBED_IDS = 10_000
# In bytes. Longer text is hashed one value at a time.
_LONGEST_ID = 128
_NO_WORD = np.zeros(8, np.uint8)
_FIRST_BYTES = np.array([256**count - 1 for count in range(9)], np.uint64)


def with_each_clustering(table: Input, arguments: Mapping[str, Any]) -> dict[str, Any]:
    ways = clusterings(table, arguments.get("clusters"))
    if len(ways) > len(CLUSTER_ROLES):
        raise ValueError(
            f"clusters has {len(ways):,} columns, and at most {len(CLUSTER_ROLES)} clusterings "
            "can be crossed. It needs a row for each row of X, and a column for each clustering."
        )
    roles = dict(arguments)
    for role, way in zip(CLUSTER_ROLES, ways, strict=False):
        roles[role], *others = (
            crossed_columns(way, table.columns) if isinstance(way, str) else [way]
        )
        roles |= {f"{role}{_PART}{k}": column for k, column in enumerate(others, start=2)}
    return roles


def crossed_columns(text: str, columns: Collection[str]) -> tuple[str, ...]:
    """Text is split at : and ^, unless it is a column's whole name."""
    parts = [text] if text in columns else text.replace("^", ":").split(":")
    return tuple(part if part in columns else part.strip() for part in parts)


def names_columns(text: str, columns: Collection[str]) -> bool:
    return all(column in columns for column in crossed_columns(text, columns))


def as_written(named: Mapping[str, str]) -> dict[str, str]:
    """The column of each role, with those of one clustering joined as in "state:year"."""
    joined: dict[str, str] = {}
    for role, column in named.items():
        if role.startswith("clusters") and _PART in role:
            joined[role.partition(_PART)[0]] += f":{column}"
        else:
            joined[role] = column
    return joined


def with_crossed_labels(vectors: Mapping[str, Any]) -> dict[str, Any]:
    """Of complete rows: one label for each combination of a clustering's columns."""
    joined = dict(vectors)
    for role in [r for r in vectors if r.startswith("clusters") and _PART in r]:
        whole = role.partition(_PART)[0]
        first = pd.util.hash_array(cluster_keys(joined[whole]))
        joined[whole] = (first + cluster_keys(joined.pop(role))).view(np.int64)
    return joined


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
    return [(given.iloc if is_frame(given) else given)[:, way] for way in range(given.shape[1])]


def _are_columns(values: Sequence[Any]) -> bool:
    """Whether a nested list has a vector for each clustering, and not a few labels a row."""
    return len(values) <= 2 * len(CLUSTER_ROLES) and any(map(_is_long_vector, values))


def _is_long_vector(value: Any) -> bool:
    is_list_like = pd.api.types.is_list_like(value)
    return is_dask_vector(value) or (is_list_like and len(value) > len(CLUSTER_ROLES))


def _are_names(table: Input, values: list[Any]) -> bool:
    """Whether a list of text names columns, and is not a label for each row."""
    is_text = all(isinstance(value, str) for value in values)
    if not (table.is_table and is_text and 0 < len(values) <= 2 * len(CLUSTER_ROLES)):
        return False
    if table.is_query or table.is_lazy:
        return any(names_columns(value, table.columns) for value in values)
    return table.stream(table.columns[:1], is_paired=False).lengths != [len(values)]


def keys_of_clusterings(vectors: Mapping[str, Any]) -> Array | None:
    """A key for each row, or a column of them for each clustering if there are several."""
    keys = [cluster_keys(vectors[role]) for role in CLUSTER_ROLES if role in vectors]
    return np.column_stack(keys) if len(keys) > 1 else keys[0] if keys else None


def cluster_keys(labels: Array | Labels) -> Array:
    """A 64-bit hash of each label's name."""
    if not isinstance(labels, Labels):
        if are_whole(labels):
            return _scrambled(as_reused(labels, np.int64).view(np.uint64))
        labels = Labels.of(labels)
    distinct = as_labels(labels.values)
    if distinct.dtype == np.int64:
        return cluster_keys(distinct).take(labels.codes)
    names = pa.array(level_names(distinct), pa.large_string())
    return cluster_keys(_numbered(names)).take(labels.codes)


def _scrambled(keys: Array) -> Array:
    """SplitMix64's last step, in place. pandas' hash is the same, but takes fresh memory."""
    shifted = reused_array(keys.shape, np.uint64)
    for shift, odd in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, None)):
        keys ^= np.right_shift(keys, shift, out=shifted)
        if odd is not None:
            keys *= np.uint64(odd)
    return keys


def numbered_ids(column: Any) -> Array | None:
    """For Arrow's text with few repeats: whole numbers that are the same clusters. Otherwise None.

    A Python object for each of millions of ids would take ten times as long as the fit.
    """
    if not isinstance(getattr(column, "array", None), pd.arrays.ArrowExtensionArray):
        return None
    text = pa.chunked_array(pa.array(column.array))
    if text.null_count or text.type not in (pa.string(), pa.large_string()):
        return None
    probe = text.take(np.arange(0, len(text), len(text) // _PROBED_IDS + 1))
    if 2 * len(pc.unique(probe)) <= len(probe) or not len(text):
        return None
    runs = (text.slice(start, _RUN_ROWS) for start in range(0, len(text), _RUN_ROWS))
    names = (names_of_text(run.cast(pa.large_string()).combine_chunks()) for run in runs)
    return np.concatenate([_numbered(own) for own in names])


def _numbered(names: pa.LargeStringArray) -> Array:
    """A hash of each, formed eight bytes at a time, or the whole number that it spells."""
    _, ends, content = names.buffers()
    ends = np.frombuffer(ends, np.int64, len(names) + 1, 8 * names.offset)
    starts, lengths = ends[:-1] - ends[0], np.diff(ends)
    content = np.append(np.frombuffer(content or b"", np.uint8)[ends[0] : ends[-1]], _NO_WORD)
    words = np.ndarray(len(content) - 7, "<u8", content, strides=1)
    keys = _scrambled((lengths + 1).view(np.uint64))
    for done in range(0, min(lengths.max(initial=0), _LONGEST_ID), 8):
        rows = slice(None) if lengths.min() > done else np.flatnonzero(lengths > done)
        masks = _FIRST_BYTES[np.minimum(lengths[rows] - done, 8)]
        keys[rows] = _scrambled(keys[rows] ^ (words[starts[rows] + done] & masks))
    if len(rows := np.flatnonzero(lengths > _LONGEST_ID)):
        keys[rows] = pd.util.hash_array(names.take(rows).to_numpy(False), categorize=False)
    return with_whole_numbers(keys.view(np.int64), names)


def chosen_clusters(keys: Array, fraction: float, seed: int, purpose: str) -> Array:
    """A mask of the rows of a random fraction of the clusters, on which every shard agrees."""
    salt = stream(seed, purpose).integers(2**64, dtype=np.uint64)
    return np.asarray(pd.util.hash_array(keys ^ salt) < fraction * 2.0**64)
