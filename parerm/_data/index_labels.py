"""A checksum of a pandas index that adds over pieces, to find rows that are out of order."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

_MODULUS = 2**64


@dataclass(frozen=True)
class Labels:
    """``in_any_order`` sums the labels' hashes, and ``in_order`` weights each by its position."""

    n_rows: int = 0
    in_any_order: int = 0
    in_order: int = 0

    @classmethod
    def of(cls, rows: Any) -> Labels:
        hashes = pd.util.hash_pandas_object(rows.index).to_numpy()
        positions = np.arange(len(hashes), dtype=np.uint64)
        return cls(len(hashes), int(hashes.sum()), int(hashes @ positions))

    def __add__(self, later: Labels) -> Labels:
        return Labels(
            self.n_rows + later.n_rows,
            (self.in_any_order + later.in_any_order) % _MODULUS,
            (self.in_order + later.in_order + self.n_rows * later.in_any_order) % _MODULUS,
        )

    def is_permutation_of(self, other: Labels) -> bool:
        """Whether the labels are the same, in another order."""
        return self.in_any_order == other.in_any_order and self.in_order != other.in_order
