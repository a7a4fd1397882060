"""Cluster labels as numbers that every shard agrees on, with no list of them anywhere."""

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from parerm._columns import Labels
from parerm._random import stream
from parerm._typing import Array

# The role of each clustering. Every set of them has sums of its own, so there cannot be many.
CLUSTER_ROLES = ("clusters", *(f"clusters[{way}]" for way in range(1, 6)))


def keys_of_clusterings(vectors: Mapping[str, Any]) -> Array | None:
    """A key for each row, or a column of them for each clustering if there are several."""
    keys = [cluster_keys(vectors[role]) for role in CLUSTER_ROLES if role in vectors]
    return np.column_stack(keys) if len(keys) > 1 else keys[0] if keys else None


def cluster_keys(labels: Array | Labels) -> Array:
    """A 64-bit hash of each label, the same for 3 and 3.0.

    Whole numbers never collide. Among ten million other labels, the chance that any two do is
    3 in a million.
    """
    if isinstance(labels, Labels):
        is_number = all(isinstance(value, numbers.Real) for value in labels.values)
        values = np.array(labels.values) if is_number else None
        if values is None or values.dtype == object:
            values = np.array([str(value) for value in labels.values], dtype=object)
        return cluster_keys(values).take(labels.codes)
    if labels.dtype == object:
        return np.asarray(pd.util.hash_array(labels, categorize=False))
    if labels.dtype.kind != "f":
        return np.asarray(pd.util.hash_array(labels.astype(np.int64)))
    labels = labels.astype(np.float64)
    is_whole = (labels == np.rint(labels)) & (np.abs(labels) < 2.0**63)
    whole = np.where(is_whole, labels, 0.0).astype(np.int64)
    return np.asarray(pd.util.hash_array(np.where(is_whole, whole, labels.view(np.int64))))


def chosen_clusters(keys: Array, share: float, seed: int, purpose: str) -> Array:
    """A mask of the rows of a random share of the clusters, on which every shard agrees."""
    salt = stream(seed, purpose).integers(2**64, dtype=np.uint64)
    return np.asarray(pd.util.hash_array(keys ^ salt) < share * 2.0**64)
