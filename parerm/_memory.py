"""How many bytes of numbers an object holds."""

from __future__ import annotations

from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
from scipy import sparse


def count_bytes(item: Any) -> int:
    """The bytes in the arrays, numbers and text of an object, at any depth."""
    if isinstance(item, np.ndarray):
        return item.nbytes
    if isinstance(item, int | float | np.generic):
        return 8
    if isinstance(item, str):
        return len(item)
    if isinstance(item, list | tuple):
        return sum(map(count_bytes, item))
    if isinstance(item, dict):
        return count_bytes(list(item.values()))
    if is_dataclass(item):
        return sum(count_bytes(getattr(item, field.name)) for field in fields(item))
    if isinstance(item, sparse.csr_array):
        return count_bytes((item.data, item.indices, item.indptr))
    return 0
