"""Rows of LIBSVM files: named columns that stay sparse."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from parerm._files.libsvm import LABEL, SparsePiece
from parerm._memory import count_bytes
from parerm._typing import Array


@dataclass(frozen=True)
class Numbering:
    """How LIBSVM files number their features. A later file may not show it by itself."""

    n_features: int
    zero_based: bool


@dataclass(frozen=True)
class SparseColumns:
    """``names`` are those of the matrix's columns, or None if it has all, from x0 on."""

    matrix: Any
    labels: Array
    names: tuple[str, ...] | None

    @classmethod
    def load(cls, piece: SparsePiece) -> SparseColumns:
        names = tuple(name for name in piece.columns if name != LABEL)
        return cls(*piece.load_sparse(), None if piece.has_all_features else names)

    def __sizeof__(self) -> int:
        return count_bytes(self)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.matrix.shape)

    def __getitem__(self, name: str) -> Array:
        return self.labels if name == LABEL else np.ravel(self.select([name]).toarray())

    def select(self, names: Sequence[str]) -> Any:
        """These columns, in the order in which they were asked of the files."""
        matrix, width = self.matrix, self.matrix.shape[1]
        if LABEL in names:
            matrix = sparse.hstack([matrix, sparse.csr_array(self.labels[:, None])], format="csr")
        elif len(names) == width:
            return matrix
        known = [f"x{j}" for j in range(width)] if self.names is None else self.names
        position = {name: j for j, name in enumerate([*known, LABEL])}
        return matrix[:, [position[name] for name in names]]
