"""Cluster labels as numbers that every shard agrees on, with no list of them anywhere."""

import numbers

import numpy as np
import pandas as pd

from parerm._columns import Labels
from parerm._typing import Array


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
